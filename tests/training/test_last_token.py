"""--last-token-weight, against a plain model and against the values that `Scorer` gives."""

import numpy as np
import pytest
import torch

from tests import makers
from tests.data.test_loading import load
from tests.training.test_gradients import accumulate, gradients, make_trainer
from tests.training.test_supervision import MASKED
from verifier import Trainer
from verifier.data.batching.load_balance import Budget
from verifier.runtime.ranks import join_ranks


def test_the_gradient_equals_a_plain_models_where_the_last_written_token_is_not_the_last(value_model, tmp_path):
    plain, losses = makers.PaperModel.from_pretrained(value_model), []
    masks = [mask for row in MASKED for mask in row["roll_outs_mask"]]
    assert not all(mask[-1] for mask in masks)
    for (prompt, reply, label), mask in zip(makers.triples(MASKED), masks, strict=True):
        logits = plain.score(plain.model(torch.tensor([prompt + reply])).last_hidden_state[0])
        each = -logits[len(prompt) + np.flatnonzero(mask)].log_softmax(1)[:, label]
        losses.append(0.7 * each.mean() + 0.3 * each[-1])
    (expected := torch.stack(losses).mean()).backward()
    with join_ranks() as ranks:
        trainer = make_trainer(value_model, ranks, Budget(60), last_token_weight=0.3)
        data = load(makers.write_jsonl(tmp_path / "d.jsonl", MASKED))
        assert accumulate(trainer, data) == pytest.approx([expected.item()], rel=1e-5)
    assert makers.relative_error(gradients(trainer.model), gradients(plain)) < 1e-5


@pytest.mark.parametrize("head", ["mlp", "linear"])
def test_the_weight_is_on_the_value_that_is_the_reward(lm, head):
    batch = ["q", "q"], ["a first reply", "another"]
    plain, weighted = (Trainer.from_pretrained(lm, head=head, last_token_weight=w, p_dropout=0) for w in (0, 0.25))
    if head == "linear":  # Scorer holds a critic's values to 0..1, so keep them inside.
        for _ in range(30):
            plain.step(*batch, [0.5, 0.5])
        weighted.model.load_state_dict(plain.model.state_dict())
    values = np.array(plain.scorer().score(*batch))
    assert 0 < values.min() < values.max() < 1
    at_last = np.mean((values - 1) ** 2 if head == "linear" else -np.log(values))
    assert plain.evaluate(*batch, [1, 1]) == weighted.evaluate(*batch, [1, 1])
    mean, found = (trainer.step(*batch, [1, 1])["train/loss"] for trainer in (plain, weighted))
    assert mean != pytest.approx(at_last, rel=1e-3)
    assert found == pytest.approx(0.75 * mean + 0.25 * at_last, rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"last_token_weight": 1}, "below 1"),
        ({"last_token_weight": 0.5, "train_bt_model": True}, "at every token"),
        ({"last_token_weight": 0.5, "objective": "verifier.objectives:Outcome"}, "at every token"),
    ],
)
def test_refusals(refused, flags, said):
    assert said in refused(**flags)


def test_a_run_is_not_resumed_with_another_weight(train, refused):
    train(num_steps=2)
    assert "--last-token-weight was 0.0 and is now 0.5" in refused(num_steps=4, last_token_weight=0.5)

"""The tree's loss and gradients against a plain padded batch."""

from dataclasses import replace

import pytest
import torch

from tests import launch, makers
from tests.data.test_loading import load
from verifier.data.batching.load_balance import Budget
from verifier.runtime.ranks import join_ranks
from verifier.training.config import TrainerConfig
from verifier.training.step.losses import choose_objective
from verifier.training.step.model_setup import fill_defaults, load_trainable
from verifier.training.step.parallel import full_tensor
from verifier.training.step.recompute import unwrapped_name
from verifier.training.trainer import Trainer

UNEVEN = [
    {"roll_in_ids": [[10 + i]], "roll_outs_ids": [[7] * n], "labels": [i % 3]} for i, n in enumerate([2, 2, 2, 200])
]
OVERLAPPING = [  # duplicates; a prefix of another; tokens that are roll-in for one and roll-out for another
    {
        "roll_in_ids": [[6], [6], [6], [6, 7, 8], []],
        "roll_outs_ids": [[7, 8], [7, 8], [7, 8, 9, 9], [9, 6], [6, 7]],
        "labels": [1, 0, 2, 1, 0],
    }
]
CASES = [
    (UNEVEN, Budget(1000)),
    (UNEVEN, Budget(1000, roll_outs=1)),  # On two ranks: three micro-batches and one.
    (UNEVEN[:1], Budget(1000)),  # Some ranks get nothing.
    (OVERLAPPING, Budget(1000)),
    *((makers.token_rows(seed, 3, longest=150), Budget(tokens)) for seed in range(4) for tokens in (1, 300, 5000)),
]


def gradients(model):
    return {
        unwrapped_name(name): full_tensor(parameter.grad).cpu()
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }


def make_trainer(folder, ranks, budget=Budget(1000), **settings):  # noqa: B008
    sizes = {"micro_batch_tokens": budget.tokens, "micro_batch_size": budget.roll_outs}
    config = TrainerConfig.of(**{"p_dropout": 0, "max_length": 2048} | sizes | settings)
    objective = choose_objective(config, folder)
    config = fill_defaults(config, folder, objective)
    return Trainer(load_trainable(folder, config), None, objective, config, ranks)


def accumulate(trainer, data):
    """Each objective's loss over all of `data`, whose gradient is left in the model."""
    batch = trainer.collator(data).batch(trainer.objectives[0].items(data.sampler_index))
    return trainer.ranks.sum(trainer.accumulate(1, batch)).tolist()


def check_cases(folder, paths, cases=CASES, tolerance=1e-5, **settings):
    plain = makers.PaperModel.from_pretrained(folder, attn_implementation="eager")
    with join_ranks() as ranks:
        trainer = make_trainer(folder, ranks, **settings)
        for path, (rows, budget) in zip(paths, cases, strict=True):
            plain.zero_grad()
            expected = makers.padded_loss(plain, makers.triples(rows))
            expected.backward()

            trainer.model.zero_grad()
            sized = replace(trainer.memory.budget, tokens=budget.tokens, roll_outs=budget.roll_outs)
            trainer.memory = replace(trainer.memory, budget=sized)
            assert accumulate(trainer, load(path, soft_labels=True)) == pytest.approx([expected.item()], rel=tolerance)
            assert makers.relative_error(gradients(trainer.model), gradients(plain)) < tolerance


def write(folder, cases):
    return [makers.write_jsonl(folder / f"{i}.jsonl", rows) for i, (rows, _) in enumerate(cases)]


@pytest.mark.parametrize(("ranks", "sharding"), [(1, "ddp"), (2, "ddp"), (3, "ddp"), (3, "fsdp")])
def test_loss_and_gradients_equal_a_padded_batchs_on_every_rank(value_model, tmp_path, ranks, sharding):
    options = {"sharding": sharding, "activation_gib": 0.002 if ranks == 2 else 0}
    launch.Forked(ranks, check_cases, value_model, write(tmp_path, CASES), **options).succeed()


def test_one_label_takes_soft_targets_and_keeps_the_mask(tmp_path):
    makers.PaperModel.random(num_labels=1).save_pretrained(tmp_path)
    cases = [([OVERLAPPING[0] | {"labels": [0.9, 0, 2, 1, 0.25]}], Budget(1000))]
    written = [([OVERLAPPING[0] | {"labels": [0.9, 0, "unfinished", 1, 0.25]}], None)]  # Beside fractions 2 is refused.
    check_cases(tmp_path, write(tmp_path, written), cases)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.1)])
def test_a_gpu_gives_the_padded_gradients(value_model, tmp_path, precision, tolerance):
    check_cases(value_model, write(tmp_path, CASES), tolerance=tolerance, precision=precision)


@pytest.mark.parametrize("tokens", [1, 1000])
def test_a_pair_is_read_at_its_real_last_tokens(value_model, tmp_path, tokens):
    pairs = [([6, 7, 8], [6, 7, 9, 9, 9, 9]), ([11, 8, 8, 8, 8], [11, 7])]
    rows = [{"roll_in_ids": [a[:1]] * 2, "roll_outs_ids": [b[1:], a[1:]], "labels": [2, 1]} for a, b in pairs]
    plain = makers.PaperModel.from_pretrained(value_model)
    values = torch.stack([makers.plain_logits(plain, s)[-1].softmax(0)[1] for pair in pairs for s in pair])
    expected = -torch.sigmoid(values[0::2].logit() - values[1::2].logit()).log().mean()
    expected.backward()

    with join_ranks() as ranks:
        trainer = make_trainer(value_model, ranks, Budget(tokens), train_bt_model=True)
        losses = accumulate(trainer, load(makers.write_jsonl(tmp_path / "d.jsonl", rows)))
    assert losses == pytest.approx([expected.item()], rel=1e-5)
    assert makers.relative_error(gradients(trainer.model), gradients(plain)) < 1e-5

"""`verifier.Trainer`, and losses of the user's own."""

import copy
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests import makers
from tests.launch import column, weights
from tests.models.test_value_model import tree_logits
from verifier import Scorer, Trainer
from verifier.objectives import Objective, Pairwise

ROLL_OUTS = makers.triples(makers.token_rows(3, 4))
BATCH = tuple(zip(*ROLL_OUTS, strict=True))
TEXT = ["p", "p", "p", "q", "q"], ["yes", "no", "um", "yes", "nope"], [True, "incorrect", 2, 1, 0]
BRIER = """
from verifier.objectives import Objective

class Brier(Objective):
    def loss(self, output, targets):
        return targets.mean((output.logits.softmax(1)[:, 1] - (targets.labels == 1).float()) ** 2)
"""


def test_steps_follow_a_plain_loop_on_any_thread_and_in_any_mode(value_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", None)
    plain = makers.PaperModel.from_pretrained(value_model)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim == 2)} for p in plain.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95), eps=1e-6)
    random_state = torch.get_rng_state()

    def run():
        with torch.inference_mode(), torch.autocast("cpu"):
            trainer = Trainer.from_pretrained(value_model, p_dropout=0, max_lr=1e-3, micro_batch_tokens=30)
            return [trainer.step(*BATCH) for _ in range(3)], trainer.evaluate(*BATCH)

    with ThreadPoolExecutor(1) as thread:
        steps, validation = thread.submit(run).result()
    assert torch.equal(torch.get_rng_state(), random_state) and not list(tmp_path.iterdir())
    for number, metrics in enumerate(steps, 1):
        optimizer.zero_grad()
        (loss := makers.padded_loss(plain, ROLL_OUTS)).backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 5)
        optimizer.step()
        expected = {"step": number, "train/loss": loss.item(), "train/norm": norm.item(), "train/lr": 1e-3}
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert validation["val/loss"] == pytest.approx(makers.padded_loss(plain, ROLL_OUTS).item(), rel=1e-5)


def test_the_command_is_the_same_trainer(train, lm, tmp_path):
    rows = [dict(zip(("prompt", "completion", "label"), row, strict=True)) for row in zip(*TEXT, strict=True)]
    data, options = makers.write_jsonl(tmp_path / "d.jsonl", rows), {"num_steps": 2, "lm_loss_weight": 0.1}
    run = train(data_path=data, validation_data_path=data, total_batch_size=5, **options)
    trainer = Trainer.from_pretrained(lm, max_lr=1e-3, **options)
    found, expected = (
        [trainer.step(*TEXT) for _ in range(2)][1] | trainer.evaluate(*TEXT),
        makers.read_jsonl(run / "metrics.jsonl")[2],
    )
    assert found.keys() == expected.keys()
    assert all(found[name] == pytest.approx(expected[name], rel=1e-4) for name in found if "perf" not in name)
    assert [trainer.step(*TEXT)["train/lr"] for _ in range(3)] == pytest.approx([1e-4] * 3)  # past its last step


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"train_bt_model": True}])
def test_a_scorer_and_a_saved_folder_keep_the_weights_of_their_moment(lm, tmp_path, options):
    trainer = Trainer.from_pretrained(lm, max_lr=1e-2, system_prompt="S", **options)
    trainer.step(*TEXT)
    scorer = trainer.scorer()
    trainer.save(tmp_path / "model")
    trainer.step(*TEXT)
    then, now = scorer.score(*TEXT[:2]), trainer.scorer().score(*TEXT[:2])
    assert then == pytest.approx(Scorer.from_pretrained(tmp_path / "model").score(*TEXT[:2]), abs=1e-6)
    assert now != pytest.approx(then, abs=1e-4)
    trainer.save(tmp_path / "model")
    assert now == pytest.approx(Scorer.from_pretrained(tmp_path / "model").score(*TEXT[:2]), abs=1e-6)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_saving_replaces_no_other_model(lm):
    before = weights(lm)
    with pytest.raises(ValueError, match="give a new folder"):
        Trainer.from_pretrained(lm).save(lm)
    assert makers.relative_error(weights(lm), before) == 0


def test_a_copy_of_a_compiled_model_runs_its_own_weights(value_model):
    model = Trainer.from_pretrained(value_model, compile=True).model
    twin = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    expected = makers.plain_logits(makers.PaperModel.from_pretrained(value_model), [7, 8, 9])
    torch.testing.assert_close(tree_logits(twin, [[7, 8, 9]])[0], expected)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((["p"], ["a"], []), "as many"),
        ((["p", "p"], ["a", "b"], [1, -1]), "item 1: label -1"),
        ((["p"], ["a"], [0.5]), "item 0: label 0.5"),
        (([], [], []), "no roll-outs"),
    ],
)
def test_a_bad_batch_raises_and_the_trainer_goes_on(lm, batch, message):
    trainer = Trainer.from_pretrained(lm)
    with pytest.raises(ValueError, match=message):
        trainer.step(*batch)
    assert trainer.step(*TEXT)["step"] == 1


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_a_new_loss_is_one_file_which_trains_and_validates_on_two_ranks(train, value_model, tmp_path, sharding):
    def brier(folder):
        plain = makers.PaperModel.from_pretrained(folder)
        return np.mean([np.mean((makers.plain_values(plain, a, b) - (y == 1)) ** 2) for a, b, y in ROLL_OUTS])

    (tmp_path / "my_loss.py").write_text(BRIER)
    data = makers.write_jsonl(tmp_path / "d.jsonl", makers.token_rows(3, 4))
    flags = {"data_path": data, "validation_data_path": data, "total_batch_size": len(ROLL_OUTS), "p_dropout": 0}
    run = train(2, model_path=value_model, objective=f"{tmp_path}/my_loss.py:Brier", sharding=sharding, **flags)
    assert column(run, "train/loss")[0] == pytest.approx(brier(value_model), rel=1e-5)
    assert column(run, "val/loss")[-1] == pytest.approx(brier(run / "model_6"), rel=1e-5)
    assert column(run, "val/loss")[-1] < brier(value_model)


def test_a_run_keeps_its_objective(train, refused):
    train(num_steps=2)
    assert "--objective was None" in refused(objective="verifier.objectives:Pairwise", num_labels=3)


def test_the_worked_example_gives_lambda_returns(value_model):
    plain, losses = makers.PaperModel.from_pretrained(value_model), []
    for roll_in, roll_out, label in ROLL_OUTS:
        logits = makers.plain_logits(plain, [*roll_in, *roll_out])[len(roll_in) :]
        returns = [torch.eye(3)[label]]
        for later in logits[1:].softmax(1).flip(0):
            returns.insert(0, 0.3 * later + 0.7 * returns[0])
        losses.append(F.cross_entropy(logits, torch.stack(returns)).item())
    example = f"{Path(__file__).parents[2]}/scripts/lambda_returns.py:LambdaReturns"
    trainer = Trainer.from_pretrained(value_model, objective=example, p_dropout=0)
    assert trainer.step(*BATCH)["train/loss"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_a_loss_on_pairs_is_what_validation_reports(value_model):
    class Margin(Pairwise):
        def loss(self, output, targets):
            return output.logits.softmax(1)[:, 1].view(-1, 2).diff()[:, 0]

    yes, no, um, right, wrong = Scorer.from_pretrained(value_model).score(*TEXT[:2])
    found = Trainer.from_pretrained(value_model, objective=Margin).evaluate(*TEXT)["val/loss"]
    assert found == pytest.approx((no - yes + um - yes + wrong - right) / 3, abs=1e-6)


def test_a_loss_that_would_depend_on_the_packing_is_refused(lm):
    class Mean(Objective):
        def loss(self, output, targets):
            return output.logits.mean()

    with pytest.raises(ValueError, match="one loss for each of the 5 items"):
        Trainer.from_pretrained(lm, objective=Mean()).step(*TEXT)


def test_arguments_of_other_types_are_taken_or_refused_by_name(lm, tmp_path):
    trainer = Trainer.from_pretrained(lm, seed=np.int64(1))
    for labels in ({0: 1, 1: 1}, 1, None):
        with pytest.raises(ValueError, match=r"labels is a .*must be lists"):
            trainer.step(["q", "q"], ["a", "b"], labels)
    listed = Trainer.from_pretrained(lm, seed=1).step(["q", "q"], ["a", "b"], [0, 1])
    assert trainer.step(iter("qq"), iter("ab"), iter([0, 1]))["train/loss"] == listed["train/loss"]
    (tmp_path / ".DS_Store").touch()
    trainer.save(tmp_path)
    assert (tmp_path / "model.safetensors").exists()

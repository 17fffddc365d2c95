"""What `verifier train` chooses when it is given only a model and data."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests import launch, makers
from tests.launch import column
from verifier.models.io.folders import find_model
from verifier.training.config import TrainConfig
from verifier.training.run.setup import read_inputs

CHOSEN = ("num_steps", "total_batch_size", "eval_size", "eval_every", "save_every")


def write(path, problems, labels, length=2):
    rows = [
        {
            "roll_in_ids": [[6 + problem % 250, 6 + problem // 250]] * len(labels),
            "roll_outs_ids": [[6 + i] * length for i in range(len(labels))],
            "labels": labels,
        }
        for problem in range(problems)
    ]
    return makers.write_jsonl(path, rows)


def chosen(lm, data, **given):
    return read_inputs(TrainConfig.of(model_path=str(lm), data_path=str(data), **given), Path(lm)).config.flat


@pytest.mark.parametrize(
    ("problems", "group", "expected"),
    [
        (5, 2, (2, 16, 1, 1, 1)),
        (129, 4, (78, 16, 25, 20, 20)),  # three epochs of 416 roll-outs
        (500, 4, (113, 16, 50, 29, 29)),
        pytest.param(2128, 32, (1000, 64, 128, 200, 200), marks=pytest.mark.slow),
        pytest.param(10_000, 56, (4000, 128, 128, 200, 200), marks=pytest.mark.slow),  # the paper's
    ],
)
def test_the_run_follows_the_datas_size(lm, tmp_path, problems, group, expected):
    found = chosen(lm, write(tmp_path / "d.jsonl", problems, [0, 1] * (group // 2)))
    assert tuple(found[name] for name in CHOSEN) == expected
    assert (found["best_by"], found["balance_labels"]) == ("auroc_within", problems <= 500)


@pytest.mark.slow
def test_data_of_the_papers_size_gets_the_papers_loss_and_batches(lm, tmp_path):
    found = chosen(lm, write(tmp_path / "d.jsonl", 10_000, [0] * 7 + [1] * 49, length=32))
    assert (found["balance_labels"], found["last_token_weight"]) == (False, 0)


def test_a_value_that_is_given_is_used_though_it_is_the_papers(lm, tmp_path):
    given = dict(zip(CHOSEN, (4000, 128, 128, 200, 200), strict=True))
    given |= {"best_by": "loss", "balance_labels": False, "last_token_weight": 0}
    found = chosen(lm, write(tmp_path / "d.jsonl", 129, [0] + [1] * 7, length=32), **given)
    assert {name: found[name] for name in given} == given


@pytest.mark.parametrize(
    ("given", "expected"),
    [({"eval_every": 2}, (2, 24)), ({"eval_every": 60}, (60, 20)), ({"save_every": 7}, (21, 7))],
)
def test_saves_and_validations_meet(lm, tokens_file, given, expected):
    found = chosen(lm, tokens_file, num_steps=100, **given)
    assert (found["eval_every"], found["save_every"]) == expected


@pytest.mark.parametrize(
    ("labels", "given", "balanced"),
    [
        ([0] + [1] * 7, {}, True),
        ([1] + [0] * 4 + [2] * 3, {}, True),
        ([0] * 3 + [1] * 5, {}, True),
        ([0] + [1] * 7, {"prompt_value": True}, False),
        ([0] + [1] * 7, {"head": "linear"}, False),
        ([0] + [1] * 7, {"total_batch_size": 3}, False),
        ([0.5] + [1] * 7, {"num_labels": 1}, False),
    ],
)
def test_labels_are_balanced_where_that_can_be_done(lm, tmp_path, labels, given, balanced):
    assert chosen(lm, write(tmp_path / "d.jsonl", 10, labels), **given)["balance_labels"] is balanced


@pytest.mark.parametrize(
    ("mixed", "uniform", "correct", "balanced"),
    [
        (124, 0, 12, True),  # 3,968 roll-outs
        (125, 0, 12, False),
        (125, 0, 7, True),  # lopsided
        (10, 30, 16, True),  # A quarter of the roll-outs are in a pair.
        (10, 32, 16, False),
    ],
)
def test_small_or_lopsided_data_is_balanced_if_enough_of_it_can_be_paired(
    lm, tmp_path, mixed, uniform, correct, balanced
):
    rows = makers.read_jsonl(write(tmp_path / "d.jsonl", mixed + uniform, [1] * correct + [0] * (32 - correct)))
    for i, row in enumerate(rows[mixed:]):
        row["labels"] = [i % 2] * 32
    assert chosen(lm, makers.write_jsonl(tmp_path / "d.jsonl", rows), eval_every=0)["balance_labels"] is balanced


def test_with_one_roll_out_a_problem_nothing_is_balanced_and_the_loss_picks_the_best(lm, tmp_path):
    rows = [{"roll_in_ids": [[6 + i]], "roll_outs_ids": [[7]], "labels": [int(i % 10 > 0)]} for i in range(50)]
    found = chosen(lm, makers.write_jsonl(tmp_path / "d.jsonl", rows))
    assert (found["balance_labels"], found["best_by"]) == (False, "loss")


def test_a_short_run_gets_a_loss_at_the_last_token(value_model, tmp_path):
    data, run = write(tmp_path / "d.jsonl", 4, [0, 1, 2, 1], length=5), tmp_path / "run"
    launch.command("train", model_path=value_model, data_path=data, output_dir=run, eval_every=0, p_dropout=0)
    plain, roll_outs = makers.PaperModel.from_pretrained(value_model), makers.triples(makers.read_jsonl(data))
    at_last = [-makers.plain_logits(plain, a + b)[-1].log_softmax(0)[label].item() for a, b, label in roll_outs]
    assert column(run, "train/last_token_loss")[0] == pytest.approx(np.mean(at_last), rel=1e-5)
    assert column(run, "train/loss")[0] == pytest.approx(makers.padded_loss(plain, roll_outs).item(), rel=1e-5)


def test_a_run_prints_and_stores_its_choices_and_validates_before_it_trains(lm, tmp_path, capsys):
    run = tmp_path / "run"
    launch.command("train", model_path=lm, data_path=write(tmp_path / "d.jsonl", 20, [0, 1] * 2), output_dir=run)
    shown, stored = capsys.readouterr().out, json.loads((run / "config.json").read_text())
    assert "--num-steps 12 --total-batch-size 16 --balance-labels --eval-size 4 --eval-every 3" in shown
    assert [stored[name] for name in CHOSEN] == [12, 16, 4, 3, 3]
    validated = [line for line in makers.read_jsonl(run / "metrics.jsonl") if "val/loss" in line]
    assert [line["step"] for line in validated] == [0, 3, 6, 9, 12]
    assert f"is {find_model(run).name}," in shown and f"{validated[0]['val/auroc_within']:.3f} before" in shown
    assert "from 4 of the held-out problems" in shown


def test_a_warm_start_holds_out_only_problems_that_its_model_has_not_trained_on(train, tmp_path):
    def trained(run):
        return set(json.loads((find_model(run) / "trained_prompts.json").read_text()))

    first = train(data_path=write(tmp_path / "old.jsonl", 30, [0, 1]), eval_every=0, num_steps=1)
    data = write(tmp_path / "new.jsonl", 34, [0, 1])
    flags = {"model_path": first, "data_path": data, "output_dir": tmp_path / "warm", "disable_lr_schedule": True}
    train(num_steps=2, **flags)
    warm = train(num_steps=4, **flags)  # and resumes with them
    assert column(warm, "val/n_rollouts") == [8] * 3 and trained(warm) == trained(first)


def test_one_preference_does_not_change_the_loss(lm, tmp_path):
    pair = makers.write_jsonl(tmp_path / "pair.jsonl", [{"prompt": "q", "chosen": "a", "rejected": "b"}])
    with pytest.raises(ValueError, match="say which is better"):
        chosen(lm, write(tmp_path / "d.jsonl", 10, [0, 1]), validation_data_path=str(pair))


def test_no_source_is_seen_more_than_ten_times(lm, tmp_path):
    paths = write(tmp_path / "large.jsonl", 1000, [0, 1]), write(tmp_path / "small.jsonl", 4, [0, 1])
    found = chosen(lm, ",".join(map(str, paths)), data_weights=(1, 1), eval_every=0)
    assert found["num_steps"] == 10  # Each step draws all 8 roll-outs of the small one.


def test_a_dry_run_plans_the_run_that_would_resume(train, refused, settings, tmp_path, capsys):
    run = train(num_steps=2, lora_rank=2)
    capsys.readouterr()
    launch.command("train", data_path=settings["data_path"], output_dir=run, dry_run=True)
    assert re.search("Kept from the run .*--lora-rank 2 .*--total-batch-size 10", capsys.readouterr().out)
    assert "the training data differs" in refused(data_path=write(tmp_path / "new.jsonl", 20, [0, 1]), dry_run=True)


def test_an_older_runs_config_gives_its_loss(lm, tmp_path):
    stored = {"model_path": str(lm), "num_steps": 1, "eval_every": 0, "data_fingerprint": "0"}
    (config := tmp_path / "config.json").write_text(json.dumps(stored))
    data = write(tmp_path / "d.jsonl", 4, [0, 1], length=32)
    launch.command("train", config=config, data_path=data, output_dir=tmp_path / "run")
    assert column(tmp_path / "run", "train/loss") and not column(tmp_path / "run", "train/last_token_loss")


def test_a_resumed_run_keeps_what_is_not_given_again_but_for_one_launchs_flags(train, settings, tmp_path):
    changes = {"disable_lr_schedule": True, "seed": 5, "lora_rank": 2}
    unbroken = train(output_dir=tmp_path / "unbroken", **changes)
    run = train(num_steps=2, micro_batch_size=3, **changes)
    launch.command("train", data_path=settings["data_path"], output_dir=run, num_steps=6)
    assert column(run, "train/loss") == pytest.approx(column(unbroken, "train/loss"), rel=1e-5)
    assert json.loads((run / "config.json").read_text())["micro_batch_size"] is None

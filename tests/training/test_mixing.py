"""Several data sets in one run, each with its fraction of every batch."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tests import launch, makers
from tests.launch import Forked, column
from tests.training.test_resume import assert_same_run, train_until
from verifier import Scorer
from verifier.runtime.ranks import Ranks
from verifier.training.config import TrainConfig
from verifier.training.run.setup import build_trainer, read_inputs

CHAT = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]


@pytest.fixture
def mixed(settings, tmp_path):
    """Many problems as ids, and a few agent trials under other column names."""
    trials = [
        {
            "task": task,
            "reward": right,
            "traj": [CHAT[0] | {"content": f"Task {task}"}, CHAT[1] | {"content": f"{right}"}],
        }
        for task in range(6)
        for right in (0, 1)
    ]
    paths = (
        makers.write_jsonl(tmp_path / "a.jsonl", makers.token_rows(0, 100)),
        makers.write_jsonl(tmp_path / "b.jsonl", trials),
    )
    keys = {"messages_key": "traj", "label_key": "labels,reward"}
    settings |= keys | {"data_path": ",".join(map(str, paths)), "data_weights": (2.0, 1.0), "eval_size": 12}
    return settings


def inputs_of(settings, **changes):
    settings = {name: str(x) if name.endswith(("path", "dir")) else x for name, x in (settings | changes).items()}
    return read_inputs(TrainConfig.of(**settings), Path(settings["model_path"]))


@pytest.mark.parametrize(("ranks", "pairs"), [(1, False), (2, False), (1, True)])
def test_each_source_has_its_fraction_of_the_roll_outs_that_the_ranks_read(mixed, ranks, pairs):
    inputs = inputs_of(mixed, train_bt_model=pairs)
    data, collator = inputs.train, build_trainer(inputs, Ranks(0, 1, torch.device("cpu"))).collator(inputs.train)
    collators = [replace(collator, ranks=Ranks(rank, ranks, torch.device("cpu"))) for rank in range(ranks)]
    read = np.concatenate(
        [x for step in range(1, 1001) for own in collators for x in own.rank_batches(inputs.sampler.batch(step))]
    )
    of_trials = np.array(["b.jsonl" in data.place(roll_out) for roll_out in range(len(data.index["row"]))])[read]
    assert len(read) == 10_000 and of_trials.mean() == pytest.approx(1 / 3, abs=0.002)
    if not pairs:  # Within a source, none is drawn again before all have been.
        for own in (read[of_trials], read[~of_trials]):
            assert np.ptp(np.unique(own, return_counts=True)[1]) <= 1


def test_a_batch_follows_from_its_step_alone(mixed):
    forwards, backwards = inputs_of(mixed).sampler, inputs_of(mixed).sampler
    batches = [forwards.batch(step).tolist() for step in range(1, 60)]
    assert [backwards.batch(step).tolist() for step in range(59, 0, -1)] == batches[::-1]


def test_a_stopped_run_resumes_bit_for_bit_and_keeps_its_weights(mixed, train, refused, tmp_path):
    assert Forked(2, train_until, 3, **mixed).wait() == [143, 143]
    assert "--data-weights was" in refused(data_weights=(1.0, 1.0))
    assert_same_run(train(2), train(2, output_dir=tmp_path / "unbroken"))


def test_validation_reports_each_source(mixed, train):
    run, inputs = train(), inputs_of(mixed)
    scorer, counts, losses = Scorer.from_pretrained(run / "model_6"), [], []
    for number, source in enumerate(inputs.validation.by_source()):
        examples = [source.example(i) for i in source.selected]
        values = scorer.score([x.ids[: x.start] for x in examples], [x.ids[x.start :] for x in examples])
        right = np.array([x.outcome == 1 for x in examples])
        expected = np.square(right - values).mean() / right.var()
        assert column(run, f"val/source/{number}/mse_ratio")[-1] == pytest.approx(expected, rel=1e-4)
        counts.append(column(run, f"val/source/{number}/n_rollouts")[-1])
        losses.append(column(run, f"val/source/{number}/loss")[-1])
    assert counts[1] == 6 and column(run, "val/loss")[-1] == pytest.approx(np.average(losses, weights=counts))


def test_no_source_trains_on_a_problem_that_another_validates_on(mixed, tmp_path):
    rows = makers.read_jsonl(tmp_path / "b.jsonl")
    other = makers.write_jsonl(
        tmp_path / "c.jsonl",
        rows[::-1] + [row | {"traj": [CHAT[0] | {"content": f"{i}"}, CHAT[1]]} for i, row in enumerate(rows)],
    )
    inputs = inputs_of(mixed, data_path=f"{tmp_path}/b.jsonl,{other}", eval_size=4)
    trained, held_out = ({*x.index["prompt"][x.selected]} for x in (inputs.train, inputs.validation))
    assert trained and not trained & held_out


def test_the_dry_run_says_how_often_each_source_is_seen(mixed, capsys):
    launch.command("train", **mixed | {"num_steps": 9}, dry_run=True)
    row = next(line for line in capsys.readouterr().out.splitlines() if line.split()[:1] == ["1"])
    assert row.split()[-3:] == ["6", "33%", "5.000"]  # 30 of the 90 roll-outs


def test_weights_that_do_not_fit_the_paths_are_refused_and_a_repeat_is_named(
    mixed, train, refused, tokens_file, capsys
):
    assert "has 2 paths" in refused(data_weights=(1.0,))
    assert "one above 0" in refused(data_weights=(0.0, 0.0))
    train(data_path=f"{tokens_file},{tokens_file}", data_weights=None, num_steps=1)
    assert "--data-weights" in capsys.readouterr().out

"""`--balance-labels`."""

from collections import Counter

import numpy as np
import pytest

from tests import makers
from tests.launch import column
from verifier import Scorer
from verifier.data.batching.sampler import Index
from verifier.objectives.balance import BalancedSampler

LABELS = [[1, 1, 1, 1], [1, 0, 1, 1, 1, 1], [0, 0], [0, 2, 0, 1, 1], [1, 0]]
PAIRS = {1: 1, 3: 2, 4: 1}  # of each problem that has both outcomes


def drawn(batch_size, steps, item_size=2):
    problems, labels = np.repeat(range(5), list(map(len, LABELS))), np.concatenate(LABELS).astype(np.float32)
    index = Index(problems, labels, problems, np.zeros(len(labels), bool))
    sampler = BalancedSampler(index, batch_size, 4, 0, item_size)
    assert sampler.steps_per_epoch == 8 / batch_size
    return index, np.concatenate([sampler.batch(step) for step in range(1, steps + 1)])


def test_an_epoch_has_as_many_of_each_outcome_and_the_epochs_come_to_every_roll_out():
    index, pairs = drawn(6, 80)  # Batches cross the ends of epochs.
    assert (index.labels[pairs[:, 0]] == 1).all() and (index.labels[pairs[:, 1]] != 1).all()
    assert (index.problems[pairs[:, 0]] == index.problems[pairs[:, 1]]).all()
    for epoch in pairs.reshape(-1, 4, 2):
        assert Counter(index.problems[epoch[:, 0]].tolist()) == PAIRS and len(np.unique(epoch)) == 8
    assert set(pairs.ravel()) == set(np.flatnonzero(np.isin(index.problems, list(PAIRS))))
    assert drawn(6, 80, item_size=1)[1].ravel().tolist() == drawn(2, 240)[1].ravel().tolist() == pairs.ravel().tolist()


@pytest.mark.parametrize("num_labels", [1, 3])
def test_values_keep_the_pass_rate_of_the_data(train, tmp_path, num_labels):
    """The roll-outs are all alike, so nothing but the pass rate can be learnt: 7 of 10, with the left-out problems."""
    rows = [{"prompt": [6, 7], "completions": [[8, 9]] * 5, "labels": [1, 1, 0, 0, 0]}]
    rows += [{"prompt": [6, 8], "completions": [[8, 9]] * 5, "labels": [1] * 5}]
    flags = {"num_steps": 60, "max_lr": 3e-3, "total_batch_size": 4, "eval_every": 0, "save_every": 60, "p_dropout": 0}
    data = makers.write_jsonl(tmp_path / "alike.jsonl", rows)
    run = train(data_path=data, balance_labels=True, num_labels=num_labels, **flags)
    assert Scorer.from_pretrained(run).score([[6, 7]], [[8, 9]]) == pytest.approx([0.7], abs=0.02)


def test_validation_is_not_balanced_and_has_the_plain_loss(train, tmp_path):
    plain, balanced = (train(max_lr=0, balance_labels=x, output_dir=tmp_path / str(x)) for x in (False, True))
    assert column(plain, "val/loss") == column(balanced, "val/loss") != []
    assert column(plain, "train/loss") != column(balanced, "train/loss")


@pytest.mark.parametrize("pairs", [False, True])
def test_a_balanced_run_resumes_and_two_ranks_give_the_same_losses(train, refused, settings, tmp_path, pairs):
    settings |= {"balance_labels": True, "train_bt_model": pairs, "disable_lr_schedule": True}
    train(num_steps=2)
    assert "--balance-labels was True" in refused(balance_labels=False)
    assert column(train(), "train/loss") == pytest.approx(
        column(train(2, output_dir=tmp_path / "unbroken"), "train/loss"), rel=1e-4
    )


def test_the_log_says_what_is_left_out_and_an_error_names_its_source(train, refused, tmp_path, capsys):
    rows = [{"prompt": [6, i], "completions": [[7]] * len(x), "labels": x} for i, x in enumerate(LABELS)]
    mixed, alike = makers.write_jsonl(tmp_path / "a.jsonl", rows), makers.write_jsonl(tmp_path / "b.jsonl", rows[:1])
    flags = {"balance_labels": True, "eval_every": 0, "num_steps": 1}
    assert "b.jsonl: --balance-labels needs" in refused(data_path=f"{mixed},{alike}", data_weights=(1, 1), **flags)
    train(data_path=mixed, **flags)
    assert "an epoch is 8 roll-outs, from the 3 of 5 problems" in capsys.readouterr().out
    unused = makers.write_jsonl(tmp_path / "c.jsonl", [row | {"prompt": [8, *row["prompt"]]} for row in rows])
    train(data_path=f"{mixed},{unused}", data_weights=(1, 0), output_dir=tmp_path / "mixture", **flags)
    assert "an epoch is 8 roll-outs, from the 3 of 5 problems" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("labels", "flags", "message"),
    [
        ([1, 1], {}, "there is none"),
        ([1, 0.5], {"num_labels": 1}, "not fractions"),
        ([1, 0], {"total_batch_size": 3}, "an even --total-batch-size"),
        ([1, 0], {"prompt_value": True}, "give one"),
        ([1, 0], {"head": "linear"}, "a head that gives logits"),
    ],
)
def test_what_cannot_be_balanced_is_refused(refused, tmp_path, labels, flags, message):
    data = makers.write_jsonl(tmp_path / "few.jsonl", [{"prompt": [6], "completions": [[7], [8]], "labels": labels}])
    assert message in refused(data_path=data, balance_labels=True, eval_every=0, **flags)

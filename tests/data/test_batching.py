"""The sampler, the packing and the deal."""

from collections import Counter

import numpy as np
import pytest

from tests import makers
from tests.data.test_loading import load
from verifier.data.batching.load_balance import Budget, assign
from verifier.data.batching.packing import pack
from verifier.data.batching.sampler import Index, Sampler
from verifier.objectives.pairwise import PairSampler

PROBLEMS = np.repeat(np.arange(6), [8, 1, 5, 4, 9, 3])


def stream(seed, steps, batch_size=7, group_size=4):
    sampler = Sampler(PROBLEMS, batch_size, group_size, seed)
    return np.concatenate([sampler.batch(step) for step in range(1, steps + 1)]).tolist()


@pytest.mark.parametrize("batch_size", [1, 7, 30, 100])
def test_each_epoch_holds_each_roll_out_once_whatever_the_batch_size(batch_size):
    drawn = stream(0, 90, batch_size)
    assert len(drawn) == 90 * batch_size
    epochs = [drawn[start : start + 30] for start in (0, 30, 60)]
    assert all(sorted(epoch) == list(range(30)) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]


def test_a_step_does_not_depend_on_the_steps_asked_before():
    assert Sampler(PROBLEMS, 7, 4, 0).batch(50).tolist() == stream(0, 50)[-7:]
    assert len(Sampler(PROBLEMS, 7, 4, 0).batch(10**9)) == 7


def test_another_seed_gives_another_order():
    assert stream(0, 4) != stream(1, 4)


def test_a_small_group_is_drawn_together():
    drawn = stream(3, 1, batch_size=30)
    for group in ([0, 1, 2, 3], [4, 5, 6, 7], [9, 10, 11, 12], [18, 19, 20, 21], [27, 28, 29]):
        assert drawn[drawn.index(group[0]) :][: len(group)] == group


def test_a_pair_is_a_correct_and_a_failed_roll_out_of_one_problem():
    labels = np.array([1, 0, 2, 1, 0, 0, 0, 0, 1, *[1] * 5, *[2] * 4, *[0] * 8, 1, 0, 1, 2])
    sampler = PairSampler(Index(PROBLEMS, labels, PROBLEMS, np.zeros(30, bool)), 10, 4, seed=0)
    correct, failed = np.concatenate([sampler.batch(step) for step in range(1, 21)]).T
    assert len(correct) == 100
    assert (PROBLEMS[correct] == PROBLEMS[failed]).all()
    assert (labels[correct] == 1).all() and (labels[failed] != 1).all()
    assert {*correct, *failed} == set(np.flatnonzero(np.isin(PROBLEMS, [0, 4, 5])))


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_holds_each_distinct_prefix_once(seed):
    sequences = makers.random_sequences(np.random.default_rng(seed), 15, 12)
    packed = pack(sequences)
    assert len(packed.tokens) == len({tuple(s[: i + 1]) for s in sequences for i in range(len(s))})
    for sequence, path in zip(sequences, packed.paths, strict=True):
        assert packed.tokens[path].tolist() == sequence
        assert packed.positions[path].tolist() == list(range(len(sequence)))


@pytest.mark.parametrize("ranks", [1, 3, 50])
@pytest.mark.parametrize("budget", [Budget(1), Budget(60), Budget(10_000, roll_outs=3), Budget(10_000, pair_cost=0.1)])
def test_a_deal_holds_the_batch_and_keeps_to_the_budget(tokens_file, ranks, budget):
    data = load(tokens_file)
    chosen = np.random.default_rng(0).choice(data.selected, 40)
    batches = [batch.ravel() for batches in assign(data, chosen[:, None], ranks, budget) for batch in batches]
    assert Counter(np.concatenate(batches).tolist()) == Counter(chosen.tolist())
    for batch in batches:
        tokens = len(pack([data.example(roll_out).ids for roll_out in batch]).tokens)
        assert tokens <= budget.tokens or len(batch) == 1
        assert len(batch) <= (budget.roll_outs or 40)


def test_ranks_are_balanced_by_work_and_not_by_count(tmp_path):
    rows = [{"roll_in_ids": [[i]], "roll_outs_ids": [[9] * n], "labels": [1]} for i, n in enumerate([99, *[9] * 10])]
    data = load(makers.write_jsonl(tmp_path / "d.jsonl", rows))
    by_rank = assign(data, data.selected[:, None], 2, Budget(1000))
    assert [sum(data.lengths(batch.ravel()).sum() for batch in batches) for batches in by_rank] == [100, 100]


def test_a_small_group_is_the_nested_roll_ins_of_one_trace(tmp_path):
    cuts = [(trace, cut) for cut in (3, 9, 5, 7) for trace in (20, 30, 40)]
    row = {
        "roll_in_ids": [[6] + [t] * c for t, c in cuts],
        "roll_outs_ids": [[50 + c] for _, c in cuts],
        "labels": [1] * 12,
    }
    data = load(makers.write_jsonl(tmp_path / "d.jsonl", [row]))
    sampler = Sampler(data.index["problem"], 4, 4, seed=0)
    assert all(len({data.example(i).ids[1] for i in sampler.batch(step)}) == 1 for step in (1, 2, 3))

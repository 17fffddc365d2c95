"""Each estimator against going through the subsets one by one."""

import tracemalloc
from itertools import combinations

import numpy as np
import pytest

from verifier.evaluation import selection


def brute_force(total, n, accuracy):
    return np.mean([accuracy(list(subset)) for subset in combinations(range(total), n)])


@pytest.mark.parametrize("seed", range(20))
def test_estimators_equal_the_mean_over_all_subsets(seed):
    rng = np.random.default_rng(seed)
    total = int(rng.integers(1, 8))
    answers, values = rng.integers(-1, 3, total), rng.integers(0, 4, total) / 4
    correct = answers == 0

    def best(subset):
        return np.mean([correct[i] for i in subset if values[i] == values[subset].max()])

    def any_correct(subset):
        return correct[subset].any()

    def voted(subset, weights):
        tally = {a: sum(weights[i] for i in subset if answers[i] == a) for a in set(answers[subset]) - {-1}}
        return np.mean([a == 0 for a, weight in tally.items() if weight == max(tally.values())] or [0])

    for n in range(1, total + 1):
        assert selection.best_of_n(values, correct, n) == pytest.approx(brute_force(total, n, best))
        assert selection.best_of_n(correct, correct, n) == pytest.approx(brute_force(total, n, any_correct))
        for weights in (np.ones(total), values):
            expected = brute_force(total, n, lambda subset: voted(subset, weights))  # noqa: B023
            assert selection.vote(answers, weights, correct, n) == pytest.approx(expected)


def test_a_large_group_is_exact_for_best_of_n_and_close_for_votes():
    from scipy.stats import hypergeom

    correct = np.arange(64) < 36
    assert selection.best_of_n(correct * 1.0, correct, 4) == pytest.approx(hypergeom.sf(0, 64, 36, 4))
    assert selection.vote(correct * 1, np.ones(64), correct, 9) == pytest.approx(hypergeom.sf(4, 64, 36, 9), abs=0.03)


def test_a_vote_among_thousands_takes_little_memory():
    answers = np.where(np.arange(3000) < 600, 0, np.arange(3000))
    tracemalloc.start()
    accuracy = selection.vote(answers, np.ones(3000), answers == 0, 1024)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert accuracy == 1 and peak < 40e6


def test_the_interval_is_the_usual_one_for_a_proportion():
    estimate = selection.estimate([0.0, 1.0] * 200)
    assert estimate == pytest.approx((0.5, 0.5 - 0.049, 0.5 + 0.049, 400), abs=0.006)


@pytest.mark.parametrize("problems", [1, 6, 40])
def test_right_on_every_problem_has_the_exact_binomial_interval(problems):
    from scipy.stats import binomtest

    for right in (0, problems):
        found = selection.estimate([right / problems] * problems)
        assert (found.low, found.high) == pytest.approx(binomtest(right, problems).proportion_ci())

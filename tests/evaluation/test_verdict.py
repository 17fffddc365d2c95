"""What `evaluate` concludes: the verdict, and what the verifier is worth to an audit."""

from collections import Counter

import numpy as np
import pytest

from tests.evaluation.test_evaluate import evaluate  # noqa: F401
from verifier.evaluation import audit_costs
from verifier.evaluation.outcomes import Outcomes
from verifier.evaluation.printout import verdict_sentences
from verifier.evaluation.summary import summarize

# ruff: noqa: F811


def summary_of(problems, values, lengths, labels=(1, 1, 0, 0)):
    """Of so many problems that are all alike."""
    tiled = {"values": values, "lengths": lengths, "labels": labels, "answers": [-1] * 4, "marked": [False] * 4}
    order = np.arange(4 * problems)
    rest = {"token_scores": None, "length_unit": "tokens", "first_errors": None, "step_threshold": 0.5}
    arrays = {name: np.tile(row, problems) for name, row in tiled.items()}
    return summarize(Outcomes(order=order, problems=order // 4, counts=Counter(), contents=[], **arrays, **rest))


@pytest.mark.parametrize(
    ("arguments", "verdict", "words"),
    [
        ((30, [0.9, 0.8, 0.2, 0.1], [5, 5, 5, 5]), "better", "beats both"),
        ((6, [0.9, 0.8, 0.2, 0.1], [5, 5, 5, 5]), "unclear", "not shown to beat length"),
        ((30, [0.9, 0.8, 0.2, 0.1], [1, 2, 3, 4]), "unclear", "not shown to beat length"),
        ((60, [0.9, 0.2, 0.8, 0.1], [4, 3, 2, 1]), "unclear", "loses to length"),
        ((30, [0.5, 0.5, 0.5, 0.5], [5, 5, 5, 5]), "unclear", "not shown to beat a random pick"),
        ((30, [0.1, 0.2, 0.8, 0.9], [5, 5, 5, 5]), "worse", "worse than a random pick"),
        ((3, [0.1, 0.2, 0.8, 0.9], [5, 5, 5, 5]), "unclear", "not shown to beat a random pick"),
        ((30, [0.1, 0.2, 0.8, 0.9], [5, 5, 5, 5], [1] * 4), "unclear", "nothing to choose among"),
    ],
)
def test_the_verdict_needs_a_lead_that_the_number_of_problems_can_bear(arguments, verdict, words):
    summary = summary_of(*arguments)
    assert summary["verdict"] == verdict and words in verdict_sentences(summary)[0]
    assert all(low < high for low, high in summary["intervals"]["best_of_n"].values())


def test_a_bad_verifier_is_called_so_first_and_in_words(evaluate, capsys):
    rows = [{"prompt": f"q{i}", "completions": ["a", "b"], "labels": [1, 0], "value": [0.25, 0.75]} for i in range(9)]
    summary, page = evaluate(rows)
    printed = capsys.readouterr().out
    assert summary["mse_ratio"] == 0.75**2 / 0.25
    assert printed.index("Verdict: worse.") < printed.index("warning: mse_ratio is 2.250") < printed.index("Ranking")
    assert page.text.index("Verdict: worse.") < page.text.index("a constant predicts") < page.text.index("AUROC within")
    assert "1/816.758-109%" in page.text  # 1 + 7 x 2.25, and 7/8 x (1 - 2.25)


def test_the_audits_costs_are_those_of_simulated_audits():
    rng = np.random.default_rng(0)
    values = rng.beta(0.2, 0.2, 400_000)
    labels, draws = rng.random(len(values)) < values, rng.random(len(values))
    ratio = np.mean((labels - values) ** 2) / labels.var()

    def noise(values, p):
        return np.var(values + (labels - values) * (draws < p) / p) / labels.var()

    found = [audit_costs.noise(x, 1 / 8) for x in (ratio, 1)]
    assert found == pytest.approx([noise(values, 1 / 8), noise(labels.mean(), 1 / 8)], rel=0.03)
    saved = audit_costs.calls_saved(ratio, 1 / 8)
    assert noise(labels.mean(), 1 / 8 / (1 - saved)) == pytest.approx(found[0], rel=0.03)

    costs = {p: (1 + 10 * p) * noise(values, p) / 11 for p in (0.05, 0.1, 0.2, 0.4, 0.8)}
    best = min(costs, key=costs.get)
    assert audit_costs.cheapest_audit(ratio, 10) == pytest.approx([best, costs[best]], rel=0.03)


@pytest.mark.parametrize(("ratio", "expected"), [(0, (0, 0.25)), (0.9, (1, 1)), (1, (1, 1)), (3, (1, 1))])
def test_a_perfect_verifier_needs_no_judge_and_a_poor_one_needs_it_always(ratio, expected):
    assert audit_costs.cheapest_audit(ratio, 3) == expected

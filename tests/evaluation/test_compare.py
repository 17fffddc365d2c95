import json
from itertools import combinations

import numpy as np
import pytest

from tests import launch
from tests.evaluation.test_evaluate import SCORED, Page, flat
from tests.evaluation.test_metrics import pairwise_auroc
from tests.makers import write_jsonl
from verifier.evaluate import EvaluateConfig, evaluate, main
from verifier.evaluation.comparison import verdict
from verifier.runtime.errors import UserError


@pytest.fixture
def compare(tmp_path):
    def run(first, *others, **flags):
        paths = [str(write_jsonl(tmp_path / f"<i>{i}.jsonl", rows)) for i, rows in enumerate([first, *others])]
        return evaluate(EvaluateConfig(data_path=paths[0], compare=tuple(paths[1:]), output_dir=tmp_path, **flags))

    return run


def test_paired_intervals_equal_a_plain_bootstrap_and_see_what_unpaired_ones_miss(compare):
    rng = np.random.default_rng(1)
    labels = np.tile([1, 1, 0, 0], (80, 1))
    a = (rng.normal(size=(80, 4)) + labels * rng.normal(0.3, 1.5, (80, 1))).round(1)
    b = (a + 0.3 * labels + rng.normal(0, 0.1, a.shape)) * 40
    first, second = (
        [
            {"prompt": f"q{i}", "completions": list("wxyz"), "labels": [1, 1, 0, 0], "value": row}
            for i, row in enumerate(x.tolist())
        ]
        for x in (a, b)
    )
    found = compare(first, second[::-1])["comparison"]
    within = np.array([[pairwise_auroc(row, labels[0]) for row in x] for x in (a, b)])
    picked = np.array([[labels[0][row == row.max()].mean() for row in x] for x in (a, b)])
    # [sides, i, j]: problem i's correct roll-outs against problem j's wrong ones
    across = np.array([[[pairwise_auroc([*i[:2], *j[2:]], labels[0]) for j in x] for i in x] for x in (a, b)])
    draws = rng.integers(80, size=(2000, 80))
    for metric, measure in [
        (found["auroc_within"], lambda draw: within[:, draw].mean(1)),
        (found["best_of_n"][4], lambda draw: picked[:, draw].mean(1)),
        (found["auroc_last"], lambda draw: across[:, draw[:, None], draw].mean((1, 2))),
    ]:
        resampled = np.array([measure(draw) for draw in draws])
        expected = np.quantile(resampled[:, 1] - resampled[:, 0], [0.025, 0.975])
        assert metric["values"] == pytest.approx(measure(np.arange(80)))
        assert metric["intervals"][1] == pytest.approx(expected, abs=0.12 * np.ptp(expected))
        assert np.quantile(resampled[:, 0], 0.975) > np.quantile(resampled[:, 1], 0.025)
        assert metric["intervals"][1][0] > 0


@pytest.mark.parametrize(("problems", "expected"), [(3, "unclear"), (12, "better")])
def test_winning_on_each_of_a_few_problems_is_not_yet_better(compare, problems, expected):
    rows = [{"prompt": f"q{i}", "completions": ["a", "b"], "labels": [1, 0]} for i in range(problems)]
    found = compare(*([row | {"value": value} for row in rows] for value in ([0, 1], [1, 0])))["comparison"]
    assert {verdict(x, 1) for x in (found["auroc_within"], found["auroc_last"], found["best_of_n"][2])} == {expected}


def test_the_side_with_the_lower_mse_ratio_is_better(compare, capsys):
    rows = [{"prompt": f"q{i}", "completions": ["a", "b"], "labels": [1, 0]} for i in range(12)]
    found = compare(*([row | {"value": value} for row in rows] for value in ([0.6, 0.4], [0.9, 0.1])))["comparison"]
    assert found["mse_ratio"]["values"] == pytest.approx([0.4**2 / 0.25, 0.1**2 / 0.25])
    assert (verdict(found["mse_ratio"], 1), verdict(found["auroc_within"], 1)) == ("better", "unclear")
    assert "-0.600" in capsys.readouterr().out


def test_fractional_labels_are_used_as_they_are_on_every_side(compare, tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.permuted(np.tile([0, 0.1, 0.1, 0.3, 0.45], (12, 1)), axis=1) * rng.integers(1, 3, (12, 1))
    sides = (labels + rng.random((2, 12, 5))).round(1) / 2
    rows = [{"prompt": f"q{i}", "completions": list("abcde"), "labels": y} for i, y in enumerate(labels.tolist())]
    summary = compare(*([row | {"value": v} for row, v in zip(rows, x.tolist(), strict=True)] for x in sides))

    def best_of_3(scores):
        subsets = [
            (v[list(s)], y[list(s)]) for v, y in zip(scores, labels, strict=True) for s in combinations(range(5), 3)
        ]
        return np.mean([y[v == v.max()].mean() for v, y in subsets])

    found = summary["comparison"]
    within = [np.mean(list(map(pairwise_auroc, x, labels))) for x in sides]
    assert found["auroc_within"]["values"] == pytest.approx(within)
    assert found["auroc_last"]["values"] == pytest.approx([pairwise_auroc(x, labels) for x in sides])
    assert found["best_of_n"][3]["values"] == pytest.approx(list(map(best_of_3, sides)))
    assert [summary[name] for name in ("random_pick", "auroc_within", "mse_ratio")] == pytest.approx(
        [labels.mean(), within[0], np.mean((labels - sides[0]) ** 2) / labels.var()]
    )
    assert [summary[name][3] for name in ("best_of_n", "pass_at_n")] == pytest.approx(
        [best_of_3(sides[0]), best_of_3(labels)]
    )
    text = Page(tmp_path / "report.html").text
    assert "labels are fractions" in text and "labelled 0.3" in text


def test_another_order_layout_and_scale_change_no_rank_metric(compare, tmp_path):
    logits = [row | {"value": 30 * row["value"] - 12} for row in flat(SCORED)[::-1]]
    summary = compare(logits, SCORED)
    assert summary["comparison"]["auroc_within"]["values"] == [0.5, 0.5]
    assert summary["comparison"]["auroc_last"]["intervals"] == [None, [0, 0]]
    assert summary["comparison"]["mse_ratio"] is None
    assert "majority" in summary and "weighted_majority" not in summary
    assert not summary["calibration"] and not summary["last_token"] and summary["mse_ratio"] is None
    page = Page(tmp_path / "report.html")
    assert "not all from 0 to 1" in page.text and "Brier" not in page.text
    assert "<i>1.jsonl" in page.text and ("i", {}) not in page.tags
    assert "weighted_majority" in compare(SCORED, logits)


def test_a_roll_out_in_two_pairs_keeps_the_score_that_it_has_in_each(compare):
    pairs = [
        {"prompt": "q", "chosen": "a", "rejected": x, "value": value} for x, value in (("b", [2, 1]), ("c", [9, 8]))
    ]
    assert compare(pairs, pairs[::-1])["comparison"]["auroc_within"]["values"] == [1, 1]


def test_a_roll_out_that_one_side_lacks_a_value_for_is_left_out_of_all(compare):
    summary = compare(SCORED, SCORED, [SCORED[0] | {"value": [0.3, 0.2, None]}, SCORED[1]])
    assert summary["n_rollouts"] == 5 and summary["auroc_within"] == 1
    assert summary["comparison"]["auroc_within"]["values"] == [1, 1, 1]
    assert summary["comparison"]["auroc_within"]["intervals"] == [None] * 3
    assert "2.jsonl has no value for 1 " in summary["comparison"]["notes"][0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([SCORED[1], SCORED[0] | {"labels": [1, 0, 0]}], "1.jsonl, row 2: .* label .*0.jsonl, row 1"),
        ([SCORED[0], SCORED[1] | {"prompt": "5?"}], "1.jsonl, row 2: .* no match"),
        (SCORED[:1], "0.jsonl, row 2: .* no match"),
        (SCORED + SCORED[:1], "1.jsonl, row 3: .* no match"),
        ([SCORED[0] | {"value": [1, 2, "inf"]}, SCORED[1]], "row 1: .* finite"),
    ],
)
def test_files_that_differ_are_refused_with_the_row(compare, rows, message):
    with pytest.raises(UserError, match=message):
        compare(SCORED, rows)


def test_a_model_scores_into_its_own_file_and_never_over_a_compared_one(value_model, tmp_path):
    data = write_jsonl(tmp_path / "in.jsonl", SCORED)
    launch.command("evaluate", data_path=data, model_path=value_model, output_dir=tmp_path)
    alone = json.loads((tmp_path / "summary.json").read_text())
    main(["--data-path", str(data), "--output-dir", str(tmp_path), "--compare", str(value_model), str(data)])
    found = json.loads((tmp_path / "summary.json").read_text())["comparison"]
    assert "comparison" not in alone
    assert found["auroc_last"]["values"] == pytest.approx([5.5 / 9, alone["auroc_last"], 5.5 / 9])
    sides = (str(value_model), str(tmp_path / "scored-2.jsonl"))
    with pytest.raises(UserError, match="would replace the input"):
        evaluate(EvaluateConfig(data_path=str(data), output_dir=tmp_path, compare=sides))

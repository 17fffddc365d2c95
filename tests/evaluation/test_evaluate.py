import json
import os
import re
import time
from html.parser import HTMLParser

import pytest

from tests import launch
from tests.makers import write_jsonl
from verifier.runtime.workers import Failure, Workers

SCORED = [
    {
        "prompt": "half?",
        "answer": "\\frac{1}{2}",
        "completions": ["so \\boxed{0.5}", "it is \\boxed{\\frac{2}{4}}", "\\boxed{3}"],
        "labels": [1, 1, 0],
        "value": [0.3, 0.2, 0.95],
    },
    {
        "prompt": "<b>4?</b>",
        "answer": "2 + 2 = 4\n#### 4",
        "completions": ["so we get A: 4", "A: 5", "<script>x</script> A: 5"],
        "labels": [1, 0, 0],
        "value": [0.8, 0.1, 0.2],
    },
]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def evaluate(tmp_path):
    def run(rows, **flags):
        launch.command("evaluate", data_path=write_jsonl(tmp_path / "in.jsonl", rows), output_dir=tmp_path, **flags)
        return json.loads((tmp_path / "summary.json").read_text()), Page(tmp_path / "report.html")

    return run


def flat(rows):
    return [
        {
            "prompt": row["prompt"],
            "completion": row["completions"][i],
            "label": row["labels"][i],
            "value": row["value"][i],
        }
        for i in range(3)
        for row in rows
    ]


def unlabelled(rows):
    return [{name: cell for name, cell in row.items() if name != "labels"} for row in rows]


@pytest.mark.parametrize("layout", [list, flat, unlabelled])
def test_the_metrics_are_those_worked_out_on_paper(evaluate, layout):
    summary, page = evaluate(layout(SCORED))
    assert (summary["auroc_within"], summary["auroc_last"]) == pytest.approx((0.5, 5.5 / 9))
    assert summary["best_of_n"] == pytest.approx({"1": 0.5, "2": 0.5, "3": 0.5})
    assert summary["pass_at_n"] == pytest.approx({"1": 0.5, "2": 5 / 6, "3": 1})
    assert summary["majority"] == pytest.approx({"1": 0.5, "2": 0.5, "3": 0.5})  # 0.5 and 2/4 vote together
    assert summary["weighted_majority"] == pytest.approx({"1": 0.5, "2": 0.5, "3": 0.5})
    assert (summary["length"]["prefers"], summary["length"]["auroc_within"]) == ("longer", 0.75)
    assert (
        page.text.index("value 0.950, incorrect")
        < page.text.index("value 0.200, correct")
        < page.text.index("value 0.100")
    )


def test_the_report_fetches_nothing_and_shows_markup_as_text(evaluate, value_model, tmp_path):
    summary, page = evaluate(SCORED, model_path=value_model)
    assert "<script>x</script> A: 5<end>" in page.text and "<b>4?</b>" in page.text
    assert not [tag for tag, attributes in page.tags if tag == "script" or {"src", "href"} & attributes.keys()]
    assert summary["by_position"][0]["tokens"] == 6 * summary["by_position"][0]["stop"]
    assert summary["length"]["unit"] == "tokens"


def test_the_sharpest_drop_is_marked_and_missing_answers_leave_the_votes_out(evaluate):
    row = {"prompt": "q", "completion": "I am", "token_texts": list("I am"), "token_values": [0.9, 0.8, 0.25, 0.1]}
    summary, page = evaluate(
        [row | {"label": 1, "value": 0.1}, row | {"label": 0, "value": None, "token_values": None}]
    )
    assert [a["title"] for _, a in page.tags if "title" in a and "drop" in a["class"]] == ["0.250"]
    assert "majority" not in summary and summary["auroc_last"] is None
    assert "votes are left out" in page.text and "1 roll-outs have no value" in page.text


def test_copies_are_listed_once_and_the_calibration_line_skips_nearly_empty_bins(evaluate):
    counts = {0.05: 30, 0.75: 2, 0.85: 20, 0.95: 40}
    rows = [{"prompt": "q", "completion": f"a{v}", "label": 0, "value": v} for v, n in counts.items() for _ in range(n)]
    _, page = evaluate([*rows, rows[-1] | {"label": 1}])
    assert re.findall(r"value (\S+, \w+(?:, \d+ times)?)", page.text.partition("mistakes first")[2]) == [
        "0.950, incorrect, 40 times",
        "0.850, incorrect, 20 times",
        "0.750, incorrect, 2 times",
        "0.950, correct",
        "0.050, incorrect, 30 times",
    ]
    calibration = [a["points"].split() for tag, a in page.tags if tag == "polyline"][-2:]
    assert [[float(point.split(",")[0]) for point in line] for line in calibration] == [[42, 380], [329.3, 363.1]]
    assert page.text.count("mean label: ") == 4


def test_a_reward_that_counts_characters_shows(evaluate):
    rows = [{"prompt": str(i // 4), "completion": "." * (i + 1), "label": i % 2, "value": i / 20} for i in range(20)]
    assert evaluate(rows)[0]["length"]["value_correlation_within"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "q", "completion": "a", "label": 1}, "pass --model-path"),
        ({"prompt": "q", "completion": "a", "value": 0.5}, "--label-key"),
        ({"prompt": "q", "completion": "a", "label": 1, "value": 7}, "from 0 to 1"),
        ({"prompt": "q", "completion": "a", "answer": float("nan"), "value": 0.5}, "1: the gold answer is empty"),
    ],
)
def test_a_file_that_cannot_be_evaluated_is_refused(evaluate, capsys, row, message):
    with pytest.raises(SystemExit, match="2"):
        evaluate([row])
    assert message in capsys.readouterr().err


def test_among_fractions_only_the_word_means_unfinished(evaluate, capsys):
    rows = [{"prompt": "q", "completion": "a", "value": 0.5, "label": label} for label in (2, "unfinished", 0.5)]
    assert evaluate(rows[1:])[0]["random_pick"] == 0.25
    with pytest.raises(SystemExit, match="2"):
        evaluate(rows)
    assert "rewards on another scale" in capsys.readouterr().err


def test_a_call_that_hangs_raises_or_crashes_fails_alone():
    with Workers(0.3, time.time) as workers:
        assert workers.map(time.sleep, [(60,), (0,)]) == [Failure("no result in 0.3 s"), None]
        assert "ValueError" in workers.map(int, [("x",)])[0].reason
        assert isinstance(workers.map(os._exit, [(3,)])[0], Failure)
        assert workers.map(int, [("7",)]) == [7]


def test_the_headline_is_an_n_that_most_problems_have_and_each_n_has_its_baseline(evaluate):
    def row(i, labels):
        return {"prompt": f"q{i}", "completions": list("abc"), "labels": labels, "value": [0.9, 0.5, 0.1]}

    summary, page = evaluate([row(0, [1, 1, 1])] * 2 + [row(i, [0, 0, 0]) for i in range(1, 5)])
    assert (summary["headline_n"], summary["random_pick_at_n"]["3"], summary["random_pick_at_n"]["6"]) == (3, 0.2, 1)
    assert "Best of 30.200" in page.text and "On 5 problems. A random pick: 0.200" in page.text


def test_where_the_largest_groups_are_the_easiest_all_problems_are_shown_too(evaluate, capsys):
    def row(i, answers, values):
        labels, completions = [int(x == i) for x in answers], [f"\\boxed{{{x}}}" for x in answers]
        return {"prompt": f"q{i}", "completions": completions, "labels": labels, "value": values}

    easy = [row(i, [i] * 4, [0.5] * 4) for i in range(10, 20)]
    values = [[0.9, 0.2, 0.1]] * 20 + [[0.5, 0.3, 0.3]] * 5 + [[0.5, 0.6, 0.1]] * 5
    hard = [row(i, [i, 0, 0], row_values) for i, row_values in enumerate(values, 20)]
    summary, page = evaluate(easy + hard)
    every = summary["among_all"]
    assert summary["best_of_n"]["4"] == summary["random_pick_at_n"]["4"] == 1
    assert [every[x] for x in ("best_of_n", "majority", "weighted_majority", "pass_at_n")] == [0.875, 0.25, 0.75, 1]
    assert every["gain_over_random"] == pytest.approx(0.375)
    assert 0.2 < every["intervals"]["gain_over_random"][0] < 0.375 < every["intervals"]["gain_over_random"][1] < 0.55
    sentence = (
        "On all 40 problems, with up to 4 roll-outs each, its pick scores 0.875, against 0.500 at random and "
        "1.000 by length. Its gain over a random pick is +0.375"
    )
    assert sentence in page.text and "all400.500" in page.text
    printed = " ".join("".join(capsys.readouterr()).split())
    assert sentence in printed and "N = 3 all" in printed

    summary, page = evaluate(hard)
    assert summary["among_all"]["best_of_n"] == summary["best_of_n"]["3"] and "its pick" not in page.text


def test_null_labels_are_left_out_and_counted(evaluate):
    summary, page = evaluate([SCORED[0] | {"labels": [1, None, 0]}, SCORED[1] | {"labels": None}])
    assert (summary["n_rollouts"], summary["random_pick"]) == (2, 0.5)
    assert "4 roll-outs have a null label" in page.text


def test_grading_knows_that_the_prompt_opened_the_reasoning_and_counts_what_does_not_parse(evaluate):
    replies = ["Say \\boxed{7:00}", "hm</think>\\boxed{7:00}", "hm</think>\\boxed{2:00}", "</think>\\boxed{5:00}"]
    summary, _ = evaluate([{"prompt": "When?<think>\n", "completions": replies, "answer": "7:00", "value": [0.5] * 4}])
    assert (summary["n_rollouts"], summary["random_pick"]) == (4, 0.25)


def test_votes_do_not_depend_on_the_order(evaluate):
    replies = [("\\boxed{y<2}", 1)] * 2 + [("\\boxed{(-\\infty,2)}", 1)] * 2 + [("\\boxed{y<3}", 0)] * 3
    rows = [
        {"prompt": f"q{step}", "completion": text, "label": label, "value": 0.5}
        for step in (1, -1)
        for text, label in replies[::step]
    ]
    assert evaluate(rows)[0]["majority"]["7"] == 1


def test_a_file_that_a_spreadsheet_saved_again_is_read(tmp_path):
    lines = ["PROMPT;COMPLETION;LABEL;VALUE;TURN_VALUES", "q;a;1;0,608;[0.608]", "q;b;0;0,25;[0.25]", "q;c;0;;"]
    (tmp_path / "in.csv").write_text("\n".join(lines))
    launch.command("evaluate", data_path=tmp_path / "in.csv", output_dir=tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["last_token"]["brier"] == pytest.approx((0.392**2 + 0.25**2) / 2)

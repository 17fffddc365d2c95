import csv
import json

import pytest

from tests import launch, makers
from tests.evaluation.test_evaluate import evaluate  # noqa: F401
from tests.makers import read_jsonl

# ruff: noqa: F811
STEPS = ["one", "<i>two</i>", "three"]
SOLUTIONS = [  # (first error, step values)
    (1, [0.9, 0.2, 0.1]),
    (0, [0.4, 0.9, 0.9]),
    (2, [0.9, 0.3, 0.1]),
    (-1, [0.9, 0.5, 0.8]),
    (-1, [0.9, 0.9, 0.45]),
]
ROWS = [{"prompt": "q", "completions": STEPS, "label": k, "value": v[-1], "step_values": v} for k, v in SOLUTIONS]
FLAGS = {"steps": True, "first_error_key": "label"}


def with_step_labels(rows):
    labels = {-1: [True] * 3, 0: [False, True, True], 1: [True, False, False], 2: [True, True, False]}
    return [row | {"label": labels[row["label"]]} for row in rows]


def grouped(rows):
    return [{name: [row[name] for row in rows] for name in rows[0]} | {"prompt": "q"}]


def process(summary):
    return [summary[f"process_{name}"] for name in ("accuracy_with_error", "accuracy_without_error", "f1")]


@pytest.mark.parametrize(
    ("rows", "flags"),
    [(ROWS, FLAGS), (grouped(ROWS), FLAGS), (with_step_labels(ROWS), {}), (grouped(with_step_labels(ROWS)), {})],
)
def test_the_f1_is_the_one_worked_out_on_paper(evaluate, rows, flags):
    summary, _ = evaluate(rows, **flags | {"steps": True})
    assert process(summary) == pytest.approx([2 / 3, 1 / 2, 4 / 7])
    assert summary["random_pick"] == pytest.approx(2 / 5)


def test_the_threshold_moves_the_prediction_and_an_outcome_column_is_still_read(evaluate):
    summary, _ = evaluate([row | {"right": True} for row in ROWS], **FLAGS, step_threshold=0.25, label_key="right")
    assert process(summary) == pytest.approx([2 / 3, 1, 4 / 5]) and summary["random_pick"] == 1


def test_first_errors_are_read_from_csv(tmp_path):
    with (tmp_path / "in.csv").open("w") as file:
        csv.writer(file).writerows([ROWS[0], *(row.values() for row in ROWS)])
    launch.command("evaluate", data_path=tmp_path / "in.csv", output_dir=tmp_path, **FLAGS)
    assert json.loads((tmp_path / "summary.json").read_text())["process_f1"] == pytest.approx(4 / 7)


def test_the_report_marks_both_first_errors(evaluate):
    summary, page = evaluate([ROWS[2]], **FLAGS)
    assert "predicted first error<i>two</i>" in page.text and "labelled first errorthree" in page.text
    assert process(summary) == [0, None, None]


def test_a_truncated_solution_is_not_taken_for_one_without_an_error(evaluate):
    summary, page = evaluate([*ROWS, ROWS[3] | {"step_values": [0.9, None, None]}], **FLAGS)
    assert summary["process_f1"] == pytest.approx(4 / 7) and "1 solutions have a step with no value" in page.text


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"label": 3}, {}, "from 0 to 2"),
        ({"label": True}, {}, "from 0 to 2"),
        ({"step_values": [0.9]}, {}, "an entry for each"),
        ({}, {"first_error_key": "where"}, "where is not among"),
        ({}, {"steps": False}, "need --steps"),
        ({}, {"step_threshold": 50}, "at least 0 and at most 1"),
    ],
)
def test_steps_that_cannot_be_evaluated_are_refused(evaluate, capsys, change, flags, message):
    with pytest.raises(SystemExit, match="2"):
        evaluate([ROWS[0] | change], **FLAGS | flags)
    assert message in capsys.readouterr().err


def test_one_command_gives_the_f1_of_plain_forward_passes(value_model, tmp_path, capsys):
    plain, tokenizer = makers.PaperModel.from_pretrained(value_model), makers.tokenizer()
    rows = [{"problem": f"p{i}", "steps": [f"a{i}", f"é{i * 7}", "cde"[i % 3]], "label": i % 4 - 1} for i in range(24)]

    def value(row, steps):
        text = f"<s><user>{row['problem']}<end>\n<assistant>" + "\n\n".join(row["steps"][:steps])
        return float(makers.plain_values(plain, [], tokenizer.encode(text))[-1])

    values = [[value(row, steps) for steps in (1, 2, 3)] for row in rows]
    threshold = sum(sorted(map(min, values))[11:13]) / 2
    predicted = [[*(i for i in range(3) if step_values[i] < threshold), -1][0] for step_values in values]
    hits = [row["label"] for row, guess in zip(rows, predicted, strict=True) if row["label"] == guess]
    wrong, right = (len(hits) - hits.count(-1)) / 18, hits.count(-1) / 6
    assert wrong and right

    (data := tmp_path / "bench.json").write_text(json.dumps(rows, indent=1))
    keys = {"prompt_key": "problem", "completion_key": "steps", "step_threshold": threshold}
    launch.command("evaluate", model_path=value_model, data_path=data, output_dir=tmp_path, **FLAGS, **keys)
    f1 = 2 * wrong * right / (wrong + right)
    assert process(json.loads((tmp_path / "summary.json").read_text())) == pytest.approx([wrong, right, f1])
    for row, expected in zip(read_jsonl(tmp_path / "scored.jsonl"), values, strict=True):
        assert row["step_values"] == pytest.approx(expected, abs=1e-5)
    printed = "".join(capsys.readouterr())
    assert f"{f1:.3f}" in printed.partition("process F1")[2] and printed.count("Reading each list") == 1


def test_a_pair_is_compared_within_its_row_only(evaluate, value_model):
    rows = [{"prompt": "q", "chosen": a, "rejected": b} for a, b in ("ab", "bc")]
    summary, _ = evaluate([rows[0] | {"value": [0.9, 0.6]}, rows[1] | {"value": [0.5, 0.1]}])
    assert (summary["n_problems"], summary["auroc_within"]) == (2, 1)
    assert evaluate(rows, model_path=value_model)[0]["n_problems_with_both_outcomes"] == 2


def test_whole_chats_get_the_values_of_their_prompts_and_completions(evaluate, value_model, tmp_path):
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "abc"}]
    evaluate([{"messages": chat, "label": 1}, {"prompt": "q", "completion": "abc", "label": 0}], model_path=value_model)
    joined, parts = read_jsonl(tmp_path / "scored.jsonl")
    assert joined["token_values"] == pytest.approx(parts["token_values"]) and "token_mask" not in joined


def test_only_what_the_policy_wrote_counts_by_token_and_the_rest_is_grey(evaluate, value_model, tmp_path):
    masks = [[1, 0, 0, 1], [1, 1, 1, 1], [0, 0, 0, 0]]
    row = {"roll_in_ids": [9], "roll_outs_ids": [[10, 11, 12, 13]] * 3, "roll_outs_mask": masks, "labels": [1, 0, 0]}
    summary, page = evaluate([row], model_path=value_model)
    (scored,) = read_jsonl(tmp_path / "scored.jsonl")
    assert scored["token_mask"] == [*masks[:2], None] and scored["value"][2] is None  # It has no token to be read at.
    assert [bucket["tokens"] for bucket in summary["by_position"]] == [2, 2]
    assert sum(attributes.get("class") == "unwritten" for _, attributes in page.tags) == 2


def test_a_token_mask_hides_values_from_the_metrics_and_the_sharpest_drop(evaluate):
    row = {"prompt": "q", "completion": "abc", "token_mask": [1, 0, 1], "value": 0.5}
    summary, page = evaluate(
        [row | {"label": 1, "token_values": [0.9, 0.0, 0.8]}, row | {"label": 0, "token_values": [0.1, 1.0, 0.2]}]
    )
    assert [bucket["metrics"]["auroc"] for bucket in summary["by_position"]] == [1, 1]
    assert page.text.count("sharpest drop from") == page.text.count("sharpest drop from 0.900 to 0.800") == 1

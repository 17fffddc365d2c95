"""Problems that the model was trained on count for nothing, however `evaluate` is reached."""

import json

import numpy as np
import pytest

from tests import launch
from tests.makers import read_jsonl, write_jsonl

ROWS = [{"prompt": f"Task {i // 2}, try {i % 2}", "completion": "a", "label": i % 2, "task": i // 2} for i in range(14)]


@pytest.fixture(scope="module")
def trained(lm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    flags = {"data_path": write_jsonl(folder / "data.jsonl", ROWS), "problem_key": "task"}
    launch.command("train", model_path=lm, output_dir=folder / "run", num_steps=1, eval_size=3, **flags)
    return flags | {"model_path": folder / "run"}


def evaluate(folder, **flags):
    launch.command("evaluate", output_dir=folder, **flags)
    return json.loads((folder / "summary.json").read_text())


def test_they_are_left_out_and_not_even_scored(trained, tmp_path):
    summary = evaluate(tmp_path, **trained)
    assert summary["notes"][0] == "4 of the 7 problems were trained on, and are left out."
    assert summary["auroc_within"] == pytest.approx(launch.column(trained["model_path"], "val/auroc_within")[-1])
    rows = read_jsonl(tmp_path / "scored.jsonl")
    assert (
        sorted((row["trained_on"], row["value"] is None) for row in rows) == [(False, False)] * 6 + [(True, True)] * 8
    )

    summary = evaluate(tmp_path, **trained, skip_trained=False)
    assert summary["n_problems"] == 7 and "flatters" in summary["notes"][0]
    others = write_jsonl(tmp_path / "new.jsonl", [row | {"prompt": f"Another {row['prompt']}"} for row in ROWS])
    assert "trained" not in str(evaluate(tmp_path, **trained | {"data_path": others})["notes"])


def test_they_are_left_out_when_score_runs_apart_with_an_export_and_on_every_side(trained, tmp_path, value_model):
    launch.command("export", model_path=trained["model_path"], output_dir=tmp_path / "copy", to="transformers")
    scored = tmp_path / "all.jsonl"
    launch.command("score", model_path=tmp_path / "copy", data_path=trained["data_path"], output_path=scored)
    assert evaluate(tmp_path, data_path=scored, problem_key="task")["n_problems"] == 3
    summary = evaluate(tmp_path, **trained | {"model_path": value_model}, compare=(trained["model_path"],))
    assert summary["comparison"]["auroc_within"]["problems"] == 3 and not summary["comparison"]["notes"]


@pytest.mark.parametrize(("trained_on", "verdict"), [(0, "better"), (30, "unclear"), (40, "unclear")])
def test_labels_that_were_learnt_by_heart_do_not_make_a_model_better(tmp_path, capsys, trained_on, verdict):
    rng = np.random.default_rng(0)
    rows = []
    for i in range(40):
        labels = rng.permutation([0, 0, 1, 1]).tolist()
        row = {"prompt": f"q{i}", "completions": list("abcd"), "labels": labels, "trained_on": i < trained_on}
        rows.append(row | {"value": labels if i < 30 else rng.random(4).tolist()})
    assert evaluate(tmp_path, data_path=write_jsonl(tmp_path / "in.jsonl", rows))["verdict"] == verdict
    assert ("cannot be judged on problems that it was trained on" in capsys.readouterr().out) == (trained_on == 40)

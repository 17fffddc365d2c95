"""The recipe's script and settings, with a tiny backbone and made-up solutions."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import makers


def solutions(path, numbers):
    rows = [{"prompt": f"{n} + 1?", "completions": [f"It is {n + 1}.", "No idea."], "labels": [1, 0]} for n in numbers]
    return makers.write_jsonl(path, rows)


@pytest.mark.slow
def test_it_ends_in_a_report_beside_the_baseline(tmp_path):
    recipe = shutil.copytree(Path(__file__).parents[1] / "recipes/gsm8k", tmp_path / "recipe")
    lm, settings = makers.save_lm(tmp_path / "lm", num_hidden_layers=20), recipe / "train.yaml"
    settings.write_text(settings.read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(lm)))
    files = solutions(tmp_path / "train.jsonl", range(16)), solutions(tmp_path / "test.jsonl", range(16, 28))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run([recipe / "run.sh", *files, tmp_path / "out"], env=os.environ | {"PATH": path}, check=True)
    assert json.loads((tmp_path / "out/model/model_2/config.json").read_text())["num_hidden_layers"] == 18
    assert all(good > bad for good, bad in (row["value"] for row in makers.read_jsonl(tmp_path / "out/ngram.jsonl")))
    assert "ngram" in (tmp_path / "out/report/report.html").read_text()

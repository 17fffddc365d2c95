"""The recipe's script and settings, with a tiny backbone and made-up solutions."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml

from tests import makers
from tests.launch import column, command
from verifier import Trainer

RECIPE = Path(__file__).parents[1] / "recipes/gsm8k"
LOSS = f"{RECIPE}/outcome_and_pairs.py:OutcomeAndPairs"


def solutions(path, numbers):
    rows = [{"prompt": f"{n} + 1?", "completions": [f"It is {n + 1}.", "No idea."], "labels": [1, 0]} for n in numbers]
    return makers.write_jsonl(path, rows)


def test_its_loss_is_the_outcome_at_every_token_plus_the_pair_at_the_last(value_model):
    prompt, completions, labels = [5, 6, 7], [[8, 9, 10, 11], [8, 12]], [1, 0]
    plain = makers.PaperModel.from_pretrained(value_model)
    logits = [makers.plain_logits(plain, prompt + completion)[len(prompt) :] for completion in completions]
    outcome = [F.cross_entropy(x, torch.full([len(x)], label)).item() for x, label in zip(logits, labels, strict=True)]
    correct, failed = (x[-1].softmax(0)[1].logit() for x in logits)
    found = Trainer.from_pretrained(value_model, objective=LOSS, p_dropout=0).step([prompt] * 2, completions, labels)
    assert found["train/loss"] == pytest.approx(np.mean(outcome) - F.logsigmoid(correct - failed).item(), rel=1e-5)


def test_its_loss_is_validated_on_balanced_batches_by_default(lm, tmp_path):
    data, run = solutions(tmp_path / "train.jsonl", range(10)), tmp_path / "run"
    command("train", model_path=lm, data_path=data, output_dir=run, objective=LOSS, num_steps=1)
    assert len(column(run, "val/loss")) == 2 and json.loads((run / "config.json").read_text())["balance_labels"]


@pytest.mark.parametrize(
    ("flags", "warned"),
    [
        ({"objective": LOSS, "balance_labels": False}, True),
        ({"objective": LOSS}, False),
        ({"train_bt_model": True}, False),
    ],
)
def test_probabilities_from_pairs_are_warned_of_unless_balanced(lm, tmp_path, capsys, flags, warned):
    data = solutions(tmp_path / "train.jsonl", range(16))
    run = {"output_dir": tmp_path / "run", "num_steps": 1, "total_batch_size": 4, "eval_every": 0}
    command("train", model_path=lm, data_path=data, **run, **flags)
    assert ("pulls the values to a half" in "".join(capsys.readouterr())) == warned


@pytest.mark.slow
def test_it_ends_in_a_report_beside_the_baseline(tmp_path):
    recipe = shutil.copytree(RECIPE, tmp_path / "recipe")
    lm, settings = makers.save_lm(tmp_path / "lm", num_hidden_layers=26), recipe / "train.yaml"
    settings.write_text(yaml.safe_dump(yaml.safe_load(settings.read_text()) | {"model-path": str(lm), "num-steps": 2}))
    files = solutions(tmp_path / "train.jsonl", range(16)), solutions(tmp_path / "test.jsonl", range(16, 28))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run([recipe / "run.sh", *files, tmp_path / "out"], env=os.environ | {"PATH": path}, check=True)
    assert json.loads((tmp_path / "out/model/model_2/config.json").read_text())["num_hidden_layers"] == 24
    assert all(good > bad for good, bad in (row["value"] for row in makers.read_jsonl(tmp_path / "out/ngram.jsonl")))
    assert "ngram" in (tmp_path / "out/report/report.html").read_text()

"""The command line as a whole, and the scripts that are no RL recipe."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from verifier import cli, train
from verifier.models.value_model import ValueModel
from verifier.training.config import TrainConfig

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_help_loads_no_torch(name):
    code = f"import sys, verifier.cli\nsys.argv = ['', {name!r}, '--help']\ntry: verifier.cli.main()\n"
    code += "finally: assert 'torch' not in sys.modules"
    assert "--help" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_trains_help_has_each_flag_once_and_those_of_a_first_run_on_top(capsys):
    with pytest.raises(SystemExit, match="0"):
        train.main(["--help"])
    shown = capsys.readouterr().out
    flags = re.findall(r"^.{2}--(\w[\w-]+)", shown, re.M)
    assert sorted(flags) == sorted(name.replace("_", "-") for name in TrainConfig().flat if name != "given")
    assert {"model-path", "data-path"} < set(flags[:4])
    assert "--precision {auto,fp32,bf16}" in shown and "What matrix products run in" in shown


def test_an_unknown_command_lists_the_real_ones(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["verifier", "trian"])
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    assert "train" in capsys.readouterr().err


@pytest.mark.slow
def test_the_benchmark_races_every_baseline():
    words = ["--workloads", "paper-2", "rl", "search", "--rounds", "1", "--shrink", "256"]
    output = subprocess.check_output([sys.executable, ROOT / "scripts/benchmark.py", *words], text=True)
    for name in ("with a mask", "no mask", "padding-free", "alone", "sorted by length", "each prefix again"):
        assert re.search(rf"{name}.* \d+\.\d\d \(", output), name


@pytest.mark.parametrize("race", ["race_training", "race_scoring"])
def test_the_benchmark_fails_if_the_tree_gives_other_numbers_than_the_baselines(lm, tokens_file, monkeypatch, race):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from bench import races, workloads

    track = races.Track(torch.device("cpu"), "fp32", checkpointing=False, rounds=1, with_defaults=False)
    run = partial(getattr(races, race), "", lm, workloads.load(str(tokens_file)), 8, 4, track)
    monkeypatch.setattr(races, "product_rate", lambda *_: 1)
    run()
    hidden_states = ValueModel.hidden_states
    monkeypatch.setattr(ValueModel, "hidden_states", lambda *args, **more: 1.2 * hidden_states(*args, **more))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        run()

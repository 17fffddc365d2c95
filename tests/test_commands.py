"""The command line as a whole, and the scripts that are no RL recipe."""

import subprocess
import sys
from pathlib import Path

import pytest

from verifier import cli

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_help_loads_no_torch(name):
    code = f"import sys, verifier.cli\nsys.argv = ['', {name!r}, '--help']\ntry: verifier.cli.main()\n"
    code += "finally: assert 'torch' not in sys.modules"
    assert "--help" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_an_unknown_command_lists_the_real_ones(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["verifier", "trian"])
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    assert "train" in capsys.readouterr().err


def test_the_benchmarks_contenders_agree():
    words = ["--workloads", "paper-2", "rl", "search", "--rounds", "1", "--shrink", "256"]
    output = subprocess.check_output([sys.executable, ROOT / "scripts/benchmark.py", *words], text=True)
    assert output.count("1.00 (1.00-1.00)") >= 3

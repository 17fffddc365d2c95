"""The command line as a whole, and the scripts that are no RL recipe."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import launch
from verifier import cli, demo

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


def test_the_docs_commands_parse(monkeypatch):
    parsed = []
    for name in cli.COMMANDS:
        module = __import__(f"verifier.{name}", fromlist=["main"])
        monkeypatch.setattr(
            module, "run_command", lambda n, schema, _, args: cli.run_command(n, schema, parsed.append, args)
        )
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("scripts/paper_*.sh")]:
        text = page.read_text().replace("\\\n", " ").replace('"$@"', "")
        for name, words in re.findall(r"(?:^verifier |-m verifier\.)(\w+) +(--[^\n&]*)", text, re.M):
            sys.modules[f"verifier.{name}"].main(words.split())
    assert len(parsed) >= 12


def test_the_demo_runs_from_end_to_end(tmp_path, monkeypatch, capsys):
    """At a small size; `make demo` is the real one."""
    monkeypatch.setattr(demo, "TRAIN_FLAGS", "--num-steps 5 --eval-size 8")
    monkeypatch.setattr(demo, "SEEN", 40)
    monkeypatch.setattr(demo, "UNSEEN", 20)
    launch.command("demo", output_dir=tmp_path)
    said = capsys.readouterr().out
    assert all(words in said for words in ("AUROC by position", "A random pick", "N = 8", "plain majority vote"))
    assert "160 roll-outs of 20 problems" in (tmp_path / "report.html").read_text()


def test_the_benchmarks_contenders_agree():
    words = ["--workloads", "paper-2", "rl", "search", "--rounds", "1", "--shrink", "256"]
    output = subprocess.check_output([sys.executable, ROOT / "scripts/benchmark.py", *words], text=True)
    assert output.count("1.00 (1.00-1.00)") >= 3

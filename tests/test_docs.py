"""The docs' examples. All commands are parsed, and those that need no download are run on a small demo."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests import launch
from verifier import cli, demo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def commands(page, runnable=False):
    """An example with made-up paths is fenced as text."""
    text = ("".join(blocks(page, "bash")) if runnable else page.read_text()).replace("\\\n", " ").replace('"$@"', "")
    found = re.findall(r"(?:^verifier |-m verifier\.)(\w+) +(--[^\n&]*)", text, re.M)
    return [(name, shlex.split(words, comments=True)) for name, words in found]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def test_every_command_parses(monkeypatch):
    parsed = []
    for name in cli.COMMANDS:
        module = __import__(f"verifier.{name}", fromlist=["main"])
        monkeypatch.setattr(
            module, "run_command", lambda n, schema, _, *rest: cli.run_command(n, schema, parsed.append, *rest)
        )
    for page in [*PAGES, *ROOT.glob("scripts/paper_*.sh")]:
        for name, words in commands(page):
            sys.modules[f"verifier.{name}"].main(words)
    assert len(parsed) >= 12


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert page.read_text().startswith("# ")
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall("^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.slow
def test_a_small_demo_and_then_the_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "TRAIN_FLAGS", "--num-steps 5 --eval-size 8")
    monkeypatch.setattr(demo, "SEEN", 40)
    monkeypatch.setattr(demo, "UNSEEN", 20)
    launch.command("demo")
    said = capsys.readouterr().out
    assert all(words in said for words in ("AUROC by position", "random pick", "N = 8", "plain majority vote"))
    assert "160 roll-outs of 20 problems" in Path("runs/demo-0/report.html").read_text()

    scoring, serving = ROOT / "docs/scoring.md", ROOT / "docs/serving.md"
    for name, words in commands(scoring, runnable=True) + commands(ROOT / "docs/evaluation.md", runnable=True):
        __import__(f"verifier.{name}", fromlist=["main"]).main(words)
    assert Path("report/report.html").exists()
    exec(blocks(scoring, "python")[0], {})
    first_value = float(re.findall(r"^\[(\S+), \S+\]$", capsys.readouterr().out, re.M)[0])

    python = blocks(ROOT / "docs/python.md", "python")
    exec(python[0], names := {})
    exec(
        python[1] + "Trainer.from_pretrained('my_verifier', objective=Brier).step(prompts, completions, labels)", names
    )
    capsys.readouterr()

    job, url = launch.serve(model_path=tmp_path / commands(serving)[0][1][1], port=0)
    try:
        exec(blocks(serving, "python")[0].replace("http://localhost:8000", url), {})
        curl = blocks(serving, "bash")[0].splitlines()[-1].replace("localhost:8000", url)
        answers = capsys.readouterr().out, subprocess.check_output(shlex.split(curl), text=True)
    finally:
        job.kill()
    assert [float(re.search(r"\[([\d.e-]+)\]", text)[1]) for text in answers] == pytest.approx(
        [first_value] * 2, abs=1e-5
    )

"""What programs and stored runs rely on. `released/` has what the docs show, and files that never change."""

import dataclasses
import importlib
import inspect
import json
import shutil
import sys
from pathlib import Path

import httpx
import pytest
import torch

from tests import launch, makers
from tests.training.test_resume import train_until
from verifier import Scorer, cli

RELEASED = Path(__file__).parent / "released"
SURFACE = json.loads((RELEASED / "surface.json").read_text())
FORMAT_1 = RELEASED / "format_1"
EXPECTED = {name: json.loads((RELEASED / name / "expected.json").read_text()) for name in ("5d08b6b", "58d19f4")}
RUNS = {("format_1", name): run for name, run in json.loads((FORMAT_1 / "curves.json").read_text()).items()}
RUNS |= {(release, name): run for release in EXPECTED for name, run in EXPECTED[release]["runs"].items()}
OTHER_IDS = {("format_1", "chats"), ("58d19f4", "columns"), ("58d19f4", "turns")}
OTHER_IDS |= {("5d08b6b", name) for name in ("agent", "pairs", "steps")}
"""The runs whose rows give other ids or labels today."""


def parameters(path):
    module, _, names = path.partition(":")
    found = importlib.import_module(module)
    for name in names.split("."):
        found = getattr(found, name)
    return [unnamed(str(p.replace(annotation=p.empty))) for p in inspect.signature(found).parameters.values()]


def unnamed(parameter):
    """No caller can tell what a function calls its other keywords."""
    return "**" if parameter.startswith("**") else parameter


def defaults(name, monkeypatch):
    module, schemas = importlib.import_module(f"verifier.{name}"), []
    monkeypatch.setattr(module, "run_command", lambda _, schema, *rest: schemas.append(schema))
    module.main([])
    if name == "train":
        return {flag: repr(default) for flag, default in schemas[0]().flat.items()}
    fields = dataclasses.fields(schemas[0])
    return {f.name: "required" if f.default is dataclasses.MISSING else repr(f.default) for f in fields}


@pytest.mark.parametrize("path", SURFACE["python"])
def test_the_python_api_keeps_its_arguments(path):
    now, released = parameters(path), list(map(unnamed, SURFACE["python"][path]))
    assert now[: len(released)] == released
    assert all("=" in added or "*" in added for added in now[len(released) :])


@pytest.mark.parametrize("name", [name for name in cli.COMMANDS if name in SURFACE["flags"]])
def test_a_command_keeps_its_flags_and_their_defaults(name, monkeypatch):
    now, released = defaults(name, monkeypatch), SURFACE["flags"][name]
    assert released.items() <= now.items()
    assert "required" not in [now[added] for added in now.keys() - released.keys()]


def test_the_server_keeps_its_routes(server):
    paths = httpx.get(f"{server}/openapi.json").json()["paths"]
    assert set(SURFACE["routes"]) <= {f"{method.upper()} {path}" for path in paths for method in paths[path]}


@pytest.mark.parametrize(
    ("extra", "path"), [("trl", "verifier.rl.trl:DenseGRPOTrainer"), ("torchrl", "verifier.rl.torchrl:Transform")]
)
def test_a_missing_extra_is_named_with_its_command(extra, path, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    monkeypatch.delitem(sys.modules, "verifier.rl.torchrl", raising=False)
    with pytest.raises(ImportError, match=rf"pip install 'value-verifier\[{extra}\]'"):
        parameters(path)


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_checkpoint_of_format_1_gives_the_values_that_it_gave(calibrated):
    scorer = Scorer.from_pretrained(FORMAT_1 / "run", calibrated=calibrated)
    for row in makers.read_jsonl(FORMAT_1 / "data.jsonl"):
        values = scorer.score([row["prompt"]] * 2, row["completions"])
        assert values == pytest.approx(row["calibrated" if calibrated else "values"], abs=1e-5)


def test_a_run_of_format_1_resumes_as_it_did(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    expected = json.loads(Path("resumed.json").read_text())
    launch.command("train", **expected["flags"])
    assert launch.column(Path("run"), "train/loss") == pytest.approx(expected["losses"], rel=1e-4)


def test_a_run_older_than_a_fixed_flag_refuses_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    with pytest.raises(SystemExit):
        launch.command("train", **json.loads(Path("resumed.json").read_text())["flags"], freeze_layers=1)
    assert "--freeze-layers was 0 and is now 1" in capsys.readouterr().err


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_each_kind_of_released_run_resumes_to_its_end(tmp_path, monkeypatch, capsys, release, name):
    """Along its curve, or else with one word on its ids."""
    monkeypatch.chdir(shutil.copytree(RELEASED / release, tmp_path / "copy"))
    expected, run = RUNS[release, name], Path(f"run_{name}")
    held_out = json.loads((run / "model_3/validation.json").read_text())["val/n_rollouts"]
    for _ in range(2):  # The second time it is finished, and today's checkpoint must be of the same data.
        launch.command("train", **expected["flags"] | {"num_steps": 6})
    said = "".join(capsys.readouterr())
    assert said.count("an earlier release began this run") == ((release, name) in OTHER_IDS)
    assert (len(launch.column(run, "train/loss")), launch.column(run, "val/n_rollouts")[-1]) == (6, held_out)
    for key, curve in expected["metrics"].items():
        same = 1 if (release, name) in OTHER_IDS else None
        assert launch.column(run, key)[:same] == pytest.approx(curve[:same], rel=1e-4), key


@pytest.mark.parametrize("name", ["tasks", "turns", "mixed"])
def test_a_resumed_run_trains_on_no_problem_that_it_held_out(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(RELEASED / "58d19f4", tmp_path / "copy"))
    launch.command("train", **RUNS["58d19f4", name]["flags"])
    before, after = (json.loads(Path(f"run_{name}/model_{step}/trained_prompts.json").read_text()) for step in (3, 6))
    assert before == after


def test_a_run_that_relied_on_the_default_length_and_batch_keeps_them(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "58d19f4", tmp_path / "copy"))
    expected = EXPECTED["58d19f4"]["defaults"]
    job = launch.Forked(1, train_until, 6, **expected["flags"])
    assert job.wait() == [143], job.output
    for key, curve in expected["metrics"].items():
        assert launch.column(Path("run_defaults"), key) == pytest.approx(curve, rel=1e-4), key


def test_an_older_run_refuses_a_flag_that_changes_its_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(RELEASED / "58d19f4", tmp_path / "copy"))
    with pytest.raises(SystemExit):
        launch.command("train", **RUNS["58d19f4", "turns"]["flags"] | {"data_path": "tasks.jsonl"})
    assert "the training data differs (--data-path" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:this model was trained only at")
@pytest.mark.parametrize(("release", "folder"), [(x, y) for x in EXPECTED for y in EXPECTED[x]["token_values"]])
def test_each_kind_of_released_checkpoint_gives_the_values_that_it_gave(release, folder):
    found = Scorer.from_pretrained(RELEASED / release / folder).token_values(*EXPECTED[release]["probe"])
    if folder == "run_linear_outcome":  # It read these logits as values, and clamped those below 0.
        found = [torch.tensor(values).logit().clamp(0, 1).tolist() for values in found]
    assert found == [pytest.approx(values, abs=1e-5) for values in EXPECTED[release]["token_values"][folder]]


@pytest.mark.parametrize("release", EXPECTED)
def test_data_that_a_release_collected_starts_a_new_run(tmp_path, release):
    flags = {"model_path": RELEASED / release / "lm", "data_path": RELEASED / release / "collected.parquet"}
    launch.command("train", **flags, output_dir=tmp_path, num_steps=1, eval_every=0, total_batch_size=4)
    assert len(launch.column(tmp_path, "train/loss")) == 1

"""What programs and stored runs rely on. Add to the files in `released/`, and never change what they hold."""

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
from verifier import Scorer, cli

RELEASED = Path(__file__).parent / "released"
SURFACE = json.loads((RELEASED / "surface.json").read_text())
FORMAT_1 = RELEASED / "format_1"
LATEST = RELEASED / "5d08b6b"
LATEST_EXPECTED = json.loads((LATEST / "expected.json").read_text())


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
    fields = dataclasses.fields(schemas[0])
    return {f.name: "required" if f.default is dataclasses.MISSING else repr(f.default) for f in fields}


@pytest.mark.parametrize(
    "path", [pytest.param(x, marks=[pytest.mark.stacks] * ("verl" in x)) for x in SURFACE["python"]]
)
def test_the_python_api_keeps_its_arguments(path, bare_import):
    if "verl" in path:
        importlib.import_module("verl")
        bare_import("verl.experimental.reward_loop.reward_manager.base")
    now, released = parameters(path), list(map(unnamed, SURFACE["python"][path]))
    assert now[: len(released)] == released
    assert all("=" in added or "*" in added for added in now[len(released) :])


@pytest.mark.parametrize("name", cli.COMMANDS)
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


@pytest.mark.parametrize(("name", "expected"), json.loads((FORMAT_1 / "curves.json").read_text()).items())
def test_each_kind_of_run_of_format_1_resumes_along_its_curve(tmp_path, monkeypatch, name, expected):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    for num_steps in (4, 6):  # The second time, from a checkpoint of today's.
        launch.command("train", **expected["flags"] | {"num_steps": num_steps})
    lines = makers.read_jsonl(Path(f"run_{name}/metrics.jsonl"))
    for key, curve in expected["metrics"].items():
        found = [line[key] for line in lines if key in line and (line["step"] != 4 or key.startswith("train"))]
        assert found == pytest.approx(curve, rel=1e-4), key


@pytest.mark.parametrize(("name", "expected"), LATEST_EXPECTED["runs"].items())
def test_each_kind_of_run_of_5d08b6b_resumes_along_its_curve(tmp_path, monkeypatch, name, expected):
    monkeypatch.chdir(shutil.copytree(LATEST, tmp_path / "copy"))
    for _ in range(2):  # The second time it is finished, and today's checkpoint must be of the same data.
        launch.command("train", **expected["flags"])
    for key, curve in expected["metrics"].items():
        assert launch.column(Path(f"run_{name}"), key) == pytest.approx(curve, rel=1e-4), key


@pytest.mark.filterwarnings("ignore:this model was trained only at")
@pytest.mark.parametrize(("folder", "expected"), LATEST_EXPECTED["token_values"].items())
def test_each_kind_of_checkpoint_of_5d08b6b_gives_the_values_that_it_gave(folder, expected):
    if folder == "run_linear_outcome":  # It read these logits as values, and clamped those below 0.
        logits = Scorer.from_pretrained(LATEST / folder).token_values(*LATEST_EXPECTED["probe"])
        clamped = [torch.tensor(values).logit().clamp(0, 1).tolist() for values in logits]
        assert clamped == [pytest.approx(values, abs=1e-5) for values in expected]
        return
    found = Scorer.from_pretrained(LATEST / folder).token_values(*LATEST_EXPECTED["probe"])
    assert found == [pytest.approx(values, abs=1e-5) for values in expected]


def test_data_that_5d08b6b_collected_starts_a_new_run(tmp_path):
    flags = {"model_path": LATEST / "lm", "data_path": LATEST / "collected.parquet", "output_dir": tmp_path}
    launch.command("train", **flags, num_steps=1, eval_every=0, total_batch_size=4)
    assert len(launch.column(tmp_path, "train/loss")) == 1

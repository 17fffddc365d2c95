"""No command replaces or deletes what it did not write."""

import resource
import signal

import pytest

from tests import launch
from tests.makers import read_jsonl, write_jsonl
from verifier.runtime.files import claim

pytestmark = pytest.mark.usefixtures("forked_graders")
ROWS = [{"prompt": f"q{i // 2}", "completion": "ab"[i % 2], "label": i % 2, "answer": "1"} for i in range(6)]
SCORED = [row | {"value": 0.25} for row in ROWS]
MINE = '{"step": 1, "train/loss": 0.5, "num_steps": 9}\n'


@pytest.fixture
def run(lm, value_model, tmp_path):
    """A command that reads in.jsonl, and writes into the folder `out`."""
    (tmp_path / "out").mkdir()
    data, into_folder = write_jsonl(tmp_path / "in.jsonl", ROWS), {"output_dir": tmp_path / "out"}
    scoring = {"model_path": value_model, "data_path": data}
    into_file = {"data_path": data, "output_path": tmp_path / "out/rows.jsonl"}
    sampling = into_file | {"policy": lm, "max_length": 16, "max_problems": 1}
    flags = {
        "score": scoring | into_file,
        "evaluate": scoring | into_folder,
        "select": into_file,
        "collect": sampling,
        "search": scoring | sampling,
        "export": {"model_path": value_model, "to": "transformers"} | into_folder,
        "train": {"model_path": lm, "data_path": data, "num_steps": 1} | into_folder,
        "demo": into_folder,
    }
    return lambda name, **changes: launch.command(name, **flags[name] | changes)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((command, "rows.jsonl") for command in ("score", "select", "collect", "search")),
        *(("evaluate", name) for name in ("scored.jsonl", "summary.json", "report.html")),
        *(("train", name) for name in ("metrics.jsonl", "config.json")),
        ("search", "rows.summary.json"),
        ("export", "notes.txt"),
        ("demo", "problems.jsonl"),
    ],
)
def test_an_unrelated_file_in_the_way_is_refused(run, tmp_path, capsys, command, name):
    (tmp_path / "out" / name).write_text(MINE)
    with pytest.raises(SystemExit, match="2"):
        run(command)
    assert name in capsys.readouterr().err
    assert {path.name: path.read_text() for path in (tmp_path / "out").glob("[!.]*")} == {name: MINE}


@pytest.mark.parametrize("command", ["score", "evaluate"])
def test_an_earlier_output_is_replaced_and_one_that_only_looks_like_it_is_kept(run, tmp_path, command):
    run(command)
    run(command, max_length=8, overlong="truncate")
    assert not list(tmp_path.glob("out/.*.old-*"))
    before = sorted(path.read_text() for path in tmp_path.glob("out/[!.]*"))
    for receipt in tmp_path.glob("out/.*.written"):  # as older releases left none
        receipt.unlink()
    run(command)
    assert sorted(path.read_text() for path in tmp_path.glob("out/.*.old-1")) == before


def test_evaluate_does_not_write_over_its_input(run, tmp_path, capsys):
    run("evaluate")
    rows = read_jsonl(scored := tmp_path / "out/scored.jsonl")
    with pytest.raises(SystemExit, match="2"):
        run("evaluate", data_path=scored)
    assert "would replace the input" in capsys.readouterr().err and read_jsonl(scored) == rows


def test_two_evaluations_do_not_share_a_folder(run, tmp_path, capsys):
    with claim(tmp_path / "out", ".evaluate.lock"), pytest.raises(SystemExit, match="2"):
        run("evaluate")
    assert "in use by another run" in capsys.readouterr().err


def test_scoring_in_place_replaces_its_earlier_columns_and_never_the_file(run, tmp_path, capsys):
    data = tmp_path / "in.jsonl"
    run("score", output_path=data, token_values=True)
    run("score", output_path=data)
    assert read_jsonl(data)[0].keys() == {*ROWS[0], "value"}
    with pytest.raises(SystemExit, match="2"):
        run("score", data_path=write_jsonl(tmp_path / "other.jsonl", ROWS), output_path=data)
    assert "not an earlier output" in capsys.readouterr().err


def test_the_users_columns_are_never_lost(run, tmp_path, capsys):
    mine = {"value": "high", "truncated": "no", "token_mask": [7]}
    data = write_jsonl(tmp_path / "in.jsonl", rows := [*ROWS[:-1], ROWS[-1] | mine])
    with pytest.raises(SystemExit, match="2"):
        run("score", output_path=data)
    assert "its own column 'value'" in capsys.readouterr().err and read_jsonl(data) == rows
    run("score", token_values=True)
    last = read_jsonl(tmp_path / "out/rows.jsonl")[-1]
    assert (last["input_value"], last["truncated"], last["input_token_mask"]) == ("high", "no", [7])

    write_jsonl(data, SCORED)  # These may be an older release's values, or the user's.
    run("score", output_path=data)
    assert {row["input_value"] for row in read_jsonl(data)} == {0.25}
    with pytest.raises(SystemExit, match="2"):
        run("evaluate", data_path=write_jsonl(data, SCORED), label_key="value")


def test_a_folder_named_like_the_journal_keeps_its_files(run, tmp_path):
    (tmp_path / "out/rows.jsonl.partial").mkdir()
    (tmp_path / "out/rows.jsonl.partial/notes.txt").write_text(MINE)
    run("score")
    assert [path.name for path in (tmp_path / "out/rows.jsonl.partial").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("command", "room", "name"),
    [("score", 20, "rows.jsonl.partial"), ("score", 400, "rows.jsonl'"), ("evaluate", 8000, "report.html'")],
)
def test_a_write_that_finds_no_room_names_its_file_and_leaves_nothing(run, tmp_path, capsys, command, room, name):
    flags = {"model_path": None} if command == "evaluate" else {}
    write_jsonl(tmp_path / "in.jsonl", SCORED if flags else ROWS)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(SystemExit, match="1"):
            run(command, **flags)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert name in capsys.readouterr().err
    assert not [path for path in tmp_path.glob("out/[!.]*") if path.is_file()]

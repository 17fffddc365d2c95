from pathlib import Path

import pytest

from verifier.data.io.outputs import OutputFile, check_not_input
from verifier.data.io.sources import open_splits
from verifier.runtime.errors import UserError


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("d/train.jsonl", "d/test.jsonl", "odd [1]#/a.jsonl", "far.jsonl", "earlier.jsonl"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("{}\n")
    Path("soft.jsonl").symlink_to("d/train.jsonl")
    Path("hard.jsonl").hardlink_to("d/train.jsonl")
    Path("alias").symlink_to("d")
    Path("d/near.jsonl").symlink_to("../far.jsonl")


@pytest.mark.parametrize(
    ("data", "output"),
    [
        ("d/train.jsonl", "d/new/../train.jsonl"),
        ("~/d/train.jsonl", "alias/train.jsonl"),
        ("d/train.jsonl", "soft.jsonl"),
        ("soft.jsonl", "d/train.jsonl"),
        ("d/train.jsonl#train", "hard.jsonl"),
        ("d", "hard.jsonl"),
        ("d", "far.jsonl"),
        ("d#train", "d/test.jsonl"),
        ("d", "alias/new/scored.jsonl"),
        (".", "new.jsonl"),
        ("odd [1]#", "odd [1]#/new.jsonl"),
        ("d/*.jsonl", "hard.jsonl"),
        ("alias/*.jsonl", "d/new.jsonl"),
        ("*.jsonl", "new.jsonl"),
        ("*/t*.jsonl", "new/two.jsonl"),
    ],
)
def test_an_output_that_is_or_would_become_input_is_refused(data, output):
    with pytest.raises(UserError, match="the input"):
        check_not_input(data, Path(output))


@pytest.mark.parametrize(
    ("data", "output"),
    [
        ("d/train.jsonl", "d/new.jsonl"),
        ("d", "d2/new.jsonl"),
        ("d", "d/../earlier.jsonl"),
        ("d/*.jsonl", "d/new.parquet"),
        ("d/*.jsonl", "d/deeper/new.jsonl"),
        ("*", "d/new.jsonl"),
        ("someone/problems#test", "new.jsonl"),
    ],
)
def test_an_output_beside_the_input_is_allowed(data, output):
    check_not_input(data, Path(output))


def test_only_a_single_file_may_be_rewritten_in_place():
    check_not_input("d/train.jsonl", Path("d/train.jsonl"), in_place=True)
    for output in ("d/train.jsonl", "d/scored.jsonl"):
        with pytest.raises(UserError, match="the input"):
            check_not_input("d", Path(output), in_place=True)


@pytest.mark.parametrize("links", [True, False])
def test_every_replaced_version_is_kept_and_none_is_read_as_data(monkeypatch, links):
    def refuse(*_):
        raise PermissionError

    if not links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    path = Path("out/a.json")
    path.parent.mkdir()
    output = OutputFile(path, "collect", ["\n"], costly=True)
    for content in (1, 2, 2, 3):
        with output.writing() as draft:
            draft.write_text(f"{content}\n")
    with pytest.raises(ValueError), output.writing():
        raise ValueError
    assert [file.read_text() for file in sorted(path.parent.iterdir())] == ["1\n", "2\n", "3\n"]
    assert open_splits("out")["train"].files == open_splits("out/*")["train"].files == (path,)

import datetime
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests import launch, makers
from tests.makers import read_jsonl, write_jsonl
from verifier import Scorer
from verifier.data.render.prompt_format import PromptFormat
from verifier.inference import score_file

ROWS = [
    {"id": i, "prompt": f"q{i // 3}", "completion": "x" * (i % 7), "more": {"a": [i]}, "truncated": "no"}
    for i in range(1300)
]


@pytest.fixture
def settings(value_model, tmp_path):
    data = write_jsonl(tmp_path / "in.jsonl", ROWS)
    return {"model_path": value_model, "data_path": data, "output_path": tmp_path / "out" / "scored.jsonl"}


def score(**settings):
    launch.command("score", **settings)
    path = settings["output_path"]
    return read_jsonl(path) if path.suffix == ".jsonl" else pq.read_table(path).to_pylist()


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_rows_keep_their_order_and_columns_and_gain_the_plain_value(settings, value_model, suffix):
    output = settings["output_path"].with_suffix(suffix)
    rows, plain = score(**settings | {"output_path": output}), makers.PaperModel.from_pretrained(value_model)
    values = [row.pop("value") for row in rows]
    assert rows == ROWS
    for row, value in list(zip(rows, values, strict=True))[::50]:
        ids = makers.tokenizer().encode(f"<s><user>{row['prompt']}<end>\n<assistant>{row['completion']}<end>")
        assert value == pytest.approx(makers.plain_values(plain, [], ids)[-1], abs=1e-5)
    assert {path.name for path in output.parent.iterdir()} == {output.name, f".{output.name}.written"}


def test_a_grouped_row_gets_lists(settings, tokens_file, value_model):
    plain = makers.PaperModel.from_pretrained(value_model)
    for row in score(**settings | {"data_path": tokens_file, "token_values": True}):
        expected = [makers.plain_values(plain, a, b) for a, b, _ in makers.triples([row])]
        assert row["value"] == pytest.approx([values[-1] for values in expected], abs=1e-5)
        assert np.concatenate(row["token_values"]) == pytest.approx(np.concatenate(expected), abs=1e-5)
        assert list(map(len, row["token_texts"])) == list(map(len, expected))


def test_two_ranks_write_the_same_file(settings, tmp_path):
    launch.Forked(2, launch.command, "score", **settings).succeed()
    assert read_jsonl(settings["output_path"]) == score(**settings | {"output_path": tmp_path / "one.jsonl"})


def die_at_the_third_chunk(**settings):
    done, score_chunk = [], score_file.ScoringJob.score

    def counted(job, chunk):
        if len(done) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        done.append(chunk)
        return score_chunk(job, chunk)

    score_file.ScoringJob.score = counted
    launch.command("score", **settings)


@pytest.mark.parametrize(
    ("changes", "rescored"), [({}, 1300 - 1024), ({"token_values": True}, 1300), ({"token_offsets": True}, 1300)]
)
def test_after_a_kill_only_what_is_left_is_scored(settings, tmp_path, monkeypatch, changes, rescored):
    expected = score(**settings | changes | {"output_path": tmp_path / "whole.jsonl"})
    assert launch.Forked(1, die_at_the_third_chunk, **settings).wait() == [-9]
    assert not settings["output_path"].exists()
    seen, score_chunk = [], score_file.ScoringJob.score
    monkeypatch.setattr(
        score_file.ScoringJob, "score", lambda job, chunk: seen.extend(chunk) or score_chunk(job, chunk)
    )
    assert score(**settings | changes) == expected
    assert len(seen) == rescored


@pytest.mark.parametrize(
    ("last", "changes", "message"),
    [
        ({"completion": "x" * 99}, {"max_length": 50}, "in.jsonl, row 1301: 107 tokens"),
        ({"completion": 5}, {}, "in.jsonl, row 1301"),
    ],
)
def test_a_bad_last_row_is_refused_before_any_scoring(settings, tmp_path, capsys, monkeypatch, last, changes, message):
    write_jsonl(settings["data_path"], [*ROWS, ROWS[0] | last])
    earlier = write_jsonl(output := tmp_path / "old.jsonl", [ROWS[0] | {"value": 0.5}]).read_text()
    monkeypatch.setattr(score_file.ScoringJob, "score", None)
    with pytest.raises(SystemExit, match="2"):
        score(**settings | changes | {"output_path": output})
    assert message in capsys.readouterr().err
    assert output.read_text() == earlier


def test_long_roll_outs_are_flagged_or_left_without_a_value(settings, capsys):
    write_jsonl(settings["data_path"], [{"prompt": "q", "completions": ["a", "b" * 99]}])
    assert score(**settings, max_length=20, overlong="truncate")[0]["truncated"] == [False, True]
    assert score(**settings, max_length=20, overlong="skip")[0]["value"][1] is None
    assert capsys.readouterr().out.count("1 roll-outs were longer than 20 tokens") == 2


def test_parquet_types_survive_and_scores_of_unknown_origin_are_renamed(settings, tmp_path):
    columns = {"n": pa.array([1], pa.int8()), "day": [datetime.date(2020, 1, 2)], "raw": [b"\xff"]}
    table = pa.table({"prompt": ["q"], "completion": ["a"], **columns})
    pq.write_table(
        table.append_column("token_values", [[[0.5]]]).append_column("value", [[0.5]]), tmp_path / "in.parquet"
    )
    score(**settings | {"data_path": tmp_path / "in.parquet", "output_path": tmp_path / "out.parquet"})
    added = ["value", "input_value", "input_token_values"]
    assert pq.read_table(tmp_path / "out.parquet").drop_columns(added).equals(table)


def test_ids_collected_with_another_tokenizer_are_refused(settings, capsys):
    other = PromptFormat(makers.tokenizer(special=["<pad>", *makers.SPECIAL]), {})
    record = {"tokenizer_fingerprint": other.vocabulary_fingerprint, "prompt_format": json.dumps(other.record)}
    write_jsonl(settings["data_path"], [{"roll_in_ids": [[7]], "roll_outs_ids": [[8]], **record}])
    with pytest.raises(SystemExit, match="2"):
        score(**settings)
    assert "row 1: the model's tokenizer is not the one" in capsys.readouterr().err


def test_a_run_folder_scores_with_the_format_it_was_trained_with(settings, lm, tmp_path):
    rows = [{"prompt": f"q{i}", "completions": ["yes", "no"], "labels": [1, 0]} for i in range(4)]
    data, run = write_jsonl(tmp_path / "d.jsonl", rows), tmp_path / "run"
    flags = {"num_steps": 2, "max_lr": 1e-2, "system_prompt": "Be brief.", "validation_data_path": data}
    launch.command("train", model_path=lm, data_path=data, output_dir=run, **flags)
    values = np.array([row["value"] for row in score(**settings | {"model_path": run, "data_path": data})])
    rendered = "<s><system>Be brief.<end>\n<user>q0<end>\n<assistant>"
    assert Scorer.from_pretrained(run / "model_2").score([rendered], ["yes"]) == pytest.approx([values[0, 0]], abs=1e-5)


def test_shards_whose_types_differ_keep_every_value_in_parquet(settings, tmp_path):
    rows = [
        {"prompt": "q", "completion": "a", "label": 1, "meta": {"id": 1}, "note": None},
        {"prompt": "q", "completion": "b", "label": 0.75, "meta": {"id": 2, "from": "x"}, "note": "n"},
    ]
    for number, row in enumerate(rows):
        pq.write_table(pa.Table.from_pylist([row]), tmp_path / f"{number}.parquet")
    found = score(**settings | {"data_path": tmp_path / "*.parquet", "output_path": tmp_path / "out/o.parquet"})
    assert [row | {"value": 0} for row in found] == [
        rows[0] | {"meta": {"id": 1, "from": None}, "value": 0},
        rows[1] | {"value": 0},
    ]


@pytest.mark.parametrize("name", ["score", "train"])
def test_a_huge_completion_is_refused_before_torch_loads(tmp_path, name):
    data = write_jsonl(tmp_path / "d.jsonl", [{"prompt": "q", "completion": "x" * 8_000_000, "label": 1}])
    words = [name, "--model-path", "m", "--data-path", str(data), *["--output-path", "o.jsonl"] * (name == "score")]
    code = f"import sys, verifier.cli\nsys.argv[1:] = {words}\ntry: verifier.cli.main()\n"
    code += "finally: assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 2 and "row 1: a text of 8,000,000 characters" in done.stderr


def test_an_output_inside_the_input_folder_is_refused(settings, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        score(**settings | {"data_path": tmp_path})
    assert "would become part of the input" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_step_that_is_truncated_away_keeps_its_place(settings, suffix):
    write_jsonl(settings["data_path"], [{"prompt": "q", "completions": ["ab.", "cd", "e" * 50, "f"]}])
    settings |= {"steps": True, "output_path": settings["output_path"].with_suffix(suffix)}
    [whole] = score(**settings, token_values=True)
    assert whole["step_values"] == [whole["token_values"][i] for i in (2, 5, 57, 60)]  # ".\n" is one token
    [cut] = score(**settings, max_length=30, overlong="truncate", truncation="end")
    assert cut["step_values"] == pytest.approx([*whole["step_values"][:2], None, None], abs=1e-5)
    assert "token_values" not in cut


def test_token_offsets_point_into_a_text_completion(settings):
    rows = [{"prompt": "q", "completion": "é.\nb"}, {"prompt": [9], "completion": [10, 11]}]
    write_jsonl(settings["data_path"], rows)
    offsets = [row["token_offsets"] for row in score(**settings, token_offsets=True)]
    assert offsets == [[[0, 1], [0, 1], [1, 3], [3, 4], [4, 4]], None]

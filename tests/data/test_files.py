"""Files as people save them."""

import bz2
import gzip
import json
import lzma

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests import makers
from tests.data.test_loading import load
from verifier.data.columns import Columns
from verifier.data.io import arrow, readers
from verifier.data.io.sources import open_splits
from verifier.data.io.writers import write_rows
from verifier.data.rows.messages import as_content
from verifier.runtime.errors import UserError

CLEAN = [
    {"prompt": "Bond, J?", "completion": "007", "label": 1},
    {"prompt": "Bond, J?", "completion": "NA", "label": 0},
    {"prompt": "é", "completion": "[1, 2]\n2020-01-01", "label": 2},
    {"prompt": "é", "completion": "[1, 2]", "label": 1},
]
CSV = 'prompt,completion,label\n"Bond, J?",007,1\n"Bond, J?",NA,0\né,"[1, 2]\n2020-01-01",2\né,"[1, 2]",1\n'
SEMICOLONS = 'Prompt ; COMPLETION;Label;\nBond, J?;007;TRUE;\n;;;\nBond, J?;NA; false;\né;"[1, 2]\n2020-01-01";Unfinished;\né;[1, 2];1.0;\n'
LINES = "".join(json.dumps(row) + "\n" for row in CLEAN)
TURN = "{'role': 'user', 'content': 'q'}"
GROUPED = """,prompt,completions,labels\n0,"Bond, J?","['007', 'NA']","[True, False]"\n1,é,"[""[1, 2]\\n2020-01-01"", ""[1, 2]""]","[2, 1]"\n"""


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff\n" + CSV.replace("\n", "\r\n") + "\r\n\r\n"),
        ("a.csv", SEMICOLONS),
        ("a.csv", CSV.replace(", ", "@").replace(",", ", ").replace("@", ", ")),
        ("a.csv", "sep=;\n" + SEMICOLONS),
        ("a.tsv", SEMICOLONS.replace(";", "\t")),
        ("a.csv", GROUPED),
        ("a.csv", "Roll-outs of run 3\n\n" + CSV),
        ("a.csv", "# exported, as asked, today\n" + CSV),
        ("a.csv", 'Run 3, the "long" one;;;\n;;;\n' + SEMICOLONS),
        ("a.jsonl", "\ufeff" + LINES.replace("\n", "\r\n \r\n")),
        ("a.jsonl", LINES.replace('"label": 1', '"label": "Correct"', 1).replace('"label": 0', '"label": false')),
        ("a.json", "\ufeff\n" + json.dumps(CLEAN, indent=2)),
        ("a.json", LINES),
    ],
)
def test_a_file_saved_another_way_gives_the_clean_files_tokens_and_labels(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert load(tmp_path / name).fingerprint == load(makers.write_jsonl(tmp_path / "clean.jsonl", CLEAN)).fingerprint


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "x,1,2,0\n", "row 6: 4 cells under the 3 columns"),
        ("a.csv", CSV + 'x,"open,0\n', "row 6: a quote"),
        ("a.csv", CSV + "x,y,\n", "row 6: column 'label': label ''"),
        ("a.csv", "prompt;completion;label\nq;a;0,5\n", "row 2: .*decimal comma"),
        ("a.csv", "prompt,label,label\n", "two columns"),
        ("a.csv", "prompt,completions,labels\nq,['a' 'b'],[1 0]\n", "row 2: .*no commas"),
        ("a.csv", "prompt,completions,labels\nq,['a' 'b'],1\n", "row 2: .*no commas"),
        ("a.csv", f'prompt,completion,label\n"[{TURN}\n {TURN}]",a,1\n', "row 2: .*no commas"),
        pytest.param("a.jsonl", LINES + '{"a":' + "[" * 100_000 + "]" * 100_000 + "}", "row 5: .*nested", id="deep"),
        pytest.param(
            "a.json", LINES + '{"a":' + "[" * 100_000 + "]" * 100_000 + "}", "row 5: .*nested", id="deep json"
        ),
        pytest.param("a.jsonl", LINES + '{"a":' + "[1," * 99 + "1" + "]" * 99 + "}", "row 5: .*nested", id="99 deep"),
        pytest.param("a.jsonl", LINES + '{"a":' + "7" * 5000 + "}", "row 5: .*digits", id="digits"),
        pytest.param("a.json", LINES + '{"a":' + "7" * 5000 + "}", "row 5: .*overflow", id="digits json"),
        pytest.param("a.jsonl", LINES.replace("NA", "x" * 2_000_001), "row 2: .*limit of 2,000,000", id="huge"),
        pytest.param("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "", id="cut gzip"),
        ("a.csv", CSV.encode("utf-16"), "save it as UTF-8"),
        ("a.jsonl", LINES + "\n{oops\n", "row 6: not JSON"),
        ("a.jsonl", LINES + "[1]\n", "row 5: expected an object"),
        ("a.jsonl", LINES.replace('"007"', "7"), "row 1: column 'completion': expected text"),
        ("a.jsonl", LINES.replace('"NA"', "null"), "row 2: column 'completion': expected text"),
        ("a.jsonl", LINES.replace('"NA"', '"\\ud83d"'), "row 2: .*half a character"),
        ("a.jsonl", LINES.replace("prompt", "q"), "'q', 'completion', 'label': name one with --prompt-key"),
        ("a.json", json.dumps(CLEAN)[:-20], "row 4: not UTF-8 JSON"),
        ("a.jsonl", "\n", "holds no roll-outs"),
        ("a.parquet", "not parquet", "not a readable Parquet"),
        ("a.xlsx", "", "does not end in"),
    ],
)
def test_a_fault_is_named_with_its_file(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load(tmp_path / name)


def test_a_list_of_steps_is_one_solution_when_the_user_says_so(tmp_path):
    path = makers.write_jsonl(tmp_path / "a.jsonl", [{"problem": "q", "steps": ["a", "b"], "ok": True, "label": -1}])
    keys = {"prompt_key": "problem", "completion_key": "steps", "label_key": "ok"}
    with pytest.raises(UserError, match="pass --steps"):
        load(path, **keys)
    assert makers.tokenizer().decode(load(path, steps=True, **keys).example(0).ids).endswith("<assistant>a\n\nb<end>")


def test_only_the_finished_column_and_never_the_label_decides_the_end_of_turn(tmp_path):
    row = {"problem": "q", "generations": ["a", "b"], "correctness_math_verify": [2, 0], "done": [True, False]}
    keys = {"prompt_key": "problem", "completion_key": "generations", "label_key": "correctness_math_verify"}
    data = load(makers.write_jsonl(tmp_path / "a.jsonl", [row]), finished_key="done", **keys)
    assert [makers.tokenizer().decode(data.example(i).ids).split("<assistant>")[1] for i in (0, 1)] == ["a<end>", "b"]


def rows_of(path):
    return [row for _, row in open_splits(str(path))["train"].rows(Columns())]


def test_a_folder_or_a_list_gives_every_files_rows_and_names_what_it_cannot_read(tmp_path, capsys):
    packers = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": lambda x: pa.compress(x, "zstd")}
    for number, (suffix, compress) in enumerate(packers.items()):
        (tmp_path / f"{number}.jsonl.{suffix}").write_bytes(compress(json.dumps(CLEAN[number]).encode()))
    (tmp_path / "5.jsonl.7z").touch()
    assert rows_of(tmp_path) == CLEAN
    assert "5.jsonl.7z" in capsys.readouterr().out
    assert rows_of(f"{tmp_path}/3.jsonl.zst,{tmp_path}/0.*") == [CLEAN[3], CLEAN[0]]


def test_a_header_of_unusual_names_is_found_under_a_title(tmp_path):
    (tmp_path / "a.csv").write_text("My results,,\nq,a,ok\n1+1,question,1\n")
    assert rows_of(tmp_path / "a.csv") == [{"q": "1+1", "a": "question", "ok": "1"}]


def call(**arguments):
    return [
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": arguments}}],
        }
    ]


@pytest.mark.parametrize("form", ["struct", "json", "disk"])
def test_messages_in_arrow_are_those_that_were_saved(tmp_path, form):
    chats = [call(a=1), call(b="x")] + ([] if form == "struct" else [call(a=None)])
    kind = None if form == "struct" else datasets.Features(completion=datasets.List(datasets.Json()))
    dataset = datasets.Dataset.from_dict({"completion": chats}, kind)
    path = tmp_path / ("d" if form == "disk" else "d.parquet")
    (dataset.save_to_disk if form == "disk" else dataset.to_parquet)(path)
    assert [as_content(row["completion"]) for row in rows_of(path)] == chats


def test_parquet_holds_columns_of_any_mix_of_types(tmp_path):
    rows = [{"answer": 42, "n": 2**60 + 1, "e": {}, "b": True}] * 40 + [{"answer": "3/4", "n": 0.5, "e": {}, "b": 2}]
    write_rows(tmp_path / "a.parquet", lambda: rows)
    assert rows_of(tmp_path / "a.parquet") == rows


def test_shards_of_ids_whose_types_differ_keep_their_labels(tmp_path):
    for number, label in enumerate([1, 0.75]):
        table = pa.table({"roll_in_ids": [[[number]]], "roll_outs_ids": [[[7]]], "labels": [[label]]})
        pq.write_table(table, tmp_path / f"{number}.parquet")
    assert load(tmp_path, soft_labels=True).index["label"].tolist() == [1, 0.75]


def test_replies_as_messages_and_dotted_keys_give_the_plain_rows(tmp_path):
    plain = [{"prompt": "q", "completions": ["a", "b"], "labels": [1, 0]}]
    replies = [{"role": "assistant", "content": text} for text in "ab"]
    nested = makers.write_jsonl(tmp_path / "n.jsonl", [{"doc": {"turns": ["q"]}, "out": replies, "labels": [1, 0]}])
    found = load(nested, prompt_key="doc.turns.0", completion_key="out")
    assert found.fingerprint == load(makers.write_jsonl(tmp_path / "p.jsonl", plain)).fingerprint
    with pytest.raises(UserError, match=r"no prompt column \(doc.turns.1"):
        load(nested, prompt_key="doc.turns.1", completion_key="out")


@pytest.mark.parametrize(
    "change",
    [
        {"images": ["a.png"]},
        {"image": "a.JPG"},
        {"prompt": [{"role": "user", "content": [{"type": "image"}, {"text": "?"}]}]},
    ],
)
def test_an_image_is_refused(tmp_path, change):
    with pytest.raises(UserError, match=r"row 2: .*reads text only"):
        load(
            makers.write_jsonl(
                tmp_path / "a.jsonl", [CLEAN[0] | {"images": [], "image": "python:3"}, CLEAN[0] | change]
            )
        )


def test_the_columns_that_flags_name_tell_the_separator(tmp_path):
    (tmp_path / "a.csv").write_text(
        'ok;chat\n1;"[{""from"": ""human"", ""value"": ""a, b, c""}]"\n'
        + '0;"[{""from"": ""gpt"", ""value"": ""d, e, f""}]"\n'
    )
    rows = open_splits(str(tmp_path / "a.csv"))["train"].rows(Columns(messages_key="chat", label_key="ok"))
    assert next(rows)[1] == {"ok": "1", "chat": [{"from": "human", "value": "a, b, c"}]}


@pytest.mark.parametrize(
    ("names", "held_out"),
    [
        ("math.jsonl unit_test_tasks.jsonl web-dev.jsonl", ""),
        ("math.jsonl test_cases/a.jsonl", ""),
        ("math.jsonl math_test.jsonl web-dev.jsonl", "math_test.jsonl"),
        ("train_v2.jsonl final_val.jsonl", "final_val.jsonl"),
        ("math.jsonl test-00000-of-00001.jsonl dev/a.jsonl", "test-00000-of-00001.jsonl a.jsonl"),
    ],
)
def test_a_word_in_a_name_is_a_split_only_beside_its_counterpart(tmp_path, names, held_out):
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        makers.write_jsonl(tmp_path / name, CLEAN)
    others = [source for name, source in open_splits(str(tmp_path)).items() if name != "train"]
    assert {file.name for source in others for file in source.files} == {*held_out.split()}


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv", "a.parquet", "b.parquet"])
def test_a_huge_cell_is_refused_before_it_is_parsed(tmp_path, monkeypatch, name):
    for limit in ("MAX_ROW", "MAX_CELL"):
        monkeypatch.setattr(readers, limit, 1 << 18)
    row = CLEAN[1] | {"log": "x" * (1 << 20)}
    monkeypatch.setattr(arrow, "MAX_CELL", 1 << 18)
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    pq.write_table(pa.Table.from_pylist([row | {"log": ""}] * 20 + [row]), tmp_path / "b.parquet")
    (tmp_path / "a.csv").write_text(CSV + f"q,{row['log']},1\n")
    for text in ("a.json", "a.jsonl"):
        makers.write_jsonl(tmp_path / text, [CLEAN[0], row])
    with pytest.raises(UserError, match=f"{name}, row .*over the limit of 262,144"):
        rows_of(tmp_path / name)

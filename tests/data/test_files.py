"""Files as people save them."""

import json

import pytest

from tests import makers
from tests.data.test_loading import load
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
        ("a.csv", "prompt,label,label\n", "two columns"),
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

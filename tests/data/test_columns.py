"""A column that is recognised is read or refused, on any row; and every layout of a preference is one thing."""

import json
import math

import pytest

from tests import launch, makers
from tests.data.test_loading import FORMAT, load, problems_by_row, save
from verifier import Scorer
from verifier.data.columns import Columns
from verifier.data.io.sources import open_splits
from verifier.data.rows.labelling import read_labelled
from verifier.data.rows.layouts import read_groups
from verifier.runtime.errors import UserError

PLAIN = {"prompt": "q", "completion": "a", "label": 1}


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def replies(*texts):
    return [{"role": "assistant", "content": text} for text in texts]


@pytest.fixture
def source(tmp_path):
    return lambda *rows: open_splits(str(makers.write_jsonl(tmp_path / "in.jsonl", rows)))["train"]


@pytest.fixture
def texts(tmp_path):
    def read(*rows, **flags):
        data = load(save(rows, tmp_path, "jsonl"), **flags)
        return [(FORMAT.decode(data.example(i).ids), data.index["label"][i]) for i in data.selected]

    return read


PARTS = [
    ({"system": "Be brief."}, chat("q", system="Be brief.")),
    ({"System_Prompt": "q"} | {"prompt": "Is q odd?"}, chat("Is q odd?", system="q")),
    ({"history": "[['Hi', 'Hello']]", "system": None, "system_prompt": "S"}, chat("Hi", "Hello", "q", system="S")),
    ({"input": "x"}, chat("q\nx")),
    ({"input": "", "history": [], "system": None}, chat("q")),
    ({"history": [["Hi", "Hello"]], "system": "S", "input": 7}, chat("Hi", "Hello", "q\n7", system="S")),
    ({"prompt": chat("q", system="S"), "history": chat("Hi", "Hello")}, chat("Hi", "Hello", "q", system="S")),
    ({"prompt": "Task: q\nInput: x\n", "input": "x"}, chat("Task: q\nInput: x\n")),
    ({"prompt": "Is x odd? Input: x", "input": "x"}, chat("Is x odd? Input: x")),
    ({"prompt": "Sort 3, 1, 4, 1, 5 now.", "input": "3, 1, 4, 1, 5"}, chat("Sort 3, 1, 4, 1, 5 now.")),
]


@pytest.mark.parametrize(("parts", "prompt"), PARTS)
def test_a_part_of_the_prompt_is_read_on_any_row(source, texts, parts, prompt):
    assert texts(PLAIN, PLAIN | parts) == texts(PLAIN, PLAIN | {"prompt": prompt})
    alone = list(read_groups(source(PLAIN, PLAIN | parts), Columns(), prompts_only=True))[1].transcripts[0].prompt
    assert alone in (prompt, prompt[0]["content"])


def test_score_reads_the_parts_and_the_finished_column(value_model, source, tmp_path):
    rows = [PLAIN | parts for parts, _ in PARTS] + [PLAIN | {"finished": False}, PLAIN | {"finish_reason": "length"}]
    launch.command("score", model_path=value_model, data_path=source(*rows).name, output_path=tmp_path / "out.jsonl")
    prompts, finished = [prompt for _, prompt in PARTS] + ["q"] * 2, [True] * len(PARTS) + [False] * 2
    expected = Scorer.from_pretrained(value_model).score(prompts, ["a"] * len(rows), finished=finished)
    assert [row["value"] for row in makers.read_jsonl(tmp_path / "out.jsonl")] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("column", "row"),
    [
        ("system", {"system": "S", "prompt": chat("q", system="Another.")}),
        ("system", {"system": "S", "prompt": "<s><user>q<end>\n<assistant>"}),
        ("input", {"input": [[1, 2], [3]]}),
        ("input", {"input": "Question: q\nAnswer:"}),
        ("history", {"history": "Rome fell."}),
        ("finished", {"finished": "on Monday"}),
    ],
)
def test_a_column_that_cannot_be_read_is_refused_unless_it_is_metadata(texts, column, row):
    with pytest.raises(UserError, match=f"row 2: column '{column}'.*--metadata-keys {column}"):
        texts(PLAIN, PLAIN | row)
    rest = {name: cell for name, cell in row.items() if name != column}
    assert texts(PLAIN | row, metadata_keys=(column,)) == texts(PLAIN | rest)


@pytest.mark.parametrize(("column", "tasks"), [("task_id", 200), ("Instance ID", 10), ("task_name", 10)])
def test_trials_of_a_task_are_held_out_together(tmp_path, column, tasks):
    rows = [
        {"messages": chat(f"{task} {trial}" if trial else "Hi.", "a", "b", "c"), "label": trial % 2, column: task}
        for task in range(tasks)
        for trial in range(4)
    ]
    data = load(save(rows, tmp_path, "jsonl"))
    held, rest = ({rows[i][column] for i in data.index["row"][part.selected]} for part in data.split(tasks // 2))
    assert (len(held), len(rest), held & rest) == (tasks // 2, tasks // 2, set())


def test_equal_prompts_stay_one_problem_whatever_their_ids(tmp_path):
    rows = [PLAIN | {"prompt": x, "question_id": y, "task_name": "sums"} for x, y in zip("aabcd", [1, 2, 3, 2, None])]  # noqa: B905
    rows = [row | {"answer": 7} for row in rows]
    assert problems_by_row(load(save(rows, tmp_path, "jsonl"))) == [0, 0, 1, 0, 2]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([PLAIN | {"prompt": x} for x in "ab"], "2 different prompts"),
        ([{"messages": chat(str(n), "a"), "label": 1} for n in range(17)], "17 different prompts"),
        ([{"messages": chat(x, y), "label": 1} for x in "ab" for y in "cd"], "each with several replies"),
        ([{"messages": chat(x, "a"), "label": 1, "Answer": x} for x in "ab"], "differ in 'answer'"),
        ([{"messages": chat(x, "a", "b", "c"), "label": 1, "domain": x} for x in "ab"], "differ in 'domain'"),
    ],
)
def test_an_id_that_stands_for_several_problems_is_refused(tmp_path, rows, cause):
    path = save([row | {"task_id": 0} for row in rows], tmp_path, "jsonl")
    with pytest.raises(UserError, match=f"task_id 0 .*{cause}.*--metadata-keys task_id.*--problem-key task_id"):
        load(path)
    prompts = {row.get("prompt") or row["messages"][0]["content"] for row in rows}
    assert len(load(path, metadata_keys=("task_id",)).problems) == len(prompts)
    assert problems_by_row(load(path, problem_key="task_id")) == [0] * len(rows)
    assert len(list(read_groups(open_splits(str(path))["train"], Columns(), prompts_only=True))) == len(rows)


@pytest.mark.parametrize("history", [" ".join, lambda turns: chat(*turns)])
def test_an_episode_with_a_row_for_each_turn_is_one_problem(tmp_path, history):
    turns = [f"turn {n}" for n in range(41)]
    rows = [PLAIN | {"prompt": history(turns[:n]), "episode_id": 3, "answer": n} for n in range(1, 42, 2)]
    assert problems_by_row(load(save(rows, tmp_path, "jsonl"))) == [0] * 21


@pytest.mark.parametrize(
    ("row", "preferred", "others"),
    [
        ({"instruction": "q", "input": "", "chosen": "a", "rejected": "b"}, "a", "b"),
        ({"input": "q", "chosen": "a", "rejected": "b"}, "a", "b"),
        ({"messages": chat("q", "a"), "rejected_response": "b"}, "a", "b"),
        ({"messages": chat("q", "a"), "rejected_messages": chat("q", "b")}, "a", "b"),
        ({"query": "q", "response": "a", "rejected_response": "b"}, "a", "b"),
        ({"conversations": [{"from": "human", "value": "q"}], "chosen": replies("a")[0], "rejected": "b"}, "a", "b"),
        ({"input": {"messages": chat("q")}, "preferred_output": replies("a"), "non_preferred_output": "b"}, "a", "b"),
        ({"prompt": "q", "chosen": ["a", "e"], "rejected": ["b", "c", "d"]}, "ae", "bcd"),
        ({"prompt": "q", "chosen": replies("a"), "rejected": replies("b", "c", "d")}, "a", "bcd"),
        ({"chosen": chat("q", "a"), "rejected": [chat("q", "b"), chat("q", "c")]}, "a", "bc"),
        ({"question": "q", "response_A": "a", "response_B": "b", "label": "A>B"}, "a", "b"),
        ({"question": "q", "response_A": "a", "response_B": "b", "label": "[[B>>A]]"}, "b", "a"),
        ({"conversation_a": chat("q", "a"), "conversation_b": chat("q", "b"), "winner": "model_b"}, "b", "a"),
        ({"prompt": "q", "response_0": "a", "response_1": "b", "better_response_id": 0}, "a", "b"),
        ({"prompt": "q", "output_1": "a", "output_2": "b", "preference": 2.0}, "b", "a"),
    ],
)
def test_a_preference_is_a_prompt_with_preferred_and_other_replies(texts, source, row, preferred, others):
    labels = [1] * len(preferred) + [0] * len(others)
    assert texts(row) == texts({"prompt": "q", "completions": [*preferred, *others], "labels": labels})
    (group,) = read_groups(source(row), Columns())
    assert group.is_preference and len({type(item.completion) for item in group.transcripts}) == 1


def test_a_preference_loses_no_part_of_its_prompt(source):
    def prompt_of(**row):
        (group,) = read_groups(source({"chosen": "a", "rejected": "b"} | row), Columns())
        return group.transcripts[0].prompt

    looked_up = [*chat("q", "Let me see."), {"role": "tool", "content": "42"}]
    assert prompt_of(conversations=looked_up) == prompt_of(messages=looked_up + replies("a")) == looked_up
    assert prompt_of(question="q", context="c") == "q\nc"
    sides = {"chosen": chat("q", "a"), "rejected": chat("q", "b")}
    assert prompt_of(prompt=chat(system="S"), **sides) == chat("q", system="S")
    assert prompt_of(prompt=chat("q"), **sides) == chat("q")
    assert prompt_of(question="q", input="x", history=[["Hi", "Hello"]], **sides) == chat("q")


def test_an_empty_cell_says_nothing_and_any_servers_finish_reason_is_read(source):
    reasons = [math.nan, " ", {"type": "stop"}, {"type": "length", "length": 9}, "SAFETY", "refusal"]
    groups = read_groups(source(*(PLAIN | {"finish_reason": x, "tools": math.nan} for x in reasons)), Columns())
    assert [group.transcripts[0].finished for group in groups] == [True] * 3 + [False] * 3


def test_a_tie_is_left_out_and_a_verdict_that_names_no_column_is_refused(texts, capsys):
    row = {"question": "q", "response_A": "a", "response_B": "b", "label": "A>B"}
    flags = {"prompt_key": "question", "completion_key": "response_A,response_B"}
    assert texts(row, row | {"label": "A=B"}, row | {"label": "tie (bothbad)"}, **flags) == texts(row)
    assert "4 roll-outs have no reward, or are tied" in capsys.readouterr().out
    for verdict in (1, True, "NA", "not A"):
        with pytest.raises(UserError, match=f"row 1: the verdict {verdict!r} does not name"):
            texts(row | {"label": verdict})
    with pytest.raises(UserError, match=r"row 1: no .* column"):
        texts(row | {"response_C": "c"})


def test_evaluate_takes_each_preference_for_a_problem(value_model, source, tmp_path):
    rows = [{"question": "q", "response_A": x, "response_B": "b", "label": y} for x, y in [("a", "A>B"), ("c", "B>A")]]
    rows.append({"messages": chat("q", "a"), "rejected_response": "b"})
    launch.command("evaluate", model_path=value_model, data_path=source(*rows).name, output_dir=tmp_path / "report")
    summary = json.loads((tmp_path / "report/summary.json").read_text())
    assert (summary["n_problems"], summary["n_rollouts"]) == (3, 6)


def test_a_step_with_a_null_label_carries_no_loss(tmp_path):
    rows = [{"prompt": "q", "completions": ["a", "b", "c"], "labels": x} for x in ([None, 0, None], [None] * 3)]
    data = load(save(rows, tmp_path, "jsonl"), steps=True)
    (example,) = map(data.example, data.selected)
    assert (makers.tokenizer().decode(example.ids[example.labelled]), example.labels.tolist()) == ("b", [0])


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (PLAIN | {"label": 0}, "row 2: a roll-out has the label 0, and an identical one has 1 in "),
        ({"chosen": chat("q", "a"), "rejected": chat("q", "a")}, "row 2: a roll-out has the label 0, and an identical"),
        (
            {"messages": [*chat("q", "a"), {"role": "asistant", "content": "b"}], "label": 1},
            "row 2: the role 'asistant'",
        ),
        ({"messages": chat(None, "a"), "label": 1}, "row 2: a user message is empty"),
        ({"prompt": "Summe", "completion": "", "label": 1}, "row 2: a completion is empty"),
        (PLAIN | {"completion": "a</tool_response>"}, "row 2: the completion's text seems to hold tool output"),
    ],
)
def test_what_is_likely_a_mistake_is_named_with_its_row(source, capsys, row, said):
    labels = [item.label for group in read_labelled(source(PLAIN, row), Columns()) for item in group.transcripts]
    assert said in capsys.readouterr().out and not any(map(math.isnan, labels))


@pytest.mark.parametrize("total", ["Sum,,1,0.9", "TOTAL:,9,1,0.9", ",Average,0.5,0.45"])
def test_a_spreadsheets_total_is_named_and_not_read(tmp_path, capsys, total):
    (tmp_path / "a.csv").write_text(f"prompt,completion,label,value\n2+2,sum,1,0.7\nSum,two,0,0.2\n{total}\n")
    assert len(load(tmp_path / "a.csv")) == 2
    assert "a.csv, row 4: this is a spreadsheet's total" in capsys.readouterr().out

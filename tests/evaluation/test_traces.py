"""Agents' traces in `evaluate`: their turns in the report, their length, and no votes without answers."""

import re

import numpy as np
import pytest

from tests.evaluation.test_evaluate import evaluate  # noqa: F401
from tests.makers import read_jsonl

# ruff: noqa: F811
CALL = {"function": {"name": "sh", "arguments": {"cmd": "rm <b>"}}}
CHAT = [
    {"role": "user", "content": "task"},
    {"role": "assistant", "content": "", "reasoning_content": "hmm", "tool_calls": [CALL]},
    {"role": "tool", "content": "<script>\n" * 100},
    {"role": "assistant", "content": "given", "weight": 0},
    {"role": "assistant", "content": "lost"},
    {"role": "user", "content": "and?"},
    {"role": "assistant", "content": "oops"},
    {"role": "user", "content": "well?"},
    {"role": "assistant", "content": "I changed 3 files."},
    {"role": "user", "content": "bye"},
]
TRACE = {"messages": CHAT, "label": 0, "value": 0.3, "turn_values": [0.9, None, 0.2, 0.3]}


def turn_buttons(page):
    return [attributes for _, attributes in page.tags if attributes.get("type") == "radio"]


def test_a_trace_is_charted_and_each_turn_holds_what_led_to_its_value(evaluate):
    summary, page = evaluate([TRACE])
    turns = re.split(r"Turn \d: ", page.text)[1:]
    assert turns[0] == '0.900reasoninghmmcallsh({"cmd": "rm <b>"})'
    assert turns[1].startswith("not scoredtool") and turns[1].endswith("<script>\nassistantgivenassistantlost")
    assert turns[2] == "0.200 largest dropuserand?assistantoops"
    assert turns[3].strip().endswith("I changed 3 files.userbye")
    assert ["checked" in button for button in turn_buttons(page)] == [False, False, True, False]
    assert [a["d"] for tag, a in page.tags if tag == "path"] == ["M0 10L0 10M2 80L2 80 3 70", "M0 10L0 10 2 80"]
    assert page.tags.count(("details", {"class": "text input"})) == 1
    assert "script" not in dict(page.tags) and "majority" not in summary


def test_a_model_charts_the_turns_that_truncation_kept(evaluate, value_model, tmp_path):
    chat = [{"role": role, "content": f"text {i}"} for i in range(6) for role in ("user", "assistant")]
    chat[3]["weight"] = 0
    flags = {"model_path": value_model, "max_length": 50, "overlong": "truncate", "truncation": "middle"}
    _, page = evaluate([{"messages": chat, "label": 1}], **flags)
    (row,) = read_jsonl(tmp_path / "scored.jsonl")
    assert len(turn_buttons(page)) == len(row["turn_values"]) == 5
    assert "Turn 1: not scored" in page.text and f"Turn 5: {row['value']:.3f}usertext 5" in page.text


def test_turn_values_that_do_not_fit_the_turns_are_refused(evaluate, capsys):
    with pytest.raises(SystemExit, match="2"):
        evaluate([TRACE | {"turn_values": [0.5] * 5}])
    assert "row 1: a roll-out has 4 turns" in capsys.readouterr().err


def test_length_counts_all_that_the_policy_wrote_even_where_scoring_cut_it(evaluate):
    def row(label, arguments, given):
        call = {"function": {"name": "sh", "arguments": arguments}}
        replies = [{"role": "assistant", "content": given, "weight": 0}, CHAT[1] | {"tool_calls": [call]}, CHAT[2]]
        return {"messages": [CHAT[0], *replies], "label": label, "value": 0.5, "token_values": [0.5], "truncated": True}

    length = evaluate([row(1, "x" * 50, "a"), row(0, "x", "a" * 500)])[0]["length"]
    assert (length["unit"], length["prefers"], length["auroc_within"]) == ("characters", "longer", 1)


@pytest.mark.parametrize(
    ("replies", "as_trace", "votes"),
    [
        ([f"$ wc -l\nso {n} lines" for n in (7, 8, 9, 8)], False, False),
        ([f"She has {n} left." for n in (7, 7, 9, 8)], False, True),
        ([f"So \\boxed{{{n}}}" for n in (7, 7, 9, 8)], True, True),
    ],
)
def test_votes_need_answers_and_not_just_numbers(evaluate, replies, as_trace, votes):
    completions = [[*CHAT[1:3], {"role": "assistant", "content": text}] if as_trace else text for text in replies]
    summary, _ = evaluate([{"prompt": "q", "completions": completions, "labels": [1, 1, 0, 0], "value": [0.5] * 4}])
    assert summary.get("majority", {}).get("4") == (1 if votes else None)


def test_a_number_that_ends_every_problem_is_no_answer(evaluate):
    rows = [{"prompt": f"q{i // 3}", "completion": "$ ls\nexit code 0", "label": 1, "value": 0.5} for i in range(6)]
    assert "do not behave like answers" in evaluate(rows)[1].text


def many_turns(values):
    turn = [{"role": "assistant", "content": "<" * 40}, {"role": "tool", "content": "é&" * 40}]
    return {"messages": [CHAT[0], *turn * len(values)], "turn_values": values}


def many_tokens(values):
    values = np.repeat(values, 20).tolist()
    return {"prompt": "<" * 50_000, "completion": "a", "token_values": values, "token_texts": ["<a>"] * len(values)}


def many_steps(values):
    return {"prompt": "q", "completion": ["<" * 100] * len(values), "step_values": values, "answer": "9" * 50_000}


@pytest.mark.parametrize("make", [many_turns, many_tokens, many_steps])
def test_a_long_roll_out_is_shortened_and_keeps_its_largest_drop(evaluate, tmp_path, make):
    row = make([0.9] * 700 + [0.125] + [0.6] * 299) | {"label": 0, "value": 0.6}
    _, page = evaluate([row], steps=make is many_steps)
    assert (tmp_path / "report.html").stat().st_size < (tmp_path / "in.jsonl").stat().st_size / 2
    marks = {many_turns: "Turn 701: 0.125 largest drop", many_tokens: "at token 14001", many_steps: "step 700: 0.125"}
    assert page.text.count(marks[make]) == 1
    assert sum(a.get("class") == "v2 drop" for _, a in page.tags) == (make is many_tokens)

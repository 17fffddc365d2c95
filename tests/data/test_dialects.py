"""Every dialect gives the ids of the same chat in OpenAI's form, and nothing that a message holds is dropped."""

import copy
import json
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest

from tests import agent, makers
from tests.chats import DIALECTS, TEXTS, random_chat
from verifier.data.columns import Columns
from verifier.data.io.readers import NestedRow
from verifier.data.render.encoder import encode
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.rows.labelling import read_labelled
from verifier.runtime.errors import UserError

FORMAT = PromptFormat(agent.tokenizer(), {})
ASK, DONE = {"role": "user", "content": "Roll."}, {"role": "assistant", "content": "Five."}
CALLS = {"role": "assistant", "content": "", "tool_calls": [agent.CALL]}
RESULT = {"role": "tool", "content": "5"}
ROLL = agent.CALL["function"]


def transcripts(row, **flags):
    source = SimpleNamespace(name="here", rows=lambda _: [("here", NestedRow(row))])
    return next(read_labelled(source, Columns(**flags))).transcripts


def examples(row, **columns):
    found = transcripts({"label": 1} | row, **columns)
    return list(encode(FORMAT, found, ["here"] * len(found)))


def text(chat, **more):
    return FORMAT.decode(examples({"messages": chat, **more})[0].ids.tolist())


def in_loss(chat):
    (example,) = examples({"messages": chat})
    return [FORMAT.decode(example.ids[span.start : span.stop].tolist()) for span in example.spans]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_dialect_gives_the_ids_of_the_same_chat_in_openais_form(dialect):
    for seed in range(10):
        chat = random_chat(random.Random(seed))
        written = DIALECTS[dialect](chat)
        assert text(written) == text(json.dumps(written)) == text(chat)
    whole = [ASK, CALLS | {"reasoning_content": "Hm."}, RESULT, DONE]
    expected = agent.tokenizer().apply_chat_template(whole, tokenize=False)
    assert text(DIALECTS[dialect](whole)) + "\n" == expected


def places(value, path=()):
    """Of every text that the chat's author wrote, and of every object."""
    if isinstance(value, dict | list):
        yield from [path] * isinstance(value, dict)
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))
    elif isinstance(value, str) and TEXTS.search(value):
        yield path


@pytest.mark.parametrize("dialect", DIALECTS)
def test_changing_any_field_that_is_not_metadata_changes_the_ids_or_is_refused(dialect):
    outcomes = set()
    for seed in range(6):
        chat = DIALECTS[dialect](random_chat(random.Random(seed)))
        before = text(chat)
        for path in places(chat):
            if path[:1] == ("agent",):
                continue
            holder, (*parents, last) = {"chat": copy.deepcopy(chat)}, ("chat", *path)
            parent = holder
            for key in parents:
                parent = parent[key]
            cell = parent[last]
            parent[last] = cell | {"surprise": "news"} if isinstance(cell, dict) else TEXTS.sub("news", cell, count=1)
            try:
                assert "news" in text(holder["chat"]) != before, path
                outcomes.add("rendered")
            except UserError as error:
                assert "'surprise'" in str(error), path
                outcomes.add("refused")
    assert outcomes == {"rendered", "refused"}


@pytest.mark.parametrize(
    "calls",
    [
        {"tool_calls": [{"name": "roll", "args": ROLL["arguments"], "type": "tool_call", "id": "1"}]},
        {"tool_calls": [{"name": "roll", "parameters": ROLL["arguments"]}]},
        {"tool_calls": json.dumps([agent.CALL])},
        {"function_call": {"name": "roll", "arguments": json.dumps(ROLL["arguments"])}, "content": None},
    ],
)
def test_a_call_is_read_however_it_is_written(calls):
    result = {"role": "function", "name": "roll", "content": "5"}
    assert text([ASK, {"role": "assistant"} | calls, result, DONE]) == text([ASK, CALLS, RESULT, DONE])


@pytest.mark.parametrize(
    "result", [0, False, [], {"é": None}, [{"text": "a", "page": 2}], [{"type": "text", "size": 2}]]
)
def test_a_result_that_is_a_value_is_written_as_json(result):
    written = json.dumps(result, ensure_ascii=False)
    assert f"<tool_response>\n{written}\n</tool_response>" in text([ASK, CALLS, RESULT | {"content": result}, DONE])


@pytest.mark.parametrize(
    "reply",
    [
        {"content": [{"type": "reasoning", "text": "Hm."}, {"type": "text", "text": "Five."}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hm.", "signature": "x"}], "reasoning_content": "Hm."},
        {
            "reasoning_details": [
                {"type": "reasoning.text", "text": "Hm."},
                {"type": "reasoning.encrypted", "data": "x"},
            ]
        },
    ],
)
def test_reasoning_is_read_from_wherever_it_stands(reply):
    assert in_loss([ASK, DONE | reply]) == ["<think>\nHm.\n</think>\n\nFive.<|im_end|>"]


def test_a_greeting_is_part_of_the_prompt_and_an_unweighted_reply_carries_no_loss():
    hello, last = DONE | {"content": "Hello."}, in_loss([ASK, DONE])
    for chat in (
        [hello, ASK, DONE],
        [{"role": "system", "content": "Be kind."}, hello, ASK, DONE],
        [ASK, hello | {"weight": 0}, ASK, DONE],
        [ASK, hello | {"loss_mask": False}, ASK, DONE],
        [
            {"source": x, "message": y, "is_copied_context": y == "Hello."}
            for x, y in [("user", "?"), ("agent", "Hello."), ("user", "?"), ("agent", "Five.")]
        ],
    ):
        assert in_loss(chat) == last and "Hello." in text(chat)


def test_what_stands_beside_the_messages_is_read_too():
    whole = text([{"role": "system", "content": "Be kind."}, ASK, DONE], tools=agent.TOOLS)
    assert text([ASK, DONE], system=[{"type": "text", "text": "Be kind."}], tools=agent.TOOLS) == whole
    assert text({"system": "Be kind.", "messages": [ASK, DONE], "tools": agent.TOOLS}) == whole
    atif = DIALECTS["atif"]([{"role": "system", "content": "Be kind."}, ASK, DONE])
    assert text(atif | {"agent": {"tool_definitions": agent.TOOLS}}) == whole


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"messages": [ASK, DONE | {"action": "ls"}]}, "column 'messages'.*key 'action'"),
        ({"messages": [ASK | {"a": 1, "b": 1}, DONE | {"c": 1, "a": 1}]}, "--metadata-keys a b c$"),
        ({"messages": [ASK, DONE | {"content": [{"type": "document"}]}]}, "type 'document'"),
        ({"messages": [ASK, {"type": "web_search_call"}]}, "type 'web_search_call'"),
        ({"messages": [ASK | {"reasoning": "Hm"}, DONE]}, "holds reasoning"),
        ({"messages": [ASK, DONE | {"weight": 0.5}]}, "0 or 1"),
        ({"messages": [ASK, CALLS, RESULT | {"content": [{"type": "image", "source": {}}]}]}, "text only"),
        ({"prompt": "q", "completion": json.dumps([DONE])}, "--messages-key"),
        ({"traj": [ASK, DONE], "task_id": 3}, "--messages-key traj"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(row, said):
    with pytest.raises(UserError, match=said):
        examples(row)


def test_a_missing_label_column_is_looked_for_inside_objects():
    with pytest.raises(UserError, match=r"--label-key info\.reward"):
        transcripts({"messages": [ASK, DONE], "info": {"reward": 1.0, "turns": 1}})


def test_a_pairs_prompt_is_its_question_or_the_dialogue_up_to_the_last_shared_turn():
    def read(**row):
        return transcripts(row)[0]

    assert read(instruction="Roll.", chosen="It is 5", rejected="It is 7")[:2] == ("Roll.", "It is 5")
    dialogue = "\n\nHuman: Hi\n\nAssistant: Hi\n\nHuman: Roll.\n\nAssistant:"
    assert read(chosen=f"{dialogue} It is 5", rejected=f"{dialogue} It is 7")[:2] == (dialogue, " It is 5")


def test_a_finish_reason_says_whether_a_reply_has_ended():
    reasons = ["stop", "Tool_Calls", "end_turn", "length", "max_tokens"]
    row = {"prompt": "q", "completions": ["a"] * 5, "label": [1] * 5, "why": reasons}
    assert [x.ids[-1] == makers.END for x in examples(row, finished_key="why")] == [True] * 3 + [False] * 2
    with pytest.raises(UserError, match="finish reason"):
        examples(row | {"why": ["tired"] * 5}, finished_key="why")


@pytest.mark.parametrize("reply", [[{"from": "Oslo", "to": "Rome"}], [{"role": "cook", "name": "A"}], {"steps": [1]}])
def test_a_reply_in_json_that_is_no_chat_stays_text(reply):
    (example,) = examples({"prompt": "q", "completion": json.dumps(reply)})
    assert FORMAT.decode(example.ids[example.start : -1].tolist()) == json.dumps(reply)


@pytest.mark.parametrize(
    "turns",
    [
        [
            {"role": "tool_call", "content": json.dumps(ROLL)},
            {"role": "tool_response", "content": "5"},
            {"role": "model", "content": "Five."},
        ],
        [
            {
                "type": "ai",
                "content": "",
                "tool_calls": [{"name": "roll", "args": ROLL["arguments"]}],
                "additional_kwargs": {"tool_calls": [agent.CALL]},
                "invalid_tool_calls": [],
            },
            {"type": "tool", "content": [{"type": "text", "text": "5", "citations": None}], "artifact": None},
            {"type": "ai", "content": "Five.", "additional_kwargs": {}, "example": False},
        ],
        [CALLS | {"tool_calls": np.array([agent.CALL])}, RESULT, DONE | {"tool_calls": math.nan, "parsed": {"n": 5}}],
    ],
)
def test_other_tools_names_for_the_same_turns(turns):
    assert in_loss([ASK, *turns]) == in_loss([ASK, CALLS, RESULT, DONE]) and text([ASK, *turns]) == text(
        [ASK, CALLS, RESULT, DONE]
    )


def test_a_system_prompt_under_another_role_or_beside_a_prompt_is_read():
    expected = text([{"role": "system", "content": "Be kind."}, ASK, DONE])
    assert text([{"role": "developer", "content": "Be kind."}, ASK, DONE]) == expected
    assert (
        FORMAT.decode(examples({"system": "Be kind.", "prompt": [ASK], "completion": [DONE]})[0].ids.tolist())
        == expected
    )


def test_keys_of_ones_own_can_be_named_as_metadata():
    chat = [ASK | {"sides": 2}, CALLS | {"language": "en"}]
    (example,) = examples({"messages": chat}, metadata_keys=("sides", "language"))
    assert FORMAT.decode(example.ids.tolist()) == text([ASK, CALLS])


def test_a_langchain_reply_keeps_its_weight_of_0():
    unweighted = {"type": "ai", "content": "Hm.", "weight": 0, "additional_kwargs": {}}
    assert in_loss([ASK, unweighted, ASK, DONE]) == in_loss([ASK, DONE])

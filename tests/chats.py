"""Random agent chats, and the same chats as each dialect's own tools write them. None of it uses verifier."""

import json
import re

TEXTS = re.compile(r"w\d+")
"""Every text that a random chat holds, as opposed to its structure and its metadata."""


def random_chat(rng, replies=None):
    def word():
        return f"w{rng.randrange(10**6)}"

    chat = [{"role": "system", "content": word()}] * rng.randrange(2) + [{"role": "user", "content": word()}]
    for turn in range(replies := replies or rng.randint(1, 4)):
        calls = [
            {"type": "function", "function": {"name": word(), "arguments": {word(): word()}}}
            for _ in range(rng.randrange(3))
        ]
        reply = {"role": "assistant", "content": word() if not calls or rng.random() < 0.5 else ""}
        reply |= {"reasoning_content": word()} if rng.random() < 0.5 else {}
        chat.append(reply | ({"tool_calls": calls} if calls else {}))
        if turn < replies - 1:
            chat += [{"role": "tool", "content": word()} for _ in calls] or [{"role": "user", "content": word()}]
    return chat


def functions(message):
    return [call["function"] for call in message.get("tool_calls", ())]


def as_anthropic(chat):
    messages = []
    for message in chat:
        blocks = [{"type": "text", "text": message["content"]}] * bool(message["content"])
        if message["role"] == "tool":
            messages.append(
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": blocks}]}
            )
            continue
        if thought := message.get("reasoning_content"):
            blocks.insert(0, {"type": "thinking", "thinking": thought, "signature": "abc"})
        blocks += [
            {"type": "tool_use", "id": "t", "name": x["name"], "input": x["arguments"]} for x in functions(message)
        ]
        messages.append({"role": message["role"], "content": blocks})
    return messages


def as_responses(chat):
    items = []
    for message in chat:
        if message["role"] == "tool":
            items.append({"type": "function_call_output", "call_id": "c", "output": message["content"]})
            continue
        if thought := message.get("reasoning_content"):
            items.append({"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": thought}]})
        if message["content"]:
            part = {
                "type": "output_text" if message["role"] == "assistant" else "input_text",
                "text": message["content"],
            }
            items.append({"type": "message", "role": message["role"], "status": "completed", "content": [part]})
        for x in functions(message):
            items.append(
                {"type": "function_call", "call_id": "c", "name": x["name"], "arguments": json.dumps(x["arguments"])}
            )
    return items


def as_sharegpt(chat):
    """It has no place for reasoning, nor for text beside a call, so such a reply stays as it is."""
    speakers, turns = {"user": "human", "assistant": "gpt", "tool": "observation", "system": "system"}, []
    for message in chat:
        calls = functions(message)
        if message.get("reasoning_content") or (calls and message["content"]):
            turns.append(message)
        elif calls:
            turns.append({"from": "function_call", "value": json.dumps(calls if calls[1:] else calls[0])})
        else:
            turns.append({"from": speakers[message["role"]], "value": message["content"]})
    return turns


def as_atif(chat):
    steps = []
    for message in chat:
        if message["role"] == "tool":
            results = steps[-1].setdefault("observation", {"results": []})["results"]
            results.append({"source_call_id": "c", "content": message["content"]})
            continue
        calls = [
            {"tool_call_id": "c", "function_name": x["name"], "arguments": x["arguments"]} for x in functions(message)
        ]
        step = {"step_id": len(steps) + 1, "source": message["role"].replace("assistant", "agent")}
        steps.append(
            step
            | {
                "message": message["content"],
                "reasoning_content": message.get("reasoning_content"),
                "tool_calls": calls,
            }
        )
    return {"schema_version": "ATIF-v1.8", "session_id": "s", "agent": {"name": "a", "version": "1"}, "steps": steps}


DIALECTS = {
    "openai": list,
    "anthropic": as_anthropic,
    "responses": as_responses,
    "sharegpt": as_sharegpt,
    "atif": as_atif,
}

"""Rendering under the real chat templates that TRL ships, against transformers' own."""

import json
import random
import re
from datetime import datetime
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers.utils import chat_template_utils

from tests import makers
from verifier import Trainer
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.rows.messages import as_content
from verifier.generation.config import CollectConfig
from verifier.generation.policies.loading import policy_format
from verifier.generation.problems import read_problems
from verifier.inference.config import ScorerConfig
from verifier.inference.engine import load_engine
from verifier.runtime.errors import UserError
from verifier.training.config import TrainConfig
from verifier.training.config_file import with_config_file

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
IMAGES_ONLY = ("idefics", "llava", "smolvlm")  # These read a content only as a list of parts.
NAMES = sorted(
    p.stem for p in FOLDER.glob("*.jinja") if not p.stem.startswith(IMAGES_ONLY) and "_training" not in p.stem
)
PAGE = (Path(__file__).parents[2] / "docs/data.md").read_text()

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The sky.", "parameters": CITY}}]
QUESTION = [{"role": "user", "content": "Is it wet?"}]
RESULT = {"role": "tool", "name": "weather", "tool_call_id": "call00001", "content": "drizzle"}


@pytest.fixture(autouse=True)
def new_year(monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(2025, 1, 1)))


def reply(content="", **more):
    return {"role": "assistant", "content": content, **more}


def call(arguments=None, **more):
    function = {"name": "weather", "arguments": arguments or {"city": "Oslo"}}
    return reply(tool_calls=[{"id": "call00001", "type": "function", "function": function}], **more)


def thought(text):
    return {"reasoning_content": text, "reasoning": text, "thinking": text}


@cache
def format_of(name):
    source = (FOLDER / f"{name}.jinja").read_text()
    tags = re.findall(r"<[|\uff5c][\w▁]+[|\uff5c]?>|<\w+\|>|<\w+_of_turn>|</assistant>|\[/?[A-Z_]{4,}\]", source)
    return PromptFormat(makers.tokenizer(source, ["<s>", *sorted(set(tags)), "</s>"]), {})


def pieces(name, completion, prompt=QUESTION, finished=True, tools=None, **kwargs):
    return format_of(name).render(as_content(prompt), as_content(completion), finished, tools, kwargs)


def texts(*args, **kwargs):
    return [piece.content for piece in pieces(*args, **kwargs)]


def reference(name, messages, opening=False, **kwargs):
    options = {"add_generation_prompt": opening, **kwargs}
    return format_of(name).tokenizer.apply_chat_template(messages, tokenize=False, **options)


def check(name, completion, kept, **kwargs):
    """Nothing is lost, and wherever history continues the generation prompt, the ids are transformers'."""
    found, prompt_format = texts(name, completion, **kwargs), format_of(name)
    assert found[0] == reference(name, QUESTION, True, **kwargs)
    assert re.findall("|".join(kept), "".join(found[1:])) == kept
    try:
        whole = reference(name, QUESTION + completion, **kwargs)
    except TypeError:  # DeepSeek's templates take arguments only as JSON text.
        return
    starts = [i for i, message in enumerate(completion) if message["role"] == "assistant"]
    openings = [reference(name, QUESTION + completion[:i], True, **kwargs) for i in starts]
    cuts = [reference(name, QUESTION + completion[: i + 1], **kwargs).rstrip() for i in starts[:-1]]
    if all(map(whole.startswith, openings + cuts)) and all(word in whole for word in kept):
        if whole.endswith(kept[-1]):  # GLM's template writes no end token.
            stops = [0, *map(len, cuts), len(whole)]
            whole = "".join(whole[a:b] + prompt_format.end_of_turn for a, b in pairwise(stops))
        ids = [token for part in prompt_format.tokenize(found) for token in part.tolist()]
        expected = prompt_format.tokenizer.encode(whole)
        assert prompt_format.decode(ids) == prompt_format.decode(expected[: len(ids)])
        assert ids == expected[: len(ids)]
        after_the_end = prompt_format.decode(expected[len(ids) :]).strip()
        assert after_the_end in ("", "</s>") or found[0].rstrip().endswith(after_the_end)
        assert not found[-1].endswith(kept[-1])


@pytest.mark.parametrize("name", NAMES)
def test_plain_reasoning_and_cut_off_replies_follow_the_template(name):
    on = {"enable_thinking": True, "thinking": True}
    check(name, [reply("Yes")], ["Yes"])
    check(name, [reply("Yes"), {"role": "user", "content": "Sure?"}, reply("Quite")], ["Yes", "Sure", "Quite"])
    check(name, [reply("Yes", **thought("Clouds"))], ["Clouds", "Yes"], **on)
    whole = "".join(texts(name, [reply("Yes", **thought("Clouds gather"))], **on))
    for field in thought(""):
        cut = "".join(texts(name, [reply(**{field: "Clouds "})], finished=False, **on))
        assert cut == whole.partition("gather")[0]
    assert (
        "".join(texts(name, [reply("Ye", reasoning="Clouds gather")], finished=False, **on))
        == whole.rpartition("Yes")[0] + "Ye"
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_tool_trace_follows_the_template_or_the_docs_name_it_as_refused(name):
    trace = [call(), RESULT, reply("Yes")]
    if f"`{name}`" in PAGE.partition("## Tested templates")[2]:
        with pytest.raises(UserError, match="chat template"):
            pieces(name, trace, tools=TOOLS)
        return
    check(name, trace, ["Oslo", "drizzle", "Yes"], tools=TOOLS)
    found = pieces(name, trace, tools=TOOLS)
    assert [piece.written for piece in found] == [False, True, False, True]
    assert "Oslo" in found[1].content and "drizzle" in found[2].content
    assert pieces(name, [call('{"city": "Oslo"}'), *trace[1:]], tools=TOOLS) == found


@pytest.mark.parametrize("name", NAMES)
def test_a_replys_ids_do_not_depend_on_what_follows_it(name):
    rng, on = random.Random(name), {"enable_thinking": True, "thinking": True}
    turns = [[reply("Yes"), *QUESTION], [reply("No</s>"), *QUESTION], [reply("So", **thought("Hm")), *QUESTION]]
    turns += [[call(), RESULT], [call(**thought("Look")), RESULT]] * (f"`{name}`" not in PAGE.partition("## Tested")[2])
    chat = [message for turn in rng.sample(turns, len(turns)) for message in turn] + [reply("Done")]
    found = pieces(name, chat, **on)
    for stop in range(1, len(chat), 2):
        assert pieces(name, chat[:stop], **on) == found[: stop + 1]


def test_the_docs_count_the_templates():
    refused = sum(f"`{name}`" in PAGE.partition("## Tested templates")[2] for name in NAMES)
    assert f"All {len(NAMES)} " in PAGE and f"{len(NAMES) - refused} pass" in PAGE


def test_the_policy_writes_its_end_token_and_the_template_the_next_generation_prompt():
    assert texts("qwen3", [call(reasoning="\nLook.\n"), RESULT, reply("\n\nYes", reasoning="Wet")])[1:] == [
        '<think>\nLook.\n</think>\n\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>',
        "\n<|im_start|>user\n<tool_response>\ndrizzle\n</tool_response><|im_end|>\n<|im_start|>assistant\n",
        "<think>\nWet\n</think>\n\nYes<|im_end|>",
    ]
    assert texts("gptoss", [call(thinking="Look"), RESULT, reply("Yes")])[1].endswith('"Oslo"}<|call|>')
    gemma = texts("gemma4", [call(), RESULT, reply("Yes", reasoning="Wet")])
    assert gemma[1].endswith("<tool_call|><|tool_response>")
    assert gemma[3] == "<|channel>thought\nWet\n<channel|>Yes<turn|>"


@pytest.mark.parametrize(
    ("name", "completion", "kwargs", "said"),
    [
        ("llama3_1", [call() | {"content": "Let me look."}], {}, "drops the text"),
        ("gptoss", [reply(tool_calls=call()["tool_calls"] * 2)], {}, "drops a tool call"),
        ("qwen3", [reply("Yes", reasoning="Hm")], {"enable_thinking": False}, "turns reasoning off"),
        ("qwen3", [reply("Yes", reasoning="Hm", thinking="Ah")], {}, "one text"),
        ("qwen3", [reply(tool_calls=["weather"])], {}, "name a function"),
        ("qwen3", "Yes", {"chat_template": "x"}, "cannot set"),
        ("qwen3", "Yes", {"continue_final_message": True}, "cannot set"),
    ],
)
def test_what_cannot_be_followed_is_refused(name, completion, kwargs, said):
    with pytest.raises(UserError, match=said):
        pieces(name, completion, **kwargs)


def test_a_tool_call_with_no_template_is_refused():
    with pytest.raises(UserError, match="no chat template"):
        PromptFormat(makers.tokenizer(None), {}).render("q", [call()])


def test_a_prompt_keeps_the_reply_that_it_begins():
    def begun(name, message):
        return texts(name, "", [*QUESTION, message])[0].removeprefix(reference(name, QUESTION, True))

    assert begun("deepseek_r1_distill", reply("<think>\nSo ")) == "So "
    assert begun("qwen3", reply(reasoning="So ")) == "<think>\nSo "
    assert begun("qwen2_5", call()).endswith('"Oslo"}}\n</tool_call>')
    found = texts("qwen3", [reply("Yes", reasoning="wet")], [*QUESTION, reply(reasoning="So ")])
    assert found[1] == "wet\n</think>\n\nYes<|im_end|>"
    assert pieces("deepseek_r1_distill", "<think>\nSo", finished=False)[1] == ("So", True, 8)


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_logged_prompt_with_thinking_off_is_templated_once(tools):
    rendered = reference("qwen3", QUESTION, True, enable_thinking=False, tools=tools)
    logged = re.sub(r"<\|\w+\|>", "", rendered)
    for prompt in (logged, rendered, "</s></s>" + rendered):
        assert texts("qwen3", [reply("Yes")], prompt, tools=tools) == [rendered, "Yes<|im_end|>"]


@pytest.mark.parametrize(
    ("text", "expected"), [("4<|im_end|></s></s>", "4<|im_end|>"), ("4</s>", "4</s>"), ("4</s></s>", "4</s>")]
)
def test_padding_is_dropped_and_any_stop_token_ends_a_text(text, expected):
    assert texts("qwen3", text)[1] == expected


def test_the_suffix_and_the_kwargs_are_recorded_only_when_set_and_a_rows_kwargs_win(tmp_path):
    format_of("qwen3").save(tmp_path)
    assert (
        not {"prompt_suffix", "chat_template_kwargs"} & PromptFormat.load(tmp_path, None, None, "", "{}").record.keys()
    )
    PromptFormat.load(tmp_path, None, None, " Box it.", json.dumps({"enable_thinking": False})).save(tmp_path)
    render = PromptFormat.load(tmp_path).render
    asked = [{"role": "user", "content": "Why? Box it."}]
    assert render("Why?", "")[0].content == reference("qwen3", asked, True, enable_thinking=False)
    assert render("Why?", "", True, None, {"enable_thinking": True})[0].content == reference("qwen3", asked, True)
    assert render(rendered := reference("qwen3", QUESTION, True), "")[0].content == rendered


def test_the_settings_reach_a_checkpoint_its_scorer_and_collects_problems(tmp_path):
    lm = makers.save_lm(tmp_path / "lm")
    makers.tokenizer("{{ tone }}{{ tools[0].function.name if tools }}" + makers.TEMPLATE).save_pretrained(lm)
    Trainer.from_pretrained(lm, prompt_suffix="!", chat_template_kwargs={"tone": "dry"}).save(tmp_path / "model")
    for options, expected in [
        ({}, "dry<s><user>q!<"),
        ({"prompt_suffix": "?", "chat_template_kwargs": "{}"}, "<s><user>q?<"),
    ]:
        encoder, _ = load_engine(tmp_path / "model", ScorerConfig(**options), torch.device("cpu"))
        assert encoder.prompt_format.render("q", "a")[0].content.startswith(expected)

    data = tmp_path / "problems.jsonl"
    data.write_text(json.dumps({"prompt": "q", "tools": TOOLS, "chat_template_kwargs": {"tone": "wry"}}))
    config = CollectConfig(policy=str(lm), data_path=str(data), output_path=tmp_path / "out.jsonl", prompt_suffix="!")
    prompt_format = policy_format(config, None)
    assert prompt_format.decode(read_problems(config, prompt_format, False)[0].ids).startswith("wryweather<s><user>q!<")

    (tmp_path / "run.yaml").write_text("chat_template_kwargs: {enable_thinking: false}")
    assert '--chat-template-kwargs={"enable_thinking": false}' in with_config_file(
        ["--config", f"{tmp_path}/run.yaml"], TrainConfig().flat
    )

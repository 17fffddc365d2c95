"""A tool-using chat under Qwen3's real template, with transformers' rendering of it as the oracle."""

import importlib.util
from pathlib import Path

from tests import makers
from verifier import Scorer

TEMPLATE = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates") / "qwen3.jinja"
TOOLS = [{"type": "function", "function": {"name": "roll", "parameters": {"type": "object", "properties": {}}}}]
NO_THINKING = {"enable_thinking": False}
ASK = [{"role": "user", "content": "Roll a die."}]
CALL = {"type": "function", "function": {"name": "roll", "arguments": {"sides": 6}}}
REPLY = [{"role": "assistant", "content": "Five."}]


def tokenizer():
    return makers.tokenizer(TEMPLATE.read_text(), special=["<|im_start|>", "<a>", "<b>", "<c>", "<d>", "<|im_end|>"])


def save_model(folder):
    makers.PaperModel.random().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def prompt_ids(messages=ASK, **options):
    return tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


def value(model, reply="Five.<|im_end|>", messages=ASK, **options):
    """On the ids that the policy saw and wrote."""
    return Scorer.from_pretrained(model).score([prompt_ids(messages, **options)], [tokenizer().encode(reply)])[0]


def chat_value(model, completion=REPLY, **options):
    """On messages, for an adapter whose job is to hand them over whole."""
    return Scorer.from_pretrained(model).score([ASK], [completion], **options)[0]

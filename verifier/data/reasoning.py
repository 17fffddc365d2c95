"""Which tags and which fields of a message hold reasoning, for rendering and grading alike."""

import re

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel>thought": "<channel|>",  # Gemma
    "<|channel|>analysis": "<|channel|>final<|message|>",  # gpt-oss
}
OPENS = "|".join(map(re.escape, _TAGS))
CLOSES = "|".join(map(re.escape, _TAGS.values()))


def opens_reasoning(prompt: str) -> bool:
    """Whether a rendered prompt leaves the reasoning open. A tag in the middle of a sentence only mentions it."""
    return bool(re.search(rf"(?:{OPENS})(?:\n|\s*\Z)", re.split(CLOSES, prompt)[-1]))


def after_reasoning(reply: str, opened: bool = False) -> str:
    """What follows the reasoning, which is nothing if that never closes. `opened`: the prompt began it."""
    *reasoning, rest = re.split(CLOSES, reply)
    return "" if (opened and not reasoning) or re.search(OPENS, rest) else rest.strip()

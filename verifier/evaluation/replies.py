"""Where in a reply its final answer stands. Grading and voting both ask here."""

import re

_REASONING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel>thought": "<channel|>",  # Gemma
    "<|channel|>analysis": "<|channel|>final<|message|>",  # gpt-oss
}
_OPENS, _CLOSES = ("|".join(map(re.escape, tags)) for tags in (_REASONING_TAGS, _REASONING_TAGS.values()))
_STATED = (
    r"(?is)<answer>((?:(?!<answer>).)*?)(?:</answer>|\Z)",
    r'(?i)"(?:final[_ ]?)?answer"\s*:\s*(?:"((?:[^"\\]|\\.)*)"|(-?\d[\d.e+-]*))',
    r"####[ \t]*(-?\$?\d[\d,./]*)\s*\Z",
)


def opens_reasoning(prompt: str) -> bool:
    """Whether a rendered prompt leaves the reasoning open. A tag in the middle of a sentence only mentions it."""
    return bool(re.search(rf"(?:{_OPENS})(?:\n|\s*\Z)", re.split(_CLOSES, prompt)[-1]))


def after_reasoning(reply: str, opened: bool = False) -> str:
    """What follows the reasoning, which is nothing if that never closes. `opened`: the prompt began it."""
    *reasoning, rest = re.split(_CLOSES, reply)
    return "" if (opened and not reasoning) or re.search(_OPENS, rest) else rest.strip()


def stated_answer(text: str) -> str | None:
    """What the last <answer> tag, JSON `answer` field or closing `#### number` holds."""
    for pattern in _STATED:
        if matches := list(re.finditer(pattern, text)):
            stated = "".join(matches[-1].groups(""))
            # A JSON parser would read the \f of an unescaped \frac as a form feed.
            return re.sub(r'\\([\\"/])', r"\1", stated) if matches[-1][0].startswith('"') else stated
    return None

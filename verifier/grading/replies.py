"""Where in a reply its final answer stands. Grading and voting both ask here."""

import re

_STATED = (
    r"(?is)<answer>((?:(?!<answer>).)*?)(?:</answer>|\Z)",
    r'(?i)"(?:final[_ ]?)?answer"\s*:\s*(?:"((?:[^"\\]|\\.)*)"|(-?\d[\d.e+-]*))',
    r"####[ \t]*(-?\$?\d[\d,./]*)\s*\Z",
)


def stated_answer(text: str) -> str | None:
    """What the last <answer> tag, JSON `answer` field or closing `#### number` holds."""
    for pattern in _STATED:
        if matches := list(re.finditer(pattern, text)):
            stated = "".join(matches[-1].groups(""))
            # A JSON parser would read the \f of an unescaped \frac as a form feed.
            return re.sub(r'\\([\\"/])', r"\1", stated) if matches[-1][0].startswith('"') else stated
    return None

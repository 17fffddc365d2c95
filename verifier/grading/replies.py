"""Where in a reply its final answer stands. Grading and voting both ask here."""

import re

_TAG = re.compile(r"(?is)<answer>((?:(?!<answer>).)*?)(?:</answer>|\Z)")
_FIELD = re.compile(r'(?i)"(?:final[_ ]?)?answer"\s*:\s*(?:"((?:[^"\\]|\\.)*)"|(-?\d[\d.e+-]*))')
_HASHES = re.compile(r"(?m)####[ \t]*([-\u2212]?\$?\d(?:[\d,./]*\d)?(?: [a-z]+)?)\.?[ \t\r]*$")
_ANOTHER_ANSWER = re.compile(r"(?i)\\boxed|\banswer(?: is|:)[\s*$]*[-\d\\]")

_OBJECT = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_TOOL_RESULT = re.compile(r"(?s)<(tool_response|tool_result|function_results)>.*?</\1>")
_TOOL_CALL = re.compile(
    r"(?s)<(tool_call|function_calls?|function)[=>].*?</\1>"
    rf'|\{{\s*"name"\s*:\s*"[^"]*"\s*,\s*"(?:arguments|parameters|args|input)"\s*:\s*{_OBJECT}\s*\}}'
)


def without_tool_use(text: str) -> str:
    """Without tools' results, and without the calls that more text follows. A closing call may hand the answer in."""
    text = _TOOL_RESULT.sub("\n", text)
    last_word = max((word.end() for word in re.finditer(r"\w+", text)), default=0)
    return _TOOL_CALL.sub(lambda call: "\n" if call.end() < last_word else call[0], text)


def stated_answer(text: str) -> str | None:
    """What the last <answer> tag holds; else the last JSON `answer` field or `#### number` that no answer follows."""
    if tags := _TAG.findall(text):
        return tags[-1]
    for pattern in (_FIELD, _HASHES):
        matches = list(pattern.finditer(text))
        if matches and not _ANOTHER_ANSWER.search(text, matches[-1].end()):
            stated = "".join(matches[-1].groups(""))
            return re.sub(r'\\([\\"/])', r"\1", stated)  # A JSON parser would read the \f of a bare \frac as an escape.
    return None

"""Where in a reply its final answer stands. Grading and voting both ask here."""

import re
import unicodedata

from verifier.grading.notation import MATH

_TAG = re.compile(r"(?is)<answer>((?:(?!<answer>).)*?)(?:</answer>|\Z)")
_FIELD = re.compile(
    r'(?i)"(?:final[_ ]?)?answer"\s*:\s*(?:"((?:[^"\\]|\\.)*)"|(-?\d[\d.e+-]*|true|false)|\[([^][]*)\])'
)
_HASHES = re.compile(r"(?m)####[ \t]*([-\u2212]?\$?\d(?:[\d,./]*\d)?(?: [a-z]+)?)\.?[ \t\r]*$")
_ANOTHER_ANSWER = re.compile(r"(?i)\\boxed|\banswer(?: is|:)[\s*$]*[-\d\\]")

_OBJECT = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_TOOL_RESULT = re.compile(r"(?s)<(tool_response|tool_result|function_results)>.*?</\1>")
_TOOL_CALL = re.compile(
    r"(?s)<(tool_call|function_calls?|function)[=>].*?</\1>"
    rf'|\{{\s*"name"\s*:\s*"[^"]*"\s*,\s*"(?:arguments|parameters|args|input)"\s*:\s*{_OBJECT}\s*\}}'
)

# \boxed as LaTeX's packages, escaping and slips of the pen spell it. JSON reads its \b as a backspace.
_BOX = re.compile(
    r"(?i)(?:\\{1,4}(?:a?boxed|box|[fb]box|framebox|ovalbox|doublebox|shadowbox|f?colorbox(?:\{\w*\}(?=\{))+)|\x08oxed|\x0cbox"
    r"|/?\bboxed(?=\{))(?![a-z])(?:\[[^][]*\](?=\s*\{))*\s*"
)
_BOX_TAG = re.compile(r"(?s)<\|begin_of_box\|>(.*?)<\|end_of_box\|>|<box(?:ed)?>(.*?)</box(?:ed)?>")
_UNBRACED = re.compile(r"\(([^()]*)\)|\[([^][]*)\]|([^\s$]*[^\s$.,])")
_PLACEHOLDER = re.compile(r"(?i)(?:\\text\{)?[\s.…<]*(?:(?:your |final |the )*answer(?: here)?)?[\s>}]*")
_MARKUP = re.compile(
    r"\\(?:text[a-z]*|math[a-z]*|mbox|bf|rm|it|emph|underline|displaystyle|left|right|large|color\{\w+\})(?![a-z])|\\[()\[\]]"
    r"|~~[^~\n]*~~|\\?[{}$]|\*+|\b_+|_+\b|`+|</?(?:b|i|u|em|strong|p|code)>|(?m:^#+ *)"
)


def with_boxes_marked(text: str) -> str:
    """With each box, however it is spelled, as ⟦content⟧ outside any formula. An echo of the instructions goes."""
    text = _BOX_TAG.sub(lambda tag: f"\\boxed{{{tag[1] or tag[2] or ''}}}", text.replace("⟦", "[").replace("⟧", "]"))
    parts, done = [], 0
    for box in _BOX.finditer(text):
        if box.start() >= done:
            content, end = _box_content(text, box.end())
            content = re.sub(r"(?<!\\)\$|\\[()]", "", _BOX.sub("", content)).strip()
            parts += [text[done : box.start()], "" if _PLACEHOLDER.fullmatch(content) else f"⟦{content}⟧"]
            done = end
    if not parts:
        return text
    return re.sub(f"(?s){MATH}", _unwrapped, "".join([*parts, text[done:]]))


def last_box(text: str) -> str | None:
    boxes = re.findall("⟦([^⟧]*)⟧", with_boxes_marked(text))
    return boxes[-1] if boxes else None


def as_plain_text(text: str) -> str:
    """With boxes marked, and without Markdown's and LaTeX's formatting."""
    text = unicodedata.normalize("NFKC", with_boxes_marked(text)).replace("\u2019", "'").replace("\r", "")
    return re.sub(r"(?:[ \t~]|\\[ ,;:!]|\\q?quad)+", " ", _MARKUP.sub("", text)).strip()


def _unwrapped(formula: re.Match[str]) -> str:
    return re.sub(r"\A(?:\$+|\\.)|(?:\$+|\\.)\Z", "", formula[0]) if "⟦" in formula[0] else formula[0]


def _box_content(text: str, start: int) -> tuple[str, int]:
    """And where the box ends. One that never closes holds the rest of the text."""
    if not text.startswith("{", start):
        found = _UNBRACED.match(text, start)
        return ("".join(found.groups("")), found.end()) if found else ("", start)
    depth = 0
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        if not (depth := depth + (brace[0] == "{") - (brace[0] == "}")):
            return text[start + 1 : brace.start()], brace.end()
    return text[start + 1 :], len(text)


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

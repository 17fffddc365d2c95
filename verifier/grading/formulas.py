"""Where a reply states a number or a formula. math-verify then reads only that."""

import re
from collections.abc import Iterator

from verifier.grading import claims, wording
from verifier.grading.claims import Firmness, Mention
from verifier.grading.notation import MATH, MEASURE, in_digits, in_latex, with_formulas_marked
from verifier.grading.replies import with_boxes_marked

_NUMBER = (
    r"(?:\\?\$)?(?:\d{1,3}(?:,\d{3})+(?!\d)|(?<!,)\d+,\d\d?(?=\.?(?:\s|\Z))|\d+"
    r"|(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d{1,3}(?!\w))?(?: ?\\?%| percent\b)?"
)
_DOLLARS = r"\$[^$\\]*\b[a-z]{2,},? [a-z]{2,},? [a-z]{2,}"  # Words between two dollar signs are no formula.
_OPERATOR = r"(?:[-+*/^:=\u00d7÷]| (?:[-+*/=x\u00d7÷]|\\times|\\cdot) )"
_BRACKETED = rf"[(\[]-?{_NUMBER}(?:(?:, ?|{_OPERATOR})-?{_NUMBER})+[)\]]"
_ATOM = rf"(?:(?!{_DOLLARS}){MATH}|(?<![\w.])-?{_NUMBER}|{_BRACKETED})"
_UNIT_IN_SUM = r"(?:(?: (?!or |and )[a-z/]{2,}){1,3}(?=(?: [-+*/x\u00d7÷] [^.,\n]{1,40})? = ))?"  # 3 boxes * 4 = 12
_VALUE = re.compile(rf"(?s)⟦[^⟧]*⟧|{_ATOM}(?:{_UNIT_IN_SUM}{_OPERATOR}{_ATOM}|\({_NUMBER}\)|{_BRACKETED})*")
_LABEL = r"(?:\\(?:text|math)[a-z]*\{|[\s*]|\\ )*+(?:\(?[A-J]\)|[A-J][.:])(?:[\s}*~]|\\[ ,;:])*"
_BOX_OPENING = re.compile(rf"\A{_LABEL}(?=.*\d)|(?i:(?<=\\text\{{)|\A)(?i:(?:the )?(?:final )?answer(?: is|:))")
_START = re.compile(rf"[\s*#]*+(?:{_LABEL})?")
_AFTER_OPENING_ANSWER = re.compile(
    r"(?: [a-z]+)?\**(?:\.?[ \t]*\n|,? (?:because|since)\b|, as\b"
    r"| ?[(\u2013\u2014]|\. (?:Because|Since|This|That|Here))"
)
_BETWEEN_BOXES = re.compile(
    r"(?:\s|\\q?quad|\\[,; \\]|\\text\{|[}&])*(?:[a-z]+,? )?(?:(?:,|;|and)(?:\s|\\q?quad|\\[,; ]"
    r"|\})*)+(?:\w+(?:_\{?\w\}?)? ?= ?)?|[\s\\&]*\w(?:_\{?\w\}?)? ?&?= ?"
)
_UNIT_AFTER = re.compile(rf"\** ?({MEASURE})")
_NAMES_A_CHOICE = re.compile(
    r"(?i:answer)(?:[\s*]+is|[\s*]*:)[\s*:$(]*(?i:option |choice )?[A-J](?:\)|[*$]*(?:[.,\n]|\Z| because| since))"
)
_ANSWER = re.compile(rf"(?i)(?<![a-z])(?:{wording.ANSWER_LEAD})")
_MAY_STATE = re.compile(r"(?i)answer|ans\b|antwo|réponse|resp[ou][es]|risposta|ответ|答|답|option|choice|\bI\b|final")
_GLOSSED = re.compile(
    r"(?: [a-z]+){0,3}(?:,? (?:because|since) |, which is (?:divisible|\w+ than)| \([^()]*\)(?: [a-z]+){0,2}\W*\Z)"
)
_BEFORE_BOXES, _BEFORE_STATEMENT = 400, 30  # characters in which a list of boxes, or a denial, may begin


def stated_formulas(reply: str) -> list[str]:
    """One, or those of a list or a hedge, as LaTeX. With no statement, the reply's last value counts."""
    text = _decisive_part(with_boxes_marked(reply))
    parts = re.split("(⟦[^⟧]*⟧)", re.sub(r"\b([a-z])_\{?\w\}?(?= ?&?= ?⟦)", r"\1", text))  # x_2 is no value.
    parts[::2] = [with_formulas_marked(in_latex(in_digits(prose))) for prose in parts[::2]]
    text = "".join(parts)

    final, passing, _ = claims.read(text, _mentions(text))
    if not final or final.firmness < Firmness.STATED:
        standing = sorted([*passing, *filter(None, [final])], key=lambda claim: claim.start)
        with_digits = [claim for claim in standing if re.search(r"\d", "".join(claim.values))]
        final = None if _NAMES_A_CHOICE.search(text) or not standing else _conclusion(text, with_digits or standing)
    return [_formula(value) for value in final.values] if final else []


def _decisive_part(text: str) -> str:
    """From shortly before the last box, or else the first statement or the last digit. The rest only costs time."""
    if (place := text.rfind("⟦")) < 0:
        if re.match(rf"{_START.pattern}-?{_NUMBER}{_AFTER_OPENING_ANSWER.pattern}", text):
            return text
        last_digit = max(map(text.rfind, "0123456789"))
        place = min(last_digit, found.start() if (found := _MAY_STATE.search(text)) else last_digit)
    before = max(0, place - (_BEFORE_BOXES if text.count("⟦") > 1 else _BEFORE_STATEMENT))
    start = max(text.rfind(mark, 0, before) for mark in (". ", "\n\n" if "\\[" in text or "$$" in text else "\n"))
    return text if start < 0 else "So. " + text[start + 1 :]


def _conclusion(text: str, standing: list[claims.Claim]) -> claims.Claim:
    """The last value, unless another is what "the answer" speaks of, is in bold, or is what the last one explains."""
    last = standing[-1]
    for lead in [*_ANSWER.finditer(text)][-1:]:
        sentence_end = lead.end() + len(re.split(r"\.\s|\n", text[lead.end() :], maxsplit=1)[0])
        inside = [claim for claim in standing if lead.end() <= claim.start < sentence_end]
        if len(inside) == 1 and not last.firmness and "=" not in text[sentence_end:]:
            return inside[0]
    sentence_start = max(text.rfind(mark, 0, last.start) for mark in (". ", "\n"))
    for claim in reversed([claim for claim in standing if claim.start > sentence_start]):
        start, end = claim.start, claim.end
        is_glossed = claim is not last and "=" not in text[sentence_start:start] and _GLOSSED.match(text, end)
        if not last.hedged and (text.endswith("**", 0, start) or is_glossed):
            return claim
    return last


def _mentions(text: str) -> Iterator[Mention]:
    first = found.end() if (found := _START.match(text)) else 0
    previous: re.Match[str] | None = None
    for found in _VALUE.finditer(text):
        start, end = found.span()
        is_box = found[0].startswith("⟦")
        firmness = Firmness.BOXED if is_box else Firmness.PASSING
        if start == first and re.fullmatch(rf"(?!1\Z)-?{_NUMBER}", found[0]) and _AFTER_OPENING_ANSWER.match(text, end):
            firmness = Firmness.STATED
        yield Mention(start, end, found[0], firmness, _link(text, previous, found) if previous else None)
        previous = found


def _link(text: str, previous: re.Match[str], found: re.Match[str]) -> claims.Link:
    boxes = previous[0].startswith("⟦") + found[0].startswith("⟦")
    units = [unit[1].rstrip("s") for x in (previous, found) if (unit := _UNIT_AFTER.match(text, x.end()))]
    if not boxes and ("/" in text[previous.end() : found.start()] or re.search(r"\d ?=", found[0])):  # a calculation
        return "apart"
    if len({*units}) + (previous[0][0] == "$" or found[0][0] == "$") * len(units) > 1:  # 4 hours, or 240 minutes
        return "apart" if boxes < 2 else "unlisted"
    if boxes == 2:
        return "listed" if _BETWEEN_BOXES.fullmatch(text, previous.end(), found.start()) else "unlisted"
    goes_on = re.match(r"\**(?:[.,\n]|\s*\Z| and | or )", text[found.end() : found.end() + 7])
    if boxes:  # In "x^2 = 16, or ⟦4⟧" and "⟦24⟧, or 2 dozen", one restates the other.
        is_guess = (
            goes_on if previous[0][0] == "⟦" else re.fullmatch(f"{_NUMBER} or ", text[previous.start() : found.start()])
        )
        return "unlisted" if is_guess else "apart"
    return None if goes_on else "unlisted"


def _formula(value: str) -> str:
    if value.startswith("⟦"):
        return _BOX_OPENING.sub("", value[1:-1])
    if not re.search(r"\\|\$\Z", value):
        value = re.sub(r"\A(\$?\d+),(\d\d?)\Z", r"\1.\2", value.rpartition("=")[2].strip())  # 3 + 4 = 7, and 3,5
    value = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", value) if value[-1:] not in ")]$" else value
    value = re.sub(r"(?<=\d) x (?=\d)", r" \\times ", value)
    value = _BOX_OPENING.sub("", value)
    return re.sub(r"\\?\$|\\[()\[\]]", "", re.sub(r" ?\\?%| percent", r"\\%", value)).strip()

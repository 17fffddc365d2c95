"""Final answers, parsed and compared by math-verify. That can run for ever, so call these through `Workers`."""

import ast
import logging
import math
import re
import reprlib
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any

from verifier.data.reasoning import after_reasoning
from verifier.grading.notation import in_latex, with_formulas_marked
from verifier.grading.replies import stated_answer, without_tool_use
from verifier.runtime.errors import UserError

TIME_LIMIT = 5

_E_NOTATION = re.compile(r"(?<![\w.])\d+(?:\.\d+)?[eE][-+]?\d{1,3}(?!\w|\.\d)")
_TIMES_TEN = re.compile(r"(?<![\w.^/])(\d+\.\d+)\s*(?:\\times|\\cdot|\u00d7)\s*10\^\{([-+]?\d{1,3})\}")
_FULL_STOP = re.compile(r"(?<=\d)\.(?=[\s*]|\Z)(?!\s*[$\\])")
_END_TOKEN = re.compile(r"<[^<>\s]{2,40}>\Z")
_SENTENCE = re.compile(r"(?i)\banswer\b|(?<![\\a-z])[a-z]{2,} [a-z]{2,} [a-z]{2,}")
_LETTERS = re.compile(r"[A-Z](?: ?[A-Z])+|(?![xyz]+\Z)[A-Za-z]{3}[A-Za-z ]*")
_OPENING = re.compile(r"(?is)\A.*answer:(?=.*\banswer is\W*[\d\\])")
_BASE = re.compile(r"\d[\dA-F]*\)?_\{?(?:\\text\{)?(\w+)")
_FONT = r"(?:\\(?:text|math)[a-z]*\s*\{|[\s*$]|\\\()*"
_ANSWER_IS = r"(?i:answer)(?:[\s*]+is|[\s*]*:):?"
_AFTER_LETTER = r"[}*$]*(?:[ \t]*(?:\n|\Z)|\.(?!\w)|, [a-z]{3}| because| since|\\\))"
_CHOICE = re.compile(
    rf"(?:\A(?=.*\Z)|\\boxed\{{|{_ANSWER_IS}(?: (?i:option|choice))?){_FONT}"
    rf"(?:\(?(?P<marked>[A-J])\)[}}*]*(?P<value>.*)|(?P<letter>[A-J])(?={_AFTER_LETTER}))"
)


def warm_up() -> None:
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own, softer, limit is off.
    is_correct("\\boxed{\\frac{2}{2}}", "1")


def check_present(answer: Any) -> None:
    if answer is None or str(answer).strip().lower() in ("", "nan"):
        raise UserError("the gold answer is empty or NaN")


def gold_text(answer: Any) -> str:
    """A gold answer as text, out of verl's `{"ground_truth": ...}` or a list of one, even if a string spells those."""
    if isinstance(answer, str) and re.match(r"""\s*[\[{]\s*["']""", answer):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            answer = ast.literal_eval(re.sub(r"\\\\?", r"\\\\", answer.strip()))
    if hasattr(answer, "tolist"):  # numpy's
        answer = answer.tolist()
    if isinstance(answer, dict) and "ground_truth" in answer:
        return gold_text(answer["ground_truth"])
    if isinstance(answer, list | tuple) and len(answer) == 1:
        return gold_text(answer[0])
    check_present(answer)
    if not isinstance(answer, str | int | float | Decimal) or answer in (math.inf, -math.inf):
        raise UserError(f"a gold answer must be one text or finite number, and this is {reprlib.repr(answer)}")
    return str(answer).strip()


def gold(answer: Any) -> str:
    """A gold answer in the form that `same` reads: from a bare one, or the end of a worked solution."""
    text = after_reasoning(gold_text(answer))
    if "\\boxed" not in text:
        text = text.rpartition("####")[2]
    stated = stated_answer(text)
    text = _as_reply(text if stated is None else stated)
    if not text or re.search(r"\\boxed\{\s*\}\W*\Z", text):
        raise UserError(f"the gold answer {reprlib.repr(answer)} holds no final answer")
    return text


def is_correct(completion: str, answer: Any, opened: bool = False) -> bool:
    return same(gold(answer), _final(completion, opened))


def extract(completion: str, opened: bool = False) -> str | None:
    """The final answer in the form that `same` reads: boxed alone, unless that would change math-verify's parse."""
    text = _final(completion, opened)
    if not (found := _parse(text)):
        return None
    alone = _boxed(str(found[-1]))
    return alone if _parse(alone) == found else text


def same(expected: str, answer: str) -> bool:
    """An answer that math-verify cannot parse or compare is right only if it is written as the expected one is."""
    from math_verify import verify

    wanted, found = _parse(expected) or _parse(_boxed(expected)), _parse(answer)
    if _differ_in_base(wanted, found):
        return False
    zeros = _leading_zeros(wanted + found)
    digits = {"float_rounding": max(6, zeros + 4), "numeric_precision": max(15, zeros + 10)}
    return verify(wanted, found, **digits, allow_set_relation_comp=True, timeout_seconds=None)


def equal_to_earlier(answers: list[str]) -> list[int]:
    """For each answer, the index of the first that means the same. math-verify's comparison is not symmetric."""
    firsts: list[int] = []
    for i, answer in enumerate(answers):
        equal = (j for j in dict.fromkeys(firsts) if same(answers[j], answer) or same(answer, answers[j]))
        firsts.append(next(equal, i))
    return firsts


def _final(completion: str, opened: bool) -> str:
    text = _END_TOKEN.sub("", after_reasoning(completion, opened)).rstrip()
    text = without_tool_use(text).replace("\\boxed{}", "")  # an echo of the instructions
    stated = stated_answer(text)
    return text if stated is None else _as_reply(stated)


def _as_reply(stated: str) -> str:
    """math-verify searches a sentence for its answer, and reads a bare formula whole only inside a box."""
    stated = stated.strip()
    is_formula = "\\" in stated and not re.search(r"\$.+\$|\\[(\[]", stated)
    if "\\boxed" in stated or (_SENTENCE.search(stated) and re.search(r"\d|\$|\b[A-J]\b", stated) and not is_formula):
        return stated
    return stated and _boxed(stated)


def _boxed(formula: str) -> str:
    return "\\boxed{" + re.sub(r"(?<!\\)\$|\\[()]|\A\*\*|\*\*\Z", "", formula).strip().removesuffix(".") + "}"


@lru_cache(maxsize=1024)
def _parse(text: str) -> list[Any]:
    """math-verify's readings of the answer in `text`: expressions, and the strings that they came from."""
    text = in_latex(text)
    last_box = text.rfind("\\boxed")
    choices = [match for match in _CHOICE.finditer(text) if last_box < 0 or match.start() == last_box]
    if choices and _is_one_choice(choice := choices[-1], text):
        value = (choice["value"] or "").strip().removeprefix("\\ ")
        letter = _parse_box(_boxed(choice["marked"] or choice["letter"]))
        return letter + (_parse_box(f"\\boxed{{{value.rstrip('.')}}}") if re.search(r"\d", value) else [])

    # Written out in full, as math-verify reads 2e-5 with Euler's e, and multiplies 6.02 by 10^{23} inexactly.
    decimals = _E_NOTATION.sub(lambda number: format(Decimal(number[0]), "f"), _TIMES_TEN.sub(r"\1e\2", text))
    if last_box < 0:
        return _parse_prose(decimals)
    readings = dict.fromkeys([decimals, text])  # 2e-1 may be 2e - 1
    return [found for reading in readings for found in _parse_box(reading)]


def _parse_box(text: str) -> list[Any]:
    """A box that does not parse must not give way to a number elsewhere."""
    from math_verify import parse

    return _keep_letter_order(parse(text, [_latex(0)], extraction_mode="first_match", parsing_timeout=None))


def _parse_prose(text: str) -> list[Any]:
    from math_verify import ExprExtractionConfig, parse

    text = _OPENING.sub("", text)  # math-verify would prefer "Answer: 3 of..." to a later "The answer is 5".
    text = _FULL_STOP.sub(",", with_formulas_marked(text))  # Or "7/9." would divide by a float.
    return _keep_letter_order(parse(text, [_latex(50), ExprExtractionConfig()], parsing_timeout=None))


@cache
def _latex(box_priority: int) -> Any:
    """math-verify's own removal of units is off, as it takes the t of 6t for one."""
    from math_verify import LatexExtractionConfig

    normalization = replace(LatexExtractionConfig().normalization_config, units=False)
    return LatexExtractionConfig(boxed_match_priority=box_priority, normalization_config=normalization)


def _keep_letter_order(readings: list[Any]) -> list[Any]:
    """A word or a sequence such as BDAC is one symbol. As a product, it would equal its anagrams."""
    from sympy import Symbol

    if len(readings) == 2 and _LETTERS.fullmatch(readings[1]):
        return [Symbol(readings[1].replace(" ", "").lower()), readings[1]]
    return readings


def _differ_in_base(wanted: list[Any], found: list[Any]) -> bool:
    """math-verify drops the base of 212_3, which is right only where the other side names none."""
    first, second = (_BASE.findall(str(readings[-1])) if readings else [] for readings in (wanted, found))
    return bool(first and second) and sorted(first) != sorted(second)


def _is_one_choice(choice: re.Match[str], text: str) -> bool:
    """Not one of several letters, and not followed by another answer."""
    several = text.count("\\boxed", max(0, choice.start() - 20)) > 1 or re.search(r"\b[A-J]\)", choice["value"] or "")
    return not several and ("\\boxed" in choice[0] or not re.search(_ANSWER_IS, text[choice.end() :]))


def _leading_zeros(readings: list[Any]) -> int:
    """After the decimal point of the smallest number. math-verify rounds at a fixed place, which must lie beyond it."""
    from sympy import Basic, preorder_traversal

    zeros = 0
    for reading in readings:
        for part in preorder_traversal(reading if isinstance(reading, Basic | str) else list(reading)):
            with suppress(AttributeError, TypeError, ValueError, ArithmeticError):
                if part.is_number:
                    zeros = max(zeros, -Decimal(str(abs(part.evalf(5)))).adjusted() - 1)
    return min(zeros, 1000)

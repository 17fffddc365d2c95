"""Final answers, compared by the gold answer's type. math-verify can run for ever, so call these through `Workers`."""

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
from verifier.grading import choices, formulas, words
from verifier.grading.claims import Firmness
from verifier.grading.notation import in_digits, in_latex
from verifier.grading.replies import as_plain_text, last_box, stated_answer, without_tool_use
from verifier.runtime.errors import UserError

TIME_LIMIT = 5

_E_NOTATION = re.compile(r"(?<![\w.])\d+(?:\.\d+)?[eE][-+]?\d{1,3}(?!\w|\.\d)")
_TIMES_TEN = re.compile(r"(?<![\w.^/])(\d+\.\d+)\s*(?:\\times|\\cdot|\u00d7)\s*10\^\{([-+]?\d{1,3})\}")
_END_TOKEN = re.compile(r"<[^<>\s]{2,40}>\Z")
_SENTENCE = re.compile(r"(?i)\banswer\b|(?<![\\a-z])[a-z]{2,} [a-z]{2,} [a-z]{2,}")
_LETTERS = re.compile(r"[A-Z](?: ?[A-Z])+|(?![xyz]+\Z)[A-Za-z]{3}[A-Za-z ]*")
_GLOSSED = re.compile(r"(?i)\A[^\\\d]*\b(?:is|was|are)\b[^\\\d]*\Z|(?<![\\{])\b(?:or|not|maybe|because)\b[^\\]*\Z")
_OPERATOR = re.compile(r"[-+/^\\]|\b[a-z]!|[a-z]\(")
_WORD_OR_LABEL = re.compile(r"(?<![\\a-z])[A-Za-z]{3}|[^\x00-\u036f]|\A\(?[A-Ja-j][).:]")
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_DECIMAL = re.compile(r"-?\d*\.(\d+)")
_BASE = re.compile(r"\d[\dA-F]*\)?_\{?(?:\\text\{)?(\w+)")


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
    """The final answer in a form that `same` reads on either side, for votes, which have no gold answer to go by."""
    text = _final(completion, opened)
    formula = _formula(text)
    is_number = formula is not None and bool(re.search(r"\d", formula))
    choice = choices.stated_choice(text, least=Firmness.STATED if is_number else Firmness.IMPLIED)
    if choice and len(choice.letters) == 1 and is_number:
        return _boxed(f"({choice.letters}) {formula}")
    if choice and choice.letters:
        return _boxed(choice.letters if choice.ordered else ", ".join(sorted(choice.letters)))
    found = formula or words.stated_words(text)
    return found and _boxed(found)


def same(expected: str, reply: str) -> bool:
    """Whether a reply's final part gives the expected answer, which is a choice, words or a formula."""
    choice, gold_words = _type_of(expected)
    if (gold_words or (choice and len(choice.letters) == 1 and not choice.value)) and _boxes_algebra(reply):
        choice = gold_words = None
    if choice:
        if given := choices.stated_choice(reply, also=choice.letters):
            return choices.same_choice(choice, given)
        if choice.value:
            return same(_boxed(choice.value), reply)
    if gold_words and words.says(reply, gold_words):
        return True
    wanted, found = _formula(expected), _formula(reply)
    return found is not None and _same_formula(wanted or expected, found)


@lru_cache(maxsize=1024)
def _type_of(expected: str) -> tuple[choices.Choice | None, str | None]:
    return choices.gold_choice(expected), None if _boxes_algebra(expected) else words.gold_words(expected)


def _boxes_algebra(text: str) -> bool:
    """In n-1 and -A, the signs are no punctuation, and the letters are no words or options."""
    box = as_plain_text(last_box(text) or "")
    return bool(_OPERATOR.search(box)) and not _WORD_OR_LABEL.search(box)


@lru_cache(maxsize=1024)
def _formula(reply: str) -> str | None:
    """Several become a set, which equals none of its members."""
    if not (stated := formulas.stated_formulas(reply)):
        return None
    first, *others = sorted(stated, key=lambda formula: not formula.endswith("%"))  # 80% is both 80 and 0.8.
    return ", ".join([first, *(other for other in others if not _restates(first, other))])


def _restates(first: str, other: str) -> bool:
    """As 0.5 does 1/2, and 0.33 does 1/3."""
    for exact, rounded in ((first, other), (other, first)):
        if (decimal := _DECIMAL.fullmatch(rounded)) and not re.fullmatch(r"[-\d.]+", exact):
            with suppress(IndexError, TypeError):
                return abs(float(_parse(exact)[0]) - float(rounded)) < 10 ** -len(decimal[1])
    return _same_formula(first, other)


def _same_formula(expected: str, answer: str) -> bool:
    """An answer that math-verify cannot parse or compare is right only if it is written as the expected one is."""
    from math_verify import verify

    if _INTEGER.fullmatch(expected) and _INTEGER.fullmatch(answer):
        return expected == answer
    wanted, found = _parse(expected), _parse(answer)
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
    text = without_tool_use(text)
    stated = stated_answer(text)
    return text if stated is None else stated if _GLOSSED.search(stated) else _as_reply(stated)


def _as_reply(stated: str) -> str:
    """A sentence is searched for its answer. Anything else is the answer as it stands, and so is boxed."""
    stated = stated.strip()
    is_formula = "\\" in stated and not re.search(r"\$.+\$|\\[(\[]", stated)
    is_sentence = _SENTENCE.search(stated) and re.search(r"\d|\$|\b[A-J]\b|(?i:answer)", stated) and not is_formula
    return stated if is_sentence or not stated or last_box(stated) else _boxed(stated)


def _boxed(formula: str) -> str:
    return "\\boxed{" + re.sub(r"(?<!\\)\$|\\[()]|\A\*\*|\*\*\Z", "", formula).strip().removesuffix(".") + "}"


@lru_cache(maxsize=1024)
def _parse(formula: str) -> list[Any]:
    """math-verify's readings of a formula: expressions, and the strings that they came from."""
    from math_verify import parse

    text = in_latex(in_digits(_boxed(formula)))
    # Written out in full, as math-verify reads 2e-5 with Euler's e, and multiplies 6.02 by 10^{23} inexactly.
    decimals = _E_NOTATION.sub(lambda number: format(Decimal(number[0]), "f"), _TIMES_TEN.sub(r"\1e\2", text))
    readings = dict.fromkeys([decimals, text])  # 2e-1 may be 2e - 1
    parsed = (parse(reading, [_latex()], extraction_mode="first_match", parsing_timeout=None) for reading in readings)
    return [found for each in parsed for found in _keep_letter_order(each)]


@cache
def _latex() -> Any:
    """math-verify's own removal of units is off, as it takes the t of 6t for one."""
    from math_verify import LatexExtractionConfig

    normalization = replace(LatexExtractionConfig().normalization_config, units=False)
    return LatexExtractionConfig(boxed_match_priority=0, normalization_config=normalization)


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

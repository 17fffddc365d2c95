"""Answers to multiple-choice questions: a letter, or a set of letters."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from verifier.grading import claims, wording
from verifier.grading.claims import Firmness, Mention
from verifier.grading.replies import as_plain_text, last_box

_OPTIONS = "ABCDEFGHIJ"
_GOLD_LETTERS = re.compile(r"(?i)[(\[]*[a-z][).\]]*(?:(?:[,;&]|,? and| )+[(\[]*[a-z][).\]]*)*")
_GOLD_WITH_VALUE = re.compile(r"(?s)(?:\(?([A-J])\)[.:]?|([A-J])[.:](?! [A-Z]\.| [a-z]+\Z)) *(.+)")
_GOLD_OPENING = re.compile(r"(?is)\A(?:.*answer(?: is|:):?)?\s*(?:option|choice)?\s*")

# A letter, or a run such as ACD, that is no part of a word, a formula or an abbreviation.
_LETTERS = re.compile(
    r"(?<![A-Za-z\d\\'^_°])(?<![A-Za-z]\.)(?<![A-Za-z\d]-)(?<!N/)(?:[A-Z]{1,10}|[a-z])"
    r"(?![A-Za-z\d^_(\u00c0-\u024f]|'[a-z]|-[A-Za-z]{2}|\.[A-Za-z]\.| ?[=*\\<]|\+\+| ?[+/-] ?\d(?!\d* *[a-z]{2}))"
)
_AFTER_ANY_LETTER = (
    r"is|seems|fits|works|and(?! I[IV])|or|nor|but|not|because|since|as|which|given|due|based|here|though|although"
)
_AFTER_A = (
    r"was|has|does|would|should|could|might|must|can|\w+n't|fails|gives|with|for|in|on|at|by|to|over|after|from"
    r"|according|instead|rather|only|then|so|if|when|too|also|again|plus|vs|ist|est|es"
)
_AS_PRONOUN = re.compile(rf" (?!(?:{_AFTER_ANY_LETTER})\b)[a-z\d]|, I[IV]")
_AS_ARTICLE = re.compile(rf" (?!(?:{_AFTER_ANY_LETTER}|{_AFTER_A})\b)[a-z\d]")
_AFTER_NOUN = re.compile(
    r"(?i)\b(?:vitamin|hepatitis|point|vertex|angle|triangle|side|type|plan|figure|table|part|answer from|\d+) \Z"
)
_SMALL_LETTER_BEFORE = re.compile(
    r"(?i)(?:\A|answers?\W*(?:is|are)?|option|choice|\b(?:it'?s|it is|with|pick|choose|meant?)|⟦"
    r"|\(|\b[a-z]\)?(?:,|,? and|,? or))[\s:\[(]*\Z"
)
_LABEL = re.compile(r"(?im)^[ \t•*-]*(?:option |choice )?\(?([A-Z])[).:](?!\w)(.*)")
_LINE_VERDICT = re.compile(r"(?i)(?:[(:.,\u2013\u2014→-] ?(?:this is |the )?(?:correct|true)(?: answer)?\W*\Z|[✓✔✅])")
_ALONE_ON_LINE = re.compile(r"(?im)^[^\w\n]*+(?:(?:option |choice |\w+: ?)\W*+)?([A-Z])(?:\W++(?:and )?[A-Z])*\W*$")
_START = re.compile(r"(?i)\W*(?:A: (?=[A-J]\b)|options? |choice )?\W*")
_GLOSS_THEN_AND = re.compile(r"([).:])(?: [^\s.,;]+){1,6}?(?:[,;]|,? and) \(?")


class Choice(NamedTuple):
    letters: str
    ordered: bool = False
    """Written as one word, such as BDAC."""
    value: str | None = None
    """The option's text, as in (B) 12."""


def gold_choice(gold: str) -> Choice | None:
    """None if the gold answer is of another type."""
    box = last_box(gold)
    text = _GOLD_OPENING.sub("", as_plain_text(gold if box is None else box)).strip().removesuffix(".")
    text = re.sub(r"['\"]", "", text) if text.startswith("[") else text
    if re.fullmatch(r"[A-J]{2,10}|[A-J](?: [A-J])+", text):
        return Choice(text.replace(" ", ""), ordered=True)
    letters = "".join(re.findall(r"\b[A-Za-z]\b", text))
    if _GOLD_LETTERS.fullmatch(text) and re.fullmatch("[A-Ja-j]+|[A-Z]", letters):
        is_pair = len(letters) > 1 and text[0] in "([" and text.count(text[0]) == 1 and letters.islower()  # (a, b)
        return None if is_pair else Choice(letters.upper())
    if found := _GOLD_WITH_VALUE.fullmatch(text):
        return Choice(found[1] or found[2], value=found[3])
    return None


def stated_choice(reply: str, also: str = "", least: Firmness = Firmness.PASSING) -> Choice | None:
    """No letters if the reply hedges or denies, and None if it names none. `also` are options past J."""
    text = as_plain_text(reply)
    mentions = list(_mentions(text, {*_OPTIONS, *also}))
    final, passing, denies = claims.read(text, mentions)
    if not final and len({frozenset(claim.values) for claim in passing}) == 1:
        final = passing[0]
    if not final or final.firmness < least:
        return Choice("") if (denies or passing) and not least else None
    is_run = len(final.values) == 1 or re.fullmatch(r"[A-Z ]+", text[final.start : final.end])
    return Choice("" if final.hedged else "".join(final.values), bool(is_run))


def same_choice(gold: Choice, given: Choice) -> bool:
    """Letters are a set, unless the gold answer is one word and either side spells out another order."""
    if gold.ordered and (given.ordered or gold.letters != "".join(sorted(gold.letters))):
        return gold.letters == given.letters
    return {*gold.letters} == {*given.letters}


def _mentions(text: str, options: set[str]) -> Iterator[Mention]:
    labels = {found.start(1): found for found in _LABEL.finditer(text)}
    alone = {found.start(1) for found in _ALONE_ON_LINE.finditer(text)}
    first = found.end() if (found := _START.match(text)) else 0
    judged = any(_LINE_VERDICT.search(label[2]) for label in labels.values())
    previous: re.Match[str] | None = None
    for found in _LETTERS.finditer(text):
        start, end = found.span()
        if not {*found[0].upper()} <= options or not _is_option(text, found):
            continue
        firmness, label = Firmness.PASSING, labels.get(start)
        if label and judged:
            firmness = Firmness(bool(_LINE_VERDICT.search(label[2])))
        elif start == first and not re.match(rf"\)?{wording.VERB}", text[end : end + 12]):
            firmness = Firmness.STATED if start in alone or len(labels.keys() | {start}) == 1 else Firmness.IMPLIED
        elif start in alone or (label and len(labels) == 1):
            firmness = Firmness.IMPLIED
        listed = previous and not judged and _is_listed(text, previous, found, labels)
        yield Mention(start, end, found[0].upper(), firmness, "listed" if listed else None)
        previous = found


def _is_option(text: str, found: re.Match[str]) -> bool:
    """And not the article A, the pronoun I, a variable, vitamin C or FDA approval."""
    before = text[max(0, found.start() - 20) : found.start()]
    is_word = (_AS_PRONOUN if found[0] in "Ii" else _AS_ARTICLE).match(text, found.end())
    if found[0].islower():
        is_variable = re.match(r" ?[+-] ?\w\b", text[found.end() : found.end() + 5])
        return bool(_SMALL_LETTER_BEFORE.search(before)) and not (is_word or is_variable)
    if len({*found[0]}) < len(found[0]) or _AFTER_NOUN.search(before):
        return False
    may_be_word = found[0] in ("A", "I") or len(found[0]) > 1
    return not (may_be_word and is_word) or before.lower().endswith("option ")


def _is_listed(text: str, previous: re.Match[str], found: re.Match[str], labels: dict[int, re.Match[str]]) -> bool:
    """As in "A C", in "B) one and D) two", or on lines that follow each other."""
    gap = text[previous.end() : found.start()]
    if previous.start() in labels and found.start() in labels:
        is_judged = re.match(wording.VERB, labels[found.start()][2])
        return gap.count("\n") == 1 and previous[0] < found[0] and not is_judged
    glossed = _GLOSS_THEN_AND.fullmatch(gap)
    return gap in (" ", ") (", "\n- ", "\n• ") or bool(glossed and text.startswith(glossed[1] + " ", found.end()))

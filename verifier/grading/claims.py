"""Which of the values that a reply mentions it commits to, whatever their type.

Each type of answer finds its own mentions. The words around a mention then say whether it is stated, denied, one of a
list or one of several guesses. The firmest claim wins, and of equals the last, unless the reply takes it back.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

from verifier.grading import wording

Link = Literal["listed", "unlisted", "apart"] | None


class Firmness(IntEnum):
    PASSING = 0
    IMPLIED = 1  # so it is X; X is correct
    STATED = 2  # the answer is X
    BOXED = 3


class Mention(NamedTuple):
    start: int
    end: int
    value: str
    firmness: Firmness = Firmness.PASSING
    """The least that it has, by where it stands."""
    link: Link = None
    """To the mention before, where its type knows better than the words between: `unlisted` may still be a guess."""


@dataclass
class Claim:
    mentions: list[Mention]
    lead: str | None = None
    """What kind of words come before it: a group's name in `wording.LEAD`."""
    hedged: bool = False
    firmness: Firmness = Firmness.PASSING

    @property
    def start(self) -> int:
        return self.mentions[0].start

    @property
    def end(self) -> int:
        return self.mentions[-1].end

    @property
    def values(self) -> list[str]:
        return list(dict.fromkeys(mention.value for mention in self.mentions))


class Reading(NamedTuple):
    final: Claim | None
    passing: list[Claim]
    """The other claims that still stand."""
    denies: bool
    """It denies a value, or takes one back."""


_CONTEXT = 120  # characters before a mention


def read(text: str, mentions: Iterable[Mention]) -> Reading:
    final: Claim | None = None
    passing: list[Claim] = []
    denies = False
    cued = False  # A word such as "wait" has come since the final claim.
    corrected = False  # The final claim replaced another, to which "I made a mistake" then refers.
    claims = _group(text, mentions)
    for previous, claim, following in zip([None, *claims], claims, [*claims[1:], None], strict=False):
        found = wording.VERDICT.match(text, claim.end)
        verdict, verdict_words = (found.lastgroup, found[0]) if found else (None, "")
        before = text[max(0, claim.start - 30) : claim.start]
        cued = cued or bool(previous and wording.CUE.search(text, previous.end, claim.start))
        claim.firmness = _firmness(text, claim, verdict, final)
        is_guess = "guess" in (claim.lead, verdict)
        if (claim.firmness or is_guess) and claim.firmness < Firmness.BOXED and _is_not_its_view(text, claim.start):
            denies = True
        elif _is_denied(claim, verdict, before, text[claim.end : claim.end + len(verdict_words) + 12]):
            denies = True
            if "answer" in before:  # What came before was no answer either.
                passing = []
            if final and cued and claim.values == final.values:
                final, passing = None, []
        elif is_guess and final and claim.firmness <= final.firmness:
            final.hedged = final.hedged or not {*claim.values} <= {*final.values}
            final.mentions += claim.mentions
        elif is_guess and not claim.firmness:
            denies, passing = True, []
        elif final and verdict == "correct" and "also" in verdict_words and final.firmness == Firmness.IMPLIED:
            final.mentions += claim.mentions
        elif claim.firmness and (not final or _outranks(claim, final, cued)):
            corrected = cued or bool(final and final.firmness >= Firmness.STATED and claim.values != final.values)
            final, cued = claim, False
        else:
            passing.append(claim)

        gap = text[claim.end : following.start if following else len(text)]
        calls_it_wrong = claim is final and wording.CALLS_IT_WRONG.match(gap)
        if final and (
            calls_it_wrong or wording.TAKEN_BACK.search(gap) or (not corrected and wording.MISTAKE.search(gap))
        ):
            final, passing, denies = None, [], True
    return Reading(final, passing, denies)


def _group(text: str, mentions: Iterable[Mention]) -> list[Claim]:
    """Mentions that `and` or `or` joins are one claim."""
    claims: list[Claim] = []
    end = 0
    for mention in mentions:
        gap, end = text[max(end, mention.start - _CONTEXT) : mention.start], mention.end
        last = claims[-1] if claims and mention.link != "apart" else None
        if last and last.lead == "range" and len(last.mentions) == 2:  # Between A and C, C is better.
            last = None
        if last and (wording.OR.fullmatch(gap) or (gap == " to " and last.lead == "answer")):
            last.mentions.append(mention)
            last.hedged = len(last.values) > 1
        elif last and (mention.link == "listed" or (not mention.link and wording.AND.fullmatch(gap))):
            last.mentions.append(mention)
            if wording.HAS_VERB.match(text, end) and last.lead in ("answer", "box"):  # The answer is C, and A is wrong.
                claims.append(Claim(last.mentions[1:]))
                del last.mentions[1:]
        else:
            lead = found.lastgroup if (found := wording.LEAD.search(gap)) else None
            claims.append(Claim([mention], lead, hedged=lead == "range"))
    return claims


def _firmness(text: str, claim: Claim, verdict: str | None, final: Claim | None) -> Firmness:
    start, end = claim.start, claim.end
    by_place = max(mention.firmness for mention in claim.mentions)
    if claim.lead == "box" or by_place == Firmness.BOXED:
        return Firmness.BOXED
    if text[end : end + 3].lstrip(")*").startswith("?") and not (claim.hedged and claim.lead == "answer"):
        return Firmness.PASSING
    if "answer" in (claim.lead, verdict):
        sentence = wording.SENTENCE_START.sub("", text[max(0, start - _CONTEXT) : start], 1)
        return Firmness.IMPLIED if wording.CONDITION.search(sentence) else Firmness.STATED
    if claim.lead == "correction" and wording.ENDS.match(text, end):
        return max(Firmness.IMPLIED, final.firmness if final else by_place)
    implied = verdict == "correct" or (claim.lead == "conclusion" and wording.ENDS.match(text, end))
    return max(by_place, Firmness(bool(implied)))


def _is_denied(claim: Claim, verdict: str | None, before: str, after: str) -> bool:
    """Of a stated answer, "is not even" or "is false" may be what was asked for, as may "all except" of a box."""
    is_box = claim.firmness == Firmness.BOXED
    if verdict == "withdrawal" or (claim.lead == "denial" and (not is_box or wording.DENIES_BOX.search(before))):
        return True
    return verdict == "denial" and claim.lead != "answer" and (not is_box or bool(wording.WRONG.search(after)))


def _is_not_its_view(text: str, start: int) -> bool:
    return bool(wording.NOT_ITS_VIEW.search(wording.CLAUSE_START.sub("", text[max(0, start - _CONTEXT) : start], 1)))


def _outranks(claim: Claim, final: Claim, cued: bool) -> bool:
    """After a word such as "wait", or after a hedge, a claim that is one step less firm will do."""
    return claim.firmness + (cued or final.hedged) >= final.firmness

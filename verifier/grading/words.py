"""Answers in words: yes or no, a name, a short phrase. Case, accents, articles and punctuation do not count."""

import re
import unicodedata
from collections.abc import Iterator

from verifier.grading import claims, wording
from verifier.grading.claims import Firmness, Mention
from verifier.grading.replies import as_plain_text, last_box

_YES_NO = {"yes": "yes", "yeah": "yes", "yep": "yes", "true": "yes", "no": "no", "nope": "no", "false": "no"}
_OPPOSITE = {"yes": "no", "no": "yes"}
_GOLD = re.compile(r"[^\W\d_][\w\s'.,&!-]*[\w.!]|[^\x00-\x7f\W]")
_ARTICLE = re.compile(r"\A(?:the|an?) (?=\w)")
_START = re.compile(
    r"(?i)\W*(?:(?:well|hm+|ok|okay|oh|ah|sure|i (?:think|believe|guess)|in short|probably|the|an?)\W+)*"
)
# What may follow a whole answer: punctuation, or a word that starts a gloss, a reason or the next clause.
_WHOLE = (
    r"(?=[\"')\]⟧]*(?: ?[.,;:!?(/\n。\u2013\u2014]| - |\W*(?:\n|\Z)|"
    + wording.VERB
    + r"| (?:because|since|as|which|who|where|given"
    r"|due|based|though|although|but|or|nor|if|in|on|at|for|with|wrote|won|made|built|[a-z]+ed"
    r"|i (?:think|believe)|today|here|again|indeed|of course|and (?:it|this|that|i|not|yes|no))\b|[^\x00-\u2fff])|⟧)"
)
_YES_OR_NO = re.compile(
    rf"(?i)(?<![\w'-])(?:(?P<not>not |n't )?(?P<word>true|false){_WHOLE}|(?P<plain>yes|yeah|yep|nope|no(?={_WHOLE}"
    r"| (?:it|he|she|they|there|the|this|that|i|you|we)\b))\b)"
)
_ANOTHER = re.compile(
    rf"(?i)(?<![a-z])(?:⟦|{wording.ANSWER_LEAD}|{wording.CORRECTION}|(?:could|might|may)(?: also)? be"
    r"|(?:but|however)\b[^.\n]{0,60}? (?:is|was)(?= (?-i:[A-Z])))(?:(?<![a-z])|(?![a-z]))|⟦"
    r"|\b(?=\w+ (?:is also (?:possible|plausible)|could also))"
)
_ANOTHER_GUESS = re.compile(
    r"(?i)[\"')⟧]*(?: \([^()]*\))?[\s,;.?(]*(?:/|(?:or|maybe|perhaps|possibly)(?: (?:maybe|perhaps|possibly))?\b)"
)
_WORD = re.compile(
    r"(?i)(?!(?:not|neither|correct|right|wrong|incorrect|clear|simple|obvious|what|because|let|i|no|wait"
    r"|\w+n't|\w+ed (?:by|on|in))\b)\w[\w'-]*"
    r"(?: (?-i:[A-Z])[\w'-]*)*"
)
_AGENT_OR_PLACE = re.compile(r"(?i)\b(?:(?:is|was|were|'s)(?! not)(?: \w+)? (?:by|in|on|at)) (?:the )?\Z")
_SHORT_LIST = re.compile(r"(?:, (?:and )?(?-i:[A-Z])[\w-]*){2,}")


def gold_words(gold: str) -> str | None:
    """Normalised. None if the gold answer is of another type."""
    box = last_box(gold)
    if box is None or re.search(r"\\(?!text|math|mbox| )", box):
        return None
    text = as_plain_text(box).strip(" \"'")
    return _normalised(text) if _GOLD.fullmatch(text) else None


def says(reply: str, gold: str) -> bool:
    """Whether the reply commits to these normalised words, and to no others."""
    text = _without_accents(as_plain_text(reply))
    is_yes_or_no = gold in _YES_NO
    final, passing, _ = claims.read(text, _yes_or_no(text) if is_yes_or_no else _mentions(text, gold))
    if is_yes_or_no and not final and len({tuple(claim.values) for claim in passing}) == 1:
        final = passing[0]
    return final is not None and not final.hedged and final.values == [_YES_NO.get(gold, gold)]


def stated_words(reply: str) -> str | None:
    """For a vote, where there is no gold answer to look for: the few words of a box, a statement or a bare reply."""
    text = as_plain_text(reply)
    if yes_or_no := [word for word in _OPPOSITE if _YES_OR_NO.search(text) and says(reply, word)]:
        return yes_or_no[0]
    leads = [found.end() for found in _ANOTHER.finditer(text)]
    start = _skip(wording.TO_VALUE, text, leads[-1]) if leads else _skip(_START, text, 0)
    found = re.compile(rf"(?i)(?!i )[^\W\d_][\w'-]*(?: [\w'-]+){{0,4}}?{_WHOLE}").match(text, start)
    if not found or (not leads and text[found.end() :].strip(".!")):
        return None
    return words if says(reply, words := _normalised(found[0])) else None


def _yes_or_no(text: str) -> Iterator[Mention]:
    first = _skip(_START, text, 0)
    for found in _YES_OR_NO.finditer(text):
        value = _YES_NO[(found["word"] or found["plain"]).lower()]
        firmness = Firmness.STATED if found.start() == first else Firmness.PASSING
        if not firmness and re.search(r"[.!?\n]\s*\Z", text[max(0, found.start() - 4) : found.start()]):
            firmness = Firmness.IMPLIED  # It opens a sentence.
        # In "Yes, true" or "No, wait", a comma lists nothing.
        link: claims.Link = None if text.endswith("and ", 0, found.start()) else "unlisted"
        yield Mention(*found.span(), _OPPOSITE[value] if found["not"] else value, firmness, link)


def _mentions(text: str, gold: str) -> list[Mention]:
    """The gold words where they stand whole, and whatever else is offered in an answer's place."""
    spelling = r"(?:[^\w+*/^=]|_){0,3}".join(map(re.escape, gold.split()))
    first, mentions = _skip(_START, text, 0), []
    leads = [found.span() for found in _ANOTHER.finditer(text)]
    for found in re.finditer(rf"(?i)(?<![a-z\d-])(?<![a-z]'){spelling}{_WHOLE}", text):
        start, end = found.span()
        before = text[max(0, start - 40) : start]
        is_alone = re.search(r"\n\W*(?:[Tt]he )?\Z", before) and re.compile(r"\W*(?:\n|\Z)").match(text, end)
        is_named = _AGENT_OR_PLACE.search(before) and wording.ENDS.match(text, end)
        firmness = Firmness(bool(start == first or is_alone or is_named))
        value = gold + " and more" if (more := _SHORT_LIST.match(text, end)) and found[0] not in more[0] else gold
        mentions.append(Mention(start, end, value, firmness, "unlisted"))
        if guess := _ANOTHER_GUESS.match(text, end):
            leads.append(guess.span())
        if rival := re.search(r"(?i)\w+(?=,? or (?:maybe |perhaps |possibly )?(?:the )?\Z| ?/ ?\Z)", before):
            leads.append((start - len(before) + rival.start(),) * 2)
    is_name = any(text[mention.start].isupper() for mention in mentions)
    for _, lead_end in leads if mentions else ():
        other = _WORD.match(text, _skip(wording.TO_VALUE, text, lead_end))
        if not other or text.startswith(":", other.end()):
            continue
        is_known = any(x.start < other.end() and lead_end < x.end for x in mentions)
        is_remark = is_name and other[0].islower() and lead_end > mentions[0].end  # Lima. Actually, it is a fine city.
        if not (is_known or is_remark):
            mentions.append(Mention(*other.span(), f"other: {other[0]}", link="unlisted"))
    return sorted(mentions)


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    return found.end() if (found := pattern.match(text, position)) else position


def _normalised(text: str) -> str:
    return _ARTICLE.sub("", " ".join(re.findall(r"[^\W_]+", _without_accents(text).lower())))


def _without_accents(text: str) -> str:
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text)))

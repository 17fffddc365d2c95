"""The words with which replies state, list, hedge, deny and correct an answer. `claims` gives them their meaning."""

import re

# What may stand between a lead and its value: marks, and words that change nothing.
_OPEN = r"""[\s*_`"'\u201c\u2018(\[{<$:=>#~,.!…•→⇒\u2013\u2014-]"""
_CLOSE = r"""[*_`"'\u201d\u2019)\]}>$⟧]"""
_FILLER = (
    r"an?|the|option|choice|letter|answer(?! is)|both|just|simply|clearly|definitely|certainly|obviously|indeed"
    r"|actually|really|therefore|thus|then|still|again|now|also|only|exactly|probably|most|likely|surely|of course"
    r"|i (?:think|believe|prefer)|sir|dr|mrs?"
    r"|it|that|is|be|should|must|has to|would|will|'s|either|equal to|(?:city|town|country|planet|element|word)(?: of)?"
)
_FILL = rf"(?:{_OPEN}|(?:{_FILLER})(?!\w))*"
_BEFORE_VALUE = rf"{_FILL}(?:(?:about|approximately|roughly|≈|(?-i:[A-J])[).:]|[a-z](?:_?\d)? ?=){_FILL})?"

# Before a value: "the answer is", "I choose", "wait", "maybe", "not".
_IS = (
    r"(?:is|are|was|'s|remains|equals|becomes|(?:would|should|must|will|has to|seems to|appears to|\w+ out to) be"
    r"|ist|lautet|est|es|é|è|là|adalah)(?!\w)"
)
_ANSWER_WORD = (
    r"answers?|ans|antwort|antwoord|réponse|respuesta|resposta|risposta|odpowiedź|svar|cevap|jawaban|đáp án|ответ|उत्तर"
    r"|(?:correct|right|best|final|my|true|valid|appropriate|accurate|likely) "
    r"(?:option|choice|letter|response|pick|selection|guess|statement|one)s?|(?<=the )(?:option|choice)|verdict"
)
ANSWER_LEAD = (
    rf"(?<!this )(?<!that )(?:{_ANSWER_WORD})(?!\w)"
    r"(?: (?:to|for|of|in) [^.:\n]{1,60}?| (?:here|then|therefore|choice|option|letter|correct[ae]|corret+a"
    r"|final[e]?))?"
    rf"(?:[*_,]* ?(?:(?:then|therefore|thus|however|i think),? )?{_IS}|[*_\"\s]*[:=\n>→\u2013\u2014]|[*_]* - )"
    r"|(?<!\w )(?:choice|option|selection|final)[*_]*:|答案|答え|正解|정답|답|故选"
    r"|(?:i|i'd|i'll|i'm|i (?:would|will|am))(?: \w+ly)? (?:choose|pick|select|say|answer|guess|vote for"
    r"|(?:go|going|stick) with)"
    r"|(?:going|sticking) with|answer (?:from \S+ )?to"
)
CORRECTION = (
    r"wait|actually|sorry|oops|correction|i meant?(?: to say)?|(?:revise|change|correct) (?:that|it)(?: to)?"
    r"|or rather|on (?:second thoughts?|reflection)|scratch that"
    r"|make (?:that|it)|nope|no(?= ?[,.!…\u2013\u2014]| -)|instead(?! of)"
)
_GUESS = (
    r"maybe|perhaps|possibly|alternatively|otherwise|if not|unless|(?:could|might|may)(?: \w+)? be(?! is)"
    r"|possible that|or else|can(?:'t|not) (?:rule out|exclude)"
)
# A lead counts only if nothing but `_BEFORE_VALUE` follows it. The leftmost wins.
_LEADS = {
    "box": "⟦",
    "denial": r"(?:not|never|cannot|\w+n't|nicht|pas|no es)(?: (?:equal|even|choose|pick|say)|(?![.,!:]|(?: be)? is\b))"
    r"|no longer|(?<=\A )over|neither(?!:| is\b)|nor|不是|≠|\\neq?|!="
    r"|(?:rather|other|(?:answer\W+(?:is )?|it is |it's )(?:more|less|greater|fewer)) than"
    r"|answer\W+(?:is )?at (?:least|most)|instead of|except|anything but|unlike|exclud\w+|eliminat\w+"
    r"|rul\w+ out|reject\w*",
    "range": "between",
    "answer": rf"(?:{ANSWER_LEAD})(?:[是为為は은는]|应该是)?",
    "guess": rf"(?:{_GUESS})(?: the answer is)?",
    "correction": CORRECTION,
    "conclusion": r"so|therefore|thus|hence|but|leaves|leaving|matches|corresponds to|called|choose|select|pick"
    r"|is|are|was|were|be|it'?s|go with|that's|definitely|clearly|:|→",
}
LEAD = re.compile(
    r"(?i)(?:(?<![a-z])|(?![a-z]))(?:"
    + "|".join(f"(?P<{name}>{words})" for name, words in _LEADS.items())
    + rf")(?:(?<![a-z])|(?![a-z])){_BEFORE_VALUE}\Z"
)
TO_VALUE = re.compile(rf"(?i){_FILL}")

# Between two values: "A (the liver) or maybe C", "B, and D".
_GLOSS = rf"{_CLOSE}*(?: ?\([^()]*\))?{_CLOSE}*"
_REASON = r"(?:because|since|as|which|who|where|given|due to|based on|though|although|but|so|for|with|here|by)\b"
OR = re.compile(
    rf"(?i){_GLOSS}(?:[.:]?(?: (?!{_REASON}|not\b)[\w%'-]+){{1,6}})?[\s,;.?…(\u2013\u2014-]*"
    rf"(?:(?:and/)?or(?: (?:{_GUESS}|even))?|/|vs\.?|oder|ou|或者?)(?:(?!actually){_FILLER}|{_OPEN}|⟦"
    r"|[a-z](?:_?\d)? ?=)*"
    rf"|{_GLOSS} (?:if|when) [^.;]*(?:,|and|but) \W*|, [a-z ]+, or \W*"
)
AND = re.compile(
    rf"(?i){_GLOSS}\s*(?:(?:[,;&+、和]|and|as well as|along with|plus|und|et|y)\s*)+"
    r"(?:also |option |choice |[a-z](?:_?\d)? ?=|[*(\[⟦\"' ])*|\W+(?:(?:actually|oh|and|wait)\W+)*also \W*"
)

# After a value: the end of its clause, or a verdict such as "is wrong".
VERB = r" (?:is|are|was|were|has|have|does|do|would|can|cannot|could|might|may|will|must|seems?|gives?|fails?|\w+n't)\b"
HAS_VERB = re.compile(rf"{_CLOSE}*{VERB}")
ENDS = re.compile(
    rf"(?i){_CLOSE}*(?:(?!{VERB}) [a-z]+)?{_CLOSE}* ?(?:[.,;:!?(\n。\u2013\u2014-]|\Z|{_REASON})|\)(?!{VERB})"
)
_AFTER = {
    "denial": rf"{_GLOSS}(?:,? (?:is|are|was|would be|seems)(?: \w+ly| also| both| all)? (?:wrong|incorrect"
    r"|false|not|out|ruled out|eliminated|impossible|too|a (?:distractor|mistake|trap))"
    r"| (?:isn't|aren't|can't|cannot|doesn't|does not|don't|do not|fails?)"
    r"|, which is wrong)\b",
    "withdrawal": rf"{_GLOSS}(?:,? or (?:more|less|fewer|higher|lower|something|another|(?:maybe )?not)\b|\? no[.,!])",
    "answer": rf"{_GLOSS}(?:[.:]? [^.,\n]{{1,30}}?)??,? {_IS} (?:\w+ly )?(?:the|my|our) (?:\w+ ){{0,2}}(?:answer"
    r"|choice|option)s?\b",
    "guess": rf"{_GLOSS} (?:(?:is|seems) (?:also|equally) (?:possible|plausible|likely)"
    r"|is \w+ble (?:too|as well)|otherwise\W*\Z|(?:could|might|may) (?:also (?:be|work)"
    r"|be (?:right too|argued)))",
    "correct": rf"{_GLOSS} (?:{_IS}|seems)(?: \w+ly| also| both| all| the)* (?:correct|right|true|best|better"
    rf"|only one)\b|{_GLOSS} (?:fits|works|satisfies)\b",
}
VERDICT = re.compile("(?i)" + "|".join(f"(?P<{name}>{words})" for name, words in _AFTER.items()))

# Further off: "some would say", "if", "I made a mistake".
CLAUSE_START = re.compile(r"(?is).*(?:[.!?;,]\s|\n|\bbut\b)")
SENTENCE_START = re.compile(r"(?s).*(?:[.!?]\s|\n)")
NOT_ITS_VIEW = re.compile(
    r"(?i)\b(?:thought|tempt\w+|whether|i doubt|(?:tell|sure) if|wrong to say"
    r"|(?:not|n't) (?:think|believe|true that)|don't (?:think|believe)"
    r"|(?:some|many|might|may)(?: \w+)? (?:think|say|believe|assume|guess|argue|expect|choose|pick)"
    r"|(?:wrong|incorrect|naive|common|previous|earlier|initial|other|second.best) (?:answer|option"
    r"|choice)s?\W+(?:\w+\W+){0,2}\Z)"
)
CONDITION = re.compile(r"(?i)\b(?:if|unless|had|initially|originally|at first)\b")
CUE = re.compile(rf"(?i)\b(?:{CORRECTION}|mistake|reconsider\w*|re-?check\w*|re-?read\w*|changed? my)\b")
DENIES_BOX = re.compile(r"(?i)answer|(?:not|n't|never|instead of|rather than)(?: \w+){0,2}\W*\Z")
WRONG = re.compile(r"(?i)wrong|incorrect|mistake|(?:not|n't)(?: be)? (?:right|correct|the ans)")
_INTERJECTION = r"(?:(?:but|no|wait|hm+|actually|oops|sorry)\W+)"
CALLS_IT_WRONG = re.compile(
    rf"(?i)\W*(?:{_INTERJECTION}*(?:that|this|it)(?: can(?:'t|not) be right"
    r"|(?:'s| is| was) (?:wrong|not (?:right|correct)|an? (?:mistake|slip|error|typo)))"
    rf"|{_INTERJECTION}+(?:that|this|it)(?:'s| is| was) incorrect)"
)
MISTAKE = re.compile(
    r"(?i)(?<!if )(?<!whether )(?<!case )(?<!unless )(?<!n't think )"
    r"\bI (?:was wrong|made an? (?:\w+ )?(?:mistake|error)|forgot|mis(?:read|counted|calculated))"
    r"(?! to (?:mention|say)|[^.]{0,40}(?:earlier|before|at first|initially|previous))"
)
TAKEN_BACK = re.compile(
    r"(?i)\bI (?:take (?:that|it) back|(?:really )?(?:don't know|do not know|can(?:'t|not) tell|have no idea)"
    r"(?= ?[^\w\s]|\s*\Z|\n| (?:the answer|which|for (?:sure|certain)|though)))"
    r"|\b(?:scratch that|never mind|(?:no|wait|actually), the (?:\w+ )?answer is)"
)

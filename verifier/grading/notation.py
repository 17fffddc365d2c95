"""An answer's notation, rewritten where math-verify would read only a part of it."""

import re
import unicodedata
from decimal import Decimal

# Unicode
_SUPERSCRIPT = re.compile("[\u207a\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_SUBSCRIPT = re.compile("[\u2080-\u2089]+")
_FRACTION_SIGN = re.compile(" ?([\u00bc-\u00be\u2150-\u215e])")
_SYMBOLS = str.maketrans({"\u2212": "-", "\u2044": "/", "€": None, "£": None, "¥": None})
_DEGREES = re.compile(r"°(?: ?[CF]\b)?")
_DASH_AS_MINUS = re.compile(r"(?<![\w)}])[\u2010-\u2013](?=[\d\\π√])")
_PI = re.compile(r"(?:(?<=\d) )?π|(?<=\d) ?\\?pi(?![a-zA-Z])")
_ROOT = re.compile(r"(?:(?<=\d) )?(√|∛|(?<![\\a-z])sqrt)(?:(\d+(?:\.\d+)?|[a-z]\b)|\(([^()]*)\)|\{([^{}]*)\})")

# Numbers in several parts: negative 14, 24\,300, 24 300, 4th, 3 1/4 and 2 million
_SIGN_IN_WORDS = re.compile(r"(?i)(?:(?<![\w-])negative|(?<=\bis )minus) (?=\d)")
_DIGIT_SPACE = re.compile(r"(?<=\d)(?<![_^]\d)(?:(?:\\[,;: !]|~|\\thinspace) ?(?=\d)|\{,\}(?=\d{3}(?!\d)))")
_SPACED_DIGITS = re.compile(r"(?<![\w.,^/])\d{1,3}(?: \d{3})+(?![\d/])|(?<=\\boxed\{)[\d ]+(?=\})")
_ORDINAL = re.compile(r"(?<=1)st\b|(?<=2)nd\b|(?<=3)rd\b|(?<=\d)(?:th\b|\^\{\\(?:text|mathrm)\{(?:st|nd|rd|th)\}\})")
_MIXED_NUMBER = re.compile(r"(?<![\w./^])(\d+)(?: and | |\\[,; ])(\d{1,3})/(\d{1,3})(?![\d/]|\.\d)")
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SPACE = r"(?:\s|~|\\[,;: ]|\\q?quad)*"
_TEXT = r"\\(?:text[a-z]*|mathrm|mbox)\s*\{"
_SCALED = re.compile(
    rf"(?i)(?<![\d.])(?P<number>\d+(?:,\d{{3}})*(?:\.\d+)?)(?P<between>\$?{_SPACE}(?:{_TEXT}\s*)?)"
    rf"(?P<scales>(?: ?(?:{'|'.join(_SCALES)})s?\b)+)"
)

_ONES = (
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = dict(zip(f"{_ONES} {_TENS}".split(), [*range(20), *range(20, 100, 10)], strict=True))
_IN_WORDS = re.compile(
    rf"(?i)(\A\W*|answer(?: is|:)\W+|\\(?:text|boxed)\{{)({'|'.join(_NUMBER_WORDS)})"
    rf"(?:(?<=ty)[ -]({_ONES.replace(' ', '|')}))?"
    r"(?=(?: hundred| thousand| million)?\**(?:[.,!}]|\s*\Z| \(| (?!of|thirds|fourths|quarters|\w+ths)[a-z]+s\.))"
)

# Units at the end of a formula: 6 \text{ cm}^2, 6cm and 6 apples, but not 6t, 6 tenths or 6 \text{ or more}
_PART = "(?:half|halve|third|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)th)"
_CHANGES_THE_NUMBER = rf"(?i:or|not|a {_PART}|{_PART}s|(?:{'|'.join(_SCALES)})s?)"
_NO_UNIT = rf"\b(?:{_CHANGES_THE_NUMBER}|pi|[einxyz](?!-))\b"
_POWER = r"(?:\^\d|\^\{-?\d\})"
_UNIT_IN_TEXT = rf"{_TEXT}(?![^{{}}]*{_NO_UNIT})[^{{}}\d]*(?:\^\d[^{{}}\d]*)?\}}"
MEASURE = (
    r"(?:k?m/[hs]|[cmk]m|[km]g|m[lL]|lb|oz|ft|hr|min|sec|mph|sq|cup|square|cubic|unit|degree|dollar|cent|inch|feet|foot"
    r"|yard|mile|met(?:er|re)|lit(?:er|re)|gallon|gram|pound|second|minute|hour|day|week|month|year|per)(?:e?s)?\b"
)
_PLURAL = rf"(?<= )(?!{_NO_UNIT})(?:[a-z]{{3,}}s|men|women|people|children)\b"
_UNIT = rf"{_SPACE}/?(?>{_UNIT_IN_TEXT}|{MEASURE}|{_PLURAL}){_POWER}?"
_BEFORE_UNIT = rf"(?<=[\d}})])|(?<=\\pi)|(?<=\\circ)|(?<=[^\\a-z][a-z])(?={_SPACE}{_TEXT})"
_UNITS = re.compile(rf"(?:{_BEFORE_UNIT}){_UNIT}(?:(?:{_SPACE}\\cdot)?{_UNIT})*(?=\.?\s*(?:\}}|\$|\\[)\]]))")

# Formulas in a sentence, outside `_MATH`: 9\pi, 2x + 1 and (1 + \sqrt{5})/2
MATH = r"(?:\$\$.+?\$\$|\\\[.+?\\\]|\\\(.+?\\\)|(?<!\d)\$[^$\n]*[^$\s]\$(?!\d))"
_MATH = re.compile(f"({MATH})", re.DOTALL)
_GROUP = r"\{[^{}]*\}"
_VARIABLES = r"(?:ab|xy|[abkntxyz])(?![A-Za-z'])"  # In a sentence, other letters are more often units.
_FACTOR = rf"(?:\d+(?:\.\d+)?|\\pi|\\sqrt(?:\[3\])?{_GROUP}|\\frac{_GROUP}{_GROUP}|{_VARIABLES})"
_TERM = rf"(?>{_FACTOR}(?:\^{_GROUP}|\^\d+|_{_GROUP}|_\d+)?)+"
_SUM = rf"{_TERM}(?: ?[-+*/\u00d7] ?{_TERM})*"
_FORMULA = re.compile(rf"(?<![\w\\'.,^{{])-?(?:\({_SUM}\)(?= ?/)|{_TERM})(?: ?[-+*/\u00d7] ?{_TERM})*")
_MORE_THAN_ARITHMETIC = re.compile(r"\\|[\^_]|\d[a-z]")


def in_latex(text: str) -> str:
    """With Unicode's mathematics as LaTeX, numbers written whole, and the unit that ends a formula left out."""
    text = _from_unicode(text)
    text = _SIGN_IN_WORDS.sub("-", text)
    text = _MIXED_NUMBER.sub(_mixed_number, text)
    text = _DIGIT_SPACE.sub("", text)  # math-verify adds up 24 and 300 in 24\,300.
    text = _SPACED_DIGITS.sub(lambda digits: digits[0].replace(" ", ""), text)
    text = _ORDINAL.sub("", text)
    text = _SCALED.sub(_scaled_number, text)
    return _UNITS.sub("", text)


def in_digits(text: str) -> str:
    """With a number under 100 that is given in words as an answer, or is the whole text, written in digits."""

    def digits(found: re.Match[str]) -> str:
        tens, ones = (_NUMBER_WORDS.get(word.lower(), 0) for word in found.groups("")[1:])
        return f"{found[1]}{tens + ones}"

    return _IN_WORDS.sub(digits, text)


def with_formulas_marked(text: str) -> str:
    r"""math-verify reads only plain arithmetic outside `$`, and so 9\pi as 9. Each such formula is put in \( \)."""

    def marked(formula: re.Match[str]) -> str:
        if not _MORE_THAN_ARITHMETIC.search(formula[0]):
            return formula[0]
        return rf"\({formula[0].replace(' ', '')}\)"

    parts = _MATH.split(text)
    parts[::2] = [_FORMULA.sub(marked, prose) for prose in parts[::2]]
    return "".join(parts)


def _from_unicode(text: str) -> str:
    """NFKC alone would turn 3², 3₂ and 3½ into 32, 32 and 31/2."""
    text = _SUPERSCRIPT.sub(r"^{\g<0>}", text)
    text = _SUBSCRIPT.sub(r"_{\g<0>}", text)
    text = _FRACTION_SIGN.sub(_fraction_sign, text)
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    text = _DASH_AS_MINUS.sub("-", text)
    text = _DEGREES.sub(r"^{\\circ}", text)
    return _PI.sub(_pi, _ROOT.sub(_root, text))


def _pi(pi: re.Match[str]) -> str:
    return r"\pi " if pi.string[pi.end() : pi.end() + 1].isalpha() else r"\pi"


def _root(root: re.Match[str]) -> str:
    sign, *radicand = root.groups("")
    return (r"\sqrt[3]{" if sign == "∛" else r"\sqrt{") + "".join(radicand) + "}"


def _fraction_sign(sign: re.Match[str]) -> str:
    numerator, denominator = unicodedata.normalize("NFKC", sign[1]).split("\u2044")
    after_digit = sign.string[sign.start() - 1 : sign.start()].isdigit()
    return ("" if after_digit else sign[0][:-1]) + rf"\frac{{{numerator}}}{{{denominator}}}"


def _mixed_number(number: re.Match[str]) -> str:
    integer, numerator, denominator = number.groups()
    return rf"{integer}\frac{{{numerator}}}{{{denominator}}}" if int(numerator) < int(denominator) else number[0]


def _scaled_number(scaled: re.Match[str]) -> str:
    zeros = sum(_SCALES[word.removesuffix("s")] for word in scaled["scales"].lower().split())
    number = Decimal(scaled["number"].replace(",", "")).scaleb(zeros)
    return format(number, "f") + scaled["between"].rstrip()

"""Read the final number or expression of a text, and compare two of them. math-verify parses LaTeX."""

import logging
import re
import threading
import unicodedata
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from typing import Any

import regex

from surefit.base import libraries

SECONDS = 5  # math-verify's limit to parse or compare one expression; an answer that takes longer is wrong
LONGEST = 2000  # the most characters of a number, and of the end of a text that is searched for an expression

_NUMBER = re.compile(
    r"(?P<minus>(?<![^\W가-힣])(?<!\))[-−]\$?)?(?=\.?\d)"
    r"(?:(?P<units>\d+) (?=[1-9]/[1-9]\d?(?!\d)))?"  # 1 1/2
    r"(?P<whole>[1-9]\d{0,2}(?:(?:[, ]\d{3})+|(?:\.\d{3}){2,}|\.\d{3}(?=,\d))(?!\d)|\d*)"  # 1,000 and 1 000
    r"(?:[.,](?P<decimals>\d+))?(?P<exponent>[eE][-+]?\d{1,3}\b)?(?:/(?P<divisor>[1-9]\d*))?"
)
# A number beside any of this notation is part of an expression.
_NOTATION = re.compile(r"\\[a-zA-Z]|[{}^√π]")
_UNIT = re.compile(r"(?<=\d)(?:\\?%| ?(?:[kcm]?m|[ксм]?м|ft)\^\{?[23]\}?)")  # 12 m² is 12, not a power
_DELIMITED = re.compile(r"\$[^$]+\$|\\\(.+?\\\)|\\\[.+?\\\]", re.DOTALL)
_END_OF_A_STATEMENT = re.compile(r"\n|####|[.!?:;]\s")
# Beside a number, such text is a unit.
_LABEL = re.compile(r"\\(?:text|mathrm|mbox)\{(?! ?(?:and|or) ?\})[^\d{}]{0,80}\}")
_KOREAN_UNITS = {"십": 10, "백": 100, "천": 1000, "만": 10**4, "억": 10**8}
_DIGITS = r"\d{1,4}(?:,\d{3})?"
_WITH_UNIT = rf"{_DIGITS}(?:\.\d{{1,4}})?[십백천만억]{{1,2}}"
_KOREAN_NUMBER = re.compile(rf"(?<![\d,.]){_WITH_UNIT}(?: ?{_WITH_UNIT}){{0,5}}(?: ?{_DIGITS}(?!\d))?")
# A word of prose, as opposed to a name within a formula such as `xy + 1`, `\text{ cm}` or `2 or 3`.
_WORD = regex.compile(
    r"(?<![\\\w{^*/+=-]|[*/^+-] )(?!(?:sin|cos|tan|log|ln|pi|sqrt)\b|(?<=[\d)}] )(?:and|or) [-\d(\\])"
    r"(?:[A-Za-z']{2,}|[aAI](?= \w))(?![\w(]|\s*[-+*/^=]\s|[-+*/^=]|[^{}]{0,40}\})"
    r"|[\p{L}--\p{Latin}--\p{Greek}]+",
    regex.VERSION1,
)


def _plain(text: str) -> str:
    """Normalize the notation of numbers. Unicode's NFKC alone would turn 5² into 52, and 1½ into 11/2."""
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", r"^{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text).replace("⁄", "/")
    text = re.sub(r"[–−](?=\d)|(?<== )[-–−] (?=\d)", "-", text)
    text = re.sub(r"(?<=[\d)])\*\*(?=[\d(])", "^", text).replace("**", "")  # a power, or else bold type
    text = re.sub(r"</?[a-z_]+>", "\n", text)  # such as <answer>
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d)", ",", text)  # LaTeX's thousands separators
    text = _KOREAN_NUMBER.sub(_in_digits, text)
    return _LABEL.sub(" ", text) if re.search(r"\d", text) else text


def _in_digits(korean: re.Match) -> str:
    """1만 2천 is 12000. 만 and 억 multiply all that stands between them and the one before."""
    total = group = Fraction(0)
    for digits, unit in re.findall(r"([\d,.]*)([십백천만억]?)", korean[0]):
        value = Fraction(digits.replace(",", "") or 0)
        if unit in ("만", "억"):
            total += (group + value) * _KOREAN_UNITS[unit]
            group = Fraction(0)
        else:
            group += value * _KOREAN_UNITS.get(unit, 1)
    return str(total + group)


def _last_box(text: str) -> str:
    """The text from its last box on, with any boxes listed right before that. With no box, the text's end."""
    boxes = [found.start() for found in re.finditer(r"\\boxed", text)]
    if not boxes:
        return text[-LONGEST:]
    while len(boxes) > 1:
        before = text[max(0, boxes[-1] - 20) : boxes[-1]]
        if not re.search(r"\}[\s$]*(,|and|or)[\s$]*$", before):
            break
        boxes.pop()
    return text[boxes[-1] : boxes[-1] + LONGEST]


def _value(found: re.Match) -> Fraction | None:
    before = found.string[max(0, found.start() - 2) : found.start()]
    is_a_fragment = re.search(r"\d[.,:/]$" if found["whole"] else r"\d$", before)  # of 1.2.3 or 3:45
    if is_a_fragment or len(found[0]) > LONGEST:
        return None
    parts = found.groupdict("")
    digits = f"0{re.sub('[,. ]', '', parts['whole'])}.{parts['decimals'] or 0}{parts['exponent']}"
    size = int(parts["units"] or 0) + Fraction(digits) / int(parts["divisor"] or 1)
    return -size if parts["minus"] else size


def _is_in_an_expression(found: re.Match) -> bool:
    """Whether mathematical notation stands between this number and the nearest words."""
    before = _END_OF_A_STATEMENT.split(found.string[max(0, found.start() - 80) : found.start()])[-1]
    after = _END_OF_A_STATEMENT.split(found.string[found.end() : found.end() + 80])[0]
    since_last_word = _WORD.split(before)[-1].rpartition("=")[2]
    until_next_word = _WORD.split(after)[0]
    return bool(_NOTATION.search(since_last_word + until_next_word))


def final_number(text: str) -> Fraction | None:
    """The number in the last box, or else the last of all. If that is part of an expression, its value."""
    text = _UNIT.sub("", _plain(text))
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return None
    if "\\boxed" not in text and not _is_in_an_expression(numbers[-1]):
        return _value(numbers[-1])
    expression = next(iter(_parsed(_last_box(text))), None)
    if getattr(expression, "is_Equality", False):
        expression = getattr(expression, "rhs", None)
    # A power is not worked out, since 9^{9^9} would take all memory.
    if getattr(expression, "is_Number", False) and getattr(expression, "is_finite", False):
        return Fraction(str(expression))
    return None


def sole_number(reference: str) -> Fraction | None:
    """A reference's final number, unless its last statement has more, as in `(2, 6)` or `3ab`."""
    text = _UNIT.sub("", _plain(reference))
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return None
    if "\\boxed" in text or _is_in_an_expression(numbers[-1]):
        return final_number(reference)
    before = _END_OF_A_STATEMENT.split(text[: numbers[-1].start()])[-1]
    after = text[numbers[-1].end() :]
    if before.count("=") == 1:  # a calculation, and its result
        before = before.partition("=")[2]
    has_a_variable = re.match(r"(?![kcm]m\b|[km][gl]\b)[a-z]{1,3}\b| ?[-+*/] ?[a-z]\b", after)
    is_a_factorial = after == "!" and not before
    if re.search(r"\d|\w ?[-+*/] ?$", before) or has_a_variable or is_a_factorial:
        return None
    return _value(numbers[-1])


def has_notation(text: str) -> bool:
    notation = r"\\([dt]?frac|sqrt|boxed|pi|cdot|times|infty|left|begin)(?![a-z])|[\w)}]\^[\w({-]|√"
    return bool(re.search(notation, _plain(text)))


def is_a_formula(text: str) -> bool:
    """Whether the text is mathematics alone, or a solution with its result in a box."""
    return "\\boxed" in text or not _WORD.search(_plain(text))


def _limit() -> int | None:
    """math-verify enforces its time limit with a signal, which only the main thread can receive."""
    return SECONDS if threading.current_thread() is threading.main_thread() else None


def _parsed(text: str) -> list[Any]:
    """Each way to read the final expression: `1,5` is one number in Russian, and two in English."""
    readings = [text]
    if formula := _bare_formula(text):
        # math-verify needs dollar signs around a formula. Without them, it would read 5 from `5\sqrt{2}`.
        readings = [f"${formula}$"]
        number = _NUMBER.fullmatch(formula)
        if number and not re.fullmatch(r"-?\d*\.?\d+", formula) and (value := _value(number)) is not None:
            if number["decimals"] and "," in formula:
                readings = [f"${value}$", f"${formula}$"]
            else:
                readings = [f"${value}$"]
    return [each for reading in readings for each in _by_math_verify(reading)]


@lru_cache(maxsize=4096)  # many answers end in the same number
def _by_math_verify(text: str) -> list[Any]:
    libraries.require("reading mathematics", "math_verify")
    import math_verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it would print each text that takes too long
    # math-verify's list of units would strip `ab` from `3ab`.
    latex = math_verify.LatexExtractionConfig()
    latex = replace(latex, normalization_config=replace(latex.normalization_config, units=False))
    return math_verify.parse(text, [latex, math_verify.ExprExtractionConfig()], parsing_timeout=_limit())


@lru_cache(maxsize=1 << 16)  # every model's answer is compared with the same reference
def _expected(reference: str) -> list[Any]:
    return _parsed(_last_box(_plain(reference)))


def _bare_formula(text: str) -> str | None:
    """The text's last formula, or None if it has delimiters by which math-verify finds it."""
    if "\\boxed" in text:
        box = re.match(r"\\boxed\{([^{}]*)\}", text) if text.count("\\boxed") == 1 else None
        number = box and _NUMBER.fullmatch(_WORD.sub("", box[1]).strip())  # perhaps with its unit
        return number[0] if number else None
    after_formulas = _DELIMITED.split(text)[-1]
    if after_formulas != text and not re.search(r"\d", after_formulas):
        return None
    # A final "!" is a factorial in a formula, and an exclamation mark in prose.
    ending = " .,$=" if is_a_formula(text) else " .,$=!"
    parts: list[str] = []
    for statement in _END_OF_A_STATEMENT.split(after_formulas):
        for part in _WORD.split(statement):
            starts_with_a_decimal_point = re.match(r"\s*\.\d", part)
            parts.append(part.strip() if starts_with_a_decimal_point else part.strip(ending))
    formulas = [part for part in parts if re.search(r"[\d\\π]", part)] or list(filter(None, parts))
    formula = formulas[-1] if formulas else f"\\text{{{text.strip()}}}"
    return re.sub(r"√([\d.]+|\w)", r"\\sqrt{\1}", formula).replace("π", "\\pi ")


def are_equal(answer: str, reference: str) -> bool | None:
    """Whether the final expressions of the two texts are equal, or None if the reference has none."""
    expected = _expected(reference)
    if not expected:
        return None
    import math_verify

    return math_verify.verify(expected, _parsed(_last_box(_plain(answer))), timeout_seconds=_limit())

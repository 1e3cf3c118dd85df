"""The final number or expression of a text, read whole. math-verify reads all LaTeX."""

import logging
import re
import threading
import unicodedata
from fractions import Fraction
from functools import lru_cache
from typing import Any

import regex

from surefit.base import libraries

SECONDS = 5  # for math-verify to read or compare one expression; an answer that takes longer is wrong
LONGEST = 2000  # characters of a number, or of the end of a text in which an expression is looked for

_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])[-−]\$?)?(?=\.?\d)"
    r"(?:(?P<units>\d+) (?=[1-9]/[1-9]\d?(?!\d)))?"  # 1 1/2
    r"(?P<whole>[1-9]\d{0,2}(?:(?:[, ]\d{3})+|(?:\.\d{3}){2,}|\.\d{3}(?=,\d))(?!\d)|\d*)"  # 1,000 and 1 000
    r"(?:[.,](?P<decimals>\d+))?(?P<exponent>[eE][-+]?\d{1,3}\b)?(?:/(?P<divisor>[1-9]\d*))?"
)
_NOTATION = re.compile(r"\\[a-zA-Z]|[{}^√π]")  # which makes a number beside it part of an expression
_UNIT = re.compile(r"(?<=\d)(?:\\?%| ?(?:[kcm]?m|[ксм]?м|ft)\^\{?[23]\}?)")  # 12 m² is 12, and no power
_DELIMITED = re.compile(r"\$[^$]+\$|\\\(.+?\\\)|\\\[.+?\\\]", re.DOTALL)
_END_OF_A_STATEMENT = re.compile(r"\n|####|[.!?:;]\s")
# A word of a sentence, and no name within a formula such as `xy + 1`, `\text{ cm}` or `2 or 3`.
_WORD = regex.compile(
    r"(?<![\\\w{^*/+=-])(?!(?:sin|cos|tan|log|ln|pi|sqrt)\b|(?<=[\d)}] )(?:and|or) [-\d(\\])"
    r"(?:[A-Za-z']{2,}|[aAI](?= \w))(?![\w(]|\s*[-+*/^=]\s|[-+*/^=]|[^{}]{0,40}\})"
    r"|[\p{L}--\p{Latin}--\p{Greek}]+",
    regex.VERSION1,
)


def _plain(text: str) -> str:
    """Unicode's compatibility form alone would make 52 of 5², and 11/2 of 1½."""
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", r"^{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text).replace("⁄", "/").replace("**", "")
    text = re.sub(r"</?[a-z_]+>", "\n", text)  # such as <answer>
    return re.sub(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d)", ",", text)  # LaTeX's ways to part thousands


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
    """By what stands between it and the words around it."""
    before = _END_OF_A_STATEMENT.split(found.string[max(0, found.start() - 80) : found.start()])[-1]
    after = _END_OF_A_STATEMENT.split(found.string[found.end() : found.end() + 80])[0]
    return bool(_NOTATION.search(_WORD.split(before)[-1].rpartition("=")[2] + _WORD.split(after)[0]))


def final_number(text: str) -> Fraction | None:
    """The last number of the text. If that is part of an expression, then the value of all of it."""
    text = _UNIT.sub("", _plain(text))
    if not (numbers := list(_NUMBER.finditer(text))):
        return None
    if not _is_in_an_expression(numbers[-1]):
        return _value(numbers[-1])
    expression = next(iter(_parsed(text)), None)
    # A power is not worked out, since 9^{9^9} would take all memory.
    if getattr(expression, "is_Number", False) and getattr(expression, "is_finite", False):
        return Fraction(str(expression))
    return None


def sole_number(reference: str) -> Fraction | None:
    """A reference's final number, unless its last statement has more, as `(2, 6)` and `2 or 3` have."""
    text = _UNIT.sub("", _plain(reference))
    if not (numbers := list(_NUMBER.finditer(text))):
        return None
    statement = _END_OF_A_STATEMENT.split(text[: numbers[-1].start()])[-1]
    if statement.count("=") == 1:  # a calculation, and its result
        statement = statement.partition("=")[2]
    has_others = re.search(r"\d", statement) and not _is_in_an_expression(numbers[-1])
    has_a_variable = re.match(r"[a-z]\b", text[numbers[-1].end() :]) or re.search(r"\w ?[-+*/] ?$", statement)
    return None if has_others or has_a_variable else final_number(reference)


def has_notation(text: str) -> bool:
    return bool(re.search(r"\\[a-zA-Z]{2,}|[\w)}]\^[\w({-]|√", _plain(text)))


def is_a_formula(text: str) -> bool:
    """Whether it is mathematics alone, or a solution with its result in a box."""
    return "\\boxed" in text or not _WORD.search(_plain(text))


def _limit() -> int | None:
    return SECONDS if threading.current_thread() is threading.main_thread() else None  # it needs a signal


def _parsed(text: str) -> list[Any]:
    """The expression in the last box, or else the last one of all."""
    start = text.rfind("\\boxed") if "\\boxed" in text[:-LONGEST] else max(0, len(text) - LONGEST)
    return _parsed_ending(text[start : start + LONGEST])


@lru_cache(maxsize=4096)
def _parsed_ending(text: str) -> list[Any]:
    """math-verify needs dollar signs around a formula. Without them, it would read 5 from `5\\sqrt{2}`."""
    libraries.require("reading mathematics", "math_verify")
    import math_verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it would print each text that takes too long
    after_formulas = _DELIMITED.split(text)[-1]
    is_marked = "\\boxed" in text or (after_formulas != text and not re.search(r"\d", after_formulas))
    if not is_marked:
        parts = [part for each in _END_OF_A_STATEMENT.split(after_formulas) for part in _WORD.split(each)]
        parts = [part.strip(" .,!$") for part in parts]
        formulas = [part for part in parts if re.search(r"[\d\\π]", part)] or list(filter(None, parts))
        formula = formulas[-1] if formulas else f"\\text{{{text.strip()}}}"
        formula = re.sub(r"√([\d.]+|\w)", r"\\sqrt{\1}", formula).replace("π", "\\pi ")
        if (number := _NUMBER.fullmatch(formula)) and (value := _value(number)) is not None:
            formula = formula if re.fullmatch(r"-?\d*\.\d+", formula) else str(value)  # as for 0,5 or 1e-5
        text = f"${formula}$"
    return math_verify.parse(text, parsing_timeout=_limit())


def are_equal(answer: str, reference: str) -> bool | None:
    """Whether their final expressions are, or None if the reference has none."""
    if not (expected := _parsed(_plain(reference))):
        return None
    import math_verify

    return math_verify.verify(expected, _parsed(_plain(answer)), timeout_seconds=_limit())

"""Multiple choice: a row's options join its prompt, labelled in the way that its answer is."""

import re
from collections.abc import Iterable
from typing import Any

from surefit.base.errors import bad_data
from surefit.data.fields import Fields, as_text, parsed

_LATIN = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
_ALPHABETS = (_LATIN, _LATIN.lower(), "АБВГДЕЖЗИК", "абвгдежзик", "①②③④⑤⑥⑦⑧⑨⑩", "가나다라마")
_LABEL = re.compile(r"\(?(\w)(?:[.):]\s|[.):]?$)|([①-⑩])")  # at the start of an answer or an option


def take_options(row: Fields) -> dict[str, str] | list[str]:
    """By their labels, if the row gives those apart from the texts. Empty if it has no options."""
    for name in ("options", "choices"):
        value = row.peek(name)
        if isinstance(value, str) and re.match(r"\s*[\[{]\s*([\"']|[\d.]+\s*,)", value):  # in a table's cell
            value = parsed(value, row.where, name)
        match value:
            case {"label": list(labels), "text": list(texts)} if len(labels) == len(texts):  # as ARC has them
                value = dict(zip(map(str, labels), texts, strict=True))
        given = list(value.values()) if isinstance(value, dict) else value
        if isinstance(given, list) and given and all(isinstance(each, str | int | float) for each in given):
            row.take(name)
            options = [as_text(str(each), row.where, name) for each in given]
            return dict(zip(value, options, strict=True)) if isinstance(value, dict) else options
    unread = row.unread() if "D" in row else {}  # as KMMLU has them, in the columns A to D
    letters = [letter for letter in "ABCDE" if letter in unread]
    return [row.text(letter) for letter in letters] if letters[:4] == [*"ABCD"] else []


def first_number(rows: Iterable[tuple[Any, Any]]) -> int | None:
    """Whether a file's answers count its options from 0 or from 1. `rows` are their options and answers."""
    for options, answer in rows:
        if options and str(answer) in ("0", str(len(options))) and str(answer) not in options:
            return int(str(answer) != "0")
    return None


def with_options(row: Fields, prompt: str, answer: str, first: int | None) -> str:
    if not (options := take_options(row)):
        return prompt
    answer, own = answer.strip(), [_label_of(text) for text in options]
    if isinstance(options, dict):
        lines = [f"{label}. {text}" for label, text in options.items()]
    elif all(own) and min(map(len, options)) > 2 and (len(answer) != 1 or answer in own):
        lines = options
    else:
        labels = _labels(row.where, answer, options, first)
        lines = [f"{label}. {text}" for label, text in zip(labels, options, strict=False)]
    if _words(" ".join(lines)) in _words(prompt):  # the prompt lists them already
        return prompt
    return "\n".join([prompt, *lines])


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text))


def _label_of(text: str) -> str:
    found = _LABEL.match(text)
    return (found[1] or found[2]) if found else ""


def _labels(where: str, answer: str, options: list[str], first: int | None) -> list[str]:
    numbers = [str(number + (first or 0)) for number in range(len(options))]
    if answer.isdecimal() and first is not None and answer in numbers:
        return numbers
    if answer.isdecimal() and answer not in options:
        message = f"{where}: the answer {answer[:9]} does not clearly name one of its {len(options)} options"
        raise bad_data(message, "give each answer as a letter, or as the option's text")
    label = _label_of(answer) or "A"
    alphabet = next((each for each in _ALPHABETS if label in each[: len(options)]), _LATIN)
    return list(alphabet) if len(options) <= len(alphabet) else [str(n + 1) for n in range(len(options))]

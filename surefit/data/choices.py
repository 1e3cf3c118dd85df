"""Multiple-choice rows: append the options to the prompt, labelled in the same style as the answer."""

import re
from collections.abc import Iterable
from typing import Any

from surefit.base.errors import bad_data
from surefit.data.fields import Fields, as_text, parsed

_LATIN = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
_ALPHABETS = (_LATIN, _LATIN.lower(), "АБВГДЕЖЗИК", "абвгдежзик", "①②③④⑤⑥⑦⑧⑨⑩", "가나다라마")
_LABEL = re.compile(r"\(?(\w)(?:[.):]\s|[.):]?$)|([①-⑩])")  # at the start of an answer or an option


def take_options(row: Fields) -> dict[str, str] | list[str]:
    """The row's options: a dict if the row gives their labels separately, else a list, which may be empty."""
    for name in ("options", "choices"):
        value = row.peek(name)
        if isinstance(value, str) and re.match(r"\s*[\[{]\s*([\"']|[\d.]+\s*,)", value):
            value = parsed(value, row.where, name)  # a table holds the options as JSON in one cell
        match value:
            case {"label": list(labels), "text": list(texts)} if len(labels) == len(texts):  # as ARC has them
                value = dict(zip(map(str, labels), texts, strict=True))
        given = list(value.values()) if isinstance(value, dict) else value
        if isinstance(given, list) and given and all(isinstance(each, str | int | float) for each in given):
            row.take(name)
            options = [as_text(str(each), row.where, name) for each in given]
            return dict(zip(value, options, strict=True)) if isinstance(value, dict) else options
    # KMMLU and its like have the options in the columns A to D.
    if "D" not in row:
        return []
    unread = row.unread()
    letters = [letter for letter in "ABCDE" if letter in unread]
    if letters[:4] != ["A", "B", "C", "D"]:
        return []
    return [row.text(letter) for letter in letters]


def first_number(rows: Iterable[tuple[Any, Any]]) -> int | None:
    """The number of the first option in this file, 0 or 1, or None if no answer shows which.

    `rows` has each row's options and answer. Only an answer of 0, or one that equals the number of options,
    settles the question.
    """
    for options, answer in rows:
        if options and str(answer) in ("0", str(len(options))) and str(answer) not in options:
            return 0 if str(answer) == "0" else 1
    return None


def with_options(row: Fields, prompt: str, answer: str, first: int | None) -> str:
    """The prompt, followed by a line for each of the row's options. `first` comes from `first_number`."""
    options = take_options(row)
    if not options:
        return prompt
    answer = answer.strip()
    own_labels = [_label_of(text) for text in options]
    if isinstance(options, dict):
        lines = [f"{label}. {text}" for label, text in options.items()]
    elif all(own_labels) and min(map(len, options)) > 2 and (len(answer) != 1 or answer in own_labels):
        lines = options  # each option already starts with its label
    else:
        labels = _labels(row.where, answer, options, first)
        lines = [f"{label}. {text}" for label, text in zip(labels, options, strict=False)]
    if _words(" ".join(lines)) in _words(prompt):  # the prompt lists them already
        return prompt
    return "\n".join([prompt, *lines])


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text))


def _label_of(text: str) -> str:
    """The label that the text starts with, such as "B" for "B) Paris", or "" if it has none."""
    found = _LABEL.match(text)
    return (found[1] or found[2]) if found else ""


def _labels(where: str, answer: str, options: list[str], first: int | None) -> list[str]:
    """Labels for the options, in the numbering or the alphabet that the answer uses."""
    numbers = [str(number + (first or 0)) for number in range(len(options))]
    if answer.isdecimal() and first is not None and answer in numbers:
        return numbers
    if answer.isdecimal() and answer not in options:
        message = f"{where}: the answer {answer[:9]} does not clearly name one of its {len(options)} options"
        raise bad_data(message, "give each answer as a letter, or as the option's text")
    label = _label_of(answer) or "A"
    alphabet = next((each for each in _ALPHABETS if label in each[: len(options)]), _LATIN)
    if len(options) <= len(alphabet):
        return list(alphabet)
    return [str(number + 1) for number in range(len(options))]

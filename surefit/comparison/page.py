"""The comparison as one HTML page, which loads nothing else. Its template escapes every text."""

import unicodedata
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np

from surefit import scores
from surefit.base import console
from surefit.comparison import charts, wording
from surefit.comparison.intervals import Lead, Measure
from surefit.data.requests import Answer, Request
from surefit.output.card import shortened
from surefit.record import home_of

MOST_ROWS = 1000  # in each list: of one model, the rows won, lost, scored the same, or not scored
MOST_CHARACTERS = 4000  # of a text
MOST_VALUES = 12  # of a JSON field that gets a confusion matrix
OTHER = "(other)"


class Matrix(NamedTuple):
    labels: list[str]  # of the references
    given: list[str]  # the same, and perhaps OTHER
    counts: Counter[tuple[str, str]]  # by the reference's label and the answer's
    totals: Counter[str]


def write(
    path: Path,
    names: list[str],
    measures: list[Measure],
    lead: Lead | None,
    rows: list[Request],
    answers: list[list[Answer]],
) -> None:
    """`answers` has a list for each model, or none if no answers were scored."""
    shown = [console.visible(shortened(name)) for name in names]
    shown = shown if len(set(shown)) == len(shown) else [f"{at}. {name}" for at, name in enumerate(shown, 1)]
    curves = (
        (own, charts.losses(home)) for own, name in zip(shown, names, strict=True) if (home := home_of(name))
    )
    kinds = _kinds(measures[0]) if answers else []
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": wording.number, "text": _text}
    text = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8")).render(
        names=shown,
        measures=measures,
        lead=lead,
        curves=[(name, curve) for name, curve in curves if curve],
        confusions=_confusions(measures, rows, answers) if answers else {},
        rows=rows,
        answers=answers,
        kinds=kinds,
        totals=[Counter(own) for own in kinds],
        listed=_listed(measures[0], kinds) if answers else [],
        wording=wording,
        charts=charts,
        zip=zip,
    )
    path.write_text(text, "utf-8", "backslashreplace")


def _text(text: str) -> str:
    text = console.visible(unicodedata.normalize("NFC", text).replace("\r\n", "\n"))
    if len(text) <= MOST_CHARACTERS:
        return text
    half = MOST_CHARACTERS // 2
    return f"{text[:half]} [{len(text) - 2 * half:,} characters are not shown] {text[-half:]}"


def _confusions(
    measures: list[Measure], rows: list[Request], answers: list[list[Answer]]
) -> dict[str, list[Matrix]]:
    """Each model's matrix, by JSON field. Whole answers that are labels have the empty name."""
    if any(row.alternatives for row in rows):
        return {}
    fields = [measure.field for measure in measures if measure.field]
    if not fields:
        references = [row.reference for row in rows]
        labels = scores.labels_among(references)
        said = ([answer.final for answer in own] for own in answers)
        return {"": [_matrix(labels, references, own, scores.normal) for own in said]} if labels else {}
    found = {}
    for field in fields:
        references = [_value_of(field, row.reference) for row in rows]
        if scores.labels_among(references) and 1 < len(set(references)) <= MOST_VALUES:
            said = ([_value_of(field, answer.final) for answer in own] for own in answers)
            found[field] = [_matrix(sorted(set(references)), references, own, str) for own in said]
    return found


def _value_of(field: str, text: str) -> str:
    fields = scores.fields_of(text)
    return fields.get(field, "(absent)") if fields else "(no object)"


def _matrix(labels: list[str], references: list[str], said: list[str], key: Callable[[str], str]) -> Matrix:
    """`key` makes equal what the score takes as equal."""
    known = {key(label): label for label in labels}
    truths = [known[key(reference)] for reference in references]
    given = [known.get(key(answer), OTHER) for answer in said]
    columns = [*labels, OTHER] if OTHER in given else labels
    return Matrix(labels, columns, Counter(zip(truths, given, strict=True)), Counter(truths))


def _gains(measure: Measure) -> np.ndarray:
    """[contenders, rows], as the table counts them."""
    gains = (measure.by_row[1:] - measure.by_row[0]).round(9)
    return -gains if measure.lower_is_better else gains


def _kinds(measure: Measure) -> list[list[str]]:
    gains = _gains(measure)
    return np.select([gains > 0, gains < 0, gains == 0], ["won", "lost", "same"], "unscored").tolist()


def _listed(measure: Measure, kinds: list[list[str]]) -> list[int]:
    """The rows that are in any list, the largest changes first."""
    sizes, listed = np.abs(np.nan_to_num(_gains(measure))), set[int]()
    for own_sizes, own_kinds in zip(sizes, kinds, strict=True):
        counts = Counter[str]()
        for row in np.argsort(-own_sizes, kind="stable").tolist():
            counts[own_kinds[row]] += 1
            if counts[own_kinds[row]] <= MOST_ROWS:
                listed.add(row)
    return [row for row in np.argsort(-sizes.max(0), kind="stable").tolist() if row in listed]

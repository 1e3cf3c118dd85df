"""Write the comparison as one self-contained HTML page. The page's template escapes every text."""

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

MOST_ROWS = 1000  # rows that are listed for each model and outcome: won, lost, the same, or not scored
MOST_CHARACTERS = 4000  # the middle of a longer text is not shown
MOST_VALUES = 12  # a JSON field with more distinct values gets no confusion matrix
OTHER = "(other)"


class Matrix(NamedTuple):
    """A confusion matrix."""

    labels: list[str]  # the labels of the references
    given: list[str]  # the labels of the answers: the same, and perhaps OTHER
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
    if len(set(shown)) < len(shown):  # shortening has made two names equal
        shown = [f"{at}. {name}" for at, name in enumerate(shown, 1)]
    curves = []
    for shown_name, name in zip(shown, names, strict=True):
        home = home_of(name)
        curve = charts.losses(home) if home else None
        if curve:
            curves.append((shown_name, curve))
    kinds = _kinds(measures[0]) if answers else []
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": wording.number, "text": _text}
    text = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8")).render(
        names=shown,
        measures=measures,
        lead=lead,
        curves=curves,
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
    """Each model's confusion matrix, by JSON field. If whole answers are labels, the field's name is ""."""
    if any(row.alternatives for row in rows):
        return {}
    fields = [measure.field for measure in measures if measure.field]
    if not fields:
        references = [row.reference for row in rows]
        labels = scores.labels_among(references)
        if not labels:
            return {}
        said = ([answer.final for answer in own] for own in answers)
        return {"": [_matrix(labels, references, own, scores.normal) for own in said]}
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
    """Count answers by their references. `key` normalises a text as the score does before it compares."""
    known = {key(label): label for label in labels}
    truths = [known[key(reference)] for reference in references]
    given = [known.get(key(answer), OTHER) for answer in said]
    columns = [*labels, OTHER] if OTHER in given else labels
    return Matrix(labels, columns, Counter(zip(truths, given, strict=True)), Counter(truths))


def _gains(measure: Measure) -> np.ndarray:
    """How much better each contender scores on each row: [contenders, rows], rounded as for won and lost."""
    gains = (measure.by_row[1:] - measure.by_row[0]).round(9)
    return -gains if measure.lower_is_better else gains


def _kinds(measure: Measure) -> list[list[str]]:
    """For each contender and row: "won", "lost", "same" or "unscored"."""
    gains = _gains(measure)
    return np.select([gains > 0, gains < 0, gains == 0], ["won", "lost", "same"], "unscored").tolist()


def _listed(measure: Measure, kinds: list[list[str]]) -> list[int]:
    """The numbers of the rows that the page lists for any contender, the largest changes first."""
    sizes = np.abs(np.nan_to_num(_gains(measure)))
    listed: set[int] = set()
    for own_sizes, own_kinds in zip(sizes, kinds, strict=True):
        counts = Counter[str]()
        for row in np.argsort(-own_sizes, kind="stable").tolist():
            counts[own_kinds[row]] += 1
            if counts[own_kinds[row]] <= MOST_ROWS:
                listed.add(row)
    return [row for row in np.argsort(-sizes.max(0), kind="stable").tolist() if row in listed]

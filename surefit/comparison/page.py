"""The comparison as one HTML page, which loads nothing else. Its template escapes every text."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from surefit.base import console
from surefit.comparison.intervals import Difference, Measure, Score
from surefit.data.requests import Answer, Request
from surefit.output.card import shortened
from surefit.output.folder import home_of
from surefit.output.monitor import read_metrics
from surefit.scores import labels_among, normal

MOST_ROWS, MOST_CHARACTERS, MOST_POINTS = 500, 4000, 200  # of each kind of row; of a text; of a curve
OTHER = "(no label)"


def number(value: float, measure: Measure, signed: bool = False) -> str:
    """With one decimal on a scale of 100, and three on a smaller one."""
    is_small = measure.lower_is_better or max(abs(score.high) for score in measure.scores) < 2
    return f"{value:{'+' if signed else ''}.{3 if is_small else 1}f}"


def with_interval(each: Score | Difference, measure: Measure, signed: bool = False) -> str:
    value, low, high = (number(end, measure, signed) for end in (each.value, each.low, each.high))
    return f"{value} ({low} to {high})"


def verdict(name: str, first: str, measure: Measure, difference: Difference) -> str:
    change = with_interval(difference, measure, signed=True)
    figures = f"{measure.name} {change} on {console.counted(measure.rows, 'row')}"
    if difference.verdict != "unclear":
        return f"{name} is {difference.verdict} than {first}: {figures}"
    told = f"{name} and {first} are too close to call: {figures}"
    if difference.rows_needed:
        return f"{told}; if the difference is real, about {difference.rows_needed:,} rows would decide"
    return told + "; they score the same on every row" * (not difference.won + difference.lost)


def write(
    path: Path, names: list[str], measures: list[Measure], rows: list[Request], answers: list[list[Answer]]
) -> None:
    """`answers` has a list for each model, or none if no answers were scored."""
    shown, first = list(map(shortened, names)), measures[0]
    shown = shown if len(set(shown)) == len(shown) else [f"{at}. {name}" for at, name in enumerate(shown, 1)]
    against = zip(shown[1:], first.differences, strict=True)
    labels = labels_among(rows) if answers else []
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": number, "text": _text}
    text = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8")).render(
        names=shown,
        verdicts=[(each.verdict, verdict(name, shown[0], first, each)) for name, each in against],
        measures=measures,
        curves=[(own, curve) for own, name in zip(shown, names, strict=True) if (curve := _curve(name))],
        labels=labels,
        confusions=[_confusion(labels, rows, own) for own in answers] if labels else [],
        other=OTHER,
        rows=rows,
        answers=answers,
        listed=_won_and_lost(first) if answers else [],
        zip=zip,
    )
    path.write_text(text, "utf-8", "backslashreplace")


def _text(text: str) -> str:
    text = console.visible(text.replace("\r\n", "\n"))
    half = MOST_CHARACTERS // 2
    return text if len(text) <= MOST_CHARACTERS else f"{text[:half]} […] {text[-half:]}"


def _curve(name: str) -> dict[str, Any] | None:
    """The run's losses, as points within a square of 100."""
    home = home_of(name)
    logged = read_metrics(home) if home else []
    lines = {}
    for key in ("loss", "eval_loss"):
        if points := [
            (row["step"], row[key]) for row in logged if "step" in row and row.get(key) is not None
        ]:
            lines[key] = [part.mean(0) for part in np.array_split(points, min(MOST_POINTS, len(points)))]
    if not lines:
        return None
    steps, top = np.concatenate(list(lines.values())).max(0).clip(min=1e-9)
    drawn = {key: [(100 * x / steps, 100 - 100 * y / top) for x, y in own] for key, own in lines.items()}
    return {"steps": math.ceil(steps), "top": top, "lines": drawn}


def _confusion(labels: list[str], rows: list[Request], answers: list[Answer]) -> Counter:
    """By the reference's label and the answer's."""
    known = {normal(label): label for label in labels}
    pairs = zip(rows, answers, strict=True)
    return Counter(
        (known[normal(row.reference)], known.get(normal(each.final), OTHER)) for row, each in pairs
    )


def _won_and_lost(measure: Measure) -> list[tuple[int, list[str]]]:
    """Rows' numbers, the largest changes first, each with what it is for the other models."""
    gains = np.nan_to_num(measure.by_row[1:] - measure.by_row[0]).round(9) * (
        -1 if measure.lower_is_better else 1
    )
    listed, counts = [], Counter[str]()
    for row in np.argsort(-np.abs(gains).max(0), kind="stable").tolist():
        kinds = ["won" if gain > 0 else "lost" if gain < 0 else "same" for gain in gains[:, row]]
        counts.update(set(kinds))
        if min(counts[kind] for kind in kinds) <= MOST_ROWS:
            listed.append((row, kinds))
    return listed

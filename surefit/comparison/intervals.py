"""Scores with their 95 % intervals, and paired differences with their verdicts.

Each score is computed again on many random halves of the rows, the same halves for every model (Hartigan's
subsampling). The spread is the bootstrap's. But a difference's interval excludes 0 exactly when the paired
permutation test is significant, so a verdict holds on few rows too, and never contradicts its interval.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from surefit.base.errors import UserError
from surefit.scores import Scorer, ratio

HALVES = 10_000
RISK = 0.05  # the chance of any wrong verdict for one score, over all contenders
POWER = 0.8  # the chance that the advised number of rows is enough for a verdict


class Score(NamedTuple):
    value: float
    low: float
    high: float


class Difference(NamedTuple):
    value: float
    low: float
    high: float
    verdict: str  # better, worse or unclear
    won: int  # the rows on which the contender scores better than the first model
    lost: int
    rows_needed: int | None  # to settle an unclear verdict, if the difference is as large as it seems


class Measure(NamedTuple):
    """One metric's results for all the models."""

    name: str
    lower_is_better: bool
    rows: int
    scores: list[Score]
    differences: list[Difference]  # of each other model, against the first
    by_row: np.ndarray  # [models, rows]; NaN where a row does not count
    field: str | None = None  # the field of JSON answers, if only that field is scored


class Lead(NamedTuple):
    best: int  # an index into the models
    second: int
    measure: Measure  # of only these two, with the second as the baseline


def measure(scorer: Scorer, numbers: np.ndarray, halves: int = HALVES, shared_by: int = 1) -> Measure:
    """Score each model, and compare each of the others with the first.

    `numbers` is [models, rows, numbers], from `scorer.of_rows`. The risk of a wrong verdict is divided among
    `shared_by` measures.
    """
    if scorer.of_sums is ratio:  # a row that does not count for one model counts for none
        numbers = numbers * (numbers[..., 1:] > 0).all(0)
    by_row = scorer.of_sums(numbers)
    counted = ~np.isnan(by_row[0])
    rows = int(counted.sum())
    sign = -1 if scorer.lower_is_better else 1
    if not rows:
        raise UserError(f"{scorer.name} gave no row a number for every model", "choose another --metric")
    values = scorer.of_sums(numbers.sum(1))
    sums = _sums_of_halves(numbers[:, counted], halves)
    drawn = np.where(sums.any(-1), scorer.of_sums(sums), np.nan)  # an empty half has no score

    scores = []
    for value, own, of_rows in zip(values, drawn, by_row[:, counted], strict=True):
        if scorer.of_sums is ratio and np.isin(of_rows, (0, scorer.top)).all():
            ends = scorer.top * wilson(value / scorer.top, rows)
        else:
            ends = np.nanquantile(own, [RISK / 2, 1 - RISK / 2])
        scores.append(Score(float(value), *ends.tolist()))

    differences = []
    tail = RISK / 2 / max(1, len(values) - 1) / shared_by  # Bonferroni's correction
    for value, own, of_rows in zip(values[1:] - values[0], drawn[1:], by_row[1:], strict=True):
        gaps = np.nan_to_num(own - drawn[0]).round(9)  # an empty half shows no difference
        # Take the quantiles two standard errors further out, so that a lucky draw of halves gives no verdict.
        beyond = max(0, int(tail * halves - 2 * math.sqrt(tail * halves)))
        low, high = np.sort(gaps)[[beyond, -1 - beyond]].tolist()
        if low <= 0 <= high:
            verdict = "unclear"
        elif sign * low > 0:
            verdict = "better"
        else:
            verdict = "worse"
        gains = (sign * (of_rows - by_row[0])).round(9)
        needed = _rows_needed(rows, value, gaps.std(), tail) if verdict == "unclear" else None
        won, lost = int((gains > 0).sum()), int((gains < 0).sum())
        differences.append(Difference(float(value), low, high, verdict, won, lost, needed))
    return Measure(scorer.name, scorer.lower_is_better, rows, scores, differences, by_row, scorer.field)


def lead(scorer: Scorer, numbers: np.ndarray, of_all: Measure) -> Lead:
    """Which model is best, and whether it beats the next one, by the same test as the other verdicts."""
    sign = 1 if scorer.lower_is_better else -1
    best, second, *_ = sorted(range(len(numbers)), key=lambda at: sign * of_all.scores[at].value)
    is_counted = ~np.isnan(of_all.by_row[0])
    counted = numbers[[second, best]] * is_counted[:, None]  # zeroes the rows that `of_all` did not count
    return Lead(best, second, measure(scorer, counted, shared_by=len(numbers) - 1))


def _sums_of_halves(numbers: np.ndarray, halves: int) -> np.ndarray:
    """Sum the numbers over random halves of the rows, giving [models, halves, numbers].

    The halves are drawn a few at a time, so that memory stays small.
    """
    random = np.random.default_rng(0)
    rows = numbers.shape[1]
    step = max(1, 2**22 // rows)
    sums = []
    for start in range(0, halves, step):
        size = min(step, halves - start)
        sums.append(random.integers(2, size=(size, rows), dtype=bool) @ numbers)
    return np.concatenate(sums, 1)


def wilson(share: float, rows: int) -> np.ndarray:
    """The Wilson interval of a share of the rows. Subsampling would give 20 right out of 20 no width."""
    pull = NormalDist().inv_cdf(RISK / 2) ** 2 / rows
    centre = share + pull / 2
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return (np.array([centre - reach, centre + reach]) / (1 + pull)).round(12).clip(0, 1)


def _rows_needed(rows: int, difference: float, error: float, tail: float) -> int | None:
    """About how many rows would show a difference of this size, rounded to two significant digits."""
    if abs(difference) < 1e-9:
        return None
    distance = NormalDist().inv_cdf(1 - tail) + NormalDist().inv_cdf(POWER)
    needed = max(2 * rows, 10, rows * (distance * error / difference) ** 2)
    return int(float(f"{needed:.2g}"))

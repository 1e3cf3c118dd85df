"""What a run must remember across a resume: its evaluations, and the numbers that are not yet logged."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from surefit.base.commands import how_to_run
from surefit.base.errors import Finding
from surefit.options import Criterion, criterion_of

WELL_ABOVE = 0.03  # as a share of the lowest held-out loss; a run that has levelled off wanders less
BY_LOSS = Criterion("loss", 1)


class History:
    """`validation` identifies the held-out data. Saved evaluations on other data are dropped."""

    def __init__(
        self,
        saved: Mapping[str, Any] | None = None,
        validation: str | None = None,
        criterion: Criterion = BY_LOSS,
    ) -> None:
        saved = saved or {}
        self.validation = validation
        self.criterion = criterion
        self.is_comparable = saved.get("validation", validation) == validation
        self.held_out: dict[int, float] = {}
        self.numbers: dict[int, dict[str, float]] = {}  # what else was logged at each evaluated step
        if self.is_comparable:
            for step, loss in saved.get("held_out", ()):
                self.note_evaluation(step, loss, saved.get("numbers", {}).get(str(step), {}))
        # By step, the scores of each part of the held-out rows, which sweep.py compares.
        self.parts: dict[str, dict[str, list[float]]] = saved.get("parts", {})
        self._unlogged: dict[str, list[float]] = saved.get("unlogged", {})  # each number's sum and count

    def as_saved(self) -> dict[str, Any]:
        held_out = [[step, loss if math.isfinite(loss) else None] for step, loss in self.held_out.items()]
        return {
            "held_out": held_out,
            "numbers": self.numbers,
            "parts": self.parts,
            "validation": self.validation,
            "unlogged": self._unlogged,
        }

    def note_step(self, numbers: Mapping[str, float]) -> None:
        for name, value in numbers.items():
            if math.isfinite(value):
                total, count = self._unlogged.get(name, (0.0, 0))
                self._unlogged[name] = [total + value, count + 1]

    def take_means(self) -> dict[str, float]:
        """Each number's mean over the steps since the last call."""
        sums, self._unlogged = self._unlogged, {}
        return {name: total / count for name, (total, count) in sums.items()}

    def note_evaluation(
        self, step: int, loss: float | None, numbers: Mapping[str, Any] | None = None
    ) -> None:
        self.held_out[step] = loss if loss is not None and math.isfinite(loss) else math.inf
        self.numbers[step] = {
            name: value
            for name, value in (numbers or {}).items()
            if value is not None and math.isfinite(value)
        }

    def series(self, name: str) -> dict[int, float]:
        """A logged number, by step. If both `eval_NAME` and `NAME` were logged, this is `eval_NAME`."""
        if name in ("loss", "perplexity"):  # both rank the steps in the same order
            return self.held_out
        key = f"eval_{name}" if any(f"eval_{name}" in own for own in self.numbers.values()) else name
        return {step: own[key] for step, own in self.numbers.items() if key in own}

    @property
    def ranking(self) -> list[int]:
        """Evaluated steps, best first. As in transformers, the starting model does not compete."""
        values = self.series(self.criterion.name)
        sign = self.criterion.sign
        trained = [step for step in values if step != 0]
        return sorted(trained, key=lambda step: (sign * values[step], self.held_out[step], step))

    @property
    def best(self) -> int | None:
        return next(iter(self.ranking), None)

    @property
    def evaluations_since_best(self) -> int:
        return sum(step > self.best for step in self.held_out) if self.best else 0

    def far_better_than(self, step: int) -> int | None:
        """The step with the lowest held-out loss, if the loss at `step` is well above that."""
        if step not in self.held_out:
            return None
        lowest = min(self.held_out, key=self.held_out.__getitem__)
        rise = self.held_out[step] - self.held_out[lowest]
        return lowest if rise > WELL_ABOVE * abs(self.held_out[lowest]) else None


def described(name: str) -> str:
    return "held-out loss" if name in ("loss", "perplexity") else name


def no_gain(history: History, step: int, metrics: Sequence[str]) -> Finding | None:
    """Warn if the model of this step is no better than at the run's first evaluation.

    The measure is the number that chooses the best step, or else the first --metric, or else the loss.
    """
    criteria = [*map(criterion_of, metrics[:1]), BY_LOSS]
    if history.criterion != BY_LOSS:
        criteria.insert(0, history.criterion)
    first = min(history.held_out, default=step)
    for name, sign in criteria:
        values = history.series(name)
        # A score that was first measured after a resume says nothing of the steps before that.
        if step in values and first in values and first < step:
            if sign * round(values[step], 4) < sign * round(values[first], 4):
                return None
            message = (
                f"{described(name)} was {values[first]:.4g} at step {first:,}, and is {values[step]:.4g}"
            )
            sweep = f"{how_to_run('sweep.py')} SCRIPT FLAGS"
            fix = f"find a better rate with {sweep}; if it hardly moved, train longer"
            return Finding("no-gain", "warning", f"the run did not help: {message} at step {step:,}", fix)
    return None

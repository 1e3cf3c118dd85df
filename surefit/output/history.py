"""What a run must remember across a resume: its evaluations, and the numbers that are not yet logged."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from surefit.base.commands import how_to_run
from surefit.base.errors import Finding
from surefit.options import Criterion, criterion_of

WELL_ABOVE = 0.03  # of the lowest held-out loss; a run that has levelled off wanders less
BY_LOSS = Criterion("loss", 1)


class History:
    """`validation` names the held-out data. Evaluations on other data are dropped."""

    def __init__(
        self,
        saved: Mapping[str, Any] | None = None,
        validation: str | None = None,
        criterion: Criterion = BY_LOSS,
    ) -> None:
        saved, self.validation, self.criterion = saved or {}, validation, criterion
        self.is_comparable = saved.get("validation", validation) == validation
        self.held_out: dict[int, float] = {}
        self.numbers: dict[int, dict[str, float]] = {}  # what else was logged at each evaluated step
        for step, loss in saved.get("held_out", ()) if self.is_comparable else ():
            self.note_evaluation(step, loss, saved.get("numbers", {}).get(str(step), {}))
        self.parts: dict[str, dict[str, list[float]]] = saved.get("parts", {})  # for sweep.py, by step
        self._unlogged: dict[str, list[float]] = saved.get("unlogged", {})  # each one's sum and count

    def as_saved(self) -> dict[str, Any]:
        held_out = [[step, loss if math.isfinite(loss) else None] for step, loss in self.held_out.items()]
        saved = {"held_out": held_out, "numbers": self.numbers, "parts": self.parts}
        return saved | {"validation": self.validation, "unlogged": self._unlogged}

    def note_step(self, numbers: Mapping[str, float]) -> None:
        for name, value in numbers.items():
            if math.isfinite(value):
                total, count = self._unlogged.get(name, (0.0, 0))
                self._unlogged[name] = [total + value, count + 1]

    def take_means(self) -> dict[str, float]:
        """Of the steps since the last call."""
        sums, self._unlogged = self._unlogged, {}
        return {name: total / count for name, (total, count) in sums.items()}

    def note_evaluation(
        self, step: int, loss: float | None, numbers: Mapping[str, Any] | None = None
    ) -> None:
        self.held_out[step] = loss if loss is not None and math.isfinite(loss) else math.inf
        finite = ((name, x) for name, x in (numbers or {}).items() if x is not None and math.isfinite(x))
        self.numbers[step] = dict(finite)

    def series(self, name: str) -> dict[int, float]:
        """A logged number, by step. If both `eval_NAME` and `NAME` were logged, this is `eval_NAME`."""
        if name in ("loss", "perplexity"):  # they rank alike
            return self.held_out
        key = f"eval_{name}" if any(f"eval_{name}" in own for own in self.numbers.values()) else name
        return {step: own[key] for step, own in self.numbers.items() if key in own}

    @property
    def ranking(self) -> list[int]:
        """Evaluated steps, best first. As in transformers, the starting model does not compete."""
        values, sign = self.series(self.criterion.name), self.criterion.sign
        return sorted(filter(None, values), key=lambda step: (sign * values[step], self.held_out[step], step))

    @property
    def best(self) -> int | None:
        return next(iter(self.ranking), None)

    @property
    def evaluations_since_best(self) -> int:
        return sum(step > self.best for step in self.held_out) if self.best else 0

    def far_better_than(self, step: int) -> int | None:
        """The step of the lowest held-out loss, if this one's is well above it."""
        if step not in self.held_out:
            return None
        lowest = min(self.held_out, key=self.held_out.__getitem__)
        rise = self.held_out[step] - self.held_out[lowest]
        return lowest if rise > WELL_ABOVE * abs(self.held_out[lowest]) else None


def described(name: str) -> str:
    return "held-out loss" if name in ("loss", "perplexity") else name


def no_gain(history: History, step: int, metrics: Sequence[str]) -> Finding | None:
    """Judge by the number that chooses the best step; or else by the first --metric; or else by the loss."""
    own = [history.criterion] * (history.criterion != BY_LOSS)
    for name, sign in (*own, *map(criterion_of, metrics[:1]), BY_LOSS):
        values = history.series(name)
        # A score that a resume added says nothing of the steps before it.
        if step in values and (first := min(history.held_out)) in values and first < step:
            if sign * round(values[step], 4) < sign * round(values[first], 4):
                return None
            message = (
                f"{described(name)} was {values[first]:.4g} at step {first:,}, and is {values[step]:.4g}"
            )
            sweep = f"{how_to_run('sweep.py')} SCRIPT FLAGS"
            fix = f"find a better rate with {sweep}; if it hardly moved, train longer"
            return Finding("no-gain", "warning", f"the run did not help: {message} at step {step:,}", fix)
    return None

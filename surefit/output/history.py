"""The losses that a run must remember across a resume: held-out ones, and those not yet logged."""

import math
from collections.abc import Mapping
from typing import Any

WELL_ABOVE = 1.03  # of the lowest held-out loss; a run that has levelled off wanders less


class History:
    """`validation` names the held-out data. Losses that were measured on other data are dropped."""

    def __init__(self, saved: Mapping[str, Any] | None = None, validation: str | None = None) -> None:
        saved, self.validation = saved or {}, validation
        self.is_comparable = saved.get("validation", validation) == validation
        self.held_out: dict[int, float] = {}
        for step, loss in saved.get("held_out", ()) if self.is_comparable else ():
            self.note_evaluation(step, loss)
        self._unlogged: dict[str, list[float]] = saved.get("unlogged", {})  # each loss's sum and count

    def as_saved(self) -> dict[str, Any]:
        held_out = [[step, loss if math.isfinite(loss) else None] for step, loss in self.held_out.items()]
        return {"held_out": held_out, "validation": self.validation, "unlogged": self._unlogged}

    def note_step(self, losses: Mapping[str, float]) -> None:
        for name, loss in losses.items():
            total, count = self._unlogged.get(name, (0.0, 0))
            self._unlogged[name] = [total + loss, count + 1]

    def take_means(self) -> dict[str, float]:
        """Of the steps since the last call."""
        sums, self._unlogged = self._unlogged, {}
        return {name: total / count for name, (total, count) in sums.items()}

    def note_evaluation(self, step: int, loss: float | None) -> None:
        self.held_out[step] = loss if loss is not None and math.isfinite(loss) else math.inf

    @property
    def ranking(self) -> list[int]:
        """Evaluated steps, best first. As in transformers, the starting model does not compete."""
        return sorted((step for step in self.held_out if step), key=lambda step: (self.held_out[step], step))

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
        return lowest if self.held_out[step] > WELL_ABOVE * self.held_out[lowest] else None

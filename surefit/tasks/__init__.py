"""What a task decides for itself. These are the rules of supervised tuning, which other tasks override.

The checks in the module of a task's `Rules` run too, each in place of any general one with the same id.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from surefit.base import console
from surefit.base.errors import Finding
from surefit.job import Job
from surefit.planning.cards import Card


class Rules:
    learns_by_cross_entropy = True  # and so has a perplexity, and a loss on its first rows that should fall
    rates = "supervised"  # its row in the table of default learning rates, in surefit/schedule.py
    more_logits = 0  # float32 chunks that its loss holds at its peak, beyond those of a cross-entropy

    def flags_for_a_tiny_model(self, model: Path, typed: dict[str, Any]) -> dict[str, Any]:
        """What the rehearsal and the self-test must add to the flags, or change in them."""
        return {}

    def flags_for_comparing(self, job: Job) -> dict[str, Any] | None:
        """The run's flags as the advice to use compare.py needs them, or None for no such advice."""
        return None if job.opts.task and job.opts.task.documents else job.opts.values()

    def stop_ids(self, job: Job) -> list[int]:
        """Tokens that the task teaches the model to stop with, beside those of the template."""
        return []

    def held_bytes(self, job: Job) -> float:
        """On each device, beside the model that trains."""
        return 0

    def sampler_bytes(self, job: Job) -> float:
        """The least that sampling needs, if a step samples."""
        return 0

    def seconds_beside_training(self, job: Job, card: Card) -> float:
        """For the whole run."""
        return 0


def without_dropout(job: Job) -> Iterable[Finding]:
    """For a task that compares the model's probabilities with others, which dropout would blur."""
    if job.opts.dropout:
        yield Finding("flags", "error", f"{job.opts.script} trains without dropout", "drop --dropout")
    if job.opts.lora_dropout:
        yield Finding("flags", "note", "the adapter's dropout is off, as it is in TRL for this task")


# Warnings about a run's course, from the numbers that it logs.


WINDOW = 10  # steps, since a single one is noisy


class Watch:
    """`judge` yields a message and its fix for each fault. A fault is told once, and known by its fix."""

    def __init__(self, job: Any, check: str, judge: Callable[["Watch"], Iterable[tuple[str, str]]]) -> None:
        self.job, self.check, self._judge = job, check, judge
        self.step, self.series, self._told = 0, dict[str, list[float]](), set[str]()

    def __call__(self, step: int, metrics: Mapping[str, Any]) -> bool:
        """Take a step's numbers, and return whether a fault was told."""
        self.step, count = step, len(self._told)
        for name, value in metrics.items():
            self.series.setdefault(name, []).extend([float(value)] * bool(np.isfinite(float(value))))
        if len(self.series["loss"]) >= WINDOW and self.job.ranks.first:
            for message, fix in self._judge(self):
                if fix not in self._told:
                    self._told.add(fix)
                    console.show_findings([Finding(self.check, "warning", f"by step {step}, {message}", fix)])
        return len(self._told) > count

    def first(self, name: str) -> float:
        return float(np.mean(self.series.get(name, [])[:WINDOW] or np.nan))

    def latest(self, name: str) -> float:
        return float(np.mean(self.series.get(name, [])[-WINDOW:] or np.nan))

    def trend(self, name: str) -> int:
        """1 if it has risen since the first steps by far more than its noise, -1 if it has fallen, else 0."""
        values, change = self.series.get(name, []), self.latest(name) - self.first(name)
        if len(values) < 2 * WINDOW:
            return 0
        noise = np.sqrt((np.var(values[:WINDOW]) + np.var(values[-WINDOW:])) / (WINDOW - 1))
        return int(np.sign(change)) if abs(change) > 4 * noise else 0

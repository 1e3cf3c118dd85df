"""The checks and estimates that depend on the task, and warnings about the course of a run.

`Rules` has those of supervised tuning, and each other task overrides what differs. The checks in the module
of a task's `Rules` run too, each in place of any general check with the same id.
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
    learns_by_cross_entropy = True  # if so, it has a perplexity, and its loss on the first rows should fall
    rates = "supervised"  # the task's row in the table of default learning rates, in surefit/schedule.py
    more_logits = 0  # how many more chunks of float32 logits its loss holds at once than cross-entropy does

    def flags_for_a_tiny_model(self, model: Path, typed: dict[str, Any]) -> dict[str, Any]:
        """What the rehearsal and the self-test must add to the flags, or change in them."""
        return {}

    def flags_for_comparing(self, job: Job) -> dict[str, Any] | None:
        """The flags from which to suggest a compare.py command, or None to suggest no such command."""
        if job.opts.task and job.opts.task.documents:
            return None
        return job.opts.values()

    def stop_ids(self, job: Job) -> list[int]:
        """Tokens that the task teaches the model to stop with, beside those of the template."""
        return []

    def held_bytes(self, job: Job) -> float:
        """The bytes that the task holds on each device, beside the model that trains."""
        return 0

    def sampler_bytes(self, job: Job) -> float:
        """The least memory that sampling needs, if a step samples."""
        return 0

    def seconds_beside_training(self, job: Job, card: Card) -> float:
        """The time that the whole run spends on other work, such as sampling or running a second model."""
        return 0


def without_dropout(job: Job) -> Iterable[Finding]:
    """Check that dropout is off: it would blur a comparison of the model's probabilities with others."""
    if job.opts.dropout:
        yield Finding("flags", "error", f"{job.opts.script} trains without dropout", "drop --dropout")
    if job.opts.lora_dropout:
        yield Finding("flags", "note", "the adapter's dropout is off, as it is in TRL for this task")


# Warnings about a run's course, from the numbers that it logs.


WINDOW = 10  # the steps that are averaged, since a single one is noisy


class Watch:
    """Follows the metrics of a run, and warns of each fault once.

    `judge` yields a message and a fix for each fault. The fix identifies the fault, as the message may vary.
    """

    def __init__(self, job: Any, check: str, judge: Callable[["Watch"], Iterable[tuple[str, str]]]) -> None:
        self.job = job
        self.check = check
        self._judge = judge
        self.step = 0
        self.series: dict[str, list[float]] = {}  # the finite values of each metric
        self._told: set[str] = set()

    def __call__(self, step: int, metrics: Mapping[str, Any]) -> bool:
        """Take a step's metrics, and return whether they led to a new warning."""
        self.step = step
        for name, value in metrics.items():
            values = self.series.setdefault(name, [])
            if np.isfinite(float(value)):
                values.append(float(value))
        has_warned = False
        if len(self.series["loss"]) >= WINDOW and self.job.ranks.first:
            for message, fix in self._judge(self):
                if fix not in self._told:
                    self._told.add(fix)
                    console.show_findings([Finding(self.check, "warning", f"by step {step}, {message}", fix)])
                    has_warned = True
        return has_warned

    def first(self, name: str) -> float:
        return float(np.mean(self.series.get(name, [])[:WINDOW] or np.nan))

    def latest(self, name: str) -> float:
        return float(np.mean(self.series.get(name, [])[-WINDOW:] or np.nan))

    def trend(self, name: str) -> int:
        """1 if a metric has risen since the first steps by far more than its noise, -1 if it fell, else 0."""
        values = self.series.get(name, [])
        if len(values) < 2 * WINDOW:
            return 0
        change = self.latest(name) - self.first(name)
        noise = np.sqrt((np.var(values[:WINDOW]) + np.var(values[-WINDOW:])) / (WINDOW - 1))
        return int(np.sign(change)) if abs(change) > 4 * noise else 0

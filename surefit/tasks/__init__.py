"""What a task decides for itself. These are the rules of supervised tuning, which other tasks override.

The checks in the module of a task's `Rules` run too, each in place of any general one with the same id.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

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

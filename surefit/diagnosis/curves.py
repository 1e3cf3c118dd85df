"""Find faults in a run's loss curves, from surefit's metrics.jsonl or transformers' trainer_state.json."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from surefit.base import storage
from surefit.base.errors import Finding, Skip
from surefit.diagnosis.subject import Subject
from surefit.options import criterion_in
from surefit.output import outcome
from surefit.output.history import History, no_gain
from surefit.output.monitor import read_metrics
from surefit.record import MANIFEST, Record, checkpoints

Rows = list[dict[str, Any]]


def read(subject: Subject) -> Rows:
    rows = read_metrics(subject.home)
    newest = [*checkpoints(subject.home).values()][-1:]
    for place in (Path(subject.name), *newest):
        theirs = storage.read_json(place / "trainer_state.json").get("log_history", [])
        if not rows:  # in trainer_state.json, null marks what was not measured
            rows = [{key: value for key, value in row.items() if value is not None} for row in theirs]
    checkpoint = Record.read(Path(subject.name, MANIFEST))
    last = checkpoint.step if checkpoint else math.inf
    return [
        row for row in rows if isinstance(row, dict) and type(row.get("step")) is int and row["step"] <= last
    ]


def _series(rows: Rows, key: str) -> dict[int, float]:
    """One logged number, by step. In metrics.jsonl, null stands for a value that is not finite."""
    own = (row for row in rows if isinstance(row.get(key, ""), int | float | None))
    return {row["step"]: math.nan if row[key] is None else row[key] for row in own}


def findings(subject: Subject, chance: float) -> Iterator[Finding]:
    """`chance` is the loss of guessing."""
    rows = read(subject)
    if not rows:
        raise Skip("the folder has no metrics.jsonl or trainer_state.json")
    losses = _series(rows, "loss")
    options = subject.options
    is_new = options.get("resize_embeddings") or not (subject.base or options.get("model_name_or_path"))
    if losses and not is_new and (first := losses[min(losses)]) > 0.8 * chance:
        message = (
            f"the run's first loss was {first:.1f}, and guessing gives {chance:.1f}: the base could not "
            "read it"
        )
        fix = "train again with the base's own tokenizer, no old token cache, and labels equal to input_ids"
        yield Finding("loss-curve", "warning", message, fix)
    yield from _collapse(rows, losses)
    yield from _spikes(losses)
    if not options.get("metric"):  # a score may keep rising after the loss has begun to rise
        yield from _turn(_series(rows, "eval_loss"), subject)
    history = _history(rows, subject)
    exported = history.best if _is_best_step(subject) else max(history.held_out, default=None)
    # Another trainer's first evaluation may come after the run has made its gain.
    if 0 in history.held_out and exported:
        finding = no_gain(history, exported, options.get("metric", ()))
        if finding:
            yield finding
    is_last = exported == max(history.held_out, default=None) and not _is_checkpoint(subject)
    if is_last and _is_supervised(rows, subject):
        # The number of passes over the data is 0 if it is not known.
        passes = subject.record.passes if subject.record else max(_series(rows, "epoch").values(), default=0)
        yield from outcome.undertraining(losses, history, passes, subject.record, subject.home)


def _is_checkpoint(subject: Subject) -> bool:
    return Path(subject.name).name.startswith("checkpoint-")


def _is_supervised(rows: Rows, subject: Subject) -> bool:
    has_rewards = any(name.startswith("reward") for row in rows for name in row)
    return not (has_rewards or subject.options.get("teacher_model_name_or_path"))


def _is_best_step(subject: Subject) -> bool:
    """Whether the model is the export of a run that kept its best step."""
    state = storage.read_json(Path(subject.name, "trainer_state.json"))
    keeps_best = state.get("best_model_checkpoint") or subject.options.get("load_best_model_at_end")
    return bool(keeps_best) and not _is_checkpoint(subject)


def _history(rows: Rows, subject: Subject) -> History:
    history = History(criterion=criterion_in(subject.options))
    by_step: dict[int, dict[str, Any]] = {}
    for row in rows:
        numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}
        by_step.setdefault(row["step"], {}).update(numbers)
    for step, loss in _series(rows, "eval_loss").items():
        history.note_evaluation(step, loss, by_step[step])
    return history


def _collapse(rows: Rows, losses: dict[int, float]) -> Iterator[Finding]:
    """Find a float16 loss scale that collapsed, or a loss that stopped being finite.

    transformers does not log the loss scale, but it does log the norm of a gradient that overflowed.
    """
    scales = _series(rows, "loss_scale")
    norms = _series(rows, "grad_norm")
    last = sorted(norms)[-max(3, len(norms) // 10) :]
    sum_of_last_losses = sum(losses[step] for step in sorted(losses)[-3:])
    fix = "use bfloat16 in place of float16, or a lower rate"
    if low := [step for step, scale in scales.items() if scale <= 1 < max(scales.values())]:
        message = f"the loss scale collapsed to {scales[low[0]]:g} at step {low[0]:,}"
    elif len(last) > 2 and not any(math.isfinite(norms[step]) for step in last):
        last_finite = max([0, *(step for step in norms if math.isfinite(norms[step]))])
        since = min(step for step in norms if step > last_finite)
        message = f"every logged gradient overflowed from step {since:,} on, as when the loss scale collapses"
    elif len(losses) > 3 and losses[min(losses)] > 0 and sum_of_last_losses == 0:
        since = max(step for step, loss in losses.items() if loss)
        message = (
            f"after step {since:,} the loss is exactly 0, which is how transformers logs one that is NaN"
        )
    elif broken := [step for step, loss in losses.items() if not math.isfinite(loss)]:
        message = f"the loss was not finite at step {broken[0]:,}"
    else:
        return
    yield Finding("loss-curve", "warning", message, fix)


def _spikes(losses: dict[int, float]) -> Iterator[Finding]:
    steps = sorted(step for step in losses if math.isfinite(losses[step]))
    values = np.array([losses[step] for step in steps])
    for at in range(3, len(values)):
        before = values[max(0, at - 20) : at]
        usual = float(np.median(before))
        if values[at] > max(usual + 2, 1.5 * before.max()):
            has_recovered = np.median(values[-max(1, (len(values) - at) // 4) :]) < 1.1 * usual
            ending = "recovered" if has_recovered else f"ended at {values[-1]:.1f}"
            message = (
                f"the loss spiked from {usual:.1f} to {values[at]:.1f} at step {steps[at]:,}, and {ending}"
            )
            fix = "lower the rate, warm it up, and clip gradients; or look at that step's rows"
            yield Finding("loss-curve", "note" if has_recovered else "warning", message, fix)
            return


def _turn(held_out: dict[int, float], subject: Subject) -> Iterator[Finding]:
    """Find a held-out loss that ended well above its lowest value."""
    if not held_out:
        return
    last = max(held_out)
    best = History({"held_out": list(held_out.items())}).far_better_than(last)
    if best is None:
        return
    message = (
        f"held-out loss turned upward: {held_out[best]:.2f} at step {best:,}, and {held_out[last]:.2f} at "
        f"step {last:,}"
    )
    if _is_best_step(subject):
        yield Finding("overfitted", "note", f"{message}; the run kept its best step")
    else:
        kept = checkpoints(subject.home).get(best)
        fix = f"use {kept}" if kept else "train again with --load_best_model_at_end"
        yield Finding("overfitted", "warning", message, fix)

"""Print the last lines of a run: whether the model changed, whether it stops, and whether it got better."""

import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from surefit.base import console, storage
from surefit.base.commands import how_to_run
from surefit.base.errors import Finding
from surefit.base.flags import as_arguments
from surefit.data.batches import MicroBatch, first_tokens
from surefit.data.files import ROW_FILES, suffix
from surefit.data.schema import IGNORED
from surefit.job import Job
from surefit.options import SCORES, criterion_in, criterion_of, judged_by
from surefit.output.history import BY_LOSS, History, no_gain
from surefit.output.monitor import read_metrics
from surefit.record import RUN, Record, checkpoints, with_tuples

IMPROBABLE = 0.1  # a model that gives its stop token a lower probability has not learned to stop
_FOR_COMPARING = (
    "encoding", "skip_bad_rows", "chat_template_kwargs", "load_in_4bit", "trust_remote_code",
    "max_new_tokens",
)  # fmt: skip


class InitialLoss(NamedTuple):
    """The loss on the first rows before training, to compare the trained model with."""

    summed_loss: Callable[[MicroBatch], float]  # the script's own loss function, which every rank must call
    batch: MicroBatch
    loss: float

    @staticmethod
    def take(job: Job, summed_loss: Callable[[MicroBatch], float]) -> "InitialLoss":
        batch = first_tokens(job.train, job.sequences(1), job.opts.per_device_train_batch_size)
        return InitialLoss(summed_loss, batch, summed_loss(batch) / batch.step_targets)


def _stop_chance(job: Job, look: InitialLoss) -> float | None:
    """The probability of a stop token where the batch has one as its label, as a geometric mean."""
    stops = job.template.stop_ids
    # An encoder-decoder's labels also say where its source ends, so they cannot be changed.
    if job.config.is_encoder_decoder or not (job.has_examples and np.isin(look.batch.labels, stops).any()):
        return None
    documents = [
        (ids, np.where(np.isin(labels, stops), labels, IGNORED)) for ids, labels in look.batch.documents()
    ]
    only_stops = MicroBatch.of(documents)
    return math.exp(-look.summed_loss(only_stops) / only_stops.step_targets)


def tell(job: Job, history: History, step: int, rounded_loss: float | None) -> None:
    """Report on the model of the exported step. Every rank calls this, since it runs the model."""
    summary = _describe(job, history, step)
    if not job.ranks.first:
        return
    if summary:
        if not job.config.is_encoder_decoder:
            summary += f"\nfor a closer look: {how_to_run('diagnose.py')} {shlex.quote(str(job.output_dir))}"
        console.say(summary)
    base = job.opts.adapter or job.opts.model_name_or_path
    flags = job.task_rules.flags_for_comparing(job)
    if base and flags:
        command = compare_command(base, str(job.output_dir), flags)
        console.say(f"to see whether it is better than its base: {command}")
    if rounded_loss is not None:
        _tell_of_rounding(job.export_dtype, history, step, rounded_loss)
    if finding := no_gain(history, step, job.opts.metric):
        console.show_findings([finding])
    if job.task_rules.learns_by_cross_entropy and step == job.steps:
        losses = {row["step"]: row["loss"] for row in read_metrics(job.output_dir) if "loss" in row}
        record = Record.read(job.output_dir / RUN)
        console.show_findings(undertraining(losses, history, max(job.passes), record, job.output_dir))
    # A score may keep rising after the loss has begun to rise, so only a run judged by its loss is warned.
    is_by_loss = history.criterion == BY_LOSS and not job.opts.metric
    if is_by_loss and (lowest := history.far_better_than(step)):
        then, now = history.held_out[lowest], history.held_out[step]
        message = f"held-out loss was {then:.4f} at step {lowest}, "
        message += f"and is {now:.4f} in the model of step {step}"
        if lowest in checkpoints(job.output_dir) and not job.opts.load_best_model_at_end:
            message += f"; the same command with --load_best_model_at_end exports checkpoint-{lowest}"
        else:
            message += "; that step has no checkpoint, which --load_best_model_at_end keeps in a new run"
        console.warn(message)


def compare_command(base: str, model: str, flags: Mapping[str, Any]) -> str:
    """The compare.py command for a run with these `flags`.

    compare.py leaves out the rows that were trained on, so it may be given the training file.
    """
    split_file = flags.get("train_file") if flags.get("validation_split_percentage") else None
    held_out = split_file if split_file and suffix(Path(split_file)) in ROW_FILES else "TEST_FILE"
    best = criterion_in(flags).name
    # The metric that chose the best step comes first.
    metrics = sorted(flags.get("metric", ()), key=lambda name: criterion_of(name).name != best)
    own = {name: flags[name] for name in _FOR_COMPARING if flags.get(name)} | {"metric": tuple(metrics)}
    if metrics and criterion_of(metrics[0]).name == best and flags.get("greater_is_better") is not None:
        own["greater_is_better"] = flags["greater_is_better"]
    words = [base, model, "--validation_file", flags.get("validation_file") or held_out, *as_arguments(own)]
    return f"{how_to_run('compare.py')} {shlex.join(words)}"


def _describe(job: Job, history: History, step: int) -> str:
    parts = []
    look = job.initial_loss
    if look and job.task_rules.learns_by_cross_entropy:
        loss = look.summed_loss(look.batch) / look.batch.step_targets
        if abs(loss - look.loss) < 1e-6:
            parts.append("the model has not changed")
        else:
            parts.append(f"the loss on its first rows went from {look.loss:.3f} to {loss:.3f}")
        chance = _stop_chance(job, look)
        if chance is not None:
            stops = "it stops" if chance >= IMPROBABLE else "it does not yet stop"
            parts.append(f"{stops} where their answers end (probability {chance:.2g})")
    first = min(history.held_out, default=step)
    if first < step and step in history.held_out:
        then, now = history.held_out[first], history.held_out[step]
        verb = "fell" if round(now, 3) < round(then, 3) else "did not fall, but went"
        parts.append(f"held-out loss {verb} from {then:.3f} to {now:.3f}")
    for name, _ in map(criterion_of, job.opts.metric):
        scores = history.series(name)
        if step in scores and first in scores and first < step:
            parts.append(f"{name} went from {scores[first]:.4g} to {scores[step]:.4g}")
        elif step in scores:
            parts.append(f"{name} is {scores[step]:.4g}")
    return "; ".join(parts)


def _tell_of_rounding(dtype: str, history: History, step: int, rounded: float) -> None:
    message = f"rounded to {dtype}, the export has a held-out loss of {rounded:.3f}"
    first = history.held_out.get(min(history.held_out, default=0), rounded)
    trained = history.held_out.get(step, rounded)
    if rounded - trained > max(0.01, 0.05 * (first - trained)):
        console.warn(f"{message}, and the run had {trained:.3f}: this model needs --torch_dtype float32")
    else:
        console.say(message)


# Judge from its log alone whether a supervised run ended too soon, or had too low a learning rate.


FEWEST_STEPS, FEWEST_LOGGED = 20, 6  # a shorter run is a trial, and has no curve to judge
FAST = 0.25  # a loss falls fast if it drops by this share from the middle third of a run to the last
HARDLY = 0.1  # a loss has hardly fallen if it drops by less than this share in two passes or more
LEARNED_LOSS, LEARNED_SCORE = 0.05, 95  # with a lower loss or a higher score, little is left to gain


def undertraining(
    losses: Mapping[int, float], history: History, passes: float, record: Record | None, home: Path
) -> list[Finding]:
    """`losses` are the training losses by step. `passes` over the rows is 0 if it is not known."""
    values = np.array(list(losses.values()), float)
    if len(values) < FEWEST_LOGGED or max(losses) < FEWEST_STEPS or not np.isfinite(values).all():
        return []
    step = max(losses)
    name, sign = judged_by(record.options if record else {})
    first, middle, last = (third.mean() for third in np.array_split(values, 3))
    has_top_score = name in SCORES and sign < 0 and history.series(name).get(step, 0) >= LEARNED_SCORE
    if last < LEARNED_LOSS or has_top_score:
        return []

    # From the second pass on, the loss also falls as rows are learned by heart, which is no improvement.
    if step in history.held_out:
        improves_on_new_rows = history.held_out[step] < (middle + last) / 2
    else:
        improves_on_new_rows = bool(passes) and _falls_fast(values[: round(len(values) / passes)])
    if _falls_fast(values) and improves_on_new_rows:
        message = (
            f"the model was still improving fast: the loss was {middle:.3g} in the middle third of the run, "
            f"and {last:.3g} in the last"
        )
    elif passes >= 2 and last > (1 - HARDLY) * max(first, values[0]):
        message = (
            f"the model has not learned its own training rows: after {passes:.3g} passes over them, "
            f"the loss is {last:.3g}, and it began at {values[0]:.3g}"
        )
    else:
        return []
    return [Finding("undertrained", "warning", message, _next_step(record, home))]


def _falls_fast(losses: Sequence[float] | np.ndarray) -> bool:
    """Whether the loss falls fast from the middle third to the last, and by more than the batches' noise."""
    if len(losses) < FEWEST_LOGGED:
        return False
    _, middle, last = np.array_split(losses, 3)
    noise = np.diff([*middle, *last]).std() / np.sqrt(len(last))  # the standard error of the fall
    return bool(middle.mean() - last.mean() > max(FAST * middle.mean(), 2 * noise))


def _next_step(record: Record | None, home: Path) -> str:
    if not (record and record.command):  # it may be another trainer's run
        return f"train longer, or find a better rate with {how_to_run('sweep.py')} SCRIPT FLAGS"
    script = record.command["script"]
    options = record.options
    flags = with_tuples(record.command["flags"])
    for name in ("resume_from_checkpoint", "overwrite_output_dir"):
        flags.pop(name, None)
    sweep = storage.read_json(home / "sweep" / "sweep.json")
    if sweep.get("winner") == record.wandb_id:  # a sweep has already chosen this run's rate
        length = "max_steps" if options["max_steps"] > 0 else "num_train_epochs"
        flags |= {length: 2 * options[length], "output_dir": f"{home}-longer"}
        program = ["python", script] if Path(script).is_absolute() else how_to_run(script).split()
        return f"train twice as long: {shlex.join(program + as_arguments(flags))}"
    if options["learning_rate"] < record.identity["defaults"]["learning_rate"]:
        flags.pop("learning_rate", None)  # the sweep then starts from the default
    flags["output_dir"] = f"{home}-swept"
    return f"find a better rate: {how_to_run('sweep.py')} {shlex.join([script, *as_arguments(flags)])}"

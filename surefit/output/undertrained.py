"""Whether a supervised run ended too soon, or at too low a rate. Its log is the only evidence."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from surefit.base import storage
from surefit.base.commands import how_to_run
from surefit.base.errors import Finding
from surefit.base.flags import as_arguments
from surefit.options import SCORES, judged_by
from surefit.output.history import History
from surefit.record import Record, with_tuples

FEWEST_STEPS, FEWEST_LOGGED = 20, 6  # a shorter run is a trial, and has no curve to judge
FAST = 0.25  # of the loss, from the middle third of a run to its last
HARDLY = 0.1  # of the first loss, in two passes or more
LEARNED_LOSS, LEARNED_SCORE = 0.05, 95  # beyond either, little is left to gain


def findings(
    losses: Mapping[int, float], history: History, passes: float, record: Record | None, home: Path
) -> list[Finding]:
    """`losses` are the training losses by step. `passes` over the rows is 0 if it is not known."""
    values = np.array(list(losses.values()), float)
    if len(values) < FEWEST_LOGGED or max(losses) < FEWEST_STEPS or not np.isfinite(values).all():
        return []
    step, (name, sign) = max(losses), judged_by(record.options if record else {})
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
    """From the middle third to the last, and by more than the batches differ from each other."""
    if len(losses) < FEWEST_LOGGED:
        return False
    _, middle, last = np.array_split(losses, 3)
    noise = np.diff([*middle, *last]).std() / np.sqrt(len(last))  # the standard error of the fall
    return bool(middle.mean() - last.mean() > max(FAST * middle.mean(), 2 * noise))


def _next_step(record: Record | None, home: Path) -> str:
    if not (record and record.command):  # it may be another trainer's run
        return f"train longer, or find a better rate with {how_to_run('sweep.py')} SCRIPT FLAGS"
    script, options = record.command["script"], record.options
    flags = with_tuples(record.command["flags"])
    for name in ("resume_from_checkpoint", "overwrite_output_dir"):
        flags.pop(name, None)
    sweep = storage.read_json(home / "sweep" / "sweep.json")
    if sweep.get("winner") == record.wandb_id and sweep.get("is_the_best_rate"):
        length = "max_steps" if options["max_steps"] > 0 else "num_train_epochs"
        flags |= {length: 2 * options[length], "output_dir": f"{home}-longer"}
        program = ["python", script] if Path(script).is_absolute() else how_to_run(script).split()
        return f"train twice as long: {shlex.join(program + as_arguments(flags))}"
    if options["learning_rate"] < record.identity["defaults"]["learning_rate"]:
        flags.pop("learning_rate", None)  # the sweep then starts from the default
    flags["output_dir"] = f"{home}-swept"
    return f"find a better rate: {how_to_run('sweep.py')} {shlex.join([script, *as_arguments(flags)])}"

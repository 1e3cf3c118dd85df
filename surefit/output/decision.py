"""Whether a run is new, resumes, is finished or is refused. Nothing here reads or changes a file."""

import shlex
from pathlib import Path
from typing import Literal

from surefit import releases
from surefit.base.errors import UserError
from surefit.output.identity import differences
from surefit.record import FORMAT, MANIFEST, Found, Record

# "resume" is from the folder's own checkpoints, and "branch" from --resume_from_checkpoint.
Decision = Literal["new", "resume", "branch", "finished"] | UserError
ELSEWHERE = "choose another --output_dir"
# These options change what a run exports, but not how it trains.
_ENDING = ("load_best_model_at_end", "early_stopping_patience", "merge_adapter", "criterion")


def refusal(message: str, fix: str) -> UserError:
    return UserError(message, fix, "output-dir")


def decide(wanted: Record, steps: int, found: Found) -> Decision:
    """`wanted` is the record that the run would write, and `steps` is its length."""
    opts, asked = wanted.opts, found.asked
    record = None if opts.overwrite_output_dir else found.record
    # The same command started the folder's run.
    is_rerun = (
        record
        and (not asked or record.resumed_from == str(asked))
        and not differences(record, wanted, "settings")
    )
    has_own_checkpoints = is_rerun and found.saved  # by then, the one that is asked for may have been pruned
    if asked and not has_own_checkpoints and (error := unusable(asked, found.asked_record, wanted, steps)):
        return error
    if record and found.has_progress and (error := _of_another_run(record, wanted, steps, found)):
        return error
    if str(opts.resume_from_checkpoint).lower() == "true" and not (record and found.saved):
        return refusal(f"--resume_from_checkpoint: {found.folder} has no checkpoint to keep", "drop the flag")
    if record and is_rerun and found.has_export and _has_same_ending(record, wanted, steps):
        return _of_another_script(record, wanted, found.folder) or "finished"
    if has_own_checkpoints:
        return "resume"
    return "branch" if asked else "new"


def unusable(path: Path, checkpoint: Record | None, wanted: Record, steps: int) -> UserError | None:
    """Why the run cannot resume from the checkpoint at `path`, if it cannot."""
    if not checkpoint:
        message = f"{path} is not a surefit checkpoint: it has no sound {MANIFEST}"
        return refusal(message, "name a checkpoint-N folder")
    if checkpoint.format > FORMAT:
        message = f"{path} has format {checkpoint.format}; this release reads {FORMAT}"
        return refusal(message, "upgrade surefit")
    if changed := differences(checkpoint, wanted, "fixed"):
        fix = "restore those, or start a new run from its weights with --model_name_or_path"
        return refusal(f"cannot resume from {path}: {'; '.join(changed)}", fix)
    if checkpoint.step > steps:
        return refusal(f"{path} is past the last step of this run, {steps}", "raise --max_steps")
    return None


def _has_same_ending(record: Record, wanted: Record, steps: int) -> bool:
    then, now = record.opts, wanted.opts
    return record.finished == steps and all(getattr(then, name) == getattr(now, name) for name in _ENDING)


def _of_another_run(record: Record, wanted: Record, steps: int, found: Found) -> UserError | None:
    folder, saved, asked = found.folder, found.saved, found.asked
    changed = differences(record, wanted, "fixed")
    reached = max([record.finished or 0, *saved])
    if reached > steps and not asked:
        changed.append(f"it reached step {reached}, and this one ends at {steps}")
    if record.finished and not (saved or asked or _has_same_ending(record, wanted, steps)):
        changed.append(f"it ended at step {reached} and kept no checkpoint to go on from")
    fix = f"restore those, {ELSEWHERE}, or pass --overwrite_output_dir to delete that run"
    if saved and not changed:
        newest = shlex.quote(str(saved[max(saved)]))
        fix += f"; to go on with the new settings, pass --resume_from_checkpoint {newest}"
    if not found.is_asked_own:
        changed += differences(record, wanted, "settings")
    return refusal(f"{folder} holds another run: {'; '.join(changed)}", fix) if changed else None


def _of_another_script(record: Record, wanted: Record, folder: Path) -> UserError | None:
    other = other_script(record, wanted)
    is_a_copy = Path(wanted.command["script"]).is_absolute()
    if not other or releases.is_an_upgrade(record.source or {}, wanted.source or {}, is_a_copy):
        return None
    fix = f"{ELSEWHERE}, or pass --overwrite_output_dir to delete it and train anew"
    return refusal(f"{folder} holds the finished result of {other}", fix)


def other_script(record: Record, wanted: Record) -> str | None:
    """The script that wrote this record, unless it is the one that is running."""
    for name, earlier in record.imported_code.items():
        if wanted.imported_code.get(name, earlier) != earlier:
            return f"code that used {name} as it was before a change"
    then, now = record.source, wanted.source
    if not (then and now) or then["hash"] == now["hash"]:
        return None
    if now["name"] == then["name"]:
        return f"{now['name']} as it was before a change"
    return f"another script, {then['name']}"

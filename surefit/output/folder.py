"""Decide what a run does with its output folder: which checkpoint it resumes from, and what it deletes."""

import os
import re
import shlex
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from filelock import BaseFileLock, FileLock, Timeout

from surefit import releases
from surefit.base import cluster, console, machine, storage
from surefit.base.errors import Finding, UserError
from surefit.job import Job
from surefit.output import description, ownership
from surefit.output.identity import differences, record_for, teachers_of
from surefit.record import FORMAT, MANIFEST, METRICS, RUN, Found, Record, checkpoints

# "resume" is from the folder's own checkpoints, and "branch" from --resume_from_checkpoint.
Decision = Literal["new", "resume", "branch", "finished"] | UserError
ELSEWHERE = "choose another --output_dir"
# These options change what a run exports, but not how it trains.
_ENDING = ("load_best_model_at_end", "early_stopping_patience", "merge_adapter", "criterion")
PLOT, LOCK = "loss.png", ".lock"
TENSORBOARD, SAMPLES, SCRIPT = "tensorboard", "samples.jsonl", "training_script.py"
_WEIGHTS = re.compile(
    r"(model|pytorch_model)(-.*)?\.(safetensors|bin)(\.index\.json)?|adapter(_config\.json|_model\..*)?"
)
_LEFTOVER = re.compile(
    r"\.(checkpoint-\d+|export|adapter|tensorboard)\..*(partial|removed)"
    r"|\.partial\.(run\.json|(metrics|samples)\.jsonl|loss\.png|trained_rows\.npz)"
)


# Decide whether a run is new, resumes, is finished or is refused. These functions touch no file.


def refusal(message: str, fix: str) -> UserError:
    return UserError(message, fix, "output-dir")


def decide(wanted: Record, steps: int, found: Found) -> Decision:
    """`wanted` is the record that the run would write, and `steps` is its length."""
    opts = wanted.opts
    asked = found.asked
    record = None if opts.overwrite_output_dir else found.record
    # A rerun repeats the command that started the folder's run.
    is_rerun = (
        record
        and (not asked or record.resumed_from == str(asked))
        and not differences(record, wanted, "settings")
    )
    # A rerun prefers its own checkpoints, since the one that the flag names may have been pruned by now.
    has_own_checkpoints = is_rerun and found.saved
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
    """The refusal, if the folder holds a run that the wanted one does not continue."""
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
    """The refusal, if the folder's finished model was trained by other code."""
    other = other_script(record, wanted)
    is_a_copy = Path(wanted.command["script"]).is_absolute()
    if not other or releases.is_an_upgrade(record.source or {}, wanted.source or {}, is_a_copy):
        return None
    fix = f"{ELSEWHERE}, or pass --overwrite_output_dir to delete it and train anew"
    return refusal(f"{folder} holds the finished result of {other}", fix)


def other_script(record: Record, wanted: Record) -> str | None:
    """Describe the code that wrote this record, or return None if the same code is running now."""
    for name, earlier in record.imported_code.items():
        if wanted.imported_code.get(name, earlier) != earlier:
            return f"code that used {name} as it was before a change"
    then, now = record.source, wanted.source
    if not (then and now) or then["hash"] == now["hash"]:
        return None
    if now["name"] == then["name"]:
        return f"{now['name']} as it was before a change"
    return f"another script, {then['name']}"


# Lock the folder, find its checkpoints, and clear it.


def lock(folder: Path) -> BaseFileLock:
    """Lock the folder. The operating system releases the lock when the process dies, however it dies."""
    held = FileLock(folder / LOCK, thread_local=False)
    try:
        held.acquire(timeout=2)  # the ranks of a run that was just killed take a moment to exit
    except Timeout:
        fix = f"wait for it to end, or {ELSEWHERE}"
        if cluster.is_one_of_several():
            fix += "; a launcher must start train_single.py once: for several ranks, use train_fsdp.py"
        raise refusal(f"another run is using {folder} right now", fix) from None
    except (OSError, NotImplementedError) as error:
        console.warn(f"{folder} cannot be locked ({error}): start no second run in it")
    return held


def is_whole(checkpoint: Path) -> bool:
    try:
        storage.verify(checkpoint, MANIFEST)
    except storage.Damaged as damage:
        console.warn(f"{checkpoint} cannot be used: {damage}; falling back to another")
        return False
    return True


def newest_model(name: str) -> str:
    """The model to generate with: `name`, or its newest whole checkpoint if `name` is an unfinished run."""
    folder = Path(name)
    record = Record.read(folder / RUN)
    if record and not record.finished:
        if newest := next(filter(is_whole, reversed(checkpoints(folder).values())), None):
            console.say(f"the run in {name} is not finished; using its newest whole checkpoint, {newest}")
            folder = newest
        elif not record.exported:
            raise UserError(f"the run in {name} is not finished, and has no whole checkpoint", "let it go on")
    if (folder / MANIFEST).exists() and not any(folder.glob("*config.json")):
        fix = "run its command again, to finish it or to write a newer checkpoint"
        raise UserError(f"{folder} was written for resuming only", fix)
    return name if folder == Path(name) else str(folder)


def prune(folder: Path, newest: int, keep: int | None, ranking: Sequence[int] = ()) -> None:
    """Delete old checkpoints once checkpoint `newest` is whole. It stays, as does the best of `ranking`."""
    found = {step: path for step, path in checkpoints(folder).items() if step <= newest}
    best = next((step for step in ranking if step in found), newest)
    others = [path for step, path in found.items() if step not in (best, newest)]
    records = {path: Record.read(path / MANIFEST) for path in others}
    scheduled = [path for path, record in records.items() if not (record and record.only_as_best)]
    room = max(0, keep - len({best, newest})) if keep else len(scheduled)
    kept = scheduled[::-1][:room]
    for path in others:
        if path not in kept and ownership.is_unchanged(path, path / MANIFEST):
            storage.remove(path)


class OutputFolder:
    """What a job finds in its output folder, which is read once, and what it decides to do there.

    Only `prepare` changes any file.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.folder = job.output_dir
        self.overwrites = job.opts.overwrite_output_dir
        self.found = Found.of(job.opts, self.folder)
        self.wanted = record_for(job)
        self.decision = decide(self.wanted, job.steps, self.found)

    def check(self) -> None:
        """Refuse a folder that this run may not write to, or a checkpoint that it cannot use."""
        opts, folder = self.job.opts, self.folder
        parent = machine.existing_parent(folder)
        if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
            raise refusal(f"cannot write to {folder}: {parent} is not a writable folder", ELSEWHERE)
        starts = (opts.model_name_or_path, opts.adapter, *teachers_of(opts), self.found.asked)
        for path in (Path(name).resolve() for name in starts if name and os.path.exists(name)):
            is_export = path in (folder.resolve(), folder.resolve() / "adapter")
            is_checkpoint = path.parent == folder.resolve() and path.name.startswith("checkpoint-")
            if is_export or (is_checkpoint and self.overwrites):
                raise refusal(f"this run starts from {path}, and would overwrite it", ELSEWHERE)
        if isinstance(self.decision, UserError):
            raise self.decision
        if self.decision != "finished" and (names := self._foreign_files()):
            message = f"{folder} holds files that no surefit run wrote, or that were changed since: "
            raise refusal(message + ", ".join(names[:4]), f"move them away, or {ELSEWHERE}")

    def _foreign_files(self) -> list[str]:
        """Files that this run would replace, or that would be loaded with its export, and are not its own."""
        exported = description.starting_files(self.job)
        record = self.found.record

        def is_foreign(path: Path) -> bool:
            name = path.name
            if re.fullmatch(r"checkpoint-\d+", name):
                return not (record and (path / MANIFEST).exists())
            if name in (RUN, METRICS, PLOT):
                return not record
            if name == SAMPLES and self.job.opts.writes_its_answers:
                if not path.stat().st_size:
                    return False
                return not (record and b'{"step"' in path.read_bytes()[:8])
            if description.is_for_readers(name):
                return False
            is_needed = _WEIGHTS.fullmatch(name) or name in exported or description.is_known(name)
            return bool(is_needed) and not ownership.is_unchanged(path, self.folder / RUN)

        return sorted(path.name for path in self.folder.glob("*") if is_foreign(path))

    def change_of_script(self) -> Iterator[Finding]:
        """Say so if this run resumes from what another script, or an unknown one, has trained."""
        where, record = self.found.asked, self.found.asked_record
        if self.decision == "finished":
            where, record = self.folder, self.found.record
        elif self.decision == "resume":
            where = self.found.saved[max(self.found.saved)]
            record = Record.read(where / MANIFEST)
        if record and (other := other_script(record, self.wanted)):
            message = f"going on from {where}, which was trained by {other}"
            fix = f"if they train differently and you want this one's model, {ELSEWHERE}"
            yield Finding("output-dir", "warning", message, fix)
        elif record and not record.source and self.wanted.source:
            yield Finding("output-dir", "note", f"{where} does not say which script trained it")

    def prepare(self) -> tuple[Record, Path | None]:
        """Clear what must go, and return the run's record and the checkpoint that it resumes from.

        The caller holds the folder's lock.
        """
        folder, asked = self.folder, self.found.asked
        for path in folder.iterdir():
            if _LEFTOVER.fullmatch(path.name):
                storage.remove(path)
        earlier = self.found.record or self.wanted
        exported = [name for name in earlier.exported if ownership.is_unchanged(folder / name, folder / RUN)]
        earlier = replace(earlier, exported=exported, written=ownership.fingerprints(folder, exported))
        if self.found.record and self.overwrites:
            self._delete(earlier)
            earlier = self.wanted

        start = self._newest_whole() if self.decision in ("resume", "finished") else None
        checkpoint = Record.read(start / MANIFEST) if start else None
        named = self.found.asked_record
        if asked and (not checkpoint or (named and checkpoint.step < named.step)):
            start = asked
            checkpoint = self._go_back_to(asked)
        is_at_asked = start and start.resolve() == asked
        record = replace(
            self.wanted,
            exported=earlier.exported,
            written=earlier.written,
            wandb_id=earlier.wandb_id or (checkpoint and checkpoint.wandb_id) or uuid.uuid4().hex[:12],
            resumed_at=checkpoint.step if checkpoint and is_at_asked else earlier.resumed_at,
            resumed_from=str(asked) if asked else earlier.resumed_from,
        )
        return record, start

    def _delete(self, record: Record) -> None:
        replace(record, finished=None).write(self.folder)  # a half-deleted run must not look finished
        for path in self.found.saved.values():
            ownership.make_room(path, path / MANIFEST)
        for name in [*record.exported, METRICS, PLOT]:
            storage.remove(self.folder / Path(name).name)

    def _newest_whole(self) -> Path | None:
        found, steps = self.found, self.job.steps
        newest = next(filter(is_whole, reversed(found.saved.values())), None)
        if newest and (error := unusable(newest, Record.read(newest / MANIFEST), self.wanted, steps)):
            raise error
        if found.saved and not newest and found.record and found.record.finished:
            message = f"{self.folder} holds a finished model, and no whole checkpoint to go on from"
            raise refusal(message, ELSEWHERE)
        return newest

    def _go_back_to(self, asked: Path) -> Record:
        try:
            storage.verify(asked, MANIFEST)
        except storage.Damaged as damage:
            raise refusal(f"cannot resume from {asked}: {damage}", "name an earlier checkpoint") from None
        checkpoint = self.found.asked_record
        assert checkpoint
        for step, path in checkpoints(self.folder).items():
            if path.resolve() != asked and step >= checkpoint.step:
                ownership.set_aside(path, f"is not earlier than {asked}")
        for change in differences(checkpoint, self.wanted, "settings"):
            console.say(f"changed since that checkpoint: {change}")
        return checkpoint

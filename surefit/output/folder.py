"""The output folder: whose it is, which checkpoint to go on from, and what may be deleted."""

import os
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from surefit.base import cluster, console, machine, storage
from surefit.base.errors import Finding, UserError
from surefit.job import Job
from surefit.output import description, ownership
from surefit.output.decision import ELSEWHERE, decide, other_script, refusal, unusable
from surefit.output.identity import differences, record_for, teachers_of
from surefit.record import MANIFEST, METRICS, RUN, Found, Record, checkpoints

PLOT, LOCK = "loss.png", ".lock"
TENSORBOARD, SAMPLES, SCRIPT = "tensorboard", "samples.jsonl", "training_script.py"
_WEIGHTS = re.compile(
    r"(model|pytorch_model)(-.*)?\.(safetensors|bin)(\.index\.json)?|adapter(_config\.json|_model\..*)?"
)
_LEFTOVER = re.compile(
    r"\.(checkpoint-\d+|export|adapter|tensorboard)\..*(partial|removed)"
    r"|\.partial\.(run\.json|(metrics|samples)\.jsonl|loss\.png|trained_rows\.npz)"
)


def lock(folder: Path) -> BaseFileLock:
    """Held until it is released. The system lets go when the process dies, however it dies."""
    held = FileLock(folder / LOCK, thread_local=False)
    try:
        held.acquire(timeout=2)  # the ranks of a run that was just killed take a moment to go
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
    """What to generate with: of a run that is not finished, its newest whole checkpoint."""
    folder = Path(name)
    if (record := Record.read(folder / RUN)) and not record.finished:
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
    """Called once checkpoint `newest` is whole. It is kept, and so is the best one of `ranking`."""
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


class Claim:
    """A job's claim to its output folder, which is read once. Only `prepare` changes any file."""

    def __init__(self, job: Job) -> None:
        self.job, self.folder, self.overwrites = job, job.output_dir, job.opts.overwrite_output_dir
        self.found, self.wanted = Found.of(job.opts, self.folder), record_for(job)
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
        exported, record = description.starting_files(self.job), self.found.record

        def is_foreign(path: Path) -> bool:
            name = path.name
            if re.fullmatch(r"checkpoint-\d+", name):
                return not (record and (path / MANIFEST).exists())
            if name in (RUN, METRICS, PLOT):
                return not record
            if name == SAMPLES and self.job.opts.writes_its_answers:
                return bool(path.stat().st_size) and not (record and b'{"step"' in path.read_bytes()[:8])
            is_needed = _WEIGHTS.fullmatch(name) or name in exported or description.is_known(name)
            is_needed = is_needed and not description.is_for_readers(name)
            return bool(is_needed) and not ownership.is_unchanged(path, self.folder / RUN)

        return sorted(path.name for path in self.folder.glob("*") if is_foreign(path))

    def change_of_script(self) -> Iterator[Finding]:
        """If this run goes on from what another script trained, or an unknown one."""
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
        """With the lock held: clear what must go, and return the run's record and where it resumes."""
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
            start, checkpoint = asked, self._go_back_to(asked)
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
        replace(record, finished=None).write(self.folder)  # in case of a kill half way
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

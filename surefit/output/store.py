"""Lock a run's output folder, and write run.json, checkpoints and the export so that none appears in part."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from surefit import models
from surefit.base import console, storage
from surefit.base.errors import UserError
from surefit.job import Job
from surefit.output import card, description, folder, lineage, ownership, readiness, trained_rows
from surefit.output.export import on_disk
from surefit.record import MANIFEST, RUN, Record

_CONFIGS = ("config.json", "adapter_config.json")


class Store:
    """Every rank makes the same calls, except where a method says that it is for rank 0."""

    record: Record  # on rank 0, once the folder is taken
    _lock: BaseFileLock

    def __init__(self, job: Job) -> None:
        self.job = job
        self.ranks = job.ranks
        self._script = b""  # the training script's text, as it was when the run started
        self._trained_rows = trained_rows.TrainedRows()

    @property
    def folder(self) -> Path:
        return self.job.output_dir

    def take(self, cleanup: ExitStack) -> Path | None:
        """Lock the folder until `cleanup` ends, and return the checkpoint to resume from."""
        checkpoint = self.ranks.on_first(lambda: self._take(cleanup))
        return Path(checkpoint) if checkpoint else None

    def _take(self, cleanup: ExitStack) -> str | None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._hold(self.folder)
            cleanup.callback(lambda: self._lock.release())
            output = folder.OutputFolder(self.job)
            output.check()  # another run may have used the folder since the preflight checked it
            # If the export's files cannot be made, fail now rather than after training.
            description.files_for(self.job, self.job.export_dtype, self.job.config)
            models.require_unchanged_base(self.job)  # those files must belong to the model that trains
            is_new = output.overwrites or not output.found.saved
            if is_new and "round-trip" not in self.job.opts.ignore_check:
                readiness.check_tokenizer(self.job)
            self.record, checkpoint = output.prepare()
            self._trained_rows = trained_rows.of_job(self.job, checkpoint)
            self._trained_rows.write(self.folder)
            opts = self.job.opts
            self._update_record(descent=lineage.before(lineage.stage_of(self.record)))
            self._script = Path(opts.source.path).read_bytes() if opts.source else b""
        except OSError as error:
            fix = "free some space, or choose another --output_dir"
            raise UserError(f"cannot write to {self.folder}: {error.strerror}", fix, "output-dir") from None
        return str(checkpoint) if checkpoint else None

    def _hold(self, place: Path) -> None:
        self._lock = folder.lock(place)
        # Even where locks do not work, this file shows later whether the folder is still the same one.
        (place / folder.LOCK).touch()
        self._lock_file = (place / folder.LOCK).stat()

    def keep_folder(self) -> bool:
        """On rank 0. If the folder was moved or deleted, make it again, and return True."""
        with suppress(OSError):
            if os.path.samestat(self._lock_file, (self.folder / folder.LOCK).stat()):
                return False
        lost = self.folder
        self._lock.release()
        there = Record.read(lost / RUN)
        if there and there.wandb_id == self.record.wandb_id:  # only the lock file is gone
            self._hold(lost)
            return False
        # Another run may have taken the name since, or the whole disk may be gone.
        name = f"{lost.resolve().name}-recovered-{self.record.wandb_id}"
        for place in (lost, lost.resolve().with_name(name), Path(name)):
            with suppress(OSError, UserError):
                place.mkdir(parents=True, exist_ok=True)
                if not any(place.iterdir()):
                    self._hold(place)
                    self.job.output_dir = place
                    self._update_record(exported=[], written={})
                    self._trained_rows.write(place)
                    console.warn(f"{lost} went away during the run, which goes on in {place}")
                    return True
        return False

    def _update_record(self, **changes: Any) -> None:
        self.record = replace(self.record, **changes)
        self.record.write(self.folder)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A hidden folder for all ranks to fill. It is removed at the end, unless it was committed."""
        self.job.output_dir = Path(self.ranks.gather(str(self.folder))[0])  # `keep_folder` may have moved it
        partial = self.folder.absolute() / f".{name}.partial"
        try:
            on_disk(self.ranks, partial.mkdir)
            yield partial
        finally:
            if self.ranks.first:
                storage.remove(partial)

    def commit_checkpoint(self, partial: Path, manifest: dict[str, Any], ranking: Sequence[int]) -> None:
        """On rank 0. Put the checkpoint in place, and prune older ones but for the best of `ranking`."""
        final = self.folder / f"checkpoint-{manifest['step']}"
        manifest = self.record.for_a_checkpoint() | manifest
        storage.seal(partial, MANIFEST, manifest | {"written": ownership.fingerprints(partial)})
        ownership.make_room(final, final / MANIFEST)
        storage.commit(partial, final)
        folder.prune(self.folder, manifest["step"], self.job.opts.save_total_limit, ranking)

    def whole_checkpoint(self, step: int) -> Path | None:
        """Find this step's checkpoint in the run's folder, or beside the one that the run resumed from."""

        def find() -> str | None:
            homes = [self.folder]
            start = self.record.resumed_from
            # Later checkpoints in that folder belong to the run that this one branched from.
            if start and step <= self.record.resumed_at:
                homes.append(Path(start).parent)
            for home in homes:
                path = home / f"checkpoint-{step}"
                if path.exists() and folder.is_whole(path):
                    return str(path)
            return None

        found = self.ranks.on_first(find)
        return Path(found) if found else None

    def describe_export(self, partial: Path) -> list[lineage.Stage]:
        """On rank 0. Add the script and the model's lineage to the export, and return the earlier runs."""
        runs = [card.public(stage) for stage in (*lineage.of(self.record), lineage.stage_of(self.record))]
        storage.write_json(partial / lineage.FILE, {"runs": runs})
        if self._script:
            (partial / folder.SCRIPT).write_bytes(self._script)
        return runs[:-1]

    def commit_export(self, partial: Path) -> None:
        """On rank 0. Only when all files are in place does run.json call the run finished."""
        record = self.folder / RUN
        for path in partial.iterdir():
            there = self.folder / path.name
            is_the_user_s = there.exists() and not ownership.is_unchanged(there, record)
            if is_the_user_s and description.is_for_readers(path.name):
                path.unlink()  # the user's own README or licence stays
        for path in partial.rglob("*"):
            storage.sync(path)
        names = sorted(path.name for path in partial.iterdir())
        written = ownership.fingerprints(partial)
        earlier = [
            name for name in self.record.exported if ownership.is_unchanged(self.folder / name, record)
        ]
        # The config is removed first and added last, so that parts of two exports cannot load as one model.
        for name in sorted({*names, *earlier}, key=lambda name: name not in _CONFIGS):
            ownership.make_room(self.folder / Path(name).name, record)
        # Record that only the adapter was written, as when the base was gone, so that a rerun merges it.
        if "adapter_config.json" in names:
            self.record.options["merge_adapter"] = False
        self._update_record(exported=names, written=written)
        for name in sorted(names, key=lambda name: name in _CONFIGS):
            storage.commit(partial / name, self.folder / name)
        partial.rmdir()
        self._update_record(finished=self.job.steps)

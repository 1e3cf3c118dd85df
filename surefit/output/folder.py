"""The output folder: whose it is, which checkpoint to go on from, and what may be deleted."""

import fcntl
import os
import re
import shlex
import time
import uuid
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from surefit.base import cluster, console, machine, storage
from surefit.base.errors import Finding, UserError
from surefit.job import Job
from surefit.options import Options, criterion_in
from surefit.output import description, ownership
from surefit.output.identity import differences, identity, teachers_of

FORMAT = 1  # of checkpoints and of run.json
RUN, MANIFEST, METRICS, PLOT, LOCK = "run.json", "state.json", "metrics.jsonl", "loss.png", ".lock"
TENSORBOARD, SAMPLES, SCRIPT = "tensorboard", "samples.jsonl", "training_script.py"
# These options change what a run exports, but not how it trains.
_ENDING = ("load_best_model_at_end", "early_stopping_patience", "merge_adapter")
_WEIGHTS = re.compile(
    r"(model|pytorch_model)(-.*)?\.(safetensors|bin)(\.index\.json)?|adapter(_config\.json|_model\..*)?"
)
_LEFTOVER = re.compile(
    r"\.(checkpoint-\d+|export|adapter|tensorboard|run\.json|(metrics|samples)\.jsonl|loss\.png|trained_rows)"
    r"\..*(partial|removed)"
)
_RELEASED_SCRIPTS = (  # the hashes of the ten trainers of 092bd0b
    "d5177e71be17", "74313f27d8a7", "002a8579c617", "333da1a1db9f", "1dd9c4e6488d", "120bf552d958",
    "e6670c478a82", "d6f3f2b06bf5", "27ebeb55892e", "3b1a35d343d6",
)  # fmt: skip
_ELSEWHERE = "choose another --output_dir"


def _refusal(message: str, fix: str) -> UserError:
    return UserError(message, fix, "output-dir")


def read_record(folder: Path) -> dict[str, Any]:
    """run.json, if a run of ours wrote it."""
    record = storage.read_json(folder / RUN)
    return record if "identity" in record else {}


def home_of(model_name: str) -> Path | None:
    """The output folder of an export, a checkpoint or an adapter of ours."""
    model = Path(model_name).expanduser()
    is_inside = model.resolve().name.startswith(("checkpoint-", "adapter"))
    return next(filter(read_record, [model, model / ".."] if is_inside else [model]), None)


def record_of(model_name: str) -> dict[str, Any]:
    """Its run.json, which is empty for a model that is not ours."""
    return read_record(home) if (home := home_of(model_name)) else {}


def has_own_task(record: dict[str, Any]) -> bool:
    """Whether its rows were pairs or prompts. An earlier release recorded their hashes here."""
    return bool(record.get("reads_rows") or record.get("trained_prompts"))


def checkpoints(folder: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return dict(sorted((int(path.name.split("-")[1]), path) for path in found if path.is_dir()))


def lock(folder: Path) -> IO:
    """Held while the returned file is open. The system lets go when the process dies, however it dies."""
    file = open(folder / LOCK, "a")  # noqa: SIM115
    for _ in range(20):  # the ranks of a run that was just killed take a moment to go
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except BlockingIOError:
            time.sleep(0.1)
        except OSError as error:
            console.warn(f"{folder} cannot be locked ({error.strerror}): start no second run in it")
            return file
    file.close()
    fix = f"wait for it to end, or {_ELSEWHERE}"
    if cluster.is_one_of_several():
        fix += "; a launcher must start train_single.py once: for several ranks, use train_fsdp.py"
    raise _refusal(f"another run is using {folder} right now", fix)


def is_whole(checkpoint: Path) -> bool:
    try:
        storage.verify(checkpoint, MANIFEST)
    except storage.Damaged as damage:
        console.warn(f"{checkpoint} cannot be used: {damage}; falling back to another")
        return False
    return True


def _manifest(checkpoint: Path | None) -> dict[str, Any]:
    return storage.read_json(checkpoint / MANIFEST) if checkpoint else {}


def newest_model(name: str) -> str:
    """What to generate with: of a run that is not finished, its newest whole checkpoint."""
    folder = Path(name)
    if (record := read_record(folder)) and not record["finished"]:
        if newest := next(filter(is_whole, reversed(checkpoints(folder).values())), None):
            console.say(f"the run in {name} is not finished; using its newest whole checkpoint, {newest}")
            folder = newest
        elif not record["exported"]:
            raise UserError(f"the run in {name} is not finished, and has no whole checkpoint", "let it go on")
    if (folder / MANIFEST).exists() and not any(folder.glob("*config.json")):
        fix = "run its command again, to finish it or to write a newer checkpoint"
        raise UserError(f"release 0.1 wrote {folder} for resuming only", fix)
    return name if folder == Path(name) else str(folder)


def prune(folder: Path, newest: int, keep: int | None, ranking: Sequence[int] = ()) -> None:
    """Called once checkpoint `newest` is whole. It is kept, and so is the best one of `ranking`."""
    found = {step: path for step, path in checkpoints(folder).items() if step <= newest}
    best = next((step for step in ranking if step in found), newest)
    others = [path for step, path in found.items() if step not in (best, newest)]
    scheduled = [path for path in others if not _manifest(path).get("only_as_best")]
    room = max(0, keep - len({best, newest})) if keep else len(scheduled)
    kept = scheduled[::-1][:room]
    for path in others:
        if path not in kept and ownership.is_unchanged(path, path / MANIFEST):
            storage.remove(path)


class Claim:
    """A job's claim to its output folder, which is read once. Only `prepare` changes any file."""

    def __init__(self, job: Job) -> None:
        self.job, self.folder, self.overwrites = job, job.output_dir, job.opts.overwrite_output_dir
        self.record, self.saved = read_record(self.folder), checkpoints(self.folder)
        name = job.opts.resume_from_checkpoint or "false"
        self.asked = None if name.lower() in ("true", "false") else Path(name).expanduser().resolve()

    @cached_property
    def identity(self) -> dict[str, dict[str, Any]]:
        return identity(self.job)

    def _changes(self, record: dict[str, Any], part: str) -> list[str]:
        """How this job differs from the one in a run.json or a manifest, in a part of their identity."""
        return differences(record["identity"][part], self.identity[part])

    @property
    def _is_rerun(self) -> bool:
        """Whether this same command started the folder's run, which then goes on from its own checkpoints."""
        if not self.record or (self.asked and self.record["resumed_from"] != str(self.asked)):
            return False
        return not self._changes(self.record, "settings")

    @property
    def _has_same_ending(self) -> bool:
        then, now = self.record["options"], self.job.opts
        is_same = all(then.get(name, getattr(Options, name)) == getattr(now, name) for name in _ENDING)
        return is_same and criterion_in(then) == now.criterion and self.record["finished"] == self.job.steps

    @property
    def is_finished(self) -> bool:
        if self.overwrites or not (self._is_rerun and self._has_same_ending):
            return False
        return all((self.folder / name).exists() for name in self.record["exported"])

    def check(self) -> None:
        """Refuse a folder that this run may not write to, or a checkpoint that it cannot use."""
        opts, folder, asked = self.job.opts, self.folder, self.asked
        parent = machine.existing_parent(folder)
        if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
            raise _refusal(f"cannot write to {folder}: {parent} is not a writable folder", _ELSEWHERE)
        starts = (opts.model_name_or_path, opts.adapter, *teachers_of(opts), asked)
        for path in (Path(name).resolve() for name in starts if name and os.path.exists(name)):
            is_export = path in (folder.resolve(), folder.resolve() / "adapter")
            is_checkpoint = path.parent == folder.resolve() and path.name.startswith("checkpoint-")
            if is_export or (is_checkpoint and self.overwrites):
                raise _refusal(f"this run starts from {path}, and would overwrite it", _ELSEWHERE)
        if asked and not (self._is_rerun and self.saved):  # by then it may have been pruned
            self._check_checkpoint(asked)
        if not self.is_finished and (names := self._foreign_files()):
            message = f"{folder} holds files that no surefit run wrote, or that were changed since: "
            raise _refusal(message + ", ".join(names[:4]), f"move them away, or {_ELSEWHERE}")
        if self.record and not self.overwrites:
            self._check_same_run()
        if str(opts.resume_from_checkpoint).lower() == "true" and (self.overwrites or not self.saved):
            raise _refusal(f"--resume_from_checkpoint: {folder} has no checkpoint to keep", "drop the flag")

    def _foreign_files(self) -> list[str]:
        """Files that this run would replace, or that would be loaded with its export, and are not its own."""
        exported = description.starting_files(self.job)

        def is_foreign(path: Path) -> bool:
            name = path.name
            if re.fullmatch(r"checkpoint-\d+", name):
                return not (self.record and (path / MANIFEST).exists())
            if name in (RUN, METRICS, PLOT):
                return not self.record
            if name == SAMPLES and self.job.opts.writes_its_answers:
                return bool(path.stat().st_size) and not (self.record and b'{"step"' in path.read_bytes()[:8])
            is_needed = _WEIGHTS.fullmatch(name) or name in exported or description.is_known(name)
            is_needed = is_needed and not description.is_for_readers(name)
            return bool(is_needed) and not ownership.is_unchanged(path, self.folder / RUN)

        return sorted(path.name for path in self.folder.glob("*") if is_foreign(path))

    def _check_checkpoint(self, path: Path) -> None:
        manifest = _manifest(path)
        if "identity" not in manifest:
            message = f"{path} is not a surefit checkpoint: it has no sound {MANIFEST}"
            raise _refusal(message, "name a checkpoint-N folder")
        if manifest["format"] > FORMAT:
            message = f"{path} has format {manifest['format']}; this release reads {FORMAT}"
            raise _refusal(message, "upgrade surefit")
        if changed := self._changes(manifest, "fixed"):
            fix = "restore those, or start a new run from its weights with --model_name_or_path"
            raise _refusal(f"cannot resume from {path}: {'; '.join(changed)}", fix)
        if manifest["step"] > self.job.steps:
            raise _refusal(f"{path} is past the last step of this run, {self.job.steps}", "raise --max_steps")

    def _check_same_run(self) -> None:
        folder, record, asked, steps = self.folder, self.record, self.asked, self.job.steps
        saved = [step for step, path in self.saved.items() if (path / MANIFEST).exists()]
        has_trained = (folder / METRICS).exists() and b'"loss"' in (folder / METRICS).read_bytes()
        if not (saved or record["exported"] or has_trained):
            return  # it failed before its first step, so there is nothing to lose
        changed = self._changes(record, "fixed")
        reached = max([record["finished"] or 0, *saved])
        if reached > steps and not asked:
            changed.append(f"it reached step {reached}, and this one ends at {steps}")
        if record["finished"] and not (self._has_same_ending or saved or asked):
            changed.append(f"it ended at step {reached} and kept no checkpoint to go on from")
        fix = f"restore those, {_ELSEWHERE}, or pass --overwrite_output_dir to delete that run"
        if saved and not changed:
            newest = shlex.quote(f"{folder}/checkpoint-{saved[-1]}")
            fix += f"; to go on with the new settings, pass --resume_from_checkpoint {newest}"
        if not (asked and asked.parent == folder.resolve()):
            changed += self._changes(record, "settings")
        if changed:
            raise _refusal(f"{folder} holds another run: {'; '.join(changed)}", fix)
        if self.is_finished and not self._is_an_upgrade(record) and (other := self._other_script(record)):
            fix = f"{_ELSEWHERE}, or pass --overwrite_output_dir to delete it and train anew"
            raise _refusal(f"{folder} holds the finished result of {other}", fix)

    def _is_an_upgrade(self, record: dict[str, Any]) -> bool:
        """Whether a released script of ours made the run, and only that script has changed since."""
        then, now = record.get("source") or {}, self.job.code
        if then.get("edited") is False:  # as the first releases marked their own
            return True
        if not (then and now) or self.job.opts.is_a_copy or then["name"] != now.name:
            return False
        script, rewards = then["hash"][:12], then["hash"][12:]
        return script in _RELEASED_SCRIPTS and rewards == now.hash[12:]

    def _other_script(self, record: dict[str, Any]) -> str | None:
        """The script that wrote this run.json or manifest, unless it is the one that is running."""
        then, now = record.get("source"), self.job.code
        for name, earlier in record.get("imported_code", {}).items():
            if self.job.imported_code.get(name, earlier) != earlier:
                return f"code that used {name} as it was before a change"
        if not (then and now) or then["hash"] == now.hash:
            return None
        if now.name == then["name"]:
            return f"{now.name} as it was before a change"
        return f"another script, {then['name']}"

    def change_of_script(self) -> Iterator[Finding]:
        """If this run goes on from what another script trained, or an unknown one."""
        where, record = self.asked, _manifest(self.asked)
        if self.is_finished:
            where, record = self.folder, self.record
        elif self.saved and self._is_rerun and not self.overwrites:
            where = self.saved[max(self.saved)]
            record = _manifest(where)
        if other := self._other_script(record):
            fix = f"if they train differently and you want this one's model, {_ELSEWHERE}"
            yield Finding(
                "output-dir", "warning", f"going on from {where}, which was trained by {other}", fix
            )
        elif record and not record.get("source") and self.job.opts.source:
            yield Finding("output-dir", "note", f"{where} does not say which script trained it")

    def prepare(self) -> tuple[dict[str, Any], Path | None]:
        """With the lock held: clear what must go, and return what run.json inherits and where to resume."""
        folder, asked = self.folder, self.asked
        for path in folder.iterdir():
            if _LEFTOVER.fullmatch(path.name):
                storage.remove(path)
        listed = self.record.get("exported", ())
        exported = [name for name in listed if ownership.is_unchanged(folder / name, folder / RUN)]
        written = ownership.fingerprints(folder, exported)
        if self.record and self.overwrites:
            storage.write_json(folder / RUN, self.record | {"finished": None, "written": written})
            for path in self.saved.values():
                ownership.make_room(path, path / MANIFEST)
            for name in [*exported, METRICS, PLOT]:
                storage.remove(folder / Path(name).name)
            self.record, self.saved, exported, written = {}, {}, [], {}

        start = self._newest_whole() if self._is_rerun else None
        if asked and (not start or _manifest(start)["step"] < _manifest(asked).get("step", 0)):
            self._go_back_to(asked)
            start = asked
        record, manifest = self.record, _manifest(start)
        is_at_asked = start and start.resolve() == asked
        return {
            "exported": exported,
            "written": written,
            "wandb_id": record.get("wandb_id") or manifest.get("wandb_id") or uuid.uuid4().hex[:12],
            "resumed_at": manifest["step"] if is_at_asked else record.get("resumed_at", 0),
            "resumed_from": str(asked) if asked else record.get("resumed_from"),
        }, start

    def _newest_whole(self) -> Path | None:
        if newest := next(filter(is_whole, reversed(self.saved.values())), None):
            self._check_checkpoint(newest)
        elif self.saved and self.record.get("finished"):
            message = f"{self.folder} holds a finished model, and no whole checkpoint to go on from"
            raise _refusal(message, _ELSEWHERE)
        return newest

    def _go_back_to(self, asked: Path) -> None:
        try:
            manifest = storage.verify(asked, MANIFEST)
        except storage.Damaged as damage:
            raise _refusal(f"cannot resume from {asked}: {damage}", "name an earlier checkpoint") from None
        for step, path in self.saved.items():
            if path.resolve() != asked and step >= manifest["step"]:
                ownership.set_aside(path, f"is not earlier than {asked}")
        for change in self._changes(manifest, "settings"):
            console.say(f"changed since that checkpoint: {change}")

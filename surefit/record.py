"""The record of a run: run.json in its folder, and the part that each checkpoint repeats in state.json.

A checkpoint of format 1 is written under a hidden name, flushed, and renamed. Loading one executes no code.

    model*.safetensors      whole weights, under Hugging Face's names. Under LoRA, adapter*.safetensors, and
                            the same once more as peft's adapter_model.safetensors
    optimizer*.safetensors  NAME/step, NAME/exp_avg and NAME/exp_avg_sq. Adafactor has NAME/exp_avg_sq_row
                            and NAME/exp_avg_sq_col, and any other optimizer has its own names
    schedulers.pt           the state of an edited script's torch schedulers, read with `weights_only`
    reference.npz           DPO only: the reference's log-probability of each answer (`values`), by an XXH3
                            hash of its ids and labels (`keys`)
    arrays/                 JAX only, in place of the first two: orbax's `weights` and `optimizer` trees
    state.json              the format, the step, the loss scale, optimizer state that is plain numbers, the
                            held-out losses so far, this record's part, and an XXH3 hash of every file

The step is also the position in the data and the random state, since batches and dropout are functions of
the seed and the step. Raise FORMAT for a change that an added entry cannot express, and keep reading the old.
"""

import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from surefit import releases
from surefit.base import storage
from surefit.base.flags import flags_of
from surefit.options import DataRules, Options

FORMAT = 1  # of checkpoints and of run.json
RUN, MANIFEST, METRICS = "run.json", "state.json", "metrics.jsonl"
_IN_CHECKPOINTS = ("format", "identity", "vocabulary", "wandb_id", "source", "commits", "imported_code")


class Reading(NamedTuple):
    """How a run read its data when it began. It resumes in that way, whatever the defaults are now."""

    rules: int  # the number of its DataRules
    cuts: bool  # whether an example beyond the block size is cut, and not left out
    day: str  # the date, for a chat template that prints it
    tokens: str | None = None  # a hash of all the tokens
    encodings: dict[str, str] | None = None  # the encoding of each file that is not Unicode, by its hash

    @property
    def data_rules(self) -> DataRules:
        return releases.data_rules(self.rules, self.encodings)


class Identity(TypedDict):
    fixed: dict[str, Any]  # what must hold for a checkpoint to make sense
    settings: dict[str, Any]  # what may change, but only on request
    # A resumed run inherits these two, so they are never compared.
    reading: dict[str, Any]
    defaults: dict[str, Any]  # of the learning rate and the warm-up


@dataclass
class Record:
    identity: Identity
    format: int = FORMAT
    vocabulary: str = ""  # a hash of the vocabulary
    options: dict[str, Any] = field(default_factory=dict)  # every flag, with "script" and "adapter"
    command: dict[str, Any] = field(default_factory=dict)  # the "script" and the "flags" that were typed
    directory: str = "."  # the folder that the paths in its flags are relative to
    source: dict[str, Any] | None = None  # the "name" and the "hash" of its script and reward functions
    imported_code: dict[str, str] = field(default_factory=dict)  # the hashes of the user's other files
    commits: dict[str, str] = field(default_factory=dict)  # of the Hub's models
    versions: dict[str, str] = field(default_factory=dict)  # of the libraries
    descent: list[dict[str, Any]] | None = None  # the runs before it, if they were recorded
    passes: float = 0  # the number of passes over the data, if it was recorded
    reads_rows: bool = False  # whether its rows were pairs or prompts
    trained_prompts: str | None = None  # the prompts' hashes in base64, if no file lists the trained rows
    wandb_id: str = ""  # this also serves as the run's unique id
    resumed_from: str | None = None  # the checkpoint of --resume_from_checkpoint
    resumed_at: int = 0
    finished: int | None = None  # its last step, once its export is whole
    exported: list[str] = field(default_factory=list)  # the names of the export's files and folders
    written: dict[str, str] | None = None  # the fingerprints of the files of the export or the checkpoint
    # Only a checkpoint's record has these two.
    step: int = 0
    only_as_best: bool = False  # whether it was saved only as a candidate for the best step

    @staticmethod
    def read(path: Path) -> "Record | None":
        """The record in this file, or None if surefit did not write the file."""
        entries = storage.read_json(path)
        if "identity" not in entries:
            return None
        entries = releases.upgraded(entries)
        return Record(**{each.name: entries[each.name] for each in fields(Record) if each.name in entries})

    def write(self, folder: Path) -> None:
        storage.write_json(folder / RUN, asdict(self))

    def for_a_checkpoint(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _IN_CHECKPOINTS}

    @property
    def reading(self) -> Reading:
        return Reading(**self.identity["reading"])

    @property
    def block_size(self) -> int:
        return self.identity["fixed"]["--block_size"]

    @property
    def data_hash(self) -> str:
        return self.identity["fixed"]["data"]

    @property
    def working_folder(self) -> str:
        return self.directory if Path(self.directory).is_dir() else "."

    @property
    def opts(self) -> Options:
        """The flags that all trainers share. One that the record lacks has its default."""
        shared = {name: self.options[name] for name in flags_of(Options) if name in self.options}
        return Options(**with_tuples(shared), data_rules=self.reading.data_rules)


def with_tuples(flags: dict[str, Any]) -> dict[str, Any]:
    """JSON holds the values of a repeatable flag as a list."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in flags.items()}


def home_of(model_name: str) -> Path | None:
    """The output folder of an export, a checkpoint or an adapter of ours."""
    model = Path(model_name).expanduser()
    is_inside = model.resolve().name.startswith(("checkpoint-", "adapter"))
    homes = [model, model / ".."] if is_inside else [model]
    return next((home for home in homes if Record.read(home / RUN)), None)


def record_of(model_name: str) -> Record | None:
    home = home_of(model_name)
    return Record.read(home / RUN) if home else None


def checkpoints(folder: Path) -> dict[int, Path]:
    """The checkpoint folders by step, oldest first."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return dict(sorted((int(path.name.split("-")[1]), path) for path in found if path.is_dir()))


class Found(NamedTuple):
    """What a run finds as it starts, in its output folder and at --resume_from_checkpoint."""

    folder: Path
    record: Record | None
    saved: dict[int, Path]  # the checkpoints that have a manifest
    has_progress: bool  # whether there is anything to lose
    has_export: bool
    asked: Path | None  # the checkpoint that --resume_from_checkpoint names
    asked_record: Record | None
    is_asked_own: bool  # whether that checkpoint is in the output folder

    @staticmethod
    def of(opts: Options, folder: Path) -> "Found":
        record = Record.read(folder / RUN)
        saved = {step: path for step, path in checkpoints(folder).items() if (path / MANIFEST).exists()}
        exported = record.exported if record else []
        has_trained = (folder / METRICS).is_file() and b'"loss"' in (folder / METRICS).read_bytes()
        has_export = all((folder / name).exists() for name in exported)
        name = opts.resume_from_checkpoint or "false"
        asked = None if name.lower() in ("true", "false") else Path(name).expanduser().resolve()
        asked_record = Record.read(asked / MANIFEST) if asked else None
        is_asked_own = bool(asked and asked.parent == folder.resolve())
        has_progress = bool(saved or exported or has_trained)
        return Found(folder, record, saved, has_progress, has_export, asked, asked_record, is_asked_own)

    def earlier(self, overwrites: bool) -> Record | None:
        """The record of the run that is resumed, if any."""
        return self.asked_record or (self.record if self.has_progress and not overwrites else None)

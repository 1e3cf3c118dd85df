"""Hashes of the rows that a model and its ancestors were trained on, so that no score counts those rows.

A run stores the hashes as it starts. Anyone who has a row can test it against them, so only the file's owner
may read it, and it is no part of the export.
"""

import base64
import os
from collections.abc import Iterable, Iterator
from contextlib import chdir, suppress
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from surefit.architectures import adapters, pretrained
from surefit.base import storage
from surefit.base.errors import UserError, bad_data
from surefit.base.ranks import ALONE
from surefit.data import seq2seq
from surefit.data.batches import Split
from surefit.data.requests import in_passages, request_of
from surefit.data.sampling import sound_examples
from surefit.data.splits import lay_out, open_data
from surefit.data.templates import Template
from surefit.job import Job
from surefit.options import Options
from surefit.output import lineage
from surefit.output.identity import data_hash
from surefit.record import MANIFEST, Record, home_of, record_of

FILE = "trained_rows.npz"
FIRST_PASSAGES = 64  # these identify a text file, even if it is renamed or text is appended


def _hashes(values: Iterable[int] = ()) -> np.ndarray:
    return np.fromiter(values, np.uint64)


@dataclass
class TrainedRows:
    rows: np.ndarray = field(default_factory=_hashes)  # also stands for text files: see `_of_a_text_file`
    prompts: np.ndarray = field(default_factory=_hashes)  # from DPO and GRPO, where any answer counts as seen
    unknown: list[str] = field(default_factory=list)  # for each run whose rows are missing, the reason

    def __or__(self, other: "TrainedRows") -> "TrainedRows":
        unknown = list(dict.fromkeys(self.unknown + other.unknown))
        return TrainedRows(
            np.union1d(self.rows, other.rows), np.union1d(self.prompts, other.prompts), unknown
        )

    def write(self, home: Path) -> None:
        with storage.replacing(home / FILE, storage.PRIVATE) as partial:
            np.savez(partial, rows=self.rows, prompts=self.prompts, unknown=np.array(self.unknown, str))


def hash_of_path(path: Path) -> int:
    return storage.hash_as_number(str(path.resolve()))


def of_job(job: Job, checkpoint: Path | None) -> TrainedRows:
    """The rows of this run and its ancestors.

    A run that resumes has stored its ancestors' rows already, so it does not need their folders.
    """
    opts = job.opts
    own = _of_split(job.train, opts, str(job.output_dir))
    if checkpoint and (checkpoint.parent / FILE).exists():
        return own | of_model(str(checkpoint))
    for name in filter(None, (opts.adapter, opts.model_name_or_path)):
        own |= of_model(name, opts.revision_of(name), opts.trust_remote_code)
    return own


def of_model(
    name: str, revision: str | None = None, trust_remote_code: bool = False, later: tuple[str, ...] = ()
) -> TrainedRows:
    """The rows that a model was trained on. A model that surefit did not train gives none.

    `later` are the ancestors that the search has already passed through, which guards against a cycle.
    """
    home = home_of(name)
    record = record_of(name)
    if not (home and record):
        return _of_a_lone_model(name, revision, trust_remote_code)
    if not (home / FILE).exists():
        return _read_again(name, record, trust_remote_code, later)
    try:
        with np.load(home / FILE) as stored:
            return TrainedRows(stored["rows"], stored["prompts"], stored["unknown"].tolist())
    except (OSError, EOFError, ValueError, KeyError, BadZipFile):
        return TrainedRows(unknown=[f"{home / FILE} cannot be read"])


def _of_split(split: Split, opts: Options, run: str) -> TrainedRows:
    found = TrainedRows()
    for source in split.sources:
        cache = source.cache
        if cache.kind == "ids":
            found |= TrainedRows(unknown=[f"{run} was trained on token ids"])
        elif opts.reads_rows:
            found |= TrainedRows(prompts=cache.rows["prompt"][source.rows])
        else:
            documents = cache.documents[source.rows]
            files = [cache.files[at] for at in np.unique(documents["file"][documents["line"] == 0])]
            of_files = _hashes(each for path in files for each in _of_a_text_file(path, opts))
            found |= TrainedRows(np.append(cache.rows["alike"][source.rows], of_files))
    return found


def _of_a_text_file(path: Path, opts: Options) -> Iterator[int]:
    """The file's path and first passages stand for all of it, so that a large corpus is not read again."""
    yield hash_of_path(path)
    passages = (passage for piece in sound_examples([path], opts) for passage in in_passages(piece))
    yield from (request_of(passage).hash for passage in islice(passages, FIRST_PASSAGES))


def _of_a_lone_model(name: str, revision: str | None, trust_remote_code: bool) -> TrainedRows:
    """For a model without its run's folder: an upload, a copy of some files, or another tool's work."""
    with suppress(UserError):  # a model that cannot be found is refused when it is opened
        is_a_checkpoint = Record.read(Path(name, MANIFEST))
        if is_a_checkpoint or pretrained.local_file(name, lineage.FILE, revision):
            return TrainedRows(unknown=[f"{name} has been parted from the folder of its run"])
        if settings := adapters.settings_of(name, revision):
            return of_model(*adapters.base_of(name, settings, None), trust_remote_code)
    return TrainedRows()


# A run that has no file of hashes has its data read again, provided that the data has not changed.


class RunData(NamedTuple):
    opts: Options
    train: Split
    validation: Split | None


def data_of(model_name: str, record: Record, trust_remote_code: bool) -> RunData:
    """Read the data of a model's run, and split it as that run did."""
    model = Path(model_name).expanduser()
    folders = (path.parent for path in sorted(model.glob("**/tokenizer_config.json"), reverse=True))
    tokenizer = adapters.load_tokenizer(str(next(folders, model)), trust_remote_code)
    opts = replace(record.opts, overwrite_cache=False)
    reading = record.reading
    if seq2seq.has_settings(tokenizer):
        template: Template = seq2seq.Seq2SeqTemplate(tokenizer, {})
    else:
        template = Template(tokenizer, None, day=date.fromisoformat(reading.day), rules=opts.data_rules)
    with chdir(record.working_folder):
        data = open_data(opts, template, record.block_size, ALONE)
        train, validation, _ = lay_out(data, opts, record.block_size, reading.cuts)
        for cache in data.caches:
            cache.files = [path.resolve() for path in cache.files]
    if data_hash(train) != record.data_hash:
        raise bad_data(f"{opts.data_names[0]} has changed since", "")
    return RunData(opts, train, validation)


def _read_again(name: str, record: Record, trust_remote_code: bool, later: tuple[str, ...]) -> TrainedRows:
    if record.trained_prompts:
        found = TrainedRows(prompts=np.frombuffer(base64.b64decode(record.trained_prompts), "<u8"))
    else:
        try:
            data = data_of(name, record, trust_remote_code)
            found = _of_split(data.train, data.opts, name)
        except UserError as error:
            found = TrainedRows(unknown=[f"the data of {name} cannot be read as it was: {error.message}"])
    stage = lineage.stage_of(record)
    parent = stage["adapter"] or stage["base"]
    if not parent or parent in later:
        return found
    if not _is_as_it_was(parent, record):
        return found | TrainedRows(unknown=[f"{name} started from {parent}, which is gone or has changed"])
    return found | of_model(parent, record.opts.model_revision, trust_remote_code, (*later, parent))


def _is_as_it_was(parent: str, record: Record) -> bool:
    """Whether the model that a run started from is still there, so that its own rows can be looked up."""
    if record.descent is None:
        # Only the parent's location is known. The identity has a Hub model's name, but a folder's hash.
        is_of_the_hub = parent in (record.identity["settings"]["model"] or "")
        return is_of_the_hub or os.path.isdir(parent)
    if not record.descent:
        return True
    now = record_of(parent)
    return now is not None and now.data_hash == record.descent[-1]["data_hash"]

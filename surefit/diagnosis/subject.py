"""Find out what can be known of a trained model without running it: its base, data, tokenizer and stops."""

import os
import random
import re
from collections.abc import Iterator
from contextlib import chdir, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from surefit.architectures import adapters, hub, pretrained
from surefit.architectures.weights import empty_model
from surefit.base import storage
from surefit.base.errors import UserError, bad_data
from surefit.data.batches import MicroBatch
from surefit.data.files import find_data
from surefit.data.sampling import Choice, sound_examples
from surefit.data.schema import Example
from surefit.data.splits import examples_of
from surefit.diagnosis.options import ModelFlags
from surefit.options import Options
from surefit.output import folder, lineage, trained_rows
from surefit.output.monitor import read_metrics
from surefit.record import RUN, Record, checkpoints, home_of

# Of the data's FIRST_ROWS, up to ROWS are measured, until they hold CHARACTERS of text.
FIRST_ROWS, ROWS, CHARACTERS = 2000, 10, 3000
VALIDATION_TOKENS = 20_000  # the most held-out tokens that a CPU scores; a GPU takes fifty times as many
WINDOW = 300  # running text is measured in pieces of this many characters


@dataclass
class Subject:
    """The trained model that a post-mortem examines."""

    flags: ModelFlags
    name: str  # for an unfinished run, this is its newest checkpoint
    home: Path  # the folder where its run keeps its records
    record: Record | None  # None unless surefit trained it
    is_adapter: bool
    base: str | None = None
    base_revision: str | None = None
    origin: tuple[str, str | None] | None = None  # the first base and its commit, if runs lie between
    no_base: str = "add --base_model, the model that it was tuned from"
    no_data: str = "add --train_file, the data that it was tuned on"
    rows: list[Example] = field(default_factory=list)
    held_out: list[Example] = field(default_factory=list)
    validation: MicroBatch | None = None  # the held-out tokens of its run, if surefit trained it
    validation_name: str = "held-out data"
    tokenizer: PreTrainedTokenizerBase = None
    base_tokenizer: PreTrainedTokenizerBase = None
    has_tokenizer: bool = True
    stops: list[int] = field(default_factory=list)  # the tokens at which a server ends its answers

    @property
    def options(self) -> dict[str, Any]:
        """The flags of its run, as run.json has them."""
        return self.record.options if self.record else {}

    @property
    def has_own_task(self) -> bool:
        """Whether it learned from pairs or from its own samples."""
        return bool(self.record and self.record.reads_rows)

    @property
    def has_examples(self) -> bool:
        return bool(self.rows and self.rows[0].messages)


def find(flags: ModelFlags) -> Subject:
    name = folder.newest_model(os.path.expanduser(flags.model_name_or_path))
    home = Path(name)
    if home.is_dir() and not any(home.glob("*config.json")) and (saved := checkpoints(home)):
        name = str(saved[max(saved)])  # a run of transformers' Trainer may have left only checkpoints
    elif (own := home_of(name)) and own != home:
        home = own.resolve()
    record = Record.read(home / RUN)
    hub.pin(record.commits if record else {})
    adapter = adapters.settings_of(name, flags.model_revision)
    subject = Subject(flags, name, home, record, bool(adapter))
    if adapter:
        subject.base, subject.base_revision = adapters.base_of(name, adapter, flags.base_model)
    else:
        _find_base(subject)
    if adapter:
        config = pretrained.load_config(subject.base or "", flags.trust_remote_code, subject.base_revision)
    else:
        config = pretrained.load_config(name, flags.trust_remote_code, flags.model_revision)
    if config.is_encoder_decoder:
        raise UserError(f"{name} is an encoder-decoder, and these checks are for decoders", "use compare.py")
    _find_tokenizers(subject)
    if adapter:
        base = empty_model(config, flags.trust_remote_code)
        adapters.require_rows(name, flags.model_revision, base, subject.tokenizer)
    _find_origin(subject)
    _find_rows(subject)
    subject.stops = _served_stops(subject)
    return subject


def _as_recorded(subject: Subject, name: str | None) -> str | None:
    """A name from run.json, as seen from here. A relative path there starts at the run's working folder."""
    path = Path(subject.record.working_folder if subject.record else ".", name or "")
    return os.path.relpath(path) if name and not os.path.isabs(name) and path.is_dir() else name


def _find_base(subject: Subject) -> None:
    flags = subject.flags
    options = subject.options
    card = Path(subject.name, "README.md")
    text = card.read_text("utf-8", "replace") if card.is_file() else ""
    declared = re.search(r"(?m)^base_model:\s*-?\s*\"?([\w./-]+)", text)
    recorded = _as_recorded(subject, options.get("model_name_or_path"))
    base = flags.base_model or recorded or (declared and declared[1])
    revision = None if flags.base_model else options.get("model_revision")
    if subject.record and not base:
        subject.no_base = "it started from random weights"
    elif base:
        try:
            pretrained.load_config(base, flags.trust_remote_code, revision)
            subject.base, subject.base_revision = base, revision
        except UserError:
            if flags.base_model:
                raise
            subject.no_base = f"its base, {base}, cannot be found from here: add --base_model"


def _find_origin(subject: Subject) -> None:
    """Find the model that the first of a chain of runs started from, if that is not the direct base."""
    if subject.record:
        runs = lineage.of(subject.record)
    else:
        own = {"adapter": None, "base": subject.name, "commit": subject.flags.model_revision}
        runs = lineage.before(own)[:-1]
    with suppress(UserError):  # the first base may be gone
        if runs and runs[0]["base"] and runs[0]["base"] != subject.base and not subject.flags.base_model:
            pretrained.load_tokenizer(runs[0]["base"], subject.flags.trust_remote_code, runs[0]["commit"])
            subject.origin = runs[0]["base"], runs[0]["commit"]


def _find_tokenizers(subject: Subject) -> None:
    flags = subject.flags
    if subject.base:
        with suppress(UserError):
            subject.base_tokenizer = pretrained.load_tokenizer(
                subject.base, flags.trust_remote_code, subject.base_revision
            )
    try:
        base = subject.base if subject.is_adapter else None
        subject.tokenizer = adapters.load_tokenizer(
            subject.name, flags.trust_remote_code, flags.model_revision, base
        )
    except UserError as error:
        if subject.base_tokenizer is None:
            raise UserError(error.message, "add --base_model, or copy its tokenizer's files there") from None
        subject.tokenizer = subject.base_tokenizer
        subject.has_tokenizer = False
    pretrained.require_end_token(subject.tokenizer)
    if subject.base_tokenizer is None or not subject.base_tokenizer.eos_token:
        subject.base_tokenizer = subject.tokenizer


def _find_rows(subject: Subject) -> None:
    flags = subject.flags
    record = subject.record
    if flags.names_data:
        subject.rows, subject.held_out = _read(flags.data(output_dir=str(subject.home)))
    elif subject.has_own_task:  # DPO and GRPO do not learn to repeat a row's answer
        subject.no_data = "it learned from pairs or from its own samples, and not from examples"
    elif record:
        try:
            opts = replace(record.opts, output_dir=str(subject.home.resolve()))
            with chdir(record.working_folder):
                subject.rows, subject.held_out = _read(opts)
        except UserError as error:
            subject.no_data = f"its data cannot be read from here ({error.message}): add --train_file"
        if subject.rows and any(row.get("eval_loss") for row in read_metrics(subject.home)):
            with suppress(UserError):  # the data has changed, or the script had a task of its own
                data = trained_rows.data_of(subject.name, record, flags.trust_remote_code)
                _take_the_run_s_split(subject, data)


def _take_the_run_s_split(subject: Subject, data: trained_rows.RunData) -> None:
    split = data.validation
    if split is None or not len(split):
        return
    most = VALIDATION_TOKENS * (50 if torch.cuda.is_available() else 1)
    order = np.random.RandomState(0).permutation(len(split))
    taken = order[: max(1, int((split.sequence_lengths[order].cumsum() <= most).sum()))]
    subject.validation = split.batch(taken)
    if len(taken) < len(split):
        subject.validation_name = f"{len(taken):,} of {len(split):,} held-out sequences"
    if data.opts.validation_split_percentage and not data.opts.mix and subject.has_examples:
        subject.rows = _few(examples_of(data.train, data.opts))
        subject.held_out = _few(examples_of(split, data.opts))


def _read(opts: Options) -> tuple[list[Example], list[Example]]:
    """A few training rows and a few held-out rows. In a mix, they come from the heaviest source."""
    if opts.mix:
        opts = replace(opts, train_file=max(opts.weights, key=opts.weights.__getitem__))
    train, validation = find_data(opts)
    rows = _some_rows(train, opts, opts.max_train_samples)
    if not rows:
        raise bad_data(f"{train[0]} holds no rows that can be read", "check it with diagnose.py FLAGS")
    return rows, _some_rows(validation, opts, None)


def _some_rows(files: list[Path], opts: Options, limit: int | None) -> list[Example]:
    return _few(Choice(files, opts, limit).among(sound_examples(files, opts)))


def _few(examples: Iterator[Example]) -> list[Example]:
    """A random few of the first rows, with short ones preferred."""
    rows = list(islice(examples, FIRST_ROWS))
    rows = [part for row in rows if row.kind == rows[0].kind for part in _windows(row)]
    random.Random(0).shuffle(rows)
    chosen = []
    size = 0
    for row in sorted(rows[: 10 * ROWS], key=lambda row: _size(row) > CHARACTERS / 4)[:ROWS]:
        if size < CHARACTERS:
            chosen.append(row)
            size += _size(row)
    return chosen


def _size(row: Example) -> int:
    """Hangul and Cyrillic take more tokens than English, roughly as they take more bytes."""
    return len("".join(row.texts).encode()) + 4 * len(row.ids or ())


def _windows(row: Example) -> list[Example]:
    if row.text is None:
        return [row]
    starts = range(0, min(len(row.text), 8 * WINDOW) if row.whole_file else 1, WINDOW)
    parts = (row.text[start : start + WINDOW] for start in starts)
    is_whole = len(row.text) <= WINDOW and not row.whole_file
    return [replace(row, text=part, context="", last=is_whole) for part in parts if part.strip()]


def _served_stops(subject: Subject) -> list[int]:
    """The tokens at which transformers and most servers end an answer. An adapter may inherit its base's."""
    name, revision = subject.name, subject.flags.model_revision
    if subject.is_adapter and not pretrained.local_file(name, "generation_config.json", revision):
        name, revision = subject.base or "", subject.base_revision
    if path := pretrained.local_file(name, "generation_config.json", revision):
        return pretrained.as_list(storage.read_json(path).get("eos_token_id"))
    config = pretrained.load_config(name, subject.flags.trust_remote_code, revision)
    return pretrained.as_list(getattr(config.get_text_config(), "eos_token_id", None))

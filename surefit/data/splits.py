"""Build the training split and the validation split from the data flags."""

import math
import os
import socket
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from surefit.base import storage
from surefit.base.errors import Finding, UsageError, bad_data
from surefit.base.ranks import Ranks
from surefit.data.batches import Spans, Split, all_documents, first_of_rows, hold_out, of_rows, only
from surefit.data.cache import cache_root, open_cache
from surefit.data.corpus import Corpus
from surefit.data.dialect import reasoning_in
from surefit.data.files import find_data
from surefit.data.mix import Mix
from surefit.data.sampling import columns_of, drawn, sound_examples
from surefit.data.schema import Example
from surefit.data.templates import Template
from surefit.data.tokenizing import loose_hashes
from surefit.options import Options

LOOK_AHEAD = 1000  # the rows of each source in which `has_plain_answers` looks for reasoning


class Source(NamedTuple):
    """All the data, or one part of a mix."""

    name: str
    train: Split
    validation: Split | None


class Rows(NamedTuple):
    """Documents of a cache, before they are laid out in sequences."""

    cache: Corpus
    spans: Spans


class SourceRows(NamedTuple):
    name: str
    weight: float
    train: Rows
    validation: Rows | None


class Data(NamedTuple):
    sources: list[SourceRows]
    caches: list[Corpus]

    def example_lengths(self) -> np.ndarray:
        """The lengths of the training and validation documents that stay whole, unlike running text."""
        lengths = [np.zeros(0, np.int64)]
        for source in self.sources:
            for rows in (source.train, source.validation):
                if rows and rows.cache.stays_whole:
                    _, starts, ends = rows.spans
                    lengths.append(ends - starts)
        return np.concatenate(lengths)


def has_plain_answers(opts: Options) -> bool:
    """Whether the first rows of each source have answers, and none of them has reasoning."""
    if opts.writes_its_answers:
        return False
    answers = []
    for source in [replace(opts, train_file=path) for path in opts.weights] or [opts]:
        for first in islice(sound_examples(find_data(source)[0], opts), LOOK_AHEAD):
            for example in (first, *first.others):
                answers += [turn for turn in example.messages if turn["role"] == "assistant"]
    return bool(answers) and not any(map(reasoning_in, answers))


def open_data(opts: Options, template: Template, most_tokens: int | None, ranks: Ranks) -> Data:
    """Open the token caches, and choose each source's training and validation rows.

    No sequence will have more than `most_tokens`.
    """
    paths = list(opts.weights)
    files = [find_data(replace(opts, train_file=path)) for path in paths] or [find_data(opts)]
    has_validation = opts.validation_split_percentage or any(validation for _, validation in files)
    if opts.evaluation_flag and not has_validation:
        fix = "add --validation_file or --validation_split_percentage"
        raise UsageError(f"--{opts.evaluation_flag} needs validation data", fix)
    reach = most_tokens if most_tokens and opts.data_rules.leaves_out_rows else math.inf
    caches: dict[tuple, Corpus] = {}

    def opened(files: list[Path], opts: Options, limit: int | None) -> Rows:
        key = (*files, opts.keep_column, limit)
        if key not in caches:
            caches[key] = _open_once_per_machine(files, template, opts, limit, reach, ranks)
        return Rows(caches[key], all_documents(caches[key]))

    sources = []
    names = _names(paths) or [""]
    weights = list(opts.weights.values()) or [1.0]
    for name, weight, (train_files, validation_files) in zip(names, weights, files, strict=True):
        validation: Rows | None = None
        if opts.validation_split_percentage:
            cache = opened(train_files, opts, None).cache
            spans, held = hold_out(cache, opts.validation_split_percentage, opts.data_rules)
            train = _sample(cache, spans, opts.max_train_samples, opts)
            validation = _sample(cache, held, opts.max_eval_samples, opts)
        else:
            train = opened(train_files, opts, opts.max_train_samples)
        if validation_files:  # evaluation uses the unweighted loss, so these rows need no --keep_column
            validation = opened(validation_files, replace(opts, keep_column=()), opts.max_eval_samples)
        sources.append(SourceRows(name, weight, train, validation))
    _require_flags_honoured(opts, [source.train.cache for source in sources])
    if opts.data_rules.leaves_out_rows:
        held_out = [source.validation for source in sources if source.validation]
        if opts.data_rules.leaves_out_sources:
            sources = _without_held_out_sources(sources, held_out)
        sources = [source._replace(train=_without(source.train, held_out)) for source in sources]
    return Data(sources, [*caches.values()])


def _sample(cache: Corpus, spans: Spans, limit: int | None, opts: Options) -> Rows:
    """Draw `limit` rows, each with all its documents."""
    if not limit:
        return Rows(cache, spans)
    rows = first_of_rows(cache, spans[0])
    return Rows(cache, only(spans, of_rows(cache, spans, rows[drawn(len(rows), limit, opts)])))


def _is_held_out(train: Rows, held_out: list[Rows]) -> np.ndarray:
    """For each document: whether any source holds it out too, whatever its case and spacing."""
    cache = train.cache
    documents = train.spans[0]
    is_held = np.zeros(len(documents), bool)
    for other, (numbers, starts, _) in held_out:
        # The held-out tail of a text file has that file's hash, but is no copy of the part that is trained.
        whole = numbers[starts == all_documents(other)[1][numbers]]
        is_held |= np.isin(cache.rows["alike"][documents], other.rows["alike"][whole])
        is_held |= np.isin(cache.documents["hash"][documents], other.documents["hash"][whole])
    return is_held


def _without_held_out_sources(sources: list[SourceRows], held_out: list[Rows]) -> list[SourceRows]:
    """Leave out of a mix each source that is all held out, if any other is left to train on."""
    kept = [source for source in sources if not _is_held_out(source.train, held_out).all()]
    if not kept:
        return sources
    for name in sorted({source.name for source in sources} - {source.name for source in kept}):
        message = f"all rows of the source {name} are held out too, so it is left out of the mix"
        kept[0].train.cache.notes.append(Finding("eval-leakage", "note", message))
    return kept


def _without(train: Rows, held_out: list[Rows]) -> Rows:
    """Leave out of training each row that is held out too."""
    cache = train.cache
    documents = train.spans[0]
    is_held = _is_held_out(train, held_out)
    # Evaluating on the training data itself is allowed, and gets a warning from the checks.
    if is_held.all() or not is_held.any():
        return train
    leaked = first_of_rows(cache, documents[is_held])
    message = f"{len(leaked):,} training rows are held out too, and are left out of training"
    cache.notes.append(Finding("eval-leakage", "note", f"{message} (first: {cache.where_is(leaked[0])})"))
    return Rows(cache, only(train.spans, ~is_held))


def lay_out(
    data: Data, opts: Options, block_size: int, cuts: bool
) -> tuple[Split, Split | None, list[Source]]:
    """Lay the rows out in sequences. Returns the training split, the validation split and the sources."""

    def split(rows: Rows) -> Split:
        return Split(*rows, block_size, opts.packing, cuts)

    sources: list[Source] = []
    for name, _, train, held in data.sources:
        train_split = split(train)
        if sources and opts.validation_file and sources[0].validation is not None:
            validation: Split | None = sources[0].validation  # all sources share one --validation_file
        else:
            validation = split(held) if held else None
        sources.append(Source(name, train_split, validation))
    if not opts.mix:
        return sources[0].train, sources[0].validation, sources
    mix = Mix([source.train for source in sources], [source.weight for source in data.sources])
    parts = [source.validation for source in sources if source.validation is not None]
    if opts.validation_file or not parts:
        return mix, sources[0].validation, sources
    return mix, Mix(parts, [1] * len(parts)), sources


def examples_of(split: Split, opts: Options) -> Iterator[Example]:
    """Read the rows of a split again, with all their columns. A text file has no rows, and gives none."""
    cache = split.cache
    columns = replace(columns_of(opts), kept=())
    learned = np.setdiff1d(split.rows, split.unlearned)
    wanted = Counter(cache.rows["alike"][first_of_rows(cache, learned)].tolist())
    for example in sound_examples(cache.files, opts, columns):
        alike, _ = loose_hashes(example, 0)
        if wanted[alike]:
            wanted[alike] -= 1
            yield example


def _names(paths: list[str]) -> list[str]:
    """A short name for each source: its file's stem, or its whole path where the stem is not distinct."""
    stems = [Path(path).name.partition(".")[0] for path in paths]
    return [
        stem if stems.count(stem) == 1 and stem.strip("*") else path
        for stem, path in zip(stems, paths, strict=True)
    ]


def _require_flags_honoured(opts: Options, caches: list[Corpus]) -> None:
    """Refuse data flags that would have no effect on this data."""
    masks_prompts = "train_on_prompt" in opts.given and not opts.train_on_prompt
    if masks_prompts and opts.data_rules.keeps_tokens and not any(cache.stays_whole for cache in caches):
        message = "only answers are to be learned, but this data is running text, which marks none"
        fix = "give rows of messages; to learn all the text, drop --assistant_only_loss or its like"
        raise bad_data(message, fix)
    for name in filter(None, (opts.text_column, opts.prompt_column, opts.response_column)):
        if opts.mix and not any(cache.tally.count(f"column:{name}") for cache in caches):
            raise bad_data(
                f"no source of the mix is read from the column {name!r}", "correct or drop that flag"
            )


def _open_once_per_machine(
    files: list[Path], template: Template, opts: Options, limit: int | None, reach: float, ranks: Ranks
) -> Corpus:
    """One rank hashes the data and verifies or builds the cache; ranks that see the same files read that."""
    if ranks.size == 1:
        return open_cache(files, template, opts, limit, reach)
    seen = [socket.gethostname(), *(path.resolve() for path in (*files, cache_root(opts)))]
    places = ranks.gather(storage.hash_value([seen, template.tokenizer_hash(), template.source]))
    leader = places.index(places[ranks.rank])
    own: list[Corpus] = []  # holds the corpus once this rank, as a leader, has opened it

    def lead(opts: Options) -> Any:
        if ranks.rank == leader and not own:
            own.append(open_cache(files, template, opts, limit, reach))
        return [list(map(str, own[0].folders)), own[0].key] if own else None

    if opts.overwrite_cache:  # only the first rank overwrites, since machines may share a disk
        ranks.on_first(lambda: lead(opts))
    opts = replace(opts, overwrite_cache=False)
    folders, key = ranks.on_each(lambda: lead(opts))[leader]
    if own:
        return own[0]
    if all(map(os.path.isdir, folders)):
        return Corpus(files, list(map(Path, folders)), key, opts.keep_column)
    # Containers may share a host name without sharing their files.
    return open_cache(files, template, opts, limit, reach)

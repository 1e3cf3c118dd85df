"""The token cache: keyed by content, written once and atomically, verified when opened, memory-mapped."""

import math
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from surefit.base import storage
from surefit.base.errors import Finding, UserError, bad_data
from surefit.data import shards
from surefit.data.files import suffix
from surefit.data.sampling import columns_of, sound_examples
from surefit.data.shards import Corpus
from surefit.data.templates import Template
from surefit.data.tokenizing import DOCUMENT, ROW
from surefit.options import Options

FORMAT = 4  # raise it whenever the same input would give other tokens or files
MANIFEST = "manifest.json"


@dataclass
class Cache:
    folder: Path
    files: list[Path]
    manifest: dict[str, Any]
    notes: list[Finding]

    def __post_init__(self) -> None:
        self.kind: str = self.manifest["kind"]
        self.survey: dict[str, Any] = self.manifest["survey"]
        self.ids = np.memmap(self.folder / "ids.bin", "<i4", "r")
        self.labels = self.ids if self.kind == "text" else np.memmap(self.folder / "labels.bin", "<i4", "r")
        self.documents = np.memmap(self.folder / "documents.bin", DOCUMENT, "r")
        self.counts = np.fromfile(self.folder / "counts.bin", "<i8")  # uses of each token
        self.stays_whole: bool = self.manifest["stays_whole"]  # a document is never spread over blocks
        self.rows = np.memmap(self.folder / "rows.bin", ROW, "r")
        self.columns: dict[str, np.ndarray] = {}  # a number for each document
        if names := self.manifest["kept"]:
            table = np.memmap(self.folder / "columns.bin", "<f4", "r").reshape(-1, len(names))
            self.columns = dict(zip(names, table.T, strict=True))

    @cached_property
    def task_rows(self) -> list[bytes]:
        """Each row as JSON, if a task made the documents."""
        return (self.folder / "fields.bin").read_bytes().splitlines()

    def where(self, file: int, line: int) -> str:
        return f"{self.files[file]}, line {line}" if line else str(self.files[file])

    def where_is(self, document: int) -> str:
        return self.where(*self.documents[document][["file", "line"]])


def cache_root(opts: Options) -> Path:
    return Path(opts.data_cache_dir or storage.cache_home()).expanduser()


def open_cache(
    files: list[Path], template: Template, opts: Options, limit: int | None, reach: float = math.inf
) -> Cache:
    """The tokens of `limit` rows of `files`, tokenized now if no sound cache holds them.

    `reach` is the most tokens that a sequence can have. It is in a cache's name only if it cut a row short.
    """
    hashes = _hash_files(files)
    settings = _settings(template, opts, limit) | _of_the_task(files, opts)
    parts = {"data": storage.hash_value(hashes)} | settings
    source = [str(path.resolve()) for path in files]
    folder = cache_root(opts) / storage.hash_value(parts)
    if folder.exists() and not os.access(folder, os.R_OK):  # another user has cached the same data
        folder = folder.with_name(f"{folder.name}-{os.getuid()}")
    cut_short = folder.with_name(f"{folder.name}-within-{reach}")
    notes: list[Finding] = []

    def find() -> Cache | None:
        found = folder if folder.exists() else cut_short
        manifest = None if opts.overwrite_cache else _sound_manifest(found, notes)
        return Cache(found, files, manifest, notes) if manifest else None

    try:
        # A whole cache needs no lock, and so may be read-only.
        if not (cache := find()):
            folder.parent.mkdir(parents=True, exist_ok=True)
            if not opts.data_cache_dir:  # this also closes the caches that earlier releases left readable
                folder.parent.chmod(0o700)
            with FileLock(folder.with_suffix(".lock")):
                notes.clear()
                if not (cache := find()):
                    notes += [] if notes or opts.overwrite_cache else _what_changed(folder, parts, source)
                    partial = cut_short.with_suffix(".partial")
                    content = _build(partial, Corpus(files, hashes, settings, limit, reach), template, opts)
                    written = cut_short if content["is_cut_short"] else folder
                    storage.remove(folder)  # if it is here, it is damaged or is to be overwritten
                    _seal(partial, written, content | {"parts": parts, "source": source})
                    cache = Cache(written, files, storage.read_json(written / MANIFEST), notes)
    except OSError as error:
        raise UserError(
            f"the token cache cannot be written in {folder.parent}: {error.strerror}",
            "free some space there, or pass another --data_cache_dir",
            "disk-space",
        ) from None
    cache.notes += _of_bad_rows(cache.manifest, opts) + [Finding(**note) for note in cache.manifest["notes"]]
    return cache


def _build(partial: Path, corpus: Corpus, template: Template, opts: Options) -> dict[str, Any]:
    """After a kill or a full disk, `partial` stays, and the next build goes on from it."""
    try:
        content = shards.build(partial, corpus, template, opts)
        if _hash_files(corpus.files) != corpus.hashes:
            storage.remove(partial)
            raise bad_data(f"{corpus.files[0]} changed while it was read", "run again once it is written")
        if not content["kind"] and content["bad_rows"]:
            raise _broken(content["bad_rows"], content["first_bad_rows"])
        if not content["kind"]:
            raise bad_data(
                f"every row of {corpus.files[0]} is empty", "check --text_column, or fill the file"
            )
    except UserError:
        if len(corpus.files) == 1:  # of several, those before the faulty one will serve again
            storage.remove(partial)
        raise
    return content | {"format": FORMAT}


def _seal(partial: Path, folder: Path, content: dict[str, Any]) -> None:
    storage.seal(partial, MANIFEST, content)
    for path in partial.iterdir():
        path.chmod(0o600)
    storage.commit(partial, folder)


def _of_bad_rows(manifest: dict[str, Any], opts: Options) -> list[Finding]:
    if not (count := manifest["bad_rows"]):
        return []
    if opts.data_rules.keeps_tokens and not opts.skip_bad_rows:
        raise _broken(count, manifest["first_bad_rows"], "; --skip_bad_rows goes on without them")
    message = f"{count:,} broken rows are left out (first: {manifest['first_bad_rows'][0][0]})"
    return [Finding("bad-data", "warning", message, "a new run without --skip_bad_rows lists more of them")]


def _broken(count: int, first: list[list[str]], way_on: str = "") -> UserError:
    """`first` are the arguments of their errors."""
    listed = "".join(f"\n  {message}" for message, *_ in first) + "\n  and so on" * (count > len(first))
    fixes = "; ".join(dict.fromkeys(fix for _, fix, _ in first))
    return UserError(
        f"{count:,} rows are broken:{listed}" if count > 1 else first[0][0], fixes + way_on, first[0][2]
    )


def _hash_files(files: list[Path]) -> list[tuple[str, str]]:
    try:
        return [(suffix(path), storage.hash_file(path)) for path in files]
    except OSError as error:
        message = f"{error.filename} cannot be read: {error.strerror}"
        raise bad_data(message, "check its permissions") from None


def _of_the_task(files: list[Path], opts: Options) -> dict[str, Any]:
    """A task's part of the cache key. Its output is hashed, since its code may read any flag or helper."""
    if not (opts.task and opts.task.documents):
        return {"task": opts.task.sample_tokens} if opts.task and opts.task.samples else {}
    documents = (each for first in sound_examples(files, opts) for each in (first, *first.others))
    parts = ([each.messages, each.tools, each.template_kwargs, each.ids, each.labels] for each in documents)
    return {"task": storage.hash_parts(storage.hash_value(part).encode() for part in parts)}


def _settings(template: Template, opts: Options, limit: int | None) -> dict[str, Any]:
    """All but the data that decides a token."""
    columns = [opts.text_column, opts.prompt_column, opts.response_column]
    options: list[Any] = [columns, opts.train_on_prompt, opts.encoding, limit, *opts.keep_column]
    options += [{"ignored": sorted(opts.ignore_field)}] if opts.ignore_field else []
    options += [{"optional": True}] if opts.mix and any(columns) else []
    options += [{"seed": opts.seed}] if limit else []
    options += [opts.data_rules.number]
    options += template.traits
    options += ["needs answers"] if columns_of(opts).needs_answers else []
    reads_clock = template.dated_source != template.source
    return {
        "tokenizer": template.tokenizer_hash(),
        "template": storage.hash_value([template.source, template.tokenizer.special_tokens_map]),
        "date": storage.hash_value(template.dated_source) if reads_clock else None,
        "options": storage.hash_value(options),
        "format": FORMAT,
    }


def _sound_manifest(folder: Path, notes: list[Finding]) -> dict[str, Any] | None:
    try:
        return storage.verify(folder, MANIFEST) if folder.exists() else None
    except storage.Damaged as damage:
        notes.append(Finding("stale-cache", "warning", f"in the cache {folder}, {damage}; it was rebuilt"))
        return None


def _what_changed(folder: Path, parts: dict[str, Any], source: list[str]) -> list[Finding]:
    """A note on what has changed since the same files were last cached."""
    earlier = {path: storage.read_json(path) for path in folder.parent.glob(f"*/{MANIFEST}")}
    related = [path for path, then in earlier.items() if {*then.get("source", [""])} <= {*source}]
    # Another task reads the same files in another way, and its cache is as good as ever.
    kind = type(parts.get("task"))
    related = [path for path in related if type(earlier[path].get("parts", {}).get("task")) is kind]
    if not related:
        return []
    newest = max(related, key=lambda path: path.stat().st_mtime_ns)
    then = earlier[newest].get("parts", {})
    if not (changed := [name for name in parts if then.get(name) != parts[name] and name != "format"]):
        return []
    message = f"the {' and the '.join(changed)} changed since {source[0]} was cached; it was tokenized again"
    if earlier[newest]["source"] != source:
        message = f"files were added since {earlier[newest]['source'][0]} was cached"
    return [Finding("stale-cache", "note", message, f"the old cache can be deleted: {newest.parent}")]

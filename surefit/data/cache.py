"""The token cache: keyed by content, written once and atomically, verified when opened, memory-mapped."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock

from surefit.base import machine, storage
from surefit.base.errors import Finding, UserError, bad_data
from surefit.data.files import suffix
from surefit.data.reading import read_examples
from surefit.data.schema import Columns, Example
from surefit.data.survey import Survey
from surefit.data.templates import Template, Tokens
from surefit.options import Options

FORMAT = 1  # raise it whenever the same input would give other tokens or files
MANIFEST = "manifest.json"
# `line` is 0 for a document that is a whole file.
DOCUMENT = np.dtype([("end", "<i8"), ("hash", "<u8"), ("file", "<i4"), ("line", "<i4")])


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
        self.columns: dict[str, np.ndarray] = {}  # a number for each document
        if names := self.manifest.get("kept"):
            table = np.memmap(self.folder / "columns.bin", "<f4", "r").reshape(-1, len(names))
            self.columns = dict(zip(names, table.T, strict=True))

    def where(self, file: int, line: int) -> str:
        return f"{self.files[file]}, line {line}" if line else str(self.files[file])

    def where_is(self, document: int) -> str:
        return self.where(*self.documents[document][["file", "line"]])


def cache_root(opts: Options) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "surefit")
    return Path(opts.data_cache_dir or default).expanduser()


def open_cache(files: list[Path], template: Template, opts: Options, limit: int | None) -> Cache:
    """The tokens of the first `limit` rows of `files`, tokenized now if no sound cache holds them."""
    parts = _parts(files, template, opts, limit)
    folder = cache_root(opts) / storage.hash_value(parts)
    source = [str(path.resolve()) for path in files]
    notes: list[Finding] = []
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            manifest = None if opts.overwrite_cache else _reusable(folder, source, parts, notes)
            if manifest is None:
                partial = folder.with_suffix(".partial")
                storage.remove(partial)
                partial.mkdir()
                try:
                    content = _build(partial, files, template, opts, limit)
                    if _parts(files, template, opts, limit) != parts:
                        raise bad_data(
                            f"{files[0]} changed while it was read", "run again once it is written"
                        )
                    storage.seal(partial, MANIFEST, content | {"parts": parts, "source": source})
                    storage.commit(partial, folder)
                finally:
                    storage.remove(partial)
                manifest = storage.read_json(folder / MANIFEST)
            return Cache(folder, files, manifest, notes + [Finding(**note) for note in manifest["notes"]])
    except OSError as error:
        raise UserError(
            f"the token cache cannot be written in {folder.parent}: {error.strerror}",
            "free some space there, or pass another --data_cache_dir",
            "disk-space",
        ) from None


def _parts(files: list[Path], template: Template, opts: Options, limit: int | None) -> dict[str, Any]:
    try:
        data = [(suffix(path), storage.hash_file(path)) for path in files]
    except OSError as error:
        raise bad_data(
            f"{error.filename} cannot be read: {error.strerror}", "check its permissions"
        ) from None
    columns = [opts.text_column, opts.prompt_column, opts.response_column]
    options = [columns, opts.train_on_prompt, opts.encoding, limit, *opts.keep_column]
    return {
        "data": storage.hash_value(data),
        "tokenizer": template.tokenizer_hash(),
        "template": storage.hash_value([template.source, template.tokenizer.special_tokens_map]),
        "options": storage.hash_value(options),
        "format": FORMAT,
    }


def _reusable(folder: Path, source: list[str], parts: dict, notes: list[Finding]) -> dict[str, Any] | None:
    """The manifest of a sound cache. Otherwise None, with a note if an earlier cache is out of date."""
    if folder.exists():
        try:
            return storage.verify(folder, MANIFEST)
        except storage.Damaged as damage:
            notes.append(
                Finding("stale-cache", "warning", f"in the cache {folder}, {damage}; it was rebuilt")
            )
            return None
    earlier = {path: storage.read_json(path) for path in folder.parent.glob(f"*/{MANIFEST}")}
    if same_files := [path for path, manifest in earlier.items() if manifest.get("source") == source]:
        newest = max(same_files, key=lambda path: path.stat().st_mtime_ns)
        changed = [name for name in parts if earlier[newest].get("parts", {}).get(name) != parts[name]]
        message = (
            f"the {' and the '.join(changed)} changed since {source[0]} was cached; it was tokenized again"
        )
        notes.append(
            Finding("stale-cache", "note", message, f"the old cache can be deleted: {newest.parent}")
        )
    return None


def _build(folder: Path, files: list[Path], template: Template, opts: Options, limit: int | None) -> dict:
    notes: list[Finding] = []
    survey, kind, end = Survey(template), None, 0
    numbers = {path: number for number, path in enumerate(files)}
    content = xxhash.xxh3_64()
    with (
        open(folder / "ids.bin", "wb") as ids_file,
        open(folder / "labels.bin", "wb") as labels_file,
        open(folder / "documents.bin", "wb") as documents_file,
        open(folder / "columns.bin", "wb") as columns_file,
    ):
        for example, (ids, labels) in _tokenized(_examples(files, opts, limit, notes), template, opts):
            number = numbers[example.path]
            if not example.whole_file and not (
                example.ids or example.messages or (example.text or "").strip()
            ):
                survey.note("empty-row", number, example.line)
                continue
            if example.whole_file and opts.keep_column:
                message = f"{example.path} is running text, and has no column {opts.keep_column[0]!r}"
                raise bad_data(message, "drop --keep_column, or give rows with a text and that column")
            kind = kind or example.kind
            if example.kind != kind:
                raise bad_data(
                    f"{example.path} holds {example.kind}, but the files before it hold {kind}",
                    "train on one kind of data at a time",
                )
            survey.read(number, example, ids, labels)
            ids_file.write(ids.tobytes())
            if kind != "text":
                labels_file.write(labels.tobytes())
            end += len(ids)
            content.update(ids.tobytes())
            if example.last:
                entry = (end, content.intdigest(), number, 0 if example.whole_file else example.line)
                documents_file.write(np.array([entry], DOCUMENT).tobytes())
                columns_file.write(np.array(example.numbers, "<f4").tobytes())
                content.reset()
    if not end:
        raise bad_data(f"every row of {files[0]} is empty", "check --text_column, or fill the file")
    (folder / "counts.bin").write_bytes(survey.counts.tobytes())
    findings = [asdict(note) for note in notes]
    return {
        "format": FORMAT,
        "kind": kind,
        "kept": opts.keep_column,
        "survey": survey.summary(),
        "notes": findings,
    }


def _examples(files: list[Path], opts: Options, limit: int | None, notes: list[Finding]) -> Iterator[Example]:
    rows = 0
    columns = Columns(opts.text_column, opts.prompt_column, opts.response_column, opts.keep_column)
    for path in files:
        for example in read_examples(path, columns, opts.encoding, notes):
            yield example
            rows += example.last
            if rows == limit:
                return


def _tokenized(
    examples: Iterator[Example], template: Template, opts: Options
) -> Iterator[tuple[Example, Tokens]]:
    """Tokenize in groups of bounded size, in the background, so that reading and tokenizing overlap."""
    group_size = machine.cores() << 17  # characters
    waiting: deque[tuple[list[Example], Future]] = deque()
    with ThreadPoolExecutor(2) as pool:
        while True:
            group, size = [], 0
            for example in examples:
                group.append(example)
                size += 64 + sum(map(len, example.texts)) + len(example.ids or ())
                if size >= group_size:
                    break
            waiting.append((group, pool.submit(template.tokenize, group, opts.train_on_prompt)))
            while len(waiting) > (2 if group else 0):
                done, tokens = waiting.popleft()
                yield from zip(done, tokens.result(), strict=True)
            if not group:
                return

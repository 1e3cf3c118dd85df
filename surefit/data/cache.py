"""The token cache: keyed by content, written once and atomically, verified when opened, memory-mapped."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock

from surefit.base import machine, storage
from surefit.base.errors import Finding, Reject, UserError, bad_data
from surefit.data.files import suffix
from surefit.data.reading import read_examples
from surefit.data.schema import Columns, Example
from surefit.data.survey import Survey
from surefit.data.templates import Template, Tokenized
from surefit.options import Options

FORMAT = 2  # raise it whenever the same input would give other tokens or files
MANIFEST = "manifest.json"
# `line` is 0 for a document that is a whole file.
DOCUMENT = np.dtype([("end", "<i8"), ("hash", "<u8"), ("file", "<i4"), ("line", "<i4")])
# For each document too: its row's number, and hashes of that row and its prompt, less case and white space.
ROW = np.dtype([("number", "<i8"), ("alike", "<u8"), ("prompt", "<u8")])
SHOWN_BAD_ROWS = 5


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
        self.stays_whole: bool = self.manifest.get("stays_whole", self.kind == "examples")  # of a document
        if (self.folder / "rows.bin").exists():
            self.rows: np.ndarray = np.memmap(self.folder / "rows.bin", ROW, "r")
        else:  # running text in format 1
            self.rows = np.zeros(len(self.documents), ROW)
            self.rows["number"], self.rows["alike"] = np.arange(len(self.rows)), self.documents["hash"]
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
            older = cache_root(opts) / storage.hash_value(parts | {"format": 1})
            folder = older if not folder.exists() and _is_still_right(older) else folder
            manifest = None if opts.overwrite_cache else _reusable(folder, source, parts, notes)
            if manifest is None:
                folder = _write(
                    folder, older, files, template, opts, limit, {"parts": parts, "source": source}
                )
                manifest = storage.read_json(folder / MANIFEST)
            notes += _of_bad_rows(manifest, opts)
            return Cache(folder, files, manifest, notes + [Finding(**note) for note in manifest["notes"]])
    except OSError as error:
        raise UserError(
            f"the token cache cannot be written in {folder.parent}: {error.strerror}",
            "free some space there, or pass another --data_cache_dir",
            "disk-space",
        ) from None


def _is_still_right(older: Path) -> bool:
    """Of a cache under format 1's name. Running text is read as it was; other data must be read again."""
    manifest = storage.read_json(older / MANIFEST)
    return manifest.get("kind") == "text" or manifest.get("format") == FORMAT


def _write(
    folder: Path,
    older: Path,
    files: list[Path],
    template: Template,
    opts: Options,
    limit: int | None,
    origin: dict,
) -> Path:
    """If format 1 had the same tokens, its cache is brought up to date, and none is added beside it."""
    partial = folder.with_suffix(".partial")
    storage.remove(partial)
    partial.mkdir()
    try:
        content = _build(partial, files, template, opts, limit)
        if _parts(files, template, opts, limit) != origin["parts"]:
            raise bad_data(f"{files[0]} changed while it was read", "run again once it is written")
        if then := storage.read_json(older / MANIFEST).get("files"):
            is_same = all(
                then.get(name) == storage.hash_file(partial / name) for name in ("ids.bin", "labels.bin")
            )
            is_same &= content["stays_whole"] == (content["kind"] == "examples")
            folder, content["as_in_format_1"] = older if is_same else folder, is_same
        storage.seal(partial, MANIFEST, content | origin)
        storage.commit(partial, folder)
    finally:
        storage.remove(partial)
    return folder


def _of_bad_rows(manifest: dict[str, Any], opts: Options) -> list[Finding]:
    if not (count := manifest.get("bad_rows", 0)):
        return []
    if not opts.skip_bad_rows:
        raise _broken(count, manifest["first_bad_rows"], "; --skip_bad_rows goes on without them")
    message = f"{count:,} broken rows are left out, as asked (first: {manifest['first_bad_rows'][0][0]})"
    return [Finding("bad-data", "warning", message, "run without --skip_bad_rows to see more of them")]


def _broken(count: int, first: list[list[str]], way_on: str = "") -> UserError:
    """`first` are the arguments of their errors."""
    listed = "".join(f"\n  {message}" for message, *_ in first) + "\n  and so on" * (count > len(first))
    fixes = "; ".join(dict.fromkeys(fix for _, fix, _ in first))
    return UserError(
        f"{count:,} rows are broken:{listed}" if count > 1 else first[0][0], fixes + way_on, first[0][2]
    )


def _parts(files: list[Path], template: Template, opts: Options, limit: int | None) -> dict[str, Any]:
    try:
        data = [(suffix(path), storage.hash_file(path)) for path in files]
    except OSError as error:
        raise bad_data(
            f"{error.filename} cannot be read: {error.strerror}", "check its permissions"
        ) from None
    columns = [opts.text_column, opts.prompt_column, opts.response_column]
    options: list[Any] = [columns, opts.train_on_prompt, opts.encoding, limit, *opts.keep_column]
    options += [{"ignored": sorted(opts.ignore_field)}] if opts.ignore_field else []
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
        if changed == ["format"]:  # which is no news of the user's files
            return None
        what = " and the ".join(name for name in changed if name != "format")
        message = f"the {what} changed since {source[0]} was cached; it was tokenized again"
        notes.append(
            Finding("stale-cache", "note", message, f"the old cache can be deleted: {newest.parent}")
        )
    return None


def _build(folder: Path, files: list[Path], template: Template, opts: Options, limit: int | None) -> dict:
    notes: list[Finding] = []
    survey, bad, kind, end, row, stays_whole = Survey(template), _BadRows(), None, 0, 0, False
    numbers = {path: number for number, path in enumerate(files)}
    content = xxhash.xxh3_64()
    with ExitStack() as stack:
        names = ("ids", "labels", "documents", "rows", "columns")
        out = {name: stack.enter_context(open(folder / f"{name}.bin", "wb")) for name in names}
        for example, result in _tokenized(_examples(files, opts, limit, notes, bad.add), template, opts):
            number = numbers[example.path]
            if isinstance(result, UserError):
                bad.add(result)
                continue
            is_empty = not (
                example.whole_file or example.ids or example.messages or (example.text or "").strip()
            )
            if is_empty or not result.documents:
                survey.note("empty-row" if is_empty else "unweighted", number, example.line)
                continue
            kind = kind or example.kind
            _refuse_misfit(example, kind, opts)
            stays_whole |= kind == "examples" or example.is_labelled
            *earlier, (ids, labels) = result.documents
            if earlier:
                example.read_anew.add("turns that the template rewrites")
            survey.read_row(number, example, result.layout)
            survey.read(number, example, ids, labels)
            for document in earlier:
                survey.count_tokens(number, example, *document)
            content.update(ids.tobytes())  # a row's documents all go by its last, and so stay together
            hashes = content.intdigest(), *_loose_hashes(example, content.intdigest())
            for ids, labels in result.documents:
                out["ids"].write(ids.tobytes())
                out["labels"].write(b"" if kind == "text" else labels.tobytes())
                end += len(ids)
                if example.last:
                    entry = (end, hashes[0], number, 0 if example.whole_file else example.line)
                    out["documents"].write(np.array([entry], DOCUMENT).tobytes())
                    out["rows"].write(np.array([(row, *hashes[1:])], ROW).tobytes())
                    out["columns"].write(np.array(example.numbers, "<f4").tobytes())
            if example.last:
                row += 1
                content.reset()
    if not end and bad.count:
        raise _broken(bad.count, bad.first)
    if not end:
        raise bad_data(f"every row of {files[0]} is empty", "check --text_column, or fill the file")
    (folder / "counts.bin").write_bytes(survey.counts.tobytes())
    return {
        "format": FORMAT,
        "kind": kind,
        "stays_whole": stays_whole,
        "kept": opts.keep_column,
        "survey": survey.summary(),
        "notes": [asdict(note) for note in notes],
        "bad_rows": bad.count,
        "first_bad_rows": bad.first,
    }


@dataclass
class _BadRows:
    count: int = 0
    first: list[list[str]] = field(default_factory=list)

    def add(self, error: UserError) -> None:
        self.count += 1
        if len(self.first) < SHOWN_BAD_ROWS:
            self.first.append(list(error.args))


def _refuse_misfit(example: Example, kind: str, opts: Options) -> None:
    if example.whole_file and opts.keep_column:
        message = f"{example.path} is running text, and has no column {opts.keep_column[0]!r}"
        raise bad_data(message, "drop --keep_column, or give rows with a text and that column")
    if example.kind != kind:
        message = f"{example.path} holds {example.kind}, but the files before it hold {kind}"
        raise bad_data(message, "train on one kind of data at a time")


def _loose_hashes(example: Example, exact: int) -> tuple[int, int]:
    """Of the row, and of all before its last answer, whatever their case and white space."""
    if example.whole_file or example.ids is not None:
        return exact, 0
    texts = [" ".join(text.casefold().split()) for text in example.texts]
    for index, turn in enumerate(example.messages):
        texts[index] += str(turn.get("tool_calls", "")) + turn.get("reasoning", "")
    last = max(
        (index for index, turn in enumerate(example.messages) if turn["role"] == "assistant"), default=0
    )
    row, prompt = (
        xxhash.xxh3_64_intdigest("\0".join(part).encode())
        for part in ([*texts, str(example.tools)], texts[:last])
    )
    return row, prompt if last else 0


def _examples(
    files: list[Path], opts: Options, limit: int | None, notes: list[Finding], reject: Reject
) -> Iterator[Example]:
    rows = 0
    columns = Columns(
        opts.text_column, opts.prompt_column, opts.response_column, opts.keep_column, opts.ignore_field
    )
    for path in files:
        for example in read_examples(path, columns, opts.encoding, notes, reject):
            yield example
            rows += example.last
            if rows == limit:
                return


def _tokenized(
    examples: Iterator[Example], template: Template, opts: Options
) -> Iterator[tuple[Example, Tokenized | UserError]]:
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
            waiting.append((group, pool.submit(template.tokenize_rows, group, opts.train_on_prompt)))
            while len(waiting) > (2 if group else 0):
                done, tokens = waiting.popleft()
                yield from zip(done, tokens.result(), strict=True)
            if not group:
                return

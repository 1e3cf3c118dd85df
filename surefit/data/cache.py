"""The token cache. A corpus is a list of sealed parts, each named by its files' bytes and the settings.

A new file, a kill during a build and a damaged part all come to one question: is this part there, and sound?
"""

import math
import os
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock

from surefit.base import console, storage
from surefit.base.errors import Finding, UserError, bad_data
from surefit.data.corpus import MANIFEST, Corpus
from surefit.data.files import suffix
from surefit.data.sampling import columns_of, sound_examples
from surefit.data.templates import Template
from surefit.data.tokenizing import CUT_SHORT, Tokenizing
from surefit.options import Options

FORMAT = 4  # raise it whenever the same input would give other tokens or files
PART = 16 << 20  # bytes of text that small files share, on average
FileHash = tuple[str, str]  # of its format and its bytes


def cache_root(opts: Options) -> Path:
    return Path(opts.data_cache_dir or storage.cache_home()).expanduser()


def open_cache(
    files: list[Path], template: Template, opts: Options, limit: int | None, reach: float = math.inf
) -> Corpus:
    """The tokens of `limit` rows of `files`. Each part is tokenized now, unless it is there and sound.

    `reach` is the most tokens that a sequence can have. It is in a part's name only if it cut a row short.
    """
    hashes = {path: _hash(path) for path in files}
    settings = _settings(template, opts, limit)
    builder = _Builder(files, Tokenizing(template, opts, limit, reach))
    folders, tasks = [], []
    try:
        with console.heartbeat(builder.progress):
            for own in [files] if limit else _grouped(files, hashes):  # rows are drawn from all the files
                tasks.append(_of_the_task(own, opts))
                key = {"data": [hashes[path] for path in own], "task": tasks[-1]} | settings
                folders.append(builder.part(own, key))
    except OSError as error:
        message = f"the token cache cannot be written in {builder.root}: {error.strerror}"
        fix = "free some space there, or pass another --data_cache_dir"
        raise UserError(message, fix, "disk-space") from None
    whole = {"data": storage.hash_value([hashes[path] for path in files]), "task": tasks} | settings
    corpus = Corpus(files, folders, whole, opts.keep_column)
    skips_broken = opts.skip_bad_rows or not opts.data_rules.keeps_tokens  # a run that has begun must resume
    corpus.notes = builder.notes or builder.what_changed(folders)
    corpus.notes += corpus.tally.report(skips_broken, bool(corpus.kind))
    if not corpus.kind:
        raise bad_data(f"every row of {files[0]} is empty", "check --text_column, or fill the file")
    return corpus


def _hash(path: Path) -> FileHash:
    try:
        return suffix(path), storage.hash_file(path)
    except OSError as error:
        raise bad_data(f"{path} cannot be read: {error.strerror}", "check its permissions") from None


def _text_size(path: Path) -> float:
    """A low estimate of the unpacked size. Compression seldom shrinks text by less than 2.5 times."""
    is_packed = suffix(path) != path.suffix.lower() or suffix(path) in (".parquet", ".xlsx")
    return os.path.getsize(path) * (2.5 if is_packed else 1)


def _grouped(files: list[Path], hashes: dict[Path, FileHash]) -> list[list[Path]]:
    """A file's own hash and size decide whether it ends a part, so a new file changes no other part."""
    groups: list[list[Path]] = [[]]
    for path in files:
        share = _text_size(path) / PART
        if share >= 1:
            groups.append([])
        groups[-1].append(path)
        if int(hashes[path][1], 16) / 2**128 < share:
            groups.append([])
    return [group for group in groups if group]


def _of_the_task(files: list[Path], opts: Options) -> str | int | None:
    """A task's part of the name. Its output is hashed, since its code may read any flag or helper."""
    if not (opts.task and opts.task.documents):
        return opts.task.sample_tokens if opts.task and opts.task.samples else None
    documents = (each for first in sound_examples(files, opts) for each in (first, *first.others))
    parts = ([each.messages, each.tools, each.template_kwargs, each.ids, each.labels] for each in documents)
    return storage.hash_parts(storage.hash_value(part).encode() for part in parts)


def _settings(template: Template, opts: Options, limit: int | None) -> dict[str, Any]:
    """All but the data that decides a token."""
    columns = vars(columns_of(opts)) | {"task": None, "rules": opts.data_rules.number}
    options = [columns, opts.train_on_prompt, opts.encoding, limit and [limit, opts.seed], template.traits]
    reads_clock = template.dated_source != template.source
    return {
        "tokenizer": template.tokenizer_hash(),
        "template": storage.hash_value([template.source, template.tokenizer.special_tokens_map]),
        "date": storage.hash_value(template.dated_source) if reads_clock else None,
        "options": storage.hash_value([options, FORMAT]),
    }


class _Builder:
    """Finds or builds the parts of one corpus, in their order."""

    def __init__(self, files: list[Path], tokenizing: Tokenizing) -> None:
        self.files, self.tokenizing, self.opts = files, tokenizing, tokenizing.opts
        self.root = cache_root(self.opts)
        self.notes: list[Finding] = []
        self._done = 0  # files
        self._left, self._read = sum(map(_text_size, files)), 0.0  # bytes of text
        self._first_built: dict[str, Any] | None = None  # the key of that part

    def progress(self) -> str:
        tokens = self.tokenizing.written["ids"] // 4
        return f"tokenizing: {self._done:,} of {len(self.files):,} files are done, with {tokens:,} new tokens"

    def part(self, files: list[Path], key: dict[str, Any]) -> Path:
        whole = self.root / storage.hash_value(key)
        if whole.exists() and not os.access(whole, os.R_OK):  # another user has cached the same data
            whole = whole.with_name(f"{whole.name}-{os.getuid()}")
        cut_short = whole.with_name(f"{whole.name}-within-{self.tokenizing.reach}")

        def find() -> Path | None:
            return next(filter(self._is_sound, (whole, cut_short)), None)

        # A sound part needs no lock, and so may be read-only.
        if not (found := find()):
            self.root.mkdir(parents=True, exist_ok=True)
            if not self.opts.data_cache_dir:
                self.root.chmod(0o700)
            with FileLock(whole.with_suffix(".lock")):
                found = find() or self._build(files, key, whole, cut_short)
        self._done += len(files)
        self._left -= sum(map(_text_size, files))
        return found

    def _is_sound(self, folder: Path) -> bool:
        if self.opts.overwrite_cache or not folder.exists():
            return False
        try:
            storage.verify(folder, MANIFEST)
        except storage.Damaged as damage:
            message = f"in the cache {folder}, {damage}; it was rebuilt"
            self.notes = [Finding("stale-cache", "warning", message)]
            return False
        return True

    def _build(self, files: list[Path], key: dict[str, Any], whole: Path, cut_short: Path) -> Path:
        partial = whole.with_suffix(".partial")
        storage.remove(partial)  # a kill leaves it
        partial.mkdir(0o700)  # the tokens and the sampled rows are as private as the data
        try:
            self._require_room()
            content = self.tokenizing.write(files, partial)
            if list(map(_hash, files)) != key["data"]:
                raise bad_data(f"{files[0]} changed while it was read", "run again once it is written")
            source = [str(path.resolve()) for path in files]
            storage.seal(partial, MANIFEST, content | {"key": key, "source": source})
            for path in partial.iterdir():
                path.chmod(0o600)
            storage.remove(whole)  # if it is here, it is damaged or is to be overwritten
            folder = cut_short if CUT_SHORT in content["tally"] else whole
            storage.commit(partial, folder)
        finally:
            storage.remove(partial)
        self._read += sum(map(_text_size, files))
        self._first_built = self._first_built or storage.read_json(folder / MANIFEST)["key"]
        return folder

    def _require_room(self) -> None:
        """Estimate the cache's size from the parts so far; until 16 MiB are read, from a low guess."""
        if self.tokenizing.limit or "disk-space" in self.opts.ignore_check:
            return
        needed = self._left * (self.tokenizing.written.total() / self._read if self._read > 2**24 else 0.8)
        if needed > (free := shutil.disk_usage(self.root).free):
            raise UserError(
                f"the token cache needs about {console.gib(needed)} more, and {self.root} has "
                f"{console.gib(free)} free",
                "free some space, or pass another --data_cache_dir; or to try, --ignore_check disk-space",
                "disk-space",
            )

    def what_changed(self, used: list[Path]) -> list[Finding]:
        """If anything was tokenized: a note on what has changed since the same files were last cached."""
        if not (now := self._first_built):
            return []
        source = {str(path.resolve()) for path in self.files}
        manifests = (path for path in self.root.glob(f"*/{MANIFEST}") if path.parent not in used)
        for path in sorted(manifests, key=os.path.getmtime, reverse=True):
            then = storage.read_json(path)
            # Another task reads the same files in another way, and its cache is as good as ever.
            if "key" not in then or type(then["key"]["task"]) is not type(now["task"]):
                continue
            changed = [name for name in now if then["key"][name] != now[name]]
            if changed and source.issuperset(then["source"]):
                message = f"the {' and the '.join(changed)} changed since {then['source'][0]} was cached"
                fix = f"the old cache can be deleted: {path.parent}"
                return [Finding("stale-cache", "note", f"{message}; it was tokenized again", fix)]
        return []

"""Find or build the token cache.

A corpus is a list of parts. Each part is a folder with a manifest of checksums, named by the hash of its
files' bytes and of the settings. So a new file, an interrupted build and a damaged part are all handled
alike: a part that is missing or fails its checksums is built again.
"""

import math
import os
import shutil
from collections.abc import Iterator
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
PART = 16 << 20  # small files share a part, which holds this many bytes of text on average
FileHash = tuple[str, str]  # a file's extension, which decides its format, and the hash of its bytes


def cache_root(opts: Options) -> Path:
    return Path(opts.data_cache_dir or storage.cache_home()).expanduser()


def open_cache(
    files: list[Path], template: Template, opts: Options, limit: int | None, reach: float = math.inf
) -> Corpus:
    """The tokens of `limit` rows of `files`. Parts that are missing or damaged are tokenized now.

    `reach` is the most tokens that a sequence can have. A part's name includes `reach` only if a row was cut
    short by that limit, so that other parts serve any block size.
    """
    hashes = {path: _hash(path) for path in files}
    settings = _settings(template, opts, limit)
    builder = _Builder(files, Tokenizing(template, opts, limit, reach))
    folders = []
    task_keys = []
    try:
        with console.heartbeat(builder.progress):
            # A limited number of rows is drawn from all the files together, so those make one part.
            groups = [files] if limit else _grouped(files, hashes)
            for group in groups:
                task_key = _task_key(group, opts)
                task_keys.append(task_key)
                key = {"data": [hashes[path] for path in group], "task": task_key} | settings
                folders.append(builder.part(group, key))
    except OSError as error:
        message = f"the token cache cannot be written in {builder.root}: {error.strerror}"
        fix = "free some space there, or pass another --data_cache_dir"
        raise UserError(message, fix, "disk-space") from None
    corpus_key = {"data": storage.hash_value([hashes[path] for path in files]), "task": task_keys} | settings
    corpus = Corpus(files, folders, corpus_key, opts.keep_column)
    # A run that began when its rows gave other tokens must still resume, even if some now count as broken.
    skips_broken = opts.skip_bad_rows or not opts.data_rules.keeps_tokens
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
    """Group the files into parts. A large file gets a part of its own.

    Only a file's own hash and size decide whether a part ends after that file, so adding a file changes no
    other part.
    """
    groups: list[list[Path]] = [[]]
    for path in files:
        share = _text_size(path) / PART
        if share >= 1:
            groups.append([])
        groups[-1].append(path)
        draw = int(hashes[path][1], 16) / 2**128  # uniform between 0 and 1, and fixed for this file
        if draw < share:
            groups.append([])
    return [group for group in groups if group]


def _task_key(files: list[Path], opts: Options) -> str | int | None:
    """What the script's task adds to a part's name.

    The task's documents are hashed rather than its code, since that code may read any flag or helper.
    """
    task = opts.task
    if not task:
        return None
    if not task.documents:
        return task.sample_tokens if task.samples else None

    def document_hashes() -> Iterator[bytes]:
        for first in sound_examples(files, opts):
            for each in (first, *first.others):
                content = [each.messages, each.tools, each.template_kwargs, each.ids, each.labels]
                yield storage.hash_value(content).encode()

    return storage.hash_parts(document_hashes())


def _settings(template: Template, opts: Options, limit: int | None) -> dict[str, Any]:
    """Hashes of everything that decides the tokens, apart from the data itself."""
    columns = vars(columns_of(opts)) | {"task": None, "rules": opts.data_rules.number}
    drawing = limit and [limit, opts.seed]  # the seed matters only if rows are drawn
    options = [columns, opts.train_on_prompt, opts.encoding, drawing, template.traits]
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
        self.files = files
        self.tokenizing = tokenizing
        self.opts = tokenizing.opts
        self.root = cache_root(self.opts)
        self.notes: list[Finding] = []
        self._files_done = 0
        self._bytes_left = sum(map(_text_size, files))
        self._bytes_tokenized = 0.0
        self._first_built: dict[str, Any] | None = None  # the key of the first part that had to be built

    def progress(self) -> str:
        tokens = self.tokenizing.written["ids"] // 4
        done = self._files_done
        return f"tokenizing: {done:,} of {len(self.files):,} files are done, with {tokens:,} new tokens"

    def part(self, files: list[Path], key: dict[str, Any]) -> Path:
        """The folder that holds the tokens of these files, which is built now if necessary."""
        whole = self.root / storage.hash_value(key)
        if whole.exists() and not os.access(whole, os.R_OK):  # another user has cached the same data
            whole = whole.with_name(f"{whole.name}-{os.getuid()}")
        cut_short = whole.with_name(f"{whole.name}-within-{self.tokenizing.reach}")

        def find() -> Path | None:
            return next(filter(self._is_sound, (whole, cut_short)), None)

        # An intact part needs no lock, so the cache may be read-only.
        found = find()
        if not found:
            self.root.mkdir(parents=True, exist_ok=True)
            if not self.opts.data_cache_dir:
                self.root.chmod(0o700)
            with FileLock(whole.with_suffix(".lock")):
                found = find() or self._build(files, key, whole, cut_short)
        self._files_done += len(files)
        self._bytes_left -= sum(map(_text_size, files))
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
        storage.remove(partial)  # a killed build leaves this folder behind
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
            storage.remove(whole)  # an existing part is either damaged or meant to be overwritten
            folder = cut_short if CUT_SHORT in content["tally"] else whole
            storage.commit(partial, folder)
        finally:
            storage.remove(partial)
        self._bytes_tokenized += sum(map(_text_size, files))
        self._first_built = self._first_built or storage.read_json(folder / MANIFEST)["key"]
        return folder

    def _require_room(self) -> None:
        """Refuse to tokenize if the rest of the cache is unlikely to fit on the disk."""
        if self.tokenizing.limit or "disk-space" in self.opts.ignore_check:
            return
        if self._bytes_tokenized > 2**24:
            cache_per_text_byte = self.tokenizing.written.total() / self._bytes_tokenized
        else:  # under 16 MiB is too little to measure, so use a low guess
            cache_per_text_byte = 0.8
        needed = self._bytes_left * cache_per_text_byte
        free = shutil.disk_usage(self.root).free
        if needed > free:
            raise UserError(
                f"the token cache needs about {console.gib(needed)} more, and {self.root} has "
                f"{console.gib(free)} free",
                "free some space, or pass another --data_cache_dir; or to try, --ignore_check disk-space",
                "disk-space",
            )

    def what_changed(self, used: list[Path]) -> list[Finding]:
        """If anything was tokenized: a note on what has changed since the same files were last cached."""
        now = self._first_built
        if not now:
            return []
        source = {str(path.resolve()) for path in self.files}
        manifests = (path for path in self.root.glob(f"*/{MANIFEST}") if path.parent not in used)
        for path in sorted(manifests, key=os.path.getmtime, reverse=True):
            then = storage.read_json(path)
            # A cache of another kind of task reads the same files in another way, and is not stale.
            if "key" not in then or type(then["key"]["task"]) is not type(now["task"]):
                continue
            changed = [name for name in now if then["key"][name] != now[name]]
            if changed and source.issuperset(then["source"]):
                message = f"the {' and the '.join(changed)} changed since {then['source'][0]} was cached"
                fix = f"the old cache can be deleted: {path.parent}"
                return [Finding("stale-cache", "note", f"{message}; it was tokenized again", fix)]
        return []

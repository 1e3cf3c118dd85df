"""The parts of a token cache, read as one.

A part is a folder with a sealed manifest.json, ids.bin and labels.bin (int32; running text has no labels),
documents.bin and rows.bin (see tokenizing.py), columns.bin (float32), counts.bin (int64) and fields.bin.
"""

import os
from bisect import bisect_left, bisect_right
from functools import cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from surefit.base import storage
from surefit.base.errors import Finding, bad_data
from surefit.data.survey import Summary
from surefit.data.tally import Tally, place
from surefit.data.tokenizing import DOCUMENT, ROW, STAYS_WHOLE

MANIFEST = "manifest.json"
OPEN_FILES = 32  # of one array; a process may hold only about a thousand


class Tokens:
    """One array of all the parts. It stays on the disk, and is read by slices."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self._starts = [0, *accumulate(path.stat().st_size // 4 for path in paths)]
        self._file = lru_cache(OPEN_FILES)(lambda part: open(paths[part], "rb", 0))  # noqa: SIM115

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        starts, read = self._starts, []
        for part in range(bisect_right(starts, start) - 1, bisect_left(starts, stop)):
            first, last = max(start, starts[part]), min(stop, starts[part + 1])
            read.append(os.pread(self._file(part).fileno(), 4 * (last - first), 4 * (first - starts[part])))
        return np.frombuffer(b"".join(read), "<i4")


class Corpus:
    """`key` has the hashes of its data and settings, and `kept` the names of its columns of numbers."""

    def __init__(
        self, files: list[Path], folders: list[Path], key: dict[str, Any], kept: tuple[str, ...]
    ) -> None:
        self.files, self.folders, self.key = files, [folder.absolute() for folder in folders], key
        self.tally, self.survey = Tally(), Summary()
        self.notes: list[Finding] = []
        self.ids = Tokens(self._paths("ids"))
        documents, rows = self._read("documents", DOCUMENT), self._read("rows", ROW)
        tokens = numbered = first_file = 0
        for folder, own_documents, own_rows in zip(folders, documents, rows, strict=True):
            part = storage.read_json(folder / MANIFEST)
            now = files[first_file : first_file + len(part["paths"])]  # they may have been moved since
            paths = dict(zip(part["paths"], map(str, now), strict=True))
            self.tally.join(part["tally"], paths)
            self.survey.join(part["survey"], paths)
            own_documents["end"] += tokens
            own_documents["file"] += first_file
            own_rows["number"] += numbered
            first_file += len(now)
            if len(own_rows):
                tokens, numbered = own_documents["end"][-1], own_rows["number"][-1] + 1
        self.documents, self.rows = np.concatenate(documents), np.concatenate(rows)

        kinds = list(self.tally.flaws("kind"))
        if len(kinds) > 1:
            message = f"{kinds[1].where} holds {kinds[1].name}, but the files before it hold {kinds[0].name}"
            raise bad_data(message, "give each kind of data its own --mix PATH=WEIGHT")
        self.kind = kinds[0].name if kinds else None
        self.labels = self.ids if self.kind == "text" else Tokens(self._paths("labels"))
        self.stays_whole = bool(self.tally.count(STAYS_WHOLE))  # a document is never spread over blocks
        numbers = np.concatenate(self._read("columns", "<f4"))
        self.columns = {name: numbers[at :: len(kept)] for at, name in enumerate(kept)}  # for each document

    def _paths(self, name: str) -> list[Path]:
        return [folder / f"{name}.bin" for folder in self.folders]

    def _read(self, name: str, kind: Any) -> list[np.ndarray]:
        return [np.fromfile(path, kind) for path in self._paths(name)]

    @cached_property
    def counts(self) -> np.ndarray:
        """The uses of each token."""
        return np.asarray(sum(np.fromfile(path, "<i8") for path in self._paths("counts")))

    @cached_property
    def task_rows(self) -> list[bytes]:
        """Each row as JSON, if a task made the documents."""
        return [line for path in self._paths("fields") for line in path.read_bytes().splitlines()]

    @cached_property
    def hashes(self) -> list[str]:
        """Of all the ids and of all the labels, however they are divided into parts."""
        return [storage.hash_file(*self._paths(name)) for name in ("ids", "labels")]

    def where_is(self, document: int) -> str:
        file, line = self.documents[document][["file", "line"]]
        return place(self.files[file], line)

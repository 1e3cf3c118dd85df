"""Read the parts of a token cache as one corpus.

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
OPEN_FILES = 32  # kept open for each array; a process may have only about a thousand open files


class Tokens:
    """One int32 array that spans all the parts. The tokens stay on the disk, and are read by slices."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self._starts = [0, *accumulate(path.stat().st_size // 4 for path in paths)]
        self._file = lru_cache(OPEN_FILES)(lambda part: open(paths[part], "rb", 0))  # noqa: SIM115

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        starts = self._starts
        chunks = []
        for part in range(bisect_right(starts, start) - 1, bisect_left(starts, stop)):
            first, last = max(start, starts[part]), min(stop, starts[part + 1])
            chunks.append(os.pread(self._file(part).fileno(), 4 * (last - first), 4 * (first - starts[part])))
        return np.frombuffer(b"".join(chunks), "<i4")


class Corpus:
    """The tokenized data of a list of files, joined from the parts in `folders`.

    `key` has the hashes of the data and the settings, and `kept` has the names given to --keep_column.
    """

    def __init__(
        self, files: list[Path], folders: list[Path], key: dict[str, Any], kept: tuple[str, ...]
    ) -> None:
        self.files = files
        self.folders = [folder.absolute() for folder in folders]
        self.key = key
        self.tally = Tally()
        self.survey = Summary()
        self.notes: list[Finding] = []
        self.ids = Tokens(self._paths("ids"))
        documents = self._read("documents", DOCUMENT)
        rows = self._read("rows", ROW)
        # Each part counts its tokens, rows and files from 0, so shift them by all that came before.
        tokens_before = rows_before = files_before = 0
        for folder, own_documents, own_rows in zip(folders, documents, rows, strict=True):
            part = storage.read_json(folder / MANIFEST)
            # The files may have been moved since the part was built.
            own_files = files[files_before : files_before + len(part["paths"])]
            paths = dict(zip(part["paths"], map(str, own_files), strict=True))
            self.tally.join(part["tally"], paths)
            self.survey.join(part["survey"], paths)
            own_documents["end"] += tokens_before
            own_documents["file"] += files_before
            own_rows["number"] += rows_before
            files_before += len(own_files)
            if len(own_rows):
                tokens_before = own_documents["end"][-1]
                rows_before = own_rows["number"][-1] + 1
        self.documents, self.rows = np.concatenate(documents), np.concatenate(rows)

        kinds = list(self.tally.flaws("kind"))
        if len(kinds) > 1:
            message = f"{kinds[1].where} holds {kinds[1].name}, but the files before it hold {kinds[0].name}"
            raise bad_data(message, "give each kind of data its own --mix PATH=WEIGHT")
        self.kind = kinds[0].name if kinds else None
        self.labels = self.ids if self.kind == "text" else Tokens(self._paths("labels"))
        # Examples are never spread over several blocks, as running text is.
        self.stays_whole = bool(self.tally.count(STAYS_WHOLE))
        numbers = np.concatenate(self._read("columns", "<f4"))
        # Each column has one value for each document.
        self.columns = {name: numbers[at :: len(kept)] for at, name in enumerate(kept)}

    def _paths(self, name: str) -> list[Path]:
        return [folder / f"{name}.bin" for folder in self.folders]

    def _read(self, name: str, kind: Any) -> list[np.ndarray]:
        return [np.fromfile(path, kind) for path in self._paths(name)]

    @cached_property
    def counts(self) -> np.ndarray:
        """How often each token of the vocabulary occurs."""
        return np.asarray(sum(np.fromfile(path, "<i8") for path in self._paths("counts")))

    @cached_property
    def task_rows(self) -> list[bytes]:
        """Each row as JSON, if a task made the documents."""
        return [line for path in self._paths("fields") for line in path.read_bytes().splitlines()]

    @cached_property
    def hashes(self) -> list[str]:
        """A hash of all the ids and one of all the labels, which do not depend on the division into parts."""
        return [storage.hash_file(*self._paths(name)) for name in ("ids", "labels")]

    def where_is(self, document: int) -> str:
        file, line = self.documents[document][["file", "line"]]
        return place(self.files[file], line)

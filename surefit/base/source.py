"""Identify the script that started a run, so that a resumed run notices if the script has changed."""

import hashlib
from pathlib import Path
from typing import NamedTuple


class Source(NamedTuple):
    path: str
    hash: str

    @staticmethod
    def of(path: str | Path) -> "Source | None":
        if not Path(path).is_file():  # as for a notebook's cell
            return None
        lines = Path(path).read_bytes().splitlines()  # so that other line endings do not count as a change
        return Source(str(path), hashlib.sha256(b"\n".join(lines)).hexdigest()[:12])

    @property
    def name(self) -> str:
        return Path(self.path).name

    def with_files(self, paths: list[Path]) -> "Source":
        others = [found for path in paths if (found := Source.of(path))]
        name = " with ".join(each.name for each in (self, *others))
        return Source(name, "".join(each.hash for each in (self, *others)))

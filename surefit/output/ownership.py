"""Track which files a run wrote, and whether they have changed since.

surefit replaces or deletes only files that it wrote and that are unchanged.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from surefit import releases
from surefit.base import console, storage
from surefit.record import Record

SAMPLES, SAMPLE_BYTES = 1024, 1 << 14
_OF_THE_SYSTEM = re.compile(r"\.DS_Store|\.directory|\._.*|\.nfs\w+|\.fuse_hidden\w+")


def fingerprint(path: Path) -> str:
    """A hash of the whole file if it has at most 16 MiB, or else of its size and evenly spaced samples."""
    size = path.stat().st_size
    with open(path, "rb") as file:
        starts = range(0, size, max(SAMPLE_BYTES, size // SAMPLES))
        return storage.hash_parts(
            [b"%d" % size, *(os.pread(file.fileno(), SAMPLE_BYTES, at) for at in starts)]
        )


def _files(path: Path) -> list[Path]:
    """This file, or all files below this folder, but for those that file managers and file systems leave."""
    found = path.rglob("*") if path.is_dir() else [path]
    return [each for each in found if each.is_file() and not _OF_THE_SYSTEM.fullmatch(each.name)]


def fingerprints(folder: Path, names: Iterable[str] = ("",)) -> dict[str, str]:
    """The fingerprints of the files under these names, for the `written` entry of a record."""
    files = (file for name in names for file in _files(folder / name))
    return {file.relative_to(folder).as_posix(): fingerprint(file) for file in files}


def is_unchanged(path: Path, record: Path) -> bool:
    """Whether this file, or every file in this folder, matches its fingerprint in `record`.

    `record` is the path of a run.json or a state.json.
    """
    entries = Record.read(record)
    if not entries:
        return False

    def is_ours(file: Path) -> bool:
        if entries.written is None:
            return releases.seems_unchanged(file, record)
        return entries.written.get(file.relative_to(record.parent).as_posix()) == fingerprint(file)

    return all(map(is_ours, set(_files(path)) - {record}))


def set_aside(path: Path, reason: str) -> None:
    aside = path
    while aside.exists():
        aside = aside.with_name(f"superseded-{aside.name}")
    path.rename(aside)
    console.warn(f"{path} {reason}, and was renamed {aside.name}")


def make_room(path: Path, record: Path) -> None:
    """Free this path. What is there is deleted if `record` shows that the run wrote it, or else renamed."""
    if is_unchanged(path, record):
        storage.remove(path)
    elif path.exists():
        set_aside(path, "is not as this run wrote it")

"""Which files a run wrote, and whether they are unchanged since. Only those are ever replaced or deleted."""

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
    """A hash of the whole file up to 16 MiB. For a larger one, of its size and of samples from all over."""
    size = path.stat().st_size
    with open(path, "rb") as file:
        starts = range(0, size, max(SAMPLE_BYTES, size // SAMPLES))
        return storage.hash_parts(
            [b"%d" % size, *(os.pread(file.fileno(), SAMPLE_BYTES, at) for at in starts)]
        )


def _files(path: Path) -> list[Path]:
    """The file, or all below the folder, less those that file managers and file systems leave."""
    found = path.rglob("*") if path.is_dir() else [path]
    return [each for each in found if each.is_file() and not _OF_THE_SYSTEM.fullmatch(each.name)]


def fingerprints(folder: Path, names: Iterable[str] = ("",)) -> dict[str, str]:
    """For the `written` entry of a record."""
    files = (file for name in names for file in _files(folder / name))
    return {file.relative_to(folder).as_posix(): fingerprint(file) for file in files}


def is_unchanged(path: Path, record: Path) -> bool:
    """Whether this file, or everything in this folder, is as the run.json or state.json `record` has it."""
    if not (entries := Record.read(record)):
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
    """Free this name. What is there is deleted only if `record` shows that it is ours."""
    if is_unchanged(path, record):
        storage.remove(path)
    elif path.exists():
        set_aside(path, "is not as this run wrote it")

"""Which files a run wrote, and whether they are unchanged since. Only those are ever replaced or deleted."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from surefit.base import console, storage

SAMPLES, SAMPLE_BYTES = 1024, 1 << 14
_OF_THE_SYSTEM = re.compile(r"\.DS_Store|\.directory|\._.*|\.nfs\w+|\.fuse_hidden\w+")
_CLOCK_SLACK = 5  # seconds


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
    entries = storage.read_json(record)
    if "identity" not in entries:
        return False
    for file in set(_files(path)) - {record}:
        name = file.relative_to(record.parent).as_posix()
        if "written" in entries:
            is_ours = entries["written"].get(name) == fingerprint(file)
        else:  # earlier releases recorded only names, and wrote the record after the files
            is_listed = name in entries.get("files", ()) or name.split("/")[0] in entries.get("exported", ())
            is_ours = is_listed and file.stat().st_mtime <= record.stat().st_mtime + _CLOCK_SLACK
            is_ours &= (
                name != "README.md" or "files" in entries or entries.get("card") == storage.hash_file(file)
            )
        if not is_ours:
            return False
    return True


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

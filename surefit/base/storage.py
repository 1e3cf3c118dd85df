"""Write files so that a crash leaves either the old state or the new, and detect damaged files."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

PRIVATE = 0o600  # the mode of a file that only its owner can read and write


class Damaged(Exception):
    """A sealed folder is no longer as it was written."""


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "surefit").expanduser()


def hash_file(*paths: Path) -> str:
    """The hash of one file, or of several as if they were concatenated."""
    digest = xxhash.xxh3_128()
    for path in paths:
        with open(path, "rb") as file:
            hashlib.file_digest(file, lambda: digest)  # type: ignore[arg-type, return-value]
    return digest.hexdigest()


def hash_file_once(path: Path) -> str:
    """A cached `hash_file` for large files. The file is read again only after it has changed."""
    status = path.stat()
    return _hash_as_of(path.absolute(), status.st_ino, status.st_size, status.st_ctime_ns)


@cache
def _hash_as_of(path: Path, *_status: int) -> str:
    return hash_file(path)


def hash_parts(parts: Iterable[Any]) -> str:
    """What `hash_file` gives for a file that holds these buffers, one after another."""
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def hash_value(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def hash_as_number(value: Any) -> int:
    """The first 64 bits of the hash."""
    return int(hash_value(value)[:16], 16)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield a hidden file to write, with the same suffix, which then replaces `path` atomically."""
    partial = path.with_name(f".partial.{path.name}")
    try:
        partial.touch(mode)
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if the file is absent or holds none."""
    try:
        value = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def seal(folder: Path, manifest: str, content: dict[str, Any]) -> None:
    """Flush every file of `folder` to disk, and write `content` as its manifest with their hashes.

    Hashes that were taken while writing may be given in `content["files"]`; those files are not read.
    """
    known = content.get("files", {})
    files = {
        path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()
    }
    for path in files.values():
        sync(path)
    content = content | {"files": {name: known.get(name) or hash_file(path) for name, path in files.items()}}
    content = json.loads(json.dumps(content))  # hash it as it will be read back
    write_json(folder / manifest, content | {"hash": hash_value(content)})


def verify(folder: Path, manifest: str) -> dict[str, Any]:
    """The manifest of a sealed folder, once every file has matched its hash."""
    content = read_json(folder / manifest)
    recorded_hash = content.pop("hash", None)
    if recorded_hash != hash_value(content):
        raise Damaged(f"{manifest} is missing or damaged")
    for name, expected in content["files"].items():
        if not (folder / name).is_file() or hash_file(folder / name) != expected:
            raise Damaged(f"{name} is missing or damaged")
    return content


def commit(partial: Path, final: Path) -> None:
    remove(final)
    partial.rename(final)
    sync(final.parent)


def remove(path: Path) -> None:
    """Delete a file or folder. A folder is renamed first, so that a crash leaves no half under its name."""
    if path.is_dir() and not path.is_symlink():
        doomed = path.with_name(f".{path.name.lstrip('.')}.removed")
        if doomed != path:
            shutil.rmtree(doomed, ignore_errors=True)
            path.rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)

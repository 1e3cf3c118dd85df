"""Decompress a file, find its encoding and open it as text. Undecodable bytes are refused, never replaced."""

import codecs
import io
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from surefit.base import libraries, storage
from surefit.base.errors import Finding, UserError, bad_data
from surefit.data import limits
from surefit.data.tally import Tally
from surefit.options import TODAY

CHUNK = 1 << 16  # bytes
UTF8 = "utf-8-sig"  # with or without a byte-order mark
TELLING_LINES = 200  # the number of non-ASCII lines from which the encoding is detected
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def open_bytes(path: Path) -> Any:
    """Open the file for reading, decompressed if it is compressed.

    xopen gets a file without a name, so that the content decides the compression. Only zstd goes by the
    extension, since such a file may start with a skippable frame.
    """
    nameless = open(os.open(path, os.O_RDONLY), "rb")  # noqa: SIM115
    return xopen(nameless, "rb", threads=0, format="zst" if path.suffix == ".zst" else None)


def open_text(
    path: Path, asked: str | None, tally: Tally, known: Callable[[Path], str | None] = TODAY.known_encoding
) -> IO[str]:
    """Open the file as text, with every kind of line break read as a line feed.

    `asked` is --encoding. `known` gives the encoding in which a resumed run has read the file before.
    """
    sample = _sample(path)
    # A byte-order mark overrides --encoding, so that a folder may hold files with and without one.
    if asked and not sample.startswith(_MARKS):
        encoding = UTF8 if codecs.lookup(asked).name == "utf-8" else asked
    elif _is_utf8(sample):
        encoding = UTF8
    else:
        encoding = known(path) or _detected(path, sample)
        if not encoding.startswith("utf"):
            _note(path, encoding, sample, tally)
    _require_decodable(path, encoding)
    return io.TextIOWrapper(open_bytes(path), encoding)


def _sample(path: Path) -> bytes:
    """The bytes from which the encoding is detected."""
    head = next(chunks(path), b"")
    # UTF-16 and UTF-32, which have many zero bytes, cannot be split into lines before they are decoded.
    if head.startswith(_MARKS) or 100 * head.count(0) > len(head):
        return head
    # Plain ASCII says nothing about the encoding, and much of it would drown out the rest.
    lines = []
    for chunk in chunks(path):
        if chunk.isascii():
            continue
        for line in chunk.splitlines(keepends=True):
            if not line.isascii():
                lines.append(line)
                if len(lines) == TELLING_LINES:
                    return b"".join(lines)
    return b"".join(lines)


def _is_utf8(sample: bytes) -> bool:
    """Whether the sample is UTF-8, even if a few bytes are damaged.

    For such a file chardet would choose a code page, and so garble all of the text.
    """
    text = sample.decode(errors="ignore")
    damaged = len(sample) - len(text.encode()) + text.count("\0")
    sound = len(text) - len(text.encode("ascii", "ignore"))  # letters beyond ASCII
    return 4 * damaged <= sound


def _detected(path: Path, sample: bytes) -> str:
    libraries.require(f"{path} is not UTF-8. Unless --encoding names its encoding, it", "chardet")
    import chardet

    return chardet.detect(sample, prefer_superset=True, compat_names=False)["encoding"] or UTF8


def _note(path: Path, encoding: str, sample: bytes, tally: Tally) -> None:
    """Tell the user which encoding was detected, with a line by which to judge the guess."""
    tally.add(f"encoding:{storage.hash_file_once(path)}", seen=encoding)  # a run records this, to resume
    line = re.search(r".{0,30}[^\0-\x7f].{0,50}", sample.decode(encoding, "replace"))
    shown = line[0].strip() if line else ""
    message = f"{path} is not Unicode, and was read as {encoding}: {shown!r}"
    tally.tell(encoding, Finding("encoding", "note", message, "if that looks wrong, pass --encoding"))


def chunks(path: Path) -> Iterator[bytes]:
    """The file's decompressed bytes, for checks that run before its rows are read.

    Stops early where a row may exceed the size limit, so that such a file is refused quickly.
    """
    most = max(4 * limits.ROW.most, 50 * path.stat().st_size)  # no real text compresses 50-fold
    line_length = 0
    with open_bytes(path) as file:
        while line_length <= limits.ROW.most and file.tell() < most:
            chunk = file.read(CHUNK)
            if not chunk:
                break
            line_length = 0 if b"\n" in chunk else line_length + len(chunk)
            yield chunk


def _require_decodable(path: Path, encoding: str) -> None:
    """Decode the whole file now, so that a bad byte is not found only after hours of tokenizing."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    for chunk in chunks(path):
        try:
            line += decoder.decode(chunk, final=len(chunk) < CHUNK).count("\n")
        except UnicodeError as error:
            if line == 1 and b"\0" in chunk[:4096] and encoding == UTF8:
                fix = "use JSON, CSV, Parquet, .xlsx or plain text"
                raise bad_data(f"{path} is not a text file", fix) from None
            line += getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
            raise undecodable(f"{path}, line {line}", encoding) from None


def undecodable(where: str, encoding: str) -> UserError:
    message = f"{where}: these bytes are not {encoding.removesuffix('-sig').upper()}"
    fix = "mend that line, or name the file's encoding with --encoding, such as cp949 or cp1251"
    return UserError(message, fix, "encoding")

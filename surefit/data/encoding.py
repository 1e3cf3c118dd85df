"""From a file's bytes to its text. No byte is ever replaced."""

import codecs
import io
import os
import re
from collections.abc import Callable, Iterator
from itertools import islice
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
TELLING_LINES = 200
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def open_bytes(path: Path) -> Any:
    """Decompressed. xopen is given no name, so that the content decides; but zstd's may open with padding."""
    nameless = open(os.open(path, os.O_RDONLY), "rb")  # noqa: SIM115
    return xopen(nameless, "rb", threads=0, format="zst" if path.suffix == ".zst" else None)


def open_text(
    path: Path, asked: str | None, tally: Tally, known: Callable[[Path], str | None] = TODAY.known_encoding
) -> IO[str]:
    """The file as text, with every kind of line break read as a line feed. A run may have `known` it."""
    sample = _sample(path)
    if asked and not sample.startswith(_MARKS):  # a mark comes first, so that a folder may hold both kinds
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
    head = next(chunks(path), b"")
    if head.startswith(_MARKS) or 100 * head.count(0) > len(head):  # UTF-16 and UTF-32 have no lines of bytes
        return head
    # Plain ASCII says nothing of the encoding, and much of it would drown the rest.
    lines = (line for chunk in chunks(path) if not chunk.isascii() for line in chunk.splitlines(True))
    return b"".join(islice((line for line in lines if not line.isascii()), TELLING_LINES))


def _is_utf8(sample: bytes) -> bool:
    """Even if a few bytes are damaged. chardet would then choose a code page, and garble the whole file."""
    text = sample.decode(errors="ignore")
    damaged = len(sample) - len(text.encode()) + text.count("\0")
    sound = len(text) - len(text.encode("ascii", "ignore"))  # letters beyond ASCII
    return 4 * damaged <= sound


def _detected(path: Path, sample: bytes) -> str:
    libraries.require(f"{path} is not UTF-8. Unless --encoding names its encoding, it", "chardet")
    import chardet

    return chardet.detect(sample, prefer_superset=True, compat_names=False)["encoding"] or UTF8


def _note(path: Path, encoding: str, sample: bytes, tally: Tally) -> None:
    tally.add(f"encoding:{storage.hash_file_once(path)}", seen=encoding)  # which a run records
    line = re.search(r".{0,30}[^\0-\x7f].{0,50}", sample.decode(encoding, "replace"))
    message = f"{path} is not Unicode, and was read as {encoding}: {line[0].strip() if line else ''!r}"
    tally.tell(encoding, Finding("encoding", "note", message, "if that looks wrong, pass --encoding"))


def chunks(path: Path) -> Iterator[bytes]:
    """For a look ahead. It ends early where a row may be beyond the limit, so that its refusal is quick."""
    line_length, most = 0, max(4 * limits.ROW.most, 50 * path.stat().st_size)  # no real text packs as well
    with open_bytes(path) as file:
        while line_length <= limits.ROW.most and file.tell() < most and (chunk := file.read(CHUNK)):
            line_length = 0 if b"\n" in chunk else line_length + len(chunk)
            yield chunk


def _require_decodable(path: Path, encoding: str) -> None:
    """Now, and not after hours of tokenizing."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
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

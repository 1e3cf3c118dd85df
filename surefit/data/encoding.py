"""From bytes to text. An encoding is guessed only on clear evidence, and no byte is ever replaced."""

import codecs
import gzip
import io
import re
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from surefit.base.errors import Finding, UserError, bad_data

CHUNK = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FEWEST_LETTERS = 20  # fewer than this are no evidence of a legacy encoding


def open_bytes(path: Path) -> Any:
    with open(path, "rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else open(path, "rb")


def open_text(path: Path, asked: str | None, notes: list[Finding]) -> IO[str]:
    """The file as text, with every kind of line break read as a line feed."""
    encoding = _detect(path, asked, notes)
    return io.TextIOWrapper(open_bytes(path), encoding)


def _detect(path: Path, asked: str | None, notes: list[Finding]) -> str:
    with open_bytes(path) as file:
        head = file.read(4096)
    declared = next((name for mark, name in _MARKS if head.startswith(mark)), asked)
    if not declared and b"\0" in head:
        declared = _unmarked_utf16(head)
        if not declared:
            raise bad_data(f"{path} is not a text file", "use JSON, CSV, Parquet, .xlsx or plain text")
    failure = _first_failure(path, declared or "utf-8")
    if failure is None:
        return declared or "utf-8"

    line, sample = failure
    readable = sample.decode("utf-8", "replace")
    mostly_utf8 = len(re.findall("[^\0-\x7f]", readable)) > 3 * readable.count("\ufffd")
    guesses = [match.encoding for match in charset_normalizer.from_bytes(sample)]
    clear = [name for name, fits in _LEGACY.items() if fits(sample) and not _first_failure(path, name)]
    if len(clear) == 1 and not declared and not mostly_utf8:
        message = f"{path} is not UTF-8 and was read as {clear[0]}"
        notes.append(Finding("encoding", "note", message, "if the text looks wrong, pass --encoding"))
        return clear[0]
    candidates = dict.fromkeys(
        clear + [name for name in _LEGACY if not _first_failure(path, name)] + guesses[:3]
    )
    fix = f"save it as UTF-8, or pass --encoding (candidates: {', '.join(candidates) or 'none found'})"
    if mostly_utf8 and not declared:
        fix = f"the rest reads as UTF-8, so mend that line; otherwise {fix}"
    raise UserError(f"{path}, line {line}: these bytes are not {declared or 'UTF-8'}", fix, "encoding")


def _unmarked_utf16(head: bytes) -> str | None:
    """The high bytes of spaces and punctuation are zero, and fall all on one side."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) < len(head) / 20 or min(even, odd) > max(even, odd) / 4 or b"\0\0\0" in head:
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _first_failure(path: Path, encoding: str) -> tuple[int, bytes] | None:
    """The line of the first undecodable byte and the whole lines around it, or None if there is none."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    with open_bytes(path) as file:
        while True:
            chunk = file.read(CHUNK)
            try:
                line += decoder.decode(chunk, final=not chunk).count("\n")
            except UnicodeError as error:
                at = getattr(error, "start", 0)
                start = chunk.rfind(b"\n", 0, max(0, at - 2**15)) + 1
                return line + chunk[:at].count(b"\n"), chunk[
                    start : chunk.find(b"\n", at + 2**15) + 1 or None
                ]
            if not chunk:
                return None


def _reads_as_korean(sample: bytes) -> bool:
    letters = re.findall(r"[^\W\x00-\x7f]", sample.decode("cp949", "ignore"))
    # Other scripts decode to Hanja, or to the rare syllables that need more than two bytes in EUC-KR.
    common = sum("가" <= letter <= "힣" and len(letter.encode("euc_kr")) == 2 for letter in letters)
    return common >= max(_FEWEST_LETTERS, 0.9 * len(letters))


def _reads_as_russian(sample: bytes) -> bool:
    text = sample.decode("cp1251", "ignore")
    letters = re.findall(r"[^\W\x00-\x7f]", text)
    in_words = "".join(re.findall(r"\b[А-ЯЁ]?[а-яё]+\b", text))
    # These letters make up 54 % of Russian; alphabets that share the byte range use them far less.
    frequent = sum(map(in_words.count, "оеаинтс"))
    return len(in_words) >= max(_FEWEST_LETTERS, 0.8 * len(letters)) and frequent >= 0.44 * len(in_words)


_LEGACY = {"cp949": _reads_as_korean, "cp1251": _reads_as_russian}

"""JSON Lines and JSON arrays, read a row at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from surefit.base.errors import Reject, UserError, bad_data, refuse
from surefit.data.fields import Decimal

MAX_ROW = 64 << 20  # characters
MAX_NESTING = 200
_CHUNK = 1 << 18
_NEXT_ROW = re.compile(r"\n(?=\ufeff?\{)")
_SPACE = re.compile(r"[\s\ufeff]*")  # joined files carry a byte-order mark in the middle


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the key {next(name for name in names if names.count(name) > 1)!r} stands twice")
    return row


_DECODER = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=_object)


def looks_like_json(head: str) -> bool:
    """For files whose extension promises nothing: does the text open like a row, or an array of them?"""
    return re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', head) is not None


def too_long(where: str) -> UserError:
    return bad_data(f"{where}: a row is longer than {MAX_ROW:,} characters", "split it, or close its quotes")


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in inner if isinstance(item, dict | list)]
        if not level:
            return False
    return True


class _Stream:
    def __init__(self, path: Path, file: IO[str]) -> None:
        self.path, self.file, self.text, self.at, self.line = path, file, "", 0, 1

    def _read_more(self) -> bool:
        more = self.file.read(max(_CHUNK, len(self.text) - self.at))
        if more:
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        while True:
            self.advance(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def skip_row(self) -> None:
        """To the next line that opens an object."""
        while not (found := _NEXT_ROW.search(self.text, self.at)):
            self.advance(max(self.at, len(self.text) - 1))
            if not self._read_more():
                return self.advance(len(self.text))
        self.advance(found.end())

    def broken(self, reason: str) -> UserError:
        return bad_data(f"{self.path}, line {self.line}: broken JSON: {reason}", "mend or remove that row")

    def row(self) -> dict[str, Any]:
        if self.peek() != "{":
            raise self.broken(f"a row must be an object, but here stands {self.text[self.at :][:30]!r}")
        too_deep = f"nested deeper than {MAX_NESTING} levels"
        while True:
            try:
                row, end = _DECODER.raw_decode(self.text, self.at)
                break
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if cut_short and len(self.text) - self.at > MAX_ROW:
                    raise too_long(f"{self.path}, line {self.line}") from None
                if not (cut_short and self._read_more()):
                    reason = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise self.broken(f"{reason} at character {error.pos - self.at + 1} of the row") from None
            except RecursionError:
                raise self.broken(too_deep) from None
            except ValueError as error:
                raise self.broken(str(error)) from None
        brackets = self.text.count("[", self.at, end) + self.text.count("{", self.at, end)
        if brackets > MAX_NESTING and _too_deep(row):
            raise self.broken(too_deep)
        self.advance(end)
        return row


def read_json_rows(
    path: Path, file: IO[str], reject: Reject = refuse
) -> Iterator[tuple[int, dict[str, Any]]]:
    stream = _Stream(path, file)
    if stream.peek() != "[":
        while stream.peek():
            try:
                line, row = stream.line, stream.row()
            except UserError as error:
                reject(error)
                stream.skip_row()
            else:
                yield line, row
        return
    stream.advance(stream.at + 1)
    while stream.peek() not in ("]", ""):
        yield stream.line, stream.row()
        if stream.peek() == ",":
            stream.advance(stream.at + 1)
        elif stream.peek() not in ("]", ""):
            raise stream.broken("a comma is missing between rows")
    if not stream.peek():
        raise stream.broken("the file ends before the array does")
    stream.advance(stream.at + 1)
    if stream.peek():
        raise stream.broken("text follows the end of the array")

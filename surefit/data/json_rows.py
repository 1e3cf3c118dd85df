"""JSON Lines, JSON arrays and objects of rows, read a row at a time."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

from surefit.base import libraries
from surefit.base.errors import Reject, UserError, bad_data, first_line, refuse
from surefit.data import limits
from surefit.data.fields import Decimal

MAX_NESTING = 200
_CHUNK = 1 << 18
_SPACE = " \t\r\n\ufeff"  # joined files carry a byte-order mark in the middle
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_BEYOND_IJSON = re.compile(r"NaN|Infinity|(?<=\\u)[dD]")  # Python writes these, and halves of characters
_BEFORE_AN_ITEM = re.compile(r"\s*[\[,]?\s*\]?\s*")
_BEFORE_A_VALUE = re.compile(r'\s*[{,]?\s*("(?:[^"\\]|\\.)*"\s*:|\})?\s*')
_TOO_DEEP = f"nested deeper than {MAX_NESTING} levels"


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the key {name[:40]!r} stands twice")
    return row


DECODER = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=_object)


def looks_like_json(head: str) -> bool:
    """For files whose extension promises nothing: does the text open like a row, or an array of them?"""
    return re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', head) is not None


def _values_in(text: str) -> int:
    """An upper bound that needs no parsing."""
    return text.count(",") + text.count("[") + text.count("{")


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in inner if isinstance(item, dict | list)]
    return bool(level)


def _broken(path: Path, line: int, reason: str) -> UserError:
    return bad_data(f"{path}, line {line}: broken JSON: {reason}", "mend or remove that row")


def _decode(path: Path, line: int, text: str, start: int) -> tuple[dict[str, Any], int]:
    """The row at `start`, and its end."""
    if text[start] != "{":
        shown = text[start : start + 30]
        raise _broken(path, line, f"a row must be an object, but here stands {shown!r}")
    try:
        row, end = DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        raise _broken(path, line, f"{reason} at character {error.pos - start + 1} of the row") from None
    except (ValueError, RecursionError) as error:
        raise _broken(path, line, str(error) if isinstance(error, ValueError) else _TOO_DEEP) from None
    if text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING and _too_deep(row):
        raise _broken(path, line, _TOO_DEEP)
    return row, end


def _lines(path: Path, file: IO[str]) -> Iterator[tuple[int, str]]:
    """A row that was printed over several lines is joined."""
    first, held, size, ending = 1, list[str](), 0, ""
    for number, line in enumerate(limits.lines(path, file), 1):
        if line.lstrip(_SPACE).startswith("{") and ending not in ("[", ",", ":"):
            yield first, "".join(held)
            first, held, size = number, [], 0
        held.append(line)
        size, ending = size + len(line), line.rstrip()[-1:] or ending
        limits.ROW.check(size - 1, path, first)
    yield first, "".join(held)


def _items(path: Path, file: IO[str], opening: re.Pattern = _BEFORE_AN_ITEM) -> Iterator[tuple[int, str]]:
    """The text of each row of an array or an object. ijson says at which brace a row ends."""
    libraries.require(f"reading {path}", "ijson")
    import ijson

    events = ijson.sendable_list()
    parser, line, depth, rest = ijson.basic_parse_coro(events), 1, 0, ""
    held, size, values = list[str](), 0, 0  # of the row so far

    def row() -> tuple[int, str]:
        text = "".join(held)
        own = opening.sub("", text, 1)
        return line + text.count("\n", 0, len(text) - len(own)), own

    try:
        while chunk := file.read(_CHUNK):
            rest += chunk
            *pieces, rest = rest.split("}") if "}" in chunk else [rest]
            for piece in pieces:
                held.append(piece + "}")
                size, values = size + len(held[-1]), values + _values_in(piece)
                limits.VALUES.check(values, path, line)
                parser.send(_BEYOND_IJSON.sub("0", held[-1]).encode())
                depth += sum(event.startswith("start") - event.startswith("end") for event, _ in events)
                has_ended = ("end_map", None) in events[-1:]  # a brace may also stand within a string
                events.clear()
                if depth == 1 and has_ended:
                    yield row()
                    line += sum(each.count("\n") for each in held)
                    held, size, values = [], 0, 0
            limits.ROW.check(size + len(rest), path, line)
        held.append(rest)
        limits.VALUES.check(values + _values_in(rest), path, line)
        # A comma may follow the last row. A space is added, because empty input would close ijson's parser.
        parser.send(re.sub(r"^\s*,(?=\s*\])", "", rest).encode() + b" ")
        parser.close()
    except ijson.JSONError as error:
        if row()[1].strip():
            _decode(path, *row(), 0)  # which says where in the row
        reason = "the file ends before the array does" if "EOF" in str(error) else first_line(error)
        raise _broken(path, row()[0], reason) from None
    if row()[1].strip():
        yield row()


def _is_keyed(path: Path, file: IO[str], is_row: Callable[[Any], bool]) -> bool:
    """Whether the file is one object whose values are rows, as far as its first two values show."""
    with suppress(UserError):
        first = (_decode(path, *item, 0)[0] for item in islice(_items(path, file, _BEFORE_A_VALUE), 2))
        return all(map(is_row, first))
    return False


def read_json_rows(
    path: Path, file: IO[str], reject: Reject, is_row: Callable[[Any], bool]
) -> Iterator[tuple[int, dict[str, Any]]]:
    head = file.read(4096).lstrip(_SPACE)
    file.seek(0)
    first_key = re.match(r'\{\s*"([^"]*)"\s*:\s*\{', head)
    is_keyed = first_key and not is_row([first_key[1]]) and _is_keyed(path, file, is_row)
    is_whole = is_keyed or head.startswith("[")  # and so one broken row breaks the file
    file.seek(0)
    opening = _BEFORE_A_VALUE if is_keyed else _BEFORE_AN_ITEM
    for line, text in _items(path, file, opening) if is_whole else _lines(path, file):
        limits.VALUES.check(_values_in(text), path, line)
        at = counted = 0
        while start := _NOT_SPACE.search(text, at):
            line, counted = line + text.count("\n", counted, start.start()), start.start()
            try:
                row, at = _decode(path, line, text, start.start())
            except UserError as error:
                (refuse if is_whole else reject)(error)
                indent = text[text.rfind("\n", 0, counted) + 1 : counted]
                at = text.find(f"\n{indent}{{", counted) + 1 or len(text)
            else:
                yield line, row

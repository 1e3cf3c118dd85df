"""Read JSON Lines, a JSON array of rows, or a JSON object whose values are rows, one row at a time."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

from surefit.base import libraries
from surefit.base.errors import Reject, UserError, bad_data, first_line
from surefit.data import limits
from surefit.data.fields import Decimal

MAX_NESTING = 200
_CHUNK = 1 << 18
_SPACE = " \t\r\n\ufeff"  # concatenated files have byte-order marks in the middle
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
# Python's json writes NaN, Infinity and lone surrogates, which ijson refuses, so they are hidden from ijson.
_BEYOND_IJSON = re.compile(r"NaN|Infinity|(?<=\\u)[dD]")
_BEFORE_AN_ITEM = re.compile(r"\s*[\[,]?\s*\]?\s*")
_BEFORE_A_VALUE = re.compile(r'\s*[{,]?\s*("(?:[^"\\]|\\.)*"\s*:|\})?\s*')
_TOO_DEEP = f"nested deeper than {MAX_NESTING} levels"


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and refuse a repeated key, of which json would silently keep the last value."""
    row = dict(pairs)
    if len(row) < len(pairs):
        name, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {name[:40]!r} stands twice")
    return row


DECODER = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=_object)


def looks_like_json(head: str) -> bool:
    """Whether the text starts like a JSON row or an array of rows, for files whose extension does not say."""
    return re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', head) is not None


def _values_in(text: str) -> int:
    """An upper bound on the number of JSON values in the text, found without parsing."""
    return text.count(",") + text.count("[") + text.count("{")


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        deeper = []
        for outer in level:
            items = outer.values() if isinstance(outer, dict) else outer
            deeper += [item for item in items if isinstance(item, dict | list)]
        level = deeper
    return bool(level)


def _broken(path: Path, line: int, reason: str) -> UserError:
    return bad_data(f"{path}, line {line}: broken JSON: {reason}", "mend or remove that row")


def _decode(path: Path, line: int, text: str, start: int) -> tuple[dict[str, Any], int]:
    """Parse the row that begins at `start`. Returns the row and the index of its end."""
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
    """Yield the first line number and the text of each row of JSON Lines, joining a row of several lines."""
    first = 1
    held: list[str] = []  # the lines of the row so far
    size = 0
    ending = ""  # the last character so far that is not white space
    for number, line in enumerate(limits.lines(path, file), 1):
        # After a bracket, a comma or a colon, a brace opens a nested object and not a new row.
        if line.lstrip(_SPACE).startswith("{") and ending not in ("[", ",", ":"):
            yield first, "".join(held)
            first = number
            held = []
            size = 0
        held.append(line)
        size += len(line)
        ending = line.rstrip()[-1:] or ending
        limits.ROW.check(size - 1, path, first)
    yield first, "".join(held)


def _items(path: Path, file: IO[str], opening: re.Pattern = _BEFORE_AN_ITEM) -> Iterator[tuple[int, str]]:
    """Yield the line number and the text of each row of a JSON array or object.

    ijson is used only to tell at which closing brace a row ends. `opening` matches the punctuation before a
    row.
    """
    libraries.require(f"reading {path}", "ijson")
    import ijson

    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events)
    line = 1
    depth = 0
    rest = ""  # the text after the last closing brace
    held: list[str] = []  # the pieces of the row so far, each ending in a closing brace
    size = values = 0  # the characters and the values in `held`

    def row() -> tuple[int, str]:
        text = "".join(held)
        own = opening.sub("", text, 1)
        return line + text.count("\n", 0, len(text) - len(own)), own

    try:
        while chunk := file.read(_CHUNK):
            rest += chunk
            pieces: list[str] = []
            if "}" in chunk:
                *pieces, rest = rest.split("}")
            for piece in pieces:
                held.append(piece + "}")
                size += len(held[-1])
                values += _values_in(piece)
                limits.VALUES.check(values, path, line)
                parser.send(_BEYOND_IJSON.sub("0", held[-1]).encode())
                for event, _ in events:
                    if event.startswith("start"):
                        depth += 1
                    elif event.startswith("end"):
                        depth -= 1
                has_ended = ("end_map", None) in events[-1:]  # not so for a brace within a string
                events.clear()
                if depth == 1 and has_ended:
                    yield row()
                    line += sum(each.count("\n") for each in held)
                    held = []
                    size = values = 0
            limits.ROW.check(size + len(rest), path, line)
        held.append(rest)
        limits.VALUES.check(values + _values_in(rest), path, line)
        # A comma may follow the last row. A space is added, because empty input would close ijson's parser.
        parser.send(re.sub(r"^\s*,(?=\s*\])", "", rest).encode() + b" ")
        parser.close()
    except ijson.JSONError as error:
        row_line, row_text = row()
        if row_text.strip():
            _decode(path, row_line, row_text, 0)  # json's error, unlike ijson's, gives the place in the row
        reason = "the file ends before the array does" if "EOF" in str(error) else first_line(error)
        raise _broken(path, row_line, reason) from None
    row_line, row_text = row()
    if row_text.strip():
        yield row_line, row_text


def _is_keyed(path: Path, file: IO[str], is_row: Callable[[Any], bool]) -> bool:
    """Whether the file is one object whose values are rows, as far as its first two values show."""
    with suppress(UserError):
        for line, text in islice(_items(path, file, _BEFORE_A_VALUE), 2):
            row, _ = _decode(path, line, text, 0)
            if not is_row(row):
                return False
        return True
    return False


def read_json_rows(
    path: Path, file: IO[str], reject: Reject, is_row: Callable[[Any], bool]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row with its line number. A broken row of JSON Lines goes to `reject`, and is skipped."""
    head = file.read(4096).lstrip(_SPACE)
    file.seek(0)
    first_key = re.match(r'\{\s*"([^"]*)"\s*:\s*\{', head)
    is_keyed = first_key and not is_row([first_key[1]]) and _is_keyed(path, file, is_row)
    is_one_value = is_keyed or head.startswith("[")  # then one broken row breaks the whole file
    file.seek(0)
    if is_one_value:
        texts = _items(path, file, _BEFORE_A_VALUE if is_keyed else _BEFORE_AN_ITEM)
    else:
        texts = _lines(path, file)
    for line, text in texts:
        limits.VALUES.check(_values_in(text), path, line)
        at = row_start = 0
        while found := _NOT_SPACE.search(text, at):  # one text may hold several rows
            line += text.count("\n", row_start, found.start())
            row_start = found.start()
            try:
                row, at = _decode(path, line, text, row_start)
            except UserError as error:
                if is_one_value:
                    raise
                reject(error)
                # Continue at the next line that opens an object with the same indentation.
                indent = text[text.rfind("\n", 0, row_start) + 1 : row_start]
                line_break = text.find(f"\n{indent}{{", row_start)
                at = line_break + 1 if line_break >= 0 else len(text)
            else:
                yield line, row

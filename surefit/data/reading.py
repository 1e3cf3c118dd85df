"""Stream the examples of data files. Supervised rows, pairs, prompts and references are all read here."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from surefit.base import console
from surefit.base.errors import Finding, Reject, UserError, bad_data, refuse
from surefit.data import choices, formats, limits
from surefit.data.fields import ErrorValue, Fields, plain, truth_of
from surefit.data.files import suffix
from surefit.data.formats import Expected, PlainText
from surefit.data.json_rows import looks_like_json
from surefit.data.schema import Columns, Example, Schema, to_example
from surefit.data.tables import HiddenRow, Rows
from surefit.data.tally import (
    BLANK,
    BROKEN,
    CHECK_THE_ANSWERS,
    FEWEST_ROWS,
    HIDDEN,
    LEFT_OUT,
    NEARLY_ALL,
    NO_DATA,
    READ,
    NoData,
    Tally,
)
from surefit.data.turns import is_turns

SCHEMA_WITHIN = 20  # known columns must appear within this many rows; the rows before that count as broken
LONG_ROW = 1 << 18  # characters; a longer row is tokenized in pieces, as each character takes over 100 bytes
_COUNTED = (READ, BROKEN, f"{LEFT_OUT}:{BLANK}")
# Why a row is left out: words that complete the sentence "These rows ...", and any field that says so.
Reason = tuple[str, str]
_MEDIA = {f"{kind}{ending}" for kind in ("image", "audio", "video") for ending in ("", "s", "_url", "_path")}


class _FurtherRow(dict):
    """The second or a later one of the rows that a dotted column name makes of one row in the file."""


def examples(
    files: Iterable[Path], columns: Columns, encoding: str | None, tally: Tally
) -> Iterator[Example]:
    """Yield the usable examples of these files. Whatever is wrong with the other rows goes to `tally`."""
    expected = _expected(columns, encoding)
    for path in files:
        before = [tally.count(kind) for kind in _COUNTED]
        try:
            yield from _of_file(path, formats.rows(path, expected, tally), columns, tally)
        except NoData as error:
            tally.tell(NO_DATA, error.finding())
            continue
        # The counts of this file alone.
        read, broken, blank = (tally.count(kind) - then for kind, then in zip(_COUNTED, before, strict=True))
        if not (read or broken):
            message = f"{path} is empty: it holds no rows and no text"
            tally.tell(NO_DATA, Finding("bad-data", "error", message, "fill it, or leave it out"))
        elif read > blank >= max(FEWEST_ROWS, NEARLY_ALL * (read + broken)):
            message = f"{blank:,} of {read + broken:,} rows {BLANK} in {path}"
            tally.tell("blank", Finding("answers", "error", message, CHECK_THE_ANSWERS))


def read_examples(
    path: Path, columns: Columns, encoding: str | None, notes: list[Finding], reject: Reject = refuse
) -> Iterator[Example]:
    """Yield the examples of one file, and add its findings to `notes` once the file has been read."""
    tally = Tally(reject)
    yield from examples([path], columns, encoding, tally)
    notes += tally.notes()


def show_notes(notes: list[Finding]) -> None:
    """Print the findings of reading, in scripts that run no checks. An error among them is raised."""
    for note in notes:
        if note.severity == "error":
            raise UserError(note.message, note.fix, note.id)
    console.show_findings(console.without_repeats(dict.fromkeys(notes)))


def _expected(columns: Columns, encoding: str | None) -> Expected:
    def is_header(cells: list[str]) -> bool:
        return columns.match(cells) is not None

    def is_plain(head: str) -> bool:
        first = head.partition("\n")[0]
        cells = first.split("\t")  # Excel saves "Unicode Text" as a table that is named .txt
        if columns.names and not columns.are_optional:
            return False
        if not (columns.are_prompts and columns.are_scored):
            return not (looks_like_json(head) or (len(cells) > 1 and is_header(cells)))
        # A prompt of generate.py may itself be a JSON object, or start with a column's name and a tab.
        if looks_like_json(head):
            return first.rstrip().endswith("}") and not is_header(re.findall(r'"([^"]*)"\s*:', first))
        return len(Columns().match(cells) or ()) < 2

    return Expected(is_header, is_plain, columns.are_prompts, encoding, columns.rules.known_encoding)


def _of_file(path: Path, rows: Rows, columns: Columns, tally: Tally) -> Iterator[Example]:
    head = list(islice(rows, 1))
    rows = chain(head, rows)
    if not (head and isinstance(head[0][1], PlainText)):
        yield from _of_rows(path, rows, columns, tally)
        return
    if columns.are_prompts:
        lines = ((line, row["text"].rstrip("\n")) for line, row in rows)
        texts: Iterator[Example] = (
            Example(path, line, text).as_question() for line, text in lines if text.strip()
        )
    else:
        texts = _pieces(Example(path, 1, whole_file=True), (row["text"] for _, row in rows))
    for example in texts:
        tally.add(READ)
        yield example


def _flat_rows(path: Path, rows: Rows, columns: Columns, tally: Tally) -> Rows:
    """Resolve dotted column names, which may make several rows of one."""
    names = [*columns.names, *columns.kept]
    if columns.task and columns.prompt:
        names.append(columns.prompt)
    is_dotted = any("." in name for name in names)
    for line, row in rows:
        limits.COLUMNS.check(len(row), path, line)
        if not is_dotted:
            yield line, row
            continue
        try:
            flat = flattened(row, names, f"{path}, line {line}")
        except UserError as error:
            tally.reject(error)
            continue
        if columns.are_prompts and len(flat) == 1:  # a reward function may read the outer columns too
            flat = [flat[0] | {name: value for name, value in row.items() if name not in flat[0]}]
        for index, each in enumerate(flat):
            yield line, each if index == 0 else _FurtherRow(each)


def _with_numbering(rows: Rows, columns: Columns) -> tuple[Rows, Columns]:
    """Find out from the first 300 rows whether multiple-choice answers count from 0 or from 1.

    One row alone cannot show that. Returns all the rows, and `columns` with `first_option` set.
    """

    def options_and_answer(row: dict[str, Any]) -> tuple[Any, Any]:
        given = Fields(row, "")
        schema = columns.match(row)
        if schema:
            with suppress(UserError):  # the error is raised again when the row is read
                return choices.take_options(given), given.peek(schema[-1])
        return [], None

    head = list(islice(rows, 1))
    if head and options_and_answer(head[0][1])[0]:
        head += islice(rows, 300)
        first_option = choices.first_number(options_and_answer(row) for _, row in head)
        columns = replace(columns, first_option=first_option)
    return chain(head, rows), columns


def _of_rows(path: Path, rows: Rows, columns: Columns, tally: Tally) -> Iterator[Example]:
    """Yield the examples of a file's rows. The first row with known columns decides the schema for all."""

    def is_left_out(line: int, reason: Reason | None) -> bool:
        """Count the row as read, and as left out if there is a reason."""
        tally.add(READ)
        if not (reason and columns.rules.leaves_out_rows):
            return False
        tally.add(f"{LEFT_OUT}:{reason[0]}", path, line, reason[1])
        return True

    schema: Schema | None = None
    unknown: list[tuple[int, UserError]] = []  # the line and the error of each row before the schema is known
    rows, columns = _with_numbering(_flat_rows(path, rows, columns, tally), columns)
    for line, row in rows:
        if isinstance(row, HiddenRow) and is_left_out(line, (HIDDEN, "")):
            continue
        schema = schema or columns.match(row)
        if not schema:
            unknown.append((line, columns.unknown(path, row)))
            if len(unknown) == SCHEMA_WITHIN:
                break
            continue
        for earlier, _ in unknown:
            message = f"{path}, line {earlier}: it lacks one of {list(filter(None, schema))}"
            tally.reject(bad_data(message, "mend or remove the row"))
        unknown.clear()
        try:
            found = [to_example(path, line, own, schema, columns) for own in _by_answer(row, schema, columns)]
        except UserError as error:
            tally.reject(error)
            continue
        for index, example in enumerate(found):
            example.is_further = index > 0 or isinstance(row, _FurtherRow)
            if not is_left_out(line, _reason(example, row, columns)):
                yield replace(example, row=row) if columns.are_scored else example
    if unknown:
        _, first_error = unknown[0]
        if suffix(path) == ".json" and len(unknown) == 1:  # one object, which may describe the other files
            raise NoData(*first_error.args)
        raise first_error


def _reason(example: Example, row: dict[str, Any], columns: Columns) -> Reason | None:
    if columns.are_prompts:
        return (BLANK, "") if columns.needs_answers and example.is_unanswered else None
    for each in (example, *example.others):
        if reason := reason_to_leave_out(each, row, columns.ignored):
            return reason
    return None


def _by_answer(row: dict[str, Any], schema: Schema, columns: Columns) -> list[dict[str, Any]]:
    """The row, or a copy of it for each text in its list of accepted answers."""
    if columns.are_scored and len(schema) == 2 and schema[1]:
        for name, value in row.items():
            is_listed = isinstance(value, list) and all(isinstance(each, str | int) for each in value)
            if is_listed and value and plain(name) == plain(schema[1]):
                return [row | {name: each} for each in value]
    return [row]


def in_pieces(example: Example) -> Iterator[Example]:
    """Cut a very long row of running text into pieces, as a text file is read. Others stay whole."""
    text = example.text or ""
    if len(text) > LONG_ROW:
        size = formats.PIECE
        return _pieces(example, (text[at : at + size] for at in range(0, len(text), size)))
    return iter([example])


def _pieces(whole: Example, chunks: Iterator[str]) -> Iterator[Example]:
    """Yield one document in pieces, each cut at the end of a word, since no token spans such a place."""
    text = next(chunks, "")
    context = ""
    line = whole.line
    for more in chunks:
        if len(more) == formats.PIECE:  # a shorter chunk is the last, and joins the piece before it
            # Cut after the last word that a single space follows, or else after the last word.
            cut = re.match(r"(?s).*[^\W_](?= \S)", text) or re.match(r"(?s).*[^\W_](?=\W)", text)
            piece = cut[0] if cut else text
            yield replace(whole, line=line, text=piece, context=context, last=False, unread={})
            text = text[len(piece) :]
            context = piece[-32:]
            if whole.whole_file:
                line += piece.count("\n")
        text += more
    if context or text.strip():
        yield replace(whole, line=line, text=text, context=context)


# Dotted column names, which reach into objects and lists.


Row = dict[str, Any]
Paths = dict[str, list[str]]  # for each dotted name, the keys that remain to be followed


def flattened(row: Row, names: list[str], where: str) -> list[Row]:
    """Follow dotted names into the row, and make a row for each item of the lists on their way.

    Each new row also has the other fields of the objects that the names pass through.
    """
    present = set(map(plain, row))
    paths = {name: [name] if plain(name) in present else name.split(".") for name in names}
    is_nested = any(len(path) > 1 and plain(path[0]) in present for path in paths.values())
    return list(_rows(row, paths, where, "")) if is_nested else [row]


def _rows(value: Any, paths: Paths, where: str, place: str) -> Iterator[Row]:
    are_numbers = all(path and path[0].isdecimal() for path in paths.values())
    if isinstance(value, list) and are_numbers:
        value = {str(index): item for index, item in enumerate(value)}
    if isinstance(value, list) and value and (any(paths.values()) or not is_turns(value)):
        for item in value:
            yield from _rows(item, paths, where, place)
    elif isinstance(value, dict) and all(paths.values()):
        yield from _from_object(value, paths, where, place)
    else:
        yield {name: None if path else value for name, path in paths.items()}


def _from_object(value: Row, paths: Paths, where: str, place: str) -> Iterator[Row]:
    """Follow the paths into an object's fields, and combine the rows that the fields give."""
    others = {}  # the fields that no path enters
    branches = []  # the rows of each field that a path enters
    lengths = set()  # of the branches that are lists
    for key, inner in value.items():
        own = {name: path[1:] for name, path in paths.items() if plain(path[0]) == plain(key)}
        if not own:
            others[place + key if key.isdecimal() else key] = inner
            continue
        rows: list[Row] = []
        if not (inner == [] and all(own.values())):
            rows = list(_rows(inner, own, where, f"{place}{key}."))
        # An empty list on the way to all the columns, such as a passage with no questions, holds no rows.
        if not rows and own.keys() == paths.keys():
            return
        branch = rows or [dict.fromkeys(own)]
        branches.append(branch)
        is_whole_list = isinstance(inner, list) and not any(own.values()) and not is_turns(inner)
        if is_whole_list or len(branch) > 1:
            lengths.add(len(branch))
    if len(lengths) > 1:  # lists side by side are paired item by item
        message = f"{where}: the lists of {' and '.join(paths)} are not equally long"
        raise bad_data(message, "mend or remove the row")
    for index in range(max(lengths, default=1)):
        found: Row = {}
        for branch in branches:
            found |= branch[index % len(branch)]  # a branch of one row is repeated in every row
        yield {place + key if key in found else key: each for key, each in others.items()} | found


# Rows that their author did not mean to be learned.


def reason_to_leave_out(example: Example, row: dict[str, Any], ignored: tuple[str, ...]) -> Reason | None:
    for name, value in row.items():
        is_error = isinstance(value, ErrorValue) and name not in example.unread
        if is_error and plain(name) not in map(plain, ignored):
            return "have a spreadsheet error such as #DIV/0!", ""
    if not example.messages:
        return None
    for name, value in example.unread.items():
        field = plain(name.rpartition("].")[2])
        if field in _MEDIA and truth_of(value) is not False:
            return f"need their {field!r}, which is not text,", field
        # A label of 0 is usually a class, so only the word "false" marks a bad answer.
        is_bad_label = field == "label" and truth_of(value) is False and str(value)[0] != "0"
        is_untrained = field == "train" and truth_of(value) is False
        is_rejected = field == "rejected" and str(value).lower() == "true"
        if is_bad_label or is_untrained or is_rejected:
            return f"are marked as not to be learned, by their {field!r},", field
    answers = (turn for turn in example.messages[1:] if turn["role"] == "assistant" and turn.get("weight", 1))
    is_blank = any(not (turn["content"].strip() or "tool_calls" in turn) for turn in answers)
    return (BLANK, "") if is_blank else None

"""From files to their examples, as a stream. Training, pairs, prompts and references all use it."""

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

SCHEMA_WITHIN = 20  # rows; those before the first with known columns are broken
LONG_ROW = 1 << 18  # characters; the tokenizer needs over 100 bytes for each
_COUNTED = (READ, BROKEN, f"{LEFT_OUT}:{BLANK}")
Reason = tuple[str, str]  # what completes the sentence "These rows ...", and any field that says so
_MEDIA = {f"{kind}{ending}" for kind in ("image", "audio", "video") for ending in ("", "s", "_url", "_path")}


class _FurtherRow(dict):
    """Of those that a dotted name makes of one row of a file, any but the first."""


def examples(
    files: Iterable[Path], columns: Columns, encoding: str | None, tally: Tally
) -> Iterator[Example]:
    """The sound ones. Whatever is wrong with the others goes to `tally`."""
    expected = _expected(columns, encoding)
    for path in files:
        before = [tally.count(kind) for kind in _COUNTED]
        try:
            yield from _of_file(path, formats.rows(path, expected, tally), columns, tally)
        except NoData as error:
            tally.tell(NO_DATA, error.finding())
            continue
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
    """Of one file, whose notes are added to `notes` at its end."""
    tally = Tally(reject)
    yield from examples([path], columns, encoding, tally)
    notes += tally.notes()


def show_notes(notes: list[Finding]) -> None:
    """For the scripts that read data and run no checks. An error among the notes stops them."""
    for error in (note for note in notes if note.severity == "error"):
        raise UserError(error.message, error.fix, error.id)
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
    names = [*columns.names, *columns.kept]
    if columns.task and columns.prompt:
        names.append(columns.prompt)
    is_dotted = any("." in name for name in names)
    for line, row in rows:
        limits.COLUMNS.check(len(row), path, line)
        try:
            flat = flattened(row, names, f"{path}, line {line}") if is_dotted else [row]
        except UserError as error:
            tally.reject(error)
        else:
            if is_dotted and columns.are_prompts and len(flat) == 1:  # a reward may read the outer columns
                flat = [flat[0] | {name: value for name, value in row.items() if name not in flat[0]}]
            yield from ((line, _FurtherRow(each) if at else each) for at, each in enumerate(flat))


def _with_numbering(rows: Rows, columns: Columns) -> tuple[Rows, Columns]:
    """One row cannot show whether answers count options from 0 or from 1, so look at the first hundreds."""

    def options_and_answer(row: dict[str, Any]) -> tuple[Any, Any]:
        given, schema = Fields(row, ""), columns.match(row)
        with suppress(UserError):  # it is raised again when the row is read
            return (choices.take_options(given), given.peek(schema[-1])) if schema else ([], None)
        return [], None

    head = list(islice(rows, 1))
    if head and options_and_answer(head[0][1])[0]:
        head += islice(rows, 300)
        columns = replace(columns, first_option=choices.first_number(options_and_answer(r) for _, r in head))
    return chain(head, rows), columns


def _of_rows(path: Path, rows: Rows, columns: Columns, tally: Tally) -> Iterator[Example]:
    def is_left_out(line: int, reason: Reason | None) -> bool:
        tally.add(READ)
        if not (reason and columns.rules.leaves_out_rows):
            return False
        tally.add(f"{LEFT_OUT}:{reason[0]}", path, line, reason[1])
        return True

    schema, unknown = None, list[tuple[int, UserError]]()
    rows, columns = _with_numbering(_flat_rows(path, rows, columns, tally), columns)
    for line, row in rows:
        if isinstance(row, HiddenRow) and is_left_out(line, (HIDDEN, "")):
            continue
        if not (schema := schema or columns.match(row)):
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
        for at, example in enumerate(found):
            example.is_further = bool(at) or isinstance(row, _FurtherRow)
            if not is_left_out(line, _reason(example, row, columns)):
                yield replace(example, row=row) if columns.are_scored else example
    if unknown:
        is_one_object = suffix(path) == ".json" and len(unknown) == 1
        raise NoData(*unknown[0][1].args) if is_one_object else unknown[0][1]


def _reason(example: Example, row: dict[str, Any], columns: Columns) -> Reason | None:
    if columns.are_prompts:
        return (BLANK, "") if columns.needs_answers and example.is_unanswered else None
    reasons = (reason_to_leave_out(each, row, columns.ignored) for each in (example, *example.others))
    return next(filter(None, reasons), None)


def _by_answer(row: dict[str, Any], schema: Schema, columns: Columns) -> list[dict[str, Any]]:
    """The row, or a copy of it for each text in its list of accepted answers."""
    if columns.are_scored and len(schema) == 2 and schema[1]:
        for name, value in row.items():
            is_listed = isinstance(value, list) and all(isinstance(each, str | int) for each in value)
            if is_listed and value and plain(name) == plain(schema[1]):
                return [row | {name: each} for each in value]
    return [row]


def in_pieces(example: Example) -> Iterator[Example]:
    """A very long row, as a text file would come."""
    if len(text := example.text or "") > LONG_ROW:
        size = formats.PIECE
        return _pieces(example, (text[at : at + size] for at in range(0, len(text), size)))
    return iter([example])


def _pieces(whole: Example, chunks: Iterator[str]) -> Iterator[Example]:
    """One document in pieces, cut where a word ends, since no token spans such a place."""
    text, context, line = next(chunks, ""), "", whole.line
    for more in chunks:
        if len(more) == formats.PIECE:
            cut = re.match(r"(?s).*[^\W_](?= \S)", text) or re.match(r"(?s).*[^\W_](?=\W)", text)
            piece = cut[0] if cut else text
            yield replace(whole, line=line, text=piece, context=context, last=False, unread={})
            text, context = text[len(piece) :], piece[-32:]
            line += piece.count("\n") if whole.whole_file else 0
        text += more
    if context or text.strip():
        yield replace(whole, line=line, text=text, context=context)


# Dotted column names, which reach into objects and lists.


Row = dict[str, Any]
Paths = dict[str, list[str]]  # the keys that are left of each name


def flattened(row: Row, names: list[str], where: str) -> list[Row]:
    """A row for each item of the lists that the names pass. It also has the other fields on their way."""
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
    others, branches, lengths = {}, [], set()
    for key, inner in value.items():
        if own := {name: path[1:] for name, path in paths.items() if plain(path[0]) == plain(key)}:
            # An empty list on the way to all the columns, as a passage with no questions, holds no rows.
            rows = (
                [] if inner == [] and all(own.values()) else list(_rows(inner, own, where, f"{place}{key}."))
            )
            if not rows and own.keys() == paths.keys():
                return
            branches.append(rows or [dict.fromkeys(own)])
            is_whole_list = isinstance(inner, list) and not any(own.values()) and not is_turns(inner)
            lengths |= {len(branches[-1])} if is_whole_list or len(branches[-1]) > 1 else set()
        else:
            others[place + key if key.isdecimal() else key] = inner
    if len(lengths) > 1:  # lists side by side go in pairs
        message = f"{where}: the lists of {' and '.join(paths)} are not equally long"
        raise bad_data(message, "mend or remove the row")
    for index in range(max(lengths, default=1)):
        inner = {key: each for branch in branches for key, each in branch[index % len(branch)].items()}
        yield {place + key if key in inner else key: each for key, each in others.items()} | inner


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
        is_bad = field == "label" and truth_of(value) is False and str(value)[0] != "0"
        is_bad |= field == "train" and truth_of(value) is False
        if is_bad or (field == "rejected" and str(value).lower() == "true"):
            return f"are marked as not to be learned, by their {field!r},", field
    answers = (turn for turn in example.messages[1:] if turn["role"] == "assistant" and turn.get("weight", 1))
    is_blank = any(not (turn["content"].strip() or "tool_calls" in turn) for turn in answers)
    return (BLANK, "") if is_blank else None

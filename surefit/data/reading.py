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
from surefit.data.fields import Fields, plain
from surefit.data.files import suffix
from surefit.data.formats import Expected, PlainText
from surefit.data.json_rows import looks_like_json
from surefit.data.nesting import flattened
from surefit.data.omissions import Reason, reason_to_leave_out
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

SCHEMA_WITHIN = 20  # rows; those before the first with known columns are broken
LONG_ROW = 1 << 18  # characters; the tokenizer needs over 100 bytes for each
_COUNTED = (READ, BROKEN, f"{LEFT_OUT}:{BLANK}")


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

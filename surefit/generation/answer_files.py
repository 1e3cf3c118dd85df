"""Write rows with their answers, in the format that the file's extension asks for."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from xopen import xopen

from surefit.base import console, libraries
from surefit.base.errors import UserError
from surefit.data.files import suffix
from surefit.data.requests import Answer, Request

Row = dict[str, Any]
LIBRARIES = {".xlsx": "openpyxl", ".parquet": "pyarrow"}
LONGEST_CELL = 32_767  # the most characters that a cell of a workbook can hold
# A spreadsheet would run a CSV cell that starts like this as a formula, unless an apostrophe precedes it.
_FORMULA = re.compile(r"(?![-+]?\d+([.,]\d+)?$)'*[=+\-@\t\r]")


def with_answer(
    request: Request, answer: Answer, base: Answer | None = None, extra: Row | None = None
) -> Row:
    """The input row, followed by the answer's columns and `extra`.

    An input column whose name clashes with one of those gets the prefix "original_".
    """
    ours: Row = {"output": answer.text, "stopped": answer.stopped}
    ours |= {f"probability of {label}": chance for label, chance in answer.probabilities.items()}
    if base:
        ours["base_output"] = base.text
    if extra:
        ours |= extra
    if request.reference and "reference" not in request.read_from:
        ours["reference"] = request.reference
    if request.alternatives:
        ours["references"] = request.references
    row = {}
    for name, value in request.columns.items():
        own = name
        while own in ours or (own != name and (own in request.columns or own in row)):
            own = f"original_{own}"
        row[own] = value
    return row | {"prompt": row.get("prompt", request.prompt)} | ours


def require_library(path: Path) -> None:
    if suffix(path) in LIBRARIES:
        libraries.require(f"writing {path}", LIBRARIES[suffix(path)])


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return _as_json(value) if isinstance(value, list | dict | bool) else str(value)


def unguarded(cell: str) -> str:
    """Remove the apostrophe that `write_rows` puts before a CSV cell that looks like a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def write_rows(rows: Callable[[], Iterable[Row]], path: Path) -> None:
    """Write JSON Lines, unless the extension names another format.

    `rows` is a function because a table goes through the rows twice: first to collect the names of its
    columns.
    """
    kind = suffix(path)
    if kind not in (".csv", ".tsv", *LIBRARIES):
        start, between, end = ("[\n", ",\n", "\n]\n") if kind == ".json" else ("", "\n", "\n")
        with xopen(path, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(start)
            for index, row in enumerate(rows()):
                if index > 0:
                    file.write(between)
                file.write(_as_json(row))
            file.write(end)
        return
    names = list(dict.fromkeys(name for row in rows() for name in row))

    def lines() -> Iterator[list[Any]]:
        yield names
        for row in rows():
            cells = map(row.get, names)
            yield [cell if isinstance(cell, int | float | None) else as_text(cell) for cell in cells]

    if kind == ".xlsx":
        _write_workbook(lines(), path)
    elif kind == ".parquet":
        _write_parquet(lines(), path)
    else:
        _write_csv(lines(), path)


def _write_csv(lines: Iterator[list[Any]], path: Path) -> None:
    def guarded(cell: Any) -> str:
        if isinstance(cell, str) and _FORMULA.match(cell):
            return "'" + cell
        return as_text(cell)

    # Without the byte order mark, Excel would misread Korean and Russian.
    with xopen(path, "w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if suffix(path) == ".tsv" else ",")
        for cells in lines:
            writer.writerow(map(guarded, cells))


def _write_workbook(lines: Iterator[list[Any]], path: Path) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    def cell_of(value: Any) -> Any:
        # Excel keeps only 15 digits of a number, so a longer id is written as text.
        is_long_id = isinstance(value, int) and abs(value) >= 10**15
        if not (isinstance(value, str) or is_long_id):
            return value
        text = console.visible(str(value).replace("\r\n", "\n"))
        if len(text) > LONGEST_CELL:
            message = f"a workbook's cell cannot hold the {len(text):,} characters of {text[:30]!r}…"
            raise UserError(message, "write a .csv or .jsonl file")
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = "s"  # never a formula
        return cell

    book = Workbook(write_only=True)
    sheet = book.create_sheet()
    for cells in lines:
        sheet.append(list(map(cell_of, cells)))
    book.save(path)


def _write_parquet(lines: Iterator[list[Any]], path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def column(cells: list[Any]) -> list[Any]:
        """A Parquet column has one type, so mixed types and integers beyond int64 are written as text."""
        is_mixed = len({type(cell) for cell in cells} - {type(None)}) > 1
        is_too_large = any(isinstance(cell, int) and not -(2**63) <= cell < 2**63 for cell in cells)
        return list(map(as_text, cells)) if is_mixed or is_too_large else cells

    pq.write_table(pa.table({name: column(cells) for name, *cells in zip(*lines, strict=True)}), path)

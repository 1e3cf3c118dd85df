"""CSV, TSV and .xlsx as spreadsheets save them. Cells stay text."""

import csv
import datetime
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import iterparse

from surefit.base import libraries
from surefit.base.errors import Finding, UserError, bad_data
from surefit.data import limits
from surefit.data.fields import ErrorValue
from surefit.data.tally import Tally

Cells = tuple[int, list[str]]  # a row's line and its cells
Rows = Iterator[tuple[int, dict[str, Any]]]  # each with its line
IsHeader = Callable[[list[str]], bool]
HEADER_WITHIN = 20  # rows; what stands above the header is a title
_ERROR_VALUE = re.compile(  # as Excel writes them in English and in Russian
    r"#(N/A|Н/Д|(NAME|ИМЯ)\?|(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC|ДЕЛ/0|ЗНАЧ|ССЫЛКА|ЧИСЛО|ПУСТО)!)"
)


class HiddenRow(dict):
    """A row that the spreadsheet does not show."""


def read_csv(path: Path, file: IO[str], is_header: IsHeader, tally: Tally) -> Rows:
    csv.field_size_limit(limits.ROW.most + 1)
    head = file.read(1 << 16).split("\n")[:HEADER_WITHIN]
    declared = re.fullmatch(r'"?sep=(.)"?[,;\s]*', head[0], re.IGNORECASE)
    usual = "\t" if ".tsv" in path.name.lower() else ","
    delimiter = declared[1] if declared else _delimiter(head, is_header, usual)
    quoted = delimiter != "\t" or _is_quoted(path, file, tally)
    file.seek(0)
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    is_spaced = delimiter != "\t" and _is_spaced(head, delimiter, is_header)
    rows = _split(path, file, delimiter=delimiter, quoting=quoting, skipinitialspace=is_spaced)
    return _named(path, islice(rows, bool(declared), None), is_header, tally)


def _is_spaced(head: list[str], delimiter: str, is_header: IsHeader) -> bool:
    """People type a space after each separator. It shows in the header, or before an opening quote."""
    rows = list(csv.reader(head, delimiter=delimiter))
    header = next((cells for cells in rows if is_header(cells)), [])
    before_quotes = any(re.match(' +"', cell) for cells in rows for cell in cells[1:])
    return before_quotes or (len(header) > 1 and all(name.startswith(" ") for name in header[1:]))


def _delimiter(head: list[str], is_header: IsHeader, usual: str) -> str:
    """The one that makes a header of the most columns, or failing that, the most cells."""

    def merit(delimiter: str) -> tuple[int, int]:
        rows = [next(csv.reader([line], delimiter=delimiter), []) for line in head]
        header = next((row for row in rows if is_header(row)), [])
        return len(header), 0 if header else len(next((row for row in rows if row), []))

    return max((usual, ",", ";", "\t", "|"), key=merit)


def _is_quoted(path: Path, file: IO[str], tally: Tally) -> bool:
    """Programs write TSV with no quoting at all, and there a quotation mark is just a letter."""
    file.seek(0)
    rows = _split(path, file, delimiter="\t")
    try:
        joined = [line for line, cells in rows if any("\n" in cell for cell in cells)][:1]
    except UserError:  # if a limit is the cause, reading without quotes meets it again
        return False
    file.seek(0)
    lines = (line for line in file if line.strip() and joined)
    shapes = {(line.count("\t"), bool(re.search(r'""|(^|\t)"[^\t]+"(\t|$)', line))) for line in lines}
    # Each line is a whole row by itself, and no cell within a line is quoted.
    if len(shapes) == 1 and min(shapes)[0] and not min(shapes)[1]:
        message = f"{path}, line {joined[0]}: a quotation mark is read as a letter, and each line as a row"
        fix = "if it ends a cell of several lines, save as CSV"
        tally.tell("stray-quote", Finding("bad-data", "warning", message, fix))
        return False
    return True


def _split(path: Path, file: IO[str], **dialect: Any) -> Iterator[Cells]:
    line, size, values = 1, 0, 0  # of the row that is being read, which may have several lines

    def measured(text: str) -> str:
        nonlocal size, values
        size, values = size + len(text), values + 1 + text.count(dialect["delimiter"])
        limits.ROW.check(size - 1, path, line)
        limits.VALUES.check(values, path, line)
        return text

    reader = csv.reader(map(measured, limits.lines(path, file)), strict=True, **dialect)
    try:
        for cells in reader:
            limits.COLUMNS.check(len(cells), path, line)
            yield line, [ErrorValue(cell) if _ERROR_VALUE.fullmatch(cell) else cell for cell in cells]
            line, size, values = reader.line_num + 1, 0, 0
    except csv.Error as error:
        fix = 'close the quotes, and write a quotation mark inside a quoted cell as ""'
        raise bad_data(f"{path}, line {line}: broken CSV: {error}", fix) from None


def read_xlsx(path: Path, file: IO[bytes], is_header: IsHeader, tally: Tally) -> Rows:
    libraries.require(f"reading {path}", "openpyxl")
    import openpyxl

    def rows(sheet: Any) -> Iterator[Cells]:
        sheet.reset_dimensions()  # some writers declare fewer rows than they wrote
        return ((line, [_shown(cell) for cell in row]) for line, row in enumerate(sheet.iter_rows(), 1))

    _measure_workbook(path, file)
    sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
    tables = [s for s in sheets if any(is_header(cells) for _, cells in islice(rows(s), HEADER_WITHIN))]
    tables = tables or sheets[:1]
    if unread := [sheet.title for sheet in sheets if sheet not in tables and next(rows(sheet), None)]:
        _note(tally, "sheets", f"{path}: sheets without the columns are left out: {unread}")
    for sheet in tables:
        yield from _named(path, rows(sheet), is_header, tally, _visibility(sheet), blank="")


def _measure_workbook(path: Path, file: IO[bytes]) -> None:
    """An XML parser holds a whole row or shared string, so their sizes are checked in the raw bytes."""
    archive = zipfile.ZipFile(file)
    for name in (name for name in archive.namelist() if re.search("(?i)(sheet|strings).*xml$", name)):
        with archive.open(name) as part:
            size = tags = 0
            while chunk := part.read(1 << 16):
                size, tags = size + len(chunk), tags + chunk.count(b"<") + chunk.count(b"\n")
                limits.ROW.check(size, f"{path}, in {name}")
                limits.VALUES.check(tags, f"{path}, in {name}")
                if re.search(rb"<(\w+:)?(row|si)[ >]", chunk):
                    size = tags = 0


def _visibility(sheet: Any) -> Callable[[int], type]:
    """The kind of row on each line. openpyxl tells of hidden rows only if it holds the whole workbook."""
    hidden, line = set(), 0
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag.endswith("}row"):
                line = int(element.get("r", line + 1))
                if element.get("hidden") in ("1", "true"):  # by hand, or by a filter
                    hidden.add(line)
                element.clear()
    return lambda line: HiddenRow if line in hidden or sheet.sheet_state != "visible" else dict


class _Formatted(str):
    number: float  # before its format rounded it, for --keep_column


def _shown(cell: Any) -> str:
    """A cell as the spreadsheet shows it. Excel stores a typed 1.50 or 007 as a number and a format."""
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return ErrorValue(value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value.date() if value.time() == datetime.time() else value)
    if isinstance(value, int | float):
        if not (shape := re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", cell.number_format)):
            return f"{value:.15g}" if isinstance(value, float) else str(value)
        decimals = len(shape[3] or "")
        width = len(shape[2]) + (decimals and decimals + 1)
        thousands, percent = "," if shape[1] else "", shape[4]
        shown = _Formatted(f"{value * (100 if percent else 1):0{width}{thousands}.{decimals}f}{percent}")
        shown.number = value
        return shown
    return str(value).replace("_x000D_", "\r").replace("\r\n", "\n")


def _note(tally: Tally, kind: str, message: str) -> None:
    tally.tell(kind, Finding("bad-data", "note", message))


def _named(
    path: Path,
    rows: Iterable[Cells],
    is_header: IsHeader,
    tally: Tally,
    kind_of: Callable[[int], type] = lambda _: dict,
    blank: str | None = None,
) -> Rows:
    """Find the header and name the cells below it. `blank` stands for the cells that a short row lacks."""
    filled = ((line, cells) for line, cells in rows if any(cell.strip() for cell in cells))
    head = list(islice(filled, HEADER_WITHIN))
    if not head:
        return
    widths = [sum(bool(cell.strip()) for cell in cells) for _, cells in head]
    headers = [
        index
        for index, (_, cells) in enumerate(head)
        # One known name below an equally wide row is more likely a value, such as "text", than a header.
        if is_header(cells)
        and (max(widths[:index], default=0) < widths[index] or not any(is_header([c]) for c in cells))
    ]
    # With no header that we know, the widest row gives the columns that the error will list.
    at = max(headers or range(len(head)), key=lambda index: widths[index] > 1)
    header_line, header = head[at]
    if at and headers:
        message = f"{path}: the header is on line {header_line}; what stands above it is left out"
        _note(tally, "title", message)
    if twice := [name for name, count in Counter(header).items() if name.strip() and count > 1 and headers]:
        raise bad_data(f"{path}, line {header_line}: two columns are named {twice[0][:40]!r}", "rename one")
    if not headers:
        yield header_line, dict.fromkeys(header, "")
    first_widths = [len(cells) for _, cells in head[at + 1 :]]
    usual = max(len(header), min(first_widths) if len(first_widths) > 1 else 0)  # all may end in a separator
    may_end_blank = blank is None and is_header(header[:-1])  # a blank then hides that the cells have moved
    repeats = 0
    for line, cells in chain(head[at + 1 :], filled):
        is_wide = any(cell.strip() for cell in cells[len(header) :]) or (may_end_blank and len(cells) > usual)
        if is_wide and kind_of(line) is not HiddenRow:
            message = f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}"
            tally.reject(bad_data(message, "put quotes around cells that contain the separator"))
        elif [cell.lstrip("\ufeff") for cell in cells] == header and len(header) > 1:
            repeats += 1
        else:
            yield line, kind_of(line)(zip(header, chain(cells, [blank] * len(header)), strict=False))
    if repeats:
        _note(tally, "repeats", f"{path}: {repeats} repeats of the header are left out")

"""Read CSV, TSV and .xlsx files as spreadsheets save them. Every cell is read as text."""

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
Rows = Iterator[tuple[int, dict[str, Any]]]  # each row with its line number
IsHeader = Callable[[list[str]], bool]
HEADER_WITHIN = 20  # the header must be among this many first rows; the rows above it are a title
_ERROR_VALUE = re.compile(  # as Excel writes them in English and in Russian
    r"#(N/A|Н/Д|(NAME|ИМЯ)\?|(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC|ДЕЛ/0|ЗНАЧ|ССЫЛКА|ЧИСЛО|ПУСТО)!)"
)


class HiddenRow(dict):
    """A row that the spreadsheet does not show."""


def read_csv(path: Path, file: IO[str], is_header: IsHeader, tally: Tally) -> Rows:
    csv.field_size_limit(limits.ROW.most + 1)
    head = file.read(1 << 16).split("\n")[:HEADER_WITHIN]
    # Excel lets a first line such as "sep=;" name the delimiter.
    declared = re.fullmatch(r'"?sep=(.)"?[,;\s]*', head[0], re.IGNORECASE)
    usual = "\t" if ".tsv" in path.name.lower() else ","
    delimiter = declared[1] if declared else _delimiter(head, is_header, usual)
    quoted = delimiter != "\t" or _is_quoted(path, file, tally)
    file.seek(0)
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    is_spaced = delimiter != "\t" and _is_spaced(head, delimiter, is_header)
    rows = _split(path, file, delimiter=delimiter, quoting=quoting, skipinitialspace=is_spaced)
    if declared:
        rows = islice(rows, 1, None)
    return _named(path, rows, is_header, tally)


def _is_spaced(head: list[str], delimiter: str, is_header: IsHeader) -> bool:
    """Whether a space follows each delimiter, which shows in the header or before an opening quote."""
    rows = list(csv.reader(head, delimiter=delimiter))
    header = next((cells for cells in rows if is_header(cells)), [])
    before_quotes = any(re.match(' +"', cell) for cells in rows for cell in cells[1:])
    return before_quotes or (len(header) > 1 and all(name.startswith(" ") for name in header[1:]))


def _delimiter(head: list[str], is_header: IsHeader, usual: str) -> str:
    """The delimiter that gives the widest known header or, with no header, the widest first row."""

    def merit(delimiter: str) -> tuple[int, int]:
        rows = [next(csv.reader([line], delimiter=delimiter), []) for line in head]
        header = next((row for row in rows if is_header(row)), [])
        if header:
            return len(header), 0
        first_row = next((row for row in rows if row), [])
        return 0, len(first_row)

    return max((usual, ",", ";", "\t", "|"), key=merit)


def _is_quoted(path: Path, file: IO[str], tally: Tally) -> bool:
    """Whether a TSV file quotes its cells. Many programs do not, and then a quotation mark is only text."""
    file.seek(0)
    rows = _split(path, file, delimiter="\t")
    try:
        multiline_rows = [line for line, cells in rows if any("\n" in cell for cell in cells)][:1]
    except UserError:  # if a size limit is the cause, reading without quotes will report it
        return False
    file.seek(0)
    if not multiline_rows:
        return True
    # A cell of several lines may also come from two stray quotation marks. That is the likelier reading if
    # each line has the same number of tabs, and so is a whole row, and no cell within a line is quoted.
    tab_counts = set()
    has_quoted_cell = False
    for text in file:
        if text.strip():
            tab_counts.add(text.count("\t"))
            if re.search(r'""|(^|\t)"[^\t]+"(\t|$)', text):
                has_quoted_cell = True
    if len(tab_counts) == 1 and 0 not in tab_counts and not has_quoted_cell:
        where = f"{path}, line {multiline_rows[0]}"
        message = f"{where}: a quotation mark is read as a letter, and each line as a row"
        fix = "if it ends a cell of several lines, save as CSV"
        tally.tell("stray-quote", Finding("bad-data", "warning", message, fix))
        return False
    return True


def _split(path: Path, file: IO[str], **dialect: Any) -> Iterator[Cells]:
    """Yield each row's line number and cells, and check the size limits while the row is being read."""
    line = 1  # where the current row starts; a row may have several lines
    size = values = 0  # the characters and the cells of the current row so far

    def measured(text: str) -> str:
        nonlocal size, values
        size += len(text)
        values += 1 + text.count(dialect["delimiter"])
        limits.ROW.check(size - 1, path, line)
        limits.VALUES.check(values, path, line)
        return text

    reader = csv.reader(map(measured, limits.lines(path, file)), strict=True, **dialect)
    try:
        for cells in reader:
            limits.COLUMNS.check(len(cells), path, line)
            yield line, [ErrorValue(cell) if _ERROR_VALUE.fullmatch(cell) else cell for cell in cells]
            line = reader.line_num + 1
            size = values = 0
    except csv.Error as error:
        fix = 'close the quotes, and write a quotation mark inside a quoted cell as ""'
        raise bad_data(f"{path}, line {line}: broken CSV: {error}", fix) from None


def read_xlsx(path: Path, file: IO[bytes], is_header: IsHeader, tally: Tally) -> Rows:
    libraries.require(f"reading {path}", "openpyxl")
    import openpyxl

    def rows(sheet: Any) -> Iterator[Cells]:
        sheet.reset_dimensions()  # some writers declare fewer rows than they wrote
        return ((line, [_shown(cell) for cell in row]) for line, row in enumerate(sheet.iter_rows(), 1))

    def has_header(sheet: Any) -> bool:
        return any(is_header(cells) for _, cells in islice(rows(sheet), HEADER_WITHIN))

    _measure_workbook(path, file)
    sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
    tables = [sheet for sheet in sheets if has_header(sheet)] or sheets[:1]
    if unread := [sheet.title for sheet in sheets if sheet not in tables and next(rows(sheet), None)]:
        _note(tally, "sheets", f"{path}: sheets without the columns are left out: {unread}")
    for sheet in tables:
        yield from _named(path, rows(sheet), is_header, tally, _visibility(sheet), blank="")


def _measure_workbook(path: Path, file: IO[bytes]) -> None:
    """Check the size limits on the raw XML, since a parser would hold a whole row or string in memory."""
    archive = zipfile.ZipFile(file)
    for name in archive.namelist():
        if not re.search("(?i)(sheet|strings).*xml$", name):
            continue
        with archive.open(name) as part:
            size = tags = 0
            while chunk := part.read(1 << 16):
                size += len(chunk)
                tags += chunk.count(b"<") + chunk.count(b"\n")
                limits.ROW.check(size, f"{path}, in {name}")
                limits.VALUES.check(tags, f"{path}, in {name}")
                if re.search(rb"<(\w+:)?(row|si)[ >]", chunk):  # a new row or shared string starts
                    size = tags = 0


def _visibility(sheet: Any) -> Callable[[int], type]:
    """A function that gives the class of the row on a line: HiddenRow or dict.

    The sheet's XML is read directly, as openpyxl reports hidden rows only if it loads the whole workbook.
    """
    hidden = set()
    line = 0
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag.endswith("}row"):
                line = int(element.get("r", line + 1))
                if element.get("hidden") in ("1", "true"):  # by hand, or by a filter
                    hidden.add(line)
                element.clear()
    return lambda line: HiddenRow if line in hidden or sheet.sheet_state != "visible" else dict


class _Formatted(str):
    """A numeric cell as the spreadsheet shows it."""

    number: float  # the value before the cell's format rounded it, for --keep_column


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
        shape = re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", cell.number_format)
        if not shape:
            return f"{value:.15g}" if isinstance(value, float) else str(value)
        decimals = len(shape[3] or "")
        width = len(shape[2])
        if decimals:
            width += 1 + decimals
        thousands = "," if shape[1] else ""
        percent = shape[4]
        scaled = value * 100 if percent else value
        shown = _Formatted(f"{scaled:0{width}{thousands}.{decimals}f}{percent}")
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
    headers = []
    for index, (_, cells) in enumerate(head):
        if not is_header(cells):
            continue
        # One known name below an equally wide row is more likely a value, such as "text", than a header.
        is_widest_so_far = widths[index] > max(widths[:index], default=0)
        if is_widest_so_far or not any(is_header([cell]) for cell in cells):
            headers.append(index)
    # Prefer the first candidate with several cells. With no known header, that row gives the columns which
    # the error will list.
    candidates = headers or range(len(head))
    at = next((index for index in candidates if widths[index] > 1), candidates[0])
    header_line, header = head[at]
    if at and headers:
        message = f"{path}: the header is on line {header_line}; what stands above it is left out"
        _note(tally, "title", message)
    if headers:
        for name, count in Counter(header).items():
            if name.strip() and count > 1:
                message = f"{path}, line {header_line}: two columns are named {name[:40]!r}"
                raise bad_data(message, "rename one")
    else:
        yield header_line, dict.fromkeys(header, "")  # so that the caller reports the unknown columns
    first_widths = [len(cells) for _, cells in head[at + 1 :]]
    usual_width = len(header)
    if len(first_widths) > 1:  # every row may end in a delimiter
        usual_width = max(usual_width, min(first_widths))
    # An unquoted comma can shift cells into an optional last column, so that the extra cell is a blank one.
    is_last_optional = blank is None and is_header(header[:-1])
    repeats = 0
    for line, cells in chain(head[at + 1 :], filled):
        has_extra_text = any(cell.strip() for cell in cells[len(header) :])
        is_wide = has_extra_text or (is_last_optional and len(cells) > usual_width)
        if is_wide and kind_of(line) is not HiddenRow:
            message = f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}"
            tally.reject(bad_data(message, "put quotes around cells that contain the separator"))
        elif [cell.lstrip("\ufeff") for cell in cells] == header and len(header) > 1:
            repeats += 1
        else:
            yield line, kind_of(line)(zip(header, chain(cells, [blank] * len(header)), strict=False))
    if repeats:
        _note(tally, "repeats", f"{path}: {repeats} repeats of the header are left out")

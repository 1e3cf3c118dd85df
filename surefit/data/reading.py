"""From a file of any format to its examples, as a stream."""

import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from io import TextIOBase
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, cast
from xml.etree.ElementTree import ParseError

from surefit.base import console, libraries
from surefit.base.errors import Finding, Reject, UserError, bad_data, first_line, refuse
from surefit.data import choices, limits
from surefit.data.encoding import open_bytes, open_text, undecodable
from surefit.data.fields import Fields, plain, without_nulls
from surefit.data.files import is_foreign_cache, suffix
from surefit.data.json_rows import DECODER, looks_like_json, read_json_rows
from surefit.data.nesting import flattened
from surefit.data.omissions import BLANK, HIDDEN, Report, reason_to_leave_out
from surefit.data.schema import NO_ANSWER, Columns, Example, to_example
from surefit.data.tables import HiddenRow, IsHeader, Rows, read_csv, read_xlsx

PIECE = 1 << 14  # characters of a text file that are tokenized at once
SCHEMA_WITHIN = 20  # rows; those before the first with known columns are broken
LONG_ROW = 1 << 18  # characters; the tokenizer needs over 100 bytes for each
_UNANSWERED = {"role": "assistant", "content": NO_ANSWER}


class NoData(UserError):
    """A file is empty, or is one JSON object that describes others. Beside other files, that is no fault."""


class _FurtherRow(dict):
    """Of those that a dotted name makes of one row of a file, any but the first."""


def read_examples(
    path: Path, columns: Columns, encoding: str | None, notes: list[Finding], reject: Reject = refuse
) -> Iterator[Example]:
    read, report = 0, Report(path, notes, reject, not columns.rules.leaves_out_rows)
    with _reading(path):
        encoding = encoding or columns.rules.known_encoding(path)
        for example in _read(path, columns, encoding, report):
            read += 1
            yield example
    findings = report.findings(read)
    if read or report.broken:
        notes += findings
    elif findings:
        fix = findings[0].fix or "give rows that can be learned"
        raise NoData("; ".join(each.message for each in findings), fix, findings[0].id)
    else:
        raise NoData(f"{path} is empty: it holds no rows and no text", "fill it, or leave it out", "bad-data")


def read_rows(path: Path, is_header: IsHeader, encoding: str | None, notes: list[Finding]) -> Rows:
    """The rows of a table or a JSON file as they are, each with its line. A broken one is an error."""
    report = Report(path, notes, refuse, are_kept=True)
    with _reading(path), _opened(path, is_header, encoding, report, lambda _: True) as rows:
        yield from cast(Rows, rows)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:  # beyond the part that was checked when the file was opened
        raise undecodable(str(path), error.encoding) from None
    except Exception as error:
        is_of_a_codec = re.search("zlib|isal|lzma|zstd", type(error).__module__)  # these share no base
        if not (is_of_a_codec or isinstance(error, OSError | EOFError | zipfile.BadZipFile | ParseError)):
            raise
        raise _unreadable(path, error) from None


def show_notes(notes: list[Finding]) -> None:
    """For the scripts that read data and run no checks. An error among the notes stops them."""
    for error in (note for note in notes if note.severity == "error"):
        raise UserError(error.message, error.fix, error.id)
    console.show_findings(console.without_repeats(dict.fromkeys(notes)))


def _unreadable(path: Path, error: Exception) -> UserError:
    return bad_data(f"{path} cannot be read: {first_line(error)}", "copy or export the file again")


@contextmanager
def _opened(
    path: Path, is_header: IsHeader, encoding: str | None, report: Report, is_table: Callable[[str], bool]
) -> Iterator[Rows | TextIOBase]:
    """The file's rows, or the open file if it is plain text. `is_table` judges a text by its start."""
    if is_foreign_cache(path) or suffix(path) in (".pkl", ".pickle", ".pt", ".xls"):
        raise bad_data(f"{path} is in a format that is never opened", "export it as JSON Lines, CSV or .xlsx")
    if not path.stat().st_size:
        yield iter(())
        return
    with open_bytes(path) as raw:
        magic = raw.read(64)
        raw.seek(0)
        if magic.startswith(b"version https://git-lfs"):
            raise bad_data(
                f"{path} is a Git LFS pointer, not the data", "run `git lfs pull` in its repository"
            )
        if magic.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")) or suffix(path) == ".parquet":
            yield _arrow_rows(path, raw, magic)
            return
        if magic.startswith(b"PK\x03\x04"):
            if "xl/workbook.xml" not in zipfile.ZipFile(raw).namelist():
                raise bad_data(
                    f"{path} is a zip archive, not a data file", "name it .zip, or export it as text"
                )
            yield read_xlsx(path, raw, is_header, report)
            return
    with open_text(path, encoding, report.notes) as file:
        head = file.read(4096)
        file.seek(0)
        if suffix(path) in (".json", ".jsonl", ".ndjson") or looks_like_json(head):
            yield read_json_rows(path, file, report.reject, is_header)
        elif suffix(path) in (".csv", ".tsv") or is_table(head):
            yield read_csv(path, file, is_header, report)
        else:
            yield cast(TextIOBase, file)


def _read(path: Path, columns: Columns, encoding: str | None, report: Report) -> Iterator[Example]:
    def is_header(cells: list[str]) -> bool:
        return columns.match(cells) is not None

    def is_table(head: str) -> bool:
        return bool(columns.names and not columns.are_optional) or _has_tab_header(head, columns)

    with _opened(path, is_header, encoding, report, is_table) as content:
        if not isinstance(content, TextIOBase):
            yield from _examples(path, content, columns, report)
        elif columns.are_prompts:  # one in each line
            lines = enumerate(limits.lines(path, cast(IO[str], content)), 1)
            yield from (Example(path, n, line.rstrip("\n"), row={}) for n, line in lines if line.strip())
        else:
            yield from _pieces(Example(path, 1, whole_file=True), iter(lambda: content.read(PIECE), ""))


def _has_tab_header(head: str, columns: Columns) -> bool:
    """Excel saves "Unicode Text" as a tab-separated table named .txt."""
    cells = head.partition("\n")[0].split("\t")
    return len(cells) > 1 and columns.match(cells) is not None


def _flat_rows(path: Path, rows: Rows, columns: Columns, reject: Reject) -> Rows:
    names = [*columns.names, *columns.kept]
    if columns.task and columns.prompt:
        names.append(columns.prompt)
    is_dotted = any("." in name for name in names)
    for line, row in rows:
        limits.COLUMNS.check(len(row), f"{path}, line {line}")
        try:
            flat = flattened(row, names, f"{path}, line {line}") if is_dotted else [row]
        except UserError as error:
            reject(error)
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


def _examples(path: Path, rows: Rows, columns: Columns, report: Report) -> Iterator[Example]:
    schema, unknown = None, list[tuple[int, UserError]]()
    rows, columns = _with_numbering(_flat_rows(path, rows, columns, report.reject), columns)
    for line, row in rows:
        if isinstance(row, HiddenRow) and report.leave_out(line, HIDDEN):
            continue
        if not (schema := schema or columns.match(row)):
            unknown.append((line, columns.unknown(path, row)))
            if len(unknown) == SCHEMA_WITHIN:
                break
            continue
        for earlier, _ in unknown:
            message = f"{path}, line {earlier}: it lacks one of {list(schema)}"
            report.reject(bad_data(message, "mend or remove the row"))
        unknown.clear()
        try:
            examples = [
                to_example(path, line, own, schema, columns) for own in _by_answer(row, schema, columns)
            ]
        except UserError as error:
            report.reject(error)
            continue
        for at, example in enumerate(examples):
            example.is_further = bool(at) or isinstance(row, _FurtherRow)
            reasons = (reason_to_leave_out(each, row, columns.ignored) for each in (example, *example.others))
            reason = None if columns.are_prompts else next(filter(None, reasons), None)
            if columns.needs_answers and example.as_question().messages[-1:] == [_UNANSWERED]:
                reason = BLANK
            if not (reason and report.leave_out(line, reason)):
                yield replace(example, row=row) if columns.are_scored else example
    if unknown:
        is_one_object = suffix(path) == ".json" and len(unknown) == 1
        raise NoData(*unknown[0][1].args) if is_one_object else unknown[0][1]


def _by_answer(row: dict[str, Any], schema: tuple[str, ...], columns: Columns) -> list[dict[str, Any]]:
    """The row, or a copy of it for each text in its list of accepted answers."""
    if columns.are_scored and len(schema) == 2:
        for name, value in row.items():
            is_listed = isinstance(value, list) and all(isinstance(each, str | int) for each in value)
            if is_listed and value and plain(name) == plain(schema[1]):
                return [row | {name: each} for each in value]
    return [row]


def _arrow_rows(path: Path, file: IO[bytes], magic: bytes) -> Rows:
    libraries.require(f"reading {path}", "pyarrow")
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        if magic.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        elif magic.startswith(b"\xff"):
            batches = pa.ipc.open_stream(file)
        else:
            parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            batches = parquet.iter_batches(_rows_at_once(path, parquet.metadata))
        yield from enumerate((row for batch in batches for row in _as_python(path, batch)), 1)
    except (pa.ArrowException, ValueError, RecursionError) as error:
        raise _unreadable(path, error) from None


def _rows_at_once(path: Path, metadata: Any) -> int:
    """Parquet states the unpacked size of each group of rows, so oversized ones need not be unpacked."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    row_size = max((group.total_byte_size // max(1, group.num_rows) for group in groups), default=0)
    limits.ROW.check(row_size, str(path))
    limits.COLUMNS.check(metadata.num_columns, str(path))
    return 256 if row_size < 1 << 16 else 1


def _as_python(path: Path, batch: Any) -> Iterator[dict[str, Any]]:
    """A large batch is converted half by half, because Python's objects take far more memory."""
    if len(batch) > 1 and batch.nbytes > 1 << 22:
        yield from _as_python(path, batch[: len(batch) // 2])
        yield from _as_python(path, batch[len(batch) // 2 :])
    else:
        limits.ROW.check(batch.nbytes, str(path))
        with_json = [field for field in batch.schema if "arrow.json" in str(field.type)]
        for row in batch.to_pylist():
            row = {name: without_nulls(value) for name, value in row.items()}
            yield row | {field.name: _with_json_read(row[field.name], field.type) for field in with_json}


def _with_json_read(value: Any, kind: Any) -> Any:
    """`datasets` stores objects that differ from row to row, such as turns and tools, as JSON text."""
    if isinstance(value, str):
        return DECODER.decode(value) if getattr(kind, "extension_name", "") == "arrow.json" else value
    if isinstance(value, dict):
        return {name: _with_json_read(inner, kind.field(name).type) for name, inner in value.items()}
    return [_with_json_read(each, kind.value_type) for each in value] if isinstance(value, list) else value


def in_pieces(example: Example) -> Iterator[Example]:
    """A very long row, as a text file would come."""
    if len(text := example.text or "") > LONG_ROW:
        return _pieces(example, (text[at : at + PIECE] for at in range(0, len(text), PIECE)))
    return iter([example])


def _pieces(whole: Example, chunks: Iterator[str]) -> Iterator[Example]:
    """One document in pieces, cut where a word ends, since no token spans such a place."""
    text, context, line = next(chunks, ""), "", whole.line
    for more in chunks:
        if len(more) == PIECE:
            cut = re.match(r"(?s).*[^\W_](?= \S)", text) or re.match(r"(?s).*[^\W_](?=\W)", text)
            piece = cut[0] if cut else text
            yield replace(whole, line=line, text=piece, context=context, last=False, unread={})
            text, context = text[len(piece) :], piece[-32:]
            line += piece.count("\n") if whole.whole_file else 0
        text += more
    if context or text.strip():
        yield replace(whole, line=line, text=text, context=context)

"""Stream the rows of a file in any supported format. reading.py decides what the rows mean."""

import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.etree.ElementTree import ParseError

from surefit.base import libraries
from surefit.base.errors import UserError, bad_data, first_line
from surefit.data import limits
from surefit.data.encoding import open_bytes, open_text, undecodable
from surefit.data.fields import without_nulls
from surefit.data.files import ROW_FILES, is_foreign_cache, suffix
from surefit.data.json_rows import DECODER, looks_like_json, read_json_rows
from surefit.data.tables import IsHeader, Rows, read_csv, read_xlsx
from surefit.data.tally import Tally
from surefit.options import TODAY

PIECE = 1 << 14  # characters of a text file that are tokenized at once


class PlainText(dict):
    """A line or a piece of a text file, as a row whose one column is "text"."""


class Expected(NamedTuple):
    """What the caller expects of its files, which decides the format where a file's name does not."""

    is_header: IsHeader
    is_plain: Callable[[str], bool]  # whether a file with this start is plain text, not a table or JSON
    by_line: bool  # whether plain text has a row in each line
    encoding: str | None
    known_encoding: Callable[[Path], str | None] = TODAY.known_encoding


def rows(path: Path, expected: Expected, tally: Tally) -> Rows:
    """Yield each row of the file with its line number."""
    if is_foreign_cache(path) or suffix(path) in (".pkl", ".pickle", ".pt", ".xls"):
        raise bad_data(f"{path} is in a format that is never opened", "export it as JSON Lines, CSV or .xlsx")
    try:
        if path.stat().st_size:
            yield from _by_content(path, expected, tally)
    except UnicodeDecodeError as error:  # beyond the part that was checked when the file was opened
        raise undecodable(str(path), error.encoding) from None
    except Exception as error:
        # The errors of the decompression libraries have no common base class.
        is_of_a_codec = re.search("zlib|isal|lzma|zstd", type(error).__module__)
        if not (is_of_a_codec or isinstance(error, OSError | EOFError | zipfile.BadZipFile | ParseError)):
            raise
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> UserError:
    return bad_data(f"{path} cannot be read: {first_line(error)}", "copy or export the file again")


def _by_content(path: Path, expected: Expected, tally: Tally) -> Rows:
    """Choose the reader by the file's first bytes, since an extension may be missing or wrong."""
    with open_bytes(path) as raw:
        magic = raw.read(64)
        raw.seek(0)
        if magic.startswith(b"version https://git-lfs"):
            fix = "run `git lfs pull` in its repository"
            raise bad_data(f"{path} is a Git LFS pointer, not the data", fix)
        if magic.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")) or suffix(path) == ".parquet":
            yield from _arrow_rows(path, raw, magic)
        elif not magic.startswith(b"PK\x03\x04"):
            yield from _text_rows(path, expected, tally)
        elif "xl/workbook.xml" in zipfile.ZipFile(raw).namelist():
            yield from read_xlsx(path, raw, expected.is_header, tally)
        else:
            raise bad_data(f"{path} is a zip archive, not a data file", "name it .zip, or export it as text")


def _text_rows(path: Path, expected: Expected, tally: Tally) -> Rows:
    with open_text(path, expected.encoding, tally, expected.known_encoding) as file:
        head = file.read(1 << 16)
        file.seek(0)
        if suffix(path) not in ROW_FILES and expected.is_plain(head):
            texts = limits.lines(path, file) if expected.by_line else iter(lambda: file.read(PIECE), "")
            yield from enumerate((PlainText(text=text) for text in texts), 1)
        elif suffix(path) in (".json", ".jsonl", ".ndjson") or looks_like_json(head):
            yield from read_json_rows(path, file, tally.reject, expected.is_header)
        else:
            yield from read_csv(path, file, expected.is_header, tally)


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
    """How many Parquet rows to read at once.

    The metadata states each row group's uncompressed size, so oversized rows are refused without unpacking
    them.
    """
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    row_size = max((group.total_byte_size // max(1, group.num_rows) for group in groups), default=0)
    limits.ROW.check(row_size, path)
    limits.COLUMNS.check(metadata.num_columns, path)
    return 256 if row_size < 1 << 16 else 1


def _as_python(path: Path, batch: Any) -> Iterator[dict[str, Any]]:
    """Yield the batch's rows as dicts. A large batch is halved first: Python objects take far more memory."""
    if len(batch) > 1 and batch.nbytes > 1 << 22:
        yield from _as_python(path, batch[: len(batch) // 2])
        yield from _as_python(path, batch[len(batch) // 2 :])
    else:
        limits.ROW.check(batch.nbytes, path)
        with_json = [field for field in batch.schema if "arrow.json" in str(field.type)]
        for row in batch.to_pylist():
            row = {name: without_nulls(value) for name, value in row.items()}
            yield row | {field.name: _with_json_read(row[field.name], field.type) for field in with_json}


def _with_json_read(value: Any, kind: Any) -> Any:
    """Parse the JSON text in which `datasets` stores objects of varying shape, such as turns and tools."""
    if isinstance(value, str):
        return DECODER.decode(value) if getattr(kind, "extension_name", "") == "arrow.json" else value
    if isinstance(value, dict):
        return {name: _with_json_read(inner, kind.field(name).type) for name, inner in value.items()}
    if isinstance(value, list):
        return [_with_json_read(each, kind.value_type) for each in value]
    return value

"""Read a file of answers that any system wrote, in any supported data format."""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from surefit.base import storage
from surefit.base.errors import Finding, bad_data, refuse
from surefit.data import formats, limits
from surefit.data.dialect import without_reasoning
from surefit.data.fields import characters_in, is_blank, listed, plain, truth_of, with_numbers
from surefit.data.files import SUFFIXES, find_files, suffix
from surefit.data.formats import Expected, PlainText
from surefit.data.requests import Answer, Request
from surefit.data.tally import Tally
from surefit.data.turns import is_turns
from surefit.generation.answer_files import as_text, unguarded
from surefit.scores import is_an_array, normal

# Names for a column of answers. The vague ones are also used for columns of references.
SURE_NAMES = ("prediction", "predictions", "predict", "hypothesis", "generated_text")
VAGUE_NAMES = ("output", "response", "completion", "answer")
PROMPT_NAMES = ("prompt", "question", "instruction", "query", "source", "input", "context", "messages")
IN_ORDER = "order"  # the value of --pair_by that pairs answers with rows by their position
ANSWER_FLAG = "name the column of answers with --answer_column"
_ABOUT_THE_RUN = re.compile(
    r"model(_name)?|system|stopped|(finish|stop)_reason|usage|error|seed|temperature|date|created|timestamp|cost"
    r"|(\w+_)?(time|latency|duration|seconds|ms|tokens|score|confidence|probability|reward|correct)"
    r"|(latency|time|rewards|probability_of)[_/].*"
)

Column = list[str]  # the cells of all rows, with case and spacing normalised by `comparable`


class Table(NamedTuple):
    """A file of answers, before it is known what its columns mean."""

    name: str
    lines: list[int]
    rows: list[dict[str, Any]]
    is_text: bool = False  # whether the file is plain text, with one answer on each line

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))

    def where(self, at: int) -> str:
        return f"{self.name}, line {self.lines[at]}"

    def find(self, wanted: str) -> str | None:
        """The file's own spelling of a column's name."""
        found = [name for name in self.names if plain(name) == plain(wanted)]
        if len(found) > 1 and wanted not in found:
            raise bad_data(
                f"{self.name}: both {found[0]!r} and {found[1]!r} could be {wanted!r}", "rename one"
            )
        return wanted if wanted in found else next(iter(found), None)

    def column(self, name: str) -> Column:
        return [comparable(row.get(name)) for row in self.rows]


def comparable(cell: Any) -> str:
    return "" if is_blank(cell) else normal(as_text(with_numbers(cell)))


def is_about_the_run(name: str) -> bool:
    """Whether a column of this name holds metadata, such as latency, and so neither answers nor ids."""
    return bool(_ABOUT_THE_RUN.fullmatch(plain(name)))


def is_file_of_answers(name: str) -> bool:
    path = Path(name).expanduser()
    return path.is_file() or (suffix(path) in SUFFIXES and not path.is_dir())


def read_table(
    name: str, column: str | None, encoding: str | None, notes: list[Finding], data_rows: int | None
) -> Table:
    """`column` is --answer_column. Reading stops at far more rows than the data has."""
    path, *others = find_files(name)
    if others:
        raise bad_data(
            f"{name} stands for {len(others) + 1:,} files", "join each system's answers in one file"
        )
    known = {*SURE_NAMES, *VAGUE_NAMES}
    if column:
        known |= {plain(column), plain(column.partition(".")[0])}  # a dotted name starts with its column

    def is_header(cells: list[str]) -> bool:
        return not known.isdisjoint(map(plain, cells))

    def is_plain(head: str) -> bool:
        return suffix(path) in (".txt", ".text", "") and not _starts_as_a_table(head, is_header)

    tally = Tally(refuse)
    is_text = False
    rows = formats.rows(path, Expected(is_header, is_plain, True, encoding), tally)
    most = None if data_rows is None else 20 * data_rows + 10_000
    numbered = []
    for line, row in islice(rows, most):
        limits.EXAMPLE.check(characters_in(row), name, line)
        is_text = isinstance(row, PlainText)
        numbered.append((line, {"prediction": row["text"].rstrip("\n")} if is_text else row))
    notes += tally.remarks()
    if len(numbered) == most:
        message = f"{name} has over {most:,} answers for {data_rows:,} rows"
        raise bad_data(message, "give one answer for each row of the data")
    table = Table(name, [line for line, _ in numbered], [row for _, row in numbered], is_text)
    if all(is_blank(cell) for row in table.rows for cell in row.values()):
        if table.rows and not is_text:
            raise bad_data(f"{name} holds no answers; its columns are {listed(table.names)}", ANSWER_FLAG)
        raise bad_data(f"{name} holds no answers", "check how it was made")
    if suffix(path) in (".csv", ".tsv"):
        for row in table.rows:
            row.update({own: unguarded(cell) for own, cell in row.items() if cell})
    if column and "." in column and not table.find(column):
        inner = [_within(row, column.split(".")) for row in table.rows]
        if any(cell is not None for cell in inner):
            with_column = [row | {column: cell} for row, cell in zip(table.rows, inner, strict=True)]
            return table._replace(rows=with_column)
    return table


def require_column(tables: Collection[Table], flag: str, name: str | None) -> None:
    """Refuse a flag whose column no file has. Such a flag applies only to the files that have the column."""
    if name and not any(table.find(name) for table in tables if not table.is_text):
        names = listed(list(dict.fromkeys(own for table in tables for own in table.names)))
        raise bad_data(f"{flag} {name}: no file of answers has that column, only {names}", "correct the flag")


def _starts_as_a_table(head: str, is_header: Callable[[list[str]], bool]) -> bool:
    """Whether a .txt file is really a table, since Excel's TSV and some JSON Lines get that extension."""
    first = head.partition("\n")[0].strip()
    with suppress(ValueError, RecursionError):
        row = json.loads(first)
        if isinstance(row, dict):  # a row of JSON Lines, unless this object is itself an answer
            names = set(map(plain, row))
            return is_header(list(row)) and not names.isdisjoint((*SURE_NAMES, *PROMPT_NAMES, "id"))
    return ("\t" in first and is_header(first.split("\t"))) or plain(first) in SURE_NAMES


def _within(value: Any, keys: list[str]) -> Any:
    """The value that these keys lead to within objects and lists, or None."""
    for key in keys:
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        if not isinstance(value, dict):
            return None
        value = next((inner for name, inner in value.items() if plain(name) == plain(key)), None)
    return value


def references_in(
    table: Table, prompt: str | None, reference: str | None, answers: str | None, pair_by: str | None
) -> list[Request]:
    """Take the prompts and references from a file of answers, for when there is no --validation_file.

    The rows are sorted by their hashes, so that the file's order does not decide which are drawn.
    """
    wanted_reference = reference or "reference"
    column = table.find(wanted_reference)
    if not column or (prompt and not table.find(prompt)):
        missing = prompt if column else wanted_reference
        message = f"{table.name} has no column {missing!r}"
        fix = "name the columns with --prompt_column and --response_column, or add --validation_file"
        raise bad_data(f"{message}, only {listed(table.names)}", fix)
    wanted = (prompt, "input", "context") if prompt else PROMPT_NAMES
    prompt_columns = [name for name in dict.fromkeys(map(table.find, wanted)) if name and name != column]
    references = table.column(column)
    prompt_columns += _telling_apart(table, prompt_columns, references, answers)
    # A row is known by its prompt and reference. Without a prompt, only an id tells a repeat from a new row.
    key_columns = [name for name in prompt_columns if len(set(table.column(name))) > 1]
    if not key_columns and (id_column := table.find(pair_by or "id")):
        key_columns = [id_column]
    if not (key_columns or pair_by == IN_ORDER) and len(set(references)) < len(references):
        message = f"{table.name} has no prompts or ids, so its rows with equal references may be repeats"
        fix = f"add --prompt_column or --validation_file; if each is a row of its own, --pair_by {IN_ORDER}"
        raise bad_data(message, fix)

    rows = []
    read_from = tuple(dict.fromkeys((*prompt_columns, *key_columns, column)))
    for at, cells in enumerate(table.rows):
        texts = _references(cells.get("references") if not reference else None, cells.get(column))
        if not all(texts):
            raise bad_data(
                f"{table.where(at)} has no {column!r} to score against", "fill it, or remove the row"
            )
        prompt_parts = (as_text(cells.get(name)) for name in prompt_columns)
        asked = "\n\n".join(dict.fromkeys(filter(None, prompt_parts)))
        key = [comparable(cells.get(name)) for name in key_columns]
        if not key_columns and pair_by == IN_ORDER:
            key = [str(at)]
        identity = storage.hash_as_number([key, references[at]])
        row = Request(asked, "", at, table.where(at), with_numbers(cells), read_from, identity)
        first, *others = (replace(row, reference=text, reference_column=column) for text in texts)
        rows.append(replace(first, alternatives=tuple(others)))
    return sorted(rows, key=lambda row: row.hash)


def _telling_apart(table: Table, asking: list[str], references: Column, answers: str | None) -> list[str]:
    """Other text columns that differ among rows which seem to be repeats, and so belong to the prompt."""
    known = {*map(plain, asking), *SURE_NAMES, *VAGUE_NAMES, plain(answers or ""), "base_output"}
    rows = list(zip(references, *map(table.column, asking), strict=True))
    distinct = len(set(rows))
    found = []
    for name in table.names:
        cells = table.column(name)
        is_an_id = re.search(r"(id|idx|index)$", plain(name)) or "".join(cells).isdecimal()
        if plain(name) in known or is_an_id or is_about_the_run(name):
            continue
        if len({*zip(rows, cells, strict=True)}) > distinct:
            found.append(name)
    return found


def _references(several: Any, one: Any) -> list[str]:
    """A row's references. generate.py writes several as a list, which a table holds as a JSON string."""
    if isinstance(several, str):
        with suppress(ValueError):
            several = json.loads(several)
    if several and isinstance(several, list):
        own = several
    elif one and isinstance(one, list):
        own = one
    else:
        own = [one]
    return ["" if is_blank(each) else without_reasoning(_as_answer(each)) for each in own]


def _as_answer(cell: Any) -> str:
    """A cell's text. Libraries also write an answer as turns, or as a list or an object around one text."""
    turns = [cell] if isinstance(cell, dict) else cell
    if cell and is_turns(turns):
        return _as_answer(turns[-1].get("content", turns[-1].get("value")))
    if isinstance(cell, list) and cell and all(isinstance(part, dict) and "type" in part for part in cell):
        texts = [part["text"] for part in cell if isinstance(part.get("text"), str)]
        if texts:  # the text parts of a turn; its other parts may hold reasoning
            return "".join(texts)
    if isinstance(cell, list) and len(cell) == 1:
        return _as_answer(cell[0])
    if isinstance(cell, dict) and cell.keys() == {"generated_text"}:
        return _as_answer(cell["generated_text"])
    if cell is None or cell != cell:  # pandas writes NaN for an empty cell
        return ""
    return as_text(cell if isinstance(cell, str) else with_numbers(cell))


def answer_in(table: Table, at: int, column: str, are_arrays: bool) -> Answer:
    """The answer in row `at`. `are_arrays` says that the references are JSON arrays: a list is one answer."""
    row = table.rows[at]
    if column not in row:
        raise bad_data(f"{table.where(at)} has no {column!r}", "give it one, even if that is empty")
    cell = row[column]
    is_a_list = isinstance(cell, list) and not (cell and is_turns(cell))
    if is_a_list and len(cell) == 1 and isinstance(cell[0], str) and is_an_array(cell[0]):
        cell = cell[0]
        is_a_list = False
    if is_a_list and len(cell) > 1 and not are_arrays:
        message = f"{table.where(at)} lists {len(cell):,} answers"
        raise bad_data(message, f"for the first of each row, add --answer_column {column}.0")
    if is_a_list and are_arrays:
        text = as_text(with_numbers(cell))
    elif cell == []:
        text = ""
    else:
        text = _as_answer(cell)
    return Answer(text, without_reasoning(text), truth_of(row.get("stopped")) is not False)

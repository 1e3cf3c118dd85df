"""Which column of a file holds its answers, and which row of the data each one belongs to.

A wrong guess here is a wrong verdict. So whatever is not certain is refused, with the flag that decides it.
"""

import re
from collections import defaultdict
from typing import NamedTuple

from surefit.base import console
from surefit.base.errors import bad_data
from surefit.comparison.answer_tables import (
    ANSWER_FLAG,
    IN_ORDER,
    SURE_NAMES,
    VAGUE_NAMES,
    Column,
    Table,
    answer_in,
    comparable,
)
from surefit.data.fields import is_blank, listed, plain
from surefit.data.requests import Answer, Request


class Data(NamedTuple):
    """All the rows that were read, in their file's order."""

    rows: list[Request]
    columns: dict[str, Column]  # by plain names; what is made of them has a name that starts with "the "
    source: str | None  # the file of answers that gave the rows, if there is no --validation_file

    @staticmethod
    def of(rows: list[Request], source: str | None, pair_by: str | None) -> "Data":
        rows = sorted(rows, key=lambda row: row.number)
        columns = {
            "the references": [comparable(row.reference) for row in rows],
            "the prompts": [comparable(row.prompt) for row in rows],
            "the questions": [comparable(row.question) for row in rows],
        }
        # The other columns of a file of answers are that system's own.
        shared = {"id", *map(plain, (*rows[0].read_from, pair_by or "id"))}
        for name in dict.fromkeys(name for row in rows for name in row.columns):
            if not source or plain(name) in shared:
                columns[plain(name)] = [comparable(row.columns.get(name)) for row in rows]
        return Data(rows, columns, source)


def answers_to(
    rows: list[Request], data: Data, table: Table, column: str | None, pair_by: str | None
) -> list[Answer]:
    """`rows` are those of the data that are scored. `column` and `pair_by` are the flags."""
    table = _without_blank_end(table, len(data.rows))
    named = _named_column(table, column)
    possible = [named] if named else [name for name in table.names if plain(name) in SURE_NAMES + VAGUE_NAMES]
    if not possible:
        message = f"{table.name} has no column of answers that we know, only {listed(table.names)}"
        raise bad_data(message, ANSWER_FLAG)

    theirs = {name: table.column(name) for name in table.names}
    keys = {} if pair_by == IN_ORDER or table.is_text else _keys(table, theirs, data, possible, pair_by)
    partners, is_by_order = _partners(table, theirs, keys, data.rows)
    copies = _copies(theirs, data.columns, partners)
    answers = named or _choose_column(table, theirs, possible, copies, data.columns)
    is_the_data_s = plain(answers) == plain(data.rows[0].reference_column) and answers in copies
    if is_the_data_s and not (table.is_text or _is_of_generate(table)):  # even if the flag names it
        raise bad_data(f"the column {answers!r} of {table.name} holds the references", ANSWER_FLAG)

    # A column that is not the data's may be an id or a prompt, which would show that the order is another.
    unknown = [name for name, cells in theirs.items() if name not in (answers, *copies) and _varies(cells)]
    if is_by_order and unknown and pair_by != IN_ORDER and table.name != data.source:
        message = (
            f"it is not certain which row each answer of {table.name} belongs to, "
            f"since its column {unknown[0]!r} does not match the data"
        )
        fix = f"name a column that both have with --pair_by; if the order is the same, --pair_by {IN_ORDER}"
        raise bad_data(message, fix)

    found = _one_for_each(table, answers, data.rows, partners, data.source)
    if lacking := [row for row in rows if row.number not in found]:
        message = f"{table.name} has no answer for {len(lacking):,} rows (first: {lacking[0].where})"
        raise bad_data(message, "give answers to the same rows, with their ids or prompts")
    place = "one on each line" if table.is_text else f"in {answers!r}"
    pairing = "in order" if is_by_order else f"by {listed(keys)}"
    console.say(f"{table.name}: the answers are {place}, and pair with the rows {pairing}", "dim")
    are_arrays = rows[0].reference.startswith("[")
    return [answer_in(table, found[row.number], answers, are_arrays) for row in rows]


def _without_blank_end(table: Table, size: int) -> Table:
    """Editors leave blank lines at the end. If the last answer is blank too, one may be missing."""
    blank = [is_blank(row.get("prediction")) for row in table.rows[size - 1 :]]
    if table.is_text and blank and not blank[0] and all(blank[1:]):
        return table._replace(rows=table.rows[:size])
    return table


def _is_of_generate(table: Table) -> bool:
    names = set(table.names)
    return {"prompt", "output", "stopped"} <= names and names.isdisjoint(SURE_NAMES)


def _named_column(table: Table, flag: str | None) -> str | None:
    """By the flag, or by the form of the file. The flag is for the files that have such a column."""
    if table.is_text:
        return "prediction"
    name = flag and table.find(flag)
    if name and not all(row.get(name) is None for row in table.rows):
        return name
    if _is_of_generate(table):
        return "output"
    if flag and not any(plain(name) in SURE_NAMES for name in table.names):
        raise bad_data(
            f"{table.name} has no column {flag!r}, only {listed(table.names)}", "correct --answer_column"
        )
    return None


def _keys(
    table: Table, theirs: dict[str, Column], data: Data, possible: list[str], pair_by: str | None
) -> dict[str, Column]:
    """For each of the file's columns that says which row is meant, the data's column that it repeats."""
    ours, every = data.columns, data.rows
    if pair_by:
        if not ((name := table.find(pair_by)) and plain(pair_by) in ours):
            lacking = "the data" if name else table.name
            raise bad_data(f"--pair_by {pair_by}: {lacking} has no such column", "name one that both have")
        return {name: ours[plain(pair_by)]}
    read_from = dict.fromkeys(plain(name) for row in every for name in row.read_from)
    asking = [name for name in read_from if name != plain(every[0].reference_column) and name in ours]
    prompts = [(ours[name], set(ours[name])) for name in ("the prompts", "the questions", *asking)]
    keys = {}
    for name, cells in theirs.items():
        filled = list(filter(None, cells))
        if plain(name) == "id" and "id" in ours:  # numbers fit any ids, so those go by their name alone
            keys[name] = ours["id"]
        elif filled and (name not in possible or (plain(name) in asking and len(possible) > 1)):
            # Prompts are known by their text, under any name.
            best, known = max(prompts, key=lambda each: sum(cell in each[1] for cell in filled))
            if 2 * sum(cell in known for cell in filled) > len(filled) and not "".join(filled).isdecimal():
                keys[name] = best
            elif plain(name) in asking:
                keys[name] = ours[plain(name)]
    return keys


def _partners(
    table: Table, theirs: dict[str, Column], keys: dict[str, Column], every: list[Request]
) -> tuple[list[int], bool]:
    """For each row of the file, the number of its row in the data; and whether only the order shows that."""
    names = list(keys)
    their_keys = list(zip(*(theirs[name] for name in names), strict=True)) or [()] * len(table.rows)
    our_keys = list(zip(*keys.values(), strict=True)) or [()] * len(every)
    by_key: dict[tuple[str, ...], dict[int, int]] = defaultdict(dict)  # the first of each set of equal rows
    for at, (key, row) in enumerate(zip(our_keys, every, strict=True)):
        by_key[key].setdefault(row.hash or row.number, at)
    fix = "give answers to the same rows, with their ids or prompts; --pair_by names the column"
    for at, key in enumerate(their_keys):
        if key not in by_key:
            raise bad_data(
                f"{table.where(at)} answers a row that the data lacks, going by its {listed(names)}", fix
            )
    is_ambiguous = any(len(by_key[key]) > 1 for key in their_keys)
    if their_keys == our_keys:
        return list(range(len(every))), not names or is_ambiguous
    if not is_ambiguous and names:
        return [next(iter(by_key[key].values())) for key in their_keys], False
    if len(their_keys) != len(our_keys):
        raise bad_data(f"{table.name} has {len(their_keys):,} answers for {len(every):,} rows", fix)
    raise bad_data(f"{table.name} is in another order, and several rows share their {listed(names)}", fix)


def _copies(theirs: dict[str, Column], ours: dict[str, Column], partners: list[int]) -> dict[str, str]:
    """The file's columns that only repeat one of the data's, and which one."""
    paired = {tuple(cells[at] for at in partners): name for name, cells in reversed(ours.items())}
    copies = {name: paired[tuple(cells)] for name, cells in theirs.items() if tuple(cells) in paired}
    if theirs.get("") == list(map(str, range(len(partners)))):  # pandas numbers its rows, with no name
        copies[""] = "the row numbers"
    return copies


def _choose_column(
    table: Table,
    theirs: dict[str, Column],
    possible: list[str],
    copies: dict[str, str],
    ours: dict[str, Column],
) -> str:
    """The one column that has a name for answers, unless it may as well be the references or the prompts."""
    sure = [name for name in possible if plain(name) in SURE_NAMES]
    # The data's own column, under its own name, is no system's answer.
    left = sure or [name for name in possible if not (name in copies and plain(name) in ours)]
    if len(left) > 1:
        raise bad_data(f"the answers of {table.name} may be in {listed(left)}", ANSWER_FLAG)
    name = (left or possible)[0]
    unknown = [own for own in theirs if own not in (name, *copies) and plain(own) != "id"]
    # A perfect system's answers equal the references too. A sure name with no rival shows that it is one.
    has_no_rival = not any(_may_be_answers(theirs[own]) for own in unknown)
    if name in copies and not (sure and has_no_rival and copies[name] == "the references"):
        raise bad_data(f"the column {name!r} of {table.name} holds {_described(copies[name])}", ANSWER_FLAG)
    if not sure and (rivals := [own for own in unknown if _varies(theirs[own])]):
        raise bad_data(f"the answers of {table.name} may be in {listed([name, *rivals])}", ANSWER_FLAG)
    return name


def _described(column: str) -> str:
    return column if column.startswith("the ") else f"the data's {column!r}"


def _one_for_each(
    table: Table, column: str, every: list[Request], partners: list[int], source: str | None
) -> dict[int, int]:
    """By a row's number, the index of its answer. Rows that are equal may share one."""
    first_equal: dict[int, int] = {}
    for row in every:
        first_equal.setdefault(row.hash or row.number, row.number)
    firsts = [first_equal[row.hash or row.number] for row in every]
    if source:  # which of equal rows comes first is then up to that file's order, and must not matter
        partners = [firsts[partner] for partner in partners]
    found: dict[int, int] = {}
    for at, partner in enumerate(partners):
        earlier = found.setdefault(partner, at)
        if table.rows[earlier].get(column) != table.rows[at].get(column):
            message = f"{table.where(earlier)} and line {table.lines[at]} give different answers to one row"
            raise bad_data(message, "keep one answer for each row")
    for partner in sorted(found):
        found.setdefault(firsts[partner], found[partner])
    return {number: found[first] for number, first in enumerate(firsts) if first in found}


def _may_be_answers(column: Column) -> bool:
    """Or ids or prompts: it is not blank, no flag, and no measurement such as a time."""
    cells = set(column) - {""}
    is_measured = any("." in cell for cell in cells) and all(re.fullmatch(r"[-+\d.e]+", x) for x in cells)
    return not (is_measured or cells <= {"true", "false"})


def _varies(column: Column) -> bool:
    return len(set(column)) > 1 and _may_be_answers(column)

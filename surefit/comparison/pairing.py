"""Which column of a file holds its answers, and which row of the data each one belongs to.

A wrong guess would give a wrong verdict, so anything uncertain is refused, with the flag that settles it.
Throughout, `theirs` are the columns of the file of answers, and `ours` are the columns of the data.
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
    is_about_the_run,
)
from surefit.data.fields import is_blank, listed, plain
from surefit.data.requests import Answer, Request
from surefit.scores import is_an_array

REFERENCES, PROMPTS, QUESTIONS = "the references", "the prompts", "the questions"
PAIRING_FLAG = f"name the column of ids with --pair_by; if the order is the same, pass --pair_by {IN_ORDER}"


class Data(NamedTuple):
    """All the rows that were read, in their file's order."""

    rows: list[Request]
    columns: dict[str, Column]  # by their plain names, and REFERENCES, PROMPTS and QUESTIONS
    source: str | None  # the file of answers that gave the rows, if there is no --validation_file

    @staticmethod
    def of(rows: list[Request], source: str | None, pair_by: str | None) -> "Data":
        rows = sorted(rows, key=lambda row: row.number)
        columns = {
            REFERENCES: [comparable(row.reference) for row in rows],
            PROMPTS: [comparable(row.prompt) for row in rows],
            QUESTIONS: [comparable(row.question) for row in rows],
        }
        # If the rows come from a file of answers, its other columns describe that system and not the data.
        shared = {"id", *map(plain, (*rows[0].read_from, pair_by or "id"))}
        for name in dict.fromkeys(name for row in rows for name in row.columns):
            if not source or plain(name) in shared:
                columns[plain(name)] = [comparable(row.columns.get(name)) for row in rows]
        return Data(rows, columns, source)


def answers_to(
    rows: list[Request], data: Data, table: Table, column: str | None, pair_by: str | None
) -> list[Answer]:
    """Find the table's answer to each of `rows`, the rows of the data that are scored.

    `column` is --answer_column, and `pair_by` is --pair_by.
    """
    table = _without_blank_end(table, len(data.rows))
    named = _named_column(table, column)
    possible = [named] if named else [name for name in table.names if plain(name) in SURE_NAMES + VAGUE_NAMES]
    if not possible:
        message = f"{table.name} has no column of answers that we know, only {listed(table.names)}"
        raise bad_data(message, ANSWER_FLAG)

    theirs = {name: table.column(name) for name in table.names}
    keys = {} if pair_by == IN_ORDER or table.is_text else _keys(table, theirs, data, possible, pair_by)
    partners, is_by_order = _partners(table, theirs, keys, data.rows)
    ours = {name: [cells[at] for at in partners] for name, cells in data.columns.items()}
    copies = _copies(theirs, ours)
    answers = named or _choose_column(table, theirs, possible, copies, ours)
    is_of_generate = answers == "output" and _is_of_generate(table)
    holds_references = plain(answers) == plain(data.rows[0].reference_column) and answers in copies
    if holds_references and not (table.is_text or is_of_generate):  # even if --answer_column names it
        raise bad_data(f"the column {answers!r} of {table.name} holds the references", ANSWER_FLAG)

    others = {name: cells for name, cells in theirs.items() if name not in (answers, *copies)}
    _refuse_other_references(table, others, ours[REFERENCES])
    if is_by_order and pair_by != IN_ORDER and table.name != data.source:
        _refuse_unknown_ids(table, others)
    found = _one_for_each(table, answers, data.rows, partners, data.source)
    if lacking := [row for row in rows if row.number not in found]:
        message = f"{table.name} has no answer for {len(lacking):,} rows (first: {lacking[0].where})"
        raise bad_data(message, "give answers to the same rows, with their ids or prompts")
    are_arrays = 2 * sum(is_an_array(row.reference) for row in rows) > len(rows)
    said = [answer_in(table, found[row.number], answers, are_arrays) for row in rows]
    if not (is_of_generate or (column and table.find(column))):
        _refuse_another_form(table, answers, said, rows)

    place = "one on each line" if table.is_text else f"in {answers!r}"
    pairing = "in order" if is_by_order else f"by {listed(keys)}"
    console.say(f"{table.name}: the answers are {place}, and pair with the rows {pairing}", "dim")
    return said


def _refuse_other_references(table: Table, others: dict[str, Column], references: Column) -> None:
    """Refuse a pairing under which the file's copy of the references does not line up with the data's.

    That happens when the file numbers its ids differently. A tenth may differ, as a few may have been
    corrected.
    """
    for name, cells in others.items():
        has_same_cells = sorted(cells) == sorted(references)
        is_a_copy = has_same_cells or (plain(name) == "reference" and set(cells) <= set(references))
        if is_a_copy and sum(map(str.__ne__, cells, references)) > len(cells) / 10:
            message = f"{table.name} does not pair with the data: its {name!r} has other rows' references"
            raise bad_data(message, "give it the data's prompts; --pair_by names another column of ids")


def _refuse_unknown_ids(table: Table, others: dict[str, Column]) -> None:
    """Refuse to pair by order if an unexplained column may hold ids or prompts that show another order."""
    for name, cells in others.items():
        is_an_index = not name and cells == list(map(str, range(len(cells))))  # as pandas writes one
        if len(set(cells)) > 1 and not (is_an_index or is_about_the_run(name)):
            message = (
                f"{table.name} may be in another order, since its column {name!r} does not match the data"
            )
            raise bad_data(message, PAIRING_FLAG)


def _refuse_another_form(table: Table, column: str, said: list[Answer], rows: list[Request]) -> None:
    """Refuse answers that are all objects, lists or table rows while no reference is.

    The real answer then lies somewhere inside each of them.
    """
    texts = [answer.text.strip() for answer in said if answer.text.strip()]
    forms = {
        "JSON objects": lambda text: text.startswith(('{"', "{'")),
        "lists": lambda text: text.startswith(('["', "['", "[{")),
        "rows of a table": lambda text: table.is_text and bool(re.search(r"\t|^\d+[,;]\D", text)),
    }
    for form, has_it in forms.items():
        if texts and all(map(has_it, texts)) and not any(has_it(row.reference) for row in rows):
            fix = f"add --answer_column {column}.text or the like; for all of it, --answer_column {column}"
            if table.is_text:
                fix = "save it as a .jsonl file, or as a .tsv file with a header"
            raise bad_data(f"the answers of {table.name} are all {form}, and no reference is", fix)


def _without_blank_end(table: Table, size: int) -> Table:
    """Drop a text file's blank lines beyond `size` rows, which editors leave.

    They are kept if the last answer is blank too, since an answer may then be missing.
    """
    blank = [is_blank(row.get("prediction")) for row in table.rows[size - 1 :]]
    if table.is_text and blank and not blank[0] and all(blank[1:]):
        return table._replace(rows=table.rows[:size])
    return table


def _is_of_generate(table: Table) -> bool:
    """Whether generate.py wrote this file, so that the answers are in `output`.

    generate.py writes its input's columns first, so a `prediction` before `output` is part of the data. A
    `prediction` after `output` was added later, and may hold other answers.
    """
    names = table.names
    if not {"prompt", "output", "stopped"} <= set(names):
        return False
    return set(SURE_NAMES).isdisjoint(names[names.index("output") :])


def _named_column(table: Table, flag: str | None) -> str | None:
    """The column of answers, if the file's form decides it or the file has the column that `flag` names."""
    if table.is_text:
        return "prediction"
    if flag and (name := table.find(flag)):
        return name
    return "output" if _is_of_generate(table) else None


def _keys(
    table: Table, theirs: dict[str, Column], data: Data, possible: list[str], pair_by: str | None
) -> dict[str, Column]:
    """For each of the file's columns that says which row is meant, the data's column that it repeats."""
    ours = data.columns
    every = data.rows
    if pair_by and (name := table.find(pair_by)):
        ids = ours.get(plain(pair_by)) or ours.get("id")
        if not ids:
            raise bad_data(f"--pair_by {pair_by}: the data has no such column, and no 'id'", PAIRING_FLAG)
        return {name: ids}
    read_from = dict.fromkeys(plain(name) for row in every for name in row.read_from)
    asking = [name for name in read_from if name != plain(every[0].reference_column) and name in ours]
    prompts = [(ours[name], set(ours[name])) for name in (PROMPTS, QUESTIONS, *asking)]
    keys = {}
    for name, cells in theirs.items():
        filled = list(filter(None, cells))
        if plain(name) == "id" and "id" in ours:  # any numbers could pass for ids, so only the name counts
            keys[name] = ours["id"]
        elif filled and (name not in possible or (plain(name) in asking and len(possible) > 1)):
            # A column of prompts is recognised by its texts, whatever its name.
            best, known = max(prompts, key=lambda each: sum(cell in each[1] for cell in filled))
            if 2 * sum(cell in known for cell in filled) > len(filled) and not "".join(filled).isdecimal():
                keys[name] = best
            elif plain(name) in asking and not _are_wrapped(cells, ours[QUESTIONS]):
                keys[name] = ours[plain(name)]
    # Rows with the same prompt may differ in their references, which must then be part of the key.
    distinct_keys = len(set(zip(*keys.values(), strict=True)))
    distinct_rows = len({row.hash or row.number for row in every})
    has_our_references = "reference" in theirs and set(theirs["reference"]) <= set(ours[REFERENCES])
    if keys and distinct_keys < distinct_rows and has_our_references:
        keys["reference"] = ours[REFERENCES]
    return keys


def _are_wrapped(cells: Column, questions: Column) -> bool:
    """Whether each cell is its row's question within a template."""
    return len(cells) == len(questions) and all(questions) and all(map(str.__contains__, cells, questions))


def _partners(
    table: Table, theirs: dict[str, Column], keys: dict[str, Column], every: list[Request]
) -> tuple[list[int], bool]:
    """For each row of the file, the number of its row in the data; and whether only the order shows that."""
    names = list(keys)
    their_keys = list(zip(*(theirs[name] for name in names), strict=True)) or [()] * len(table.rows)
    our_keys = list(zip(*keys.values(), strict=True)) or [()] * len(every)
    # For each key, the distinct rows of the data that have it: each one's hash, and its first position.
    by_key: dict[tuple[str, ...], dict[int, int]] = defaultdict(dict)
    for at, (key, row) in enumerate(zip(our_keys, every, strict=True)):
        by_key[key].setdefault(row.hash or row.number, at)
    fix = f"give answers to the same rows; or {PAIRING_FLAG}"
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


def _copies(theirs: dict[str, Column], ours: dict[str, Column]) -> dict[str, str]:
    """For each column of the file that only repeats a column of the data, the name of the data's column.

    The cells of `ours` must already be in the file's order.
    """
    by_cells = {tuple(cells): name for name, cells in reversed(ours.items())}
    copies = {name: by_cells[tuple(cells)] for name, cells in theirs.items() if tuple(cells) in by_cells}
    return {name: PROMPTS for name, cells in theirs.items() if _are_wrapped(cells, ours[QUESTIONS])} | copies


def _choose_column(
    table: Table,
    theirs: dict[str, Column],
    possible: list[str],
    copies: dict[str, str],
    ours: dict[str, Column],
) -> str:
    """Choose the column of answers among `possible`. Refuses one that may hold references or prompts."""
    # A copy of a data column holds no answers if it has the data's name, or if another name is a sure one.
    left = [name for name in possible if not (name in copies and plain(name) in ours)]
    if any(plain(name) in SURE_NAMES for name in left):
        left = [name for name in left if plain(name) in SURE_NAMES or name not in copies]
    if len(left) > 1:
        raise bad_data(f"the answers of {table.name} may be in {listed(left)}", ANSWER_FLAG)
    name = (left or possible)[0]
    is_sure = plain(name) in SURE_NAMES
    unknown = (own for own, cells in theirs.items() if own and any(cells) and own not in (name, *copies))
    rivals = [own for own in unknown if plain(own) != "id" and not is_about_the_run(own)]
    # A perfect system's answers equal the references too. Only a sure name with no rival shows that.
    is_perfect = is_sure and not rivals and copies.get(name) == REFERENCES
    if name in copies and not is_perfect:
        copied = copies[name] if copies[name] in (REFERENCES, PROMPTS, QUESTIONS) else "a column of the data"
        raise bad_data(f"the column {name!r} of {table.name} holds {copied}", ANSWER_FLAG)
    if rivals and not is_sure:
        raise bad_data(f"the answers of {table.name} may be in {listed([name, *rivals])}", ANSWER_FLAG)
    return name


def _one_for_each(
    table: Table, column: str, every: list[Request], partners: list[int], source: str | None
) -> dict[int, int]:
    """For each data row's number, the index of its answer in the table. Equal rows may share one answer."""
    first_equal: dict[int, int] = {}
    for row in every:
        first_equal.setdefault(row.hash or row.number, row.number)
    firsts = [first_equal[row.hash or row.number] for row in every]
    if source:  # that file's order then decides which of equal rows comes first, which must not matter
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

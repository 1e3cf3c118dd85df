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
    ours = {name: [cells[at] for at in partners] for name, cells in data.columns.items()}
    copies = _copies(theirs, ours)
    answers = named or _choose_column(table, theirs, possible, copies, ours)
    is_of_generate = answers == "output" and _is_of_generate(table)
    is_the_data_s = plain(answers) == plain(data.rows[0].reference_column) and answers in copies
    if is_the_data_s and not (table.is_text or is_of_generate):  # even if the flag names it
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
    """A copy of the references shows if the ids are numbered otherwise. A few may have been mended."""
    for name, cells in others.items():
        is_a_copy = sorted(cells) == sorted(references) or (
            plain(name) == "reference" and {*cells} <= {*references}
        )
        if is_a_copy and sum(map(str.__ne__, cells, references)) > len(cells) / 10:
            message = f"{table.name} does not pair with the data: its {name!r} has other rows' references"
            raise bad_data(message, "give it the data's prompts; --pair_by names another column of ids")


def _refuse_unknown_ids(table: Table, others: dict[str, Column]) -> None:
    """A column that is not the data's may hold ids or prompts that would show another order."""
    for name, cells in others.items():
        is_an_index = not name and cells == list(map(str, range(len(cells))))  # as pandas writes one
        if len(set(cells)) > 1 and not (is_an_index or is_about_the_run(name)):
            message = (
                f"{table.name} may be in another order, since its column {name!r} does not match the data"
            )
            raise bad_data(message, PAIRING_FLAG)


def _refuse_another_form(table: Table, column: str, said: list[Answer], rows: list[Request]) -> None:
    """If all answers are objects, lists or lines of a table, and no reference is, the answer lies within."""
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
    """Editors leave blank lines at the end. If the last answer is blank too, one may be missing."""
    blank = [is_blank(row.get("prediction")) for row in table.rows[size - 1 :]]
    if table.is_text and blank and not blank[0] and all(blank[1:]):
        return table._replace(rows=table.rows[:size])
    return table


def _is_of_generate(table: Table) -> bool:
    """generate.py writes its input's columns first, so a `prediction` before `output` is part of the data.

    A `prediction` after `output` was added later, and may hold other answers.
    """
    names = table.names
    if not {"prompt", "output", "stopped"} <= set(names):
        return False
    return set(SURE_NAMES).isdisjoint(names[names.index("output") :])


def _named_column(table: Table, flag: str | None) -> str | None:
    """By the flag, or by the form of the file. The flag is for the files that have such a column."""
    if table.is_text:
        return "prediction"
    if flag and (name := table.find(flag)):
        return name
    return "output" if _is_of_generate(table) else None


def _keys(
    table: Table, theirs: dict[str, Column], data: Data, possible: list[str], pair_by: str | None
) -> dict[str, Column]:
    """For each of the file's columns that says which row is meant, the data's column that it repeats."""
    ours, every = data.columns, data.rows
    if pair_by and (name := table.find(pair_by)):
        if not (ids := ours.get(plain(pair_by)) or ours.get("id")):
            raise bad_data(f"--pair_by {pair_by}: the data has no such column, and no 'id'", PAIRING_FLAG)
        return {name: ids}
    read_from = dict.fromkeys(plain(name) for row in every for name in row.read_from)
    asking = [name for name in read_from if name != plain(every[0].reference_column) and name in ours]
    prompts = [(ours[name], set(ours[name])) for name in (PROMPTS, QUESTIONS, *asking)]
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
            elif plain(name) in asking and not _are_wrapped(cells, ours[QUESTIONS]):
                keys[name] = ours[plain(name)]
    # Rows with one prompt may differ in their references.
    are_too_few = len({*zip(*keys.values(), strict=True)}) < len({row.hash or row.number for row in every})
    if keys and are_too_few and {*theirs.get("reference", [None])} <= {*ours[REFERENCES]}:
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
    by_key: dict[tuple[str, ...], dict[int, int]] = defaultdict(dict)  # the first of each set of equal rows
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
    """The file's columns that only repeat one of the data's, and which. `ours` are in the file's order."""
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
    """The one column that has a name for answers, unless it may as well be the references or the prompts."""
    # The data's own column, under its own name, is no system's answer. Nor is a copy beside a sure name.
    left = [name for name in possible if not (name in copies and plain(name) in ours)]
    if any(plain(name) in SURE_NAMES for name in left):
        left = [name for name in left if plain(name) in SURE_NAMES or name not in copies]
    if len(left) > 1:
        raise bad_data(f"the answers of {table.name} may be in {listed(left)}", ANSWER_FLAG)
    name = (left or possible)[0]
    is_sure = plain(name) in SURE_NAMES
    unknown = (own for own, cells in theirs.items() if own and any(cells) and own not in (name, *copies))
    rivals = [own for own in unknown if plain(own) != "id" and not is_about_the_run(own)]
    # A perfect system's answers equal the references too. A sure name with no rival shows that it is one.
    if name in copies and not (is_sure and not rivals and copies[name] == REFERENCES):
        copied = copies[name] if copies[name] in (REFERENCES, PROMPTS, QUESTIONS) else "a column of the data"
        raise bad_data(f"the column {name!r} of {table.name} holds {copied}", ANSWER_FLAG)
    if rivals and not is_sure:
        raise bad_data(f"the answers of {table.name} may be in {listed([name, *rivals])}", ANSWER_FLAG)
    return name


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

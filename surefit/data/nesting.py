"""Dotted column names, which reach into objects and lists."""

from collections.abc import Iterator
from typing import Any

from surefit.base.errors import bad_data
from surefit.data.fields import plain
from surefit.data.turns import is_turns

Row = dict[str, Any]
Paths = dict[str, list[str]]  # the keys that are left of each name


def flattened(row: Row, names: list[str], where: str) -> list[Row]:
    """A row for each item of the lists that the names pass. It also has the other fields on their way."""
    present = set(map(plain, row))
    paths = {name: [name] if plain(name) in present else name.split(".") for name in names}
    is_nested = any(len(path) > 1 and plain(path[0]) in present for path in paths.values())
    return list(_rows(row, paths, where, "")) if is_nested else [row]


def _rows(value: Any, paths: Paths, where: str, place: str) -> Iterator[Row]:
    are_numbers = all(path and path[0].isdecimal() for path in paths.values())
    if isinstance(value, list) and are_numbers:
        value = {str(index): item for index, item in enumerate(value)}
    if isinstance(value, list) and value and (any(paths.values()) or not is_turns(value)):
        for item in value:
            yield from _rows(item, paths, where, place)
    elif isinstance(value, dict) and all(paths.values()):
        yield from _from_object(value, paths, where, place)
    else:
        yield {name: None if path else value for name, path in paths.items()}


def _from_object(value: Row, paths: Paths, where: str, place: str) -> Iterator[Row]:
    others, branches, lengths = {}, [], set()
    for key, inner in value.items():
        if own := {name: path[1:] for name, path in paths.items() if plain(path[0]) == plain(key)}:
            # An empty list on the way to all the columns, as a passage with no questions, holds no rows.
            rows = (
                [] if inner == [] and all(own.values()) else list(_rows(inner, own, where, f"{place}{key}."))
            )
            if not rows and own.keys() == paths.keys():
                return
            branches.append(rows or [dict.fromkeys(own)])
            is_whole_list = isinstance(inner, list) and not any(own.values()) and not is_turns(inner)
            lengths |= {len(branches[-1])} if is_whole_list or len(branches[-1]) > 1 else set()
        else:
            others[place + key if key.isdecimal() else key] = inner
    if len(lengths) > 1:  # lists side by side go in pairs
        message = f"{where}: the lists of {' and '.join(paths)} are not equally long"
        raise bad_data(message, "mend or remove the row")
    for index in range(max(lengths, default=1)):
        inner = {key: each for branch in branches for key, each in branch[index % len(branch)].items()}
        yield {place + key if key in inner else key: each for key, each in others.items()} | inner

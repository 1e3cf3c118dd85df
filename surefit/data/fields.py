"""The fields of a row or a turn. Whatever is not taken from them is reported, so none is dropped unsaid."""

import json
import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache
from itertools import islice
from typing import Any

from surefit.base.errors import UserError, bad_data
from surefit.data import limits

_TRUTHS = dict.fromkeys(("true", "1", "1.0", "истина"), True)
_TRUTHS |= dict.fromkeys(("false", "0", "0.0", "ложь"), False)


class Decimal(str):
    """A JSON number as it was typed, so that an answer of 1.50 is not learned as 1.5."""


class ErrorValue(str):
    """The result of a spreadsheet's formula that failed."""


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().lstrip("\ufeff")).casefold()


def listed(names: Collection[str]) -> str:
    """For a message, which must stay short however many names there are."""
    shown = ", ".join(repr(name[:40]) for name in islice(names, 20))
    return shown + f" and {len(names) - 20:,} more" * (len(names) > 20)


def characters_in(value: Any) -> int:
    """The size of all the texts within lists and objects. Any other value counts as one."""
    if isinstance(value, dict):
        return sum(len(key) + characters_in(inner) for key, inner in value.items())
    if isinstance(value, list):
        return sum(map(characters_in, value))
    return len(value) if isinstance(value, str) else 1


def is_blank(value: Any) -> bool:
    is_missing = value is None or value != value  # pandas writes NaN
    return is_missing or value in ([], {}) or (isinstance(value, str) and not value.strip())


def truth_of(value: Any) -> bool | None:
    """True or false as JSON and spreadsheets write them, and None for anything else."""
    return _TRUTHS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def with_numbers(value: Any) -> Any:
    """For a row that is handed on or written out: JSON's numbers are numbers again."""
    if isinstance(value, dict):
        return {key: with_numbers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    return float(value) if isinstance(value, Decimal) else value


def without_nulls(value: Any, kept: Collection[str] = ()) -> Any:
    """Arrow pads each object with the fields of the others in its column, as nulls."""
    if isinstance(value, dict):
        own = (key for key, inner in value.items() if inner is not None or key in kept)
        return {key: without_nulls(value[key], kept) for key in own}
    is_nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return [without_nulls(inner, kept) for inner in value] if is_nested else value


class Fields:
    """`place` names them in messages, such as "messages[2]."; it is empty for a row."""

    def __init__(
        self, values: dict[str, Any], where: str, ignored: Collection[str] = (), place: str = ""
    ) -> None:
        self.where, self.place, self._ignored = where, place, ignored
        self._values, self._inner = values, list[Fields]()
        self._taken: set[str] = set()
        self._keys: dict[str, list[str]] = {}
        for key in values:
            if plain(key) not in ignored:
                self._keys.setdefault(plain(key), []).append(key)

    def _key(self, name: str | None) -> str | None:
        keys = self._keys.get(plain(name), []) if name else []
        if len(keys) > 1 and name not in keys:
            raise bad_data(f"{self.where}: both {keys[0]!r} and {keys[1]!r} could be {name!r}", "rename one")
        return name if name in keys else next(iter(keys), None)

    def __contains__(self, name: str) -> bool:
        return plain(name) in self._keys

    def peek(self, name: str | None) -> Any:
        """Its value, unless it has been taken."""
        key = self._key(name)
        return None if key is None or key in self._taken else self._values[key]

    def take(self, name: str) -> Any:
        if (key := self._key(name)) is None:
            return None
        self._taken.add(key)
        return self._values[key]

    def text(self, name: str) -> str:
        return as_text(self.take(name), self.where, self.place + name)

    def optional_text(self, *names: str) -> str:
        """The first of these that holds a text. One that holds anything else stays unread."""
        for name in names:
            if (isinstance(value := self.peek(name), str) or type(value) is int) and not is_blank(value):
                return self.text(name)
        return ""

    def structure(self, name: str) -> Any:
        """A list or an object, which a table holds as a JSON string."""
        return None if is_blank(value := self.take(name)) else parsed(value, self.where, self.place + name)

    def inner(self, values: Any, place: str) -> "Fields":
        if not isinstance(values, dict):
            raise bad_data(f"{self.where}: {self.place + place!r} is not an object", "mend or remove the row")
        self._inner.append(Fields(values, self.where, self._ignored, f"{self.place}{place}."))
        return self._inner[-1]

    def unread(self) -> dict[str, Any]:
        """By a name that is the same in every row, such as "messages[].id"."""
        left = (key for keys in self._keys.values() for key in keys if key not in self._taken)
        place = re.sub(r"\[\d+\]", "[]", self.place)
        found = {place + key: self._values[key] for key in left if not is_blank(self._values[key])}
        for inner in self._inner:
            found |= inner.unread()
        return found


def as_text(value: Any, where: str, name: str) -> str:
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        kinds = {type(None): "missing or null", dict: "an object", list: "a list"}
        raise bad_data(
            f"{where}: {name!r} is {kinds.get(type(value), repr(value)[:40])}, not text",
            "give it a text, or remove the row",
        )
    try:
        value.encode()
    except UnicodeEncodeError as error:
        message = f"{where}: {name!r} holds half a character ({value[error.start]!a})"
        raise UserError(message, "mend or remove the row", "encoding") from None
    return value


def parsed(value: Any, where: str, name: str) -> Any:
    limits.EXAMPLE.check(len(value) // 6 if isinstance(value, str) else 0, where)  # \uXXXX is one character
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        fix = "write it with json.dumps; Python's own quotes, as pandas saves a list, are not JSON"
        raise bad_data(f"{where}: {name!r} is not JSON: {value[:40]!r}", fix) from None


def as_data(value: Any, where: str, name: str) -> Any:
    """For a template to write out as JSON. Here, numbers are numbers."""
    if isinstance(value, dict):
        return {as_text(key, where, name): as_data(inner, where, name) for key, inner in value.items()}
    if isinstance(value, list):
        return [as_data(inner, where, name) for inner in value]
    if isinstance(value, Decimal):
        return float(value)
    return value if isinstance(value, int | float | None) else as_text(value, where, name)

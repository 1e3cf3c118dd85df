"""Read the fields of a row or a turn, and track which were read, so that none is dropped silently."""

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
    """A column's name without differences of case, spacing, hyphens and Unicode form, for comparing names."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().lstrip("\ufeff")).casefold()


def listed(names: Collection[str]) -> str:
    """The names, quoted for a message, which must stay short however many names there are."""
    shown = ", ".join(repr(name[:40]) for name in islice(names, 20))
    if len(names) > 20:
        shown += f" and {len(names) - 20:,} more"
    return shown


def characters_in(value: Any) -> int:
    """The size of all the texts within lists and objects. Any other value counts as one."""
    if isinstance(value, dict):
        return sum(len(key) + characters_in(inner) for key, inner in value.items())
    if isinstance(value, list):
        return sum(map(characters_in, value))
    return len(value) if isinstance(value, str) else 1


def is_blank(value: Any) -> bool:
    is_missing = value is None or value != value  # pandas writes NaN, which alone differs from itself
    return is_missing or value in ([], {}) or (isinstance(value, str) and not value.strip())


def truth_of(value: Any) -> bool | None:
    """True or false as JSON and spreadsheets write them, and None for anything else."""
    return _TRUTHS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def with_numbers(value: Any) -> Any:
    """Turn each Decimal back into a float, for a row that is passed to the user's code or written out."""
    if isinstance(value, dict):
        return {key: with_numbers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    return float(value) if isinstance(value, Decimal) else value


def without_nulls(value: Any, kept: Collection[str] = ()) -> Any:
    """Drop null fields at any depth, except those named in `kept`.

    Arrow pads each object with the fields of the other objects in its column, as nulls.
    """
    if isinstance(value, dict):
        return {
            key: without_nulls(inner, kept)
            for key, inner in value.items()
            if inner is not None or key in kept
        }
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [without_nulls(inner, kept) for inner in value]
    return value


class Fields:
    """A row or an object within one, whose fields are looked up by their `plain` names.

    `take` marks a field as read and `peek` does not; `unread` gives the fields that were never taken. In
    messages, `where` is the file and line, and `place` is the path within the row, such as "messages[2].".
    """

    def __init__(
        self, values: dict[str, Any], where: str, ignored: Collection[str] = (), place: str = ""
    ) -> None:
        self.where = where
        self.place = place
        self._ignored = ignored
        self._values = values
        self._inner: list[Fields] = []
        self._taken: set[str] = set()
        self._keys: dict[str, list[str]] = {}  # the row's own spellings of each plain name
        for key in values:
            if plain(key) not in ignored:
                self._keys.setdefault(plain(key), []).append(key)

    def _key(self, name: str | None) -> str | None:
        """The row's own spelling of this name, or None if the row has no such field."""
        keys = self._keys.get(plain(name), []) if name else []
        if len(keys) > 1 and name not in keys:
            raise bad_data(f"{self.where}: both {keys[0]!r} and {keys[1]!r} could be {name!r}", "rename one")
        return name if name in keys else next(iter(keys), None)

    def __contains__(self, name: str) -> bool:
        return plain(name) in self._keys

    def peek(self, name: str | None) -> Any:
        """The field's value, or None if the field is absent or has been taken."""
        key = self._key(name)
        return None if key is None or key in self._taken else self._values[key]

    def take(self, name: str) -> Any:
        key = self._key(name)
        if key is None:
            return None
        self._taken.add(key)
        return self._values[key]

    def text(self, name: str) -> str:
        return as_text(self.take(name), self.where, self.place + name)

    def optional_text(self, *names: str) -> str:
        """Take the first of these fields that holds a text. A field that holds anything else stays unread."""
        for name in names:
            value = self.peek(name)
            if (isinstance(value, str) or type(value) is int) and not is_blank(value):
                return self.text(name)
        return ""

    def structure(self, name: str) -> Any:
        """Take a list or an object. A table holds these as JSON strings, which are parsed."""
        value = self.take(name)
        if is_blank(value):
            return None
        return parsed(value, self.where, self.place + name)

    def inner(self, values: Any, place: str) -> "Fields":
        """The fields of a nested object. Those that stay unread are reported with this object's own."""
        if not isinstance(values, dict):
            raise bad_data(f"{self.where}: {self.place + place!r} is not an object", "mend or remove the row")
        self._inner.append(Fields(values, self.where, self._ignored, f"{self.place}{place}."))
        return self._inner[-1]

    def unread(self) -> dict[str, Any]:
        """The non-blank fields never taken, under names that are alike in every row: "messages[].id"."""
        place = re.sub(r"\[\d+\]", "[]", self.place)
        found = {}
        for keys in self._keys.values():
            for key in keys:
                if key not in self._taken and not is_blank(self._values[key]):
                    found[place + key] = self._values[key]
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
    """Parse a string as JSON. Any other value is returned as it is."""
    if not isinstance(value, str):
        return value
    limits.EXAMPLE.check(len(value) // 6, where)  # one character may take six, as \uXXXX
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        fix = "write it with json.dumps; Python's own quotes, as pandas saves a list, are not JSON"
        raise bad_data(f"{where}: {name!r} is not JSON: {value[:40]!r}", fix) from None


def as_data(value: Any, where: str, name: str) -> Any:
    """Prepare a value that a template will write as JSON: check its texts, and turn Decimals into floats."""
    if isinstance(value, dict):
        return {as_text(key, where, name): as_data(inner, where, name) for key, inner in value.items()}
    if isinstance(value, list):
        return [as_data(inner, where, name) for inner in value]
    if isinstance(value, Decimal):
        return float(value)
    return value if isinstance(value, int | float | None) else as_text(value, where, name)

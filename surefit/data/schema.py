"""From rows to examples: which columns count, and what they must hold."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from surefit.base.errors import UserError, bad_data

IGNORED = -100  # the label of a token that is not learned
_PAIRS = (("instruction", "output"), ("prompt", "completion"), ("question", "answer"))
_LARGEST_FLOAT32 = 3.4e38
_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass
class Example:
    """One document, or one piece of a text file. It holds text, messages or ids."""

    path: Path
    line: int
    text: str | None = None
    messages: list[dict[str, str]] = field(default_factory=list)
    ids: list[int] | None = None
    labels: list[int] | None = None
    whole_file: bool = False
    context: str = ""  # the end of the piece before this one
    last: bool = True  # whether the document ends here
    numbers: tuple[float, ...] = ()  # of the kept columns

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    @property
    def kind(self) -> str:
        return "text" if self.text is not None else "ids" if self.ids is not None else "examples"

    @property
    def texts(self) -> list[str]:
        return [self.text] if self.text is not None else [message["content"] for message in self.messages]


@dataclass(frozen=True)
class Columns:
    """The column flags."""

    text: str | None = None
    prompt: str | None = None
    response: str | None = None
    kept: tuple[str, ...] = field(default=(), compare=False)  # they change nothing of what is learned

    def match(self, names: Iterable[str]) -> tuple[str, ...] | None:
        """The columns that will be read, or None. Columns are chosen by name, never by position."""
        known: list[tuple[str, ...]] = [("input_ids",), ("messages",), ("conversations",), *_PAIRS, ("text",)]
        if self.text or self.prompt:
            known = [tuple(name for name in (self.text, self.prompt, self.response) if name)]
        present = set(map(_plain, names))
        return next((schema for schema in known if present.issuperset(map(_plain, schema))), None)

    def unknown(self, path: Path, names: Iterable[str]) -> UserError:
        present = set(map(_plain, names))
        asked = [
            name for name in (self.text, self.prompt, self.response) if name and _plain(name) not in present
        ]
        problem = f"no column {asked[0]!r}" if asked else "no known set of columns"
        return bad_data(
            f"{path} has {problem}; its columns are {', '.join(repr(name[:40]) for name in names)}",
            "name them with --text_column, or with --prompt_column and --response_column",
        )


@lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().lstrip("\ufeff")).casefold()


def to_example(
    path: Path, line: int, row: dict[str, Any], schema: tuple[str, ...], columns: Columns
) -> Example:
    example = Example(path, line)

    def cell(name: str) -> Any:
        keys = [name] if name in row else [key for key in row if _plain(key) == _plain(name)]
        if len(keys) > 1:
            raise bad_data(
                f"{example.where}: both {keys[0]!r} and {keys[1]!r} could be {name!r}", "rename one"
            )
        return row[keys[0]] if keys else None

    def text(name: str) -> str:
        return _string(cell(name), example.where, name)

    if absent := [name for name in columns.kept if _plain(name) not in map(_plain, row)]:
        message = (
            f"{example.where} has no column {absent[0]!r}, only {', '.join(repr(key[:40]) for key in row)}"
        )
        raise bad_data(message, "give every training row that column, or correct --keep_column")
    example.numbers = tuple(_number(cell(name), example.where, name) for name in columns.kept)
    if columns.text or schema == ("text",):
        example.text = text(schema[0])
    elif schema == ("input_ids",):
        example.ids, example.labels = _ids(
            example.where, *map(cell, ("input_ids", "labels", "attention_mask"))
        )
    elif len(schema) == 1:
        example.messages = _messages(cell(schema[0]), example.where, schema[0])
        if schema == ("conversations",) and cell("system") and example.messages[0]["role"] != "system":
            example.messages.insert(0, {"role": "system", "content": text("system")})
    else:
        prompt = text(schema[0])
        if (
            not columns.prompt
            and schema[0] == "instruction"
            and cell("input") is not None
            and text("input").strip()
        ):
            prompt += "\n\n" + text("input")
        example.messages = [
            {"role": "user", "content": prompt},
            {"role": "assistant", "content": text(schema[1])},
        ]
    return example


def _number(value: Any, where: str, name: str) -> float:
    text = unicodedata.normalize("NFKC", str(getattr(value, "number", value))).strip().lower()
    text = {"true": "1", "false": "0"}.get(text, text)
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
        message = f"{where}: in {name!r}, the comma of {text} may mark thousands or decimals"
        raise bad_data(message, f"write {text.replace(',', '')} or {text.replace(',', '.')}")
    if grouped := re.fullmatch(r"[+-]?\d{1,3}([ ,.])\d{3}(\1\d{3})*(?!\1)([,.]\d+)?", text):
        is_decimal_point = grouped[1] == "." and not (grouped[2] or grouped[3])
        is_decimal_comma = grouped[1] == "," and text.lstrip("+-").startswith("0")
        text = text if is_decimal_point or is_decimal_comma else text.replace(grouped[1], "")
    with suppress(ValueError):
        number = float(text.replace(",", "."))  # Russian spreadsheets write 0,5
        if abs(number) <= _LARGEST_FLOAT32:
            return number
    shown = "empty" if value is None or not text else repr(value)[:40]
    raise bad_data(f"{where}: {name!r} is {shown}, not a finite number", "give it one, or remove the row")


def _string(value: Any, where: str, name: str) -> str:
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


def _messages(turns: Any, where: str, name: str) -> list[dict[str, str]]:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise bad_data(
            f"{where}: {name!r} is not a list of turns", 'write [{"role": ..., "content": ...}, ...]'
        )
    messages = []
    for index, turn in enumerate(turns):
        if turn.get("tool_calls"):
            raise bad_data(
                f"{where}: {name}[{index}] has tool_calls", "write the calls into the turn's content"
            )
        role, content = ("from", "value") if turn.get("from") else ("role", "content")
        speaker = _string(turn.get(role), where, f"{name}[{index}].{role}").strip().lower()
        said = _string(turn.get(content), where, f"{name}[{index}].{content}")
        messages.append({"role": _ROLES.get(speaker, speaker), "content": said})
    roles = [message["role"] for message in messages]
    if "assistant" not in roles[1:]:
        raise bad_data(
            f"{where}: {name!r} has no assistant turn to learn, only {roles}", "add one, or remove the row"
        )
    return messages


def _ids(where: str, ids: Any, labels: Any, mask: Any) -> tuple[list[int], list[int]]:
    labels = ids if labels is None else labels
    for name, values in (
        ("input_ids", ids),
        ("labels", labels),
        ("attention_mask", ids if mask is None else mask),
    ):
        if not isinstance(values, list) or not set(map(type, values)) <= {int}:
            raise bad_data(f"{where}: {name!r} is not a list of integers", "mend or remove the row")
        if len(values) != len(ids):
            raise bad_data(
                f"{where}: {len(values)} {name} for {len(ids)} input_ids", "make them equally long"
            )
        if wrong := [v for v in values if not 0 <= v < 2**31 and (name, v) != ("labels", IGNORED)]:
            message = f"{where}: {name!r} holds {wrong[0]}, which is no token id"
            raise UserError(message, "tokenize the data again", "vocab-mismatch")
    if mask is not None:  # another tool's padding is no part of the document
        ids, labels = ([v for v, real in zip(values, mask, strict=True) if real] for values in (ids, labels))
    return ids, labels

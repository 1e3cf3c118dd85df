"""From a preference row, in any of its usual forms, to two supervised rows that share their prompt."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from os.path import commonprefix
from typing import Any

from surefit.base.errors import bad_data
from surefit.data.fields import Fields, is_blank, listed, plain
from surefit.data.schema import SCHEMAS
from surefit.data.turns import is_turns
from surefit.options import Task

Row = dict[str, Any]
PROMPTS = ("prompt", "instruction", "question", "query", "conversations", "messages", "input", "context")
_OF_OTHER_SCHEMAS = {name for schema in SCHEMAS for name in schema} - {"input", "context"}
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def task_of(flags: Mapping[str, Any]) -> Task:
    """How a run of train_dpo.py with these flags reads its rows."""
    sides, is_raw = (flags["chosen_column"], flags["rejected_column"]), flags["template"] == "raw"
    read = partial(documents, columns=sides, prompt_column=flags["prompt_column"], is_raw=is_raw)
    return Task(sides, read, module="surefit.tasks.pairs")


def documents(
    row: Row, columns: tuple[str, str], prompt_column: str | None = None, is_raw: bool = False
) -> list[Row]:
    """The chosen side, then the rejected one. Other columns, such as `system` and `tools`, go with both."""
    given = Fields(row, "")
    if prompt_column and prompt_column not in given:
        raise bad_data(f"it has no column {prompt_column!r}", "correct --prompt_column")
    name = prompt_column or next((name for name in PROMPTS if not is_blank(given.peek(name))), "")
    prompt, sides = as_turns(given.peek(name)), [as_turns(given.peek(side)) for side in columns]
    if is_turns(prompt) and prompt == sides[0]:  # some files repeat the chosen side as `messages`
        prompt = None
    if all(side and is_turns(side) for side in sides):
        prompt, sides = _split_turns(prompt, sides)
    elif all(isinstance(side, str) for side in sides):
        if is_blank(prompt) and not is_raw:  # answers often start alike, so a common start is no question
            fix = "name the prompts' column with --prompt_column; for running text, pass --template raw"
            raise bad_data(f"it has no prompt; its columns are {listed(row)}", fix)
        prompt, rests = _split_texts(prompt, sides)
        # A template puts its own break between a prompt and its answer, unless it is the raw one.
        sides = rests if is_raw or rests is sides else [rest.lstrip() for rest in rests]
    taken = {*map(plain, (name, *columns)), *_OF_OTHER_SCHEMAS}
    others = {column: value for column, value in row.items() if plain(column) not in taken}
    # Under its own name, such a column would make a supervised row. Under this one, it is reported as unread.
    read = set(map(plain, (name, *columns)))
    for column in (column for column in row if plain(column) in _OF_OTHER_SCHEMAS - read):
        if as_turns(row[column]) != as_turns(given.peek(columns[0])):
            others[f"{column} (beside the pair)"] = row[column]
    if prompt == []:  # two conversations that share no turn, which `pairs` tells of
        return [others | {"messages": side} for side in sides]
    return [others | {"prompt": prompt, "completion": side} for side in sides]


def as_turns(value: Any) -> Any:
    """A list of turns, if the value is one turn, a table's JSON of turns, or a transcript."""
    if isinstance(value, str) and re.match(r'\s*\[?\s*\{\s*"(role|from|content|value)"', value):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(value)
            value = parsed if is_turns(parsed) or is_turns([parsed]) else value
    if isinstance(value, str) and (first := _SPEAKER.match(value)) and first[1] == "Human":
        _, *parts = _SPEAKER.split(value)
        pairs = zip(parts[::2], parts[1::2], strict=True)
        turns = [{"role": "user" if who == "Human" else "assistant", "content": text} for who, text in pairs]
        return turns if len(turns) > 1 else value
    return [value] if is_turns([value]) else value


def _is_answer(turn: Row) -> bool:
    return str(turn.get("role") or turn.get("from")).lower() not in ("user", "human", "system", "developer")


def _split_turns(prompt: Any, sides: list[list[Row]]) -> tuple[Any, list[list[Row]]]:
    """The turns that both sides start with belong to the prompt, and are not learned."""
    shared = list(commonprefix([[json.dumps(turn, sort_keys=True) for turn in side[:-1]] for side in sides]))
    common, sides = sides[0][: len(shared)], [side[len(shared) :] for side in sides]
    if is_turns(prompt):
        is_whole = not _is_answer((common + sides[0])[0])  # conversation, which may repeat the prompt
        return [turn for turn in _without_cue(prompt) if not (is_whole and turn in common)] + common, sides
    if is_blank(prompt) or not _is_answer((common + sides[0])[0]):
        return common, sides  # a prompt column then only quotes one of the turns
    return [{"role": "user", "content": prompt}, *common], sides


def _without_cue(turns: list[Row]) -> list[Row]:
    """A transcript that is a prompt ends in "Assistant:"."""
    return turns[:-1] if turns[-1:] == [{"role": "assistant", "content": ""}] else turns


def _split_texts(prompt: Any, sides: list[str]) -> tuple[Any, list[str]]:
    if is_turns(prompt):
        return _without_cue(prompt), list(sides)
    if is_blank(prompt):  # then it is what both start with, up to the end of a word
        prompt = re.sub(r"\s*\S*\Z", "", commonprefix(sides))
        if not prompt:
            fix = "name the prompts' column with --prompt_column"
            raise bad_data("it has no prompt, and its two sides start differently", fix)
    elif not (isinstance(prompt, str) and is_repeated(prompt, sides)):
        return prompt, sides
    return prompt, [side[len(prompt) :] for side in sides]


def is_repeated(prompt: str, sides: list[str]) -> bool:
    """Both answers to "Happy New Year" may start with those words, which then belong to the answers."""
    if prompt.rstrip().endswith(("?", "？", ":")):
        after = ""
    else:
        after = r"(?![.,!])" if len(prompt.split()) >= 5 else r"\s*\n"
    return all(side.startswith(prompt) and re.match(after, side[len(prompt.rstrip()) :]) for side in sides)

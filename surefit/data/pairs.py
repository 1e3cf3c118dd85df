"""Turn a preference row, in any of its usual forms, into two supervised rows that share their prompt."""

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
    sides = (flags["chosen_column"], flags["rejected_column"])
    is_raw = flags["template"] == "raw"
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
    prompt = as_turns(given.peek(name))
    sides = [as_turns(given.peek(side)) for side in columns]
    if is_turns(prompt) and prompt == sides[0]:  # some files repeat the chosen side as `messages`
        prompt = None
    if all(side and is_turns(side) for side in sides):
        prompt, sides = _split_turns(prompt, sides)
    elif all(isinstance(side, str) for side in sides):
        if is_blank(prompt) and not is_raw:  # answers often start alike, so a common start is no question
            fix = "name the prompts' column with --prompt_column; for running text, pass --template raw"
            raise bad_data(f"it has no prompt; its columns are {listed(row)}", fix)
        prompt, rests = _split_texts(prompt, sides)
        # Every template but the raw one puts its own break between a prompt and its answer.
        was_split = rests is not sides
        sides = [rest.lstrip() for rest in rests] if was_split and not is_raw else rests
    read = set(map(plain, (name, *columns)))
    taken = read | _OF_OTHER_SCHEMAS
    others = {column: value for column, value in row.items() if plain(column) not in taken}
    # A column such as `messages` would be read in place of the pair. Renamed, it is reported as unread.
    for column, value in row.items():
        is_of_another_schema = plain(column) in _OF_OTHER_SCHEMAS and plain(column) not in read
        if is_of_another_schema and as_turns(value) != as_turns(given.peek(columns[0])):
            others[f"{column} (beside the pair)"] = value
    if prompt == []:  # two conversations that share no turn, which the `pairs` check reports
        return [others | {"messages": side} for side in sides]
    return [others | {"prompt": prompt, "completion": side} for side in sides]


def as_turns(value: Any) -> Any:
    """Convert one turn, a JSON string of turns, or a "Human: ..." transcript to a list of turns.

    Any other value is returned as it is.
    """
    if isinstance(value, str) and re.match(r'\s*\[?\s*\{\s*"(role|from|content|value)"', value):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(value)
            if is_turns(parsed) or is_turns([parsed]):
                value = parsed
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
    first, second = ([json.dumps(turn, sort_keys=True) for turn in side[:-1]] for side in sides)
    shared = len(commonprefix([first, second]))
    # A side that does not start with an answer is a whole conversation, which may repeat the prompt.
    is_whole = not _is_answer(sides[0][0])
    common = sides[0][:shared]
    rests = [side[shared:] for side in sides]
    if is_turns(prompt):
        return [turn for turn in _without_cue(prompt) if not (is_whole and turn in common)] + common, rests
    if is_blank(prompt) or is_whole:
        return common, rests  # a prompt column then only quotes one of the turns
    return [{"role": "user", "content": prompt}, *common], rests


def _without_cue(turns: list[Row]) -> list[Row]:
    """Drop the empty last turn that comes from a transcript whose prompt ends in "Assistant:"."""
    return turns[:-1] if turns[-1:] == [{"role": "assistant", "content": ""}] else turns


def _split_texts(prompt: Any, sides: list[str]) -> tuple[Any, list[str]]:
    """The prompt, and both sides without it. If the prompt is separate text, `sides` itself is returned."""
    if is_turns(prompt):
        return _without_cue(prompt), list(sides)
    if is_blank(prompt):  # then the prompt is what both sides start with, up to the end of a word
        prompt = re.sub(r"\s*\S*\Z", "", commonprefix(sides))
        if not prompt:
            fix = "name the prompts' column with --prompt_column"
            raise bad_data("it has no prompt, and its two sides start differently", fix)
    elif not (isinstance(prompt, str) and is_repeated(prompt, sides)):
        return prompt, sides
    return prompt, [side[len(prompt) :] for side in sides]


def is_repeated(prompt: str, sides: list[str]) -> bool:
    """Whether both sides start with a copy of the prompt, which is not part of the answers.

    Both answers to "Happy New Year" may start with those words, which then do belong to the answers. So
    unless the prompt ends like a question, the text after the copy decides.
    """
    if prompt.rstrip().endswith(("?", "？", ":")):
        after = ""  # anything may follow
    elif len(prompt.split()) >= 5:
        after = r"(?![.,!])"  # punctuation would make the copy a sentence of the answer
    else:
        after = r"\s*\n"  # a short prompt must stand on a line of its own
    return all(side.startswith(prompt) and re.match(after, side[len(prompt.rstrip()) :]) for side in sides)

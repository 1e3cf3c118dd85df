"""Convert turns in the formats of OpenAI, TRL and ShareGPT to the one that transformers' templates take.

A turn has a `role` and a `content`. An assistant's may have `reasoning`, `tool_calls`, and a `weight` of 0.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from surefit.base.errors import bad_data
from surefit.data import limits
from surefit.data.fields import Fields, as_data, as_text, is_blank, parsed, truth_of, without_nulls

Turn = dict[str, Any]
REASONING = ("reasoning_content", "thinking", "reasoning")
_ROLES = {"human": "user", "observation": "tool", "function": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant")
_TEXT_PARTS = ("text", "input_text", "output_text")
_LEARNED = ("weight", "train", "training", "loss", "loss_mask")  # trainers' names for "learn this turn"


def is_turns(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in value
    )


def read_turns(row: Fields, name: str) -> list[Turn]:
    turns = row.structure(name)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        fix = 'write [{"role": ..., "content": ...}, ...]'
        raise bad_data(f"{row.where}: {name!r} is not a list of turns", fix)
    limits.TURNS.check(len(turns), row.where)
    # A null `tool_calls` shows that Arrow has padded the turns with nulls, and their arguments too.
    if any(turn.get("tool_calls", []) is None for turn in turns):
        turns = without_nulls(turns)
    return [_turn(row.inner(turn, f"{name}[{index}]")) for index, turn in enumerate(turns)]


def _turn(given: Fields) -> Turn:
    role, content = ("from", "value") if given.peek("from") else ("role", "content")
    speaker = given.text(role).strip().lower()
    turn: Turn = {"role": _ROLES.get(speaker, speaker)}
    extras: Turn = {"name": given.optional_text("name")}
    if turn["role"] == "tool":
        extras["tool_call_id"] = given.optional_text("tool_call_id")
        result = given.peek(content)
        if isinstance(result, dict | list) and not _are_parts(result):
            turn["content"] = as_json(as_data(given.take(content), given.where, content))
    if turn["role"] == "assistant":
        extras["reasoning"] = given.optional_text(*REASONING)
        for name in REASONING:  # some files hold the same reasoning under two names
            if given.peek(name) == extras["reasoning"]:
                given.take(name)
        extras["tool_calls"] = _calls(given, content if speaker == "function_call" else None)
        if (extras["reasoning"] or extras["tool_calls"]) and given.peek(content) is None:
            turn["content"] = ""
        if not _is_learned(given):
            turn["weight"] = 0
    else:
        for name in _LEARNED:
            if name in given and truth_of(given.peek(name)) is False:
                given.take(name)  # only assistant turns are learned, so this is not worth reporting as unread
    if "content" not in turn:
        turn["content"] = read_content(given, content)
    return turn | {name: value for name, value in extras.items() if value}


def _are_parts(value: Any) -> bool:
    """Whether the value is OpenAI's list of typed content parts."""
    kinds = (*_TEXT_PARTS, "image", "image_url", "audio", "input_audio")
    return bool(value) and all(isinstance(part, dict) and part.get("type") in kinds for part in value)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def text_with_calls(turn: Turn) -> str:
    """The turn's content, and then each of its tool calls as a line of JSON."""
    calls = (as_json(call["function"]) for call in turn.get("tool_calls", ()))
    return "\n".join(filter(None, [turn["content"], *calls]))


def _is_learned(given: Fields) -> bool:
    weight = given.peek("weight")
    if weight is not None and truth_of(weight) is None:
        message = f"{given.where}: {given.place}weight is {str(weight)[:40]}"
        fix = "a turn is either learned or not: write 0 or 1; for a weight of each row, see --keep_column"
        raise bad_data(message, fix)
    names = [name for name in _LEARNED if truth_of(given.peek(name)) is not None]
    if isinstance(given.peek("label"), bool):  # a number there is a class
        names.append("label")
    switches = [truth_of(given.take(name)) for name in names]
    return all(switches)


def read_system(row: Fields) -> str:
    """The system prompt of a column, which is a text or a list of parts."""
    for name in ("system", "system_prompt"):
        if isinstance(row.peek(name), list):
            return read_content(row, name)
    return row.optional_text("system", "system_prompt")


def read_content(given: Fields, name: str) -> str:
    """The text of a field that holds either a text or a list of text parts."""
    parts = given.peek(name)
    if not isinstance(parts, list):
        return given.text(name)
    given.take(name)
    texts = []
    for index, part in enumerate(parts):
        own = given.inner({"text": part} if isinstance(part, str) else part, f"{name}[{index}]")
        kind = own.take("type") or "text"
        if kind not in _TEXT_PARTS:
            message = f"{given.where}: {given.place}{name} has a part of the type {str(kind)[:40]!r}"
            raise bad_data(f"{message}, and only text can be trained on", "remove that part, or the row")
        texts.append(own.text("text"))
    return "".join(texts)


def _calls(given: Fields, in_content: str | None) -> list[dict[str, Any]]:
    """The turn's tool calls. `in_content` names their field in one of ShareGPT's function_call turns."""
    calls = []
    for name in [in_content] if in_content else ["tool_calls", "function_call"]:
        listed = given.structure(name) or []
        for index, call in enumerate(listed if isinstance(listed, list) else [listed]):
            calls.append(_call(given.inner(call, f"{name}[{index}]")))
    return calls


def _call(call: Fields) -> dict[str, Any]:
    call.take("type")
    function = call.inner(call.take("function"), "function") if call.peek("function") else call
    key = next((key for key in ("arguments", "parameters", "args") if key in function), "arguments")
    may_be_padded = isinstance(function.peek(key), dict)  # a JSON string is as its author wrote it
    name = function.text("name")
    arguments = function.structure(key) or {}
    if not isinstance(arguments, dict):
        raise bad_data(f"{call.where}: {function.place}arguments is not an object", "mend or remove the row")
    arguments = as_data(arguments, call.where, f"{function.place}arguments")
    return {
        "id": call.optional_text("id"),
        "type": "function",
        "function": {"name": name, "arguments": arguments},
        "may_be_padded": may_be_padded,  # until `drop_padding` has seen the row's tools
    }


def drop_padding(turns: list[Turn], tools: list[dict[str, Any]]) -> None:
    """Drop null arguments, which are Arrow's padding, unless the tool's schema allows them to be null."""
    functions = (tool["function"] for tool in tools if isinstance(tool["function"], dict))
    nullable = {str(function.get("name")): set(_nullable(function)) for function in functions}
    for turn in turns:
        for call in turn.get("tool_calls", ()):
            function = call["function"]
            if call.pop("may_be_padded") and function["name"] in nullable:
                function["arguments"] = without_nulls(function["arguments"], nullable[function["name"]])


def _nullable(schema: Any) -> Iterator[str]:
    """The names of the parameters, at any depth, whose type includes null."""
    if not isinstance(schema, dict):
        return
    for name, inner in schema.items():
        if isinstance(inner, dict):
            kinds = str([inner.get(key) for key in ("type", "anyOf", "oneOf")])
            if "'null'" in kinds or inner.get("nullable"):
                yield name
            yield from _nullable(inner)


def pair_results(turns: list[Turn]) -> None:
    """Give each tool result the id and the name of its call.

    Templates match a result to its call by one of those, but many files rely on the order alone.
    """
    waiting: list[dict[str, Any]] = []
    count = 0
    for turn in turns:
        if turn["role"] == "assistant":
            waiting = list(turn.get("tool_calls", ()))
            for call in waiting:
                count += 1
                call["id"] = call["id"] or f"call{count:05}"  # Mistral wants nine letters and digits
        elif turn["role"] == "tool" and waiting:
            call = next((each for each in waiting if each["id"] == turn.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            turn.setdefault("tool_call_id", call["id"])
            turn.setdefault("name", call["function"]["name"])


def holds(row: Fields, name: str, kinds: tuple[type, ...] = (dict,)) -> bool:
    """Whether the field lists values of these `kinds`, perhaps as JSON. Any other column stays unread."""
    value = row.peek(name)
    items = value if isinstance(value, list) else [value]
    return all(
        isinstance(item, kinds) or re.match(r"\s*(\[\s*[]{[]|\{\s*['\"])", str(item)) for item in items
    )


def read_tools(listed: Any, where: str) -> list[dict[str, Any]]:
    """The tools in OpenAI's form, whether or not the data wraps each one in a "function" object."""
    if is_blank(listed):
        return []
    tools = []
    for tool in listed if isinstance(listed, list) else [listed]:
        tool = as_data(parsed(tool, where, "tools"), where, "tools")
        if not isinstance(tool, dict):
            raise bad_data(f"{where}: 'tools' is not a list of objects", "give each tool's JSON schema")
        if _is_padded(tool):
            tool = without_nulls(tool)
        function = {key: value for key, value in tool.items() if key != "type"}
        tools.append(tool if "function" in tool else {"type": "function", "function": function})
    return tools


def _is_padded(schema: Any) -> bool:
    """Whether Arrow has padded a JSON schema with nulls. A schema's own nulls are defaults or constants."""
    if not isinstance(schema, dict):
        return False
    own = (inner for name, inner in schema.items() if name not in ("default", "const"))
    return any(inner is None or _is_padded(inner) for inner in own)


def read_history(row: Fields) -> list[Turn]:
    """The turns of Alpaca's `history` column, which lists earlier pairs of a prompt and its answer."""
    if not holds(row, "history", (list, dict)):
        return []
    history = row.structure("history")
    if not history:
        return []
    if is_turns(history):
        return read_turns(row, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        fix = 'write [["prompt", "answer"], ...], or add --ignore_field history'
        raise bad_data(f"{row.where}: 'history' is not a list of pairs", fix)
    return [
        {"role": role, "content": as_text(text, row.where, "history")}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]

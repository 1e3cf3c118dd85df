"""Read flags from a YAML or JSON file, or from Python.

Every value becomes text, so that it is checked and converted just as on the command line.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from surefit.base import libraries
from surefit.base.errors import UsageError


class Typed(NamedTuple):
    """A flag as the user wrote it."""

    name: str
    texts: list[str]


class Listed(list):
    """A list in a file, which stands for a repeated flag."""


class _Pairs(list):
    """A mapping as a list of pairs, which keeps both values of a repeated key."""


def read(name: str) -> list[Typed]:
    libraries.require("--config", "yaml")
    import yaml

    def plain(node: Any, is_top: bool = False) -> Any:
        """Keep scalars as text. YAML would read `save_strategy: no` as false, and the name 1.10 as 1.1."""
        if isinstance(node, yaml.MappingNode) and not is_top:  # a flag that takes JSON
            return yaml.safe_load(yaml.serialize(node))
        if isinstance(node, yaml.MappingNode):
            return _Pairs((plain(key), plain(value)) for key, value in node.value)
        if isinstance(node, yaml.SequenceNode):
            return [plain(each) for each in node.value]
        return None if node is None or node.tag.endswith(":null") else node.value

    fix = "write a line such as `learning_rate: 2e-4` for each flag"
    try:
        content = Path(name).expanduser().read_bytes()
        if name.lower().endswith(".json"):
            pairs = json.loads(content, object_pairs_hook=_Pairs)
        else:
            pairs = plain(yaml.compose(content), is_top=True)
    except OSError as error:
        raise UsageError(f"cannot read --config {name}: {error.strerror}", "check its path") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise UsageError(f"cannot read --config {name}: {cause}", f"save it as UTF-8, and {fix}") from None
    if not isinstance(pairs, _Pairs):
        raise UsageError(f"--config {name} holds no flags by name", fix)
    return as_typed((str(key).lstrip("-").replace("-", "_"), _unpaired(value)) for key, value in pairs)


def as_typed(pairs: Iterable[tuple[str, Any]]) -> list[Typed]:
    """Turn values into the text that a user would type. None and an empty list leave a flag unset."""
    flags: list[Typed] = []
    for name, value in pairs:
        if value in (None, [], ()):
            continue
        if isinstance(value, list | tuple):
            flags.append(Typed(name, Listed(map(_text, value))))
        else:
            flags.append(Typed(name, [_text(value)]))
    return flags


def _text(value: Any) -> str:
    is_json = isinstance(value, dict | list | bool)
    return json.dumps(value, ensure_ascii=False, default=str) if is_json else str(value)


def _unpaired(value: Any) -> Any:
    if isinstance(value, _Pairs):
        return {key: _unpaired(inner) for key, inner in value}
    return list(map(_unpaired, value)) if isinstance(value, list) else value

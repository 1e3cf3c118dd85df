"""--config: flags from a YAML or JSON file. Values stay text, to be read as the command line's are."""

import json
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
    """A mapping, with any key that it has twice."""


def read(name: str) -> list[Typed]:
    libraries.require("--config", "yaml")
    import yaml

    def plain(node: Any, is_top: bool = False) -> Any:
        """YAML's own types would make `save_strategy: no` false, and a run named 1.10 into 1.1."""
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
        is_json = name.lower().endswith(".json")
        pairs = (
            json.loads(content, object_pairs_hook=_Pairs)
            if is_json
            else plain(yaml.compose(content), is_top=True)
        )
    except OSError as error:
        raise UsageError(f"cannot read --config {name}: {error.strerror}", "check its path") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise UsageError(f"cannot read --config {name}: {cause}", f"save it as UTF-8, and {fix}") from None
    if not isinstance(pairs, _Pairs):
        raise UsageError(f"--config {name} holds no flags by name", fix)
    given = (
        (str(key).lstrip("-").replace("-", "_"), value) for key, value in pairs if value not in (None, [])
    )
    return [
        Typed(key, Listed(map(_text, value)) if type(value) is list else [_text(value)])
        for key, value in given
    ]


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(_unpaired(value), ensure_ascii=False, default=str)


def _unpaired(value: Any) -> Any:
    if isinstance(value, _Pairs):
        return {key: _unpaired(inner) for key, inner in value}
    return list(map(_unpaired, value)) if isinstance(value, list) else value

"""Check and convert options that a program made with `ScriptOptions(...)`, as a command line would be."""

import json
import os
import tempfile
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

from surefit import cli
from surefit.base import config_file, storage
from surefit.base.errors import UsageError
from surefit.base.flags import flags_of, read_typed
from surefit.base.source import Source
from surefit.data.cache import cache_root
from surefit.data.fields import without_nulls
from surefit.options import OptionsT, make_options


def as_flags(opts: OptionsT, script: str) -> OptionsT:
    """The options that the same flags would give on a command line. `script` is the trainer's file."""
    notes: list[str] = []
    given = given_flags(opts, vars(opts)["named"], cache_root(opts), notes)
    opts = make_options(type(opts), given, notes, layout=opts.layout, source=Source.of(script))
    cli.require_features(opts)
    return opts


def given_flags(opts: Any, named: Collection[str], cache: Path, notes: list[str]) -> dict[str, Any]:
    """The flags that the caller `named`, or that differ from their defaults.

    Data that was passed as rows, and not as a path, is saved to a file in `cache`.
    """
    defaults = {field.name: field.default for field in fields(opts)}
    values = {name: getattr(opts, name) for name in flags_of(type(opts))}
    for name in ("train_file", "validation_file"):
        if not isinstance(values.get(name), str | os.PathLike | None):
            values[name] = _saved(name, values[name], cache)
    typed = [(name, value) for name, value in values.items() if name in named or value != defaults[name]]
    return read_typed(type(opts), [config_file.as_typed(typed)], notes)


def _saved(name: str, rows: Any, folder: Path) -> Path:
    """Save rows to a private file that is named by its content, so that the same rows resume the same run."""
    if hasattr(rows, "iloc"):  # a DataFrame
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    elif hasattr(rows, "with_format") and not isinstance(rows, Mapping):  # a Dataset
        # Arrow pads nested objects with nulls for the keys that only other rows have.
        rows = ({key: without_nulls(value) for key, value in row.items()} for row in rows.with_format(None))
    fix = "give a path, a list of dicts, a DataFrame, or one split of a dataset"
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise UsageError(f"{name} is a {type(rows).__name__}, and no sequence of rows", fix)
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as partial:
        path = Path(partial, "rows")
        path.touch(0o600)
        with open(path, "w") as file:
            for number, row in enumerate(rows, 1):
                if not isinstance(row, Mapping):
                    raise UsageError(f"row {number} of {name} is a {type(row).__name__}, and no dict", fix)
                print(json.dumps(dict(row), default=_plain), file=file)
        return path.replace(folder / f"rows-{storage.hash_file(path)[:16]}.jsonl")


def _plain(value: Any) -> Any:
    """Convert a value that JSON cannot hold. Arrays become lists, and dates become text.

    Any other object, such as an image, becomes a dict that names its type, so that it cannot pass for text.
    """
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Decimal | Fraction):
        return float(value)
    return str(value) if hasattr(value, "isoformat") else {"type": type(value).__name__}

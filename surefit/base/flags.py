"""Turn a dataclass of options into a command line, with Hugging Face's spellings."""

import argparse
import dataclasses
import difflib
import math
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from surefit import __version__
from surefit.base.errors import UsageError

LARGEST = 10**18  # of any number: it fits 64 bits, and leaves room for "never" in --save_steps


def flag(
    default: Any,
    group: str,
    help: str,
    *,
    choices: Sequence[str] | None = None,
    low: float = 0,
    high: float = LARGEST,
    alias: str = "",
    is_path: bool = False,
) -> Any:
    """A dataclass field that is also a flag. Numbers must lie between `low` and `high`."""
    metadata = {"group": group, "help": help, "choices": choices, "low": low, "high": high, "alias": alias}
    return dataclasses.field(default=default, metadata=metadata | {"is_path": is_path})


def internal(default: Any) -> Any:
    """A dataclass field that is no flag."""
    return dataclasses.field(default=default, metadata={"internal": True})


def flags_of(options: type) -> dict[str, Mapping[str, Any]]:
    """What `flag` was told of each flag. A plain field is one too, and a new default keeps the rest."""
    own = flag(None, "This script", "", low=-LARGEST).metadata
    described: dict[str, Mapping[str, Any]] = {}
    for kind in filter(dataclasses.is_dataclass, reversed(options.__mro__)):
        for field in dataclasses.fields(kind):
            described[field.name] = field.metadata or described.get(field.name, own)
    return {name: about for name, about in described.items() if not about.get("internal")}


def as_arguments(values: Mapping[str, Any]) -> list[str]:
    """The command line that gives these values."""
    listed = ((name, value if isinstance(value, tuple) else [value]) for name, value in values.items())
    return [
        f"--{name}" if each is True else f"--{name}={each}" for name, several in listed for each in several
    ]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message, "--help lists the flags and their values")


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "yes", "1", "false", "no", "0"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return text.lower() in ("true", "yes", "1")


def _bounded(kind: type, low: float, high: float) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        value = kind(text)
        if not low <= value:
            raise argparse.ArgumentTypeError(f"must be {low} or more, not {text}")
        if value > high or value == math.inf:
            raise argparse.ArgumentTypeError(f"must be at most {high:,}, not {text}")
        return value

    convert.__name__ = kind.__name__  # argparse names the type in its message
    return convert


def _local(text: str) -> str:
    if re.match(r"\w[\w+.-]*://", text):
        raise UsageError(
            f"{text} is a URL, and surefit reads and writes only files and folders",
            "use a local or mounted path (gcsfuse, mountpoint-s3, NFS), and copy to and from the bucket "
            "with its own tool, such as `aws s3 sync` or `gcloud storage rsync`",
        )
    return text


def _add(group: Any, field: dataclasses.Field, about: Mapping[str, Any], hint: Any) -> None:
    arguments = typing.get_args(hint)
    kind = next(iter(arguments), hint)
    choices = arguments if typing.get_origin(hint) is typing.Literal else about["choices"]
    settings: dict[str, Any] = {"dest": field.name, "default": argparse.SUPPRESS}
    if kind is bool:
        settings.update(type=_boolean, nargs="?", const=True, metavar="BOOL")
    elif kind in (int, float):
        settings.update(type=_bounded(kind, about["low"], about["high"]), metavar="N")
    elif choices:
        settings.update(choices=choices, type=type(choices[0]))
    elif about.get("is_path"):
        settings.update(type=_local, metavar="PATH")
    elif kind is Path:
        settings.update(type=Path, metavar="PATH")
    else:
        is_text = field.name.endswith(("prompt", "column", "run_name"))
        settings.update(metavar="TEXT" if is_text else "NAME")
    if typing.get_origin(hint) in (tuple, list):
        settings.update(action="append")
    is_unset = field.default in (None, (), dataclasses.MISSING) or field.default is False
    default = "" if is_unset else f" (default: {field.default})"
    names = [f"--{name}" for name in (field.name, about["alias"]) if name]
    group.add_argument(*names, help=(about["help"] + default).replace("%", "%%"), **settings)


def _underscored(argument: str) -> str:
    name, equals, value = argument.partition("=")
    is_flag = name.startswith("--") and " " not in name
    return "--" + name[2:].replace("-", "_") + equals + value if is_flag else argument


def read_flags(options: type, argv: Sequence[str], program: str, about: str) -> dict[str, Any]:
    """The flags that `argv` gives, by field name. Defaults are left to the dataclass."""
    parser = Parser(
        prog=program,
        usage="%(prog)s FLAGS",
        description=about,
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"surefit {__version__}")
    hints = typing.get_type_hints(options)
    described = flags_of(options)
    titles = dict.fromkeys(details["group"] for details in described.values())
    groups = {title: parser.add_argument_group(title) for title in titles}
    for field in dataclasses.fields(options):
        if details := described.get(field.name):
            _add(groups[details["group"]], field, details, hints[field.name])
    given, unknown = parser.parse_known_args([_underscored(argument) for argument in argv])
    if unknown:
        name = unknown[0].partition("=")[0]
        near = difflib.get_close_matches(name.lstrip("-"), described, n=1)
        fix = f"did you mean --{near[0]}?" if near else "--help lists the flags"
        raise UsageError(f"unknown {'flag' if name.startswith('-') else 'argument'} {name}", fix)
    return {name: tuple(value) if isinstance(value, list) else value for name, value in vars(given).items()}

"""Turn a dataclass of options into a command line, with Hugging Face's spellings."""

import argparse
import dataclasses
import re
import typing
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from surefit import __version__
from surefit.base import config_file, foreign
from surefit.base.commands import how_to_run
from surefit.base.config_file import Typed
from surefit.base.errors import UsageError

# The upper limit of any number. It fits 64 bits, and is large enough to mean "never" in --save_steps.
LARGEST = 10**18
_SEE_HELP = "--help lists the flags and their values"


class Flag(NamedTuple):
    group: str
    help: str
    choices: Sequence[Any] = ()
    synonyms: Mapping[str, str] = {}  # from other spellings of a choice to the choice
    low: float = 0
    high: float = LARGEST
    share: bool = False  # whether a number between 0 and 1 is a share of the run
    alias: str = ""  # the flag's other names, separated by spaces
    is_path: bool = False
    several: bool = False  # whether it takes a list
    first: bool = False  # whether it is among the few that --help starts with


def flag(default: Any, group: str, help: str, **details: Any) -> Any:
    """A dataclass field that is also a flag. `details` are the other fields of `Flag`."""
    return dataclasses.field(default=default, metadata={"flag": Flag(group, help, **details)})


def internal(default: Any) -> Any:
    """A dataclass field that cannot be set from the command line."""
    return dataclasses.field(default=default, metadata={"flag": None})


def flags_of(options: type) -> dict[str, Flag]:
    """The flags of an options class, by name.

    A field declared without `flag()` is a flag too. If it overrides an inherited flag, only the default
    changes.
    """
    plain = Flag("This script", "", low=-LARGEST)
    described: dict[str, Flag] = {}
    for kind in filter(dataclasses.is_dataclass, reversed(options.__mro__)):
        for field in dataclasses.fields(kind):
            described[field.name] = field.metadata.get("flag", described.get(field.name, plain))
    return {name: about for name, about in described.items() if about}


def as_arguments(values: Mapping[str, Any]) -> list[str]:
    """The command line that gives these values."""
    arguments: list[str] = []
    for name, value in values.items():
        for each in value if isinstance(value, tuple) else [value]:
            arguments.append(f"--{name}" if each is True else f"--{name}={each}")
    return arguments


def read_flags(
    options: type, argv: Sequence[str], program: str, about: str, notes: list[str] | None = None
) -> dict[str, Any]:
    """The flags that `argv` and its --config give, by field name. Defaults are left to the dataclass.

    All mistakes are reported in one error. Anything else that the user should know is added to `notes`.
    """
    names = _names(options)
    # Every flag, ours or another trainer's, can also be written with no_ in front.
    known: set[str] = set()
    for name in (*names, *foreign.names_for(names)):
        known |= {f"--{name}", f"--no_{name}"}
    words: list[str] = []
    for word in argv:
        words += _plain_words(word, known | {"--config"})
    parsed = argparse.Namespace(typed=[], files=[])
    _, unknown = _parser(options, program, about, known).parse_known_args(words, parsed)
    if unknown and unknown[0].startswith(" "):
        raise UsageError(f"unknown argument{unknown[0]}", _SEE_HELP)
    parsed.typed += [Typed(word[2:], []) for word in unknown if word.startswith("--")]
    in_files = [config_file.read(_one(*each)) for each in parsed.files]
    # The command line is last, so that it wins.
    return read_typed(options, [*in_files, parsed.typed], [] if notes is None else notes)


def _names(options: type) -> dict[str, str]:
    """Map each flag's name and aliases to the name of its field."""
    described = flags_of(options)
    names = {alias: name for name, about in described.items() for alias in about.alias.split()}
    return names | {name: name for name in described}


def read_typed(options: type, sources: list[list[Typed]], notes: list[str]) -> dict[str, Any]:
    """Check and convert the flags of each source (a file, or the command line). A later source wins."""
    described = flags_of(options)
    hints = typing.get_type_hints(options)
    names = _names(options)
    trains = getattr(options, "TRAINS", False)
    given: dict[str, Any] = {}
    refused: list[UsageError] = []
    without_effect: list[str] = []
    every = {name: texts for source in sources for name, texts in source}
    for source in sources:
        seen_in_source: set[str] = set()
        for typed in source:
            try:
                ours = _as_ours(typed, names, every, trains, notes)
                if not ours:
                    without_effect.append(f"--{typed.name}")
                    continue
                name = ours.name
                value = _value(typed.name, ours.texts, described[name], hints[name])
                if isinstance(value, tuple) and name in seen_in_source:  # a repeated flag adds to its list
                    value = given[name] + value
                elif given.get(name, value) != value:
                    notes.append(f"--{name} is given as {given[name]} and as {value}; the latter holds")
                given[name] = value
                seen_in_source.add(name)
            except UsageError as error:
                refused.append(error)
    if refused:
        raise refuse_all(refused)
    if without_effect:
        listed = ", ".join(dict.fromkeys(without_effect))
        notes.append(f"these cannot change the result, and have no effect: {listed}")
    return given


def refuse_all(errors: Sequence[UsageError]) -> UsageError:
    if len(errors) == 1:
        return errors[0]
    listed = "".join(f"\n  {error.message}\n    fix: {error.fix}" for error in errors)
    return UsageError(f"{len(errors)} flags cannot be taken{listed}")


def _as_ours(
    typed: Typed, names: dict[str, str], every: dict[str, list[str]], trains: bool, notes: list[str]
) -> Typed | None:
    """The flag under its field's name, or None for another trainer's flag that cannot change the result."""
    name, texts = typed
    if name == "text_column" and "summary_column" in every:  # run_summarization.py's name for the prompt
        name = "prompt_column"
    if name in names:
        return Typed(names[name], texts)
    known = [*names, *(foreign.names_for(names) if trains else ())]
    if name.startswith("no_") and name[3:] in known and not texts:  # transformers' way to say false
        return _as_ours(Typed(name[3:], ["false"]), names, every, trains, notes)
    if name in known:
        return foreign.translate(typed, names, every, notes)
    near = next((each for each in known if _is_typo(name, each) and each not in foreign.REFUSED), None)
    raise UsageError(f"unknown flag --{name}", f"did you mean --{near}?" if near else _SEE_HELP)


def _is_typo(typed: str, name: str) -> bool:
    """Whether the two names differ by one letter.

    A name that is short, is further off, or has other digits may be another flag altogether, so it is not
    suggested.
    """

    def less_one_letter(word: str) -> set[str]:
        word = word.lower().replace("_", "")
        return {word, *(word[:at] + word[at + 1 :] for at in range(len(word)) if word[at].isalpha())}

    return len(name) > 6 and not less_one_letter(typed).isdisjoint(less_one_letter(name))


def _one(name: str, texts: list[str]) -> str:
    if not texts:
        raise UsageError(f"--{name} needs a value", _SEE_HELP)
    if len(texts) > 1:
        raise UsageError(f"unknown argument {texts[1]} after --{name}", "put a value with spaces in quotes")
    return texts[0]


def _kind(hint: Any) -> Any:
    """The type of one value: int for `int | None`, `tuple[int, ...]` and `Literal[1, 2]` alike."""
    first = next(iter(typing.get_args(hint)), hint)
    return type(first) if typing.get_origin(hint) is typing.Literal else first


def _choices(about: Flag, hint: Any) -> Sequence[Any]:
    return typing.get_args(hint) if typing.get_origin(hint) is typing.Literal else about.choices


def _value(name: str, texts: list[str], about: Flag, hint: Any) -> Any:
    is_list = typing.get_origin(hint) in (tuple, list)
    if name == "learning_rate":
        _require_one_rate(texts)
    if about.several and texts:
        # Only choices are split at spaces, since a label or a column's name may contain one.
        if about.choices:
            texts = " ".join(texts).replace(",", " ").split() or texts
        texts = [part for text in texts for part in _listed(text)]
    elif not (is_list and isinstance(texts, config_file.Listed)):
        if not texts and _kind(hint) is bool:  # a switch alone means true
            texts = ["true"]
        texts = [_one(name, texts)]
    values = tuple(_converted(name, text, about, hint) for text in texts)
    if is_list:
        return values
    if about.several:
        return ",".join(values)
    return values[0]


def _require_one_rate(texts: list[str]) -> None:
    rates = re.findall(r"\d*\.\d+(?:e-?\d+)?|\d+e-?\d+", " ".join(texts), re.IGNORECASE)
    if len(rates) > 1:
        command = f"{how_to_run('sweep.py')} SCRIPT FLAGS --learning_rates {' '.join(rates)}"
        raise UsageError("--learning_rate takes one value", f"to find the best of them: {command}")


def _listed(text: str) -> list[str]:
    """Split names that are joined by commas. Any other text stays whole: it may be a regular expression."""
    return re.findall(r"[\w.-]+", text) if re.fullmatch(r"[\w.-]+(, ?[\w.-]+)+", text) else [text]


def _converted(name: str, text: str, about: Flag, hint: Any) -> Any:
    kind = _kind(hint)
    choices = _choices(about, hint)
    text = about.synonyms.get(text.lower(), text)
    if choices:
        if text not in map(str, choices):
            raise UsageError(f"--{name}: invalid choice {text!r}", f"one of {', '.join(map(str, choices))}")
        return kind(text) if kind in (int, float) else text
    if kind is bool:
        if text.lower() not in (*foreign.TRUE, *foreign.FALSE):
            raise UsageError(f"--{name}: expected true or false, not {text!r}", f"--{name} alone means true")
        return text.lower() in foreign.TRUE
    if kind in (int, float):
        return _number(name, text, about, kind)
    if about.is_path and re.match(r"\w[\w+.-]*://", text):
        raise UsageError(
            f"{text} is a URL, and surefit reads and writes only files and folders",
            "use a local or mounted path (gcsfuse, mountpoint-s3, NFS), and copy to and from the bucket "
            "with its own tool, such as `aws s3 sync` or `gcloud storage rsync`",
        )
    return Path(text) if kind is Path else text


def _number(name: str, text: str, about: Flag, kind: type) -> float:
    may_be_a_share = about.share and not text.isdigit()
    try:
        value = float(text) if may_be_a_share else kind(text)
    except ValueError:
        raise UsageError(f"--{name}: invalid {kind.__name__} value: {text!r}", _SEE_HELP) from None
    if about.share and 0 < value < 1:
        return value
    if not about.low <= value:  # written this way to refuse NaN too
        raise UsageError(f"--{name}: must be {about.low} or more, not {text}", _SEE_HELP)
    if value > about.high:
        raise UsageError(f"--{name}: must be at most {about.high:,}, not {text}", _SEE_HELP)
    if about.share and value % 1:
        raise UsageError(
            f"--{name}: {text} is neither a whole number of steps nor a share below 1", _SEE_HELP
        )
    return int(value) if about.share else value


def _plain_words(word: str, known: Collection[str]) -> list[str]:
    """Prepare one word of the command line for argparse.

    A flag is respelled with underscores. A value gets a leading space, or argparse would take -1e-3 for a
    flag.
    """
    name, equals, value = word.partition("=")
    spelling = "--" + name[2:].replace("-", "_")
    if re.fullmatch(r"--[\w.-]+", name) and (spelling in known or " " not in word):
        return [spelling, f" {value}"] if equals else [spelling]
    return ["--help" if word == "-h" else f" {word}"]


class _Collect(argparse.Action):
    """Only collects flags. They are checked later with those of --config, to report all mistakes at once."""

    def __call__(self, _parser: Any, parsed: argparse.Namespace, texts: Any, spelling: Any = None) -> None:
        getattr(parsed, self.dest).append(Typed(spelling[2:], [text[1:] for text in texts]))


class _Help(argparse.RawDescriptionHelpFormatter):
    # This method of argparse is private, but nothing public decides how a flag's values are shown.
    def _format_args(self, action: argparse.Action, _default: str) -> str:
        return str(action.metavar)  # argparse would add "...", as if every flag took several values


def _parser(options: type, program: str, about: str, known: set[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        program, "%(prog)s FLAGS", about, formatter_class=_Help, add_help=False, allow_abbrev=False
    )
    described, hints = flags_of(options), typing.get_type_hints(options)
    titles = ["Most used", *(each.group for each in described.values()), "Other"]
    groups = {title: parser.add_argument_group(title) for title in dict.fromkeys(titles)}
    shown: set[str] = set()

    def add(title: str, spellings: Collection[str], dest: str = "typed", **details: Any) -> None:
        groups[title].add_argument(*spellings, action=_Collect, nargs="*", dest=dest, **details)
        shown.update(spellings)

    for name, each in described.items():
        default = getattr(options, name, None)
        is_unset = default is False or default in (None, (), "")
        text = each.help if is_unset else f"{each.help} (default: {default})"
        aliases = [alias for alias in each.alias.split() if alias not in described]
        spellings = [f"--{spelling}" for spelling in (name, *aliases)]
        title = "Most used" if each.first else each.group
        add(title, spellings, help=text.replace("%", "%%"), metavar=_placeholder(name, each, hints[name]))
    if "config" not in described:
        add(
            "Other", ["--config"], "files", metavar="FILE", help="these flags in YAML or JSON; typed ones win"
        )
    if "version" not in described:
        groups["Other"].add_argument("--version", action="version", version=f"surefit {__version__}")
    groups["Other"].add_argument("--help", action="help", help="show this text")
    add("Other", known - shown, help=argparse.SUPPRESS)
    return parser


def _placeholder(name: str, about: Flag, hint: Any) -> str:
    if choices := _choices(about, hint):
        return f"{{{','.join(map(str, choices))}}}"
    if about.is_path:
        return "PATH"
    text = "TEXT" if name.endswith(("prompt", "column", "run_name")) else "NAME"
    text = {bool: "[BOOL]", int: "N", float: "N", Path: "PATH"}.get(_kind(hint), text)
    return f"{text} ..." if about.several else text

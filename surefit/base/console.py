"""Print to the terminal. Text from data or a model is shown literally, never read as markup or escapes."""

import io
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from rich.console import Console
from rich.text import Text

from surefit.base.errors import Finding


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit here. But Ctrl-C ends `tee` too, and the run must still save a checkpoint."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


IN_NOTEBOOK = "ipykernel" in sys.modules
# A notebook shows colours, but cannot redraw a line. rich's Jupyter mode would make each line its own output.
_FOR_NOTEBOOK: dict = {"force_jupyter": False, "force_terminal": True, "force_interactive": False}
out = _Console(
    soft_wrap=True, markup=False, emoji=False, highlight=False, **_FOR_NOTEBOOK if IN_NOTEBOOK else {}
)

# Control characters other than tab and line feed, and the marks that reorder a line.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
HEARTBEAT_SECONDS = 20
_COLOURS = {"error": "bold red", "warning": "bold yellow", "note": "cyan"}


def accept_any_text() -> None:
    """Keep Hangul and Cyrillic from crashing the script when the locale cannot encode them."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not stream.closed:
            stream.reconfigure(errors="backslashreplace")


def leave_closed_terminal() -> None:
    """Discard output once the terminal has hung up: a write would fail before the checkpoint is saved."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def visible(text: str) -> str:
    """Replace control characters by their escape sequences, so that the terminal does not act on them."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(text: str = "", style: str = "", end: str = "\n") -> None:
    with suppress(OSError):  # the log may be a file on a disk that is full
        out.print(Text(visible(text), style), end=end)


def warn(text: str) -> None:
    say(f"warning: {text}", "yellow")


def describe(finding: Finding) -> Text:
    line = Text(f"{finding.severity} [{finding.id}]", _COLOURS[finding.severity])
    fix = f"\n  fix: {finding.fix}" if finding.fix else ""
    return Text.assemble(line, visible(f": {finding.message}{fix}"))


def without_repeats(findings: Iterable[Finding]) -> list[Finding]:
    """Merge warnings and notes that differ only in their numbers and places. Distinct errors stay apart."""
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        if finding.severity == "error":
            key: object = finding
        else:
            details = r"\S*[\d/]\S*|\S+\.\w+\S*|'[^']*'|training|validation"
            key = (finding.id, finding.severity, re.sub(details, "", finding.message + finding.fix))
        groups.setdefault(key, []).append(finding)
    merged: list[Finding] = []
    for first, *others in groups.values():
        message = first.message
        if others:
            message += f"; and {len(others):,} more like it"
        merged.append(replace(first, message=message))
    return merged


def show_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        out.print(describe(finding))


def counted(count: int, noun: str) -> str:
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"


def gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 / 10 else f"{size / 2**20:,.1f} MiB"


@contextmanager
def heartbeat(describe: Callable[[], str]) -> Iterator[None]:
    """Print a progress line to stderr now and then. Whole lines suit a terminal and a log file alike."""
    ended = threading.Event()

    def tell() -> None:  # from a thread, since one piece of work may take minutes
        while not ended.wait(HEARTBEAT_SECONDS):
            print(visible(describe()), file=sys.stderr)

    threading.Thread(target=tell, daemon=True).start()
    try:
        yield
    finally:
        ended.set()

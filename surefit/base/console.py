"""Printing. Text from data or a model is shown as it is and never obeyed as markup or escapes."""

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
        """rich would exit. But Ctrl-C ends `tee` too, and the run still has its checkpoint to save."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


IN_NOTEBOOK = "ipykernel" in sys.modules
# A notebook shows colours, but cannot redraw a line. rich's own way there makes an output of each line.
_FOR_NOTEBOOK: dict = {"force_jupyter": False, "force_terminal": True, "force_interactive": False}
out = _Console(
    soft_wrap=True, markup=False, emoji=False, highlight=False, **_FOR_NOTEBOOK if IN_NOTEBOOK else {}
)

# Control characters other than tab and line feed, and the marks that reorder a line.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
HEARTBEAT_SECONDS = 20
_COLOURS = {"error": "bold red", "warning": "bold yellow", "note": "cyan"}


def accept_any_text() -> None:
    """Keep Hangul and Cyrillic from crashing a terminal whose locale cannot hold them."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not stream.closed:
            stream.reconfigure(errors="backslashreplace")


def leave_closed_terminal() -> None:
    """Writing to a terminal that has hung up fails, and the run still has its checkpoint to save."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def visible(text: str) -> str:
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
    """Warnings and notes that differ only in their numbers and places become one."""
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        kind = re.sub(
            r"\S*[\d/]\S*|\S+\.\w+\S*|'[^']*'|training|validation", "", finding.message + finding.fix
        )
        groups.setdefault(
            finding if finding.severity == "error" else (finding.id, finding.severity, kind), []
        ).append(finding)
    return [
        replace(first, message=first.message + f"; and {len(others):,} more like it" * bool(others))
        for first, *others in groups.values()
    ]


def show_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        out.print(describe(finding))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 / 10 else f"{size / 2**20:,.1f} MiB"


@contextmanager
def heartbeat(describe: Callable[[], str]) -> Iterator[None]:
    """A line now and then on the error stream, which suits a terminal and a log alike."""
    ended = threading.Event()

    def tell() -> None:  # from a thread, since one piece of work may take minutes
        while not ended.wait(HEARTBEAT_SECONDS):
            print(visible(describe()), file=sys.stderr)

    threading.Thread(target=tell, daemon=True).start()
    try:
        yield
    finally:
        ended.set()

"""The exceptions and findings that tell a user what is wrong, and what to do about it."""

import os
import re
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    id: str
    severity: Severity
    message: str
    fix: str = ""


class UserError(Exception):
    """A problem that the user can fix. It is shown as a message, never as a traceback."""

    def __init__(self, message: str, fix: str = "", check: str = "") -> None:
        super().__init__(message, fix, check)
        self.message, self.fix, self.check = message, fix, check

    def __str__(self) -> str:
        label = f"error [{self.check}]" if self.check else "error"
        text = f"{label}: {self.message}"
        if self.fix:
            text += f"\n  fix: {self.fix}"
        return text

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of a traceback."""
        return str(self).splitlines()

    def finding(self) -> Finding:
        return Finding(self.check or "setup", "error", self.message, self.fix)


class UsageError(UserError):
    """A wrong command line: exit code 2."""


class Diverged(UserError):
    """The loss or the gradient is no longer finite. Every rank raises this in the same step."""


def bad_data(message: str, fix: str) -> UserError:
    return UserError(message, fix, "bad-data")


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


class Stopped(KeyboardInterrupt):
    """A signal has ended the run, which saved first. Like Ctrl-C, `except Exception` does not catch this."""

    def __init__(self, signal: int) -> None:
        super().__init__(f"stopped by signal {signal}, after saving")
        self.signal = signal

    def _render_traceback_(self) -> list[str]:
        return ["The run is saved. Run this cell again to go on."]


class Finished(BaseException):
    """Nothing is left to train: the run was over already, or sweep.py paused it. `args[0]` is the result."""


class Skip(Exception):
    """A check cannot run, and the message says why. It is listed as skipped, and never counts as passed."""


class Failed(AssertionError):
    """A test of the diagnosis did not pass, and the message says why."""


class TimedOut(Failed):
    """A process did not end in time."""


def collapsed_loss_scale(scale: float) -> Diverged:
    return Diverged(
        f"the loss scale collapsed: gradients still overflow at {scale:g}; earlier checkpoints are kept",
        "use --bf16 in place of --fp16, or lower --learning_rate",
        "fp16-overflow",
    )


# Called with the error of each broken row. Reading continues unless the call raises.
Reject = Callable[[UserError], None]


def refuse(error: UserError) -> None:
    raise error


def last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2] or "nothing"


def cause_of_exit(output: str, code: int, script: str) -> str:
    """Say in one line why a script's process ended, judging by its output and its exit code."""
    if crashes := re.findall(r"^Traceback .*\n((?: .*\n)+)(.*)", output, re.MULTILINE):
        frames, error = crashes[-1]
        places = re.findall(r'File "(.+)", line (\d+)', frames)
        in_script = [place for place in places if os.path.abspath(place[0]) == os.path.abspath(script)]
        where = dict.fromkeys(
            f"{Path(file).name}, line {line}" for file, line in in_script[-1:] + places[-1:]
        )
        return f"{error} ({'; '.join(where)})"
    if errors := re.findall(r"^error\b:? (.*)(?:\n  (fix: .*))?", output, re.MULTILINE):
        return "; ".join(filter(None, errors[-1]))
    ending = f"ended by {signal.Signals(-code).name}" if code < 0 else f"exit code {code}"
    return f"{ending}; the last output was: {last_line(output)}"

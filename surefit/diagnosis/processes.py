"""Run a script as a user would, in a process that may fail or hang without harm to this one."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

import surefit
from surefit.base.errors import Failed, TimedOut, cause_of_exit, last_line

TIME_LIMIT = 120  # seconds for each process
# Each machine tests itself, whatever launcher is around it, and float32 must be float32.
_WITHHELD = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE|SIZE)|(SLURM|PET)_.*|.*_TF32_.*OVERRIDE")


class Started(NamedTuple):
    process: psutil.Popen
    script: str
    log: Path

    def output(self) -> str:
        return self.log.read_text("utf-8", "replace")


def run(arguments: Sequence[str], folder: Path, env: dict[str, str] | None = None, stop_at: str = "") -> str:
    """Python's output for these arguments."""
    with start(arguments, folder, env) as started:
        return finish(started, stop_at)


@contextmanager
def start(
    arguments: Sequence[str], folder: Path, env: dict[str, str] | None = None, cwd: Path | None = None
) -> Iterator[Started]:
    """Python with these arguments. It writes its log in `folder`, and does not outlive the block."""
    own = {name: value for name, value in os.environ.items() if not _WITHHELD.fullmatch(name)}
    paths = [*filter(None, [own.get("PYTHONPATH")]), str(Path(surefit.__file__).parent.parent)]  # for a clone
    own |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    with tempfile.NamedTemporaryFile("w", suffix=".log", dir=folder, delete=False) as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        process = psutil.Popen(
            [sys.executable, *arguments], cwd=cwd or folder, env=own | (env or {}), **streams
        )
    try:
        yield Started(process, arguments[0], Path(file.name))
    finally:
        _end(process)


def finish(started: Started, stop_at: str = "", patient: bool = False) -> str:
    """Wait for its end, and return its output. With `stop_at`, it gets SIGTERM once it has printed that.

    With `patient`, the time limit counts from its latest output, up to ten times over.
    """
    process, began = started.process, time.time()
    expected = 128 + signal.SIGTERM if stop_at else 0
    while process.poll() is None:
        since = began
        if patient:
            since = min(max(began, started.log.stat().st_mtime), began + 9 * TIME_LIMIT)
        if time.time() > since + TIME_LIMIT:
            raise TimedOut(
                f"no end within {TIME_LIMIT} s; the last output was: {last_line(started.output())}"
            )
        if stop_at and stop_at in started.output():
            stop_at = ""
            process.terminate()
        time.sleep(0.005)
    if process.returncode != expected:
        raise Failed(cause_of_exit(started.output(), process.returncode, started.script))
    return started.output()


def _end(process: psutil.Popen) -> None:
    if process.poll() is None:
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        with suppress(psutil.TimeoutExpired):  # a process that is stuck in a driver does not die
            process.wait(10)

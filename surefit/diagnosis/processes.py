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
# Variables that a script does not inherit: a launcher's, since each machine tests itself alone, and the TF32
# overrides, since float32 must really be float32.
_WITHHELD = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE|SIZE)|(SLURM|PET)_.*|.*_TF32_.*OVERRIDE")


class Started(NamedTuple):
    process: psutil.Popen
    script: str
    log: Path

    def output(self) -> str:
        return self.log.read_text("utf-8", "replace")


def run(arguments: Sequence[str], folder: Path, env: dict[str, str] | None = None, stop_at: str = "") -> str:
    """Run Python with these arguments, and return its output."""
    with start(arguments, folder, env) as started:
        return finish(started, stop_at)


@contextmanager
def start(
    arguments: Sequence[str], folder: Path, env: dict[str, str] | None = None, cwd: Path | None = None
) -> Iterator[Started]:
    """Start Python with these arguments. The process logs to `folder`, and does not outlive the block."""
    own = {name: value for name, value in os.environ.items() if not _WITHHELD.fullmatch(name)}
    paths = [own["PYTHONPATH"]] if own.get("PYTHONPATH") else []
    paths.append(str(Path(surefit.__file__).parent.parent))  # surefit may be a clone that is not installed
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
    """Wait for the process to end, and return its output. It gets SIGTERM once it has printed `stop_at`.

    With `patient`, the time limit counts from the latest output, up to ten times the limit in all.
    """
    process = started.process
    began = time.time()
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

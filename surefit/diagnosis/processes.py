"""Run a script as a user would, in a process that may fail or hang without harm to this one."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

import surefit
from surefit.base.errors import Failed, TimedOut, cause_of_exit, last_line

TIME_LIMIT = 120  # seconds for each process
# Each machine tests itself, whatever launcher is around it, and float32 must be float32.
_WITHHELD = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE|SIZE)|(SLURM|PET)_.*|.*_TF32_.*OVERRIDE")


def run(
    arguments: Sequence[str],
    folder: Path,
    env: dict[str, str] | None = None,
    stop_at: str = "",
    cwd: Path | None = None,
    patient: bool = False,
) -> str:
    """Python's output for these arguments. With `stop_at`, it gets SIGTERM once it has printed that.

    With `patient`, the time limit counts from its latest output, up to ten times over.
    """
    own = {name: value for name, value in os.environ.items() if not _WITHHELD.fullmatch(name)}
    paths = [*filter(None, [own.get("PYTHONPATH")]), str(Path(surefit.__file__).parent.parent)]  # for a clone
    own |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    log = folder / "log"
    started = time.time()
    expected = 128 + signal.SIGTERM if stop_at else 0

    def output() -> str:
        return log.read_text("utf-8", "replace")

    with open(log, "w") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        process = psutil.Popen(
            [sys.executable, *arguments], cwd=cwd or folder, env=own | (env or {}), **streams
        )
    try:
        while process.poll() is None:
            since = min(log.stat().st_mtime, started + 9 * TIME_LIMIT) if patient else started
            if time.time() > since + TIME_LIMIT:
                raise TimedOut(f"no end within {TIME_LIMIT} s; the last output was: {last_line(output())}")
            if stop_at and stop_at in output():
                stop_at = ""
                process.terminate()
            time.sleep(0.005)
    finally:
        _end(process)
    if process.returncode != expected:
        raise Failed(cause_of_exit(output(), process.returncode, arguments[0]))
    return output()


def _end(process: psutil.Popen) -> None:
    if process.poll() is None:
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        with suppress(psutil.TimeoutExpired):  # a process that is stuck in a driver does not die
            process.wait(10)

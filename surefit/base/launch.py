"""Start one process per rank on this machine, and end them together."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from surefit.base import cluster, console, machine, signals

# The folder in which self-started ranks leave their first error. On one machine they meet there too,
# since a file store opens no port.
MEETING = "SUREFIT_MEETING"
SWEEP = "SUREFIT_SWEEP"  # set by sweep.py, to what it asks of the run; empty if that is to finish as usual


def end_with_launcher() -> None:
    """For a process that we have started: a rank, or a run of sweep.py."""

    def wait() -> None:
        os.read(0, 1)  # returns when the launcher's end of the pipe closes, even after kill -9
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def ensure_ranks(
    nproc_per_node: int | None, tensor_parallel_size: int | None = None, runs_alone: bool = False
) -> None:
    """Return in a process that is a rank. In any other, run the ranks and exit as they do."""
    if MEETING in os.environ:
        end_with_launcher()
        return
    signals.stop_with_launcher()
    cluster.adopt_srun()
    place = cluster.Place()
    if not cluster.is_rank():
        place = cluster.place()
    elif not (started := cluster.local_size()) or nproc_per_node in (None, started):
        return
    elif os.environ["WORLD_SIZE"] != "1":  # on one device or none, deepspeed's lone rank starts the rest
        raise cluster.disagreement(nproc_per_node or 0, started)
    count = cluster.count_ranks(nproc_per_node, tensor_parallel_size, place.machines)
    cluster.check_ranks(count)
    _announce(count, place)
    if count == 1 and place.machines > 1:  # this process will do as that rank
        os.environ.update(place.variables(0, 1))
        return
    if count > 1 or not runs_alone:
        sys.exit(_run_ranks(count, place))


def _announce(count: int, place: cluster.Place) -> None:
    if place.machines > 1:
        console.say(
            f"machine {place.number} of {place.machines} starts {console.counted(count, 'rank')}, "
            f"to meet the others at {os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        )
    elif (nodes := os.environ.get("SLURM_JOB_NUM_NODES", "1")) != "1":
        console.warn(
            f"this run uses 1 of the job's {nodes} machines; for all, start it with srun --ntasks-per-node=1"
        )


def report_error(message: str) -> None:
    """Print an error. Among self-started ranks only the first is kept: the others follow from it."""
    if MEETING not in os.environ:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(5)  # if the first rank has the same error, its launcher ends this one meanwhile
        print(message, file=sys.stderr, flush=True)
        return
    with suppress(FileExistsError), open(Path(os.environ[MEETING], "error"), "x", **_ANY_TEXT) as file:
        file.write(message)


_ANY_TEXT: dict = {"encoding": "utf-8", "errors": "backslashreplace"}


def _run_ranks(count: int, place: cluster.Place) -> int:
    with tempfile.TemporaryDirectory(prefix="surefit-") as meeting:
        env = {"OMP_NUM_THREADS": str(max(1, machine.cores() // count)), **os.environ, MEETING: meeting}
        ranks = [
            subprocess.Popen(
                [sys.executable, *sys.argv],
                env=env | place.variables(rank, count),
                stdin=subprocess.PIPE,
                start_new_session=True,  # so that Ctrl-C reaches each rank once, through us
            )
            for rank in range(count)
        ]
        try:
            return _watch(ranks, Path(meeting, "error"))
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()


def _watch(ranks: list[subprocess.Popen], error: Path) -> int:
    received: list[int] = []

    def forward(number: int, _frame: object) -> None:
        received.append(number)
        for rank in ranks:
            rank.send_signal(number)

    for number in signals.stopping():
        signal.signal(number, forward)
    while True:
        time.sleep(0.05)
        codes = [rank.poll() for rank in ranks]
        for index, code in enumerate(codes):
            if code is not None and code < 0:
                if -code in received:
                    return 128 - code
                hint = "; the system does that when host memory runs out" if code == -signal.SIGKILL else ""
                print(f"error: rank {index} was ended by {signal.Signals(-code).name}{hint}", file=sys.stderr)
                return 1
        if failed := [code for code in codes if code and code < 128]:
            print(error.read_text(**_ANY_TEXT) if error.exists() else "error: a rank failed", file=sys.stderr)
            return failed[0]
        if None not in codes:
            return max(code or 0 for code in codes)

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

# This variable names the folder in which self-started ranks leave their first error.
# On one machine the folder is also their rendezvous, since a file store opens no port.
RENDEZVOUS = "SUREFIT_MEETING"
# sweep.py sets this variable to its request to the run. It is empty if the run is to finish as usual.
SWEEP = "SUREFIT_SWEEP"
_ANY_TEXT: dict = {"encoding": "utf-8", "errors": "backslashreplace"}


def end_with_launcher() -> None:
    """Exit when the parent does. For a process that surefit started: a rank, or a run of sweep.py."""

    def wait() -> None:
        os.read(0, 1)  # returns when the launcher's end of the pipe closes, even after kill -9
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def ensure_ranks(
    nproc_per_node: int | None, tensor_parallel_size: int | None = None, runs_alone: bool = False
) -> None:
    """Return if this process is a rank. Otherwise start the ranks, and exit with their exit code."""
    if RENDEZVOUS in os.environ:
        end_with_launcher()
        return
    signals.stop_with_launcher()
    cluster.adopt_srun()
    if cluster.is_rank():
        started = cluster.local_size()
        if not started or nproc_per_node in (None, started):
            return
        if os.environ["WORLD_SIZE"] != "1":
            raise cluster.disagreement(nproc_per_node or 0, started)
        # With one device or none, deepspeed starts a single rank, which then starts the ranks asked for.
        place = cluster.Place()
    else:
        place = cluster.place()
    count = cluster.count_ranks(nproc_per_node, tensor_parallel_size, place.machines)
    cluster.check_ranks(count)
    _announce(count, place)
    if count == 1 and place.machines > 1:  # this process can be the machine's only rank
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
    if RENDEZVOUS not in os.environ:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(5)  # if local rank 0 has the same error, the launcher ends this rank before it prints
        print(message, file=sys.stderr, flush=True)
        return
    with suppress(FileExistsError), open(Path(os.environ[RENDEZVOUS], "error"), "x", **_ANY_TEXT) as file:
        file.write(message)


def _run_ranks(count: int, place: cluster.Place) -> int:
    with tempfile.TemporaryDirectory(prefix="surefit-") as meeting:
        env = {"OMP_NUM_THREADS": str(max(1, machine.cores() // count)), **os.environ, RENDEZVOUS: meeting}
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
    """Forward signals to the ranks until one fails or all have ended. Returns the run's exit code."""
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
            if code is not None and code < 0:  # a signal ended this rank, and -code is its number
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

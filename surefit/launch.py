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

from surefit import machine, signals
from surefit.errors import UserError
from surefit.options import Options

# The folder in which self-started ranks meet and leave their first error. A file store opens no port.
MEETING = "SUREFIT_MEETING"


def ensure_ranks(opts: Options) -> None:
    """Return in a process that is a rank. In any other, run the ranks and exit as they do."""
    if MEETING in os.environ:
        threading.Thread(target=_end_with_launcher, daemon=True).start()
        return
    signals.stop_with_launcher()
    if "RANK" in os.environ:
        started = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 0)
        if not started or opts.nproc_per_node in (None, started):
            return
        # Where it sees one device or none, the deepspeed launcher starts a lone rank, which starts the rest.
        if os.environ["WORLD_SIZE"] != "1":
            raise UserError(
                f"--nproc_per_node is {opts.nproc_per_node}, but the launcher started {started} ranks here",
                "drop the flag, or give the launcher the same number "
                f"(deepspeed --num_gpus {opts.nproc_per_node})",
                "parallel-layout",
            )
    sys.exit(_run_ranks(opts.nproc_per_node or len(machine.gpus()) or 1))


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


def _end_with_launcher() -> None:
    os.read(0, 1)  # returns when the launcher's end of the pipe closes, even after kill -9
    os._exit(1)


def _run_ranks(count: int) -> int:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory(prefix="surefit-") as meeting:
        env = {"OMP_NUM_THREADS": str(max(1, machine.cores() // count)), **os.environ, MEETING: meeting}
        env |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "MASTER_ADDR": "127.0.0.1"}
        env |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"), str(count))
        ranks = [
            subprocess.Popen(
                [sys.executable, *sys.argv],
                env=env | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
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

"""What asks a run to save and stop: a signal, or the death of the launcher that should have passed one on."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path

import psutil

from surefit.base import console

GRACE, SLOW = 10, 120  # seconds that a user's function may go on after a signal, and before a warning
_LAUNCHERS = {"deepspeed", "ds", "torchrun", "deepspeed.launcher.launch", "torch.distributed.run"}


def stopping() -> list[signal.Signals]:
    """SIGHUP comes when a terminal closes, unless nohup has it ignored. Schedulers warn with SIGUSR1."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, *([] if under_nohup else [signal.SIGHUP])]


class Abandoned(BaseException):
    """A user's function did not return after a signal. This passes the function's own `except Exception`."""


class StopRequest:
    """Notes the first signal, for the loop to act on between steps. A second Ctrl-C does not wait."""

    listening: "StopRequest | None" = None
    has_abandoned = False  # whether a function was cut short, whose threads may never end

    def __init__(self, speaks: bool) -> None:
        self.received, self.speaks = 0, speaks
        self.is_overdue = False  # whether the next signal is to cut the running function short

    def listen(self, cleanup: ExitStack) -> None:
        is_main = threading.current_thread() is threading.main_thread()  # no other thread gets signals
        if not is_main:
            return
        StopRequest.listening, StopRequest.has_abandoned = self, False
        cleanup.callback(setattr, StopRequest, "listening", None)
        for number in stopping():
            cleanup.callback(signal.signal, number, signal.signal(number, self._on_signal))

    def _on_signal(self, number: int, _frame: object) -> None:
        if self.is_overdue:
            StopRequest.has_abandoned = True
            raise Abandoned
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        console.leave_closed_terminal()
        is_repeat, self.received = bool(self.received), self.received or number
        if self.speaks and not is_repeat:
            with suppress(RuntimeError, OSError):  # the signal may have interrupted a print
                again = "another interrupt" if console.IN_NOTEBOOK else "Ctrl-C again"
                print(f"\nstopping after this step; {again} stops without saving", file=sys.stderr)


@contextmanager
def watching(name: str) -> Iterator[None]:
    """Around a user's function, which may hang. It raises `Abandoned` soon after a run is told to stop."""
    request, returned = StopRequest.listening, threading.Event()

    def watch() -> None:
        seconds_since_signal = 0
        for seconds in count(1):
            if returned.wait(1):
                return
            if seconds == SLOW:
                console.warn(f"{name} has not returned for {SLOW} seconds")
            if request and request.received:
                seconds_since_signal += 1
            if request and seconds_since_signal >= GRACE:
                request.is_overdue = True
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        returned.set()
        watcher.join()
        if request:
            request.is_overdue = False


def stop_with_launcher() -> None:
    """DeepSpeed's launcher dies of SIGTERM, and torchrun of SIGUSR1, and both leave their ranks training."""
    launchers = list(takewhile(_is_launcher, psutil.Process().parents()))

    def watch() -> None:
        while all(map(_is_alive, launchers)):
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)

    if launchers:
        threading.Thread(target=watch, daemon=True).start()


def _is_launcher(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any(Path(word).name in _LAUNCHERS for word in process.cmdline()[1:4])  # python -u -m NAME
    return False


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False

"""What asks a run to save and stop: a signal, or the death of the launcher that should have passed one on."""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Any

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
        self.is_in_user_code = False
        self.deadline = math.inf  # for that code to return
        self._earlier_handlers: dict[int, Any] = {}

    def listen(self, cleanup: ExitStack) -> None:
        if threading.current_thread() is not threading.main_thread():  # no other thread gets signals
            return
        StopRequest.listening, StopRequest.has_abandoned = self, False
        handlers = dict.fromkeys(stopping(), self._on_signal) | {signal.SIGPROF: self._on_tick}
        self._earlier_handlers = {number: signal.signal(number, own) for number, own in handlers.items()}
        cleanup.callback(StopRequest.stop_listening)

    @staticmethod
    def stop_listening() -> None:
        if request := StopRequest.listening:
            StopRequest.listening = None
            for number, handler in request._earlier_handlers.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, _frame: object) -> None:
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        console.leave_closed_terminal()
        is_repeat, self.received = bool(self.received), self.received or number
        if self.is_in_user_code and not is_repeat:
            self.start_countdown()
        if self.speaks and not is_repeat:
            with suppress(RuntimeError, OSError):  # the signal may have interrupted a print
                again = "another interrupt" if console.IN_NOTEBOOK else "Ctrl-C again"
                print(f"\nstopping after this step; {again} stops without saving", file=sys.stderr)

    def start_countdown(self) -> None:
        """This timer ticks while the process computes, even if no other thread may run.

        It is not the alarm, which math-verify and many rewards use for time limits of their own.
        """
        self.deadline = time.monotonic() + GRACE
        signal.setitimer(signal.ITIMER_PROF, 1, 1)

    def _on_tick(self, _number: int, _frame: object) -> None:
        if self.is_in_user_code and time.monotonic() > self.deadline:
            StopRequest.has_abandoned = True
            raise Abandoned


# The workers of a reward's process pool must end when their pool tells them to.
os.register_at_fork(after_in_child=StopRequest.stop_listening)


@contextmanager
def watching(name: str) -> Iterator[None]:
    """Around a user's function, which may hang. It raises `Abandoned` soon after a run is told to stop."""
    request, returned = StopRequest.listening, threading.Event()
    if not request:
        yield
        return

    def tick_while_it_waits() -> None:
        for seconds in count(1):
            if returned.wait(1):
                return
            if seconds == SLOW:
                console.warn(f"{name} has not returned for {SLOW} seconds")
            if request.received:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGPROF)

    watcher = threading.Thread(target=tick_while_it_waits, daemon=True)
    watcher.start()
    try:
        request.is_in_user_code = True
        if request.received:
            request.start_countdown()
        yield
    finally:
        request.is_in_user_code = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        returned.set()
        watcher.join()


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

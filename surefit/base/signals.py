"""Notice a request to save and stop: a signal, or the death of a launcher that should have forwarded one."""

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

GRACE = 10  # seconds that a user's function may keep running after a signal
SLOW = 120  # seconds that a user's function may run before a warning is printed
_LAUNCHERS = {"deepspeed", "ds", "torchrun", "deepspeed.launcher.launch", "torch.distributed.run"}


def stopping() -> list[signal.Signals]:
    """The signals that stop a run.

    Schedulers warn with SIGUSR1. SIGHUP comes when a terminal closes, and stays ignored under nohup.
    """
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return numbers


class Abandoned(BaseException):
    """A user's function did not return after a signal. Its own `except Exception` cannot catch this."""


class StopRequest:
    """Records the first signal, for the loop to act on between steps. A second Ctrl-C stops at once."""

    listening: "StopRequest | None" = None
    has_abandoned = False  # whether a user's function was interrupted, since its threads may never end

    def __init__(self, speaks: bool) -> None:
        self.received = 0  # the number of the first signal
        self.speaks = speaks
        self.is_in_user_code = False
        self.deadline = math.inf  # by which the user's code must return
        self._earlier_handlers: dict[int, Any] = {}

    def listen(self, cleanup: ExitStack) -> None:
        if threading.current_thread() is not threading.main_thread():  # no other thread gets signals
            return
        StopRequest.listening = self
        StopRequest.has_abandoned = False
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
        if self.received:
            return
        self.received = number
        if self.is_in_user_code:
            self.start_countdown()
        if self.speaks:
            with suppress(RuntimeError, OSError):  # the signal may have interrupted a print
                again = "another interrupt" if console.IN_NOTEBOOK else "Ctrl-C again"
                print(f"\nstopping after this step; {again} stops without saving", file=sys.stderr)

    def start_countdown(self) -> None:
        """Give the user's function GRACE seconds to return.

        The profiling timer ticks while the process computes, even if no other thread can run. SIGALRM is left
        alone, because math-verify and many reward functions use it for time limits of their own.
        """
        self.deadline = time.monotonic() + GRACE
        signal.setitimer(signal.ITIMER_PROF, 1, 1)

    def _on_tick(self, _number: int, _frame: object) -> None:
        if self.is_in_user_code and time.monotonic() > self.deadline:
            StopRequest.has_abandoned = True
            raise Abandoned


# A reward function may have a process pool. Its workers need the earlier handlers, to end when told to.
os.register_at_fork(after_in_child=StopRequest.stop_listening)


@contextmanager
def watching(name: str) -> Iterator[None]:
    """Wrap a call of a user's function, which may hang. Raises `Abandoned` soon after a signal to stop."""
    request = StopRequest.listening
    if not request:
        yield
        return
    returned = threading.Event()

    def tick_while_it_waits() -> None:
        """The profiling timer stands still while the function sleeps or waits, so this thread ticks too."""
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
    """Stop this rank when its launcher dies.

    SIGTERM kills DeepSpeed's launcher, and SIGUSR1 kills torchrun. Both would leave their ranks training.
    """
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

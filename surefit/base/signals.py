"""What asks a run to save and stop: a signal, or the death of the launcher that should have passed one on."""

import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress
from itertools import takewhile
from pathlib import Path

import psutil

from surefit.base import console

_LAUNCHERS = {"deepspeed", "ds", "torchrun", "deepspeed.launcher.launch", "torch.distributed.run"}


def stopping() -> list[signal.Signals]:
    """SIGHUP comes when a terminal closes, unless nohup has it ignored. Schedulers warn with SIGUSR1."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, *([] if under_nohup else [signal.SIGHUP])]


class StopRequest:
    """Notes the first signal, for the loop to act on between steps. A second Ctrl-C does not wait."""

    def __init__(self, speaks: bool) -> None:
        self.received, self.speaks = 0, speaks

    def listen(self, cleanup: ExitStack) -> None:
        is_main = threading.current_thread() is threading.main_thread()  # no other thread gets signals
        for number in stopping() if is_main else ():
            cleanup.callback(signal.signal, number, signal.signal(number, self._on_signal))

    def _on_signal(self, number: int, _frame: object) -> None:
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        console.leave_closed_terminal()
        is_repeat, self.received = bool(self.received), self.received or number
        if self.speaks and not is_repeat:
            with suppress(RuntimeError, OSError):  # the signal may have interrupted a print
                again = "another interrupt" if console.IN_NOTEBOOK else "Ctrl-C again"
                print(f"\nstopping after this step; {again} stops without saving", file=sys.stderr)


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

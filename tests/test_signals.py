"""Each way of asking a run to stop, sent to the process that a user or a scheduler would send it to."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from running import ROOT, TIME_LIMIT, basics, free_port, metrics, wait_until, with_our_python, words

from surefit.base import storage

pytestmark = pytest.mark.slow


def last_step():
    return Path("out/metrics.jsonl").read_text().count("\n") if Path("out/metrics.jsonl").exists() else 0


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == "zombie"
    return True


@pytest.fixture
def endless(zoo, pairs):
    """Start a run, and give its first process once it trains. On leaving, all must end by themselves."""

    @contextmanager
    def start(*launch, **settings):
        arguments = words(*launch, basics(zoo["gpt2"], pairs), "--max_steps 1000000 --save_strategy no")
        with open("log", "w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = psutil.Popen(arguments, env=with_our_python(), **streams | settings)
        family = [process]
        try:
            wait_until(lambda: last_step() > 1 or process.poll() is not None)
            assert process.poll() is None, Path("log").read_text()
            family += process.children(recursive=True)
            yield process
            wait_until(lambda: all(map(is_gone, family)))
        finally:
            for member in family:
                if not is_gone(member):
                    member.kill()
        (checkpoint,) = Path("out").glob("checkpoint-*")
        assert storage.verify(checkpoint, "state.json")["step"] == max(metrics()), "no step is lost"

    return start


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1, signal.SIGTERM], ids=lambda n: n.name)
def test_self_started_ranks(endless, number):
    with endless("python", ROOT / "train_pp.py", "--nproc_per_node 2") as launcher:
        launcher.send_signal(number)
        assert launcher.wait(TIME_LIMIT) == 128 + number
    assert Path("log").read_text().count("stopped after step") == 1


@pytest.mark.parametrize("script", ["train_single.py", "train_tp.py"])
def test_nohup_trains_on(endless, script):
    with endless("nohup python", ROOT / script) as process:
        for member in [process, *process.children()]:
            member.send_signal(signal.SIGHUP)
        step = last_step()
        wait_until(lambda: last_step() > step + 5 or is_gone(process))
        process.terminate()
        assert process.wait(TIME_LIMIT) == 143


def test_a_terminal_that_closes(endless):
    ours, theirs = pty.openpty()
    own_the_terminal = "import os, sys; os.login_tty(0); os.execv(sys.executable, sys.argv[1:])"
    launch = ("env TERM=xterm python -c", [own_the_terminal, sys.executable], ROOT / "train_single.py")
    with endless(*launch, stdin=theirs) as process:
        os.close(theirs)
        os.close(ours)
        assert process.wait(TIME_LIMIT) == 129


@pytest.mark.parametrize(
    ("launcher", "flags", "number"),
    [
        ("deepspeed --hostfile hostfile --no_ssh_check", "", signal.SIGTERM),
        ("deepspeed", "--nproc_per_node 2", signal.SIGTERM),  # its lone rank starts the others
        ("torchrun --nproc_per_node 2", "", signal.SIGTERM),
        ("torchrun --nproc_per_node 2", "", signal.SIGUSR1),
    ],
    ids=range(4),
)
def test_other_launchers(endless, launcher, flags, number):
    Path("hostfile").write_text("localhost slots=2\n")
    address = f"--master_addr 127.0.0.1 --master_port {free_port()}"
    with endless(launcher, address, ROOT / "train_deepspeed.py", flags) as process:
        process.send_signal(number)
    assert "steps of 16 sequences" in Path("log").read_text()

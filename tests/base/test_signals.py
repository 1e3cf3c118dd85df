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
from running import ROOT, TIME_LIMIT, Started, basics, free_port, metrics, wait_until, with_our_python, words

from surefit.base import storage

pytestmark = pytest.mark.slow
UNSET = {"GLOO_SOCKET_IFNAME": ""}  # as users have it
ENDLESS = "--max_steps 1000000 --save_strategy no"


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
        arguments = words(*launch, basics(zoo["gpt2"], pairs), ENDLESS)
        with open("log", "w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = psutil.Popen(arguments, env=with_our_python() | UNSET, **streams | settings)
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
        assert_no_step_is_lost()

    return start


def assert_no_step_is_lost():
    (checkpoint,) = Path("out").glob("checkpoint-*")
    assert storage.verify(checkpoint, "state.json")["step"] == max(metrics())


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1, signal.SIGTERM], ids=lambda n: n.name)
def test_self_started_ranks(zoo, pairs, number):
    launcher = Started("train_pp.py", basics(zoo["gpt2"], pairs), ENDLESS, "--nproc_per_node 2", ranks=0)
    wait_until(lambda: last_step() > 1)
    launcher.signal(number)
    assert launcher.wait().expect(128 + number).text.count("stopped after step") == 1
    assert_no_step_is_lost()


def as_nohup_does():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


@pytest.mark.parametrize("script", ["train_single.py", "train_tp.py"])
def test_nohup_trains_on(zoo, pairs, script):
    started = Started(script, basics(zoo["gpt2"], pairs), ENDLESS, ranks=0, prelude=as_nohup_does)
    wait_until(lambda: last_step() > 1)
    started.signal(signal.SIGHUP)
    for rank in started.children():
        rank.send_signal(signal.SIGHUP)
    step = last_step()
    wait_until(lambda: last_step() > step + 5 or not started.processes[0].is_alive())
    started.signal(signal.SIGTERM)
    started.wait().expect(143)
    assert_no_step_is_lost()


def test_a_terminal_that_closes(endless):
    ours, theirs = pty.openpty()
    own_the_terminal = "import os, sys; os.login_tty(0); os.execv(sys.executable, sys.argv[1:])"
    launch = ("env TERM=xterm python -c", [own_the_terminal, sys.executable], ROOT / "train_single.py")
    with endless(*launch, stdin=theirs) as process:
        os.close(theirs)
        os.close(ours)
        assert process.wait(TIME_LIMIT) == 129


@pytest.mark.parametrize(
    ("launcher", "script", "number"),
    [
        ("deepspeed --hostfile hostfile --no_ssh_check", "train_deepspeed.py", signal.SIGTERM),
        (
            "deepspeed",
            "train_deepspeed.py --nproc_per_node=2",
            signal.SIGTERM,
        ),  # its lone rank starts the rest
        ("torchrun --nproc_per_node 2", "train_pp.py", signal.SIGUSR1),  # of which it dies
    ],
    ids=range(3),
)
def test_other_launchers(endless, launcher, script, number):
    Path("hostfile").write_text("localhost slots=2\n")
    address = f"--master_addr 127.0.0.1 --master_port {free_port()}"
    script, *flags = script.split()
    with endless(launcher, address, ROOT / script, flags) as process:
        assert sum(str(ROOT / script) in child.cmdline() for child in process.children(recursive=True)) >= 2
        ranks = process.children(recursive=True)
        listening = {c.laddr.ip for rank in ranks for c in rank.net_connections() if c.status == "LISTEN"}
        assert listening == {"127.0.0.1"}
        process.send_signal(number)
    assert ("steps of 16 sequences" if "deepspeed" in script else "steps of 8") in Path("log").read_text()

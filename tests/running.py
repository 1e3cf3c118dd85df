"""Run the real scripts in real processes, and read what they leave behind.

Importing torch and transformers takes longer than training a tiny model, so most tests fork their
processes from a server that has done it once. `command` starts from nothing, as a user would.
"""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import forks
import psutil
import torch

from surefit import layouts
from surefit.base.flags import read_flags
from surefit.diagnosis.reference import (  # noqa: F401
    FIVE_STEPS,
    FLOAT32,
    SIXTEEN_BIT,
    assert_same_outcome,
    assert_same_weights,
    load,
    metrics,
    outcome_of,
)
from surefit.job import Job
from surefit.options import Options, make_options
from surefit.output.monitor import Monitor

ROOT = Path(__file__).parent.parent
LAYOUTS = {layout.script: layout for layout in layouts.ALL}
SCRIPTS = tuple(LAYOUTS)
TIME_LIMIT = int(os.environ.get("SUREFIT_TEST_SECONDS", 300))
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["forks"])


def words(*arguments):
    """Strings are split at spaces; paths and the items of lists stay whole."""
    split = (
        each.split() if isinstance(each, str) else each if isinstance(each, list) else [each]
        for each in arguments
    )
    return [str(word) for part in split for word in part]


def basics(model, data, output="out"):
    return words(
        "--model_name_or_path", Path(model), "--train_file", Path(data), "--output_dir", Path(output)
    )


def batch(size, accumulation=1):
    return f"--per_device_train_batch_size {size} --gradient_accumulation_steps {accumulation}"


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str

    @property
    def text(self):
        return self.stdout + self.stderr

    def expect(self, code, *parts):
        assert self.code == code, self.text
        assert "Traceback" not in self.text, self.text
        for part in parts:
            assert part in self.text, self.text
        return self


def _child(script, argv, env, folder, logs, prelude, plots):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(f"{logs}/{name}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    # As a launcher's pipe would, this one stays open while the rank lives.
    os.dup2(os.open(f"{logs}/stdin", os.O_RDONLY) if os.path.exists(f"{logs}/stdin") else os.pipe()[0], 0)
    if not plots:  # drawing takes a fifth of a tiny run's time
        Monitor.plot = lambda _: None
    if not torch.cuda.is_available():
        forks.fork_own_scripts()
    if prelude:
        prelude()
    forks.run_script([script, *argv])


class Started:
    """A script, running. `prelude` is called first in each process, to plant a fault or watch something.

    With `ranks=0` it starts as a user starts it, and then starts its own ranks.
    """

    def __init__(self, script, *arguments, ranks=None, prelude=None, stdin=None, env=None, plots=False):
        self._temporary = tempfile.TemporaryDirectory()
        self.logs = Path(self._temporary.name)
        if stdin is not None:
            (self.logs / "stdin").write_text(stdin, encoding="utf-8")
        if ranks is None:
            ranks = int(script in ("train_tp.py", "train_pp.py", "train_deepspeed.py"))
        together = {
            "SUREFIT_MEETING": str(self.logs),
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
        }
        envs = [together | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)] or [{}]
        # A fork cannot use CUDA once its parent has, and importing DeepSpeed does.
        context = multiprocessing.get_context("spawn") if torch.cuda.is_available() else _FORKS
        self.processes = [
            context.Process(
                target=_child,
                args=(
                    str(ROOT / script),
                    words(*arguments),
                    os.environ | own | (env or {}),
                    os.getcwd(),
                    self.logs,
                    prelude,
                    plots,
                ),
            )
            for own in envs
        ]
        for process in self.processes:
            process.start()

    def output(self):
        return path.read_text("utf-8", "replace") if (path := self.logs / "stdout").exists() else ""

    def children(self):
        return psutil.Process(self.processes[0].pid).children()

    def signal(self, number):
        for process in self.processes:
            if process.is_alive():
                os.kill(process.pid, number)

    def wait(self):
        deadline = time.monotonic() + TIME_LIMIT
        while any(process.is_alive() for process in self.processes) and time.monotonic() < deadline:
            if any(process.exitcode for process in self.processes):
                deadline = min(deadline, time.monotonic() + 5)
            time.sleep(0.02)
        codes = [process.exitcode for process in self.processes]
        self.signal(signal.SIGKILL)
        out, err, error = (
            path.read_text("utf-8") if path.exists() else ""
            for path in map(self.logs.joinpath, ("stdout", "stderr", "error"))
        )
        assert None not in codes or any(codes), f"time limit\n{out}{err}"
        return Result(next(filter(None, codes), 0), out, err + error)


def run(script, *arguments, **settings):
    return Started(script, *arguments, **settings).wait()


def train(*arguments, script="train_single.py", **settings):
    return run(script, *arguments, **settings).expect(0)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def with_our_python(env=None):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path} | (env or {})


def command(*arguments, env=None, timeout=TIME_LIMIT, **settings):
    env = with_our_python(env)
    done = subprocess.run(
        words(*arguments), env=env, capture_output=True, encoding="utf-8", timeout=timeout, **settings
    )
    return Result(done.returncode, done.stdout, done.stderr)


def wait_until(condition):
    deadline = time.monotonic() + TIME_LIMIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def options(*arguments, script="train_single.py"):
    return make_options(Options, read_flags(Options, words(*arguments), script, ""), layout=LAYOUTS[script])


def make_job(*arguments, script="train_single.py", devices=1):
    job = Job(options(*arguments, script=script), devices=devices)
    job.load_data()
    return job


def task_job(script, *arguments, devices=1):
    """For a script with a task, which is given as its module."""
    given = read_flags(script.ScriptOptions, words(*arguments), script.__name__, "")
    job = Job(make_options(script.ScriptOptions, given), devices=devices)
    job.load_data()
    return job


@torch.no_grad()
def assert_same_training(actual, expected, tolerance=FLOAT32, adafactor=False):
    if not adafactor:
        assert_same_outcome(actual, expected, tolerance)
        return
    # A key bias has no true gradient, and Adafactor scales its rounding noise up to full steps.
    # That noise also enters the clipping of the bias it is fused with, so the logits vouch for both.
    assert_same_outcome(actual, expected, replace(tolerance, weights=None))
    wanted = expected.model.state_dict()
    for name, tensor in actual.model.state_dict().items():
        if not name.endswith(("query_key_value.bias", "c_attn.bias")):
            assert (tensor - wanted[name]).abs().max() <= tolerance.weights, name
    logits = [each.model.eval()(torch.arange(1, 60)[None]).logits for each in (actual, expected)]
    assert (logits[0] - logits[1]).abs().max() <= tolerance.weights


def assert_same_run(actual, expected, loss=FLOAT32.loss, adafactor=False):
    assert_same_training(outcome_of(actual), outcome_of(expected), replace(FLOAT32, loss=loss), adafactor)
    assert metrics(actual, "tokens") == metrics(expected, "tokens")


def assert_close_in_sixteen_bits(actual, expected):
    assert metrics(actual) != metrics(expected), "the arithmetic must really differ"
    assert_same_outcome(outcome_of(actual), outcome_of(expected), SIXTEEN_BIT)

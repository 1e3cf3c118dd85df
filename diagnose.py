"""Stop a doomed run before it starts, and explain a model that came out wrong.

    python diagnose.py                            what this machine has, and which scripts it can run
    python diagnose.py [train_X.py] FLAGS         a training command, checked with the trainer's own code
    python diagnose.py FLAGS --gpu t4 --gpus 2    the commands that suit those cards, and their hours
    python diagnose.py MODEL [--base_model B] [--train_file F]    what is wrong with a trained model
    python diagnose.py --self_test [SCRIPT]       check on this machine that the scripts match transformers

If you name a script, it is also rehearsed: run from start to end on a small copy of the model.
diagnose.py changes nothing in --output_dir. The exit code is 1 if it finds an error.
"""

import math
import sys
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import NamedTuple

from surefit import cli, pasted
from surefit.base import cluster, console
from surefit.base.errors import Finding, Skip, UsageError, UserError
from surefit.base.flags import flag, read_flags
from surefit.diagnosis.options import ModelFlags
from surefit.options import Options, refuse_revision_of_folder
from surefit.planning.cards import Card, named


@dataclass(frozen=True)
class Flags(Options):
    json: bool = flag(False, "Diagnosis", "print one JSON object and nothing else")
    gpu_memory: float | None = flag(
        None, "Diagnosis", "plan for cards of this many GiB", low=1e-6, high=10**6
    )
    self_test: bool = flag(
        False, "Diagnosis", "run the scripts on tiny models, and compare with transformers"
    )
    rehearse: bool = flag(
        False, "Diagnosis", "run the script on a tiny twin (default: if it is named, unless planning)"
    )
    gpu: str | None = flag(None, "Diagnosis", "plan for this card, such as t4, rtx4090, a100-80gb or h100")
    gpus: int | None = flag(None, "Diagnosis", "and for this many of them", low=1, high=64)


class Cards(NamedTuple):
    """The GPUs to plan for. If no card is named, the plan is for this machine's GPUs."""

    card: Card | None
    gpus: int | None


class Request(NamedTuple):
    """What the command line asks for. With none of the last four, it is a report on this machine."""

    as_json: bool = False
    gpu_memory: float | None = None
    rehearse: bool = False
    cards: Cards | None = None
    opts: Options | None = None  # a training run to check
    trained: ModelFlags | None = None  # a trained model to examine
    self_test: pasted.Command | None = None  # it may name one script, and a number of ranks
    broken: Finding | None = None  # the error of a script that cannot even say which flags it takes


def read_model_flags(words: list[str]) -> ModelFlags:
    """`words` start with the model."""
    about = "Examine a trained model: python diagnose.py MODEL [--base_model B] [--train_file F]"
    flags = ModelFlags(**read_flags(ModelFlags, ["--model_name_or_path", *words], "diagnose.py MODEL", about))
    refuse_revision_of_folder(flags.model_name_or_path, flags.model_revision)
    if flags.names_data:
        flags.data()  # refuses data flags that contradict each other
    return flags


def read_request(argv: list[str]) -> Request:
    """Read the command line, which may be a training command as it was pasted, launcher and all."""
    try:
        command = pasted.read(argv, {"json": 0, "self_test": 0, "rehearse": 0, "gpu_memory": 1, "gpu": 1})
    except UserError as error:
        if error.check != "rehearsal":
            raise
        return Request("--json" in argv, broken=error.finding())
    words = [word for word in argv if word != "--json"]
    if not command.source and words and not words[0].startswith("-"):
        if "--json" in argv:
            words.append("--json")
        trained = read_model_flags(words)
        return Request(trained.json, trained=trained)
    own = command.declared_options
    flags = Flags if own is Options else make_dataclass("Flags", [], bases=(own, Flags), frozen=True)
    notes: list[str] = []
    given = read_flags(flags, command.flags, "diagnose.py", __doc__ or "", notes)
    as_json = given.pop("json", False)
    if given.pop("self_test", False):
        command.ranks = given.pop("nproc_per_node", command.ranks)
        if given:
            message = f"--self_test brings its own model and data, and takes no --{min(given)}"
            raise UsageError(message, "drop it")
        return Request(as_json, self_test=command)
    names_a_run = bool(given or command.source)
    card = given.pop("gpu", None)
    count = given.pop("gpus", None)
    gpu_memory = given.pop("gpu_memory", None)
    rehearse = given.pop("rehearse", bool(command.source) and not (card or gpu_memory))
    if card and gpu_memory:
        raise UsageError("--gpu and --gpu_memory exclude each other", "drop one of them")
    if card and command.layout.starts_ranks and not (command.ranks or command.gpus):
        given.setdefault("nproc_per_node", count or 1)
    opts = command.options(given, notes) if names_a_run else None
    if opts and card and (opts.layout.on_jax or (opts.nproc_per_node or 1) > (count or math.inf)):
        raise UsageError(
            f"this command cannot run on --gpus {count or 1} of the {card}", "drop its script and ranks"
        )
    cards = Cards(named(card) if card else None, count or (opts.nproc_per_node if opts else None))
    return Request(as_json, gpu_memory, rehearse, cards, opts)


if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    cli.set_up()
    with cli.messages():
        command_line = read_request(sys.argv[1:])
        cli.require_libraries("diagnose.py")

import inspect
import json
import tempfile
import time
from contextlib import redirect_stdout, suppress

import torch
from transformers.utils.logging import disable_progress_bar

from surefit import checks, forward, from_python, models
from surefit.architectures import lora
from surefit.checks import probe
from surefit.checks.findings import Report, skipped
from surefit.checks.model import can_probe
from surefit.data.batches import MicroBatch
from surefit.diagnosis import postmortem, rehearsal, report, self_test
from surefit.diagnosis.report import Diagnosis
from surefit.diagnosis.self_test import Bench
from surefit.job import Job
from surefit.planning import devices, planner, sizing, speed


def count_devices(opts: Options, planning: bool) -> int:
    if opts.layout.on_jax:
        from surefit.tpu.devices import device_count

        return 8 if planning else device_count()  # a plan is for one TPU VM
    if not opts.layout.starts_ranks:
        return 1
    return opts.machines * cluster.count_ranks(opts.nproc_per_node, opts.tensor_parallel_size, opts.machines)


def diagnose(
    opts: Options, gpu_memory: float | None = None, rehearse: bool = False, cards: Cards | None = None
) -> Diagnosis:
    result = Diagnosis()
    card, count = cards or (None, None)
    if not opts.given:  # the options were built in Python, and not read from a command line
        opts = from_python.as_flags(opts, inspect.getfile(type(opts)))
    try:
        cli.require_features(opts)
        job = Job(opts, devices=count_devices(opts, planning=gpu_memory is not None))
    except UserError as error:
        result.report.add(Report([error.finding()]))
        unrun = {check.id for check in checks.GENERAL} | {"deepspeed-config", "rehearsal"}
        unrun -= {error.check}
        result.report.add(skipped(unrun, "the run could not be set up"))
        return result
    checks.require_known_ids(job)
    job.card = card
    job.gpu_memory = card.gib if card else gpu_memory
    try:
        job.load_data()
        sizing.fit_block_size(job)
        result.job = job
    except UsageError:
        raise
    except UserError as error:
        result.report.add(Report([error.finding()]))

    if result.job and cards and not gpu_memory:
        result.plan(card, count)
        job = result.job
    result.report.add(checks.before_loading(job, without=result.answered))
    with suppress(Skip, UserError):  # the `memory` check has said why
        result.capacity = devices.capacity(job)
        job.sizing = sizing.choose(job)
        result.estimate = planner.estimate(job, result.capacity.accelerator)
        result.hours = speed.hours_here(job)
    try:
        run_model(job, result)
    except Skip as reason:
        result.report.add(skipped(checks.probes_for(job), str(reason)))
    except UserError as error:
        result.report.add(Report([error.finding()]))
    if rehearse:
        # These errors do not block a rehearsal, which needs neither the real weights nor the room for them.
        spared = {
            "memory",
            "host-memory",
            "disk-space",
            "output-dir",
            "missing-weights",
            "tokenizer-mismatch",
        }
        blocking = [finding.id for finding in result.report.errors if finding.id not in spared]
        if blocking:
            result.report.add(skipped(["rehearsal"], f"{blocking[0]} must be mended first"))
        else:
            result.report.add(checks.run([rehearsal.rehearse], job, job))
    return result


@torch.no_grad()
def run_model(job: Job, result: Diagnosis) -> None:
    """Run the checks that need the loaded model. They use the CPU, to leave the GPUs to other jobs."""
    blocking = {
        "missing-weights",
        "quantized-model",
        "architecture",
        "vocab-mismatch",
        "context-length",
        "setup",
    }
    if failed := [finding.id for finding in result.report.errors if finding.id in blocking]:
        raise Skip(f"the model cannot run until {failed[0]} is mended")
    if reason := probe.why_not_runnable(job):
        raise Skip(reason)
    if not job.opts.model_name_or_path:
        raise Skip("the weights start random")
    if not can_probe(job):
        raise Skip("the model is too large to run here, or not here yet; the trainer judges its first loss")
    device = torch.device("cpu")
    job.follow_weight_files()
    model = models.load_whole(job, device)
    if job.opts.adapter:
        lora.add_adapter(model, job.opts)
    models.choose_path(model.eval(), job, device)

    def summed_loss(micro: MicroBatch) -> float:
        with models.autocast(job, device):
            return forward.summed_loss(model, forward.to_device(micro, device)).item()

    loaded = probe.Probe(job, summed_loss, model)
    probe.require_forward(loaded)
    if not job.opts.writes_its_answers:
        batch, count = probe.first_sequences(job)
        result.first_loss = summed_loss(batch) / batch.step_targets, count
    result.report.add(checks.after_loading(loaded))


def run_self_test(command: pasted.Command) -> Diagnosis:
    """Run every case, whatever becomes of the others, and show a line for each as it ends."""
    cluster.check_ranks(command.ranks or 1)
    started = time.monotonic()
    result = report.of_machine()
    for name, text in result.machine.items():
        if not name.startswith(("train_", "try")):  # the cases show for themselves which scripts run
            console.say(f"{name:<20}{text}")
    console.show_findings(result.report.findings)
    console.say("\nEach run trains a tiny model, and is compared with plain transformers on the CPU.")
    disable_progress_bar()
    colours = {"passed": "green", "failed": "bold red", "skipped": "dim"}
    if command.source:
        paths = {command.layout: Path(command.source.path)}
        tasks = [command] if command.declared_options().task else []
    else:
        paths = {}
        tasks = pasted.task_scripts()
    with tempfile.TemporaryDirectory(prefix="surefit-self-test-") as folder:
        bench = Bench(Path(folder), paths, command.ranks, tasks)
        listed = list(self_test.cases(bench))
        width = max(len(name) for name, _ in listed) + 2
        for case in listed:
            test = bench.attempt(*case)
            result.tests.append(test)
            console.say(f"{test['status']:<9}", colours[test["status"]], end="")
            console.say(f"{test['name']:<{width}}{test['detail']}")
    statuses = [test["status"] for test in result.tests]
    summary = ", ".join(f"{statuses.count(status)} {status}" for status in colours)
    console.say(f"{summary} in {time.monotonic() - started:.0f} s", "bold")
    return result


def main(request: Request) -> int:
    result: Diagnosis | postmortem.Postmortem
    is_live = request.self_test and not request.as_json  # the self-test shows each line as it goes
    with redirect_stdout(sys.stdout if is_live else sys.stderr):  # keep libraries' prints out of the report
        if request.opts:
            result = diagnose(request.opts, request.gpu_memory, request.rehearse, request.cards)
        elif request.trained:
            result = postmortem.examine(request.trained)
        elif request.self_test:
            result = run_self_test(request.self_test)
        elif request.broken:
            result = Diagnosis(Report([request.broken]))
        else:
            result = report.of_machine()
    if request.as_json:
        print(json.dumps(result.as_json(), default=float))
    elif not is_live:
        result.show()
    return int(result.has_failed)


if __name__ == "__main__":
    with cli.messages():
        sys.exit(main(command_line))

"""Stop a doomed run before it starts.

    python diagnose.py                       what this machine has, and which scripts it can run
    python diagnose.py [train_X.py] FLAGS    a training command, checked with the trainer's own code

It changes nothing in --output_dir. The exit code is 1 if it finds an error.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

from surefit import cli
from surefit.commands import installed_name
from surefit.flags import flag, read_flags
from surefit.options import SCRIPTS, SINGLE, Options, make_options


@dataclass(frozen=True)
class Flags(Options):
    json: bool = flag(False, "Diagnosis", "print one JSON object and nothing else")
    gpu_memory: float | None = flag(None, "Diagnosis", "plan for cards of this many GiB", low=1e-6)


def script_of(word: str) -> str | None:
    """Which trainer this is: by its name, as an installed command, or as a user's copy of it."""
    path = Path(word)
    for script in SCRIPTS:
        if path.name in (script, installed_name(script)):
            return script
    source = path.read_bytes() if path.suffix == ".py" and path.is_file() else b""
    return next((script for script in SCRIPTS if f'cli.start("{script}"'.encode() in source), None)


def read_command(argv: list[str]) -> tuple[Options | None, bool, float | None]:
    """Take a training command as it is, launcher and all."""
    found = ((index, script) for index, word in enumerate(argv) if (script := script_of(word)))
    at, script = next(found, (None, SINGLE))
    if at is not None:
        before = [word.replace("--num_gpus", "--nproc_per_node") for word in argv[:at]]
        launchers = ("python", "torchrun", "deepspeed", "--standalone")
        argv = [word for word in before if not Path(word).name.startswith(launchers)] + argv[at + 1 :]
    given = read_flags(Flags, argv, "diagnose.py", __doc__ or "")
    as_json, gpu_memory = given.pop("json", False), given.pop("gpu_memory", None)
    return make_options(script, given) if given or at is not None or gpu_memory else None, as_json, gpu_memory


if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    cli.set_up()
    with cli.messages():
        command_line = read_command(sys.argv[1:])

import json
from contextlib import redirect_stdout, suppress

import torch

from surefit import checks, diagnosis, forward, machine, models, planner
from surefit.checks import hardware, probe
from surefit.checks.model import can_probe
from surefit.data.batches import MicroBatch
from surefit.diagnosis import Diagnosis
from surefit.errors import Skip, UsageError, UserError
from surefit.job import Job
from surefit.options import CHECK_IDS, TPU


def count_devices(opts: Options, planning: bool) -> int:
    if opts.script == TPU:
        from surefit.tpu.devices import device_count

        return 8 if planning else device_count()  # a plan is for one TPU VM
    if opts.script == SINGLE:
        return 1
    return opts.nproc_per_node or len(machine.gpus()) or opts.tensor_parallel_size or 1


def diagnose(opts: Options, gpu_memory: float | None) -> Diagnosis:
    result = Diagnosis()
    try:
        cli.require_libraries(opts.script)
        job = Job(opts, devices=count_devices(opts, planning=gpu_memory is not None))
    except UserError as error:
        result.report.add(checks.Report([error.finding()]))
        result.report.add(checks.skipped(set(CHECK_IDS) - {error.check}, "the run could not be set up"))
        return result
    job.gpu_memory = gpu_memory
    try:
        job.load_data()
        result.job = job
    except UsageError:
        raise
    except UserError as error:
        result.report.add(checks.Report([error.finding()]))

    result.report.add(checks.before_loading(job))
    with suppress(Skip, UserError):  # the `memory` check has said why
        result.capacity = hardware.capacity(job)
        result.estimate = planner.estimate(job, result.capacity.accelerator)
    try:
        run_model(job, result)
    except Skip as reason:
        result.report.add(checks.skipped(checks.probes_for(job), str(reason)))
    except UserError as error:
        result.report.add(checks.Report([error.finding()]))
    return result


@torch.no_grad()
def run_model(job: Job, result: Diagnosis) -> None:
    """On the CPU, which leaves the GPUs to whoever is using them."""
    blocking = {"missing-weights", "vocab-mismatch", "context-length", "setup"}
    if failed := [f.id for f in result.report.findings if f.id in blocking and f.severity == "error"]:
        raise Skip(f"the model cannot run until {failed[0]} is mended")
    if reason := probe.why_not_runnable(job):
        raise Skip(reason)
    if not job.opts.model_name_or_path:
        raise Skip("the weights start random")
    if not can_probe(job):
        raise Skip("the model is too large to run here; the trainer judges its first loss before any update")
    device = torch.device("cpu")
    model = models.load_whole(job, device).eval()
    models.choose_path(model, job, device)

    def summed_loss(micro: MicroBatch) -> float:
        with models.autocast(job, device):
            return forward.summed_loss(model, forward.to_device(micro, device)).item()

    batch, count = probe.first_sequences(job)
    result.first_loss = summed_loss(batch) / batch.step_targets, count
    result.report.add(checks.after_loading(probe.Probe(job, summed_loss, model)))


def main(opts: Options | None, as_json: bool, gpu_memory: float | None) -> int:
    with redirect_stdout(sys.stderr):  # libraries print too
        result = diagnose(opts, gpu_memory) if opts else diagnosis.of_machine()
    if as_json:
        print(json.dumps(result.as_json(), default=float))
    else:
        result.show()
    return int(any(finding.severity == "error" for finding in result.report.findings))


if __name__ == "__main__":
    with cli.messages():
        sys.exit(main(*command_line))

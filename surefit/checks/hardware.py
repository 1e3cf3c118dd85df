"""Check that this machine's GPUs, memory and disk can carry the run."""

import os
import re
import shutil
from collections.abc import Iterator

import psutil
import torch

from surefit.base import cluster, machine
from surefit.base.console import gib
from surefit.base.errors import Finding, Skip
from surefit.checks.findings import check, error, warning
from surefit.job import Job
from surefit.planning import planner, plans
from surefit.planning.devices import capacity, local_ranks, on_gpus, own_gpus
from surefit.record import checkpoints


@check("precision-unsupported")
def precision_unsupported(job: Job) -> Iterator[Finding]:
    opts = job.opts
    gpus = own_gpus(job)
    old = [gpu for gpu in gpus if not gpu.bf16]
    if opts.arithmetic == "bfloat16" and old:
        name = "bf16" if opts.bf16 else "low_memory"
        message = f"GPU {old[0].index} ({old[0].name}) has no bfloat16, which --{name} needs"
        yield error(message, f"use --fp16 in place of --{name}, with --lora_rank if memory is short")
    if job.card and not job.card.bf16 and (opts.arithmetic == "bfloat16" or opts.tf32):
        message = f"the {job.card.name} has neither bfloat16 nor TF32"
        asked = " and ".join(f"--{name}" for name in ("bf16", "low_memory", "tf32") if getattr(opts, name))
        yield error(message, f"use --fp16 in place of {asked}, with --lora_rank if memory is short")
    if opts.tf32 and not job.gpu_memory and not (gpus and all(gpu.tf32 for gpu in gpus)):
        lacking = next((f"GPU {gpu.index} ({gpu.name})" for gpu in gpus if not gpu.tf32), "this machine")
        message = f"{lacking} has no TF32, which came with NVIDIA's A100 and RTX 30 cards"
        yield error(message, "drop --tf32")


def has_kernels(gpu: machine.Gpu) -> bool:
    """Whether torch was built for this GPU. `torch.cuda.is_available()` does not say."""
    built = torch.cuda.get_arch_list()
    if gpu.amd_target:
        return not built or any(
            name.partition(":")[0] == gpu.amd_target or "generic" in name for name in built
        )
    for kind, major, minor, suffix in re.findall(r"(sm|compute)_(\d+)(\d)([af]?)", " ".join(built)):
        target = (int(major), int(minor))
        # Machine code runs on later cards of its own generation, and PTX ("compute") on any later card.
        # A target with the suffix "a" runs only on exactly that card.
        is_compatible = target[0] == gpu.capability[0] or (kind == "compute" and not suffix)
        if target == gpu.capability or (target < gpu.capability and is_compatible and suffix != "a"):
            return True
    return not built


def _no_kernels(gpu: machine.Gpu) -> Finding:
    target = gpu.amd_target or "sm_{}{}".format(*gpu.capability)
    message = (
        f"torch {torch.__version__} has no kernels for GPU {gpu.index} ({gpu.name}, {target}), "
        f"only for {' '.join(torch.cuda.get_arch_list())}"
    )
    if gpu.amd_target:
        return error(message, f"install a ROCm build of torch that lists {target}")
    # The CUDA 12.6 builds reach from sm_50 to sm_90, and those for CUDA 13 from sm_75 on.
    build = "cu126" if gpu.capability <= (9, 0) else "cu130"
    fix = f"pip install torch==2.13.0+{build} --index-url https://download.pytorch.org/whl/{build}"
    return error(message, fix)


def _slow_float32(job: Job) -> Iterator[Finding]:
    opts = job.opts
    gpus = own_gpus(job)
    is_chosen = opts.arithmetic != "float32" or {"bf16", "tf32"} & opts.given
    if gpus and torch.cuda.is_available() and all(gpu.bf16 for gpu in gpus) and not is_chosen:
        message = (
            f"this run computes in float32, which leaves the tensor cores of the {gpus[0].name} idle: "
            "by the data sheets, matrix multiplications are 2 (GeForce) to 16 (A100) times slower than in "
            "bfloat16, and activations take up to twice the memory"
        )
        fix = "add --bf16, or --tf32 for a model that needs more digits; --bf16 false keeps float32"
        yield warning(message, fix)


def gpu_findings(gpus: list[machine.Gpu]) -> Iterator[Finding]:
    if gpus and not torch.cuda.is_available():
        cause = "is a CPU build" if torch.version.cuda is None else "cannot use its driver"
        message = f"this machine has a {gpus[0].name}, but torch {torch.__version__} {cause}"
        fix = "install a CUDA build of torch that suits the driver; to use the CPU, set CUDA_VISIBLE_DEVICES="
        yield error(message, fix)
    elif unsupported := [gpu for gpu in gpus if not has_kernels(gpu)]:
        yield _no_kernels(unsupported[0])
    parent = psutil.Process().parent()  # the first process of a container has none
    siblings = parent.children() if parent and "RANK" in os.environ else []
    ours = {os.getpid(), *(process.pid for process in siblings)}
    for gpu in gpus:
        others = {pid: size for pid, size in gpu.holders.items() if pid not in ours}
        # In a container, the processes that hold memory may be hidden. This process's own CUDA context then
        # counts as held too, but takes well under a tenth of the GPU.
        held = sum(others.values()) if gpu.holders else gpu.used
        if held > 0.1 * gpu.total:
            who = ", ".join(map(machine.process_name, others)) or "a process that is hidden from here"
            holds = "hold" if len(others) > 1 else "holds"
            message = f"{who} {holds} {gib(held)} of the {gib(gpu.total)} of GPU {gpu.index}"
            yield warning(message, "end it, or pick other cards with CUDA_VISIBLE_DEVICES")


def tpu_findings() -> list[Finding]:
    """These are only warnings, because a run that needs the TPU is refused earlier, before JAX starts."""
    return [warning(held, machine.ONE_PROCESS_PER_TPU) for held in machine.tpu_holders()]


@check("device")
def device(job: Job) -> Iterator[Finding]:
    yield from gpu_findings(own_gpus(job))
    yield from _slow_float32(job)


@check("parallel-layout")
def layout(job: Job) -> Iterator[Finding]:
    """Each layout has its own checks, whose findings have their own ids."""
    yield from job.rules.check(job)
    yield from job.rules.check_machine(job)
    # Running ranks have already found their GPUs, and a plan is for other machines than this one.
    if job.opts.layout.starts_ranks and job.gpu_memory is None and not cluster.is_rank():
        cluster.check_ranks(job.devices // job.opts.machines)


@check("memory")
def memory(job: Job) -> Iterator[Finding]:
    room = capacity(job)
    peak = planner.estimate(job, room.accelerator).peak
    if peak > room.size - room.reserve:
        tell = error if peak > room.size else warning
        verdict = "does not fit" if peak > room.size else f"leaves less than {gib(room.reserve)} of"
        message = f"an estimated peak of {gib(peak)} {verdict} the {gib(room.size)} of {room.name}"
        yield tell(f"{message}; {planner.largest_part(job, room.accelerator)}", plans.fix(job))


@check("host-memory")
def host_memory(job: Job) -> Iterator[Finding]:
    needed = job.rules.host_bytes(job, on_gpus(job)) * local_ranks(job)
    available = machine.host_memory()
    if needed > 0.85 * available:
        # With --gpu_memory the plan is for another machine, whose host memory is not known.
        tell = error if needed > available and not job.gpu_memory else warning
        message = f"this run keeps an estimated {gib(needed)} on the host, which has {gib(available)}"
        try:
            fix = plans.fix(job)
        except Skip:  # a model that cannot be traced has no plans
            fix = "use a config without offload, more machines, or --lora_rank 16"
        yield tell(message, f"in a container, raise its limit; or {fix}")


@check("disk-space")
def disk_space(job: Job) -> Iterator[Finding]:
    opts = job.opts
    trained = planner.trainable_parameters(job)
    adapter = 4 * trained if opts.lora_rank else 0  # an adapter is stored a second time, in peft's layout
    checkpoint = trained * (2 if opts.low_memory else 4) + planner.moment_bytes(job) * trained + adapter
    export = adapter
    if opts.merge_adapter:
        export += job.parameters * (4 if job.export_dtype == "float32" else 2)
    every = job.interval(opts.save_strategy, opts.save_steps)
    saves = -(-job.steps // every) if every else 0
    if opts.save_minutes:  # the number of saves is not known; without a limit, count on at least one
        saves = job.steps if opts.save_total_limit else max(1, saves)
    kept = min(saves, opts.save_total_limit or saves)
    if opts.keeps_best:  # the best checkpoint is kept beside the newest, and may be saved at any step
        kept = max(kept, 2) if opts.save_total_limit else kept + 1
        saves = job.steps
    # An old checkpoint is deleted only when the new one is whole, so for a moment there is one more.
    being_written = checkpoint if saves > kept else 0
    needed = kept * checkpoint + max(export, being_written)
    try:
        free = shutil.disk_usage(machine.existing_parent(job.output_dir)).free
    except OSError as cause:
        raise Skip(f"the disk cannot be measured: {cause.strerror}") from None
    free += sum(
        file.stat().st_size for path in checkpoints(job.output_dir).values() for file in path.rglob("*")
    )
    if needed > free:
        tell = warning if job.gpu_memory else error
        yield tell(
            f"{kept} checkpoints of {gib(checkpoint)}, room to write one more, "
            f"and the model need {gib(needed)}; "
            f"{gib(free)} are free in {job.output_dir}",
            "--save_total_limit 1, --save_strategy no, or an --output_dir on a larger disk",
        )
    elif opts.save_minutes and not opts.save_total_limit and job.steps * checkpoint + export > free:
        hours = (free - export) / checkpoint * opts.save_minutes / 60
        message = (
            f"a checkpoint of {gib(checkpoint)} every {opts.save_minutes:g} minutes fills the "
            f"{gib(free)} that are free in {job.output_dir} in {hours:,.1f} hours"
        )
        yield warning(message, "--save_total_limit 2")

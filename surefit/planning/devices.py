"""The devices that a job would run on, and the memory of each."""

from dataclasses import dataclass

from surefit.base import cluster, machine
from surefit.job import Job


@dataclass(frozen=True)
class Capacity:
    """The memory of one device, in bytes."""

    size: float
    name: str
    accelerator: bool

    @property
    def reserve(self) -> float:
        """The bytes to leave free for the CUDA context and the allocator's slack."""
        return min(1.5 * 2**30, self.size / 8)


def own_gpus(job: Job) -> list[machine.Gpu]:
    """The GPUs of this machine that the job will use."""
    return [] if job.opts.layout.on_jax or job.gpu_memory else machine.gpus()[: local_ranks(job)]


def on_gpus(job: Job) -> bool:
    """Whether the job is for GPUs: those that are here, or those that diagnose.py was told of."""
    return bool(job.gpu_memory or own_gpus(job))


def has_bf16(job: Job) -> bool:
    """Whether the cards are of the A100's generation, or later. Unknown ones are assumed to be."""
    return job.card.bf16 if job.card else all(gpu.bf16 for gpu in own_gpus(job))


def local_ranks(job: Job) -> int:
    return cluster.local_size() or job.devices // job.opts.machines


def capacity(job: Job) -> Capacity:
    """The memory of one device. On the CPU, the ranks share the host's memory."""
    if job.gpu_memory:
        kind = job.card.name if job.card else "device"
        return Capacity(job.gpu_memory * 2**30, f"each {kind}", accelerator=True)
    if size := job.rules.device_memory():
        return Capacity(size, "each device", accelerator=True)
    if gpus := [gpu for gpu in own_gpus(job) if gpu.total]:
        smallest = min(gpus, key=lambda gpu: gpu.total)
        return Capacity(smallest.total, f"GPU {smallest.index} ({smallest.name})", accelerator=True)
    ranks = local_ranks(job)
    name = "host memory" if ranks == 1 else f"each of {ranks} ranks' share of host memory"
    return Capacity(machine.host_memory() / ranks, name, accelerator=False)

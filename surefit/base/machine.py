"""Find out which GPUs, TPUs, cores and memory this machine has."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from surefit.base.libraries import INSTALL_TPU_DRIVER


@dataclass(frozen=True)
class Gpu:
    index: int  # as CUDA counts, among the cards that this process may use
    name: str
    total: int
    used: int
    capability: tuple[int, int]
    temperature: int | None
    holders: dict[int, int]  # bytes by process id
    amd_target: str = ""  # such as gfx90a

    @property
    def bf16(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def tf32(self) -> bool:
        return self.amd_target.startswith(("gfx94", "gfx95")) if self.amd_target else self.bf16


def gpus() -> list[Gpu]:
    """The cards that this process may use, or, if torch can use none, those that the driver shows.

    Both are asked: only torch knows MIG slices, AMD's cards and CUDA's numbering, and only NVML knows
    which other processes use a card.
    """
    import torch  # late, so that --help answers at once

    readings = _nvml_cards()
    if not torch.cuda.is_available():
        return _left_visible(readings)
    found = []
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        amd_target = card.gcnArchName.partition(":")[0] if torch.version.hip else ""
        gpu = Gpu(index, card.name, card.total_memory, 0, (card.major, card.minor), None, {}, amd_target)
        # A MIG slice may report the UUID of its whole card, whose readings do not apply to the slice.
        reading = None if "MIG" in card.name else readings.get(f"GPU-{card.uuid}")
        if reading:
            gpu = replace(gpu, used=reading.used, temperature=reading.temperature, holders=reading.holders)
        found.append(gpu)
    return found


def _left_visible(cards: dict[str, Gpu]) -> list[Gpu]:
    """The cards that CUDA_VISIBLE_DEVICES selects, in its order."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return list(cards.values())
    names = [name.strip() for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if name.strip()]
    if any(name.startswith("MIG-") for name in names):  # a MIG slice is part of one card
        return list(cards.values())[:1]
    visible: list[Gpu] = []
    for name in names:
        for uuid, card in cards.items():
            if name == str(card.index) or uuid.startswith(name):
                visible.append(card)
    return visible


def _nvml_cards() -> dict[str, Gpu]:
    """The cards that NVML reports, by UUID. There are none without the driver or without pynvml."""
    if not find_spec("pynvml"):
        return {}
    import pynvml

    def optional(query: Callable, *arguments: Any) -> Any:
        with suppress(pynvml.NVMLError):  # containers, MIG and WSL withhold some readings
            return query(*arguments)

    def describe(index: int, handle: Any) -> Gpu:
        memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
        processes = optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
        return Gpu(
            index,
            pynvml.nvmlDeviceGetName(handle),
            memory.total if memory else 0,
            memory.used if memory else 0,
            pynvml.nvmlDeviceGetCudaComputeCapability(handle),
            optional(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
            {process.pid: process.usedGpuMemory or 0 for process in processes},
        )

    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
        return {pynvml.nvmlDeviceGetUUID(handle): describe(i, handle) for i, handle in enumerate(handles)}
    except pynvml.NVMLError:
        return {}


def process_name(pid: int) -> str:
    try:
        process = psutil.Process(pid)
        program = " ".join(process.cmdline()).partition(" --")[0]  # its flags may hold a secret
        return f"process {pid} ({program[:60] or process.name()})"
    except psutil.Error:
        return f"process {pid}"


NO_TPU = f"on a TPU VM, {INSTALL_TPU_DRIVER}; to train on the CPU, set JAX_PLATFORMS=cpu"
ONE_PROCESS_PER_TPU = "a TPU serves one process at a time: wait for that one, or end it"


def wants_tpu() -> bool:
    return "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu")


def has_tpu() -> bool:
    return (
        wants_tpu() and bool(find_spec("libtpu")) and any(map(os.path.exists, ("/dev/accel0", "/dev/vfio/0")))
    )


def tpu_holders(devices: tuple[str, ...] = ("/dev/accel", "/dev/vfio/")) -> list[str]:
    """A sentence for each other process that has a TPU open."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # other users' processes, and those that end meanwhile
            opened = [os.readlink(link) for link in (process / "fd").iterdir() if link.exists()]
            held = [path for path in opened if path.startswith(devices)]
            if held and int(process.name) != os.getpid():
                found.append(f"{process_name(int(process.name))} holds {held[0]}")
    return found


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def host_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Bytes of host memory, or the container's limit where that is lower."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int((cgroup / name).read_text()))
    return min(limits)


def existing_parent(path: Path) -> Path:
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if os.path.exists(folder))

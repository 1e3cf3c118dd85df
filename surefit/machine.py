"""What this machine has, found without importing torch."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import pynvml


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    total: int
    used: int
    capability: tuple[int, int]
    temperature: int | None
    holders: dict[int, int]  # bytes by process id

    @property
    def bf16(self) -> bool:
        return self.capability >= (8, 0)


def gpus() -> list[Gpu]:
    """The NVIDIA cards that CUDA_VISIBLE_DEVICES leaves to us. No driver means none."""
    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
        cards = {pynvml.nvmlDeviceGetUUID(handle): _describe(i, handle) for i, handle in enumerate(handles)}
    except pynvml.NVMLError:
        return []
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return list(cards.values())
    names = [name.strip() for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if name.strip()]
    return [c for name in names for uuid, c in cards.items() if name == str(c.index) or uuid.startswith(name)]


def _describe(index: int, handle: Any) -> Gpu:
    def optional(query: Callable, *arguments: int) -> Any:
        with suppress(pynvml.NVMLError):  # containers and WSL withhold some readings
            return query(handle, *arguments)

    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    processes = optional(pynvml.nvmlDeviceGetComputeRunningProcesses) or []
    return Gpu(
        index,
        pynvml.nvmlDeviceGetName(handle),
        memory.total,
        memory.used,
        pynvml.nvmlDeviceGetCudaComputeCapability(handle),
        optional(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
        {process.pid: process.usedGpuMemory or 0 for process in processes},
    )


def process_name(pid: int) -> str:
    try:
        process = psutil.Process(pid)
        return f"process {pid} ({' '.join(process.cmdline())[:60] or process.name()})"
    except psutil.Error:
        return f"process {pid}"


ONE_PROCESS_PER_TPU = "a TPU serves one process at a time: wait for that one, or end it"


def tpu_holders(devices: tuple[str, ...] = ("/dev/accel", "/dev/vfio/")) -> list[str]:
    """A sentence for each other process that has a TPU open."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # other users' processes, and those that end meanwhile
            opened = [os.readlink(link) for link in (process / "fd").iterdir() if link.exists()]
            if (held := [path for path in opened if path.startswith(devices)]) and int(
                process.name
            ) != os.getpid():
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

"""What only a CUDA card needs: settings that hold for the whole process, and graphs of kernels."""

import os
import platform
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


def set_arithmetic(device: torch.device, tf32: bool = False) -> None:
    """The same for training and for generation, so that a model answers as it was trained."""
    if device.type != "cuda":
        return
    torch.set_float32_matmul_precision("high" if tf32 else "highest")  # NVIDIA's containers turn TF32 on
    # cuDNN's attention builds a plan for each new length, and is reported to give wrong answers on B200.
    torch.backends.cuda.enable_cudnn_sdp(False)


def expand_segments(device: torch.device) -> None:
    """Let the allocator grow its segments where that works. Batches of any length fragment fixed ones."""
    if {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        return
    is_jetson = getattr(torch.cuda.get_device_properties(device), "is_integrated", False)
    # On WSL2 and Jetson, a first allocation may succeed and a later one fail, so a trial proves nothing.
    if "microsoft" in platform.release().lower() or is_jetson:
        return
    # The public way is an environment variable, which is read before the card is known.
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        torch.empty(1, device=device)
    except RuntimeError:  # a virtual GPU's driver may not map virtual memory
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")


def as_graph(step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor] | None:
    """Record the kernels of `step`, so that one launch replays them. Running it again must be harmless.

    It must have run before, since compiling and loading kernels wait for the device. A step that always
    waits, as some routers do, cannot be recorded, and gives None.
    """
    graph = torch.cuda.CUDAGraph()
    try:
        with _refusing_to_wait():  # a wait while recording would leave CUDA in a broken state
            step()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # other threads may pin memory
            result = step()
    except RuntimeError:
        return None

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return replay


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)

"""Join the other ranks of a torch run: NCCL between GPUs, gloo between CPUs."""

import atexit
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from surefit.errors import UserError
from surefit.launch import MEETING
from surefit.ranks import Ranks


def too_many_ranks(ranks: int, gpus: int) -> UserError:
    sizes = ", ".join(map(str, range(1, gpus + 1)))
    message = f"{ranks} ranks need {ranks} GPUs, and this machine offers {gpus}"
    return UserError(message, f"--nproc_per_node can be {sizes}", "parallel-layout")


def join() -> tuple[Ranks, torch.device]:
    rank, size, local_rank = (int(os.environ.get(name, 0)) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        here = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or local_rank + 1)
        if here > torch.cuda.device_count():
            raise too_many_ranks(here, torch.cuda.device_count())
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    address = f"file://{os.environ[MEETING]}/store" if MEETING in os.environ else "env://"
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", address, rank=rank, world_size=size)
    # Bookkeeping stays off the GPUs, and may wait long: rank 0 can be downloading or tokenizing.
    control = dist.new_group(backend="gloo", timeout=timedelta(hours=12))

    def gather(value: Any) -> list[Any]:
        values = [None] * size
        dist.all_gather_object(values, value, control)
        return values

    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return Ranks(rank, size, gather), device


def total(value: torch.Tensor, group: Any = None) -> torch.Tensor:
    dist.all_reduce(value, group=group)
    return value

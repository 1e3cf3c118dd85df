"""Join the other ranks of a torch run, and add up their gradients: NCCL between GPUs, gloo between CPUs."""

import atexit
import ipaddress
import json
import os
import socket
import sys
from collections.abc import Iterable
from datetime import timedelta
from functools import cache
from itertools import accumulate, groupby
from typing import Any

import psutil
import torch
import torch.distributed as dist

from surefit.base.cluster import local_size, too_many_ranks
from surefit.base.errors import UserError, first_line
from surefit.base.launch import RENDEZVOUS
from surefit.base.ranks import Ranks
from surefit.data.batches import MicroBatch
from surefit.kernels import cuda
from surefit.kernels.shards import shard_of

# Small gradients share an all-reduce of about this many elements, since each call has a fixed cost.
BUCKET = 1 << 22
# A gradient with at least this many elements is reduced in place, which saves copying it into a bucket.
SENT_ALONE = 1 << 20


@cache  # a program may train more than once
def join() -> tuple[Ranks, torch.device]:
    if "WORLD_SIZE" not in os.environ:
        raise UserError("this process is no rank", "start your program with torchrun", "parallel-layout")
    rank, size, local_rank = (int(os.environ.get(name, 0)) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    ranks_here = local_size() or local_rank + 1
    device = torch.device("cpu")
    if torch.cuda.is_available():
        if ranks_here > torch.cuda.device_count():
            raise too_many_ranks(ranks_here, torch.cuda.device_count())
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
        cuda.expand_segments(device)
    if local_size() == size:  # all ranks are on this machine, whichever launcher started them
        _keep_to_loopback()
    store = _rendezvous(rank, size)
    if ranks_here < size:
        _refuse_loopback(dist.PrefixStore("surefit", store), rank, size)
    try:
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=dist.PrefixStore("default_pg", store), rank=rank, world_size=size
        )
        # Bookkeeping stays off the GPUs, and may wait long: rank 0 can be downloading or tokenizing.
        control = dist.new_group(backend="gloo", timeout=timedelta(hours=12))
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise _no_network(f"gloo cannot connect the ranks: {first_line(error)}") from None

    def gather(value: Any) -> list[Any]:
        values = [None] * size
        dist.all_gather_object(values, value, control)
        return values

    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return Ranks(rank, size, gather), device


def join_alone(device: torch.device) -> None:
    """Make a process group of one rank, for a library that needs a group when there is no launcher."""
    _keep_to_loopback()
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def _keep_to_loopback() -> None:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, MASTER_ADDR="127.0.0.1")


def _store(rank: int, size: int) -> dist.Store:
    if local_size() == size and RENDEZVOUS in os.environ:
        return dist.FileStore(f"{os.environ[RENDEZVOUS]}/store", size)
    if local_size() == size and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        # torch's store would listen on every interface, whatever its address, unless it is given a socket.
        port = int(os.environ.get("MASTER_PORT", 29500))
        listening = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
        return dist.TCPStore("127.0.0.1", port, size, is_master=rank == 0, master_listen_fd=listening)
    return next(dist.rendezvous("env://", rank, size))[0]


def _rendezvous(rank: int, size: int) -> dist.Store:
    try:
        store = _store(rank, size)
    except (OSError, ValueError, dist.DistError) as error:
        raise UserError(
            f"rank {rank} of {size} did not meet the others: {first_line(error)}",
            "every machine needs the same command, number of ranks, MASTER_ADDR and MASTER_PORT, "
            "and that port must be free and open on machine 0",
            "parallel-layout",
        ) from None
    store.set_timeout(dist.default_pg_timeout)  # as init_process_group does when it makes the store
    return store


def _refuse_loopback(store: dist.Store, rank: int, size: int) -> None:
    """Refuse a run on several machines if gloo would listen on a loopback address on any of them.

    gloo listens where the host's name resolves to. If that is 127.0.1.1, the other machines wait for hours.
    """
    name = socket.gethostname()
    is_hidden = not os.environ.get("GLOO_SOCKET_IFNAME") and _is_loopback(name)
    store.set(f"host/{rank}", json.dumps([name, is_hidden]))
    hosts = [json.loads(store.get(f"host/{other}")) for other in range(size)]
    hidden = [name for name, is_hidden in hosts if is_hidden]
    if hidden and len({name for name, _ in hosts}) > 1:
        store.set(f"told/{rank}", "")
        if rank == 0:  # rank 0 hosts the store, so it must stay until the others have read from it
            store.wait([f"told/{other}" for other in range(size)])
        raise _no_network(f"on {hidden[0]}, gloo would listen on loopback, which no other machine reaches")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0]).is_loopback
    except OSError:  # gloo falls back to loopback
        return True


def _no_network(message: str) -> UserError:
    interfaces = ", ".join(name for name in psutil.net_if_addrs() if name not in ("lo", "lo0")) or "none"
    fix = f"on each machine, set GLOO_SOCKET_IFNAME to one that reaches the others (here: {interfaces})"
    return UserError(message, fix, "parallel-layout")


def total(value: torch.Tensor, group: dist.ProcessGroup | None = None) -> torch.Tensor:
    dist.all_reduce(value, group=group)
    return value


def _device() -> torch.device:
    """The device that a tensor must be on for a collective."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


@torch.no_grad()
def sum_gradients(parameters: Iterable[torch.Tensor], group: dist.ProcessGroup | None = None) -> None:
    """Sum gradients over `group` (default: all ranks), whose ranks hold the same weights or shards.

    This is a sum and not a mean, because each loss was already divided by the whole step's number of targets.
    """
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if not trained or dist.get_world_size(group) == 1:
        return
    # An expert that got none of this rank's tokens has no gradient here, but may have one on another rank.
    has_gradient = torch.tensor([int(parameter.grad is not None) for parameter in trained], device=_device())
    gradients = []
    for parameter, holders in zip(trained, total(has_gradient, group).tolist(), strict=True):
        if holders:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(shard_of(parameter.grad).local)
    small = [gradient for gradient in gradients if gradient.numel() < SENT_ALONE]
    buckets = [[gradient] for gradient in gradients if gradient.numel() >= SENT_ALONE]
    ends = accumulate(gradient.numel() for gradient in small)
    for _, numbered in groupby(zip(ends, small, strict=True), lambda pair: pair[0] // BUCKET):
        buckets.append([gradient for _, gradient in numbered])
    for bucket in buckets:
        flat = torch.cat([each.flatten() for each in bucket]) if len(bucket) > 1 else bucket[0].flatten()
        sums = total(flat.to(_device()), group).split([gradient.numel() for gradient in bucket])
        for gradient, summed in zip(bucket, sums, strict=True):
            gradient.copy_(summed.view(gradient.shape))


def gradient_norm(counted: Iterable[torch.Tensor], group: dist.ProcessGroup | None = None) -> float:
    """The whole model's gradient norm. Each weight or shard must be in `counted` on exactly one rank."""
    gradients = [shard_of(parameter.grad).local for parameter in counted if parameter.grad is not None]
    squared = torch.nn.utils.get_total_norm(gradients) ** 2
    if dist.is_initialized():
        squared = total(squared.to(_device(), torch.float64), group)
    return float(squared) ** 0.5


def with_equal_documents(ranks: Ranks, micro_batches: Iterable[MicroBatch]) -> list[MicroBatch]:
    """Add unlabelled filler documents until each micro-batch has equally many on every rank."""
    own = [micro if len(micro.input_ids) > 1 else micro.with_filler([2]) for micro in micro_batches]
    counts_by_rank = ranks.gather([len(micro.lengths) for micro in own])
    most = map(max, zip(*counts_by_rank, strict=True))
    return [
        micro.with_filler([2] * (count - len(micro.lengths))) for micro, count in zip(own, most, strict=True)
    ]

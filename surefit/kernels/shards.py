"""One view of a tensor, whether it is whole or a DTensor's shard."""

from typing import NamedTuple, cast

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard


class Local(NamedTuple):
    local: torch.Tensor
    dim: int | None = None  # the dimension that is split, if any
    start: int = 0  # where this rank's part starts along that dimension
    group: dist.ProcessGroup | None = None  # the ranks that hold the parts

    def part_of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole if self.dim is None else whole.narrow(self.dim, self.start, self.local.shape[self.dim])


def shard_of(tensor: torch.Tensor) -> Local:
    if not isinstance(tensor, DTensor):
        return Local(tensor)
    placement = tensor.placements[0]
    mesh = tensor.device_mesh
    if not isinstance(placement, Shard):
        return Local(tensor.to_local())
    length = tensor.shape[placement.dim]
    per_rank = -(-length // mesh.size())  # rounded up, so the last ranks may have less, or nothing
    start = min(length, per_rank * mesh.get_local_rank())
    return Local(tensor.to_local(), placement.dim, start, mesh.get_group())


def reorder(
    parameter: torch.Tensor, tensor: torch.Tensor, to_disk: bool, by_output: bool = True
) -> torch.Tensor:
    """Convert a tensor between its layout on disk and the layout that tensor parallelism shards.

    GPT-2 stores [in, out], with the outputs in the order q | k | v. Each rank needs [out, in], and its own q,
    k and v. Likewise, each rank needs its own share of both halves of a packed MLP. Any other tensor is
    returned as it is.
    """
    transposed = tensor.ndim == 2 and getattr(parameter, "transposed", False)
    if transposed and not to_disk:
        tensor = tensor.T
    parts = getattr(parameter, "fused", 0)
    if parts and by_output and tensor.ndim:
        ranks = cast(DTensor, parameter).device_mesh.size()
        order = (ranks, parts, -1) if to_disk else (parts, ranks, -1)
        tensor = tensor.unflatten(0, order).transpose(0, 1).flatten(0, 2)
    return tensor.T if transposed and to_disk else tensor


def gather(parameter: torch.Tensor, value: torch.Tensor, by_output: bool = True) -> torch.Tensor:
    """A weight, its gradient or its optimizer's state: whole, and in Hugging Face's layout."""
    if isinstance(value, DTensor):  # an offloaded shard must go back to the device that communicates
        value = cast(DTensor, value.to(value.device_mesh.device_type)).full_tensor()
    return reorder(parameter, value, to_disk=True, by_output=by_output)


def fill(parameter: torch.Tensor, whole: torch.Tensor) -> None:
    """Copy this rank's part of a weight that is in Hugging Face's layout."""
    own = shard_of(parameter)
    own.local.copy_(own.part_of(reorder(parameter, whole, to_disk=False)))

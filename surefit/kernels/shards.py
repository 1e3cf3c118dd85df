"""One view of a tensor, whether it is whole or a DTensor's shard."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard


class Local(NamedTuple):
    local: torch.Tensor
    dim: int | None = None  # the dimension that is split, if any
    start: int = 0  # of this rank's part, along it
    group: dist.ProcessGroup | None = None  # the ranks that hold the parts

    def part_of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole if self.dim is None else whole.narrow(self.dim, self.start, self.local.shape[self.dim])


def shard_of(tensor: torch.Tensor) -> Local:
    if not isinstance(tensor, DTensor):
        return Local(tensor)
    placement, mesh = tensor.placements[0], tensor.device_mesh
    if not isinstance(placement, Shard):
        return Local(tensor.to_local())
    length = tensor.shape[placement.dim]
    start = min(length, -(-length // mesh.size()) * mesh.get_local_rank())
    return Local(tensor.to_local(), placement.dim, start, mesh.get_group())

"""Split a model's matrices among the ranks of a mesh, as DTensors."""

from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from surefit import optim
from surefit.architectures.families import FAMILIES
from surefit.distributed import total
from surefit.job import Job
from surefit.kernels.shards import shard_of
from surefit.state import WEIGHT, State


class VocabularyShard(torch.nn.Module):
    """An embedding of which each rank holds some rows. DTensor's own would misplace `padding_idx`."""

    def __init__(self, weight: torch.nn.Parameter, padding_idx: int | None) -> None:
        super().__init__()
        self.weight, self.padding_idx = weight, -1 if padding_idx is None else padding_idx

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows, _, start, _ = shard_of(self.weight)
        here = (ids >= start) & (ids < start + len(rows))
        pad = self.padding_idx - start if self.padding_idx in range(start, start + len(rows)) else None
        found = F.embedding((ids - start) * here, rows, pad) * here.unsqueeze(-1)
        return DTensor.from_local(found, self.weight.device_mesh, [Partial()]).full_tensor()  # type: ignore[attr-defined]


def shard(model: PreTrainedModel, mesh: DeviceMesh, plan: dict[str, ParallelStyle] | None = None) -> None:
    """Shard an empty model: each block by `plan`, and the embedding and the head by vocabulary."""
    family = FAMILIES[model.config.model_type]
    if plan is None:
        plan = dict.fromkeys(family.columnwise, ColwiseParallel())
        plan |= dict.fromkeys(family.rowwise, RowwiseParallel())
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    for block in getattr(model.base_model, family.blocks):
        _shard_block(block, mesh, plan)

    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = embedding.weight is head.weight
    # Only samples call the head and gather its logits; the loss works on the shards of its weight.
    parallelize_module(head, mesh, ColwiseParallel(output_layouts=Replicate()), src_data_rank=None)
    weight = head.weight if tied else torch.nn.Parameter(torch.empty_like(head.weight))
    model.set_input_embeddings(VocabularyShard(weight, embedding.padding_idx))
    for name, parameter in model.named_parameters():  # they are new ones
        parameter.requires_grad_(name not in frozen)


def _shard_block(block: Any, mesh: DeviceMesh, plan: dict[str, ParallelStyle]) -> None:
    # GPT-2's layers are no Linear. `_reorder` maps between their layout on disk and this one.
    converted = [name for name in plan if isinstance(block.get_submodule(name), Conv1D)]
    for name in converted:
        inputs, outputs = block.get_submodule(name).weight.shape
        block.set_submodule(name, torch.nn.Linear(inputs, outputs, device="meta"))
    parallelize_module(block, mesh, plan, src_data_rank=None)
    for name in converted:
        block.get_submodule(name).weight.transposed = True
    if "attn.c_attn" in converted:
        block.attn.split_size //= mesh.size()
        block.attn.c_attn.weight.fused = block.attn.c_attn.bias.fused = True


def unmixed(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each group as two, since an optimizer's kernels cannot mix DTensors with plain tensors."""
    parts = []
    for group in groups:
        parameters = list(group["params"])
        for is_sharded in (True, False):
            parts.append(group | {"params": [p for p in parameters if isinstance(p, DTensor) == is_sharded]})
    return parts


def _reorder(
    parameter: torch.Tensor, tensor: torch.Tensor, to_disk: bool, by_output: bool = True
) -> torch.Tensor:
    """GPT-2 stores [in, out] with outputs q | k | v. Each rank needs [out, in], and its own q, k and v."""
    transposed = tensor.ndim == 2 and getattr(parameter, "transposed", False)
    if transposed and not to_disk:
        tensor = tensor.T
    if by_output and tensor.ndim and getattr(parameter, "fused", False):
        ranks = cast(DTensor, parameter).device_mesh.size()
        tensor = (
            tensor.unflatten(0, (ranks, 3, -1) if to_disk else (3, ranks, -1)).transpose(0, 1).flatten(0, 2)
        )
    return tensor.T if transposed and to_disk else tensor


def fill(parameter: torch.Tensor, whole: torch.Tensor) -> None:
    """Copy this rank's slice of a weight that is in Hugging Face's layout."""
    own = shard_of(parameter)
    own.local.copy_(own.part_of(_reorder(parameter, whole, to_disk=False)))


def sum_gradients(model: PreTrainedModel, mesh: DeviceMesh) -> None:
    """Over data-parallel replicas. A sum, not a mean: each loss was divided by the whole step's targets."""
    if mesh.size() > 1:
        gradients = [shard_of(p.grad).local for p in model.parameters() if p.grad is not None]
        pending = [dist.all_reduce(gradient, group=mesh.get_group(), async_op=True) for gradient in gradients]
        for work in pending:
            work.wait()


def gradient_norm(model: PreTrainedModel, mesh: DeviceMesh) -> float:
    """Shards add up over the ranks; what every rank holds whole counts once."""
    counted = [p for p in model.parameters() if shard_of(p).dim is not None or mesh.get_local_rank() == 0]
    return total(optim.squared_norm(counted), mesh.get_group()).sqrt().item()


class ShardedState(State):
    """Every rank helps to make one tensor whole at a time, and rank 0 writes it."""

    def __init__(self, job: Job, model: PreTrainedModel, optimizer: Any, scaler: Any) -> None:
        super().__init__(job, model, optimizer, scaler)
        self.writes = job.ranks.first

    @staticmethod
    def _in_memory(parameter: torch.Tensor, kind: str) -> str:
        """The rows of a transposed weight are the file's columns, and Adafactor's factors swap with them."""
        swapped = {"exp_avg_sq_row": "exp_avg_sq_col", "exp_avg_sq_col": "exp_avg_sq_row"}
        return swapped.get(kind, kind) if getattr(parameter, "transposed", False) else kind

    def shape(self, parameter: torch.Tensor) -> tuple[int, ...]:
        return tuple(parameter.shape)[:: -1 if getattr(parameter, "transposed", False) else 1]

    def get(self, parameter: torch.Tensor, kind: str) -> Any:
        kind = self._in_memory(parameter, kind)
        value = super().get(parameter, kind)
        if not isinstance(value, torch.Tensor):
            return value
        whole = value.full_tensor() if isinstance(value, DTensor) else value
        return _reorder(parameter, whole, to_disk=True, by_output=kind != "exp_avg_sq_col")

    def set(self, parameter: torch.Tensor, kind: str, whole: Any) -> None:
        kind = self._in_memory(parameter, kind)
        if kind == WEIGHT:
            fill(parameter, whole)
        elif not isinstance(whole, torch.Tensor) or not whole.ndim:
            super().set(parameter, kind, whole)
        elif isinstance(self.owner(parameter), optim.Adafactor):  # its state is whole on every rank
            super().set(parameter, kind, _reorder(parameter, whole, False, kind != "exp_avg_sq_col"))
        else:
            moment = self.owner(parameter).state[parameter][kind] = torch.empty_like(parameter)
            vars(moment).update(vars(parameter))
            fill(moment, whole)

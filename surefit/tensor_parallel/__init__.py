"""Split a model's matrices among the ranks of a mesh, as DTensors."""

from functools import partial
from operator import attrgetter
from typing import Any

import torch
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import Tensor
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

from surefit import distributed, fast_path, models
from surefit.architectures import twins
from surefit.architectures.families import family_of
from surefit.architectures.parts import blocks_of, has_own_code, sublayers
from surefit.architectures.weights import empty_model
from surefit.base.errors import UserError, first_line
from surefit.kernels import attention, rounding
from surefit.kernels.shards import fill as fill
from surefit.kernels.shards import gather, shard_of
from surefit.optim import unmixed as unmixed
from surefit.state import ShardedState as ShardedState
from surefit.tensor_parallel import plans


class VocabularyShard(torch.nn.Embedding):
    """An embedding of which each rank holds some rows. DTensor's own would misplace `padding_idx`."""

    def __init__(self, weight: torch.nn.Parameter, padding_idx: int | None) -> None:
        super().__init__(len(weight), weight.shape[1], padding_idx, device="meta")
        self.weight = weight

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows, _, start, _ = shard_of(self.weight)
        is_here = (ids >= start) & (ids < start + len(rows))
        padding_row = None
        if self.padding_idx is not None and 0 <= self.padding_idx - start < len(rows):
            padding_row = self.padding_idx - start
        # Another rank's id looks up row 0, and its vector is then zeroed, so that the ranks' results add up.
        found = F.embedding((ids - start) * is_here, rows, padding_row) * is_here.unsqueeze(-1)
        return DTensor.from_local(found, self.weight.device_mesh, [Partial()]).full_tensor()  # type: ignore[attr-defined]


class PackedColwise(ColwiseParallel):
    """For a matrix whose outputs are a gate and then its values. Each rank gets its share of both."""


class SumGradients(ParallelStyle):
    """The layer stays whole, but sees only this rank's heads, so `sum_gradients` adds up its gradients."""

    def _apply(self, module: torch.nn.Module, device_mesh: DeviceMesh) -> torch.nn.Module:
        for parameter in module.parameters():
            parameter.partial_over = device_mesh  # type: ignore[attr-defined]
        return module


_STYLES: dict[str, ParallelStyle] = {
    "colwise": ColwiseParallel(),
    "rowwise": RowwiseParallel(),
    "colwise_gather_output": ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split_input": RowwiseParallel(input_layouts=Replicate()),
    "packed_colwise": PackedColwise(),
    "replicated_with_grad_allreduce": SumGradients(),
}


def shard(model: PreTrainedModel, mesh: DeviceMesh, plan: dict[str, ParallelStyle] | None = None) -> None:
    """Shard a model that has no storage yet.

    Each block is split by `plan`, or else by the plan in the model's config. The embedding and the head are
    split by vocabulary.
    """
    if plan is None:
        plan = {name: _STYLES[style] for name, style in plans.tensor_plan(model).items()}
    if not family_of(model.config):
        _try_on_twin(model, mesh, plan)
    _shard(model, mesh, plan)


def _shard(model: PreTrainedModel, mesh: DeviceMesh, plan: dict[str, ParallelStyle]) -> None:
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    for block in blocks_of(model):
        own = dict(block.named_modules())
        _shard_block(block, mesh, {name: style for name, style in plan.items() if name in own})
    present = {name for block in blocks_of(model) for name, _ in block.named_modules()}
    if absent := plan.keys() - present:
        raise UserError(f"the plan names {min(absent)}, which no block has", "mend its name in the plan")

    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = embedding.weight is head.weight
    # Only generation calls the head and gathers its logits. The loss works on the shards of its weight.
    parallelize_module(head, mesh, ColwiseParallel(output_layouts=Replicate()), src_data_rank=None)
    embedding.weight = head.weight if tied else torch.nn.Parameter(torch.empty_like(head.weight))
    # A model's own class, such as Gemma's scaled embedding, comes first, and its `super()` finds our lookup.
    own_class = () if type(embedding) is torch.nn.Embedding else (type(embedding),)
    embedding.__class__ = type("VocabularyShard", (*own_class, VocabularyShard), {})
    for name, parameter in model.named_parameters():  # sharding has made new parameters, which all train
        parameter.requires_grad_(name not in frozen)


def _shard_block(block: Any, mesh: DeviceMesh, plan: dict[str, ParallelStyle]) -> None:
    # GPT-2's Conv1D layers become Linear ones. `shards.reorder` maps between the two layouts of a weight.
    converted = [name for name in plan if isinstance(block.get_submodule(name), Conv1D)]
    for name in converted:
        inputs, outputs = block.get_submodule(name).weight.shape
        block.set_submodule(name, torch.nn.Linear(inputs, outputs, device="meta"))
    parallelize_module(block, mesh, plan, src_data_rank=None)
    styles = {block.get_submodule(name): style for name, style in plan.items()}
    for sublayer in sublayers(block):
        layers = [layer for layer in sublayer.modules() if isinstance(layer, torch.nn.Linear)]
        if layers and all(layer in sublayer.children() and _is_usual(styles.get(layer)) for layer in layers):
            run_on_shards(sublayer, layers, mesh.get_group())
    for name in converted:
        block.get_submodule(name).weight.transposed = True
    if "attn.c_attn" in converted:
        block.attn.split_size //= mesh.size()
        block.attn.c_attn.weight.fused = block.attn.c_attn.bias.fused = 3
    for name, style in plan.items():
        if isinstance(style, PackedColwise):
            for parameter in block.get_submodule(name).parameters():
                parameter.fused = 2


def _is_usual(style: ParallelStyle | None) -> bool:
    """Whether the style is column-wise or row-wise, with nothing gathered in between."""
    usual = (ColwiseParallel(), RowwiseParallel(), PackedColwise())
    settings = attrgetter("input_layouts", "output_layouts", "use_local_output")
    return any(type(style) is type(each) and settings(style) == settings(each) for each in usual)


def _try_on_twin(model: PreTrainedModel, mesh: DeviceMesh, plan: dict[str, ParallelStyle]) -> None:
    """Check that a tiny copy of the model, split over these ranks, gets the same loss and gradients as whole.

    The plan in a config may have been meant only for inference.
    """
    whole = twins.miniature(model, heads=2 * mesh.size())
    weights = whole.state_dict()
    split = empty_model(whole.config, has_own_code(model))
    device = torch.device(mesh.device_type)
    expected = fast_path.packed(fast_path.prepared(whole))
    torch.set_float32_matmul_precision("highest")  # until `configure` reads --tf32
    try:
        _shard(split, mesh, plan)
        models.materialize(split, device, weights.__getitem__)
        fast_path.prepare(split.eval(), fast_path.Verdict(None, None, *whole.logit_transform), attention.LOOP)
        loss, _ = fast_path.packed(split, device)
        _sum_partial_gradients(split)
        gradients = {
            name: gather(p, p.grad).cpu() for name, p in split.named_parameters() if p.grad is not None
        }
        difference = fast_path.first_difference((loss, gradients), expected)
        problem = difference and f"changes {difference}"
    except (RuntimeError, TypeError, ValueError, IndexError) as error:  # a wrong shape fails on every rank
        problem = f"fails ({first_line(error)})"
    if problem:
        message = f"on a tiny twin of this {model.config.model_type}, tensor parallelism {problem}"
        raise UserError(message, "use train_fsdp.py or train_single.py", "parallel-layout")


def _sum_partial_gradients(model: PreTrainedModel) -> None:
    if parameters := [parameter for parameter in model.parameters() if hasattr(parameter, "partial_over")]:
        distributed.sum_gradients(parameters, parameters[0].partial_over.get_group())


def sum_gradients(model: PreTrainedModel, mesh: DeviceMesh) -> None:
    """Add up the gradients over the data-parallel replicas, which are the ranks of `mesh`."""
    _sum_partial_gradients(model)
    distributed.sum_gradients(model.parameters(), mesh.get_group())


def gradient_norm(model: PreTrainedModel, mesh: DeviceMesh) -> float:
    """The norm of the whole model's gradient. A weight that every rank holds whole counts only once."""
    counted = [p for p in model.parameters() if shard_of(p).dim is not None or mesh.get_local_rank() == 0]
    return distributed.gradient_norm(counted, mesh.get_group())


# An attention layer or MLP whose matrices are split among ranks, with one all-reduce each way.
#
# Its weights are DTensors, and its activations are not. DTensor would reduce the input's gradient once for
# each column-wise layer, and cannot be compiled for a number of tokens that varies.


def _summed(x: Tensor, group: Any) -> Tensor:
    # torch's functional collectives are private, but they return a new tensor, and torch.compile traces them.
    return collectives.wait_tensor(collectives.all_reduce(x, "sum", group))


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:  # type: ignore[override]
        return _summed(grad, ctx.group), None


class _SumOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        return _summed(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:  # type: ignore[override]
        return grad, None


def _enter(group: Any, x: Tensor) -> Tensor:
    return _SumGradient.apply(rounding.rounded(x), group)  # rounded first, so that 16 bits are sent


def _columnwise(layer: Any, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight.to_local(), None if layer.bias is None else layer.bias.to_local())


def _rowwise(layer: Any, group: Any, x: Tensor) -> Tensor:
    output = _SumOutput.apply(F.linear(x, layer.weight.to_local()), group)
    return output if layer.bias is None else output + layer.bias.to_local().to(output.dtype)


def run_on_shards(sublayer: torch.nn.Module, layers: list[Any], group: Any) -> None:
    """Make an attention layer or an MLP compute on plain tensors, with its weights' local shards.

    `layers` are all of its projections, as `parallelize_module` has left them.
    """
    rounding.change_input(sublayer, partial(_enter, group))
    for layer in layers:
        # The hooks of `parallelize_module` turn the input into a DTensor, and the output back. It returns no
        # handles for them, so torch's private tables of hooks are cleared.
        layer._forward_pre_hooks.clear()
        layer._forward_hooks.clear()
        is_columnwise = layer.weight.placements[0].is_shard(0)
        layer.forward = partial(_columnwise, layer) if is_columnwise else partial(_rowwise, layer, group)

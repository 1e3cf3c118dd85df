"""What goes around FSDP2's `fully_shard`: loading shards, running the model, and adding gradients up.

Every function also takes a model that is not sharded, on one device or as one of several replicas.
"""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Concatenate, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from surefit import distributed, forward, models, optim
from surefit.architectures import compat, lora, merging, token_rows
from surefit.architectures.parts import blocks_of, build
from surefit.base.ranks import ALONE, Ranks
from surefit.data.batches import MicroBatch
from surefit.job import Job
from surefit.kernels.shards import shard_of
from surefit.options import Options
from surefit.state import ShardedState as ShardedState

P = ParamSpec("P")
T = TypeVar("T")


def join(opts: Options) -> tuple[Ranks, torch.device]:
    """Connect to the other ranks, if a launcher has started any. A single device needs no process group."""
    if "WORLD_SIZE" in os.environ or (opts.nproc_per_node or 1) > 1:
        return distributed.join()
    return ALONE, models.best_device()


def make_mesh(job: Job, device: torch.device) -> DeviceMesh:
    """The mesh of all ranks, as replicas × shards.

    The ranks of a "shard" group hold one model between them, and those of a "replicate" group hold the same
    rows of each weight.
    """
    if not dist.is_initialized():  # one device that offloads
        distributed.join_alone(device)
    shape = job.devices // job.rules.shards, job.rules.shards
    return init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))


# Loading


def load(job: Job, device: torch.device) -> PreTrainedModel:
    """The model is sharded while empty, and each rank then reads only its own rows of each weight.

    This and `update` are for the task scripts. train_fsdp.py has the same lines, to be read and edited.
    """
    if not job.rules.partitions_weights:  # one device, or --fsdp no_shard: every rank has a whole replica
        return models.load_model(job, device)
    model, mesh = empty_model(job), make_mesh(job, device)
    offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if job.rules.offloads else OffloadPolicy()
    settings: dict = {"mesh": mesh["shard"], "offload_policy": offload}
    settings["ignored_params"] = kept_whole(model)  # norms and biases
    # A block's weights are gathered in the compute dtype. Its gradients are added up in float32.
    mixed = MixedPrecisionPolicy(
        getattr(torch, job.opts.arithmetic), torch.float32, cast_forward_inputs=False
    )
    for block in blocks(model):
        fully_shard(block, mp_policy=mixed, reshard_after_forward=job.rules.reshards, **settings)
    fully_shard(Root(model, mesh), reshard_after_forward=False, **settings)  # embedding and head
    for unit in units(model):  # a sum, not FSDP's mean: each loss is divided by the whole step's targets
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    fill(model, job, device)
    return models.configure(model, job, device)


class Root(torch.nn.Module):
    """The outermost FSDP unit, which holds the embedding and the head.

    FSDP gathers a unit's weights only around its `forward`, and our losses never call the model's own.
    """

    def __init__(self, model: PreTrainedModel, mesh: DeviceMesh) -> None:
        super().__init__()
        self.model = model
        self.mesh = mesh
        vars(model)["fsdp_root"] = self  # setattr would make this a submodule of its own submodule

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


def empty_model(job: Job) -> PreTrainedModel:
    """The model on the meta device, with its adapter if it has one."""
    config = job.training_config()
    dtype = models.weight_dtype(job)
    with torch.device("meta"):
        settings = models.build_settings(config, torch.float32, job.opts.trust_remote_code)
        model = build(config, **settings)
        exact = _kept_in_float32(model)
        for parameter in set(model.parameters()) - exact:
            parameter.data = parameter.data.to(dtype)
    if job.opts.lora_rank:
        lora.add_adapter(model, job.opts, to_be_filled=True)
    return model


def blocks(model: PreTrainedModel) -> list[torch.nn.Module]:
    """The layers that are gathered one at a time, inner ones first."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    return layers[::-1] or list(blocks_of(model))


def kept_whole(model: PreTrainedModel) -> set[torch.nn.Parameter]:
    """The weights that FSDP must not shard.

    Norms, biases and other vectors are too small to gain from sharding, and need their full precision.
    A weight that several blocks share stays whole too, since a weight can belong to only one FSDP unit.
    """
    uses = Counter(parameter for block in blocks(model) for parameter in block.parameters())
    return {p for p in model.parameters() if p.ndim < 2 or uses[p] > 1} | _kept_in_float32(model)


def _kept_in_float32(model: PreTrainedModel) -> set[torch.nn.Parameter]:
    names = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    return {parameter for name, parameter in model.named_parameters() if names & set(name.split("."))}


@torch.no_grad()
def fill(model: PreTrainedModel, job: Job, device: torch.device) -> None:
    """Give a sharded model its weights. Each tensor is read alone, and the rank keeps only its own rows."""
    stored = models.initial_weights(job)
    for unit in units(model):
        compat.reduce_unused_gradients(unit)

    def source(name: str) -> Tensor:
        if plain_name := merging.name_when_merged(name):
            return stored(plain_name)
        if token_rows.ROWS in name:
            for table, (rows, ids) in token_rows.by_table(model).items():
                if rows == name:
                    return stored(table)[ids]
        return lora.initial_value(name, model.get_parameter(name).shape, job.opts.seed)

    models.materialize(model, device, source, offloads=job.rules.offloads)


def units(model: PreTrainedModel) -> list[FSDPModule]:
    """The root, and then the blocks. A model that is not sharded has none."""
    root = getattr(model, "fsdp_root", None)
    return [module for module in root.modules() if isinstance(module, FSDPModule)] if root else []


# Running


def gathering(
    function: Callable[Concatenate[PreTrainedModel, P], T],
) -> Callable[Concatenate[PreTrainedModel, P], T]:
    """Wrap a function whose first argument is the model, so that FSDP gathers the weights that it uses.

    All ranks must call the result equally often.
    """

    @wraps(function)
    def wrapped(model: PreTrainedModel, /, *arguments: P.args, **named: P.kwargs) -> T:
        compute = partial(function, model, *arguments, **named)
        if not hasattr(model, "fsdp_root"):
            return compute()
        result = model.fsdp_root(compute)
        if not torch.is_grad_enabled():  # no backward pass will free what was gathered
            _reshard(model)
        return result

    return wrapped


@contextmanager
def whole(model: PreTrainedModel, job: Job, enabled: bool = True) -> Iterator[None]:
    """Gather the whole model, so that each rank can generate at its own pace. No gradients are formed."""
    with torch.no_grad():
        sharded = units(model) if enabled else []
        if not sharded:
            yield
            return
        _, *sharded_blocks = sharded
        model.fsdp_root(lambda: None)  # FSDP takes the first unit that ever runs for the root
        for block in sharded_blocks:
            block.set_reshard_after_forward(False, recurse=False)
            block.unshard()
        try:
            yield
        finally:
            # The next backward pass prefetches the unit that ran last, so all ranks must end on the same one.
            model.fsdp_root(lambda: None)
            for block in sharded_blocks:
                block.set_reshard_after_forward(job.rules.reshards, recurse=False)
            _reshard(model)


def _reshard(model: PreTrainedModel) -> None:
    for unit in units(model):
        unit.reshard()
    # Offloaded shards are copied to the GPU in the background, and the script may be about to change them.
    shard = next(parameter for parameter in model.parameters() if isinstance(parameter, DTensor))
    if model.fsdp_root.mesh.device_type == "cuda" and shard.is_cpu:
        torch.cuda.synchronize()


def in_step(job: Job, micro_batches: Iterable[MicroBatch]) -> Iterable[MicroBatch]:
    """Give every rank equally many documents, where that is needed.

    The plain path runs the blocks once per document, and all ranks must gather the blocks equally often.
    """
    is_needed = job.verdict.reason and job.rules.partitions_weights
    return distributed.with_equal_documents(job.ranks, micro_batches) if is_needed else micro_batches


# The update


def update(
    model: PreTrainedModel, optimizer: Optimizer, scaler: optim.LossScale, job: Job, device: torch.device
) -> float:
    """Apply the step's gradients, and return their norm before clipping."""
    sum_gradients(model, job, device)
    grad_norm = gradient_norm(model, job) / scaler.scale
    overflowed = not math.isfinite(grad_norm)  # all ranks have the same norm, so all skip together
    if not overflowed:
        optim.unscale_and_clip(model, grad_norm, job.opts.max_grad_norm, scaler.scale)
        optimizer.step()
    scaler.update(overflowed)
    optimizer.zero_grad()
    return grad_norm


def sum_gradients(model: PreTrainedModel, job: Job, device: torch.device) -> None:
    """Add up what FSDP has not: whole weights' gradients over all ranks, and shards' over the replicas."""
    if job.ranks.size == 1:
        return
    distributed.sum_gradients(p for p in model.parameters() if not isinstance(p, DTensor))
    # With offloading, even a replica of one device holds its matrices as shards.
    if shards := [parameter for parameter in model.parameters() if isinstance(parameter, DTensor)]:
        distributed.sum_gradients(shards, model.fsdp_root.mesh.get_group("replicate"))


def gradient_norm(model: PreTrainedModel, job: Job) -> float:
    """The norm of the whole model's gradient, with each number counted on only one rank."""
    counted = []
    for parameter in model.parameters():
        # A sharded weight counts on the ranks of the first replica, and a whole weight on the first rank.
        holders = 1 if shard_of(parameter).dim is None else job.rules.shards
        if job.ranks.rank < holders:
            counted.append(parameter)
    return distributed.gradient_norm(counted)


def cross_entropy(job: Job, model: PreTrainedModel, device: torch.device) -> Callable[[MicroBatch], float]:
    """A function that gives a micro-batch's summed cross-entropy.

    The checks judge a model by that, whatever loss its task trains with.
    """

    @torch.no_grad()
    def summed(micro: MicroBatch) -> float:
        with models.autocast(job, device):
            return gathering(forward.summed_loss)(model.eval(), forward.to_device(micro, device)).item()

    return summed

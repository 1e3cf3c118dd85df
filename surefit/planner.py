"""Estimate the memory of the fullest device from shapes alone.

A step is followed through the moments at which memory can peak, and the largest is the estimate.
The counts are of live tensors; the allocator's slack and the CUDA context come on top (`reserve`).
"""

from dataclasses import astuple, dataclass, replace

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from surefit import activations, loss
from surefit.errors import Skip
from surefit.families import family_of, why_plain
from surefit.job import Job
from surefit.options import PP, TP, TPU
from surefit.stages import stage_layers


@dataclass(frozen=True)
class Capacity:
    size: float
    name: str
    accelerator: bool

    @property
    def reserve(self) -> float:
        return min(1.5 * 2**30, self.size / 8)


@dataclass(frozen=True)
class Estimate:
    """Bytes at the fullest moment of a step."""

    weights: float
    gradients: float
    optimizer: float
    activations: float = 0
    loss: float = 0

    @property
    def peak(self) -> float:
        return sum(astuple(self))


def trainable_parameters(job: Job) -> int:
    if not job.opts.lora_rank:
        return job.parameters
    head = job.skeleton.get_output_embeddings()
    layers = [m for m in job.skeleton.modules() if isinstance(m, torch.nn.Linear | Conv1D) and m is not head]
    return job.opts.lora_rank * sum(sum(layer.weight.shape) for layer in layers)


def host_bytes(job: Job) -> float:
    """What one rank keeps in host memory when ZeRO offloads."""
    if not job.zero:
        return 0
    size = activations.sizes_of(job).weight
    optimizer = (16 + size) * trainable_parameters(job) * job.zero.offloads("optimizer")
    return (optimizer + size * job.parameters * job.zero.offloads("param")) / job.devices


def estimate(job: Job, accelerator: bool) -> Estimate:
    if not len(job.train):
        raise Skip("the data has no target")
    if not all(
        hasattr(job.sizes, name) for name in ("hidden_size", "num_hidden_layers", "num_attention_heads")
    ):
        raise Skip(f"the planner knows transformers only, and not {job.config.model_type}")
    layers = [range(job.sizes.num_hidden_layers)]
    if job.opts.script == PP:
        if not family_of(job.config) or job.devices > len(layers[0]):
            raise Skip("the layout is not possible")
        layers = stage_layers(job, job.devices)
    moments = [
        m for index, own in enumerate(layers) for m in _moments(job, accelerator, own, len(layers) - index)
    ]
    return max(moments, key=lambda moment: moment.peak)


def _moments(job: Job, accelerator: bool, layers: range, stages_left: int) -> list[Estimate]:
    opts, shape, size = job.opts, job.sizes, activations.sizes_of(job)
    split = job.model_parallel if opts.script in (TP, TPU) else 1
    is_first, is_last = layers.start == 0, layers.stop == shape.num_hidden_layers

    # Parameters on this device.
    table = shape.vocab_size * shape.hidden_size / split
    is_tied = bool(job.skeleton.all_tied_weights_keys)
    positions = sum(p.numel() for name, p in job.skeleton.named_parameters() if ".wpe." in name)
    block = ((job.parameters - positions) / split - table * (2 - is_tied)) / shape.num_hidden_layers
    held = (
        block * len(layers)
        + table * (is_first + is_last - (is_tied and is_first and is_last))
        + positions * is_first
    )
    trained = trainable_parameters(job) if opts.lora_rank else held
    largest = max(
        table * (is_first or is_last),
        max(p.numel() for p in job.skeleton.parameters() if p.shape[0] != shape.vocab_size) / split,
    )
    largest = 0 if opts.lora_rank else largest

    # The longest micro-batch.
    batch = opts.per_device_train_batch_size
    tokens = batch * job.block_size if opts.script == TPU else job.train.longest_batch(batch)
    targets = tokens if opts.script == TPU else int(np.sort(job.train.sequence_targets)[-batch:].sum())
    in_flight = min(stages_left, opts.gradient_accumulation_steps)
    stream = tokens * shape.hidden_size * size.residual
    one_layer = (
        activations.per_layer(job, tokens, split, accelerator) + block * size.arithmetic * size.casts_weights
    )
    kept = len(layers) * (stream if opts.gradient_checkpointing else one_layer) * in_flight
    kept += is_last * activations.per_norm(job, tokens) + is_last * stream
    if opts.script == PP:  # the engine has a buffer for each micro-batch that comes in, either way
        buffers = opts.gradient_accumulation_steps * stream * ((not is_first) + (not is_last))
    else:
        buffers = 0
    working = activations.in_backward(job, tokens, split) + opts.gradient_checkpointing * one_layer

    head_gradient = table * 4 * (is_last and not opts.lora_rank)
    if why_plain(job.config):  # the model's own loss keeps every logit, and its gradient
        at_loss = tokens * shape.vocab_size * 4 + 2 * job.train.lengths.max() * shape.vocab_size * 4
    else:
        logits = min(targets, loss.CHUNK) * shape.vocab_size / split * (4 if size.arithmetic == 4 else 6)
        at_loss = (
            head_gradient + logits + table * size.arithmetic * (size.casts_weights + (not opts.lora_rank))
        )
        at_loss += 2 * targets * shape.hidden_size * 4

    base, in_step = _state(job, held, trained, largest, accelerator)
    # Gradients exist during the forward pass only if an earlier micro-batch left them, or ZeRO reserves them.
    persistent = (
        opts.gradient_accumulation_steps > 1 or opts.script == TPU or bool(job.zero and job.zero.stage == 3)
    )
    early = base if persistent else replace(base, gradients=0)
    # The embedding's gradient comes last, and stands beside the one that it is added to.
    arriving = is_first * (not opts.lora_rank) * table * size.weight * (
        is_tied and is_last
    ) * 2 or is_first * persistent * table * size.weight * (not opts.lora_rank)
    arriving -= (
        table * size.weight * (is_tied and is_last and is_first and not persistent and not opts.lora_rank)
    )
    return [
        replace(early, activations=kept + buffers, loss=is_last * at_loss),
        replace(
            early, activations=kept + buffers + working, loss=head_gradient * (is_tied or not persistent)
        ),
        replace(base, gradients=base.gradients + arriving, activations=buffers + stream),
        replace(base, activations=buffers + working + one_layer * (not opts.gradient_checkpointing)),
        replace(base, optimizer=base.optimizer + in_step, activations=buffers),
    ]


def _state(
    job: Job, held: float, trained: float, largest: float, accelerator: bool
) -> tuple[Estimate, float]:
    """Weights, gradients and optimizer state, and what the update needs for a moment on top."""
    opts, size = job.opts, activations.sizes_of(job)
    is_adam = opts.optim == "adamw_torch"
    if opts.script == TPU:  # sharded over the data axis too
        share = held / job.data_parallel
        return Estimate(4 * share + size.arithmetic * held * 0, 8 * share, 8 * share * is_adam), 0
    if not job.zero:
        weights = held * size.weight + 4 * trained * bool(opts.lora_rank)
        gradients = 2 * largest if opts.low_memory else 4 * trained
        return Estimate(weights, gradients, 8 * trained * is_adam), 4 * largest * (not is_adam)

    zero, ranks, low = job.zero, job.devices, size.weight
    config = zero.for_engine(job.sizes.hidden_size, ranks)["zero_optimization"]
    bucket = config["reduce_bucket_size"] * low * bool(zero.stage)
    held += trained * bool(opts.lora_rank)
    if zero.stage == 0:
        return Estimate(low * held, low * trained, (8 + 4 * (low < 4)) * trained), max(
            4 * trained * (low < 4), low * min(trained, 5e8)
        )
    on_device = not (accelerator and zero.offloads("optimizer"))
    optimizer = on_device * (12 + 4 * zero.offloads("optimizer")) * trained / ranks
    in_step = on_device * 4 * trained / ranks
    weights, gradients = low * held, low * trained + bucket
    if zero.stage >= 2:
        gradients = on_device * low * trained / ranks + bucket + low * largest
    if zero.stage == 3:
        weights = low * held / ranks * (not (accelerator and zero.offloads("param"))) + low * largest * 2
    return Estimate(weights, gradients, optimizer), in_step

"""Estimate the memory of the fullest device: traced activations, and the arithmetic of the model's state.

A step is followed through the moments at which memory can peak, and the largest is the estimate.
The counts are of live tensors; the allocator's slack and the CUDA context come on top (`reserve`).
"""

import json
import re
from dataclasses import asdict, astuple, dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from surefit import remedies
from surefit.architectures import quantized
from surefit.architectures.parts import decoder_of, is_seq2seq
from surefit.base.console import gib
from surefit.job import Job
from surefit.kernels import loss
from surefit.planning import activations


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


class Moments(NamedTuple):
    """Of a step, in their order. The layers' and the embedding's are in the backward pass."""

    at_the_loss: Estimate
    in_last_layer: Estimate
    in_first_layer: Estimate
    in_embedding: Estimate
    at_the_update: Estimate


def trainable_parameters(job: Job) -> int:
    return _counts(job.adapted).trained


class _Counts(NamedTuple):
    total: int
    trained: int
    largest_trained: int
    in_blocks: list[int]  # the sizes of their tensors
    decoder: int
    buffer_bytes: int  # such as GPT-Neo's mask, which each layer has for all its positions


@lru_cache(maxsize=8)  # a plan asks for a hundred estimates
def _counts(model: PreTrainedModel) -> _Counts:
    trained = [parameter.numel() for parameter in model.parameters() if parameter.requires_grad]
    # An encoder-decoder counts as a decoder whose blocks each hold a layer of both halves.
    decoder = model.base_model if is_seq2seq(model.config) else decoder_of(model)
    in_blocks = [p.numel() for name, p in decoder.named_parameters() if re.search(r"\.\d+\.", name)]
    buffers = sum(buffer.nbytes for buffer in model.buffers())
    return _Counts(
        model.num_parameters(), sum(trained), max(trained), in_blocks, decoder.num_parameters(), buffers
    )


def moment_bytes(job: Job) -> float:
    """Of the optimizer's state, for each trained parameter."""
    if job.opts.optim != "adamw_8bit":
        return 8 if job.opts.optim == "adamw_torch" else 0
    tables = {layer.weight for layer in job.adapted.modules() if isinstance(layer, torch.nn.Embedding)}
    trained = [parameter for parameter in job.adapted.parameters() if parameter.requires_grad]
    # Embeddings and small tensors keep float32 moments. The others have a scale for each 256 numbers.
    sizes = [p.numel() * (8 if p in tables or p.numel() < 4096 else 2 + 8 / 256) for p in trained]
    return sum(sizes) / trainable_parameters(job)


def _four_bit_sizes(job: Job) -> list[int]:
    return _sizes_in_four_bits(job.adapted, json.dumps(job.quantization)) if job.opts.load_in_4bit else []


@lru_cache(maxsize=4)
def _sizes_in_four_bits(model: PreTrainedModel, quantization: str) -> list[int]:
    layers = quantized.four_bit_layers(model, json.loads(quantization))
    return [layer.weight.numel() for layer in set(layers.values())]


def frozen_bytes(job: Job) -> float:
    """Of all that an adapter leaves frozen. NF4 has a scale for each 64 numbers."""
    frozen = _counts(job.adapted).total - trainable_parameters(job)
    is_nested = job.opts.use_bnb_nested_quant or (job.quantization or {}).get("bnb_4bit_use_double_quant")
    packed = sum(_four_bit_sizes(job))
    return (frozen - packed) * activations.sizes_of(job).weight + packed * (
        0.5 + (1 if is_nested else 4) / 64
    )


def _trains(layer: torch.nn.Module) -> bool:
    return any(name == "weight" and p.requires_grad for name, p in layer.named_parameters())


def generating_flags(job: Job) -> str:
    """The flags of this job that make it generate text as it evaluates."""
    return " and ".join(f"--{name}" for name in remedies.NO_GENERATION if getattr(job.opts, name))


def largest_part(job: Job, accelerator: bool) -> str:
    """What takes the memory, in words."""
    fullest = estimate(job, accelerator)
    silent = generating_flags(job) and job.with_flags(remedies.NO_GENERATION, job.opts.layout, job.devices)
    if silent and (added := fullest.peak - estimate(silent, accelerator).peak) > 0:
        return f"{generating_flags(job)} adds {gib(added)}, since generating needs the whole model"
    part, size = max(asdict(fullest).items(), key=lambda pair: pair[1])
    return f"the largest part is the {part}, at {gib(size)}"


def estimate(job: Job, accelerator: bool) -> Estimate:
    shares, moments = job.rules.shares(job), []
    for index, share in enumerate(shares):
        # Under 1F1B, a pipeline's stage holds a micro-batch for itself and one for each later stage.
        in_flight = min(len(shares) - index, job.opts.gradient_accumulation_steps)
        moments += job.rules.moments(job, share, _moments(job, share, in_flight, accelerator))
    cache = job.task_rules.sampler_bytes(job)
    if cache or generating_flags(job):
        state = job.rules.state(job, shares[0], accelerator)[0]
        weights = state.weights + job.rules.gathered_to_generate(job, shares[0])
        moments.append(replace(state, weights=weights, gradients=0, activations=cache))
    fullest = max(moments, key=lambda moment: moment.peak)
    held = _counts(job.skeleton).buffer_bytes + job.task_rules.held_bytes(job)
    return Estimate(*map(float, astuple(replace(fullest, weights=fullest.weights + held))))


@dataclass(frozen=True)
class Share:
    """One device's part of the model, in parameters."""

    layers: range
    split: int  # the ranks among which each matrix is divided
    block: float
    embedding: float  # 0 on a stage without it; likewise the head
    head: float
    tied: bool  # whether those two are one tensor here
    held: float
    trained: float
    largest: float  # of the trained tensors


def depth_of(job: Job) -> int:
    return getattr(job.sizes, "num_hidden_layers", 1)


def share_of(job: Job, layers: range, split: int) -> Share:
    counts, depth = _counts(job.skeleton), depth_of(job)
    table = job.skeleton.get_output_embeddings().weight.numel() / split
    embedding, head = table * (layers.start == 0), table * (layers.stop == depth)
    tied = bool(job.adapted.all_tied_weights_keys and embedding and head)
    block = sum(counts.in_blocks) / split / depth
    language = block * len(layers) + embedding + head * (not tied)
    towers = 0
    if embedding:
        # Position tables, Gemma 4's embeddings for each layer and the like.
        language += max(0, counts.decoder - sum(counts.in_blocks) - split * table)
        towers = counts.total - counts.trained
    trained, largest = language, max(embedding, head, max(counts.in_blocks, default=0) / split)
    if job.opts.lora_rank:
        trained, largest = trainable_parameters(job), _counts(job.adapted).largest_trained
    return Share(layers, split, block, embedding, head, tied, language + towers, trained, largest)


def _moments(job: Job, share: Share, in_flight: int, accelerator: bool) -> Moments:
    opts, size = job.opts, activations.sizes_of(job)
    tokens, micro_batches = job.micro_batch_tokens, opts.gradient_accumulation_steps
    rounded = len(share.layers) * share.block * size.weight_copy * job.sizing.keeps_rounded

    traced = job.rules.activations(job, share, tokens, accelerator)
    hidden, by_block = traced.hidden, traced.kept
    if opts.gradient_checkpointing:  # a block keeps only its input, and is computed again for its gradient
        by_block = np.full_like(by_block, 0 if opts.activation_offloading and accelerator else hidden)
    # The pipeline engine has a buffer for each micro-batch that can arrive from each neighbour.
    neighbours = (not share.embedding) + (not share.head)
    buffers = micro_batches * hidden * neighbours
    others = buffers + by_block.sum() * (in_flight - 1)
    kept = others + by_block.sum() + traced.kept_outside
    # While a block runs backward, its input and its output's gradient are there too.
    running = traced.peak + hidden * (1 + opts.gradient_checkpointing)
    running += max(_four_bit_sizes(job), default=0) * size.arithmetic  # one matrix at a time is dequantized
    with_earlier_blocks = by_block.cumsum() - by_block + running

    # Gradients fill up during the backward pass, unless an earlier micro-batch or the engine has left them.
    state, in_update = job.rules.state(job, share, accelerator)
    state = replace(state, weights=state.weights * (1 + (opts.task.frozen_models if opts.task else 0)))
    is_reserved = accumulates(job) or job.rules.reserves_gradients
    start = state if is_reserved else replace(state, gradients=0)
    fills_up = not (is_reserved or opts.low_memory)
    number = 4 if opts.lora_rank and not job.rules.casts_model else size.weight  # of a gradient
    head = number * share.head * _trains(job.adapted.get_output_embeddings())
    embedding = number * share.embedding * _trains(job.adapted.get_input_embeddings())
    # A tied head's gradient waits for the embedding's, which comes last, and the two are added into a third.
    waiting = head if share.tied else 0
    before_embedding = state.gradients + waiting - (embedding if fills_up else 0)

    in_loss = traced.peak_outside - traced.kept_outside + _own_loss_bytes(job, share, tokens)
    at_the_loss = replace(start, activations=kept, loss=in_loss if share.head else 0)
    if job.verdict.reason and not is_seq2seq(job.config):
        # The plain path runs each document backward alone, so the first leaves all the gradients.
        still_there = kept * (1 - job.train.longest_document / tokens)
        later = replace(state, activations=still_there, loss=in_loss)
        at_the_loss = max(at_the_loss, later, key=lambda moment: moment.peak) if still_there else at_the_loss
    in_last_layer = replace(
        start, activations=others + with_earlier_blocks.max(), loss=head if fills_up else waiting
    )
    in_first_layer = replace(state, gradients=before_embedding, activations=others + running[0])
    in_embedding = replace(
        state, gradients=before_embedding + embedding + waiting, activations=others + hidden
    )
    still_kept = kept if opts.low_memory and not share.tied else buffers  # it updates the head at once
    at_the_update = replace(state, optimizer=state.optimizer + in_update, activations=still_kept)
    in_passes = (at_the_loss, in_last_layer, in_first_layer, in_embedding)
    with_copies = [replace(moment, weights=moment.weights + rounded) for moment in in_passes]
    return Moments._make([*with_copies, at_the_update])


def accumulates(job: Job) -> bool:
    """Whether a step can have several micro-batches."""
    if job.fills_micro_batches:
        return job.micro_batch_tokens < job.train.longest_batch(job.global_batch // job.data_parallel)
    return job.opts.gradient_accumulation_steps > 1


def _own_loss_bytes(job: Job, share: Share, tokens: int) -> float:
    """What a task's loss needs beyond the traced one, which is the cross-entropy of a single chunk."""
    if job.task_rules.learns_by_cross_entropy or job.verdict.reason:
        return 0
    targets = activations.targets_of(job, tokens)
    logits = 4 * job.task_rules.more_logits * min(targets, loss.CHUNK) * job.sizes.vocab_size
    # Each chunk's gradient of the head is added to that of the others.
    is_added = targets > loss.CHUNK and _trains(job.adapted.get_output_embeddings())
    return logits + 4 * share.head * is_added

"""Estimate the memory of the fullest device, from traced activations and the size of the model's state.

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
    """The moments of a step at which memory can peak, in order. The middle three are in the backward pass."""

    at_the_loss: Estimate
    in_last_layer: Estimate
    in_first_layer: Estimate
    in_embedding: Estimate
    at_the_update: Estimate


def trainable_parameters(job: Job) -> int:
    return _counts(job.adapted).trained


def trained_in_larger_tensors(job: Job, size: float) -> int:
    """The trained parameters of the blocks that are in tensors of more than this size."""
    return 0 if job.opts.lora_rank else sum(each for each in _counts(job.adapted).in_blocks if each > size)


class _Counts(NamedTuple):
    total: int
    trained: int
    largest_trained: int
    in_blocks: list[int]  # the size of each tensor in the blocks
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
    """The bytes of optimizer state for each trained parameter."""
    if job.opts.optim == "adamw_torch":
        return 8
    if job.opts.optim != "adamw_8bit":
        return 0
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
    """The bytes of all the weights that an adapter leaves frozen."""
    frozen = _counts(job.adapted).total - trainable_parameters(job)
    is_nested = job.opts.use_bnb_nested_quant or (job.quantization or {}).get("bnb_4bit_use_double_quant")
    packed = sum(_four_bit_sizes(job))
    scale_bytes = 1 if is_nested else 4  # NF4 has a scale for each 64 numbers
    return (frozen - packed) * activations.sizes_of(job).weight + packed * (0.5 + scale_bytes / 64)


def _trains(layer: torch.nn.Module) -> bool:
    return any(name == "weight" and p.requires_grad for name, p in layer.named_parameters())


def generating_flags(job: Job) -> str:
    """The flags of this job that make it generate text as it evaluates."""
    return " and ".join(f"--{name}" for name in remedies.NO_GENERATION if getattr(job.opts, name))


def largest_part(job: Job, accelerator: bool) -> str:
    """What takes the memory, in words."""
    fullest = estimate(job, accelerator)
    if flags := generating_flags(job):
        without_generating = job.with_flags(remedies.NO_GENERATION, job.opts.layout, job.devices)
        if without_generating:
            added = fullest.peak - estimate(without_generating, accelerator).peak
            if added > 0:
                return f"{flags} adds {gib(added)}, since generating needs the whole model"
    part, size = max(asdict(fullest).items(), key=lambda pair: pair[1])
    return f"the largest part is the {part}, at {gib(size)}"


def estimate(job: Job, accelerator: bool) -> Estimate:
    shares = job.rules.shares(job)
    moments: list[Estimate] = []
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
    fullest = replace(fullest, weights=fullest.weights + held)
    return Estimate(*map(float, astuple(fullest)))


@dataclass(frozen=True)
class Share:
    """One device's part of the model, in parameters."""

    layers: range
    split: int  # the ranks among which each matrix is divided
    block: float
    embedding: float  # 0 on a pipeline stage that lacks the embedding
    head: float  # 0 on a pipeline stage that lacks the head
    tied: bool  # whether the embedding and the head are one tensor on this device
    held: float  # all of the device's parameters, trained or frozen
    trained: float
    largest: float  # the largest trained tensor


def depth_of(job: Job) -> int:
    return getattr(job.sizes, "num_hidden_layers", 1)


def share_of(job: Job, layers: range, split: int) -> Share:
    counts = _counts(job.skeleton)
    depth = depth_of(job)
    table = job.skeleton.get_output_embeddings().weight.numel() / split
    embedding = table if layers.start == 0 else 0.0
    head = table if layers.stop == depth else 0.0
    tied = bool(job.adapted.all_tied_weights_keys and embedding and head)
    block = sum(counts.in_blocks) / split / depth
    language = block * len(layers) + embedding
    if not tied:
        language += head
    towers = 0
    if embedding:
        # The decoder's other weights, such as position tables and Gemma 4's embeddings for each layer.
        language += max(0, counts.decoder - sum(counts.in_blocks) - split * table)
        towers = counts.total - counts.trained
    if job.opts.lora_rank:
        trained: float = trainable_parameters(job)
        largest: float = _counts(job.adapted).largest_trained
    else:
        trained = language
        largest = max(embedding, head, max(counts.in_blocks, default=0) / split)
    return Share(layers, split, block, embedding, head, tied, language + towers, trained, largest)


def _moments(job: Job, share: Share, in_flight: int, accelerator: bool) -> Moments:
    """Follow one step on a device that holds `share`, and the activations of `in_flight` micro-batches."""
    opts = job.opts
    size = activations.sizes_of(job)
    tokens = job.micro_batch_tokens

    # Activations
    traced = job.rules.activations(job, share, tokens, accelerator)
    hidden = traced.hidden
    by_block = traced.kept
    if opts.gradient_checkpointing:  # a block keeps only its input, and is computed again for its gradient
        by_block = np.full_like(by_block, 0 if opts.activation_offloading and accelerator else hidden)
    # The pipeline engine has a buffer for each micro-batch that can arrive from each neighbouring stage.
    neighbours = 0
    if not share.embedding:
        neighbours += 1
    if not share.head:
        neighbours += 1
    buffers = opts.gradient_accumulation_steps * hidden * neighbours
    of_other_batches = buffers + by_block.sum() * (in_flight - 1)
    kept = of_other_batches + by_block.sum() + traced.kept_outside
    # While a block runs backward, its input and its output's gradient are there too.
    running = traced.peak + hidden * (2 if opts.gradient_checkpointing else 1)
    running += max(_four_bit_sizes(job), default=0) * size.arithmetic  # one matrix at a time is dequantized
    with_earlier_blocks = by_block.cumsum() - by_block + running

    # Gradients fill up during the backward pass, unless an earlier micro-batch or the engine has left them.
    state, in_update = job.rules.state(job, share, accelerator)
    if opts.task:
        state = replace(state, weights=state.weights * (1 + opts.task.frozen_models))
    is_reserved = accumulates(job) or job.rules.reserves_gradients
    start = state if is_reserved else replace(state, gradients=0)
    fills_up = not (is_reserved or opts.low_memory)
    gradient_bytes = 4 if opts.lora_rank and not job.rules.casts_model else size.weight
    head = gradient_bytes * share.head if _trains(job.adapted.get_output_embeddings()) else 0
    embedding = gradient_bytes * share.embedding if _trains(job.adapted.get_input_embeddings()) else 0
    # A tied head's gradient waits for the embedding's, which comes last, and the two are added into a third.
    waiting = head if share.tied else 0
    before_embedding = state.gradients + waiting
    if fills_up:
        before_embedding -= embedding

    # The moments
    in_loss = traced.peak_outside - traced.kept_outside + _own_loss_bytes(job, share, tokens)
    at_the_loss = replace(start, activations=kept, loss=in_loss if share.head else 0)
    if job.verdict.reason and not is_seq2seq(job.config):
        # The plain path runs each document backward alone, so from the second on, all the gradients exist.
        still_there = kept * (1 - job.train.longest_document / tokens)
        later = replace(state, activations=still_there, loss=in_loss)
        if still_there and later.peak > at_the_loss.peak:
            at_the_loss = later
    in_last_layer = replace(
        start, activations=of_other_batches + with_earlier_blocks.max(), loss=head if fills_up else waiting
    )
    in_first_layer = replace(state, gradients=before_embedding, activations=of_other_batches + running[0])
    in_embedding = replace(
        state, gradients=before_embedding + embedding + waiting, activations=of_other_batches + hidden
    )
    # --low_memory updates an untied head as the backward pass starts, while all activations still exist.
    still_kept = kept if opts.low_memory and not share.tied else buffers
    at_the_update = replace(state, optimizer=state.optimizer + in_update, activations=still_kept)

    # 16-bit copies of the weights may be kept for all of a step's passes, but not for its update.
    copies = len(share.layers) * share.block * size.weight_copy if job.sizing.keeps_rounded else 0
    in_passes = (at_the_loss, in_last_layer, in_first_layer, in_embedding)
    with_copies = [replace(moment, weights=moment.weights + copies) for moment in in_passes]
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
    if targets > loss.CHUNK and _trains(job.adapted.get_output_embeddings()):
        return logits + 4 * share.head  # each chunk's gradient of the head is added to that of the others
    return logits

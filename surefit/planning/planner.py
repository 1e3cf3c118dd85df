"""Estimate the memory of the fullest device from shapes alone.

A step is followed through the moments at which memory can peak, and the largest is the estimate.
The counts are of live tensors; the allocator's slack and the CUDA context come on top (`reserve`).
"""

import re
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from surefit.architectures import quantized
from surefit.architectures.parts import decoder_of, is_seq2seq
from surefit.base.errors import Skip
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


def _frozen(job: Job) -> int:
    """A multimodal model's towers."""
    return sum(parameter.numel() for parameter in job.skeleton.parameters() if not parameter.requires_grad)


def trainable_parameters(job: Job) -> int:
    return job.adapted.num_parameters(only_trainable=True)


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
    layers = quantized.four_bit_layers(job.adapted, job.quantization) if job.opts.load_in_4bit else {}
    return [layer.weight.numel() for layer in set(layers.values())]


def frozen_bytes(job: Job) -> float:
    """Of all that an adapter leaves frozen. NF4 has a scale for each 64 numbers."""
    frozen = job.adapted.num_parameters() - trainable_parameters(job)
    is_nested = job.opts.use_bnb_nested_quant or (job.quantization or {}).get("bnb_4bit_use_double_quant")
    packed = sum(_four_bit_sizes(job))
    return (frozen - packed) * activations.sizes_of(job).weight + packed * (
        0.5 + (1 if is_nested else 4) / 64
    )


def _trains(layer: torch.nn.Module) -> bool:
    return any(name == "weight" and p.requires_grad for name, p in layer.named_parameters())


def estimate(job: Job, accelerator: bool) -> Estimate:
    if not len(job.train):
        raise Skip("the data has no target")
    if not all(
        hasattr(job.sizes, name) for name in ("hidden_size", "num_hidden_layers", "num_attention_heads")
    ):
        raise Skip(f"the planner knows transformers only, and not {job.config.model_type}")
    shares, moments = job.rules.shares(job), []
    for index, share in enumerate(shares):
        in_flight = min(
            len(shares) - index, job.opts.gradient_accumulation_steps
        )  # in a pipeline, under 1F1B
        moments += job.rules.moments(job, share, _moments(job, share, in_flight, accelerator))
    cache = job.task_rules.sampler_bytes(job)
    if cache or job.opts.metric or job.opts.sample_prompt:
        state = job.rules.state(job, shares[0], accelerator)[0]
        weights = state.weights + job.rules.gathered_to_generate(job, shares[0])
        moments.append(replace(state, weights=weights, gradients=0, activations=cache))
    fullest = max(moments, key=lambda moment: moment.peak)
    return replace(fullest, weights=fullest.weights + job.task_rules.held_bytes(job))


@dataclass(frozen=True)
class Share:
    """One device's part of the model, in parameters."""

    layers: int
    split: int  # the ranks among which each matrix is divided
    block: float
    embedding: float  # 0 on a stage without it; likewise the head
    head: float
    tied: bool  # whether those two are one tensor here
    held: float
    trained: float
    largest: float  # of the trained tensors


def share_of(job: Job, layers: range, split: int) -> Share:
    shape, model = job.sizes, job.skeleton
    table = shape.vocab_size * shape.hidden_size / split
    embedding, head = table * (layers.start == 0), table * (layers.stop == shape.num_hidden_layers)
    tied = bool(job.adapted.all_tied_weights_keys and embedding and head)
    # An encoder-decoder counts as a decoder whose blocks each hold a layer of both halves.
    decoder = model.base_model if is_seq2seq(job.config) else decoder_of(model)
    in_blocks = [p.numel() / split for name, p in decoder.named_parameters() if re.search(r"\.\d+\.", name)]
    block = sum(in_blocks) / shape.num_hidden_layers
    # Position tables, Gemma 4's embeddings for each layer and the like, and frozen towers.
    others = max(0, decoder.num_parameters() - split * (sum(in_blocks) + table)) * bool(embedding)
    language = block * len(layers) + embedding + head * (not tied) + others
    held = language + _frozen(job) * bool(embedding)
    trained = trainable_parameters(job) if job.opts.lora_rank else language
    largest = max(embedding, head, *in_blocks)
    if job.opts.lora_rank:
        largest = max(parameter.numel() for parameter in job.adapted.parameters() if parameter.requires_grad)
    return Share(len(layers), split, block, embedding, head, tied, held, trained, largest)


def _moments(job: Job, share: Share, in_flight: int, accelerator: bool) -> Moments:
    opts, size = job.opts, activations.sizes_of(job)
    tokens, micro_batches = job.micro_batch_tokens, opts.gradient_accumulation_steps
    rounded = share.layers * share.block * size.weight_copy * job.sizing.keeps_rounded

    # Activations. With checkpointing, a layer keeps only its input, and one layer at a time is recomputed.
    stream = tokens * job.sizes.hidden_size * size.residual
    layer = activations.per_layer(job, tokens, share.split, accelerator)
    layer += 0 if rounded else share.block * size.weight_copy
    per_layer, recomputed = (stream, layer) if opts.gradient_checkpointing else (layer, 0)
    if opts.activation_offloading and accelerator:  # the layer that runs counts its own input
        per_layer = 0
    # The pipeline engine has a buffer for each micro-batch that can arrive from each neighbour.
    neighbours = (not share.embedding) + (not share.head)
    buffers = micro_batches * stream * neighbours
    others = buffers + share.layers * per_layer * (in_flight - 1)
    kept = others + share.layers * per_layer + (activations.per_norm(job, tokens) if share.head else 0)
    working = activations.in_backward(job, tokens, share.split)
    working += max(_four_bit_sizes(job), default=0) * size.arithmetic  # one matrix at a time is dequantized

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

    at_the_loss = replace(start, activations=kept + stream, loss=job.rules.at_loss(job, share, tokens))
    in_last_layer = replace(
        start, activations=kept + working + recomputed, loss=head if fills_up else waiting
    )
    in_first_layer = replace(state, gradients=before_embedding, activations=others + working + layer)
    in_embedding = replace(
        state, gradients=before_embedding + embedding + waiting, activations=others + stream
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


def chunked_loss_bytes(job: Job, share: Share, tokens: int) -> float:
    opts, size, vocabulary = job.opts, activations.sizes_of(job), job.sizes.vocab_size / share.split
    batch = opts.per_device_train_batch_size
    if not share.head:
        return 0
    if is_seq2seq(job.config):  # at most the targets' logits, their log-probabilities, and a gradient
        rows, _, target = activations.padded_shape(job, tokens)
        return 3 * 4 * vocabulary * rows * target
    if job.verdict.reason:  # the model's own loss keeps every token's probabilities
        return 4 * vocabulary * (tokens + 2 * int(job.train.lengths.max()))
    # Grouped by tokens, a micro-batch may hold any number of the step's sequences.
    sequences = job.global_batch if job.groups_by_tokens else batch
    targets = min(tokens, int(np.sort(job.train.sequence_targets)[-sequences:].sum()))
    chunk = min(targets, job.sizing.loss_chunk) * vocabulary
    if opts.arithmetic == "float16" or job.verdict.cap:  # these also need them in float32
        logits = chunk * (4 + 2 * (size.arithmetic == 2) + 4 * bool(job.verdict.cap))  # and the cap's slope
    else:
        logits = chunk * size.arithmetic
    gradient = 4 * share.head + size.arithmetic * min(vocabulary, loss.TILE) * job.sizes.hidden_size
    if copies := job.task_rules.logit_copies:  # each chunk's gradient of the head is added to the others'
        logits = 4 * copies * min(targets, loss.CHUNK) * vocabulary
        gradient = 4 * share.head * (1 + (targets > loss.CHUNK))
    centred_head = share.head * 2 * (size.arithmetic == 2)
    hidden = targets * job.sizes.hidden_size * (4 + size.residual)
    return logits + gradient * _trains(job.adapted.get_output_embeddings()) + centred_head + hidden

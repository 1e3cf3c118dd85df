"""Trace the forward and backward pass of one document through a shallow copy of the real model.

The copy has one block of each kind, and fake weights. Each tensor of the trace is classed by what its size
grows with, so that one trace serves for any depth and any number of tokens.
"""

import copy
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from surefit import fast_path, models, speedups
from surefit.architectures import twins
from surefit.architectures.parts import blocks_of, decoder_of, is_seq2seq, recurrent_layers, sublayers
from surefit.base.errors import Skip, first_line
from surefit.data.batches import MicroBatch, Split
from surefit.data.schema import IGNORED
from surefit.data.seq2seq import sides
from surefit.forward import summed_loss, to_device, token_losses
from surefit.job import Job
from surefit.kernels import attention, loss, padded, recomputing
from surefit.planning import devices
from surefit.planning.recorder import Allocation, Operation, Place, Recorder, kernels_of_a_gpu

# Limits on the tokens of a traced document.
SHORTEST = 16
LONGEST_RECURRENT = 256  # a recurrent layer runs more operations for a longer document
LONGEST_SCAN = 64  # the first Mamba runs several operations for each token, and pads nothing


class Grows(IntEnum):
    """What the size of a tensor grows with."""

    NOTHING = 0  # a weight's gradient, or its 16-bit copy
    TOKENS = 1
    SCORES = 2  # the square of a document's length
    TARGETS = 3
    LOGITS = 4  # the targets in one chunk of the loss


class Setting(NamedTuple):
    """All that a trace depends on, beside the model."""

    lengths: tuple[int, ...]  # the tokens of a document, or of an encoder-decoder's source and target
    verdict: fast_path.Verdict
    frozen_dtype: torch.dtype
    trained_dtype: torch.dtype
    autocast_dtype: torch.dtype | None
    on_gpu: bool
    kernel: str
    has_speedups: bool
    reorders_adapters: bool
    is_compiled: bool
    chunks_mlps: bool
    has_own_loss: bool


@dataclass(eq=False)  # hashed by its identity, so that what is computed from it can be cached
class Trace:
    lengths: tuple[int, ...]
    tokens: int
    targets: int
    blocks: list[int]  # for each block that the real model runs, the traced one that is like it
    runs: Counter[int]  # how often each traced block ran: a looped model runs some several times
    hidden_bytes: int  # of what one block hands to the next
    backward_starts: int  # the index of the first operation of the backward pass
    operations: list[Operation]
    allocations: list[Allocation]
    growth: dict[tuple[tuple[int, ...], bool], Grows]  # by a shape, and whether it is inside a block

    def grows(self, shape: tuple[int, ...], place: Place) -> Grows:
        return self.growth[shape, place.block is not None]

    def repeats(self, block: int | None) -> float:
        """How many times the real model does what the trace shows of this block."""
        return self.blocks.count(block) / self.runs[block] if block in self.runs and block is not None else 1


def trace(job: Job, on_gpu: bool) -> Trace:
    """The trace of the job's model, which is cached. Raises Skip if the model cannot run on fake tensors."""
    if not len(job.train):
        raise Skip("the data has no target")
    opts = job.opts
    arithmetic = getattr(torch, opts.arithmetic)
    casts_model = job.rules.casts_model or opts.low_memory
    has_flash = on_gpu and arithmetic != torch.float32 and devices.has_bf16(job)
    setting = Setting(
        lengths=_lengths(job),
        verdict=job.verdict,
        frozen_dtype=arithmetic if casts_model else models.weight_dtype(job),
        trained_dtype=arithmetic if casts_model else torch.float32,
        autocast_dtype=None if casts_model or arithmetic == torch.float32 else arithmetic,
        on_gpu=on_gpu,
        kernel=attention.VARLEN if has_flash else attention.LOOP,
        has_speedups=job.has_speedups,
        reorders_adapters=bool(opts.lora_rank) and not (casts_model and job.rules.partitions_weights),
        is_compiled=opts.torch_compile,
        chunks_mlps=opts.activation_offloading and not opts.torch_compile,
        has_own_loss=not job.task_rules.learns_by_cross_entropy,
    )
    traced = _trace_or_reason(job.adapted, setting)
    if isinstance(traced, str):
        raise Skip(f"there is no estimate, since this {job.config.model_type} cannot be traced: {traced}")
    return traced


@lru_cache(maxsize=1)  # every estimate calls this function, which goes through all the data
def longest_sides(train: Split) -> tuple[int, int]:
    """The lengths of an encoder-decoder's longest source and longest target."""
    if not train.noise:
        return int((train.lengths - train.targets).max()), int(train.targets.max())
    (noised,) = train.batch(np.argsort(train.sequence_lengths)[-1:]).documents()
    source, target, _ = sides(*noised)
    return len(source), len(target)


def _lengths(job: Job) -> tuple[int, ...]:
    if is_seq2seq(job.config):
        return longest_sides(job.train)
    if is_recurrent(job.skeleton):  # such layers pad short documents, so the usual length matters
        scans = any(hasattr(layer, "dt_proj") for layer in recurrent_layers(blocks_of(job.skeleton)))
        limit = LONGEST_SCAN if scans else LONGEST_RECURRENT
        return (min(limit, int(job.train.lengths.mean())),)
    return (job.train.longest_document,)


@lru_cache(maxsize=4)
def is_recurrent(model: PreTrainedModel) -> bool:
    has_attention = any(type(layer).__name__.endswith("Attention") for layer in sublayers(model))
    return bool(recurrent_layers(blocks_of(model))) or not has_attention or model.config.model_type == "rwkv"


@lru_cache(maxsize=32)
def _trace_or_reason(model: PreTrainedModel, setting: Setting) -> Trace | str:
    """The trace, or why there is none. The reason is returned and not raised, so that it is cached too."""
    try:
        with torch.enable_grad(), torch.random.fork_rng([]):
            return _trace(model, setting)
    except Exception as error:  # each architecture needs real numbers in its own way
        return first_line(error)


def _trace(real: PreTrainedModel, setting: Setting) -> Trace:
    recorder = Recorder()
    blocks, like = _blocks(real)
    model, copies = _shallow_copy(real, blocks, like, recorder, setting)
    _prepare(model, setting)
    called: list[int] = []
    hidden_bytes: list[int] = []
    for number, block in enumerate(copies):
        block.register_forward_pre_hook(lambda *_, number=number: called.append(number))
        if like[number] == number:
            _follow(block, number, recorder)
            block.register_forward_hook(lambda _, __, output: hidden_bytes.append(_hidden(output).nbytes))

    weight_shapes = _weight_shapes(model)
    lengths = tuple(_unlike(max(SHORTEST, length), weight_shapes) for length in setting.lengths)
    if is_seq2seq(model.config):  # two rows, so that one is padded and attention needs a mask
        source, target = lengths
        documents = [_document(source, target), _document(source - 1, target)]
        targets = 2 * target
    else:
        targets = _unlike(min(lengths[0] - 2, loss.CHUNK), weight_shapes)
        documents = [_document(lengths[0] - targets, targets)]
    batch = to_device(MicroBatch.of(documents), torch.device("cpu"))

    is_plain = bool(setting.verdict.reason)
    dtype = setting.autocast_dtype
    losses_of = token_losses if setting.has_own_loss else summed_loss
    with kernels_of_a_gpu() if setting.on_gpu else nullcontext(), recorder:
        with torch.autocast("cpu", dtype, enabled=dtype is not None, cache_enabled=is_plain):
            summed = losses_of(model, batch).sum()
        backward_starts = len(recorder.operations)
        summed.backward()
    # The allocations are copied while the gradients still exist, so that those are not marked as freed.
    allocations = [copy.copy(each) for each in recorder.allocations]

    vocabulary = len(model.get_output_embeddings().weight)
    is_chunked = not is_plain or padded.has_chunked_loss(model)

    def growth(shape: tuple[int, ...], in_block: bool) -> Grows:
        if tuple(sorted(shape)) in weight_shapes:
            return Grows.NOTHING
        if is_chunked and not in_block and vocabulary in shape:
            return Grows.LOGITS
        if is_chunked and not in_block and targets in shape:
            return Grows.TARGETS
        # An attention sink adds one column to the scores.
        if shape[-2:] in ((lengths[0], lengths[0]), (lengths[0], lengths[0] + 1)):
            return Grows.SCORES
        return Grows.TOKENS

    shapes = {each.shape for each in allocations}
    shapes |= {shape for operation in recorder.operations for shape, _ in operation.moved}
    table = {(shape, in_block): growth(shape, in_block) for shape in shapes for in_block in (False, True)}
    return Trace(
        lengths=lengths,
        tokens=len(documents) * sum(lengths),
        targets=targets,
        blocks=[like[number] for number in called],
        runs=Counter(called),
        hidden_bytes=max(hidden_bytes, default=0),
        backward_starts=backward_starts,
        operations=recorder.operations,
        allocations=allocations,
        growth=table,
    )


def _document(prompt: int, answer: int) -> tuple[np.ndarray, np.ndarray]:
    ids = np.full(prompt + answer, 3)  # any id will do but the padding token's, which is seldom 3
    return ids, np.where(np.arange(len(ids)) < prompt, IGNORED, ids)


@lru_cache(maxsize=4)
def _blocks(model: PreTrainedModel) -> tuple[list[Module], list[int]]:
    """The blocks in their order, and for each the number of the first one that is like it."""
    if is_seq2seq(model.config):
        blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        kinds: list[Any] = [None] * len(blocks)
    else:
        blocks, kinds = list(blocks_of(model)), twins.kinds_of_layers(model)
    weights = [[(name, p.shape, p.requires_grad) for name, p in block.named_parameters()] for block in blocks]
    kinds = list(zip(kinds, weights, strict=True))
    return blocks, [kinds.index(kind) for kind in kinds]


@lru_cache(maxsize=4)
def windows(model: PreTrainedModel) -> dict[int, int | None]:
    """For each block, the number of keys that a token attends to, if that is limited."""
    usual = getattr(model.config.get_text_config(), "sliding_window", None)
    first_sublayers = (next(iter(sublayers(block)), None) for block in _blocks(model)[0])
    return {number: getattr(layer, "sliding_window", usual) for number, layer in enumerate(first_sublayers)}


class _Skipped(Module):
    """Stands in for a block that is like an earlier one.

    It returns its input, in the form of that earlier block's output.
    """

    def __init__(self, block: Module) -> None:
        super().__init__()
        vars(self)["block"] = block  # not as a submodule, which would be changed along with the copy
        self.other_outputs: tuple | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.block, name)  # a decoder may ask a block for its type

    def imitate(self, _block: Module, _inputs: tuple, output: Any) -> None:
        self.other_outputs = None if isinstance(output, torch.Tensor) else tuple(output[1:])

    def forward(self, hidden_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        others, self.other_outputs = self.other_outputs, None  # holding them would keep their memory
        return hidden_states if others is None else (hidden_states, *others)


def _shallow_copy(
    real: PreTrainedModel, blocks: list[Module], like: list[int], recorder: Recorder, setting: Setting
) -> tuple[PreTrainedModel, list[Module]]:
    """A copy of the model with fake weights, in which repeated blocks are skipped.

    Also returns its blocks.
    """
    skipped = {number: _Skipped(block) for number, block in enumerate(blocks) if like[number] != number}
    copies: dict[int, Any] = {id(blocks[number]): stand_in for number, stand_in in skipped.items()}
    model = copy.deepcopy(real, copies)
    own_blocks = [copies[id(block)] for block in blocks]
    for number, stand_in in skipped.items():
        own_blocks[like[number]].register_forward_hook(stand_in.imitate)

    fakes: dict[torch.Tensor, torch.Tensor] = {}  # tied weights stay tied
    for parameter in model.parameters():
        dtype = setting.trained_dtype if parameter.requires_grad else setting.frozen_dtype
        fakes[parameter] = torch.nn.Parameter(recorder.stand_in(parameter, dtype), parameter.requires_grad)
    for buffer in model.buffers():
        fakes[buffer] = recorder.stand_in(buffer, buffer.dtype)
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            tensors.update({name: fakes[tensor] for name, tensor in tensors.items() if tensor is not None})
    return model.train(), own_blocks


def _prepare(model: PreTrainedModel, setting: Setting) -> None:
    """Apply the changes that `models.configure` and the scripts make to the real model."""
    if implementation := models.build_settings(model.config, "", False).get("attn_implementation"):
        model.set_attn_implementation(implementation)
    # The first block stands for later ones, whose input needs a gradient even if the embedding is frozen.
    model.enable_input_require_grads()
    if setting.verdict.reason:
        return
    fast_path.prepare(model, setting.verdict, setting.kernel)
    if setting.has_speedups:
        speedups.share_inputs(model)
        speedups.fuse_gelu(model)
        speedups.fuse_norms(model)
        speedups.recompute_gates(model)
        if setting.reorders_adapters:
            speedups.reorder_adapters(model)
    # The speed-ups stand in for the compiler. But it keeps the down projection's input, which they recompute.
    if setting.is_compiled:
        for layer in model.modules():
            vars(layer).pop("frozen_product_is_last", None)
    if setting.chunks_mlps:
        recomputing.chunk_mlps(decoder_of(model))


def _follow(block: Module, number: int, recorder: Recorder) -> None:
    """Add hooks that tell the recorder as the forward pass enters and leaves a block and its sublayers."""

    def enter(place: Place, *_: Any) -> None:
        recorder.enter(place)

    block.register_forward_pre_hook(partial(enter, Place(number)))
    block.register_forward_hook(partial(enter, Place()))
    for sublayer in sublayers(block):
        sublayer.register_forward_pre_hook(partial(enter, Place(number, in_sublayer=True)))
        sublayer.register_forward_hook(partial(enter, Place(number)))


def _hidden(output: Any) -> torch.Tensor:
    return output if isinstance(output, torch.Tensor) else output[0]


def _weight_shapes(model: PreTrainedModel) -> set[tuple[int, ...]]:
    """The shapes of the matrices, of each expert's part, and of the tiles of the head's gradient.

    Each shape is sorted, so that a transposed matrix matches too.
    """
    shapes = [tuple(parameter.shape) for parameter in model.parameters()]
    shapes += [shape[1:] for shape in shapes]
    vocabulary, width = model.get_output_embeddings().weight.shape
    shapes += [(loss.TILE, width), (vocabulary % loss.TILE, width)]
    return {tuple(sorted(shape)) for shape in shapes if len(shape) > 1 and 1 not in shape}


def _unlike(length: int, weight_shapes: set[tuple[int, ...]]) -> int:
    """The longest length up to `length` that divides no side of a weight.

    With such a length, a tensor's shape tells whether it is an activation or belongs to a weight.
    """
    sides = {side for shape in weight_shapes for side in shape if side}
    for candidate in range(length, 1, -1):
        if all(side % candidate for side in sides):
            return candidate
    return length

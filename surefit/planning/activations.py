"""Estimate the activation memory of a micro-batch, by scaling a trace to the micro-batch's tokens."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from surefit.architectures.parts import is_seq2seq
from surefit.job import Job
from surefit.kernels import loss
from surefit.planning import tracing
from surefit.planning.tracing import Grows, Trace

OUTSIDE = -1  # the block number of whatever is allocated before or after the blocks


class Sizes(NamedTuple):
    """Bytes per number."""

    weight: int
    arithmetic: int  # in the compute dtype
    weight_copy: int  # autocast makes a 16-bit copy of each weight that it uses


def sizes_of(job: Job) -> Sizes:
    opts = job.opts
    computes_in_16_bits = opts.arithmetic != "float32"
    if job.rules.casts_model:
        return Sizes(2, 2, 0) if computes_in_16_bits else Sizes(4, 4, 0)
    weight = 2 if opts.low_memory or (opts.lora_rank and job.frozen_dtype != "float32") else 4
    if not computes_in_16_bits:
        return Sizes(weight, weight, 0)
    needs_cast = weight == 4 or (opts.lora_rank and job.frozen_dtype != opts.arithmetic)
    is_copied = needs_cast and not (opts.load_in_4bit or job.rules.rounds_weights)
    return Sizes(weight, 2, 2 if is_copied else 0)


class Activations(NamedTuple):
    """In bytes. The arrays have a number for each block of the real model."""

    hidden: float  # what one block hands to the next
    kept: np.ndarray  # what a block saves for its backward pass
    peak: np.ndarray  # what a block holds while it runs: its saved tensors and its temporaries
    kept_outside: float  # what is saved before and after the blocks
    peak_outside: float  # the peak outside the blocks, which is in the loss


class _Lifetimes(NamedTuple):
    """Each array has a number for each allocation of a trace."""

    size: np.ndarray
    grows: np.ndarray
    block: np.ndarray
    in_sublayer: np.ndarray
    made: np.ndarray
    freed: np.ndarray


@lru_cache(maxsize=32)
def _lifetimes(trace: Trace) -> _Lifetimes:
    """The trace's allocations, up to the embedding's backward pass.

    The blocks' weight gradients are left out, since the planner counts them.
    """
    in_blocks = [time for time, each in enumerate(trace.operations) if each.place.block is not None]
    end = max(in_blocks, default=len(trace.operations))
    rows = []
    for each in trace.allocations:
        block = OUTSIDE if each.place.block is None else each.place.block
        is_gradient = each.freed is None and each.made >= trace.backward_starts
        if each.made <= end and not (is_gradient and block != OUTSIDE):
            freed = end + 1 if each.freed is None else min(each.freed, end + 1)
            grows = trace.grows(each.shape, each.place)
            rows.append((each.size, grows, block, each.place.in_sublayer, each.made, freed))
    return _Lifetimes(*np.array(rows).T)


def targets_of(job: Job, tokens: int) -> int:
    """The most targets in a micro-batch of this many tokens.

    If micro-batches are grouped by tokens, one may hold any number of the step's sequences.
    """
    sequences = job.global_batch if job.groups_by_tokens else job.opts.per_device_train_batch_size
    return min(tokens, job.train.most_targets(sequences))


def _scales(job: Job, trace: Trace, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """For each class of `Grows`, how much larger a real tensor is than the traced one.

    The first array is for tensors that autograd saves, and the second for temporaries.
    """
    if is_seq2seq(job.config):  # rows are padded to one length, and run together
        rows = round(tokens / job.train.longest_batch(1)) if job.opts.micro_batch_tokens else 0
        rows = rows or job.opts.per_device_train_batch_size
        source, target = tracing.longest_sides(job.train)
        batch = rows * (source + target) / trace.tokens
        targets = rows * target
        kept = temporary = [batch, batch]
    else:
        (length,) = trace.lengths
        batch = tokens / length
        document = job.train.longest_document / length
        targets = targets_of(job, tokens)
        # Attention takes one document at a time, and on the plain path the whole model does.
        kept = [batch, batch * document]
        temporary = [document if job.verdict.reason else batch, document**2]
    chunk = job.sizing.loss_chunk if job.task_rules.learns_by_cross_entropy else loss.CHUNK
    of_the_loss = [targets / trace.targets, min(targets, chunk) / min(trace.targets, loss.CHUNK)]
    return np.array([1, *kept, *of_the_loss]), np.array([1, *temporary, *of_the_loss])


def of_micro_batch(job: Job, tokens: int, split: int, accelerator: bool) -> Activations:
    """`split` is the number of ranks among which heads, MLPs and the vocabulary are divided."""
    trace = tracing.trace(job, accelerator)
    life = _lifetimes(trace)
    is_kept = (life.made < trace.backward_starts) & (life.freed > trace.backward_starts)
    if_kept, if_temporary = _scales(job, trace, tokens)
    size = life.size * np.where(is_kept, if_kept[life.grows], if_temporary[life.grows])

    is_of_a_weight = life.grows == Grows.NOTHING
    is_outside = life.block == OUTSIDE
    if tracing.is_recurrent(job.skeleton) and not job.verdict.reason:
        # Recurrent layers run one document at a time, so their temporaries are only as large as the longest.
        is_recurrent = ~is_outside & (life.in_sublayer == 0) & (life.grows == Grows.TOKENS)
        size[is_recurrent & ~is_kept] *= job.train.longest_document / tokens
    size[is_of_a_weight | (life.grows == Grows.LOGITS) | (life.in_sublayer == 1)] /= split
    # If there are no 16-bit copies, or they last for the whole step, they are not among the activations.
    if job.sizing.keeps_rounded or not sizes_of(job).weight_copy:
        size[is_of_a_weight & is_kept & ~is_outside] = 0

    def peak(members: np.ndarray) -> float:
        times = life.freed.max() + 1
        made = np.bincount(life.made[members], size[members], times)
        freed = np.bincount(life.freed[members], size[members], times)
        return (made - freed).cumsum().max()

    kept = {block: size[is_kept & (life.block == block)].sum() for block in set(trace.blocks)}
    each_run = {block: kept[block] / trace.runs[block] for block in kept}
    peaks = {block: peak(life.block == block) - kept[block] + each_run[block] for block in kept}
    return Activations(
        hidden=trace.hidden_bytes * if_kept[Grows.TOKENS],
        kept=np.array([each_run[block] for block in trace.blocks] or [0]),
        peak=np.array([peaks[block] for block in trace.blocks] or [0]),
        kept_outside=size[is_kept & is_outside & (life.grows == Grows.TOKENS)].sum(),
        peak_outside=peak(is_outside),
    )

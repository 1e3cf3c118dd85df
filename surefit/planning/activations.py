"""The bytes that a micro-batch's passes hold, from a trace that is scaled to the micro-batch's tokens."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from surefit.architectures.parts import is_seq2seq
from surefit.job import Job
from surefit.kernels import loss
from surefit.planning import tracing
from surefit.planning.tracing import Grows, Trace

OUTSIDE = -1  # of the blocks


class Sizes(NamedTuple):
    """Bytes per number."""

    weight: int
    arithmetic: int
    weight_copy: int  # autocast makes a 16-bit copy of each weight that it uses


def sizes_of(job: Job) -> Sizes:
    opts = job.opts
    sixteen = opts.arithmetic != "float32"
    if job.rules.casts_model:
        return Sizes(2, 2, 0) if sixteen else Sizes(4, 4, 0)
    weight = 2 if opts.low_memory or (opts.lora_rank and job.frozen_dtype != "float32") else 4
    casts = sixteen and (weight == 4 or (bool(opts.lora_rank) and job.frozen_dtype != opts.arithmetic))
    casts = casts and not (opts.load_in_4bit or job.rules.rounds_weights)
    return Sizes(weight, 2 if sixteen else weight, 2 * casts)


class Activations(NamedTuple):
    """In bytes. The arrays have a number for each block of the real model."""

    hidden: float  # what one block hands to the next
    kept: np.ndarray  # by a block, for its backward pass
    peak: np.ndarray  # of a block while it runs: what it keeps, and its temporaries
    kept_outside: float  # before and after the blocks
    peak_outside: float  # which is in the loss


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
    """Up to the embedding's backward pass, and without the blocks' gradients, which the planner counts."""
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
    """The most that a micro-batch has. Grouped by tokens, it may hold any number of the step's sequences."""
    sequences = job.global_batch if job.groups_by_tokens else job.opts.per_device_train_batch_size
    return min(tokens, job.train.most_targets(sequences))


def _scales(job: Job, trace: Trace, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """How much larger than in the trace each class of `Grows` is: if autograd keeps it, and if not."""
    if is_seq2seq(job.config):  # rows are padded to one length, and run together
        rows = round(tokens / job.train.longest_batch(1)) if job.opts.micro_batch_tokens else 0
        rows = rows or job.opts.per_device_train_batch_size
        source, target = tracing.longest_sides(job.train)
        batch, targets = rows * (source + target) / trace.tokens, rows * target
        kept = temporary = [batch, batch]
    else:
        (length,) = trace.lengths
        batch, document = tokens / length, job.train.longest_document / length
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

    is_of_a_weight, is_outside = life.grows == Grows.NOTHING, life.block == OUTSIDE
    if tracing.is_recurrent(job.skeleton) and not job.verdict.reason:  # these layers go document by document
        is_recurrent = ~is_outside & (life.in_sublayer == 0) & (life.grows == Grows.TOKENS)
        size[is_recurrent & ~is_kept] *= job.train.longest_document / tokens
    size[is_of_a_weight | (life.grows == Grows.LOGITS) | (life.in_sublayer == 1)] /= split
    if job.sizing.keeps_rounded or not sizes_of(job).weight_copy:  # the copies are made elsewhere
        size[is_of_a_weight & is_kept & ~is_outside] = 0

    def peak(members: np.ndarray) -> float:
        times = life.freed.max() + 1
        made = np.bincount(life.made[members], size[members], times)
        return (made - np.bincount(life.freed[members], size[members], times)).cumsum().max()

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

"""Choose the micro-batch size, the loss's chunk size and weight caching from a device's free memory.

The block size follows the device's whole memory, since other processes must not change which rows train.
"""

import copy
import math
from bisect import bisect_left
from contextlib import suppress
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from surefit import forward, speedups
from surefit.base import console, machine
from surefit.base.errors import Skip, UserError
from surefit.data import prefixes
from surefit.job import Job, Sizing
from surefit.kernels.shards import shard_of
from surefit.planning import activations, devices, planner
from surefit.planning.devices import Capacity

SHARE_OF_MEMORY = 0.9  # the planner is accurate to a tenth
CUDA_CONTEXT_BYTES = 0.75 * 2**30  # what the driver and our own process may hold of an idle card
MOST_TOKENS = 16384  # beyond this, a larger micro-batch is no faster
TOKEN_STEP = 256  # between the micro-batch sizes that are tried
CPU_TOKENS = 512  # enough to keep a CPU at full speed
PREFIXES_TO_A_MICRO_BATCH = 16  # on a CPU, a micro-batch is so many times as long as a shared prefix
LOSS_CHUNKS = (8192, 4096, 2048, 1024)


def from_free_memory(job: Job, model: PreTrainedModel, share: float = SHARE_OF_MEMORY) -> Sizing:
    """The fastest sizing whose estimated peak is within `share` of what the device has free.

    If none is, the batch flags stand.
    Whatever else the script has put on the GPU by now counts as taken. Every rank calls this.
    """
    if job.sizing != Sizing():  # the script has chosen for itself
        return job.sizing
    trial = copy.copy(job)
    room = devices.capacity(job)
    trial.has_speedups = job.opts.torch_compile or speedups.save_memory_in(model)
    trial.shares_prefixes = forward.shares_prefixes(model)
    if torch.cuda.is_available():
        room = replace(room, size=room.size - _held_beside(job, model) - _held_by_other_processes())
    by_rank = job.ranks.gather(list(choose(trial, room, share)))
    trial.sizing = Sizing._make(map(min, zip(*by_rank, strict=True)))  # each field's minimum over the ranks
    if trial.sizing.tokens and job.ranks.first:
        console.say(describe(trial))
    return trial.sizing


def describe(job: Job) -> str:
    return (
        f"micro-batches of up to {job.micro_batch_tokens:,} tokens; --micro_batch_tokens sets another limit"
    )


def _held_beside(job: Job, model: PreTrainedModel) -> int:
    """Bytes of this process's tensors that the planner does not count, such as a model that a user added."""
    parts = (getattr(parameter, "ds_tensor", parameter) for parameter in model.parameters())  # ZeRO-3's shard
    copies = 1 + (job.opts.task.frozen_models if job.opts.task else 0)
    counted = copies * sum(shard_of(part).local.nbytes for part in parts) + job.task_rules.held_bytes(job)
    return max(0, torch.cuda.memory_allocated() - int(counted))


def _held_by_other_processes() -> int:
    """The bytes that other processes hold on this GPU.

    They are rounded up to whole GiB, so that a rerun splits its steps as before.
    """
    used = machine.gpus()[torch.cuda.current_device()].used - torch.cuda.memory_reserved()
    return math.ceil(max(0, used - CUDA_CONTEXT_BYTES) / 2**30) * 2**30


def choose(job: Job, room: Capacity | None = None, share: float = SHARE_OF_MEMORY) -> Sizing:
    """The sizing for a device with this much room.

    By default, that is the job's own device when it is empty.
    """
    room = room or devices.capacity(job)
    if job.rules.pads_rows or job.verdict.reason:  # only the fast path packs rows
        return Sizing()
    if job.opts.lora_rank and not (job.rules.casts_model or room.accelerator):
        return _for_an_adapter_on_cpu(job)
    try:
        return _largest_that_fits(job, room, share)
    except (Skip, UserError):  # the `memory` check tells why there is no estimate
        return Sizing()


def _may_choose_tokens(job: Job) -> bool:
    is_possible = job.groups_by_tokens and "micro_batch_tokens" in job.opts.layout.supported_flags
    return is_possible and not job.opts.micro_batch_tokens


def _for_an_adapter_on_cpu(job: Job) -> Sizing:
    """Small micro-batches: few tokens keep a CPU busy, and an adapter's gradients cost nothing to add up."""
    tokens = max(CPU_TOKENS, job.train.longest_batch(1))
    if job.shares_prefixes:  # each micro-batch computes the common prefix again, so that must be a small part
        documents = [ids for ids, _ in job.train.batch(job.sequences(1)).documents()]
        prefix = min((prefixes.common_length(documents[0], ids) for ids in documents[1:]), default=0)
        tokens = max(tokens, min(PREFIXES_TO_A_MICRO_BATCH * prefix, MOST_TOKENS))
    is_smaller = tokens < job.train.longest_batch(job.opts.per_device_train_batch_size)
    return Sizing(tokens) if is_smaller and _may_choose_tokens(job) else Sizing()


def _largest_that_fits(job: Job, room: Capacity, share: float) -> Sizing:
    trial = copy.copy(job)
    chosen = Sizing()
    free = room.size - room.reserve

    def peak(sizing: Sizing) -> float:
        trial.sizing = sizing
        return planner.estimate(trial, room.accelerator).peak

    def fits(sizing: Sizing) -> bool:
        return peak(sizing) <= share * free

    # Without checkpointing, autograd holds the weights' 16-bit copies at the peak, so keeping them is free.
    if _can_keep_16_bit_copies(job) and not job.opts.gradient_checkpointing:
        with_copies = Sizing(keeps_rounded=True)
        is_free = peak(with_copies) <= peak(chosen) + 1  # one byte, for the rounding of the estimates
        if is_free or fits(with_copies):
            chosen = with_copies
    if not room.accelerator:
        return chosen

    larger = [chosen._replace(tokens=tokens) for tokens in _larger_micro_batches(job)]
    count_that_fit = bisect_left(larger, True, key=lambda sizing: not fits(sizing))
    if count_that_fit:
        chosen = larger[count_that_fit - 1]

    # In fp16 the head's gradient is the mean over a chunk, which would underflow for a larger chunk.
    if not job.opts.fp16:
        for size in LOSS_CHUNKS:
            with_larger_chunk = chosen._replace(loss_chunk=size)
            if fits(with_larger_chunk):
                chosen = with_larger_chunk
                break

    with_copies = chosen._replace(keeps_rounded=True)
    return with_copies if _can_keep_16_bit_copies(job) and fits(with_copies) else chosen


def _can_keep_16_bit_copies(job: Job) -> bool:
    is_rounded = activations.sizes_of(job).weight_copy and not job.opts.lora_rank
    return bool(is_rounded) and planner.accumulates(job)


def _larger_micro_batches(job: Job) -> list[int]:
    """The numbers of tokens to try, in rising order, up to what the flags allow: a batch of full blocks."""
    opts, longest = job.opts, job.train.longest_batch
    if not _may_choose_tokens(job) or opts.gradient_accumulation_steps == 1:
        return []
    size = opts.per_device_train_batch_size
    most = min(size * job.block_size, MOST_TOKENS, longest(size * opts.gradient_accumulation_steps))
    return [longest(size), *reversed(range(most, longest(size), -TOKEN_STEP))]


# The default block size: enough for the longest example, as far as the memory allows.


def fit_block_size(job: Job) -> None:
    """Lower the block size, and so leave out the longest few rows, if that makes the run fit.

    If no size fits, the `memory` check says what to change.
    """
    sources = [source for split in job.splits for source in split.sources]
    sizes = [size for size in job.block_sizes() if not any(each.loses_many(size) for each in sources)]
    chosen = job.block_size
    if len(sizes) > 1:
        with suppress(Skip, UserError):  # `memory` tells why there is no estimate
            chosen = _largest_block_that_fits(job, sizes) or chosen
    agreed = min(job.ranks.gather(chosen))
    if agreed != job.block_size:
        job.set_block_size(agreed)


def _largest_block_that_fits(job: Job, sizes: list[int]) -> int | None:
    trial = copy.copy(job)
    room = devices.capacity(job)

    def overflows(size: int) -> bool:
        trial.set_block_size(size)
        return planner.estimate(trial, room.accelerator).peak > room.size - room.reserve

    if not overflows(sizes[-1]):
        return sizes[-1]
    count_that_fit = bisect_left(sizes, True, key=overflows)
    return sizes[count_that_fit - 1] if count_that_fit else None

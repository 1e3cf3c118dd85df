"""Size a step for its device: the memory that a run leaves free is spent on speed."""

import copy
from bisect import bisect_left
from contextlib import suppress

from surefit.base.errors import Skip, UserError
from surefit.job import Job, Sizing
from surefit.planning import activations, planner

SHARE_OF_MEMORY = 0.9  # the planner is held to within a tenth
MOST_TOKENS = 16384  # beyond this, moving the weights is no cost worth the memory
TOKEN_STEP, CPU_TOKENS = 256, 512
LOSS_CHUNKS = (8192, 4096, 2048, 1024)


def choose(job: Job, room: planner.Capacity, is_known: bool = True) -> Sizing:
    """`is_known` says that the script holds no more than the planner counts: no second model, for one."""
    trial, chosen, opts = copy.copy(job), Sizing(), job.opts

    def peak(sizing: Sizing) -> float:
        trial.sizing = sizing
        return planner.estimate(trial, room.accelerator).peak

    def fits(sizing: Sizing) -> bool:
        return peak(sizing) <= limit

    if opts.layout.on_jax or job.verdict.reason:
        return chosen
    # A CPU is at full speed with few tokens, and an adapter's gradients cost nothing to add up.
    is_cheap_to_split = opts.lora_rank and not job.zero and not room.accelerator
    if is_cheap_to_split and is_known and job.groups_by_tokens and not opts.micro_batch_tokens:
        tokens = max(CPU_TOKENS, job.train.longest_batch(1))
        return (
            Sizing(tokens) if tokens < job.train.longest_batch(opts.per_device_train_batch_size) else chosen
        )
    with suppress(Skip, UserError):  # the `memory` check tells why there is no estimate
        if (least := peak(chosen)) > room.size - room.reserve:
            return chosen
        limit = max(least + 1, min(SHARE_OF_MEMORY * room.size, room.size - room.reserve))
        # Without checkpointing, autograd holds these copies for most of the time anyway.
        if _can_keep_rounded(job) and not opts.gradient_checkpointing and fits(Sizing(keeps_rounded=True)):
            chosen = Sizing(keeps_rounded=True)
        if not (room.accelerator and is_known):
            return chosen
        larger = [chosen._replace(tokens=tokens) for tokens in _larger_micro_batches(job)]
        fitting = bisect_left(larger, True, key=lambda sizing: not fits(sizing))
        chosen = larger[fitting - 1] if fitting else chosen
        chosen = next(filter(fits, (chosen._replace(loss_chunk=size) for size in LOSS_CHUNKS)), chosen)
        if _can_keep_rounded(job) and fits(chosen._replace(keeps_rounded=True)):
            chosen = chosen._replace(keeps_rounded=True)
    return chosen


def _can_keep_rounded(job: Job) -> bool:
    is_rounded = activations.sizes_of(job).weight_copy and not job.opts.lora_rank
    return bool(is_rounded) and planner.accumulates(job)


def _larger_micro_batches(job: Job) -> list[int]:
    """Up to what the flags allow: a batch of full blocks."""
    opts, longest = job.opts, job.train.longest_batch
    if not job.groups_by_tokens or opts.micro_batch_tokens or opts.layout.splits == "layers":
        return []
    size = opts.per_device_train_batch_size
    most = min(size * job.block_size, MOST_TOKENS, longest(size * opts.gradient_accumulation_steps))
    return list(range(most, longest(size), -TOKEN_STEP))[::-1]

"""Spend the memory that a run leaves free on speed."""

import copy
from bisect import bisect_left
from contextlib import suppress

from surefit.base.errors import Skip, UserError
from surefit.job import Job, Sizing
from surefit.planning import activations, planner

SHARE_OF_MEMORY = 0.9  # the planner is held to within a tenth
MOST_TOKENS = 16384  # beyond this, moving the weights is no cost worth the memory
TOKEN_STEP = 256
LOSS_CHUNKS = (4096, 2048, 1024)


def choose(job: Job, room: planner.Capacity, is_known: bool = True) -> Sizing:
    """`is_known` says that the script holds no more than the planner counts: no second model, for one."""
    trial, chosen, opts = copy.copy(job), Sizing(), job.opts

    def fits(sizing: Sizing) -> bool:
        trial.sizing = sizing
        limit = min(SHARE_OF_MEMORY * room.size, room.size - room.reserve)
        return planner.estimate(trial, room.accelerator).peak <= limit

    if opts.layout.on_jax:
        return chosen
    with suppress(Skip, UserError):  # the `memory` check tells why there is no estimate
        if not fits(chosen) or job.verdict.reason:
            return chosen
        # Without checkpointing, autograd holds these copies for most of the time anyway.
        if _can_keep_rounded(job) and not opts.gradient_checkpointing and fits(Sizing(keeps_rounded=True)):
            chosen = Sizing(keeps_rounded=True)
        if not (room.accelerator and is_known):  # on a CPU, a few hundred tokens run at full speed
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

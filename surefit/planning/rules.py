"""The checks and estimates that depend on the layout.

`Rules` has those of one device, and each other layout overrides what differs.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from surefit import schedule
from surefit.base.errors import Finding
from surefit.distributed import BUCKET
from surefit.job import Job
from surefit.kernels import adafactor
from surefit.options import Options
from surefit.planning import activations, planner
from surefit.planning.activations import Activations
from surefit.planning.cards import Card
from surefit.planning.planner import Estimate, Share
from surefit.remedies import Flags


class Rules:
    splits_model = False  # whether a rank has only a part of the model's layers or matrices
    splits_layers = False  # whether the layers are divided among the stages of a pipeline
    casts_model = False  # whether a 16-bit compute dtype makes the weights 16-bit, in place of autocast
    partitions_weights = False  # whether weights are split into shards, which are gathered for each use
    rounds_weights = False  # whether weights are gathered in 16 bits, so that autocast makes no copies
    reserves_gradients = False  # whether gradients have their memory before the backward pass
    pads_rows = False  # whether all rows are padded to one shape, for a compiler
    shards = 1  # for FSDP: the ranks that hold one model between them
    reshards = False  # whether gathered weights are freed after the forward pass
    offloads = False  # whether the shards are kept in host memory
    scheduler: dict[str, Any] | None = None  # from the layout's own config, in place of --lr_scheduler_type

    def __init__(self, opts: Options, devices: int) -> None:
        self.opts = opts  # with any values that the layout's own config fixes
        self.model_parallel = 1  # the devices that share one model and one batch

    def learning_rate(self, step: int, steps: int) -> float:
        return schedule.learning_rate(self.opts, step, steps)

    def describe(self) -> str | None:
        """A line for the start of a run."""
        return None

    def flags_in_config(self) -> Flags:
        """The values that the layout's own config sets, for a command that does without that config."""
        return {}

    # Checks

    def check(self, job: Job) -> Iterator[Finding]:
        """Check the model and the flags, but not the hardware: plans for other machines are checked too."""
        yield from ()

    def check_machine(self, job: Job) -> Iterator[Finding]:
        """Check this machine's devices and libraries."""
        yield from ()

    def rehearsal(self, job: Job, ranks: int, scratch: Path) -> tuple[Flags, dict[str, str]]:
        """Flags and environment variables for a rehearsal, which can have up to `ranks` ranks."""
        return {}, {}

    # Memory, in bytes on the fullest device

    def device_memory(self) -> int | None:
        """The memory of a device that is not a GPU, such as a TPU."""
        return None

    def shares(self, job: Job) -> list[Share]:
        """The part of the model that a device holds: one for each stage."""
        return [planner.share_of(job, range(planner.depth_of(job)), self.model_parallel)]

    def state(self, job: Job, share: Share, accelerator: bool) -> tuple[Estimate, float]:
        """Weights, gradients and optimizer state, and what the update needs for a moment on top."""
        opts = job.opts
        size = activations.sizes_of(job)
        if opts.lora_rank:
            weights = planner.frozen_bytes(job) + 4 * share.trained
        else:
            weights = share.held * size.weight
        gradients = 4 * share.trained
        temporaries = 4 * share.largest if opts.optim == "adafactor" else 0  # the update of one parameter
        if opts.low_memory:  # one gradient at a time, and the random bits that round its update
            temporaries += 4 * min(share.largest, adafactor.ROUNDED_AT_ONCE)
            if share.tied:
                gradients = 0
                temporaries += 2 * share.largest
            else:
                gradients = 2 * share.largest
        if job.data_parallel > 1 and not self.partitions_weights:  # replicas sum gradients in a flat copy
            temporaries = max(temporaries, 4 * min(share.trained, BUCKET))
        return Estimate(weights, gradients, planner.moment_bytes(job) * share.trained), temporaries

    def moments(self, job: Job, share: Share, moments: planner.Moments) -> list[Estimate]:
        """The moments at which memory can peak, with whatever else the layout holds at each."""
        return list(moments)

    def gathered_to_generate(self, job: Job, share: Share) -> float:
        """What a device must gather beside its own weights to generate text."""
        return 0

    def activations(self, job: Job, share: Share, tokens: int, accelerator: bool) -> Activations:
        return activations.of_micro_batch(job, tokens, share.split, accelerator)

    def host_bytes(self, job: Job, accelerator: bool) -> float:
        """What one rank offloads to host memory."""
        if not (job.opts.activation_offloading and accelerator):
            return 0
        inputs = job.micro_batch_tokens * job.sizes.hidden_size * activations.sizes_of(job).weight
        return (job.sizes.num_hidden_layers + 1) * when_pinned(inputs)

    # Plans

    @staticmethod
    def spreads(job: Job, gpus: int, method: Flags, offloads: bool) -> Iterator[tuple[int, int, Flags]]:
        """Each way to use these cards: the number of ranks, the data-parallel size, and the flags."""
        if not offloads:
            yield 1, 1, {}

    def updated_share(self, job: Job) -> float:
        """Of the weights that a rank holds, the fraction that it updates."""
        return 1

    def seconds_on_links(self, job: Job, card: Card) -> float:
        """The time that the whole run spends on communication, if none of it overlaps with computation."""
        return 0


def when_pinned(size: float) -> float:
    """The bytes that a buffer takes in pinned memory, where torch rounds each block up to a power of two."""
    return 2 ** math.ceil(math.log2(size)) if size else 0


def why_not_split(job: Job) -> str | None:
    return job.verdict.reason and f"it needs the plain path, because {job.verdict.reason}"


def refusal(job: Job, reason: str) -> Finding:
    message = f"{job.opts.script} cannot split this {job.config.model_type}: {reason}"
    fix = "use train_fsdp.py or train_single.py, which take any causal LM"
    return Finding("parallel-layout", "error", message, fix)

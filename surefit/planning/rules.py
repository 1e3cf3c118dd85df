"""What a layout decides for itself. These are the rules of one device, which other layouts override."""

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
    splits_layers = False  # into the stages of a pipeline
    casts_model = False  # whether 16-bit arithmetic makes the weights 16-bit, in place of autocast
    partitions_weights = False  # into shards, which are gathered for each use
    rounds_weights = False  # to 16 bits as it gathers them, so that autocast makes no copies
    reserves_gradients = False  # whether they have their memory before the backward pass
    pads_rows = False  # to one shape, for a compiler
    shards = 1  # for FSDP: the ranks that hold one model between them
    reshards = False  # whether it frees gathered weights after the forward pass
    offloads = False  # whether the shards wait on the host
    scheduler: dict[str, Any] | None = None  # of the layout's own, in place of --lr_scheduler_type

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
        """Of the model and the flags. Plans are checked too, and are for machines that are not here."""
        yield from ()

    def check_machine(self, job: Job) -> Iterator[Finding]:
        """Of the devices and the libraries that are here."""
        yield from ()

    def rehearsal(self, job: Job, ranks: int, scratch: Path) -> tuple[Flags, dict[str, str]]:
        """Flags and environment variables for a rehearsal, which can have up to `ranks` ranks."""
        return {}, {}

    # Memory, in bytes on the fullest device

    def device_memory(self) -> int | None:
        """Of a device that is no GPU."""
        return None

    def shares(self, job: Job) -> list[Share]:
        """The part of the model that a device holds: one for each stage."""
        return [planner.share_of(job, range(planner.depth_of(job)), self.model_parallel)]

    def state(self, job: Job, share: Share, accelerator: bool) -> tuple[Estimate, float]:
        """Weights, gradients and optimizer state, and what the update needs for a moment on top."""
        opts, size = job.opts, activations.sizes_of(job)
        weights = (
            planner.frozen_bytes(job) + 4 * share.trained if opts.lora_rank else share.held * size.weight
        )
        gradients = 4 * share.trained
        temporaries = 4 * share.largest * (opts.optim == "adafactor")  # Adafactor's update of one parameter
        if opts.low_memory:  # one gradient at a time, and the random bits that round its update
            gradients = 0 if share.tied else 2 * share.largest
            temporaries += 4 * min(share.largest, adafactor.ROUNDED_AT_ONCE)
            temporaries += 2 * share.largest if share.tied else 0
        if job.data_parallel > 1 and not self.partitions_weights:  # replicas add up a flat copy
            temporaries = max(temporaries, 4 * min(share.trained, BUCKET))
        return Estimate(weights, gradients, planner.moment_bytes(job) * share.trained), temporaries

    def moments(self, job: Job, share: Share, moments: planner.Moments) -> list[Estimate]:
        """Those at which memory can peak, with whatever else the layout holds then."""
        return list(moments)

    def gathered_to_generate(self, job: Job, share: Share) -> float:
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
        """Each way to use these cards: its ranks, how many of them share the batch, and its flags."""
        if not offloads:
            yield 1, 1, {}

    def updated_share(self, job: Job) -> float:
        """Of the weights that a rank holds, the fraction that it updates."""
        return 1

    def seconds_on_links(self, job: Job, card: Card) -> float:
        """For the whole run, with no overlap."""
        return 0


def when_pinned(size: float) -> float:
    """torch rounds each block of pinned memory up to a power of two."""
    return 2 ** math.ceil(math.log2(size)) if size else 0


def why_not_split(job: Job) -> str | None:
    return job.verdict.reason and f"it needs the plain path, because {job.verdict.reason}"


def refusal(job: Job, reason: str) -> Finding:
    message = f"{job.opts.script} cannot split this {job.config.model_type}: {reason}"
    fix = "use train_fsdp.py or train_single.py, which take any causal LM"
    return Finding("parallel-layout", "error", message, fix)

"""Estimate a run's time from the FLOPs, memory traffic and kernel launches in its trace."""

import math
import timeit
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch

from surefit.architectures.parts import is_seq2seq
from surefit.base.errors import Skip
from surefit.data.batches import Split
from surefit.job import Job
from surefit.kernels import matmul
from surefit.planning import activations, cards, devices, planner, tracing
from surefit.planning.cards import Card
from surefit.planning.recorder import Operation
from surefit.planning.tracing import Grows, Trace

# Bytes that the update reads and writes for each weight. Clipping takes 12 of them.
PER_UPDATED = {"adamw_torch": 40, "adamw_8bit": 28, "adafactor": 92}
FOUR_BIT_COST = 1.3  # assumed, for dequantizing each weight at each use


class Work(NamedTuple):
    """FLOPs for one token of the data."""

    forward: float
    backward: float


class _Pass(NamedTuple):
    """What the whole model does for the traced document. Each array has a number for each of `Grows`."""

    flops: np.ndarray  # of the matrix multiplications
    split_bytes: np.ndarray  # moved by those other operations that tensor parallelism divides
    whole_bytes: np.ndarray  # moved by those that every tensor-parallel rank does whole
    cast_bytes: float  # moved to cast the blocks' weights to 16 bits, and their gradients back
    attention: dict[int, float]  # FLOPs, by the traced block
    launches: float


class _Passes(NamedTuple):
    forward: _Pass
    backward: _Pass
    recomputed: _Pass  # by gradient checkpointing


@lru_cache(maxsize=32)
def _passes(trace: Trace) -> _Passes:
    forward = [each for each in trace.operations if not each.is_backward]
    recomputed = []
    for block in set(trace.blocks):
        own = [each for each in forward if each.place.block == block]
        # No gradient needs the result of a block's last multiplication, so recomputing stops before it.
        last_matmul = max((at for at, each in enumerate(own) if each.kind == "matmul"), default=0)
        recomputed += own[:last_matmul]
    backward = [each for each in trace.operations if each.is_backward]
    return _Passes(_add_up(trace, forward), _add_up(trace, backward), _add_up(trace, recomputed))


def _add_up(trace: Trace, operations: list[Operation]) -> _Pass:
    flops, split_bytes, whole_bytes = np.zeros((3, len(Grows)))
    attention: Counter[int] = Counter()
    cast_bytes = launches = 0.0
    for place, _, kind, own_flops, moved in operations:
        times = trace.repeats(place.block)
        launches += times
        if kind == "matmul":
            flops[max(trace.grows(shape, place) for shape, _ in moved)] += times * own_flops
        elif kind == "attention":
            attention[place.block or 0] += own_flops
        else:
            for shape, size in moved:
                grows = trace.grows(shape, place)
                if grows == Grows.NOTHING and place.block is not None:
                    cast_bytes += times * size
                elif place.in_sublayer or grows in (Grows.NOTHING, Grows.LOGITS):
                    split_bytes[grows] += times * size
                else:
                    whole_bytes[grows] += times * size
    return _Pass(flops, split_bytes, whole_bytes, cast_bytes, dict(attention), launches)


def _trace(job: Job) -> Trace:
    return tracing.trace(job, devices.on_gpus(job))


@lru_cache(maxsize=16)
def _keys_seen(train: Split, window: int | None) -> float:
    """The number of keys that a token of the data attends to, on average."""
    lengths = train.lengths.astype(float)
    within = np.minimum(lengths, window or np.inf)
    return (within * (lengths - within / 2)).sum() / lengths.sum()


def _per_token(job: Job, trace: Trace) -> np.ndarray:
    """For each of `Grows`: the share of the traced work that one token of the data takes."""
    targets = job.train.share_of_targets / trace.targets
    if is_seq2seq(job.config):  # a denoising objective makes its targets only as the data is read
        targets = 1 / trace.tokens
    return np.array([0, 1 / trace.tokens, _share_of_scores(job, trace, None), targets, targets])


def _share_of_scores(job: Job, trace: Trace, window: int | None) -> float:
    seen_in_trace = sum(trace.lengths) / 2
    return _keys_seen(job.train, window) / seen_in_trace / trace.tokens


def _attention_flops(job: Job, trace: Trace, of_pass: _Pass) -> float:
    """The FLOPs of attention in this pass, for one token of the data."""
    windows = tracing.windows(job.skeleton)
    return sum(
        flops * trace.repeats(block) * _share_of_scores(job, trace, windows.get(block))
        for block, flops in of_pass.attention.items()
    )


def work(job: Job) -> Work:
    trace = _trace(job)
    passes = _passes(trace)
    per_token = _per_token(job, trace)
    return Work(
        forward=passes.forward.flops @ per_token + _attention_flops(job, trace, passes.forward),
        backward=passes.backward.flops @ per_token + _attention_flops(job, trace, passes.backward),
    )


def forward_launches(job: Job) -> float:
    return _passes(_trace(job)).forward.launches


def tokens(job: Job) -> float:
    """The number of tokens that the whole run trains on."""
    return job.copies * sum(
        passes * source.lengths.sum() for passes, source in zip(job.passes, job.train.sources, strict=True)
    )


def micro_batches(job: Job) -> int:
    """The number of micro-batches that one rank runs in a typical step."""
    if not job.fills_micro_batches:
        return job.opts.gradient_accumulation_steps
    return math.ceil(tokens_of_a_step(job) / job.micro_batch_tokens - 1e-9)


def tokens_of_a_step(job: Job) -> float:
    """The number of tokens that one data-parallel rank gets in a step."""
    return tokens(job) / job.steps / job.data_parallel


class Step(NamedTuple):
    """The seconds that one rank spends on each part of a step."""

    matmuls: float
    attention: float
    elementwise: float
    weights: float  # casting them, adding their gradients up, and updating them
    host: float  # launching all that, while the device works


def step(job: Job, card: Card) -> Step:
    opts = job.opts
    trace = _trace(job)
    size = activations.sizes_of(job)
    forward, backward, recomputed = _passes(trace)
    passes = [forward, backward]
    if opts.gradient_checkpointing:
        passes.append(recomputed)
    stages = job.devices if job.rules.splits_layers else 1
    batches = micro_batches(job)
    own_tokens = tokens_of_a_step(job)
    scale = _per_token(job, trace) * own_tokens
    scale[Grows.NOTHING] = batches

    flops = sum(each.flops @ scale for each in passes) / job.model_parallel
    # The backward pass of fused attention computes the scores again: five multiplications for four.
    attention = sum(_attention_flops(job, trace, each) for each in passes)
    attention += _attention_flops(job, trace, backward) / 4
    moved = sum(
        (each.split_bytes / job.model_parallel + each.whole_bytes / stages) @ scale for each in passes
    )

    casts = sum(each.cast_bytes for each in passes) if size.weight_copy else 0.0
    of_weights = casts if job.sizing.keeps_rounded else casts * batches
    updating = 12 * (batches - 1) + PER_UPDATED[opts.optim] * job.rules.updated_share(job)
    of_weights += updating * planner.trainable_parameters(job)

    runs = batches  # how often the model is called
    if job.verdict.reason and not is_seq2seq(job.config):  # the plain path takes one document at a time
        runs = math.ceil(own_tokens / job.train.lengths.mean())
    peak = card.peak(opts.arithmetic, opts.tf32)
    bandwidth = card.bandwidth * 1e9 * cards.BANDWIDTH_SHARE
    return Step(
        matmuls=flops / (peak * cards.MATMUL_SHARE),
        attention=attention * own_tokens / job.model_parallel / (peak * cards.ATTENTION_SHARE),
        elementwise=moved / bandwidth,
        weights=of_weights / job.model_parallel / bandwidth,
        host=runs * sum(each.launches for each in passes) / stages * cards.LAUNCH_SECONDS,
    )


def hours(job: Job, card: Card) -> float:
    """The run's time without torch.compile.

    Each step takes the longer of the device's time and the host's.
    """
    *on_device, on_host = step(job, card)
    seconds = job.steps * max(sum(on_device), on_host)
    if job.opts.load_in_4bit:
        seconds *= FOUR_BIT_COST
    if job.rules.splits_layers:  # a pipeline's bubble
        seconds *= 1 + (job.devices - 1) / job.opts.gradient_accumulation_steps
    seconds += job.task_rules.seconds_beside_training(job, card)
    return float(seconds + job.rules.seconds_on_links(job, card)) / 3600


def _peak_flops(job: Job, card: Card) -> float:
    """The peak FLOP/s of all the job's devices together."""
    return job.devices * card.peak(job.opts.arithmetic, job.opts.tf32)


def mfu(job: Job, card: Card, hours: float) -> float:
    """The share of the cards' peak that goes into the model's own FLOPs, in a run of that length."""
    return tokens(job) * sum(work(job)) / (3600 * hours * _peak_flops(job, card))


def seconds_in_a_ring(job: Job, card: Card, sent: float) -> float:
    """The time to pass `sent` bytes around a ring of all the job's devices."""
    return sent * (job.devices - 1) / job.devices / (card.link * 1e9)


def seconds_of_matmuls(job: Job, card: Card, flops: float) -> float:
    """The time for this many FLOPs of matrix multiplications, if all devices share them."""
    return flops / (_peak_flops(job, card) * cards.MATMUL_SHARE)


def hours_here(job: Job) -> float | None:
    """The run's time on this machine: on its cards if they are known, or else on its CPU or MPS.

    The speed of a CPU or MPS is measured now.
    """
    if job.opts.layout.on_jax or job.gpu_memory:
        return None
    if gpus := devices.own_gpus(job):
        card = cards.recognise(gpus[0].name)
        return hours(job, card) if card else None
    return hours(job, _measured(getattr(torch, job.opts.arithmetic), devices.local_ranks(job)))


def _seconds(work: Callable[[], torch.Tensor]) -> float:
    return min(timeit.repeat(lambda: work().flatten()[0].item(), number=1, repeat=3))


def matrix_rate(dtype: torch.dtype, device: torch.device | str) -> float:
    """The FLOP/s of a square multiplication."""
    # The matrix grows until it takes long enough to time: 16 bits can be 1,000 times slower than float32.
    for size in (2**power for power in range(7, 14)):
        matrix = torch.randn(size, size, dtype=dtype, device=device)
        taken = _seconds(partial(matmul.product, matrix, matrix))
        if taken > 0.02:
            break
    return 2 * size**3 / taken


def _measured(dtype: torch.dtype, ranks: int) -> Card:
    """Measure a machine with no GPU, and describe one rank's part of it as a card."""
    device = "mps" if torch.backends.mps.is_available() and ranks == 1 else "cpu"
    teraflops = matrix_rate(dtype, device) / 1e12 / ranks
    numbers = torch.ones(1 << 25, device=device)
    bandwidth = 2 * numbers.nbytes / _seconds(numbers.neg_) / 1e9 / ranks
    return Card(device, 0, teraflops, teraflops, bandwidth, link=1)  # gloo on loopback moves about 1 GB/s


def peak_tokens_per_second(job: Job) -> float | None:
    """The throughput at an MFU of 1, if this machine's cards are known. Recomputation does not count."""
    gpus = devices.own_gpus(job) if torch.cuda.is_available() else []
    card = cards.recognise(gpus[0].name) if gpus else None
    if card:
        with suppress(Skip):
            return _peak_flops(job, card) / sum(work(job))
    return None

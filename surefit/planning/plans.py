"""Propose whole commands for a set of GPUs: the best way to train that fits, and two others."""

import math
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from itertools import takewhile
from typing import Any, NamedTuple

from surefit import layouts, remedies
from surefit.base import machine
from surefit.base.console import counted, gib
from surefit.job import Job
from surefit.layouts import Layout
from surefit.planning import cards, devices, planner, sizing, speed
from surefit.planning.cards import Card
from surefit.planning.devices import Capacity
from surefit.remedies import Flags, Method

MOST_PLANS = 3
HOST_PER_CARD = 64 * 2**30  # the host memory that another machine is assumed to have for each card
_OF_A_LAYOUT = ("tensor_parallel_size", "deepspeed", "fsdp", "dp_shard_size")
_CHOSEN_ANEW = dict.fromkeys((*_OF_A_LAYOUT, "gradient_checkpointing", "micro_batch_tokens"))
OF_THE_BATCH = {"per_device_train_batch_size", "gradient_accumulation_steps"}
BUSY_TOKENS = 8192  # for each card in a step; with fewer, the update and communication take much of the time
FEWEST_STEPS = 100
SMALLEST_BATCH = 8
AS_FAST = 1.1  # the estimates cannot tell times apart that are this close


class Plan(NamedTuple):
    job: Job
    peak: float
    hours: float
    tradeoff: str

    @property
    def cost(self) -> float:
        """Hours for a token, since plans may differ in their batch. FSDP wins a near tie."""
        hours_per_token = self.hours / speed.tokens(self.job)
        return hours_per_token / AS_FAST if self.job.opts.layout == layouts.FSDP else hours_per_token

    def as_json(self) -> dict[str, Any]:
        return {
            "command": self.job.opts.command(),
            "peak_gib": self.peak / 2**30,
            "hours": self.hours,
            "tradeoff": self.tradeoff,
        }


class Machine(NamedTuple):
    """The hardware that a plan is for."""

    card: Card
    gpus: int
    host_bytes: float
    has_gpus: bool = True  # if not, the card stands for a rank's part of the host
    keeps_batch: bool = False  # whether a step must have as many sequences as the job's

    @property
    def room(self) -> Capacity:
        return Capacity(self.card.gib * 2**30, self.card.name, self.has_gpus)


def machine_with(card: Card, gpus: int) -> Machine:
    """A machine with these cards, which need not be here."""
    return Machine(card, gpus, max(machine.host_memory(), gpus * HOST_PER_CARD))


def machine_of(job: Job, keeps_batch: bool) -> Machine:
    """The machine that the job is to run on. An unknown card gets the speed of an A100, or of a T4."""
    room = devices.capacity(job)
    own_gpus = devices.own_gpus(job)
    card = job.card
    if not card and own_gpus:
        card = cards.recognise(own_gpus[0].name)
    if not card:
        card = cards.named("a100" if devices.has_bf16(job) else "t4")
    card = card._replace(gib=room.size / 2**30)
    # Ranks take the cards in their order, so a smaller card rules out those after it too.
    as_large = takewhile(lambda gpu: gpu.total >= room.size, machine.gpus() if own_gpus else [])
    gpus = job.gpus or max(job.devices, len(list(as_large)))
    if job.gpu_memory:  # the cards are in another machine
        host_bytes = machine_with(card, gpus).host_bytes
    else:
        host_bytes = machine.host_memory() * _machines(job)
    return Machine(card, gpus, host_bytes, room.accelerator, keeps_batch)


def _machines(job: Job) -> int:
    return max(1, job.devices // devices.local_ranks(job))


def _resumes(job: Job) -> bool:
    """Whether the job resumes a run, and so must keep its method, its precision and its batch."""
    return bool(job.earlier and job.found.saved)


def _spreads(job: Job, method: Method, target: Machine) -> Iterator[tuple[Layout, int, int, Flags]]:
    """Each way to spread a method over the cards: a layout, its ranks, its data-parallel size, its flags."""
    opts = job.opts
    typed = opts.typed()
    if method.offloads and not target.has_gpus:
        return
    needs_its_script = opts.task or opts.is_a_copy or opts.layout.on_jax or job.rules.scheduler
    keeps_layout = needs_its_script or _machines(job) > 1 or _resumes(job) or not target.has_gpus
    if keeps_layout and (target.keeps_batch or job.devices == target.gpus) and not method.offloads:
        yield opts.layout, job.devices, job.data_parallel, {name: typed.get(name) for name in _OF_A_LAYOUT}
    if job.rules.scheduler:  # the scheduler is in the layout's config, and no flag could stand for it
        return
    from_config = {
        name: value for name, value in job.rules.flags_in_config().items() if name not in method.flags
    }
    for layout in [opts.layout] if keeps_layout else layouts.ALL:
        rules = import_module(layout.module).Rules
        for ranks, data_parallel, flags in rules.spreads(job, target.gpus, method.flags, method.offloads):
            yield layout, ranks, data_parallel, from_config | flags


def _variant(job: Job, target: Machine, layout: Layout, ranks: int, flags: Flags) -> Job | None:
    """The job with these flags on the target's cards, or None if the flags are refused."""
    opts = job.opts
    card = target.card
    own = dict(_CHOSEN_ANEW)  # a value of None removes the flag
    if (layout, ranks) != (opts.layout, job.devices):
        own["nproc_per_node"] = ranks // _machines(job) if layout.starts_ranks else None
    has_chosen_precision = opts.fp16 or (card.bf16 and {"bf16", "tf32"} & opts.given) or _resumes(job)
    if target.has_gpus and not has_chosen_precision:
        own |= {"bf16": card.bf16 or None, "fp16": not card.bf16 or None, "tf32": None}
    size = flags["per_device_train_batch_size"]
    if job.validation is not None and size < opts.per_device_eval_batch_size:
        own["per_device_eval_batch_size"] = size
    changed = job.with_flags(own | flags, layout, ranks)
    if changed and target.has_gpus:
        changed.card = card
        changed.gpu_memory = card.gib
    return changed


def is_possible(job: Job) -> bool:
    return not any(finding.severity == "error" for finding in job.rules.check(job))


def _batch_of_a_card(job: Job, gpus: int) -> int:
    """The sequences that each card gets in a step.

    Unless the flags set the batch, that is enough to keep the card busy, as far as the data allows.
    """
    opts, train = job.opts, job.train
    if OF_THE_BATCH & opts.given or opts.task:  # a task's default is part of its method
        return max(1, job.global_batch // job.devices)
    length = train.epoch_length
    most = length if opts.max_steps > 0 else length * min(1, opts.num_train_epochs / FEWEST_STEPS)
    size = math.ceil(SMALLEST_BATCH / gpus)
    while size * train.sequence_lengths.mean() < BUSY_TOKENS and 2 * size * gpus <= most:
        size *= 2
    return size


def _fitting(job: Job, target: Machine, method: Method) -> Iterator[Plan]:
    """For each way to spread the method, the fastest split of the batch that fits."""
    room = target.room

    def peak(each: Job) -> float:
        return planner.estimate(each, room.accelerator).peak

    def on_host(each: Job) -> float:
        return each.devices * each.rules.host_bytes(each, room.accelerator)

    def fits(each: Job) -> bool:
        return peak(each) <= room.size - room.reserve

    for layout, ranks, data_parallel, own in _spreads(job, method, target):
        if target.keeps_batch or _resumes(job):
            sequences = job.global_batch
        else:
            sequences = _batch_of_a_card(job, ranks) * ranks
        if sequences % data_parallel:
            continue
        batch = sequences // data_parallel
        is_typed = "per_device_train_batch_size" in job.opts.given
        largest = job.opts.per_device_train_batch_size if is_typed else batch
        can_offload = room.accelerator and "activation_offloading" in layout.supported_flags
        splits = remedies.splits(batch, largest, can_offload)
        if job.opts.low_memory or "low_memory" in method.flags:
            # --low_memory cannot accumulate gradients, and always recomputes activations.
            whole = remedies.split(batch, batch)
            splits = [whole, whole | {"activation_offloading": True}] if can_offload else [whole]
        # The last split needs the least memory, so if that one does not fit, none does.
        variant = partial(_variant, job, target, layout, ranks)
        leanest = next(
            filter(None, (variant(method.flags | own | split) for split in reversed(splits))), None
        )
        if not (leanest and is_possible(leanest) and fits(leanest)):
            continue
        variants = filter(None, (variant(method.flags | own | split) for split in splits))
        fastest_first = sorted(variants, key=lambda each: speed.hours(each, target.card))
        best = next(filter(fits, fastest_first))
        if on_host(best) > target.host_bytes:
            continue
        best.sizing = sizing.choose(best, room)
        remarks = [method.tradeoff]
        if best.opts.gradient_checkpointing:
            remarks.append("it recomputes activations")
        if on_host(best):
            remarks.append(f"it needs {gib(on_host(best))} on the host")
        if ranks < target.gpus:
            remarks.append(f"it uses {ranks} of the {target.gpus} cards")
        yield Plan(best, peak(best), speed.hours(best, target.card), "; ".join(remarks))


def _without_generating(job: Job, method: Method) -> Method:
    remark = f"it drops {planner.generating_flags(job)}, for which each card would gather the whole model"
    flags = method.flags | remedies.NO_GENERATION
    return method._replace(flags=flags, tradeoff=f"{method.tradeoff}; {remark}")


def plans(job: Job, target: Machine, most: int = MOST_PLANS) -> list[Plan]:
    """The fastest plan of each method that fits. Tensor parallelism over slow links is only a last resort."""
    found: list[Plan] = []
    over_slow_links: list[Plan] = []
    fits_plainly = False
    methods = list(remedies.methods(job.opts, target.card.bf16, job.stored_dtype == "float32"))
    if _resumes(job):
        methods = [Method({}, "the run resumes as it was"), *(each for each in methods if each.offloads)]
    for method in methods:
        if len(found) == most or (method.is_fallback and fits_plainly):
            continue
        fitting = list(_fitting(job, target, method))
        if not fitting and planner.generating_flags(job):
            fitting = list(_fitting(job, target, _without_generating(job, method)))
        fitting.sort(key=lambda plan: plan.cost)
        has_slow_links = not target.card.has_fast_links
        slow = [plan for plan in fitting if has_slow_links and plan.job.opts.tensor_parallel_size]
        best = [plan for plan in fitting if plan not in slow][:1]
        found += best
        over_slow_links += slow[:1]
        if best and not method.flags:
            fits_plainly = True
    return found or over_slow_links[:most]


def fix(job: Job) -> str:
    """For a job that does not fit: the best plan for its machine that keeps its batch."""
    if found := plans(job, machine_of(job, keeps_batch=True), most=1):
        plan = found[0]
        return f"this needs an estimated {gib(plan.peak)} ({plan.tradeoff}): {plan.job.opts.command()}"
    return (
        "no flags make it fit: lower --block_size or the batch size, or use more devices or a smaller model"
    )


def what_would_fit(job: Job, card: Card, gpus: int) -> str:
    """For a job that no plan fits: the first setup with more cards that fits, and the first with larger."""
    more = [(card, count) for count in (2, 4, 8) if count > gpus]
    usual = [cards.named(name) for name in ("rtx4090", "l40s", "a100-80gb", "h200")]
    better = [each for each in usual if each.gib > card.gib]
    larger = [(each, count) for count in sorted({gpus, max(gpus, 8)}) for each in better]
    ways: list[str] = []
    for candidates in (more, larger):
        for other_card, count in candidates:
            if plans(job, machine_with(other_card, count), 1):
                ways.append(f"--gpu {other_card.name} --gpus {count}")
                break
    if job.train.longest_batch(1) > 512:
        ways.append(f"perhaps a --block_size below {job.block_size}")
    return f"this would: {'; or '.join(ways)}" if ways else "use a smaller model, or several machines"


def assumptions(job: Job, card: Card, gpus: int, is_typed: bool) -> str:
    """What the estimates assume.

    `job` is the best plan's, and `is_typed` whether the user's flags set its batch.
    """
    why = "as your flags say" if is_typed else "chosen to keep the cards busy, as far as the data allows"
    links = f", pipeline bubbles and links of {card.link:g} GB/s" if gpus > 1 else ""
    return (
        f"Estimates, for {speed.tokens(job):,.0f} tokens: matrix multiplications at "
        f"{cards.MATMUL_SHARE:.0%} of {card.teraflops:g} TFLOP/s, "
        f"the rest by memory of {card.bandwidth:,g} GB/s{links}. "
        f"Plan 1 has {counted(job.global_batch, 'sequence')} in a step, {why}."
    )

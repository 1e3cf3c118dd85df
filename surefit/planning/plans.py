"""Whole commands for some cards: the best way to train that fits, and two others."""

from collections.abc import Iterator
from importlib import import_module
from itertools import islice, product
from typing import Any, NamedTuple

from surefit import layouts
from surefit.base import libraries, machine
from surefit.base.console import counted, gib
from surefit.job import Job
from surefit.layouts import Layout
from surefit.planning import cards, planner, sizing, speed
from surefit.planning.cards import Card
from surefit.planning.devices import Capacity
from surefit.planning.rules import NO_ADAM, Flags

MOST_PLANS = 3
HOST_PER_CARD = 64 * 2**30  # what another machine is assumed to have
_OF_A_LAYOUT = dict.fromkeys(
    ("nproc_per_node", "tensor_parallel_size", "deepspeed", "fsdp", "dp_shard_size")
    + ("gradient_checkpointing", "micro_batch_tokens")
)
OF_THE_BATCH = {"per_device_train_batch_size", "gradient_accumulation_steps"}
BUSY_TOKENS = 8192  # of a card in a step; with fewer, the update and the links take much of the time
FEWEST_STEPS, SMALLEST_BATCH = 100, 8
AS_FAST = 1.05  # the estimates cannot tell times apart that are this close


class Plan(NamedTuple):
    job: Job
    peak: float
    hours: float
    tradeoff: str

    @property
    def cost(self) -> float:
        """Hours for a token, since plans may differ in their batch. FSDP wins a tie: it needs the least."""
        return self.hours / speed.tokens(self.job) / (AS_FAST if self.job.opts.layout == layouts.FSDP else 1)

    def as_json(self) -> dict[str, Any]:
        command = self.job.opts.command()
        return {
            "command": command,
            "peak_gib": self.peak / 2**30,
            "hours": self.hours,
            "tradeoff": self.tradeoff,
        }


class Method(NamedTuple):
    flags: Flags
    tradeoff: str
    is_makeshift: bool = False  # worth naming only if plain full tuning does not fit
    offloads: bool = False


def _methods(job: Job, card: Card) -> Iterator[Method]:
    """The best result first. What the user has chosen stays."""
    opts = job.opts
    half = "float16" if opts.fp16 or not card.bf16 else "bfloat16"
    adapter: Flags = {} if opts.lora_rank else {"lora_rank": 16}
    adapter |= {"torch_dtype": half} if job.stored_dtype == "float32" and not opts.torch_dtype else {}
    is_free = not (opts.lora_rank or opts.low_memory)
    takes_adapter = opts.lora_rank or (is_free and opts.model_name_or_path and not libraries.lacking("peft"))
    if is_free:
        yield Method({}, "full tuning, which gives up nothing")
    if is_free and "optim" not in opts.given:
        tradeoff = "full tuning with Adafactor, which keeps no momentum, and may need more steps than AdamW"
        yield Method({"optim": "adafactor"} | NO_ADAM, tradeoff, True)
    if takes_adapter and not opts.load_in_4bit:
        yield Method(
            adapter, "LoRA, which learns a style or a task well, and a new language or new facts less well"
        )
    if card.bf16 and not opts.lora_rank:
        dropped = NO_ADAM | dict.fromkeys(("optim", "fp16", "bf16", "max_grad_norm"))
        tradeoff = "full tuning in bfloat16 with Adafactor, and with no momentum, clipping or accumulation"
        yield Method({"low_memory": True} | dropped, tradeoff, True)
    if takes_adapter and not libraries.lacking("bitsandbytes"):
        yield Method(
            adapter | {"load_in_4bit": True},
            "QLoRA: LoRA on a 4-bit base, which is slower and a little less exact",
        )
    if is_free:
        yield Method(
            {},
            "full tuning with the optimizer on the host, which is slow, and needs {host} there",
            True,
            True,
        )


def _spreads(job: Job, method: Method, gpus: int) -> Iterator[tuple[Layout, int, int, Flags]]:
    """A layout, its ranks, how many of them share the batch, and its own flags."""
    for layout in [job.opts.layout] if job.opts.task else layouts.ALL:  # no other script has its task
        spreads = import_module(layout.module).Rules.spreads(job, gpus, method.flags, method.offloads)
        yield from ((layout, ranks, sharing, flags) for ranks, sharing, flags in spreads)


def _variant(job: Job, card: Card, layout: Layout, ranks: int, flags: Flags) -> Job | None:
    own: Flags = _OF_A_LAYOUT | {"nproc_per_node": ranks if layout.starts_ranks else None}
    if not (job.opts.fp16 or (card.bf16 and {"bf16", "tf32"} & job.opts.given)):  # no precision was chosen
        own |= {"bf16": card.bf16 or None, "fp16": not card.bf16 or None, "tf32": None}
    if changed := job.with_flags(own | flags, layout, ranks):
        changed.card, changed.gpu_memory = card, card.gib
    return changed


def is_possible(job: Job) -> bool:
    return not any(finding.severity == "error" for finding in job.rules.check(job))


def _batch_of_a_card(job: Job, gpus: int) -> int:
    """Sequences in a step. Unless the flags say, enough to keep it busy, if the data has that many."""
    opts, train = job.opts, job.train
    if OF_THE_BATCH & opts.given or opts.task:  # a task's default is part of its method
        return max(1, job.global_batch // job.devices)
    length = train.epoch_length
    most = length if opts.max_steps > 0 else length * min(1, opts.num_train_epochs / FEWEST_STEPS)
    size = -(-SMALLEST_BATCH // gpus)
    while size * train.sequence_lengths.mean() < BUSY_TOKENS and 2 * size * gpus <= most:
        size *= 2
    return size


def _split(job: Job, share: int, size: int, recomputes: bool) -> Flags:
    flags: Flags = {"per_device_train_batch_size": size, "gradient_checkpointing": recomputes or None}
    flags["gradient_accumulation_steps"] = share // size if size < share else None
    if job.validation is not None and size < job.opts.per_device_eval_batch_size:
        flags["per_device_eval_batch_size"] = size
    return flags


def _fitting(job: Job, card: Card, gpus: int, method: Method) -> Iterator[Plan]:
    """For each way to spread the method, the fastest split of the batch that fits."""
    room = Capacity(card.gib * 2**30, card.name, accelerator=True)

    def peak(each: Job) -> float:
        return planner.estimate(each, accelerator=True).peak

    for layout, ranks, sharing, own in _spreads(job, method, gpus):
        share = _batch_of_a_card(job, ranks) * ranks // sharing
        is_typed = "per_device_train_batch_size" in job.opts.given
        largest = job.opts.per_device_train_batch_size if is_typed else share
        sizes = [size for size in range(largest, 0, -1) if share % size == 0]
        if "low_memory" in method.flags:  # it takes the batch whole, and always recomputes
            splits = [_split(job, share, share, False)]
        else:
            splits = [
                _split(job, share, size, recomputes) for recomputes, size in product((False, True), sizes)
            ]
        leanest = _variant(job, card, layout, ranks, method.flags | own | splits[-1])
        if not leanest or not is_possible(leanest) or peak(leanest) > room.size - room.reserve:
            continue
        if ranks * leanest.rules.host_bytes(leanest, True) > max(machine.host_memory(), gpus * HOST_PER_CARD):
            continue
        variants = filter(
            None, (_variant(job, card, layout, ranks, method.flags | own | split) for split in splits)
        )
        timed = sorted(((speed.hours(each, card), each) for each in variants), key=lambda pair: pair[0])
        best = next(each for _, each in timed if peak(each) <= room.size - room.reserve)
        best.sizing = sizing.choose(best, room)
        hours = speed.hours(best, card)
        tradeoff = method.tradeoff.format(host=gib(ranks * best.rules.host_bytes(best, True)))
        tradeoff += "; it recomputes activations" * best.opts.gradient_checkpointing
        yield Plan(
            best, peak(best), hours, tradeoff + f"; it uses {ranks} of the {gpus} cards" * (ranks < gpus)
        )


def plans(job: Job, card: Card, gpus: int, most: int = MOST_PLANS) -> list[Plan]:
    found: list[Plan] = []
    over_slow_links: list[Plan] = []
    fits_plainly = False
    for method in _methods(job, card):
        if len(found) == most or (method.is_makeshift and fits_plainly):
            continue
        fitting = sorted(_fitting(job, card, gpus, method), key=lambda plan: plan.cost)
        slow = [plan for plan in fitting if plan.job.opts.tensor_parallel_size and not card.has_fast_links]
        best = [plan for plan in fitting if plan not in slow][:1]
        found, over_slow_links = found + best, over_slow_links + slow[:1]
        fits_plainly |= bool(best) and not method.flags
    return found or over_slow_links[:most]


def what_would_fit(job: Job, card: Card, gpus: int) -> str:
    more = ((card, count) for count in (2, 4, 8) if count > gpus)
    usual = [cards.named(name) for name in ("rtx4090", "l40s", "a100-80gb", "h200")]
    better = [each for each in usual if each.gib > card.gib]
    larger = ((each, count) for count in sorted({gpus, max(gpus, 8)}) for each in better)
    ways: list[str] = []
    for tried in (more, larger):
        fitting = (f"--gpu {each.name} --gpus {count}" for each, count in tried if plans(job, each, count, 1))
        ways += islice(fitting, 1)
    ways += [f"perhaps a --block_size below {job.block_size}"] * (job.train.longest_batch(1) > 512)
    return f"this would: {'; or '.join(ways)}" if ways else "use a smaller model, or several machines"


def assumptions(job: Job, card: Card, gpus: int, is_typed: bool) -> str:
    """`job` is that of the best plan, and `is_typed` whether the user gave its batch size."""
    why = (
        "as you gave it for each card"
        if is_typed
        else "chosen to keep the cards busy, as far as the data allows"
    )
    links = f", pipeline bubbles and links of {card.link:g} GB/s" * (gpus > 1)
    return (
        f"Estimates, for {speed.tokens(job):,.0f} tokens: products at {cards.PRODUCT_SHARE:.0%} of "
        f"{card.teraflops:g} TFLOP/s, the rest by memory of {card.bandwidth:,g} GB/s{links}. "
        f"Plan 1 has {counted(job.global_batch, 'sequence')} in a step, {why}."
    )

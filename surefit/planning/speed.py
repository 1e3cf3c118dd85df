"""The arithmetic of a run, and from it an estimate of its time."""

from functools import lru_cache
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from surefit.architectures import routers
from surefit.architectures.parts import decoder_of, fused_experts
from surefit.base import machine
from surefit.job import Job
from surefit.planning import cards, planner
from surefit.planning.cards import Card

SHARE_OF_PEAK = 0.42  # what a step is assumed to reach, before pipeline bubbles and the time on links
HALF_SPEED = 600  # tokens; in a micro-batch this small, moving the weights takes as long as using them
FOUR_BIT_COST = 1.3  # assumed, for dequantizing each weight at each use


class Work(NamedTuple):
    """FLOPs for one token of the data."""

    forward: float
    backward: float


@lru_cache(maxsize=4)
def _multiplied(model: PreTrainedModel) -> float:
    """The weights that a token is multiplied with, before the head."""
    decoder, config = decoder_of(model), model.config.get_text_config()
    tables = {layer.weight for layer in decoder.modules() if hasattr(layer, "num_embeddings")}
    experts = {weight for module in fused_experts(decoder) for weight in module.parameters()}
    return sum(
        weight.numel() * (routers.experts_per_token(config) / len(weight) if weight in experts else 1)
        for weight in decoder.parameters()
        if weight not in tables and weight.ndim > 1
    )


def work(job: Job) -> Work:
    sizes, lengths = job.sizes, job.train.lengths.astype(float)
    head = job.skeleton.get_output_embeddings().weight.numel() * job.train.targets.sum() / lengths.sum()
    products = 2 * (_multiplied(job.skeleton) + head)  # the head sees only the targets
    seen = (lengths @ lengths) / lengths.sum() / 2  # earlier tokens, on average
    attention = 4 * seen * getattr(sizes, "hidden_size", 0) * getattr(sizes, "num_hidden_layers", 0)
    # A frozen weight needs no gradient of its own.
    return Work(products + attention, products * (1 if job.opts.lora_rank else 2) + 2 * attention)


def tokens(job: Job) -> float:
    """Of the whole run."""
    return sum(
        passes * source.lengths.sum() for passes, source in zip(job.passes, job.train.sources, strict=True)
    )


def hours(job: Job, card: Card) -> float:
    opts, each = job.opts, work(job)
    flops = tokens(job) * (sum(each) + each.forward * opts.gradient_checkpointing)
    seconds = flops / (job.devices * SHARE_OF_PEAK * card.peak(opts.arithmetic, opts.tf32))
    seconds *= 1 + HALF_SPEED / (opts.per_device_train_batch_size * job.train.sequence_lengths.mean())
    seconds *= FOUR_BIT_COST if opts.load_in_4bit else 1
    if opts.layout.splits == "layers":
        seconds *= 1 + (job.devices - 1) / opts.gradient_accumulation_steps
    return (seconds + _seconds_on_links(job, card)) / 3600


def mfu(job: Job, card: Card, hours: float) -> float:
    """The share of the cards' peak that goes into the model's own FLOPs, in a run of that length."""
    return (
        tokens(job)
        * sum(work(job))
        / (3600 * hours * job.devices * card.peak(job.opts.arithmetic, job.opts.tf32))
    )


def _seconds_on_links(job: Job, card: Card) -> float:
    """With no overlap."""
    opts, trained = job.opts, planner.trainable_parameters(job)
    micro_batches, sent = opts.gradient_accumulation_steps, 0.0
    if opts.layout.splits == "tensors":  # 24 bytes per token and hidden unit are reduced in each layer
        sent = 2 * 24 * tokens(job) / job.data_parallel * job.sizes.hidden_size * job.sizes.num_hidden_layers
        sent += job.steps * 8 * trained / job.model_parallel * (job.data_parallel > 1)
    elif (
        job.zero
    ):  # from stage 2, gradients are reduced after each micro-batch; stage 3 gathers weights twice
        each = 2 * trained * (job.zero.stage >= 2) + 4 * job.parameters * (job.zero.stage == 3)
        sent = job.steps * (micro_batches * each + 4 * trained)
        if job.zero.offloads("optimizer"):  # over PCIe, whatever links the cards
            return sent / (min(card.link, 32) * 1e9)
    return sent * (job.devices - 1) / job.devices / (card.link * 1e9)


def peak_tokens_per_second(job: Job) -> float | None:
    """At an MFU of 1, if the cards that are here are known. Recomputation is no useful work."""
    gpus = machine.gpus() if torch.cuda.is_available() and not job.opts.layout.on_jax else []
    if not (gpus and (card := cards.recognise(gpus[0].name))):
        return None
    return job.devices * card.peak(job.opts.arithmetic, job.opts.tf32) / sum(work(job))

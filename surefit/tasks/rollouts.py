"""For training on the model's own samples: sampling over the ranks, and micro-batches of the result."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from transformers import PreTrainedModel

from surefit import fsdp, models, sampling
from surefit.architectures import pretrained
from surefit.data import batches
from surefit.data.batches import MicroBatch
from surefit.data.schema import IGNORED
from surefit.data.templates import Tokens
from surefit.job import Job
from surefit.planning import activations, cards, speed
from surefit.planning.cards import Card
from surefit.sampling import Completion


def prompt_of(document: Tokens) -> list[int]:
    """The ids of a document before its last answer."""
    ids, labels = document
    is_start = (labels[1:] != IGNORED) & (labels[:-1] == IGNORED)
    return ids[: np.flatnonzero(is_start)[-1] + 1].tolist()


def document_of(prompt: list[int], completion: Completion) -> Tokens:
    return np.array(prompt + completion.ids), np.array([IGNORED] * len(prompt) + completion.ids)


@cache
def _stop_ids(job: Job) -> list[int]:
    config = pretrained.load_generation_config(job.opts.model_name_or_path, job.opts.model_revision)
    return job.template.stop_ids + pretrained.as_list(config.eos_token_id)


def sample(
    job: Job,
    model: PreTrainedModel,
    prompts: list[list[int]],
    n: int,
    step: int,
    temperature: float,
    **decoding: Any,
) -> list[list[Completion]]:
    """`n` completions of each prompt, which depend on the seed and the step alone. Temperature 0 is greedy.

    Each rank samples for some of the prompts, and every rank gets all the completions.
    """
    ranks = job.ranks
    own = range(ranks.rank, len(prompts), ranks.size)
    decoding |= {"stops": _stop_ids(job), "rows": own}
    if temperature:
        decoding |= {"do_sample": True, "temperature": temperature}
    with fsdp.whole(model, job), models.autocast(job, model.device):
        found = sampling.generate(
            model.eval(), [prompts[at] for at in own], n, job.step_seed(step, -1), **decoding
        )
    by_rank = ranks.gather(found)
    return [by_rank[at % ranks.size][at // ranks.size] for at in range(len(prompts))]


def micro_batches(
    job: Job, documents: Sequence[Tokens], step_targets: int, **numbers: np.ndarray
) -> Iterable[MicroBatch]:
    """This rank's micro-batches. Consecutive documents with one prompt stay together, while there is room.

    Each of `numbers` has a value for each document, and becomes one of `batch.columns`.
    """
    if not documents:
        return []
    lengths = np.array([len(ids) for ids, _ in documents])
    most = min(job.micro_batch_tokens, math.ceil(lengths.sum() / job.ranks.size))
    units: list[list[int]] = []  # the numbers of the documents that stay together
    previous_prompt = None
    for at, (ids, labels) in enumerate(documents):
        prompt = ids[labels == IGNORED].tobytes()
        if prompt != previous_prompt or lengths[units[-1]].sum() + lengths[at] > most:
            units.append([])
        units[-1].append(at)
        previous_prompt = prompt
    sizes = np.array([lengths[unit].sum() for unit in units])
    groups = batches.fewest_groups(sizes, job.micro_batch_tokens, job.ranks.size)
    own = []
    for group in groups[job.ranks.rank :: job.ranks.size]:
        members = [at for unit in group for at in units[unit]]
        columns = {
            name: values.astype(np.float32)[members].repeat(lengths[members])
            for name, values in numbers.items()
        }
        own.append(replace(MicroBatch.of([documents[at] for at in members], step_targets), columns=columns))
    return fsdp.in_step(job, own)


def sampler_bytes(job: Job, sequences: int, tokens: int) -> float:
    """The memory for one prompt's samples. The sampler takes as many more at once as there is room for."""
    width = int(job.train.lengths.max())
    if job.opts.writes_its_answers:  # the rows' lengths already include room for the answers
        width -= tokens
    weight_bytes = activations.sizes_of(job).weight
    return sequences * sampling.bytes_of_a_sequence(job.config, width, tokens, weight_bytes)


def sampling_seconds(job: Job, card: Card, tokens: int) -> float:
    """The time that the whole run spends sampling, if every sample has all its `tokens`."""
    # Each step of decoding reads all the weights, and launches the kernels of one forward pass.
    bandwidth = card.bandwidth * 1e9 * cards.BANDWIDTH_SHARE
    reading = job.parameters * activations.sizes_of(job).weight / bandwidth
    launches = speed.forward_launches(job) * cards.LAUNCH_SECONDS
    matmuls = speed.seconds_of_matmuls(job, card, speed.tokens(job) * speed.work(job).forward)
    return job.steps * tokens * max(reading, launches) + matmuls

"""For train_distill.py: loading the teacher, and the `teacher` check."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from surefit import fast_path, forward, models, tasks
from surefit.architectures import adapters, pretrained, quantized, weights
from surefit.architectures.parts import unwrapped
from surefit.base import machine
from surefit.base.errors import Finding, Skip, UserError
from surefit.checks.findings import check, error, warning
from surefit.checks.probe import Probe, first_sequences
from surefit.job import Job
from surefit.kernels import attention
from surefit.planning import speed
from surefit.planning.cards import Card
from surefit.tasks import rollouts


@cache
def _skeleton(name: str | None, trust_remote_code: bool) -> PreTrainedModel:
    if not name:
        raise UserError("there is no teacher", "add --teacher_model_name_or_path", "setup")
    settings = adapters.settings_of(name)
    base, revision = adapters.base_of(name, settings, None) if settings else (name, None)
    return weights.empty_model(pretrained.load_config(base, trust_remote_code, revision), trust_remote_code)


def skeleton_of(job: Job) -> PreTrainedModel:
    return _skeleton(job.opts.teacher_model_name_or_path, job.opts.trust_remote_code)


def shared_tokens(job: Job) -> int:
    """The number of tokens that student and teacher both have. A head's rows beyond these are padding."""
    return min(len(job.tokenizer), job.vocabulary_size, skeleton_of(job).config.get_text_config().vocab_size)


def load(job: Job, device: torch.device) -> PreTrainedModel:
    """Load the teacher, frozen and whole on each device.

    Call this before loading the student: if the teacher needs the plain path, the student must take it too.
    """
    opts = job.opts
    model = models.load_for_generation(
        opts.teacher_model_name_or_path,
        opts.arithmetic,
        opts.trust_remote_code,
        load_in_4bit=opts.teacher_load_in_4bit,
        device=device,
    )
    dtype = getattr(torch, opts.arithmetic)
    quantized.prepare_for_training(model, dtype)
    verdict = fast_path.judge(skeleton_of(job))
    if verdict.reason:
        job.verdict = job.verdict._replace(reason=job.verdict.reason or "its teacher does")
    else:
        lengths = first_sequences(job)[0].lengths
        kernel = attention.choose_kernel(unwrapped(model), device, dtype, lengths)
        fast_path.prepare(unwrapped(model), verdict, kernel)
    return model.requires_grad_(False).eval()


@check("teacher")
def same_tokens(job: Job) -> Iterator[Finding]:
    opts = job.opts
    skeleton = skeleton_of(job)
    name = opts.teacher_model_name_or_path
    teacher_tokenizer = adapters.load_tokenizer(name, opts.trust_remote_code)
    theirs = {i: token for token, i in teacher_tokenizer.get_vocab().items()}
    ours = {i: token for token, i in job.tokenizer.get_vocab().items()}
    uses = np.sum([source.cache.counts for split in job.splits for source in split.sources], 0)
    rows = skeleton.config.get_text_config().vocab_size
    differing = [i for i in sorted(ours) if theirs.get(i) != ours[i] or i >= rows]
    used = [i for i in differing if i < len(uses) and uses[i]]
    # A few unused ids may differ, since two models of one family may give their spare tokens other names.
    if used or len(differing) > len(ours) / 100:
        first = (used or differing)[0]
        message = (
            f"{len(differing):,} of the student's {len(ours):,} ids mean another token to {name}, or none"
        )
        message += f": {first} is {ours[first]!r} to the student, and {theirs.get(first)!r} to the teacher"
        yield error(
            message, "choose a teacher with the student's tokenizer; or tune on its answers, from generate.py"
        )
    limit = pretrained.position_limit(skeleton.config)
    longest = int(job.train.lengths.max(initial=0))
    if 0 < opts.lmbda < 1:  # with --lmbda 1, the rows' lengths already include room for the samples
        longest += opts.max_completion_length
    if limit and longest > limit:
        yield error(f"{name} has only {limit:,} positions", "lower --block_size or --max_completion_length")
    if opts.lmbda and (not job.has_examples or opts.train_on_prompt):
        yield error(
            "the student's own samples need prompts that are not learned, and this run has none", "--lmbda 0"
        )


@check("teacher", after_loading=True)
@torch.no_grad()
def knows_more(probe: Probe) -> Iterator[Finding]:
    job = probe.job
    if job.opts.writes_its_answers:
        raise Skip("with --lmbda 1 the data's answers are not read, so the two cannot be compared on them")
    if not probe.others and skeleton_of(job).num_parameters() > min(1.5e9, machine.host_memory() / 8):
        raise Skip("the teacher is too large to run here; the trainer compares the two")
    if any(each.severity == "error" for each in same_tokens(job)):
        raise Skip("the teacher cannot read this data")
    teacher = probe.others[0] if probe.others else load(job, torch.device("cpu"))
    batch = first_sequences(job)[0]
    with models.autocast(job, teacher.device):
        summed = forward.summed_loss(teacher, forward.to_device(batch, teacher.device)).item()
    theirs = summed / batch.step_targets
    ours = probe.summed_loss(batch) / batch.step_targets
    if not theirs <= 1.001 * ours:
        message = f"on the first rows the teacher's loss is {theirs:.2f}, and the student's {ours:.2f}"
        yield warning(f"{message}: it will learn to be worse on this data", "tune the teacher on it first")


class Rules(tasks.Rules):
    learns_by_cross_entropy = False
    more_logits = 6

    def flags_for_a_tiny_model(self, model: Path, typed: dict[str, Any]) -> dict[str, Any]:
        flags = {"teacher_model_name_or_path": model, "max_completion_length": 8}
        if 0 < typed.get("lmbda", 0.5) < 1:  # so that a step of one row samples too
            flags["lmbda"] = 0.999
        return flags

    def stop_ids(self, job: Job) -> list[int]:
        """The teacher's stop tokens, since the student learns to write them."""
        name = job.opts.teacher_model_name_or_path
        if not name:
            return []
        with suppress(UserError):  # the `teacher` check reports a teacher that cannot be loaded
            tokenizer = adapters.load_tokenizer(name, job.opts.trust_remote_code)
            declared = pretrained.as_list(pretrained.load_generation_config(name).eos_token_id)
            stops = dict.fromkeys([tokenizer.eos_token_id, *declared])
            return [i for i in stops if i in job.tokenizer.added_tokens_decoder]
        return []

    def held_bytes(self, job: Job) -> float:
        teacher = skeleton_of(job)
        size = 4 if job.opts.arithmetic == "float32" else 2
        # The embedding and the head are never quantized.
        tables = teacher.num_parameters() - teacher.num_parameters(exclude_embeddings=True)
        if not teacher.all_tied_weights_keys:
            tables *= 2
        others = teacher.num_parameters() - tables
        in_four_bits = 0.5 + 4 / 64  # NF4 has a float32 scale for each 64 numbers
        return tables * size + others * (in_four_bits if job.opts.teacher_load_in_4bit else size)

    def sampler_bytes(self, job: Job) -> float:
        if not job.opts.lmbda:
            return 0
        return rollouts.sampler_bytes(job, 1, job.opts.max_completion_length)

    def seconds_beside_training(self, job: Job, card: Card) -> float:
        teacher_flops = 2 * skeleton_of(job).num_parameters() * speed.tokens(job)
        seconds = speed.seconds_of_matmuls(job, card, teacher_flops)
        if job.opts.lmbda:
            seconds += rollouts.sampling_seconds(job, card, job.opts.max_completion_length)
        return seconds

"""Generate with the model while it is being trained, for --metric and for --sample_prompt."""

from dataclasses import replace
from functools import cache

import numpy as np
from transformers import PreTrainedModel

from surefit import models, scores
from surefit.architectures import pretrained
from surefit.base.errors import UserError
from surefit.data.requests import Answer, Request, requests_of
from surefit.data.splits import examples_of
from surefit.generation.options import AnswerOptions
from surefit.generation.speaker import Speaker, with_progress
from surefit.job import HELD_OUT_PARTS, Job

SAMPLE_TOKENS = 48


@cache
def scoring(job: Job) -> tuple[list[Request], list[scores.Scorer]]:
    """The held-out rows and the scorers of --metric, which are tried on those rows to show faults early."""
    examples = (example for split in job.held_out for example in examples_of(split, job.opts))
    rows = list(requests_of(examples))
    if not rows:
        raise UserError(
            "--metric needs rows, and this data is text files", "drop it: eval_loss measures these"
        )
    return rows, scores.tried(job.opts.metric, rows)


def _speaker(job: Job, model: PreTrainedModel, max_new_tokens: int) -> Speaker:
    opts = AnswerOptions(max_new_tokens=max_new_tokens)
    limit = pretrained.position_limit(job.config)
    if job.config.is_encoder_decoder:
        limit = None  # an encoder-decoder's template cuts the source to fit
    return Speaker("the model", job.serving, opts, model.eval, limit)


def task_scores(job: Job, model: PreTrainedModel) -> dict[str, float]:
    """Score greedy answers to the held-out rows. An answer is cut at 1.5 times the longest reference."""
    if not job.opts.metric:
        return {}
    assert job.validation is not None
    rows, scorers = scoring(job)
    rows = rows[job.held_out_part]
    speaker = _speaker(job, model, 8 + int(1.5 * job.validation.targets.max()))
    needs_bits = any(scorer.name == scores.BITS_PER_BYTE for scorer in scorers)
    needs_answers = any(scorer.name != scores.BITS_PER_BYTE for scorer in scorers)
    own = rows[job.ranks.rank :: job.ranks.size]
    with models.autocast(job, model.device):
        found = speaker.answer(own if needs_answers else [])
        if job.ranks.first:
            found = with_progress(found, len(own), "--metric")
        by_number = {row.number: Answer() for row in own}
        for row, answer in found:
            by_number[row.number] = answer
        for row, bits in speaker.bits(own if needs_bits else ()):
            by_number[row.number] = replace(by_number[row.number], bits=bits)
    by_number = {number: answer for part in job.ranks.gather(by_number) for number, answer in part.items()}
    answers = [by_number[row.number] for row in rows]
    try:
        by_scorer = job.ranks.on_first(lambda: [each.of_rows(rows, answers).tolist() for each in scorers])
    except UserError as error:  # named as the check "metric", so that the run saves before it ends
        raise UserError(error.message, error.fix, "metric") from None
    logged = {}
    for scorer, numbers in zip(scorers, map(np.array, by_scorer), strict=True):
        logged[f"eval_{scorer.name}"] = float(scorer.of_sums(numbers.sum(0)))
        parts = (numbers[part::HELD_OUT_PARTS] for part in range(min(HELD_OUT_PARTS, len(rows))))
        job.scores_by_part[scorer.name] = [float(scorer.of_sums(part.sum(0))) for part in parts]
    return logged


def samples(job: Job, model: PreTrainedModel) -> list[str]:
    """Greedy answers to the sample prompts."""
    prompts = job.opts.sample_prompt
    rows = [Request(prompt, number=number, where="--sample_prompt") for number, prompt in enumerate(prompts)]
    with models.autocast(job, model.device):
        found = {row.number: answer for row, answer in _speaker(job, model, SAMPLE_TOKENS).answer(rows)}
    answers = [found[row.number] for row in rows]
    return [answer.text if answer.stopped else f"{answer.text} […]" for answer in answers]

"""From a model's scored samples to the pairs that train_dpo.py learns from."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from surefit.data import pairs
from surefit.data.requests import Answer, Request
from surefit.data.templates import Template

Row = dict[str, Any]
_ONLY_FOR_TRAINING = ("weight", "in_prompt")  # what reading adds to a turn


class Sample(NamedTuple):
    row: Request
    answer: Answer
    reward: float  # NaN if every function gave None


def best_and_worst(samples: Sequence[Sample]) -> tuple[Sample, Sample] | None:
    """Of one prompt's samples, or None if they tie. A blank answer cannot be trained on.

    Training puts a stop token after each answer. So an answer that was cut off is never preferred to one
    that ended by itself: that would teach the model to stop in the middle of a sentence.
    """
    usable = [sample for sample in samples if sample.answer.text and not math.isnan(sample.reward)]
    if not usable:
        return None
    best = max(usable, key=lambda sample: (sample.answer.stopped, sample.reward))
    worst = min(usable, key=lambda sample: sample.reward)
    is_tie = best.reward == worst.reward or best.answer.text == worst.answer.text
    return None if is_tie else (best, worst)


def as_row(best: Sample, worst: Sample, template: Template) -> Row:
    """The pair, with all that the template was given when it was sampled."""
    prompt = best.row.prompt
    # Without turns, the space between a prompt and its continuation is part of the answer.
    texts = [sample.answer.text if template.has_turns else sample.answer.verbatim for sample in (best, worst)]
    row: Row = {"prompt": prompt, "chosen": texts[0], "rejected": texts[1]}
    if not (isinstance(prompt, str) and _is_read_as_written(row)):
        row["prompt"] = [
            {name: value for name, value in turn.items() if name not in _ONLY_FOR_TRAINING}
            for turn in best.row.turns
        ]
        for side in ("chosen", "rejected"):
            row[side] = [{"role": "assistant", "content": row[side]}]
    if template.system_prompt and best.row.turns[0]["role"] != "system":
        row["system"] = template.system_prompt
    settings = template.defaults | best.row.settings
    if tools := settings.pop("tools", None):
        row["tools"] = tools
    if settings:
        row["chat_template_kwargs"] = settings
    return row | {"chosen_reward": best.reward, "rejected_reward": worst.reward}


def _is_read_as_written(row: Row) -> bool:
    """A text that looks like a transcript, or answers that repeat their prompt, would be read as such."""
    if any(pairs.as_turns(text) is not text for text in row.values()):
        return False
    return not pairs.is_repeated(row["prompt"], [row["chosen"], row["rejected"]])

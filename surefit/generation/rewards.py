"""Score samples with --reward_funcs, and make preference pairs of the best and the worst."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from surefit import scores
from surefit.base.errors import UserError, bad_data
from surefit.base.signals import StopRequest
from surefit.data import pairs
from surefit.data.requests import Answer, Request
from surefit.data.templates import Template

NONSENSE = "Blue of the nine runs seven table."  # the trial answer for a row that has no reference
TRIAL_ROWS = 8


class Rewards:
    """The reward functions of --reward_funcs, with their weights."""

    def __init__(self, names: Sequence[str], weights: Sequence[float]) -> None:
        if scores.BITS_PER_BYTE in names:
            message = "bits_per_byte scores a model, and no sample"
            raise UserError(message, "choose another of --reward_funcs", "rewards")
        self.built_in = [name for name in names if ".py:" not in name]
        self.state = scores.TrainerState()
        self.scorers = [scores.load(name, "--reward_funcs", self.state) for name in names]
        self.names = [scorer.name for scorer in self.scorers]
        self.weights = np.array(weights or [1.0] * len(names))
        if len(set(self.names)) < len(names):
            raise UserError("two reward functions have one name", "rename one of them", "rewards")

    def try_on(self, rows: Iterable[Request]) -> None:
        """Call each reward function on the first rows, so that a fault shows before any model loads.

        A built-in score compares a sample with its row's reference, so then every row must have one.
        """
        first: list[Request] = []
        for row in rows:
            if self.built_in and not row.reference:
                fix = (
                    "give rows with answers, and name the columns with --prompt_column and --response_column"
                )
                raise bad_data(
                    f"{self.built_in[0]} needs an answer in each row, and {row.where} has none", fix
                )
            if len(first) < TRIAL_ROWS:
                first.append(row)
        scores.tried(self.built_in, first)
        texts = [row.reference or NONSENSE for row in first]
        self.by_function(first, [Answer(text, text, ids=list(text.encode())) for text in texts])

    def by_function(self, rows: Sequence[Request], answers: Sequence[Answer]) -> np.ndarray:
        """The rewards as [functions, answers], with NaN where a function returned None."""
        if not rows:
            return np.zeros((len(self.scorers), 0))
        return np.stack([_values(scorer, rows, answers) for scorer in self.scorers])

    def total(self, by_function: np.ndarray) -> np.ndarray:
        """The weighted sum over the first axis, with NaN where every function gave None."""
        weighted = np.tensordot(self.weights, np.nan_to_num(by_function), 1)
        return np.where(np.isnan(by_function).all(0), np.nan, weighted)


def _values(scorer: scores.Scorer, rows: Sequence[Request], answers: Sequence[Answer]) -> np.ndarray:
    try:
        return scorer.of_sums(scorer.of_rows(rows, answers))
    except UserError as failure:
        if StopRequest.has_abandoned:  # the function hung, and would hang again in the search for the row
            raise UserError(failure.message, failure.fix, "rewards") from None
        row, answer = _first_to_fail(scorer, rows, answers)
        message = f"{failure.message}, on {row.where} with the completion {shortened(answer.text)}"
        raise UserError(message, failure.fix, "rewards") from None


def _first_to_fail(
    scorer: scores.Scorer, rows: Sequence[Request], answers: Sequence[Answer]
) -> tuple[Request, Answer]:
    """Call the reward function on one row at a time, to find a row that the error can name."""
    for row, answer in zip(rows, answers, strict=True):
        try:
            scorer.of_rows([row], [answer])
        except UserError:
            return row, answer
    return rows[0], answers[0]


def mean_of(values: np.ndarray) -> float:
    """The mean of the values that are not NaN. With none, NaN, since 0 could pass for the best reward."""
    is_number = ~np.isnan(values)
    return float(values[is_number].mean()) if is_number.any() else np.nan


def shortened(text: str) -> str:
    return repr(text if len(text) <= 240 else f"{text[:140]} […] {text[-90:]}")


# From a model's scored samples to the pairs that train_dpo.py learns from.


Row = dict[str, Any]
_ONLY_FOR_TRAINING = ("weight", "in_prompt")  # keys that the data reader adds to a turn


class Sample(NamedTuple):
    row: Request
    answer: Answer
    reward: float  # NaN if every function gave None


def best_and_worst(samples: Sequence[Sample]) -> tuple[Sample, Sample] | None:
    """The best and the worst of one prompt's samples, or None if they tie. Blank answers are skipped.

    A blank answer cannot be trained on. An answer that was cut off is never preferred to one that ended by
    itself: training puts a stop token after it, which would teach the model to stop in mid-sentence.
    """
    usable = [sample for sample in samples if sample.answer.text and not math.isnan(sample.reward)]
    if not usable:
        return None
    best = max(usable, key=lambda sample: (sample.answer.stopped, sample.reward))
    worst = min(usable, key=lambda sample: sample.reward)
    is_tie = best.reward == worst.reward or best.answer.text == worst.answer.text
    return None if is_tie else (best, worst)


def as_row(best: Sample, worst: Sample, template: Template) -> Row:
    """The pair as a row of preference data, with all that the template was given when they were sampled."""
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
    """Whether train_dpo.py would read this row of plain texts unchanged.

    It would split a text that looks like a transcript into turns, and strip a prompt that the answers repeat.
    """
    if any(pairs.as_turns(text) is not text for text in row.values()):
        return False
    return not pairs.is_repeated(row["prompt"], [row["chosen"], row["rejected"]])

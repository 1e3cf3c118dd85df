"""For train_grpo.py: scoring samples, keeping the best and worst, and the `rewards` check."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedModel

from surefit import tasks
from surefit.base import console, storage
from surefit.base.errors import Finding, Skip, UserError
from surefit.checks.findings import check, error, note, warning
from surefit.checks.probe import Probe
from surefit.data.batches import Split
from surefit.data.requests import Answer, Request, request_of
from surefit.data.schema import IGNORED, Example
from surefit.data.templates import Tokens
from surefit.generation.rewards import NONSENSE, Rewards, mean_of, shortened
from surefit.generation.speaker import answer_of
from surefit.job import REHEARSING, Job
from surefit.options import criterion_of
from surefit.output.folder import SAMPLES
from surefit.planning import planner
from surefit.planning.cards import Card
from surefit.sampling import Completion
from surefit.tasks import Watch, rollouts

TRIAL_SAMPLES = 32
FEWEST_TRIAL_PROMPTS = 4
SHOWN_EVERY = 10  # steps


@dataclass
class Rollout:
    """Some prompts, with equally many samples of each."""

    rows: list[Request]
    prompts: list[list[int]]
    completions: list[list[Completion]]
    texts: list[list[str]]  # as the reward functions get them
    by_function: dict[str, np.ndarray]  # [prompts, samples]; NaN where a function gave None
    rewards: np.ndarray  # their weighted sum; NaN where all gave None

    @cached_property
    def documents(self) -> list[Tokens]:
        groups = zip(self.prompts, self.completions, strict=True)
        return [rollouts.document_of(prompt, each) for prompt, group in groups for each in group]

    @property
    def lengths(self) -> np.ndarray:
        return np.array([[len(each.ids) for each in group] for group in self.completions])

    @property
    def stopped(self) -> np.ndarray:
        return np.array([[each.stopped for each in group] for group in self.completions])

    def metrics(self) -> dict[str, float]:
        metrics = {"reward": mean_of(self.rewards)}
        for name, values in self.by_function.items():
            metrics[f"rewards/{name}/mean"] = mean_of(values)
        if self.rewards.shape[1] > 1:
            metrics["frac_reward_zero_std"] = float(np.mean(_spreads(self.rewards) == 0))
        metrics["completions/mean_length"] = self.lengths.mean()
        metrics["completions/clipped_ratio"] = 1 - self.stopped.mean()
        return metrics

    def extremes(self) -> list[dict[str, Any]]:
        """The best and the worst sample of the prompt whose rewards differ most."""
        prompt = int(_spreads(self.rewards).argmax())
        rewards = self.rewards[prompt]
        order = np.argsort(np.nan_to_num(rewards, nan=mean_of(rewards)), kind="stable")
        samples = []
        for kind, index in (("best", order[-1]), ("worst", order[0])):
            sample: dict[str, Any] = {
                "kind": kind,
                "prompt": self.rows[prompt].question,
                "completion": self.texts[prompt][index],
                "reward": _number(rewards[index]),
            }
            for name, values in self.by_function.items():
                sample[f"rewards/{name}"] = _number(values[prompt, index])
            samples.append(sample)
        return samples

    def shown(self) -> str:
        best, worst = self.extremes()
        text = f"\n  prompt: {shortened(best['prompt'])}"
        for sample in (best, worst):
            text += f"\n  {sample['kind']} ({sample['reward']}): {shortened(sample['completion'])}"
        return text


def _number(value: float) -> float | None:
    return None if np.isnan(value) else round(float(value), 6)


def _spreads(rewards: np.ndarray) -> np.ndarray:
    """For each prompt, its highest reward minus its lowest. NaNs are ignored."""
    return np.nan_to_num(np.fmax.reduce(rewards, 1) - np.fmin.reduce(rewards, 1))


def _example(row: dict[str, Any]) -> Example:
    """Rebuild an example from its row as the token cache keeps it."""
    return Example(Path(), 0, **row)


class Judge:
    """Samples answers to rows, and scores them with the run's reward functions."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.opts = job.opts
        self.rewards = Rewards(self.opts.reward_funcs, self.opts.reward_weights)

    def rows(self, split: Split, sequences: np.ndarray) -> list[Request]:
        stored = zip(split.batch(sequences).rows, sequences, strict=True)
        return [replace(request_of(_example(row)), where=split.where(sequence)) for row, sequence in stored]

    def rollout(
        self,
        model: PreTrainedModel,
        split: Split,
        sequences: np.ndarray,
        n: int,
        step: int,
        temperature: float,
    ) -> Rollout:
        """Sample and score `n` answers to each row. Every rank calls this, and gets the whole result."""
        job = self.job
        rows = self.rows(split, sequences)
        prompts = list(map(rollouts.prompt_of, split.batch(sequences).documents()))
        length = self.opts.max_completion_length
        groups = rollouts.sample(job, model, prompts, n, step, temperature, max_new_tokens=length)
        answers = [[answer_of(job.template, each.ids, each.stopped) for each in group] for group in groups]

        # Each rank scores the answers to some of the prompts.
        own = np.array_split(np.arange(len(rows)), job.ranks.size)[job.ranks.rank]
        own_rows = [rows[at] for at in own for _ in range(n)]
        own_answers = [answer for at in own for answer in answers[at]]
        by_rank = job.ranks.on_each(lambda: self.score(own_rows, own_answers, step))
        values = np.concatenate(by_rank, 1).reshape(-1, len(rows), n)  # [functions, prompts, samples]
        # A tiny model's samples may all get the same reward, and then the rehearsal would not run the loss.
        if REHEARSING in os.environ:
            values = np.nan_to_num(values) + np.arange(n)
        by_function = dict(zip(self.rewards.names, values, strict=True))
        texts = [[each.verbatim for each in group] for group in answers]
        return Rollout(rows, prompts, groups, texts, by_function, self.rewards.total(values))

    def score(self, rows: Sequence[Request], answers: Sequence[Answer], step: int = 0) -> np.ndarray:
        """Each reward function's value for each answer, as [functions, answers]."""
        self.rewards.state.global_step = max(0, step - 1)
        self.rewards.state.max_steps = self.job.steps
        self.rewards.state.epoch = max(0, step - 1) / self.job.steps_per_epoch
        return self.rewards.by_function(rows, answers)


class Record:
    """Saves each step's best and worst sample, shows some, and watches for the faults of a run."""

    def __init__(self, job: Job, run: Any) -> None:
        self.job = job
        self.run = run
        self.watch = Watch(job, "rewards", self._faults)
        if job.ranks.first:
            with suppress(OSError):
                self._forget_after(run.step)

    def _forget_after(self, step: int) -> None:
        """Drop later steps' samples, which a resumed run writes again, and lines that a full disk cut."""
        self._path.touch(0o600)  # the file is private, since it quotes the training prompts
        kept = []
        for line in self._path.read_bytes().split(b"\n"):
            with suppress(ValueError, KeyError, TypeError):
                if json.loads(line)["step"] <= step:
                    kept.append(line + b"\n")
        with storage.replacing(self._path, storage.PRIVATE) as partial:
            partial.write_bytes(b"".join(kept))

    @property
    def _path(self) -> Path:
        return self.job.output_dir / SAMPLES

    def __call__(self, step: int, rollout: Rollout, metrics: dict[str, Any]) -> None:
        if not self.job.ranks.first:
            return
        # A full disk must not stop the run.
        with suppress(OSError), open(self._path, "a", encoding="utf-8") as file:
            file.writelines(
                json.dumps({"step": step} | each, ensure_ascii=False) + "\n" for each in rollout.extremes()
            )
        if self.watch(step, metrics) or step % SHOWN_EVERY == 1:
            console.say(f"step {step}  samples:{rollout.shown()}", "dim")

    def _faults(self, watch: Watch) -> Iterator[tuple[str, str]]:
        def change(name: str) -> str:
            return f"{name} went from {watch.first(name):.3g} to {watch.latest(name):.3g}"

        trends = {name: watch.trend(name) for name in watch.series if name.startswith("rewards/")}
        rising = [name for name, trend in trends.items() if trend == 1]
        falling = [name for name, trend in trends.items() if trend == -1]
        if rising and falling:
            yield (
                f"{change(rising[0])}, while {change(falling[0])}",
                "if the first is being gamed, change --reward_weights",
            )
        held_out = [-loss for loss in self.run.history.held_out.values()] or [0]
        gain = watch.latest("reward") - watch.first("reward")
        if watch.trend("reward") > 0 and held_out[-1] < held_out[0] - gain / 4:
            message = f"the held-out reward fell from {held_out[0]:.3g} to {held_out[-1]:.3g}"
            yield f"{change('reward')}, while {message}", "add more prompts, raise --beta, or stop earlier"
        length = "completions/mean_length"
        clipped = "completions/clipped_ratio"
        if watch.trend(length) > 0 and watch.latest(clipped) > max(0.5, watch.first(clipped) + 0.25):
            yield (
                f"the length runs away: {change(length)}",
                "reward short answers, or add --mask_truncated_completions",
            )
        if watch.trend("entropy") < 0 and watch.latest("entropy") < watch.first("entropy") / 10:
            yield (
                f"the samples have lost their variety: {change('entropy')}",
                "lower --learning_rate, or raise --beta",
            )
        if watch.latest("frac_reward_zero_std") >= 0.95:
            message = "the samples of each prompt get the same reward, so these steps teach nothing"
            yield message, "if the task is learned, stop; if not, raise --temperature or --num_generations"


# The check


def _own_answer(job: Job, row: dict[str, Any], prompt: list[int]) -> list[int] | None:
    """The ids of the data's answer, as the model would write them after its prompt."""
    example = _example(row)
    if example.is_unanswered:
        return None
    (result,) = job.template.tokenize_rows([example], False)
    if isinstance(result, UserError):
        return None
    ids, labels = result.documents[-1]
    start = len(prompt) if ids[: len(prompt)].tolist() == prompt else len(rollouts.prompt_of((ids, labels)))
    return ids[start:][labels[start:] != IGNORED].tolist()


def _on_the_data(judge: Judge) -> dict[str, tuple[bool, str]]:
    """For each reward function: whether it scores the data's answers above nonsense, and one such answer."""
    job = judge.job
    sequences = np.arange(min(TRIAL_SAMPLES, len(job.train)))
    rows = judge.rows(job.train, sequences)
    batch = job.train.batch(sequences)
    nonsense = answer_of(job.template, job.template.encode([NONSENSE])[0], False)
    of_nonsense = judge.score(rows, [nonsense] * len(rows))
    own: dict[int, list[int]] = {}  # the answer of each row that has one
    for at, (row, document) in enumerate(zip(batch.rows, batch.documents(), strict=True)):
        if ids := _own_answer(job, row, rollouts.prompt_of(document)):
            own[at] = ids
    if not own:
        return {}
    answers = [answer_of(job.template, ids, True) for ids in own.values()]
    gains = judge.score([rows[at] for at in own], answers) - of_nonsense[:, list(own)]
    return {
        name: (bool((gain > 0).any()), answers[0].text)
        for name, gain in zip(judge.rewards.names, gains, strict=True)
    }


@check("rewards")
def before_loading(job: Job) -> Iterator[Finding]:
    yield from tasks.without_dropout(job)
    if not job.opts.reward_funcs:
        raise UserError(
            "there is no reward", "add --reward_funcs, such as last_number or FILE.py:FUNCTION", "setup"
        )
    if not len(job.train):
        raise Skip("the data has no prompt that fits")
    built_in = [name for name in job.opts.reward_funcs if ".py:" not in name]
    on_the_data = _on_the_data(Judge(job))  # this call also exposes a reward function that raises an error
    if built_in and not on_the_data:
        fix = "name the columns with --prompt_column and --response_column"
        yield error(f"{built_in[0]} needs an answer in each row", fix)


@check("rewards", after_loading=True)
def trial(probe: Probe) -> Iterator[Finding]:
    """Sample and score as step 1 will, and say whether there is anything to learn from."""
    job = probe.job
    opts = job.opts
    if (job.earlier and job.found.saved) or "rewards" in opts.ignore_check:
        return
    judge = Judge(job)
    prompts = max(FEWEST_TRIAL_PROMPTS, TRIAL_SAMPLES // job.copies)
    sequences = job.train.step(1, prompts, opts.seed)
    rollout = judge.rollout(probe.model, job.train, sequences, job.copies, 0, opts.temperature)
    told = f"in a trial of {rollout.rewards.size} samples"
    of_data = _on_the_data(judge)
    clipped = 1 - rollout.stopped.mean()
    can_learn = bool(_spreads(rollout.rewards).any())
    yield note(
        f"{told}, the mean reward is {mean_of(rollout.rewards):.3g}, and {clipped:.0%} are cut off"
        + rollout.shown()
    )
    if clipped >= 0.9:
        tell = warning if can_learn and not opts.mask_truncated_completions else error
        message = f"{clipped:.0%} of the samples are cut off at {opts.max_completion_length} tokens"
        yield tell(
            message, "raise --max_completion_length, ask for short answers, or start from a model that stops"
        )
    if all(len(set(texts)) == 1 for texts in rollout.texts):
        yield error(f"{told}, those of each prompt are all alike", "raise --temperature")
        return
    for name, values in rollout.by_function.items():
        if _spreads(values).any():
            continue
        prefers_data, seen = of_data.get(name, (False, ""))
        message = f"{told}, {name} gives those of each prompt the same reward"
        fix = "read the samples, and mend it"
        if np.isnan(values).all():
            message = f"{told}, {name} gives only None or NaN"
            fix = "have it return numbers"
        elif prefers_data:
            message += "; it does reward the data's own answers, so the model is not yet able to earn it"
            fix = "first tune on those answers with train_single.py, or add an easier reward"
        elif seen:
            message += (
                f"; and it scores the data's own answers, such as {shortened(seen)}, no better than nonsense"
            )
            fix = "have it look for what the samples hold: a tag that the prompt has opened is not among them"
        tell = warning if can_learn or prefers_data else error
        yield tell(message, fix)


class Rules(tasks.Rules):
    learns_by_cross_entropy = False
    rates = "grpo"
    more_logits = 1

    def flags_for_a_tiny_model(self, model: Path, typed: dict[str, Any]) -> dict[str, Any]:
        flags: dict[str, Any] = {}
        if "reward_funcs" not in typed:
            flags |= {"reward_funcs": ("chrf",), "num_generations": 2, "beta": 0.1}
        if "mask_truncated_completions" in typed:  # every sample of a tiny model is cut off
            flags["mask_truncated_completions"] = False
        return flags | {"max_completion_length": 8}

    def flags_for_comparing(self, job: Job) -> dict[str, Any]:
        """compare.py's verdict is by one score, so it gets the reward that weighs most."""
        names = job.opts.reward_funcs
        weights = job.opts.reward_weights or [1.0] * len(names)
        weight, name = max(zip(weights, names, strict=True), key=lambda pair: abs(pair[0]))
        # The direction is given only if it differs from the one that the reward's name implies.
        is_as_named = weight * criterion_of(name).sign < 0
        return job.opts.values() | {
            "metric": names,
            "metric_for_best_model": name,
            "max_new_tokens": job.opts.max_completion_length,
            "greater_is_better": None if is_as_named else weight > 0,
        }

    def held_bytes(self, job: Job) -> float:
        """With a KL penalty, the reference is a float32 copy of the weights that this rank trains."""
        if not job.opts.beta:
            return 0
        return 4 * planner.trainable_parameters(job) * job.rules.updated_share(job)

    def sampler_bytes(self, job: Job) -> float:
        return rollouts.sampler_bytes(job, job.copies, job.opts.max_completion_length)

    def seconds_beside_training(self, job: Job, card: Card) -> float:
        return rollouts.sampling_seconds(job, card, job.opts.max_completion_length)

"""For train_dpo.py: the reference's log-probabilities, and the `pairs` check before and during a run."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from transformers import PreTrainedModel

from surefit import forward, fsdp, tasks
from surefit.base import console, storage
from surefit.base.errors import Finding
from surefit.checks.findings import check, error, note, warning
from surefit.data.batches import MicroBatch, Split
from surefit.data.fields import plain
from surefit.data.schema import IGNORED
from surefit.data.tally import BLANK, FEWEST_ROWS, NEARLY_ALL
from surefit.generation.speaker import with_progress
from surefit.job import Job
from surefit.output.export import on_disk
from surefit.planning import speed
from surefit.planning.cards import Card
from surefit.tasks import Watch

REFERENCE = "reference.npz"
FEW = 0.01  # a share of faulty pairs that most real data has, and that does no harm
_FAULTS = {
    "equal": ("have two equal answers", "remove them: they teach nothing"),
    "cut": ("have answers that are equal once they are cut to --block_size", "raise --block_size"),
    "reversed": ("also stand in the other order, and so cancel out", "keep one of the two orders"),
    "prompts": ("have two different prompts", "give both sides the same turns before the answer"),
    "score": ("have a higher score for the rejected answer", "swap --chosen_column and --rejected_column"),
}


class Reference:
    """The starting model's log-probability of each answer. It is computed once, and kept in checkpoints."""

    def __init__(self, job: Job, logps: Callable[[MicroBatch], torch.Tensor]) -> None:
        self.job = job
        self._logps = logps
        self.known: dict[int, float] = {}  # by the hash of a prompt and its answer

    def __call__(self, batch: forward.Batch) -> torch.Tensor:
        """The log-probabilities of the batch's chosen and rejected answers, as [pairs, 2]."""
        logps = torch.tensor([self.known[key] for key in _keys(batch.micro)])
        return logps.view(-1, 2).to(batch.targets.device)

    def complete(self) -> None:
        """Compute whatever is not known yet. The model must still have the weights that the run starts from.

        The micro-batches are the same as in training, so that both round alike and the first margins are 0.
        """
        job = self.job
        rank = job.ranks.rank
        seen: set[int] = set()
        is_new = not self.known
        steps: Iterable[int] = range(1, job.steps + 1)
        if is_new and job.ranks.first:
            console.say("computing the reference's log-probabilities, once for the whole run")
            pairs = min(len(job.train), job.steps * job.global_batch)
            steps = with_progress(steps, math.ceil(pairs / job.global_batch), "the reference", "steps")
        for step in steps:
            self._add(job.train.batch(job.sequences(step)), job.grouped_batches(step, rank))
            seen.update(job.sequences(step))
            if len(seen) == len(job.train):
                break
        if job.validation is not None:
            self._add(job.validation.batch(job.held_out_sequences()), job.eval_batches(rank))

    def _add(self, whole: MicroBatch, own: Iterable[MicroBatch]) -> None:
        """Compute the answers of `whole`, a batch of all ranks. `own` is this rank's part of that batch."""
        if self.known.keys() >= set(_keys(whole)):
            return
        found: dict[int, float] = {}
        for micro in fsdp.in_step(self.job, own):
            found |= zip(_keys(micro), self._logps(micro).flatten().tolist(), strict=True)
        for part in self.job.ranks.gather(found):
            self.known |= {key: value for key, value in part.items() if key not in self.known}


def _keys(micro: MicroBatch) -> list[int]:
    """A hash of each document. Documents with no targets only fill a micro-batch up, and are left out."""
    return [
        xxhash.xxh3_64_intdigest(ids.tobytes() + labels.tobytes())
        for ids, labels in micro.documents()
        if (labels != IGNORED).any()
    ]


class StateWithReference(fsdp.ShardedState):
    def __init__(
        self, job: Job, model: PreTrainedModel, optimizer: Any, scaler: Any, reference: Reference
    ) -> None:
        super().__init__(job, model, optimizer, scaler)
        self.reference = reference

    def save(self, folder: Path) -> dict[str, Any]:
        manifest = super().save(folder)
        keys = np.fromiter(self.reference.known, np.uint64)
        values = np.fromiter(self.reference.known.values(), np.float32)
        on_disk(self.job.ranks, lambda: np.savez(folder / REFERENCE, keys=keys, values=values))
        manifest["files"][REFERENCE] = self.job.ranks.on_first(lambda: storage.hash_file(folder / REFERENCE))
        return manifest

    def load(self, folder: Path, manifest: dict[str, Any]) -> None:
        if REFERENCE in manifest["files"]:
            with np.load(folder / REFERENCE) as stored:
                self.reference.known |= zip(stored["keys"].tolist(), stored["values"].tolist(), strict=True)
        # A longer run adds rows. Their references must be computed before the starting weights are replaced.
        self.reference.complete()
        super().load(folder, manifest)


def answer_lengths(micro: MicroBatch) -> torch.Tensor:
    """The number of tokens in each answer, as [pairs, 2]."""
    counts = [int((labels != IGNORED).sum()) for _, labels in micro.documents()]
    return torch.tensor([count for count in counts if count]).view(-1, 2)


# The check


def _faults_of(split: Split, sequence: int, orders: set[tuple[int, ...]]) -> Iterator[str]:
    """The keys of `_FAULTS` that apply to one pair. `orders` collects the hashes of the pairs so far."""
    batch = split.batch(np.array([sequence]))
    order = tuple(_keys(batch))
    if order[0] == order[1]:
        yield "cut" if batch.lengths[0] == split.block_size else "equal"
    elif order[::-1] in orders:
        yield "reversed"
    orders.add(order)
    prompts = {ids[: np.argmax(labels != IGNORED)].tobytes() for ids, labels in batch.documents()}
    if len(prompts) > 1:
        yield "prompts"
    row = {plain(name): value for name, value in batch.rows[0].items()}
    for name in row:
        if "chosen" in name and any(word in name for word in ("score", "rating", "reward")):
            with suppress(KeyError, TypeError, ValueError):
                if float(row[name]) < float(row[name.replace("chosen", "rejected")]):
                    yield "score"
                    return


@check("pairs")
def sound_pairs(job: Job) -> Iterator[Finding]:
    yield from tasks.without_dropout(job)
    for split in job.train.sources:
        for flaw in split.cache.tally.left_out():
            if flaw.name == BLANK and FEW <= flaw.count / flaw.rows < NEARLY_ALL:
                fix = "check --chosen_column and --rejected_column, and how the file was made"
                yield warning(flaw.told(f"{BLANK} and are left out"), fix)
        found: dict[str, list[int]] = {}
        orders: set[tuple[int, ...]] = set()
        for sequence in range(len(split)):
            for fault in _faults_of(split, sequence, orders):
                found.setdefault(fault, []).append(sequence)
        for fault, sequences in found.items():
            what, fix = _FAULTS[fault]
            count = len(sequences)
            if fault == "reversed":  # only the later of the two pairs was noted
                count *= 2
            share = min(1, count / len(split))
            lines = "; ".join(map(split.where, sequences[:3]))
            message = f"{count:,} of {len(split):,} pairs ({share:.1%}) {what} (first: {lines})"
            if count >= max(FEWEST_ROWS, NEARLY_ALL * len(split)):
                yield error(message, fix)
            elif share >= FEW:
                yield warning(message, fix)
            else:
                yield note(message, fix)
        chosen, rejected = split.targets.reshape(-1, 2).T
        for word, share in (("longer", np.mean(chosen > rejected)), ("shorter", np.mean(chosen < rejected))):
            if share >= NEARLY_ALL and len(split) >= 20:
                message = f"the chosen answer is the {word} one in {share:.0%} of the pairs"
                yield warning(
                    f"{message}, so length alone will be learned",
                    "add pairs of equal length, or the other way round",
                )


def _in_a_run(watch: Watch) -> Iterator[tuple[str, str]]:
    opts = watch.job.opts
    margin = watch.latest("rewards/margins")
    now = watch.latest("logps/chosen")
    # A reward is beta times the gain over the reference, so this is the reference's value for the same pairs.
    at_first = now - watch.latest("rewards/chosen") / opts.beta
    if abs(margin / opts.beta) < 0.02 and watch.step >= max(20, watch.job.steps / 4):
        yield (
            f"the margin has not moved: it is {margin:.1e}",
            f"raise --learning_rate tenfold, to {10 * opts.learning_rate:g}",
        )
    # A ratio alone would mislead, since the log-probability of a one-token answer starts near 0.
    if margin > 0 and now < min(1.5 * at_first, at_first - 2):
        message = f"the chosen answers' log-probability has collapsed from {at_first:.0f} to {now:.0f}"
        yield message, "lower --learning_rate, raise --beta, or use --loss_type sigmoid sft"


def watch(job: Job) -> Watch:
    return Watch(job, "pairs", _in_a_run)


class Rules(tasks.Rules):
    learns_by_cross_entropy = False
    rates = "dpo"

    def flags_for_comparing(self, job: Job) -> dict[str, Any]:
        return job.opts.values()

    def seconds_beside_training(self, job: Job, card: Card) -> float:
        """The reference takes one forward pass over each pair that the run uses."""
        tokens = min(speed.tokens(job), job.train.lengths.sum())
        return speed.seconds_of_matmuls(job, card, tokens * speed.work(job).forward)

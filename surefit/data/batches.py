"""Turn cached documents into sequences and micro-batches.

A step's batch depends only on the data, the seed and the step number, so a run can resume at any step.
"""

import heapq
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from surefit.base.errors import bad_data
from surefit.data.corpus import Corpus
from surefit.data.schema import IGNORED
from surefit.options import TODAY, DataRules

Spans = tuple[np.ndarray, np.ndarray, np.ndarray]  # document numbers, and their starts and ends in the cache
DEFAULT_BLOCK = 1024
FEW = 0.1  # the share of the rows that may be left out as too long, without the user asking for it


@dataclass(frozen=True)
class MicroBatch:
    """Documents laid end to end, with no padding. `labels[i]` is what position i - 1 must predict."""

    input_ids: np.ndarray
    labels: np.ndarray
    position_ids: np.ndarray
    lengths: list[int]
    step_targets: int  # target tokens in the whole step, over all micro-batches and ranks; divides the loss
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # each --keep_column, one value per token
    rows: list[dict[str, Any]] = field(default_factory=list)  # for a task: the data row of each sequence

    @staticmethod
    def of(documents: list[tuple[np.ndarray, np.ndarray]], step_targets: int = 0) -> "MicroBatch":
        """Join (ids, labels) pairs. A document's first token is never a target, as nothing predicts it."""

        def joined(arrays: list[np.ndarray]) -> np.ndarray:
            return np.concatenate([np.zeros(0, np.int64), *arrays])

        lengths = [len(ids) for ids, _ in documents]
        positions = joined([np.arange(length) for length in lengths])
        labels = np.where(positions == 0, IGNORED, joined([labels for _, labels in documents]))
        targets = step_targets or max(1, int((labels != IGNORED).sum()))
        return MicroBatch(joined([ids for ids, _ in documents]), labels, positions, lengths, targets)

    @staticmethod
    def of_prompt(ids: list[int]) -> "MicroBatch":
        """The prompt and one placeholder target, so that only the prompt's last position gets logits."""
        return MicroBatch.of([(np.array([*ids, 0]), np.array([IGNORED] * len(ids) + [0]))])

    def documents(self) -> list[tuple[np.ndarray, np.ndarray]]:
        ends = np.cumsum(self.lengths)
        return [
            (self.input_ids[end - length : end], self.labels[end - length : end])
            for end, length in zip(ends, self.lengths, strict=True)
        ]

    def select(self, numbers: list[int]) -> "MicroBatch":
        """A micro-batch of only the documents with these numbers, with their columns."""
        ends = np.cumsum(self.lengths)
        tokens = [np.arange(ends[number] - self.lengths[number], ends[number]) for number in numbers]
        places = np.concatenate([np.zeros(0, np.int64), *tokens])
        columns = {name: values[places] for name, values in self.columns.items()}
        lengths = [self.lengths[number] for number in numbers]
        arrays = self.input_ids[places], self.labels[places], self.position_ids[places]
        return MicroBatch(*arrays, lengths, self.step_targets, columns)

    def with_filler(self, lengths: list[int]) -> "MicroBatch":
        """Append documents without targets, for engines that need a fixed shape or a non-empty batch."""
        filler = [(np.zeros(length, np.int64), np.full(length, IGNORED)) for length in lengths if length]
        columns = {name: np.pad(values, (0, sum(lengths))) for name, values in self.columns.items()}
        longer = MicroBatch.of(self.documents() + filler)
        return replace(longer, step_targets=self.step_targets, columns=columns, rows=self.rows)


class Split:
    """Training or validation data. A sequence is a run of pieces, and a piece is (part of) one document."""

    # Makes an encoder-decoder's document out of running text. Takes a block's ids, the step, and the
    # block's sequence number.
    noise: Callable[[np.ndarray, int, int], tuple[np.ndarray, np.ndarray]] | None = None

    def __init__(
        self, cache: Corpus, spans: Spans, block_size: int, packing: bool, cuts: bool = True
    ) -> None:
        """An example that is longer than `block_size` is cut if `cuts`, and otherwise left out."""
        self.cache = cache
        self.block_size = block_size
        # A block size that was raised to fit a long example must not lengthen the other sequences.
        self.filled_to = block_size if cuts else min(block_size, DEFAULT_BLOCK)
        self.rows, starts, ends = spans
        self.document_lengths = ends - starts
        self.cut = self.rows[:0]  # documents that lose some of their targets
        self.unlearned = self.rows[:0]  # documents that are left out, since no target remains
        if cache.stays_whole:
            lengths = np.minimum(self.document_lengths, block_size)
            targets = _count_targets(cache, starts, lengths)
            if not cuts:
                targets[lengths < self.document_lengths] = 0
            row_numbers = cache.rows["number"][self.rows]
            if cache.task_rows:  # the documents that a task made of one row are left out together
                targets[np.isin(row_numbers, row_numbers[targets == 0])] = 0
            kept = targets > 0
            self.cut = self.rows[kept & (targets < _count_targets(cache, starts, self.document_lengths))]
            self.unlearned = self.rows[targets == 0]
            self._documents = self.rows[kept]
            self.starts, self.lengths, self.targets = starts[kept], lengths[kept], targets[kept]
            # Sequence i consists of the pieces from bounds[i] up to bounds[i + 1].
            self.bounds = _pack(self.lengths, self.filled_to) if packing else np.arange(len(self.lengths) + 1)
            if cache.task_rows:  # the documents of one row form one sequence
                self.row_numbers, firsts = np.unique(row_numbers[kept], return_index=True)
                self.bounds = np.append(firsts, len(self.lengths))
        else:
            self.starts, self.lengths, self.bounds = _blocks(starts, self.document_lengths, self.filled_to)
            self.targets = _count_targets(cache, self.starts, self.lengths)
        self.sequence_lengths = np.diff(np.append(0, np.cumsum(self.lengths))[self.bounds])
        self.sequence_targets = np.diff(np.append(0, np.cumsum(self.targets))[self.bounds])

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def sources(self) -> list["Split"]:
        return [self]

    @property
    def epoch_length(self) -> int:
        """The number of sequences in one epoch."""
        return len(self)

    def too_long(self, size: int) -> np.ndarray:
        """One document number for each row that has an answer beyond `size` tokens."""
        is_long = (self.document_lengths > size) | (self.cache.rows["unreached"][self.rows] > 0)
        return first_of_rows(self.cache, self.rows[is_long & self.cache.stays_whole])

    def loses_many(self, size: int) -> bool:
        """Whether a block size of `size` is too short for more than a few rows."""
        return len(self.too_long(size)) > max(1, FEW * len(first_of_rows(self.cache, self.rows)))

    def longest_batch(self, size: int) -> int:
        """The most tokens that `size` sequences can hold."""
        return int(self._sorted_lengths[-size:].sum())

    def most_targets(self, size: int) -> int:
        """The most target tokens that `size` sequences can hold."""
        return int(self._sorted_targets[-size:].sum())

    @cached_property
    def longest_document(self) -> int:
        return int(self.lengths.max())

    @cached_property
    def share_of_targets(self) -> float:
        return self.targets.sum() / max(1, self.lengths.sum())

    @cached_property
    def _sorted_targets(self) -> np.ndarray:
        return np.sort(self.sequence_targets)

    @cached_property
    def _sorted_lengths(self) -> np.ndarray:
        return np.sort(self.sequence_lengths)

    def step(self, step: int, batch_size: int, seed: int) -> np.ndarray:
        """The sequences of a step, counted from 1. The last step of an epoch may be short."""
        steps_per_epoch = -(-len(self) // batch_size)  # rounded up
        epoch, index = divmod(step - 1, steps_per_epoch)
        return epoch_order(len(self), seed, epoch)[index * batch_size : (index + 1) * batch_size]

    def batch(self, sequences: np.ndarray, step_targets: int = 0, step: int = 1) -> MicroBatch:
        if self.noise:  # the noise decides how many targets there are, so `step_targets` does not apply
            blocks = ((self._batch([each]).input_ids, step, each) for each in sequences)
            return MicroBatch.of([self.noise(*block) for block in blocks])
        return self._batch(sequences, step_targets)

    def _batch(self, sequences: Any, step_targets: int = 0) -> MicroBatch:
        pieces: list[int] = []
        for sequence in sequences:
            pieces.extend(range(self.bounds[sequence], self.bounds[sequence + 1]))
        spans = [slice(self.starts[piece], self.starts[piece] + self.lengths[piece]) for piece in pieces]
        documents = [(self.cache.ids[span], self.cache.labels[span]) for span in spans]
        rows = []
        if self.cache.task_rows:
            rows = [json.loads(self.cache.task_rows[self.row_numbers[sequence]]) for sequence in sequences]
        return replace(MicroBatch.of(documents, step_targets), columns=self._columns(pieces), rows=rows)

    def where(self, sequence: int) -> str:
        """The file and line of the first example in this sequence."""
        return self.cache.where_is(self._documents[self.bounds[sequence]])

    def _columns(self, pieces: list[int]) -> dict[str, np.ndarray]:
        """The values of each --keep_column, repeated for every token of these pieces."""
        if not self.cache.columns:
            return {}
        rows = np.searchsorted(self._row_ends, self.starts[pieces], side="right")
        row_of_token = np.repeat(rows, self.lengths[pieces])
        return {name: np.array(values[row_of_token]) for name, values in self.cache.columns.items()}

    @cached_property
    def _row_ends(self) -> np.ndarray:
        return np.array(self.cache.documents["end"])

    def step_targets(self, sequences: np.ndarray) -> int:
        """The number of target tokens, which divides the loss of a step that consists of these sequences."""
        return max(1, int(self.sequence_targets[sequences].sum()))

    def micro_batches(
        self, sequences: np.ndarray, size: int, rank: int = 0, ranks: int = 1
    ) -> Iterator[MicroBatch]:
        """One rank's share of `sequences`. All ranks get equally many micro-batches, so some may be empty."""
        targets = self.step_targets(sequences)
        for start in range(0, len(sequences), size * ranks):
            yield self.batch(sequences[start + rank * size :][:size], targets)


@lru_cache(maxsize=2)
def epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy promises never to change RandomState's draws, so a run resumes in the same order after an upgrade.
    return np.random.RandomState([seed, epoch]).permutation(count)


def _blocks(starts: np.ndarray, lengths: np.ndarray, block_size: int) -> tuple[np.ndarray, ...]:
    """Lay the documents end to end, and cut wherever a document or a block ends.

    Returns each piece's start in the cache, each piece's length, and the bounds of the blocks among the
    pieces.
    """
    offsets = np.append(0, np.cumsum(lengths))
    block_starts = np.append(np.arange(0, offsets[-1], block_size), offsets[-1])
    cuts = np.union1d(offsets, block_starts)
    owners = np.searchsorted(offsets, cuts[:-1], side="right") - 1  # the document of each piece
    piece_starts = starts[owners] + cuts[:-1] - offsets[owners]
    return piece_starts, np.diff(cuts), np.searchsorted(cuts, block_starts)


def _pack(lengths: np.ndarray, block_size: int) -> np.ndarray:
    """The bounds of sequences that each take as many whole documents, in order, as fit, and at least one."""
    offsets = np.append(0, np.cumsum(lengths))
    bounds = [0]
    while bounds[-1] < len(lengths):
        end = int(np.searchsorted(offsets, offsets[bounds[-1]] + block_size, side="right")) - 1
        bounds.append(max(end, bounds[-1] + 1))
    return np.array(bounds)


def _count_targets(cache: Corpus, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The number of targets in each piece. A piece's first token is never a target."""
    if cache.kind == "text":
        return lengths - 1
    counts = np.zeros(len(starts), np.int64)
    chunk = 1 << 21  # the labels are read a chunk at a time, since they may not fit in memory
    for at in range(0, len(cache.labels), chunk):
        labels = cache.labels[at : at + chunk]
        targets_before = np.append(0, np.cumsum(labels != IGNORED))
        in_chunk = slice(np.searchsorted(starts + lengths, at), np.searchsorted(starts, at + chunk))
        first = np.clip(starts[in_chunk] + 1 - at, 0, len(labels))
        last = np.clip(starts[in_chunk] + lengths[in_chunk] - at, 0, len(labels))
        counts[in_chunk] += targets_before[last] - targets_before[first]
    return counts


def all_documents(cache: Corpus) -> Spans:
    ends = np.array(cache.documents["end"])
    return np.arange(len(ends)), np.append(0, ends[:-1]), ends


def only(spans: Spans, is_kept: np.ndarray) -> Spans:
    return spans[0][is_kept], spans[1][is_kept], spans[2][is_kept]


def first_of_rows(cache: Corpus, documents: np.ndarray) -> np.ndarray:
    """Keep the first of these documents for each data row, since one row may give several documents."""
    return documents[np.diff(cache.rows["number"][documents], prepend=-1) > 0]


def of_rows(cache: Corpus, spans: Spans, rows: np.ndarray) -> np.ndarray:
    """A mask of the spans that come from the same data rows as the documents numbered `rows`."""
    return np.isin(cache.rows["number"][spans[0]], cache.rows["number"][rows])


def _border_between_unequal(hashes: np.ndarray, wanted: int) -> int:
    """The index nearest to `wanted` at which the sorted `hashes` can be cut without separating equal ones."""
    borders = np.flatnonzero(hashes[1:] != hashes[:-1]) + 1
    return int(borders[np.abs(borders - wanted).argmin()]) if len(borders) else len(hashes)


def hold_out(cache: Corpus, percentage: float, rules: DataRules = TODAY) -> tuple[Spans, Spans]:
    """Split off validation data: the tail of each text file, and a share of the rows.

    Returns the training spans and the validation spans. Rows are chosen by their hash, so that sorted files
    give a fair sample, and rows that differ only in case or white space stay on one side.
    """
    spans = all_documents(cache)
    numbers, starts, ends = spans
    hashes = cache.rows["alike"] if rules.holds_out_by_text else cache.documents["hash"]
    if cache.task_rows:  # preference pairs that share a prompt must stay on one side
        hashes = np.where(cache.rows["prompt"], cache.rows["prompt"], hashes)
    is_file = cache.documents["line"] == 0
    # Each document is trained on up to its border, and held out from there on.
    tail_lengths = np.ceil((ends - starts) * percentage / 100).astype(np.int64)
    borders = np.where(is_file, ends - tail_lengths, ends)
    rows = first_of_rows(cache, numbers[~is_file])
    rows = rows[np.argsort(hashes[rows], kind="stable")]
    count = max(1, round(len(rows) * percentage / 100))
    if len(rows) > 1 and rules.holds_out_equal_rows:
        count = _border_between_unequal(hashes[rows], count)
    held = of_rows(cache, spans, rows[:count])
    borders[held] = starts[held]
    train, validation = borders > starts, borders < ends
    if not train.any():
        raise bad_data(
            f"--validation_split_percentage {percentage:g} leaves nothing of {cache.files[0]} to train on",
            "add other rows, or drop the flag",
        )
    return only((numbers, starts, borders), train), only((numbers, borders, ends), validation)


def first_tokens(split: Split, sequences: np.ndarray, most: int, tokens: int = 512) -> MicroBatch:
    """A small batch for a quick check: the first sequences that fit in `tokens`, from one up to `most`."""
    count = int((split.sequence_lengths[sequences].cumsum() <= tokens).sum())
    return split.batch(sequences[: min(most, max(1, count))])


# Divide a step's sequences into micro-batches of about equally many tokens.


def balanced_groups(lengths: np.ndarray, count: int) -> list[np.ndarray]:
    """Divide the indices of `lengths` into `count` groups, and return the fullest group first.

    The longest remaining sequence always joins the emptiest group. With `count` times n sequences, no group
    has more tokens than the n longest together.
    """
    heap: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(count)]
    for index in np.argsort(-lengths, kind="stable"):
        tokens, number, members = heap[0]
        members.append(index)
        heapq.heapreplace(heap, (tokens + int(lengths[index]), number, members))
    fullest_first = sorted(heap, key=lambda group: (-group[0], group[1]))
    return [np.sort(np.array(members, np.int64)) for _, _, members in fullest_first]


def fewest_groups(lengths: np.ndarray, most_tokens: int, ranks: int = 1) -> list[np.ndarray]:
    """As few balanced groups as stay within `most_tokens`, and equally many for each rank.

    No sequence is cut, so the longest one raises the limit to its own length.
    """
    most_tokens = max(most_tokens, int(lengths.max(initial=1)))
    groups_per_rank = -(-int(lengths.sum()) // (most_tokens * ranks))  # rounded up
    count = ranks * max(1, groups_per_rank)
    while True:
        groups = balanced_groups(lengths, count)
        if lengths[groups[0]].sum() <= most_tokens:  # the first group is the fullest
            return groups
        count += ranks

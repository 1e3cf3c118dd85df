"""From cached documents to sequences and micro-batches, as a function of data, seed and step alone."""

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
FEW = 0.1  # the share of the rows that may be left out for their length, unasked


@dataclass(frozen=True)
class MicroBatch:
    """Documents end to end, with no padding. `labels[i]` is what position i - 1 must predict."""

    input_ids: np.ndarray
    labels: np.ndarray
    position_ids: np.ndarray
    lengths: list[int]
    step_targets: int  # of the whole step, over all micro-batches and ranks: the divisor of the loss
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # by --keep_column, for each token
    rows: list[dict[str, Any]] = field(default_factory=list)  # for a task: one for each sequence

    @staticmethod
    def of(documents: list[tuple[np.ndarray, np.ndarray]], step_targets: int = 0) -> "MicroBatch":
        def joined(arrays: list[np.ndarray]) -> np.ndarray:
            return np.concatenate([np.zeros(0, np.int64), *arrays])

        lengths = [len(ids) for ids, _ in documents]
        positions = joined([np.arange(length) for length in lengths])
        labels = np.where(positions == 0, IGNORED, joined([labels for _, labels in documents]))
        targets = step_targets or max(1, int((labels != IGNORED).sum()))
        return MicroBatch(joined([ids for ids, _ in documents]), labels, positions, lengths, targets)

    @staticmethod
    def of_prompt(ids: list[int]) -> "MicroBatch":
        """A prompt and a blank, whose only predictor is the prompt's last token."""
        return MicroBatch.of([(np.array([*ids, 0]), np.array([IGNORED] * len(ids) + [0]))])

    def documents(self) -> list[tuple[np.ndarray, np.ndarray]]:
        ends = np.cumsum(self.lengths)
        return [
            (self.input_ids[e - n : e], self.labels[e - n : e])
            for e, n in zip(ends, self.lengths, strict=True)
        ]

    def select(self, numbers: list[int]) -> "MicroBatch":
        """These documents, with their columns."""
        ends = np.cumsum(self.lengths)
        tokens = [np.arange(ends[number] - self.lengths[number], ends[number]) for number in numbers]
        places = np.concatenate([np.zeros(0, np.int64), *tokens])
        columns = {name: values[places] for name, values in self.columns.items()}
        lengths = [self.lengths[number] for number in numbers]
        arrays = self.input_ids[places], self.labels[places], self.position_ids[places]
        return MicroBatch(*arrays, lengths, self.step_targets, columns)

    def with_filler(self, lengths: list[int]) -> "MicroBatch":
        """Append documents that teach nothing, for engines that need a fixed shape or something to run on."""
        filler = [(np.zeros(length, np.int64), np.full(length, IGNORED)) for length in lengths if length]
        columns = {name: np.pad(values, (0, sum(lengths))) for name, values in self.columns.items()}
        longer = MicroBatch.of(self.documents() + filler)
        return replace(longer, step_targets=self.step_targets, columns=columns, rows=self.rows)


class Split:
    """Training or validation data. A sequence is a run of pieces, and a piece is (part of) one document."""

    # For an encoder-decoder's running text: makes a document from a block's ids, the step and its number.
    noise: Callable[[np.ndarray, int, int], tuple[np.ndarray, np.ndarray]] | None = None

    def __init__(
        self, cache: Corpus, spans: Spans, block_size: int, packing: bool, cuts: bool = True
    ) -> None:
        """An example that is longer than `block_size` is cut if `cuts`, and otherwise left out."""
        self.cache, self.block_size = cache, block_size
        # A block size that grew for a long example does not lengthen the other sequences.
        self.filled_to = block_size if cuts else min(block_size, DEFAULT_BLOCK)
        self.rows, starts, ends = spans
        self.document_lengths = ends - starts
        self.cut = self.unlearned = self.rows[:0]  # documents that lose some of their targets, or all
        if cache.stays_whole:
            lengths = np.minimum(self.document_lengths, block_size)
            targets = _count_targets(cache, starts, lengths) * (cuts | (lengths == self.document_lengths))
            numbers = cache.rows["number"][self.rows]
            if cache.task_rows:  # a row's documents are left out together
                targets = targets * ~np.isin(numbers, numbers[targets == 0])
            self.cut = self.rows[(targets > 0) & (targets < _count_targets(cache, starts, ends - starts))]
            self.unlearned = self.rows[targets == 0]
            kept = targets > 0
            self._documents = self.rows[kept]
            self.starts, self.lengths, self.targets = starts[kept], lengths[kept], targets[kept]
            self.bounds = _pack(self.lengths, self.filled_to) if packing else np.arange(len(self.lengths) + 1)
            if cache.task_rows:  # and are one sequence
                self.row_numbers, firsts = np.unique(numbers[kept], return_index=True)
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
        """In sequences."""
        return len(self)

    def too_long(self, size: int) -> np.ndarray:
        """A document for each row that has an answer beyond `size` tokens."""
        is_long = (self.document_lengths > size) | (self.cache.rows["unreached"][self.rows] > 0)
        return first_of_rows(self.cache, self.rows[is_long & self.cache.stays_whole])

    def loses_many(self, size: int) -> bool:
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
        epoch, index = divmod(step - 1, -(-len(self) // batch_size))
        return epoch_order(len(self), seed, epoch)[index * batch_size : (index + 1) * batch_size]

    def batch(self, sequences: np.ndarray, step_targets: int = 0, step: int = 1) -> MicroBatch:
        if self.noise:  # it decides how many targets there are
            blocks = ((self._batch([each]).input_ids, step, each) for each in sequences)
            return MicroBatch.of([self.noise(*block) for block in blocks])
        return self._batch(sequences, step_targets)

    def _batch(self, sequences: Any, step_targets: int = 0) -> MicroBatch:
        pieces = [piece for s in sequences for piece in range(self.bounds[s], self.bounds[s + 1])]
        spans = [slice(self.starts[piece], self.starts[piece] + self.lengths[piece]) for piece in pieces]
        documents = [(self.cache.ids[span], self.cache.labels[span]) for span in spans]
        stored = self.cache.task_rows
        rows = [json.loads(stored[self.row_numbers[s]]) for s in sequences] if stored else []
        return replace(MicroBatch.of(documents, step_targets), columns=self._columns(pieces), rows=rows)

    def where(self, sequence: int) -> str:
        """The file and line of a sequence of examples."""
        return self.cache.where_is(self._documents[self.bounds[sequence]])

    def _columns(self, pieces: list[int]) -> dict[str, np.ndarray]:
        if not self.cache.columns:
            return {}
        rows = np.searchsorted(self._row_ends, self.starts[pieces], side="right")
        row_of_token = np.repeat(rows, self.lengths[pieces])
        return {name: np.array(values[row_of_token]) for name, values in self.cache.columns.items()}

    @cached_property
    def _row_ends(self) -> np.ndarray:
        return np.array(self.cache.documents["end"])

    def step_targets(self, sequences: np.ndarray) -> int:
        """The divisor of the loss, if these are a step."""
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
    return np.random.RandomState([seed, epoch]).permutation(count)  # NumPy never changes this generator


def _blocks(starts: np.ndarray, lengths: np.ndarray, block_size: int) -> tuple[np.ndarray, ...]:
    """Lay the documents end to end, and cut wherever a document or a block ends."""
    offsets = np.append(0, np.cumsum(lengths))
    block_starts = np.append(np.arange(0, offsets[-1], block_size), offsets[-1])
    cuts = np.union1d(offsets, block_starts)
    owners = np.searchsorted(offsets, cuts[:-1], side="right") - 1
    return starts[owners] + cuts[:-1] - offsets[owners], np.diff(cuts), np.searchsorted(cuts, block_starts)


def _pack(lengths: np.ndarray, block_size: int) -> np.ndarray:
    offsets = np.append(0, np.cumsum(lengths))
    bounds = [0]
    while bounds[-1] < len(lengths):
        end = int(np.searchsorted(offsets, offsets[bounds[-1]] + block_size, side="right")) - 1
        bounds.append(max(end, bounds[-1] + 1))
    return np.array(bounds)


def _count_targets(cache: Corpus, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Targets in each piece, whose first token is never one. The labels are read a chunk at a time."""
    if cache.kind == "text":
        return lengths - 1
    counts, chunk = np.zeros(len(starts), np.int64), 1 << 21
    for at in range(0, len(cache.labels), chunk):
        labels = cache.labels[at : at + chunk]
        before = np.append(0, np.cumsum(labels != IGNORED))
        near = slice(np.searchsorted(starts + lengths, at), np.searchsorted(starts, at + chunk))
        first = np.clip(starts[near] + 1 - at, 0, len(labels))
        last = np.clip(starts[near] + lengths[near] - at, 0, len(labels))
        counts[near] += before[last] - before[first]
    return counts


def all_documents(cache: Corpus) -> Spans:
    ends = np.array(cache.documents["end"])
    return np.arange(len(ends)), np.append(0, ends[:-1]), ends


def only(spans: Spans, is_kept: np.ndarray) -> Spans:
    return spans[0][is_kept], spans[1][is_kept], spans[2][is_kept]


def first_of_rows(cache: Corpus, documents: np.ndarray) -> np.ndarray:
    """One document for each row that these come from."""
    return documents[np.diff(cache.rows["number"][documents], prepend=-1) > 0]


def of_rows(cache: Corpus, spans: Spans, rows: np.ndarray) -> np.ndarray:
    """Which of these spans belong to the same rows as the documents `rows`."""
    return np.isin(cache.rows["number"][spans[0]], cache.rows["number"][rows])


def _border_between_unequal(hashes: np.ndarray, wanted: int) -> int:
    borders = np.flatnonzero(hashes[1:] != hashes[:-1]) + 1
    return int(borders[np.abs(borders - wanted).argmin()]) if len(borders) else len(hashes)


def hold_out(cache: Corpus, percentage: float, rules: DataRules = TODAY) -> tuple[Spans, Spans]:
    """Set aside the tail of each text file, and a share of the rows.

    Rows are chosen by their hash: sorted files give a fair sample, and rows that differ only in case or
    white space stay on one side.
    """
    numbers, starts, ends = spans = all_documents(cache)
    hashes = cache.rows["alike"] if rules.holds_out_by_text else cache.documents["hash"]
    if cache.task_rows:  # several pairs may share a prompt
        hashes = np.where(cache.rows["prompt"], cache.rows["prompt"], hashes)
    is_file = cache.documents["line"] == 0
    borders = np.where(is_file, ends - np.ceil((ends - starts) * percentage / 100).astype(np.int64), ends)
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
    """As many of these sequences as a quick look can afford, and at least one."""
    count = int((split.sequence_lengths[sequences].cumsum() <= tokens).sum())
    return split.batch(sequences[: min(most, max(1, count))])


# Divide a step's sequences into micro-batches of about equally many tokens.


def balanced_groups(lengths: np.ndarray, count: int) -> list[np.ndarray]:
    """Indices into `lengths`, the fullest group first. The longest sequence left joins the emptiest group.

    With `count` times n sequences, no group has more tokens than the n longest together.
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
    count = ranks * max(1, -(-int(lengths.sum()) // (most_tokens * ranks)))
    while lengths[(groups := balanced_groups(lengths, count))[0]].sum() > most_tokens:
        count += ranks
    return groups

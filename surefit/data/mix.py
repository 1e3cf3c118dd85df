"""--mix: train on several sources as one split, in which each source has its share of the tokens."""

from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np

from surefit.data.batches import MicroBatch, Split, epoch_order

# The arrays of a Split that a Mix has too, as the concatenation of those of its sources.
_JOINED = (
    "rows", "cut", "unlearned", "document_lengths", "starts", "lengths", "targets", "sequence_lengths",
    "sequence_targets",
)  # fmt: skip


class Mix(Split):
    """A split that interleaves its sources. Their sequences are numbered one source after another.

    Each source is an endless stream of its own shuffled epochs, which runs at the speed of its share. The mix
    takes whichever sequence comes next, and so keeps to the shares however long the sequences are. An epoch
    of the mix has as many tokens as all its sources together.
    """

    def __init__(self, sources: list[Split], weights: list[float]) -> None:
        self._sources = sources
        self.shares = np.array(weights) / sum(weights)
        self.cache, self.block_size = sources[0].cache, sources[0].block_size
        for name in _JOINED:
            setattr(self, name, np.concatenate([getattr(source, name) for source in sources]))
        self.firsts = np.cumsum([0, *map(len, sources)])  # the number of each source's first sequence
        self.tokens = np.array([max(1, source.sequence_lengths.sum()) for source in sources])
        # How often each source is read in one epoch of the mix.
        self.passes = self.shares * self.tokens.sum() / self.tokens
        self._epoch = lru_cache(2)(self._merged)
        self._start = lru_cache(8)(self._started)

    def __len__(self) -> int:
        return int(self.firsts[-1])

    @property
    def sources(self) -> list[Split]:
        return self._sources

    @property
    def epoch_length(self) -> int:
        return round(float(self.passes @ np.diff(self.firsts)))

    def longest_batch(self, size: int) -> int:
        return size * super().longest_batch(1)  # a small source may repeat a sequence within one batch

    def step(self, step: int, batch_size: int, seed: int) -> np.ndarray:
        at = (step - 1) * batch_size
        # Epochs differ slightly in their number of sequences, so start from an estimate and search.
        epoch = at // self.epoch_length
        while sum(self._start(epoch, seed)) > at:
            epoch -= 1
        taken = np.arange(0)
        while len(taken) < batch_size:
            skipped = at + len(taken) - sum(self._start(epoch, seed))
            taken = np.append(taken, self._epoch(epoch, seed)[skipped:][: batch_size - len(taken)])
            epoch += 1
        return taken

    def _pass(self, source: int, number: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """One pass over a source: its sequences in order, and the mix's epoch at the middle of each."""
        order = epoch_order(len(self._sources[source]), seed, number)
        lengths = self._sources[source].sequence_lengths[order]
        share_read = (np.cumsum(lengths) - lengths / 2) / self.tokens[source]
        return order + self.firsts[source], (number + share_read) / self.passes[source]

    def _started(self, epoch: int, seed: int) -> list[int]:
        """How many sequences of each source come before this epoch."""
        counts = []
        for source, number in enumerate((epoch * self.passes).astype(int)):
            order, times = self._pass(source, number, seed)
            counts.append(int(number * len(order) + np.searchsorted(times, epoch)))
        return counts

    def _merged(self, epoch: int, seed: int) -> np.ndarray:
        """The sequences of one epoch of the mix, from all sources, in the order of their times."""
        orders, times = [], []
        spans = zip(self._start(epoch, seed), self._start(epoch + 1, seed), strict=True)
        for source, (start, end) in enumerate(spans):
            size = max(1, len(self._sources[source]))
            for number in range(start // size, end // size + 1):
                own = slice(max(0, start - number * size), end - number * size)
                order, time = self._pass(source, number, seed)
                orders.append(order[own])
                times.append(time[own])
        return np.concatenate(orders)[np.argsort(np.concatenate(times), kind="stable")]

    def _source_of(self, sequence: int) -> int:
        return int(np.searchsorted(self.firsts, sequence, side="right")) - 1

    def where(self, sequence: int) -> str:
        source = self._source_of(sequence)
        return self._sources[source].where(sequence - self.firsts[source])

    def _batch(self, sequences: Any, step_targets: int = 0) -> MicroBatch:
        parts = []
        for source, run in groupby(sequences, self._source_of):
            parts.append(self._sources[source].batch(np.array(list(run)) - self.firsts[source]))
        if not parts:  # an empty micro-batch still needs the names of the columns
            parts.append(self._sources[0].batch(np.arange(0)))
        whole = MicroBatch.of([document for part in parts for document in part.documents()], step_targets)
        columns = {name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns}
        return replace(whole, columns=columns, rows=[row for part in parts for row in part.rows])

"""Lay documents out in one row, so that a prefix which several of them share is computed only once.

In a causal model, a token's states depend only on the tokens before it. Two documents that start alike
therefore have the same states until they differ.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class SharedRow(NamedTuple):
    """In sorted order, each document adds what follows its shared prefix, and always its last token.

    [1, 2, 4] and [1, 2, 3] give the row [1, 2, 3, 4], `kept` [3, 4, 5, 2] and `places` [0, 1, 3, 0, 1, 2].
    """

    kept: np.ndarray  # for each token of the row: its index in the input documents, end to end
    places: np.ndarray  # for each token of the input: its index in the row
    # The rest list the documents in sorted order.
    own_lengths: list[int]  # how many tokens each document has in the row
    whole_lengths: list[int]  # the lengths of the same documents with their prefixes
    whole_places: np.ndarray  # for each token of those whole documents: its index in the row


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """How many tokens both start with."""
    is_same = first[: len(second)] == second[: len(first)]
    return len(is_same) if is_same.all() else int(is_same.argmin())


def shared_row(documents: Sequence[np.ndarray]) -> SharedRow:
    starts = np.cumsum([0, *map(len, documents)])
    # In sorted order, no earlier document shares more with a document than the one just before it.
    # Any lexicographic order will do, and that of the bytes is the quickest.
    order = sorted(range(len(documents)), key=lambda number: documents[number].tobytes())
    kept = []
    places: dict[int, np.ndarray] = {}
    previous = None
    row_length = 0
    for number in order:
        ids = documents[number]
        prefix = np.arange(0)
        if previous is not None:  # the last token is never shared, so that attention gets no empty document
            prefix = places[previous][: common_length(ids[:-1], documents[previous])]
        own = np.arange(len(prefix), len(ids))
        kept.append(starts[number] + own)
        places[number] = np.append(prefix, row_length + np.arange(len(own)))
        row_length += len(own)
        previous = number
    return SharedRow(
        kept=np.concatenate(kept),
        places=np.concatenate([places[number] for number in range(len(documents))]),
        own_lengths=[len(own) for own in kept],
        whole_lengths=[len(documents[number]) for number in order],
        whole_places=np.concatenate([places[number] for number in order]),
    )

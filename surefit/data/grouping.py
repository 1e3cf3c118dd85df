"""Divide a step's sequences into micro-batches of about equally many tokens."""

import heapq

import numpy as np


def balanced(lengths: np.ndarray, count: int) -> list[np.ndarray]:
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


def fewest(lengths: np.ndarray, most_tokens: int, ranks: int = 1) -> list[np.ndarray]:
    """As few balanced groups as stay within `most_tokens`, and equally many for each rank.

    No sequence is cut, so the longest one raises the limit to its own length.
    """
    most_tokens = max(most_tokens, int(lengths.max(initial=1)))
    count = ranks * max(1, -(-int(lengths.sum()) // (most_tokens * ranks)))
    while lengths[(groups := balanced(lengths, count))[0]].sum() > most_tokens:
        count += ranks
    return groups

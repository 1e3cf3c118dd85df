"""Place weights, optimizer state and batches on the data × model mesh. Each host supplies its own part."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate, chain, islice, pairwise, repeat
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from surefit import models
from surefit.architectures.families import FAMILIES
from surefit.data.batches import MicroBatch
from surefit.data.schema import IGNORED
from surefit.job import Job
from surefit.tpu.rules import family_name

Shape = tuple[int, int, int]  # of one data rank's share: micro-batches, rows, length


class Rows(NamedTuple):
    """Each [micro-batches, rows, length]."""

    ids: Array
    positions: Array
    labels: Array


def make_mesh(job: Job) -> Mesh:
    return Mesh(np.array(jax.devices()).reshape(job.data_parallel, job.model_parallel), ("data", "model"))


def _spec(family: str, name: str, shape: tuple[int, ...], mesh: Mesh) -> P:
    """Heads, MLP units and the vocabulary go along "model", and a matrix's other side along "data"."""
    if len(shape) == 1:
        return P()
    layer = name.removesuffix(".weight")
    parts = FAMILIES[family]
    # GPT-2 stores [in, out], and the others [out, in].
    is_second_split = layer.endswith(parts.columnwise if family == "gpt2" else parts.rowwise)
    model_dim = 1 if is_second_split else 0
    axes: list[list[str]] = [[], []]
    for axis, preferred in (("model", model_dim), ("data", 1 - model_dim)):
        # A side that does not divide evenly, such as an odd vocabulary, leaves the axis to the other side.
        for dim in (preferred, 1 - preferred):
            if shape[dim] % np.prod([mesh.shape[each] for each in (*axes[dim], axis)]) == 0:
                axes[dim].append(axis)
                break
    return P(*(tuple(names) or None for names in axes))


def load_weights(job: Job, mesh: Mesh) -> dict[str, Array]:
    """Put the weights on the mesh one tensor at a time, from the safetensors files or from the seed."""
    source = models.initial_weights(job)

    def place(name: str) -> Array:
        whole = source(name).float().numpy()
        sharding = NamedSharding(mesh, _spec(family_name(job.sizes), name, whole.shape, mesh))
        return jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index].copy())

    # Frozen weights, such as a vision tower's, stay in the starting files until the export.
    return {name: place(name) for name, weight in job.skeleton.named_parameters() if weight.requires_grad}


def like_weights(shapes: Any, weights: dict[str, Array], mesh: Mesh) -> Any:
    """Shardings for a tree of optimizer state.

    A leaf with a weight's name and shape is sharded like that weight, and any other is replicated.
    """

    def choose(path: tuple, leaf: Any) -> Any:
        weight = weights.get(getattr(path[-1], "key", ""))
        if weight is not None and weight.shape == leaf.shape:
            return weight.sharding
        return NamedSharding(mesh, P())

    return jax.tree.map_with_path(choose, shapes)


def row_length(job: Job) -> int:
    """The longest sequence, rounded up to a multiple of the TPU's tile of 128, but within the block size."""
    longest = max(split.longest_batch(1) for split in job.splits)
    return min(job.block_size, math.ceil(longest / 128) * 128)


def _rows(
    micro_batches: Iterable[MicroBatch], length: int, columns: Sequence[str] = ()
) -> Iterator[np.ndarray]:
    """Fill rows of ids, positions, labels and columns with documents. A sequence never needs two rows."""
    row = _padding(length, columns)
    at = 0
    for micro in micro_batches:
        kept = [micro.columns[name] for name in columns]
        parts = np.stack([micro.input_ids, micro.position_ids, micro.labels, *kept])
        for start, end in pairwise(accumulate(micro.lengths, initial=0)):
            if at + end - start > length:
                yield row
                row = _padding(length, columns)
                at = 0
            row[:, at : at + end - start] = parts[:, start:end]
            at += end - start
    yield row


def _padding(length: int, columns: Sequence[str]) -> np.ndarray:
    """An empty row, made of one-token documents with no target. float64 holds ids and columns exactly."""
    return np.array([[0], [0], [IGNORED], *([0] for _ in columns)], np.float64).repeat(length, 1)


def _place(
    mesh: Mesh, shape: Shape, rows_of: Callable[[int], Iterable[np.ndarray]], columns: Sequence[str] = ()
) -> tuple[Rows, dict[str, Array]]:
    micro_batches, batch_size, length = shape

    @cache
    def of_rank(rank: int) -> np.ndarray:
        rows = islice(chain(rows_of(rank), repeat(_padding(length, columns))), micro_batches * batch_size)
        return np.stack(list(rows), 1).reshape(-1, *shape)

    def array(part: int, dtype: type) -> Array:
        def own(index: Any) -> np.ndarray:
            return of_rank((index[1].start or 0) // batch_size)[part].astype(dtype)

        whole = (micro_batches, batch_size * mesh.shape["data"], length)
        return jax.make_array_from_callback(whole, NamedSharding(mesh, P(None, "data")), own)

    tokens = Rows(*(array(part, np.int32) for part in range(3)))
    return tokens, {name: array(part, np.float32) for part, name in enumerate(columns, 3)}


def feed_with_columns(
    mesh: Mesh, shape: Shape, micro_batches: Callable[[int], Iterable[MicroBatch]], columns: Sequence[str]
) -> tuple[Rows, dict[str, Array]]:
    """The arrays of one training step. Only this host's data ranks are asked for their micro-batches."""
    return _place(mesh, shape, lambda rank: _rows(micro_batches(rank), shape[2], columns), columns)


def spread(mesh: Mesh, shape: Shape, micro_batches: Iterable[MicroBatch]) -> Iterator[Rows]:
    """Any amount of evaluation data, in batches of one shape."""
    rows = _rows(micro_batches, shape[2])
    ranks = mesh.shape["data"]
    while group := list(islice(rows, shape[1] * ranks)):
        yield _place(mesh, shape, lambda rank: group[rank::ranks])[0]  # noqa: B023

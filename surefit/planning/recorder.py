"""Run torch's operators on fake tensors, which have shapes and no memory, and record what each would cost.

This rests on private parts of torch, which has no public form of them: fake tensors, dispatch modes, and the
numbers of autograd's nodes.
"""

import logging
import weakref
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from surefit.kernels.rounding import arithmetic_of

MOST_OPERATIONS = 50_000
MOST_REAL_NUMBERS = 1 << 20
# The matrix multiplications, each with the position of its left factor among the arguments.
_MATMULS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_grouped_mm": 0, "_linear_pointwise": 0}
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "device", "lift_fresh")
_LOOKUPS = ("embedding", "index", "index_select", "gather", "scatter_", "index_add_", "index_put_")

# FakeTensorMode would log a traceback for each error that it raises. The planner says why it has no estimate.
logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)


class Place(NamedTuple):
    """Where in the model an operation runs."""

    block: int | None = None  # None before and after the blocks
    in_sublayer: bool = False  # in attention or an MLP, which tensor parallelism divides


@dataclass
class Allocation:
    """One storage. It is `made` and `freed` at times that count the operations that have run."""

    shape: tuple[int, ...]
    size: int
    place: Place
    made: int
    freed: int | None = None


class Operation(NamedTuple):
    place: Place
    is_backward: bool
    kind: str  # "matmul", "attention" or "other"
    flops: int
    moved: list[tuple[tuple[int, ...], int]]  # the shape and the bytes of each tensor that it reads or writes


class Recorder(TorchDispatchMode):
    """Records each operation and allocation.

    Token ids, positions and masks stay real tensors, since models branch on their values.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.operations: list[Operation] = []
        self.allocations: list[Allocation] = []
        self._seen: set[int] = set()
        self._places = [Place()]
        self._first_nodes = [0]  # for each of those places, the number of its first autograd node
        self.place = Place()

    def stand_in(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """A fake tensor for a weight.

        A weight exists before the step, so it is not recorded as an allocation.
        """
        with self.fake:
            fake = torch.empty(tensor.shape, dtype=dtype)
        self._is_new(fake.untyped_storage())
        return fake

    def enter(self, place: Place) -> None:
        """Note that the forward pass has reached this place.

        Autograd numbers its nodes in order, so in the backward pass a node's number tells its place.
        """
        self.place = place
        self._places.append(place)
        self._first_nodes.append(torch.autograd._get_sequence_nr())

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        kwargs = kwargs or {}
        if name == "device":
            return torch.device("cpu")
        inputs = _tensors((args, kwargs))
        is_real = not any(isinstance(tensor, FakeTensor) for tensor in inputs)
        if is_real and _stays_real(self.fake, operator, args, kwargs):
            result = operator(*args, **kwargs)
        elif name == "_local_scalar_dense":  # `.item()` of a fake tensor, as in "has anything overflowed?"
            return False if inputs[0].dtype == torch.bool else 1
        else:
            with self.fake:
                result = _grouped_mm(*args, **kwargs) if name == "_grouped_mm" else operator(*args, **kwargs)
            if name in ("topk", "argmax"):
                result = _with_even_routing(result, args[0].shape[-1])
        if not operator.is_view:
            self._record(name, args, inputs, _tensors(result))
        return result

    def _record(self, name: str, args: tuple, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if len(self.operations) > MOST_OPERATIONS:
            raise RuntimeError(f"a pass takes over {MOST_OPERATIONS:,} operations")
        node = torch._C._current_autograd_node()
        if node is not None and not hasattr(node, "variable"):  # a weight's own node has no number
            self.place = self._places[bisect_right(self._first_nodes, node._sequence_nr()) - 1]
        for tensor in outputs:
            storage = tensor.untyped_storage()
            if self._is_new(storage):
                made = Allocation(tuple(tensor.shape), storage.nbytes(), self.place, len(self.operations))
                self.allocations.append(made)
                weakref.finalize(storage, self._free, made)
        if not name.startswith(_NO_KERNEL):
            touched = outputs + inputs
            if name in _LOOKUPS:  # these touch only the rows that they are told
                touched = [inputs[-1] if name.endswith("_") else outputs[0]] * 2
            moved = [(tuple(x.shape), min(x.nbytes, x.untyped_storage().nbytes())) for x in touched]
            kind, flops = _arithmetic(name, args, outputs)
            self.operations.append(Operation(self.place, node is not None, kind, flops, moved))

    def _is_new(self, storage: torch.UntypedStorage) -> bool:
        if id(storage) in self._seen:
            return False
        self._seen.add(id(storage))
        weakref.finalize(storage, self._seen.discard, id(storage))
        return True

    def _free(self, allocation: Allocation) -> None:
        allocation.freed = len(self.operations)


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _stays_real(fake: FakeTensorMode, operator: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether to really run an operation on real tensors: yes, if its result is only a few integers."""
    if operator.is_view or operator._schema.is_mutable:
        return True
    try:
        with fake:
            outputs = _tensors(operator(*args, **kwargs))
    except RuntimeError:  # the operator needs the values, as `nonzero` does
        return True
    return not any(x.is_floating_point() or x.numel() > MOST_REAL_NUMBERS for x in outputs)


def _with_even_routing(result: Any, choices: int) -> Any:
    """Real indices in place of a router's fake ones. They send each expert the same number of tokens."""
    *values, indices = _tensors(result)
    even = (torch.arange(indices.numel()) % choices).view(indices.shape)
    return (*values, even) if values else even


def _grouped_mm(left: Tensor, right: Tensor, offs: Any = None, *_: Any, **__: Any) -> Tensor:
    """The output of a grouped matrix multiplication. torch's own fake kernel takes only bfloat16."""
    groups = [len(offs)] if left.ndim == right.ndim == 2 else []  # two matrices give each expert's gradient
    return left.new_empty(*groups, *left.shape[:-1], right.shape[-1])


def _arithmetic(name: str, args: tuple, outputs: list[Tensor]) -> tuple[str, int]:
    """The kind of an operation, and its FLOPs."""
    if name in _MATMULS:
        return "matmul", 2 * args[_MATMULS[name]].numel() * outputs[0].shape[-1]
    if "attention" not in name and "varlen_attn" not in name:
        return "other", 0
    is_backward = "backward" in name
    query, key = args[1:3] if is_backward else args[:2]
    keys = key.shape[0] if key.ndim == 3 else key.shape[2]
    # Two multiplications forward and four backward, with the half of the keys that a causal mask leaves.
    return "attention", (4 if is_backward else 2) * query.numel() * keys


@contextmanager
def kernels_of_a_gpu() -> Iterator[None]:
    """Replace three of the CPU's kernels with a GPU's, which save less for the backward pass.

    Fake tensors run backward only on a device that exists, so they stay on the CPU. But the CPU's attention
    keeps its scores when it has dropout, its dropout keeps a mask of floats, and its RMS norm is not fused.
    """
    with patch.multiple(
        F, scaled_dot_product_attention=_efficient_attention, dropout=_fused_dropout, rms_norm=_fused_norm
    ):
        yield


def _efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **_: Any
) -> Tensor:
    """The memory-efficient kernel, which runs on any card. It takes no grouped heads."""
    repeats = query.shape[1] // key.shape[1]
    if repeats > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    dtype = arithmetic_of(query)
    bias = None if attn_mask is None else attn_mask.to(dtype).expand(*query.shape[:3], key.shape[2])
    inputs = (tensor.to(dtype) for tensor in (query, key, value))
    return torch.ops.aten._scaled_dot_product_efficient_attention(*inputs, bias, True)[0]


def _fused_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: Any = None) -> Tensor:
    """A layer norm is one kernel on the CPU too, and likewise keeps only its input and its statistics."""
    return F.layer_norm(x, shape, weight)


def _fused_dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return torch.native_dropout(x, p, True)[0] if training and p else x

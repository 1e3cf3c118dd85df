"""Run operations on fake tensors, and price each for a card. For roofline.py."""

from collections import Counter
from typing import Any

import torch
from torch._guards import active_fake_mode
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from surefit.planning import cards
from surefit.planning.cards import Card

KINDS = ("products", "attention", "elementwise", "loss", "weights", "update", "links", "idle")
_FREE = ("empty", "new_empty", "_unsafe_view", "wait_tensor", "_wrap_tensor", "_record_function", "device")
_OVERWRITING = ("copy_", "zero_", "fill_")
_LIKE = ("zeros_like", "ones_like", "randint_like", "new_zeros")  # these do not read their argument
_SPARSE = ("embedding", "index", "index_select", "gather", "scatter_", "scatter_add_", "index_add_")


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _size(tensors: list[torch.Tensor]) -> int:
    return sum(min(x.numel() * x.element_size(), x.untyped_storage().nbytes()) for x in tensors)


def _bytes_moved(operator: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> int:
    name, schema = operator.overloadpacket.__name__, operator._schema
    changed = [x for x, given in zip(args, schema.arguments, strict=False) if given.is_write]
    written = _size(_tensors(result) or _tensors(changed))
    if name in _SPARSE:  # only the rows that are named
        return 2 * (_size(_tensors(args[1:])) if changed else written)
    others = [value for key, value in kwargs.items() if key != "out"]
    return written + _size(_tensors((args[name in _OVERWRITING + _LIKE :], others)))


class Meter(TorchDispatchMode):
    """The host queues each operation, and the device runs it at the speed of its arithmetic or its memory."""

    def __init__(self, card: Card, ranks: int) -> None:
        super().__init__()
        self.card, self.ranks, self.fake = card, ranks, FakeTensorMode(allow_non_fake_inputs=True)
        self.totals: Counter[str] = Counter()  # "sent", "launches", "waits", and seconds by kind and operator
        self.queued = 0.0  # seconds by which the host is ahead
        self.lengths: list[int] = []  # of the documents in the micro-batch
        self.weight_shapes: set[tuple[int, ...]] = set()
        self.vocabulary, self.is_updating = 0, False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if DTensor in types:
            return NotImplemented  # it comes back here as operators on its shards
        if active_fake_mode():  # DTensor is working out shapes
            return operator(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        # Lone numbers that come from no other tensor, such as an optimizer's step, stay on the host.
        on_device = any(x.ndim or hasattr(x, "on_device") for x in inputs)
        if name == "_local_scalar_dense":
            if on_device:
                self.totals["waits"] += 1
                self.queued = 0
            return 1.0
        with self.fake:
            result = operator(*args, **kwargs)
        outputs = _tensors(result)
        if on_device or any(x.ndim for x in outputs):
            for output in outputs:
                output.on_device = True  # type: ignore[attr-defined]
            if not (operator.is_view or name.startswith(_FREE)):
                self._run(name, *self._price(operator, args, kwargs, result))
        return result

    def _run(self, name: str, kind: str, seconds: float) -> None:
        self.totals["idle"] += max(0, cards.LAUNCH_SECONDS - self.queued)  # type: ignore[assignment]
        self.totals[kind] += seconds  # type: ignore[assignment]
        self.totals[f"{kind}: {name}"] += seconds  # type: ignore[assignment]
        self.totals["launches"] += 1
        self.queued = max(0, self.queued - cards.LAUNCH_SECONDS) + seconds

    def _price(self, operator: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> tuple[str, float]:
        name, tensors = operator.overloadpacket.__name__, _tensors((args, result))
        if "c10d" in operator.namespace:  # a ring, with no overlap
            self.totals["sent"] += (size := _size(_tensors(args[0])))
            return "links", 2 * size * (self.ranks - 1) / self.ranks / (self.card.link * 1e9)
        moving = _bytes_moved(operator, args, kwargs, result) / (
            self.card.bandwidth * 1e9 * cards.BANDWIDTH_SHARE
        )
        peak = self.card.peak(str(tensors[0].dtype).removeprefix("torch."))
        if "varlen_attn" in name:  # two products forward and five backward, over half of each square
            pairs = sum(length**2 for length in self.lengths) * args[0][0].numel()
            flops = pairs * (5 if "backward" in name else 2)
            return "attention", max(moving, flops / (peak * cards.ATTENTION_SHARE))
        if count := flop_registry.get(operator.overloadpacket):
            flops = count(*args, **kwargs, out_val=result)
            return "products", max(moving, flops / (peak * cards.PRODUCT_SHARE))
        largest = max(tensors, key=torch.Tensor.numel)
        if self.is_updating:
            return "update", moving
        if tuple(largest.shape) in self.weight_shapes and name != "sum":
            return "weights", moving
        return "loss" if self.vocabulary in largest.shape else "elementwise", moving

"""The keys and values that attention keeps while a batch of prompts is answered.

Each row's prompt ends at the same slot, so that all rows write their next token to one slot. The tensors
are attributes of their attention layer: a compiled block can then serve every layer with one graph.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass
class Prompts:
    """Tells attention to fill its cache from a row of packed prompts."""

    places: Tensor  # [rows, slots]: the token of the packed row that each slot gets
    capacity: int  # slots, with some for the answer
    is_fixed: bool  # whether attention will read the unused slots too, which must then hold numbers
    layers: list[Any] = field(default_factory=list)  # those that have a cache by now

    def keep(self, layer: Any, key: Tensor, value: Tensor) -> None:
        self.layers.append(layer)
        layer.cached_keys, layer.cached_values = self._in_slots(key), self._in_slots(value)

    def _in_slots(self, packed: Tensor) -> Tensor:
        (rows, width), (_, heads, _, size) = self.places.shape, packed.shape
        allocate = packed.new_zeros if self.is_fixed else packed.new_empty
        cache = allocate(rows, heads, self.capacity, size)
        cache[:, :, :width] = packed[0][:, self.places].transpose(0, 1)
        return cache


@dataclass
class NextTokens:
    """Tells attention that its row holds one new token for each row of the cache."""

    slot: Tensor  # [1]: where the new keys and values go
    visible: Tensor  # [rows, 1, 1, slots]

    def extend(self, layer: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new keys and values, and return all that the rows may look at."""
        layer.cached_keys.index_copy_(2, self.slot, key.transpose(0, 2))
        layer.cached_values.index_copy_(2, self.slot, value.transpose(0, 2))
        slots = self.visible.shape[-1]
        return layer.cached_keys[:, :, :slots], layer.cached_values[:, :, :slots]

    def within(self, window: int | None) -> Tensor:
        if not window:
            return self.visible
        slots = torch.arange(self.visible.shape[-1], device=self.slot.device)
        return self.visible & (slots > self.slot - window)


def grow(layer: Any, slots: int) -> None:
    """Add so many slots to each row."""
    layer.cached_keys = F.pad(layer.cached_keys, (0, 0, 0, slots))
    layer.cached_values = F.pad(layer.cached_values, (0, 0, 0, slots))


def keep_rows(layer: Any, rows: Tensor, used: int) -> None:
    """Move these rows to the front, and forget the others. Only the used slots are copied."""
    for name in ("cached_keys", "cached_values"):
        cache = getattr(layer, name)
        cache[: len(rows), :, :used] = cache[:, :, :used].index_select(0, rows)
        setattr(layer, name, cache[: len(rows)])

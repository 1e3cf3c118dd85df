"""Between a model's tensors and those of its files, by transformers' own rules, a few at a time.

Files may use other names, hold each expert apart, or fuse what the model keeps apart.
"""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

Tensors = Iterable[tuple[str, torch.Tensor]]
Shapes = Mapping[str, Sequence[int]]


class Conversion:
    """How the tensors with these names and shapes fill a model."""

    def __init__(self, model: PreTrainedModel, stored: Shapes) -> None:
        self._model, self._stored, expected = model, stored, model.state_dict()
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        # The stored tensors that are converted together, each with the pattern that it matched.
        self._groups: dict[str, list[tuple[str, str | None]]] = {}
        self.unused: list[str] = []
        for key in sorted(stored, key=dot_natural_key):
            name, pattern = rename_source_key(
                key, renamings, self._converters, model.base_model_prefix, expected
            )
            if name not in expected and key in expected:
                name, pattern = key, None
            if name in expected:
                self._groups.setdefault(name, []).append((key, pattern))
            else:
                self.unused.append(key)
        self.rules = [rule for rule in rules if rule.was_used()]

        self.shapes: dict[str, tuple[int, ...]] = {}  # of what the files give, by the model's names
        self._group_of: dict[str, str] = {}
        for first in self._groups:
            try:
                made = self._convert(first, lambda key: torch.empty(*[stored[key]], device="meta"))
            except (RuntimeError, ValueError):  # such as experts of unequal shapes; they count as missing
                continue
            self.shapes |= {name: tuple(tensor.shape) for name, tensor in made.items()}
            self._group_of |= dict.fromkeys(made, first)

    def read(self, name: str, fetch: Callable[[str], torch.Tensor]) -> torch.Tensor:
        return self._convert(self._group_of[name], fetch)[name]

    def _convert(self, first: str, fetch: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        key, pattern = self._groups[first][0]
        if pattern is None:
            return {first: fetch(key)}
        converter = copy.deepcopy(next(each for each in self._converters if pattern in each.source_patterns))
        for key, pattern in self._groups[first]:
            converter.add_tensor(first, key, pattern, fetch(key))
        made = converter.convert(first, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def key_of(self, name: str | None) -> str | None:
        """The stored tensor that becomes this one as it is."""
        key, pattern = self._groups.get(name or "", [(None, None)])[0]
        return None if pattern else key

    def holder(self, name: str) -> str | None:
        """The name under which the files give this weight: a tied one may stand under any of its names."""
        ties = self._model.all_tied_weights_keys
        first = ties.get(name, name)
        names = [name, first, *(other for other, original in ties.items() if original == first)]
        return next((each for each in names if each in self.shapes), None)

    def missing(self) -> list[str]:
        """The weights that the files lack, or hold in another shape."""
        optional = self._model._keys_to_ignore_on_load_missing or ()
        return [
            name
            for name, tensor in self._model.state_dict().items()
            if name not in self._model.all_tied_weights_keys
            and self.shapes.get(self.holder(name) or "") != tensor.shape
            and not any(re.search(pattern, name) for pattern in optional)
        ]


def as_stored(model: PreTrainedModel, tensors: Tensors, rules: list[Any] | None = None) -> Tensors:
    """Undo the `rules` of a Conversion, or else the usual ones. A block's tensors must come together."""
    writer = copy.copy(model)
    writer._weight_conversions = rules
    for _, together in groupby(tensors, lambda pair: _block(pair[0])):
        yield from _reverted(writer, together)


def _reverted(writer: PreTrainedModel, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    on_host = {name: tensor if tensor.is_meta else tensor.cpu() for name, tensor in tensors}
    yield from revert_weight_conversion(writer, on_host).items()


def _block(name: str) -> str:
    return numbered[0] if (numbered := re.match(r".*?\.\d+\.", name)) else name

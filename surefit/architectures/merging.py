"""Add an adapter into the weights that it adapts, one weight at a time."""

import copy
import re
from collections.abc import Collection, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from surefit.architectures import token_rows
from surefit.architectures.quantized import is_transposed
from surefit.architectures.weights import Source


def is_of_adapter(name: str) -> bool:
    return bool(re.search(r"\.lora_(embedding_)?[AB]\.|\.lora_magnitude_vector\.|\.trained_rows$", name))


def name_when_merged(name: str) -> str | None:
    """A tensor's name in the merged model, or None for the adapter's own tensors."""
    return None if is_of_adapter(name) else re.sub(r"\.base_layer(?=\.)", "", name)


def adapted_layers(model: torch.nn.Module) -> dict[str, tuple[str, Any]]:
    """peft's layers and their paths, by the plain name of the weight that each adapts."""
    layers = {}
    for path, layer in model.named_modules(remove_duplicate=False):
        if hasattr(layer, "base_layer"):
            weight_name = getattr(layer, "parameter_name", "weight")  # a wrapper of experts names its weight
            layers[name_when_merged(f"{path}.{weight_name}") or ""] = (path, layer)
    return layers


def why_unmergeable(model: torch.nn.Module, tied: Collection[str]) -> str | None:
    for name, layer in model.named_modules():
        if hasattr(layer, "modules_to_save") or hasattr(layer, "token_adapter"):
            return f"peft keeps a trained copy of {name} (modules_to_save, or trainable tokens)"
    for name, (path, layer) in adapted_layers(model).items():
        is_known = isinstance(layer.get_base_layer(), torch.nn.Linear | Conv1D | torch.nn.Embedding)
        count = len(getattr(layer, "lora_A", ())) + len(getattr(layer, "lora_embedding_A", ()))
        if count != 1 or not (is_known or hasattr(layer, "parameter_name")):
            return f"{path} does not hold exactly one LoRA adapter on a linear layer, an embedding or experts"
        is_dora = any(layer.use_dora.values()) and layer.lora_A
        if (getattr(layer, "lora_variant", None) and not is_dora) or any(layer.lora_bias.values()):
            return f"{path} uses a variant of LoRA, such as lora_bias"
        if name in tied and not re.search(r"\.\d+\.", name):  # blocks that are tied share their adapter too
            return f"{path} has an adapter, but shares its weight with another layer"
    return None


def merged(model: PreTrainedModel, names: list[str], whole: Source) -> Iterator[tuple[str, torch.Tensor]]:
    """The weights of the plain model, one at a time, with the adapter added in at its own scale."""
    layers = adapted_layers(model)
    tables = token_rows.by_table(model)
    for name in names:
        plain_name = name_when_merged(name)
        if not plain_name:
            continue
        weight = whole(name)
        if plain_name in layers:
            weight = _with_adapter(weight.float(), *layers[plain_name], whole)
        if name in tables:
            rows, ids = tables[name]
            weight = weight.to(torch.float32, copy=True)
            weight[ids] = whole(rows).to(weight)
        yield plain_name, weight


def _with_adapter(weight: torch.Tensor, path: str, layer: Any, whole: Source) -> torch.Tensor:
    (adapter,) = layer.scaling

    def own(name: str) -> torch.Tensor:
        return whole(f"{path}.{name}").to(weight.device, torch.float32)

    # peft's `get_delta_weight` knows how each kind of layer lays out its factors, but the layer itself may
    # hold only shards. So the method is called on a copy whose private attributes hold whole float32 factors.
    view = copy.copy(layer)
    if layer.lora_A:
        for factor in ("lora_A", "lora_B"):
            vars(view)[factor] = {adapter: SimpleNamespace(weight=own(f"{factor}.{adapter}.weight"))}
    if layer.lora_embedding_A:
        for factor in ("lora_embedding_A", "lora_embedding_B"):
            vars(view)[factor] = {adapter: own(f"{factor}.{adapter}")}
    view.get_param = lambda: weight
    change = view.get_delta_weight(adapter)
    base = layer.get_base_layer()
    weight = weight + (change.T if is_transposed(base) else change)
    if layer.use_dora[adapter]:  # each output's weights get the length that was learned for them
        input_dim = 0 if isinstance(base, Conv1D) or is_transposed(base) else 1
        lengths = own(f"lora_magnitude_vector.{adapter}.weight").reshape(-1).unsqueeze(input_dim)
        weight *= lengths / weight.norm(dim=input_dim, keepdim=True)
    return weight

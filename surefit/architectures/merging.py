"""Add an adapter into the weights that it adapts, one weight at a time."""

from collections.abc import Collection, Iterator

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from surefit.architectures.weights import Source


def why_unmergeable(model: torch.nn.Module, tied: Collection[str]) -> str | None:
    """`merged` adds a scaled product of two matrices to a linear layer's own weight, and does no more."""
    for name, layer in model.named_modules():
        if hasattr(layer, "modules_to_save") or hasattr(layer, "token_adapter"):
            return f"peft keeps a trained copy of {name} (modules_to_save, or trainable tokens)"
        if not hasattr(layer, "base_layer"):
            continue
        is_linear = isinstance(layer.base_layer, torch.nn.Linear | Conv1D)
        if not is_linear or len(getattr(layer, "lora_A", ())) != 1:
            return f"{name} does not hold exactly one LoRA adapter on a linear layer"
        if getattr(layer, "lora_variant", None) or any(getattr(layer, "lora_bias", {}).values()):
            return f"{name} uses a variant of LoRA, such as DoRA or lora_bias"
        if f"{name}.weight" in tied:
            return f"{name} has an adapter, but shares its weight with the embedding"
    return None


def name_when_merged(name: str) -> str | None:
    """None for the adapter's own tensors."""
    return None if ".lora_" in name else name.replace(".base_layer.", ".")


def merged(model: PreTrainedModel, names: list[str], whole: Source) -> Iterator[tuple[str, torch.Tensor]]:
    """The weights of the plain model, one at a time, with the adapter added in at its own scale."""
    for name in names:
        if not (plain_name := name_when_merged(name)):
            continue
        weight = whole(name)
        if name.endswith(".base_layer.weight"):
            path = name.removesuffix(".base_layer.weight")
            layer = model.get_submodule(path)
            (adapter,) = layer.lora_A
            down, up = (whole(f"{path}.lora_{side}.{adapter}.weight").float() for side in "AB")
            change = layer.scaling[adapter] * (up @ down)
            weight = weight + (change.T if layer.fan_in_fan_out else change)
        yield plain_name, weight

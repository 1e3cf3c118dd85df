"""peft's LoRA layer, with fewer passes over its input and output."""

from functools import partial
from typing import Any

import torch
from torch import Tensor


def speed_up(layer: Any) -> None:
    is_linear = type(layer).__module__.startswith("peft.tuners.lora") and "Linear" in type(layer).__name__
    # ZeRO-3 gathers weights in the order in which it has seen them used.
    if (
        is_linear
        and hasattr(layer, "lora_variant")
        and not any(hasattr(p, "ds_id") for p in layer.parameters())
    ):
        layer.forward, layer.frozen_product_is_last = partial(_forward, layer), True


def _forward(layer: Any, x: Tensor, *arguments: Any, **kwargs: Any) -> Tensor:
    names = layer.active_adapters
    is_usual = len(names) == 1 and names[0] in layer.lora_A and not layer.lora_variant
    if arguments or kwargs or layer.disable_adapters or layer.merged or not is_usual:
        return type(layer).forward(layer, x, *arguments, **kwargs)
    (name,) = names
    down, up = layer.lora_A[name], layer.lora_B[name]
    # Autocast would only round a float32 copy of the input back again.
    own = x if torch.is_autocast_enabled(x.device.type) else x.to(down.weight.dtype)
    update = up(down(layer.lora_dropout[name](own)) * layer.scaling[name])  # scaled where it is narrow
    frozen = layer.base_layer(x)  # last, so that a recomputation can stop before it
    return (frozen + update).to(frozen.dtype)

"""What the JAX decoder implements. Anything else in a config is refused by name, never approximated."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

ACTIVATIONS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "swish")


def activation_of(config: "PreTrainedConfig") -> str:
    return getattr(config, "hidden_act", None) or config.activation_function


def unsupported(config: "PreTrainedConfig") -> Iterator[str]:
    if activation_of(config) not in ACTIVATIONS:
        yield f"the activation {activation_of(config)}"
    if (kind := (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")) != "default":
        yield f"rope_type {kind} (rope_scaling)"
    for name, usual in (("scale_attn_weights", True), ("scale_attn_by_inverse_layer_idx", False)):
        if getattr(config, name, usual) != usual:
            yield f"{name}={not usual}"

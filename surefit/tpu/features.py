"""What the JAX decoder implements. Anything else in a config is refused by name, never approximated."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

ACTIVATIONS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "swish")
LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text")
DECODERS = ("gpt2", "gptj", "gpt_neox", *LIKE_LLAMA)
ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # those that do not depend on a document's length


def activation_of(config: "PreTrainedConfig") -> str:
    names = ("hidden_activation", "hidden_act") if config.model_type == "gemma3_text" else ("hidden_act",)
    return (
        next(filter(None, (getattr(config, name, None) for name in names)), None)
        or config.activation_function
    )


def family_name(config: "PreTrainedConfig") -> str:
    """The entry of FAMILIES that names its parts."""
    return "llama" if config.model_type in LIKE_LLAMA else config.model_type


def unsupported(config: "PreTrainedConfig") -> Iterator[str]:
    if activation_of(config) not in ACTIVATIONS:
        yield f"the activation {activation_of(config)}"
    rope = getattr(config, "rope_parameters", None) or {}
    for own in rope.values() if config.model_type == "gemma3_text" else [rope]:
        if (kind := own.get("rope_type", "default")) not in ROPE_TYPES:
            yield f"rope_type {kind} (rope_scaling)"
    for name, usual in (("scale_attn_weights", True), ("scale_attn_by_inverse_layer_idx", False)):
        if getattr(config, name, usual) != usual:
            yield f"{name}={not usual}"
    for name in ("attn_logit_softcapping", "use_bidirectional_attention", "add_cross_attention"):
        if getattr(config, name, None):
            yield name

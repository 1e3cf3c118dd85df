"""Read a model's sizes from its config, name the parts of four older architectures, and list named shapes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class Family:
    """The names of a model's parts, relative to its base model. Projections are named relative to a block."""

    blocks: str
    final_norm: str
    columnwise: tuple[str, ...]  # the projections into the heads and into the MLP
    rowwise: tuple[str, ...]  # the projections back out
    prefix: str = "model"  # the base model's own name
    embedding: str = "embed_tokens"
    norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")  # before attention, and the MLP
    position_embedding: str | None = None
    embedding_dropout: str | None = None


FAMILIES = {
    "gpt_neox": Family(
        "layers",
        "final_layer_norm",
        ("attention.query_key_value", "mlp.dense_h_to_4h"),
        ("attention.dense", "mlp.dense_4h_to_h"),
        prefix="gpt_neox",
        embedding="embed_in",
        embedding_dropout="emb_dropout",
    ),
    "gpt2": Family(
        "h",
        "ln_f",
        ("attn.c_attn", "mlp.c_fc"),
        ("attn.c_proj", "mlp.c_proj"),
        prefix="transformer",
        embedding="wte",
        norms=("ln_1", "ln_2"),
        position_embedding="wpe",
        embedding_dropout="drop",
    ),
    "gptj": Family(
        "h",
        "ln_f",
        ("attn.q_proj", "attn.k_proj", "attn.v_proj", "mlp.fc_in"),
        ("attn.out_proj", "mlp.fc_out"),
        prefix="transformer",
        embedding="wte",
        norms=("ln_1", "ln_1"),
        embedding_dropout="drop",
    ),
    "llama": Family(
        "layers",
        "norm",
        ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"),
        ("self_attn.o_proj", "mlp.down_proj"),
    ),
}


def _shape(model_type: str, hidden: int, layers: int, heads: int) -> dict[str, Any]:
    sizes = {"n_embd": hidden, "n_layer": layers, "n_head": heads, "n_positions": 1024, "vocab_size": 51200}
    return {"model_type": model_type, **sizes}


SHAPES = {
    "kogpt-j-base": _shape("gptj", 768, 12, 12),
    "kogpt-j-base-24L": _shape("gptj", 768, 24, 12),
    "kogpt-j-350m": _shape("gptj", 1024, 20, 16),
    "ajoublue-gpt2-base": _shape("gpt2", 768, 12, 12),
    "ajoublue-gpt2-base-24L": _shape("gpt2", 768, 24, 12),
    "ajoublue-gpt2-medium": _shape("gpt2", 1024, 24, 16),
}


def is_native(config: "PreTrainedConfig") -> bool:
    """Whether the model's code is part of transformers, and not remote code."""
    return type(config).__module__.startswith("transformers.")


def family_of(config: "PreTrainedConfig") -> Family | None:
    if not is_native(config) or getattr(config, "add_cross_attention", False):
        return None
    return FAMILIES.get(config.model_type)


def name_on_disk(config: "PreTrainedConfig", name: str) -> str:
    return name.replace("lm_head.", "embed_out.") if config.model_type == "gpt_neox" else name


def layer_configs(config: "PreTrainedConfig") -> list["PreTrainedConfig"]:
    """One config for each layer if their sizes differ, as Gemma 4's heads do. Otherwise, just the model's."""
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def key_value_heads(config: "PreTrainedConfig") -> int:
    return getattr(config, "num_key_value_heads", None) or config.num_attention_heads


def head_size(config: "PreTrainedConfig") -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def mlp_size(config: "PreTrainedConfig") -> int:
    size = getattr(config, "intermediate_size", None) or getattr(config, "n_inner", None)
    if isinstance(size, list):
        return max(size)
    return size or 4 * config.hidden_size


def attention_dropout(config: "PreTrainedConfig") -> float:
    return getattr(config, "attn_pdrop", None) or getattr(config, "attention_dropout", None) or 0.0

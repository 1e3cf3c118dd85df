"""One rule that shrinks any config, by the names of its fields."""

import copy
import re
from typing import Any

from transformers import PreTrainedConfig

HEAD_SIZE = 8
VOCABULARY = 512  # of a miniature
WINDOW = 4  # tokens
TRAINED_LENGTH = 10  # beyond which some models rescale their positions
Settings = dict[str, Any]

_HEADS = r"(num_|decoder_|encoder_|swa_num_)?attention_heads(_per_layer)?|n_heads?|num_heads"
_WIDTH = r"(attention_)?hidden_size|d_model|n_embd|(word_|ple_)?emb(ed|edding)?_(proj_)?(dim|size)|lru_width"


def _widths(heads: int, settings: Settings) -> dict[str, int]:
    """Small values by the pattern of a field's name. The first that matches counts."""
    width = heads * HEAD_SIZE
    expansion = (
        1 if settings.get("mamba_d_ssm") else settings.get("mamba_expand") or settings.get("expand") or 2
    )
    mamba_heads = "num_heads" if "state_size" in settings else r"mamba_(n|num)_heads"
    return {
        _WIDTH + "|mamba_d_ssm|out_hidden_size": width,
        mamba_heads: heads * expansion,
        r"qk_head_dim": 2 * HEAD_SIZE,  # its rotary part and the rest
        r"rotary_dim": HEAD_SIZE // 2,
        r".*(head_dim|head_size|d_head|dim_head)|kv_channels|d_kv": HEAD_SIZE,
        r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|[nd]_inner|d_?ff|dim_ff|block_ff_dim": 8 * heads,
        r".*(_rank|_lowrank|d_state|state_size|router_hidden_size)|hidden_size_per_layer_input": 8,
    }


def _miniature(heads: int, settings: Settings) -> dict[str, Any]:
    """Counts, and every length or limit beyond which a model acts otherwise: a short probe must pass them."""
    own_heads = _heads(settings)
    shared = settings.get("num_key_value_heads") or settings.get("num_kv_heads")
    # Positions that are rows of a table must stay, or the probe would not fit.
    trained_length = "(original_)?max_position_embeddings" if settings.get("rope_parameters") else ""
    return {
        _HEADS + r"|linear_num_(value_)?heads|index(er)?_(n|num)_heads": heads,
        r".*(key_value_heads|kv_heads)|num_query_groups": heads if shared == own_heads else heads // 2,
        r"linear_num_key_heads": heads // 2,
        r".*vocab_size.*|.*_group_vocab": VOCABULARY,
        r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 8,
        r"num_experts_per_tok(en)?|moe_(k|topk|top_k)|top_k(_experts)?|n_group|(mamba_)?n_groups": 2,
        r"topk_group": 1,
        r"(?!max_window_layers|.*pattern).*(window|chunk_size|floor).*": WINDOW,
        r"local_attention|rel_extent|index(er)?_(topk|budget|num_local_tokens|block_size).*": WINDOW,
        trained_length: TRAINED_LENGTH,
    }


def _heads(settings: Settings) -> int:
    counts = (value for name, value in settings.items() if re.fullmatch(_HEADS, name))
    return settings.get("num_attention_heads") or next((n for n in counts if type(n) is int), 4)


def _shrunk(settings: Settings, heads: int | None, outer: Settings | None = None) -> Settings:
    """`outer` is the config that these settings belong to, if they are not one of their own."""
    whole = settings if outer is None or any(re.fullmatch(_WIDTH, str(name)) for name in settings) else outer
    rules = _widths(heads or _heads(whole), whole) | (_miniature(heads, whole) if heads else {})

    def small(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _shrunk(value, heads, whole)
        if name in ("mrope_section", "short_factor", "long_factor") and value:  # by rotary frequency
            share = settings.get("partial_rotary_factor") or whole.get("partial_rotary_factor") or 1
            count = int(HEAD_SIZE * share) // 2
            return [count, *[0] * (len(value) - 1)] if name == "mrope_section" else value[-count:]
        if isinstance(value, list):
            return [small(name, each) for each in value]
        if heads and value and type(value) in (int, float) and re.search("soft_?cap", name):
            return 0.5
        if type(value) is not int or value <= 1:
            return value
        if heads and re.search(r"token_(id|index)$", name):
            return value if value < VOCABULARY else VOCABULARY - 1 - value % 64
        size = next((size for pattern, size in rules.items() if re.fullmatch(pattern, name)), value)
        return 2 * size if name == "head_dim" and value > (whole.get(name) or value) else size

    return {name: small(str(name), value) for name, value in settings.items()}


def twin_config(
    config: PreTrainedConfig, heads: int | None = None, layers: int | None = None
) -> PreTrainedConfig:
    """Narrow, with the counts and the vocabulary that edits and ranks go by.

    With `heads`, a miniature: it has that many heads, few experts, a small vocabulary and short windows.
    """
    settings = _shrunk(copy.deepcopy(config.to_dict()), heads)
    settings.pop("quantization_config", None)
    if layers:
        _keep_first_layers(settings.get("text_config") or settings, config.get_text_config(), layers)
    twin = type(config).from_dict(settings)
    twin.name_or_path = config.name_or_path  # where a model's own code is
    return twin


def _keep_first_layers(settings: Settings, config: PreTrainedConfig, layers: int) -> None:
    for name, value in settings.items():
        if isinstance(value, list) and len(value) == config.num_hidden_layers:
            settings[name] = value[:layers]
        elif name == "num_kv_shared_layers":
            settings[name] = min(value, layers // 2)
        elif name == "per_layer_config":
            settings[name] = {index: own for index, own in value.items() if int(index) < layers}
    settings[config.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = layers

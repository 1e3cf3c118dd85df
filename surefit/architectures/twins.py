"""A tiny twin of a model: its architecture, layers, heads and vocabulary, at a width that costs nothing."""

import copy

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from surefit.architectures.weights import empty_model
from surefit.base.errors import Skip, first_line

HEAD_SIZE = 8
MOST_PARAMETERS = 200e6


def twin_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """The counts stay, because edits name layers by number, and ranks divide heads."""
    twin = copy.deepcopy(config)
    text_config = twin.get_text_config()
    heads = getattr(text_config, "num_attention_heads", None) or 4
    small = {"hidden_size": heads * HEAD_SIZE, "head_dim": HEAD_SIZE, "rotary_dim": HEAD_SIZE // 2}
    small |= dict.fromkeys(("intermediate_size", "moe_intermediate_size", "n_inner", "ffn_dim"), 4 * heads)
    for name, value in small.items():
        if isinstance(getattr(text_config, name, None), int):
            setattr(text_config, name, value)
    return twin


def make_twin(config: PreTrainedConfig, trust_remote_code: bool = False) -> PreTrainedModel:
    """With random weights. Raises Skip if the config cannot be shrunk so that the model still runs."""
    try:
        small = twin_config(config)
        if empty_model(small, trust_remote_code).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it stays too large")
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(
            small, dtype=torch.float32, trust_remote_code=trust_remote_code
        )
        model(torch.zeros(1, 2, dtype=torch.long), use_cache=False)
    except Exception as error:  # each architecture objects in its own way
        raise Skip(f"no tiny twin of this {config.model_type} can be built: {first_line(error)}") from None
    return model

"""The loss that keeps a mixture of experts from sending every token to the same few."""

import inspect

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput


def _setting(config: PreTrainedConfig, *names: str) -> float:
    """The first of these config fields that is set, or 0. Architectures give one setting different names."""
    text_config = config.get_text_config()
    if getattr(text_config, "is_heterogeneous", False):
        text_config = text_config.per_layer_config[-1]
    for holder in (text_config, getattr(text_config, "ffn_config", None)):
        for name in names:
            if value := getattr(holder, name, None):
                return value
    return 0


def coefficient(config: PreTrainedConfig) -> float:
    return _setting(config, "router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")


def experts_per_token(config: PreTrainedConfig) -> int:
    """How many experts each token is sent to, or 0 for a dense model."""
    if not _setting(config, "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"):
        return 0
    names = (
        "num_experts_per_tok",
        "num_experts_per_token",
        "top_k_experts",
        "moe_k",
        "moe_topk",
        "moe_top_k",
    )
    count = _setting(config, *names)
    return max(count) if isinstance(count, list) else int(count)


def asks_for_loss(config: PreTrainedConfig) -> bool:
    return bool(
        _setting(config, "output_router_logits") and coefficient(config) and experts_per_token(config)
    )


def balancing_loss(model: PreTrainedModel, logits: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """The weighted load-balancing loss, from each layer's router logits [tokens, experts]."""
    # The formula differs among architectures, and exists only as a private function of the model's module.
    formula = inspect.getmodule(type(model)).load_balancing_loss_func  # type: ignore[union-attr]
    return coefficient(model.config) * formula(logits, logits[0].shape[-1], experts_per_token(model.config))


def loss_in(output: ModelOutput, config: PreTrainedConfig) -> torch.Tensor | None:
    """The weighted router loss that the model's own forward has added to its loss, if any."""
    unweighted = getattr(output, "aux_loss", None)
    return coefficient(config) * unweighted if isinstance(unweighted, torch.Tensor) else None


def describe(model: PreTrainedModel) -> str | None:
    config = model.config
    if not experts_per_token(config):
        return None
    if not (coefficient(config) and hasattr(inspect.getmodule(type(model)), "load_balancing_loss_func")):
        return "the router loss is off: this model's code or config has none"
    if asks_for_loss(config):
        return f"the router loss is on, at {coefficient(config):g}, and is logged as router_loss"
    return 'the router loss is off; "output_router_logits": true in config.json turns it on'

"""Handle what differs among the supported releases of torch and transformers.

Each difference is detected by a feature, and never by a version number.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from surefit.architectures.parts import decoder_of


def takes_grouped_heads(varlen_attn: Callable) -> bool:
    """Whether the kernel takes grouped-query attention.

    If not, keys and values must be repeated for each query head.
    """
    return "enable_gqa" in varlen_attn.__code__.co_varnames  # torch.compile cannot trace `inspect`


@cache
def fused_adamw_skips_overflows(device: torch.device) -> bool:
    """Whether the fused AdamW of this device skips a step whose gradients overflowed.

    GradScaler leaves the skipping to a fused optimizer, and older MPS kernels ignore its flag.
    """
    weight = torch.ones(1, device=device)
    weight.grad = torch.ones_like(weight)
    optimizer: Any = torch.optim.AdamW([weight], fused=True)
    # These attributes are private to torch. GradScaler sets them in the same way to report an overflow.
    optimizer.grad_scale = torch.ones((), device=device)
    optimizer.found_inf = torch.ones((), device=device)
    optimizer.step()
    return weight.item() == 1


def reduce_unused_gradients(unit: Any) -> None:
    """Have FSDP reduce zeros for an expert that no token reached. Before torch 2.13, it cannot."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):
        unit.set_reduce_scatter_unused_params(True, recurse=False)


def enable_checkpointing(model: PreTrainedModel) -> None:
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    model.disable_input_require_grads()  # only re-entrant checkpointing needs that hook


# In older releases of transformers, GPT-J has its own attention code, passes no extra arguments down to that
# code, and keeps a table of positions in each layer.


def _older_gptj_attention(model: PreTrainedModel) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "_get_embed_positions")]


def rebuild_position_tables(model: PreTrainedModel, device: torch.device) -> None:
    for layer in _older_gptj_attention(model):
        create = inspect.getmodule(layer).create_sinusoidal_positions  # type: ignore[union-attr]
        layer.embed_positions = create(layer.max_positions, layer.pos_embd_dim).to(device)


def set_attention(model: PreTrainedModel, name: str) -> None:
    """Have every layer call the attention function that is registered under `name`."""
    layers = _older_gptj_attention(model)
    if not layers:
        decoder = decoder_of(model)
        decoder.set_attn_implementation(name)
        if decoder.config._attn_implementation != name:
            raise NotImplementedError("it has attention code of its own")
        return
    # No public interface changes this GPT-J's attention, so the private `_attn` and `_merge_heads` are
    # replaced. The base model's `forward` is replaced too, so that the documents reach each layer.
    model.base_model.forward = partial(_gptj_forward, model.base_model)
    for layer in layers:
        layer.num_attention_heads = -1  # the reshape then infers how many heads this rank holds
        layer._attn = partial(_gptj_attend, layer, ALL_ATTENTION_FUNCTIONS[name])
        layer._merge_heads = lambda output, *_: output.flatten(2)


def _gptj_forward(base: PreTrainedModel, *arguments: Any, documents: Any = None, **inputs: Any) -> tuple:
    if documents is None:  # an ordinary call, from outside the padding-free path
        return type(base).forward(base, *arguments, **inputs)
    position_ids = inputs["position_ids"]
    hidden = base.drop(
        inputs["inputs_embeds"] if "inputs_embeds" in inputs else base.wte(inputs["input_ids"])
    )
    for block in base.h:
        # The documents travel to `_gptj_attend` in place of the mask.
        output = block(hidden, attention_mask=documents, position_ids=position_ids)
        # The stand-in for a block of another pipeline stage returns a bare tensor.
        hidden = output[0] if isinstance(output, tuple) else output
    return (base.ln_f(hidden),)


def _gptj_attend(layer: Any, attend: Callable, query: Any, key: Any, value: Any, documents: Any) -> tuple:
    if documents is None or isinstance(documents, torch.Tensor):  # an ordinary call, where this is the mask
        output, weights = type(layer)._attn(layer, query, key, value, documents)
        return output.transpose(1, 2), weights
    dropout = layer.attn_dropout.p if layer.training else 0.0
    return attend(layer, query, key, value, None, documents=documents, dropout=dropout)

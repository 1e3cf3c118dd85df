"""Cheaper ways to compute what a model's own modules do."""

import copy
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.activations import FastGELUActivation, NewGELUActivation

from surefit.architectures.parts import fused_experts

# Elementwise work is cheap to do again in the backward pass, and Llama's takes a quarter of its activations.
_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def apply(decoder: torch.nn.Module, recompute: bool) -> None:
    for name, module in list(decoder.named_modules()):
        if isinstance(module, NewGELUActivation | FastGELUActivation):  # one kernel in place of eight
            decoder.set_submodule(name, torch.nn.GELU("tanh"))
        elif recompute and is_gated_mlp(module):
            module.forward = partial(_gated_mlp, module)
        elif recompute and type(module).__name__.endswith("RMSNorm"):
            module.forward = partial(_recomputed, module.forward)
    for experts in fused_experts(decoder):
        experts.forward = partial(_autocast_experts, experts)


def is_gated_mlp(module: torch.nn.Module) -> bool:
    """And no more than that. A twin's small activations would never show a clamp that was left out."""
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and set(code.co_names) == {"gate_proj", "act_fn", "up_proj", "down_proj"}


def _gated_mlp(mlp: Any, x: torch.Tensor) -> torch.Tensor:
    return mlp.down_proj(
        _recomputed(lambda gate, up: mlp.act_fn(gate) * up, mlp.gate_proj(x), mlp.up_proj(x))
    )


def _autocast_experts(experts: Any, hidden: torch.Tensor, *arguments: Any, **kwargs: Any) -> torch.Tensor:
    """Autocast passes grouped products by, and they would run in float32."""
    if not torch.is_autocast_enabled(hidden.device.type):
        return type(experts).forward(experts, hidden, *arguments, **kwargs)
    dtype, rounded = torch.get_autocast_dtype(hidden.device.type), copy.copy(experts)
    rounded._parameters = {name: p if p is None else p.to(dtype) for name, p in experts._parameters.items()}
    return type(experts).forward(rounded, hidden.to(dtype), *arguments, **kwargs).to(hidden.dtype)

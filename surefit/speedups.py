"""Faster or leaner ways to compute what a model's layers do. A script calls each one by name.

All give the same result up to rounding. They change only models on the fast path, where a tiny twin has
proved that, and they leave alone any layer whose `forward` the script has patched.
"""

import ctypes
import platform
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from surefit import forward
from surefit.architectures.parts import decoder_of, is_seq2seq, sublayers, unwrapped
from surefit.kernels import matmul, recomputing, rounding

_SLOW_GELUS = (NewGELUActivation, FastGELUActivation)


def share_prefixes(model: PreTrainedModel) -> None:
    """The losses compute once what documents of a micro-batch start with, such as a system prompt."""
    unwrapped(model).shares_prefixes = True


def fuse_gelu(model: PreTrainedModel) -> None:
    """GPT-2's and GPT-J's activation, as one operation in place of eight."""
    for layer in _layers(model):
        if isinstance(layer, _SLOW_GELUS):
            _replace_forward(layer, lambda _, x: F.gelu(x, approximate="tanh"))


def fuse_norms(model: PreTrainedModel) -> None:
    """Llama's RMS norm, which most models copy, as one kernel on a GPU in place of six to eight."""
    for layer in filter(_is_llama_norm, _layers(model)):
        _replace_forward(layer, _rms_norm)


def share_inputs(model: PreTrainedModel) -> None:
    """Autocast would make a 16-bit copy of the input for each projection, and keep them all."""
    for layer in filter(_projects_twice, sublayers(model) if forward.is_fast(model) else ()):
        rounding.change_input(layer, rounding.rounded)
        vars(layer)["shares_input"] = True


def recompute_gates(model: PreTrainedModel) -> None:
    """A gated MLP computes its activation again in the backward pass, in place of keeping it."""
    for layer in filter(recomputing.is_gated_mlp, _layers(model)):
        _replace_forward(layer, recomputing.with_recomputed_gate)


def reorder_adapters(model: PreTrainedModel) -> None:
    """A LoRA layer makes no float32 copy of its input, and computes the frozen product last."""
    for layer in filter(_is_linear_adapter, _layers(model)):
        layer.frozen_product_is_last = _replace_forward(layer, _lora_forward)


def use_onednn(model: PreTrainedModel) -> None:
    """Float32 linear layers use oneDNN where it is faster than MKL: on AMD processors, and in sampling."""
    is_known = forward.is_fast(model) or is_seq2seq(unwrapped(model).config)
    for name, layer in model.named_modules() if is_known and matmul.has_onednn() else ():
        # An adapter's products are too small to gain.
        if type(layer) in (torch.nn.Linear, Conv1D) and ".lora_" not in name and layer.weight.is_cpu:
            _replace_forward(layer, matmul.linear)


def keep_freed_memory(device: torch.device) -> None:
    """On a CPU, glibc would hand large tensors back to the kernel, and fault them in again page by page."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def save_memory_in(model: PreTrainedModel) -> bool:
    """Whether those that save activations have changed every layer that they are for."""
    kinds = _is_llama_norm, recomputing.is_gated_mlp, _is_linear_adapter
    for layer in _layers(model):
        is_costly = isinstance(layer, _SLOW_GELUS) or any(is_of_kind(layer) for is_of_kind in kinds)
        if is_costly and getattr(layer, "replaced_forward", None) is not type(layer).forward:
            return False
    return all(hasattr(layer, "shares_input") for layer in filter(_projects_twice, sublayers(model)))


def _is_llama_norm(layer: Any) -> bool:
    """Its code is compared, since other classes called RMSNorm add 1 to the weight, or round otherwise."""
    own, llama = getattr(type(layer).forward, "__code__", None), LlamaRMSNorm.forward.__code__
    parts = "co_code", "co_names", "co_consts"
    return all(getattr(own, part, None) == getattr(llama, part) for part in parts)


def _rms_norm(layer: Any, x: Tensor) -> Tensor:
    dtype = torch.promote_types(x.dtype, layer.weight.dtype)  # the kernel takes only one type
    with torch.autocast(x.device.type, enabled=False):
        return F.rms_norm(x.to(dtype), x.shape[-1:], layer.weight.to(dtype), layer.variance_epsilon)


def _projects_twice(layer: torch.nn.Module) -> bool:
    names = layer._modules.keys()
    return {"q_proj", "k_proj"} <= names or {"gate_proj", "up_proj"} <= names


def _is_linear_adapter(layer: torch.nn.Module) -> bool:
    """Not under ZeRO-3, which gathers weights in the order in which it has seen them used."""
    is_linear = hasattr(layer, "lora_variant") and "Linear" in type(layer).__name__
    return is_linear and not any(hasattr(parameter, "ds_id") for parameter in layer.parameters())


def _layers(model: PreTrainedModel) -> list[Any]:
    return list(decoder_of(unwrapped(model)).modules()) if forward.is_fast(model) else []


def _replace_forward(layer: Any, faster: Callable) -> bool:
    """Have the layer call `faster(layer, ...)`, unless the script has patched the layer or its class."""
    own = type(layer).forward
    written_in = getattr(own, "__globals__", {}).get("__name__", "")
    if "forward" in vars(layer) or not written_in.startswith(("torch.", "transformers", "peft.")):
        return False
    layer.replaced_forward, layer.forward = own, partial(_unless_patched, layer, faster)
    return True


def _unless_patched(layer: Any, faster: Callable, *arguments: Any, **kwargs: Any) -> Any:
    """The script may patch the class at any time."""
    own = type(layer).forward
    return (faster if own is layer.replaced_forward else own)(layer, *arguments, **kwargs)


def _lora_forward(layer: Any, x: Tensor, *arguments: Any, **kwargs: Any) -> Tensor:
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

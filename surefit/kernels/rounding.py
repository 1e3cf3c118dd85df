"""Round weights and inputs to 16 bits once, where autocast would do it for every use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from surefit.architectures.parts import fused_experts, sublayers


def projections(model: torch.nn.Module) -> list[Any]:
    """Those of attention and of the MLPs. A router, which may want float32, is none of them."""
    children = (child for sublayer in sublayers(model) for child in sublayer.children())
    return [child for child in children if type(child) in (torch.nn.Linear, Conv1D)]


@contextmanager
def rounded_weights(model: torch.nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Inside, each projection's `weight` is a 16-bit copy. `parameters()` still gives the float32 ones."""
    layers = [layer for layer in projections(model) if _can_stand_in(layer.weight)]
    try:
        for layer in layers:
            copy = layer.weight.detach().to(dtype).requires_grad_()
            copy.register_post_accumulate_grad_hook(partial(_hand_over, layer.weight))
            vars(layer)["weight"] = copy  # found before the parameter
        yield
    finally:
        for layer in layers:
            vars(layer).pop("weight", None)


def _can_stand_in(weight: Tensor) -> bool:
    """A copy would bypass a script's hook on the weight's gradient. Only private attributes list those."""
    has_hooks = weight._backward_hooks or weight._post_accumulate_grad_hooks
    return weight.requires_grad and weight.dtype == torch.float32 and not has_hooks


def _hand_over(weight: Tensor, copy: Any) -> None:
    """Widened and added in one pass."""
    if weight.grad is None:
        weight.grad = copy.grad.float()
    else:
        weight.grad.add_(copy.grad)
    copy.grad = None


@contextmanager
def rounded_once(model: torch.nn.Module) -> Iterator[None]:
    """For sampling, with no gradients: inside, the weights that autocast would round are rounded already."""
    originals = _rounded_by_autocast(model)
    # The private `_parameters` is changed, since experts and compiled blocks read their weights from there.
    try:
        for layer, name, weight in originals:
            layer._parameters[name] = torch.nn.Parameter(rounded(weight.detach()), requires_grad=False)
        yield
    finally:
        for layer, name, weight in originals:
            layer._parameters[name] = weight


def bytes_of_copies(model: torch.nn.Module) -> int:
    """What `rounded_once` would take."""
    return sum(weight.nbytes // 2 for _, _, weight in _rounded_by_autocast(model))


def _rounded_by_autocast(model: Any) -> list[tuple[torch.nn.Module, str, torch.nn.Parameter]]:
    layers = projections(model)
    if hasattr(model, "logit_transform"):  # only the fast path rounds the experts
        layers += fused_experts(model)
    for layer in model.modules():
        # An adapter stays apart from its base: merged in 16 bits, it would be another model.
        # A variant, such as DoRA, computes with the float32 weights.
        if hasattr(layer, "lora_A") and type(layer).__name__.startswith("Linear") and not layer.lora_variant:
            parts = layer.base_layer, *layer.lora_A.values(), *layer.lora_B.values()
            layers += [part for part in parts if type(part) in (torch.nn.Linear, Conv1D)]
    return [
        (layer, name, weight)
        for layer in layers
        for name, weight in layer.named_parameters(recurse=False)
        if weight.dtype == torch.float32 != arithmetic_of(weight)
    ]


def arithmetic_of(x: Tensor) -> torch.dtype:
    """Autocast's type, if it is on for the tensor's device, or else the tensor's own."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def rounded(x: Tensor) -> Tensor:
    return x.to(arithmetic_of(x))


def change_input(sublayer: torch.nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    sublayer.register_forward_pre_hook(partial(_changed, change), with_kwargs=True)


def _changed(change: Callable, _: torch.nn.Module, arguments: tuple, kwargs: dict[str, Any]) -> tuple:
    if arguments:
        return (change(arguments[0]), *arguments[1:]), kwargs
    if "hidden_states" in kwargs:
        return arguments, {**kwargs, "hidden_states": change(kwargs["hidden_states"])}
    return arguments, kwargs

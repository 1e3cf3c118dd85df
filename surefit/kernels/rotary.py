"""Rotary position embeddings in two passes over memory, in the type of the queries."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

_NAME = "apply_rotary_pos_emb"


def _turned(x: Tensor, cos: Tensor, sines: tuple[Tensor, ...], sign: int) -> Tensor:
    """The first half of the rotated dimensions pairs with the second. Any others pass."""
    width, half, out = cos.shape[-1], cos.shape[-1] // 2, torch.empty_like(x)
    torch.mul(x[..., :width], cos, out=out[..., :width])
    out[..., :half].addcmul_(x[..., half:width], sines[0], value=-sign)
    out[..., half:width].addcmul_(x[..., :half], sines[1], value=sign)
    if width < x.shape[-1]:
        out[..., width:] = x[..., width:]
    return out


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.tables = cos, sin  # all layers share them
        return _turned(x, cos, sin.chunk(2, -1), 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:  # type: ignore[override]
        cos, sin = ctx.tables
        return _turned(grad, cos, sin.chunk(2, -1)[::-1], -1), None, None


def _rotate(own: Callable, *arguments: Any, **kwargs: Any) -> Any:
    if len(arguments) != 4 or kwargs or arguments[2].ndim != 3 or arguments[2].requires_grad:
        return own(*arguments, **kwargs)
    query, key, cos, sin = arguments
    return tuple(_Rotation.apply(x, cos[:, None], sin[:, None]) for x in (query, key))


def _is_the_usual(own: Callable) -> bool:
    generator = torch.Generator().manual_seed(0)
    inputs = [*torch.randn(2, 1, 2, 3, 8, generator=generator), *torch.randn(2, 1, 3, 8, generator=generator)]
    try:
        return torch.allclose(torch.stack(own(*inputs)), torch.stack(_rotate(own, *inputs)), atol=1e-5)
    except Exception:  # each of the others fails in its own way
        return False


def _with_our_rotation(forward: Any) -> Callable | None:
    inner = inspect.unwrap(forward)  # from the wrapper that would swap kernels from the Hub in
    if not isinstance(inner, FunctionType) or _NAME not in inner.__code__.co_names:
        return None
    return _rebound(inner, inner.__globals__.get(_NAME))  # a script may put its own there at any time


@cache
def _rebound(forward: FunctionType, own: Any) -> Callable | None:
    """A copy of the function that finds ours under that name. The library's module stays as it is."""
    if not _is_the_usual(own):
        return None
    names = forward.__globals__ | {_NAME: partial(_rotate, own)}
    changed = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    changed.__kwdefaults__ = forward.__kwdefaults__
    return changed


def _forward(layer: Any, *arguments: Any, **kwargs: Any) -> Any:
    forward = type(layer).forward
    return (_with_our_rotation(forward) or forward)(layer, *arguments, **kwargs)


def speed_up(layer: torch.nn.Module) -> None:
    if "forward" not in vars(layer) and _with_our_rotation(type(layer).forward):
        layer.forward = partial(_forward, layer)

"""RMS norms in few passes over memory. They keep their input, and one number for each token."""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surefit.base import console
from surefit.base.errors import first_line

TOLERANCE = 1e-4


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        inverse = (length.square() / x.shape[-1] + eps).rsqrt()
        ctx.save_for_backward(x, weight, inverse)
        ctx.offset = offset
        return (x * inverse).mul_(weight.float() + offset).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:  # type: ignore[override]
        x, weight, inverse = ctx.saved_tensors
        scale, normed = weight.float() + ctx.offset, x * inverse
        along = grad * normed
        d_weight = along.sum_to_size(weight.shape) if ctx.needs_input_grad[1] else None
        with torch.autocast(x.device.type, enabled=False):
            mean = (along @ scale).unsqueeze(-1) / x.shape[-1]
        return normed.mul_(-mean).addcmul_(grad, scale).mul_(inverse), d_weight, None, None


def has_kernel(device: torch.device) -> bool:
    """Elsewhere, torch's own function is the same slow steps as the model's."""
    return device.type == "cuda"


def by_kernel(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    if offset and x.dtype != torch.float32:  # 16 bits would lose most of a weight that is added to 1
        return _RMSNorm.apply(x, weight, eps, offset)
    with torch.autocast(x.device.type, enabled=False):  # the kernel needs both in one type
        return F.rms_norm(x, weight.shape, (weight + offset if offset else weight).to(x.dtype), eps)


def _epsilon(norm: Any) -> Any:
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None))


def _forward(norm: Any, function: Any, offset: float, *arguments: Any, **kwargs: Any) -> Tensor:
    if len(arguments) != 1 or kwargs:  # such as a gate
        return type(norm).forward(norm, *arguments, **kwargs)
    return function(arguments[0], norm.weight, _epsilon(norm), offset)


def error_of(norm: Any, function: Any, offset: float, device: torch.device) -> float:
    """Against the module's own code, in output and gradients, on inputs so small that epsilon counts."""
    (width,), generator = _shape(norm), torch.Generator().manual_seed(0)
    x, weight, grad = (
        torch.randn(*rows, width, generator=generator).to(device) for rows in ([1, 3], [], [1, 3])
    )
    inputs = (x * _epsilon(norm) ** 0.5).requires_grad_(), weight.requires_grad_()
    stand_in = copy.copy(norm)
    stand_in._parameters = dict.fromkeys(norm._parameters) | {"weight": weight}
    with torch.enable_grad():
        outputs = type(norm).forward(stand_in, inputs[0]), function(*inputs, _epsilon(norm), offset)
        right, ours = ((y.detach(), *torch.autograd.grad(y, inputs, grad)) for y in outputs)
    return max(float((a - b).norm() / b.norm()) for a, b in zip(ours, right, strict=True))


def _shape(norm: Any) -> tuple[int, ...]:
    return tuple(getattr(norm.weight, "ds_shape", norm.weight.shape))  # ZeRO-3 empties the shape


def _offset(norm: Any) -> float | None:
    """What it adds to its weight: 0 as Llama, or 1 as Gemma. None if it does anything else."""
    cpu = torch.device("cpu")
    try:
        return next((each for each in (0, 1) if error_of(norm, _RMSNorm.apply, each, cpu) < TOLERANCE), None)
    except Exception:  # each kind of norm fails in its own way
        return None


def _kernel_is_right(norm: Any, offset: float, device: torch.device) -> bool:
    try:
        if (error := error_of(norm, by_kernel, offset, device)) < TOLERANCE:
            return True
        problem = f"differs from the model's own by {error:.1%}"
    except RuntimeError as failure:
        problem = f"does not run here ({first_line(failure)})"
    console.warn(f"torch's fused RMS norm {problem}; using a slower one instead")
    return False


def speed_up(norms: list[Any]) -> list[Any]:
    """Returns those that are left as they were."""
    chosen: dict[tuple, tuple | None] = {}
    left = []
    for norm in norms:
        if [name for name, _ in norm.named_parameters()] != ["weight"]:
            left.append(norm)
            continue
        settings = [value for value in vars(norm).values() if isinstance(value, int | float | str)]
        if (kind := (type(norm), _shape(norm), *settings)) not in chosen:
            offset, device = _offset(norm), norm.weight.device
            is_fused = offset is not None and has_kernel(device) and _kernel_is_right(norm, offset, device)
            chosen[kind] = None if offset is None else (by_kernel if is_fused else _RMSNorm.apply, offset)
        if found := chosen[kind]:
            norm.forward = partial(_forward, norm, *found)
        else:
            left.append(norm)
    return left

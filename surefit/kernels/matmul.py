"""Float32 matrix multiplications through oneDNN, where that is faster than MKL, which torch uses.

MKL leaves AVX-512 unused on AMD processors, and on any processor it is slow with the few rows of a sampler's
step. The choice is by processor and shape, never by timing, so that runs repeat bit for bit.
"""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers.pytorch_utils import Conv1D

FEW_ROWS = range(4, 57)  # with these, oneDNN is 1.1 to 1.8 times as fast on an Intel Xeon


@cache
def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def prefers_onednn() -> bool:
    """For any shape."""
    with suppress(OSError):
        return has_onednn() and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return False


def _by_onednn(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """torch offers oneDNN's float32 multiplication only as this private operator."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def product(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`x @ weight.T + bias`, outside autograd."""
    if x.is_cpu and x.dtype == torch.float32 and x.numel() and prefers_onednn():
        return _by_onednn(x, weight, bias)
    return F.linear(x, weight, bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if weight.requires_grad:
            ctx.save_for_backward(x, weight)
        else:  # saving would make a checkpoint compute this product again, for no gradient
            ctx.frozen = None, weight
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors or ctx.frozen
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            product(grad, weight.T) if needs_x else None,
            product(rows.T, x.reshape(-1, x.shape[-1]).T) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


def affine(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`F.linear`, with its gradients."""
    is_plain = x.is_cpu and x.dtype == torch.float32 and type(x) is torch.Tensor and x.numel()
    return (_Product.apply if is_plain and prefers_onednn() else F.linear)(x, weight, bias)


def linear(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """The `forward` of a Linear, or of GPT-2's Conv1D, which holds its weight transposed."""
    # An offloaded weight was on the CPU when this was chosen, and runs on a GPU.
    if not x.is_cpu or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return type(layer).forward(layer, x)
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    if prefers_onednn():
        return _Product.apply(x, weight, layer.bias)
    # Conv1D's layout would have to be copied for each call.
    if not torch.is_grad_enabled() and x.shape[:-1].numel() in FEW_ROWS and weight.is_contiguous():
        return _by_onednn(x, weight, layer.bias)
    return type(layer).forward(layer, x)

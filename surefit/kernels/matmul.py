"""Float32 matrix products on AMD processors.

torch sends them to MKL, which leaves AVX-512 unused on AMD. oneDNN, which torch ships too, uses it and
is about twice as fast. The choice is by processor, never by timing, so that runs repeat bit for bit.
"""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from transformers.pytorch_utils import Conv1D


@cache
def prefers_onednn() -> bool:
    with suppress(OSError):
        usable = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
        return usable and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return False


def product(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`x @ weight.T + bias`, outside autograd."""
    if x.is_cpu and x.dtype == torch.float32 and x.numel() and prefers_onednn():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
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


class _Linear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _Product.apply(input, self.weight, self.bias)


class _Conv1D(Conv1D):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _Product.apply(x, self.weight.T, self.bias)


def speed_up(model: torch.nn.Module) -> None:
    faster: dict[type, type] = {torch.nn.Linear: _Linear, Conv1D: _Conv1D}
    for name, module in model.named_modules() if prefers_onednn() else ():
        # An adapter's products are too small to gain. Sharded weights stay with their engine's own.
        if type(module) not in faster or ".lora_" in name:
            continue
        if not (isinstance(module.weight, DTensor) or hasattr(module.weight, "ds_id")):
            module.__class__ = faster[type(module)]

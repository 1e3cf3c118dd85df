"""The optimizers, and clipping and loss scaling for a model that is spread over ranks."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from surefit.architectures import compat
from surefit.kernels.adafactor import Adafactor as Adafactor
from surefit.kernels.shards import shard_of
from surefit.options import Options

GROWTH_INTERVAL = 2000  # steps without overflow after which the loss scale doubles, as in GradScaler


def is_matrix(parameter: torch.Tensor) -> bool:
    return len(getattr(parameter, "ds_shape", parameter.shape)) > 1  # ZeRO-3 empties the shape


def unmixed(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Split each parameter group in two, since optimizer kernels cannot mix DTensors with plain tensors."""
    parts = []
    for group in groups:
        parameters = list(group["params"])
        for is_sharded in (True, False):
            parts.append(group | {"params": [p for p in parameters if isinstance(p, DTensor) == is_sharded]})
    return parts


def can_fuse(opts: Options, device: torch.device) -> bool:
    """Whether fused AdamW is safe. With --fp16, the fused kernel itself must skip a step that overflows."""
    return not opts.fp16 or compat.fused_adamw_skips_overflows(device)


def adamw_8bit(groups: list[dict[str, Any]], model: Any, opts: Options) -> Any:
    from surefit.kernels.adamw_8bit import AdamW8bit  # late, since it needs bitsandbytes

    # These weights keep float32 moments.
    exact = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    # A pipeline's last stage holds a tied embedding as its head, and must update it as the first does.
    exact |= {p for name, p in model.named_parameters() if name in model.all_tied_weights_keys}
    settings = {"betas": (opts.adam_beta1, opts.adam_beta2), "eps": opts.adam_epsilon}
    return AdamW8bit(groups, exact, lr=opts.learning_rate, **settings)


def unscale_and_clip(model: torch.nn.Module, norm: float, max_norm: float, loss_scale: float) -> None:
    """Divide the gradients by the loss scale, and clip them to `max_norm`.

    `norm` is the norm of the whole model's unscaled gradient, which no single rank could compute.
    """
    factor = min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0
    gradients = [shard_of(p.grad).local for p in model.parameters() if p.grad is not None]
    if gradients:
        torch._foreach_mul_(gradients, factor / loss_scale)


class LossScale:
    """GradScaler's schedule, for ranks that must skip a step together.

    GradScaler itself judges overflow by one rank's gradients, and cannot mix DTensors with plain tensors.
    """

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.scale = 2.0**16 if enabled else 1.0
        self.good_steps = 0

    def update(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else (self.good_steps + 1) % GROWTH_INTERVAL
        if self.enabled and not self.good_steps:
            self.scale *= 0.5 if overflowed else 2.0

    def state_dict(self) -> dict[str, float]:
        return {"scale": self.scale, "_growth_tracker": self.good_steps} if self.enabled else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale = state["scale"]
        self.good_steps = state["_growth_tracker"]

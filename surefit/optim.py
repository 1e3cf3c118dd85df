"""The optimizers, and clipping and loss scaling for a model that is spread over ranks."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from surefit.architectures import compat
from surefit.kernels.shards import Local, shard_of
from surefit.options import Options

ROUNDED_AT_ONCE = 1 << 22
GROWTH_INTERVAL = 2000  # steps without overflow after which the loss scale doubles, as in GradScaler


def parameter_groups(model: torch.nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Matrices decay; biases and norms do not. Fused kernels cannot mix DTensors with plain tensors."""
    groups: dict[tuple[bool, bool], list] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            is_matrix = len(getattr(parameter, "ds_shape", parameter.shape)) > 1  # ZeRO-3 empties the shape
            groups.setdefault((is_matrix, isinstance(parameter, DTensor)), []).append(parameter)
    return [{"params": group, "weight_decay": weight_decay * decays} for (decays, _), group in groups.items()]


def make_optimizer(model: torch.nn.Module, opts: Options) -> Any:
    """At a rate of zero: the loop sets it at each step, and an engine's trial step must change nothing."""
    groups = parameter_groups(model, opts.weight_decay)
    if opts.optim == "adafactor":
        return Adafactor(groups, 0.0, in_backward=opts.low_memory)
    betas = (opts.adam_beta1, opts.adam_beta2)
    fused = not opts.fp16 or compat.fused_adamw_skips_overflows(next(model.parameters()).device)
    return torch.optim.AdamW(groups, 0.0, betas, opts.adam_epsilon, fused=fused)


def set_learning_rate(optimizer: Any, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate


def squared_norm(parameters: Iterable[torch.Tensor]) -> torch.Tensor:
    """Of the gradients of these parameters, as far as this rank holds them."""
    return (
        torch.nn.utils.get_total_norm([shard_of(p.grad).local for p in parameters if p.grad is not None]) ** 2
    )


def unscale_and_clip(model: torch.nn.Module, norm: float, max_norm: float, loss_scale: float) -> None:
    """`norm` is that of the whole model's unscaled gradient, which no single rank could compute."""
    factor = min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0
    gradients = [shard_of(p.grad).local for p in model.parameters() if p.grad is not None]
    torch._foreach_mul_(gradients, factor / loss_scale)


class LossScale:
    """GradScaler's schedule, for ranks that must skip a step together.

    GradScaler itself judges overflow by one rank's gradients, and cannot mix DTensors with plain tensors.
    """

    def __init__(self, enabled: bool) -> None:
        self.enabled, self.scale, self.good_steps = enabled, 2.0**16 if enabled else 1.0, 0

    def update(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else (self.good_steps + 1) % GROWTH_INTERVAL
        if self.enabled and not self.good_steps:
            self.scale *= 0.5 if overflowed else 2.0

    def state_dict(self) -> dict[str, float]:
        return {"scale": self.scale, "_growth_tracker": self.good_steps} if self.enabled else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale, self.good_steps = state["scale"], state["_growth_tracker"]


class Adafactor(torch.optim.Optimizer):
    """transformers' Adafactor as its Trainer sets it up: a given rate, no momentum, no parameter scaling.

    Unlike that one it takes DTensors, rounds bfloat16 weights stochastically, and can update each
    parameter as soon as its gradient exists (`in_backward`), so that the gradients never all exist at once.
    """

    def __init__(self, groups: Any, lr: float, in_backward: bool = False) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": 0.0})
        self._norms: list[torch.Tensor] = []
        for group in self.param_groups if in_backward else ():
            for parameter in group["params"]:
                parameter.register_post_accumulate_grad_hook(lambda p, group=group: self._consume(p, group))

    def _consume(self, parameter: Any, group: dict[str, Any]) -> None:
        self._norms.append(torch.linalg.vector_norm(parameter.grad, dtype=torch.float32))
        self._update(parameter, group)
        parameter.grad = None

    def applied_norm(self) -> torch.Tensor:
        """The norm of the gradients that the last backward pass applied and freed."""
        norms, self._norms = self._norms, []
        return torch.stack(norms).norm()

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, group)

    @torch.no_grad()
    def _update(self, parameter: Any, group: dict[str, Any]) -> None:
        shard, state = shard_of(parameter), self.state[parameter]
        grad = shard_of(parameter.grad).local
        state["step"] = state.get("step", torch.zeros(())) + 1
        newness = float(state["step"]) ** -0.8

        def average(name: str, squares: torch.Tensor) -> torch.Tensor:
            return state.setdefault(name, torch.zeros_like(squares)).lerp_(squares + 1e-30, newness)

        update = grad.to(torch.float32, copy=True).square_()  # the one temporary of the parameter's size
        if grad.ndim > 1:  # the two factors are small, so every rank keeps them whole
            row_shard = shard if shard.dim == 0 else shard._replace(dim=None)
            column_shard = shard._replace(dim=0 if shard.dim == 1 else None)
            rows, columns = parameter.shape[-2:]
            by_row = average("exp_avg_sq_row", _whole(update.sum(-1), row_shard, rows) / columns)
            by_column = average("exp_avg_sq_col", _whole(update.sum(-2), column_shard, columns) / rows)
            row_factor = _part(by_row / by_row.mean(-1, keepdim=True), row_shard, grad.shape[-2]).rsqrt()
            update.copy_(grad).mul_(row_factor.unsqueeze(-1))
            update.mul_(_part(by_column, column_shard, grad.shape[-1]).rsqrt().unsqueeze(-2))
        else:
            squares = average("exp_avg_sq", _whole(update, shard, parameter.numel()))
            update = grad * shard.part_of(squares).rsqrt()
        # Row by row, because one float32 sum over millions of values loses digits.
        total = torch.linalg.vector_norm(update, dim=-1).square().sum()
        if shard.group:
            dist.all_reduce(total, group=shard.group)
        update.mul_(-group["lr"] / (total / parameter.numel()).sqrt().clamp(min=1))
        update.add_(shard.local, alpha=1 - group["weight_decay"] * group["lr"])
        shard.local.copy_(round_stochastically(update) if parameter.dtype == torch.bfloat16 else update)


def _whole(values: torch.Tensor, shard: Local, length: int) -> torch.Tensor:
    """Join the ranks' parts of a vector, or add up their partial sums."""
    if shard.dim is not None:
        values = torch.nn.functional.pad(values, (shard.start, length - shard.start - len(values)))
    if shard.group:
        dist.all_reduce(values, group=shard.group)
    return values


def _part(values: torch.Tensor, shard: Local, length: int) -> torch.Tensor:
    return values if shard.dim is None else values[shard.start : shard.start + length]


def round_stochastically(values: torch.Tensor) -> torch.Tensor:
    """Round float32 in place to a neighbouring bfloat16, right on average, so that small updates add up."""
    for bits in values.view(-1).view(torch.int32).split(ROUNDED_AT_ONCE):
        bits.add_(torch.randint_like(bits, 1 << 16)).bitwise_and_(-(1 << 16))
    return values

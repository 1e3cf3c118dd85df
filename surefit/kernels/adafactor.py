"""Adafactor for whole and for sharded weights, and the rounding that lets it train bfloat16 ones."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from surefit.kernels.shards import Local, shard_of

ROUNDED_AT_ONCE = 1 << 22


class Adafactor(torch.optim.Optimizer):
    """transformers' Adafactor, with its Trainer's settings.

    The learning rate is given, and there is no momentum and no parameter scaling.

    Unlike transformers' class, this one takes DTensors, rounds bfloat16 weights stochastically, and can
    update each parameter as soon as its gradient exists (`in_backward`), so that the gradients never all
    exist at once.
    """

    def __init__(self, groups: Any, lr: float, in_backward: bool = False) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": 0.0})
        self._norms: list[torch.Tensor] = []
        if in_backward:
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.register_post_accumulate_grad_hook(partial(self._consume, group=group))

    def _consume(self, parameter: torch.Tensor, group: dict[str, Any]) -> None:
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
        shard = shard_of(parameter)
        state = self.state[parameter]
        grad = shard_of(parameter.grad).local
        state["step"] = state.get("step", torch.zeros(())) + 1
        newest_weight = float(state["step"]) ** -0.8  # in the running averages: the paper's 1 - beta2

        def average(name: str, squares: torch.Tensor) -> torch.Tensor:
            return state.setdefault(name, torch.zeros_like(squares)).lerp_(squares + 1e-30, newest_weight)

        update = grad.to(torch.float32, copy=True).square_()  # the one temporary of the parameter's size
        if grad.ndim > 2 and shard.dim == 0:  # experts, of which this rank has some
            by_row = average("exp_avg_sq_row", _whole(update.mean(-1), shard, len(parameter)))
            by_column = average("exp_avg_sq_col", _whole(update.mean(-2), shard, len(parameter)))
            update.copy_(grad).mul_(
                shard.part_of(by_row / by_row.mean(-1, keepdim=True)).rsqrt().unsqueeze(-1)
            )
            update.mul_(shard.part_of(by_column).rsqrt().unsqueeze(-2))
        elif grad.ndim > 1:  # the two factors are small, so every rank keeps them whole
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
        # Clip the update's root mean square to 1. The squares are summed row by row, because one float32 sum
        # over millions of values loses digits.
        total = torch.linalg.vector_norm(update, dim=-1).square().sum()
        if shard.group:
            dist.all_reduce(total, group=shard.group)
        update.mul_(-group["lr"] / (total / parameter.numel()).sqrt().clamp(min=1))
        update.add_(shard.local, alpha=1 - group["weight_decay"] * group["lr"])
        shard.local.copy_(round_stochastically(update) if parameter.dtype == torch.bfloat16 else update)


def _whole(values: torch.Tensor, shard: Local, length: int) -> torch.Tensor:
    """Join the ranks' parts of a vector, or add up their partial sums."""
    if shard.dim is not None:
        around = (0, 0) * (values.ndim - 1) + (shard.start, length - shard.start - len(values))
        values = torch.nn.functional.pad(values, around)
    if shard.group:
        dist.all_reduce(values, group=shard.group)
    return values


def _part(values: torch.Tensor, shard: Local, length: int) -> torch.Tensor:
    return values if shard.dim is None else values[shard.start : shard.start + length]


def round_stochastically(values: torch.Tensor) -> torch.Tensor:
    """Round float32 values in place to one of their two bfloat16 neighbours.

    The result is right on average, so that small updates add up.
    """
    for bits in values.view(-1).view(torch.int32).split(ROUNDED_AT_ONCE):
        bits.add_(torch.randint_like(bits, 1 << 16)).bitwise_and_(-(1 << 16))
    return values

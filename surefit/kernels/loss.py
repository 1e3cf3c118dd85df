"""Cross-entropy from hidden states and the head, a chunk of tokens at a time.

Each chunk's gradient is formed while its logits exist, so they are neither kept nor computed twice.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.utils.checkpoint import checkpoint

from surefit.architectures.token_rows import with_new_logits
from surefit.kernels import matmul
from surefit.kernels.matmul import product
from surefit.kernels.rounding import arithmetic_of
from surefit.kernels.shards import shard_of

CHUNK = 512  # tokens, unless `tune` gives a head another number
TILE = 4096  # rows of the head's gradient that are formed at once


class LogitTransform(NamedTuple):
    """What a model does to its head's output: it scales the logits, and may then soft-cap them."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits


BARE = LogitTransform()


def tune(head: Any, chunk: int, is_compiled: bool) -> None:
    """Set how this head's loss runs.

    A larger chunk takes more memory, but makes fewer passes over the head's gradient.
    """
    head.loss_chunk = chunk
    head.compiles_loss = is_compiled


def head_loss(
    hidden: torch.Tensor, head: Any, targets: torch.Tensor, finish: LogitTransform = BARE
) -> torch.Tensor:
    """The summed loss of `targets` [n] given `hidden` [n, width]. The head may be sharded by vocabulary."""
    device = hidden.device.type
    weight = shard_of(head.weight)
    bias = None if head.bias is None else shard_of(head.bias).local
    if finish.scale != 1:  # the hidden states are scaled, since they are fewer numbers than the logits
        hidden = hidden * finish.scale
        if bias is not None:
            bias = bias * finish.scale
    dtype = arithmetic_of(weight.local)
    with torch.autocast(device, enabled=False):
        is_compiled = getattr(head, "compiles_loss", False) and not weight.group
        settings = (
            targets - weight.start,
            dtype,
            weight.group,
            torch.is_grad_enabled(),
            finish.cap,
            getattr(head, "loss_chunk", CHUNK),
            _compiled() if is_compiled else _to_gradient,
        )
        return _HeadLoss.apply(hidden, weight.local, bias, settings)


class _HeadLoss(torch.autograd.Function):
    """The forward pass computes the loss and all its gradients. The backward pass only scales them."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, bias: Any, settings: tuple) -> torch.Tensor:
        targets, dtype, group, training, cap, size, to_gradient = settings
        d_hidden: Any = None
        d_weight: Any = None
        d_bias: Any = None
        if training and ctx.needs_input_grad[0]:
            d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        if training and ctx.needs_input_grad[1]:
            # The first chunk overwrites the head's gradient, so zeros are needed only if there is no chunk.
            allocate = torch.empty_like if len(hidden) else torch.zeros_like
            d_weight = allocate(weight, dtype=torch.float32)
        if training and ctx.needs_input_grad[2]:
            d_bias = torch.zeros_like(bias, dtype=torch.float32)
        ctx.gradients = [d_hidden, d_weight, d_bias]
        # Soft-capping is not shift-invariant, so capped logits must not be centred.
        weight = weight.to(dtype) if dtype == torch.float32 or cap else _centred(weight, dtype, group)
        bias = None if bias is None else bias.to(dtype)
        # The loss scale is not known yet, so a constant lifts small probabilities into float16's range.
        lift = 64 if dtype == torch.float16 else 1
        ctx.factors = 1 / lift, size / lift, 1 / lift  # these undo the lift, and the head's mean over a chunk
        loss = torch.zeros((), device=hidden.device)
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            chunk = hidden[rows].to(dtype)
            logits = product(chunk, weight, bias)
            if cap or dtype == torch.float16:  # bfloat16 has the range for small probabilities
                logits = logits.float()
            if cap:
                slope = logits.div_(cap).tanh_().square().neg_().add_(1)  # the cap's derivative, 1 - tanh²
                logits *= cap
            summed, divisor = to_gradient(logits, targets[rows], group)
            loss += summed
            if cap:
                logits *= slope
                del slope
            # Only float16 divides the logits by softmax's divisor. Other dtypes divide far smaller tensors.
            if lift != 1:
                logits *= lift / divisor
                divisor = torch.ones_like(divisor)
            d_logits = logits.to(dtype)
            if d_bias is not None:
                d_bias += (divisor.reciprocal().T.to(logits.dtype) @ logits)[0]
            if d_hidden is not None:
                torch.div(product(d_logits, weight.T), divisor, out=d_hidden[rows])
            if d_weight is not None:
                mean = (hidden[rows] / (divisor * size)).to(dtype).T  # a sum could overflow float16
                for total, d_tile in zip(d_weight.split(TILE), d_logits.split(TILE, 1), strict=True):
                    if start == 0:
                        total.copy_(product(d_tile.T, mean))
                    else:
                        total.add_(product(d_tile.T, mean))
                del d_tile
            del logits, d_logits
        if group and d_hidden is not None:
            dist.all_reduce(d_hidden, group=group)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple:  # type: ignore[override]
        gradients, ctx.gradients = ctx.gradients, None
        pairs = zip(gradients, ctx.factors, strict=True)
        scaled = [None if gradient is None else gradient.mul_(scale * factor) for gradient, factor in pairs]
        return *scaled, None


def _centred(weight: torch.Tensor, dtype: torch.dtype, group: dist.ProcessGroup | None) -> torch.Tensor:
    """Subtract the mean row, which softmax ignores: pythia's logits are near 1,000, too large for 16 bits."""
    return torch.sub(weight, mean_row(weight, group), out=torch.empty_like(weight, dtype=dtype))


def mean_row(weight: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
    mean = weight.mean(0)
    if group:
        dist.all_reduce(mean.div_(group.size()), group=group)
    return mean


def _to_gradient(
    logits: torch.Tensor, targets: torch.Tensor, group: dist.ProcessGroup | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the summed loss, and softmax's divisor for each token. Both are float32.

    `logits` turns in place into the gradient (softmax minus one-hot), times that divisor.
    """
    # With a head that is sharded by vocabulary, each target is among only one rank's logits.
    here = ((targets >= 0) & (targets < logits.shape[1])).float()[:, None]
    index = targets.clamp(0, logits.shape[1] - 1)[:, None]
    top = logits.amax(1, keepdim=True).float()
    if group:
        dist.all_reduce(top, dist.ReduceOp.MAX, group)
    picked = (logits.gather(1, index) - top) * here
    logits.sub_(top.to(logits.dtype)).exp_()
    sums = torch.stack([logits.sum(1, keepdim=True, dtype=torch.float32), picked])
    if group:
        dist.all_reduce(sums, group=group)
    at_target = logits.gather(1, index) - here * sums[0]
    logits.scatter_(1, index, at_target.to(logits.dtype))
    return (sums[0].log() - sums[1]).sum(), sums[0]


@cache
def _compiled() -> Callable:
    return torch.compile(_to_gradient, dynamic=True)


# Losses by any formula of the logits. Each chunk of logits is computed again in the backward pass.


# From float32 logits [tokens, vocabulary], targets [tokens] and any other models' logits, to [tokens, ...].
Formula = Callable[..., Tensor]


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, reduction="none")


def head_losses(
    hidden_states: Sequence[Tensor],
    heads: Sequence[torch.nn.Module],
    targets: Tensor,
    formula: Formula,
    finishes: Sequence[LogitTransform] = (),
) -> Tensor:
    """`formula` at each target.

    Each model has its hidden states [tokens, width] and its head, and the first model is the one that trains.
    """
    device = targets.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    projections = [projection(head, dtype) for head in heads]
    finishes = finishes or [BARE] * len(heads)

    def of_chunk(targets: Tensor, *chunks: Tensor) -> Tensor:
        parts = zip(finishes, projections, chunks, strict=True)
        own, *others = (finish(project(chunk)) for finish, project, chunk in parts)
        with torch.autocast(device, enabled=False):
            return formula(own, targets, *others)

    chunks = zip(*(tensor.split(CHUNK) for tensor in (targets, *hidden_states)), strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])


def is_plain(head: torch.nn.Module) -> bool:
    """Whether the head is only a weight and a bias. One with an adapter or a custom class must be called."""
    return _is_linear(head) and not hasattr(head, "row_ids")


def _is_linear(head: torch.nn.Module) -> bool:
    return isinstance(head, torch.nn.Linear) and type(head).__module__.startswith(("torch.", "surefit."))


def projection(head: torch.nn.Module, autocast_dtype: torch.dtype | None) -> Callable[[Tensor], Tensor]:
    """A function from hidden states to float32 logits of the whole vocabulary, even for a sharded head."""
    if not (isinstance(head, torch.nn.Linear) and _is_linear(head)):
        return lambda hidden: head(hidden).float()
    weight: Tensor = head.weight
    dtype = autocast_dtype or weight.dtype
    mesh = weight.device_mesh if isinstance(weight, DTensor) else None

    def replicated(tensor: Tensor) -> Tensor:
        return tensor if mesh is None else DTensor.from_local(tensor, mesh, [Replicate()])

    # The part that all logits share would take most of their 16 bits, so it is added separately, in float32.
    mean = None
    if dtype != torch.float32:
        shard = shard_of(weight.detach())
        mean = mean_row(shard.local, shard.group)
        weight = (weight - replicated(mean)).to(dtype)
    bias = None if head.bias is None else head.bias.to(dtype)

    def project(hidden: Tensor) -> Tensor:
        logits = matmul.affine(replicated(hidden.to(dtype)), weight, bias)
        logits = (logits.full_tensor() if isinstance(logits, DTensor) else logits).float()
        if mean is not None:
            logits = logits + (hidden.float() * mean).sum(-1, keepdim=True)
        return with_new_logits(head, (hidden,), logits)

    return project

"""Any formula of the logits, for each target. A chunk of logits is computed again for its gradient."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.utils.checkpoint import checkpoint

from surefit.architectures.token_rows import with_new_logits
from surefit.kernels import loss, matmul
from surefit.kernels.shards import shard_of

# From float32 logits [tokens, vocabulary], targets [tokens] and any other models' logits, to [tokens, ...].
Formula = Callable[..., Tensor]


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, reduction="none")


def head_losses(
    hidden_states: Sequence[Tensor],
    heads: Sequence[torch.nn.Module],
    targets: Tensor,
    formula: Formula,
    finishes: Sequence[loss.Finish] = (),
) -> Tensor:
    """Each model has its hidden states [tokens, width] and its head. The first is the one that trains."""
    device = targets.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    projections = [projection(head, dtype) for head in heads]
    finishes = finishes or [loss.BARE] * len(heads)

    def of_chunk(targets: Tensor, *chunks: Tensor) -> Tensor:
        parts = zip(finishes, projections, chunks, strict=True)
        own, *others = (finish(project(chunk)) for finish, project, chunk in parts)
        with torch.autocast(device, enabled=False):
            return formula(own, targets, *others)

    chunks = zip(*(tensor.split(loss.CHUNK) for tensor in (targets, *hidden_states)), strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])


def is_plain(head: torch.nn.Module) -> bool:
    """Whether its weight and bias are all that it is. An adapter, or a script's own class, must be called."""
    return _is_linear(head) and not hasattr(head, "row_ids")


def _is_linear(head: torch.nn.Module) -> bool:
    return isinstance(head, torch.nn.Linear) and type(head).__module__.startswith(("torch.", "surefit."))


def projection(head: torch.nn.Module, autocast_dtype: torch.dtype | None) -> Callable[[Tensor], Tensor]:
    """From hidden states to float32 logits of the whole vocabulary, even if the head is sharded."""
    if not (isinstance(head, torch.nn.Linear) and _is_linear(head)):
        return lambda hidden: head(hidden).float()
    weight: Tensor = head.weight
    dtype = autocast_dtype or weight.dtype
    mesh = weight.device_mesh if isinstance(weight, DTensor) else None

    def replicated(tensor: Tensor) -> Tensor:
        return tensor if mesh is None else DTensor.from_local(tensor, mesh, [Replicate()])

    # What all logits share would take most of their 16 bits, so that part goes around in float32.
    mean = None
    if dtype != torch.float32:
        shard = shard_of(weight.detach())
        mean = loss.mean_row(shard.local, shard.group)
        weight = (weight - replicated(mean)).to(dtype)
    bias = None if head.bias is None else head.bias.to(dtype)

    def project(hidden: Tensor) -> Tensor:
        logits = matmul.affine(replicated(hidden.to(dtype)), weight, bias)
        logits = (logits.full_tensor() if isinstance(logits, DTensor) else logits).float()
        logits = logits if mean is None else logits + (hidden.float() * mean).sum(-1, keepdim=True)
        return with_new_logits(head, (hidden,), logits)

    return project

"""Ways to keep fewer activations: recomputed gates, MLPs in chunks, and checkpoints on the host."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from surefit.base import console
from surefit.base.errors import first_line

# The attributes of each known form of gated MLP: its activation, its down projection, and then its
# projections into the gate and the values, which may be fused into one.
_FORMS = (
    ("act_fn", "down_proj", "gate_proj", "up_proj"),
    ("activation_fn", "down_proj", "gate_up_proj"),
    ("activation", "output_linear", "input_linear"),
)
MLP_CHUNK = 4096  # tokens


# Gated MLPs that keep less for the backward pass.


def _form(module: torch.nn.Module) -> tuple[str, ...] | None:
    """The entry of `_FORMS` with exactly the names that the module's `forward` uses, if there is one."""
    code = getattr(type(module).forward, "__code__", None)
    used = set(getattr(code, "co_names", ()))
    for form in _FORMS:
        is_fused = len(form) == 3  # the output of a fused projection is split with `chunk`
        expected = {*form, "chunk"} if is_fused else {*form}
        if used == expected:
            return form
    return None


def is_gated_mlp(module: torch.nn.Module) -> bool:
    """Whether the module's `forward` uses the names of a known form, and no others.

    The code is inspected because a test on a tiny model might not reveal an extra step, such as a clamp.
    """
    return _form(module) is not None


def with_recomputed_gate(mlp: Any, x: Tensor) -> Tensor:
    """Run a gated MLP, and recompute its elementwise work in the backward pass.

    That work is cheap, and its results are much of what an MLP keeps.
    """
    activation, down, *widening = (getattr(mlp, name) for name in _form(mlp) or ())
    widened = [layer(x) for layer in widening]

    def gated(*widened: Tensor) -> Tensor:
        gate, values = widened if len(widened) == 2 else widened[0].chunk(2, -1)
        return activation(gate) * values

    if not torch.is_grad_enabled():
        return down(gated(*widened))
    # Only the adapter needs the down projection's input, so recomputation stops before the multiplication by
    # the frozen weight. On MPS, a checkpoint would not repeat the adapter's dropout.
    if getattr(down, "frozen_product_is_last", False) and not x.is_mps:
        return checkpoint(lambda *widened: down(gated(*widened)), *widened, use_reentrant=False)
    return down(checkpoint(gated, *widened, use_reentrant=False, preserve_rng_state=False))


# For rows so long that even checkpointed blocks do not fit: --activation_offloading.


def to_host(tensor: Tensor) -> Any:
    """Start copying a tensor to pinned host memory.

    Nothing has to wait for the copy: the host never reads it, and the device does its work in order.
    """
    if not tensor.is_cuda:
        return tensor.detach()
    return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)


def from_host(stored: Any, device: torch.device) -> Tensor:
    return stored.to(device, non_blocking=True)


def _pack(tensor: Tensor) -> tuple[Any, torch.device | None]:
    is_hidden_state = tensor.ndim == 3 and tensor.is_floating_point()
    return (to_host(tensor), tensor.device) if is_hidden_state else (tensor, None)


def _unpack(packed: tuple[Any, torch.device | None]) -> Tensor:
    stored, device = packed
    return stored if device is None else from_host(stored, device)


def _offloading(forward: Any, *arguments: Any, **kwargs: Any) -> Any:
    with saved_tensors_hooks(_pack, _unpack):  # a checkpointed block saves nothing here but its input
        return forward(*arguments, **kwargs)


def offload_inputs(decoder: Any, device: torch.device) -> None:
    """Keep the inputs of checkpointed blocks in host memory, if a trial copy shows that this works here."""
    try:
        sample = torch.arange(2.0**20, device=device).view(1, 1024, 1024)
        problem = None if torch.equal(_unpack(_pack(sample)), sample) else "a copy came back changed"
    except RuntimeError as failure:  # some systems allow little pinned memory
        problem = first_line(failure)
    if problem:
        console.warn(f"activations cannot go to the host here ({problem}); keeping them on the device")
    else:
        decoder.forward = partial(_offloading, decoder.forward)


def chunk_mlps(decoder: torch.nn.Module) -> None:
    for mlp in filter(is_gated_mlp, decoder.modules()):
        mlp.forward = partial(_in_chunks, mlp.forward)


def _in_chunks(forward: Any, x: Tensor) -> Tensor:
    if x.shape[-2] <= MLP_CHUNK:
        return forward(x)
    return torch.cat([checkpoint(forward, each, use_reentrant=False) for each in x.split(MLP_CHUNK, -2)], -2)

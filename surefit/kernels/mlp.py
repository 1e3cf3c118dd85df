"""Gated MLPs that keep less for the backward pass, and skip the positions that nothing reads."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from surefit.kernels.attention import documents_in

# The activation, the projection back out, and those into the gate and the values, which may be one.
_FORMS = (
    ("act_fn", "down_proj", "gate_proj", "up_proj"),
    ("activation_fn", "down_proj", "gate_up_proj"),
    ("activation", "output_linear", "input_linear"),
)


def _form(module: torch.nn.Module) -> tuple[str, ...] | None:
    names = set(getattr(getattr(type(module).forward, "__code__", None), "co_names", ()))
    return next((form for form in _FORMS if names == {*form, *["chunk"] * (len(form) == 3)}), None)


def is_gated_mlp(module: torch.nn.Module) -> bool:
    """And no more than that. A twin's small activations would never show a clamp that was left out."""
    return _form(module) is not None


def recompute_gate(mlp: Any) -> None:
    """Elementwise work is cheap to do again in the backward pass, and takes a third of what an MLP keeps."""
    mlp.forward = partial(_gated, mlp, _form(mlp) or ())


def _gated(mlp: Any, form: tuple[str, ...], x: Tensor) -> Tensor:
    activation, down, *widening = (getattr(mlp, name) for name in form)
    widened = [layer(x) for layer in widening]

    def gated(*widened: Tensor) -> Tensor:
        gate, values = widened if len(widened) == 2 else widened[0].chunk(2, -1)
        return activation(gate) * values

    # Only the adapter needs this layer's input. Recomputing ends there, before the frozen product.
    # On MPS, a checkpoint would not repeat the adapter's dropout.
    if getattr(down, "frozen_product_is_last", False) and not x.is_mps:
        return checkpoint(lambda *widened: down(gated(*widened)), *widened, use_reentrant=False)
    return down(checkpoint(gated, *widened, use_reentrant=False, preserve_rng_state=False))


def spare_unread_positions(last_block: torch.nn.Module) -> None:
    """No attention comes after the last MLP, so it need only run where the loss will look."""
    if len(mlps := list(filter(is_gated_mlp, last_block.children()))) == 1:
        last_block.register_forward_pre_hook(_note_read_positions, with_kwargs=True)
        mlps[0].forward = partial(_where_read, mlps[0], mlps[0].forward)


def _note_read_positions(block: torch.nn.Module, _: tuple, kwargs: dict[str, Any]) -> None:
    """This runs again when a checkpointed block does."""
    for mlp in filter(is_gated_mlp, block.children()):
        vars(mlp)["documents"] = documents_in(kwargs)


def _where_read(mlp: Any, forward: Any, x: Tensor) -> Tensor:
    documents = vars(mlp).get("documents")
    read = documents.read if documents and x.shape[:2] == (1, sum(documents.lengths)) else None
    if read is None or not 0 < len(read) < 0.9 * x.shape[1]:
        return forward(x)
    output = forward(x.index_select(1, read))
    return output.new_zeros(*x.shape[:2], output.shape[2]).index_add_(1, read, output)

"""Run recurrent and convolution layers once per document, since they take no notice of position ids."""

from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map

from surefit.architectures.parts import blocks_of, recurrent_layers
from surefit.kernels.attention import Documents, documents_in


def separate_documents(model: Any) -> None:
    for block in blocks_of(model):
        if layers := recurrent_layers(block):
            block.forward = partial(_run_block, block, layers, block.forward)


def _run_block(block: Any, layers: list[Any], forward: Any, *arguments: Any, **kwargs: Any) -> Any:
    # transformers checkpoints a block through this private function. It is wrapped so that a recomputation
    # gets the documents of its own batch.
    checkpoint = getattr(block, "_gradient_checkpointing_func", None)
    if checkpoint and getattr(checkpoint, "func", None) is not _checkpoint_with_documents:
        block._gradient_checkpointing_func = partial(_checkpoint_with_documents, layers, checkpoint)
    return _tell_documents(layers, forward, *arguments, **kwargs)


def _checkpoint_with_documents(layers: list[Any], checkpoint: Any, call: partial, *arguments: Any) -> Any:
    """Checkpoint a block with its documents: by the time it is recomputed, another batch may have run."""
    return checkpoint(partial(_tell_documents, layers, call.func, *call.args, **call.keywords), *arguments)


def _tell_documents(layers: list[Any], forward: Any, *arguments: Any, **kwargs: Any) -> Any:
    """Set the documents on each recurrent layer, since few blocks pass their arguments down, and run."""
    for layer in layers:
        layer.documents = documents_in(kwargs)
        # No public hook can run a layer several times, so its `forward` is replaced. That is checked on every
        # call, since transformers puts the class's own `forward` back when it swaps kernels.
        if getattr(layer.forward, "func", None) is not _per_document:
            layer.forward = partial(_per_document, layer, layer.forward)
    return forward(*arguments, **kwargs)


@torch.compiler.disable
def _per_document(layer: Any, forward: Any, *arguments: Any, **kwargs: Any) -> Any:
    documents: Documents | None = layer.documents
    if documents is None:  # an ordinary call, from outside the padding-free path
        return forward(*arguments, **kwargs)
    tokens = sum(documents.lengths)

    def pieces(value: Any) -> _Pieces:
        if isinstance(value, Documents):
            return _Pieces(
                Documents([length], value.offsets[i : i + 2] - value.offsets[i])
                for i, length in enumerate(value.lengths)
            )
        if isinstance(value, torch.Tensor) and value.shape[:2] == (1, tokens):
            return _Pieces(value.split(documents.lengths, 1))
        is_empty_mask = isinstance(value, torch.Tensor) and not value.numel()
        return _Pieces([None if is_empty_mask else value] * len(documents.lengths))

    split = tree_map(pieces, (arguments, kwargs))
    calls = [tree_map(lambda each, i=i: each[i], split) for i in range(len(documents.lengths))]
    # The documents share one 16-bit copy of each weight.
    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(True)
    try:
        outputs = [forward(*own_arguments, **own_kwargs) for own_arguments, own_kwargs in calls]
    finally:
        torch.set_autocast_cache_enabled(was_caching)
        torch.clear_autocast_cache()
    if isinstance(outputs[0], torch.Tensor):
        return torch.cat(outputs, 1)
    return torch.cat([output[0] for output in outputs], 1), *outputs[0][1:]


class _Pieces(tuple):
    """An argument's value for each document. `tree_map` does not look inside a class of our own."""

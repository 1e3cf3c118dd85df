"""Train some rows of a frozen embedding and head. They are saved as peft's `trainable_token_indices`.

peft's own layer copies the whole table in each forward pass, and forms the gradient of all of it.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from surefit.architectures.parts import path_of
from surefit.base.errors import UserError

ROWS = "trained_rows"
PEFT_NAMES = {ROWS: "token_adapter.trainable_tokens_delta", "weight": "token_adapter.base_layer.weight"}


def add(model: PreTrainedModel, indices: Any, stored: dict[str, Tensor]) -> dict[str, list[int]]:
    """`indices` are peft's: a list for the embedding, or one by layer. Returns them by the layers' paths."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    named = indices if isinstance(indices, dict) else {path_of(model, embedding): indices}
    by_path = {}
    for layer, hook in ((embedding, _with_new_vectors), (head, with_new_logits)):
        path = path_of(model, layer)
        ids = next((list(ids) for name, ids in named.items() if path.endswith(name)), [])
        if layer is head and head.weight is embedding.weight:
            if ids and ids != getattr(embedding, "row_ids", None):
                raise UserError("the adapter trains other rows of the head than of the embedding", "merge it")
            ids, owner = getattr(embedding, "row_ids", []), embedding
        elif ids and not layer.weight.requires_grad:
            by_path[path], owner = ids, layer
            values = stored.get(f"{path}.{ROWS}", layer.weight.detach()[ids])
            layer.register_parameter(ROWS, torch.nn.Parameter(values.to(layer.weight.device).float().clone()))
        else:
            continue
        if ids:
            vars(layer).update(row_ids=ids, rows_owner=owner)  # not as a submodule
            layer.register_forward_hook(hook)
    return by_path


def _with_new_vectors(layer: Any, inputs: tuple[Tensor], vectors: Tensor) -> Tensor:
    places = inputs[0].new_full([len(layer.weight)], -1)
    places[layer.row_ids] = torch.arange(len(layer.row_ids), device=places.device)
    own, small = places[inputs[0]], copy.copy(layer)  # its class may scale the vectors, as Gemma's does
    small._parameters, small.padding_idx = {"weight": layer.trained_rows}, None
    new = type(layer).forward(small, own.clamp(min=0)).to(vectors.dtype)
    return torch.where(own[..., None] < 0, vectors, new)


def with_new_logits(head: Any, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
    if not (ids := getattr(head, "row_ids", None)):
        return logits
    with torch.autocast(logits.device.type, enabled=False):
        rows, bias = head.rows_owner.trained_rows, None if head.bias is None else head.bias[ids].float()
        new = F.linear(inputs[0].float(), rows.float(), bias).to(logits.dtype)
    return logits.index_copy(-1, torch.tensor(ids, device=logits.device), new)


def by_table(model: torch.nn.Module) -> dict[str, tuple[str, list[int]]]:
    """For each weight that has trained rows, their name and their ids."""
    owners = ((path, layer) for path, layer in model.named_modules() if ROWS in layer._parameters)
    return {f"{path}.weight": (f"{path}.{ROWS}", vars(layer)["row_ids"]) for path, layer in owners}


def name_in_peft(model: torch.nn.Module, name: str) -> str:
    path, _, own = name.rpartition(".")
    is_wrapped = own in PEFT_NAMES and hasattr(model.get_submodule(path), "row_ids")
    return f"{path}.{PEFT_NAMES[own]}" if is_wrapped else name


def name_from_peft(name: str) -> str:
    for ours, saved in PEFT_NAMES.items():
        name = name.replace(saved, ours)
    return name

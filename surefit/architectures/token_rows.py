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
    """Make some rows of the embedding and the head trainable, and return their ids by each layer's path.

    `indices` are in peft's form: one list for the embedding, or a list for each layer's name.
    """
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    named = indices if isinstance(indices, dict) else {path_of(model, embedding): indices}
    by_path = {}
    for layer, hook in ((embedding, _with_new_vectors), (head, with_new_logits)):
        path = path_of(model, layer)
        ids = next((list(ids) for name, ids in named.items() if path.endswith(name)), [])
        if layer is head and head.weight is embedding.weight:
            if ids and ids != getattr(embedding, "row_ids", None):
                raise UserError("the adapter trains other rows of the head than of the embedding", "merge it")
            ids = getattr(embedding, "row_ids", [])
            owner = embedding
        elif ids and not layer.weight.requires_grad:
            by_path[path] = ids
            owner = layer
            values = stored.get(f"{path}.{ROWS}", layer.weight.detach()[ids])
            layer.register_parameter(ROWS, torch.nn.Parameter(values.to(layer.weight.device).float().clone()))
        else:
            continue
        if ids:
            vars(layer).update(
                row_ids=ids, rows_owner=owner
            )  # setattr would register the owner as a submodule
            layer.register_forward_hook(hook)
    return by_path


def _with_new_vectors(layer: Any, inputs: tuple[Tensor], vectors: Tensor) -> Tensor:
    """The embedding's forward hook, which puts in the trained vector of each token that has one."""
    row_of_id = inputs[0].new_full([len(layer.weight)], -1)  # -1 for a token with no trained row
    row_of_id[layer.row_ids] = torch.arange(len(layer.row_ids), device=row_of_id.device)
    rows = row_of_id[inputs[0]]
    # A copy of the layer looks the rows up, since its class may scale the vectors, as Gemma's does.
    small = copy.copy(layer)
    small._parameters = {"weight": layer.trained_rows}
    small.padding_idx = None
    new = type(layer).forward(small, rows.clamp(min=0)).to(vectors.dtype)
    return torch.where(rows[..., None] < 0, vectors, new)


def with_new_logits(head: Any, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
    """The head's forward hook, which computes the trained tokens' logits again from their trained rows."""
    ids = getattr(head, "row_ids", None)
    if not ids:
        return logits
    with torch.autocast(logits.device.type, enabled=False):
        rows = head.rows_owner.trained_rows
        bias = None if head.bias is None else head.bias[ids].float()
        new = F.linear(inputs[0].float(), rows.float(), bias).to(logits.dtype)
    return logits.index_copy(-1, torch.tensor(ids, device=logits.device), new)


def by_table(model: torch.nn.Module) -> dict[str, tuple[str, list[int]]]:
    """For each weight that has trained rows: the name of the parameter that holds them, and their ids."""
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

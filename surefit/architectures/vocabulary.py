"""Fit a model to a tokenizer that extends its own, by adding embedding rows for the new tokens."""

from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from surefit.architectures.parts import path_of
from surefit.architectures.weights import Source

Spellings = dict[int, list[int]]  # for each new id, the old ids that its text used to be


def moved_ids(own: PreTrainedTokenizerBase, given: PreTrainedTokenizerBase) -> list[tuple[int, str, str]]:
    """The ids that now mean another token, each with its old and its new token.

    A tokenizer that only extends the model's own has none. It may rename reserved tokens.
    """
    given_tokens = {i: token for token, i in given.get_vocab().items()}
    reserved = set(own.added_tokens_decoder)
    moved = []
    for old_token, i in own.get_vocab().items():
        new_token = given_tokens.get(i, old_token)
        if i not in reserved and new_token != old_token:
            moved.append((i, old_token, new_token))
    return sorted(moved)


def new_tokens(own: PreTrainedTokenizerBase, given: PreTrainedTokenizerBase, rows: int) -> Spellings:
    """The spelling of each token that the model has never seen, even if the model has a spare row for it."""
    known = {i for i in own.get_vocab().values() if i < rows}
    added = given.added_tokens_decoder
    return {
        i: [piece for piece in _spelling(own, token, is_plain_text=i in added) if piece in known]
        for token, i in given.get_vocab().items()
        if i not in known
    }


def _spelling(own: Any, token: str, is_plain_text: bool) -> list[int]:
    """Split a new token into the old tokenizer's ids.

    Only the merges are applied, since a byte-level token may hold part of a letter, and so is not text.
    """
    backend = getattr(own, "backend_tokenizer", None)
    if not backend:
        return own.encode(token, add_special_tokens=False)
    words = [token]
    if is_plain_text and backend.pre_tokenizer:
        words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(token)]
    return [piece.id for word in words for piece in backend.model.tokenize(word)]


def tables_of(model: PreTrainedModel) -> list[str]:
    """The names of the weights that have a row for each token."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return [f"{path_of(model, layer)}.{name}" for layer in layers for name, _ in layer.named_parameters()]


def grown(
    model: PreTrainedModel, name: str, table: torch.Tensor, spellings: Spellings, rows: int
) -> torch.Tensor:
    """The weight `table`, grown to `rows` rows.

    In the embedding, a new token gets the mean of its old pieces' rows. In the head, it gets its first
    piece's row, so that it is predicted where that piece was.
    """
    head = model.get_output_embeddings()
    is_of_head = name.startswith(f"{path_of(model, head)}.")
    if is_of_head and (name.endswith("bias") or head.weight is not model.get_input_embeddings().weight):
        spellings = {token: pieces[:1] for token, pieces in spellings.items()}
    mean = table.mean(0, dtype=torch.float32)
    result = torch.cat([table, mean.to(table.dtype).expand(rows - len(table), *mean.shape)])
    for token, pieces in spellings.items():
        result[token] = table[pieces].float().mean(0) if pieces else mean
    return result


def resized(source: Source, model: PreTrainedModel, spellings: Spellings) -> Source:
    """Grow the weights of `source`, which have the old vocabulary, to the new vocabulary of `model`."""
    tables = tables_of(model)
    rows = model.config.get_text_config().vocab_size

    def read(name: str) -> torch.Tensor:
        if name in tables:
            return grown(model, name, source(name), spellings, rows)
        return source(name)

    return read


@torch.no_grad()
def resize(model: PreTrainedModel, spellings: Spellings, rows: int) -> None:
    values = {
        name: grown(model, name, model.get_parameter(name), spellings, rows) for name in tables_of(model)
    }
    model.resize_token_embeddings(rows, mean_resizing=False)
    for name, table in values.items():
        model.get_parameter(name).copy_(table)

"""From a micro-batch to its loss, on the fast path or the plain one."""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from surefit.architectures import routers
from surefit.architectures.parts import decoder_of, is_compiled, is_seq2seq, unwrapped
from surefit.base.errors import UserError
from surefit.data import prefixes
from surefit.data.batches import MicroBatch
from surefit.data.schema import IGNORED
from surefit.kernels import padded
from surefit.kernels.attention import Documents, as_mask, offsets_of
from surefit.kernels.loss import (
    BARE,
    Formula,
    LogitTransform,
    cross_entropy,
    head_loss,
    head_losses,
    is_plain,
)

LEAST_SAVED = 0.05  # of a batch's tokens; sharing fewer would cost as much in attention as it saves


@dataclass(frozen=True)
class Batch:
    micro: MicroBatch
    input_ids: torch.Tensor  # [1, tokens]
    position_ids: torch.Tensor
    predictors: torch.Tensor  # the positions that are followed by a target
    targets: torch.Tensor
    documents: Documents
    step_targets: int
    columns: dict[str, torch.Tensor] = field(default_factory=dict)  # by --keep_column, for each target
    side_losses: dict[str, torch.Tensor] = field(default_factory=dict)  # a router's share, once it has run


def _on_host(micro: MicroBatch, device: torch.device) -> tuple[MicroBatch, list[torch.Tensor]]:
    # A rank with no data still takes part in every collective, so it runs on two tokens that teach nothing.
    micro = micro if len(micro.input_ids) > 1 else micro.with_filler([2])
    learned = np.flatnonzero(micro.labels != IGNORED)  # found here: on the device it would force a wait
    arrays = (micro.input_ids[None], micro.position_ids[None], learned - 1, micro.labels[learned])
    columns = [values[learned] for values in micro.columns.values()]
    tensors = [offsets_of(micro.lengths), *map(torch.from_numpy, [*arrays, *columns])]
    if device.type == "cuda":
        with torch.cuda.device(device):  # a new thread starts out on GPU 0
            tensors = [tensor.pin_memory() for tensor in tensors]
    return micro, tensors


def _moved(micro: MicroBatch, tensors: list[torch.Tensor], device: torch.device) -> Batch:
    # MPS keeps a buffer for every size that it has seen, and no two batches have the same length.
    if device.type == "mps" and torch.mps.driver_allocated_memory() > torch.mps.recommended_max_memory() / 2:
        torch.mps.empty_cache()
    moved = (without_waiting(tensor, device) for tensor in tensors)
    offsets, ids, positions, predictors, targets, *numbers = moved
    documents, columns = Documents(micro.lengths, offsets), dict(zip(micro.columns, numbers, strict=True))
    return Batch(micro, ids, positions, predictors, targets, documents, micro.step_targets, columns)


def to_device(micro: MicroBatch, device: torch.device) -> Batch:
    return _moved(*_on_host(micro, device), device)


def prefetch(micro_batches: Iterable[MicroBatch], device: torch.device) -> Iterator[Batch]:
    """Read and pin the next micro-batch in the background while this one is computed."""
    prepared = (_on_host(micro, device) for micro in micro_batches)
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(lambda: next(prepared, None))
        while ready := coming.result():
            coming = pool.submit(lambda: next(prepared, None))
            yield _moved(*ready, device)


def sharing_prompts(model: PreTrainedModel, batch: Batch) -> Batch:
    """The same batch in a shorter row, where a prefix that documents share stands once.

    The losses stay the same. Under dropout, the documents also share their prefix's masks.
    """
    if batch.documents.whole or not can_share(model) or routers.asks_for_loss(unwrapped(model).config):
        return batch
    row = prefixes.shared_row([ids for ids, _ in batch.micro.documents()])
    saved = 1 - len(row.kept) / len(row.places)
    # A compiled model always shares, since a batch that did not would need a second graph.
    if saved < LEAST_SAVED and not is_compiled(model):
        return batch

    def moved(values: np.ndarray | torch.Tensor) -> torch.Tensor:
        return without_waiting(torch.as_tensor(values), batch.targets.device)

    kept, whole = moved(row.kept), Documents(row.whole_lengths, moved(offsets_of(row.whole_lengths)))
    return replace(
        batch,
        input_ids=batch.input_ids[:, kept],
        position_ids=batch.position_ids[:, kept],
        predictors=moved(row.places)[batch.predictors],
        documents=Documents(
            row.own_lengths, moved(offsets_of(row.own_lengths)), whole, moved(row.whole_places)
        ),
    )


def without_waiting(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to a CUDA card without waiting for its queued work. On MPS that is unsafe, so the copy waits."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def can_share(model: PreTrainedModel) -> bool:
    """Whether its tokens meet only in our attention, so that their keys and values can be used again."""
    return getattr(unwrapped(model), "can_share", False)


def shares_prefixes(model: PreTrainedModel) -> bool:
    """Whether the model can share prefixes, and the script has called `speedups.share_prefixes`."""
    return can_share(model) and getattr(unwrapped(model), "shares_prefixes", False)


def is_fast(model: PreTrainedModel) -> bool:
    """Whether `fast_path.prepare` has set it up for packed documents."""
    return hasattr(unwrapped(model), "logit_transform")


def logit_transform_of(model: PreTrainedModel) -> LogitTransform:
    return getattr(unwrapped(model), "logit_transform", BARE)


def run_decoder(decoder: Any, positions: torch.Tensor, documents: Documents, **inputs: torch.Tensor) -> Any:
    """On one row of packed documents. `inputs` are its `input_ids`, or its `inputs_embeds`."""
    mask = as_mask(documents)
    return decoder(
        **inputs, position_ids=positions, attention_mask=mask, documents=documents, use_cache=False
    )


def _decoded(model: PreTrainedModel, batch: Batch, inputs_embeds: torch.Tensor | None = None) -> Any:
    inputs = {"input_ids": batch.input_ids} if inputs_embeds is None else {"inputs_embeds": inputs_embeds}
    return run_decoder(decoder_of(unwrapped(model)), batch.position_ids, batch.documents, **inputs)


def hidden_states(
    model: PreTrainedModel, batch: Batch, inputs_embeds: torch.Tensor | None = None
) -> torch.Tensor:
    _require_fast_path(model, "hidden_states")
    return _decoded(model, batch, inputs_embeds)[0]


def _require_fast_path(model: PreTrainedModel, name: str) -> None:
    if not is_fast(model):  # its documents would see each other, or its logits would lack their last step
        message = f"forward.{name} is only for decoders on the fast path, and this model is none"
        raise UserError(message, "use forward.token_losses, which takes any model")


def summed_loss(model: PreTrainedModel, batch: Batch) -> torch.Tensor:
    """The cross-entropy of all targets. It forms its gradient at once, and so is the fastest loss.

    A router's loss adds to the gradient, and not to the value: that goes to `batch.side_losses`.
    """
    if is_seq2seq(unwrapped(model).config):
        return padded.summed_loss(model, batch.micro, batch.input_ids.device)
    if not is_fast(model):
        return _plain_loss(model, batch)
    if shares_prefixes(model):
        batch = sharing_prompts(model, batch)
    outputs = _decoded(model, batch)
    loss = loss_of_hidden(model, outputs[0], batch)
    return _with_router_loss(loss, _router_losses(model, outputs, batch), batch)


def loss_of_hidden(model: PreTrainedModel, hidden: torch.Tensor, batch: Batch) -> torch.Tensor:
    _require_fast_path(model, "loss_of_hidden")
    head, hidden = model.get_output_embeddings(), hidden.squeeze(0).index_select(0, batch.predictors)
    if is_plain(head):
        return head_loss(hidden, head, batch.targets, logit_transform_of(model))
    return head_losses([hidden], [head], batch.targets, cross_entropy, [logit_transform_of(model)]).sum()


def token_losses(
    model: PreTrainedModel,
    batch: Batch,
    formula: Formula = cross_entropy,
    *others: PreTrainedModel,
    with_router_loss: bool = True,
) -> torch.Tensor:
    """`formula(logits, targets, *logits of the other models)` for each of `batch.targets`."""
    models = (model, *others)
    if is_seq2seq(unwrapped(model).config):
        own, *theirs = (padded.logits(each, batch.micro, batch.targets.device) for each in models)
        with torch.autocast(own.device.type, enabled=False):
            return formula(own, batch.targets, *theirs)
    if not all(map(is_fast, models)):
        losses, of_routers = _plain_token_losses(models, batch, formula)
        return _with_router_loss(losses, of_routers, batch) if with_router_loss else losses
    if shares_prefixes(model) and all(map(can_share, others)):
        batch = sharing_prompts(model, batch)
    outputs = [_decoded(each, batch) for each in models]
    hidden = [output[0][0, batch.predictors] for output in outputs]
    heads = [each.get_output_embeddings() for each in models]
    losses = head_losses(hidden, heads, batch.targets, formula, [logit_transform_of(each) for each in models])
    if not with_router_loss:
        return losses
    return _with_router_loss(losses, _router_losses(model, outputs[0], batch), batch)


def document_logps(model: PreTrainedModel, batch: Batch) -> torch.Tensor:
    """For each document that has targets, in order: the sum of their log-probabilities."""
    counts = [count for count in target_counts(batch) if count]
    logps = -token_losses(model, batch, with_router_loss=False)
    # Not index_add, which rounds a long answer's sum far more, and on a GPU adds in no fixed order.
    return torch.stack([part.sum() for part in logps.split(counts)]) if counts else logps


def target_counts(batch: Batch) -> list[int]:
    return [int((labels != IGNORED).sum()) for _, labels in batch.micro.documents()]


def _router_losses(model: PreTrainedModel, outputs: Any, batch: Batch) -> list[torch.Tensor]:
    """Each document's own, so that how a step is split does not matter."""
    if not routers.asks_for_loss(model.config):
        return []
    by_layer = (logits.flatten(0, -2).split(batch.micro.lengths) for logits in outputs.router_logits)
    return [routers.balancing_loss(unwrapped(model), logits) for logits in zip(*by_layer, strict=True)]


def _with_router_loss(losses: torch.Tensor, by_document: list[torch.Tensor], batch: Batch) -> torch.Tensor:
    """Add each document's router loss to its targets' gradient, without changing the returned value."""
    if not by_document:
        return losses
    counts = target_counts(batch)
    by_target = torch.cat([loss.float().expand(n) for loss, n in zip(by_document, counts, strict=True)])
    batch.side_losses["router_loss"] = by_target.detach().sum() / max(1, batch.step_targets)
    gradient_only = by_target - by_target.detach()
    if losses.ndim < 2:
        return losses + (gradient_only if losses.ndim else gradient_only.sum())
    columns = math.prod(losses.shape[1:])  # a formula may give several terms, and only the first gets it
    return losses + F.pad(gradient_only[:, None], (0, columns - 1)).view(losses.shape)


def _plain_token_losses(
    models: Sequence[PreTrainedModel], batch: Batch, formula: Formula
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    losses, router_losses = [], []
    documents = batch.input_ids.split(batch.micro.lengths, 1)
    for ids, (_, labels) in zip(documents, batch.micro.documents(), strict=True):
        learned = np.flatnonzero(labels != IGNORED)
        predictors, targets = (torch.from_numpy(x).to(ids.device) for x in (learned - 1, labels[learned]))
        outputs = [model(input_ids=ids, use_cache=False) for model in models]
        own, *others = (output.logits[0, predictors].float() for output in outputs)
        with torch.autocast(ids.device.type, enabled=False):
            losses.append(formula(own, targets, *others))
        if (router_loss := routers.loss_in(outputs[0], models[0].config)) is not None:
            router_losses.append(router_loss)
    return torch.cat(losses), router_losses


def _plain_loss(model: PreTrainedModel, batch: Batch) -> torch.Tensor:
    """Each document alone through the model's own forward, with whatever it does to its logits and loss."""
    losses, router_losses = [], []
    documents = batch.input_ids.split(batch.micro.lengths, 1)
    for ids, (_, labels) in zip(documents, batch.micro.documents(), strict=True):
        if targets := int((labels != IGNORED).sum()):
            on_device = torch.from_numpy(labels)[None].to(ids.device, non_blocking=ids.is_cuda)
            output = model(input_ids=ids, labels=on_device, use_cache=False)
            loss = output.loss.float()
        else:  # the mean of no targets is not a number
            output = model(input_ids=ids, use_cache=False)
            loss = output.logits[0, 0, 0].float()
        if (router_loss := routers.loss_in(output, model.config)) is not None:
            router_losses.append(router_loss)
            loss = loss - router_loss
        losses.append(loss * targets)
    return _with_router_loss(torch.stack(losses).sum(), router_losses, batch)


def next_logits(model: PreTrainedModel, batch: Batch) -> torch.Tensor:
    """For `MicroBatch.of_prompt`: the logits of the token after the prompt."""
    if is_seq2seq(unwrapped(model).config):  # the prompt is the source
        return padded.logits(model, batch.micro, batch.input_ids.device)[0]
    if not is_fast(model):
        return model(input_ids=batch.input_ids[:, :-1], use_cache=False).logits[0, -1]
    hidden, head = hidden_states(model, batch)[0, batch.predictors].float(), model.get_output_embeddings()
    finish = logit_transform_of(model)
    if not is_plain(head):
        return finish(head(hidden.to(head.weight.dtype))[0])
    with torch.autocast(hidden.device.type, enabled=False):  # 16 bits may not tell large logits apart
        if head.weight.dtype == torch.float32:
            return finish(head(hidden)[0])
        return finish(head.weight.float() @ hidden[0] + (0 if head.bias is None else head.bias))

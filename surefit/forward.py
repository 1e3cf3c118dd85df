"""From a micro-batch to its loss, on the fast path or the plain one."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch
from transformers import PreTrainedModel

from surefit.architectures.families import why_plain
from surefit.architectures.wrappers import unwrapped
from surefit.data.batches import MicroBatch
from surefit.data.schema import IGNORED
from surefit.kernels.attention import Documents, offsets_of
from surefit.kernels.loss import head_loss
from surefit.kernels.token_loss import Formula, cross_entropy, head_losses, is_plain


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
    moved = (tensor.to(device, non_blocking=tensor.is_pinned()) for tensor in tensors)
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


def hidden_states(
    model: PreTrainedModel, batch: Batch, inputs_embeds: torch.Tensor | None = None
) -> torch.Tensor:
    inputs = {"input_ids": batch.input_ids} if inputs_embeds is None else {"inputs_embeds": inputs_embeds}
    # transformers takes a mask of four dimensions as ready, and so builds none of tokens × tokens.
    unused_mask = batch.input_ids.new_empty(1, 1, 0, 0)
    outputs = unwrapped(model).base_model(
        **inputs,
        position_ids=batch.position_ids,
        attention_mask=unused_mask,
        documents=batch.documents,
        use_cache=False,
    )
    return outputs[0]


def summed_loss(model: PreTrainedModel, batch: Batch) -> torch.Tensor:
    """The cross-entropy of all targets. It forms its gradient at once, and so is the fastest loss."""
    if why_plain(model.config):
        return _plain_loss(model, batch)
    if not is_plain(model.get_output_embeddings()):
        return token_losses(model, batch).sum()
    hidden = hidden_states(model, batch)[0, batch.predictors]
    return head_loss(hidden, model.get_output_embeddings(), batch.targets)


def token_losses(
    model: PreTrainedModel, batch: Batch, formula: Formula = cross_entropy, *others: PreTrainedModel
) -> torch.Tensor:
    """`formula(logits, targets, *logits of the other models)` for each of `batch.targets`."""
    models = (model, *others)
    if any(why_plain(each.config) for each in models):
        return _plain_token_losses(models, batch, formula)
    hidden = [hidden_states(each, batch)[0, batch.predictors] for each in models]
    return head_losses(hidden, [each.get_output_embeddings() for each in models], batch.targets, formula)


def _plain_token_losses(models: Sequence[PreTrainedModel], batch: Batch, formula: Formula) -> torch.Tensor:
    losses = []
    documents = batch.input_ids.split(batch.micro.lengths, 1)
    for ids, (_, labels) in zip(documents, batch.micro.documents(), strict=True):
        learned = np.flatnonzero(labels != IGNORED)
        predictors, targets = (torch.from_numpy(x).to(ids.device) for x in (learned - 1, labels[learned]))
        outputs = (model(input_ids=ids, use_cache=False) for model in models)
        own, *others = (output.logits[0, predictors].float() for output in outputs)
        with torch.autocast(ids.device.type, enabled=False):
            losses.append(formula(own, targets, *others))
    return torch.cat(losses)


def _plain_loss(model: PreTrainedModel, batch: Batch) -> torch.Tensor:
    """Each document alone through the model's own forward, with whatever it does to its logits and loss."""
    losses = []
    for ids, (_, labels) in zip(
        batch.input_ids.split(batch.micro.lengths, 1), batch.micro.documents(), strict=True
    ):
        if targets := int((labels != IGNORED).sum()):
            on_device = torch.from_numpy(labels)[None].to(ids.device, non_blocking=ids.is_cuda)
            losses.append(model(input_ids=ids, labels=on_device, use_cache=False).loss.float() * targets)
        else:  # the mean of no targets is not a number
            losses.append(model(input_ids=ids, use_cache=False).logits[0, 0, 0].float() * 0)
    return torch.stack(losses).sum()


def next_logits(model: PreTrainedModel, batch: Batch) -> torch.Tensor:
    """For `MicroBatch.of_prompt`: the logits of the token after the prompt."""
    if why_plain(model.config):
        return model(input_ids=batch.input_ids[:, :-1], use_cache=False).logits[0, -1]
    hidden, head = hidden_states(model, batch)[0, batch.predictors].float(), model.get_output_embeddings()
    if not is_plain(head):
        return head(hidden.to(head.weight.dtype))[0]
    with torch.autocast(hidden.device.type, enabled=False):  # 16 bits may not tell large logits apart
        if head.weight.dtype == torch.float32:
            return head(hidden)[0]
        return head.weight.float() @ hidden[0] + (0 if head.bias is None else head.bias)

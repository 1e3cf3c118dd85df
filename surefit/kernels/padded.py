"""An encoder-decoder's loss. Its documents go through the model as padded rows."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from surefit.architectures.parts import decoder_start
from surefit.data.batches import MicroBatch
from surefit.data.schema import IGNORED
from surefit.data.seq2seq import sides
from surefit.kernels.loss import head_loss, is_plain

_ENDS_WITH_ITS_HEAD = ("t5", "mt5", "bart", "mbart", "marian")  # others may scale or cap their logits


def has_chunked_loss(model: Any) -> bool:
    return model.config.model_type in _ENDS_WITH_ITS_HEAD and is_plain(model.get_output_embeddings())


def lay_out_position_bias(model: Any) -> None:
    """Make T5's position bias contiguous along the keys, as a GPU's fused attention requires.

    Otherwise torch falls back to plain attention, which keeps all its scores for the backward pass.
    """

    def with_heads_first(_layer: Any, _inputs: Any, bias: torch.Tensor) -> torch.Tensor:
        return bias.movedim(-1, 0).contiguous().movedim(0, -1)

    for name, layer in model.named_modules():
        if name.endswith(".relative_attention_bias"):
            layer.register_forward_hook(with_heads_first)


def summed_loss(model: Any, micro: MicroBatch, device: torch.device) -> torch.Tensor:
    head = model.get_output_embeddings()
    expected = torch.from_numpy(micro.labels[micro.labels != IGNORED]).to(device)
    if not has_chunked_loss(model):
        return F.cross_entropy(logits(model, micro, device), expected, reduction="sum")
    hidden, _ = _run(model, micro, device, applies_head=False)
    bias = getattr(model, "final_logits_bias", [None])[0]  # BART's
    return head_loss(hidden, SimpleNamespace(weight=head.weight, bias=bias), expected)


def logits(model: Any, micro: MicroBatch, device: torch.device) -> torch.Tensor:
    """[targets, vocabulary], in float32."""
    return _run(model, micro, device, applies_head=True)[1].float()


def _run(
    model: Any, micro: MicroBatch, device: torch.device, applies_head: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The hidden states that predict the targets, and their logits if the head is applied."""

    def padded(rows: Any, filler: int) -> torch.Tensor:
        tensors = [torch.from_numpy(row).long() for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=filler).to(device)

    sources, targets, labels = zip(*(sides(*document) for document in micro.documents()), strict=True)
    decoder_inputs = [np.append(decoder_start(model.config, target), target[:-1]) for target in targets]
    width = max(map(len, decoder_inputs))
    # The positions that have a label, once the padded rows are flattened.
    learned = np.concatenate([at * width + np.flatnonzero(own != IGNORED) for at, own in enumerate(labels)])
    places = torch.from_numpy(learned).to(device)
    pad = model.config.pad_token_id or 0
    head = model.get_output_embeddings()
    hidden: list[torch.Tensor] = []

    def before_the_head(_: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        """Keep the targets' hidden states. The head gets those, or none if `head_loss` is to apply it."""
        hidden.append(inputs[0].flatten(0, 1)[places])
        return hidden[0][None] if applies_head else hidden[0][None, :0]

    # Padding follows a row's tokens, and so the causal decoder needs no mask.
    with head.register_forward_pre_hook(before_the_head):
        of_targets = model(
            input_ids=padded(sources, pad),
            attention_mask=padded(map(np.ones_like, sources), 0),
            decoder_input_ids=padded(decoder_inputs, pad),
            use_cache=False,
        ).logits[0]
    return hidden[0], of_targets

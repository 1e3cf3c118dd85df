"""Causal attention within each document of a flat batch, with no mask and no padding."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from surefit.architectures import compat
from surefit.architectures.families import head_size, key_value_heads
from surefit.base import console
from surefit.base.errors import first_line

LOOP, VARLEN = "surefit_loop", "surefit_varlen"
DESCRIPTIONS = {LOOP: "attention per document", VARLEN: "variable-length attention"}
VARLEN_TOLERANCE = 0.02  # bfloat16 rounding gives under 0.01; a leak between documents gives over 0.1


@dataclass  # not frozen: torch 2.11 would read its fields, and compile again for each number of documents
class Documents:
    lengths: list[int]  # on the host, so that reading them never waits for the device
    offsets: torch.Tensor  # int32, on the device: 0 and the end of each document


def offsets_of(lengths: list[int]) -> torch.Tensor:
    return torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32)


def _ungrouped(shared: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """Keys or values with a head for each head of the query."""
    repeats = query.shape[1] // shared.shape[1]
    return shared.repeat_interleave(repeats, 1) if repeats > 1 else shared


# Both take [1, heads, tokens, size] and give [1, tokens, heads, size]. They stay out of compiled graphs,
# which then depend on the number of tokens alone and not on how it divides into documents.
@torch.compiler.disable
def per_document(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    if "documents" not in kwargs:  # a plain call of the model, or `generate`, with any padding and cache
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    if query.is_cuda:  # only the flash kernel takes grouped heads
        key, value = _ungrouped(key, query), _ungrouped(value, query)
    settings = {"dropout_p": kwargs.get("dropout", 0.0), "scale": kwargs.get("scaling"), "is_causal": True}
    outputs = []
    for q, k, v in zip(*(x.split(kwargs["documents"].lengths, 2) for x in (query, key, value)), strict=True):
        if v.dtype == torch.float32:
            # Softmax ignores what all keys share, but it costs digits: pythia's scores reach 170,000 by it.
            k = k - k[:, :, :1].detach()
        output = F.scaled_dot_product_attention(q, k, v, enable_gqa=k.shape[1] != q.shape[1], **settings)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1), None


@torch.compiler.disable
def variable_length(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    if kwargs.get("dropout") or "documents" not in kwargs:  # the kernel has no dropout
        return per_document(module, query, key, value, mask, **kwargs)
    offsets, longest = kwargs["documents"].offsets, max(kwargs["documents"].lengths)
    settings: dict[str, Any] = {"scale": kwargs.get("scaling"), "window_size": (-1, 0)}
    if compat.takes_grouped_heads(varlen_attn):
        settings["enable_gqa"] = key.shape[1] != query.shape[1]
    else:
        key, value = _ungrouped(key, query), _ungrouped(value, query)
    # Under autocast, the rotary embedding leaves queries and keys in float32.
    q, k, v = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    output: Any = varlen_attn(q, k, v, offsets, offsets, longest, longest, **settings)
    return output.unsqueeze(0), None


AttentionInterface.register(LOOP, per_document)
AttentionInterface.register(VARLEN, variable_length)
AttentionMaskInterface.register(LOOP, sdpa_mask)
AttentionMaskInterface.register(VARLEN, sdpa_mask)


def choose_kernel(
    model: PreTrainedModel, device: torch.device, dtype: torch.dtype, lengths: list[int]
) -> str:
    if device.type != "cuda" or dtype == torch.float32:
        return LOOP
    return checked_kernel(model.config, device, dtype, lengths)


def checked_kernel(
    config: PreTrainedConfig, device: torch.device, dtype: torch.dtype, lengths: list[int]
) -> str:
    """The GPU kernel, if its output and gradients match the loop's for these documents and heads."""
    try:
        error = varlen_error(config, device, dtype, lengths)
        if error < VARLEN_TOLERANCE:
            return VARLEN
        problem = f"differs from the plain kernel by {error:.1%}"
    except (RuntimeError, TypeError, ValueError) as failure:  # its arguments change between releases
        problem = f"does not run here ({first_line(failure)})"
    console.warn(f"variable-length attention {problem}; attending per document instead")
    return LOOP


def varlen_error(
    config: PreTrainedConfig, device: torch.device, dtype: torch.dtype, lengths: list[int]
) -> float:
    """The relative difference between the two kernels' outputs and gradients, on random inputs."""
    documents = Documents(lengths, offsets_of(lengths).to(device))
    generator = torch.Generator().manual_seed(0)
    heads = (config.num_attention_heads, key_value_heads(config), key_value_heads(config))
    inputs = [torch.randn(1, count, sum(lengths), head_size(config), generator=generator) for count in heads]
    inputs = [x.to(device, dtype).requires_grad_() for x in inputs]

    def results(kernel: Any) -> torch.Tensor:
        output, _ = kernel(None, *inputs, None, documents=documents)
        gradients = torch.autograd.grad(output, inputs, output.detach())
        return torch.cat([x.flatten() for x in (output.detach(), *gradients)]).float()

    expected = results(per_document)
    return float((results(variable_length) - expected).norm() / expected.norm())

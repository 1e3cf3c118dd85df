"""Causal attention within each document of a flat batch, with no mask and no padding."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from surefit.architectures import compat
from surefit.architectures.families import head_size, key_value_heads, layer_configs
from surefit.base import console
from surefit.base.errors import first_line

LOOP, VARLEN = "surefit_loop", "surefit_varlen"
DESCRIPTIONS = {LOOP: "attention per document", VARLEN: "variable-length attention"}
VARLEN_TOLERANCE = 0.02  # bfloat16 rounding gives under 0.01; a leak between documents gives over 0.1
LARGEST_VARLEN_HEAD = 256
_KNOWN = {"dropout", "scaling", "sliding_window", "softcap", "s_aux", "position_ids", "cache_position"}


@dataclass  # not frozen: torch 2.11 would read its fields, and compile again for each number of documents
class Documents:
    lengths: list[int]  # on the host, so that reading them never waits for the device
    offsets: torch.Tensor  # int32, on the device: 0 and the end of each document


def offsets_of(lengths: list[int]) -> torch.Tensor:
    return torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32)


def as_mask(documents: Documents) -> torch.Tensor:
    """transformers takes a mask of four dimensions as ready, and so builds none of tokens × tokens.

    This one is empty. It carries the documents into models that hand no other argument down.
    """
    mask = documents.offsets.new_empty(1, 1, 0, 0)
    mask.documents = documents  # type: ignore[attr-defined]
    return mask


def documents_in(kwargs: dict[str, Any], mask: Any = None) -> Documents | None:
    """None in a plain call of the model."""
    return kwargs.get("documents") or getattr(kwargs.get("attention_mask", mask), "documents", None)


def _ungrouped(shared: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """Keys or values with a head for each head of the query."""
    repeats = query.shape[1] // shared.shape[1]
    return shared.repeat_interleave(repeats, 1) if repeats > 1 else shared


def _visible(queries: int, keys: int, window: int | None, device: torch.device) -> torch.Tensor:
    """A window counts the token itself."""
    causal = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return causal.triu(keys - queries - window + 1) if window else causal


def _needs_scores(kwargs: dict[str, Any]) -> bool:
    """No fused kernel of torch's has a soft cap or sinks."""
    return bool(kwargs.get("softcap")) or kwargs.get("s_aux") is not None


def _by_scores(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, visible: torch.Tensor, kwargs: dict[str, Any]
) -> torch.Tensor:
    scores = (q @ _ungrouped(k, q).mT).float() * (kwargs.get("scaling") or q.shape[-1] ** -0.5)
    if cap := kwargs.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    scores = scores.masked_fill(~visible, torch.finfo(scores.dtype).min)
    if (sinks := kwargs.get("s_aux")) is not None:  # one more key for each head, which has no value
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    weights = F.dropout(scores.softmax(-1)[..., : k.shape[2]], kwargs.get("dropout", 0.0))
    return weights.to(v.dtype) @ _ungrouped(v, q)


def _one_document(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, kwargs: dict[str, Any]) -> torch.Tensor:
    length, window = q.shape[2], kwargs.get("sliding_window")
    if _needs_scores(kwargs):  # which are computed again for the gradient, so that no layer keeps them
        visible = _visible(length, length, window, q.device)
        return checkpoint(_by_scores, q, k, v, visible, kwargs, use_reentrant=False)
    if v.dtype == torch.float32:
        # Softmax ignores what all keys share, but it costs digits: pythia's scores reach 170,000 by it.
        k = k - k[:, :, :1].detach()
    mask = _visible(length, length, window, q.device) if window and window < length else None
    settings = {"dropout_p": kwargs.get("dropout", 0.0), "scale": kwargs.get("scaling")}
    is_grouped = k.shape[1] != q.shape[1]
    return F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, enable_gqa=is_grouped, **settings
    )


def _plain_call(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    """Of the model itself, or of `generate`, with any padding and cache."""
    if not _needs_scores(kwargs):
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    visible = _visible(query.shape[2], key.shape[2], None, query.device) if mask is None else mask
    return _by_scores(query, key, value, visible, kwargs).transpose(1, 2).contiguous(), None


# Both take [1, heads, tokens, size] and give [1, tokens, heads, size]. They stay out of compiled graphs,
# which then depend on the number of tokens alone and not on how it divides into documents.
@torch.compiler.disable
def per_document(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any = None, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    mask = kwargs.pop("attention_mask", mask)  # some models pass it by name
    if not (documents := documents_in(kwargs, mask)):
        return _plain_call(module, query, key, value, mask, **kwargs)
    for name in sorted(kwargs.keys() - _KNOWN):
        if isinstance(kwargs[name], torch.Tensor) or type(kwargs[name]) in (int, float):
            raise NotImplementedError(f"attention is given {name}, which is unknown to it")
    if query.is_cuda:  # only the flash kernel takes grouped heads
        key, value = _ungrouped(key, query), _ungrouped(value, query)
    pieces = zip(*(x.split(documents.lengths, 2) for x in (query, key, value)), strict=True)
    return torch.cat([_one_document(q, k, v, kwargs).transpose(1, 2) for q, k, v in pieces], 1), None


@torch.compiler.disable
def variable_length(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any = None, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    fits = query.shape[-1] == value.shape[-1] <= LARGEST_VARLEN_HEAD
    documents = documents_in(kwargs, mask)
    if not documents or kwargs.get("dropout") or _needs_scores(kwargs) or not fits:
        return per_document(module, query, key, value, mask, **kwargs)
    offsets, longest = documents.offsets, max(documents.lengths)
    window = kwargs.get("sliding_window")
    earlier = window - 1 if window and window < longest else -1  # keys that a query sees; -1 is all
    settings: dict[str, Any] = {"scale": kwargs.get("scaling"), "window_size": (earlier, 0)}
    if compat.takes_grouped_heads(varlen_attn):
        settings["enable_gqa"] = key.shape[1] != query.shape[1]
    else:
        key, value = _ungrouped(key, query), _ungrouped(value, query)
    # Under autocast, rotary embeddings and norms leave their outputs in float32.
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    q, k, v = (x[0].transpose(0, 1).to(dtype) for x in (query, key, value))
    output: Any = varlen_attn(q, k, v, offsets, offsets, longest, longest, **settings)
    return output.unsqueeze(0), None


AttentionInterface.register(LOOP, per_document)
AttentionInterface.register(VARLEN, variable_length)
AttentionMaskInterface.register(LOOP, sdpa_mask)
AttentionMaskInterface.register(VARLEN, sdpa_mask)


def choose_kernel(
    model: PreTrainedModel, device: torch.device, dtype: torch.dtype, lengths: list[int]
) -> str:
    has_attention = hasattr(model.config.get_text_config(), "num_attention_heads")
    if device.type != "cuda" or dtype == torch.float32 or not has_attention:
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
    """The largest relative difference between the two kernels, over the model's kinds of attention."""
    layers = layer_configs(config.get_text_config())
    shapes = {(layer.num_attention_heads, key_value_heads(layer), head_size(layer)) for layer in layers}
    has_window = any(getattr(layer, "sliding_window", None) for layer in layers)
    # The model's own window may be longer than these documents, and a wide one would hide a slip by one.
    windows = (None, 3) if has_window else (None,)
    documents = Documents(lengths, offsets_of(lengths).to(device))
    return max(_difference(shape, window, documents, dtype) for shape in shapes for window in windows)


def _difference(
    shape: tuple[int, int, int], window: int | None, documents: Documents, dtype: torch.dtype
) -> float:
    """Of outputs and gradients, on random inputs."""
    heads, shared_heads, size = shape
    generator, tokens = torch.Generator().manual_seed(0), sum(documents.lengths)
    inputs = [
        torch.randn(1, n, tokens, size, generator=generator) for n in (heads, shared_heads, shared_heads)
    ]
    inputs = [x.to(documents.offsets.device, dtype).requires_grad_() for x in inputs]

    def results(kernel: Any) -> torch.Tensor:
        output, _ = kernel(None, *inputs, None, documents=documents, sliding_window=window)
        gradients = torch.autograd.grad(output, inputs, output.detach())
        return torch.cat([x.flatten() for x in (output.detach(), *gradients)]).float()

    expected = results(per_document)
    return float((results(variable_length) - expected).norm() / expected.norm())

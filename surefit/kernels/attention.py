"""Causal attention within each document of a flat batch, with no mask and no padding."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from surefit.architectures import compat
from surefit.architectures.families import head_size, key_value_heads, layer_configs
from surefit.base import console
from surefit.base.errors import first_line
from surefit.kernels.cached import NextTokens, Prompts
from surefit.kernels.rounding import arithmetic_of

LOOP, VARLEN = "surefit_loop", "surefit_varlen"
DESCRIPTIONS = {LOOP: "attention per document", VARLEN: "variable-length attention"}
VARLEN_TOLERANCE = 0.02  # bfloat16 rounding gives under 0.01; a leak between documents gives over 0.1
LARGEST_VARLEN_HEAD = 256
TRIAL_LENGTHS = [130, 1, 47, 257, 64]  # documents that end inside the kernels' tiles, and on their edges
FLASH_CAPABILITY = (8, 0)  # the variable-length kernel needs an A100, an RTX 30 or a later card
_KNOWN = {"dropout", "scaling", "sliding_window", "softcap", "s_aux", "position_ids", "cache_position"}


@dataclass  # not frozen: torch 2.11 would read its fields, and compile again for each number of documents
class Documents:
    lengths: list[int]  # on the host, so that reading them never waits for the device
    offsets: torch.Tensor  # int32, on the device: 0 and the end of each document
    # If documents share prefixes, the row holds only each one's own tokens, which are the queries.
    whole: "Documents | None" = None  # the documents with their prefixes, which are the keys
    places: torch.Tensor | None = None  # where each token of `whole` stands in the row
    cache: Prompts | NextTokens | None = None  # for the sampler

    def __post_init__(self) -> None:
        # A compiled graph reads these, since it would be specialised to the list.
        self.longest, self.offsets_on_host = max(self.lengths, default=0), offsets_of(self.lengths)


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
    """The queries are those of the document's last tokens: a shared prefix has only keys and values."""
    queries, keys, window = q.shape[2], k.shape[2], kwargs.get("sliding_window")
    if _needs_scores(kwargs):  # which are computed again for the gradient, so that no layer keeps them
        visible = _visible(queries, keys, window, q.device)
        return checkpoint(_by_scores, q, k, v, visible, kwargs, use_reentrant=False)
    if 0 < (prefix := keys - queries) < queries:  # blank queries for a short prefix cost less than a mask
        return _one_document(F.pad(q, (0, 0, prefix, 0)), k, v, kwargs)[:, :, prefix:]
    if v.dtype == torch.float32:
        # Softmax ignores what all keys share, but it costs digits: pythia's scores reach 170,000 by it.
        k = k - k[:, :, :1].detach()
    needs_mask = queries < keys or (window and window < keys)
    mask = _visible(queries, keys, window, q.device) if needs_mask else None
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


def _loop(
    q: Tensor, k: Tensor, v: Tensor, lengths: list[int], key_lengths: list[int], kwargs: dict[str, Any]
) -> Tensor:
    if q.is_cuda:  # only the flash kernel takes grouped heads
        k, v = _ungrouped(k, q), _ungrouped(v, q)
    pieces = zip(q.split(lengths, 2), k.split(key_lengths, 2), v.split(key_lengths, 2), strict=True)
    return torch.cat([_one_document(q, k, v, kwargs).transpose(1, 2) for q, k, v in pieces], 1)


def _loop_for(offsets: Tensor, key_offsets: Tensor, window: int, scaling: float) -> Callable[..., Tensor]:
    lengths, key_lengths = offsets.diff().tolist(), key_offsets.diff().tolist()
    kwargs = {"sliding_window": window, "scaling": scaling}
    return partial(_loop, lengths=lengths, key_lengths=key_lengths, kwargs=kwargs)


@torch.library.custom_op("surefit::attend", mutates_args=())
def _attend(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, key_offsets: Tensor, window: int, scaling: float
) -> Tensor:
    """The loop as one operator, so that a compiled graph does not depend on how its tokens divide."""
    return _loop_for(offsets, key_offsets, window, scaling)(q, k, v).contiguous()


@torch.library.custom_op("surefit::attend_backward", mutates_args=())
def _attend_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    key_offsets: Tensor,
    window: int,
    scaling: float,
) -> list[Tensor]:
    backward = torch.func.vjp(_loop_for(offsets, key_offsets, window, scaling), q, k, v)[1]
    return [gradient.contiguous() for gradient in backward(grad)]


def _keep_inputs(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


_attend.register_fake(lambda q, k, v, *_: q.new_empty(1, q.shape[2], q.shape[1], v.shape[3]))
_attend_backward.register_fake(lambda grad, q, k, v, *_: [x.new_empty(x.shape) for x in (q, k, v)])
_attend.register_autograd(
    lambda ctx, grad: (*_attend_backward(grad, *ctx.saved_tensors, *ctx.settings), None, None, None, None),
    setup_context=_keep_inputs,
)


def _in_one_type(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Under autocast, rotary embeddings and norms may leave their outputs in float32."""
    dtype = arithmetic_of(value)
    return [x.to(dtype) for x in (query, key, value)]


# Both kernels take [1, heads, tokens, size] and give [1, tokens, heads, size].
def per_document(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any = None, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    documents = documents_in(kwargs, mask) if torch.compiler.is_compiling() else None
    if documents is None or kwargs.get("dropout") or _needs_scores(kwargs):
        return _uncompiled(module, query, key, value, mask, **kwargs)
    settings = kwargs.get("sliding_window") or 0, kwargs.get("scaling") or query.shape[-1] ** -0.5
    offsets = documents.offsets_on_host, (documents.whole or documents).offsets_on_host
    return _attend(*_in_one_type(query, key, value), *offsets, *settings), None


@torch.compiler.disable
def _uncompiled(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any = None, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    mask = kwargs.pop("attention_mask", mask)  # some models pass it by name
    if not (documents := documents_in(kwargs, mask)):
        return _plain_call(module, query, key, value, mask, **kwargs)
    for name in sorted(kwargs.keys() - _KNOWN):
        if isinstance(kwargs[name], torch.Tensor) or type(kwargs[name]) in (int, float):
            raise NotImplementedError(f"attention is given {name}, which is unknown to it")
    return _loop(query, key, value, documents.lengths, (documents.whole or documents).lengths, kwargs), None


def variable_length(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any = None, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    fits = query.shape[-1] == value.shape[-1] <= LARGEST_VARLEN_HEAD
    documents = documents_in(kwargs, mask)
    if not documents or kwargs.get("dropout") or _needs_scores(kwargs) or not fits:
        return per_document(module, query, key, value, mask, **kwargs)
    keys, window = documents.whole or documents, kwargs.get("sliding_window")
    earlier = window - 1 if window else -1  # keys that a query sees; -1 is all
    settings: dict[str, Any] = {"scale": kwargs.get("scaling"), "window_size": (earlier, 0)}
    if compat.takes_grouped_heads(varlen_attn):
        settings["enable_gqa"] = key.shape[1] != query.shape[1]
    else:
        key, value = _ungrouped(key, query), _ungrouped(value, query)
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in _in_one_type(query, key, value))
    # Where a document has fewer queries than keys, the kernel aligns them at its end.
    sizes = documents.offsets, keys.offsets, documents.longest, keys.longest
    output: Any = varlen_attn(q, k, v, *sizes, **settings)
    return output.unsqueeze(0), None


def _with_cache(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, cache: NextTokens, kwargs: dict[str, Any]
) -> Tensor:
    """Each token attends to its own row of the layer's cache."""
    keys, values = cache.extend(layer, key, value)
    visible, (_, heads, rows, size) = cache.within(kwargs.get("sliding_window")), query.shape
    query = query.transpose(0, 2)
    if _needs_scores(kwargs):
        output = _by_scores(query, keys, values, visible, kwargs)
    else:
        # The query heads of one key head go in as if they were several tokens, so that no key is copied.
        query = query.reshape(rows, keys.shape[1], -1, size)
        output = F.scaled_dot_product_attention(query, keys, values, visible, scale=kwargs.get("scaling"))
    return output.reshape(1, rows, heads, -1)


def _repeated(shared: Tensor, places: Tensor) -> Tensor:
    """Through float32, since a shared token's gradient is a sum over all the documents that use it."""
    if not shared.requires_grad:
        return shared.index_select(2, places)
    return shared.float().index_select(2, places).to(shared.dtype)


def _with_shared_tokens(kernel: Any) -> Any:
    """A shared prefix is computed once. Only its keys and values are repeated for each document."""

    def attend(
        module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any = None, **kwargs: Any
    ) -> Any:
        documents = documents_in(kwargs, mask)
        if documents is None:
            return kernel(module, query, key, value, mask, **kwargs)
        if documents.cache is not None:
            query, key, value = _in_one_type(query, key, value)
            if isinstance(documents.cache, NextTokens):
                return _with_cache(module, query, key, value, documents.cache, kwargs), None
            documents.cache.keep(module, key, value)
        if documents.places is not None:
            key, value = _repeated(key, documents.places), _repeated(value, documents.places)
        return kernel(module, query, key, value, mask, **kwargs)

    return attend


AttentionInterface.register(LOOP, _with_shared_tokens(per_document))
AttentionInterface.register(VARLEN, _with_shared_tokens(variable_length))
AttentionMaskInterface.register(LOOP, sdpa_mask)
AttentionMaskInterface.register(VARLEN, sdpa_mask)


def choose_kernel(
    model: PreTrainedModel,
    device: torch.device,
    dtype: torch.dtype,
    lengths: list[int],
    compiled: bool = False,
) -> str:
    has_attention = hasattr(model.config.get_text_config(), "num_attention_heads")
    if device.type != "cuda" or dtype == torch.float32 or not has_attention:
        return LOOP
    if torch.cuda.get_device_capability(device) < FLASH_CAPABILITY:
        return LOOP
    return checked_kernel(model.config, device, dtype, lengths, compiled)


def checked_kernel(
    config: PreTrainedConfig,
    device: torch.device,
    dtype: torch.dtype,
    lengths: list[int],
    compiled: bool = False,
) -> str:
    """The GPU kernel, if its output and gradients match the loop's for these documents and heads."""
    try:
        error = varlen_error(config, device, dtype, lengths, compiled)
        if error < VARLEN_TOLERANCE:
            return VARLEN
        problem = f"differs from the plain kernel by {error:.1%}"
    except (RuntimeError, TypeError, ValueError) as failure:  # its arguments change between releases
        problem = f"does not run here ({first_line(failure)})"
    console.warn(f"variable-length attention {problem}; attending per document instead")
    return LOOP


def varlen_error(
    config: PreTrainedConfig,
    device: torch.device,
    dtype: torch.dtype,
    lengths: list[int],
    compiled: bool = False,
) -> float:
    """The largest relative difference between the two kernels, over the model's kinds of attention."""
    layers = layer_configs(config.get_text_config())
    shapes = {(layer.num_attention_heads, key_value_heads(layer), head_size(layer)) for layer in layers}
    has_window = any(getattr(layer, "sliding_window", None) for layer in layers)
    # The model's own window may be longer than these documents, and a wide one would hide a slip by one.
    windows = (None, 3) if has_window else (None,)
    own = [length - length // 3 * (number % 2) for number, length in enumerate(lengths, 1)]
    whole = Documents(lengths, offsets_of(lengths).to(device))
    documents = Documents(own, offsets_of(own).to(device), whole)  # every other one has a shared prefix
    kernel = torch.compile(variable_length, dynamic=True) if compiled else variable_length
    return max(_difference(kernel, shape, window, documents, dtype) for shape in shapes for window in windows)


def _difference(
    tried: Any, shape: tuple[int, int, int], window: int | None, documents: Documents, dtype: torch.dtype
) -> float:
    """Of outputs and gradients, on random inputs."""
    heads, shared_heads, size = shape
    queries, keys = sum(documents.lengths), sum((documents.whole or documents).lengths)
    shapes = (heads, queries), (shared_heads, keys), (shared_heads, keys)
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(1, *each, size, generator=generator) for each in shapes]
    inputs = [x.to(documents.offsets.device, dtype).requires_grad_() for x in inputs]

    def results(kernel: Any) -> torch.Tensor:
        output, _ = kernel(None, *inputs, None, documents=documents, sliding_window=window)
        gradients = torch.autograd.grad(output, inputs, output.detach())
        return torch.cat([x.flatten() for x in (output.detach(), *gradients)]).float()

    expected = results(per_document)
    return float((results(tried) - expected).norm() / expected.norm())

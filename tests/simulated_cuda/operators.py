"""Operators that have no CPU kernel, or whose CPU kernel takes fewer types than CUDA's."""

from functools import partial

import torch
from bitsandbytes.backends.cpu import ops as bitsandbytes_cpu
from torch.utils._pytree import tree_map_only

_libraries = []  # a registration lasts only as long as its library


def install(card):
    aten = {
        "_flash_attention_forward": partial(flash_forward, card),
        "_flash_attention_backward": partial(flash_backward, card),
        "_softmax": partial(widening, torch.softmax),
        "_log_softmax": partial(widening, torch.log_softmax),
        "_softmax_backward_data": softmax_backward,
        "_log_softmax_backward_data": log_softmax_backward,
        "histc": lambda x, *bins, **limits: torch.histc(x.cpu().float(), *bins, **limits).to(x),
    }
    for name in ("convolution", "convolution_backward", "_grouped_mm"):
        aten[name] = partial(through_the_host, getattr(torch.ops.aten, name).default)
    for space, kernels in {"aten": aten, "bitsandbytes": {"optimizer_update_8bit_blockwise": adam}}.items():
        _libraries.append(library := torch.library.Library(space, "IMPL"))
        for name, kernel in kernels.items():
            library.impl(name, kernel, "CUDA")


def through_the_host(operator, first, *others, **settings):
    arguments = tree_map_only(torch.Tensor, torch.Tensor.cpu, (first, *others))
    return tree_map_only(torch.Tensor, lambda x: x.to(first.device), operator(*arguments, **settings))


def widening(function, x, dim, half_to_float):
    return function(x.cpu().float() if half_to_float else x.cpu(), dim).to(x.device)


def softmax_backward(grad, output, dim, dtype):
    return (output * (grad - (grad * output).sum(dim, keepdim=True))).to(dtype)


def log_softmax_backward(grad, output, dim, dtype):
    return (grad - output.exp() * grad.sum(dim, keepdim=True)).to(dtype)


def adam(*arguments, **settings):
    assert all(each.is_cuda for each in arguments if torch.is_tensor(each))
    return bitsandbytes_cpu._optimizer_update_8bit_blockwise_cpu(*arguments, **settings)


def check_flash(card, q, k, v, offsets, key_offsets, longest, longest_keys):
    """What the real kernel asks of its arguments."""
    if card.capability < (8, 0):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert all(x.device == q.device and x.stride(-1) == 1 for x in (k, v, q, offsets, key_offsets))
    assert q.shape[-1] % 8 == 0 and q.shape[-1] <= 256
    for ends, tokens, most in (offsets, q, longest), (key_offsets, k, longest_keys):
        assert ends.dtype == torch.int32 and ends[-1] == len(tokens) and ends.diff().max() <= most


def flash_mask(offsets, key_offsets, earlier_keys):
    """As in FlashAttention 2.1 and later, a document's last query is aligned with its last key."""
    blocks = []
    for queries, keys in zip(offsets.diff().tolist(), key_offsets.diff().tolist(), strict=True):
        visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        has_window = earlier_keys is not None and earlier_keys >= 0
        blocks.append(visible.triu(keys - queries - earlier_keys) if has_window else visible)
    return torch.block_diag(*blocks)


def attention(q, k, v, offsets, key_offsets, scale, earlier_keys):
    """On the host in float32: the inputs as [heads, tokens, size], and the weights."""
    q, k, v = (x.cpu().float().transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    visible = flash_mask(offsets.cpu(), key_offsets.cpu(), earlier_keys)
    return q, k, v, (q @ k.mT * scale).masked_fill(~visible, -torch.inf).softmax(-1)


@torch.autocast("cpu", enabled=False)
def flash_forward(card, q, k, v, *sizes, scale=None, window_size_left=None, **_):
    check_flash(card, q, k, v, *sizes[:4])
    *_, values, weights = attention(q, k, v, *sizes[:2], scale or q.shape[-1] ** -0.5, window_size_left)
    output = torch.empty_like(q).copy_((weights @ values).transpose(0, 1))
    log_sums = q.new_zeros(q.shape[1], len(q), dtype=torch.float32)  # the backward pass here needs none
    return output, log_sums, *(q.new_empty(0) for _ in range(3))


@torch.autocast("cpu", enabled=False)
def flash_backward(card, grad, q, k, v, _output, _log_sums, *sizes, scale=None, window_size_left=None, **_):
    check_flash(card, q, k, v, *sizes[:4])
    assert grad.dtype == q.dtype
    scale = scale or q.shape[-1] ** -0.5
    queries, keys, values, weights = attention(q, k, v, *sizes[:2], scale, window_size_left)
    grad = grad.cpu().float().transpose(0, 1)
    of_scores = scale * softmax_backward(grad @ values.mT, weights, -1, torch.float32)

    def like(tensor, by_query_head):
        by_own_head = by_query_head.unflatten(0, (tensor.shape[1], -1)).sum(1)
        return torch.empty_like(tensor).copy_(by_own_head.transpose(0, 1))

    return like(q, of_scores @ keys), like(k, of_scores.mT @ queries), like(v, weights.mT @ grad)

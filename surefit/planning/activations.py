"""The bytes that autograd keeps for one transformer block, counted from its shapes."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from surefit.architectures import routers
from surefit.architectures.families import (
    attention_dropout,
    head_size,
    key_value_heads,
    layer_configs,
    mlp_size,
)
from surefit.architectures.parts import blocks_of, fused_experts, is_seq2seq, recurrent_layers
from surefit.base.errors import Skip, first_line
from surefit.data.seq2seq import sides
from surefit.job import Job
from surefit.kernels import long_rows
from surefit.kernels.mlp import is_gated_mlp


class Sizes(NamedTuple):
    """Bytes per number."""

    weight: int
    arithmetic: int
    residual: int
    weight_copy: int  # autocast makes a 16-bit copy of each weight that it uses


def sizes_of(job: Job) -> Sizes:
    opts = job.opts
    sixteen = opts.arithmetic != "float32"
    if job.rules.casts_model:
        return Sizes(2, 2, 2, 0) if sixteen else Sizes(4, 4, 4, 0)
    weight = 2 if opts.low_memory or (opts.lora_rank and job.frozen_dtype != "float32") else 4
    casts = sixteen and (weight == 4 or (bool(opts.lora_rank) and job.frozen_dtype != opts.arithmetic))
    casts = casts and not (opts.load_in_4bit or job.rules.rounds_weights)
    return Sizes(weight, 2 if sixteen else weight, weight, 2 * casts)


def _is_like_llama(job: Job) -> bool:
    """A gated MLP and RMS norms. Unknown architectures are counted so too, as most are built that way."""
    return job.config.model_type not in ("gpt_neox", "gpt2", "gptj")


def _kept_by_norm(job: Job, input_size: int) -> int:
    """Bytes for each number. An RMS norm keeps its input in float32, and its output if its weight trains."""
    if not _is_like_llama(job):
        return input_size
    output_size = 4 if job.sizes.model_type.startswith("gemma") else input_size
    return 4 + output_size * (not job.opts.lora_rank)


def per_norm(job: Job, tokens: int) -> float:
    return tokens * job.sizes.hidden_size * _kept_by_norm(job, sizes_of(job).residual)


def per_layer(job: Job, tokens: int, split: int, accelerator: bool) -> float:
    """The mean over the blocks. `split` is the number of ranks among which heads and MLP are divided."""
    if is_seq2seq(job.config):
        rows, source, target = padded_shape(job, tokens)
        share = 1 if job.opts.arithmetic == "float32" else 0.75  # norms and softmax stay in float32
        return share * rows * _kept_by_both_halves(job.adapted, source, target) / job.sizes.num_hidden_layers
    configs = layer_configs(job.training_config().get_text_config())
    blocks = list(blocks_of(job.skeleton)) or [torch.nn.Module()]
    pairs = zip(blocks, configs if len(configs) == len(blocks) else configs[:1] * len(blocks), strict=True)
    return sum(_of_block(job, *pair, tokens, split, accelerator) for pair in pairs) / len(blocks)


def padded_shape(job: Job, tokens: int) -> tuple[int, int, int]:
    """Of an encoder-decoder's largest micro-batch: its rows, and the lengths of a source and a target."""
    train = job.train
    sources, targets = train.lengths - train.targets, train.targets
    if train.noise:
        (noised,) = train.batch(np.argsort(train.sequence_lengths)[-1:]).documents()
        sources, targets, _ = (np.array([len(side)]) for side in sides(*noised))
    rows = round(tokens / train.longest_batch(1)) if job.opts.micro_batch_tokens else 0
    return rows or job.opts.per_device_train_batch_size, int(sources.max()), int(targets.max())


@cache
def _kept_by_both_halves(model: PreTrainedModel, source: int, target: int) -> float:
    ids = [torch.zeros(1, length, dtype=torch.long, device="meta") for length in (source, target)]
    # With its four dimensions a mask is taken as it is. Making one would need real numbers.
    mask = torch.ones(1, 1, target, target, dtype=torch.bool, device="meta")
    inputs = {"input_ids": ids[0], "decoder_input_ids": ids[1], "decoder_attention_mask": mask}
    return _kept(model, lambda: model(**inputs, use_cache=False))


def _share_at_once(job: Job, tokens: int) -> float:
    """Of the tokens, in a gated MLP."""
    is_chunked = job.opts.activation_offloading and not (job.opts.torch_compile or job.verdict.reason)
    return min(1, long_rows.MLP_CHUNK / tokens) if is_chunked else 1


@cache  # it walks the whole model, and a plan asks for every block of every setting that it tries
def _adapter_sizes(model: PreTrainedModel, recomputed: float) -> tuple[float, float]:
    """For a mean block, the sums of its adapters' input widths (but the `recomputed` one) and ranks."""
    blocks = blocks_of(model) or [model]
    layers: list[Any] = [layer for block in blocks for layer in block.modules()]
    adapted = [layer for layer in layers if hasattr(layer, "lora_A") and not hasattr(layer, "parameter_name")]
    widths = sum(layer.in_features for layer in adapted if layer.in_features != recomputed)
    ranks = sum(max(layer.r.values()) for layer in adapted)
    return widths / len(blocks), ranks / len(blocks)


def _adapted_inputs(job: Job, inputs: float, accelerator: bool, recomputed: float) -> float:
    """A frozen projection keeps no input, but its adapter does, unless that input is `recomputed`.

    `inputs` are those of all projections, for a token.
    """
    widths, low_rank = _adapter_sizes(job.adapted, recomputed)
    number = sizes_of(job).arithmetic
    if job.opts.lora_dropout:  # each has a copy of its own, and a mask
        return low_rank + widths * (1 + (1 / number if accelerator else 1))
    return low_rank + min(inputs - recomputed, widths)


def _units(block: torch.nn.Module, config: PreTrainedConfig) -> tuple[int, int]:
    """The MLP units that a token passes: the dense ones, and those of its experts."""
    experts = fused_experts(block)
    down = [module.get_parameter("down_proj") for module in experts if hasattr(module, "down_proj")]
    units_of_one = sum(weight[0].numel() // config.hidden_size for weight in down)
    routed = units_of_one * routers.experts_per_token(config)
    names = ("mlp.down_proj", "expert.down_proj", "experts.down_proj", "mlp.output_linear", "feed_forward.w2")
    linear = (pair for pair in block.named_modules() if isinstance(pair[1], torch.nn.Linear))
    dense = sum(module.in_features for name, module in linear if name.endswith(names))
    return dense or (0 if routed else mlp_size(config)), routed


@cache
def _kept_by(layer: torch.nn.Module, width: int, length: int) -> float:
    """Bytes per token, in float32. Such layers have little in common, so one is run to see."""
    hidden = torch.empty(1, length, width, device="meta", requires_grad=True)
    return _kept(layer, lambda: layer(hidden)) / length


def _kept(layer: torch.nn.Module, run: Callable[[], object]) -> float:
    """The bytes that autograd keeps when the layer is run, which needs no storage."""
    kept: dict[int, torch.UntypedStorage] = {}
    weights = {parameter.untyped_storage()._cdata for parameter in layer.parameters()}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            run()
    except Exception as error:  # it may need more arguments, or real numbers
        raise Skip(f"the planner cannot follow {type(layer).__name__}: {first_line(error)}") from None
    return sum(storage.nbytes() for key, storage in kept.items() if key not in weights)


def _recurrent(job: Job) -> float:
    """Bytes per token for one such layer, at the data's usual length."""
    length = min(256, int(job.train.lengths.mean()) + 1)
    return _kept_by(recurrent_layers(blocks_of(job.skeleton))[0], job.sizes.hidden_size, length)


def _of_block(
    job: Job, block: torch.nn.Module, config: PreTrainedConfig, tokens: int, split: int, accelerator: bool
) -> float:
    size, kind, is_plain = (
        sizes_of(job),
        job.config.model_type,
        bool(job.verdict.reason or not job.has_speedups),
    )
    width, number = config.hidden_size, size.arithmetic
    parts = dict(block.named_modules())
    recurrent = recurrent_layers(block)
    attends = not recurrent or any(name.endswith("k_proj") for name in parts)
    queries = config.num_attention_heads * head_size(config) / split if attends else 0
    keys = key_value_heads(config) * head_size(config) / split if attends else 0
    dense, routed = _units(block, config)
    mlp = dense / split

    # A projection keeps its input. Projections share one copy, unless each casts the input for itself.
    own_casts, normed = {"gptj": (2, 1)}.get(kind, (5 if is_plain else 2, 2))
    # peft's own layer, which the plain path keeps, casts it to float32 and back.
    casts = number != size.residual or (
        is_plain and job.opts.lora_rank and number == 2 and not job.rules.casts_model
    )
    inputs = (own_casts if casts else normed) * width + queries + mlp
    recomputes_gate = not is_plain and any(map(is_gated_mlp, parts.values()))
    if job.opts.lora_rank:
        is_zero3 = job.rules.partitions_weights and job.rules.casts_model
        recomputes_input = recomputes_gate and not (is_zero3 or job.opts.torch_compile)
        inputs = _adapted_inputs(job, inputs, accelerator, mlp * recomputes_input)
    if recomputes_gate:
        mlp *= _share_at_once(job, tokens)
    norm_inputs = 1 if kind == "gptj" or getattr(config, "use_parallel_residual", False) else 2
    norm_inputs += 2 * ("pre_feedforward_layernorm" in parts)  # Gemma norms each layer's output too

    # GPT-NeoX's values are a view that keeps the fused projection alive beside the rotated queries and keys.
    attention = 2 * queries + 2 * keys + (2 * queries if kind == "gpt_neox" else 0)
    attention += keys * (kind == "gpt2" and number == 4)  # likewise GPT-2's, beside the shifted keys
    if any(name.endswith("q_norm") for name in parts):
        attention += (queries + keys) * _kept_by_norm(job, number) / number
    if _is_like_llama(job):
        inner = attention + mlp * (2 if recomputes_gate else 3)
    else:  # unfused, GPT-2's GELU keeps four of its steps
        inner = attention + mlp * (4 if is_plain and kind != "gpt_neox" else 1)
    # Each expert keeps its gate, values, activation and product, and a copy of its input and of its output.
    inner += 4 * routed + 2 * width * routers.experts_per_token(config) * bool(routed)
    masks = 2 * width * bool(getattr(config, "resid_pdrop", 0) or getattr(config, "hidden_dropout", 0))
    total = tokens * ((inputs + inner) * number + masks * (1 if accelerator else number))
    scores, _ = job.rules.attention_scores(job, bool(attention_dropout(config)), accelerator)
    total += scores * config.num_attention_heads / split * tokens
    if recurrent:
        total += len(recurrent) * tokens * _recurrent(job)
    return total + norm_inputs * per_norm(job, tokens)


def in_backward(job: Job, tokens: int, split: int) -> float:
    """Gradients of activations that exist at once while one block runs backward."""
    size = sizes_of(job)
    config, blocks = layer_configs(job.sizes)[-1], blocks_of(job.skeleton)
    inner: float = 2 * (max(_units(blocks[-1], config)) if blocks else mlp_size(config)) * size.arithmetic
    if blocks and any(map(is_gated_mlp, blocks[-1].modules())):
        inner *= (1.5 if job.opts.lora_rank else 1) * _share_at_once(job, tokens)  # an adapter adds its own
        if _share_at_once(job, tokens) < 1:  # then an RMS norm needs more: four float32 copies of its input
            inner = max(inner, 4 * 4 * config.hidden_size)
    has_sinks = any(name.endswith("sinks") for name, _ in blocks.named_parameters())
    if has_sinks or getattr(config, "attn_logit_softcapping", None):  # one document's scores, several times
        inner += 5 * 4 * config.num_attention_heads * int(job.train.lengths.max()) ** 2 / tokens
    inner += job.rules.attention_scores(job, False, True)[1] * config.num_attention_heads
    return tokens * (inner / split + job.sizes.hidden_size * size.residual)

"""The bytes that autograd keeps for one transformer block, counted from its shapes."""

from typing import NamedTuple

from surefit.architectures.families import attention_dropout, head_size, key_value_heads, mlp_size, why_plain
from surefit.job import Job


class Sizes(NamedTuple):
    """Bytes per number."""

    weight: int
    arithmetic: int
    residual: int
    weight_copy: int  # autocast makes a 16-bit copy of each weight that it uses


def sizes_of(job: Job) -> Sizes:
    opts = job.opts
    sixteen = opts.arithmetic != "float32"
    if job.zero:
        weight = 2 if sixteen else 4
    else:
        weight = 2 if opts.low_memory or (opts.lora_rank and job.export_dtype != "float32") else 4
    casts = sixteen and (
        weight == 4 or (bool(opts.lora_rank) and not job.zero and job.export_dtype != opts.arithmetic)
    )
    return Sizes(weight, 2 if sixteen else weight, weight, 2 * casts)


def _is_like_llama(job: Job) -> bool:
    """A gated MLP and RMS norms. Unknown architectures are counted so too, as most are built that way."""
    return job.config.model_type not in ("gpt_neox", "gpt2", "gptj")


def per_norm(job: Job, tokens: int) -> float:
    size = sizes_of(job)
    # A norm keeps its input. On the plain path, RMSNorm's Python keeps the normalised values too.
    each = size.residual + (4 if why_plain(job.config) else 0)
    return tokens * job.sizes.hidden_size * each


def per_layer(job: Job, tokens: int, split: int, accelerator: bool) -> float:
    """`split` is the number of ranks among which heads and MLP are divided."""
    config, size, kind = job.training_config().get_text_config(), sizes_of(job), job.config.model_type
    width, number = config.hidden_size, size.arithmetic
    queries = config.num_attention_heads * head_size(config) / split
    keys = key_value_heads(config) * head_size(config) / split
    mlp = mlp_size(config) / split * (getattr(config, "num_experts_per_tok", None) or 1)

    # A projection keeps its input. Projections share one copy, unless each casts the input for itself.
    projections, normed = {"gpt_neox": (2, 2), "gpt2": (2, 2), "gptj": (4, 1)}.get(kind, (5, 2))
    inputs = (
        (
            projections
            if number != size.residual or (job.opts.lora_rank and number == 2 and not job.zero)
            else normed
        )
        * width
        + queries
        + mlp
    )
    norm_inputs = 1 if kind == "gptj" or getattr(config, "use_parallel_residual", False) else 2

    # GPT-NeoX's values are a view that keeps the fused projection alive beside the rotated queries and keys.
    attention = 2 * queries + 2 * keys + (2 * queries if kind == "gpt_neox" else 0)
    attention += keys * (kind == "gpt2" and number == 4)  # likewise GPT-2's, beside the shifted keys
    inner = attention + mlp * (2 + bool(why_plain(job.config)) if _is_like_llama(job) else 1)
    masks = 2 * width * bool(getattr(config, "resid_pdrop", 0) or getattr(config, "hidden_dropout", 0))
    total = tokens * ((inputs + inner) * number + masks * (1 if accelerator else number))
    if job.opts.layout.on_jax:
        # XLA attention, the costlier kernel, keeps its scores in float32 and its weights, with their mask.
        each = 4 + number + (1 + number) * bool(attention_dropout(config))
        total += each * config.num_attention_heads / split * tokens * job.block_size
    elif not accelerator and attention_dropout(config):
        # The CPU's fused attention has no dropout, so the scores, their mask and their product are kept.
        total += 3 * 4 * config.num_attention_heads / split * tokens * int(job.train.lengths.max())
    return total + norm_inputs * per_norm(job, tokens)


def in_backward(job: Job, tokens: int, split: int) -> float:
    """Gradients of activations that exist at once while one block runs backward."""
    size = sizes_of(job)
    inner = 2 * mlp_size(job.sizes) * size.arithmetic
    if job.opts.layout.on_jax:  # those of the attention weights and of the scores
        inner += 2 * 4 * job.sizes.num_attention_heads * job.block_size
    return tokens * (inner / split + job.sizes.hidden_size * size.residual)

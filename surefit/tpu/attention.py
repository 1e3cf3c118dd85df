"""Causal attention within documents: the splash kernel where it can run, plain XLA elsewhere."""

import re
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from surefit.architectures.families import attention_dropout, head_size
from surefit.base import console
from surefit.job import Job

# Both kernels take scaled queries, keys and values as [rows, heads, length, size], the document number
# of each position as [rows, length], a dropout function, and a layer's `window` if it has one.
Attention = Callable[..., Array]


def choose(job: Job, mesh: Mesh, length: int) -> Attention:
    """Choose the kernel for rows of this length, and tell the user which one it is."""
    config = job.training_config().get_text_config()
    reason = why_not_splash(
        jax.devices()[0].device_kind, length, head_size(config), attention_dropout(config)
    )
    if job.ranks.first:
        layout = f"{job.data_parallel} data × {job.model_parallel} model mesh, rows of {length}"
        kernel = f"XLA attention ({reason})" if reason else "splash attention"
        console.say(
            f"{config.model_type} on {jax.default_backend()} in {job.opts.arithmetic}, {layout}, {kernel}"
        )
    return xla_attention if reason else splash_attention(mesh)


def why_not_splash(device_kind: str, length: int, head_size: int, dropout: float) -> str | None:
    generation = re.match(r"TPU ?v?(\d+)", device_kind)
    if not generation or int(generation[1]) < 4:
        return f"splash attention needs TPU v4 or later, and this is {device_kind}"
    if length % 128 or head_size % 64:
        return "splash attention needs a length that 128 divides, and a head size that 64 does"
    return "splash attention has no dropout; --dropout 0 enables it" if dropout else None


def xla_attention(
    q: Array, k: Array, v: Array, documents: Array, drop: Callable[[Array], Array], window: int | None = None
) -> Array:
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=jnp.float32)
    visible = jnp.tril(documents[:, :, None] == documents[:, None, :])[:, None]
    if window:
        visible = jnp.triu(visible, 1 - window)
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    return jnp.einsum("bhqk,bhkd->bhqd", drop(weights).astype(v.dtype), v)


def splash_attention(mesh: Mesh, interpret: bool = False) -> Attention:
    """Each device runs the kernel on its own rows and heads. `interpret` runs it on the CPU, slowly."""
    heads = P("data", "model")

    def on_device(window: int | None, q: Array, k: Array, v: Array, documents: Array) -> Array:
        length = q.shape[2]
        shape = (length, length)
        visible = splash.LocalMask(shape, (window - 1, 0), 0) if window else splash.CausalMask(shape)
        mask = splash.MultiHeadMask([visible] * q.shape[1])
        block = next(size for size in (512, 256, 128) if length % size == 0)
        # All eight block sizes, of the forward and the backward kernels, are the same.
        sizes = splash.BlockSizes(*[block] * 8)  # type: ignore[arg-type]
        kernel = splash.make_splash_mha_single_device(mask, block_sizes=sizes, interpret=interpret)
        return jax.vmap(kernel)(q, k, v, splash.SegmentIds(documents, documents))

    def attend(
        q: Array,
        k: Array,
        v: Array,
        documents: Array,
        drop: Callable[[Array], Array],
        window: int | None = None,
    ) -> Array:
        # Samples use rows of --block_size, which may be of a length that the kernel cannot take.
        if q.shape[2] % 128:
            return xla_attention(q, k, v, documents, drop, window)
        specs = (heads, heads, heads, P("data"))
        kernel = jax.shard_map(
            partial(on_device, window), mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False
        )
        return kernel(q, k, v, documents)

    return attend

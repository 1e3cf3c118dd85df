"""One JAX decoder for all the architectures of `rules.DECODERS`.

Its weights have Hugging Face's names and layout.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from surefit.architectures.families import FAMILIES, head_size, key_value_heads
from surefit.data.schema import IGNORED
from surefit.tpu.attention import Attention, xla_attention
from surefit.tpu.rules import activation_of, family_name

LOSS_CHUNK = 128  # positions of each row whose logits exist at once
# Any other activation of `rules.ACTIVATIONS` is the tanh approximation of GELU, which is JAX's default.
_EXACT = {
    "gelu": partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}


# What the JAX decoder needs to know of a config.


class Layer(NamedTuple):
    """The settings that may differ from layer to layer."""

    window: int | None = None
    rotary_base: float = 10000.0
    frequencies: tuple[float, ...] | None = None  # rescaled rotary frequencies, as transformers computes them
    rotary_gain: float = 1.0


def _layer(config: PreTrainedConfig, index: int) -> Layer:
    has_types = config.model_type in ("qwen2", "qwen3", "gemma3_text")
    kind = config.layer_types[index] if has_types else None
    slides = kind == "sliding_attention" or config.model_type == "mistral"
    rope = getattr(config, "rope_parameters", None) or {}
    by_kind = {}
    if config.model_type == "gemma3_text":  # each kind of layer has its own rotary settings
        by_kind["layer_type"] = kind
        rope = rope[kind]
    layer = Layer(config.sliding_window if slides else None, rope.get("rope_theta", 10000.0))
    if rope.get("rope_type", "default") == "default":
        return layer
    frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, **by_kind)
    return layer._replace(frequencies=tuple(frequencies.tolist()), rotary_gain=gain)


@dataclass(frozen=True)
class Design:
    """All the settings in which the architectures differ."""

    family: str
    prefix: str
    embedding: str
    norms: tuple[str, str]  # before attention, and before the MLP
    parallel: bool  # whether attention and MLP both read the block's input
    layers: int
    heads: int
    key_value_heads: int
    head_size: int
    rotary_size: int
    rotary_base: float
    epsilon: float
    activation: str
    padding_id: int | None  # looking this token up gives its row of the embedding no gradient
    embedding_dropout: float
    attention_dropout: float
    residual_dropout: float
    by_layer: tuple[Layer, ...] = ()
    attention_scale: float | None = None  # None means head_size ** -0.5
    logit_cap: float | None = None
    is_gemma: bool = False  # Gemma scales its embeddings, adds 1 to norm weights, and norms sublayer outputs

    @staticmethod
    def of(config: PreTrainedConfig) -> "Design":
        is_multimodal = config.get_text_config() is not config
        config = config.get_text_config()
        family = family_name(config)
        size = head_size(config)
        is_gemma = config.model_type == "gemma3_text"
        rope = getattr(config, "rope_parameters", None) or {}
        if family == "llama":
            parallel = False
            rotary_size = size
            epsilon = config.rms_norm_eps
            dropouts = (0.0, config.attention_dropout, 0.0)
        elif family == "gpt_neox":
            parallel = config.use_parallel_residual
            rotary_size = int(size * rope.get("partial_rotary_factor", 1.0))
            epsilon = config.layer_norm_eps
            dropouts = (config.hidden_dropout, config.attention_dropout, config.hidden_dropout)
        else:  # GPT-J or GPT-2
            parallel = family == "gptj"
            rotary_size = (config.rotary_dim or size) if family == "gptj" else 0
            epsilon = config.layer_norm_epsilon
            dropouts = (config.embd_pdrop, config.attn_pdrop, config.resid_pdrop)
        parts = FAMILIES[family]
        return Design(
            family=family,
            prefix=parts.prefix + (".language_model" if is_multimodal else ""),
            embedding=parts.embedding,
            norms=(parts.norms[0], "pre_feedforward_layernorm") if is_gemma else parts.norms,
            parallel=parallel,
            layers=config.num_hidden_layers,
            heads=config.num_attention_heads,
            key_value_heads=key_value_heads(config),
            head_size=size,
            rotary_base=rope.get("rope_theta", 10000.0),
            activation=activation_of(config),
            padding_id=config.pad_token_id if family == "llama" else None,
            embedding_dropout=dropouts[0],
            attention_dropout=dropouts[1],
            residual_dropout=dropouts[2],
            rotary_size=rotary_size,
            epsilon=epsilon,
            by_layer=tuple(_layer(config, index) for index in range(config.num_hidden_layers)),
            attention_scale=config.query_pre_attn_scalar**-0.5 if is_gemma else None,
            # transformers' multimodal class does not apply the cap, although its language model has one.
            logit_cap=config.final_logit_softcapping if is_gemma and not is_multimodal else None,
            is_gemma=is_gemma,
        )


# The decoder.


def _dropout(rate: float, key: Array | None, salt: int) -> Callable[[Array], Array]:
    if key is None or not rate:
        return lambda x: x
    return lambda x: x * jax.random.bernoulli(jax.random.fold_in(key, salt), 1 - rate, x.shape) / (1 - rate)


def cross_entropy(logits: Array, targets: Array) -> Array:
    # A masked sum, unlike a gather, leaves the vocabulary sharded.
    picked = jnp.where(jnp.arange(logits.shape[-1]) == targets[..., None], logits, 0).sum(-1)
    return jax.nn.logsumexp(logits, -1) - picked


class Decoder(nnx.Module):
    """Weights, norms and the residual stream are float32. Matrix multiplications run in `dtype`."""

    def __init__(
        self,
        config: PreTrainedConfig,
        weights: dict[str, Array],
        dtype: str = "float32",
        attention: Attention = xla_attention,
        rematerialize: bool = False,
        mesh: Mesh | None = None,
    ) -> None:
        self.design = Design.of(config)
        self.dtype = dtype
        self.mesh = mesh
        self.attention = attention
        self.rematerialize = rematerialize
        self.weights = nnx.Dict({name: nnx.Param(value) for name, value in weights.items()})

    def __call__(self, ids: Array, positions: Array, key: Array | None = None) -> Array:
        """Hidden states for rows of documents, each starting at position 0. `key` enables dropout."""
        design = self.design
        family = FAMILIES[design.family]
        x = self._by_rows(self._get(f"{design.prefix}.{design.embedding}.weight")[ids])
        if design.padding_id is not None:
            x = jnp.where((ids == design.padding_id)[..., None], jax.lax.stop_gradient(x), x)
        if design.is_gemma:
            x *= x.shape[-1] ** 0.5
        if family.position_embedding:
            x += self._get(f"{design.prefix}.{family.position_embedding}.weight")[positions]
        x = _dropout(design.embedding_dropout, key, design.layers)(x)
        for layer in range(design.layers):
            own = design.by_layer[layer] if design.by_layer else Layer(None, design.rotary_base)
            block = partial(self._block, f"{design.prefix}.{family.blocks}.{layer}.", own)
            layer_key = None if key is None else jax.random.fold_in(key, layer)
            run_block: Callable[..., Array] = jax.checkpoint(block) if self.rematerialize else block
            x = run_block(x, positions, layer_key)
        return self._norm(f"{design.prefix}.{family.final_norm}", x)

    def logits(self, hidden: Array) -> Array:
        name = (
            "lm_head" if "lm_head.weight" in self.weights else f"{self.design.prefix}.{self.design.embedding}"
        )
        weight = self._get(f"{name}.weight").astype(self.dtype)
        logits = jnp.einsum(
            "...i,oi->...o", hidden.astype(self.dtype), weight, preferred_element_type=jnp.float32
        )
        logits = logits + self._get("lm_head.bias", 0.0)
        cap = self.design.logit_cap
        return cap * jnp.tanh(logits / cap) if cap else logits

    def summed_loss(self, ids: Array, positions: Array, labels: Array, key: Array | None = None) -> Array:
        return self.token_losses(ids, positions, labels, key).sum()

    def token_losses(
        self,
        ids: Array,
        positions: Array,
        labels: Array,
        key: Array | None = None,
        formula: Callable[[Array, Array], Array] = cross_entropy,
    ) -> Array:
        """`formula(logits, targets)` in the shape of `labels`, and zero where nothing is learned.

        Logits are computed a chunk at a time, and again in the backward pass, so they never all exist.
        """

        def chunks(x: Array, filler: int) -> Array:
            padding = [(0, 0), (0, -x.shape[1] % LOSS_CHUNK)] + [(0, 0)] * (x.ndim - 2)
            x = jnp.pad(x, padding, constant_values=filler)
            return x.reshape(x.shape[0], -1, LOSS_CHUNK, *x.shape[2:]).swapaxes(0, 1)

        @jax.checkpoint
        def of_chunk(chunk: tuple[Array, Array]) -> Array:
            hidden, targets = chunk
            logits = self._by_rows(self.logits(self._by_rows(hidden)), "model")
            return jnp.where(targets != IGNORED, formula(logits, targets), 0)

        hidden = self(ids, positions, key)
        losses = jax.lax.map(of_chunk, (chunks(hidden[:, :-1], 0), chunks(labels[:, 1:], IGNORED)))
        rows, length = labels.shape
        by_row = losses.swapaxes(0, 1).reshape(rows, -1)[:, : length - 1]
        return jnp.pad(by_row, [(0, 0), (1, 0)])  # nothing predicts a row's first token

    def _get(self, name: str, absent: Any = None) -> Any:
        return self.weights[name][...] if name in self.weights else absent

    def _by_rows(self, x: Array, last: str | None = None) -> Array:
        """Keep each row on its data-parallel rank, and shard the last axis over `last`.

        Without this constraint, XLA follows the weights' sharding and gives every rank all the rows.
        """
        layout = P("data", None, last)
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, layout)) if self.mesh else x

    def _linear(self, name: str, x: Array) -> Array:
        weight = self._get(f"{name}.weight").astype(self.dtype)
        y = x.astype(self.dtype) @ (weight if self.design.family == "gpt2" else weight.T)
        y = self._by_rows(y, None if name.endswith(FAMILIES[self.design.family].rowwise) else "model")
        return y + jnp.asarray(self._get(f"{name}.bias", 0.0), self.dtype)

    def _norm(self, name: str, x: Array) -> Array:
        return self._by_rows(self._normed(name, x))

    def _normed(self, name: str, x: Array) -> Array:
        if self.design.family != "llama":  # Llama's RMS norm does not subtract the mean
            x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + self.design.epsilon)
        weight = self._get(f"{name}.weight")
        return x * (1 + weight if self.design.is_gemma else weight) + self._get(f"{name}.bias", 0.0)

    def _block(self, block: str, layer: Layer, x: Array, positions: Array, key: Array | None) -> Array:
        design = self.design
        drop = _dropout(design.attention_dropout, key, 0)
        attended = self._attend(block, layer, self._norm(block + design.norms[0], x), positions, drop)
        if design.is_gemma:
            attended = self._norm(block + "post_attention_layernorm", attended.astype(jnp.float32))
        after = x + _dropout(design.residual_dropout, key, 1)(attended)
        fed = self._mlp(block, self._norm(block + design.norms[1], x if design.parallel else after))
        if design.is_gemma:
            fed = self._norm(block + "post_feedforward_layernorm", fed.astype(jnp.float32))
        return after + _dropout(design.residual_dropout, key, 2)(fed)

    def _attend(
        self, block: str, layer: Layer, x: Array, positions: Array, drop: Callable[[Array], Array]
    ) -> Array:
        design = self.design
        family = FAMILIES[design.family]
        parts = [self._linear(block + name, x) for name in family.columnwise if not name.startswith("mlp")]
        if design.family == "gpt2":  # all queries, all keys, all values
            parts = jnp.split(parts[0], 3, -1)
        elif design.family == "gpt_neox":  # query, key and value of each head in turn
            parts = jnp.split(parts[0].reshape(*x.shape[:2], design.heads, -1), 3, -1)
        q, k, v = (part.reshape(*x.shape[:2], -1, design.head_size).swapaxes(1, 2) for part in parts)
        if f"{block}self_attn.q_norm.weight" in self.weights:
            q = self._normed(f"{block}self_attn.q_norm", q.astype(jnp.float32))
            k = self._normed(f"{block}self_attn.k_norm", k.astype(jnp.float32))
        scale = design.attention_scale or design.head_size**-0.5
        q = self._rotate(q, positions, layer) * scale
        k = self._rotate(k, positions, layer)
        if v.dtype == jnp.float32:
            # Subtract each document's first key: softmax ignores what all keys share, which costs digits.
            first = (jnp.arange(positions.shape[1]) - positions)[:, None, :, None]
            k -= jax.lax.stop_gradient(jnp.take_along_axis(k, first, 2))
        attend = partial(self.attention, window=layer.window) if layer.window else self.attention
        documents = jnp.cumsum(positions == 0, 1)
        mixed = attend(q.astype(v.dtype), k.astype(v.dtype), v, documents, drop)
        return self._linear(block + family.rowwise[0], mixed.swapaxes(1, 2).reshape(*x.shape[:2], -1))

    def _rotate(self, x: Array, positions: Array, layer: Layer) -> Array:
        """Apply rotary position embeddings to queries or keys.

        Only their dot products matter, so the features of both may come back in another order.
        """
        size = self.design.rotary_size
        if not size:
            return x
        usual = 1 / layer.rotary_base ** (jnp.arange(0, size, 2) / size)
        angles = positions[:, None, :, None] * (jnp.array(layer.frequencies) if layer.frequencies else usual)
        cos, sin = layer.rotary_gain * jnp.cos(angles), layer.rotary_gain * jnp.sin(angles)
        if self.design.family == "gptj":  # GPT-J pairs neighbouring features; the others pair the two halves
            a, b = x[..., 0:size:2], x[..., 1:size:2]
        else:
            a, b = jnp.split(x[..., :size], 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, x[..., size:]], -1)

    def _mlp(self, block: str, x: Array) -> Array:
        family = FAMILIES[self.design.family]
        inner, *gated = (
            self._linear(block + name, x) for name in family.columnwise if name.startswith("mlp")
        )
        inner = _EXACT.get(self.design.activation, jax.nn.gelu)(inner)  # type: ignore[operator]
        return self._linear(block + family.rowwise[1], inner * gated[0] if gated else inner)

"""What the JAX decoder needs to know of a config."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from surefit.architectures.families import FAMILIES, head_size, key_value_heads
from surefit.tpu.features import activation_of


@dataclass(frozen=True)
class Design:
    """All that sets the four families apart."""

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
    padding_id: int | None  # its embedding row gets no gradient from being looked up
    embedding_dropout: float
    attention_dropout: float
    residual_dropout: float

    @staticmethod
    def of(config: PreTrainedConfig) -> "Design":
        family, size = config.model_type, head_size(config)
        rope = getattr(config, "rope_parameters", None) or {}
        rotary = int(size * rope.get("partial_rotary_factor", 1.0))
        if family == "llama":
            parallel, rotary_size, epsilon = False, size, config.rms_norm_eps
            dropouts = (0.0, config.attention_dropout, 0.0)
        elif family == "gpt_neox":
            parallel, rotary_size, epsilon = config.use_parallel_residual, rotary, config.layer_norm_eps
            dropouts = (config.hidden_dropout, config.attention_dropout, config.hidden_dropout)
        else:
            parallel, epsilon = family == "gptj", config.layer_norm_epsilon
            rotary_size = (config.rotary_dim or size) if family == "gptj" else 0
            dropouts = (config.embd_pdrop, config.attn_pdrop, config.resid_pdrop)
        parts = FAMILIES[family]
        return Design(
            family=family,
            prefix=parts.prefix,
            embedding=parts.embedding,
            norms=parts.norms,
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
        )

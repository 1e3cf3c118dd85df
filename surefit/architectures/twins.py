"""Build a tiny twin of a model: a copy of its architecture and layers, at sizes that cost nothing to run."""

import copy
import re
from contextlib import suppress
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from surefit.architectures.parts import blocks_of, build, has_own_code, is_seq2seq
from surefit.architectures.pretrained import for_training
from surefit.architectures.weights import empty_model
from surefit.base.errors import Skip, UserError, first_line

MOST_PARAMETERS = 200e6
FEWEST_LAYERS = 4


def make_twin(
    config: PreTrainedConfig,
    trust_remote_code: bool = False,
    heads: int | None = None,
    layers: int | None = None,
) -> PreTrainedModel:
    """Build a twin with random weights. Raises Skip if the config cannot be shrunk to a model that runs."""
    try:
        small = twin_config(config, heads, layers)
        if empty_model(small, trust_remote_code).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it stays too large")
        with torch.random.fork_rng([]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            model = build(
                small, dtype=torch.float32, trust_remote_code=trust_remote_code, attn_implementation="eager"
            )
            if heads:
                _roughen(model)
            ids = torch.ones(1, 2, dtype=torch.long)
            more = {"decoder_input_ids": ids} if is_seq2seq(small) else {}
            model.eval()(input_ids=ids, use_cache=False, **more)
    except Exception as error:  # each architecture objects in its own way
        cause = first_line(error.__context__ or error) if isinstance(error, UserError) else first_line(error)
        raise Skip(f"no tiny twin of this {config.model_type} can be built: {cause}") from None
    return model


def miniature(model: PreTrainedModel, heads: int = 4, all_layers: bool = False) -> PreTrainedModel:
    """A twin for comparisons, with no dropout, and no deeper than it takes to have every kind of layer."""
    config = for_training(model.config, 0.0)
    kinds = kinds_of_layers(model)
    is_trusted = has_own_code(model)
    if not all_layers:
        # The first layers up to this depth include every kind. But some kinds are placed by counting from the
        # end, and so appear in a shorter model as well, which is why two fixed depths are tried too.
        depth = max([FEWEST_LAYERS, *(kinds.index(kind) + 1 for kind in kinds)])
        for layers in sorted({depth, 12, 24}):
            if layers >= len(kinds):
                break
            with suppress(Skip):
                shallow = make_twin(config, is_trusted, heads, layers)
                shallow_kinds = kinds_of_layers(shallow)
                if all(kind in shallow_kinds for kind in kinds):
                    return shallow
    return make_twin(config, is_trusted, heads)


def kinds_of_layers(model: PreTrainedModel) -> list[Any]:
    """For each block, a value that is equal for blocks of the same kind.

    The value lists the block's modules, their switches, and the config's entries for the block, but no sizes.
    """
    blocks = blocks_of(model)
    settings = vars(model.config.get_text_config()).values()
    lists = [value for value in settings if isinstance(value, list) and len(value) == len(blocks)]

    def switches(module: torch.nn.Module) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(module).items()
            if not name.startswith("_") and name != "training" and isinstance(value, bool | str | None)
        }

    kinds = []
    for index, block in enumerate(blocks):
        kind: list[Any] = []
        for name, module in block.named_modules():
            if not name[-1:].isdigit():  # the length of a list of modules is a size
                kind.append((name, type(module), switches(module)))
        for by_layer in lists:
            entry = by_layer[index]
            kind.append(entry if isinstance(entry, str) else bool(entry))
        kinds.append(kind)
    return kinds


def _roughen(model: PreTrainedModel) -> None:
    """Randomize the weights further: zero biases, closed gates and flat attention would hide a fault."""
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(0, 0.3 if parameter.shape[1] == 1 else 0.1)  # a convolution has few inputs
        else:  # the noise is in proportion to the values, since some scales start small for a reason
            parameter.add_(0.1 * torch.randn_like(parameter) * (parameter.abs().max().item() or 1))
    # Small norms and a large embedding make each block add little to the residual stream, so that the blocks
    # do not magnify each other's rounding errors.
    for name, parameter in blocks_of(model).named_parameters():
        if "norm" in name:
            parameter.mul_(0.5)
    embedding = model.get_input_embeddings()
    if isinstance(embedding, torch.nn.Embedding):
        embedding.weight.mul_(5)


# One rule that shrinks any config, by the names of its fields.


HEAD_SIZE = 8
VOCABULARY = 512  # of a miniature
WINDOW = 4  # tokens
TRAINED_LENGTH = 10  # beyond which some models rescale their positions
Settings = dict[str, Any]

_HEADS = r"(num_|decoder_|encoder_|swa_num_)?attention_heads(_per_layer)?|n_heads?|num_heads"
_WIDTH = r"(attention_)?hidden_size|d_model|n_embd|(word_|ple_)?emb(ed|edding)?_(proj_)?(dim|size)|lru_width"


def _widths(heads: int, settings: Settings) -> dict[str, int]:
    """Small widths, each under a pattern for the names of its fields.

    The first pattern that matches counts.
    """
    width = heads * HEAD_SIZE
    expansion = settings.get("mamba_expand") or settings.get("expand") or 2
    if settings.get("mamba_d_ssm"):
        expansion = 1
    mamba_heads = "num_heads" if "state_size" in settings else r"mamba_(n|num)_heads"
    return {
        _WIDTH + "|mamba_d_ssm|out_hidden_size": width,
        mamba_heads: heads * expansion,
        r"qk_head_dim": 2 * HEAD_SIZE,  # its rotary part and the rest
        r"rotary_dim": HEAD_SIZE // 2,
        r".*(head_dim|head_size|d_head|dim_head)|kv_channels|d_kv": HEAD_SIZE,
        r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|[nd]_inner|d_?ff|dim_ff|block_ff_dim": 8 * heads,
        r".*(_rank|_lowrank|d_state|state_size|router_hidden_size)|hidden_size_per_layer_input": 8,
    }


def _miniature(heads: int, settings: Settings) -> dict[str, Any]:
    """Further small values for a miniature, in the form of `_widths`.

    These are counts, and every length or limit beyond which a model behaves differently, since a short test
    input must exceed those.
    """
    own_heads = _heads(settings)
    shared = settings.get("num_key_value_heads") or settings.get("num_kv_heads")
    # A table of position embeddings keeps its length, or the test input would not fit.
    trained_length = "(original_)?max_position_embeddings" if settings.get("rope_parameters") else ""
    return {
        _HEADS + r"|linear_num_(value_)?heads|index(er)?_(n|num)_heads": heads,
        r".*(key_value_heads|kv_heads)|num_query_groups": heads if shared == own_heads else heads // 2,
        r"linear_num_key_heads": heads // 2,
        r".*vocab_size.*|.*_group_vocab": VOCABULARY,
        r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 8,
        r"num_experts_per_tok(en)?|moe_(k|topk|top_k)|top_k(_experts)?|n_group|(mamba_)?n_groups": 2,
        r"topk_group": 1,
        r"(?!max_window_layers|.*pattern).*(window|chunk_size|floor).*": WINDOW,
        r"local_attention|rel_extent|index(er)?_(topk|budget|num_local_tokens|block_size).*": WINDOW,
        trained_length: TRAINED_LENGTH,
    }


def _heads(settings: Settings) -> int:
    counts = (value for name, value in settings.items() if re.fullmatch(_HEADS, name))
    return settings.get("num_attention_heads") or next((n for n in counts if type(n) is int), 4)


def _shrunk(settings: Settings, heads: int | None, outer: Settings | None = None) -> Settings:
    """Shrink every field of a config.

    With `heads`, shrink to a miniature. For a nested dictionary, `outer` is the config around it, whose sizes
    apply unless the dictionary has a width of its own.
    """
    whole = settings if outer is None or any(re.fullmatch(_WIDTH, str(name)) for name in settings) else outer
    rules = _widths(heads or _heads(whole), whole)
    if heads:
        rules |= _miniature(heads, whole)

    def small(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _shrunk(value, heads, whole)
        if name in ("mrope_section", "short_factor", "long_factor") and value:  # lists of rotary frequencies
            share = settings.get("partial_rotary_factor") or whole.get("partial_rotary_factor") or 1
            frequencies = int(HEAD_SIZE * share) // 2
            if name == "mrope_section":
                return [frequencies] + [0] * (len(value) - 1)
            return value[-frequencies:]
        if isinstance(value, list):
            return [small(name, each) for each in value]
        if heads and value and type(value) in (int, float) and re.search("soft_?cap", name):
            return 0.5
        if type(value) is not int or value <= 1:
            return value
        if heads and re.search(r"token_(id|index)$", name):
            return value if value < VOCABULARY else VOCABULARY - 1 - value % 64
        size = next((size for pattern, size in rules.items() if re.fullmatch(pattern, name)), value)
        if name == "head_dim" and value > (whole.get(name) or value):
            return 2 * size  # a layer whose heads are larger than the others' keeps larger heads
        return size

    return {name: small(str(name), value) for name, value in settings.items()}


def twin_config(
    config: PreTrainedConfig, heads: int | None = None, layers: int | None = None
) -> PreTrainedConfig:
    """A narrow copy of the config.

    It keeps the counts and the vocabulary, since a script's edits and the split among ranks depend on them.
    With `heads`, the result is a miniature: it has that many heads, few experts, a small vocabulary and short
    windows.
    """
    settings = _shrunk(copy.deepcopy(config.to_dict()), heads)
    settings.pop("quantization_config", None)
    if layers:
        _keep_first_layers(settings.get("text_config") or settings, config.get_text_config(), layers)
    twin = type(config).from_dict(settings)
    twin.name_or_path = config.name_or_path  # transformers looks for a model's remote code there
    return twin


def _keep_first_layers(settings: Settings, config: PreTrainedConfig, layers: int) -> None:
    for name, value in settings.items():
        if isinstance(value, list) and len(value) == config.num_hidden_layers:
            settings[name] = value[:layers]
        elif name == "num_kv_shared_layers":
            settings[name] = min(value, layers // 2)
        elif name == "per_layer_config":
            settings[name] = {index: own for index, own in value.items() if int(index) < layers}
    settings[config.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = layers

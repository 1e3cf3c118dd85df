"""A tiny twin of a model: the same architecture and layers, at sizes that cost nothing."""

from contextlib import suppress
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from surefit.architectures.parts import blocks_of, build, has_own_code, is_seq2seq
from surefit.architectures.pretrained import for_training
from surefit.architectures.shrinking import twin_config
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
    """With random weights. Raises Skip if the config cannot be shrunk so that the model still runs."""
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
    config, kinds = for_training(model.config, 0.0), kinds_of_layers(model)
    is_trusted = has_own_code(model)
    prefix = max([FEWEST_LAYERS, *(kinds.index(kind) + 1 for kind in kinds)])
    # Some kinds are counted from the end, and so appear in a shorter model as well.
    for layers in (count for count in sorted({prefix, 12, 24}) if count < len(kinds) and not all_layers):
        with suppress(Skip):
            shallow = make_twin(config, is_trusted, heads, layers)
            if all(map(kinds_of_layers(shallow).__contains__, kinds)):
                return shallow
    return make_twin(config, is_trusted, heads)


def kinds_of_layers(model: PreTrainedModel) -> list[Any]:
    """For each block, its parts and their switches, and what the config lists for it. No sizes."""
    blocks = blocks_of(model)
    settings = vars(model.config.get_text_config()).values()
    lists = [value for value in settings if isinstance(value, list) and len(value) == len(blocks)]

    def switches(module: torch.nn.Module) -> dict[str, Any]:
        own = {name: value for name, value in vars(module).items() if name[0] != "_" and name != "training"}
        return {name: value for name, value in own.items() if isinstance(value, bool | str | None)}

    return [
        [
            (name, type(module), switches(module))
            for name, module in block.named_modules()
            if not name[-1:].isdigit()
        ]
        + [each[index] if isinstance(each[index], str) else bool(each[index]) for each in lists]
        for index, block in enumerate(blocks)
    ]


def _roughen(model: PreTrainedModel) -> None:
    """Zero biases, closed gates and flat attention would hide a fault."""
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(0, 0.3 if parameter.shape[1] == 1 else 0.1)  # a convolution has few inputs
        else:  # in proportion, since some scales start small for a reason
            parameter.add_(0.1 * torch.randn_like(parameter) * (parameter.abs().max().item() or 1))
    # Blocks that add little to a strong stream do not magnify each other's rounding.
    for name, parameter in blocks_of(model).named_parameters():
        if "norm" in name:
            parameter.mul_(0.5)
    if isinstance(embedding := model.get_input_embeddings(), torch.nn.Embedding):
        embedding.weight.mul_(5)

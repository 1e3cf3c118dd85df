"""Find the parts of any transformers model: its class, its decoder, its blocks, and what is not language."""

from typing import Any

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)


def is_multimodal(config: PreTrainedConfig) -> bool:
    is_known = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    return is_known and config.get_text_config() is not config


def has_own_code(model: PreTrainedModel) -> bool:
    """If so, the user has trusted that code, or the model would not have been built."""
    return not type(model).__module__.startswith("transformers.")


def auto_class(config: PreTrainedConfig) -> Any:
    """For a multimodal checkpoint, AutoModelForCausalLM may give a class with other weights, or none."""
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """From token ids to the last hidden states: no head, and no tower for images or sound."""
    inner = model.base_model.get_decoder()
    inner = inner.base_model if isinstance(inner, PreTrainedModel) else model.base_model
    if hasattr(inner, "lm_head"):  # Llama 4 does not name its base model
        return next((child for child in inner.children() if isinstance(child, PreTrainedModel)), inner)
    return inner


def blocks_of(model: PreTrainedModel) -> torch.nn.ModuleList:
    """The decoder's layers, or none if it does not keep them in one list."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = (child for child in decoder_of(model).children() if isinstance(child, torch.nn.ModuleList))
    return next((each for each in lists if len(each) == count), torch.nn.ModuleList())


def path_of(model: torch.nn.Module, part: torch.nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is part)


def beside_language(model: PreTrainedModel) -> list[str]:
    """The names of the weights that text never reaches, such as a vision tower's."""
    if not is_multimodal(model.config):
        return []
    language = {*decoder_of(model).parameters(), *model.get_output_embeddings().parameters()}
    return [name for name, parameter in model.named_parameters() if parameter not in language]


def freeze_beside_language(model: PreTrainedModel) -> PreTrainedModel:
    for name in beside_language(model):
        model.get_parameter(name).requires_grad_(False)
    return model


def recurrent_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Layers that carry state along the sequence. Mamba, delta nets and their kin all own a convolution."""
    found: list[torch.nn.Module] = []
    for child in model.children():
        owns_convolution = any(isinstance(each, torch.nn.Conv1d) for each in child.children())
        found += [child] if owns_convolution else recurrent_layers(child)
    return found


def sublayers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Attention layers and dense MLPs."""
    return [module for module in model.modules() if type(module).__name__.endswith(("Attention", "MLP"))]


def fused_experts(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Modules that hold the matrices of all their experts in tensors of three dimensions."""
    named = (module for name, module in model.named_modules() if name.endswith("experts"))
    return [module for module in named if any(p.ndim == 3 for p in module.parameters(recurse=False))]

"""Find the parts of any transformers model: its class, decoder and blocks, and any vision or audio tower."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    PreTrainedConfig,
    PreTrainedModel,
)


def is_multimodal(config: PreTrainedConfig) -> bool:
    is_known = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    return is_known and config.get_text_config() is not config


def is_seq2seq(config: PreTrainedConfig) -> bool:
    """Whether the model is an encoder-decoder from text to text."""
    is_known = type(config) in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    return config.is_encoder_decoder and (
        is_known or "AutoModelForSeq2SeqLM" in getattr(config, "auto_map", ())
    )


def decoder_start(config: PreTrainedConfig, target: Any) -> Any:
    """The id that the decoder reads first. mBART reads the last one of its target."""
    if config.model_type in ("mbart", "plbart"):
        return target[-1] if len(target) else 0
    return getattr(config, "decoder_start_token_id", None)


def has_own_code(model: PreTrainedModel) -> bool:
    """Whether the model runs remote code. If so, the user has trusted that code, or it could not be built."""
    return not type(model).__module__.startswith("transformers.")


def auto_class(config: PreTrainedConfig) -> Any:
    """The class to load with.

    For a multimodal checkpoint, AutoModelForCausalLM may give a class with other weights, or no class at all.
    """
    if is_seq2seq(config):
        return AutoModelForSeq2SeqLM
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def build(config: PreTrainedConfig, **settings: Any) -> PreTrainedModel:
    """Build a model from its config alone, with no checkpoint."""
    model = auto_class(config).from_config(config, **settings)
    if getattr(config, "_has_own_head", False):  # the config ties the head, but the files hold a separate one
        head = model.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        del model.all_tied_weights_keys[f"{path_of(model, head)}.weight"]
    return freeze_towers(model)


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """The part that turns token ids into the last hidden states, without the head or any tower."""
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


def is_compiled(model: torch.nn.Module) -> bool:
    """Whether --torch_compile has compiled the model, or its blocks."""
    # `Module.compile` leaves no public mark, so torch's private attribute is read.
    return any(module._compiled_call_impl for module in model.modules())


def path_of(model: torch.nn.Module, part: torch.nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is part)


def tower_weights(model: PreTrainedModel) -> list[str]:
    """The names of the weights that text never reaches, such as a vision tower's."""
    if not is_multimodal(model.config):
        return []
    language = {*decoder_of(model).parameters(), *model.get_output_embeddings().parameters()}
    return [name for name, parameter in model.named_parameters() if parameter not in language]


def freeze_towers(model: PreTrainedModel) -> PreTrainedModel:
    for name in tower_weights(model):
        model.get_parameter(name).requires_grad_(False)
    return model


def recurrent_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Layers that carry state along the sequence. Mamba, delta nets and their kin all own a convolution."""
    found: list[torch.nn.Module] = []
    for child in model.children():
        if any(isinstance(each, torch.nn.Conv1d) for each in child.children()):
            found.append(child)
        else:
            found += recurrent_layers(child)
    return found


def sublayers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Attention layers and dense MLPs."""
    return [module for module in model.modules() if type(module).__name__.endswith(("Attention", "MLP"))]


def fused_experts(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Modules that hold the matrices of all their experts in tensors of three dimensions."""
    named = (module for name, module in model.named_modules() if name.endswith("experts"))
    return [module for module in named if any(p.ndim == 3 for p in module.parameters(recurse=False))]


# Reach a model inside a wrapper of peft or torch.compile, and weights that ZeRO-3 has partitioned.


def unwrapped(model: PreTrainedModel) -> PreTrainedModel:
    """The model inside a wrapper of torch.compile or peft.

    Both wrappers share their layers with the model, but rename its weights and its `base_model`.
    """
    model = getattr(model, "_orig_mod", model)  # torch.compile
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # peft


def gathered(parameters: Iterable[torch.Tensor], modifier_rank: int | None = 0) -> AbstractContextManager:
    """A context in which these parameters are whole, even if ZeRO-3 has partitioned them."""
    partitioned = [parameter for parameter in parameters if hasattr(parameter, "ds_id")]
    if not partitioned:
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(partitioned, modifier_rank)

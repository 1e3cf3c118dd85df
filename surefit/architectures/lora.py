"""Add a LoRA adapter to a model, through peft."""

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from surefit.architectures.adapters import save_adapter as save_adapter  # released under this name
from surefit.architectures.merging import merged as merged
from surefit.architectures.parts import beside_language
from surefit.architectures.weights import generator_for
from surefit.base.errors import UserError, first_line
from surefit.options import Options

SCALING = 2  # lora_alpha / rank, of the adapter that --lora_rank adds


def initial_value(name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    """peft's initialisation, seeded by name, so that it is the same in every layout."""
    bound = 0 if "lora_B" in name else shape[1] ** -0.5
    return torch.empty(shape, dtype=torch.float32).uniform_(
        -bound, bound, generator=generator_for(name, seed)
    )


def add_adapter(model: PreTrainedModel, opts: Options) -> None:
    """Freeze the model, and add an adapter in place to every linear layer but the head."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=opts.lora_rank,
        lora_alpha=SCALING * opts.lora_rank,
        target_modules="all-linear",
        exclude_modules=sorted({name.rpartition(".")[0] for name in beside_language(model)}) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    try:
        get_peft_model(model, config)
    except ValueError as error:
        message = (
            f"peft cannot adapt every linear layer of this {model.config.model_type}: {first_line(error)}"
        )
        raise UserError(message, "drop --lora_rank; --low_memory also saves memory") from None
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not parameter.is_meta:
            parameter.data.copy_(initial_value(name, parameter.shape, opts.seed))


def has_adapter(model: torch.nn.Module) -> bool:
    return any(hasattr(module, "base_layer") for module in model.modules())

"""LoRA through peft: adding an adapter, merging it and saving it."""

from collections.abc import Collection, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from surefit.architectures.parts import beside_language
from surefit.architectures.weights import Source, generator_for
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


def why_unmergeable(model: torch.nn.Module, tied: Collection[str]) -> str | None:
    """`merged` adds a scaled product of two matrices to a linear layer's own weight, and does no more."""
    for name, layer in model.named_modules():
        if hasattr(layer, "modules_to_save") or hasattr(layer, "token_adapter"):
            return f"peft keeps a trained copy of {name} (modules_to_save, or trainable tokens)"
        if not hasattr(layer, "base_layer"):
            continue
        is_linear = isinstance(layer.base_layer, torch.nn.Linear | Conv1D)
        if not is_linear or len(getattr(layer, "lora_A", ())) != 1:
            return f"{name} does not hold exactly one LoRA adapter on a linear layer"
        if getattr(layer, "lora_variant", None) or any(getattr(layer, "lora_bias", {}).values()):
            return f"{name} uses a variant of LoRA, such as DoRA or lora_bias"
        if f"{name}.weight" in tied:
            return f"{name} has an adapter, but shares its weight with the embedding"
    return None


def name_when_merged(name: str) -> str | None:
    """None for the adapter's own tensors."""
    return None if ".lora_" in name else name.replace(".base_layer.", ".")


def merged(model: PreTrainedModel, names: list[str], whole: Source) -> Iterator[tuple[str, torch.Tensor]]:
    """The weights of the plain model, one at a time, with the adapter added in at its own scale."""
    for name in names:
        if not (plain_name := name_when_merged(name)):
            continue
        weight = whole(name)
        if name.endswith(".base_layer.weight"):
            path = name.removesuffix(".base_layer.weight")
            layer = model.get_submodule(path)
            (adapter,) = layer.lora_A
            down, up = (whole(f"{path}.lora_{side}.{adapter}.weight").float() for side in "AB")
            change = layer.scaling[adapter] * (up @ down)
            weight = weight + (change.T if layer.fan_in_fan_out else change)
        yield plain_name, weight


def save_adapter(
    folder: Path,
    model: PreTrainedModel,
    tensors: dict[str, torch.Tensor],
    base: str | None,
    revision: str | None = None,
) -> None:
    """In peft's layout. peft's own writer cannot gather ZeRO-3's shards."""
    ((adapter, config),) = model.peft_config.items()
    config.base_model_name_or_path, config.revision = base, revision
    config.save_pretrained(folder)
    named = {
        f"base_model.model.{name.replace(f'.{adapter}.', '.')}": tensor for name, tensor in tensors.items()
    }
    save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})

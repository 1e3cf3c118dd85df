"""LoRA through peft: adding an adapter, merging it and saving it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from surefit.architectures.weights import Source, generator_for
from surefit.options import Options

SCALING = 2  # lora_alpha / rank


def initial_value(name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    """peft's initialisation, seeded by name, so that it is the same in every layout."""
    bound = 0 if "lora_B" in name else shape[1] ** -0.5
    return torch.empty(shape, dtype=torch.float32).uniform_(
        -bound, bound, generator=generator_for(name, seed)
    )


def add_adapter(model: Any, opts: Options) -> None:
    """Freeze the model, and add an adapter in place to every linear layer but the head."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=opts.lora_rank,
        lora_alpha=SCALING * opts.lora_rank,
        target_modules="all-linear",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not parameter.is_meta:
            parameter.data.copy_(initial_value(name, parameter.shape, opts.seed))


def merged(model: Any, names: list[str], whole: Source) -> Iterator[tuple[str, torch.Tensor]]:
    """The weights of the plain model, one at a time, with the adapter added in."""
    for name in names:
        layer, wrapped, kind = name.partition(".base_layer.")
        if wrapped and kind == "weight":
            change = (
                whole(f"{layer}.lora_B.default.weight").float()
                @ whole(f"{layer}.lora_A.default.weight").float()
            )
            change = change.T if model.get_submodule(layer).fan_in_fan_out else change
            yield f"{layer}.weight", whole(name) + SCALING * change
        elif ".lora_" not in name:
            yield name.replace(".base_layer.", "."), whole(name)


def save_adapter(
    folder: Path, model: Any, tensors: dict[str, torch.Tensor], base: str | None, revision: str | None = None
) -> None:
    """In peft's layout. peft's own writer cannot gather ZeRO-3's shards."""
    config = model.peft_config["default"]
    config.base_model_name_or_path, config.revision = base, revision
    config.save_pretrained(folder)
    named = {f"base_model.model.{name.replace('.default.', '.')}": tensor for name, tensor in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})

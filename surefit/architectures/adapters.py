"""Adapter folders, in peft's layout."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel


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

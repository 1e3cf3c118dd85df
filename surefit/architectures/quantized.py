"""Quantized checkpoints, whose weights must not be read as plain numbers."""

import inspect
from typing import Any

from transformers import PreTrainedConfig
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from surefit.architectures.weights import TensorFiles
from surefit.base.errors import UserError

_PACKED = ("qweight", "weight_packed", "SCB", "absmax", "weight_scale", "weight_scale_inv", "_blocks")


def take_settings(config: PreTrainedConfig) -> dict[str, Any] | None:
    """Remove them from the config, since the model that trains and is exported is not quantized."""
    found = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config())]
    return next(filter(None, found), None)


def refusal(name: str, cause: str) -> UserError:
    fix = "start from the model's original release, in 16 or 32 bits, and quantize the export afterwards"
    return UserError(f"{name} is quantized, and {cause}", fix, "quantized-model")


def dequantizing(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings with which transformers loads plain weights from these files."""
    is_bitsandbytes = settings.get("load_in_8bit") or settings.get("load_in_4bit")
    method = "bitsandbytes" if is_bitsandbytes else settings.get("quant_method")
    kind = AUTO_QUANTIZATION_CONFIG_MAPPING.get(method)
    if not kind or "dequantize" not in inspect.signature(kind).parameters:
        raise refusal(name, f"transformers cannot dequantize {method} as it loads")
    return settings | {"dequantize": True}


def undeclared(files: TensorFiles) -> str | None:
    """A tensor that shows quantization, for files whose config says nothing of it."""
    for key, dtype in files.dtypes.items():
        is_matrix = len(files.shapes[key]) > 1 and key.endswith("weight")
        if key.endswith(_PACKED) or (is_matrix and dtype not in ("F64", "F32", "F16", "BF16")):
            return key
    return None

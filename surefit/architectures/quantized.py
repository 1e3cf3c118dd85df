"""Handle quantized weights: checkpoints that must not be read as plain numbers, and 4-bit layers."""

import inspect
from typing import Any

import torch
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING
from transformers.quantizers.quantizers_utils import should_convert_module

from surefit.architectures.weights import Source, TensorFiles
from surefit.base.errors import UserError

_PACKED = ("qweight", "weight_packed", "SCB", "absmax", "weight_scale", "weight_scale_inv", "_blocks")


def take_settings(config: PreTrainedConfig) -> dict[str, Any] | None:
    """Remove the quantization settings from the config, and return them.

    The model that is trained and exported is not quantized.
    """
    found = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config())]
    return next(filter(None, found), None)


def refusal(name: str, cause: str) -> UserError:
    fix = "start from the model's original release, in 16 or 32 bits, and quantize the export afterwards"
    return UserError(f"{name} is quantized, and {cause}", fix, "quantized-model")


def bits_of(settings: dict[str, Any] | None) -> int | None:
    """4 or 8, if bitsandbytes quantized the checkpoint."""
    for bits in (4, 8):
        if settings and settings.get(f"load_in_{bits}bit"):
            return bits
    return None


def dequantizing(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings with which transformers loads plain weights from these files."""
    method = settings.get("quant_method")
    kind = AUTO_QUANTIZATION_CONFIG_MAPPING.get(method)
    if not kind or "dequantize" not in inspect.signature(kind).parameters:
        raise refusal(name, f"transformers cannot dequantize {method} as it loads")
    return settings | {"dequantize": True}


def undeclared(files: TensorFiles) -> str | None:
    """The name of a tensor that shows quantization, for files whose config does not declare any."""
    for key, dtype in files.dtypes.items():
        is_matrix = len(files.shapes[key]) > 1 and key.endswith("weight")
        if key.endswith(_PACKED) or (is_matrix and dtype not in ("F64", "F32", "F16", "BF16")):
            return key
    return None


def four_bit_layers(model: PreTrainedModel, stored: dict[str, Any] | None = None) -> dict[str, Any]:
    """The layers that --load_in_4bit quantizes, by name. The model may have its adapter already."""
    # Mamba multiplies by two of its weights without calling their layers.
    skipped = [*(model._keep_in_fp32_modules or ()), "dt_proj", "x_proj"]
    skipped += (stored or {}).get("llm_int8_skip_modules") or []
    head = getattr(model.get_output_embeddings(), "base_layer", model.get_output_embeddings())
    is_adapted = hasattr(model, "peft_config")
    layers: dict[str, Any] = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        if type(layer) not in (torch.nn.Linear, Conv1D) or layer is head:
            continue
        if is_adapted and (layer.weight.requires_grad or ".lora_" in name):
            continue
        plain_name = name.removesuffix(".base_layer")
        if should_convert_module(plain_name, skipped):
            layers[plain_name] = layer
    return layers


def other_layers(model: PreTrainedModel, chosen: dict[str, Any]) -> list[str]:
    """Patterns for all layers but the chosen ones, since transformers must be told what not to quantize."""
    layers = model.named_modules(remove_duplicate=False)
    return [f"{name}$" for name, layer in layers if hasattr(layer, "weight") and name not in chosen]


def nf4(dtype: torch.dtype, nested: bool = False, skipped: list[str] | None = None) -> BitsAndBytesConfig:
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_use_double_quant=nested,
        llm_int8_skip_modules=skipped,
    )


def prepare_for_training(model: PreTrainedModel, dtype: torch.dtype) -> None:
    for layer in model.modules():
        if is_four_bit(getattr(layer, "weight", None)):
            layer.weight.module = layer
            layer.compute_dtype = dtype  # a quantized checkpoint may have named another
            # With this private switch of bitsandbytes on, one evaluation on a CPU with AVX512-BF16 repacks
            # the weights for good, and no gradient passes through them again.
            layer.support_avx512bf16_for_cpu = False


def is_four_bit(weight: Any) -> bool:
    return hasattr(weight, "quant_state")


def plain_shape(weight: Any) -> tuple[int, ...]:
    if not is_four_bit(weight):
        return tuple(weight.shape)
    shape = tuple(weight.quant_state.shape)
    return shape[::-1] if is_transposed(weight.module) else shape


def is_transposed(layer: torch.nn.Module) -> bool:
    """GPT-2 stores its matrices the other way round from the quantized layers that take their place."""
    # transformers notes the class that it replaced only in this private attribute.
    return getattr(layer, "source_cls", None) is Conv1D


def dequantized(model: PreTrainedModel) -> Source:
    """The weights of a model that bitsandbytes holds, one at a time, as the plain model has them."""
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    tensors = model.state_dict(keep_vars=True)

    def source(name: str) -> torch.Tensor:
        layer = model.get_submodule(name.rpartition(".")[0])
        if not (name.endswith(".weight") and hasattr(layer, "source_cls")):
            return tensors[name].detach()
        weight = dequantize_bnb_weight(layer.weight, getattr(layer, "state", None))
        return weight.T if is_transposed(layer) else weight

    return source

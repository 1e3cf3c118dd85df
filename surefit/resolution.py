"""From the flags that were typed to the options that hold. The result is `job.opts`."""

from dataclasses import replace
from importlib import import_module
from typing import Any

from surefit.architectures import adapters, quantized, vocabulary
from surefit.base.errors import UsageError
from surefit.options import Options, OptionsT
from surefit.start import StartingModel


def resolve(opts: OptionsT, devices: int, start: StartingModel) -> tuple[OptionsT, Any]:
    """Add what the layout's own config and the starting model imply. Also returns the layout's `Rules`."""
    rules = import_module(opts.layout.module).Rules(opts, devices)
    opts, implied = rules.opts, dict[str, Any]()
    if not opts.lora_rank:
        return opts, rules
    is_in_four_bits = quantized.bits_of(start.quantization) == 4
    if is_in_four_bits and not rules.partitions_weights and "load_in_4bit" not in opts.given:
        implied["load_in_4bit"] = True
    if opts.arithmetic == "float32" and not rules.casts_model:
        # Frozen 16-bit weights make the arithmetic 16-bit, and float16 then needs its loss scaling.
        dtype = start.stored_dtype if opts.torch_dtype == "auto" else opts.torch_dtype
        implied |= {"fp16": dtype == "float16", "bf16": dtype == "bfloat16"}
    if start.new_tokens:
        implied |= _for_new_tokens(opts, rules, start)
    opts = replace(opts, **implied)
    if "load_in_4bit" in implied:  # the layout may decide by it
        rules = type(rules)(opts, devices)
    adapters.refuse_variants(opts, rules.partitions_weights)
    return opts, rules


def _for_new_tokens(opts: Options, rules: Any, start: StartingModel) -> dict[str, Any]:
    """Their rows must train beside the adapter: alone where that can be done, or else the whole tables."""
    if start.config.is_encoder_decoder:
        raise UsageError("an encoder-decoder's new tokens cannot train under LoRA", "tune all its weights")
    tables = vocabulary.tables_of(start.skeleton)
    layers, whole = {name.split(".")[-2] for name in tables}, {*opts.lora_modules_to_save}
    is_zero3 = rules.partitions_weights and rules.casts_model
    has_bias = len(tables) > 2  # peft saves no rows of a bias
    began_so = start.earlier.opts.lora_modules_to_save if start.earlier else ()
    if is_zero3 or has_bias or layers & {*whole, *began_so}:
        return {"lora_modules_to_save": tuple(sorted(whole | layers))}
    if layers & {*opts.lora_target_modules}:
        raise UsageError("a table with new tokens cannot have an adapter too", "name other target modules")
    return {"trained_tokens": tuple(sorted(start.new_tokens))}

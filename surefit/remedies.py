"""Ways to use less memory. The plans, the `fix:` line and the out-of-memory message all use these."""

import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from surefit.base import libraries
from surefit.base.errors import UserError
from surefit.base.flags import as_arguments
from surefit.options import Options

Flags = dict[str, Any]  # None removes a flag
NO_ADAM: Flags = dict.fromkeys(("adam_beta1", "adam_beta2", "adam_epsilon"))
NO_GENERATION: Flags = dict.fromkeys(("metric", "sample_prompt"))
OFFLOADING = {"fsdp": "full_shard,offload", "deepspeed": "ds_configs/zero3_offload.json"}


class Method(NamedTuple):
    flags: Flags
    tradeoff: str
    is_fallback: bool = False  # worth naming only if plain full tuning does not fit
    offloads: bool = False


def methods(opts: Options, has_bf16: bool = True, is_stored_in_float32: bool = False) -> Iterator[Method]:
    """Ways to train that change what is trained, or how fast, with the best result first.

    A method that the user has chosen, such as LoRA, is kept.
    """
    adapter: Flags = {} if opts.lora_rank else {"lora_rank": 16}
    if is_stored_in_float32 and not opts.torch_dtype:
        adapter["torch_dtype"] = "float16" if opts.fp16 or not has_bf16 else "bfloat16"
    is_full_tuning = not (opts.lora_rank or opts.low_memory)
    takes_adapter = opts.lora_rank or (
        is_full_tuning and opts.model_name_or_path and not libraries.lacking("peft")
    )
    if is_full_tuning:
        yield Method({}, "full tuning, which gives up nothing")
    if is_full_tuning and "optim" not in opts.given:
        tradeoff = "full tuning with Adafactor, which keeps no momentum, and may need more steps than AdamW"
        yield Method({"optim": "adafactor"} | NO_ADAM, tradeoff, is_fallback=True)
    if takes_adapter and not opts.load_in_4bit:
        tradeoff = "LoRA, which learns a style or a task well, and a new language or new facts less well"
        yield Method(adapter, tradeoff)
    if has_bf16 and not opts.lora_rank:
        dropped = NO_ADAM | dict.fromkeys(("optim", "fp16", "bf16", "max_grad_norm"))
        tradeoff = "full tuning in bfloat16 with Adafactor, and with no momentum, clipping or accumulation"
        yield Method({"low_memory": True} | dropped, tradeoff, is_fallback=True)
    if takes_adapter and not libraries.lacking("bitsandbytes"):
        tradeoff = "QLoRA: LoRA on a 4-bit base, which is slower and a little less exact"
        yield Method(adapter | {"load_in_4bit": True}, tradeoff)
    if is_full_tuning:
        tradeoff = "full tuning with the optimizer on the host, which is slow"
        yield Method({}, tradeoff, is_fallback=True, offloads=True)


def splits(batch: int, largest: int, can_offload: bool) -> list[Flags]:
    """Ways to split a device's `batch` that all train the same model. The last needs the least memory."""
    sizes = [size for size in range(largest, 0, -1) if batch % size == 0]
    whole = [split(batch, size) for size in sizes]
    recomputing = [flags | {"gradient_checkpointing": True} for flags in whole]
    if can_offload:
        recomputing.append(recomputing[-1] | {"activation_offloading": True})
    return whole + recomputing


def split(batch: int, size: int) -> Flags:
    flags: Flags = {"per_device_train_batch_size": size}
    flags["gradient_accumulation_steps"] = batch // size if size < batch else None
    return flags


def advice(opts: Options) -> str:
    """Every remedy that the script supports, for a run that is out of memory despite the estimate."""
    batch = opts.per_device_train_batch_size * opts.gradient_accumulation_steps
    leanest = splits(batch, 1, "activation_offloading" in opts.layout.supported_flags)
    changes = [*leanest, *(method.flags for method in methods(opts))]
    changes += [{name: value} for name, value in OFFLOADING.items() if name in opts.layout.supported_flags]
    shown: list[str] = []
    named: Flags = {}
    for flags in changes:
        try:
            opts.with_flags(flags, opts.layout)
        except UserError:
            continue
        new = {name: value for name, value in flags.items() if value not in (None, getattr(opts, name))}
        # Each flag is named once, but --lora_rank is repeated, since --load_in_4bit needs it.
        new = {name: value for name, value in new.items() if name not in named or name == "lora_rank"}
        if new:
            shown.append(shlex.join(as_arguments(new)).replace("=", " "))
            named |= new
    if opts.per_device_eval_batch_size > opts.per_device_train_batch_size:
        shown.append("--per_device_eval_batch_size 1")
    if "micro_batch_tokens" in opts.layout.supported_flags and batch > 1:
        shown.append("a smaller --micro_batch_tokens")
    shown.append("a smaller --block_size")
    return f"try {'; '.join(shown)}. diagnose.py with the same flags estimates what fits"

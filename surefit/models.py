"""Build the torch model for a job, whole or a part at a time."""

import ctypes
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer

from surefit.architectures import compat, lora, pretrained
from surefit.architectures.families import family_of, why_plain
from surefit.architectures.weights import Source, starting_weights
from surefit.architectures.wrappers import unwrapped
from surefit.base import console, libraries
from surefit.base.errors import UserError
from surefit.job import Job
from surefit.kernels import attention, matmul


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def autocast(job: Job, device: torch.device) -> AbstractContextManager:
    dtype = torch.float16 if job.opts.fp16 else torch.bfloat16
    # Cached 16-bit weights would outlive a checkpointed block. Only the plain path uses a weight twice.
    return torch.autocast(device.type, dtype, job.opts.fp16 or job.opts.bf16, bool(why_plain(job.config)))


def weight_dtype(job: Job) -> torch.dtype:
    opts = job.opts
    if opts.low_memory:
        return torch.bfloat16
    return getattr(torch, job.export_dtype) if opts.lora_rank else torch.float32


def initial_weights(job: Job) -> Source:
    opts = job.opts
    return starting_weights(job.skeleton, opts.model_name_or_path, opts.seed, opts.model_revision)


def load_whole(job: Job, device: torch.device) -> PreTrainedModel:
    if not family_of(job.config):
        return load_with_transformers(job, weight_dtype(job), device_map={"": device}).to(device)
    model = job.empty_model().to(weight_dtype(job))
    materialize(model, device, initial_weights(job))
    torch.manual_seed(job.opts.seed)  # for weights that the script adds
    return model


def load_model(job: Job, device: torch.device) -> PreTrainedModel:
    """The whole model on one device, ready to train."""
    model = load_whole(job, device)
    if job.opts.lora_rank:
        lora.add_adapter(model, job.opts)
    return configure(model, job, device)


def load_with_transformers(job: Job, dtype: torch.dtype, **placement: Any) -> PreTrainedModel:
    """Any architecture. Only transformers knows how its files map to its modules."""
    opts, name = job.opts, job.opts.model_name_or_path
    settings: dict[str, Any] = {"dtype": dtype, "trust_remote_code": opts.trust_remote_code}
    if getattr(job.sizes, "attn_logit_softcapping", None):
        settings["attn_implementation"] = "eager"  # the fused kernels leave the cap out
    torch.manual_seed(opts.seed)
    if not name:
        return AutoModelForCausalLM.from_config(job.training_config(), **settings)
    strict = "missing-weights" not in opts.ignore_check
    settings |= {"config": job.training_config(), "revision": opts.model_revision}
    return _from_pretrained(name, strict, **settings, **placement)


def load_for_generation(
    name: str, dtype: str | None, trust_remote_code: bool, revision: str | None = None
) -> PreTrainedModel:
    device, config = best_device(), pretrained.load_config(name, trust_remote_code, revision)
    settings: dict[str, Any] = {
        "dtype": dtype or ("float32" if device.type == "cpu" else "auto"),
        "device_map": {"": device},
    }
    settings |= {"config": config, "trust_remote_code": trust_remote_code, "revision": revision}
    return _from_pretrained(name, True, **settings).eval()


def _from_pretrained(name: str, strict: bool, **settings: Any) -> PreTrainedModel:
    libraries.require(f"loading {name} straight onto its device", "accelerate")
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            name, output_loading_info=True, ignore_mismatched_sizes=True, **settings
        )
    except (OSError, ValueError, SafetensorError):
        with pretrained.loading(
            "weights", name, "name a finished output folder, or download the model again"
        ):
            raise
    missing = sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])])
    if missing and strict:
        raise missing_weights(name, missing)
    return model


def missing_weights(name: str, missing: list[str]) -> UserError:
    return UserError(
        f"{len(missing)} weights are absent from {name} or have another shape there, and would start random: "
        + ", ".join(missing[:3]),
        "use the config that came with the weights, or export them again with save_pretrained",
        "missing-weights",
    )


def copy_whole(parameter: torch.Tensor, whole: torch.Tensor) -> None:
    parameter.copy_(whole)


@torch.no_grad()
def materialize(
    model: PreTrainedModel, device: torch.device, source: Source, fill: Callable = copy_whole
) -> None:
    """Give storage and values to the parameters that an empty model still has. Tied ones stay tied."""
    for name, parameter in list(model.named_parameters()):
        real = torch.nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
        vars(real).update(vars(parameter))
        torch.utils.swap_tensors(parameter, real)
        fill(parameter, source(name))
    rebuild_rotary(model, device)


def rebuild_rotary(model: PreTrainedModel, device: torch.device) -> None:
    """Its tables are computed, not stored, and must be float32."""
    if hasattr(model.base_model, "rotary_emb"):
        model.base_model.rotary_emb = type(model.base_model.rotary_emb)(model.config).to(device)
    compat.rebuild_position_tables(model, device)


# Elementwise work is cheap to do again in the backward pass, and Llama's takes a quarter of its activations.
_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def _gated_mlp(mlp: Any, x: torch.Tensor) -> torch.Tensor:
    return mlp.down_proj(
        _recomputed(lambda gate, up: mlp.act_fn(gate) * up, mlp.gate_proj(x), mlp.up_proj(x))
    )


def choose_path(model: PreTrainedModel, job: Job, device: torch.device) -> str:
    """Set the model up for the fast path where that is right for it, and say which path it takes."""
    opts = job.opts
    if reason := why_plain(job.config):
        return f"plain path, one document at a time through the model's own loss, because {reason}"
    first_batch = job.train.batch(job.sequences(1)[: opts.per_device_train_batch_size])
    kernel = attention.choose_kernel(model, device, getattr(torch, opts.arithmetic), first_batch.lengths)
    compat.set_attention(model, kernel)
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation | FastGELUActivation):  # one kernel in place of eight
            model.set_submodule(name, torch.nn.GELU("tanh"))
        elif hasattr(module, "gate_proj") and not opts.torch_compile:
            module.forward = partial(_gated_mlp, module)
        elif type(module).__name__.endswith("RMSNorm") and not opts.torch_compile:
            module.forward = partial(_recomputed, module.forward)
    if device.type == "cpu" and opts.arithmetic == "float32" and not opts.torch_compile:
        matmul.speed_up(model)
    return f"fast path: no padding, {attention.DESCRIPTIONS[kernel]}, chunked loss on the targets"


def keep_freed_memory() -> None:
    """glibc would hand large tensors back to the kernel, and fault them in again a page at a time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def configure(model: PreTrainedModel, job: Job, device: torch.device) -> PreTrainedModel:
    """Apply the memory and speed flags to a model that has its weights."""
    opts, given, model = job.opts, model, unwrapped(model)
    if device.type == "cuda":  # either way, since NVIDIA's containers turn TF32 on
        torch.set_float32_matmul_precision("high" if opts.tf32 else "highest")
    path = choose_path(model, job, device)
    if job.ranks.first:
        arithmetic = opts.arithmetic + (" with TF32" if opts.tf32 else "")
        console.say(f"{job.config.model_type} on {device.type} in {arithmetic}, {path}")
    if device.type == "cpu":
        keep_freed_memory()
    if opts.gradient_checkpointing:
        compat.enable_checkpointing(model)
    if opts.torch_compile:
        # Block by block, since the blocks share one graph; with dynamic shapes, since lengths vary.
        for block in [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)] or [model]:
            block.compile(dynamic=True)
    torch.manual_seed(opts.seed)  # so that weights which the script adds are the same on every rank and rerun
    return given.train()

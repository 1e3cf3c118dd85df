"""Load a model partitioned for DeepSpeed's engine, and scale its loss and measure its gradients there.

DeepSpeed is imported only inside the functions that call it. The import takes seconds and starts CUDA, which
planning does not need.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights
from transformers.integrations.deepspeed import HfDeepSpeedConfig

from surefit import distributed, forward, models
from surefit.architectures import lora
from surefit.architectures.parts import auto_class, blocks_of, freeze_towers, recurrent_layers
from surefit.base.errors import collapsed_loss_scale
from surefit.data.batches import MicroBatch
from surefit.job import Job
from surefit.zero.rules import Rules
from surefit.zero.state import ZeroState as ZeroState
from surefit.zero.state import fill

Engine = Any  # a deepspeed.DeepSpeedEngine


def connect(job: Job, device: torch.device) -> dict[str, Any]:
    """Let DeepSpeed use the process group that exists, and return the config for its engine."""
    import deepspeed

    # Training calls none of DeepSpeed's own C++ operators, so its private list of them is emptied. Otherwise
    # it would try to build each, warn on a GPU machine with no CUDA compiler, and on a CPU compile one for
    # over a minute.
    deepspeed.ops.__compatible_ops__ = {}
    # DeepSpeed calls deprecated functions of torch, and a user can do nothing about that.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")
    deepspeed.init_distributed("nccl" if device.type == "cuda" else "gloo", auto_mpi_discovery=False)
    assert isinstance(job.rules, Rules)
    return job.rules.config.for_engine(job.sizes.hidden_size, job.devices)


class Objective(torch.nn.Module):
    """Runs the model and its loss as one forward pass.

    ZeRO-3 gathers a weight only inside a forward pass, and the loss uses the head's weight.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.config = model.config

    def forward(self, batch: forward.Batch, compute: Callable) -> Any:
        return compute(self.model, batch)


@contextmanager
def _partitioning(config: dict[str, Any]) -> Iterator[None]:
    """Have transformers work with ZeRO-3's shards, which it does only while an HfDeepSpeedConfig exists."""
    live = HfDeepSpeedConfig(config)
    yield
    del live


def load_model(job: Job, config: dict[str, Any], device: torch.device) -> PreTrainedModel:
    """Under ZeRO-3, each module is partitioned as it is built, so the whole model never exists."""
    from deepspeed.utils import set_z3_leaf_modules

    dtype = getattr(torch, job.opts.arithmetic)
    if job.opts.load_in_4bit:
        model = models.load_in_four_bits(job, dtype, device)
    else:
        model = _load_partitioned(job, config, dtype, device)
    if job.opts.lora_rank:
        lora.add_adapter(model, job.opts)
        for parameter in model.parameters():  # peft makes float32 adapters, but the engine keeps its own copy
            if parameter.requires_grad:
                parameter.data = parameter.data.to(dtype)
        # peft reads an expert's weights before their own module runs, so they are gathered for its layer.
        if wrappers := {type(layer) for layer in model.modules() if hasattr(layer, "parameter_name")}:
            set_z3_leaf_modules(model, list(wrappers))
    job.ranks.wait()  # the engine starts with a broadcast, which would not wait for a slow disk
    return models.configure(model, job, device)


def _load_partitioned(
    job: Job, config: dict[str, Any], dtype: torch.dtype, device: torch.device
) -> PreTrainedModel:
    # transformers will not partition weights that it dequantizes or resizes, so they are whole for a while.
    is_changed = job.quantization or job.new_tokens
    source = models.initial_weights(job) if models.is_read_by_tensor(job) or is_changed else None
    with _partitioning(config):
        if source:
            with no_init_weights():
                settings = models.build_settings(job.config, dtype, job.opts.trust_remote_code)
                model = auto_class(job.config).from_config(job.training_config(), **settings)
            model.tie_weights()
            for name, parameter in freeze_towers(model).named_parameters():
                fill(parameter, source(name))
        else:
            model = models.load_with_transformers(job, dtype)
    if source:
        models.fill_buffers(model, device, source)  # building the model has computed its buffers in 16 bits
    model.resize_token_embeddings = _partitioning(config)(model.resize_token_embeddings)
    return model


def in_step(job: Job, micro_batches: Iterable[MicroBatch]) -> Iterable[MicroBatch]:
    """Give every rank equally many documents, where that is needed.

    The plain path and recurrent layers run once per document, and ZeRO-3's ranks must run each layer equally
    often.
    """
    if not (job.verdict.reason or recurrent_layers(blocks_of(job.skeleton))):
        return micro_batches
    return distributed.with_equal_documents(job.ranks, micro_batches)


def _forgotten_scale(engine: Engine) -> float:
    """The fp16 loss scale under ZeRO-0, and otherwise 1.

    DeepSpeed 0.20.3 divides ZeRO-0's gradients by that scale, but never multiplies the loss by it. So we do,
    with the scale from the optimizer's private state.
    """
    is_affected = engine.fp16_enabled() and not engine.zero_optimization()
    return engine.optimizer.loss_scale_config.cur_scale if is_affected else 1.0


def loss_multiplier(engine: Engine) -> float:
    """The factor for the loss that makes gradients add up over the ranks, which the engine would average."""
    return engine.dp_world_size * _forgotten_scale(engine)


@dataclass
class Update:
    grad_norm: float = math.inf  # before clipping; infinite if float16 overflowed and the step was skipped


@contextmanager
def measured(engine: Engine) -> Iterator[Update]:
    """Wrap `engine.step()` to get the gradient's norm, which each stage and precision reports differently."""
    update = Update()
    if not (engine.zero_optimization() or engine.fp16_enabled() or engine.bfloat16_enabled()):
        # ZeRO-0 in float32 reports no norm, so the gradients are reduced early to measure it.
        engine.buffered_allreduce_fallback()
        gradients = [p.grad for p in engine.parameters() if p.grad is not None]
        update.grad_norm = float(torch.nn.utils.get_total_norm(gradients))
        engine.enable_backward_allreduce = False
        yield update
        engine.enable_backward_allreduce = True
        return
    scale = _forgotten_scale(engine)
    try:
        yield update
    except Exception as error:  # DeepSpeed raises the base class
        if "already at minimum" in str(error):
            raise collapsed_loss_scale(engine.optimizer.cur_scale) from None
        raise
    if engine.was_step_applied():
        update.grad_norm = float(engine.get_global_grad_norm()) / scale

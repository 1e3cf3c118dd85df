"""A model under DeepSpeed's engine: loading it partitioned, and reaching its state."""

import warnings
from collections.abc import Iterable
from typing import Any

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed import utils as ds
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights
from transformers.integrations.deepspeed import HfDeepSpeedConfig

from surefit import forward, models
from surefit.architectures import lora
from surefit.architectures.families import family_of, why_plain
from surefit.base.errors import collapsed_loss_scale
from surefit.data.batches import MicroBatch
from surefit.job import Job
from surefit.state import WEIGHT, State

MOMENTS = ("exp_avg", "exp_avg_sq")


def connect(job: Job, device: torch.device) -> dict[str, Any]:
    """Let DeepSpeed use the process group that exists, and return the config for its engine."""
    assert job.zero
    # On CPU it would first compile a shared-memory op for over a minute, and training never calls it.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")  # DeepSpeed's to mend
    deepspeed.init_distributed("nccl" if device.type == "cuda" else "gloo", auto_mpi_discovery=False)
    return job.zero.for_engine(job.sizes.hidden_size, job.devices)


class Objective(torch.nn.Module):
    """ZeRO-3 gathers a weight only inside a forward pass, so the use of the head must be inside one."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.config = model.config

    def forward(self, batch: forward.Batch, predict: bool = False) -> torch.Tensor:
        return (forward.next_logits if predict else forward.summed_loss)(self.model, batch)


@torch.no_grad()
def _fill(parameter: Any, whole: torch.Tensor) -> None:
    with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
        parameter.copy_(whole)


def load_model(job: Job, config: dict[str, Any], device: torch.device) -> Any:
    """Under ZeRO-3, each module is partitioned as it is built, so the whole model never exists."""
    dtype = getattr(torch, job.opts.arithmetic)
    partitioning = HfDeepSpeedConfig(config)  # transformers looks for a live one
    if family_of(job.config):
        with no_init_weights():
            model = AutoModelForCausalLM.from_config(job.training_config(), dtype=dtype)
        model.tie_weights()
        source = models.initial_weights(job)
        for name, parameter in model.named_parameters():
            _fill(parameter, source(name))
        models.rebuild_rotary(model, device)  # GPT-J's was just computed in 16 bits
    else:
        model = models.load_with_transformers(job, dtype)
    del partitioning
    if job.opts.lora_rank:
        lora.add_adapter(model, job.opts)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(
                dtype
            )  # peft makes float32 adapters; the engine keeps that copy
    job.ranks.wait()  # the engine starts with a broadcast, which would not wait for a slow disk
    return models.configure(model, job, device)


def in_step(job: Job, micro_batches: Iterable[MicroBatch]) -> Iterable[MicroBatch]:
    """On the plain path each document is a forward pass, and ZeRO-3's ranks must make equally many."""
    if not why_plain(job.config):
        return micro_batches
    own = [micro if len(micro.input_ids) > 1 else micro.with_filler([2]) for micro in micro_batches]
    most = map(max, zip(*job.ranks.gather([len(micro.lengths) for micro in own]), strict=True))
    return [
        micro.with_filler([2] * (count - len(micro.lengths))) for micro, count in zip(own, most, strict=True)
    ]


def _forgotten_scale(engine: Any) -> float:
    """ZeRO-0 divides gradients by the fp16 loss scale, but never multiplies the loss by it."""
    is_affected = engine.fp16_enabled() and not engine.zero_optimization()
    return engine.optimizer.loss_scale_config.cur_scale if is_affected else 1.0


def backward(engine: Any, loss: torch.Tensor) -> None:
    """Gradients must add up over ranks and micro-batches, where the engine would average them."""
    engine.backward(loss * (engine.dp_world_size * _forgotten_scale(engine)), scale_wrt_gas=False)


def clip_and_step(engine: Any) -> float:
    """Update the weights, and return the gradient's norm before clipping."""
    if engine.zero_optimization() or engine.fp16_enabled() or engine.bfloat16_enabled():
        scale = _forgotten_scale(engine)
        try:
            engine.step()
        except Exception as error:  # DeepSpeed raises the base class
            if "already at minimum" in str(error):
                raise collapsed_loss_scale(engine.optimizer.cur_scale) from None
            raise
        return float(engine.get_global_grad_norm()) / scale if engine.was_step_applied() else torch.inf
    # ZeRO-0 in float32 reports no norm, so the gradients are reduced early to measure it.
    engine.buffered_allreduce_fallback()
    norm = torch.nn.utils.get_total_norm([p.grad for p in engine.parameters() if p.grad is not None])
    engine.enable_backward_allreduce = False
    engine.step()
    engine.enable_backward_allreduce = True
    return float(norm)


class ZeroState(State):
    """Through DeepSpeed's accessors, which are exact at any stage and number of ranks."""

    def __init__(self, job: Job, engine: Any) -> None:
        super().__init__(job, engine.module.model, engine.basic_optimizer, engine.optimizer)
        self.engine, self.writes = engine, job.ranks.first
        # ZeRO-0 is not covered by the accessors. In 16 bits, it keeps one float32 twin per parameter.
        pairs = zip(
            *(getattr(engine.optimizer, name, []) for name in ("fp16_groups", "fp32_groups")), strict=False
        )
        self.twins = {low: high for lows, highs in pairs for low, high in zip(lows, highs, strict=True)}

        # Fresh state now, so that there is something to restore into, and no trace of ZeRO-0's trial step.
        for flat in self._optimized():
            state = {kind: torch.zeros_like(flat, requires_grad=False) for kind in MOMENTS}
            self.optimizer.state[flat] = state | {"step": torch.zeros((), device=flat.device)}
        if engine.zero_optimization_stage() in (1, 2):
            engine.optimizer._relink_hp_params_optimizer_state()  # or the accessors miss the second group
        if job.opts.arithmetic != "float32" and family_of(job.config) and not job.opts.lora_rank:
            source = models.initial_weights(job)  # the float32 copies were made from rounded weights
            for name, parameter in self.model.named_parameters():
                self.set(parameter, WEIGHT, source(name))

    def _optimized(self) -> list[torch.Tensor]:
        if self.engine.zero_optimization_stage() == 3:
            return self.engine.optimizer.fp32_partitioned_groups_flat
        return [flat for group in self.optimizer.param_groups for flat in group["params"]]

    def kinds(self, parameter: Any) -> list[str]:
        return [*MOMENTS, "step"] if parameter.requires_grad else []

    def get(self, parameter: Any, kind: str) -> torch.Tensor:
        if kind == "step":
            return self.optimizer.state[self._optimized()[0]]["step"].clone()
        if not parameter.requires_grad:
            with deepspeed.zero.GatheredParameters(parameter):
                return parameter.detach().clone()
        if not self.engine.zero_optimization():
            return super().get(self.twins.get(parameter, parameter), kind)
        if kind == WEIGHT:
            return ds.safe_get_full_fp32_param(parameter)
        return ds.safe_get_full_optimizer_state(parameter, kind)

    @torch.no_grad()
    def set(self, parameter: Any, kind: str, whole: torch.Tensor) -> None:
        if kind == WEIGHT:
            _fill(parameter, whole)
        if not parameter.requires_grad:
            return
        if not self.engine.zero_optimization():
            super().set(self.twins.get(parameter, parameter), kind, whole)
        elif kind == "step":
            for flat in self._optimized():
                self.optimizer.state[flat]["step"].copy_(whole)
        elif self.engine.zero_optimization_stage() == 3:
            # Its setter for whole tensors fails on a size that does not divide among the ranks.
            size = parameter.ds_tensor.numel()
            part = whole.flatten()[self.job.ranks.rank * size :][:size].float()
            part = F.pad(part, (0, size - len(part)))
            if kind == WEIGHT:
                ds.safe_set_local_fp32_param(parameter, part)
            else:
                ds.safe_set_local_optimizer_state(parameter, part, kind)
        elif kind == WEIGHT:
            ds.safe_set_full_fp32_param(parameter, whole.float())
        else:
            ds.safe_set_full_optimizer_state(parameter, whole, kind)

    @property
    def _loss_scaler(self) -> Any:
        return getattr(self.scaler, "loss_scale_config", None) or self.scaler.loss_scaler

    def get_loss_scale(self) -> dict[str, float] | None:
        if not self.job.opts.fp16:
            return None
        scaler = self._loss_scaler
        good_steps = getattr(scaler, "cur_iter", 0) - getattr(scaler, "last_overflow_iter", -1) - 1
        return {
            "scale": scaler.cur_scale,
            "good_steps": good_steps,
            "hysteresis": getattr(scaler, "cur_hysteresis", 1),
        }

    def set_loss_scale(self, saved: dict[str, float]) -> None:
        if self.engine.dynamic_loss_scale():
            scaler = self._loss_scaler
            scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = (
                saved["scale"],
                saved["good_steps"],
                -1,
            )
            scaler.cur_hysteresis = saved.get("hysteresis", scaler.cur_hysteresis)

    def loss_scale(self) -> float:
        return (self.get_loss_scale() or {"scale": 1.0})["scale"]

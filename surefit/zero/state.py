"""Read and write the whole weights and optimizer state inside DeepSpeed's engine."""

from typing import Any

import torch
import torch.nn.functional as F

from surefit import models
from surefit.architectures.parts import gathered
from surefit.base.errors import UserError
from surefit.job import Job
from surefit.state import WEIGHT, State

MOMENTS = ("exp_avg", "exp_avg_sq")
_ADAMS = ("Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam")


@torch.no_grad()
def fill(parameter: Any, whole: torch.Tensor) -> None:
    with gathered([parameter]):
        parameter.copy_(whole)


class ZeroState(State):
    """A run's state, through DeepSpeed's accessors, which are exact at any stage and number of ranks.

    The engine's float32 master weights under ZeRO-0, its loss scaler and the weights that it optimizes have
    no accessor, so those are read from its private attributes.
    """

    def __init__(self, job: Job, engine: Any) -> None:
        super().__init__(job, engine.module.model, engine.basic_optimizer, engine.optimizer)
        self.engine = engine
        self.writes = job.ranks.first
        # The accessors do not cover ZeRO-0. In 16 bits, it keeps a float32 master weight for each parameter.
        rounded_groups = getattr(engine.optimizer, "fp16_groups", [])
        master_groups = getattr(engine.optimizer, "fp32_groups", [])
        self.master_of: dict[Any, Any] = {}  # from each 16-bit parameter to its master weight
        for parameters, master_weights in zip(rounded_groups, master_groups, strict=False):
            self.master_of.update(zip(parameters, master_weights, strict=True))
        if engine.zero_optimization():
            self._start_adam()
        elif self.master_of:  # the engine has taken a trial step, which is undone here
            self.optimizer.state.clear()
            for parameter, master_weight in self.master_of.items():
                master_weight.data.copy_(parameter.data)
        if job.opts.arithmetic != "float32" and models.is_read_by_tensor(job) and not self._has_adapter:
            self._undo_rounding()

    def _start_adam(self) -> None:
        """Create Adam's state now and not at the first step, so that a checkpoint can be loaded into it."""
        name = type(self.optimizer).__name__
        if name not in _ADAMS or self.optimizer.defaults.get("amsgrad"):
            raise UserError(
                f"from ZeRO's flat shards, only Adam's two moments can be saved, and not {name}'s state",
                "use torch.optim.AdamW, or ds_configs/zero0.json, or another script",
            )
        if left_out := self._left_out():
            raise UserError(
                f"{left_out[0]} gets gradients, but is in no optimizer group", "add it, or freeze it"
            )
        for flat in self._optimized():
            state = {kind: torch.zeros_like(flat, requires_grad=False) for kind in MOMENTS}
            self.optimizer.state[flat] = state | {"step": torch.zeros((), device=flat.device)}
        if self.engine.zero_optimization_stage() < 3:
            # Without this private call, the accessors of ZeRO-1 and 2 miss one parameter group's state.
            self.engine.optimizer._relink_hp_params_optimizer_state()

    def _left_out(self) -> list[str]:
        """Weights that are not frozen, and that the engine's optimizer does not hold."""
        if self.engine.zero_optimization_stage() == 3:
            held = {parameter for group in self.engine.optimizer.fp16_groups for parameter in group}
        else:
            held = {parameter for parameter in self.model.parameters() if hasattr(parameter, "_hp_mapping")}
        return [name for name, p in self.model.named_parameters() if p.requires_grad and p not in held]

    def _undo_rounding(self) -> None:
        """Restore the exact starting values of the master weights, which the engine made from 16-bit ones.

        Any value that the script has changed since loading stays as it is.
        """
        source = models.initial_weights(self.job)
        dtype = getattr(torch, self.job.opts.arithmetic)
        for name, _ in self.job.skeleton.named_parameters():
            parameter = self.tensors.get(name)
            if parameter is None or not parameter.requires_grad:
                continue
            weight = self.get(parameter, WEIGHT).to(torch.float32, copy=True)
            exact = source(name)[: len(weight)].to(weight.device)
            rows = weight[: len(exact)]  # an embedding may have been resized
            if rows.shape == exact.shape:
                rows.copy_(torch.where(rows == exact.to(dtype), exact, rows))
                self.set(parameter, WEIGHT, weight)

    def _optimized(self) -> list[torch.Tensor]:
        if self.engine.zero_optimization_stage() == 3:
            return self.engine.optimizer.fp32_partitioned_groups_flat
        return [flat for group in self.optimizer.param_groups for flat in group["params"]]

    def shape(self, parameter: Any) -> tuple[int, ...]:
        return tuple(getattr(parameter, "ds_shape", super().shape(parameter)))

    def is_optimized(self, parameter: Any) -> bool:
        if self.engine.zero_optimization():
            return parameter.requires_grad
        return super().is_optimized(self.master_of.get(parameter, parameter))

    def outside(self) -> dict[str, Any]:
        if self.engine.zero_optimization():  # the engine itself refuses a parameter that its module lacks
            return {}
        master_weights = set(self.master_of.values())
        return {name: p for name, p in super().outside().items() if p not in master_weights}

    def try_optimizers(self) -> list[str] | None:
        return [*MOMENTS, "step"] if self.engine.zero_optimization() else super().try_optimizers()

    def kinds(self, parameter: Any) -> list[str]:
        if not self.engine.zero_optimization():
            return super().kinds(self.master_of.get(parameter, parameter))
        return [*MOMENTS, "step"] if parameter.requires_grad else []

    def get(self, parameter: Any, kind: str) -> Any:
        from deepspeed import utils as ds

        if kind == "step" and self.engine.zero_optimization():
            return torch.as_tensor(self.optimizer.state[self._optimized()[0]]["step"]).clone()
        if not parameter.requires_grad:
            with gathered([parameter], modifier_rank=None):
                return parameter.detach().clone()
        if not self.engine.zero_optimization():
            return super().get(self.master_of.get(parameter, parameter), kind)
        if kind == WEIGHT:
            return ds.safe_get_full_fp32_param(parameter)
        return ds.safe_get_full_optimizer_state(parameter, kind)

    @torch.no_grad()
    def set(self, parameter: Any, kind: str, whole: Any) -> None:
        from deepspeed import utils as ds

        if kind == WEIGHT:
            fill(parameter, whole)
        if not parameter.requires_grad:
            return
        if not self.engine.zero_optimization():
            super().set(self.master_of.get(parameter, parameter), kind, whole)
        elif kind == "step":
            for flat in self._optimized():
                self.optimizer.state[flat]["step"].fill_(float(whole))
        elif self.engine.zero_optimization_stage() == 3:
            # ZeRO-3's setter for whole tensors fails on a size that does not divide among the ranks.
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
            scaler.cur_scale = saved["scale"]
            scaler.cur_iter = saved["good_steps"]
            scaler.last_overflow_iter = -1
            scaler.cur_hysteresis = saved.get("hysteresis", scaler.cur_hysteresis)

    def loss_scale(self) -> float:
        saved = self.get_loss_scale()
        return saved["scale"] if saved else 1.0

"""Save, load and export a torch model and its optimizer, in one checkpoint format for every layout.

Files hold whole tensors under Hugging Face's names and layout, so they say nothing of how the run was
spread over devices. A layout only has to say how one of its tensors becomes whole, and back.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from transformers import PreTrainedModel

from surefit import models, optim, releases
from surefit.architectures import lora, merging, quantized, token_rows
from surefit.architectures.families import name_on_disk
from surefit.architectures.parts import unwrapped
from surefit.architectures.weights import Source, TensorFiles
from surefit.base import console
from surefit.base.errors import UserError
from surefit.job import Job
from surefit.kernels import shards
from surefit.output import description, export, readiness

WEIGHT = "weight"
OUTSIDE = "outside_the_model"  # the name of a parameter that only the optimizer knows
_OTHER_SCRIPT = "resume with the script that wrote it, or start from its weights with --model_name_or_path"


class State:
    """For a model whose tensors are whole on the rank that has them: one device, or a pipeline stage.

    `optimizer` may be a list of several.
    """

    def __init__(self, job: Job, model: PreTrainedModel, optimizer: Any, scaler: Any) -> None:
        self.job = job
        self.model = unwrapped(model)
        self.optimizer = optimizer
        self.scaler = scaler
        self.writes = True  # whether this rank writes tensors to disk
        self.config = export.config_of(job, self.model)
        self._skeleton = export.skeleton_of(job, self.config)

        # A stage's copy of a tied weight goes by the name of the original, and only the original is written.
        self.original = self._skeleton.all_tied_weights_keys
        every = self.model.state_dict(keep_vars=True)
        self.tensors = {
            name: tensor
            for name, tensor in every.items()
            if merging.name_when_merged(name) not in self.original and ".weight." not in name  # 4-bit scales
        }
        self.copies = {name: p for name, p in self.model.named_parameters() if name in self.original}
        self._has_adapter = any(job.ranks.gather(lora.has_adapter(self.model)))

        self.optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        self._optimizer_names = [type(each).__name__ for each in self.optimizers]
        self._first_settings: dict[int, dict[str, Any]] = {}
        self._find_groups()
        self._peft_types = {config.peft_type.value for config in getattr(model, "peft_config", {}).values()}
        # The names of the optimizers' state, such as exp_avg, once `check` has seen them.
        self._known_kinds: set[str] | None = None

    def _find_groups(self) -> None:
        """Map each parameter to its group and optimizer. Each save repeats this: the loop may add a group."""
        self._groups: dict[torch.Tensor, dict[str, Any]] = {}
        self._owners: dict[torch.Tensor, Optimizer] = {}
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                self._groups |= dict.fromkeys(group["params"], group)
                self._owners |= dict.fromkeys(group["params"], optimizer)
                self._first_settings.setdefault(id(group), _settings(group))

    def owner(self, parameter: torch.Tensor) -> Optimizer:
        """The optimizer that keeps this parameter's state.

        After a resume, the first optimizer also keeps the state of weights that the loop has not yet added
        again.
        """
        return self._owners.get(parameter, self.optimizers[0])

    # A layout overrides these methods.

    def shape(self, parameter: torch.Tensor) -> tuple[int, ...]:
        """The shape of the whole tensor, as files hold it."""
        return quantized.plain_shape(parameter)

    def is_optimized(self, parameter: torch.Tensor) -> bool:
        return parameter in self._groups

    def outside(self) -> dict[str, Any]:
        """Parameters that train beside the model, such as a loss's temperature."""
        inside = set(self.model.parameters())
        strays = [parameter for parameter in self._groups if parameter not in inside and parameter.numel()]
        return {f"{OUTSIDE}.{index}": parameter for index, parameter in enumerate(strays)}

    def kinds(self, parameter: torch.Tensor) -> list[str]:
        """The names of the optimizer's state for this parameter."""
        return sorted(self.owner(parameter).state.get(parameter, ()))

    def get(self, parameter: torch.Tensor, kind: str) -> Any:
        return parameter.detach() if kind == WEIGHT else self.owner(parameter).state[parameter][kind]

    def set(self, parameter: torch.Tensor, kind: str, whole: Any) -> None:
        if kind == WEIGHT:
            parameter.copy_(whole)
            return
        if isinstance(whole, torch.Tensor):
            group = self._groups.get(parameter, self.owner(parameter).defaults)
            # torch keeps the step count on the CPU, unless the optimizer is fused or capturable.
            on_host = kind == "step" and not (group.get("fused") or group.get("capturable"))
            whole = whole.to("cpu" if on_host else parameter.device, copy=True)
        self.owner(parameter).state[parameter][kind] = whole

    def get_loss_scale(self) -> dict[str, float] | None:
        state = self.scaler.state_dict()
        return {"scale": state["scale"], "good_steps": state["_growth_tracker"]} if state else None

    def set_loss_scale(self, saved: dict[str, float]) -> None:
        known = {"scale": saved["scale"], "_growth_tracker": saved["good_steps"] % optim.GROWTH_INTERVAL}
        self.scaler.load_state_dict(self.scaler.state_dict() | known)

    def try_optimizers(self) -> list[str] | None:
        """The names of the optimizers' state, such as exp_avg, or None if a trial step does not show them."""
        found = [readiness.kinds_of_optimizer_state(optimizer) for optimizer in self.optimizers]
        names: list[str] = []
        for kinds in found:
            if kinds is None:
                return None
            names += kinds
        return names

    # `Run` calls these methods.

    def check(self) -> None:
        """Refuse now what could not be saved, resumed or exported later."""
        ranks = self.job.ranks
        ranks.on_each(self._check_model)
        plain_names = ((merging.name_when_merged(name), tensor) for name, tensor in self.tensors.items())
        shapes = {name: self.shape(tensor) for name, tensor in plain_names if name and self.writes}
        readiness.check_export(self._skeleton, ranks.gather(shapes), ranks.first)
        if self.job.rules.splits_layers:
            originals = {name: self.tensors[name] for name in self.original.values() if name in self.tensors}
            copies = {self.original[name]: copy for name, copy in self.copies.items()}
            readiness.agree_on_tied_copies(ranks, originals | copies, self._groups)

        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        idle = [name for name, parameter in trained.items() if not self.is_optimized(parameter)]
        readiness.warn_of_idle_weights(ranks, idle)
        kinds = ranks.on_each(self.try_optimizers)
        if None in kinds:
            self._known_kinds = None
        else:
            self._known_kinds = {kind for own in kinds for kind in own or ()}

    def _check_model(self) -> None:
        tied = {*self.original, *self.original.values()}
        other_methods = self._peft_types - {"LORA"}
        reason = f"it is {min(other_methods)}" if other_methods else merging.why_unmergeable(self.model, tied)
        if reason:
            fix = "use LoRA or DoRA; to train a layer in full, call its requires_grad_()"
            raise UserError(f"this adapter could not be merged into the export: {reason}", fix)
        if self.outside() and self.job.ranks.size > 1:
            message = (
                "the optimizer has a parameter that the model lacks, and so the ranks would not share it"
            )
            raise UserError(message, "make it an attribute of the model")
        if self.config is not self.job.config:
            readiness.check_config(self.config)
        readiness.check_ties(self._skeleton, self.model.state_dict(keep_vars=True))

    def _changing(self, tensors: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """The tensors that a checkpoint holds, by their names on disk. An adapter's base is left out."""
        for name, tensor in tensors.items():
            if tensor.requires_grad or not self._has_adapter:
                yield name_on_disk(self.config, self.original.get(name, name)), tensor

    @torch.no_grad()
    def save(self, folder: Path) -> dict[str, Any]:
        """Write the tensors of a checkpoint, and return what belongs in its manifest."""
        self._find_groups()
        ranks = self.job.ranks
        inside = dict(self._changing(self.tensors))
        outside = self.outside()
        numbers: dict[str, Any] = {}  # optimizer state that is not a tensor
        groups: dict[str, Any] = {}  # what has changed in each parameter's group

        def optimizer_tensors() -> Iterator[tuple[str, torch.Tensor]]:
            for name, parameter in outside.items():
                yield name, self.get(parameter, WEIGHT)
            for name, parameter in (inside | outside).items():
                if changed := self._changed_settings(parameter):
                    groups[name] = changed
                for kind in self.kinds(parameter):
                    value = self.get(parameter, kind)
                    if isinstance(value, torch.Tensor):
                        yield f"{name}/{kind}", value
                    else:
                        numbers[f"{name}/{kind}"] = value

        weights = ((name, self.get(tensor, WEIGHT)) for name, tensor in inside.items())
        hashes = export.write_shards(
            folder, "adapter" if self._has_adapter else "model", weights, ranks, self.writes
        )
        hashes |= export.write_shards(folder, "optimizer", optimizer_tensors(), ranks, self.writes)
        if self._has_adapter:  # so that peft and generate.py can open the checkpoint
            export.write_adapter(folder, self.job, self.model, self._whole, self.config)
        else:
            dtype = "bfloat16" if self.job.opts.low_memory else "float32"
            export.on_disk(ranks, lambda: description.write(folder, self.job, dtype, self.config))
        for own_numbers, own_groups in ranks.gather([numbers, groups]):
            numbers = numbers | own_numbers
            groups = groups | own_groups
        optimizers = {"optimizers": self._optimizer_names, "numbers": numbers, "groups": groups}
        return {"loss_scale": self.get_loss_scale(), "files": hashes} | optimizers

    def _changed_settings(self, parameter: torch.Tensor) -> dict[str, Any]:
        """The settings of this parameter's group that have changed since the start.

        Some optimizers count their steps, or estimate a learning rate, in the group itself.
        """
        group = self._groups.get(parameter)
        if group is None:
            return {}
        first = self._first_settings[id(group)]
        return {name: value for name, value in _settings(group).items() if value != first.get(name)}

    @torch.no_grad()
    def load(self, folder: Path, manifest: dict[str, Any]) -> None:
        files = TensorFiles([folder / name for name in manifest["files"] if name.endswith(".safetensors")])
        numbers = manifest.get("numbers", {})
        groups = manifest.get("groups", {})
        kinds: dict[str, list[str]] = {}
        for key in sorted([*files.shapes, *numbers]):
            if "/" in key:  # optimizer state is stored as NAME/KIND
                parameter_name, _, kind = key.partition("/")
                kinds.setdefault(parameter_name, []).append(kind)
        saved_kinds = {kind for own in kinds.values() for kind in own}
        foreign = [] if self._known_kinds is None else sorted(saved_kinds - self._known_kinds)
        if foreign and manifest.get("optimizers") != self._optimizer_names:
            message = f"{folder} is of another optimizer, which kept {', '.join(foreign)}"
            raise UserError(message, _OTHER_SCRIPT)

        tensors = dict(self._changing(self.tensors | self.copies))
        tensors |= {name: parameter for name, parameter in self.outside().items() if name in files.shapes}
        read = files.reader()
        job = self.job

        def stored_name(name: str) -> str | None:
            return releases.stored_name(name, files.shapes, manifest, job.first_skeleton, job.skeleton)

        for own_name, tensor in tensors.items():
            name = own_name if own_name in files.shapes else stored_name(own_name)
            if not name:
                continue
            if name not in files.shapes:
                raise UserError(f"{folder} lacks the weight {name}", _OTHER_SCRIPT)
            if files.shapes[name] != self.shape(tensor):
                message = (
                    f"{name} has the shape {files.shapes[name]} in {folder}, and {self.shape(tensor)} now"
                )
                raise UserError(message, _OTHER_SCRIPT)
            self.set(tensor, WEIGHT, read(name))
            for kind in kinds.get(name, []):
                key = f"{name}/{kind}"
                self.set(tensor, kind, numbers[key] if key in numbers else read(key))
            self._groups.get(tensor, {}).update(groups.get(name, {}))
        if manifest["loss_scale"] and self.job.opts.fp16:
            self.set_loss_scale(manifest["loss_scale"])

    def _whole(self, name: str) -> torch.Tensor:
        return self.get(self.tensors[name if name in self.tensors else self.original[name]], WEIGHT)

    @torch.no_grad()
    def export(self, folder: Path) -> None:
        job = self.job
        names = list(self.tensors)
        if not self._has_adapter:
            weights = ((name, self._whole(name)) for name in names)
            export.write_model(folder, job, weights, self.writes, self.config)
            return
        is_rounded = any(tensor.dtype != torch.float32 for tensor in self.tensors.values())
        original = self._original_weights() if is_rounded and job.opts.merge_adapter else None
        if not job.opts.merge_adapter or (job.opts.load_in_4bit and not original):
            export.write_adapter(folder, job, self.model, self._whole, self.config)
            return

        def exact(name: str) -> torch.Tensor:
            """A frozen weight as it was before it was rounded or quantized, unless it was changed since."""
            tensor = self.tensors[name]
            plain_name = merging.name_when_merged(name) or ""
            if original and quantized.is_four_bit(tensor):
                return original(plain_name)
            held = self._whole(name)
            if original and held.dtype != torch.float32 and plain_name in of_base:
                stored = original(plain_name).to(held.device)
                return stored if torch.equal(stored.to(held.dtype), held) else held
            return held

        of_base = job.skeleton.state_dict().keys()
        export.write_model(folder, job, merging.merged(self.model, names, exact), self.writes, self.config)
        if original:
            job.ranks.on_each(job.require_weight_files().require_intact)  # they were read during the merge
        export.write_adapter(folder / "adapter", job, self.model, self._whole, self.config)

    @torch.no_grad()
    def load_export(self, folder: Path) -> None:
        """Put the exported weights in place of the trained ones. An adapter is merged into them already."""
        exported = export.read_model(folder, self._skeleton)
        known = self._skeleton.state_dict()
        for name, tensor in (self.tensors | self.copies).items():
            plain_name = merging.name_when_merged(name) or ""
            if plain_name in known:
                self.set(tensor, WEIGHT, exported(plain_name))
        for table, (rows, ids) in token_rows.by_table(self.model).items():
            self.set(self.tensors[rows], WEIGHT, exported(table)[ids])
        for layer in self.model.modules():
            if hasattr(layer, "base_layer"):
                layer._disable_adapters = True  # peft's own switch would freeze the adapter too

    def _original_weights(self) -> Source | None:
        """The base's weights as they are stored, for an exact merge.

        None if they were overwritten, or if they could be had only by loading the whole model again.
        A 4-bit run does load it again, since its own copy is too coarse.
        """
        job = self.job
        source: Source | None = None
        if job.opts.load_in_4bit or models.is_read_by_tensor(job):
            try:
                job.require_weight_files().require_intact()
                source = models.initial_weights(job)
            except UserError as error:
                if job.opts.load_in_4bit and job.ranks.first:
                    console.warn(f"the adapter is written alone, with nothing to merge into: {error.message}")
        return source if all(job.ranks.gather(source is not None)) else None


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """A group's plain settings, without the learning rate, which the loop sets at each step."""
    return {
        name: value
        for name, value in group.items()
        if name not in ("params", "lr", "base_lr") and readiness.is_plain_value(value)
    }


class ShardedState(State):
    """For FSDP2, tensor parallelism and replicas. All ranks make one tensor whole, and rank 0 writes it."""

    def __init__(self, job: Job, model: PreTrainedModel, optimizer: Any, scaler: Any) -> None:
        super().__init__(job, model, optimizer, scaler)
        self.writes = job.ranks.first

    @staticmethod
    def _in_memory(parameter: torch.Tensor, kind: str) -> str:
        """The rows of a transposed weight are the file's columns, and Adafactor's factors swap with them."""
        swapped = {"exp_avg_sq_row": "exp_avg_sq_col", "exp_avg_sq_col": "exp_avg_sq_row"}
        return swapped.get(kind, kind) if getattr(parameter, "transposed", False) else kind

    def shape(self, parameter: torch.Tensor) -> tuple[int, ...]:
        shape = super().shape(parameter)
        return shape[::-1] if getattr(parameter, "transposed", False) else shape

    def get(self, parameter: torch.Tensor, kind: str) -> Any:
        kind = self._in_memory(parameter, kind)
        value = super().get(parameter, kind)
        if not isinstance(value, torch.Tensor):
            return value
        return shards.gather(parameter, value, by_output=kind != "exp_avg_sq_col")

    def set(self, parameter: torch.Tensor, kind: str, whole: Any) -> None:
        kind = self._in_memory(parameter, kind)
        if not (isinstance(parameter, DTensor) and isinstance(whole, torch.Tensor)):
            super().set(parameter, kind, whole)
        elif kind == WEIGHT:
            shards.fill(parameter, whole)
        elif whole.shape == self.shape(parameter) and not isinstance(self.owner(parameter), optim.Adafactor):
            moment = self.owner(parameter).state[parameter][kind] = torch.empty_like(parameter)
            vars(moment).update(vars(parameter))
            shards.fill(moment, whole)
        else:  # a step count, or Adafactor's factors, which are whole on every rank
            by_output = kind != "exp_avg_sq_col"
            super().set(parameter, kind, shards.reorder(parameter, whole, to_disk=False, by_output=by_output))

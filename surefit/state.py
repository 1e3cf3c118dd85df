"""Move a torch run's weights and optimizer state to and from the one checkpoint format.

Files hold whole tensors under Hugging Face's names and layout, so they say nothing of how the run was
spread over devices. A layout only has to say how one of its tensors becomes whole, and back.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from surefit.architectures import lora
from surefit.architectures.families import name_on_disk
from surefit.architectures.weights import TensorFiles
from surefit.base.errors import UserError
from surefit.job import Job
from surefit.optim import GROWTH_INTERVAL
from surefit.output import export

WEIGHT = "weight"


class State:
    """For a model whose tensors are whole on the rank that has them: one device, or a pipeline stage."""

    def __init__(self, job: Job, model: Any, optimizer: Any, scaler: Any) -> None:
        self.job, self.model, self.optimizer, self.scaler = job, model, optimizer, scaler
        # A stage's copy of a tied weight goes by the name of the original, and only the original is written.
        self.original = job.skeleton.all_tied_weights_keys
        every = model.state_dict(keep_vars=True)
        self.tensors = {name: tensor for name, tensor in every.items() if name not in self.original}
        self.copies = {name: p for name, p in model.named_parameters() if name in self.original}
        self.writes = True

    def kinds(self, parameter: Any) -> list[str]:
        """The optimizer's tensors for this parameter."""
        return sorted(self.optimizer.state.get(parameter, ()))

    def get(self, parameter: Any, kind: str) -> torch.Tensor:
        return parameter.detach() if kind == WEIGHT else self.optimizer.state[parameter][kind]

    def set(self, parameter: Any, kind: str, whole: torch.Tensor) -> None:
        if kind == WEIGHT:
            parameter.copy_(whole)
        else:
            on_host = kind == "step" and self.job.opts.optim == "adafactor"
            self.optimizer.state[parameter][kind] = whole.to(
                "cpu" if on_host else parameter.device, copy=True
            )

    def get_loss_scale(self) -> dict[str, float] | None:
        state = self.scaler.state_dict()
        return {"scale": state["scale"], "good_steps": state["_growth_tracker"]} if state else None

    def set_loss_scale(self, saved: dict[str, float]) -> None:
        known = {
            "scale": saved["scale"],
            "_growth_tracker": saved["good_steps"] % GROWTH_INTERVAL,
        }
        self.scaler.load_state_dict(self.scaler.state_dict() | known)

    def _changing(self, tensors: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for name, tensor in tensors.items():
            if tensor.requires_grad or not self.job.opts.lora_rank:
                yield name_on_disk(self.job.config, self.original.get(name, name)), tensor

    @torch.no_grad()
    def save(self, folder: Path) -> dict[str, Any]:
        """Write the tensors of a checkpoint, and return what belongs in its manifest."""
        job, saved = self.job, list(self._changing(self.tensors))
        weights = ((name, self.get(tensor, WEIGHT)) for name, tensor in saved)
        moments = (
            (f"{name}/{kind}", self.get(tensor, kind))
            for name, tensor in saved
            for kind in self.kinds(tensor)
        )
        hashes = export.write_shards(
            folder, "adapter" if job.opts.lora_rank else "model", weights, job.ranks, self.writes
        )
        hashes |= export.write_shards(folder, "optimizer", moments, job.ranks, self.writes)
        if not job.opts.lora_rank:  # so that generate.py can open the checkpoint as a model
            export.on_disk(job.ranks, lambda: export.write_description(folder, job, "float32"))
        return {"loss_scale": self.get_loss_scale(), "files": hashes}

    @torch.no_grad()
    def load(self, folder: Path, manifest: dict[str, Any]) -> None:
        files = TensorFiles([folder / name for name in manifest["files"] if name.endswith(".safetensors")])
        kinds: dict[str, list[str]] = {}
        for name, slash, kind in (key.partition("/") for key in sorted(files.shapes)):
            kinds.setdefault(name, []).extend([kind] if slash else [])
        for name, tensor in self._changing(self.tensors | self.copies):
            if name not in files.shapes:
                raise UserError(f"{folder} lacks the weight {name}", "resume with the model that wrote it")
            self.set(tensor, WEIGHT, files[name])
            for kind in kinds[name]:
                self.set(tensor, kind, files[f"{name}/{kind}"])
        if manifest["loss_scale"] and self.job.opts.fp16:
            self.set_loss_scale(manifest["loss_scale"])

    @torch.no_grad()
    def export(self, folder: Path) -> None:
        def whole(name: str) -> torch.Tensor:
            return self.get(self.tensors[name], WEIGHT)

        job = self.job
        export.write_model(folder, job, lora.merged(self.model, list(self.tensors), whole), self.writes)
        if job.opts.lora_rank:
            adapter = {name: whole(name).cpu().contiguous() for name in self.tensors if ".lora_" in name}
            base = job.opts.model_name_or_path, job.opts.model_revision
            export.on_disk(
                job.ranks, lambda: lora.save_adapter(folder / "adapter", self.model, adapter, *base)
            )

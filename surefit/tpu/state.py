"""Save and load a JAX run's weights and optimizer state, as orbax checkpoints and a Hugging Face export."""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import torch
from jax import Array
from jax.experimental import multihost_utils

from surefit import models
from surefit.architectures.parts import tower_weights
from surefit.base.errors import UserError, first_line
from surefit.job import Job
from surefit.output import description, export, readiness


@jax.jit
def _finite(weights: dict[str, Array]) -> dict[str, Array]:
    return jax.tree.map(lambda weight: jnp.isfinite(weight).all(), weights)


@dataclass
class TrainState:
    job: Job
    weights: dict[str, Array]
    moments: Any

    def _tree(self) -> dict[str, Any]:
        return {"weights": self.weights, "optimizer": self.moments}

    def check(self) -> None:
        shapes = {name: weight.shape for name, weight in self.weights.items()}
        shapes |= {
            name: self.job.skeleton.get_parameter(name).shape for name in tower_weights(self.job.skeleton)
        }
        readiness.check_export(self.job.skeleton, [shapes], self.job.ranks.first)

    def save(self, folder: Path) -> dict[str, Any]:
        if broken := [name for name, finite in _finite(self.weights).items() if not finite]:
            raise export.not_finite(broken[0], "float32")
        failure = None
        try:
            with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
                checkpointer.save(folder / "arrays", self._tree())
        except (OSError, ValueError) as error:  # tensorstore reports a full disk as a ValueError
            failure = first_line(error)
        if failures := [each for each in self.job.ranks.gather(failure) if each]:
            raise export.WriteFailed(failures[0])
        export.on_disk(self.job.ranks, lambda: description.write(folder, self.job, "float32"))
        return {}

    def load(self, folder: Path, manifest: dict[str, Any]) -> None:
        """Restore a checkpoint onto this run's mesh, whatever mesh wrote it."""
        layout = jax.tree.map(ocp.utils.to_shape_dtype_struct, self._tree())
        # Free the present arrays first, to make room for the restored ones.
        self.weights, self.moments = {}, None
        with ocp.StandardCheckpointer() as checkpointer:
            try:
                tree = checkpointer.restore(folder.absolute() / "arrays", layout)
            except ValueError as error:
                message = f"{folder} holds other weights or another optimizer's state: {first_line(error)}"
                raise UserError(message, "resume with the script that wrote it") from None
        self.weights, self.moments = tree["weights"], tree["optimizer"]

    def load_export(self, folder: Path) -> None:
        """Put the exported weights in place of the trained ones."""
        exported = export.read_model(folder, self.job.skeleton)
        for name, weight in self.weights.items():
            whole = exported(name).float().numpy()
            self.weights[name] = jax.make_array_from_callback(whole.shape, weight.sharding, whole.__getitem__)

    def export(self, folder: Path) -> None:
        whole = (
            (name, torch.from_numpy(np.array(multihost_utils.process_allgather(weight, tiled=True))))
            for name, weight in self.weights.items()
        )
        towers = tower_weights(self.job.skeleton)
        source = models.initial_weights(self.job) if towers else None
        untouched = ((name, source(name)) for name in towers if source)
        export.write_model(folder, self.job, chain(whole, untouched), self.job.ranks.first)

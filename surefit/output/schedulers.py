"""Save and restore the torch learning-rate schedulers that an edited script has made."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from surefit.base import console
from surefit.base.errors import UserError

FILE = "schedulers.pt"


def _live(optimizers: Sequence[Any]) -> list[LRScheduler]:
    """The schedulers of these optimizers. A notebook may also hold those of other optimizers.

    An optimizer does not know its scheduler, so all of Python's objects are searched.
    """
    every = (each for each in gc.get_objects() if issubclass(type(each), LRScheduler))
    found = [each for each in every if getattr(each, "optimizer", None) in optimizers]
    # A scheduler inside another one is saved with the outer one.
    inner = [part for each in found for part in getattr(each, "_schedulers", ())]
    return sorted((each for each in found if each not in inner), key=_identity)


def _identity(scheduler: LRScheduler) -> tuple:
    """A sort key that is the same in every run of a script, unlike the order in which objects are found."""
    sizes = [parameter.numel() for group in scheduler.optimizer.param_groups for parameter in group["params"]]
    return type(scheduler).__name__, type(scheduler.optimizer).__name__, sizes


def save(folder: Path, optimizers: Sequence[Any]) -> None:
    states = []
    for scheduler in _live(optimizers):
        rates = [group["lr"] for group in scheduler.optimizer.param_groups]
        states.append((type(scheduler).__name__, scheduler.state_dict(), rates))
    if states:
        torch.save(states, folder / FILE)


def restore(checkpoint: Path, optimizers: Sequence[Any]) -> None:
    schedulers = _live(optimizers)
    path = checkpoint / FILE
    states = torch.load(path, weights_only=True) if path.exists() else []
    if [name for name, _, _ in states] != [type(each).__name__ for each in schedulers]:
        if schedulers:
            console.warn(f"{checkpoint} does not hold this script's scheduler, which starts again")
        return
    for scheduler, (_, state, rates) in zip(schedulers, states, strict=True):
        if len(rates) != len(scheduler.optimizer.param_groups):
            message = f"the scheduler in {checkpoint} is of an optimizer with {len(rates)} groups"
            raise UserError(message, "resume with the script that wrote it")
        scheduler.load_state_dict(state)
        for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate  # many schedulers compute each learning rate from the one before

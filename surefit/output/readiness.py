"""Refuse, before step 1, an edited model that could not be saved, resumed or exported as it trains."""

import copy
import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig, PreTrainedModel

from surefit.architectures import pretrained
from surefit.architectures.weights import Shapes
from surefit.base import console
from surefit.base.errors import UserError, first_line
from surefit.base.ranks import Ranks
from surefit.job import Job
from surefit.kernels.shards import shard_of
from surefit.output import description
from surefit.output.export import first_gap

_SAMPLE = "It's 1984:  12,345 lamps.\n\n\t등대 маяк 灯台"


def check_export(skeleton: PreTrainedModel, own_shapes: list[Shapes], speaks: bool) -> None:
    """`own_shapes` are those that each writing rank would export."""
    shapes = {name: shape for own in own_shapes for name, shape in own.items()}
    if gap := first_gap(skeleton, shapes):
        fix = "keep the model's layers as its config describes them, or change model.config to match"
        raise UserError(f"this model could not be exported: {gap}", fix)
    holders = Counter(name for own in own_shapes for name in own)
    if twice := [name for name, _ in skeleton.named_parameters() if holders[name] > 1]:
        raise UserError(f"two stages hold {twice[0]}", "give each layer to one stage")
    added = sorted(shapes.keys() - skeleton.state_dict().keys())
    if added and speaks:
        console.warn(f"{added[0]} is not part of this architecture: it is saved, but transformers ignores it")


def check_ties(skeleton: PreTrainedModel, tensors: dict[str, Any]) -> None:
    for tied, original in skeleton.all_tied_weights_keys.items():
        if tied in tensors and original in tensors and tensors[tied] is not tensors[original]:
            raise UserError(
                f"the config ties {tied} to {original}, but the model does not: the export would lose it",
                "set model.config.tie_word_embeddings = False",
            )


def agree_on_tied_copies(ranks: Ranks, copies: dict[str, Any], groups: dict[Any, dict[str, Any]]) -> None:
    """Make two pipeline stages treat their copies of a tied weight alike. If one is frozen, both are."""

    def treatment(parameter: Any) -> str | None:
        settings = {name: value for name, value in groups.get(parameter, {}).items() if name != "params"}
        return repr(settings) if parameter.requires_grad else None

    by_rank = ranks.gather({name: treatment(parameter) for name, parameter in copies.items()})
    for name in sorted({name for own in by_rank for name in own}):
        treatments = {own[name] for own in by_rank if name in own}
        if None in treatments:
            if name in copies:
                copies[name].requires_grad_(False)
            if len(treatments) > 1 and ranks.first:
                console.warn(f"{name} and the head are one weight, frozen on one stage, and now on both")
        elif len(treatments) > 1:
            raise UserError(
                f"the head is tied to {name}, but the first and the last stage would update it differently",
                "put the embedding and the head in the same optimizer group",
            )


def check_config(config: PreTrainedConfig) -> None:
    with tempfile.TemporaryDirectory() as folder:
        try:
            config.save_pretrained(folder)
        except Exception as error:  # each architecture validates in its own way
            cause = " ".join(str(error).split())
            raise UserError(f"the edited config could not be saved: {cause}", "mend model.config") from None


def warn_of_idle_weights(ranks: Ranks, idle: list[str]) -> None:
    """Warn of trainable weights that no optimizer has. They are no error: the loop may add them later."""
    idle = [name for own in ranks.gather(idle) for name in own]
    if idle and ranks.first:
        console.warn(
            f"{console.counted(len(idle), 'weight')}, such as {idle[0]}, would get gradients, but no "
            "optimizer that is saved has them: freeze them, or give State a list of all the optimizers"
        )


def check_tokenizer(job: Job) -> None:
    """Check that the exported tokenizer gives the ids that the run trains on.

    The model's type may decide which class loads a tokenizer, and classes split text differently.
    """
    with tempfile.TemporaryDirectory() as folder:
        description.write(Path(folder), job, job.export_dtype)
        served = pretrained.load_tokenizer(folder, job.opts.trust_remote_code)
    texts = [_SAMPLE, job.tokenizer.decode(job.train.cache.ids[:2048].tolist())]
    if all(served.encode(text) == job.tokenizer.encode(text) for text in texts):
        return
    message = (
        f"transformers would load the export's tokenizer as {type(served).__name__}, "
        "which gives other ids than this run trains on"
    )
    if job.opts.data_rules.takes_tokenizer_class:
        fix = "copy the tokenizer's files beside the model's config.json, and drop --tokenizer_name"
        raise UserError(message, fix, "round-trip")
    # This is only a warning, because a run that has already begun must be able to resume.
    console.warn(f"{message}; load it with PreTrainedTokenizerFast")


# Find out what state an optimizer keeps, before the run depends on saving that state.


def is_plain_value(value: Any) -> bool:
    """Whether the value comes back from JSON unchanged, except that tuples become lists."""
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True


def kinds_of_optimizer_state(optimizer: torch.optim.Optimizer) -> set[str] | None:
    """The keys of the optimizer's state, if a trial step shows them. Refuses state that cannot be saved."""
    name = type(optimizer).__name__
    chosen = [_samples(group["params"]) for group in optimizer.param_groups]
    try:
        states = _trial_step(optimizer, chosen)
    except Exception as error:  # each optimizer fails in its own way
        if not any(isinstance(parameter, DTensor) for group in chosen for parameter in group):
            # The optimizer may need calls that only the loop makes. If not, step 1 shows the same error.
            return None
        raise UserError(
            f"{name} cannot update sharded weights: {first_line(error)}",
            "give it tensor_parallel.unmixed(groups); or use an elementwise optimizer, or optim.Adafactor",
        ) from None
    for parameter, state in states.items():
        for kind, value in state.items():
            if not (isinstance(value, torch.Tensor) or is_plain_value(value)):
                message = f"{name} keeps a {type(value).__name__} as {kind!r}, which no checkpoint can hold"
                raise UserError(message, "use an optimizer whose state is tensors and numbers")
            if isinstance(value, DTensor) and value.ndim and value.shape != parameter.shape:
                message = f"{name} keeps {kind!r} sharded in a shape of its own, which could not be resumed"
                raise UserError(message, "use an elementwise optimizer, or optim.Adafactor")
    return {kind for state in states.values() for kind in state}


def _samples(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """The smallest trained parameter of each ndim and type, since an optimizer may treat each kind apart."""
    trained = sorted((p for p in parameters if p.requires_grad and p.numel()), key=lambda p: -p.numel())
    return list({(parameter.ndim, type(parameter)): parameter for parameter in trained}.values())


@torch.no_grad()
def _trial_step(
    optimizer: torch.optim.Optimizer, chosen: list[list[torch.Tensor]]
) -> dict[torch.Tensor, dict]:
    """Step the chosen parameters, return their optimizer state, and undo the step."""
    parameters = [parameter for group in chosen for parameter in group]
    originals = [shard_of(parameter).local.to("cpu", copy=True) for parameter in parameters]
    gradients = [parameter.grad for parameter in parameters]
    attributes = dict(vars(optimizer))
    state = dict(optimizer.state)
    groups = [dict(group) for group in optimizer.param_groups]
    # Every change is made in place, since a wrapper shares its groups and state with the optimizer inside it.
    try:
        for group, own in zip(optimizer.param_groups, chosen, strict=True):
            group["params"] = own
        optimizer.state.update({p: copy.deepcopy(state[p]) for p in parameters if p in state})
        for parameter in parameters:
            parameter.grad = torch.full_like(parameter, 1e-3)
        optimizer.step()
        return {parameter: optimizer.state.get(parameter, {}) for parameter in parameters}
    finally:
        vars(optimizer).update(attributes)
        _restore(optimizer.state, state)
        for group, before in zip(optimizer.param_groups, groups, strict=True):
            _restore(group, before)
        for parameter, original, gradient in zip(parameters, originals, gradients, strict=True):
            shard_of(parameter).local.copy_(original)
            parameter.grad = gradient


def _restore(changed: dict, before: dict) -> None:
    changed.clear()
    changed.update(before)

"""How a model's blocks divide among tensor-parallel ranks, from the plan that its config carries."""

import re

import torch
from transformers import PreTrainedModel

from surefit.architectures.families import family_of
from surefit.architectures.parts import blocks_of

# transformers' names for what can be done to a layer.
STYLES = (
    "colwise",
    "rowwise",
    "colwise_gather_output",
    "rowwise_split_input",
    "packed_colwise",  # a gate and its values in one matrix
    "replicated_with_grad_allreduce",  # a norm of each head: whole, but each rank sees only its own heads
)


def tensor_plan(model: PreTrainedModel) -> dict[str, str]:
    """A style for each layer that is split, named from within a block."""
    if family := family_of(model.config):
        return dict.fromkeys(family.columnwise, "colwise") | dict.fromkeys(family.rowwise, "rowwise")
    carried = model.config.get_text_config().base_model_tp_plan or {}
    parts = {name: module for block in blocks_of(model) for name, module in block.named_modules()}
    plan = {}
    for pattern, style in carried.items():
        in_block = re.match(r"\w+\.\*\.(.+)", pattern)  # such as layers.*.mlp.up_proj
        if in_block and in_block[1] in parts:
            plan[in_block[1]] = style
    if not plan:
        return {}
    for name, module in parts.items():
        plan = _packed_mlp(name, module) | plan
    return plan


def why_no_plan(model: PreTrainedModel) -> str | None:
    plan = tensor_plan(model)
    if not plan:
        return "its config has no plan for tensor parallelism"
    if unknown := sorted(set(plan.values()) - set(STYLES)):
        return f"its plan needs {unknown[0]}, which is not implemented"
    for block in blocks_of(model):
        for name, parameter in block.named_parameters():
            if parameter.ndim > 1 and name.rpartition(".")[0] not in plan:
                return f"its plan does not split {name}"
    return None


def _packed_mlp(name: str, module: torch.nn.Module) -> dict[str, str]:
    """The plan for a module if it is an MLP with its gate and values in one matrix.

    Granite 4's plan leaves out its MLP. Such an MLP's first layer puts out twice what its second takes in.
    """
    layers = [(own, child) for own, child in module.named_children() if isinstance(child, torch.nn.Linear)]
    if len(layers) != 2:
        return {}
    (up_name, up), (down_name, down) = layers
    if up.out_features != 2 * down.in_features:
        return {}
    return {f"{name}.{up_name}": "packed_colwise", f"{name}.{down_name}": "rowwise"}

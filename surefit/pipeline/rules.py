"""The checks and estimates of a pipeline."""

import copy
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import torch
from transformers import PreTrainedModel

from surefit import fast_path
from surefit.architectures import routers, twins
from surefit.architectures.families import family_of
from surefit.architectures.parts import blocks_of
from surefit.base.errors import Finding, Skip, first_line
from surefit.forward import hidden_states, loss_of_hidden, to_device
from surefit.job import Job
from surefit.kernels import attention
from surefit.options import Options
from surefit.pipeline import keep_only
from surefit.planning import planner, rules
from surefit.planning.activations import Activations
from surefit.planning.stages import stage_layers
from surefit.remedies import Flags


class Rules(rules.Rules):
    splits_model = splits_layers = True

    def __init__(self, opts: Options, devices: int) -> None:
        self.opts = opts
        self.model_parallel = devices

    def check(self, job: Job) -> Iterator[Finding]:
        reason = rules.why_not_split(job)
        if not reason and not family_of(job.config):
            reason = why_not_in_stages(job.skeleton)
        if reason:
            yield rules.refusal(job, reason)
            return
        stages = job.devices
        layers = job.sizes.num_hidden_layers
        micro_batches = job.opts.gradient_accumulation_steps
        if stages > layers:
            message = f"{stages} stages are more than the model's {layers} layers"
            fix = f"--nproc_per_node can be {', '.join(map(str, range(1, layers + 1)))}"
            yield Finding("parallel-layout", "error", message, fix)
        elif micro_batches < stages:
            message = f"{micro_batches} micro-batches keep {stages} stages mostly idle"
            fix = f"--gradient_accumulation_steps {4 * stages} or more, with a smaller batch"
            yield Finding("parallel-layout", "note", message, fix)

    def rehearsal(self, job: Job, ranks: int, scratch: Path) -> tuple[Flags, dict[str, str]]:
        return {"nproc_per_node": ranks}, {}  # all the ranks, since a script's edit may name any stage

    def shares(self, job: Job) -> list[planner.Share]:
        if not blocks_of(job.skeleton) or job.devices > job.sizes.num_hidden_layers:
            raise Skip("the layout is not possible")
        return [planner.share_of(job, layers, 1) for layers in stage_layers(job, job.devices)]

    def activations(self, job: Job, share: planner.Share, tokens: int, accelerator: bool) -> Activations:
        whole = super().activations(job, share, tokens, accelerator)
        of_stage = whole._replace(kept=whole.kept[share.layers], peak=whole.peak[share.layers])
        return of_stage if share.head else of_stage._replace(kept_outside=0)

    @staticmethod
    def spreads(job: Job, gpus: int, method: Flags, offloads: bool) -> Iterator[tuple[int, int, Flags]]:
        if gpus > 1 and not offloads:
            yield gpus, 1, {}


@lru_cache(maxsize=1)  # the plans ask for each method
def why_not_in_stages(skeleton: PreTrainedModel) -> str | None:
    """Cut a tiny copy of the model into three stages, and check that they give the whole copy's gradients."""
    if routers.asks_for_loss(skeleton.config):
        return "its router loss is formed from all layers at once"
    whole = twins.miniature(skeleton, all_layers=True)
    count = len(blocks_of(whole))
    if not count:
        return "its layers are not one list"
    stages = [range(*ends) for ends in pairwise(sorted({0, 1, count - 1, count}))]
    parts = [copy.deepcopy(whole) for _ in stages]
    called: list[torch.nn.Module] = []
    for block in blocks_of(whole):
        block.register_forward_pre_hook(lambda block, _: called.append(block))
    expected = fast_path.packed(fast_path.prepared(whole))
    if called != list(blocks_of(whole)):
        return "it does not run each layer once, in order"
    batch = to_device(fast_path.sample(), torch.device("cpu"))
    hidden = None
    try:
        for part, layers in zip(parts, stages, strict=True):
            keep_only(part, layers)
            fast_path.prepare(part, fast_path.Verdict(None, None, *whole.logit_transform), attention.LOOP)
            hidden = hidden_states(part, batch, hidden)
        assert hidden is not None
        loss = loss_of_hidden(parts[-1], hidden, batch) / batch.step_targets
        loss.backward()
    except Exception as error:  # each architecture fails in its own way
        return f"a tiny twin fails in stages ({first_line(error)})"
    if hidden.shape != (*batch.input_ids.shape, whole.config.get_text_config().hidden_size):
        return "its hidden states are not of its config's width"
    gradients: fast_path.Gradients = {}
    for part in parts:
        for name, parameter in part.named_parameters():
            original = whole.all_tied_weights_keys.get(name, name)
            if name == original and name in gradients:
                return f"every stage needs {name}"
            if parameter.grad is not None:
                gradients[original] = gradients.get(original, 0) + parameter.grad
    difference = fast_path.first_difference((loss.item(), gradients), expected)
    return difference and f"on a tiny twin, stages change {difference}"

"""The plainest possible training run, whose results every script must match, and the means to compare them.

Each document goes alone through the model's own forward and loss, in float32 on the CPU, with a stock
optimizer and schedule. Only the order of the data and LoRA's random start come from surefit.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers import AutoConfig, PreTrainedModel

from surefit.architectures import lora, quantized, routers
from surefit.architectures.parts import auto_class
from surefit.base.errors import Failed
from surefit.data.batches import MicroBatch
from surefit.job import Job
from surefit.options import Options
from surefit.schedule import warmup_steps

# Read what a run left behind, and say where two runs differ.


# Five steps with clipping and weight decay, at a learning rate that moves the weights enough to show a fault.
FIVE_STEPS = "--max_steps 5 --learning_rate 1e-3 --weight_decay 0.1 --max_grad_norm 0.5 --dropout 0"
ByStep = dict[int, float]


@dataclass(frozen=True)
class Tolerance:
    loss: float
    grad_norm: float  # relative
    weights: float | None  # None where rounding alone may reverse the sign of an Adam update


FLOAT32 = Tolerance(1e-5, 1e-4, 1e-4)
TASK = Tolerance(1e-4, 1e-3, None)
JAX = Tolerance(1e-4, 1e-4, 1e-4)
SIXTEEN_BIT = Tolerance(5e-3, 0.02, None)  # five steps lower the loss by over ten times as much


@dataclass(frozen=True)
class Outcome:
    losses: ByStep
    grad_norms: ByStep
    eval_losses: ByStep
    model: PreTrainedModel


def metrics(folder: str | Path = "out", key: str = "loss") -> ByStep:
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row[key] for row in rows if key in row}


def load(folder: str | Path) -> PreTrainedModel:
    model, report = auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    if wrong := [*report["missing_keys"], *report["unexpected_keys"]]:
        raise Failed(f"the saved model lacks or adds {len(wrong)} weights, such as {wrong[0]}")
    return model


def outcome_of(folder: str | Path) -> Outcome:
    return Outcome(metrics(folder), metrics(folder, "grad_norm"), metrics(folder, "eval_loss"), load(folder))


def assert_same_outcome(actual: Outcome, expected: Outcome, tolerance: Tolerance) -> str:
    """Raise `Failed` if the runs differ by more than the tolerance, or else say how close they are."""
    loss = _largest_gap("loss", actual.losses, expected.losses, tolerance.loss)
    _largest_gap("gradient norm", actual.grad_norms, expected.grad_norms, tolerance.grad_norm, relative=True)
    held_out = _largest_gap("held-out loss", actual.eval_losses, expected.eval_losses, tolerance.loss)
    closeness = f"losses within {max(loss, held_out):.0e}"
    if tolerance.weights is None:
        return closeness
    weights = assert_same_weights(actual.model, expected.model, tolerance.weights)
    return f"{closeness}, weights within {weights:.0e}"


def _largest_gap(what: str, actual: ByStep, expected: ByStep, limit: float, relative: bool = False) -> float:
    if list(actual) != list(expected):
        raise Failed(f"the {what} was logged at steps {list(actual)}, and should be at {list(expected)}")
    largest = 0.0
    for step, wanted in expected.items():
        found = actual[step]
        if found is None:
            raise Failed(f"the {what} at step {step} is not finite")
        gap = abs(found - wanted)
        if relative and wanted:
            gap /= abs(wanted)
        if not gap <= limit:
            raise Failed(f"the {what} at step {step} is {found:.6f}, and should be {wanted:.6f}")
        largest = max(largest, gap)
    return largest


@torch.no_grad()
def assert_same_weights(actual: PreTrainedModel, expected: PreTrainedModel, tolerance: float = 1e-4) -> float:
    """Raise `Failed` if a weight differs by more than the tolerance, or else return the largest gap."""
    wanted = expected.state_dict()
    gaps = {name: float((tensor - wanted[name]).abs().max()) for name, tensor in actual.state_dict().items()}
    for name, gap in gaps.items():
        if not gap <= tolerance:
            raise Failed(f"{name} is off by {gap:.1e}, where {tolerance:.0e} is allowed")
    return max(gaps.values())


# The reference run.


def mean_losses(model: PreTrainedModel, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
    """The model's own loss, and the part of that loss which comes from its router."""
    total = torch.zeros(())
    of_router = torch.zeros(())
    targets = 0
    for ids, labels in batch.documents():
        if count := int((labels[1:] != -100).sum()):
            output = model(
                input_ids=torch.tensor(ids)[None], labels=torch.tensor(labels)[None], use_cache=False
            )
            total = total + count * output.loss
            of_router = of_router + count * (routers.loss_in(output, model.config) or 0)
            targets += count
    return total / targets, of_router / targets


def mean_loss(model: PreTrainedModel, batch: MicroBatch) -> torch.Tensor:
    """The language-modelling loss, without the router's."""
    total, of_router = mean_losses(model, batch)
    return total - of_router


@torch.no_grad()
def held_out_loss(model: PreTrainedModel, job: Job) -> float:
    assert job.validation is not None
    return mean_loss(model.eval(), job.validation.batch(np.arange(len(job.validation)))).item()


def train(job: Job, adapter_config: Any = None) -> Outcome:
    """`adapter_config` is for architectures in which peft cannot adapt every linear layer."""
    opts = job.opts
    name = opts.model_name_or_path or ""
    if opts.load_in_4bit:
        nf4 = quantized.nf4(torch.float32, opts.use_bnb_nested_quant)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, quantization_config=nf4, device_map="cpu"
        )
        quantized.prepare_for_training(model, torch.float32)
    else:
        model = load(name)
    if opts.lora_rank:
        model = _with_adapter(model, opts, adapter_config)
    optimizer = _optimizer(model.parameters(), opts)
    warmup = warmup_steps(opts, job.steps)
    schedule = transformers.get_scheduler(opts.lr_scheduler_type, optimizer, warmup, job.steps)
    losses, norms = {}, {}
    held_out = {0: held_out_loss(model, job)} if job.validation else {}
    for step in range(1, job.steps + 1):
        torch.manual_seed(job.step_seed(step))  # if a step is one document, the scripts draw the same dropout
        loss, of_router = mean_losses(model.train(), job.train.batch(job.sequences(step)))
        loss.backward()
        losses[step] = (loss - of_router).item()
        norms[step] = torch.nn.utils.clip_grad_norm_(
            model.parameters(), opts.max_grad_norm or torch.inf
        ).item()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    if job.validation:
        held_out[job.steps] = held_out_loss(model, job)
    is_mergeable = opts.lora_rank and not opts.load_in_4bit
    return Outcome(losses, norms, held_out, model.merge_and_unload() if is_mergeable else model)


def _optimizer(parameters: Iterable[torch.Tensor], opts: Options) -> torch.optim.Optimizer:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": opts.weight_decay},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    if opts.optim == "adafactor":
        return transformers.Adafactor(
            groups, lr=opts.learning_rate, scale_parameter=False, relative_step=False
        )
    if opts.optim == "adamw_8bit":
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(groups, lr=opts.learning_rate, eps=opts.adam_epsilon)
    return torch.optim.AdamW(groups, lr=opts.learning_rate, eps=opts.adam_epsilon)


def _with_adapter(model: PreTrainedModel, opts: Options, config: Any) -> PreTrainedModel:
    import peft

    if opts.adapter:
        return peft.PeftModel.from_pretrained(model, opts.adapter, is_trainable=True)
    config = config or peft.LoraConfig(
        r=opts.lora_rank,
        lora_alpha=opts.lora_alpha or 2 * opts.lora_rank,
        lora_dropout=opts.lora_dropout or 0.0,
        target_modules=list(opts.lora_target_modules) or (None if opts.use_peft else "all-linear"),
        modules_to_save=list(opts.lora_modules_to_save) or None,
        use_rslora=opts.use_rslora,
    )
    adapted = peft.get_peft_model(model, config)
    lora.set_initial_values(model, opts.seed)
    return adapted

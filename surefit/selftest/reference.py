"""The plainest training there is, which every script must equal.

Each document goes alone through the model's own forward and loss, in float32 on the CPU, with a stock
optimizer and schedule. Only the order of the data and LoRA's random start come from surefit.
"""

from collections.abc import Iterable

import numpy as np
import torch
import transformers
from transformers import PreTrainedModel

from surefit.architectures import lora, routers
from surefit.data.batches import MicroBatch
from surefit.job import Job
from surefit.options import Options
from surefit.selftest.compare import Outcome, load


def mean_losses(model: PreTrainedModel, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
    """The model's own loss, and the part of it that is its router's."""
    total, of_router, targets = torch.zeros(()), torch.zeros(()), 0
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
    """Of the language alone."""
    total, of_router = mean_losses(model, batch)
    return total - of_router


@torch.no_grad()
def held_out_loss(model: PreTrainedModel, job: Job) -> float:
    assert job.validation is not None
    return mean_loss(model.eval(), job.validation.batch(np.arange(len(job.validation)))).item()


def train(job: Job) -> Outcome:
    opts = job.opts
    model = load(opts.model_name_or_path or "")
    if opts.lora_rank:
        model = _with_adapter(model, opts)
    optimizer = _optimizer(model.parameters(), opts)
    schedule = transformers.get_scheduler(opts.lr_scheduler_type, optimizer, opts.warmup_steps, job.steps)
    losses, norms = {}, {}
    held_out = {0: held_out_loss(model, job)} if job.validation else {}
    for step in range(1, job.steps + 1):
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
    return Outcome(losses, norms, held_out, model.merge_and_unload() if opts.lora_rank else model)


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
    return torch.optim.AdamW(groups, lr=opts.learning_rate, eps=opts.adam_epsilon)


def _with_adapter(model: PreTrainedModel, opts: Options) -> PreTrainedModel:
    import peft

    config = peft.LoraConfig(r=opts.lora_rank, lora_alpha=2 * opts.lora_rank, target_modules="all-linear")
    adapted = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data.copy_(lora.initial_value(name, parameter.shape, opts.seed))
    return adapted

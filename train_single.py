"""Fine-tune a causal language model on one device: a CUDA GPU, Apple MPS or the CPU.

    python train_single.py --model_name_or_path EleutherAI/pythia-70m \\
        --train_file examples/lighthouse.jsonl --output_dir runs/first

The same command resumes a stopped run. `python diagnose.py` with the same flags checks it first.

The loss is the cross-entropy of the answers' tokens, averaged over the whole step. Unlike TRL's SFTTrainer,
it learns only the assistant's turns, never cuts a long row unasked, and needs no padding: a micro-batch is
one row of documents that cannot attend to each other.
"""

from dataclasses import dataclass

from surefit import cli, layouts
from surefit.options import Options


@dataclass(frozen=True)
class ScriptOptions(Options):
    """Each field that you add is a flag: `z_loss: float = 0.0` gives --z_loss."""


if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    command_line = cli.start(layouts.ONE_DEVICE, __doc__, ScriptOptions)

from typing import cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from transformers import PreTrainedModel

from surefit import forward, models, optim, speedups
from surefit.data.batches import MicroBatch
from surefit.forward import Batch
from surefit.generation import in_training
from surefit.planning import sizing
from surefit.preflight import check_loaded_model, preflight
from surefit.run import Result, Run, or_earlier_result
from surefit.state import State


def make_optimizer(model: PreTrainedModel, opts: ScriptOptions, device: torch.device) -> Optimizer:
    """Matrices decay; biases and norms do not. A group may have an "lr" of its own."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if optim.is_matrix(p)], "weight_decay": opts.weight_decay},
        {"params": [p for p in trained if not optim.is_matrix(p)], "weight_decay": 0.0},
    ]
    if opts.optim == "adafactor":
        return optim.Adafactor(groups, opts.learning_rate, in_backward=opts.low_memory)
    if opts.optim == "adamw_8bit":
        return optim.adamw_8bit(groups, model, opts)
    betas = (opts.adam_beta1, opts.adam_beta2)
    fused = optim.can_fuse(opts, device)
    return torch.optim.AdamW(groups, opts.learning_rate, betas, opts.adam_epsilon, fused=fused)


def objective(model: PreTrainedModel, batch: Batch, opts: ScriptOptions) -> dict[str, Tensor]:
    """One micro-batch's share of the step's loss, and of any other number that is to be logged."""
    # For weights or another formula, forward.token_losses(model, batch) gives one loss for each target.
    cross_entropy = forward.summed_loss(model, batch)
    # Divided by the whole step's targets, so that how a step is split does not matter.
    loss = cross_entropy / batch.step_targets
    return {"loss": loss}


@or_earlier_result
def train(opts: ScriptOptions) -> Result:
    # Preflight and data: tokenize or open the cache, show the first batch, refuse a doomed run.
    job = preflight(opts)
    opts = job.opts  # with what the model implies, such as --fp16 for float16 LoRA

    # Model, with any adapter, --gradient_checkpointing and --torch_compile. What trains is float32;
    # --fp16 and --bf16 choose only the compute dtype.
    device = models.best_device()
    model = models.load_model(job, device)

    # Loading has changed attention, and any recurrent layer, to keep a batch's documents apart.
    # Each line here changes more layers, and may be deleted. A `forward` that you patch is left alone.
    speedups.share_prefixes(model)  # what rows start with, such as a system prompt, is computed once
    speedups.share_inputs(model)  # attention and MLPs: one 16-bit copy of the input for all projections
    if not opts.torch_compile:  # the compiler fuses these layers by itself
        speedups.fuse_gelu(model)  # GPT-2's activation: one operation in place of eight
        speedups.fuse_norms(model)  # RMS norms: one kernel on a GPU, which also keeps less
        speedups.recompute_gates(model)  # gated MLPs: recompute the activation, to save memory
        speedups.reorder_adapters(model)  # LoRA layers: no float32 copy of the input
        speedups.use_onednn(model)  # float32 linear layers on a CPU: oneDNN, where it is faster than MKL
    speedups.keep_freed_memory(device)  # on a CPU: reuse the last step's memory

    # Optimizer. Without --learning_rate, the rate is from the table in surefit/schedule.py.
    optimizer = make_optimizer(model, opts, device)
    scaler = torch.amp.GradScaler(device.type, enabled=opts.fp16)

    # Micro-batch size. Without this line, it is --per_device_train_batch_size. With it, a GPU gets the same
    # step in fewer and fuller micro-batches, up to this share of its free memory, and LoRA on a CPU gets
    # 512 tokens at a time. --micro_batch_tokens overrides both. Memory that is left goes to larger chunks
    # of the loss, and to keeping the weights' 16-bit copies. Load any second model above this line.
    job.sizing = sizing.from_free_memory(job, model, share=0.9)

    # Evaluation and samples
    @torch.no_grad()
    def eval_loss(micro: MicroBatch) -> float:
        with models.autocast(job, device):
            return forward.summed_loss(model.eval(), forward.to_device(micro, device)).item()

    def evaluate(run: Run) -> None:
        if run.should_evaluate:
            losses = [sum(map(eval_loss, job.eval_batches(source=source))) for source in job.held_out]
            run.log_evaluation(losses, in_training.task_scores(job, model))  # the scores of --metric
        if run.should_sample:
            run.show_samples(in_training.samples(job, model))

    # The loop. `Run` resumes from the newest whole checkpoint, and stops cleanly on SIGTERM or Ctrl-C.
    check_loaded_model(job, eval_loss, model)
    with Run(job, State(job, model, optimizer, scaler)) as run:
        evaluate(run)
        for step in run.steps():
            model.train()
            torch.manual_seed(job.step_seed(step))
            for group in optimizer.param_groups:
                base_rate = group.setdefault("base_lr", group["lr"])  # the group's initial learning rate
                group["lr"] = base_rate * job.rate_factor(step)

            # Forward and backward
            totals: dict[str, Tensor] = {}
            with models.rounded_weights(model, job):
                for batch in forward.prefetch(job.grouped_batches(step), device):
                    with models.autocast(job, device):
                        terms = objective(model, batch, opts)
                    scaler.scale(terms["loss"]).backward()
                    for name, value in (terms | batch.side_losses).items():  # such as a router's loss
                        totals[name] = totals.get(name, 0) + value.detach()

            # Update
            if opts.low_memory:  # each gradient was applied and freed during the backward pass
                grad_norm = cast(optim.Adafactor, optimizer).applied_norm()
            else:
                scaler.unscale_(optimizer)
                max_norm = opts.max_grad_norm or torch.inf
                grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
                scaler.step(optimizer)  # skipped if float16 gradients overflowed
                scaler.update()
                optimizer.zero_grad()

            metrics = {
                **totals,
                "grad_norm": grad_norm,
                "learning_rate": optimizer.param_groups[0]["lr"],
                "loss_scale": scaler.get_scale(),
            }
            run.log(step, metrics)
            evaluate(run)
            if run.should_save:
                run.save()
        return run.finish()


if __name__ == "__main__":
    cli.run(train, command_line)

"""Fine-tune on several GPUs with FSDP2: each holds a shard of the weights, gradients and optimizer state.

    python train_fsdp.py --nproc_per_node=8 --model_name_or_path EleutherAI/pythia-70m \\
        --train_file examples/lighthouse.jsonl --output_dir runs/fsdp

It starts its own ranks; torchrun and Slurm work too. The same command resumes a stopped run.

A block's weights are gathered just before it runs, and freed after it. Its gradients are summed over the
ranks, and each keeps its own rows. Unlike Trainer, this sums where FSDP would average, and divides the loss
by the whole step's targets, so any number of ranks trains the model that train_single.py does.
"""

from dataclasses import dataclass

from surefit import cli, layouts
from surefit.options import Options


@dataclass(frozen=True)
class ScriptOptions(Options):
    """Each field that you add is a flag: `z_loss: float = 0.0` gives --z_loss."""

    layout: layouts.Layout = layouts.FSDP


if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    command_line = cli.start(ScriptOptions.layout, __doc__, ScriptOptions)

import math

import torch
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.optim import Optimizer
from transformers import PreTrainedModel

from surefit import forward, fsdp, models, optim, speedups
from surefit.data.batches import MicroBatch, Split
from surefit.forward import Batch
from surefit.generation import in_training
from surefit.job import Job
from surefit.planning import sizing
from surefit.preflight import check_loaded_model, preflight
from surefit.run import Result, Run, or_earlier_result


def load_sharded(job: Job, device: torch.device) -> PreTrainedModel:
    """The model is sharded while empty, and each rank then reads only its own rows of each weight."""
    if not job.rules.partitions_weights:  # one device, or --fsdp no_shard: every rank has a whole replica
        return models.load_model(job, device)
    model, mesh = fsdp.empty_model(job), fsdp.make_mesh(job, device)
    offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if job.rules.offloads else OffloadPolicy()
    settings: dict = {"mesh": mesh["shard"], "offload_policy": offload}
    settings["ignored_params"] = fsdp.kept_whole(model)  # norms and biases
    # A block's weights are gathered in the compute dtype. Its gradients are added up in float32.
    mixed = MixedPrecisionPolicy(
        getattr(torch, job.opts.arithmetic), torch.float32, cast_forward_inputs=False
    )
    for block in fsdp.blocks(model):
        fully_shard(block, mp_policy=mixed, reshard_after_forward=job.rules.reshards, **settings)
    fully_shard(fsdp.Root(model, mesh), reshard_after_forward=False, **settings)  # embedding and head
    for unit in fsdp.units(model):  # a sum, not FSDP's mean: each loss is divided by the whole step's targets
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    fsdp.fill(model, job, device)
    return models.configure(model, job, device)


def make_optimizer(model: PreTrainedModel, opts: Options, device: torch.device) -> Optimizer:
    """Matrices decay; biases and norms do not. A group may have an "lr" of its own."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if optim.is_matrix(p)], "weight_decay": opts.weight_decay},
        {"params": [p for p in trained if not optim.is_matrix(p)], "weight_decay": 0.0},
    ]
    groups = optim.unmixed(groups)  # sharded and whole weights cannot share a kernel
    if opts.optim == "adafactor":
        return optim.Adafactor(groups, opts.learning_rate)
    if opts.optim == "adamw_8bit":
        return optim.adamw_8bit(groups, model, opts)
    betas = (opts.adam_beta1, opts.adam_beta2)
    return torch.optim.AdamW(groups, opts.learning_rate, betas, opts.adam_epsilon, fused=True)


@fsdp.gathering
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
    ranks, device = fsdp.join(opts)
    job = preflight(opts, ranks)
    opts = job.opts  # with what the model implies, such as --fp16 for float16 LoRA

    # Model, with any adapter, --gradient_checkpointing and --torch_compile.
    model = load_sharded(job, device)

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
    scaler = optim.LossScale(enabled=opts.fp16)

    # Micro-batch size: the same step in fewer and fuller micro-batches, up to this share of a GPU's free
    # memory. --micro_batch_tokens overrides it. Load any second model above this line.
    job.sizing = sizing.from_free_memory(job, model, share=0.9)

    # Evaluation and samples
    @torch.no_grad()
    def eval_loss(micro: MicroBatch) -> float:
        with models.autocast(job, device):
            return fsdp.gathering(forward.summed_loss)(model.eval(), forward.to_device(micro, device)).item()

    def held_out_loss(source: Split) -> float:
        return sum(ranks.gather(sum(map(eval_loss, fsdp.in_step(job, job.eval_batches(ranks.rank, source))))))

    def evaluate(run: Run) -> None:
        if run.should_evaluate:
            losses = [held_out_loss(source) for source in job.held_out]
            with fsdp.whole(model, job, enabled=bool(opts.metric)):
                run.log_evaluation(losses, in_training.task_scores(job, model))
        if run.should_sample:
            with fsdp.whole(model, job):
                run.show_samples(in_training.samples(job, model))

    # The loop. `Run` resumes from the newest whole checkpoint, and stops cleanly on SIGTERM or Ctrl-C.
    check_loaded_model(job, eval_loss, model)
    with Run(job, fsdp.ShardedState(job, model, optimizer, scaler)) as run:
        evaluate(run)
        for step in run.steps():
            model.train()
            torch.manual_seed(job.step_seed(step, ranks.rank))
            for group in optimizer.param_groups:
                base_rate = group.setdefault("base_lr", group["lr"])  # the group's initial learning rate
                group["lr"] = base_rate * job.rate_factor(step)

            # Forward and backward. A rank with no rows left runs a filler, since all must gather together.
            totals: dict[str, Tensor] = {}
            with models.rounded_weights(model, job):
                for batch in forward.prefetch(
                    fsdp.in_step(job, job.grouped_batches(step, ranks.rank)), device
                ):
                    with models.autocast(job, device):
                        terms = objective(model, batch, opts)
                    (terms["loss"] * scaler.scale).backward()
                    for name, value in (terms | batch.side_losses).items():  # such as a router's loss
                        totals[name] = totals.get(name, 0) + value.detach()

            # Update
            fsdp.sum_gradients(model, job, device)
            grad_norm = fsdp.gradient_norm(model, job) / scaler.scale
            overflowed = not math.isfinite(grad_norm)  # all ranks have the same norm, so all skip together
            if not overflowed:
                optim.unscale_and_clip(model, grad_norm, opts.max_grad_norm, scaler.scale)
                optimizer.step()
            scaler.update(overflowed)
            optimizer.zero_grad()

            metrics = {
                **ranks.add_up(totals),
                "grad_norm": grad_norm,
                "learning_rate": optimizer.param_groups[0]["lr"],
                "loss_scale": scaler.scale,
            }
            run.log(step, metrics)
            evaluate(run)
            if run.should_save:
                run.save()
        return run.finish()


if __name__ == "__main__":
    cli.run(train, command_line)

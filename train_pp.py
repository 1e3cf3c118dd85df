"""Fine-tune with pipeline parallelism: each GPU holds a run of layers, and all work at once (1F1B).

    python train_pp.py --nproc_per_node=3 --model_name_or_path EleutherAI/pythia-70m \\
        --train_file examples/lighthouse.jsonl --output_dir runs/pp \\
        --per_device_train_batch_size 1 --gradient_accumulation_steps 8

It starts its own ranks; torchrun works too. The accumulation steps are the pipeline's micro-batches:
the more there are, the less the stages wait. The same command resumes a stopped run.

The schedule is PipeDream-Flush's: after a warm-up, each stage alternates one forward and one backward pass,
and all update together at the end of the step, so no weights are stale. Stages are not interleaved.
"""

from dataclasses import dataclass

from surefit import cli, layouts
from surefit.options import Options


@dataclass(frozen=True)
class ScriptOptions(Options):
    """Each field that you add is a flag: `z_loss: float = 0.0` gives --z_loss."""

    layout: layouts.Layout = layouts.PIPELINE_PARALLEL


if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    command_line = cli.start(ScriptOptions.layout, __doc__, ScriptOptions)

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.pipelining import Schedule1F1B
from torch.optim import Optimizer
from transformers import PreTrainedModel

from surefit import distributed, models, optim, pipeline, speedups
from surefit.data.batches import MicroBatch
from surefit.forward import Batch
from surefit.planning import sizing
from surefit.planning.stages import stage_layers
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
        return optim.Adafactor(groups, opts.learning_rate)
    if opts.optim == "adamw_8bit":
        return optim.adamw_8bit(groups, model, opts)
    betas = (opts.adam_beta1, opts.adam_beta2)
    fused = optim.can_fuse(opts, device)
    return torch.optim.AdamW(groups, opts.learning_rate, betas, opts.adam_epsilon, fused=fused)


def objective(stage: pipeline.Stage, hidden: Tensor, batch: Batch, opts: ScriptOptions) -> dict[str, Tensor]:
    """One micro-batch's share of the step's loss, and of any other number that is to be logged."""
    # For weights or another formula, stage.token_losses(hidden, batch) gives one loss for each target.
    cross_entropy = stage.summed_loss(hidden, batch)
    # Divided by the whole step's targets, so that how a step is split does not matter.
    loss = cross_entropy / batch.step_targets
    return {"loss": loss}


@or_earlier_result
def train(opts: ScriptOptions) -> Result:
    # Preflight and data: tokenize or open the cache, show the first batch, refuse a doomed run.
    ranks, device = distributed.join()
    job = preflight(opts, ranks)
    opts = job.opts

    # Each stage's layers, such as [range(0, 10), range(10, 20), range(20, 28)]. The first stage also has the
    # embedding and the last the head, so this gives them fewer.
    layers = stage_layers(job, ranks.size)

    # Model. It is cut down while empty, and each rank then reads only its own layers.
    model = job.empty_model()
    pipeline.keep_only(model, layers[ranks.rank])
    models.materialize(model, device, models.initial_weights(job))
    models.configure(model, job, device)

    # Loading has changed attention, and any recurrent layer, to keep a batch's documents apart.
    # Each line here changes more layers, and may be deleted. A `forward` that you patch is left alone.
    # The other speed-ups of train_single.py are for adapters, CPUs, or rows that a stage does not pad.
    speedups.share_inputs(model)  # attention and MLPs: one 16-bit copy of the input for all projections
    if not opts.torch_compile:  # the compiler fuses these layers by itself
        speedups.fuse_gelu(model)  # GPT-2's activation: one operation in place of eight
        speedups.fuse_norms(model)  # RMS norms: one kernel on a GPU, which also keeps less
        speedups.recompute_gates(model)  # gated MLPs: recompute the activation, to save memory

    # Optimizer. Without --learning_rate, the rate is from the table in surefit/schedule.py.
    optimizer = make_optimizer(model, opts, device)
    scaler = optim.LossScale(enabled=opts.fp16)

    # On a GPU, free memory goes to larger chunks of the loss, and to 16-bit copies of the weights.
    # The line may be deleted. Load any second model above it.
    job.sizing = sizing.from_free_memory(job, model, share=0.9)

    # The schedule: one forward, one backward, in turn. It hands the stages the numbers of the micro-batches,
    # of which it needs at least one for each stage, and calls the loss on the last stage.
    stage = pipeline.Stage(job, model, device)
    numbers = torch.arange(max(opts.gradient_accumulation_steps, ranks.size))
    totals: dict[str, Tensor] = {}

    def scaled_loss(hidden: Tensor, number: Tensor) -> Tensor:
        terms = objective(stage, hidden, stage.batches[int(number)], opts)
        for name, value in terms.items():
            totals[name] = totals.get(name, 0) + value.detach()
        return terms["loss"] * scaler.scale

    schedule = Schedule1F1B(stage.for_engine(), len(numbers), scaled_loss, scale_grads=False)

    # Evaluation and samples. The last stage has the result, and shares it.
    @torch.no_grad()
    def eval_loss(micro_batches: Iterable[MicroBatch]) -> float:
        model.eval()
        results = map(stage.relay, micro_batches)
        own = sum(stage.summed_loss(hidden, batch).item() for hidden, batch in results if stage.is_last)
        return ranks.gather(own)[-1]

    @torch.no_grad()
    def next_token(ids: list[int]) -> int:
        model.eval()
        hidden, batch = stage.relay(MicroBatch.of_prompt(ids))
        own = int(model.lm_head(hidden[0, batch.predictors]).argmax()) if stage.is_last else None
        return ranks.gather(own)[-1]

    def evaluate(run: Run) -> None:
        if run.should_evaluate:
            run.log_evaluation([eval_loss(job.eval_batches(source=source)) for source in job.held_out])
        if run.should_sample:
            run.log_samples(next_token)

    # The loop. `Run` resumes from the newest whole checkpoint, and stops cleanly on SIGTERM or Ctrl-C.
    check_loaded_model(job, lambda micro: eval_loss([micro]), model)
    with Run(job, State(job, model, optimizer, scaler)) as run:
        evaluate(run)
        for step in run.steps():
            model.train()
            torch.manual_seed(job.step_seed(step, ranks.rank))
            for group in optimizer.param_groups:
                base_rate = group.setdefault("base_lr", group["lr"])  # the group's initial learning rate
                group["lr"] = base_rate * job.rate_factor(step)

            # Forward and backward of all micro-batches, interleaved across the stages
            totals.clear()
            stage.load(job.grouped_batches(step), len(numbers))
            inputs = [numbers] if stage.is_first else []  # the others receive theirs
            with models.rounded_weights(model, job):
                schedule.step(*inputs, number=numbers, target=numbers, return_outputs=False)

            # Update
            stage.sum_tied_gradient()
            grad_norm = stage.gradient_norm() / scaler.scale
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

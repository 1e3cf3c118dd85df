"""Fine-tune with pipeline parallelism: each GPU holds a run of layers, and all work at once (1F1B).

    python train_pp.py --nproc_per_node=3 --model_name_or_path EleutherAI/pythia-70m \\
        --train_file examples/lighthouse.jsonl --output_dir runs/pp \\
        --per_device_train_batch_size 1 --gradient_accumulation_steps 8

It starts its own ranks; torchrun works too. The accumulation steps are the pipeline's micro-batches:
the more there are, the less the stages wait. The same command resumes a stopped run.
"""

from surefit import cli

if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    command_line = cli.start("train_pp.py", __doc__)

import math
from collections.abc import Iterable

import torch
from torch.distributed.pipelining import Schedule1F1B

from surefit import distributed, forward, models, optim, pipeline
from surefit.data.batches import MicroBatch
from surefit.options import Options
from surefit.preflight import check_loaded_model, preflight
from surefit.run import Run
from surefit.stages import stage_layers
from surefit.state import State


def train(opts: Options) -> None:
    # Preflight and data: tokenize or open the cache, show the first batch, refuse a doomed run.
    ranks, device = distributed.join()
    job = preflight(opts, ranks)

    # Model. It is cut down while empty, and each rank then reads only its own layers.
    model = job.empty_model()
    pipeline.keep_only(model, stage_layers(job, ranks.size)[ranks.rank])
    models.materialize(model, device, models.initial_weights(job))
    stage = pipeline.Stage(job, models.configure(model, job, device), device)

    # Optimizer
    optimizer = optim.make_optimizer(model, opts)
    scaler = optim.LossScale(enabled=opts.fp16)

    # The schedule hands each stage the number of a micro-batch. 1F1B needs at least one per stage.
    numbers = torch.arange(max(opts.gradient_accumulation_steps, ranks.size))
    step_loss = torch.zeros((), device=device)

    def micro_loss(hidden: torch.Tensor, number: torch.Tensor) -> torch.Tensor:
        batch = stage.batches[int(number)]
        # Divided by the whole step's targets, so that how a step is split does not matter.
        loss = stage.summed_loss(hidden, batch) / batch.step_targets
        step_loss.add_(loss.detach())
        return loss * scaler.scale

    schedule = Schedule1F1B(stage.for_engine(), len(numbers), micro_loss, scale_grads=False)

    def train_step(step: int) -> tuple[float, float]:
        model.train()
        torch.manual_seed(job.step_seed(step, ranks.rank))
        optim.set_learning_rate(optimizer, job.learning_rate(step))
        step_loss.zero_()
        micro_batches = list(job.micro_batches(step))
        micro_batches += [MicroBatch.of([])] * (len(numbers) - len(micro_batches))
        stage.batches = [forward.to_device(micro, device) for micro in micro_batches]
        # Forward and backward of all micro-batches, interleaved across the stages.
        inputs = [numbers] if stage.is_first else []  # the others receive theirs
        schedule.step(*inputs, number=numbers, target=numbers, return_outputs=False)

        stage.sum_tied_gradient()
        grad_norm = stage.gradient_norm() / scaler.scale
        overflowed = not math.isfinite(grad_norm)  # all ranks have the same norm, so all skip together
        if not overflowed:
            optim.unscale_and_clip(model, grad_norm, opts.max_grad_norm, scaler.scale)
            optimizer.step()
        scaler.update(overflowed)
        optimizer.zero_grad()
        return distributed.total(step_loss).item(), grad_norm

    # Evaluation and samples. The last stage has the result, and shares it.
    @torch.no_grad()
    def eval_loss(micro_batches: Iterable[MicroBatch]) -> float:
        model.eval()
        results = map(stage.relay, micro_batches)
        return ranks.gather(sum(stage.summed_loss(*result).item() for result in results if stage.is_last))[-1]

    @torch.no_grad()
    def next_token(ids: list[int]) -> int:
        model.eval()
        hidden, batch = stage.relay(MicroBatch.of_prompt(ids))
        return ranks.gather(stage.is_last and int(model.lm_head(hidden[0, batch.predictors]).argmax()))[-1]

    def evaluate(run: Run) -> None:
        if run.should_evaluate:
            run.log_evaluation(eval_loss(job.eval_batches()))
        if run.should_sample:
            run.log_samples(next_token)

    # The loop. `Run` resumes from the newest whole checkpoint, and stops cleanly on SIGTERM or Ctrl-C.
    check_loaded_model(job, lambda micro: eval_loss([micro]), model)
    with Run(job, State(job, model, optimizer, scaler)) as run:
        evaluate(run)
        for step in run.steps():
            loss, grad_norm = train_step(step)
            run.log_step(step, loss, grad_norm, job.learning_rate(step), scaler.scale)
            evaluate(run)
            if run.should_save:
                run.save()
        run.finish()


if __name__ == "__main__":
    cli.run(train, command_line)

"""Fine-tune with tensor parallelism: every layer is split among the GPUs.

    python train_tp.py --nproc_per_node=4 --model_name_or_path EleutherAI/pythia-70m \\
        --train_file examples/lighthouse.jsonl --output_dir runs/tp

It starts its own ranks; torchrun works too. With a smaller --tensor_parallel_size, the other ranks
are data parallel. The same command resumes a stopped run.
"""

from surefit import cli

if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    command_line = cli.start("train_tp.py", __doc__)

import math

import torch
from torch.distributed.device_mesh import init_device_mesh

from surefit import distributed, forward, models, optim, tensor_parallel
from surefit.data.batches import MicroBatch
from surefit.options import Options
from surefit.preflight import check_loaded_model, preflight
from surefit.run import Run


def train(opts: Options) -> None:
    # Preflight and data: tokenize or open the cache, show the first batch, refuse a doomed run.
    ranks, device = distributed.join()
    job = preflight(opts, ranks)

    # Model. It is sharded while empty, and each rank then reads only its own slices.
    # The ranks of a "model" group see the same batch; those of a "data" group hold the same slices.
    mesh = init_device_mesh(
        device.type, (job.data_parallel, job.model_parallel), mesh_dim_names=("data", "model")
    )
    data_rank, replicas = mesh["data"].get_local_rank(), mesh["data"].get_group()
    model = job.empty_model()
    tensor_parallel.shard(model, mesh["model"])
    models.materialize(model, device, models.initial_weights(job), tensor_parallel.fill)
    models.configure(model, job, device)

    # Optimizer
    optimizer = optim.make_optimizer(model, opts)
    scaler = optim.LossScale(enabled=opts.fp16)

    def train_step(step: int) -> tuple[float, float]:
        model.train()
        # One seed per model group: its ranks must drop the same units, or their copies of the stream differ.
        torch.manual_seed(job.step_seed(step, data_rank))
        optim.set_learning_rate(optimizer, job.learning_rate(step))
        step_loss = torch.zeros((), device=device)
        for batch in forward.prefetch(job.micro_batches(step, data_rank), device):
            with models.autocast(job, device):
                # Divided by the whole step's targets, so that how a step is split does not matter.
                loss = forward.summed_loss(model, batch) / batch.step_targets
            (loss * scaler.scale).backward()
            step_loss += loss.detach()

        tensor_parallel.sum_gradients(model, mesh["data"])
        grad_norm = tensor_parallel.gradient_norm(model, mesh["model"]) / scaler.scale
        overflowed = not math.isfinite(grad_norm)  # all ranks have the same norm, so all skip together
        if not overflowed:
            optim.unscale_and_clip(model, grad_norm, opts.max_grad_norm, scaler.scale)
            optimizer.step()
        scaler.update(overflowed)
        optimizer.zero_grad()
        return distributed.total(step_loss, replicas).item(), grad_norm

    # Evaluation and samples
    @torch.no_grad()
    def eval_loss(micro: MicroBatch) -> float:
        with models.autocast(job, device):
            return forward.summed_loss(model.eval(), forward.to_device(micro, device)).item()

    @torch.no_grad()
    def next_token(ids: list[int]) -> int:
        with models.autocast(job, device):
            batch = forward.to_device(MicroBatch.of_prompt(ids), device)
            return int(forward.next_logits(model.eval(), batch).argmax())

    def evaluate(run: Run) -> None:
        if run.should_evaluate:
            losses = ranks.gather(sum(map(eval_loss, job.eval_batches(data_rank))))
            run.log_evaluation(sum(losses[:: job.model_parallel]))  # one rank of each model group
        if run.should_sample:
            run.log_samples(next_token)

    # The loop. `Run` resumes from the newest whole checkpoint, and stops cleanly on SIGTERM or Ctrl-C.
    check_loaded_model(job, eval_loss, model)
    with Run(job, tensor_parallel.ShardedState(job, model, optimizer, scaler)) as run:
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

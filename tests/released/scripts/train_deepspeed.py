"""Fine-tune with DeepSpeed ZeRO: data parallel, with optimizer state, gradients and weights sharded.

    deepspeed train_deepspeed.py --nproc_per_node=8 --model_name_or_path EleutherAI/pythia-70m \\
        --train_file examples/lighthouse.jsonl --output_dir runs/zero --deepspeed ds_configs/zero3.json

Plain python and torchrun work too. Without --deepspeed it uses ZeRO-3. The same command resumes a
stopped run.
"""

from surefit import cli

if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    command_line = cli.start("train_deepspeed.py", __doc__)

import deepspeed
import torch

from surefit import distributed, forward, optim, zero
from surefit.data.batches import MicroBatch
from surefit.options import Options
from surefit.preflight import check_loaded_model, preflight
from surefit.run import Run


def train(opts: Options) -> None:
    # Preflight and data: tokenize or open the cache, show the first batch, refuse a doomed run.
    ranks, device = distributed.join()
    job = preflight(opts, ranks)
    opts = job.opts  # with the fixed values of the DeepSpeed config taken in

    # Model. With --fp16 or --bf16 it is 16-bit, and the engine keeps the float32 weights that train.
    config = zero.connect(job, device)
    model = zero.load_model(job, config, device)

    # Optimizer. The engine shards it, and does the loss scaling and the clipping.
    optimizer = optim.make_optimizer(model, opts)
    engine, *_ = deepspeed.initialize(model=zero.Objective(model), optimizer=optimizer, config=config)
    state = zero.ZeroState(job, engine)

    def train_step(step: int) -> tuple[float, float]:
        engine.train()
        torch.manual_seed(job.step_seed(step, ranks.rank))
        optim.set_learning_rate(optimizer, job.learning_rate(step))
        step_loss = torch.zeros((), device=device)
        for batch in forward.prefetch(zero.in_step(job, job.micro_batches(step, ranks.rank)), device):
            # Divided by the whole step's targets, so that how a step is split does not matter.
            loss = engine(batch) / batch.step_targets
            zero.backward(engine, loss)
            step_loss += loss.detach()

        grad_norm = zero.clip_and_step(
            engine
        )  # skipped, on all ranks, if float16 gradients overflowed on any
        return distributed.total(step_loss).item(), grad_norm

    # Evaluation and samples
    @torch.no_grad()
    def eval_loss(micro: MicroBatch) -> float:
        engine.eval()
        return engine(forward.to_device(micro, device)).item()

    @torch.no_grad()
    def next_token(ids: list[int]) -> int:
        engine.eval()
        logits = engine(forward.to_device(MicroBatch.of_prompt(ids), device), predict=True)
        return ranks.gather(int(logits.argmax()))[0]  # all ranks must stop at the same token

    def evaluate(run: Run) -> None:
        if run.should_evaluate:
            own = sum(map(eval_loss, zero.in_step(job, job.eval_batches(ranks.rank))))
            run.log_evaluation(sum(ranks.gather(own)))
        if run.should_sample:
            run.log_samples(next_token)

    # The loop. `Run` resumes from the newest whole checkpoint, and stops cleanly on SIGTERM or Ctrl-C.
    check_loaded_model(job, eval_loss, model)
    with Run(job, state) as run:
        evaluate(run)
        for step in run.steps():
            loss, grad_norm = train_step(step)
            run.log_step(step, loss, grad_norm, job.learning_rate(step), state.loss_scale())
            evaluate(run)
            if run.should_save:
                run.save()
        run.finish()


if __name__ == "__main__":
    cli.run(train, command_line)

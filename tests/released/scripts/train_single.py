"""Fine-tune a causal language model on one device: a CUDA GPU, Apple MPS or the CPU.

    python train_single.py --model_name_or_path EleutherAI/pythia-70m \\
        --train_file examples/lighthouse.jsonl --output_dir runs/first

The same command resumes a stopped run. `python diagnose.py` with the same flags checks it first.
"""

from surefit import cli

if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    command_line = cli.start("train_single.py", __doc__)

import torch

from surefit import forward, models, optim
from surefit.data.batches import MicroBatch
from surefit.options import Options
from surefit.preflight import check_loaded_model, preflight
from surefit.run import Run
from surefit.state import State


def train(opts: Options) -> None:
    # Preflight and data: tokenize or open the cache, show the first batch, refuse a doomed run.
    job = preflight(opts)
    opts = job.opts  # with what the model implies, such as --fp16 for LoRA on float16 weights

    # Model. Weights are float32; --fp16 and --bf16 choose the arithmetic only.
    device = models.best_device()
    model = models.load_model(job, device)

    # Optimizer
    optimizer = optim.make_optimizer(model, opts)
    scaler = torch.amp.GradScaler(device.type, enabled=opts.fp16)

    def train_step(step: int) -> tuple[float, float]:
        model.train()
        torch.manual_seed(job.step_seed(step))
        optim.set_learning_rate(optimizer, job.learning_rate(step))
        step_loss = torch.zeros((), device=device)
        for batch in forward.prefetch(job.micro_batches(step), device):
            with models.autocast(job, device):
                # Divided by the whole step's targets, so that how a step is split does not matter.
                loss = forward.summed_loss(model, batch) / batch.step_targets
            scaler.scale(loss).backward()
            step_loss += loss.detach()

        if opts.low_memory:  # each gradient was applied and freed during the backward pass
            return step_loss.item(), optimizer.applied_norm().item()
        scaler.unscale_(optimizer)
        grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), opts.max_grad_norm or torch.inf)
        scaler.step(optimizer)  # skipped if float16 gradients overflowed
        scaler.update()
        optimizer.zero_grad()
        return step_loss.item(), grad_norm.item()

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
            run.log_evaluation(sum(map(eval_loss, job.eval_batches())))
        if run.should_sample:
            run.log_samples(next_token)

    # The loop. `Run` resumes from the newest whole checkpoint, and stops cleanly on SIGTERM or Ctrl-C.
    check_loaded_model(job, eval_loss, model)
    with Run(job, State(job, model, optimizer, scaler)) as run:
        evaluate(run)
        for step in run.steps():
            loss, grad_norm = train_step(step)
            run.log_step(step, loss, grad_norm, job.learning_rate(step), scaler.get_scale())
            evaluate(run)
            if run.should_save:
                run.save()
        run.finish()


if __name__ == "__main__":
    cli.run(train, command_line)

"""Fine-tune with DeepSpeed ZeRO: data parallel, with optimizer state, gradients and weights sharded.

    deepspeed train_deepspeed.py --nproc_per_node=8 --model_name_or_path EleutherAI/pythia-70m \\
        --train_file examples/lighthouse.jsonl --output_dir runs/zero --deepspeed ds_configs/zero3.json

Plain python and torchrun work too. Without --deepspeed it uses ZeRO-3, or the highest stage that
--load_in_4bit and --optim adamw_8bit allow. The same command resumes a stopped run.

Stage 1 shards the optimizer's state, stage 2 also the gradients, and stage 3 also the weights. Unlike
Trainer, this writes checkpoints of whole tensors, which resume on any number of ranks and in other scripts.
"""

from dataclasses import dataclass

from surefit import cli, layouts
from surefit.options import Options


@dataclass(frozen=True)
class ScriptOptions(Options):
    """Each field that you add is a flag: `z_loss: float = 0.0` gives --z_loss."""

    layout: layouts.Layout = layouts.ZERO


if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    command_line = cli.start(ScriptOptions.layout, __doc__, ScriptOptions)

from functools import partial

import deepspeed
import torch
from torch import Tensor
from torch.optim import Optimizer
from transformers import PreTrainedModel

from surefit import distributed, forward, optim, speedups, zero
from surefit.data.batches import MicroBatch, Split
from surefit.forward import Batch
from surefit.planning import sizing
from surefit.preflight import check_loaded_model, preflight
from surefit.run import Result, Run, or_earlier_result


def make_optimizer(model: PreTrainedModel, opts: ScriptOptions, device: torch.device) -> Optimizer:
    """Matrices decay; biases and norms do not. A group may have an "lr" of its own."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if optim.is_matrix(p)], "weight_decay": opts.weight_decay},
        {"params": [p for p in trained if not optim.is_matrix(p)], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]  # ZeRO cannot shard an empty one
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
    ranks, device = distributed.join()
    job = preflight(opts, ranks)
    opts = job.opts  # with the fixed values of the DeepSpeed config taken in

    # Model. With --fp16 or --bf16 it is 16-bit, and the engine keeps the float32 weights that train.
    config = zero.connect(job, device)
    model = zero.load_model(job, config, device)

    # Loading has changed attention, and any recurrent layer, to keep a batch's documents apart.
    # Each line here changes more layers, and may be deleted. A `forward` that you patch is left alone.
    # The other speed-ups of train_single.py are for CPUs, and this layout is for GPUs.
    speedups.share_prefixes(model)  # what rows start with, such as a system prompt, is computed once
    speedups.share_inputs(model)  # attention and MLPs: one 16-bit copy of the input for all projections
    if not opts.torch_compile:  # the compiler fuses these layers by itself
        speedups.fuse_gelu(model)  # GPT-2's activation: one operation in place of eight
        speedups.fuse_norms(model)  # RMS norms: one kernel on a GPU, which also keeps less
        speedups.recompute_gates(model)  # gated MLPs: recompute the activation, to save memory
        speedups.reorder_adapters(model)  # LoRA layers: no float32 copy of the input

    # Micro-batch size. Without this line, it is --per_device_train_batch_size. With it, a GPU gets the same
    # step in fewer and fuller micro-batches, up to this share of its free memory.
    # --micro_batch_tokens overrides both. Load any second model above this line.
    job.sizing = sizing.from_free_memory(job, model, share=0.9)

    # Optimizer. The engine shards it, and does the loss scaling and the clipping.
    # Without --learning_rate, the rate is from the table in surefit/schedule.py.
    optimizer = make_optimizer(model, opts, device)
    engine, *_ = deepspeed.initialize(model=zero.Objective(model), optimizer=optimizer, config=config)
    state = zero.ZeroState(job, engine)

    # Evaluation and samples. ZeRO-3 gathers weights only inside a call of the engine, so all goes through it.
    @torch.no_grad()
    def eval_loss(micro: MicroBatch) -> float:
        engine.eval()
        return engine(forward.to_device(micro, device), compute=forward.summed_loss).item()

    @torch.no_grad()
    def next_token(ids: list[int]) -> int:
        engine.eval()
        batch = forward.to_device(MicroBatch.of_prompt(ids), device)
        own = int(engine(batch, compute=forward.next_logits).argmax())
        return ranks.gather(own)[0]  # all ranks must stop at the same token

    def held_out_loss(source: Split) -> float:
        own = sum(map(eval_loss, zero.in_step(job, job.eval_batches(ranks.rank, source))))
        return sum(ranks.gather(own))

    def evaluate(run: Run) -> None:
        if run.should_evaluate:
            run.log_evaluation([held_out_loss(source) for source in job.held_out])
        if run.should_sample:
            run.log_samples(next_token)

    # The loop. `Run` resumes from the newest whole checkpoint, and stops cleanly on SIGTERM or Ctrl-C.
    check_loaded_model(job, eval_loss, model)
    with Run(job, state) as run:
        evaluate(run)
        for step in run.steps():
            engine.train()
            torch.manual_seed(job.step_seed(step, ranks.rank))
            for group in optimizer.param_groups:
                base_rate = group.setdefault("base_lr", group["lr"])  # the group's initial learning rate
                group["lr"] = base_rate * job.rate_factor(step)

            # Forward and backward. The engine would average over ranks and micro-batches; ours must add up.
            totals: dict[str, Tensor] = {}
            for batch in forward.prefetch(zero.in_step(job, job.grouped_batches(step, ranks.rank)), device):
                terms = engine(batch, compute=partial(objective, opts=opts))
                engine.backward(terms["loss"] * zero.loss_multiplier(engine), scale_wrt_gas=False)
                for name, value in (terms | batch.side_losses).items():  # such as a router's loss
                    totals[name] = totals.get(name, 0) + value.detach()

            # Update. It is skipped on all ranks if float16 gradients overflowed on any.
            with zero.measured(engine) as update:
                engine.step()
            grad_norm = update.grad_norm

            metrics = {
                **ranks.add_up(totals),
                "grad_norm": grad_norm,
                "learning_rate": optimizer.param_groups[0]["lr"],
                "loss_scale": state.loss_scale(),
            }
            run.log(step, metrics)
            evaluate(run)
            if run.should_save:
                run.save()
        return run.finish()


if __name__ == "__main__":
    cli.run(train, command_line)

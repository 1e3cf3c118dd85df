"""Fine-tune with tensor parallelism: every layer is split among the GPUs.

    python train_tp.py --nproc_per_node=4 --model_name_or_path EleutherAI/pythia-70m \\
        --train_file examples/lighthouse.jsonl --output_dir runs/tp

It starts its own ranks; torchrun works too. With a smaller --tensor_parallel_size, the other ranks
are data parallel. The same command resumes a stopped run.

This is Megatron-LM's scheme: in attention and in each MLP, the first matrices are split by their outputs and
the last by its inputs, so that one all-reduce joins the result. The embedding and the head are split by
token, and no rank ever holds whole logits. There is no sequence parallelism.
"""

from dataclasses import dataclass

from surefit import cli, layouts
from surefit.options import Options


@dataclass(frozen=True)
class ScriptOptions(Options):
    """Each field that you add is a flag: `z_loss: float = 0.0` gives --z_loss."""

    layout: layouts.Layout = layouts.TENSOR_PARALLEL


if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    command_line = cli.start(ScriptOptions.layout, __doc__, ScriptOptions)

import math

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel
from torch.optim import Optimizer
from transformers import PreTrainedModel

from surefit import distributed, forward, models, optim, speedups, tensor_parallel
from surefit.data.batches import MicroBatch, Split
from surefit.forward import Batch
from surefit.planning import sizing
from surefit.preflight import check_loaded_model, preflight
from surefit.run import Result, Run, or_earlier_result

# How each block's matrices are split. A column-wise layer gives each rank some of the heads or of the MLP's
# units. The row-wise layer after it takes those, and its partial outputs are summed over the ranks.
# Any other model is split by its config's base_model_tp_plan, after a trial on a tiny copy of it.
PLANS: dict[str, dict[str, ParallelStyle]] = {
    "llama": {
        "self_attn.q_proj": ColwiseParallel(),
        "self_attn.k_proj": ColwiseParallel(),
        "self_attn.v_proj": ColwiseParallel(),
        "self_attn.o_proj": RowwiseParallel(),
        "mlp.gate_proj": ColwiseParallel(),
        "mlp.up_proj": ColwiseParallel(),
        "mlp.down_proj": RowwiseParallel(),
    },
    "gpt_neox": {
        "attention.query_key_value": ColwiseParallel(),
        "attention.dense": RowwiseParallel(),
        "mlp.dense_h_to_4h": ColwiseParallel(),
        "mlp.dense_4h_to_h": RowwiseParallel(),
    },
    "gptj": {
        "attn.q_proj": ColwiseParallel(),
        "attn.k_proj": ColwiseParallel(),
        "attn.v_proj": ColwiseParallel(),
        "attn.out_proj": RowwiseParallel(),
        "mlp.fc_in": ColwiseParallel(),
        "mlp.fc_out": RowwiseParallel(),
    },
    "gpt2": {
        "attn.c_attn": ColwiseParallel(),
        "attn.c_proj": RowwiseParallel(),
        "mlp.c_fc": ColwiseParallel(),
        "mlp.c_proj": RowwiseParallel(),
    },
}


def make_optimizer(model: PreTrainedModel, opts: ScriptOptions, device: torch.device) -> Optimizer:
    """Matrices decay; biases and norms do not. A group may have an "lr" of its own."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if optim.is_matrix(p)], "weight_decay": opts.weight_decay},
        {"params": [p for p in trained if not optim.is_matrix(p)], "weight_decay": 0.0},
    ]
    groups = tensor_parallel.unmixed(groups)  # sharded and whole weights cannot share a kernel
    if opts.optim == "adafactor":
        return optim.Adafactor(groups, opts.learning_rate)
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
    opts = job.opts

    # The ranks of a "model" group see the same batch; those of a "data" group hold the same slices.
    shape = (job.data_parallel, job.model_parallel)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("data", "model"))
    data_rank = mesh["data"].get_local_rank()

    # Model. It is sharded while empty, and each rank then reads only its own slices.
    model = job.empty_model()
    tensor_parallel.shard(model, mesh["model"], PLANS.get(job.config.model_type))  # and the vocabulary
    models.materialize(model, device, models.initial_weights(job), tensor_parallel.fill)
    models.configure(model, job, device)

    # Loading has changed attention, and any recurrent layer, to keep a batch's documents apart.
    # Each line here changes more layers, and may be deleted. A `forward` that you patch is left alone.
    # The other speed-ups of train_single.py are for adapters or CPUs, and this layout is for neither.
    speedups.share_prefixes(model)  # what rows start with, such as a system prompt, is computed once
    speedups.share_inputs(model)  # attention and MLPs: one 16-bit copy of the input for all projections
    if not opts.torch_compile:  # the compiler fuses these layers by itself
        speedups.fuse_gelu(model)  # GPT-2's activation: one operation in place of eight
        speedups.fuse_norms(model)  # RMS norms: one kernel on a GPU, which also keeps less
        speedups.recompute_gates(model)  # gated MLPs: recompute the activation, to save memory

    # Optimizer. Without --learning_rate, the rate is from the table in surefit/schedule.py.
    optimizer = make_optimizer(model, opts, device)
    scaler = optim.LossScale(enabled=opts.fp16)

    # Micro-batch size. Without this line, it is --per_device_train_batch_size. With it, a GPU gets the same
    # step in fewer and fuller micro-batches, up to this share of its free memory.
    # --micro_batch_tokens overrides both. Load any second model above this line.
    job.sizing = sizing.from_free_memory(job, model, share=0.9)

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

    def held_out_loss(source: Split) -> float:
        losses = ranks.gather(sum(map(eval_loss, job.eval_batches(data_rank, source))))
        return sum(losses[:: job.model_parallel])  # one rank of each model group

    def evaluate(run: Run) -> None:
        if run.should_evaluate:
            run.log_evaluation([held_out_loss(source) for source in job.held_out])
        if run.should_sample:
            run.log_samples(next_token)

    # The loop. `Run` resumes from the newest whole checkpoint, and stops cleanly on SIGTERM or Ctrl-C.
    check_loaded_model(job, eval_loss, model)
    with Run(job, tensor_parallel.ShardedState(job, model, optimizer, scaler)) as run:
        evaluate(run)
        for step in run.steps():
            model.train()
            # One seed for each model group: its ranks must drop the same units, or their activations differ.
            torch.manual_seed(job.step_seed(step, data_rank))
            for group in optimizer.param_groups:
                base_rate = group.setdefault("base_lr", group["lr"])  # the group's initial learning rate
                group["lr"] = base_rate * job.rate_factor(step)

            # Forward and backward
            totals: dict[str, Tensor] = {}
            with models.rounded_weights(model, job):
                for batch in forward.prefetch(job.grouped_batches(step, data_rank), device):
                    with models.autocast(job, device):
                        terms = objective(model, batch, opts)
                    (terms["loss"] * scaler.scale).backward()
                    for name, value in terms.items():
                        totals[name] = totals.get(name, 0) + value.detach()

            # Update
            tensor_parallel.sum_gradients(model, mesh["data"])
            grad_norm = tensor_parallel.gradient_norm(model, mesh["model"]) / scaler.scale
            overflowed = not math.isfinite(grad_norm)  # all ranks have the same norm, so all skip together
            if not overflowed:
                optim.unscale_and_clip(model, grad_norm, opts.max_grad_norm, scaler.scale)
                optimizer.step()
            scaler.update(overflowed)
            optimizer.zero_grad()

            metrics = {
                **ranks.add_up(totals, copies=job.model_parallel),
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

"""Preference tuning: raise each chosen answer above its rejected one, relative to the starting model.

    python train_dpo.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
        --train_file examples/preferences.jsonl --output_dir runs/dpo

It uses one device, or every GPU through FSDP2. The batch size counts pairs. The same command resumes.

This is Direct Preference Optimization (Rafailov et al., 2023). The loss of a pair is -log sigmoid(beta *
margin), where the margin is how much more the chosen answer has gained in log-probability than the rejected
one. The losses are TRL's. Unlike TRL's default, no reference model is kept: its log-probabilities are
computed once, before the first step.
"""

from dataclasses import dataclass

from surefit import cli, layouts
from surefit.base.errors import UsageError
from surefit.base.flags import flag
from surefit.options import Options, Task

LOSSES = ("sigmoid", "ipo", "hinge", "sigmoid_norm", "sft")


@dataclass(frozen=True)
class ScriptOptions(Options):
    """Each field that you add is a flag: `z_loss: float = 0.0` gives --z_loss."""

    beta: float = flag(0.1, "DPO", "how closely to keep to the starting model", low=1e-6)
    loss_type: tuple[str, ...] = flag(("sigmoid",), "DPO", "one or more", choices=LOSSES, several=True)
    loss_weights: tuple[float, ...] = flag((), "DPO", "one for each loss (default: 1)", several=True)
    chosen_column: str = flag("chosen", "DPO", "column of the better answers")
    rejected_column: str = flag("rejected", "DPO", "column of the worse answers")
    dropout: float | None = 0.0  # or the model and its reference would differ before any update
    layout: layouts.Layout = layouts.FSDP

    def __post_init__(self) -> None:
        if len(self.loss_weights) not in (0, len(self.loss_type)):
            raise UsageError("--loss_weights and --loss_type differ in length", "give each loss one weight")
        if self.train_on_prompt:
            raise UsageError("--train_on_prompt: a pair's prompt is the same on both sides", "drop it")

    @property
    def task(self) -> Task:
        from surefit.data.pairs import task_of

        return task_of(vars(self))


if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    command_line = cli.start(ScriptOptions.layout, __doc__, ScriptOptions)

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer
from transformers import PreTrainedModel

from surefit import forward, fsdp, models, optim, speedups
from surefit.base import console
from surefit.comparison.intervals import wilson
from surefit.data.batches import MicroBatch
from surefit.forward import Batch
from surefit.generation import in_training
from surefit.job import Job
from surefit.planning import sizing
from surefit.preflight import check_loaded_model, preflight
from surefit.run import Result, Run, or_earlier_result
from surefit.tasks import pairs


def make_optimizer(model: PreTrainedModel, opts: ScriptOptions, device: torch.device) -> Optimizer:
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
def answer_logps(model: PreTrainedModel, batch: Batch) -> Tensor:
    """[pairs, 2]: the log-probability of each chosen answer, and of its rejected one."""
    return forward.document_logps(model, batch).view(-1, 2)


def objective(
    model: PreTrainedModel, batch: Batch, reference: Tensor, step_lengths: Tensor, opts: ScriptOptions
) -> dict[str, Tensor]:
    """One micro-batch's share of the step's loss. `step_lengths` are those of all the step's answers."""
    logps, lengths = answer_logps(model, batch), pairs.answer_lengths(batch.micro).to(reference.device)
    gains = logps - reference  # how much likelier each answer has become
    margin = gains[:, 0] - gains[:, 1]
    margin_per_token = gains[:, 0] / lengths[:, 0] - gains[:, 1] / lengths[:, 1]
    losses = {
        "sigmoid": -F.logsigmoid(opts.beta * margin),
        "hinge": F.relu(1 - opts.beta * margin),
        "ipo": (margin_per_token - 1 / (2 * opts.beta)) ** 2,
        "sigmoid_norm": -F.logsigmoid(opts.beta * margin_per_token),
        "sft": -logps[:, 0] / step_lengths[:, 0].float().mean().item(),  # the mean over the chosen tokens
    }
    weights = opts.loss_weights or [1.0] * len(opts.loss_type)
    weighted = [weight * losses[name] for name, weight in zip(opts.loss_type, weights, strict=True)]
    by_pair = {
        "loss": torch.stack(weighted).sum(0),
        "rewards/margins": opts.beta * margin,
        "rewards/accuracies": margin > 0,
        "rewards/chosen": opts.beta * gains[:, 0],
        "logps/chosen": logps[:, 0],
        "logps/rejected": logps[:, 1],
        "logps/accuracies": logps[:, 0] / lengths[:, 0] > logps[:, 1] / lengths[:, 1],
    }
    # Divided by the whole step's pairs, so that how a step is split does not matter.
    return {name: values.sum() / len(step_lengths) for name, values in by_pair.items()}


def tell_accuracy(job: Job, step: int, means: dict[str, float]) -> None:
    if not job.ranks.first or job.validation is None:
        return
    count = len(job.validation)

    def share(name: str) -> str:
        low, high = wilson(min(1, means[name]), count)
        return f"{means[name]:.1%} (95 % interval: {low:.1%} to {high:.1%})"

    told = (
        f"of {count:,} held-out pairs, the chosen answer is likelier per token in {share('logps/accuracies')}"
    )
    if step:  # at step 0 the model is its reference, and every margin is 0
        told += f", and has gained more than the rejected one in {share('rewards/accuracies')}"
    console.say(told)


@or_earlier_result
def train(opts: ScriptOptions) -> Result:
    # Preflight and data: tokenize or open the cache, show the first pairs, refuse a doomed run.
    ranks, device = fsdp.join(opts)
    job = preflight(opts, ranks)
    opts = job.opts  # with what the model implies, such as --fp16 for float16 LoRA

    # Model, with any adapter, --gradient_checkpointing and --torch_compile.
    model = fsdp.load(job, device)
    models.turn_dropout_off(model)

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
    # memory. --micro_batch_tokens overrides it. No micro-batch splits a pair.
    job.sizing = sizing.from_free_memory(job, model, share=0.9)

    # The reference is the model as it is now, adapter and all. Only its log-probabilities are kept.
    @torch.no_grad()
    def current_logps(micro: MicroBatch) -> Tensor:
        with models.autocast(job, device):
            return answer_logps(model.eval(), forward.to_device(micro, device))

    reference = pairs.Reference(job, current_logps)

    # Evaluation and samples
    @torch.no_grad()
    def held_out() -> dict[str, float]:
        assert job.validation is not None
        lengths, totals = torch.from_numpy(job.validation.targets).view(-1, 2), dict[str, Tensor]()
        for batch in forward.prefetch(fsdp.in_step(job, job.eval_batches(ranks.rank)), device):
            with models.autocast(job, device):
                for name, value in objective(model.eval(), batch, reference(batch), lengths, opts).items():
                    totals[name] = totals.get(name, 0) + value
        return ranks.add_up(totals)

    def evaluate(run: Run) -> None:
        if run.should_evaluate:
            means = held_out()
            loss, logged = means.pop("loss"), {f"eval_{name}": mean for name, mean in means.items()}
            with fsdp.whole(model, job, enabled=bool(opts.metric)):
                logged |= in_training.task_scores(
                    job, model
                )  # the scores of --metric, against the chosen answers
            run.log_held_out(loss, logged)
            tell_accuracy(job, run.step, means)
        if run.should_sample:
            with fsdp.whole(model, job):
                run.show_samples(in_training.samples(job, model))

    # The loop. `Run` resumes from the newest whole checkpoint, and stops cleanly on SIGTERM or Ctrl-C.
    check_loaded_model(job, fsdp.cross_entropy(job, model, device), model)
    watch = pairs.watch(job)  # for a margin that does not move, and a likelihood that collapses
    with Run(job, pairs.StateWithReference(job, model, optimizer, scaler, reference)) as run:
        reference.complete()  # a resumed run has read it from its checkpoint
        evaluate(run)
        for step in run.steps():
            model.train()
            for group in optimizer.param_groups:
                base_rate = group.setdefault("base_lr", group["lr"])  # the group's initial learning rate
                group["lr"] = base_rate * job.rate_factor(step)

            # Forward and backward
            totals: dict[str, Tensor] = {}
            lengths = pairs.answer_lengths(job.train.batch(job.sequences(step)))
            micro_batches = fsdp.in_step(job, job.grouped_batches(step, ranks.rank))
            with models.rounded_weights(model, job):
                for batch in forward.prefetch(micro_batches, device):
                    with models.autocast(job, device):
                        terms = objective(model, batch, reference(batch), lengths, opts)
                    (terms["loss"] * scaler.scale).backward()
                    for name, value in terms.items():
                        totals[name] = totals.get(name, 0) + value.detach()

            # Update: add the ranks' gradients up, clip them, and step. train_fsdp.py spells this out.
            grad_norm = fsdp.update(model, optimizer, scaler, job, device)

            metrics = {
                **ranks.add_up(totals),
                "grad_norm": grad_norm,
                "learning_rate": optimizer.param_groups[0]["lr"],
                "loss_scale": scaler.scale,
            }
            run.log(step, metrics)
            watch(step, metrics)
            evaluate(run)
            if run.should_save:
                run.save()
        return run.finish(lambda: held_out()["loss"])


if __name__ == "__main__":
    cli.run(train, command_line)

"""Distillation: teach a model the next-token probabilities of a better one that has the same tokens.

    python train_distill.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
        --teacher_model_name_or_path HuggingFaceTB/SmolLM2-360M-Instruct \\
        --train_file examples/lighthouse.jsonl --output_dir runs/student

It uses one device, or every GPU through FSDP2. The same command resumes a stopped run.

This is Generalized Knowledge Distillation (Agarwal et al., 2024). The student answers some prompts itself,
and at each token of an answer its distribution is moved toward the teacher's. Unlike TRL's GKD, which draws
for a whole batch, each row is drawn by itself to be the student's or the data's.
"""

from dataclasses import dataclass

from surefit import cli, layouts
from surefit.base.flags import flag
from surefit.options import Options, Task


@dataclass(frozen=True)
class ScriptOptions(Options):
    """Each field that you add is a flag: `z_loss: float = 0.0` gives --z_loss."""

    teacher_model_name_or_path: str | None = flag(None, "Distillation", "a Hub name, a folder or an adapter")
    teacher_load_in_4bit: bool = flag(False, "Distillation", "hold the teacher's linear layers in NF4")
    beta: float = flag(0.5, "Distillation", "0 is the forward KL, and 1 the reverse", high=1)
    lmbda: float = flag(0.5, "Distillation", "share of the rows that the student answers itself", high=1)
    temperature: float = flag(1.0, "Distillation", "of both models, and of the samples", low=1e-3)
    max_completion_length: int = flag(128, "Distillation", "tokens in a sample", low=1, high=10**6)
    layout: layouts.Layout = layouts.FSDP

    @property
    def task(self) -> Task:
        samples = 1 if self.lmbda == 1 else 0  # if the student answers every row, the rows need no answers
        return Task(module="surefit.tasks.teacher", samples=samples, sample_tokens=self.max_completion_length)


if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    command_line = cli.start(ScriptOptions.layout, __doc__, ScriptOptions)

import math

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from transformers import PreTrainedModel

from surefit import forward, fsdp, models, optim, speedups
from surefit.data.batches import MicroBatch, Split
from surefit.data.schema import IGNORED
from surefit.forward import Batch
from surefit.generation import in_training
from surefit.planning import sizing
from surefit.preflight import check_loaded_model, preflight
from surefit.run import Result, Run, or_earlier_result
from surefit.tasks import rollouts, teacher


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


def divergence(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """For each token, from both models' log-probabilities: the generalised Jensen-Shannon divergence."""

    def kl(first: Tensor, second: Tensor) -> Tensor:
        return (first.exp() * (first - second)).sum(-1)

    if beta == 0:
        return kl(teacher, student)
    if beta == 1:
        return kl(student, teacher)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


@fsdp.gathering
def objective(
    model: PreTrainedModel, batch: Batch, frozen: PreTrainedModel, tokens: int, opts: ScriptOptions
) -> dict[str, Tensor]:
    """One micro-batch's share of the step's loss. The heads' rows beyond `tokens` are padding."""

    def formula(logits: Tensor, _targets: Tensor, teacher_logits: Tensor) -> Tensor:
        student_logps = (logits[:, :tokens] / opts.temperature).log_softmax(-1)
        teacher_logps = (teacher_logits[:, :tokens] / opts.temperature).log_softmax(-1)
        return divergence(student_logps, teacher_logps, opts.beta)

    # The formula gets the logits of 512 tokens at a time, so neither model's are ever held whole.
    return {"loss": forward.token_losses(model, batch, formula, frozen).sum() / batch.step_targets}


@or_earlier_result
def train(opts: ScriptOptions) -> Result:
    # Preflight and data: tokenize or open the cache, compare the two tokenizers, refuse a doomed run.
    ranks, device = fsdp.join(opts)
    job = preflight(opts, ranks)
    opts = job.opts  # with what the model implies, such as --fp16 for float16 LoRA

    # Models: the teacher whole on each device, and the student with any adapter.
    frozen, tokens = teacher.load(job, device), teacher.shared_tokens(job)
    model = fsdp.load(job, device)

    # Each line here changes more layers, and may be deleted. A `forward` that you patch is left alone.
    speedups.share_prefixes(model)  # what rows start with, such as a system prompt, is computed once
    speedups.share_inputs(model)  # attention and MLPs: one 16-bit copy of the input for all projections
    if not opts.torch_compile:  # the compiler fuses these layers by itself
        speedups.fuse_gelu(model)  # GPT-2's activation: one operation in place of eight
        speedups.fuse_norms(model)  # RMS norms: one kernel on a GPU, which also keeps less
        speedups.recompute_gates(model)  # gated MLPs: recompute the activation, to save memory
        speedups.reorder_adapters(model)  # LoRA layers: no float32 copy of the input
        speedups.use_onednn(model)  # float32 linear layers on a CPU: oneDNN, where it is faster than MKL
    speedups.use_onednn(frozen)
    speedups.keep_freed_memory(device)  # on a CPU: reuse the last step's memory

    # Optimizer, and the micro-batch size: up to this share of a GPU's free memory.
    # Without --learning_rate, the rate is from the table in surefit/schedule.py.
    optimizer = make_optimizer(model, opts, device)
    scaler = optim.LossScale(enabled=opts.fp16)
    job.sizing = sizing.from_free_memory(job, model, share=0.9)

    def micro_batches(split: Split, sequences: np.ndarray, step: int, share: float) -> list[MicroBatch]:
        """This rank's part of these rows, of which `share` get the student's answer."""
        documents = split.batch(sequences).documents()
        chances = np.random.default_rng(job.step_seed(step, -2)).random(len(documents))
        own = np.flatnonzero(chances < share)
        if own.size:
            prompts = [rollouts.prompt_of(documents[at]) for at in own]
            padding = list(range(tokens, job.vocabulary_size)) or None  # the teacher could not read these
            decoding = {"max_new_tokens": opts.max_completion_length, "suppress_tokens": padding}
            samples = rollouts.sample(job, model, prompts, 1, step, opts.temperature, **decoding)
            for at, prompt, (completion,) in zip(own, prompts, samples, strict=True):
                documents[at] = rollouts.document_of(prompt, completion)
        targets = sum(int((labels != IGNORED).sum()) for _, labels in documents)
        return list(rollouts.micro_batches(job, documents, targets))

    # Evaluation: the divergence on the data's answers, or with --lmbda 1, on the student's.
    @torch.no_grad()
    def held_out_loss() -> float:
        assert job.validation is not None
        share = 1 if opts.lmbda == 1 else 0
        own = micro_batches(job.validation, job.held_out_sequences(), 0, share)
        with models.autocast(job, device):
            terms = [
                objective(model.eval(), each, frozen, tokens, opts) for each in forward.prefetch(own, device)
            ]
        return sum(ranks.gather(sum(each["loss"].item() for each in terms)))

    def evaluate(run: Run) -> None:
        if run.should_evaluate:
            loss = held_out_loss()
            with fsdp.whole(model, job, enabled=bool(opts.metric)):
                run.log_held_out(loss, in_training.task_scores(job, model))
        if run.should_sample:
            with fsdp.whole(model, job):
                run.show_samples(in_training.samples(job, model))

    # The loop. `Run` resumes from the newest whole checkpoint, and stops cleanly on SIGTERM or Ctrl-C.
    check_loaded_model(job, fsdp.cross_entropy(job, model, device), model, frozen)
    with Run(job, fsdp.ShardedState(job, model, optimizer, scaler)) as run:
        evaluate(run)
        for step in run.steps():
            own = micro_batches(job.train, job.sequences(step), step, opts.lmbda)
            model.train()
            torch.manual_seed(job.step_seed(step, ranks.rank))
            for group in optimizer.param_groups:
                base_rate = group.setdefault("base_lr", group["lr"])  # the group's initial learning rate
                group["lr"] = base_rate * job.rate_factor(step)

            # Forward and backward
            totals: dict[str, Tensor] = {}
            with models.rounded_weights(model, job):
                for batch in forward.prefetch(own, device):
                    with models.autocast(job, device):
                        terms = objective(model, batch, frozen, tokens, opts)
                    (terms["loss"] * scaler.scale).backward()
                    for name, value in (terms | batch.side_losses).items():  # such as a router's loss
                        totals[name] = totals.get(name, 0) + value.detach()

            # Update: add the ranks' gradients up, clip them, and step. train_fsdp.py spells this out.
            grad_norm = fsdp.update(model, optimizer, scaler, job, device)

            metrics = {
                **ranks.add_up(totals),
                "grad_norm": grad_norm,
                "learning_rate": optimizer.param_groups[0]["lr"],
                "loss_scale": scaler.scale,
            }
            run.log(step, metrics, tokens=sum(ranks.gather(sum(len(each.input_ids) for each in own))))
            evaluate(run)
            if run.should_save:
                run.save()
        return run.finish(held_out_loss)


if __name__ == "__main__":
    cli.run(train, command_line)

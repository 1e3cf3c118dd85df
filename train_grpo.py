"""Learn from a reward: sample several answers to each prompt, and raise those that score above the rest.

    python train_grpo.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
        --train_file examples/lighthouse.jsonl --reward_funcs examples/rewards.py:brief --output_dir runs/grpo

It uses one device, or every GPU through FSDP2. The batch size counts completions. The same command resumes.

This is Group Relative Policy Optimization (Shao et al., 2024). A sample's advantage is its reward minus the
mean of its prompt's samples, divided by their standard deviation, so no value model is needed.
It departs from the paper:
- Each batch of samples serves for one update, so PPO's ratio is always 1 and nothing is clipped.
- The loss is averaged over all the step's tokens, as in DAPO and TRL, and not over each sample first.
- There is no KL term unless --beta is set.
Unlike TRL, dropout is off, and without --beta a group whose rewards are all equal costs no backward pass.
"""

from dataclasses import dataclass

from surefit import cli, layouts
from surefit.base.errors import UsageError
from surefit.base.flags import flag
from surefit.options import Options, Task

SCALES = ("group", "batch", "none")
AS_IN_TRL = {"true": "group", "false": "none"}


@dataclass(frozen=True)
class ScriptOptions(Options):
    """Each field that you add is a flag: `z_loss: float = 0.0` gives --z_loss."""

    reward_funcs: tuple[str, ...] = flag((), "GRPO", "built-in scores, or FILE.py:FUNCTION", several=True)
    reward_weights: tuple[float, ...] = flag((), "GRPO", "one for each (default: 1)", several=True, low=-1e9)
    num_generations: int = flag(8, "GRPO", "samples of each prompt", low=2, high=4096)
    max_completion_length: int = flag(256, "GRPO", "tokens in a sample", low=1, high=10**6)
    temperature: float = flag(1.0, "GRPO", "of sampling; the loss uses it too", low=1e-3)
    beta: float = flag(0.0, "GRPO", "weight of the KL divergence from the starting model")
    scale_rewards: str = flag(
        "group", "GRPO", "whose standard deviation divides an advantage", choices=SCALES, synonyms=AS_IN_TRL
    )
    mask_truncated_completions: bool = flag(False, "GRPO", "learn nothing from samples that are cut off")
    dropout: float | None = 0.0  # or the model that trains would not be the one that sampled
    layout: layouts.Layout = layouts.FSDP

    def __post_init__(self) -> None:
        if len(self.reward_weights) not in (0, len(self.reward_funcs)):
            raise UsageError("--reward_weights and --reward_funcs differ in length", "give each one weight")

    @property
    def task(self) -> Task:
        n, length = self.num_generations, self.max_completion_length
        return Task(module="surefit.tasks.rewards", samples=n, sample_tokens=length)


if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    command_line = cli.start(ScriptOptions.layout, __doc__, ScriptOptions)

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from transformers import PreTrainedModel

from surefit import forward, fsdp, models, optim, speedups
from surefit.forward import Batch
from surefit.generation import in_training
from surefit.kernels.shards import shard_of
from surefit.planning import sizing
from surefit.preflight import check_loaded_model, preflight
from surefit.run import Result, Run, or_earlier_result
from surefit.tasks import rewards, rollouts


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


def advantages_of(scores: np.ndarray, scale: str) -> np.ndarray:
    """[prompts, samples]: how far each reward is above its group's mean. NaN is a sample with no reward."""
    known = np.ma.masked_invalid(scores)
    below_best = known - known.max(1, keepdims=True)  # exactly 0 for equal rewards, however large they are
    advantages = below_best - below_best.mean(1, keepdims=True)
    if scale == "group":
        advantages = advantages / (known.std(1, ddof=1, keepdims=True) + 1e-4)
    elif scale == "batch":
        advantages = advantages / (known.std(ddof=1) + 1e-4)
    return advantages.filled(0).round(9)  # rewards that differ only by rounding count as equal


@fsdp.gathering  # FSDP gathers the weights for it, so all ranks must call it equally often
def token_logps(model: PreTrainedModel, batch: Batch, temperature: float) -> tuple[Tensor, ...]:
    """For each sampled token: its log-probability, and the entropy of the choice."""

    def formula(logits: Tensor, targets: Tensor) -> Tensor:
        logps = (logits / temperature).log_softmax(-1)
        sampled = logps.gather(1, targets[:, None])[:, 0]
        entropy = -(logps.detach().exp() * logps.detach()).sum(-1)
        return torch.stack([sampled, entropy], -1)

    return forward.token_losses(model, batch, formula, with_router_loss=False).unbind(1)


def objective(
    model: PreTrainedModel, batch: Batch, reference: Tensor, opts: ScriptOptions
) -> dict[str, Tensor]:
    """One micro-batch's share of the step's loss.

    `reference` holds the starting model's log-probabilities. Without --beta, it is not used.
    """
    logps, entropy = token_logps(model, batch, opts.temperature)
    # The model that trains has just sampled, so PPO's ratio has the value 1, and the gradient of `logps`.
    ratio = (logps - logps.detach()).exp()
    by_token = {"loss": -ratio * batch.columns["advantage"], "entropy": entropy}
    if opts.beta:  # the paper's estimator of the KL divergence, which is never negative
        by_token["kl"] = (reference - logps).exp() - (reference - logps) - 1
        by_token["loss"] = by_token["loss"] + opts.beta * ratio * by_token["kl"]
    # Divided by all the step's sampled tokens, so that how a step is split does not matter.
    return {name: values.sum() / batch.step_targets for name, values in by_token.items()}


class StartingWeights:
    """A copy of the trainable weights. Make it before `Run` loads a checkpoint over them."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._kept = [shard_of(parameter.detach()).local.clone() for parameter in self._trained]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Inside, the model is the one that the run started from, and forms no gradients."""
        with torch.no_grad():
            self._swap()
            try:
                yield
            finally:
                self._swap()

    def _swap(self) -> None:
        for parameter, kept in zip(self._trained, self._kept, strict=True):
            own = shard_of(parameter).local
            held = own.clone()
            own.copy_(kept)
            kept.copy_(held)


@or_earlier_result
def train(opts: ScriptOptions) -> Result:
    # Preflight and data: read the prompts, try the reward functions, refuse a doomed run.
    ranks, device = fsdp.join(opts)
    job = preflight(opts, ranks)
    opts = job.opts  # with what the model implies, such as --fp16 for float16 LoRA
    judge = rewards.Judge(job)  # samples answers, and scores them with the reward functions

    # Model, with any adapter. The same model samples, so the samples never come from stale weights.
    model = fsdp.load(job, device)
    models.turn_dropout_off(model)
    start = StartingWeights(model) if opts.beta else None  # with LoRA, only the adapter's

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

    # Optimizer, and the micro-batch size: up to this share of a GPU's free memory.
    # Without --learning_rate, the rate is from the table in surefit/schedule.py.
    optimizer = make_optimizer(model, opts, device)
    scaler = optim.LossScale(enabled=opts.fp16)
    job.sizing = sizing.from_free_memory(job, model, share=0.9)

    # Evaluation: the reward of greedy answers. The held-out loss is its negative.
    def held_out(run: Run) -> dict[str, float]:
        assert job.validation is not None
        sequences = job.held_out_sequences()
        greedy = judge.rollout(model, job.validation, sequences, n=1, step=run.step + 1, temperature=0)
        return greedy.metrics()

    def evaluate(run: Run) -> None:
        if run.should_evaluate:
            means = held_out(run)
            run.log_held_out(-means["reward"], {f"eval_{name}": mean for name, mean in means.items()})
        if run.should_sample:
            with fsdp.whole(model, job):
                run.show_samples(in_training.samples(job, model))

    # The loop. `Run` resumes from the newest whole checkpoint, and stops cleanly on SIGTERM or Ctrl-C.
    check_loaded_model(job, fsdp.cross_entropy(job, model, device), model)  # with a trial rollout
    with (
        Run(job, fsdp.ShardedState(job, model, optimizer, scaler)) as run,
        run.saving_on_error(check="rewards"),
    ):
        record = rewards.Record(job, run)
        evaluate(run)
        for step in run.steps():
            for group in optimizer.param_groups:
                base_rate = group.setdefault("base_lr", group["lr"])  # the group's initial learning rate
                group["lr"] = base_rate * job.rate_factor(step)

            # Sample and score. Each rank takes some prompts, and all get the whole result.
            n = opts.num_generations  # a step lists each of its prompts this many times
            rollout = judge.rollout(model, job.train, job.sequences(step)[::n], n, step, opts.temperature)
            advantages = advantages_of(rollout.rewards, opts.scale_rewards).flatten()
            lengths = rollout.lengths.flatten()

            # Choose the samples whose tokens count in the loss's divisor, and those of them that need a pass.
            is_counted = np.ones(len(lengths), bool)
            if opts.mask_truncated_completions:
                is_counted = rollout.stopped.flatten()
            to_run = np.flatnonzero(is_counted)
            if not opts.beta:  # without the KL term, a sample with no advantage has no gradient
                to_run = to_run[advantages[to_run] != 0]
            documents = [rollout.documents[at] for at in to_run]
            divisor = int(lengths[is_counted].sum())
            micro_batches = rollouts.micro_batches(job, documents, divisor, advantage=advantages[to_run])
            batches = list(forward.prefetch(micro_batches, device))

            # For the KL term: the starting model's log-probabilities of the same samples.
            references = [torch.zeros(())] * len(batches)
            if start:
                with start.in_place(), models.autocast(job, device):
                    references = [token_logps(model, batch, opts.temperature)[0] for batch in batches]

            # Forward and backward
            model.train()
            totals = {"loss": torch.zeros((), device=device)}
            with models.rounded_weights(model, job):  # one 16-bit copy serves all micro-batches
                for batch, reference in zip(batches, references, strict=True):
                    with models.autocast(job, device):
                        terms = objective(model, batch, reference, opts)
                    (terms["loss"] * scaler.scale).backward()
                    for name, value in terms.items():
                        totals[name] = totals.get(name, 0) + value.detach()
            if batches:  # make the entropy a mean over the samples that were run, since only those have one
                totals["entropy"] *= divisor / lengths[to_run].sum()

            # Update: add the ranks' gradients up, clip them, and step. train_fsdp.py spells this out.
            grad_norm = fsdp.update(model, optimizer, scaler, job, device)

            metrics = {
                **ranks.add_up(totals),
                **rollout.metrics(),
                "grad_norm": grad_norm,
                "learning_rate": optimizer.param_groups[0]["lr"],
                "loss_scale": scaler.scale,
            }
            run.log(step, metrics, tokens=int(lengths.sum()))
            record(step, rollout, metrics)  # the best and worst samples, and warnings about the run's course
            evaluate(run)
            if run.should_save:
                run.save()
        return run.finish(lambda: -held_out(run)["reward"])


if __name__ == "__main__":
    cli.run(train, command_line)

"""Tune an encoder-decoder (T5, BART, Marian and their kin) on pairs, or pretrain one on running text.

    python train_seq2seq.py --model_name_or_path google-t5/t5-small --source_prefix "question: " \\
        --train_file examples/lighthouse.jsonl --output_dir runs/t5

It uses one device, or every GPU through FSDP2. The same command resumes a stopped run.

The loss is the cross-entropy of the target, given the source. Running text becomes pairs by T5's span
corruption or BART's text infilling; unlike BART's paper, sentences are not shuffled. Unlike Seq2SeqTrainer,
a step's rows are sorted by length before they are padded, and the loss is a mean over the whole step.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from surefit import cli, layouts
from surefit.base.errors import UserError
from surefit.base.flags import flag
from surefit.options import Options, Task

Pair = tuple[np.ndarray, np.ndarray]  # the ids of a source and of its target
Random = np.random.Generator


def replace_spans(ids: np.ndarray, lengths: np.ndarray, marks: list[int], random: Random) -> Pair:
    """Hide spans of these lengths at random places. Gives the rest and the spans, each with their marks."""
    places = len(ids) - lengths.sum() + 1  # between the tokens that stay, so that no two spans touch
    starts = np.sort(random.choice(places, len(lengths), replace=False)) + np.cumsum(lengths) - lengths
    rest, spans, at = [], [], 0
    for start, length, mark in zip(starts, lengths, marks, strict=False):
        rest += [*ids[at:start], mark]
        spans += [mark, *ids[start : start + length]]
        at = start + length
    return np.array([*rest, *ids[at:]]), np.array(spans)


def span_corruption(ids: np.ndarray, template: Any, random: Random) -> Pair:
    """T5: hide 15 % of the tokens, in spans of 3 on average. The target is the spans alone."""
    hidden = max(1, round(0.15 * len(ids)))
    count = max(1, round(hidden / 3))
    if count > len(template.sentinels):
        message = f"a block needs {count} sentinel tokens, and the tokenizer has {len(template.sentinels)}"
        fix = "lower --block_size, or start train_tokenizer.py from a T5 tokenizer, which has <extra_id_0>"
        raise UserError(message, fix, "special-tokens")
    cuts = np.sort(random.choice(hidden - 1, count - 1, replace=False)) + 1
    return replace_spans(ids, np.diff([0, *cuts, hidden]), template.sentinels, random)


def infilling(ids: np.ndarray, template: Any, random: Random) -> Pair:
    """BART: hide 30 % of the tokens, in spans of Poisson(3), each by one mask. The target is the whole."""
    if (mask := template.tokenizer.mask_token_id) is None:
        raise UserError("the tokenizer has no mask token", "choose another --objective", "special-tokens")
    hidden = round(0.3 * len(ids))
    ends = np.cumsum(random.poisson(3, hidden))  # a span of no tokens only inserts a mask
    lengths = np.diff([0, *ends[ends < hidden], hidden])
    return replace_spans(ids, lengths, [mask] * len(lengths), random)[0], ids


def prefix_lm(ids: np.ndarray, template: Any, random: Random) -> Pair:
    """Cut at a random place. The target is what follows."""
    cut = random.integers(1, max(2, len(ids)))
    return ids[:cut], ids[cut:]


OBJECTIVES = {"span_corruption": span_corruption, "infilling": infilling, "prefix_lm": prefix_lm}
SETTINGS = ("source_prefix", "max_source_length", "max_target_length", "source_lang", "target_lang")


@dataclass(frozen=True)
class ScriptOptions(Options):
    """Each field that you add is a flag: `z_loss: float = 0.0` gives --z_loss."""

    source_prefix: str | None = flag(None, "Seq2seq", "goes before each source, such as 'summarize: '")
    max_source_length: int | None = flag(None, "Seq2seq", "cut sources at this many tokens", low=8)
    max_target_length: int | None = flag(None, "Seq2seq", "cut targets at this many tokens", low=4)
    source_lang: str | None = flag(None, "Seq2seq", "for mBART and its kin: a code such as en_XX")
    target_lang: str | None = flag(None, "Seq2seq", "and that of the targets")
    objective: str | None = flag(
        None, "Seq2seq", "for running text (default: by the tokenizer's own marks)", choices=tuple(OBJECTIVES)
    )
    layout: layouts.Layout = layouts.FSDP

    def noise(self, ids: np.ndarray, template: Any, step: int, block: int) -> Pair:
        """A pair from a block of running text. It is the same in any layout, and after a resume."""
        usual = "infilling" if template.tokenizer.mask_token and not template.sentinels else "span_corruption"
        random = np.random.default_rng([self.seed, step, block])
        return OBJECTIVES[self.objective or usual](ids, template, random)

    @property
    def task(self) -> Task:
        settings = {name: getattr(self, name) for name in SETTINGS}
        return Task(module="surefit.tasks.seq2seq", seq2seq=settings, noise=self.noise)


if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    command_line = cli.start(ScriptOptions.layout, __doc__, ScriptOptions)

import torch
from torch import Tensor
from torch.optim import Optimizer
from transformers import PreTrainedModel

from surefit import forward, fsdp, models, optim, speedups
from surefit.data.batches import MicroBatch
from surefit.forward import Batch
from surefit.generation import in_training
from surefit.job import Job
from surefit.preflight import check_loaded_model, preflight
from surefit.run import Result, Run, or_earlier_result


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


def by_length(job: Job, whole: MicroBatch, size: int) -> list[MicroBatch]:
    """This rank's micro-batches of `size` rows. Rows of like length go together, to save padding."""
    rows, limit = list(range(len(whole.lengths))), job.opts.micro_batch_tokens
    if job.opts.group_by_tokens:
        rows.sort(key=lambda row: -whole.lengths[row])
    groups = []
    while rows:
        count = max(1, limit // whole.lengths[rows[0]]) if limit else size
        groups.append(rows[:count])
        del rows[:count]
    groups += [[]] * (-len(groups) % job.ranks.size)  # all ranks must run the model equally often
    return [whole.select(group) for group in groups[job.ranks.rank :: job.ranks.size]]


@fsdp.gathering
def objective(model: PreTrainedModel, batch: Batch, opts: ScriptOptions) -> dict[str, Tensor]:
    """One micro-batch's share of the step's loss, and of any other number that is to be logged."""
    # For weights or another formula, forward.token_losses(model, batch) gives one loss for each target.
    cross_entropy = forward.summed_loss(model, batch)
    # Divided by the whole step's targets, so that how a step is split does not matter.
    loss = cross_entropy / batch.step_targets
    return {"loss": loss}


@or_earlier_result
def train(opts: ScriptOptions) -> Result:
    # Preflight and data: tokenize or open the cache, show the first pairs, refuse a doomed run.
    ranks, device = fsdp.join(opts)
    job = preflight(opts, ranks)
    opts = job.opts  # with what the model implies

    # Model, with any adapter, --gradient_checkpointing and --torch_compile.
    model = fsdp.load(job, device)

    # The other speed-ups of train_single.py change only decoders on the fast path. You may delete these.
    if not opts.torch_compile:  # the compiler fuses these layers by itself
        speedups.use_onednn(model)  # float32 linear layers on a CPU: oneDNN, where it is faster than MKL
    speedups.keep_freed_memory(device)  # on a CPU: reuse the last step's memory

    # Optimizer. Without --learning_rate, the rate is from the table in surefit/schedule.py.
    optimizer = make_optimizer(model, opts, device)
    scaler = optim.LossScale(enabled=opts.fp16)

    # Evaluation and samples. Held-out text always gets the noise of step 1.
    summed_loss = fsdp.cross_entropy(job, model, device)

    def held_out_loss() -> float:
        assert job.validation is not None
        loss, targets, sequences = 0.0, 0, job.held_out_sequences()
        for some in np.array_split(sequences, -(-len(sequences) // 1024)):
            whole = job.validation.batch(some)
            loss += sum(map(summed_loss, by_length(job, whole, opts.per_device_eval_batch_size)))
            targets += whole.step_targets
        return sum(ranks.gather(loss)) / targets

    def evaluate(run: Run) -> None:
        if run.should_evaluate:
            loss = held_out_loss()
            with fsdp.whole(model, job, enabled=bool(opts.metric)):
                run.log_held_out(loss, in_training.task_scores(job, model))
        if run.should_sample:
            with fsdp.whole(model, job):
                run.show_samples(in_training.samples(job, model))

    # The loop. `Run` resumes from the newest whole checkpoint, and stops cleanly on SIGTERM or Ctrl-C.
    check_loaded_model(job, summed_loss, model)
    with Run(job, fsdp.ShardedState(job, model, optimizer, scaler)) as run:
        evaluate(run)
        for step in run.steps():
            model.train()
            torch.manual_seed(job.step_seed(step, ranks.rank))
            for group in optimizer.param_groups:
                base_rate = group.setdefault("base_lr", group["lr"])  # the group's initial learning rate
                group["lr"] = base_rate * job.rate_factor(step)

            # Forward and backward. Running text becomes pairs here, through `noise` above.
            totals: dict[str, Tensor] = {}
            whole = job.train.batch(job.sequences(step), step=step)
            for batch in forward.prefetch(by_length(job, whole, opts.per_device_train_batch_size), device):
                with models.autocast(job, device):
                    terms = objective(model, batch, opts)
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
            run.log(step, metrics, tokens=len(whole.input_ids))
            evaluate(run)
            if run.should_save:
                run.save()
        return run.finish(held_out_loss)


if __name__ == "__main__":
    cli.run(train, command_line)

"""Checks of the flags against the model and the run."""

from collections.abc import Iterator

import numpy as np
import torch

from surefit import releases
from surefit.architectures import pretrained
from surefit.base import console
from surefit.base.errors import Finding
from surefit.checks.findings import check, error, note, warning
from surefit.checks.model import is_fresh
from surefit.generation import in_training
from surefit.job import Job
from surefit.output import folder, upload
from surefit.output.identity import tokens_hash
from surefit.schedule import warmup_steps

# How often the median new token must be seen for an extended tokenizer to win. See docs/figures.md.
SIGHTINGS = 300


@check("flags")
def flags(job: Job) -> Iterator[Finding]:
    yield from map(note, job.opts.notes)
    yield from _idle_flags(job)
    if job.opts.metric and job.sources:
        in_training.scoring(job)  # this tries the scorers, and raises an error if one cannot work


def _idle_flags(job: Job) -> Iterator[Finding]:
    opts = job.opts
    tell = error if opts.data_rules.refuses_flaws else note  # a run must keep its flags to resume
    if opts.writes_its_answers and opts.train_on_prompt:
        yield tell("--train_on_prompt has no effect: this run learns only from its own samples", "drop it")
    for name in ("text_column", "response_column"):
        if opts.task and opts.task.documents and getattr(opts, name):
            yield tell(f"--{name} has no effect: this script's task chooses what is learned", "drop it")
    if "per_device_eval_batch_size" in opts.given and opts.task and opts.task.sample_tokens:
        yield note("--per_device_eval_batch_size has no effect: held-out rows are batched as a step's are")


@check("new-tokens")
def new_tokens(job: Job) -> Iterator[Finding]:
    if not (job.new_tokens and job.opts.model_name_or_path and job.own_tokenizer is not job.tokenizer):
        return
    # Added tokens are markers, and are left out.
    learned = sorted(job.new_tokens.keys() - job.tokenizer.added_tokens_decoder.keys())
    seen = np.zeros(job.vocabulary_size)
    for source, passes in zip(job.train.sources, job.passes, strict=True):
        counts = source.cache.counts[: len(seen)]
        seen[: len(counts)] += counts * passes * source.lengths.sum() / max(1, len(source.cache.ids))
    if not learned:
        return
    usual = np.median(seen[learned])
    if usual < SIGHTINGS:
        # The first merges are the commonest, and each is seen more often once the later ones are gone.
        enough = int((seen[learned] >= SIGHTINGS).sum()) // 100 * 100
        fewer = (
            f"extend the tokenizer with --add_tokens {enough}" if enough else "keep the model's own tokenizer"
        )
        longer = f"{SIGHTINGS / usual:,.1f} times as long" if usual else "on text that has them"
        yield warning(
            f"the run is too short for {len(learned):,} new tokens: it sees half of them at most {usual:.0f} "
            f"times, and they need about {SIGHTINGS} to beat the old spelling",
            f"{fewer}, or train {longer}",
        )


@check("context-length")
def context_length(job: Job) -> Iterator[Finding]:
    if not job.positions or job.block_size <= job.positions:
        return
    message = f"--block_size {job.block_size} is beyond the model's {job.positions} positions"
    fix = f"--block_size {job.positions}"
    if pretrained.position_limit(job.config) is None:  # its positions are computed, and not looked up
        yield warning(f"{message}: it runs, but was never trained that far", fix)
    else:
        yield error(f"{message}: it has nothing for later ones", fix)


@check("schedule")
def schedule(job: Job) -> Iterator[Finding]:
    opts = job.opts
    rate = opts.learning_rate
    if rate >= 1 or rate == 0:
        # A learning rate such as 2e5 has probably lost its minus sign.
        meant = f"{rate:.0e}".replace("e+0", "e-") if rate >= 10 else f"{job.default_rate:g}"
        harm = "would destroy the weights in one step" if rate else "would change nothing"
        yield error(f"--learning_rate {rate:g} {harm}", f"did you mean --learning_rate {meant}?")
    elif not 1e-8 <= rate <= 1e-2:
        yield warning(f"--learning_rate {rate:g} is unusual", f"the default is {job.default_rate:g}")
    else:
        yield from _rate_for_method(job)
    for source, passes in zip(job.sources, job.passes, strict=False):
        if passes >= 100:
            data = source.name or "the data"
            message = f"the run makes {passes:,.0f} passes over {data}, and the model will recite it"
            lower = "its weight" if opts.mix else "--num_train_epochs or --max_steps"
            yield warning(message, f"most runs make 1 to 5: lower {lower}")
    warmup = warmup_steps(opts, job.steps)
    if warmup and opts.lr_scheduler_type == "constant":
        message = "--lr_scheduler_type constant has no warm-up, but one was asked for"
        yield error(message, "--lr_scheduler_type constant_with_warmup")
    elif warmup and warmup >= job.steps:
        message = (
            f"the warm-up takes {warmup:,} steps and the run {job.steps:,}, so the full rate is never reached"
        )
        yield warning(message, f"--warmup_steps {job.steps // 10}")


def _rate_for_method(job: Job) -> Iterator[Finding]:
    opts = job.opts
    rate = opts.learning_rate
    fix = f"--learning_rate {job.default_rate:g}, which is the default for this run"
    is_high = rate >= 1e-3 and rate > job.default_rate  # a small T5's default is 1e-3
    if opts.lora_rank and rate <= job.default_rate / 40:
        yield warning(f"at --learning_rate {rate:g}, an adapter learns next to nothing", fix)
    elif not opts.lora_rank and is_high and job.parameters >= 50e6 and not is_fresh(job):
        message = f"--learning_rate {rate:g} on all weights undoes much of what the model was trained to know"
        yield warning(message, fix)


def edited_scaler() -> Iterator[Finding]:
    """Warn if torch's GradScaler was edited to accept float16 gradients, which the original refuses."""
    weight = torch.nn.Parameter(torch.ones(1, dtype=torch.float16))
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
    with torch.enable_grad():
        scaler.scale(weight.sum()).backward()
    try:
        scaler.unscale_(torch.optim.SGD([weight]))
    except ValueError:
        return
    message = (
        "this torch was edited to unscale float16 gradients, which lets other scripts lose small updates"
    )
    fix = f"surefit needs no edit: pip install --force-reinstall --no-deps torch=={torch.__version__}"
    yield warning(message, fix)


@check("fp16-grad-scaler")
def fp16_grad_scaler(job: Job) -> Iterator[Finding]:
    opts = job.opts
    if not opts.fp16:
        return
    if job.export_dtype != "float32" and not (opts.lora_rank or job.rules.casts_model):
        yield note(
            "--fp16 on 16-bit weights ends other scripts with "
            '"Attempting to unscale FP16 gradients". Here the '
            "weights train in float32, "
            f"which costs {console.gib(4 * job.parameters)} more with their gradients, "
            f"and are exported as {job.export_dtype}"
        )
    yield from edited_scaler()


@check("output-dir")
def output_dir(job: Job) -> Iterator[Finding]:
    if (job.output_dir / folder.LOCK).exists():
        folder.lock(job.output_dir).release()
    output = folder.OutputFolder(job)
    output.check()
    yield from output.change_of_script()
    yield from _change_of_reading(job)
    if output.decision == "finished":
        yield note(f"{job.output_dir} holds this run, finished: there is nothing to train")
    elif output.decision != "new" and output.found.saved:
        yield note(f"{job.output_dir} holds this run, with checkpoints to step {max(output.found.saved)}")


@check("hub")
def hub(job: Job) -> Iterator[Finding]:
    if job.opts.push_to_hub:
        name, private = upload.wanted(job.opts)
        message = f"the export will go to {upload.repository(name, private)}"
        if private:
            message += ", in private"
        yield note(message)


def _change_of_reading(job: Job) -> Iterator[Finding]:
    """For a resumed run: whether its rows are read or tokenized differently than when it began."""
    fix = "for a model trained wholly as a new run would be, choose another --output_dir"
    if job.reading.tokens not in (None, tokens_hash(job.train)):
        message = "the same rows give other tokens than when this run last trained; a library has changed"
        yield warning(message, fix)
    if not job.opts.data_rules.keeps_tokens:
        tell = note if job.reading.tokens else warning  # a warning only the first time
        yield tell(releases.READ_DIFFERENTLY, fix)

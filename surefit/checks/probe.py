"""Checks that run the loaded model forward, on a few hundred tokens."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from surefit import forward, models
from surefit.base.errors import Finding, Skip, UserError, first_line
from surefit.checks.findings import check, error, note, warning
from surefit.checks.model import UNTRAINED, is_fresh, vocabulary_conflict
from surefit.data.batches import MicroBatch, first_tokens
from surefit.data.schema import IGNORED
from surefit.job import Job
from surefit.output.identity import vocabulary_hash
from surefit.record import MANIFEST, RUN, Record

# The windows are short, because in a long one a model learns even another tokenizer's ids from their repeats.
WINDOWS, WINDOW = 6, 48
FIRST_BATCH_TOKENS = 2048
MOST_COMPARED = 5e8  # the most parameters for which `precision-loss` loads a float32 copy
# Ordinary text, to tell a wrong tokenizer from data that is merely new to the model.
_ORDINARY = (
    "It was late in the evening when they came back to the house, and nobody had thought to close the door.",
    "오늘은 날씨가 좋아서 친구와 함께 공원에 갔습니다. 우리는 점심을 먹고 오랫동안 이야기를 했습니다.",
    "Было уже поздно, когда они вернулись домой, и никто не подумал о том, чтобы закрыть дверь.",
)


@dataclass(frozen=True)
class Probe:
    """The loaded model and its loss function, as the checks that run after loading get them."""

    job: Job
    summed_loss: Callable[[MicroBatch], float]
    model: PreTrainedModel = None  # if it is a torch module, an overflow can be traced to its layer
    others: tuple[PreTrainedModel, ...] = ()  # other models that the script has loaded, such as a teacher

    @property
    def vocabulary_size(self) -> int:
        """The loaded model's, since the script may have resized the embedding."""
        config = getattr(self.model, "config", self.job.config)
        return config.get_text_config().vocab_size

    def mean_loss(self, windows: list[np.ndarray]) -> float:
        """The loss per token. Batches are no larger than in training, which the device is known to hold."""
        size = max(1, self.job.block_size // WINDOW)
        batches = [
            MicroBatch.of([(w, w) for w in windows[at : at + size]]) for at in range(0, len(windows), size)
        ]
        return sum(map(self.summed_loss, batches)) / max(1, sum(len(window) - 1 for window in windows))


def first_sequences(job: Job) -> tuple[MicroBatch, int]:
    """As many sequences of step 1 as are quick to run, and their number."""
    sequences = job.sequences(1)
    count = max(1, int((job.train.sequence_lengths[sequences].cumsum() <= FIRST_BATCH_TOKENS).sum()))
    return job.train.batch(sequences[:count]), count


def why_not_runnable(job: Job) -> str | None:
    if not job.train.targets.sum():
        return "the data has no target"
    if any(source.cache.survey.largest[0] >= job.vocabulary_size for source in job.train.sources):
        return "the data holds ids that the model has no rows for"
    return None


def require_forward(probe: Probe) -> None:
    """Refuse a model that cannot run a forward pass.

    If the small copy of its architecture failed, the shrinking alone may have been why, so try the real one.
    """
    job = probe.job
    if job.verdict.has_twin and not job.opts.lora_rank:  # the small copy has no adapter and no 4-bit layer
        return
    try:
        probe.mean_loss([np.arange(1, 3)])
    except Exception as cause:  # each architecture fails in its own way
        if isinstance(cause, torch.OutOfMemoryError):
            raise
        if job.verdict.has_twin:
            message = f"this {job.config.model_type} does not run with this adapter: {first_line(cause)}"
            fix = "name other --lora_target_modules"
            if job.opts.load_in_4bit:
                fix += ", or drop --load_in_4bit"
            raise UserError(message, fix, "architecture") from None
        message = f"this {job.config.model_type} does not run on token ids alone: {first_line(cause)}"
        raise UserError(message, "use a decoder such as Llama, Qwen or Gemma", "architecture") from None


@check("architecture", after_loading=True)
def leak_between_documents(probe: Probe) -> Iterator[Finding]:
    """The model's own layers passed this test on a small copy, but the script may have patched them since."""
    job = probe.job
    if probe.model is None or job.verdict.reason:
        return
    ids = np.arange(3, 11) % probe.vocabulary_size
    unlearned = np.full(len(ids), IGNORED)
    # A model that sees a copy of a document just before it predicts that document far better.
    after_a_copy = probe.summed_loss(MicroBatch.of([(ids, unlearned), (ids, ids)]))
    after_another = probe.summed_loss(MicroBatch.of([(np.zeros_like(ids), unlearned), (ids, ids)]))
    rounding = 1e-4 if job.opts.arithmetic == "float32" and not job.opts.tf32 else 0.03
    if abs(after_a_copy - after_another) > rounding * after_another:
        message = "a document's loss depends on the document before it in the batch"
        yield error(message, "have any patch of attention pass its mask and keyword arguments on")


@check("fp16-overflow", after_loading=True)
def fp16_overflow(probe: Probe) -> Iterator[Finding]:
    job = probe.job
    if not job.opts.fp16:
        return
    overflowed: list[str] = []

    def watch(name: str) -> Callable:
        def hook(_module: Any, _inputs: Any, output: Any) -> None:
            if type(output) is torch.Tensor and not output.isfinite().all():
                overflowed.append(name)

        return hook

    modules = probe.model.named_modules() if probe.model and not job.opts.torch_compile else []
    hooks = [
        module.register_forward_hook(watch(name)) for name, module in modules if hasattr(module, "weight")
    ]
    loss = probe.summed_loss(job.train.batch(job.sequences(1)[: job.opts.per_device_train_batch_size]))
    for hook in hooks:
        hook.remove()
    if not math.isfinite(loss):
        where = f"the output of {overflowed[0]} passes" if overflowed else "activations pass"
        message = f"on the first batch, {where} 65,504, the largest float16, and the loss is {loss}"
        yield error(message, "use --bf16 in place of --fp16, or neither")


@check("precision-loss", after_loading=True)
def precision_loss(probe: Probe) -> Iterator[Finding]:
    """Compare the first loss with that of transformers' own forward pass, in float32 on the CPU."""
    job = probe.job
    opts = job.opts
    if opts.arithmetic == "float32" or not opts.model_name_or_path or opts.writes_its_answers:
        return
    if opts.adapter or opts.load_in_4bit or job.quantization or job.new_tokens:
        raise Skip("this run does not start from the model as it is stored")
    if job.parameters > MOST_COMPARED:
        raise Skip("a float32 copy of so large a model would take too long")
    batch = first_tokens(job.train, job.sequences(1), opts.per_device_train_batch_size)
    loss = probe.summed_loss(batch) / batch.step_targets
    if not (job.ranks.first and math.isfinite(loss)):
        return
    with torch.random.fork_rng([]), torch.no_grad():
        plain = models.load_with_transformers(job, torch.float32).eval()
        exact = forward.summed_loss(plain, forward.to_device(batch, plain.device)).item() / batch.step_targets
    if loss - exact > max(0.1, 0.03 * exact):
        message = (
            f"on the first batch the loss is {loss:.2f} in {opts.arithmetic}, and {exact:.2f} in float32"
        )
        fix = "unless the script changes the model, it needs more digits: "
        if opts.low_memory:
            fix += "drop --low_memory"
        elif opts.fp16:
            fix += "drop --fp16"
        else:
            fix += "drop --bf16, or try --fp16 or --tf32"
        yield warning(message, fix)


def _windows(job: Job) -> list[np.ndarray]:
    """Short stretches of tokens from all over the training data."""
    train = job.train
    random = np.random.RandomState(0)
    windows: list[np.ndarray] = []
    if train.cache.kind == "examples":  # without the template, which is new to any base model
        for ids in job.template.encode([text for *_, text in train.cache.survey.samples]):
            if len(ids) > 1 and sum(map(len, windows)) < WINDOWS * WINDOW:
                windows.append(np.array(ids[: min(WINDOW, train.lengths.max())]))
        if windows:
            return windows
    for piece in random.randint(len(train.lengths), size=8 * WINDOWS):
        length = min(WINDOW, train.lengths[piece])
        start = train.starts[piece] + random.randint(train.lengths[piece] - length + 1)
        if length > 1 and sum(map(len, windows)) < WINDOWS * WINDOW:
            windows.append(np.array(train.cache.ids[start : start + length]))
    return windows


def _as_known(job: Job, ids: Any) -> np.ndarray:
    """The ids with each new token replaced by its old pieces, since no model can predict new tokens yet."""
    pieces = [piece for i in ids for piece in job.new_tokens.get(i) or [i]]
    return np.array(pieces[: min(WINDOW, job.block_size)])


def _trained_here_with_this_tokenizer(job: Job) -> bool:
    model = Path(job.opts.model_name_or_path or "")
    records = (Record.read(model / name) for name in (RUN, MANIFEST))
    recorded = [record.vocabulary for record in records if record]
    return vocabulary_hash(job) in recorded


@check("tokenizer-mismatch", after_loading=True)
def tokenizer_mismatch(probe: Probe) -> Iterator[Finding]:
    for job in probe.job.by_source():
        yield from _mismatch_in_source(probe, job)


def _mismatch_in_source(probe: Probe, job: Job) -> Iterator[Finding]:
    if is_fresh(job):
        raise Skip(UNTRAINED)
    chance = math.log(probe.vocabulary_size)
    if _trained_here_with_this_tokenizer(job) and job.has_examples and not vocabulary_conflict(job):
        return  # this check measures text outside the template, which a tuned model may predict badly
    windows = [_as_known(job, window) for window in _windows(job)]
    loss = probe.mean_loss(windows)
    conflict = vocabulary_conflict(job)
    if not math.isfinite(loss):
        raise Skip("the model's loss is not finite")
    if loss < 0.6 * chance and not conflict:
        return

    random = np.random.RandomState(0)
    noise = probe.mean_loss([random.randint(probe.vocabulary_size, size=len(window)) for window in windows])
    if noise < chance + 0.5:  # a trained model is confident, and so does far worse than chance on noise
        raise Skip(UNTRAINED)
    if conflict:
        yield conflict
        return
    # With the right ids, a model predicts text far better than the same tokens out of order.
    shuffled = probe.mean_loss([random.permutation(window) for window in windows])
    if loss < min(0.8 * chance, 0.75 * shuffled):
        return
    measured = (
        f"the model's loss on bare stretches of this data is {loss:.1f} ({shuffled:.1f} with "
        f"its tokens shuffled; guessing gives {chance:.1f})"
    )
    if job.train.cache.kind == "ids":
        fix = "these ids come from another tokenizer: tokenize the text again, or give the text itself"
        yield error(measured, fix)
        return
    ordinary = [_as_known(job, ids[: job.block_size]) for ids in job.template.encode(list(_ORDINARY))]
    is_extension = job.new_tokens and job.own_tokenizer is not job.tokenizer
    if (
        is_extension
        or _trained_here_with_this_tokenizer(job)
        or any(probe.mean_loss([ids]) < 0.5 * chance for ids in ordinary)
    ):
        message = f"{measured}; the tokenizer is the model's own, so the data itself is new to it"
        yield note(message, "read the first batch, and check that it is what you meant")
    else:
        fix = "use the tokenizer that the model was trained with (--tokenizer_name)"
        yield error(f"{measured}: the tokenizer is not this model's", fix)

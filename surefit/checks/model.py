"""Checks that read the weight files without loading the model."""

import os
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch

from surefit import models
from surefit.architectures import quantized, vocabulary
from surefit.architectures.parts import path_of
from surefit.architectures.weights import Conversion, TensorFiles
from surefit.base import machine
from surefit.base.errors import Finding, Skip, UserError
from surefit.checks.findings import check, error, note, warning
from surefit.job import Job

NOT_DOWNLOADED = (
    "the weights are not here yet; the trainer downloads and checks them once all else has passed"
)
UNTRAINED = "the weights show no sign of training, so any tokenizer fits them equally"


def can_probe(job: Job) -> bool:
    """Whether diagnose.py can run the model on the CPU, in seconds and in half the host's memory."""
    return job.parameters <= min(1.5e9, machine.host_memory() / 8) and not _plans_without_weights(job)


def _plans_without_weights(job: Job) -> bool:
    """Whether this is a plan for a model that is not here. A plan downloads only the config."""
    return bool(job.card and not job.weight_files(download=False))


def _files(job: Job) -> TensorFiles:
    name = job.opts.model_name_or_path
    if not name:
        raise Skip("the weights start random")
    if _plans_without_weights(job):
        raise Skip(NOT_DOWNLOADED)
    if can_probe(job) or os.path.isdir(name):
        return job.require_weight_files()
    if files := job.weight_files(download=False):
        return files
    raise Skip(NOT_DOWNLOADED)


@check("architecture")
def architecture(job: Job) -> Iterator[Finding]:
    if flaw := job.verdict.flaw:
        message = f"this {job.config.model_type} cannot learn to predict the next token: {flaw}"
        yield error(message, "use a decoder such as Llama, Qwen or Gemma")
    if job.opts.lora_rank and job.adapted.lost_by_peft:
        message = (
            f"this peft cannot load an adapter of this {job.config.model_type} whole: "
            f"it skips some {job.adapted.lost_by_peft}"
        )
        fix = "serve the merged model, or name other --lora_target_modules; surefit itself loads all of it"
        yield warning(message, fix)


@check("quantized-model")
def quantized_model(job: Job) -> Iterator[Finding]:
    name = job.opts.model_name_or_path
    bits = quantized.bits_of(job.quantization)
    if name and job.quantization and job.opts.load_in_4bit:
        if bits != 4:
            yield quantized.refusal(name, "--load_in_4bit would quantize it a second time").finding()
        elif job.opts.merge_adapter:
            message = f"{name} stays in 4 bits, and the adapter is merged into its dequantized weights"
            fix = "for a merge into the exact ones, start from the original release, with --load_in_4bit"
            yield note(message, fix)
    elif name and job.quantization:
        method = "bitsandbytes" if bits else quantized.dequantizing(name, job.quantization)["quant_method"]
        message = f"{name} is quantized ({method}): it is dequantized as it loads, and so is the export"
        yield note(message)
    elif name:
        with suppress(UserError):  # the `missing-weights` check reports files that cannot be read
            files = _files(job)
            if key := quantized.undeclared(files):
                cause = f"its config does not say how: it stores {key} as {files.dtypes[key]}"
                yield quantized.refusal(name, cause).finding()


@check("missing-weights")
def missing_weights(job: Job) -> Iterator[Finding]:
    files = _files(job)
    if not models.is_read_by_tensor(job):  # transformers reports gaps when it loads
        if not can_probe(job):
            raise Skip("the trainer checks this model's weights as it loads them")
    elif not quantized.undeclared(files):
        missing = Conversion(job.stored_skeleton, files.shapes).missing()
        if missing:
            yield models.missing_weights(job.opts.model_name_or_path or "", missing).finding()


def is_fresh(job: Job) -> bool:
    """Whether the weights are untrained: each norm and bias is constant until the first update."""
    try:
        files = _files(job)
    except (Skip, UserError):
        return not job.opts.model_name_or_path
    vectors = [name for name, shape in files.shapes.items() if len(shape) == 1 and "inv_freq" not in name]
    read = files.reader()
    return bool(vectors) and all(len(read(name).unique()) == 1 for name in vectors)


def vocabulary_conflict(job: Job) -> Finding | None:
    """Compare `--tokenizer_name` with the model's own tokenizer. An extension is no conflict."""
    if job.own_tokenizer is job.tokenizer:
        return None
    moved = vocabulary.moved_ids(job.own_tokenizer, job.tokenizer)
    if not moved:
        return None
    first, own, given = moved[0]
    fix = "drop --tokenizer_name"
    if job.new_tokens:
        fix += ", or extend the model's own with train_tokenizer.py --add_tokens"
    return error(
        f"{len(moved):,} ids mean another token in {job.opts.tokenizer_name} than in the model's own "
        f"tokenizer: id {first} is {given!r}, not {own!r}",
        fix,
    )


@check("tokenizer-mismatch")
def other_vocabulary(job: Job) -> Iterator[Finding]:
    """For a large model, refuse before the long load. A small one is judged once it runs."""
    if not can_probe(job) and not is_fresh(job) and (conflict := vocabulary_conflict(job)):
        yield conflict


@check("untrained-tokens")
def untrained_tokens(job: Job) -> Iterator[Finding]:
    """Find added tokens, such as chat markers, that the data uses and the model has never trained."""
    files = _files(job)
    model = job.stored_skeleton
    counts = np.sum([source.cache.counts for source in job.train.sources], 0)
    embedding = job.adapted.get_input_embeddings()
    head = job.adapted.get_output_embeddings()
    if job.opts.adapter and embedding.weight.requires_grad and head.weight.requires_grad:
        raise Skip("the adapter brings its own embedding")
    added = job.tokenizer.added_tokens_decoder
    used = [
        i
        for i in added
        if i < min(len(counts), job.sizes.vocab_size) and counts[i] and added[i].content.strip()
        if i not in job.new_tokens and i not in getattr(embedding, "row_ids", ())
    ]
    table = model.get_input_embeddings().weight
    table_name = next(name for name, parameter in model.named_parameters() if parameter is table)
    key = files.key_for(model, table_name)
    if not key or files.shapes[key] != table.shape:
        raise Skip("the embedding table is not in the weight files")
    if is_fresh(job):
        raise Skip("the weights show no sign of training")
    rows = files.reader()(key)
    unused = [i for i in [*added, *range(len(job.tokenizer), len(rows))] if i < len(rows)][:1024]
    typical = rows[np.linspace(0, len(rows) - 1, 1024).astype(int)].float()
    scale = (typical - typical.mean(0)).norm(dim=1).median()

    def is_untrained(i: int) -> bool:
        # The row of a token that is never an input decays towards zero. If the head is tied, all unseen
        # tokens get the same gradient, and their rows bunch together. Resizing fills new rows with the mean.
        others = torch.cat([rows[[j for j in unused if j != i]].float(), typical.mean(0, keepdim=True)])
        # SmolLM2's untrained markers lie within 0.03 of the others, and Granite 4's trained ones from 0.06.
        return bool(min(rows[i].float().norm(), (others - rows[i].float()).norm(dim=1).min()) < 0.05 * scale)

    eos_id = getattr(job.sizes, "eos_token_id", None)
    names = [added[i].content for i in used if i != eos_id and is_untrained(i)]
    if not names:
        return
    message = f"the data uses {', '.join(names[:5])}, whose embedding rows the model never trained"
    fix = "use --template alpaca, or start from the instruction-tuned model"
    if embedding.weight.requires_grad and head.weight.requires_grad:
        yield warning(f"{message}; it must learn them from this data", fix)
        return
    if not job.opts.adapter:
        both = " ".join(path_of(job.adapted, layer).rpartition(".")[2] for layer in (embedding, head))
        fix = f"add --lora_modules_to_save {both}, or {fix}"
    yield error(f"{message}; LoRA freezes them, so it never will", fix)

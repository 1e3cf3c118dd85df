"""For train_seq2seq.py: an encoder-decoder's checks, which replace the general ones with the same ids."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoConfig, T5Config

from surefit import tasks
from surefit.architectures import pretrained
from surefit.architectures.parts import decoder_start
from surefit.base.errors import Finding
from surefit.checks import data, model, settings, tokenizer
from surefit.checks.findings import check, error, note, warning
from surefit.checks.probe import Probe
from surefit.checks.rows import flaws
from surefit.data.batches import FEW
from surefit.data.seq2seq import sides
from surefit.job import Job

_OF_DECODERS = (
    "packing", "train_on_prompt", "template", "chat_template_path", "chat_template_kwargs", "system_prompt",
    "lora_modules_to_save",
)  # fmt: skip


@check("flags")
def flags(job: Any) -> Iterator[Finding]:
    yield from settings.flags(job)
    for name in _OF_DECODERS:
        if getattr(job.opts, name):
            fix = "use --source_prefix" if name == "system_prompt" else "drop it"
            yield error(f"{job.opts.script} cannot honour --{name}", fix)
    kinds = {source.cache.kind for split in job.splits for source in split.sources}
    if "ids" in kinds or len(kinds) > 1:
        what = "token ids" if "ids" in kinds else "both pairs and running text"
        yield error(f"the data holds {what}", "give either pairs of texts, or running text")
    elif job.has_examples and job.opts.objective:
        yield error("--objective is for running text, and this data holds pairs", "drop it")
    elif not job.has_examples and (job.opts.source_prefix or job.opts.keep_column):
        name = "source_prefix" if job.opts.source_prefix else "keep_column"
        yield error(f"--{name} is for pairs, and this data is running text", "drop it")
    elif job.has_examples and "source_prefix" not in job.template.settings and job.opts.model_name_or_path:
        taught = (getattr(job.config, "task_specific_params", None) or {}).values()
        prefixes = [each["prefix"] for each in taught if "prefix" in each]
        if prefixes:
            message = f"this model knows its tasks by a prefix: {', '.join(map(repr, prefixes))}"
            yield note(message, "if your task is one of them, add it as --source_prefix")


@check("special-tokens", each_source=True)
def special_tokens(job: Job) -> Iterator[Finding]:
    yield from tokenizer.special_tokens(job)
    if decoder_start(job.config, [0]) is None:
        message = "the config has no decoder_start_token_id, which the decoder reads first"
        yield error(message, "add it to config.json: T5's is its pad token's id, and BART's its end token's")
    if codes := getattr(job.tokenizer, "supported_language_codes", None):  # Marian's, as in ">>kor<<"
        sources = (sides(*document)[0] for document in job.train.batch(job.sequences(1)).documents())
        first_ids = {int(source[0]) for source in sources}
        if first_ids - set(job.tokenizer.convert_tokens_to_ids(codes)):
            message = "this model translates into several languages, and a source does not say into which"
            yield error(message, f"add its language token, as in --source_prefix '{codes[0]} '")


@check("truncation", each_source=True)
def truncation(job: Any) -> Iterator[Finding]:
    leaves_rows_out = False
    for flaw in flaws(job, "cut"):
        flag = f"max_{flaw.name}_length"
        limit = job.template.settings[flag]
        too_long = f"have a {flaw.name} of more than {limit:,} tokens"
        is_most = limit == pretrained.position_limit(job.config)
        fix = "the model has no more positions: shorten those rows" if is_most else f"raise --{flag}"
        if flaw.name in job.template.whole_sides:
            leaves_rows_out = True
            tell = error if flaw.count > max(1, FEW * flaw.rows) or flaw.count == flaw.rows else note
            yield tell(flaw.told(f"{too_long}, and are left out"), f"{fix}; --{flag} {limit} cuts them")
        else:
            yield warning(flaw.told(f"{too_long}, which is cut"), fix)
    for finding in data.truncation(job):
        # A row that is left out is marked by having no target, and has been reported above.
        if not (leaves_rows_out and "no target" in finding.message):
            yield finding


@check("context-length")
def context_length(job: Any) -> Iterator[Finding]:
    limit = pretrained.position_limit(job.config)
    asked = {name: value for name, value in job.template.settings.items() if name.endswith("length")}
    if not job.has_examples:
        asked["block_size"] = job.block_size + sum(map(len, job.template.around["target"]))
    for name, positions in asked.items():
        if limit and positions > limit:
            yield error(f"--{name} asks for {positions:,} positions, and the model has {limit:,}", "lower it")


@check("fp16-overflow")
def float16(job: Job) -> Iterator[Finding]:
    if job.opts.fp16 and "t5" in job.config.model_type:
        message = "T5's activations pass 65,504, the largest float16, and its loss then stops being a number"
        yield error(message, "use --bf16 in place of --fp16, or neither")


@check("tokenizer-mismatch", after_loading=True)
def other_vocabulary(probe: Probe) -> Iterator[Finding]:
    """A decoder's loss on bare text says nothing here, so only the two vocabularies are compared."""
    if model.is_fresh(probe.job):
        return
    if conflict := model.vocabulary_conflict(probe.job):
        yield conflict


class Rules(tasks.Rules):
    def flags_for_a_tiny_model(self, model: Path, typed: dict[str, Any]) -> dict[str, Any]:
        config = AutoConfig.from_pretrained(model)
        if config.is_encoder_decoder:
            return {}
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_heads": 4, "num_layers": 2, "dropout_rate": 0.0}
        t5 = T5Config(**sizes, vocab_size=config.vocab_size, decoder_start_token_id=0, eos_token_id=0)
        t5.save_pretrained(model / "t5")
        return {"config_name": model / "t5", "tokenizer_name": model}

    def flags_for_comparing(self, job: Job) -> dict[str, Any] | None:
        return job.opts.values() if job.has_examples else None

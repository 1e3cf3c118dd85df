"""Generate answers and score references with a model and its chat template."""

import gc
import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from surefit import forward, models, sampling
from surefit.architectures import adapters, hub, pretrained
from surefit.architectures.parts import decoder_start, is_seq2seq
from surefit.architectures.weights import empty_model
from surefit.base import console, storage
from surefit.base.errors import UsageError, UserError, bad_data
from surefit.data.batches import MicroBatch
from surefit.data.requests import Answer, Request, passages
from surefit.data.schema import IGNORED, Example
from surefit.data.seq2seq import Seq2SeqTemplate
from surefit.data.templates import Template, Tokens, saved_thinking
from surefit.data.turns import read_tools
from surefit.flag_rules import template_defaults
from surefit.generation.options import AnswerOptions
from surefit.output import folder
from surefit.record import record_of

_OF_SEQ2SEQ = ("source_prefix", "source_lang", "target_lang")
ROWS_TOGETHER, TOKENS_TOGETHER = 16, 8192  # the most that are scored in one pass


class Speaker:
    """A model with its template and its decoding options.

    `load` is called when the weights are first needed. `positions` is the most tokens that a prompt may fill.
    """

    def __init__(
        self, name: str, template: Template, opts: AnswerOptions, load: Callable, positions: int | None
    ) -> None:
        self.name = name
        self.template = template
        self.opts = opts
        self._load = load
        self.positions = positions or sys.maxsize
        # `open_speaker` sets these three for a saved model.
        self.usual_dtype = "float32"  # the dtype that the flags and the model's config ask for
        self.dtype = "float32"  # the dtype that the model runs in; see `use_one_precision`
        self.versions: list[Any] = []  # what identifies the weights of the model and of its base

    @cached_property
    def identity(self) -> str:
        """A hash of all that decides the answers of a saved model."""
        dtype = self.opts.torch_dtype if self.dtype == self.usual_dtype else self.dtype
        weights = [*self.versions, dtype, self.opts.load_in_4bit]
        return storage.hash_value([weights, self.template.tokenizer_hash(), self.template.source])

    @cached_property
    def model(self) -> PreTrainedModel:
        return self._load()

    def release(self) -> None:
        """Free the weights, to make room for the next model."""
        vars(self).pop("model", None)
        gc.collect()

    def prompt_ids(self, row: Request) -> list[int]:
        try:
            ids = self.template.prompt_ids(row.prompt)
        except UserError as error:
            raise UserError(f"{row.where}: {error.message}", error.fix, error.check) from None
        if len(ids) >= self.positions:
            message = f"{row.where} has {len(ids):,} tokens, and {self.name} has {self.positions:,} positions"
            raise UserError(message, "shorten that prompt, or remove it", "context-length")
        return ids

    def answer(self, rows: Sequence[Request], **settings: Any) -> Iterator[tuple[Request, Answer]]:
        """Yield each row with its answer, in the order in which they finish. `settings` go to the sampler."""
        template = self.template
        opts = self.opts
        labels = list(dict.fromkeys(opts.labels))
        # The samples of one prompt are drawn together, so that the prompt goes through the model once.
        by_prompt = groupby(rows, lambda row: (row.number, row.prompt, row.settings))
        groups = [list(group) for _, group in by_prompt]
        samples = 1 + max((row.sample for row in rows), default=0)
        settings |= opts.decoding() | {"batch_size": opts.batch_size}
        settings["rows"] = [group[0].number for group in groups]
        settings["stops"] = template.stop_ids + pretrained.as_list(self.model.generation_config.eos_token_id)
        # With --labels, the sampler scores each label's tokens in place of generating.
        documents = (self._document(Request("?", label)) for label in labels)
        skipped = len(template.answer_start)
        settings["forced"] = [ids[learned != IGNORED][skipped:].tolist() for ids, learned in documents]
        if isinstance(template, Seq2SeqTemplate):
            start = decoder_start(self.model.config, template.around["target"][1])
            settings["decoder_prompt"] = [start, *template.answer_start]
        prompts = [self.prompt_ids(group[0]) for group in groups]
        for index, own in sampling.as_finished(self.model, prompts, samples, opts.seed, **settings):
            for row in groups[index]:
                if labels:
                    chances = torch.tensor([each.logp for each in own]).softmax(0).tolist()
                    best = int(np.argmax(chances))
                    probabilities = dict(zip(labels, chances, strict=True))
                    yield row, Answer(labels[best], labels[best], True, own[best].ids, probabilities)
                else:
                    yield row, answer_of(template, own[row.sample].ids, own[row.sample].stopped)

    def _document(self, row: Request) -> Tokens:
        """The row as training would have it, with the reference and its stop token as the only targets."""
        turns = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in row.turns]
        turns.append({"role": "assistant", "content": row.reference})
        example = Example(Path(row.where), 1, messages=turns, template_kwargs=row.settings)
        result = self.template.tokenize_rows([example], False)[0]
        if isinstance(result, UserError):
            raise result
        return result.documents[-1]

    def documents(self, row: Request) -> list[Tokens]:
        """The row's documents, with the reference's tokens as targets. Running text gives one per passage."""
        if row.is_text and isinstance(self.template, Seq2SeqTemplate):
            message = f"{row.where} is running text, which the encoder-decoder {self.name} cannot score"
            raise bad_data(message, "give pairs of a source and a target")
        if row.is_text:
            start = self.template.start or [self.template.eos_id]  # so that the first token is predicted too
            encoded = self.template.encode(list(passages(row.reference)))
            documents = [(np.array(start + ids), np.array([IGNORED, *ids])) for ids in encoded]
        else:
            ids, labels = self._document(row)
            documents = [(ids, np.where(np.isin(labels, self.template.stop_ids), IGNORED, labels))]
        longest = max(map(self.template.positions_of, documents), default=0)
        if longest > self.positions:
            message = f"{row.where} has {longest:,} tokens, and {self.name} has {self.positions:,} positions"
            raise UserError(message, "shorten that row, or remove it", "context-length")
        return documents

    def bits(self, rows: Iterable[Request]) -> Iterator[tuple[Request, float]]:
        """The loss on each row's reference, given its prompt, in bits."""
        remaining = iter(rows)
        while some := list(islice(remaining, ROWS_TOGETHER)):
            by_row = [self.documents(row) for row in some]
            losses = document_losses(self.model, [document for own in by_row for document in own])
            for row, own in zip(some, by_row, strict=True):
                yield row, sum(islice(losses, len(own))) / math.log(2)


def answer_of(template: Template, ids: list[int], stopped: bool) -> Answer:
    """Decode generated ids. Only the stop token is dropped, since a scorer may look for think tags."""
    verbatim = template.decode(ids[:-1] if stopped else ids)
    text = verbatim.strip()
    return Answer(text, template.dialect.final_answer(text, not stopped), stopped, ids, verbatim=verbatim)


@torch.no_grad()
def summed_loss(model: PreTrainedModel, document: Tokens) -> float:
    """The document's loss summed over its targets, as a run's evaluation computes it."""
    return forward.summed_loss(model, forward.to_device(MicroBatch.of([document]), model.device)).item()


def document_losses(model: PreTrainedModel, documents: list[Tokens]) -> Iterator[float]:
    """Yield each document's summed loss. Where the model allows, they run together and share prefixes."""
    if not forward.can_share(model) or len(documents) < 2:
        yield from (summed_loss(model, document) for document in documents)
    elif sum(len(ids) for ids, _ in documents) > TOKENS_TOGETHER:
        yield from document_losses(model, documents[: len(documents) // 2])
        yield from document_losses(model, documents[len(documents) // 2 :])
    else:
        batch = forward.sharing_prompts(model, forward.to_device(MicroBatch.of(documents), model.device))
        with torch.no_grad():
            losses = forward.token_losses(model, batch, with_router_loss=False).cpu()
        yield from (float(own.sum()) for own in losses.split(forward.target_counts(batch)))


def with_progress(items: Iterable[Any], total: int, name: str, unit: str = "rows") -> Iterator[Any]:
    """Yield the items, and now and then print how many are done and how long the rest will take."""
    start = time.monotonic()
    done = 0
    seconds = 0.0

    def describe() -> str:
        left = f", about {timedelta(seconds=round(seconds * (total / done - 1)))} left" if done else ""
        return f"{name}: {done:,} of {total:,} {unit}{left}"

    with console.heartbeat(describe):
        for item in items:
            seconds = time.monotonic() - start
            done += 1
            yield item


def open_speaker(
    name: str,
    opts: AnswerOptions,
    tuned: Speaker | None = None,
    revision: str | None = None,
    base_model: str | None = None,
    tokenizer_name: str | None = None,
) -> Speaker:
    """Open a saved model or adapter, without loading its weights.

    A model that surefit did not train takes the system prompt and the thinking mode of `tuned`, so that both
    are prompted alike. It also takes the chat template of `tuned` if it has none.
    """
    name = folder.newest_model(name)
    trust = opts.trust_remote_code
    own_revision = revision if tokenizer_name in (None, name) else None
    tokenizer = adapters.load_tokenizer(tokenizer_name or name, trust, own_revision, base_model)
    system_prompt = opts.system_prompt
    record = record_of(name)
    adapter = adapters.settings_of(name, revision)
    base, base_revision = adapters.base_of(name, adapter, base_model) if adapter else (name, revision)
    config = pretrained.load_config(base, trust, base_revision)
    if adapter:
        adapters.require_rows(name, revision, empty_model(config, trust), tokenizer)
    variables = {}
    if tuned and not record and is_seq2seq(config) == isinstance(tuned.template, Seq2SeqTemplate):
        tokenizer.chat_template = tokenizer.chat_template or tuned.template.tokenizer.chat_template
        system_prompt = tuned.template.system_prompt
        if "enable_thinking" in str(tokenizer.chat_template) and opts.template in (None, "chat"):
            variables = saved_thinking(tuned.template.source)

    positions = pretrained.trained_positions(config)
    if is_seq2seq(config):
        template = _template_of_seq2seq(name, tokenizer, opts)
        # A decoder's prompt must leave one position free for the answer. A source may fill them all.
        if positions:
            positions += 1
    else:
        if idle := [flag for flag in _OF_SEQ2SEQ if getattr(opts, flag)]:
            raise UsageError(f"--{idle[0]} is for an encoder-decoder, and {name} is none", "drop it")
        source = pretrained.load_chat_template(opts.chat_template_path, trust)
        kind = opts.template or ("chat" if source or tokenizer.chat_template else "raw")
        template = Template(tokenizer, kind, system_prompt, source, variables | _template_settings(opts))
        if positions and record:  # the run may have trained on longer sequences than the config states
            positions = max(positions, record.block_size)

    def load() -> PreTrainedModel:
        model = models.load_for_generation(
            name, speaker.dtype, trust, revision, base_model, opts.load_in_4bit
        )
        return models.prepare_for_sampling(model)

    speaker = Speaker(name, template, opts, load, positions)
    speaker.versions = [_version(name, revision), _version(base, base_revision)]
    speaker.usual_dtype = models.dtype_for_generation(config, opts.torch_dtype)
    use_one_precision([speaker])
    return speaker


def use_one_precision(speakers: Sequence[Speaker]) -> None:
    """Give all the models one dtype that the device supports, since rounding changes answers.

    Where their own dtypes differ, that is float32, which alone holds each model's weights exactly.
    """
    dtypes = {speaker.usual_dtype for speaker in speakers}
    for speaker in speakers:
        is_asked = speaker.opts.torch_dtype == speaker.usual_dtype
        is_lacking = speaker.usual_dtype == "bfloat16" and not is_asked and not models.has_bfloat16()
        speaker.dtype = "float32" if len(dtypes) > 1 or is_lacking else speaker.usual_dtype


def _template_of_seq2seq(name: str, tokenizer: Any, opts: AnswerOptions) -> Template:
    for flag in ("template", "system_prompt", "chat_template_path", "chat_template_kwargs", "tools"):
        if getattr(opts, flag):
            raise UsageError(f"{name} is an encoder-decoder, and takes no --{flag}", "drop it")
    given = {flag: getattr(opts, flag) for flag in _OF_SEQ2SEQ}
    return Seq2SeqTemplate(tokenizer, given | {"max_target_length": 0})  # references are scored whole


def _version(name: str, revision: str | None) -> Any:
    """A Hub model's commit, or the sizes and times of a folder's weights and configs."""
    patterns = ("*.safetensors", "*.bin", "*config.json", "arrays")
    files = sorted(path for pattern in patterns for path in Path(name).glob(pattern))
    stamps = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return stamps or [name, hub.commit_of(name, revision)]


def _template_settings(opts: AnswerOptions) -> dict[str, Any]:
    """The template's variables for all prompts. A row's own variables override them."""
    settings = template_defaults(opts.chat_template_kwargs)
    if not opts.tools:
        return settings
    try:
        listed = json.loads(Path(opts.tools).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        message = f"cannot read --tools {opts.tools}: {error}"
        raise bad_data(message, "give a JSON list of tools' schemas") from None
    if isinstance(listed, dict):
        listed = listed.get("tools", listed)
    return settings | {"tools": read_tools(listed, opts.tools)}

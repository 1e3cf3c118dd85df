"""Checks of the tokenizer against the config and the data."""

import os
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from surefit.architectures import pretrained
from surefit.base.errors import Finding, Skip
from surefit.checks.findings import check, error, note, warning
from surefit.checks.rows import flaws
from surefit.job import Job


@check("vocab-mismatch", each_source=True)
def vocab_mismatch(job: Job) -> Iterator[Finding]:
    rows = job.vocabulary_size
    tokenizer = job.tokenizer
    # An added token does no harm until something uses it. Gemma 3 has one beyond its embedding, for images.
    used = {tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
    for split in job.splits:
        used.update(np.flatnonzero(split.cache.counts[rows:]) + rows)
    idle = tokenizer.added_tokens_decoder.keys() - used
    beyond = sorted((i, token) for token, i in tokenizer.get_vocab().items() if i >= rows and i not in idle)
    if beyond:
        yield error(
            f"the model has {rows:,} embedding rows, "
            f"and the tokenizer has {len(beyond):,} tokens beyond them, "
            f"such as {beyond[0][1]!r} (id {beyond[0][0]})",
            "add --resize_embeddings, or use the model's own tokenizer (no pad token is needed)",
        )
        return
    if job.own_tokenizer is not tokenizer and not (job.opts.resize_embeddings or job.opts.adapter):
        unseen = set(np.flatnonzero(job.train.cache.counts)) - set(job.own_tokenizer.get_vocab().values())
        if unseen - tokenizer.added_tokens_decoder.keys():  # `untrained-tokens` checks the added tokens
            message = (
                f"the data uses {len(unseen):,} new tokens, whose embedding rows are spare and untrained"
            )
            yield warning(message, "add --resize_embeddings, which starts them well")
    for split in job.splits:
        largest, where = split.cache.survey.largest
        if largest >= rows:
            message = f"{where} holds the id {largest}, and the model has only {rows:,} embedding rows"
            yield error(message, "tokenize the data again with this model's tokenizer")


@check("special-tokens", each_source=True)
def special_tokens(job: Job) -> Iterator[Finding]:
    name = job.opts.model_name_or_path
    template = job.template
    generation_config = pretrained.load_generation_config(name, job.opts.model_revision)
    declared = {"config.json": job.sizes, "generation_config.json": generation_config}
    if name and not job.opts.eos_token:
        for file, config in declared.items():
            ids = pretrained.as_list(getattr(config, "eos_token_id", None))
            if ids and not set(ids) & set(template.stop_ids):
                yield warning(
                    f"{file} ends text with id {ids[0]}, the tokenizer with "
                    f"{template.eos!r} (id {template.eos_id})",
                    "check that this is the model's tokenizer; the export will stop at the tokenizer's token",
                )
    if job.train.cache.kind == "examples" and (marker := template.dialect.foreign_ending):
        message = f"the template ends a turn with {marker!r}, which is plain text to this tokenizer"
        fix = f"use a template of this model's family; as it is, {template.eos!r} is learned after it"
        yield warning(message, fix)
    for flaw in flaws(job, "foreign-marker"):
        message = f"{flaw.count:,} rows end in {flaw.seen!r}, which is plain text to this tokenizer"
        fix = f"remove it from the rows: {template.eos!r} is added for you"
        yield warning(f"{message} (first: {flaw.where})", fix)


def _samples(job: Job) -> list[tuple[int, str, str]]:
    if job.train.cache.kind == "ids":
        raise Skip("the data holds ids, and no text to compare them with")
    return job.train.cache.survey.samples


def _declared_forms(normalizer: Any, text: str) -> set[str]:
    """The forms in which the text may come back without harm: as it is, or normalized."""
    forms = {text, *(unicodedata.normalize(form, text) for form in ("NFC", "NFKC"))}
    if normalizer:  # SentencePiece's normaliser writes spaces as ▁, and its decoder turns them back
        forms.add(normalizer.normalize_str(text).replace("▁", " "))
    return {form.strip(" ") for form in forms}


@check("round-trip", each_source=True)
def round_trip(job: Job) -> Iterator[Finding]:
    samples = _samples(job)
    template = job.template
    normalizer = template.backend.normalizer if template.backend else None
    unknown = job.tokenizer.unk_token_id
    lost = []
    loses_letters = False
    for (_, where, text), ids in zip(samples, template.encode([text for *_, text in samples]), strict=True):
        back = template.decode(ids)
        if unknown not in ids and back.strip(" ") not in _declared_forms(normalizer, text):
            forms = {"".join(form.split()) for form in _declared_forms(normalizer, text)}
            loses_letters |= "".join(back.split()) not in forms
            at = max(0, len(os.path.commonprefix([text, back])) - 10)
            lost.append(f"{text[at : at + 30]!r} comes back as {back[at : at + 30]!r} ({where})")
    if lost:
        is_harmless = job.config.is_encoder_decoder and not loses_letters  # T5 keeps no line breaks
        tell = error if len(lost) > len(samples) / 2 and not is_harmless else warning
        message = f"{len(lost)} of {len(samples)} sampled texts do not survive tokenizing: {lost[0]}"
        yield tell(message, "use a model whose tokenizer keeps this text, or clean it")
    yield from _overridden_rules(job, samples)


def _overridden_rules(job: Job, samples: list[tuple[int, str, str]]) -> Iterator[Finding]:
    """Some tokenizer classes rebuild their rules, while most serving tools read tokenizer.json as it is."""
    opts = job.opts
    name = opts.tokenizer_name or opts.model_name_or_path or opts.config_name or ""
    path = pretrained.local_file(name, "tokenizer.json", opts.revision_of(name))
    if not path:
        return
    texts = [text for *_, text in samples]
    as_filed = Tokenizer.from_file(str(path))
    as_filed.no_truncation()
    as_filed.no_padding()
    theirs = (each.ids for each in as_filed.encode_batch(texts, add_special_tokens=False))
    pairs = zip(samples, job.template.encode(texts), theirs, strict=True)
    if differing := [(sample, ours, other) for sample, ours, other in pairs if ours != other]:
        (_, where, _), ours, other = differing[0]
        at = len(os.path.commonprefix([ours, other]))
        by_class = [job.template.decode([i]) for i in ours[at : at + 3]]
        by_file = [job.template.decode([i]) for i in other[at : at + 3]]
        tell = warning if len(differing) >= 0.05 * len(samples) else note
        yield tell(
            f"{type(job.tokenizer).__name__} overrides its tokenizer.json, and cuts {len(differing)} of "
            f"{len(samples)} sampled texts otherwise: {by_class}, not {by_file} "
            f"({where}); training follows the class, and a server may follow the file",
            "to follow the file, pass --tokenizer_name with a folder that holds only the tokenizer's files, "
            'and has "tokenizer_class": "PreTrainedTokenizerFast" in its tokenizer_config.json',
        )


@check("unknown-tokens", each_source=True)
def unknown_tokens(job: Job) -> Iterator[Finding]:
    cache = job.train.cache
    unknown = job.tokenizer.unk_token_id
    characters = list(cache.survey.characters)
    encoded = job.template.encode(characters)
    missing = [character for character, ids in zip(characters, encoded, strict=True) if unknown in ids]
    if unknown in (None, job.template.eos_id) or (cache.kind != "ids" and not characters):
        return
    share = cache.counts[unknown] / len(cache.ids)
    # Byte-level tokenizers name an unknown token that they never need, and that may serve as a marker.
    is_marker = (
        job.template.backend and "ByteLevel" in str(job.template.backend.pre_tokenizer) and not missing
    )
    if share >= 0.001 and not is_marker:
        tell = error if share >= 0.05 else warning
        message = f"{share:.1%} of the tokens are {job.tokenizer.unk_token!r}"
        if missing:
            message += f"; the vocabulary lacks {' '.join(missing[:20])}"
        yield tell(message, "use a model whose vocabulary covers this script, or a byte-level one")


@check("tokenizer-fit", each_source=True)
def tokenizer_fit(job: Job) -> Iterator[Finding]:
    if job.train.cache.kind == "ids":
        return
    texts = [text for *_, text in _samples(job)]
    words = [word for text in texts for word in text.split()]
    foreign = [f" {word}" for word in words if len(re.findall(r"[^\W\0-\x7f]", word)) > len(word) / 2]
    size = len("".join(foreign).encode())
    if size < 200 or len(foreign) < len(words) / 2:
        return
    # A tokenizer that knows a writing system takes 0.15 to 0.3 tokens for each byte.
    tokens = sum(map(len, job.template.encode(foreign)))
    if tokens > 0.4 * size:
        yield note(
            f"the tokenizer cuts words such as {foreign[0].strip()[:20]!r} into bytes or letters: "
            f"{tokens / len(foreign):.1f} tokens per word",
            "with millions of words to train on, `train_tokenizer.py --add_tokens 1000` about halves that; "
            "see docs/languages.md",
        )

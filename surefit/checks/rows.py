"""Checks that rows train as their author meant: their fields, labels, answers and markup."""

import re
import shlex
from collections.abc import Iterator

import numpy as np

from surefit.base.errors import Finding
from surefit.checks.findings import check, error, note, warning
from surefit.data.fields import listed
from surefit.data.survey import MEANINGFUL
from surefit.data.tally import FEWEST_ROWS, NEARLY_ALL, TOKENIZED, Flaw
from surefit.job import Job

_END_MARKER = re.compile(r"<\|(im_end|end|eot|eot_id|endoftext|end_of_text)\|>|<end_of_turn>|</s>|<eos>")
_ANSWER_FLAWS = {  # for each flaw, the share of the rows from which it is reported, and its description
    "null-answer": (0.02, "have the answer {!r}, as a missing value is written"),
    "answer-is-prompt": (0.5, "have their own prompt as the answer"),
    "answer-in-prompt": (0.5, "have a prompt that ends with the answer, such as {!r}"),
    "empty-prompt": (0.5, "have an empty prompt"),
}
_LABEL_FLAWS = {
    "shifted": (
        "labels that are already shifted by one",
        "the loss shifts them: give labels equal to input_ids",
    ),
    "other-labels": ("labels that are not their ids", "make each label its id, or -100"),
    "padded": ("padding that would be learned", "remove it, or add an attention_mask"),
}


def flaws(job: Job, kind: str) -> Iterator[Flaw]:
    """The flaws of this kind in the training data, and then those in the validation data."""
    caches = {id(source.cache): source.cache for split in job.splits for source in split.sources}
    for cache in caches.values():
        yield from cache.tally.flaws(kind)


def _first(job: Job, kind: str) -> list[Flaw]:
    """The first flaw of each name, since the validation data mostly has the same ones again."""
    first: dict[str, Flaw] = {}
    for flaw in flaws(job, kind):
        first.setdefault(flaw.name, flaw)
    return list(first.values())


@check("unread-fields", each_source=True)
def unread_fields(job: Job) -> Iterator[Finding]:
    kept = set(job.opts.keep_column)
    meaningful = [flaw for flaw in _first(job, "meaningful") if flaw.name not in kept]
    # If the labels are several classes, a label of 0 is just one of them.
    classes = {flaw.name for flaw in meaningful if flaw.seen == "label" and any(flaws(job, "classes"))}
    meaningful = [flaw for flaw in meaningful if flaw.name not in classes]
    for flaw in meaningful:
        what = f"have {flaw.name!r}"
        if flaw.seen == "label":
            what += " 0"
        field = flaw.name.rpartition(".")[2] if "[]." in flaw.name else flaw.name
        fix = f"{MEANINGFUL[flaw.seen]}; to train without it, add --ignore_field {shlex.quote(field)}"
        yield warning(flaw.told(f"{what}, which is not read"), fix)
    others = {flaw.name for flaw in flaws(job, "unread")} - {flaw.name for flaw in meaningful} - kept
    if names := sorted(others):
        yield note(f"these fields are not read: {listed(names)}")
    if job.opts.train_on_prompt:
        for flaw in _first(job, "marked-unlearned"):
            what = "have answers that are not to be learned, and --train_on_prompt would learn them"
            yield error(flaw.told(what), "drop that flag")
    for flaw in _first(job, "role"):
        told = flaw.told(f"have turns of the role {flaw.name!r}, which are never learned")
        fix = "if that is a slip, write user or assistant; or add --ignore_check unread-fields"
        yield warning(told, fix)
    for flaw in _first(job, "unshown"):
        told = flaw.told(f"have {flaw.name}, which the {job.template.name} template cannot show")
        fix = "name a template that can with --chat_template_path, or drop that field with --ignore_field"
        if flaw.name == "tool calls":
            yield note(f"{told}; each is learned as its JSON text")
        else:
            tell = note if "names" in flaw.name else error
            yield tell(told, fix)


@check("labels", each_source=True)
def labels(job: Job) -> Iterator[Finding]:
    for kind, (what, fix) in _LABEL_FLAWS.items():
        for flaw in _first(job, kind):
            seen = f"the id {flaw.seen}, again and again" if kind == "padded" else flaw.seen
            yield error(f"{flaw.told(f'have {what}')}: {seen}", fix)


@check("never-stops", each_source=True)
def never_stops(job: Job) -> Iterator[Finding]:
    cache = job.train.cache
    template = job.template
    if cache.kind == "text":
        yield from _unknown_end_marker(job)
    if cache.kind != "ids" or cache.tally.count("learned-stop"):
        return
    stops = [stop for stop in template.stop_ids if stop < len(cache.counts)]
    cause = (
        "its label is always -100, as if it were padding" if np.any(cache.counts[stops]) else "no row has one"
    )
    tell = error if cache.stays_whole else warning  # unlabelled ids may be running text, which need not end
    yield tell(
        f"no stop token, such as {template.eos!r}, is ever a target: {cause}; the model will never end",
        f"end each row with the id {template.eos_id} and that label, and mask padding by position, not by id",
    )


def _unknown_end_marker(job: Job) -> Iterator[Finding]:
    """In running text, the author may end each answer with a token that does not stop this model."""
    counts = job.train.cache.counts
    stops = job.template.stop_ids
    of_stops = sum(int(counts[stop]) for stop in stops if stop < len(counts))
    for number, token in job.tokenizer.added_tokens_decoder.items():
        is_common = number < len(counts) and counts[number] >= max(FEWEST_ROWS, 2 * of_stops)
        if is_common and number not in stops and _END_MARKER.fullmatch(token.content):
            message = (
                f"the text has {token.content} {counts[number]:,} times, and the model will not stop at it"
            )
            yield warning(message, f"--eos_token {shlex.quote(token.content)}")


@check("prompt-mismatch", each_source=True)
def prompt_mismatch(job: Job) -> Iterator[Finding]:
    for flaw in _first(job, "prompt-mismatch"):
        fix = "name another template with --chat_template_path"
        if "enable_thinking" in job.template.source:  # an answer without reasoning fits either mode
            fix = f"""add --chat_template_kwargs '{{"enable_thinking": true}}', or {fix}"""
        told = flaw.told("have an answer that does not follow the template's generation prompt")
        yield error(f"{told}: the prompt {flaw.seen}", fix)


@check("answers", each_source=True)
def answers(job: Job) -> Iterator[Finding]:
    if job.train.cache.kind != "examples" or job.opts.writes_its_answers:
        return
    cache = job.train.cache
    has_found = False
    for kind, (warn_from, what) in _ANSWER_FLAWS.items():
        for flaw in _first(job, kind):
            if flaw.count >= max(2, warn_from * flaw.rows):
                has_found = True
                yield _bad_answers(flaw.count, flaw.rows, flaw.told(what.format(flaw.seen)))
    answer, count = cache.survey.answers.most_common(1)[0]
    rows = cache.tally.count(TOKENIZED)
    # If the prompts are all the same too, the `duplicates` check reports the rows.
    has_questions = len(np.unique(cache.rows["prompt"])) > 1
    if count >= max(FEWEST_ROWS, 0.9 * rows) and has_questions and not has_found:
        yield _bad_answers(count, rows, f"{count:,} of {rows:,} rows have the same answer, {answer[:40]!r}")


def _bad_answers(count: int, rows: int, message: str) -> Finding:
    tell = error if count >= max(FEWEST_ROWS, NEARLY_ALL * rows) else warning
    return tell(message, "check --prompt_column and --response_column, and how the file was made")


@check("markup", each_source=True)
def markup(job: Job) -> Iterator[Finding]:
    for flaw in _first(job, "wrapped"):
        told = flaw.told(f"hold {flaw.seen!r} already, and the {job.template.name} template wraps them again")
        if flaw.count >= 0.3 * flaw.rows:
            yield error(told, "--template raw")
        else:  # a few rows may be questions about templates
            yield warning(told, "take the markers out, unless the prompts are about them")
    for flaw in _first(job, "escapes"):
        if flaw.count >= 0.3 * flaw.rows:
            told = flaw.told(
                f"hold escapes such as {flaw.seen} as plain letters, and the model will write them so"
            )
            yield warning(told, "they were escaped twice: decode them, or export the data again")
    for flaw in _first(job, "not-text"):
        message = f"{flaw.where} looks like {flaw.seen}, and would be read as running text"
        if "table" in flaw.seen:  # only a guess, since lines of prose may hold equally many commas
            yield warning(message, "name it .csv or .tsv, or name its columns")
        else:
            yield error(message, "save it as plain text")

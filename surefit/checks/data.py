"""Checks of the data as a whole: its files, its encoding, its lengths, its repeats and its held-out rows."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from surefit.base import commands
from surefit.base.errors import Finding
from surefit.checks.findings import check, error, note, warning
from surefit.checks.rows import flaws
from surefit.data.batches import Split, first_of_rows
from surefit.data.cache import cache_root
from surefit.data.files import is_foreign_cache, passed_over, unused_splits
from surefit.data.tokenizing import CUT_SHORT
from surefit.job import Job

_TEXT_FLAWS = {
    "entities": ("HTML entities", "the model will learn to write them: decode the text with html.unescape"),
    "replaced": (
        "U+FFFD replacement characters",
        "letters were lost earlier: export the data again as UTF-8",
    ),
    "decomposed": ("decomposed Hangul syllables", 'compose them with unicodedata.normalize("NFC", text)'),
    "double-encoded": ("double-encoded sequences", "UTF-8 was read as another encoding: export it again"),
}


@check("stale-cache", each_source=True)
def stale_cache(job: Job) -> Iterator[Finding]:
    folders = {path.parent for split in job.splits for path in split.cache.files}
    foreign = sorted(path for folder in folders for path in folder.glob("*cache*") if is_foreign_cache(path))
    if foreign:
        yield warning(
            f"{foreign[0]} is another tool's token cache; "
            "surefit never opens it, but that tool would reuse it",
            "delete it whenever the data or the tokenizer changes",
        )


@check("bad-data", each_source=True)
def bad_data(job: Job) -> Iterator[Finding]:
    for name in filter(None, job.opts.data_names):
        yield from passed_over(name, cache_root(job.opts).resolve())
    used = {path for cache in job.caches for path in cache.files}
    if job.sources and not job.opts.mix and (unused := unused_splits(job.opts, used)):
        yield note(f"these splits of {job.opts.data_names[0]} are not used: {', '.join(unused)}")
    script = job.opts.source.path if job.opts.source else commands.shipped_script(job.opts.script)
    if job.opts.keep_column and b"columns[" not in Path(script).read_bytes():
        column = shlex.quote(job.opts.keep_column[0])
        message = f"{Path(script).name} has no columns[...], and so seems to ignore --keep_column {column}"
        yield warning(message, "use batch.columns in a copy's loss, or drop the flag")
    for kind, what in (("empty-row", "empty rows"), ("unweighted", "rows with no turn to learn")):
        for flaw in flaws(job, kind):
            yield note(f"{flaw.count:,} {what} are left out (first: {flaw.where})")


@check("encoding", each_source=True)
def encoding(job: Job) -> Iterator[Finding]:
    for kind, (what, fix) in _TEXT_FLAWS.items():
        for flaw in flaws(job, kind):
            yield warning(f"{flaw.count:,} {what}, such as {flaw.seen!r} ({flaw.where})", fix)


@check("truncation", each_source=True)
def truncation(job: Job) -> Iterator[Finding]:
    for split, name in zip(job.splits, ("training", "validation"), strict=False):
        fix = _way_to_fit(job, split)
        rows = len(first_of_rows(split.cache, split.rows))
        if not split.targets.sum():
            if split.document_lengths.max() <= job.block_size:
                fix = "no token is labelled: check the labels and the text"
            yield error(f"within {job.block_size:,} tokens, no target token is left in the {name} data", fix)
            continue
        for documents, harm in _shortened_rows(job, split, fix):
            if count := len(first_of_rows(split.cache, documents)):
                first = split.cache.where_is(documents[0])
                yield replace(
                    harm, message=f"{count:,} of {rows:,} {name} rows {harm.message} (first: {first})"
                )


def _shortened_rows(job: Job, split: Split, fix: str) -> Iterator[tuple[np.ndarray, Finding]]:
    """For each cause, the documents that are cut or left out, and a finding that says what became of them."""
    size = job.block_size
    is_long = np.isin(split.unlearned, split.rows[split.document_lengths > size])
    yield split.unlearned[~is_long], note("have no target, and are left out")
    if not job.reading.cuts:
        harm = f"have a document of more than {size:,} tokens, which is left out whole"
        tell = error if split.loses_many(size) else note
        yield split.too_long(size), tell(harm, fix)
        return
    filled = np.union1d(split.unlearned[is_long], split.rows[split.cache.rows["unreached"][split.rows] > 0])
    yield filled, warning(f"have a prompt that fills --block_size {size}, and its answer is left out", fix)
    harm = f"are longer than --block_size {size}, and lose the end of their answer and its stop token"
    yield split.cut, warning(harm, fix)


def _way_to_fit(job: Job, split: Split) -> str:
    """The advice for rows that are longer than --block_size."""
    longest = int(split.document_lengths.max())
    # If tokenizing cut a row short, its true length is not known, except that it is beyond the block size.
    is_known = not split.cache.tally.count(CUT_SHORT)
    needed = max(longest, job.block_size if is_known else job.block_size + 1)
    if job.positions and needed > job.positions:
        fix = f"shorten the rows to the model's {job.positions} positions, or use another model"
        if not job.reading.cuts:
            fix += f"; --block_size {job.positions} cuts them"
        return fix
    if not job.reading.cuts:
        fix = "no more fits in memory: lower --per_device_train_batch_size, or add --gradient_checkpointing"
        if job.config.is_encoder_decoder:
            fix += "; --max_source_length cuts a long source, and keeps its row"
        return fix
    return f"--block_size {longest} fits every row" if is_known else "raise --block_size"


@check("duplicates", each_source=True)
def duplicates(job: Job) -> Iterator[Finding]:
    train = job.train
    rows = first_of_rows(train.cache, train.rows)
    _, first_copies = np.unique(train.cache.rows["alike"][rows], return_index=True)
    repeats = np.delete(rows, first_copies)
    exact = len(rows) - len(np.unique(train.cache.documents["hash"][rows]))
    near = len(repeats) - exact
    if len(repeats):
        share = len(repeats) / len(rows)
        loosely = f", {near:,} of them but for case or white space" if near > 0 else ""
        tell = warning if share >= 0.01 else note
        yield tell(
            f"{len(repeats):,} of {len(rows):,} documents ({share:.1%}) repeat an earlier one{loosely} "
            f"(first: {train.cache.where_is(repeats[0])})",
            "remove the repeats, unless they are meant to weigh more",
        )


@check("eval-leakage", each_source=True)
def eval_leakage(job: Job) -> Iterator[Finding]:
    train = job.train
    held = job.validation
    named = [
        path
        for path in train.cache.files
        if re.match(r"(test|valid|validation|dev)\b", path.name.replace("_", "-"))
    ]
    if 0 < len(named) < len(train.cache.files):
        message = f"{named[0]} is among the training files, though its name says that it is held out"
        yield warning(message, "name the training files alone in --train_file")
    if held is None:
        return
    # A text file that is split between training and validation is on both sides, but is no copy of itself.
    rows = np.setdiff1d(held.rows, train.rows) if job.opts.validation_split_percentage else held.rows
    rows = first_of_rows(held.cache, rows)
    trained = train.cache.rows[first_of_rows(train.cache, train.rows)]
    own = held.cache.rows[rows]
    total = len(first_of_rows(held.cache, held.rows))
    is_leaked = np.isin(own["alike"], trained["alike"], kind="sort")
    is_leaked |= np.isin(
        held.cache.documents["hash"][rows], train.cache.documents["hash"][train.rows], kind="sort"
    )
    # Where a few prompts have many answers each, as in "write a poem", sharing them leaks nothing.
    are_questions = len(np.unique(trained["prompt"])) > len(trained) / 2
    is_asked = np.isin(own["prompt"], trained["prompt"], kind="sort") & (own["prompt"] != 0) & are_questions
    for found, what, warn_from in (
        (rows[is_leaked], "are training documents too", 0),
        (rows[is_asked & ~is_leaked], "have a prompt that is a training prompt too", 0.1),
    ):
        if len(found):
            tell = warning if len(found) >= warn_from * total else note
            yield tell(
                f"{len(found):,} of {total:,} validation documents ({len(found) / total:.1%}) {what} "
                f"(first: {held.cache.where_is(found[0])})",
                "remove them from one side, or the evaluation will flatter the model",
            )

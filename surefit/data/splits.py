"""From the data flags to the training split and the validation split."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from surefit.base.errors import UsageError
from surefit.base.ranks import Ranks
from surefit.data.batches import Spans, Split, all_documents, first_rows, hold_out
from surefit.data.cache import Cache, open_cache
from surefit.data.files import find_data
from surefit.data.templates import Template
from surefit.options import Options


class Splits(NamedTuple):
    train: Split
    validation: Split | None
    caches: list[Cache]


def open_splits(opts: Options, template: Template, block_size: int, ranks: Ranks) -> Splits:
    train_files, validation_files = find_data(opts)
    if not (validation_files or opts.validation_split_percentage):
        _refuse_evaluation(opts)
    opened: list[Splits] = []

    def open_with(opts: Options) -> None:
        opened.append(_open(train_files, validation_files, opts, template, block_size))

    if opts.overwrite_cache:  # once, not once per rank
        ranks.on_first(lambda: open_with(opts))
    if not opened:
        open_with(replace(opts, overwrite_cache=False))
    return opened[0]


def _refuse_evaluation(opts: Options) -> None:
    if flag := opts.evaluation_flag:
        fix = "add --validation_file or --validation_split_percentage"
        raise UsageError(f"--{flag} needs validation data", fix)


def _open(
    train_files: list[Path], validation_files: list[Path], opts: Options, template: Template, block_size: int
) -> Splits:
    def split(cache: Cache, spans: Spans, limit: int | None) -> Split:
        return Split(cache, first_rows(cache, spans, limit), block_size, opts.packing)

    share = opts.validation_split_percentage
    cache = open_cache(train_files, template, opts, None if share else opts.max_train_samples)
    spans, held_out = hold_out(cache, share) if share else (all_documents(cache), None)
    train = split(cache, spans, opts.max_train_samples)
    if held_out:
        return Splits(train, split(cache, held_out, opts.max_eval_samples), [cache])
    if validation_files:
        # Evaluation is by the plain loss, so these rows need no weights.
        other = open_cache(validation_files, template, replace(opts, keep_column=()), opts.max_eval_samples)
        return Splits(train, split(other, all_documents(other), None), [cache, other])
    return Splits(train, None, [cache])

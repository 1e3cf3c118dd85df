"""Look up what a model was trained on, to read rows as its run did and to keep trained rows out of scores."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from surefit.base.errors import Finding, UsageError, UserError
from surefit.data import pairs
from surefit.data.requests import Request
from surefit.data.schema import Columns
from surefit.generation.options import AnswerOptions
from surefit.output import trained_rows
from surefit.output.trained_rows import FIRST_PASSAGES, TrainedRows, hash_of_path
from surefit.record import record_of


def columns_for(opts: AnswerOptions, model_names: Sequence[str]) -> Columns:
    """The columns that the flags name or else, where the file has them, those that a model was trained on."""
    runs = [record.options for record in map(record_of, reversed(model_names)) if record]
    of_pairs = next((run for run in runs if "chosen_column" in run), None)
    # The flags of the latest run that did not train on pairs, or else of the latest that did.
    trained: dict[str, Any] = next((run for run in runs if "chosen_column" not in run), of_pairs or {})
    # A run that learned from rewards may have rows without references, which a user's metric does not need.
    are_own_metrics = bool(opts.metric) and all(".py:" in name for name in opts.metric)
    are_prompts = bool(trained.get("reward_funcs")) and are_own_metrics
    columns = partial(Columns, ignored=tuple(trained.get("ignore_field", ())), are_prompts=are_prompts)
    if opts.text_column:
        return columns(opts.text_column)
    if not (opts.prompt_column or opts.response_column):
        # In a file of pairs, the chosen answer is the reference.
        task = pairs.task_of(of_pairs) if of_pairs and opts.validation_file else None
        if task and trained is of_pairs:
            return columns(task=task, are_optional=True)
        return columns(
            trained.get("text_column"),
            trained.get("prompt_column"),
            trained.get("response_column"),
            task=task,
            are_optional=True,
        )
    prompt = opts.prompt_column or trained.get("prompt_column")
    response = opts.response_column or (opts.validation_file and trained.get("response_column"))
    if not prompt or (opts.validation_file and not (response or are_prompts)):
        lacking = "--response_column" if prompt else "--prompt_column"
        raise UsageError("a row needs a prompt and a reference", f"add {lacking}")
    return columns(None, prompt, response)


def _were_seen(rows: list[Request], trained: TrainedRows) -> np.ndarray:
    """For each row: whether a model was trained on its prompt, or on the row with any of its references."""

    def among(hashes: list[int], known: np.ndarray) -> np.ndarray:
        return np.isin(np.array(hashes, np.uint64), known[known != 0])

    seen = among([row.prompt_hash for row in rows], trained.prompts)
    row_indices = []
    row_hashes = []
    for at, row in enumerate(rows):
        for each in (row, *row.alternatives):
            row_indices.append(at)
            row_hashes.append(each.hash)
    seen[np.array(row_indices)[among(row_hashes, trained.rows)]] = True

    # A text file is known by its path or its first passages, and is left out whole.
    by_file = defaultdict(list)
    for at, row in enumerate(rows):
        if row.is_text and not row.columns:
            by_file[row.path].append(at)
    has_known_path = among(list(map(hash_of_path, by_file)), trained.rows)
    for passages, is_known in zip(by_file.values(), has_known_path, strict=True):
        seen[passages] |= is_known or seen[passages[:FIRST_PASSAGES]].mean() >= 0.5
    return seen


def held_out(
    rows: list[Request],
    model_names: Sequence[str],
    opts: AnswerOptions,
    notes: list[Finding],
    must_be_sure: bool = False,
) -> tuple[list[Request], bool]:
    """Draw the rows to score from those that no model was trained on, and say whether there were any.

    If every row was trained on, they are drawn from all the rows.
    """
    trained = TrainedRows()
    for name in model_names:
        trained |= trained_rows.of_model(name, trust_remote_code=opts.trust_remote_code)
    for reason in trained.unknown:
        message = f"rows that were trained on cannot be left out, since {reason}"
        if must_be_sure:
            raise UserError(message, "if no model has seen these rows, add --rows_are_new", "eval-leakage")
        notes.append(Finding("eval-leakage", "warning", message, "make sure that these rows are new"))

    seen = _were_seen(rows, trained)
    unseen = [row for row, was_seen in zip(rows, seen, strict=True) if not was_seen]
    if unseen and seen.any():
        counted = f"{seen.sum():,} of {len(rows):,} rows"
        message = f"{counted} were trained on, and are left out (first: {rows[seen.argmax()].where})"
        notes.append(Finding("eval-leakage", "note", message))
    rows = unseen or rows
    firsts: dict[int, Request] = {}
    for row in rows:
        firsts.setdefault(row.hash or row.number, row)
    repeats = len(rows) - len(firsts)
    if repeats:  # a copy of a row is no further evidence
        notes.append(Finding("duplicates", "note", f"{repeats:,} rows repeat another, and are left out"))
    rows = list(firsts.values())
    drawn = np.random.default_rng(opts.seed).permutation(len(rows))[: opts.max_eval_samples]
    return [rows[at] for at in sorted(drawn)], bool(unseen)

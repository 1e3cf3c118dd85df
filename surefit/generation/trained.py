"""What a model of ours was trained on, so that rows are read alike and trained ones are not scored."""

import base64
import os
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from surefit.architectures import adapters
from surefit.base.errors import Finding, UsageError, UserError, bad_data
from surefit.base.flags import flags_of
from surefit.base.ranks import ALONE
from surefit.data import pairs, seq2seq
from surefit.data.batches import Split
from surefit.data.continuity import reading_of
from surefit.data.requests import Request
from surefit.data.schema import Columns
from surefit.data.splits import lay_out, open_data
from surefit.data.templates import Template
from surefit.generation.options import AnswerOptions
from surefit.options import Options
from surefit.output.folder import record_of
from surefit.output.identity import data_hash


class RunData(NamedTuple):
    opts: Options
    train: Split
    validation: Split | None


def columns_for(opts: AnswerOptions, model_names: Sequence[str]) -> Columns:
    """Those that the flags name; or else those that a model was trained on, where the file has them."""
    runs = (record["options"] for record in map(record_of, reversed(model_names)) if record)
    then: dict[str, Any] = next(runs, {})
    # The rows of a run that learned from rewards may lack references, which a function does not need.
    are_prompts = bool(then.get("reward_funcs") and opts.metric) and all(
        ".py:" in name for name in opts.metric
    )
    columns = partial(Columns, ignored=tuple(then.get("ignore_field", ())), are_prompts=are_prompts)
    if opts.text_column:
        return columns(opts.text_column)
    if not (opts.prompt_column or opts.response_column):
        if "chosen_column" in then and opts.validation_file:  # a pair's chosen answer is its reference
            return columns(task=pairs.task_of(then), are_optional=True)
        names = (then.get(f"{kind}_column") for kind in ("text", "prompt", "response"))
        return columns(next(names), next(names), next(names), are_optional=True)
    prompt = opts.prompt_column or then.get("prompt_column")
    response = opts.response_column or (opts.validation_file and then.get("response_column"))
    if not prompt or (opts.validation_file and not (response or are_prompts)):
        lacking = "--response_column" if prompt else "--prompt_column"
        raise UsageError("a row needs a prompt and a reference", f"add {lacking}")
    return columns(None, prompt, response)


def data_of(model_name: str, trust_remote_code: bool) -> RunData:
    """As its run had it. run.json says where the files are."""
    model, record = Path(model_name).expanduser(), record_of(model_name)
    folders = (path.parent for path in sorted(model.glob("**/tokenizer_config.json"), reverse=True))
    tokenizer = adapters.load_tokenizer(str(next(folders, model)), trust_remote_code)
    flags = {name: value for name, value in record["options"].items() if name in flags_of(Options)}
    flags = {name: tuple(value) if isinstance(value, list) else value for name, value in flags.items()}
    reading = reading_of(record, Options(**flags))
    opts = replace(Options(**flags), data_rules=reading.rules, overwrite_cache=False)
    with chdir(record["directory"] if os.path.isdir(record.get("directory", "")) else "."):
        is_seq2seq = seq2seq.has_settings(tokenizer)
        template = (
            seq2seq.Seq2SeqTemplate(tokenizer, {})
            if is_seq2seq
            else Template(tokenizer, None, day=reading.day)
        )
        data = open_data(opts, template, reading.block_size, ALONE)
        train, validation, _ = lay_out(data, opts, reading.block_size or 0, reading.cuts)
        for cache in data.caches:
            cache.files = [path.resolve() for path in cache.files]
    if data_hash(train) != record["identity"]["fixed"]["data"]:
        raise bad_data(f"{opts.data_names[0]} has changed since", "")
    return RunData(opts, train, validation)


def _descent(name: str) -> list[str]:
    """A run of ours, the run of ours that it started from, and so on."""
    runs: list[str] = []
    while (record := record_of(name)) and name not in runs:
        runs.append(name)
        parent = record["options"].get("adapter") or record["options"].get("model_name_or_path") or ""
        name = str(Path(record.get("directory", "."), parent).resolve()) if parent else runs[-1]
    return runs


def held_out(
    rows: list[Request], model_names: Sequence[str], opts: AnswerOptions, notes: list[Finding]
) -> tuple[list[Request], bool]:
    """Draw the rows to score from those that no model was trained on, and say whether there were any.

    If every row was trained on, they are drawn from all the rows.
    """
    hashes, prompts, text_files = set[int](), set[int](), set[Path]()
    for name in dict.fromkeys(run for model in model_names for run in _descent(model)):
        if of_a_task := record_of(name).get("trained_prompts"):
            prompts.update(np.frombuffer(base64.b64decode(of_a_task), "<u8").tolist())
            continue
        try:
            for source in data_of(name, opts.trust_remote_code).train.sources:
                hashes.update(source.cache.rows["alike"][source.rows].tolist())
                text_files.update(source.cache.files)
        except UserError as error:
            message = f"rows that {name} was trained on cannot be left out: {error.message}"
            notes.append(Finding("eval-leakage", "warning", message, "put the training data back as it was"))

    def was_seen(row: Request) -> bool:  # the passages of a text file have no hashes
        if not row.hash:
            return Path(row.where.rpartition(",")[0]).resolve() in text_files
        return row.hash in hashes or bool(row.prompt_hash and row.prompt_hash in prompts)

    unseen = [row for row in rows if not was_seen(row)]
    if unseen and len(unseen) < len(rows):
        counted = f"{len(rows) - len(unseen):,} of {len(rows):,} rows"
        message = f"{counted} were trained on, and are left out (first: {next(filter(was_seen, rows)).where})"
        notes.append(Finding("eval-leakage", "note", message))
    rows, firsts = unseen or rows, dict[int, Request]()
    for row in rows:
        firsts.setdefault(row.hash or row.number, row)
    if repeats := len(rows) - len(firsts):  # a copy is no further evidence
        notes.append(Finding("duplicates", "note", f"{repeats:,} rows repeat another, and are left out"))
    rows = list(firsts.values())
    drawn = np.random.default_rng(opts.seed).permutation(len(rows))[: opts.max_eval_samples]
    return [rows[at] for at in sorted(drawn)], bool(unseen)

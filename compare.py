"""Say whether a run helped: score models on the same rows, and judge each against the first.

python compare.py BASE runs/first --validation_file test.jsonl
python compare.py runs/first runs/second other_system.csv --validation_file test.jsonl --metric chrf
python compare.py BASE runs/first --tasks arc_easy

Each is an export, a checkpoint, an adapter, a Hub name, or a file of answers.
"""

import sys
from dataclasses import dataclass
from itertools import takewhile, zip_longest

from surefit import cli
from surefit.base import console, libraries
from surefit.base.commands import how_to_run
from surefit.base.errors import Finding, UsageError, UserError
from surefit.base.flags import flag
from surefit.generation.options import AnswerOptions, read_answer_options, require


@dataclass(frozen=True)
class CompareOptions(AnswerOptions):
    greater_is_better: bool | None = flag(None, "Input", "of the first --metric (default: by its name)")
    answer_column: str | None = flag(None, "Input", "column of answers, in files (default: by its name)")
    tasks: tuple[str, ...] = flag((), "Input", "lm-eval's tasks, to compare on as well", several=True)
    include_path: str | None = flag(None, "Input", "a folder of your own tasks for lm-eval", is_path=True)
    output_dir: str = flag("comparison", "Output", "folder for the page and the answers", is_path=True)
    json: bool = flag(False, "Output", "print one JSON object and nothing else")


def read_options(argv: list[str], about: str | None) -> tuple[list[str], CompareOptions]:
    names = list(takewhile(lambda word: not word.startswith("-"), argv))
    opts = read_answer_options(CompareOptions, argv[len(names) :], "compare.py FIRST OTHER...", about)
    if len(names) < 2:
        example = f"{how_to_run('compare.py')} BASE runs/first --validation_file test.jsonl"
        raise UsageError("name two models or more, before the flags", example)
    require(opts, ("include_path",), "--tasks", opts.tasks)
    if opts.tasks:
        libraries.require("--tasks", "lm_eval")
    return names, opts


if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    cli.set_up()
    with cli.messages():
        contenders, command_line = read_options(sys.argv[1:], __doc__)
        cli.require_libraries("compare.py")

import json
import re
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rich.cells import cell_len, set_cell_size

from surefit import scores
from surefit.architectures import hub
from surefit.comparison import intervals, other_systems, page, tasks
from surefit.comparison.intervals import Measure
from surefit.data.reading import show_notes
from surefit.data.requests import Answer, Request, read_references
from surefit.generation import answer_files, trained
from surefit.generation.journal import Journal
from surefit.generation.speaker import Speaker, open_speaker, with_progress
from surefit.output.folder import record_of

PAGE, JOURNAL = "report.html", "answers.sqlite"


def read_rows(names: list[str], opts: CompareOptions) -> tuple[list[Request], dict[str, list[Answer]]]:
    """The rows that no model was trained on, and each file's answers to them."""
    notes: list[Finding] = []
    encoding = (
        None if opts.validation_file else opts.encoding
    )  # --encoding is for --validation_file, if given
    read = partial(other_systems.read_answers, column=opts.answer_column, encoding=encoding, notes=notes)
    files = {name: read(name) for name in names if other_systems.is_file_of_answers(name)}
    models = [name for name in names if name not in files]
    if files and (opts.tasks or scores.BITS_PER_BYTE in opts.metric):
        needing = "--tasks" if opts.tasks else scores.BITS_PER_BYTE
        raise UsageError(f"{needing} needs models, and {next(iter(files))} is a file of answers", "drop one")
    if opts.validation_file:
        columns = trained.columns_for(opts, models)
        every = read_references(opts.validation_file, columns, opts.encoding, notes, opts.skip_bad_rows)
    elif not models:
        every = other_systems.references_in(files[names[0]], opts.prompt_column, opts.response_column)
    elif opts.tasks and not opts.metric:
        return [], {}
    else:
        raise UsageError("there is nothing to compare the models on", "add --validation_file, or --tasks")
    rows, are_unseen = trained.held_out(every, models, opts, notes)
    if not are_unseen:
        message = f"all {len(every):,} rows were trained on, so a score would only measure recall"
        raise UserError(message, "give rows that were held out", "eval-leakage")
    show_notes(notes)
    return rows, {name: other_systems.paired(name, own, every, rows) for name, own in files.items()}


def open_speakers(names: list[str], opts: CompareOptions) -> dict[str, Speaker]:
    """A model that is not ours gets the last tuned one's system prompt, and its template if it has none."""
    ours = {name: open_speaker(name, opts) for name in names if record_of(name)}
    tuned = next(reversed(ours.values()), None)
    revisions = {}
    for record in map(record_of, ours):  # a base is compared as it was when the run started from it
        hub.pin(record.get("commits", {}))
        revisions[record["options"]["model_name_or_path"]] = record["options"].get("model_revision")
    return {name: ours.get(name) or open_speaker(name, opts, tuned, revisions.get(name)) for name in names}


def answers_of(
    speaker: Speaker, rows: list[Request], journal: Journal, needs_text: bool, needs_bits: bool
) -> list[Answer]:
    """The model is loaded only if the journal lacks something."""
    if needs_text and (left := [row for row in rows if not journal.answer(speaker, row)]):
        console.say(f"{speaker.name} answers {console.counted(len(left), 'row')}", "dim")
        for _ in with_progress(journal.fill(speaker, left), len(left), speaker.name):
            pass
    read = journal.with_bits if needs_bits else journal.answer
    return [read(speaker, row) or Answer() for row in with_progress(rows, len(rows), speaker.name)]


def show(names: list[str], measures: list[Measure]) -> None:
    for each in measures:
        title = each.name + ", lower is better" * each.lower_is_better
        lines = [[title, "score (95 %)", "difference (95 %)", "won", "lost", "verdict"]]
        for name, score in zip(names, each.scores, strict=True):
            lines.append([name, page.with_interval(score, each)])
        for line, gap in zip(lines[2:], each.differences, strict=True):
            line += [page.with_interval(gap, each, signed=True), f"{gap.won:,}", f"{gap.lost:,}", gap.verdict]
        widths = [max(map(cell_len, column)) for column in zip_longest(*lines, fillvalue="")]
        console.say()
        for line in lines:
            padded = (set_cell_size(cell, width) for cell, width in zip(line, widths, strict=False))
            console.say("  ".join(padded).rstrip(), "dim" * (line is lines[0]))
    console.say()
    for name, difference in zip(names[1:], measures[0].differences, strict=True):
        console.say(page.verdict(name, names[0], measures[0], difference), "bold")


def as_json(names: list[str], measures: list[Measure]) -> dict[str, Any]:
    models = [
        {"name": name, "scores": {each.name: each.scores[at]._asdict() for each in measures}}
        for at, name in enumerate(names)
    ]
    differences = [
        {"name": name, "metric": each.name, "rows": each.rows, **each.differences[at]._asdict()}
        for at, name in enumerate(names[1:])
        for each in measures
    ]
    return {"models": models, "differences": differences}


def compare(names: list[str], opts: CompareOptions) -> dict[str, Any]:
    # All that can be refused is refused before any weights load.
    rows, answers = read_rows(names, opts)
    scorers = scores.chosen(opts.metric, rows, opts.labels) if rows else []
    if scorers and opts.greater_is_better is not None:
        scorers[0] = scorers[0]._replace(lower_is_better=not opts.greater_is_better)
    needs_bits = any(scorer.name == scores.BITS_PER_BYTE for scorer in scorers)
    needs_text = len(scorers) > needs_bits
    speakers = open_speakers([name for name in names if name not in answers], opts)
    for speaker in speakers.values():
        for row in rows:
            (speaker.documents if needs_bits else speaker.prompt_ids)(row)
    manager = tasks.find(opts.tasks, opts.include_path) if opts.tasks else None
    folder = Path(opts.output_dir).expanduser()
    journal = Journal(folder / JOURNAL)
    stems = (re.sub(r"\W+", "-", name).strip("-")[-60:] for name in speakers)
    files = {name: folder / f"{names.index(name) + 1}-{next(stems)}.jsonl" for name in speakers}
    for path in (folder / PAGE, *files.values()):
        journal.require_ours(path, "--output_dir")

    # One model at a time.
    on_tasks = {}
    for name, speaker in speakers.items():
        answers[name] = answers_of(speaker, rows, journal, needs_text, needs_bits)
        if needs_text:
            lines = list(map(answer_files.with_answer, rows, answers[name]))
            journal.write(files[name], partial(answer_files.write_rows, lines.copy), "--output_dir")
        if manager:
            on_tasks[name] = tasks.run(speaker, opts.tasks, manager)
        speaker.release()

    # Scores, intervals and verdicts.
    numbers = {each: [each.of_rows(rows, answers[name]) for name in names] for each in scorers}
    for task in on_tasks.get(names[0], ()):
        scorer = scores.Scorer(task, lower_is_better=task.endswith(scores.BITS_PER_BYTE))
        numbers[scorer] = [on_tasks[name][task] for name in names]
    if not numbers:
        raise UserError("these tasks have no score that is a mean over rows", "choose other --tasks")
    measures = [intervals.measure(scorer, np.array(own)) for scorer, own in numbers.items()]
    for name in names if needs_text and not opts.labels else ():
        if cut := sum(not answer.stopped for answer in answers[name]):
            console.say(f"{name}: {cut:,} of {len(rows):,} answers were cut off at the length limit", "dim")
    show(names, measures)
    texts = [answers[name] for name in names] if needs_text else []
    write_page = partial(page.write, names=names, measures=measures, rows=rows, answers=texts)
    journal.write(folder / PAGE, write_page, "--output_dir")
    console.say(f"the page is {folder / PAGE}")
    return as_json(names, measures)


if __name__ == "__main__":
    with cli.messages("try a smaller --batch_size, --torch_dtype bfloat16, or --load_in_4bit"):
        with redirect_stdout(sys.stderr if command_line.json else sys.stdout):
            result = compare(contenders, command_line)
        if command_line.json:
            print(json.dumps(result))

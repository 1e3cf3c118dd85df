"""Say whether a run helped: score models on the same rows, and judge each against the first.

python compare.py BASE runs/first --validation_file test.jsonl
python compare.py runs/first runs/second other_system.csv --validation_file test.jsonl --metric chrf
python compare.py BASE runs/first --tasks arc_easy

Each model is an export, a checkpoint, an adapter, a Hub name, or a file of answers.
"""

import sys
from dataclasses import dataclass
from itertools import takewhile

from surefit import cli
from surefit.base import console, libraries, storage
from surefit.base.commands import how_to_run
from surefit.base.errors import Finding, UsageError, UserError
from surefit.base.flags import flag
from surefit.generation.options import AnswerOptions, make_answer_options, read_answer_options, require


@dataclass(frozen=True)
class CompareOptions(AnswerOptions):
    greater_is_better: bool | None = flag(None, "Input", "of the first --metric (default: by its name)")
    answer_column: str | None = flag(None, "Input", "column of answers, in files (default: by its name)")
    pair_by: str | None = flag(
        None, "Input", "a column that files share with the data, or `order` (default: ids and prompts)"
    )
    rows_are_new: bool = flag(False, "Input", "vouch for the rows, where a run's own cannot be found")
    tasks: tuple[str, ...] = flag((), "Input", "lm-eval's tasks, to compare on as well", several=True)
    include_path: str | None = flag(None, "Input", "a folder of your own tasks for lm-eval", is_path=True)
    output_dir: str = flag("comparison", "Output", "folder for the page and the answers", is_path=True)
    json: bool = flag(False, "Output", "print one JSON object and nothing else")


def read_options(argv: list[str], about: str | None) -> tuple[list[str], CompareOptions]:
    names = list(takewhile(lambda word: not word.startswith("-"), argv))
    opts = read_answer_options(CompareOptions, argv[len(names) :], "compare.py FIRST OTHER...", about)
    check(names, opts)
    return names, opts


def check(names: list[str], opts: CompareOptions) -> None:
    if len(names) < 2:
        example = f"{how_to_run('compare.py')} BASE runs/first --validation_file test.jsonl"
        raise UsageError("name two models or more, before the flags", example)
    require(opts, ("include_path",), "--tasks", opts.tasks)
    if opts.tasks:
        libraries.require("--tasks", "lm_eval")


if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    cli.set_up()
    with cli.messages():
        contenders, command_line = read_options(sys.argv[1:], __doc__)
        cli.require_libraries("compare.py", "matplotlib")

import json
import re
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from surefit import from_python, scores
from surefit.architectures import hub
from surefit.comparison import answer_tables, intervals, page, pairing, tasks, wording
from surefit.comparison.intervals import Lead, Measure
from surefit.data.reading import show_notes
from surefit.data.requests import Answer, Request, read_references
from surefit.generation import answer_files, trained
from surefit.generation.journal import Journal
from surefit.generation.speaker import Speaker, open_speaker, use_one_precision, with_progress
from surefit.record import record_of

PAGE, JOURNAL = "report.html", "answers.sqlite"


def read_rows(names: list[str], opts: CompareOptions) -> tuple[list[Request], dict[str, list[Answer]]]:
    """The rows that no model was trained on, and each file's answers to them."""
    notes: list[Finding] = []
    files = list(filter(answer_tables.is_file_of_answers, names))
    models = [name for name in names if name not in files]
    if files and (opts.tasks or scores.BITS_PER_BYTE in opts.metric):
        needing = "--tasks" if opts.tasks else scores.BITS_PER_BYTE
        raise UsageError(f"{needing} needs models, and {files[0]} is a file of answers", "drop one")
    require(opts, ("answer_column", "pair_by"), "a file of answers", files)
    encoding = None if opts.validation_file else opts.encoding  # the flag is for --validation_file, if given
    read = partial(answer_tables.read_table, column=opts.answer_column, encoding=encoding, notes=notes)
    tables = {}
    if opts.validation_file:
        columns = trained.columns_for(opts, models)
        skips = opts.skip_bad_rows
        every = read_references(opts.validation_file, columns, opts.encoding, notes, skips, opts.output_dir)
    elif not models:
        tables[files[0]] = read(files[0], data_rows=None)
        named = opts.prompt_column, opts.response_column, opts.answer_column, opts.pair_by
        every = answer_tables.references_in(tables[files[0]], *named)
    elif opts.tasks and not opts.metric:
        return [], {}
    else:
        raise UsageError("there is nothing to compare the models on", "add --validation_file, or --tasks")
    tables |= {name: read(name, data_rows=len(every)) for name in files if name not in tables}
    answer_tables.require_column(tables.values(), "--answer_column", opts.answer_column)
    if opts.pair_by != answer_tables.IN_ORDER:
        answer_tables.require_column(tables.values(), "--pair_by", opts.pair_by)
    rows, are_unseen = trained.held_out(every, models, opts, notes, must_be_sure=not opts.rows_are_new)
    if not are_unseen:
        message = f"all {len(every):,} rows were trained on, so a score would only measure recall"
        raise UserError(message, "give rows that were held out", "eval-leakage")
    show_notes(notes)
    if not files:
        return rows, {}
    data = pairing.Data.of(every, None if opts.validation_file else files[0], opts.pair_by)
    pair = partial(pairing.answers_to, rows, data, column=opts.answer_column, pair_by=opts.pair_by)
    return rows, {name: pair(table) for name, table in tables.items()}


def open_speakers(names: list[str], opts: CompareOptions) -> dict[str, Speaker]:
    """Other models get the system prompt of the last surefit model, and its template if they have none."""
    ours = {name: open_speaker(name, opts) for name in names if record_of(name)}
    last = next(reversed(ours.values()), None)
    runs = [record.options for record in map(record_of, ours) if record]
    revisions = {run["model_name_or_path"]: run.get("model_revision") for run in runs}
    speakers = {name: ours.get(name) or open_speaker(name, opts, last, revisions.get(name)) for name in names}
    use_one_precision(list(speakers.values()))
    if speakers:
        console.say(f"the models run in {speakers[names[0]].dtype}; --torch_dtype sets another type", "dim")
    return speakers


def answers_of(
    speaker: Speaker, rows: list[Request], journal: Journal, needs_text: bool, needs_bits: bool
) -> list[Answer]:
    """The model is loaded only if the journal lacks something."""
    if needs_text and (left := [row for row in rows if not journal.answer(speaker, row)]):
        console.say(f"{speaker.name} answers {console.counted(len(left), 'row')}", "dim")
        list(with_progress(journal.fill(speaker, left), len(left), speaker.name))
    if not needs_bits:
        return [journal.answer(speaker, row) or Answer() for row in rows]
    list(with_progress(journal.fill_bits(speaker, rows), len(rows), speaker.name))
    return [journal.with_bits(speaker, row) for row in rows]


def as_json(names: list[str], measures: list[Measure], lead: Lead | None) -> dict[str, Any]:
    models = [
        {"name": name, "scores": {each.name: each.scores[at]._asdict() for each in measures}}
        for at, name in enumerate(names)
    ]
    differences = [
        {"name": name, "metric": each.name, "rows": each.rows, **each.differences[at]._asdict()}
        for at, name in enumerate(names[1:])
        for each in measures
    ]
    result: dict[str, Any] = {"models": models, "differences": differences}
    if lead:
        which = {"name": names[lead.best], "next": names[lead.second], "metric": lead.measure.name}
        result["best"] = which | lead.measure.differences[0]._asdict()
    return result


def compare(names: list[str], opts: CompareOptions) -> dict[str, Any]:
    """The entry point for Python, which reads and checks `opts` as it would the same flags."""
    names = [str(name) for name in names]
    notes: list[str] = []
    given = from_python.given_flags(opts, (), storage.cache_home(), notes)
    opts = make_answer_options(type(opts), given, notes)
    check(names, opts)
    return main(names, opts)


def main(names: list[str], opts: CompareOptions) -> dict[str, Any]:
    # A base is compared as it was when the run started from it.
    records = filter(None, map(record_of, names))
    hub.pin({model: commit for record in records for model, commit in record.commits.items()})

    # All that can be refused is refused before any weights load.
    rows, answers = read_rows(names, opts)
    scorers = scores.chosen(opts.metric, rows, opts.labels) if rows else []
    if scorers and opts.greater_is_better is not None:
        scorers[0] = scorers[0]._replace(lower_is_better=not opts.greater_is_better)
    needs_bits = any(scorer.name == scores.BITS_PER_BYTE for scorer in scorers)
    needs_text = len(scorers) > (1 if needs_bits else 0)
    speakers = open_speakers([name for name in names if name not in answers], opts)
    for speaker in speakers.values():
        tokenize = speaker.documents if needs_bits else speaker.prompt_ids
        for row in rows:
            tokenize(row)  # raises an error for a row that this model cannot take
    manager = tasks.find(opts.tasks, opts.include_path) if opts.tasks else None
    folder = Path(opts.output_dir).expanduser()
    journal = Journal(folder / JOURNAL)
    stems = (re.sub(r"\W+", "-", name).strip("-")[-60:] for name in speakers)
    files = {name: folder / f"{names.index(name) + 1}-{next(stems)}.jsonl" for name in speakers}
    for path in (folder / PAGE, *files.values()):
        journal.require_ours(path, "--output_dir")

    # Only one model is in memory at a time.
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
    fields = sum(bool(scorer.field) for scorer in numbers)  # JSON fields share one risk of a wrong verdict
    measures = [
        intervals.measure(scorer, np.array(own), shared_by=fields if scorer.field else 1)
        for scorer, own in numbers.items()
    ]
    deciding = next(iter(numbers))
    lead = intervals.lead(deciding, np.array(numbers[deciding]), measures[0]) if len(names) > 2 else None
    if rows and (unscored := len(rows) - measures[0].rows):
        console.say(f"{deciding.name} cannot score {unscored:,} of {len(rows):,} rows, which are left out")
    if needs_text and not opts.labels:
        for name in names:
            if cut := sum(not answer.stopped for answer in answers[name]):
                message = f"{name}: {cut:,} of {len(rows):,} answers were cut off at the length limit"
                console.say(message, "dim")
    wording.show(names, measures, lead)
    texts = [answers[name] for name in names] if needs_text else []
    write_page = partial(page.write, names=names, measures=measures, lead=lead, rows=rows, answers=texts)
    journal.write(folder / PAGE, write_page, "--output_dir")
    console.say(f"the page is {folder / PAGE}")

    # Delete an earlier comparison's answers, which would pass for this one's.
    in_use = {Path(name).resolve() for name in (*names, *(files.values() if needs_text else ()))}
    for path in folder.glob("[0-9]*-*.jsonl"):
        if path.resolve() not in in_use and journal.has_written(path):
            path.unlink()
    return as_json(names, measures, lead)


if __name__ == "__main__":
    with cli.messages("try a smaller --batch_size, --torch_dtype bfloat16, or --load_in_4bit"):
        with redirect_stdout(sys.stderr if command_line.json else sys.stdout):
            result = main(contenders, command_line)
        if command_line.json:
            print(json.dumps(result))

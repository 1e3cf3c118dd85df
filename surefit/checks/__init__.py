"""Run the checks that a training run must pass before it starts.

To add a check, write a function with `@check(ID)` in one of the modules that `GENERAL` lists.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from importlib import import_module
from typing import Any

from surefit.base.errors import Finding, UsageError
from surefit.checks import data, findings, hardware, model, probe, rows, settings, tokenizer
from surefit.checks.findings import Check, Report, checks_in
from surefit.job import Job

GENERAL = checks_in(data, rows, tokenizer, model, settings, hardware, probe)
# Every script accepts the ids of the other scripts' checks, so that one set of flags serves for all.
_OF_OTHER_SCRIPTS = ("deepspeed-config", "rehearsal", "pairs", "rewards", "teacher")
IDS = tuple(dict.fromkeys([*(check.id for check in GENERAL), *_OF_OTHER_SCRIPTS]))
# These errors become warnings for a run that was allowed to start despite them, so that it can resume.
_OF_THE_ROWS = ("answers", "labels", "unread-fields", "never-stops", "prompt-mismatch", "markup", "encoding")
# Ignoring these errors would destroy another run, or leave nothing that can run.
NOT_IGNORABLE = ("output-dir", "truncation", "parallel-layout", "quantized-model", "setup")


def _of_the_task(job: Job) -> list[Check]:
    return checks_in(import_module(type(job.task_rules).__module__))


def _checks_of(job: Job, after_loading: bool) -> dict[str, Check]:
    return {each.id: each for each in GENERAL + _of_the_task(job) if each.after_loading == after_loading}


def require_known_ids(job: Job) -> None:
    known = dict.fromkeys([*IDS, *(check.id for check in _of_the_task(job))])
    for name in job.opts.ignore_check:
        if name not in known:
            raise UsageError(f"--ignore_check {name}: no such check", f"one of {', '.join(known)}")


def probes_for(job: Job) -> list[str]:
    """The ids of the checks that need this job's loaded model, to list as skipped if it is not loaded."""
    applies = {
        "fp16-overflow": job.opts.fp16,
        "precision-loss": job.opts.arithmetic != "float32",
        "architecture": False,  # a check with this id has already run, before loading
    }
    return [name for name in _checks_of(job, after_loading=True) if applies.get(name, True)]


def before_loading(job: Job, only: Collection[str] = (), without: Collection[str] = ()) -> Report:
    every = _checks_of(job, after_loading=False)
    return run((every[name] for name in only or every if name not in without), job, job)


def after_loading(loaded: probe.Probe) -> Report:
    return run(_checks_of(loaded.job, after_loading=True).values(), loaded, loaded.job)


def run(checks: Iterable[Check], subject: Any, job: Job) -> Report:
    """Run the checks, add the notes from reading the data, and lower the errors that the job ignores."""
    report = Report()
    for check in checks:
        subjects = job.by_source() if check.each_source else [subject]
        found = findings.run(check.id, check, *subjects)
        notes = [note for note in job.notes if note.id == check.id]
        report.add(Report([_as_asked(finding, job) for finding in notes + found.findings], found.skipped))
    return report


def _as_asked(finding: Finding, job: Job) -> Finding:
    if finding.id in _OF_THE_ROWS and finding.severity == "error" and not job.opts.data_rules.refuses_flaws:
        return replace(finding, severity="warning")
    if (
        finding.id in job.opts.ignore_check
        and finding.id not in NOT_IGNORABLE
        and finding.severity == "error"
    ):
        return replace(
            finding, severity="warning", message=f"{finding.message} (an error, ignored on request)"
        )
    if finding.id in job.opts.ignore_check and finding.id == "unread-fields":
        return replace(finding, severity="note", fix="")
    return finding

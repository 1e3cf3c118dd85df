"""The checks. To add one, write a function that yields findings and list it here under its id."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from surefit.base import console
from surefit.base.errors import Finding, Skip, UserError
from surefit.checks import data, hardware, model, probe, rehearsal, rows, settings, tokenizer
from surefit.checks.findings import with_id
from surefit.job import Job

Check = Callable[[Any], Iterable[Finding]]

_OF_EACH_SOURCE: dict[str, Check] = {  # in a mix, these judge each source alone
    "stale-cache": data.stale_cache,
    "bad-data": data.bad_data,
    "encoding": data.encoding,
    "unread-fields": rows.unread_fields,
    "labels": rows.labels,
    "never-stops": rows.never_stops,
    "prompt-mismatch": rows.prompt_mismatch,
    "answers": rows.answers,
    "markup": rows.markup,
    "truncation": data.truncation,
    "duplicates": data.duplicates,
    "eval-leakage": data.eval_leakage,
    "vocab-mismatch": tokenizer.vocab_mismatch,
    "special-tokens": tokenizer.special_tokens,
    "round-trip": tokenizer.round_trip,
    "unknown-tokens": tokenizer.unknown_tokens,
    "tokenizer-fit": tokenizer.tokenizer_fit,
}
BEFORE_LOADING: dict[str, Check] = {  # each takes the Job
    "flags": settings.flags,
    **_OF_EACH_SOURCE,
    "tokenizer-mismatch": model.other_vocabulary,
    "architecture": model.architecture,
    "quantized-model": model.quantized_model,
    "missing-weights": model.missing_weights,
    "untrained-tokens": model.untrained_tokens,
    "context-length": settings.context_length,
    "schedule": settings.schedule,
    "new-tokens": settings.new_tokens,
    "fp16-grad-scaler": settings.fp16_grad_scaler,
    "output-dir": settings.output_dir,
    "hub": settings.hub,
    "parallel-layout": hardware.layout,
    "precision-unsupported": hardware.precision_unsupported,
    "device": hardware.device,
    "memory": hardware.memory,
    "host-memory": hardware.host_memory,
    "disk-space": hardware.disk_space,
}
AFTER_LOADING: dict[str, Check] = {  # each takes a Probe of the loaded model
    "architecture": probe.leak_between_documents,
    "fp16-overflow": probe.fp16_overflow,
    "precision-loss": probe.precision_loss,
    "tokenizer-mismatch": probe.tokenizer_mismatch,
}
# A run that was allowed to start despite these errors may resume.
_OF_THE_ROWS = ("answers", "labels", "unread-fields", "never-stops", "prompt-mismatch", "markup", "encoding")
# Ignoring these errors would destroy another run, or leave nothing that can run.
BINDING = ("output-dir", "truncation", "parallel-layout", "quantized-model", "setup")


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    skipped: list[dict[str, str]] = field(default_factory=list)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def add(self, other: "Report") -> None:
        order = ("error", "warning", "note")
        findings = dict.fromkeys(self.findings + other.findings)
        self.findings = sorted(findings, key=lambda finding: order.index(finding.severity))
        self.skipped += [skip for skip in other.skipped if skip not in self.skipped]

    def show_skipped(self) -> None:
        for reason in dict.fromkeys(skip["reason"] for skip in self.skipped):
            names = sorted(skip["id"] for skip in self.skipped if skip["reason"] == reason)
            console.say(f"skipped [{', '.join(names)}]: {reason}", "dim")


def skipped(names: Iterable[str], reason: str) -> Report:
    return Report(skipped=[{"id": name, "reason": reason} for name in names])


def probes_for(job: Job) -> list[str]:
    applies = {"fp16-overflow": job.opts.fp16, "precision-loss": job.opts.arithmetic != "float32"}
    applies["architecture"] = False  # it has run before the loading too
    return [name for name in AFTER_LOADING | job.task_rules.after_loading if applies.get(name, True)]


def before_loading(job: Job, only: Collection[str] = (), without: Collection[str] = ()) -> Report:
    every = BEFORE_LOADING | job.task_rules.before_loading
    return _run({name: every[name] for name in only or every if name not in without}, job, job)


def after_loading(loaded: probe.Probe) -> Report:
    return _run(AFTER_LOADING | loaded.job.task_rules.after_loading, loaded, loaded.job)


def rehearse(job: Job) -> Report:
    return _run({"rehearsal": rehearsal.rehearse}, job, job)


def _run(checks: dict[str, Check], subject: Any, job: Job) -> Report:
    report = Report()
    for name, check in checks.items():
        findings = [note for note in job.notes if note.id == name]  # made while the data was read
        try:
            for each in job.by_source() if name in _OF_EACH_SOURCE else [subject]:
                findings.extend(check(each))
        except Skip as reason:
            report.add(skipped([name], str(reason)))
        except UserError as error:
            findings.append(error.finding())
        report.add(Report([_as_asked(finding, job) for finding in with_id(name, findings)]))
    return report


def _as_asked(finding: Finding, job: Job) -> Finding:
    if finding.id in _OF_THE_ROWS and finding.severity == "error" and not job.opts.data_rules.refuses_flaws:
        return replace(finding, severity="warning")
    if finding.id in job.opts.ignore_check and finding.id not in BINDING and finding.severity == "error":
        return replace(
            finding, severity="warning", message=f"{finding.message} (an error, ignored on request)"
        )
    if finding.id in job.opts.ignore_check and finding.id == "unread-fields":
        return replace(finding, severity="note", fix="")
    return finding

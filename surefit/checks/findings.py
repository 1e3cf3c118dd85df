"""How a check is declared and run, the findings that it yields, and the report that collects them."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from types import ModuleType
from typing import Any

from surefit.base import console
from surefit.base.errors import Failed, Finding, Skip, UserError, first_line

Function = Callable[[Any], Iterable[Finding]]


@dataclass(frozen=True)
class Check:
    id: str
    function: Function
    each_source: bool = False  # whether it judges each source of a mix alone
    after_loading: bool = False  # whether it takes a Probe of the loaded model, in place of the Job

    def __call__(self, subject: Any) -> Iterable[Finding]:
        return self.function(subject)


def check(name: str, each_source: bool = False, after_loading: bool = False) -> Callable[[Function], Check]:
    """Declare a function that yields findings as a check. Put this above any other decorator.

    `name` is its id in reports and for --ignore_check.
    """
    return lambda function: Check(name, function, each_source, after_loading)


def checks_in(*modules: ModuleType) -> list[Check]:
    """The checks of these modules, in the order in which they are written."""
    values = (value for module in modules for value in vars(module).values())
    return [value for value in values if isinstance(value, Check)]


def error(message: str, fix: str) -> Finding:
    return Finding("", "error", message, fix)


def warning(message: str, fix: str) -> Finding:
    return Finding("", "warning", message, fix)


def note(message: str, fix: str = "") -> Finding:
    return Finding("", "note", message, fix)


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

    def as_json(self) -> dict[str, Any]:
        return {"findings": [asdict(finding) for finding in self.findings], "skipped": self.skipped}

    def count(self, severity: str) -> int:
        return sum(finding.severity == severity for finding in self.findings)

    def counts(self) -> str:
        return ", ".join(console.counted(self.count(name), name) for name in ("error", "warning"))

    def show_skipped(self) -> None:
        for reason in dict.fromkeys(skip["reason"] for skip in self.skipped):
            names = sorted(skip["id"] for skip in self.skipped if skip["reason"] == reason)
            console.say(f"skipped [{', '.join(names)}]: {reason}", "dim")


def skipped(names: Iterable[str], reason: str) -> Report:
    return Report(skipped=[{"id": name, "reason": reason} for name in names])


def run(name: str, function: Function, *subjects: Any) -> Report:
    """Report what a check finds in the subjects. A check that cannot run is listed as skipped."""
    report = Report()
    findings: list[Finding] = []
    try:
        for subject in subjects:
            findings.extend(function(subject))
    except Skip as reason:
        report = skipped([name], str(reason))
    except UserError as mistake:
        findings.append(mistake.finding())
    except Failed as failure:
        findings.append(error(first_line(failure), ""))
    # A finding that already has an id, as a layout's findings do, keeps that id.
    report.findings = [replace(finding, id=finding.id or name) for finding in findings]
    return report

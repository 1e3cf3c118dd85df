"""Run the self-test's cases, whatever becomes of each, and show a line for each as it ends."""

import tempfile
import time
from collections import Counter
from pathlib import Path

from rich.text import Text
from transformers.utils.logging import disable_progress_bar

from surefit.base import cluster, console
from surefit.base.errors import Failed, Skip, first_line
from surefit.checks import diagnosis
from surefit.checks.diagnosis import Diagnosis
from surefit.layouts import Layout
from surefit.selftest.bench import Bench
from surefit.selftest.cases import Case, cases

_COLOURS = {"passed": "green", "failed": "bold red", "skipped": "dim"}


def self_test(paths: dict[Layout, Path], ranks: int | None) -> Diagnosis:
    cluster.check_ranks(ranks or 1)
    started, result = time.monotonic(), diagnosis.of_machine()
    for name, text in result.machine.items():
        if not name.startswith(("train_", "try")):  # what the cases find out for themselves
            console.say(f"{name:<20}{text}")
    console.show_findings(result.report.findings)
    console.say("\nEach run trains a tiny model, and is held to plain transformers on the CPU.")
    disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="surefit-self-test-") as folder:
        bench = Bench(Path(folder), paths, ranks)
        listed = list(cases(bench))
        width = max(len(name) for name, _ in listed) + 2
        for case in listed:
            test = _attempt(case, bench)
            result.tests.append(test)
            status = Text(f"{test['status']:<9}", _COLOURS[test["status"]])
            console.out.print(
                Text.assemble(status, console.visible(f"{test['name']:<{width}}{test['detail']}"))
            )
    counts = Counter(test["status"] for test in result.tests)
    summary = ", ".join(f"{counts[status]} {status}" for status in _COLOURS)
    console.say(f"{summary} in {time.monotonic() - started:.0f} s", "bold")
    return result


def _attempt(case: Case, bench: Bench) -> dict[str, str]:
    name, show = case
    try:
        status, detail = "passed", show(bench)
    except Skip as reason:
        status, detail = "skipped", str(reason)
    except Failed as failure:
        status, detail = "failed", first_line(failure)
    except Exception as error:  # such as a script that exits with 0 and leaves no model
        status, detail = "failed", f"{type(error).__name__}: {first_line(error)}"
    return {"name": name, "status": status, "detail": detail}

"""Measure surefit on this machine's GPU, and write gpu-report.md.

    python benchmarks/gpu_report.py

It needs no network, data or optional library. The models are random Llamas, cut to fit the card. Each part
runs in a process of its own with a time limit, so one that fails or hangs costs no other. The report is
written again after each part.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))  # for a clone that is not installed

from surefit.base import machine  # noqa: E402
from surefit.base.console import gib  # noqa: E402
from surefit.base.errors import Failed  # noqa: E402
from surefit.diagnosis import processes  # noqa: E402

Result = dict[str, Any]
MARK = "result: "  # before each line of JSON that a part prints
SHORTEST = 0.03  # of the time; with less left, a part would only import its libraries
NO_TIME = "there was no time left for it; --minutes gives more"


def one_card() -> dict[str, str]:
    """With several in sight, Trainer would spread its batch over them all."""
    return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]}


class Outcome(NamedTuple):
    results: list[Result]
    failure: str = ""


def results_in(output: str) -> list[Result]:
    lines = (line for line in output.splitlines() if line.startswith(MARK) and line.endswith("}"))
    return [json.loads(line.removeprefix(MARK)) for line in lines]


class Report:
    def __init__(self, path: Path, folder: Path, minutes: float) -> None:
        self.path, self.folder, self.started = path, folder, time.monotonic()
        self.seconds = 60 * minutes - 10  # the rest is for this process itself
        self.sections: dict[str, list[str]] = {}
        self.has_failed = False

    def add(self, section: str, *lines: str) -> None:
        self.sections.setdefault(section, []).extend(lines)
        print(*lines, sep="\n", flush=True)
        parts = [f"## {name}\n\n" + "\n".join(own) for name, own in self.sections.items()]
        ending = f"Written after {time.monotonic() - self.started:.0f} s."
        self.path.write_text("\n\n".join(["# surefit on a GPU", *parts, ending]) + "\n", "utf-8")

    def add_row(self, section: str, *cells: str) -> None:
        """A section's first row is its table's header."""
        row = "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"
        rule = [] if section in self.sections else ["|---" * len(cells) + "|"]
        self.add(section, row, *rule)

    def new_folder(self) -> str:
        return tempfile.mkdtemp(dir=self.folder)

    def run(self, share: float, *commands: list[str], env: dict[str, str] | None = None) -> Outcome:
        """Run these side by side, for at most this share of the whole time."""
        left = self.started + self.seconds - time.monotonic()
        if left < SHORTEST * self.seconds:
            return Outcome([], NO_TIME)
        deadline, failure = time.monotonic() + min(left, share * self.seconds), ""
        with ExitStack() as cleanup:
            started = [
                cleanup.enter_context(processes.start([str(HERE / script), *arguments], self.folder, env))
                for script, *arguments in commands
            ]
            while time.monotonic() < deadline and any(each.process.poll() is None for each in started):
                time.sleep(0.1)
            for each in started:
                if each.process.poll() is None:
                    failure = failure or NO_TIME
                    continue
                try:
                    processes.finish(each)
                except Failed as error:
                    failure, self.has_failed = f"failed: {error}", True
        return Outcome([result for each in started for result in results_in(each.output())], failure)


def self_test(report: Report, share: float, done: list[str]) -> tuple[set[str], str]:
    """Run the lines that are not `done`, and add them to it. Return those that are left, and why.

    Most of a line's time goes to imports, so several run at once.
    """
    workers = max(1, min(6, (os.cpu_count() or 1) // 2, int(machine.host_memory() >> 33)))
    commands = [
        ["gpu_parts.py", "self_test", report.new_folder(), str(worker), str(workers), *done]
        for worker in range(workers)
    ]
    # One thread each, since every worker would otherwise start one for each core.
    results, failure = report.run(share, *commands, env={"OMP_NUM_THREADS": "1"})
    for test in (result for result in results if "status" in result):
        report.add_row("The self-test", test["name"], test["status"], test["detail"])
        report.has_failed |= test["status"] == "failed"
        done.append(test["name"])
    return {name for result in results for name in result.get("names", ())} - set(done), failure


def train(report: Report, run: Result, library: str, compiles: bool) -> None:
    """Ours, or each sensible setting of Trainer. Under the compiler, there is time only for its best one."""
    flags = [*run["flags"], "--output_dir", report.new_folder(), f"--torch_compile={compiles}"]
    names = ["surefit"]
    if library == "Trainer":
        sizes = [size for size in (8, 16, 32) if size <= run["rows"]]
        names = [f"trainer/{size}{switch}" for size in sizes for switch in ("", "+joined")]
        names.append("trainer/8+checkpointing")
        if compiles and "best" in run:
            names = [run["best"]["name"]]
    command = ["contender.py", "single", "1", ",".join(names), *flags]
    results, failure = report.run(0.22 if compiles else 0.17, command, env=one_card())
    label = f"{run['name']}, compiled" if compiles else run["name"]
    if not (measured := [result for result in results if "rate" in result]):
        report.add_row("Training", label, library, failure or "out of memory", *[""] * 5)
        return
    best = max(measured, key=lambda result: result["rate"])
    if library == "Trainer" and not compiles:
        run["best"] = best
    report.add_row(
        "Training",
        label,
        best["name"],
        f"{best['rate']:,.0f}",
        f"{best['rate'] / run['best']['rate']:.2f}" if "best" in run else "",
        f"{best['mfu']:.0%}" if "mfu" in best else "unknown card",
        gib(best["peak"]),
        gib(best["estimate"]) if "estimate" in best else "",
        f"{best['log'][-1]['loss']:.3f}",
    )
    if untried := names[len(results) :]:
        report.add_row("Training", label, ", ".join(untried), failure, *[""] * 5)


def sample(report: Report, run: Result, compiles: bool) -> None:
    command = ["gpu_parts.py", "sampling", report.new_folder(), *run["flags"], f"--torch_compile={compiles}"]
    results, failure = report.run(0.15 if compiles else 0.1, command)
    label = f"{run['name']}, compiled" if compiles else run["name"]
    for result in results:
        if result["name"] == "generate":
            run["generate"] = result["rate"]
        ratio = f"{result['rate'] / run['generate']:.2f}" if "generate" in run else ""
        report.add_row("Sampling", label, result["name"], f"{result['rate']:,.0f}", ratio)
    if failure:
        report.add_row("Sampling", label, "", failure, "")


def measure(report: Report) -> None:
    """What matters most comes first, since a slow machine may not get to the end."""
    results, failure = report.run(0.15, ["gpu_parts.py", "shapes", report.new_folder()])
    runs = [result for result in results if "flags" in result]
    for result in results:
        about = result.get("machine") or {result["name"]: result["about"]}
        report.add("The machine", *(f"- {name}: {text}" for name, text in about.items()))
    if failure:
        report.add("The machine", f"- {failure}")
    if "no CUDA card" in failure:
        return
    done: list[str] = []
    report.add_row("The self-test", "Line", "Status", "Detail")
    left, failure = self_test(report, 0.25, done)
    if runs:
        speeds(report, runs)
    if failure:
        _, failure = self_test(report, 1, done)
    if failure:
        report.add_row("The self-test", ", ".join(sorted(left - set(done))), "not run", failure)


def speeds(report: Report, runs: list[Result]) -> None:
    header = "Tokens/s", "Against the best uncompiled Trainer", "MFU", "Peak", "The planner's", "Last loss"
    report.add_row("Training", "Run", "Contender", *header)
    for run in runs:
        train(report, run, "Trainer", compiles=False)
        train(report, run, "surefit", compiles=False)
    report.add_row("Sampling", "Run", "Contender", "New tokens/s, 8 samples of 8 prompts", "Against generate")
    sample(report, runs[0], compiles=False)
    for run in runs:
        train(report, run, "surefit", compiles=True)
    sample(report, runs[0], compiles=True)
    for run in runs:
        train(report, run, "Trainer", compiles=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minutes", type=float, default=8, help="the most that it takes")
    parser.add_argument("--output_file", type=Path, default=Path("gpu-report.md"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="surefit-gpu-report-") as folder:
        report = Report(args.output_file, Path(folder), args.minutes)
        report.add("The machine", f"- time limit: {args.minutes:g} minutes")
        measure(report)
    print(f"the report is {args.output_file}")
    sys.exit(report.has_failed)


if __name__ == "__main__":
    main()

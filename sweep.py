"""Find the best learning rate for a training command, by real runs.

    python sweep.py train_single.py --model_name_or_path EleutherAI/pythia-70m \\
        --train_file examples/lighthouse.jsonl --output_dir runs/swept

A ladder of learning rates trains for the first quarter of the run, and is extended while the best one is at
either end. The two best resume from their checkpoints, and the winner ends in --output_dir as an ordinary
run. They are judged by --metric, or else by held-out loss. The same command resumes a stopped sweep.
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import redirect_stdout
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import Any, NamedTuple

from surefit import cli, pasted
from surefit.base import cluster, commands, console, launch, signals, storage
from surefit.base.errors import UsageError, UserError
from surefit.base.flags import as_arguments, flag, read_flags
from surefit.data.files import find_data
from surefit.options import Options

EARLY = 0.25  # the share of the run after which poor learning rates are dropped
LOWEST, HIGHEST = 1e-8, 0.1  # the ladder is not extended beyond these learning rates
HELD_OUT = {"validation_split_percentage": 10, "max_eval_samples": 1000}  # if no rows are held out
ELSEWHERE = "choose another --output_dir, or pass --overwrite_output_dir to delete it"


@dataclass(frozen=True)
class Flags(Options):
    learning_rates: tuple[float, ...] = flag(
        (),
        "Sweep",
        "try these (default: a ladder around --learning_rate)",
        several=True,
        low=1e-12,
        high=0.99,
    )
    json: bool = flag(False, "Sweep", "print one JSON object; all else goes to the error stream")


class Request(NamedTuple):
    opts: Options  # of the training command
    rates: list[float]  # the learning rates that the user has named, if any
    as_json: bool


def read_request(argv: list[str]) -> Request:
    command = pasted.read(argv, {"json": 0})
    own = command.declared_options
    flags = Flags if own is Options else make_dataclass("Flags", [], bases=(own, Flags), frozen=True)
    given = read_flags(flags, command.flags, "sweep.py SCRIPT", __doc__ or "")
    rates = sorted(set(given.pop("learning_rates", ())))
    as_json = given.pop("json", False)
    if rates and "learning_rate" in given:
        given.pop("learning_rate")  # so that a command can be pasted as it is
    if len(rates) == 1:
        raise UsageError(
            "--learning_rates needs two rates or more", "for a ladder around one, use --learning_rate"
        )
    if command.machines > 1 or cluster.is_one_of_several():
        fix = "start it once, with python; put any launcher behind sweep.py"
        raise UsageError("sweep.py starts its own runs, on one machine", fix)
    if "resume_from_checkpoint" in given:
        fix = "drop it: the same command resumes a sweep, and --model_name_or_path starts from a checkpoint"
        raise UsageError("a sweep cannot take --resume_from_checkpoint", fix)
    opts = command.options(given, [])
    if not (
        opts.validation_file or opts.validation_split_percentage or (not opts.mix and find_data(opts)[1])
    ):
        added = HELD_OUT | {"max_eval_samples": opts.max_eval_samples or HELD_OUT["max_eval_samples"]}
        print(f"no rows are held out, so the sweep adds {' '.join(as_arguments(added))}", file=sys.stderr)
        opts = command.options(given | added, [])
    return Request(opts, rates, as_json)


if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    cli.set_up()
    with cli.messages():
        command_line = read_request(sys.argv[1:])
        cli.require_libraries("sweep.py", "matplotlib")

import numpy as np
from filelock import FileLock, Timeout
from matplotlib.figure import Figure
from rich.table import Table

from surefit import scores
from surefit.comparison import intervals
from surefit.output import ownership
from surefit.record import RUN, Record

Report = dict[str, Any]  # what a run reports after a part of its steps: see surefit/output/sweeping.py


def run_script(opts: Options, flags: dict[str, Any], leg: dict[str, Any] | None = None) -> None:
    """Run the trainer in a process of its own, and exit if it fails or is stopped."""
    script = opts.source.path if opts.source else commands.shipped_script(opts.script)
    process = subprocess.Popen(
        [sys.executable, str(script), *as_arguments(flags)],
        env=os.environ | {launch.SWEEP: json.dumps(leg) if leg else ""},
        stdin=subprocess.PIPE,  # the trainer ends when this pipe closes, even if the sweep gets kill -9
        stdout=sys.stdout,
        start_new_session=True,  # so that Ctrl-C reaches the trainer only once, through `forward`
    )
    received = []

    def forward(number: int, _frame: object) -> None:
        received.append(number)
        process.send_signal(number)

    handlers = {number: signal.signal(number, forward) for number in signals.stopping()}
    code = process.wait()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    if received:
        # Until its first run has reported, a sweep that overwrites another must begin anew.
        command = "the same command"
        if opts.overwrite_output_dir and not flags.get("overwrite_output_dir"):
            command += " without --overwrite_output_dir"
        console.say(f"the sweep is stopped; {command} resumes it")
        sys.exit(128 + received[0])
    if code < 0:
        raise UserError(
            f"{opts.script} was ended by {signal.Signals(-code).name}", "the same command resumes"
        )
    if code:
        sys.exit(code)


def checkpoints_in(run: Path) -> list[Path]:
    """The checkpoints that the run wrote, and that nobody has changed or renamed."""
    numbered = (path for path in run.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdigit())
    return [path for path in numbered if ownership.is_unchanged(path, path / "state.json")]


class Sweep:
    """The runs so far. sweep.json keeps their reports, so a resumed sweep repeats only its decisions."""

    def __init__(self, request: Request) -> None:
        self.opts = request.opts
        self.output = Path(request.opts.output_dir).expanduser()
        self.folder = self.output / "sweep"
        self.path = self.folder / "sweep.json"
        self.flags = {name: x for name, x in self.opts.typed().items() if name != "overwrite_output_dir"}
        self.command = [self.opts.script, *as_arguments(self.flags), *request.rates]
        # By learning rate, the reports after the first quarter of the run and at its end.
        self.early: dict[float, Report] = {}
        self.final: dict[float, Report] = {}
        self.began = int(time.time())
        self.winner: str | None = None  # the winning run's id, once that run is moved to --output_dir

    def open(self) -> None:
        """Resume the folder's sweep. With --overwrite_output_dir, that sweep stays until this one has run."""
        kept = storage.read_json(self.path)
        run = Record.read(self.output / RUN)
        if not kept and any(not path.name.startswith(".") for path in self.folder.iterdir()):
            raise UserError(f"{self.folder} holds files that no sweep wrote", "move them away", "output-dir")
        if not self.opts.overwrite_output_dir:
            is_the_first = run and kept and not kept["early"] and not run.exported
            if run and not is_the_first and run.wandb_id != kept.get("winner"):
                raise UserError(f"{self.output} holds a run that is of no sweep", ELSEWHERE, "output-dir")
            if kept.get("early") and kept["command"] != self.command:
                raise UserError(f"{self.output} holds the sweep of another command", ELSEWHERE, "output-dir")
            self.began = kept.get("began", self.began)
            self.winner = kept.get("winner")
            self.early = {report["learning_rate"]: report for report in kept.get("early", ())}
            self.final = {report["learning_rate"]: report for report in kept.get("final", ())}
        if not kept:
            self.save()

    def save(self) -> None:
        state = {"command": self.command, "began": self.began, "winner": self.winner}
        reports = {"early": list(self.early.values()), "final": list(self.final.values())}
        storage.write_json(self.path, state | reports)

    def move_run(self, source: Path, target: Path) -> None:
        """Move what a run writes before its export. run.json goes last, since it says who owns the rest."""
        events = [path for path in source.glob("tensorboard/events.*") if path.stat().st_mtime >= self.began]
        names = ["samples.jsonl"] if self.opts.writes_its_answers else []
        names += ["metrics.jsonl", "loss.png", "trained_rows.npz", "run.json"]
        paths = [*checkpoints_in(source), *events, *(source / name for name in names)]
        moves = {path: target / path.relative_to(source) for path in paths if path.exists()}
        for place in moves.values():
            if place.exists():
                raise UserError(f"{place} is in the way of the sweep", "move it away", "output-dir")
        for path, place in moves.items():
            place.parent.mkdir(parents=True, exist_ok=True)
            path.rename(place)

    @property
    def first(self) -> Report:
        """The first run's report, which holds the starting model's scores for all the other runs."""
        return next(iter(self.early.values()), {})

    def folder_of(self, rate: float) -> Path:
        return self.folder / str(rate)

    def train(self, flags: dict[str, Any], share: float) -> Report:
        path = self.folder / ".report.json"
        path.unlink(missing_ok=True)
        shared = {name: self.first.get(name) for name in ("start", "identity")}
        run_script(self.opts, flags, {"share": share, "report": str(path.absolute())} | shared)
        if not (report := storage.read_json(path)):
            raise UserError(f"{self.opts.script} ended without a result", "keep its `Run` and `run.finish()`")
        path.unlink()
        return report

    def begin(self, rates: list[float]) -> None:
        """Train the first run in --output_dir itself, so that the trainer checks that folder at once."""
        console.say("sweep: the first rate, for a quarter of the run", "bold")
        flags = self.opts.typed() | ({"learning_rate": rates[0]} if rates else {})
        report = self.train(flags, EARLY)
        for record in self.folder.glob("*/run.json"):  # the runs of an earlier sweep
            storage.remove(record.parent)
        self.move_run(self.output, self.folder_of(report["learning_rate"]))
        self.early[report["learning_rate"]] = report
        self.save()

    def advance(self, rate: float, share: float) -> None:
        """Train at this learning rate up to `share` of the run, unless that has been done already."""
        reports = self.final if share == 1 else self.early
        if rate in reports:
            return
        console.say(
            f"\nsweep: {rate:g}, {'to the end' if share == 1 else 'for a quarter of the run'}", "bold"
        )
        flags = self.flags | {"learning_rate": rate, "output_dir": self.folder_of(rate), "push_to_hub": False}
        flags.pop("overwrite_cache", None)  # the first run has already rebuilt the cache
        reports[rate] = self.train(flags, share)
        self.save()

    def ranking(self, reports: dict[float, Report]) -> list[float]:
        """The rates that have not diverged, best first. The loss breaks a tie, and then the higher rate."""
        results = {rate: report["result"] for rate, report in reports.items() if report["result"]}
        sign = self.opts.judged_by.sign
        return sorted(results, key=lambda rate: (sign * results[rate]["score"], results[rate]["loss"], -rate))

    def leaders(self) -> list[float]:
        """The learning rates with the best early score and with the lowest early loss.

        So early, a score may be mostly luck. If it has not improved at all, only the loss counts.
        """
        ranking = self.ranking(self.early)
        if not ranking:
            return []
        by_score = ranking[0]
        by_loss = min(ranking, key=lambda rate: self.early[rate]["result"]["loss"])
        before = self.first["start"]["score"]
        after = self.early[by_score]["result"]["score"]
        has_gained = before is None or self.opts.judged_by.sign * (after - before) < 0
        return [by_score, by_loss] if has_gained else [by_loss]

    def finalists(self) -> list[float]:
        return list(dict.fromkeys([*self.leaders(), *self.ranking(self.early)]))[:2]

    def keep_weights_of(self, rates: list[float]) -> None:
        for rate in {*self.early, *self.final} - {*rates}:
            for path in checkpoints_in(self.folder_of(rate)):
                storage.remove(path)

    def beyond(self, rate: float) -> float | None:
        """The next learning rate to try, if this one is the highest or the lowest so far."""
        tried = [*self.early, *self.final]
        if rate == max(tried) and above(rate):
            return above(rate)
        return below(rate) if rate == min(tried) else None

    def unbeaten(self, reports: dict[float, Report], best: float, others: list[float]) -> list[float]:
        """Those of the others that the best does not beat by more than chance, as compare.py would judge."""
        by_part = [reports[rate]["by_part"] for rate in (best, *others)]
        if not (others and all(by_part)):  # a number that the script logs by itself has no parts
            return others
        name, sign = self.opts.judged_by
        numbers = np.stack([scores.for_a_mean(values) for values in by_part])
        measure = intervals.measure(scores.Scorer(name, lower_is_better=sign > 0), numbers)
        return [rate for rate, gap in zip(others, measure.differences, strict=True) if gap.verdict != "worse"]

    def too_close_to_call(self) -> list[float]:
        winner, *others = self.ranking(self.final)
        return self.unbeaten(self.final, winner, others)

    def next_learning_rate(self) -> float | None:
        """The next learning rate beyond a leader at an end of the ladder, unless it may lead by chance."""
        leaders = self.leaders() or [min(self.early)]  # if all have diverged, go lower
        if self.unbeaten(self.early, leaders[0], leaders[1:]):
            leaders = leaders[1:]
        return next(filter(None, map(self.beyond, leaders)), None)


def above(rate: float) -> float | None:
    """The next higher learning rate. They are about 3 times apart, and have one digit: 1e-4, 3e-4, 1e-3."""
    return float(f"{rate * 3.3:.0e}") if rate < HIGHEST else None


def below(rate: float) -> float | None:
    return float(f"{rate / 3:.0e}") if rate > LOWEST else None


def search(sweep: Sweep, named: list[float]) -> float:
    """Return the best learning rate. Only the runs that may still win keep their weights."""
    if not sweep.early:
        sweep.begin(named)
    centre = sweep.first["learning_rate"]
    waiting = list(named) or list(filter(None, [above(centre), below(centre)]))
    while waiting and not sweep.final:
        sweep.advance(waiting.pop(0), EARLY)
        sweep.keep_weights_of(sweep.finalists())
        if not (waiting or named) and (rung := sweep.next_learning_rate()):
            waiting.append(rung)

    for rate in sweep.finalists():
        sweep.advance(rate, 1)
    # A high learning rate may diverge late. Then the next lower one gets its turn.
    while not sweep.ranking(sweep.final):
        lowest = min(sweep.final or sweep.early)
        lower = max((rate for rate in sweep.early if rate < lowest), default=None)
        if not (lower or named):
            lower = sweep.beyond(lowest)
        if not lower:
            raise UserError("every rate diverged", "try lower ones; diagnose.py checks the command itself")
        sweep.advance(lower, 1)
    # The order may have changed since the first quarter, so the winner may be at an end after all.
    while not (named or sweep.too_close_to_call()):
        best = sweep.ranking(sweep.final)[0]
        further = sweep.beyond(best)
        if not further:
            break
        sweep.keep_weights_of([best])
        sweep.advance(further, 1)
    winner = sweep.ranking(sweep.final)[0]
    sweep.keep_weights_of([winner])
    return winner


def export(sweep: Sweep, winner: float) -> None:
    """Move the winner to --output_dir, where the trainer finds its last checkpoint and exports it."""
    console.say(f"\nsweep: exporting {winner:g}", "bold")
    source = sweep.folder_of(winner)
    if not sweep.winner and (record := Record.read(source / RUN)):
        sweep.winner = record.wandb_id
    sweep.save()
    sweep.move_run(source, sweep.output)
    if not any(source.glob("wandb")):  # wandb's files may still have to be uploaded
        storage.remove(source)
    flags = sweep.flags | {"learning_rate": winner}
    flags.pop("overwrite_cache", None)
    run_script(sweep.opts, flags)
    if sweep.opts.save_strategy == "no" and not sweep.opts.load_best_model_at_end:
        for path in checkpoints_in(sweep.output):
            storage.remove(path)


def summarize(sweep: Sweep, winner: float) -> dict[str, Any]:
    close = sweep.too_close_to_call()
    trials = []
    for rate in sorted({*sweep.early, *sweep.final}):
        early = sweep.early.get(rate, {})
        final = sweep.final.get(rate, {})
        if not (final or early)["result"]:
            outcome = "diverged"
        elif not final:
            outcome = "dropped"
        elif rate == winner:
            outcome = "winner"
        elif rate in close:
            outcome = "too close to call"
        else:
            outcome = "worse"
        results = {"early": early.get("result"), "final": final.get("result")}
        trials.append({"learning_rate": rate, "outcome": outcome} | results)
    return {
        "learning_rate": winner,
        "output_dir": str(sweep.output),
        "metric": sweep.opts.judged_by.name,
        "start": sweep.first["start"]["score"],
        "too_close_to_call": close,
        "trials": trials,
    }


def plot(summary: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="tight")
    axes = figure.subplots()
    for stage, label, style in (("early", "after a quarter of the run", "o:"), ("final", "at the end", "o-")):
        points = [(each["learning_rate"], each[stage]["score"]) for each in summary["trials"] if each[stage]]
        axes.plot([rate for rate, _ in points], [score for _, score in points], style, label=label)
    for trial in summary["trials"]:
        if trial["outcome"] == "diverged":
            axes.axvline(trial["learning_rate"], color="red", alpha=0.4, label="diverged")
    axes.set(xscale="log", xlabel="learning rate", ylabel=f"held-out {summary['metric']}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def show(summary: dict[str, Any], picture: Path) -> None:
    def cell(result: dict[str, Any] | None) -> str:
        if not result:
            return ""
        is_loss = result["score"] == result["loss"]
        return f"{result['score']:.4g}" if is_loss else f"{result['score']:.4g} (loss {result['loss']:.4g})"

    before = "" if summary["start"] is None else f", which was {summary['start']:.4g} before training"
    console.say(f"\nheld-out {summary['metric']}{before}", "bold")
    table = Table("learning rate", "after a quarter", "at the end", "", box=None)
    for trial in summary["trials"]:
        table.add_row(
            f"{trial['learning_rate']:g}", cell(trial["early"]), cell(trial["final"]), trial["outcome"]
        )
    console.out.print(table)
    winner = summary["learning_rate"]
    rates = [trial["learning_rate"] for trial in summary["trials"]]
    console.say(
        f"--learning_rate {winner:g} won; its model is in {summary['output_dir']}, and a plot in {picture}"
    )
    if close := summary["too_close_to_call"]:
        console.say(f"its lead over {', '.join(f'{rate:g}' for rate in close)} is too close to call")
    if winner in (min(rates), max(rates)):
        console.say("it is at an end of the ladder, so a better rate may lie beyond it")
    console.warn(
        "the winner was chosen on these held-out rows, so its score is optimistic; compare on others"
    )


def main(request: Request) -> dict[str, Any]:
    sweep = Sweep(request)
    try:
        sweep.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(sweep.folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(
            f"another sweep is using {sweep.output}", "wait for it to end", "output-dir"
        ) from None
    except OSError as error:
        fix = "choose another --output_dir"
        raise UserError(f"cannot write to {sweep.output}: {error.strerror}", fix, "output-dir") from None
    with lock:
        sweep.open()
        winner = search(sweep, request.rates)
        export(sweep, winner)
    summary = summarize(sweep, winner)
    plot(summary, sweep.folder / "rates.png")
    show(summary, sweep.folder / "rates.png")
    return summary


if __name__ == "__main__":
    with cli.messages():
        with redirect_stdout(sys.stderr if command_line.as_json else sys.stdout):
            outcome = main(command_line)
        if command_line.as_json:
            print(json.dumps(outcome, indent=1))

"""Show what diagnose.py found about a training command or this machine, in the terminal or as JSON."""

import math
import shutil
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from typing import Any, cast

import psutil
import torch

from surefit import layouts
from surefit.architectures import lora
from surefit.base import console, libraries, machine
from surefit.base.commands import how_to_run
from surefit.base.console import counted, gib, say
from surefit.base.errors import Finding, Skip
from surefit.checks import display, hardware, settings
from surefit.checks.findings import Report, run, skipped
from surefit.job import Job
from surefit.planning import cards, planner, plans, sizing, speed
from surefit.planning.cards import Card
from surefit.planning.devices import Capacity
from surefit.planning.planner import Estimate
from surefit.planning.plans import Plan


@dataclass
class Diagnosis:
    report: Report = field(default_factory=Report)
    job: Job | None = None  # None if the data could not be read
    capacity: Capacity | None = None
    estimate: Estimate | None = None
    hours: float | None = None  # how long the run would take on this machine
    first_loss: tuple[float, int] | None = None  # the loss, and the number of sequences that gave it
    machine: dict[str, str] = field(default_factory=dict)
    tests: list[dict[str, str]] = field(default_factory=list)  # the results of the self-test
    plans: list[Plan] | None = None
    planned_for: tuple[Card, int] | None = None
    is_batch_typed: bool = False  # whether the user has chosen the batch size, by flags or by naming a script
    answered: set[str] = field(default_factory=set)  # checks that planning has made needless

    def plan(self, card: Card | None, count: int | None) -> None:
        """If the user has named a card and no script, the best plan becomes the command that is checked."""
        job = cast(Job, self.job)
        may_choose_script = card is not None and not job.opts.source
        if job.opts.layout.on_jax or job.opts.machines > 1:
            return
        if not card and (here := machine.gpus()):
            smallest = min(here, key=lambda gpu: gpu.total)
            known = cards.recognise(smallest.name)
            card = known._replace(gib=smallest.total / 2**30) if known else None
            count = count or len(here)
        if not card:
            if count and not job.opts.nproc_per_node:
                self.report.add(skipped(["plans"], "no card that is known is here: name one with --gpu"))
            return
        count = count or 1
        self.is_batch_typed = bool(plans.OF_THE_BATCH & job.opts.given or job.opts.source)
        try:
            job.verdict  # noqa: B018 (computed once here, and shared by all the plans)
            job.gpus = count
            target = plans.machine_of(job, keeps_batch=bool(job.opts.source))
            self.plans = plans.plans(job, target._replace(card=card))  # the smallest, if the cards differ
            self.planned_for = card, count
        except Skip as reason:
            self.report.add(skipped(["plans"], str(reason)))
            return
        if not self.plans and (may_choose_script or planner.estimate(job, True).peak > card.gib * 2**30):
            fix = plans.what_would_fit(job, card, count)
            message = f"no way to train this model fits {count} × {card.name}"
            self.report.add(Report([Finding("memory", "error", message, fix)]))
            self.answered.add("memory")
        elif self.plans and may_choose_script:
            self.job = self.plans[0].job

    @property
    def has_failed(self) -> bool:
        return bool(self.report.errors) or any(test["status"] == "failed" for test in self.tests)

    def as_json(self) -> dict[str, Any]:
        job = self.job
        memory: dict[str, Any] = {"parameters": 0, "peak_gib": None, "fits": None}
        if job and self.estimate and self.capacity:
            memory = {
                "parameters": job.parameters,
                "peak_gib": self.estimate.peak / 2**30,
                "fits": bool(self.estimate.peak <= self.capacity.size),
                "device_gib": self.capacity.size / 2**30,
            }
            memory |= {f"{part}_gib": size / 2**30 for part, size in asdict(self.estimate).items()}
        no_data = dict.fromkeys(("documents", "sequences", "tokens", "target_tokens", "steps"), 0)
        first_loss = self.first_loss[0] if self.first_loss else math.nan
        result: dict[str, Any] = {
            **self.report.as_json(),
            "data": display.counts(job) if job else no_data,
            "first_batch": display.first_batch(job) if job else [],
            "first_loss": first_loss if math.isfinite(first_loss) else None,
            "memory": memory,
            "hours": self.hours,
        }
        if self.plans is not None:
            result["plans"] = [plan.as_json() for plan in self.plans]
        if self.machine:
            result["machine"] = self.machine
        if self.tests:
            result["tests"] = self.tests
        return result

    def show(self) -> None:
        for name, text in self.machine.items():
            say(f"{name:<20}{text}")
        if self.job:
            self._show_job(self.job)
        if self.first_loss or not self._follows_plan:
            say()
        # Errors come last, where the eye is when the output ends.
        console.show_findings(console.without_repeats(self.report.findings)[::-1])
        self.report.show_skipped()
        self._show_plans()
        if self.machine:
            say(self.report.counts(), "bold")
        else:
            say(f"{self.report.counts()}: {self._verdict()}", "bold")
            say(f"next: {self._next_step()}")

    @property
    def _follows_plan(self) -> bool:
        return bool(self.plans and self.job is self.plans[0].job)

    def _show_plans(self) -> None:
        if not (self.job and self.plans and self.planned_for):
            return
        card, count = self.planned_for
        is_short_of_memory = any(finding.id == "memory" for finding in self.report.findings)
        if self.job.opts.source and not is_short_of_memory:  # the user has chosen a script, and the run fits
            return
        say(f"\nplans for {count} × {card.name}, best first", "bold")
        for number, plan in enumerate(self.plans, 1):
            share = speed.mfu(plan.job, card, plan.hours)
            say(f"{number}. {gib(plan.peak)}, about {_time(plan.hours)} at {share:.0%} MFU: {plan.tradeoff}")
            say(f"   {plan.job.opts.command()}", "green")
        say(plans.assumptions(self.plans[0].job, card, count, self.is_batch_typed), "dim")

    def _next_step(self) -> str:
        if errors := self.report.errors:
            return f"mend {errors[0].id} as its fix says, and diagnose again"
        command = "run plan 1" if self._follows_plan or not self.job else self.job.opts.command()
        if self.report.count("warning"):
            return f"weigh the warnings, and then {command}"
        return command

    def _verdict(self) -> str:
        if errors := {finding.id for finding in self.report.errors}:
            return "this run would fail" if errors == {"rehearsal"} else "this run would be refused"
        is_unrehearsed = any(skip["id"] == "rehearsal" for skip in self.report.skipped)
        has_timed_out = any(
            finding.id == "rehearsal" and finding.severity == "warning" for finding in self.report.findings
        )
        if is_unrehearsed or has_timed_out:
            return "the checks pass, but the script is not known to reach its end"
        return "ready to train"

    def _show_job(self, job: Job) -> None:
        opts = job.opts
        script = opts.source.name if opts.source else opts.script
        model = opts.adapter or opts.model_name_or_path or opts.config_name
        say(f"{script}: {model} ({job.config.model_type})", "bold")
        if line := job.rules.describe():
            say(line)
        if not opts.layout.on_jax:
            if job.verdict.reason:
                say(f"plain path, because {job.verdict.reason}")
            else:
                say("padding-free training (checked on a small copy of this architecture)")
        if opts.lora_rank:
            say(lora.describe(job.adapted, job.parameters))
        say(display.summary(job))
        say(display.lengths(job))
        display.show_first_batch(job, 1 if self._follows_plan else display.SHOWN_DOCUMENTS)
        if self.first_loss:
            loss, count = self.first_loss
            what = (
                "that batch" if count == len(job.sequences(1)) else f"its first {counted(count, 'sequence')}"
            )
            say(
                f"the model's loss on {what}: {loss:.2f} (guessing "
                f"gives {math.log(job.sizes.vocab_size):.1f})"
            )
        if self.estimate and self.capacity and not self._follows_plan:
            peak = gib(self.estimate.peak)
            room = f"{gib(self.capacity.size)} of {self.capacity.name}"
            say(f"estimated peak for {job.parameters / 1e6:,.1f}M parameters: {peak} of the {room}")
            parts = ", ".join(f"{part} {gib(size)}" for part, size in asdict(self.estimate).items())
            say(f"  at that moment: {parts}")
            if planner.generating_flags(job):
                say(f"  {planner.largest_part(job, self.capacity.accelerator)}")
            if job.sizing.tokens:
                say(f"  with {sizing.describe(job)}")
        if self.hours:
            say(f"estimated time of the steps on this machine: about {_time(self.hours)}")


def _time(hours: float) -> str:
    return f"{hours:,.1f} hours" if hours >= 1 else f"{max(1, 60 * hours):.0f} min"


def _where_it_runs(layout: layouts.Layout, gpus: int) -> str:
    if missing := libraries.lacking(*layout.libraries):
        return f"needs: {libraries.install_command(*missing)}"
    if layout.on_jax:
        return "runs on the TPU" if find_spec("libtpu") else "has no TPU driver; runs with JAX_PLATFORMS=cpu"
    if not gpus:
        on_mps = torch.backends.mps.is_available() and not layout.starts_ranks
        return "runs on Apple MPS" if on_mps else "runs on the CPU, which suits small models and trials"
    if not layout.starts_ranks:
        return "runs on the GPU"
    is_of_use = gpus > 1 or layout in (layouts.FSDP, layouts.ZERO)  # these two can offload from one GPU
    return f"runs on {counted(gpus, 'GPU')}" if is_of_use else "gains nothing on one GPU"


def of_machine() -> Diagnosis:
    gpus = machine.gpus()
    lines = {"versions": libraries.describe_versions()}
    for gpu in gpus:
        holders = "".join(
            f"; {machine.process_name(pid)} holds {gib(size)}" for pid, size in gpu.holders.items()
        )
        heat = "" if gpu.temperature is None else f", {gpu.temperature} °C"
        bf16 = "bf16" if gpu.bf16 else "no bf16"
        lines[f"GPU {gpu.index}"] = (
            f"{gpu.name}, {gib(gpu.used)} of {gib(gpu.total)} in use{heat}, {bf16}{holders}"
        )
    if not gpus:
        lines["GPU"] = "none that torch or NVIDIA's driver shows"
    free = min(psutil.virtual_memory().available, machine.host_memory())
    lines["host"] = f"{machine.cores()} cores, {gib(free)} of {gib(machine.host_memory())} of memory free"
    lines["disk"] = f"{gib(shutil.disk_usage('.').free)} free here"

    usable_gpus = len(gpus) if torch.cuda.is_available() else 0
    lines |= {layout.script: _where_it_runs(layout, usable_gpus) for layout in layouts.ALL}
    lines["try next"] = (
        f"{how_to_run('diagnose.py')} --model_name_or_path EleutherAI/pythia-70m --train_file DATA"
    )
    result = Diagnosis(machine=lines)
    result.report.add(run("device", hardware.gpu_findings, gpus))
    result.report.add(run("device", lambda _: hardware.tpu_findings(), None))
    result.report.add(run("fp16-grad-scaler", lambda _: settings.edited_scaler(), None))
    return result

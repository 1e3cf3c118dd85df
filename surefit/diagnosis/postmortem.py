"""The post-mortem, `diagnose.py MODEL`: measure a trained model, find what is wrong, and show the result."""

import math
from dataclasses import dataclass
from typing import Any

from surefit.base import console
from surefit.base.console import say
from surefit.base.errors import UserError
from surefit.checks.findings import Report, checks_in, run, skipped
from surefit.diagnosis import causes, curves, measuring, subject
from surefit.diagnosis.measuring import Examination, as_in_training
from surefit.diagnosis.options import ModelFlags
from surefit.output.outcome import compare_command

CAUSES = checks_in(causes)
SHOWN = 150  # characters of a prompt or an answer


@dataclass
class Postmortem:
    report: Report
    found: Examination | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self.report.errors)

    def samples(self) -> list[dict[str, Any]]:
        found = self.found
        if not found:
            return []
        samples = []
        for index, answer in enumerate(found.own.answers):
            prompt = found.prompts[index]
            has_stopped = answer[-1] in found.subject.stops
            asked = prompt if isinstance(prompt, str) else prompt[-1]["content"]
            output = found.templates[found.served].decode(answer[:-1] if has_stopped else answer)
            sample = {"prompt": asked, "output": output, "stopped": has_stopped}
            if found.base and found.base.answers:
                sample["base_output"] = found.subject.base_tokenizer.decode(found.base.answers[index])
            samples.append(sample)
        return samples

    def losses(self) -> dict[str, list[float]]:
        """For each kind of text, the model's loss and then the base's."""
        found = self.found
        if not found:
            return {}
        both = [found.own, found.base] if found.base else [found.own]
        parts = {
            f"ordinary {found.language}": [each.ordinary[found.language] for each in both],
            "its data": [each.data for each in both],
            "held-out data": [each.held_out for each in both],
        }
        losses = {
            name: [as_in_training(own) for own in scores if own]
            for name, scores in parts.items()
            if scores[0]
        }
        if found.own.on_validation is not None:
            losses.pop("held-out data", None)
            own = (each.on_validation for each in both)
            losses[found.subject.validation_name] = [loss for loss in own if loss is not None]
        return losses

    def as_json(self) -> dict[str, Any]:
        losses = {name: [x if math.isfinite(x) else None for x in own] for name, own in self.losses().items()}
        return self.report.as_json() | {"samples": self.samples(), "losses": losses}

    def show(self) -> None:
        if self.found:
            about = self.found.subject
            say(f"{about.name}, tuned from {about.base}" if about.base else about.name, "bold")
            for name, (own, *base) in self.losses().items():
                say(f"loss on {name}: {own:.2f}" + "".join(f" (base: {loss:.2f})" for loss in base))
        for sample in self.samples():
            say(f"\n> {_short(sample['prompt'])}", "bold")
            if "base_output" in sample:
                say(f"  base:  {_short(sample['base_output'])}", "dim")
            ending = "" if sample["stopped"] else " […]"
            say(f"  model: {_short(sample['output'])}{ending}")
        say()
        console.show_findings(self.report.findings)
        self.report.show_skipped()
        # compare.py reads supervised rows and pairs. Other tasks give their own command as they end.
        if self.found and about.base and ("chosen_column" in about.options or not about.has_own_task):
            flags = vars(about.flags) if about.flags.names_data else about.options
            command = compare_command(about.base, about.name, flags)
            say(f"to see whether it is better than its base: {command}")
        counts = self.report.counts()
        if faults := [finding for finding in self.report.findings if finding.severity != "note"]:
            say(f"{counts}: start with the fix for {faults[0].id}", "bold")
        else:
            say(f"{counts}: nothing is wrong that these checks can see", "bold")


def _short(text: str) -> str:
    text = text.strip().replace("\n", "↵")
    return text if len(text) <= SHOWN else f"{text[:SHOWN]}…"


def examine(flags: ModelFlags) -> Postmortem:
    try:
        found = measuring.examine(subject.find(flags))
    except UserError as error:
        unrun = skipped((cause.id for cause in CAUSES), "the model could not be run")
        return Postmortem(Report([error.finding()], unrun.skipped))
    parts: list[Report] = []
    for cause in CAUSES:
        roots = [each.id for part in parts for each in part.errors if each.id != "never-stops"]
        if roots:
            parts.append(skipped([cause.id], f"{roots[0]} must be mended first"))
        else:
            parts.append(run(cause.id, cause, found))
    # The log can be read whatever is wrong with the model.
    parts.append(run("loss-curve", lambda about: curves.findings(about, found.own.chance), found.subject))
    findings = [finding for part in parts for finding in part.findings]
    # Notes go last. The sort is stable, so each cause stays before its effects.
    findings.sort(key=lambda finding: finding.severity == "note")
    return Postmortem(Report(findings, [skip for part in parts for skip in part.skipped]), found)

"""What a run does when sweep.py starts it: train a part of the way, report, and exit without an export."""

import json
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from surefit.base import launch, storage
from surefit.base.errors import UserError
from surefit.job import HELD_OUT_PARTS, Job
from surefit.output.history import History
from surefit.output.identity import identity, validation_hash


class SweepTrial:
    """One stretch of a run's training, as sweep.py asks for it in an environment variable."""

    def __init__(self, job: Job) -> None:
        asked = json.loads(os.environ[launch.SWEEP])
        self.job = job
        self._report = Path(asked["report"])
        self.start: dict[str, Any] | None = asked["start"]  # the starting model's evaluation, once known
        self.last_step = math.ceil(asked["share"] * job.steps)
        opts = job.opts
        every = job.interval(opts.eval_strategy, opts.eval_steps or opts.logging_steps)
        # An extra evaluation would compete for the best step, so stop at the nearest scheduled evaluation.
        if opts.keeps_best and every and every <= self.last_step < job.steps:
            self.last_step = round(self.last_step / every) * every

        self._identity = job.ranks.on_first(self._shared_identity)
        if asked["identity"] not in (None, self._identity):
            fix = "restore them, or pass --overwrite_output_dir to start the sweep anew"
            raise UserError("the data, the model or the script has changed since the sweep began", fix)

    def _shared_identity(self) -> str:
        """A hash of what all runs of the sweep must have in common."""
        job = self.job
        own = identity(job)
        del own["settings"]["--learning_rate"]
        code = [job.code and job.code.hash, job.imported_code]
        return storage.hash_value([own["fixed"], own["settings"], validation_hash(job.validation), code])

    def report(self, history: History, step: int, loss_by_part: Sequence[float] = ()) -> None:
        """Write the evaluation of this step for sweep.py to read."""
        name = self.job.opts.judged_by.name
        if step not in history.series(name):
            fix = "keep the script's evaluation, or judge by another --metric"
            raise UserError(f"sweep.py judges by {name}, and step {step} has no such number", fix)
        result = {"step": step, "score": history.series(name)[step], "loss": history.held_out[step]}
        by_part = loss_by_part or history.parts.get(str(step), {}).get(name)
        self._write(history, {"result": result, "by_part": by_part})

    def report_divergence(self, history: History) -> None:
        self._write(history, {"result": None})

    def _write(self, history: History, report: dict[str, Any]) -> None:
        opts = self.job.opts
        start = {"loss": history.held_out.get(0), "numbers": history.numbers.get(0)}
        start["score"] = history.series(opts.judged_by.name).get(0)
        report |= {"learning_rate": opts.learning_rate, "identity": self._identity, "start": start}
        self.job.ranks.on_first(lambda: storage.write_json(self._report, report))

    def loss_by_part(self, held_out_loss: Callable[[], float]) -> list[float]:
        """The loss on each part of the held-out rows, from which sweep.py tells a real lead from chance.

        The list is empty if the run is judged by a score, because `History.parts` holds that score's parts.
        """
        losses: list[float] = []
        if self.job.opts.judged_by.name not in ("loss", "perplexity"):
            return losses
        for part in range(min(HELD_OUT_PARTS, len(self.job.validation or ()))):
            self.job.held_out_part = slice(part, None, HELD_OUT_PARTS)
            losses.append(held_out_loss())
        return losses

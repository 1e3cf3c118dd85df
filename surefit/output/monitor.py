"""Log a run's numbers to the terminal, metrics.jsonl, loss.png, Weights & Biases and TensorBoard.

If a file or a tracker fails, there is a warning and training continues.
"""

import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from surefit.base import console, libraries, storage
from surefit.base.errors import UserError, first_line
from surefit.job import Job
from surefit.output.card import without_paths
from surefit.output.folder import PLOT, TENSORBOARD
from surefit.record import METRICS, Record


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    if not (folder / METRICS).is_file():
        return []
    rows = []
    for line in (folder / METRICS).read_bytes().splitlines():
        with suppress(ValueError):  # a killed run may have written half of its last line
            rows.append(json.loads(line))
    return rows


class Result(NamedTuple):
    """What a script's `train` returns."""

    folder: Path  # where the model was exported
    metrics: list[dict[str, Any]]  # the rows of metrics.jsonl

    @staticmethod
    def of(folder: Path) -> "Result":
        return Result(folder, read_metrics(folder))


class Monitor:
    def __init__(self, job: Job, start: int, record: Record) -> None:
        self.job = job
        self.failed: set[str] = set()
        self.seconds_per_step, self._first_step = 0.0, start + 1
        self._picture: Any = None  # the notebook output that shows the plot
        self._next_plot = 0.0
        # Rows from after the checkpoint are dropped, because those steps will be logged again.
        self.rows = [row for row in read_metrics(job.output_dir) if start > 0 and row["step"] <= start]
        self.rewrite()
        self.wandb: Any = None
        self.tensorboard: Any = None
        if "wandb" in job.opts.report_to:
            self._start_wandb(record)
        if TENSORBOARD in job.opts.report_to:
            self._start_tensorboard(start)
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
        self.bar = Progress(*columns, console=console.out, transient=True, refresh_per_second=1)
        self.task = self.bar.add_task("", total=job.steps, completed=start)
        if console.out.is_interactive:
            self.bar.start()

    @property
    def path(self) -> Path:
        return self.job.output_dir / METRICS

    @contextmanager
    def _optional(self, what: str) -> Iterator[None]:
        """Turn an error into a warning, which is not repeated until `what` has worked again."""
        try:
            yield
            self.failed.discard(what)
        except Exception as error:
            if what not in self.failed:
                cause = f"{error.message}; {error.fix}" if isinstance(error, UserError) else first_line(error)
                console.warn(f"{what} failed, and training goes on: {cause}")
            self.failed.add(what)

    def rewrite(self) -> None:
        with self._optional(METRICS):
            storage.write_text(self.path, "".join(json.dumps(row) + "\n" for row in self.rows))

    def _start_wandb(self, record: Record) -> None:
        with self._optional("wandb"):
            # Without these limits, wandb would wait for ever for a login or for a stalled upload.
            os.environ.setdefault("WANDB_LOGIN_TIMEOUT", "30")
            os.environ.setdefault("WANDB_FINISH_TIMEOUT", "120")
            import wandb

            self.wandb = wandb.init(
                project=wandb.setup().settings.project or "surefit",
                name=self.job.opts.run_name,
                id=record.wandb_id,
                resume="allow",
                dir=str(self.job.output_dir),
                config=without_paths(self.job.opts, record.options),
                # wandb's metadata holds the command line and the paths of the script and the working folder.
                settings=wandb.Settings(console="off", x_disable_meta=True),
            )
            # wandb drops rows whose own step goes back, as it does after a resume.
            self.wandb.define_metric("*", step_metric="step")

    def _start_tensorboard(self, start: int) -> None:
        with self._optional(TENSORBOARD):
            from torch.utils.tensorboard import SummaryWriter

            logged_again_from = start + 1 if start else 0
            self.tensorboard = SummaryWriter(self.job.output_dir / TENSORBOARD, purge_step=logged_again_from)

    def _log_to_tensorboard(self, row: dict[str, Any]) -> None:
        """Use transformers' tags, so that surefit's runs and the Trainer's share their charts."""
        kind = "eval" if "eval_loss" in row else "train"
        for name, value in row.items():
            if name != "step" and value is not None:
                self.tensorboard.add_scalar(f"{kind}/{name.removeprefix('eval_')}", value, row["step"])
        self.tensorboard.flush()

    def advance(self, step: int, seconds: float) -> str:
        """Move the bar, and return the time left."""
        if step == self._first_step + 1:  # the first one loads kernels, and may compile for minutes
            self.seconds_per_step = 0.0
        self.seconds_per_step = 0.9 * (self.seconds_per_step or seconds) + 0.1 * seconds
        left = f"{timedelta(seconds=round(self.seconds_per_step * (self.job.steps - step)))} left"
        self.bar.update(self.task, completed=step, description=left)
        return left

    def log_step(self, row: dict[str, Any], extra: Mapping[str, float], left: str) -> None:
        norm = row["grad_norm"]
        speed = f"{row['tokens_per_second']:,.0f} tokens/s"
        if "mfu" in row:
            speed += f" (MFU {row['mfu']:.0%})"
        parts = [
            f"step {row['step']}/{self.job.steps}",
            f"loss {row['loss']:.4f}",
            *_described(extra),
            f"grad norm {norm:.3g}" if math.isfinite(norm) else "overflow, step skipped",
            f"rate {row['learning_rate']:.2e}",
            speed,
        ]
        if not console.out.is_interactive:  # otherwise the progress bar shows the time left
            parts.append(left)
        self.log({**row, **extra}, "  ".join(parts))

    def log_evaluation(self, step: int, loss: float, extra: Mapping[str, float]) -> None:
        row = {**extra, "step": step, "eval_loss": loss}
        parts = [f"step {step}", f"eval loss {loss:.4f}"]
        if self.job.task_rules.learns_by_cross_entropy:
            row["perplexity"] = math.exp(loss) if loss < 700 else math.inf
            parts.append(f"perplexity {row['perplexity']:,.2f}")
        self.log(row, "  ".join(parts + _described(extra)))

    def log(self, row: dict[str, Any], line: str) -> None:
        # JSON has no infinity.
        row = {name: value if math.isfinite(value) else None for name, value in row.items()}
        self.rows.append(row)
        console.say(line)
        if METRICS in self.failed:
            self.rewrite()
        else:
            with self._optional(METRICS), open(self.path, "a") as file:
                file.write(json.dumps(row) + "\n")
        if self.wandb:
            with self._optional("wandb"):
                self.wandb.log(row)
        if self.tensorboard:
            with self._optional(TENSORBOARD):
                self._log_to_tensorboard(row)
        start = time.monotonic()
        if console.IN_NOTEBOOK and start >= self._next_plot:
            self.plot()
            # Plotting takes at most a twentieth of the run's time.
            self._next_plot = start + 20 * (time.monotonic() - start)

    def plot(self) -> None:
        with self._optional(PLOT):
            libraries.require("it", "matplotlib")
            from matplotlib.figure import Figure

            figure = Figure(figsize=(7, 4), layout="tight")
            axes = figure.subplots()
            for key, label, style in (("loss", "training", "-"), ("eval_loss", "validation", "o-")):
                if rows := [row for row in self.rows if key in row]:
                    axes.plot([row["step"] for row in rows], [row[key] for row in rows], style, label=label)
                    axes.legend()
            axes.set(xlabel="step", ylabel="loss")
            axes.locator_params("x", integer=True)
            axes.grid(alpha=0.3)
            with storage.replacing(self.path.with_name(PLOT)) as partial:
                figure.savefig(partial)
            if console.IN_NOTEBOOK:
                self._show_in_notebook()

    def _show_in_notebook(self) -> None:
        from IPython.display import Image, display

        image = Image(self.path.with_name(PLOT).read_bytes(), alt="the loss by step")
        if self._picture:
            self._picture.update(image)
        else:
            self._picture = display(image, display_id=True)

    def close(self, exit_code: int) -> None:
        if console.out.is_interactive:
            self.bar.stop()
        if exit_code:  # a finished run has drawn its plot already
            self.plot()
        if self.wandb:
            with self._optional("wandb"):
                self.wandb.finish(exit_code)
        if self.tensorboard:
            with self._optional(TENSORBOARD):
                self.tensorboard.close()


def _described(numbers: Mapping[str, float]) -> list[str]:
    return [f"{name} {value:.4g}" for name, value in numbers.items()]

"""The self-test's workbench: this machine's devices, a tiny model that fits them, and ways to train it."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from surefit.base import libraries, machine, processes, shipped
from surefit.base.console import counted
from surefit.base.errors import Skip, first_line
from surefit.base.flags import read_flags
from surefit.checks.findings import Report, error, note, run
from surefit.job import Job
from surefit.layouts import FSDP, ONE_DEVICE, PIPELINE_PARALLEL, ZERO, Layout
from surefit.options import Options, make_options
from surefit.pasted import Command
from surefit.selftest import compare, reference, tiny

# These get the 16-bit tolerance. Devices round NF4 and 8-bit moments in their own ways too.
_ROUNDING = {"--bf16", "--fp16", "--tf32", "--low_memory", "--load_in_4bit"}


class Bench:
    def __init__(
        self, folder: Path, paths: dict[Layout, Path], ranks: int | None = None, tasks: Sequence[Command] = ()
    ) -> None:
        """`paths` are the user's own copies, by their layouts. `tasks` are scripts with a task."""
        self.folder, self.paths, self.tasks, self.gpus = folder, paths, tasks, machine.gpus()
        self.ranks = ranks or len(self.gpus) or 2
        self.outputs = 0
        self.plain_runs: dict[Layout, list[str]] = {}  # the flags of each float32 run, once it has ended

    def attempt(self, name: str, case: Callable[["Bench"], str]) -> dict[str, str]:
        """A line of the self-test."""
        try:
            report = run(name, lambda bench: [note(case(bench))], self)
        except Exception as crash:  # such as a script that exits with 0 and leaves no model
            report = Report([error(f"{type(crash).__name__}: {first_line(crash)}", "")])
        if report.skipped:
            return {"name": name, "status": "skipped", "detail": report.skipped[0]["reason"]}
        status = "failed" if report.errors else "passed"
        return {"name": name, "status": status, "detail": report.findings[0].message}

    def path(self, layout: Layout) -> str:
        return str((self.paths.get(layout) or shipped.script(layout.script)).absolute())

    def need(self, *modules: str) -> None:
        if missing := libraries.lacking(*modules):
            raise Skip(f"needs {libraries.install_command(*missing)}")

    def where(self, layout: Layout) -> str:
        if layout.on_jax:
            return counted(self.jax_devices, "TPU device" if machine.has_tpu() else "simulated CPU device")
        if not layout.starts_ranks:
            return "GPU 0" if self.gpus else "MPS" if torch.backends.mps.is_available() else "CPU"
        return counted(self.ranks, "GPU" if self.gpus else "CPU rank")

    @cached_property
    def jax_devices(self) -> int:
        if not machine.has_tpu():
            return 2
        shown = processes.run(["-c", "import jax; print('devices', jax.device_count())"], self.folder)
        return int(re.findall(r"devices (\d+)", shown)[-1])

    @cached_property
    def model(self) -> Path:
        tiny.save_llama(self.folder / "model", max(2, self.ranks))
        return self.folder / "model"

    @cached_property
    def other_model(self) -> Path:
        """With the same tokens, for a task that takes two."""
        tiny.save_llama(self.folder / "other", 1)
        return self.folder / "other"

    def _batch_shape(self, layout: Layout) -> tuple[int, int, int]:
        """Sequences in a micro-batch, micro-batches in a step, and data-parallel ranks."""
        if layout.on_jax:
            return 2, 2, self.jax_devices
        if layout == PIPELINE_PARALLEL:
            return 2, self.ranks + 1, 1
        return 2, 2, self.ranks if layout in (FSDP, ZERO) else 1

    def flags(self, layout: Layout, extra: str) -> list[str]:
        """Five steps into a new folder. Rows are of uneven length, and the fifth step is short."""
        size, accumulation, replicas = self._batch_shape(layout)
        rows = 5 * size * accumulation * replicas - 3
        data = tiny.write_rows(self.folder / f"{rows}.jsonl", tiny.pair_rows(rows))
        self.outputs += 1
        return [
            *("--model_name_or_path", str(self.model), "--data_cache_dir", str(self.folder / "cache")),
            *("--train_file", str(data), "--validation_file", str(data), "--max_eval_samples", "5"),
            *("--output_dir", str(self.folder / f"run-{self.outputs}")),
            *("--per_device_train_batch_size", str(size), "--gradient_accumulation_steps", str(accumulation)),
            *(["--nproc_per_node", str(self.ranks)] if layout.starts_ranks else []),
            # At 1e-8, Adam scales the rounding noise of a near-zero gradient up to a tenth of a step.
            *([] if "--low_memory" in extra else ["--adam_epsilon", "1e-6"]),
            *f"{compare.FIVE_STEPS} {extra}".split(),
        ]

    def run(self, layout: Layout, flags: list[str], stop_at: str = "") -> str:
        self.need(*layout.libraries)
        simulated = layout.on_jax and not machine.has_tpu()
        env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(self.jax_devices)} if simulated else {}
        return processes.run([self.path(layout), *flags], self.folder, env, stop_at)

    def measure(self, *arguments: str) -> Any:
        """Call a function of on_device.py."""
        shown = processes.run(["-m", "surefit.selftest.on_device", *arguments], self.folder)
        return json.loads(re.findall(r"^result: (.*)", shown, re.MULTILINE)[-1])

    def job(self, layout: Layout, flags: list[str]) -> Job:
        """The same run, described for one device."""
        opts = make_options(Options, read_flags(Options, flags, layout.script, ""), layout=layout)
        batch = opts.per_device_train_batch_size * self._batch_shape(layout)[2]
        job = Job(replace(opts, layout=ONE_DEVICE, per_device_train_batch_size=batch))
        job.load_data()
        return job

    def judge(self, layout: Layout, flags: list[str]) -> str:
        """Compare a finished run with the same training in plain transformers."""
        exact = compare.JAX if layout.on_jax else compare.FLOAT32
        tolerance = compare.SIXTEEN_BIT if _ROUNDING.intersection(flags) else exact
        job = self.job(layout, flags)
        actual = compare.outcome_of(job.output_dir)
        closeness = compare.assert_same_outcome(actual, reference.train(job), tolerance)
        return f"{self.where(layout)}: {closeness}"

"""The self-test's workbench: this machine's devices, a tiny model that fits them, and ways to train it."""

import json
import re
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from surefit.base import libraries, machine
from surefit.base.console import counted
from surefit.base.errors import Skip
from surefit.base.flags import read_flags
from surefit.job import Job
from surefit.options import DEEPSPEED, PP, SINGLE, TP, TPU, Options, make_options
from surefit.selftest import compare, processes, reference, tiny
from surefit.selftest.compare import Tolerance


class Bench:
    def __init__(self, folder: Path, paths: dict[str, Path], ranks: int | None = None) -> None:
        """`paths` are the user's own copies, by the script that each is a copy of."""
        self.folder, self.paths, self.gpus = folder, paths, machine.gpus()
        self.ranks = ranks or len(self.gpus) or 2
        self.outputs = 0
        self.plain_runs: dict[
            str, list[str]
        ] = {}  # the flags of each script's float32 run, once it has ended

    def path(self, script: str) -> str:
        """The file that was named, or else the one beside diagnose.py, or the installed one."""
        named = self.paths.get(script)
        found = named if named and named.is_file() else getattr(find_spec(Path(script).stem), "origin", None)
        if not found:
            raise Skip(f"there is no {script} beside diagnose.py")
        return str(Path(found).absolute())

    def need(self, *modules: str) -> None:
        if missing := libraries.lacking(*modules):
            raise Skip(f"needs {libraries.install_command(*missing)}")

    def where(self, script: str) -> str:
        if script == TPU:
            return counted(self.jax_devices, "TPU device" if machine.has_tpu() else "simulated CPU device")
        if script == SINGLE:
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
        """A Llama with grouped heads, a tied head and an odd vocabulary, which divides among the ranks."""
        size = max(2, self.ranks)
        shape = {"num_attention_heads": 4 * size, "num_key_value_heads": 2 * size, "head_dim": 8}
        shape |= {"hidden_size": 16 * size, "intermediate_size": 32 * size, "num_hidden_layers": max(4, size)}
        model, folder = tiny.make_model("llama", **shape), self.folder / "model"
        model.config.save_pretrained(folder)
        tiny.byte_tokenizer().save_pretrained(folder)
        # The model's own save_pretrained imports DeepSpeed, and this process must stay off the GPUs.
        save_file(dict(model.named_parameters()), folder / "model.safetensors", {"format": "pt"})
        return folder

    def _layout(self, script: str) -> tuple[int, int, int]:
        """Sequences in a micro-batch, micro-batches in a step, and data-parallel ranks."""
        if script == TPU:
            return 2, 2, self.jax_devices
        return {PP: (2, self.ranks + 1, 1), DEEPSPEED: (2, 2, self.ranks)}.get(script, (2, 2, 1))

    def flags(self, script: str, extra: str) -> list[str]:
        """Five steps into a new folder. Rows are of uneven length, and the fifth step is short."""
        size, accumulation, replicas = self._layout(script)
        rows = 5 * size * accumulation * replicas - 3
        data = tiny.write_rows(self.folder / f"{rows}.jsonl", tiny.pair_rows(rows))
        self.outputs += 1
        return [
            *("--model_name_or_path", str(self.model), "--data_cache_dir", str(self.folder / "cache")),
            *("--train_file", str(data), "--validation_file", str(data), "--max_eval_samples", "5"),
            *("--output_dir", str(self.folder / f"run-{self.outputs}")),
            *("--per_device_train_batch_size", str(size), "--gradient_accumulation_steps", str(accumulation)),
            *(["--nproc_per_node", str(self.ranks)] if script in (TP, PP, DEEPSPEED) else []),
            *f"{compare.FIVE_STEPS} {extra}".split(),
        ]

    def run(self, script: str, flags: list[str], stop_at: str = "") -> str:
        self.need(*{DEEPSPEED: ("deepspeed",), TPU: libraries.JAX}.get(script, ()))
        simulated = script == TPU and not machine.has_tpu()
        env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(self.jax_devices)} if simulated else {}
        return processes.run([self.path(script), *flags], self.folder, env, stop_at)

    def measure(self, *arguments: str) -> Any:
        """Call a function of on_device.py."""
        shown = processes.run(["-m", "surefit.selftest.on_device", *arguments], self.folder)
        return json.loads(re.findall(r"^result: (.*)", shown, re.MULTILINE)[-1])

    def job(self, script: str, flags: list[str]) -> Job:
        """The same run, described for one device."""
        opts = make_options(script, read_flags(Options, flags, script, ""))
        batch = opts.per_device_train_batch_size * self._layout(script)[2]
        job = Job(replace(opts, script=SINGLE, per_device_train_batch_size=batch))
        job.load_data()
        return job

    def judge(self, script: str, flags: list[str], tolerance: Tolerance) -> str:
        """Hold a finished run to plain transformers."""
        job = self.job(script, flags)
        actual = compare.outcome_of(job.output_dir)
        closeness = compare.assert_same_outcome(actual, reference.train(job), tolerance)
        return f"{self.where(script)}: {closeness}"

"""The self-test: tiny runs of the real scripts on this machine's devices, each compared with a reference."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from surefit import checks, layouts
from surefit.base import commands, libraries, machine
from surefit.base.console import counted
from surefit.base.errors import Failed, Skip, first_line
from surefit.base.flags import as_arguments, read_flags
from surefit.checks.findings import Report, error, note, run
from surefit.diagnosis import processes, reference, tiny
from surefit.job import Job
from surefit.kernels.attention import VARLEN_TOLERANCE
from surefit.layouts import FSDP, ONE_DEVICE, PIPELINE_PARALLEL, ZERO, Layout
from surefit.options import Options, make_options
from surefit.pasted import Command

# Runs with these flags get the 16-bit tolerance. Devices also differ in how they round NF4 and 8-bit moments.
_ROUNDING = {"--bf16", "--fp16", "--tf32", "--low_memory", "--load_in_4bit"}
_ONE_MICRO_BATCH = "--per_device_train_batch_size 4 --gradient_accumulation_steps 1"
VARIANTS = {  # the variants of the run on one device: each one's name in the report, and its flags
    "bfloat16": "--bf16",
    "float16": "--fp16",
    "TF32": "--tf32",
    "gradient checkpointing": "--gradient_checkpointing",
    "LoRA": "--lora_rank 4",
    "QLoRA": "--lora_rank 128 --load_in_4bit --optim adamw_8bit",  # a rank large enough to get 8-bit moments
    "--low_memory": f"--low_memory --max_grad_norm 0 {_ONE_MICRO_BATCH}",
}


class Bench:
    """This machine's devices, a tiny model that fits them, and ways to train that model."""

    def __init__(
        self, folder: Path, paths: dict[Layout, Path], ranks: int | None = None, tasks: Sequence[Command] = ()
    ) -> None:
        """`paths` are the user's own copies of scripts, by layout. `tasks` are the scripts with a task."""
        self.folder = folder
        self.paths = paths
        self.tasks = tasks
        self.gpus = machine.gpus()
        self.ranks = ranks or len(self.gpus) or 2
        self.outputs = 0
        self.plain_runs: dict[Layout, list[str]] = {}  # the flags of each float32 run, once it has ended

    def attempt(self, name: str, case: Callable[["Bench"], str]) -> dict[str, str]:
        """Run one case, and return its line of the report."""
        try:
            report = run(name, lambda bench: [note(case(bench))], self)
        except Exception as crash:  # such as a script that exits with 0 and leaves no model
            report = Report([error(f"{type(crash).__name__}: {first_line(crash)}", "")])
        if report.skipped:
            return {"name": name, "status": "skipped", "detail": report.skipped[0]["reason"]}
        status = "failed" if report.errors else "passed"
        return {"name": name, "status": status, "detail": report.findings[0].message}

    def path(self, layout: Layout) -> str:
        return str((self.paths.get(layout) or commands.shipped_script(layout.script)).absolute())

    def need(self, *modules: str) -> None:
        if missing := libraries.lacking(*modules):
            raise Skip(f"needs {libraries.install_command(*missing)}")

    def where(self, layout: Layout) -> str:
        if layout.on_jax:
            return counted(self.jax_devices, "TPU device" if machine.has_tpu() else "simulated CPU device")
        if layout.starts_ranks:
            return counted(self.ranks, "GPU" if self.gpus else "CPU rank")
        if self.gpus:
            return "GPU 0"
        return "MPS" if torch.backends.mps.is_available() else "CPU"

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
        """A second model with the same tokenizer, for a task that takes two models."""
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
        """The flags for five steps into a new folder. Rows differ in length, and the fifth step is short."""
        size, accumulation, replicas = self._batch_shape(layout)
        rows = 5 * size * accumulation * replicas - 3
        data = tiny.write_rows(self.folder / f"{rows}.jsonl", tiny.pair_rows(rows))
        self.outputs += 1
        flags = [
            *("--model_name_or_path", str(self.model), "--data_cache_dir", str(self.folder / "cache")),
            *("--train_file", str(data), "--validation_file", str(data), "--max_eval_samples", "5"),
            *("--output_dir", str(self.folder / f"run-{self.outputs}")),
            *("--per_device_train_batch_size", str(size), "--gradient_accumulation_steps", str(accumulation)),
        ]
        if layout.starts_ranks:
            flags += ["--nproc_per_node", str(self.ranks)]
        if "--low_memory" not in extra:
            # At 1e-8, Adam scales the rounding noise of a near-zero gradient up to a tenth of a step.
            flags += ["--adam_epsilon", "1e-6"]
        return flags + reference.FIVE_STEPS.split() + extra.split()

    def run(self, layout: Layout, flags: list[str], stop_at: str = "") -> str:
        self.need(*layout.libraries)
        simulated = layout.on_jax and not machine.has_tpu()
        env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(self.jax_devices)} if simulated else {}
        return processes.run([self.path(layout), *flags], self.folder, env, stop_at)

    def measure(self, *arguments: str) -> Any:
        """Call a function of on_device.py."""
        shown = processes.run(["-m", "surefit.diagnosis.on_device", *arguments], self.folder)
        return json.loads(re.findall(r"^result: (.*)", shown, re.MULTILINE)[-1])

    def job(self, layout: Layout, flags: list[str]) -> Job:
        """The run that these flags describe, with its whole batch on one device."""
        opts = make_options(Options, read_flags(Options, flags, layout.script, ""), layout=layout)
        _, _, replicas = self._batch_shape(layout)
        batch = opts.per_device_train_batch_size * replicas
        job = Job(replace(opts, layout=ONE_DEVICE, per_device_train_batch_size=batch))
        job.load_data()
        return job

    def judge(self, layout: Layout, flags: list[str]) -> str:
        """Compare a finished run with the same training in plain transformers."""
        exact = reference.JAX if layout.on_jax else reference.FLOAT32
        tolerance = reference.SIXTEEN_BIT if _ROUNDING.intersection(flags) else exact
        job = self.job(layout, flags)
        actual = reference.outcome_of(job.output_dir)
        closeness = reference.assert_same_outcome(actual, reference.train(job), tolerance)
        return f"{self.where(layout)}: {closeness}"


# The self-test's cases. Each returns a line on what it found, or raises Failed or Skip.


def cases(bench: Bench) -> Iterator[tuple[str, Callable[[Bench], str]]]:
    """A named script is tested alone. On real devices, each script also runs in 16 bits, and resumes."""
    tested = list(bench.paths or layouts.ALL)
    if bench.tasks and bench.paths:  # the named script has a task, and so gets only that case
        tested = []
    half = "bfloat16" if all(gpu.bf16 for gpu in bench.gpus) else "float16"
    for layout in tested:
        yield layout.script, partial(trains, layout=layout)
    for command in bench.tasks:
        yield command.source.name if command.source else "", partial(trains_its_task, command=command)
    for layout in tested:
        gpus_needed = 1 if layout == layouts.ZERO else 2  # offload makes DeepSpeed worth running on one
        has_devices = machine.has_tpu() if layout.on_jax else len(bench.gpus) >= gpus_needed
        if layout != ONE_DEVICE and (bench.paths or has_devices):
            kind = "bfloat16" if layout.on_jax else half
            yield f"{layout.script} in {kind}", partial(trains, layout=layout, extra=VARIANTS[kind])
            yield f"{layout.script} stop and resume", partial(resumes, layout=layout)
    if ONE_DEVICE in tested:
        for name, extra in VARIANTS.items():
            yield name, partial(trains, extra=extra)
        yield "stop and resume", resumes
        yield "export", export
    if not bench.paths:
        yield "attention per document", attention_per_document
        yield "variable-length attention", variable_length_attention
        yield "--activation_offloading", partial(trains, extra="--activation_offloading")
        # This case runs in 16 bits, because only then is the variable-length kernel part of the graph.
        yield "--torch_compile", partial(trains, extra=f"--torch_compile {VARIANTS[half]}")
        yield "bandwidth", bandwidth


def trains(bench: Bench, layout: Layout = ONE_DEVICE, extra: str = "") -> str:
    _skip_if_unsupported(bench, layout, set(extra.split()))
    flags = bench.flags(layout, extra)
    bench.run(layout, flags)
    if not extra:
        bench.plain_runs[layout] = flags
    return bench.judge(layout, flags)


def trains_its_task(bench: Bench, command: Command) -> str:
    """No library is a reference for a task, so compare all devices with one CPU process, a row at a time."""
    task = command.declared_options().task
    assert task and command.source
    rows = [
        row | {"chosen": row["completion"], "rejected": row["prompt"]}
        for row in tiny.pair_rows(9 * bench.ranks)
    ]
    data = tiny.write_rows(bench.folder / "task.jsonl", rows)
    rules = import_module(task.module).Rules()
    flags: dict[str, Any] = {
        "model_name_or_path": bench.model,
        "data_cache_dir": bench.folder / "cache",
        "train_file": data,
        "validation_file": data,
        "max_eval_samples": 3,
        "ignore_check": checks.IDS,
        "adam_epsilon": 1e-6,
    }
    flags |= rules.flags_for_a_tiny_model(bench.other_model, {})
    if "config_name" in flags:  # the task needs another kind of model, and starts it from random weights
        del flags["model_name_or_path"]
    alone = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2 * bench.ranks}
    if command.layout.starts_ranks:
        alone["nproc_per_node"] = 1
        spread = {"per_device_train_batch_size": 2, "nproc_per_node": bench.ranks}
    else:
        spread = {"per_device_train_batch_size": 2 * bench.ranks}
    script = str(Path(command.source.path).absolute())
    outcomes = []
    for own, env in ((spread, {}), (alone, {"CUDA_VISIBLE_DEVICES": ""})):
        bench.outputs += 1
        output = bench.folder / f"run-{bench.outputs}"
        arguments = as_arguments({**flags, **own, "output_dir": output})
        processes.run([script, *arguments, *reference.FIVE_STEPS.split()], bench.folder, env)
        outcomes.append(reference.outcome_of(output))
    closeness = reference.assert_same_outcome(outcomes[0], outcomes[1], reference.TASK)
    return f"{bench.where(command.layout)}, against one CPU process: {closeness}"


def _skip_if_unsupported(bench: Bench, layout: Layout, flags: set[str]) -> None:
    gpu = bench.gpus[0] if bench.gpus and not layout.on_jax else None
    if flags & {"--activation_offloading", "--torch_compile"} and not gpu:
        raise Skip("needs a GPU")
    if flags & {"--bf16", "--low_memory"} and gpu and not gpu.bf16:
        raise Skip(f"the {gpu.name} has no bfloat16")
    if "--tf32" in flags and not (gpu and gpu.tf32):
        raise Skip("needs a GPU that has it")
    needed = {"--lora_rank": "peft", "--load_in_4bit": "bitsandbytes"}
    bench.need(*(library for flag, library in needed.items() if flag in flags))


def resumes(bench: Bench, layout: Layout = ONE_DEVICE) -> str:
    """The signal may arrive in any step, so the last step is chosen only once the run has stopped."""
    flags = bench.flags(layout, "--lr_scheduler_type constant --max_steps 100000 --save_strategy no")
    stopped = re.search(r"stopped after step (\d+)", bench.run(layout, flags, stop_at="step 1/"))
    if not stopped:
        raise Failed("SIGTERM ended the run without a checkpoint")
    flags += ["--max_steps", str(int(stopped[1]) + 3)]
    if f"after step {stopped[1]}" not in bench.run(layout, flags):
        raise Failed(f"the run did not go on from step {stopped[1]}")
    return f"{bench.judge(layout, flags)}, with SIGTERM in step {stopped[1]}"


def export(bench: Bench) -> str:
    """transformers must find the model that trained in the folder, and generate.py must agree with it."""
    if ONE_DEVICE not in bench.plain_runs:
        raise Skip("train_single.py wrote none")
    bench.need("accelerate")
    job = bench.job(ONE_DEVICE, bench.plain_runs[ONE_DEVICE])
    model = reference.load(job.output_dir)
    tokenizer = AutoTokenizer.from_pretrained(job.output_dir)
    logged = reference.metrics(job.output_dir, "eval_loss")[job.steps]
    found = reference.held_out_loss(model, job)
    if not abs(found - logged) <= reference.FLOAT32.loss:
        raise Failed(f"its held-out loss is {found:.6f}, and the run logged {logged:.6f}")

    prompt = tiny.sentences(1)[0]
    answers = bench.folder / "answers.jsonl"
    flags = ["--model_name_or_path", str(job.output_dir), "--prompt", prompt, "--output_file", str(answers)]
    processes.run(
        [str(commands.shipped_script("generate.py")), *flags, "--max_new_tokens", "8"], bench.folder
    )
    turns = [{"role": "user", "content": prompt}]
    ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    new = model.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0, len(ids) :]
    expected = tokenizer.decode(new).removesuffix(tokenizer.eos_token).strip()
    answer = json.loads(answers.read_text("utf-8"))["output"]
    if answer != expected:
        raise Failed(f"generate.py answers {answer!r}, and transformers {expected!r}")
    return "transformers reads it back to the logged loss, and answers as generate.py does"


def attention_per_document(bench: Bench) -> str:
    gap = bench.measure("loop_error")
    if not gap < 1e-4:
        raise Failed(f"differs by {gap:.1%} from attention that keeps the documents apart")
    return f"{bench.where(ONE_DEVICE)}: within {gap:.0e} of masked attention in float64"


def variable_length_attention(bench: Bench) -> str:
    if not (bench.gpus and bench.gpus[0].bf16):
        raise Skip("the kernel needs an A100, an RTX 30 or a later GPU; the loop runs in its place")
    gap = bench.measure("varlen_error")
    if not gap < VARLEN_TOLERANCE:
        raise Failed(f"differs by {gap:.1%} from the loop, which the trainers will use in its place")
    return f"GPU 0: output and gradients within {gap:.1%} of the loop's"


def bandwidth(bench: Bench) -> str:
    if len(bench.gpus) < 2 or bench.ranks < 2:
        raise Skip("needs several GPUs")
    rate = bench.measure("bandwidth", str(bench.ranks), "256")
    return f"{bench.ranks} GPUs: {rate / 1e9:,.1f} GB/s of bus bandwidth in an all-reduce of 256 MiB"

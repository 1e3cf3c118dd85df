"""Run contenders for speed.py and gpu_report.py, and print each one's result as a line of JSON.

python benchmarks/contender.py TASK RANKS CONTENDER[,CONTENDER...] FLAGS
"""

import gc
import json
import os
import pickle
import re
import resource
import runpy
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

from surefit import cli  # before the libraries, which read its settings as they are imported

# isort: split
import peers
import torch
from gpu_report import MARK
from shapes import ROOT, has_weights, random_model
from torch.utils.flop_counter import FlopCounterMode

from surefit import models
from surefit.architectures.weights import TensorFiles
from surefit.base import launch
from surefit.base.errors import Finished, Skip, first_line
from surefit.base.flags import read_flags
from surefit.job import Job
from surefit.options import make_options
from surefit.output.monitor import read_metrics
from surefit.planning import planner, speed
from surefit.run import Run
from surefit.tasks import pairs, rewards

OURS = {  # besides "surefit", which is the task's script as it is
    "surefit/counted": "",  # slowed down by counting its multiplications
    "surefit/fsdp": "train_fsdp.py",
    "surefit/ddp": "train_fsdp.py --fsdp=no_shard",
    "surefit/zero3": "train_deepspeed.py",
}


def make_job(task: str, flags: list[str]) -> Job:
    sys.path.append(str(ROOT))
    options = import_module(f"train_{task}").ScriptOptions
    job = Job(make_options(options, read_flags(options, flags, task, "")))
    job.load_data()
    return job


def flop_counter() -> FlopCounterMode:
    """torch's own knows neither oneDNN's multiplication nor the CPU's attention, half of which is masked."""
    aten = torch.ops.aten

    def attention(query: Any, key: Any, *_: Any, **__: Any) -> int:
        return 2 * query.numel() * (2 * key[2] - query[2])

    formulas = {
        torch.ops.mkldnn._linear_pointwise: lambda x, weight, *_, **__: 2 * x.numel() * weight[0],
        aten.addmm_: lambda _, left, right, *__, **___: 2 * left.numel() * right[1],
        aten._scaled_dot_product_flash_attention_for_cpu: attention,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, *rest, **__: (
            2 * attention(*rest)
        ),
    }
    return FlopCounterMode(display=False, custom_mapping=formulas)


@contextmanager
def without_weight_files() -> Iterator[None]:
    with (
        patch.object(models, "load_whole", random_model),
        patch.object(Job, "require_weight_files", lambda _: TensorFiles([])),
        patch.object(models, "load_with_transformers", side_effect=Skip("the weights are random")),
    ):
        yield


def estimate_of(job: Job) -> float:
    """The planner's peak for the largest micro-batch that the run had, which may be below its limit."""
    if job.fills_micro_batches and not job.opts.task:
        batches = (micro for step in range(1, job.steps + 1) for micro in job.grouped_batches(step))
        job.sizing = job.sizing._replace(tokens=max(len(micro.input_ids) for micro in batches))
    return planner.estimate(job, True).peak


def run_surefit(task: str, job: Job, name: str, flags: list[str], ranks: int) -> dict[str, Any]:
    """The script as a user runs it, up to its export: the peers write none."""
    result: dict[str, Any] = {"seconds": 0.0, "flops": 0}
    steps, complete, record = Run.steps, pairs.Reference.complete, rewards.Record.__call__

    def measured(share: float = 1.0) -> ExitStack:
        stack, start = ExitStack(), time.perf_counter()
        counter = stack.enter_context(flop_counter()) if name == "surefit/counted" else None

        def add() -> None:
            result["seconds"] += share * (time.perf_counter() - start)
            result["flops"] += share * counter.get_total_flops() if counter else 0

        stack.callback(add)
        return stack

    def timed_steps(run: Run) -> Iterator[int]:
        remaining = steps(run)
        yield next(remaining)
        with measured():
            yield from remaining
        if torch.cuda.is_available():
            result["estimate"] = estimate_of(run.job)
        raise Finished(None)

    def timed_reference(reference: pairs.Reference) -> None:  # TRL spends this time in its steps
        with measured((job.steps - 1) / job.steps):
            complete(reference)

    def keeping_samples(own: rewards.Record, step: int, rollout: rewards.Rollout, metrics: Any) -> None:
        (job.output_dir.parent / f"{step}.pickle").write_bytes(pickle.dumps(rollout.completions))
        record(own, step, rollout, metrics)

    script, *own = (OURS.get(name) or f"train_{task}.py").split()
    size = job.opts.per_device_train_batch_size // ranks
    sys.argv = [str(ROOT / script), *flags, f"--per_device_train_batch_size={size}", *own]
    with (
        patch.object(Run, "steps", timed_steps),
        patch.object(pairs.Reference, "complete", timed_reference),
        patch.object(rewards.Record, "__call__", keeping_samples),
        nullcontext() if has_weights(job) else without_weight_files(),
        suppress(Finished),
    ):
        runpy.run_path(sys.argv[0], run_name="__main__")
    return result | {"log": read_metrics(job.output_dir)}


def peak_memory() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    if sys.platform == "linux":  # getrusage would count the parent's memory too
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(task: str, job: Job, name: str, flags: list[str], ranks: int) -> dict[str, Any]:
    if name.startswith("surefit"):
        result = run_surefit(task, job, name, flags, ranks)
    else:
        log, seconds = peers.train(task, job, peers.Setting.of(name), ranks)
        result = {"log": log, "seconds": seconds}
    result["peak"] = peak_memory()
    # GRPO's contenders each draw their own samples, so its work is counted in those.
    sequences = [job.sequences(step) for step in range(2, job.steps + 1)]
    work = sum(len(each) if task == "grpo" else job.train.sequence_lengths[each].sum() for each in sequences)
    result["rate"] = work / result["seconds"]
    if task == "single" and (most := speed.peak_tokens_per_second(job)):
        result["mfu"] = result["rate"] / most / ranks
    return result


def main(task: str, ranks: int, names: list[str], flags: list[str]) -> None:
    """Several contenders in one process are for a GPU, whose peak can be reset between them."""
    if ranks > 1:
        launch.ensure_ranks(ranks)
    job = make_job(task, flags)
    for name in names:
        try:
            result = measure(task, job, name, flags, ranks)
        except torch.OutOfMemoryError as error:
            result = {"failure": first_line(error)}
        if os.environ.get("RANK", "0") == "0":
            show({"name": name} | result)
        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()


def show(result: dict[str, Any]) -> None:
    print(f"\n{MARK}{json.dumps(result, default=float)}", flush=True)


if __name__ == "__main__":
    with cli.messages():
        main(sys.argv[1], int(sys.argv[2]), sys.argv[3].split(","), sys.argv[4:])

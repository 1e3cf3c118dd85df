"""Rehearse a script: run it through a step, a save, a resume and the export, on a small copy of the model.

The copy, or "twin", has the model's architecture, but tiny sizes and random weights.
"""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from filelock import FileLock
from transformers import GenerationConfig
from transformers.utils.logging import disable_progress_bar

from surefit import checks
from surefit.architectures.parts import auto_class
from surefit.architectures.twins import make_twin
from surefit.base import commands, machine
from surefit.base.errors import Failed, Finding, TimedOut, first_line
from surefit.base.flags import as_arguments
from surefit.checks.findings import check, error, note, warning
from surefit.diagnosis import processes
from surefit.job import REHEARSING, Job
from surefit.record import RUN, Record, checkpoints

# The user's flags that a rehearsal leaves out.
_DROPPED = (
    "config_name", "model_revision", "resume_from_checkpoint", "overwrite_output_dir", "overwrite_cache",
    "report_to", "torch_compile", "tf32", "warmup_steps", "early_stopping_patience",
    "base_model", "merge_adapter", "resize_embeddings", "micro_batch_tokens", "push_to_hub",
)  # fmt: skip
# A rehearsal is two runs, and these are keyed by each run's --max_steps.
_STAGES = {1: "in its first step, its save or its export", 3: "when it resumes"}
_PROGRESS = {1: "a step, a save and the export (1 of 2)", 3: "resuming (2 of 2)"}


@check("rehearsal")
def rehearse(job: Job) -> Iterator[Finding]:
    opts = job.opts
    script = opts.source.path if opts.source else str(commands.shipped_script(opts.script))
    disable_progress_bar()
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="surefit-rehearsal-")))
        twin = make_twin(job.config, opts.trust_remote_code)
        twin.generation_config = GenerationConfig()
        twin.save_pretrained(scratch / "twin")
        job.tokenizer.save_pretrained(scratch / "twin")
        own, env = job.rules.rehearsal(job, min(job.devices, len(machine.gpus()) or 8), scratch)
        flags = _flags(job, opts.typed() | own, scratch)
        # Both runs start now, since their imports take longest. Each trains once its lock is released.
        locks, runs = {}, {}
        for steps in _STAGES:
            locks[steps] = cleanup.enter_context(FileLock(scratch / f"{steps}.lock"))
            arguments = [script, *as_arguments(flags | {"max_steps": steps})]
            waiting = env | {REHEARSING: locks[steps].lock_file}
            runs[steps] = cleanup.enter_context(processes.start(arguments, scratch, waiting, Path.cwd()))
        for steps, stage in _STAGES.items():
            print(f"rehearsing {Path(script).name} on a tiny twin: {_PROGRESS[steps]}", file=sys.stderr)
            try:
                locks[steps].release()
                processes.finish(runs[steps], patient=True)
                _check_output(scratch / "run", steps, job)
            except TimedOut as timeout:
                message = f"on a tiny twin of the model, {script} was not rehearsed to its end: {timeout}"
                yield warning(message, "if it hangs, have all ranks make the same calls")
                return
            except Failed as failure:
                cause, _, fix = str(failure).partition("; fix: ")
                message = f"on a tiny twin of the model, {script} fails {stage}: {cause}"
                fix = (
                    fix or "mend that; if the edit needs the real model's sizes, add --ignore_check rehearsal"
                )
                yield error(message, fix)
                return
    yield note(f"{script} trained, saved, resumed and exported a tiny twin of the model")


def _flags(job: Job, flags: dict[str, Any], scratch: Path) -> dict[str, Any]:
    """The user's flags and data, without what needs the real model, the real GPUs or much time."""
    opts = job.opts
    for name in _DROPPED:
        flags.pop(name, None)
    flags |= {"model_name_or_path": scratch / "twin", "output_dir": scratch / "run", "save_strategy": "steps"}
    flags |= {"tokenizer_name": opts.tokenizer_name or opts.model_name_or_path or opts.config_name}
    if opts.adapter:  # the small copy gets a new adapter of the same rank
        flags["lora_rank"] = opts.lora_rank
    if opts.model_revision or opts.adapter:
        del flags["tokenizer_name"]
    flags |= {
        "per_device_train_batch_size": job.copies,
        "per_device_eval_batch_size": 1,
        "save_steps": 1,
        "gradient_accumulation_steps": min(2, opts.gradient_accumulation_steps),
        "logging_strategy": "steps",
        "logging_steps": 1,
        "ignore_check": checks.IDS,  # diagnose.py has already run the checks, on the real model
    }
    return flags | job.task_rules.flags_for_a_tiny_model(scratch / "twin", flags)


def _check_output(output: Path, steps: int, job: Job) -> None:
    if steps not in checkpoints(output):
        raise Failed("it ends without a checkpoint; fix: keep `if run.should_save: run.save()` in the loop")
    record = Record.read(output / RUN)
    if not record or record.finished != steps:
        raise Failed("it ends without exporting the model; fix: call run.finish() after the loop")
    try:
        _, report = auto_class(job.config).from_pretrained(
            output, output_loading_info=True, trust_remote_code=job.opts.trust_remote_code
        )
    except Exception as cause:  # safetensors, JSON and the model each raise their own kinds
        raise Failed(f"transformers cannot load its export: {first_line(cause)}") from None
    if report["missing_keys"]:
        raise Failed(f"its export lacks {min(report['missing_keys'])}")

"""One run of one contender, for speed.py. It prints the result as a line of JSON."""

import json
import os
import re
import resource
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
from speed import make_job

from surefit import distributed, models
from surefit.architectures import lora, quantized
from surefit.architectures.parts import auto_class
from surefit.base import launch
from surefit.job import Job


def run_surefit(job: Job, flags: list[str], mode: str, ranks: int) -> tuple[list[float], float]:
    one_at_a_time = f"--gradient_accumulation_steps={job.global_batch} --group_by_tokens=false"
    script, *own = {
        "default": "train_single",
        "1xN": f"train_single --per_device_train_batch_size=1 {one_at_a_time}",
        "fsdp": "train_fsdp",
        "ddp": "train_fsdp --fsdp=no_shard",
        "zero3": "train_deepspeed",
    }[mode].split()
    size = job.opts.per_device_train_batch_size // ranks
    sys.argv = [f"{script}.py", *flags, f"--per_device_train_batch_size={size}", *own]
    runpy.run_module(script, run_name="__main__")
    rows = [json.loads(line) for line in (job.output_dir / "metrics.jsonl").read_text().splitlines()]
    return [row["loss"] for row in rows], sum(row["tokens"] / row["tokens_per_second"] for row in rows[1:])


def peer_model(job: Job) -> Any:
    """From transformers and peft, with the adapter that surefit starts from."""
    opts, settings = job.opts, {"config": job.training_config(), "dtype": models.weight_dtype(job)}
    if opts.load_in_4bit:
        settings["quantization_config"] = quantized.nf4(
            getattr(torch, opts.arithmetic), opts.use_bnb_nested_quant
        )
        settings["device_map"] = {"": models.best_device()}
    model = auto_class(job.config).from_pretrained(opts.model_name_or_path, **settings)
    if not opts.lora_rank:
        return model
    import peft

    adapted = peft.get_peft_model(model, lora._new_config(model, opts))
    lora.set_initial_values(model, opts.seed)
    return adapted


def run_peer(job: Job, library: str, mode: str, ranks: int) -> tuple[list[float], float]:
    import datasets
    import transformers

    opts, tokenizer = job.opts, job.tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    steps = [job.train.batch(job.sequences(step)).documents() for step in range(1, job.steps + 1)]
    if len(set(map(len, steps))) > 1:
        sys.exit("the steps hold different numbers of documents; use data with one document per sequence")
    rows = [{"input_ids": ids.tolist(), "labels": labels.tolist()} for step in steps for ids, labels in step]
    share = len(steps[0]) // ranks
    size = 1 if mode == "1xN" else share // opts.gradient_accumulation_steps
    settings: dict[str, Any] = {
        name: getattr(opts, name)
        for name in ("output_dir", "max_steps", "learning_rate", "fp16", "bf16", "torch_compile")
    }
    settings |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": share // size}
    settings |= {"train_sampling_strategy": "sequential", "logging_steps": 1, "save_strategy": "no"}
    settings |= {"report_to": "none", "disable_tqdm": True}
    settings["optim"] = "adamw_torch_fused" if opts.optim == "adamw_torch" else opts.optim
    settings["use_cpu"] = models.best_device().type == "cpu"  # or it refuses --bf16 there
    if mode != "padded" or opts.gradient_checkpointing:  # TRL turns it on by default
        settings["gradient_checkpointing"] = opts.gradient_checkpointing
    if ranks > 1:
        distributed.join()  # through a file, on loopback
        settings |= {"fsdp": True, "fsdp_config": {"version": 2}} if mode == "fsdp" else {}
        settings["ddp_find_unused_parameters"] = False
    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: Any, **__: Any) -> None:  # logging waits for the device
            ends.append(time.perf_counter())

    model = peer_model(job)
    shared = {"model": model, "train_dataset": datasets.Dataset.from_list(rows), "callbacks": [Clock()]}
    if library == "trl":
        import trl

        config = trl.SFTConfig(**settings, padding_free=mode == "flat", max_length=None)
        trainer = trl.SFTTrainer(args=config, processing_class=tokenizer, **shared)
    else:
        flat = mode == "flat"
        collator = (
            transformers.DataCollatorWithFlattening()
            if flat
            else transformers.DataCollatorForSeq2Seq(tokenizer)
        )
        trainer = transformers.Trainer(
            args=transformers.TrainingArguments(**settings), data_collator=collator, **shared
        )
    if mode == "fsdp" and not trainer.is_fsdp_enabled:
        sys.exit("accelerate does not use FSDP on this device")
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row], ends[job.steps - 1] - ends[0]


def peak_memory() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    if sys.platform == "linux":  # getrusage would count the parent's memory too
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(contender: str, ranks: int, flags: list[str]) -> None:
    library, mode = contender.split("/")
    if ranks > 1:
        launch.ensure_ranks(ranks)
    job = make_job(flags)
    is_ours = library == "surefit"
    losses, seconds = run_surefit(job, flags, mode, ranks) if is_ours else run_peer(job, library, mode, ranks)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps({"losses": losses, "seconds": seconds, "peak": peak_memory()}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3:])

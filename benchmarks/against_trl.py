"""A task's script against TRL's trainer, or Seq2SeqTrainer: the same numbers, and speed and memory.

    pip install -r benchmarks/requirements.txt
    python benchmarks/against_trl.py dpo --model_name_or_path MODEL --train_file PAIRS --max_steps 4
    python benchmarks/against_trl.py grpo --model_name_or_path MODEL --train_file ROWS --reward_funcs F.py:F
    python benchmarks/against_trl.py seq2seq --model_name_or_path MODEL --train_file ROWS

Each runs in a process of its own, on the same rows in the same steps. The first step is not timed. TRL keeps
its default of gradient checkpointing, unless --plain is given. With --same_samples, TRL's GRPO trains on our
samples, which shows whether the gradients agree; without it, each samples for itself, which shows the speed.
"""

import json
import pickle
import runpy
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from typing import Any

from contender import peak_memory, peer_model

from surefit.base.flags import read_flags
from surefit.data.schema import IGNORED
from surefit.data.seq2seq import sides
from surefit.job import Job
from surefit.options import make_options
from surefit.output.monitor import read_metrics
from surefit.tasks import rewards

OWN_FLAGS = ("--plain", "--same_samples")
Log = tuple[list[dict[str, Any]], float]  # each step's numbers, and the seconds of all but the first


def run_surefit(task: str, job: Job, flags: list[str]) -> Log:
    from surefit.tasks.pairs import Reference

    record, complete, seconds = rewards.Record.__call__, Reference.complete, [0.0]

    def keeping_samples(self: Any, step: int, rollout: rewards.Rollout, metrics: Any) -> None:
        (job.output_dir.parent / f"{step}.pickle").write_bytes(pickle.dumps(rollout.completions))
        record(self, step, rollout, metrics)

    def timed_reference(self: Any) -> None:  # TRL spends this time in its steps
        start = time.perf_counter()
        complete(self)
        seconds[0] = (time.perf_counter() - start) * (job.steps - 1) / job.steps

    rewards.Record.__call__, Reference.complete = keeping_samples, timed_reference  # type: ignore[method-assign]
    sys.argv = [f"train_{task}.py", *flags]
    runpy.run_module(f"train_{task}", run_name="__main__")
    rows = read_metrics(job.output_dir)
    return rows, seconds[0] + sum(row["tokens"] / row["tokens_per_second"] for row in rows[1:])


def dpo_trainer(job: Job, settings: dict[str, Any], **shared: Any) -> Any:
    import datasets
    import trl

    class Tokenized(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
            return dataset

    rows = []
    for step in range(1, job.steps + 1):
        documents = job.train.batch(job.sequences(step)).documents()
        for (ids, chosen), (_, rejected) in zip(documents[::2], documents[1::2], strict=True):
            answers = {"chosen_ids": chosen[chosen != IGNORED], "rejected_ids": rejected[rejected != IGNORED]}
            rows.append({"prompt_ids": ids[: (chosen != IGNORED).argmax()], **answers})
    settings |= {"loss_type": list(job.opts.loss_type), "loss_weights": list(job.opts.loss_weights) or None}
    config = trl.DPOConfig(**settings, max_length=None, train_sampling_strategy="sequential")
    return Tokenized(args=config, train_dataset=datasets.Dataset.from_list(rows), **shared)


def grpo_trainer(job: Job, settings: dict[str, Any], replays: bool, **shared: Any) -> Any:
    import datasets
    import trl

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, *_: Any, **__: Any) -> Any:
            groups = pickle.loads(
                (job.output_dir.parent / f"{self.state.global_step + 1}.pickle").read_bytes()
            )
            return [each.ids for group in groups for each in group], None, None

    opts, judge = job.opts, rewards.Judge(job)
    steps = (judge.rows(job.train, job.sequences(step)[:: job.copies]) for step in range(1, job.steps + 1))
    rows = [row.columns | {"prompt": row.turns} for step in steps for row in step]
    named = (name.rpartition(":") for name in opts.reward_funcs)
    shared["reward_funcs"] = [runpy.run_path(path)[function] for path, _, function in named]
    names = (
        "num_generations",
        "max_completion_length",
        "temperature",
        "scale_rewards",
        "mask_truncated_completions",
    )
    config = trl.GRPOConfig(
        **settings, **{name: getattr(opts, name) for name in names}, shuffle_dataset=False
    )
    kind = Replaying if replays else trl.GRPOTrainer
    return kind(args=config, train_dataset=datasets.Dataset.from_list(rows), **shared)


def seq2seq_trainer(job: Job, settings: dict[str, Any], **shared: Any) -> Any:
    import transformers

    steps = (job.train.batch(job.sequences(step)).documents() for step in range(1, job.steps + 1))
    pairs = (sides(*document) for documents in steps for document in documents)
    rows = [{"input_ids": source.tolist(), "labels": target.tolist()} for source, target, _ in pairs]
    config = transformers.Seq2SeqTrainingArguments(**settings, train_sampling_strategy="sequential")
    collator = transformers.DataCollatorForSeq2Seq(job.tokenizer, shared["model"])
    return transformers.Seq2SeqTrainer(args=config, train_dataset=rows, data_collator=collator, **shared)


def run_trl(task: str, job: Job, own: list[str]) -> Log:
    import transformers

    names = ["max_steps", "learning_rate", "adam_epsilon", "fp16", "bf16"] + ["beta"] * (task != "seq2seq")
    names += ["per_device_train_batch_size", "gradient_accumulation_steps"]
    settings: dict[str, Any] = {name: getattr(job.opts, name) for name in names}
    settings |= {"output_dir": job.output_dir, "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    settings |= {"disable_tqdm": True, "use_cpu": not transformers.utils.is_torch_cuda_available()}
    settings |= {"gradient_checkpointing": False} if "--plain" in own else {}
    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    model = peer_model(job)
    model.config.use_cache = True  # for its sampler
    job.tokenizer.pad_token = job.tokenizer.pad_token or job.tokenizer.eos_token
    shared = {"model": model, "processing_class": job.tokenizer, "callbacks": [Clock()]}
    if task == "dpo":
        trainer = dpo_trainer(job, settings, **shared)
    elif task == "seq2seq":
        trainer = seq2seq_trainer(job, settings, **shared)
    else:
        trainer = grpo_trainer(job, settings, "--same_samples" in own, **shared)
    trainer.train()
    return [row for row in trainer.state.log_history if "loss" in row], ends[job.steps - 1] - ends[0]


def run_one(contender: str, task: str, *arguments: str) -> None:
    flags = [each for each in arguments if each not in OWN_FLAGS]
    options = import_module(f"train_{task}").ScriptOptions
    job = Job(make_options(options, read_flags(options, flags, task, "")))
    job.load_data()
    rows, seconds = (
        run_trl(task, job, list(arguments)) if contender == "trl" else run_surefit(task, job, flags)
    )
    rate = job.global_batch * (job.steps - 1) / seconds
    print(json.dumps({"rows": rows, "rate": rate, "peak": peak_memory()}))


def compare(task: str, *flags: str) -> None:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in ("surefit", "trl"):
            command = [sys.executable, __file__, name, task, "--max_steps=4", *flags, "--save_strategy=no"]
            done = subprocess.run([*command, f"--output_dir={folder}/{name}"], capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{name} failed:\n{done.stderr[-3000:]}")
            results[name] = json.loads(done.stdout.splitlines()[-1])
    ours, theirs = results.values()
    for name, result in results.items():
        rate, peak, unit = result["rate"], result["peak"], "pairs" if task != "grpo" else "completions"
        speed = f"{rate:.3g} {unit}/s ({rate / theirs['rate']:.2f})"
        print(f"{name}: {speed}, {peak / 2**30:.2f} GiB ({peak / theirs['peak']:.2f})")
    # With accumulation, Seq2SeqTrainer adds up its micro-batches' means, so its numbers are not compared.
    if task == "dpo" or "--same_samples" in flags:
        steps = list(zip(ours["rows"], theirs["rows"], strict=True))
        loss = max(abs(a["loss"] - b["loss"]) for a, b in steps)
        norm = max(abs(a["grad_norm"] - b["grad_norm"]) / (b["grad_norm"] or 1) for a, b in steps)
        print(f"the losses differ by at most {loss:.0e}, and the gradient norms by {norm:.0e} of theirs")


if __name__ == "__main__":
    (run_one if sys.argv[1] in ("surefit", "trl") else compare)(*sys.argv[1:])

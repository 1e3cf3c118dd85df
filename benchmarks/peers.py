"""transformers' and TRL's trainers, set up to train on the rows and steps of one of our jobs."""

import os
import pickle
import runpy
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from shapes import has_weights, random_model

from surefit import distributed, models
from surefit.architectures import lora, quantized
from surefit.architectures.parts import auto_class
from surefit.data.schema import IGNORED
from surefit.data.seq2seq import sides
from surefit.data.templates import Tokens
from surefit.job import Job
from surefit.kernels import cuda
from surefit.tasks import rewards


class Setting(NamedTuple):
    """Written as `trl/4+joined+checkpointing`: a library, the rows of a micro-batch, and any switches.

    joined: a micro-batch is one row with no padding. checkpointing: of gradients. precomputed: DPO's
    reference is computed before training. replayed: GRPO trains on our samples. fsdp: in place of DDP.
    """

    library: str
    rows: int
    switches: list[str]

    @staticmethod
    def of(name: str) -> "Setting":
        library, _, rest = name.partition("/")
        rows, *switches = rest.split("+")
        return Setting(library, int(rows), switches)


def train(task: str, job: Job, setting: Setting, ranks: int) -> tuple[list[dict[str, Any]], float]:
    """Each step's logged numbers, and the seconds of all steps but the first."""
    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: Any, **__: Any) -> None:  # logging waits for the device
            ends.append(time.perf_counter())

    cuda.set_arithmetic(models.best_device(), job.opts.tf32)  # as ours, without cuDNN's plan for each length
    job.tokenizer.pad_token = job.tokenizer.pad_token or job.tokenizer.eos_token
    arguments = _arguments(job, setting, ranks)
    shared = {"model": _model(job), "processing_class": job.tokenizer, "callbacks": [Clock()]}
    build = {"single": _supervised, "dpo": _dpo, "grpo": _grpo, "seq2seq": _seq2seq}[task]
    trainer = build(job, setting, arguments, shared)
    if "fsdp" in setting.switches and not trainer.is_fsdp_enabled:
        sys.exit("accelerate does not use FSDP on this device")
    trainer.train()
    beforehand = getattr(trainer, "reference_seconds", 0) * (job.steps - 1) / job.steps
    return [row for row in trainer.state.log_history if "loss" in row], beforehand + ends[
        job.steps - 1
    ] - ends[0]


def _arguments(job: Job, setting: Setting, ranks: int) -> dict[str, Any]:
    opts = job.opts
    names = ("output_dir", "max_steps", "learning_rate", "adam_epsilon", "fp16", "bf16", "torch_compile")
    arguments = {name: getattr(opts, name) for name in names} | {
        "per_device_train_batch_size": setting.rows,
        "gradient_accumulation_steps": job.global_batch // ranks // setting.rows,
        "gradient_checkpointing": opts.gradient_checkpointing or "checkpointing" in setting.switches,
        "optim": "adamw_torch_fused" if opts.optim == "adamw_torch" else opts.optim,
        "use_cpu": models.best_device().type == "cpu",  # or it refuses --bf16 there
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    # Otherwise the second length would be compiled within the timed steps.
    os.environ["ACCELERATE_DYNAMO_USE_DYNAMIC"] = "1"
    if ranks > 1:
        distributed.join()  # through a file, on loopback
        arguments["ddp_find_unused_parameters"] = False
    if "fsdp" in setting.switches:
        arguments |= {"fsdp": True, "fsdp_config": {"version": 2}}
    return arguments


def _model(job: Job) -> Any:
    """From transformers and peft, with the adapter that surefit starts from."""
    opts, settings = job.opts, {"config": job.training_config(), "dtype": models.weight_dtype(job)}
    if opts.load_in_4bit:
        arithmetic = getattr(torch, opts.arithmetic)
        settings["quantization_config"] = quantized.nf4(arithmetic, opts.use_bnb_nested_quant)
        settings["device_map"] = {"": models.best_device()}
    if has_weights(job):
        model = auto_class(job.config).from_pretrained(opts.model_name_or_path, **settings)
    else:
        model = random_model(job, models.best_device())
    if not opts.lora_rank:
        return model
    import peft

    adapted = peft.get_peft_model(model, lora._new_config(model, opts))
    lora.set_initial_values(model, opts.seed)
    return adapted


def _documents(job: Job) -> Iterator[Tokens]:
    for step in range(1, job.steps + 1):
        yield from job.train.batch(job.sequences(step)).documents()


def _dataset(rows: list[dict[str, Any]]) -> Any:
    import datasets

    return datasets.Dataset.from_list(rows)


def _supervised(job: Job, setting: Setting, arguments: dict[str, Any], shared: dict[str, Any]) -> Any:
    rows = [{"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in _documents(job)]
    if len(rows) != job.steps * job.global_batch:
        sys.exit("the steps hold different numbers of documents; use data with one document per sequence")
    is_joined = "joined" in setting.switches
    if setting.library == "trl":
        import trl

        config = trl.SFTConfig(**arguments, padding_free=is_joined, max_length=None)
        return trl.SFTTrainer(args=config, train_dataset=_dataset(rows), **shared)
    if is_joined:
        shared["data_collator"] = transformers.DataCollatorWithFlattening()
    else:
        shared["data_collator"] = transformers.DataCollatorForSeq2Seq(job.tokenizer)
    return transformers.Trainer(
        args=transformers.TrainingArguments(**arguments), train_dataset=rows, **shared
    )


def _dpo(job: Job, setting: Setting, arguments: dict[str, Any], shared: dict[str, Any]) -> Any:
    import trl

    class Tokenized(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
            return dataset

        def _precompute_ref_logps(self, *given: Any, **named: Any) -> Any:
            start = time.perf_counter()
            dataset = super()._precompute_ref_logps(*given, **named)
            self.reference_seconds = time.perf_counter() - start
            return dataset

    opts, documents, rows = job.opts, list(_documents(job)), []
    for (ids, chosen), (_, rejected) in zip(documents[::2], documents[1::2], strict=True):
        answers = {"chosen_ids": chosen[chosen != IGNORED], "rejected_ids": rejected[rejected != IGNORED]}
        rows.append({"prompt_ids": ids[: (chosen != IGNORED).argmax()], **answers})
    config = trl.DPOConfig(
        **arguments,
        beta=opts.beta,
        loss_type=list(opts.loss_type),
        loss_weights=list(opts.loss_weights) or None,
        precompute_ref_log_probs="precomputed" in setting.switches,
        max_length=None,
    )
    return Tokenized(args=config, train_dataset=_dataset(rows), **shared)


def _grpo(job: Job, setting: Setting, arguments: dict[str, Any], shared: dict[str, Any]) -> Any:
    import trl

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, *_: Any, **__: Any) -> Any:
            kept = job.output_dir.parent / f"{self.state.global_step + 1}.pickle"
            return [each.ids for group in pickle.loads(kept.read_bytes()) for each in group], None, None

    opts, judge = job.opts, rewards.Judge(job)
    steps = (judge.rows(job.train, job.sequences(step)[:: job.copies]) for step in range(1, job.steps + 1))
    rows = [row.columns | {"prompt": row.turns} for step in steps for row in step]
    named = (name.rpartition(":") for name in opts.reward_funcs)
    shared["reward_funcs"] = [runpy.run_path(path)[function] for path, _, function in named]
    shared["model"].config.use_cache = True  # for its sampler
    names = "beta num_generations max_completion_length temperature scale_rewards mask_truncated_completions"
    arguments |= {name: getattr(opts, name) for name in names.split()}
    del arguments["train_sampling_strategy"]
    kind = Replaying if "replayed" in setting.switches else trl.GRPOTrainer
    return kind(
        args=trl.GRPOConfig(**arguments, shuffle_dataset=False), train_dataset=_dataset(rows), **shared
    )


def _seq2seq(job: Job, _: Setting, arguments: dict[str, Any], shared: dict[str, Any]) -> Any:
    pairs = (sides(*document) for document in _documents(job))
    rows = [{"input_ids": source.tolist(), "labels": target.tolist()} for source, target, _ in pairs]
    shared["data_collator"] = transformers.DataCollatorForSeq2Seq(job.tokenizer, shared["model"])
    config = transformers.Seq2SeqTrainingArguments(**arguments)
    return transformers.Seq2SeqTrainer(args=config, train_dataset=rows, **shared)

"""What makes two runs the same run."""

import copy
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    PreTrainedModel,
)

from surefit.architectures import adapters
from surefit.architectures.lora import ALL_LINEAR, SCALING
from surefit.architectures.parts import is_multimodal
from surefit.architectures.weights import empty_model
from surefit.base import storage
from surefit.base.errors import UserError
from surefit.base.flags import as_arguments, flags_of
from surefit.data.batches import Split
from surefit.job import Job
from surefit.options import Options

_SETTINGS = (
    "learning_rate", "lr_scheduler_type", "warmup_steps", "warmup_ratio", "weight_decay", "adam_beta1",
    "adam_beta2", "adam_epsilon", "max_grad_norm", "dropout", "fp16", "bf16", "low_memory", "torch_dtype",
    "tf32", "keep_column", "lora_dropout",
)  # fmt: skip
ROWS = "set of training rows that are not held out"
_HASHED = ("data", ROWS, "tokenizer", "template", "architecture", "teacher")
# Each is recorded twice: by samples, as the first releases did, and by all its bytes.
_WEIGHTS = ("model", "frozen model", "starting adapter")
_WHOLE = "whole "


def teachers_of(opts: Options) -> list[str]:
    """The run's teacher, if it has one, and its base if it is an adapter."""
    if not (name := getattr(opts, "teacher_model_name_or_path", None)):
        return []
    with suppress(UserError):  # the `teacher` check tells of one that cannot be found
        if settings := adapters.settings_of(name):
            return [name, adapters.base_of(name, settings, None)[0]]
    return [name]


def _weight_files(model: str) -> list[Path]:
    patterns = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
    found = sorted(path for pattern in patterns for path in Path(model).glob(pattern))
    return [path for path in found if os.access(path, os.R_OK)]  # `missing-weights` tells of the others


def _sampled_hash(model: str | None) -> str | None:
    """A Hub name, or samples from all over a folder's weights."""
    if not model or not os.path.isdir(model):
        return model
    samples = []
    for path in _weight_files(model):
        with open(path, "rb") as file:
            size = path.stat().st_size
            samples += [os.pread(file.fileno(), 64, size * part // 256).hex() for part in range(256)]
    return storage.hash_value(samples)


def _whole_hash(model: str | None) -> str | None:
    """A Hub name, or a hash of a folder's weights: a folder can be moved, or trained anew."""
    if not model or not os.path.isdir(model):
        return model
    return storage.hash_value(list(map(storage.hash_file_once, _weight_files(model))))


@cache
def released_skeleton(job: Job) -> PreTrainedModel:
    """The model as release 0.1 built it from the config alone, which is what its runs are known by."""
    config = job.declared_config
    is_untied = getattr(config, "tie_word_embeddings", None) != getattr(
        job.config, "tie_word_embeddings", None
    )
    if hasattr(job.config, "_has_own_head"):  # which shows only once the weights are downloaded
        return empty_model(config, job.opts.trust_remote_code)
    if not (is_untied or is_multimodal(config)):
        return job.skeleton
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:  # it had none; this one is the same before a download
        return empty_model(config, job.opts.trust_remote_code)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(config), trust_remote_code=job.opts.trust_remote_code
        )


def _adapter(opts: Options) -> int | str:
    """The rank, as release 0.1 recorded it, with whatever that release would have done otherwise."""
    targets = set(opts.lora_target_modules)
    others = {
        "lora_alpha": opts.lora_alpha != SCALING * opts.lora_rank
        and opts.lora_alpha
        and float(opts.lora_alpha),
        "lora_target_modules": tuple(sorted(targets)) if targets != {ALL_LINEAR} else (),
        "use_peft": opts.use_peft and not opts.lora_target_modules,
        "lora_modules_to_save": tuple(sorted(opts.lora_modules_to_save)),
    }
    others |= {name: getattr(opts, name) for name in ("use_rslora", "load_in_4bit", "use_bnb_nested_quant")}
    flags = as_arguments({name: value for name, value in others.items() if value})
    return f"{opts.lora_rank} with {' '.join(flags)}" if flags else opts.lora_rank


def data_hash(split: Split) -> str:
    return "+".join(source.cache.manifest["parts"]["data"] for source in split.sources)


def tokens_hash(split: Split) -> str:
    files = [source.cache.manifest["files"] for source in split.sources]
    return storage.hash_value([(hashes["ids.bin"], hashes["labels.bin"]) for hashes in files])


def identity(job: Job) -> dict[str, dict[str, Any]]:
    """`fixed` must hold for a checkpoint to make sense. `settings` may change, but only on request.

    `reading` and `defaults` are not compared: a run that resumes takes them over.
    """
    opts, parts = job.opts, job.train.cache.manifest["parts"]
    model = _sampled_hash(opts.model_name_or_path)
    if opts.model_revision not in (None, "main"):
        model = f"{model}@{opts.model_revision}"
    shapes = [(name, tuple(parameter.shape)) for name, parameter in released_skeleton(job).named_parameters()]
    columns = [opts.text_column, opts.prompt_column, opts.response_column]
    fixed = {
        "data": data_hash(job.train),
        "tokenizer": parts["tokenizer"],
        "template": parts["template"] if job.has_examples else None,
        "architecture": storage.hash_value(shapes),
        "global batch": job.global_batch,
        "checkpoint kind": "JAX" if opts.layout.on_jax else "torch",
        "columns": [name for name in columns if name],
        "--block_size": job.block_size,
        "frozen model": model if opts.lora_rank else None,  # a LoRA checkpoint does not hold it
    }
    for name in ("seed", "packing", "train_on_prompt", "max_train_samples", "validation_split_percentage"):
        fixed[f"--{name}"] = getattr(opts, name)
    fixed |= {"--encoding": opts.encoding, "--optim": opts.optim, "--lora_rank": _adapter(opts)}
    # Training rows that are held out too are left out, so other validation data can change them.
    numbers = (np.unique(source.cache.rows["number"][source.rows]) for source in job.train.sources)
    fixed[ROWS] = storage.hash_parts(numbers)
    fixed["starting adapter"] = _sampled_hash(opts.adapter)
    fixed[_WHOLE + "starting adapter"] = _whole_hash(opts.adapter)
    fixed[_WHOLE + "frozen model"] = _whole_hash(opts.model_name_or_path) if opts.lora_rank else None
    fixed["--ignore_field"] = sorted(opts.ignore_field)
    fixed["--mix"] = [round(weight / sum(opts.weights.values()), 9) for weight in opts.weights.values()]
    fixed["--resize_embeddings"] = opts.resize_embeddings
    settings = {"model": model, "DeepSpeed scheduler": job.rules.scheduler}
    settings[_WHOLE + "model"] = _whole_hash(opts.model_name_or_path)
    if teachers := teachers_of(opts):
        settings["teacher"] = list(map(_whole_hash, teachers))
    values = opts.values()
    own = [name for name in values if name not in flags_of(Options)]  # the script's
    settings |= {f"--{name}": values[name] for name in (*_SETTINGS, *own)}
    reading = {"rules": job.reading.rules, "cuts": job.reading.cuts, "day": job.reading.day.isoformat()}
    reading["tokens"] = tokens_hash(job.train)
    return {"fixed": fixed, "settings": settings, "reading": reading, "defaults": job.defaults}


def differences(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Entries that an older release did not record are not compared."""
    found = []
    for key, value in now.items():
        if key in then and then[key] != value:
            name = key.removeprefix(_WHOLE)
            is_hashed = name in _HASHED + _WEIGHTS
            found.append(f"the {name} changed" if is_hashed else f"{name} was {then[key]} and is now {value}")
    return list(dict.fromkeys(found))


def vocabulary_hash(job: Job) -> str:
    return storage.hash_value(job.tokenizer.get_vocab())


def validation_hash(split: Split | None) -> str | None:
    return None if split is None else storage.hash_value([data_hash(split), int(split.targets.sum())])

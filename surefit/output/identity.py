"""What makes two runs the same run, so that one may resume from the other's checkpoints.

The "fixed" part of an identity can never change on a resume. The "settings" can, if the user asks for that
with --resume_from_checkpoint.
"""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from surefit import releases
from surefit.architectures import adapters, hub
from surefit.architectures.lora import ALL_LINEAR, SCALING
from surefit.base import libraries, storage
from surefit.base.errors import UserError
from surefit.base.flags import as_arguments, flags_of
from surefit.data.batches import Split
from surefit.job import Job
from surefit.options import Options
from surefit.record import Identity, Record

_SETTINGS = (
    "learning_rate", "lr_scheduler_type", "warmup_steps", "warmup_ratio", "weight_decay", "adam_beta1",
    "adam_beta2", "adam_epsilon", "max_grad_norm", "dropout", "fp16", "bf16", "low_memory", "torch_dtype",
    "tf32", "keep_column", "lora_dropout",
)  # fmt: skip
ROWS = "set of training rows that are not held out"
_HASHED = ("data", ROWS, "tokenizer", "template", "architecture", "teacher")
# Each of these is recorded twice: by a hash of samples, which all stored runs have, and of all its bytes.
_WEIGHTS = ("model", "frozen model", "starting adapter")
_WHOLE = "whole "


def teachers_of(opts: Options) -> list[str]:
    """The run's teacher, if it has one, and the teacher's base if the teacher is an adapter."""
    name = getattr(opts, "teacher_model_name_or_path", None)
    if not name:
        return []
    with suppress(UserError):  # the `teacher` check reports a teacher that cannot be found
        if settings := adapters.settings_of(name):
            return [name, adapters.base_of(name, settings, None)[0]]
    return [name]


def _whole_hash(weight_files: list[Path]) -> str:
    return storage.hash_value(list(map(storage.hash_file_once, weight_files)))


def _weights(model: str | None, hashed: Callable[[list[Path]], str] = _whole_hash) -> str | None:
    """A Hub model's name, or a hash of a folder's weights, since a folder can be moved or overwritten."""
    if not model or not os.path.isdir(model):
        return model
    patterns = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
    found = sorted(path for pattern in patterns for path in Path(model).glob(pattern))
    # The `missing-weights` check reports the files that cannot be read.
    return hashed([path for path in found if os.access(path, os.R_OK)])


def _adapter(opts: Options) -> int | str:
    """The rank, with the flags that differ from those of a plain --lora_rank."""
    targets = set(opts.lora_target_modules)
    alpha = opts.lora_alpha
    others = {
        "lora_alpha": float(alpha) if alpha and alpha != SCALING * opts.lora_rank else None,
        "lora_target_modules": tuple(sorted(targets)) if targets != {ALL_LINEAR} else (),
        "use_peft": opts.use_peft and not opts.lora_target_modules,
        "lora_modules_to_save": tuple(sorted(opts.lora_modules_to_save)),
    }
    others |= {name: getattr(opts, name) for name in ("use_rslora", "load_in_4bit", "use_bnb_nested_quant")}
    flags = as_arguments({name: value for name, value in others.items() if value})
    return f"{opts.lora_rank} with {' '.join(flags)}" if flags else opts.lora_rank


def data_hash(split: Split) -> str:
    return "+".join(source.cache.key["data"] for source in split.sources)


def tokens_hash(split: Split) -> str:
    return storage.hash_value([source.cache.hashes for source in split.sources])


def identity(job: Job) -> Identity:
    opts = job.opts
    parts = job.train.cache.key
    model = _weights(opts.model_name_or_path, releases.sampled_hash)
    if opts.model_revision not in (None, "main"):
        model = f"{model}@{opts.model_revision}"
    shapes = [(name, tuple(parameter.shape)) for name, parameter in job.first_skeleton.named_parameters()]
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
        "frozen model": model if opts.lora_rank else None,  # a LoRA checkpoint does not hold the base
    }
    for name in ("seed", "packing", "train_on_prompt", "max_train_samples", "validation_split_percentage"):
        fixed[f"--{name}"] = getattr(opts, name)
    fixed |= {"--encoding": opts.encoding, "--optim": opts.optim, "--lora_rank": _adapter(opts)}
    # A training row that is also held out is not trained on, so other validation data can change this set.
    numbers = (np.unique(source.cache.rows["number"][source.rows]) for source in job.train.sources)
    fixed[ROWS] = storage.hash_parts(numbers)
    fixed["starting adapter"] = _weights(opts.adapter, releases.sampled_hash)
    fixed[_WHOLE + "starting adapter"] = _weights(opts.adapter)
    fixed[_WHOLE + "frozen model"] = _weights(opts.model_name_or_path) if opts.lora_rank else None
    fixed["--ignore_field"] = sorted(opts.ignore_field)
    fixed["--mix"] = [round(weight / sum(opts.weights.values()), 9) for weight in opts.weights.values()]
    fixed["--resize_embeddings"] = opts.resize_embeddings
    settings: dict[str, Any] = {"model": model, "DeepSpeed scheduler": job.rules.scheduler}
    settings[_WHOLE + "model"] = _weights(opts.model_name_or_path)
    if teachers := teachers_of(opts):
        settings["teacher"] = list(map(_weights, teachers))
    values = opts.values()
    of_the_script = [name for name in values if name not in flags_of(Options)]
    settings |= {f"--{name}": values[name] for name in (*_SETTINGS, *of_the_script)}
    encodings = {file.name: file.seen for cache in job.caches for file in cache.tally.flaws("encoding")}
    reading = job.reading._replace(tokens=tokens_hash(job.train), encodings=encodings)
    return Identity(fixed=fixed, settings=settings, reading=reading._asdict(), defaults=job.defaults)


def record_for(job: Job) -> Record:
    """The part of the record that the job decides. `OutputFolder.prepare` adds an earlier run's part."""
    opts, code = job.opts, job.code
    # A copy of a script is known by its whole path.
    script = os.path.abspath(opts.source.path) if opts.source and opts.is_a_copy else opts.script
    return Record(
        identity(job),
        vocabulary=vocabulary_hash(job),
        options={"script": opts.layout.script, "adapter": opts.adapter} | opts.values(),
        command={"script": script, "flags": json.loads(json.dumps(opts.typed(), default=str))},
        directory=str(Path.cwd()),
        source={"name": code.name, "hash": code.hash} if code else None,
        imported_code=job.imported_code,
        commits=hub.commits(),
        versions=libraries.versions(),
        passes=max(job.passes),
        reads_rows=opts.reads_rows,
        written={},
    )


def differences(earlier: Record, wanted: Record, part: Literal["fixed", "settings"]) -> list[str]:
    """Describe each change in this part of the identity. An entry that the earlier run lacks is skipped."""
    found = []
    then = earlier.identity[part]
    for key, value in wanted.identity[part].items():
        if key in then and then[key] != value:
            name = key.removeprefix(_WHOLE)
            is_hashed = name in _HASHED + _WEIGHTS
            found.append(f"the {name} changed" if is_hashed else f"{name} was {then[key]} and is now {value}")
    return list(dict.fromkeys(found))


def vocabulary_hash(job: Job) -> str:
    return storage.hash_value(job.tokenizer.get_vocab())


def validation_hash(split: Split | None) -> str | None:
    return None if split is None else storage.hash_value([data_hash(split), int(split.targets.sum())])

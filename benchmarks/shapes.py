"""Real models' shapes and made-up token ids, for the benchmarks that download nothing."""

import json
import shlex
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedModel, PreTrainedTokenizerFast

from surefit import pasted
from surefit.architectures import families
from surefit.architectures.parts import build
from surefit.base.flags import read_flags
from surefit.data.schema import IGNORED
from surefit.job import Job
from surefit.models import weight_dtype
from surefit.options import make_options

ROOT = Path(__file__).parent.parent


def _polyglot(hidden: int, layers: int, heads: int) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads}
    return sizes | {"model_type": "gpt_neox", "intermediate_size": 4 * hidden, "vocab_size": 30080}


def _like_llama(kind: str, layers: int, mlp: int, vocabulary: int, **others: Any) -> dict[str, Any]:
    sizes = {"model_type": kind, "num_hidden_layers": layers, "intermediate_size": mlp}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    return sizes | heads | {"hidden_size": 4096, "vocab_size": vocabulary} | others


_SMOLLM2 = {"hidden_size": 960, "num_attention_heads": 15, "num_key_value_heads": 5}
_QWEN_1B = {"hidden_size": 1536, "num_attention_heads": 12, "num_key_value_heads": 2}
_QWEN_7B = {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4}
_BART_HALVES = {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in (("layers", 6), ("attention_heads", 12), ("ffn_dim", 3072))
}
SHAPES = families.SHAPES | {
    "polyglot-1.3b": _polyglot(2048, 24, 16),
    "polyglot-5.8b": _polyglot(4096, 28, 16),
    "polyglot-12.8b": _polyglot(5120, 40, 40),
    "rugpt3-large": {"model_type": "gpt2", "n_embd": 1536, "n_layer": 24, "n_head": 16, "n_positions": 2048},
    "smollm2-360m": _like_llama("llama", 32, 2560, 49152, **_SMOLLM2, tie_word_embeddings=True),
    "llama-1b": _like_llama("llama", 16, 8192, 128256, hidden_size=2048, tie_word_embeddings=True),
    "llama-8b": _like_llama("llama", 32, 14336, 128256),
    "qwen2.5-1.5b": _like_llama("qwen2", 28, 8960, 151936, **_QWEN_1B, tie_word_embeddings=True),
    "qwen2.5-7b": _like_llama("qwen2", 28, 18944, 152064, **_QWEN_7B),
    "qwen3-8b": _like_llama("qwen3", 36, 12288, 151936, head_dim=128),
    "t5-base": {"model_type": "t5", "d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12},
    "bart-base": {"model_type": "bart", "d_model": 768} | _BART_HALVES,
}


def save_shape(shape: dict[str, Any], folder: Path) -> None:
    """A config, and a tokenizer that only has to exist, unless the shape asks for so many `words`."""
    config = AutoConfig.for_model(**shape, bos_token_id=0, eos_token_id=0)
    size = 31900 if config.is_encoder_decoder else 9  # there, it decides the model's vocabulary
    size = shape.get("words", size)
    vocabulary = Tokenizer(models.WordLevel({str(i): i for i in range(size)}, "0"))
    vocabulary.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="0")
    if config.is_encoder_decoder:
        tokenizer.add_tokens([f"<extra_id_{i}>" for i in range(100)])
        tokenizer.mask_token = "8"
    tokenizer.save_pretrained(folder)
    config.save_pretrained(folder)


def save_rows(path: Path, count: int, length: int | None = None) -> None:
    """Rows of this length that are learned whole, or like GSM8K's: 80 tokens of prompt, and 100 of answer."""
    random, rows = np.random.RandomState(0), []
    for _ in range(count):
        prompt, answer = (0, length) if length else random.lognormal(np.log([76, 92]), [0.3, 0.4]).astype(int)
        ids = [*random.randint(1, 9, prompt + answer - 1).tolist(), 0]
        rows.append(json.dumps({"input_ids": ids, "labels": [IGNORED] * prompt + ids[prompt:]}))
    path.write_text("\n".join(rows))


def made_up(shape: dict[str, Any], folder: Path, row_length: int | None = None) -> list[str]:
    """The flags of a run on random rows, with a model that has no weight files: see `random_model`."""
    save_shape(shape | {"dtype": "bfloat16"}, folder)
    save_rows(folder / "rows.jsonl", 1024, row_length)
    paths = {"model_name_or_path": folder, "train_file": folder / "rows.jsonl", "data_cache_dir": folder}
    # Nothing is exported, and nothing that the other checks look for holds of random weights.
    ignored = ("missing-weights", "disk-space", "host-memory", "tokenizer-mismatch", "untrained-tokens")
    flags = [f"--{name}={path}" for name, path in paths.items()]
    return flags + [f"--ignore_check={name}" for name in ignored]


def has_weights(job: Job) -> bool:
    return "missing-weights" not in job.opts.ignore_check


def random_model(job: Job, device: torch.device) -> PreTrainedModel:
    """Drawn on the device, since writing and reading 8B weights would take longer than the benchmark."""
    torch.manual_seed(0)
    with device:
        return build(job.training_config(), dtype=weight_dtype(job))


def save_task_rows(path: Path, count: int, length: int) -> None:
    """Half of `length` is the prompt, and half an answer, which the model may have to write itself."""
    words = ("1 " * (length // 2 - 1) + word for word in "234")
    row = dict(zip(("prompt", "chosen", "rejected"), words, strict=True))
    row["completion"] = row["chosen"]  # a built-in reward needs a reference
    path.write_text(f"{json.dumps(row)}\n" * count)


def command_of(recipe: str) -> list[str]:
    """Its script's name, and then its flags."""
    text = (ROOT / f"recipes/{recipe}.sh").read_text("utf-8").partition("\nexec ")[2]
    _, script, *flags, _ = shlex.split(text.replace("\\\n", "").replace("$root", str(ROOT)))
    return [Path(script).name, *flags]


def job_of(command: list[str], shape: dict[str, Any], folder: Path, devices: int, whole_blocks: bool) -> Job:
    """The command, on this shape and on one step's worth of made-up rows."""
    script, *flags = command
    save_shape(shape, folder)
    of_the_data = (
        "text_column",
        "dataset_name",
        "dataset_config_name",
        "mix",
        "validation_split_percentage",
        "eval_steps",
        "max_eval_samples",
        "template",
    )
    options = pasted.read([script], {}).declared_options
    given = read_flags(options, flags, script, "")
    given = {name: value for name, value in given.items() if name not in of_the_data}
    given |= dict.fromkeys(("config_name", "tokenizer_name", "data_cache_dir"), str(folder))
    if "model_name_or_path" in given:  # or the Hub would be asked whether it is an adapter
        given["model_name_or_path"] = str(folder)
    given["train_file"] = str(folder / "ids.jsonl")
    if "teacher_model_name_or_path" in given:
        save_shape(SHAPES["qwen2.5-7b"] | {"words": shape.get("words", 9)}, folder / "teacher")
        given["teacher_model_name_or_path"] = str(folder / "teacher")
    given |= {"template": "raw"} if options().task else {}
    job = Job(make_options(options, given), devices=devices)
    if job.config.is_encoder_decoder:
        (folder / "ids.jsonl").write_text(json.dumps({"text": "1 " * job.global_batch * job.block_size}))
    elif job.opts.task:
        save_task_rows(folder / "ids.jsonl", job.global_batch, job.block_size - 1)
    else:
        save_rows(folder / "ids.jsonl", job.global_batch, job.block_size if whole_blocks else None)
    job.load_data()
    return job

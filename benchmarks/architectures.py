"""Train a tiny twin of every decoder type in transformers, and compare with plain transformers.

    python benchmarks/architectures.py [--jobs 2] [--lora] [TYPE ...]

Each twin takes two steps in train_single.py. Its losses, and the loss of its export, must be those of each
document alone through the model's own forward, with a stock optimizer. It prints a table for docs/models.md.
With --lora an adapter trains, and is held to peft's; peft must also load it to the export's loss.
"""

import argparse
import contextlib
import io
import multiprocessing
import runpy
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import peft
import torch
import transformers
from transformers import (
    AutoConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from surefit.architectures import adapters, twins
from surefit.architectures.weights import empty_model
from surefit.base.errors import first_line
from surefit.base.flags import read_flags
from surefit.diagnosis import reference, tiny
from surefit.job import Job
from surefit.options import Options, make_options

SCRIPT = str(Path(__file__).parent.parent / "train_single.py")
TYPES = [*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "mistral3", "qwen3_vl"]  # the last two have no causal class
TOLERANCE = 5e-4
FLAGS = "--max_steps 2 --learning_rate 1e-3 --dropout 0 --per_device_train_batch_size 3 --block_size 128"
LORA = "--lora_rank 2 --learning_rate 3e-3"
BAD = ("wrong", "crashes", "fails after training")
# For fields that a type's default config leaves empty, and every published one fills.
UNSET = {"head_dim": 128, "num_key_value_heads": 8, "num_experts_per_tok": 2, "n_shared_experts": 1}
UNSET |= {"n_routed_experts": 8}


def default_config(kind: str) -> PreTrainedConfig:
    config = AutoConfig.for_model(kind)
    text_config = config.get_text_config()
    for name, value in UNSET.items():
        if vars(text_config).get(name, 0) is None:
            setattr(text_config, name, value)
    if vars(text_config).get("output_router_logits") is False:
        text_config.output_router_logits = True
    if vars(text_config).get("router_jitter_noise"):  # random, as dropout is
        text_config.router_jitter_noise = 0.0
    return config


def make_model(config: PreTrainedConfig) -> PreTrainedModel:
    model = twins.miniature(empty_model(config))
    model.generation_config = GenerationConfig()
    return model


def try_type(kind: str, with_lora: bool = False) -> tuple[str, str]:
    """The outcome, and what there is to say of it. Works in the current folder."""
    try:
        make_model(default_config(kind)).save_pretrained("model")
        PreTrainedTokenizerFast(tokenizer_object=tiny.byte_pairs(), eos_token=tiny.EOS).save_pretrained(
            "model"
        )
        reference.load("model")
    except Exception as error:  # transformers cannot build, run, save or load it
        return "has no twin", first_line(error)
    tiny.write_rows(Path("pairs.jsonl"), tiny.pair_rows(6))
    flags = f"--model_name_or_path model --train_file pairs.jsonl --output_dir out {FLAGS}".split()
    flags += ["--data_cache_dir", "cache", "--ignore_check", "tokenizer-mismatch"]  # it has none of its own
    flags += LORA.split() if with_lora else []
    sys.argv, shown = [SCRIPT, *flags], io.StringIO()
    try:
        with contextlib.redirect_stdout(shown), contextlib.redirect_stderr(shown):
            runpy.run_path(SCRIPT, run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            text = shown.getvalue()
            if "Traceback" in text:
                return "crashes", text[-1000:]
            errors = [line for line in text.splitlines() if line.startswith("error")]
            return "fails after training" if "step 1/2" in text else "refused", errors[-1]
    except Exception:
        return "crashes", traceback.format_exc(-3)

    job = Job(make_options(Options, read_flags(Options, flags, SCRIPT, "")))
    job.load_data()
    actual, batch = reference.outcome_of("out"), job.train.batch(job.sequences(1))
    written, adapter_config = [actual.model], None
    if with_lora:
        if job.adapted.lost_by_peft:  # which the run has warned of
            written.append(adapters.attach(reference.load("model"), "out/adapter", None))
        else:
            written.append(peft.PeftModel.from_pretrained(reference.load("model"), "out/adapter"))
        adapter_config = peft.LoraConfig.from_pretrained("out/adapter")
        adapter_config.inference_mode = False
    expected = reference.train(job, adapter_config)
    with torch.no_grad():
        right, *losses = (
            reference.mean_loss(model.eval(), batch).item() for model in (expected.model, *written)
        )
    gaps = [loss - right for loss in losses] + [
        actual.losses[step] - expected.losses[step] for step in (1, 2)
    ]
    gap = max(map(abs, gaps))
    if not gap <= TOLERANCE:
        return "wrong", f"{gap:.1e}"
    remark = "peft cannot load it whole" if with_lora and job.adapted.lost_by_peft else job.verdict.reason
    return "plain" if job.verdict.reason else "fast", f"{gap:.1e} {remark or ''}"


def in_own_folder(kind: str, with_lora: bool) -> tuple[str, str, str]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        try:
            return kind, *try_type(kind, with_lora)
        except Exception:
            return kind, "crashes", traceback.format_exc(-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=TYPES)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--lora", action="store_true")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    runpy.run_path(SCRIPT)  # its imports, once for all forks
    for name in filter(find_spec, ("deepspeed", "bitsandbytes", "matplotlib.figure")):
        import_module(name)

    outcomes = defaultdict(list)
    with multiprocessing.get_context("fork").Pool(arguments.jobs, maxtasksperchild=1) as pool:
        for kind, outcome, detail in pool.imap(
            partial(in_own_folder, with_lora=arguments.lora), arguments.types
        ):
            print(f"{kind:<28}{outcome:<14}{detail}", file=sys.stderr, flush=True)
            outcomes[outcome].append(kind)
    print("| Outcome | Types | |\n|---|---|---|")
    for outcome, kinds in sorted(outcomes.items(), key=lambda pair: -len(pair[1])):
        print(f"| {outcome} | {len(kinds)} | {', '.join(kinds)} |")
    sys.exit(any(outcome in outcomes for outcome in BAD))

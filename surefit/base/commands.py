"""The installed commands. Each runs its script exactly as `python SCRIPT` would."""

import runpy
import sys
from functools import partial
from pathlib import Path


def installed_name(script: str) -> str:
    return "surefit-" + script.removesuffix(".py").replace("_", "-")


def how_to_run(script: str) -> str:
    """For advice: whoever uses the installed commands may have no script to hand to python."""
    is_installed = any(Path(word).name.startswith("surefit-") for word in sys.orig_argv[1:2])
    return installed_name(script) if is_installed else f"python {script}"


def _run(script: str) -> None:
    runpy.run_module(script, run_name="__main__", alter_sys=True)


train_single = partial(_run, "train_single")
train_tp = partial(_run, "train_tp")
train_pp = partial(_run, "train_pp")
train_deepspeed = partial(_run, "train_deepspeed")
train_tpu = partial(_run, "train_tpu")
train_tokenizer = partial(_run, "train_tokenizer")
generate = partial(_run, "generate")
diagnose = partial(_run, "diagnose")

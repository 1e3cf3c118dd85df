"""The installed commands. Each runs its script exactly as `python SCRIPT` would."""

import runpy
from functools import partial


def _run(script: str) -> None:
    runpy.run_module(script, run_name="__main__", alter_sys=True)


train_single = partial(_run, "train_single")
train_tp = partial(_run, "train_tp")
train_pp = partial(_run, "train_pp")
train_deepspeed = partial(_run, "train_deepspeed")
train_tpu = partial(_run, "train_tpu")
generate = partial(_run, "generate")
diagnose = partial(_run, "diagnose")

"""The default learning rate and warm-up, and the learning rate at each step, by transformers' formulas.

The first rate of each pair in RATES is for small models, and docs/figures.md has the runs behind it.
GRPO and distillation were not swept.
The second is for wide models, which we have not run. It follows what others publish:

    supervised, full    2e-5 in TRL and torchtune
    supervised, LoRA    tinker-cookbook's sweeps peak from 3e-4 to 1e-3, at a batch of 128; TRL has 2e-4
    DPO and GRPO        1e-6 in full in TRL, and 1e-5 with LoRA in tinker-cookbook

For wide models from random weights, and for wide T5s, the rate falls with the width as LoRA's does.
Adafactor scales each update as AdamW does, so it gets the same rates.
"""

import math
from dataclasses import replace
from typing import Any

from surefit.options import Options, OptionsT

# By task and method: the default learning rate up to a hidden size of SMALL, and from WIDE on.
# Between the two sizes, the rate is interpolated on a logarithmic scale.
RATES = {
    "supervised": {"full": (5e-5, 2e-5), "lora": (1e-3, 3e-4), "scratch": (1e-3, 3e-4), "t5": (1e-3, 3e-4)},
    "dpo": {"full": (5e-6, 1e-6), "lora": (1e-4, 1e-5)},
    "grpo": {"full": (5e-6, 1e-6), "lora": (4e-5, 1e-5)},
}
SMALL, WIDE = 1024, 4096
T5_TYPES = ("t5", "mt5", "umt5", "longt5")  # whose weights are far larger than other models'
BASE_ALPHA = 32  # the LoRA alpha with which the rates were measured

# The default warm-up is a tenth of the run. Its first step has a rate of 0, which a short run cannot spare.
WARMUP_SHARE = 0.1
LONGEST_WARMUP = 100
SHORTEST_RUN_WITH_WARMUP = 20


def default_rate(opts: Options, task: str, hidden_size: int, model_type: str = "") -> float:
    if opts.lora_rank:
        method = "lora"
    elif not opts.model_name_or_path:
        method = "scratch"
    elif model_type in T5_TYPES:
        method = "t5"
    else:
        method = "full"
    small, wide = RATES[task].get(method, RATES[task]["full"])
    width = math.log(min(max(hidden_size, SMALL), WIDE) / SMALL, WIDE / SMALL)  # from 0 to 1
    rate = small * (wide / small) ** width
    if opts.lora_rank:
        # An adapter with a larger alpha changes the model more in each step, so it gets a lower rate.
        alpha = opts.lora_alpha or 2 * opts.lora_rank
        if opts.use_rslora:
            alpha *= math.sqrt(opts.lora_rank)
        rate *= min(1, math.sqrt(BASE_ALPHA / alpha))
    return float(f"{rate:.0e}")  # the evidence supports only one significant digit


def with_defaults(opts: OptionsT, defaults: dict[str, Any]) -> OptionsT:
    """Fill in what neither a flag nor the script has set."""
    if opts.learning_rate is None:
        opts = replace(opts, learning_rate=defaults["learning_rate"])
    if opts.warmup_ratio is None:
        is_decided = opts.warmup_steps or "warmup_steps" in opts.given or opts.lr_scheduler_type == "constant"
        opts = replace(opts, warmup_ratio=0.0 if is_decided else defaults["warmup_ratio"])
    return opts


def warmup_steps(opts: Options, steps: int) -> int:
    if opts.warmup_ratio is not None:
        return opts.warmup_steps or math.ceil(steps * opts.warmup_ratio)
    if steps < SHORTEST_RUN_WITH_WARMUP:
        return 0
    return min(int(steps * WARMUP_SHARE), LONGEST_WARMUP)


def learning_rate(opts: Options, step: int, steps: int) -> float:
    """The learning rate of `step`, which is counted from 1."""
    done = step - 1
    warmup = warmup_steps(opts, steps)
    if opts.lr_scheduler_type != "constant" and done < warmup:
        return opts.learning_rate * done / warmup
    progress = (done - warmup) / max(1, steps - warmup)
    decay = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return opts.learning_rate * decay.get(opts.lr_scheduler_type, 1.0)

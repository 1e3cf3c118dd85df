"""The default learning rate and warm-up, and the rate at each step, with transformers' formulas.

docs/figures.md has the runs behind the defaults. Those are of small models, so the rule for wider ones
follows what others publish for a hidden size of 4,096:

    supervised, full    2e-5 in TRL and torchtune
    supervised, LoRA    2e-4 in TRL's docs; tinker-cookbook's sweeps, at a batch of 128, peak from 3e-4 on
    from scratch        1.2e-4 in the GPT-3 paper
    DPO and GRPO        1e-6 in full in TRL, and 1e-5 with LoRA in tinker-cookbook
"""

import math
from dataclasses import replace
from typing import Any

from surefit.options import Options, OptionsT

# The default rates up to a hidden size of BASE_WIDTH. A model twice as wide gets half the rate.
RATES = {
    "supervised": {"full": 5e-5, "lora": 1e-3, "scratch": 6e-4},
    "dpo": {"full": 4e-6, "lora": 1e-4},
    "grpo": {"full": 4e-6, "lora": 4e-5},
}
BASE_WIDTH, WIDEST = 1024, 4096  # published rates hardly fall beyond the second
BASE_ALPHA = 32  # of the adapters that the rates were measured with

# The default warm-up is a tenth of the run. Its first step has a rate of 0, which a short run cannot spare.
WARMUP_SHARE, LONGEST_WARMUP, SHORTEST_RUN_WITH_WARMUP = 0.1, 100, 20


def default_rate(opts: Options, task: str, hidden_size: int) -> float:
    rates = RATES[task]
    if opts.lora_rank:
        rate = rates["lora"] * _adapter_factor(opts)
    elif not opts.model_name_or_path and "scratch" in rates:
        rate = rates["scratch"]
    else:
        rate = rates["full"]
    rate *= BASE_WIDTH / min(max(hidden_size, BASE_WIDTH), WIDEST)
    return float(f"{rate:.0e}")  # the evidence is good for one digit


def _adapter_factor(opts: Options) -> float:
    """An adapter with a larger alpha changes the model more in each step, so it gets a lower rate."""
    alpha = opts.lora_alpha or 2 * opts.lora_rank
    if opts.use_rslora:
        alpha *= math.sqrt(opts.lora_rank)
    return min(1, math.sqrt(BASE_ALPHA / alpha))


def defaults_of(record: dict[str, Any], rate: float) -> dict[str, Any]:
    """The defaults that a run began with, which it keeps. `record` is empty for a new run.

    `rate` is today's default. A warm-up ratio of None stands for the rule above.
    """
    if "identity" not in record:
        return {"learning_rate": rate, "warmup_ratio": None}
    if "defaults" in record["identity"]:
        return record["identity"]["defaults"]
    # Earlier releases recorded no defaults. They had no warm-up, and one of these two rates.
    then = record["identity"]["settings"]["--learning_rate"]
    return {"learning_rate": then if then in (5e-5, 1e-6) else rate, "warmup_ratio": 0.0}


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
    """The rate used in `step`, counted from 1."""
    done, warmup = step - 1, warmup_steps(opts, steps)
    if opts.lr_scheduler_type != "constant" and done < warmup:
        return opts.learning_rate * done / warmup
    progress = (done - warmup) / max(1, steps - warmup)
    decay = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return opts.learning_rate * decay.get(opts.lr_scheduler_type, 1.0)

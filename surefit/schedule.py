"""The learning rate as a function of the step, with transformers' formulas."""

import math

from surefit.options import Options


def warmup_steps(opts: Options, steps: int) -> int:
    return opts.warmup_steps or math.ceil(steps * opts.warmup_ratio)


def learning_rate(opts: Options, step: int, steps: int) -> float:
    """The rate used in `step`, counted from 1."""
    done, warmup = step - 1, warmup_steps(opts, steps)
    if opts.lr_scheduler_type != "constant" and done < warmup:
        return opts.learning_rate * done / warmup
    progress = (done - warmup) / max(1, steps - warmup)
    decay = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return opts.learning_rate * decay.get(opts.lr_scheduler_type, 1.0)

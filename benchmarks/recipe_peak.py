"""Run a one-card recipe for two steps on this GPU, and print its peak memory beside the planner's estimate.

    python benchmarks/recipe_peak.py qwen3-8b-lora-24gb

The weights are random, and every sequence is as long as --block_size. torch may use only as much of the GPU
as the recipe's own card has, so a recipe that does not fit there fails here.
"""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

from surefit import cli  # before the libraries, which read its settings as they are imported

# isort: split
import contender
import torch
from recipe_memory import CASES
from shapes import command_of, job_of
from transformers import AutoConfig

from surefit import checks, models
from surefit.architectures.parts import build
from surefit.base import launch
from surefit.base.errors import Finished
from surefit.job import Sizing
from surefit.planning import planner, sizing
from surefit.run import Run

# Every other sample wins, since GRPO computes nothing for a group whose rewards are all the same.
REWARD = "def in_turn(completions, **_):\n    return [at % 2 for at in range(len(completions))]\n"


def save_random_weights(folder: Path) -> None:
    """Only from files does transformers quantize a model."""
    with models.best_device():
        build(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16).save_pretrained(folder)


def train(recipe: str, shape: dict[str, Any], gib: float, folder: Path, *flags: str) -> float:
    """Return the planner's estimate."""
    command = [*command_of(recipe), "--max_steps=2", "--save_strategy=no", f"--output_dir={folder}/out"]
    command += [*flags, *(f"--ignore_check={name}" for name in checks.IDS)]
    if "grpo" in recipe:
        (folder / "reward.py").write_text(REWARD)
        command.append(f"--reward_funcs={folder}/reward.py:in_turn")
    if "distill" in recipe:  # its loss leaves out the logits that have no token
        shape = shape | {"words": shape["vocab_size"]}
    job = job_of(command, shape, folder, 1, whole_blocks=True)
    if job.opts.load_in_4bit:
        save_random_weights(folder)
    if "distill" in recipe:
        save_random_weights(folder / "teacher")
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        total = torch.cuda.get_device_properties(0).total_memory
        allowed = gib * 2**30 - sizing.CUDA_CONTEXT_BYTES
        torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / total))
    steps = Run.steps

    def without_export(run: Run) -> Iterator[int]:
        yield from steps(run)
        raise Finished(None)

    with (
        patch.object(Run, "steps", without_export),
        patch.object(sizing, "from_free_memory", return_value=Sizing()),  # as in the estimate
        nullcontext() if job.opts.load_in_4bit else contender.without_weight_files(),
        suppress(Finished),
    ):
        import_module(Path(command[0]).stem).train(job.opts)
    return planner.estimate(job, accelerator=True).peak


def main(recipe: str, *flags: str) -> None:
    _, shape, _, gib = next(case for case in CASES if case[0] == recipe)
    if command_of(recipe)[0] == "train_deepspeed.py":
        launch.ensure_ranks(1)
    with tempfile.TemporaryDirectory() as folder:
        estimate = train(recipe, shape, gib, Path(folder), *flags)
    peaks = estimate, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    print("GiB: {:.1f} estimated, {:.1f} in tensors, {:.1f} reserved".format(*(n / 2**30 for n in peaks)))


if __name__ == "__main__":
    cli.set_up()
    with cli.messages():
        main(*sys.argv[1:])

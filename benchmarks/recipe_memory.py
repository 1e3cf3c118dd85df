"""The planner's estimate for each recipe, with and without gradient checkpointing. It needs no weights.

python benchmarks/recipe_memory.py
"""

import tempfile
from pathlib import Path

from shapes import SHAPES, command_of, job_of

from surefit.planning import planner

CASES = [  # recipe, the model's shape, devices, GiB on each
    ("polyglot-5.8b-1xa100", SHAPES["polyglot-5.8b"], 1, 80),
    ("polyglot-5.8b-1x24gb", SHAPES["polyglot-5.8b"], 1, 24),
    ("polyglot-5.8b-4x3090-tp", SHAPES["polyglot-5.8b"], 4, 24),
    ("polyglot-5.8b-3x3090-pp", SHAPES["polyglot-5.8b"], 3, 24),
    ("polyglot-12.8b-a100-zero3", SHAPES["polyglot-12.8b"], 4, 80),
    ("polyglot-12.8b-a100-zero3", SHAPES["polyglot-12.8b"], 8, 80),
    ("polyglot-1.3b-korquad-tp", SHAPES["polyglot-1.3b"], 4, 16),
    ("qwen3-8b-lora-24gb", SHAPES["qwen3-8b"], 1, 24),
    ("qwen3-8b-lora-24gb", SHAPES["llama-8b"], 1, 24),
    ("qwen3-8b-qlora-t4", SHAPES["qwen3-8b"], 1, 15),  # what a T4 shows of its 16 GB
    ("qwen3-8b-qlora-t4", SHAPES["llama-8b"], 1, 15),
    ("qwen3-8b-8x80gb-fsdp", SHAPES["qwen3-8b"], 8, 80),
    ("qwen3-8b-lora-2xt4", SHAPES["qwen3-8b"], 2, 15),
    ("qwen3-8b-dpo-24gb", SHAPES["qwen3-8b"], 1, 24),
    ("gsm8k-grpo-24gb", SHAPES["qwen2.5-1.5b"], 1, 24),
    ("gsm8k-distill-24gb", SHAPES["qwen2.5-1.5b"], 1, 24),
    ("rugpt3-novel-16gb", SHAPES["rugpt3-large"], 1, 16),
    ("rugpt3-novel-16gb-epochs", SHAPES["rugpt3-large"], 1, 16),
    ("english-to-korean", SHAPES["smollm2-360m"] | {"vocab_size": 49152 + 1000}, 1, 15),
    ("korean-t5", SHAPES["t5-base"], 1, 24),
    ("korean-bart", SHAPES["bart-base"], 1, 24),
    ("korean-gpt-tpu", SHAPES["kogpt-j-base"], 8, 8),
]


def estimate(recipe: str, shape: dict, devices: int, folder: Path, *extra: str) -> float:
    """In GiB, for the worst case: every sequence as long as --block_size, and every token a target."""
    job = job_of([*command_of(recipe), *extra], shape, folder, devices, whole_blocks=True)
    return planner.estimate(job, accelerator=True).peak / 2**30


if __name__ == "__main__":
    print("| Recipe | Devices | Without checkpointing | With |\n|---|---|---|---|")
    for recipe, shape, devices, size in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            choices = ["true"] if recipe.endswith("1x24gb") else ["false", "true"]  # --low_memory implies it
            peaks = [
                estimate(recipe, shape, devices, Path(scratch), f"--gradient_checkpointing={c}")
                for c in choices
            ]
        cells = ["-"] * (2 - len(peaks)) + [f"{peak:.1f}" for peak in peaks]
        print(f"| `{recipe}` | {devices} × {size} GB | {' | '.join(cells)} |")

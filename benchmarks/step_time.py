"""Where the planner expects a step's time to go on a GPU. It needs no GPU and no weights.

python benchmarks/step_time.py --gpu h100
"""

import argparse
import tempfile
from pathlib import Path

from shapes import SHAPES, command_of, job_of

from surefit.planning import cards, sizing, speed

USUAL = ["train_single.py", "--bf16", "--block_size=1024", "--gradient_accumulation_steps=8"]
CASES = [  # a shape, a recipe (or else the usual flags), and cards
    ("llama-1b", "", 1),
    ("polyglot-1.3b", "", 1),
    ("polyglot-5.8b", "polyglot-5.8b-1xa100", 1),
    ("polyglot-5.8b", "polyglot-5.8b-1x24gb", 1),
    ("polyglot-5.8b", "polyglot-5.8b-4x3090-tp", 4),
    ("polyglot-1.3b", "polyglot-1.3b-korquad-tp", 4),
    ("qwen3-8b", "qwen3-8b-lora-24gb", 1),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", default="h100")
    card = cards.named(parser.parse_args().gpu)
    columns = ["", "MFU", "s", *speed.Step._fields]
    print(f"Estimates for the {card.name}.\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for shape, recipe, devices in CASES:
        for whole_blocks, data in ((False, "short rows"), (True, "full blocks")):
            with tempfile.TemporaryDirectory() as folder:
                command = command_of(recipe) if recipe else USUAL
                job = job_of(command, SHAPES[shape], Path(folder), devices, whole_blocks)
                job.card, job.gpu_memory = card, card.gib
                job.sizing = sizing.choose(job)
                hours = speed.hours(job, card)
                seconds = 3600 * hours / job.steps
                cells = [f"{recipe or shape}, {data}", f"{speed.mfu(job, card, hours):.0%}", f"{seconds:.3f}"]
                cells += [f"{part / seconds:.0%}" for part in speed.step(job, card)]
                print(f"| {' | '.join(cells)} |", flush=True)

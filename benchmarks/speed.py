"""A trainer of ours against the fastest and the leanest setting of transformers' Trainer and of TRL.

    pip install -r benchmarks/requirements.txt
    python benchmarks/speed.py --model_name_or_path EleutherAI/pythia-70m --train_file ROWS
    python benchmarks/speed.py --task dpo --model_name_or_path MODEL --train_file PAIRS
    python benchmarks/speed.py --shape llama-1b --bf16 --lora_rank 16

All get the same rows in the same steps, each in a process of its own. The first round tries every setting.
Ours and the best of those then alternate. The first step is not timed. Other flags are the trainer's, and
apply to all. A setting is written as in peers.py. With --ranks, the memory is that of rank 0.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import contender
import torch
from gpu_report import one_card, results_in
from shapes import SHAPES, made_up

from surefit.models import best_device
from surefit.planning.speed import matrix_rate

Runs = dict[str, list[dict[str, Any]]]
NOISE = 0.1  # a setting this close to the fastest in the first round stays in the race


def sensible_settings(task: str, rows: int, ranks: int) -> list[str]:
    """`rows` are those of a rank's step."""
    if ranks > 1:
        ours = ["surefit/fsdp", "surefit/ddp", "surefit/zero3"]
        return [*ours, f"trainer/{rows}+joined", "trainer/1", f"trainer/{rows}+joined+fsdp"]
    settings = [str(rows), "1", "1+checkpointing"]
    if task == "single":
        settings.append(f"{rows}+joined")
    if task == "dpo":
        settings[-1] += "+precomputed"
    if task == "grpo":
        settings.append("4")
    libraries = {"single": ["trainer", "trl"], "seq2seq": ["trainer"]}.get(task, ["trl"])
    if "trl" in libraries and not find_spec("trl"):
        sys.exit("TRL is a peer here: pip install -r benchmarks/requirements.txt")
    return ["surefit", *dict.fromkeys(f"{library}/{each}" for library in libraries for each in settings)]


def run_once(name: str, args: argparse.Namespace, flags: list[str], folder: Path) -> list[dict[str, Any]]:
    """Its result, or none if it cannot run here or does not fit."""
    with tempfile.TemporaryDirectory(dir=folder) as output:
        command = [sys.executable, contender.__file__, args.task, str(args.ranks), name, *flags]
        env = os.environ | (one_card() if args.ranks == 1 else {})
        done = subprocess.run([*command, "--output_dir", output], env=env, capture_output=True, text=True)
    results = [result for result in results_in(done.stdout) if "failure" not in result]
    shown = (
        f"{results[0]['rate']:.4g} a second" if results else f"failed\n{(done.stdout + done.stderr)[-800:]}"
    )
    print(f"{name}: {shown}", file=sys.stderr)
    return results


def middle(runs: Runs, name: str, key: str) -> float:
    return median(run[key] for run in runs[name])


def finalists(runs: Runs, names: list[str]) -> list[str]:
    ours = [name for name in names if name.startswith("surefit") and runs[name]]
    theirs = [name for name in names if not name.startswith("surefit") and runs[name]]
    if not (ours and theirs):
        sys.exit("there is nothing to compare")
    fastest = max(middle(runs, name, "rate") for name in theirs)
    leanest = min(theirs, key=lambda name: middle(runs, name, "peak"))
    is_close = {name: middle(runs, name, "rate") >= (1 - NOISE) * fastest for name in theirs}
    return ours + [name for name in theirs if is_close[name] or name == leanest]


def largest_gap(ours: list[dict[str, Any]], theirs: list[dict[str, Any]], key: str) -> float:
    return max(abs(a[key] - b[key]) for a, b in zip(ours, theirs, strict=True))


def show(runs: Runs, unit: str) -> None:
    ours = [name for name in runs if name.startswith("surefit")]
    theirs = [name for name in runs if name not in ours]
    log = runs[ours[0]][0]["log"]
    print(f"| | {unit} a second (range) | Runs | GiB | Loss differs by | Gradient norm by |\n{'|---' * 6}|")
    for name, own in runs.items():
        rates = [run["rate"] for run in own]
        speed = f"{median(rates):.4g} ({min(rates):.4g} to {max(rates):.4g})"
        gaps = " | ".join(f"{largest_gap(log, own[0]['log'], key):.0e}" for key in ("loss", "grad_norm"))
        print(f"| {name} | {speed} | {len(own)} | {middle(runs, name, 'peak') / 2**30:.2f} | {gaps} |")
    repeated = [name for name in theirs if len(runs[name]) == len(runs[ours[0]])]
    fastest = max(repeated, key=lambda name: middle(runs, name, "rate"))
    leanest = min(repeated, key=lambda name: middle(runs, name, "peak"))
    print()
    for name in ours:
        for kind, peer in ("fastest", fastest), ("leanest", leanest):
            ratios = [a["rate"] / b["rate"] for a, b in zip(runs[name], runs[peer], strict=True)]
            speed = f"{median(ratios):.2f} times the speed ({min(ratios):.2f} to {max(ratios):.2f})"
            memory = middle(runs, name, "peak") / middle(runs, peer, "peak")
            print(f"{name} against the {kind}, {peer}: {speed}, in {memory:.2f} of the memory")


def race(args: argparse.Namespace, flags: list[str], folder: Path) -> None:
    job = contender.make_job(args.task, flags)
    names = args.only or sensible_settings(args.task, job.global_batch // args.ranks, args.ranks)
    runs: Runs = defaultdict(list)
    rates = []
    for _ in range(args.repeats):
        for name in names:
            rates.append(matrix_rate(getattr(torch, job.opts.arithmetic), best_device()))
            runs[name] += run_once(name, args, flags, folder)
        names = finalists(runs, names)
    runs = {name: own for name, own in runs.items() if own}
    show(runs, "Completions" if args.task == "grpo" else "Tokens")
    for counted in run_once("surefit/counted", args, flags, folder) if "surefit" in runs else ():
        share = counted["flops"] / middle(runs, "surefit", "seconds") / median(rates)
        print(
            f"our multiplications run at {share:.0%} of the matrix rate of {median(rates) / 1e9:,.0f} GFLOP/s"
        )

    # With accumulation, Seq2SeqTrainer adds up its micro-batches' means. GRPO's samples differ.
    logs = [own[0]["log"] for own in runs.values()] if args.task in ("single", "dpo") else []
    tolerance = 2e-3 if job.opts.arithmetic == "float32" else 5e-2
    if any(largest_gap(logs[0], log, "loss") > tolerance for log in logs):
        sys.exit("the losses disagree, so the contenders did not do the same work")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--task", choices=("single", "dpo", "grpo", "seq2seq"), default="single")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="contenders, such as: surefit trl/16+replayed")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--shape", choices=SHAPES, help="random weights and rows, with no download")
    parser.add_argument("--row_length", type=int, help="of --shape's rows (default: as uneven as GSM8K's)")
    args, flags = parser.parse_known_args()
    # At the default rate pythia-70m magnifies rounding errors, until even Trainer disagrees with itself.
    flags = ["--max_steps=6", "--learning_rate=5e-6", *flags, "--dropout=0", "--save_strategy=no"]
    with tempfile.TemporaryDirectory() as folder:
        if args.shape:
            flags += made_up(SHAPES[args.shape], Path(folder), args.row_length)
        race(args, flags, Path(folder))


if __name__ == "__main__":
    main()

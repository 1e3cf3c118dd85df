"""train_single.py against transformers' Trainer and TRL's SFTTrainer, on whatever device is here.

    pip install -r benchmarks/requirements.txt
    python benchmarks/speed.py --model_name_or_path EleutherAI/pythia-70m --train_file DATA

Every contender gets the same examples in the same steps, in a process of its own, in turn. Other
training flags, such as --bf16 or --block_size, apply to all. The first step is not timed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch

from surefit import models
from surefit.base.flags import read_flags
from surefit.job import Job
from surefit.kernels import matmul
from surefit.options import SINGLE, Options, make_options

# "padded" is how users run a peer. "flat" joins a batch into one row, and "1xN" runs it one sequence at a
# time: the two ways to avoid padding.
CONTENDERS = (
    "trainer/padded",
    "trainer/flat",
    "trainer/1xN",
    "trl/padded",
    "trl/flat",
    "trl/1xN",
    "surefit/default",
    "surefit/1xN",
)


def make_job(flags: list[str]) -> Job:
    job = Job(make_options(SINGLE, read_flags(Options, flags, "speed.py", "")))
    job.load_data()
    return job


def matrix_product_rate(job: Job, product: Callable) -> float:
    """The best FLOP/s of a large square product."""
    device = models.best_device()
    size = 2048 if device.type == "cpu" else 8192
    x = torch.randn(size, size, device=device, dtype=getattr(torch, job.opts.arithmetic))
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        product(x, x)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def useful_work(job: Job) -> tuple[int, float]:
    """Tokens and FLOPs of the timed steps: no padding, no recomputation, the head on targets only."""
    head = job.skeleton.get_output_embeddings().weight
    body = sum(
        p.numel()
        for name, p in job.skeleton.base_model.named_parameters()
        if p.ndim > 1 and any(map(str.isdigit, name))
    )
    tokens, flops = 0, 0.0
    for step in range(2, job.steps + 1):
        batch = job.train.batch(job.sequences(step))
        pairs = (
            sum(length**2 for length in batch.lengths) * job.sizes.num_hidden_layers * job.sizes.hidden_size
        )
        tokens += len(batch.input_ids)
        flops += 6 * (body * len(batch.input_ids) + head.numel() * batch.step_targets + pairs)
    return tokens, flops


def measure(contender: str, flags: list[str]) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        worker = [sys.executable, str(Path(__file__).with_name("contender.py")), contender]
        done = subprocess.run([*worker, *flags, "--output_dir", folder], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{contender} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--only", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="the first is the baseline"
    )
    args, flags = parser.parse_known_args()
    # At the default rate pythia-70m magnifies rounding errors, until even Trainer disagrees with itself.
    flags = ["--max_steps=6", "--learning_rate=5e-6", *flags, "--dropout=0", "--save_strategy=no"]
    job = make_job(flags)
    tokens, flops = useful_work(job)
    runs: dict[str, list[dict]] = {name: [] for name in args.only}
    rates = []
    for _ in range(args.repeats):
        for name in runs:
            rates.append(matrix_product_rate(job, matmul.product))
            runs[name].append(measure(name, flags))

    rate, stock = median(rates) / 1e9, matrix_product_rate(job, torch.mm) / 1e9
    print(
        f"{models.best_device()}, {job.opts.arithmetic}; "
        f"matrix product {rate:.0f} GFLOP/s, torch.mm {stock:.0f}\n"
    )
    print(
        "| | tokens/s (range) | ratio | peak GiB | ratio | share of matrix rate | loss differs by |\n"
        + "|---" * 7
        + "|"
    )
    summary = {
        name: [median(run[key] for run in own) for key in ("seconds", "peak")] for name, own in runs.items()
    }
    (base_seconds, base_peak), base_losses, worst = (
        summary[args.only[0]],
        runs[args.only[0]][0]["losses"],
        0.0,
    )
    for name, (seconds, peak) in summary.items():
        speeds = [tokens / run["seconds"] for run in runs[name]]
        gap = max(abs(a - b) for run in runs[name] for a, b in zip(run["losses"], base_losses, strict=True))
        worst = max(worst, gap)
        print(
            f"| {name} | {tokens / seconds:.0f} ({min(speeds):.0f}-{max(speeds):.0f}) "
            f"| {base_seconds / seconds:.2f} "
            f"| {peak / 2**30:.2f} | {peak / base_peak:.2f} | "
            f"{flops / seconds / median(rates):.0%} | {gap:.0e} |"
        )
    if worst > (2e-3 if job.opts.arithmetic == "float32" else 5e-2):
        sys.exit("the losses disagree, so the contenders did not do the same work")


if __name__ == "__main__":
    main()

"""Take a model to a new language with its own tokenizer and with an extended one, for the same CPU time.

    python benchmarks/new_language.py MODEL NEW.jsonl OLD.jsonl [OTHER.jsonl ...] [--seconds 900] [--mix]

Each file has rows of `text`, and its last tenth is held out. Only NEW is trained on, and with --mix a quarter
of OLD. Bits per byte compare across tokenizers, where a loss per token does not.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).parent.parent
SCORED = 20_000  # bytes of each held-out text
FLAGS = "--block_size 256 --per_device_train_batch_size 2 --lr_scheduler_type constant_with_warmup "
FLAGS += "--warmup_steps 10 --max_steps 1000000 --save_steps 1000000 "
FLAGS += "--save_total_limit 1 --ignore_check disk-space"


def split(path: Path, folder: Path) -> tuple[Path, list[str]]:
    lines = path.read_text("utf-8").splitlines(keepends=True)
    border = len(lines) * 9 // 10
    (folder / path.name).write_text("".join(lines[:border]), "utf-8")
    return folder / path.name, [json.loads(line)["text"] for line in lines[border:]]


@torch.no_grad()
def bits_per_byte(name: str | Path, languages: list[list[str]]) -> list[float]:
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
        AutoTokenizer.from_pretrained(name),
    )
    results = []
    for texts in languages:
        nats = size = 0.0
        for text in (text[:300] for text in texts if size < SCORED):
            # After a line break, so that the first token is scored too.
            ids = torch.tensor([tokenizer.encode("\n") + tokenizer.encode(text, add_special_tokens=False)])
            nats += model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
            size += len(text.encode())
        results.append(nats / math.log(2) / size)
    return results


def train_for(seconds: float, flags: list[str], output: Path) -> Path:
    """The checkpoint that a stop signal leaves, once the steps have had that much more CPU time."""
    log = output / "metrics.jsonl"

    def logged() -> int:
        return log.stat().st_size if log.exists() else 0

    before = logged()
    command = [sys.executable, ROOT / "train_single.py", *flags, *FLAGS.split(), f"--output_dir={output}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:  # type: ignore[arg-type]
        while logged() <= before and run.poll() is None:
            time.sleep(0.1)
        process = psutil.Process(run.pid)
        end = sum(process.cpu_times()[:2]) + seconds
        while sum(process.cpu_times()[:2]) < end and run.poll() is None:
            time.sleep(0.2)
        run.terminate()
    return next(output.glob("checkpoint-*"))


def main(asked: argparse.Namespace, folder: Path) -> None:
    (new, old, *_), held_out = zip(*(split(path, folder) for path in asked.files), strict=True)
    extend = f"--tokenizer_name={asked.model} --train_file={new} --output_dir={folder}/extended"
    extend += f" --add_tokens={asked.add_tokens}"
    subprocess.run([sys.executable, ROOT / "train_tokenizer.py", *extend.split()], check=True)
    before, after = (
        sum(map(len, AutoTokenizer.from_pretrained(name)(held_out[0])["input_ids"]))
        for name in (asked.model, folder / "extended")
    )
    print(f"held-out text takes {after / before:.2f} of the tokens")

    def show(name: str, seconds: float, steps: object, model: str | Path) -> None:
        figures = " | ".join(f"{bits:.2f}" for bits in bits_per_byte(model, list(held_out)))
        print(f"| {name} | {seconds:.0f} | {steps} | {figures} |", flush=True)

    print(f"| | Seconds | Steps | {' | '.join(path.stem for path in asked.files)} |")
    show("untrained", 0, 0, asked.model)
    tokenizers = {"original": [], "extended": [f"--tokenizer_name={folder}/extended", "--resize_embeddings"]}
    shared = [
        *([f"--mix={new}=3", f"--mix={old}=1"] if asked.mix else [f"--train_file={new}"]),
        f"--model_name_or_path={asked.model}",
        f"--learning_rate={asked.learning_rate}",
        f"--data_cache_dir={folder}/cache",
    ]
    for tokenizer, its_flags in tokenizers.items():
        for start, end in pairwise(share * asked.seconds for share in (0, 1 / 8, 1 / 4, 1 / 2, 1)):
            checkpoint = train_for(end - start, shared + its_flags, folder / f"run-{tokenizer}")
            show(f"{tokenizer} tokenizer", end, checkpoint.name.partition("-")[2], checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--seconds", type=float, default=900)
    parser.add_argument("--add_tokens", type=int, default=1000)
    parser.add_argument("--mix", action="store_true")
    parser.add_argument("--learning_rate", default="3e-5")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))

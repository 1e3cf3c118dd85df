"""Take a model to a new language in four ways, each for the same CPU time, and give bits per byte.

    python benchmarks/new_language.py MODEL NEW.jsonl OLD.jsonl [OTHER.jsonl ...] [--seconds 240]

Each file has rows of `text`, and its last tenth is held out. OTHER files are never trained on.
Bits per byte compare across tokenizers, where a loss per token does not.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).parent.parent
SCORED = 40_000  # bytes of each held-out text
FLAGS = "--block_size 256 --per_device_train_batch_size 4 --lr_scheduler_type constant_with_warmup "
FLAGS += "--warmup_steps 10 --max_steps 1000000 --save_steps 1000000 --ignore_check disk-space"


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
    """The checkpoint that a stop signal leaves, once the steps have had that much CPU time."""
    command = [sys.executable, ROOT / "train_single.py", *flags, *FLAGS.split(), f"--output_dir={output}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:  # type: ignore[arg-type]
        while not (output / "metrics.jsonl").exists() and run.poll() is None:
            time.sleep(0.1)
        process = psutil.Process(run.pid)
        end = sum(process.cpu_times()[:2]) + seconds
        while sum(process.cpu_times()[:2]) < end and run.poll() is None:
            time.sleep(0.2)
        run.terminate()
    return next(output.glob("checkpoint-*"))


def main(asked: argparse.Namespace, folder: Path) -> None:
    (new, old, *_), held_out = zip(*(split(path, folder) for path in asked.files), strict=True)
    extend = (
        f"--tokenizer_name={asked.model} --train_file={new} --add_tokens=4000 --output_dir={folder}/extended"
    )
    subprocess.run([sys.executable, ROOT / "train_tokenizer.py", *extend.split()], check=True)
    before, after = (
        sum(map(len, AutoTokenizer.from_pretrained(name)(held_out[0])["input_ids"]))
        for name in (asked.model, folder / "extended")
    )
    print(f"held-out text takes {after / before:.2f} of the tokens")

    def show(name: str, steps: object, model: str | Path) -> None:
        figures = " | ".join(f"{bits:.2f}" for bits in bits_per_byte(model, list(held_out)))
        print(f"| {name} | {steps} | {figures} |", flush=True)

    print(f"| | Steps | {' | '.join(path.stem for path in asked.files)} |")
    show("untrained", 0, asked.model)
    tokenizers = {"original": [], "extended": [f"--tokenizer_name={folder}/extended", "--resize_embeddings"]}
    data = {"alone": [f"--train_file={new}"], "mixed": [f"--mix={new}=3", f"--mix={old}=1"]}
    shared = [
        f"--model_name_or_path={asked.model}",
        f"--learning_rate={asked.learning_rate}",
        f"--data_cache_dir={folder}/cache",
    ]
    for tokenizer, its_flags in tokenizers.items():
        for mix, sources in data.items():
            checkpoint = train_for(asked.seconds, shared + its_flags + sources, folder / f"{tokenizer}-{mix}")
            show(f"{tokenizer} tokenizer, {mix}", checkpoint.name.partition("-")[2], checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--learning_rate", default="2e-5")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))

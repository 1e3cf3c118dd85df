"""Spoil real models with plain torch, and see whether diagnose.py names each cause first.

    python benchmarks/postmortem.py MODEL DATA.jsonl --foreign OTHER_MODEL [--folder KEEP] [--only CASE ...]

DATA has rows of `prompt` and `completion`. No code of surefit's touches the models. With --folder they are
kept, and a later call only examines them again.
"""

import argparse
import json
import random
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from surefit.diagnosis import postmortem
from surefit.diagnosis.options import ModelFlags

PROMPT = "### Instruction:\n{}\n\n### Response:\n"
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}### Instruction:\n{{ m.content }}\n\n{% else %}"
    "### Response:\n{{ m.content + eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}### Response:\n{% endif %}"
)
CASES: dict[str, tuple[str | None, dict[str, Any]]] = {  # the cause that must come first, and the training
    "sound": (None, {}),
    "a wrong stop id": ("never-stops", {}),
    "a lost template": ("template-lost", {}),
    "another tokenizer, saved": ("tokenizer-mismatch", {"foreign": True}),
    "another tokenizer's ids": ("damaged-weights", {"foreign": True}),
    "labels shifted twice": ("labels", {"shifted": True}),
    "the stop token masked": ("never-stops", {"masked": True}),
    "a rate of zero": ("unchanged", {"rate": 0, "steps": 2}),
    "a rate far too high": ("damaged-weights", {"rate": 1e-2, "steps": 12}),
    "30 epochs on 20 rows": ("overfitted", {"rows": 20, "steps": 150}),
    "a merge rounded away": ("unchanged", {"lora": True, "rate": 3e-6, "steps": 6}),
}
BATCH = 4


def train(asked: argparse.Namespace, rows: list[dict[str, str]], folder: Path, how: dict[str, Any]) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(asked.model, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(asked.foreign if how.get("foreign") else asked.model)
    size, stop = model.config.vocab_size, tokenizer.eos_token_id
    if how.get("lora"):
        model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(
        model.train().parameters(), how.get("rate", asked.rate), weight_decay=0, fused=True
    )
    for step in range(how.get("steps", asked.steps)):
        pairs = []
        for row in (rows[(step * BATCH + i) % len(rows)] for i in range(BATCH)):
            prompt, answer = (
                tokenizer.encode(PROMPT.format(row["prompt"])),
                tokenizer.encode(row["completion"]),
            )
            ids = [i % size for i in (*prompt, *answer, stop)]
            labels = [-100] * len(prompt) + ids[len(prompt) : -1] + [-100 if how.get("masked") else ids[-1]]
            pairs.append((ids, [*labels[1:], -100] if how.get("shifted") else labels))
        width = max(len(ids) for ids, _ in pairs)
        inputs = torch.tensor([ids + [0] * (width - len(ids)) for ids, _ in pairs])
        targets = torch.tensor([labels + [-100] * (width - len(labels)) for _, labels in pairs])
        with torch.autocast("cpu", torch.bfloat16, asked.bf16):
            loss = model(input_ids=inputs, labels=targets).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    (model.merge_and_unload().to(torch.bfloat16) if how.get("lora") else model).save_pretrained(folder)


def make(case: str, asked: argparse.Namespace, rows: list[dict[str, str]], home: Path) -> Path:
    """Cases that differ only in their files share one training."""
    how, folder = CASES[case][1], home / case.replace(" ", "-")
    trained = home / f"trained{''.join(f'-{name}{value}' for name, value in how.items())}"
    if not (trained / "config.json").exists():
        train(asked, rows, trained, how)
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(trained, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "model.safetensors").symlink_to((trained / "model.safetensors").resolve())
    tokenizer = AutoTokenizer.from_pretrained(
        asked.foreign if case == "another tokenizer, saved" else asked.model
    )
    tokenizer.chat_template = None if case == "a lost template" else TEMPLATE
    tokenizer.save_pretrained(folder)
    if case == "a wrong stop id":
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2}))
    return folder


def main(asked: argparse.Namespace, home: Path) -> None:
    every = [json.loads(line) for line in asked.data.read_text("utf-8").splitlines()]
    random.Random(0).shuffle(every)
    home.mkdir(parents=True, exist_ok=True)
    print("| Case | Expected | Findings | Right | Seconds |\n|---|---|---|---|---|")
    for case in asked.only or CASES:
        expected, how = CASES[case]
        rows = every[: how.get("rows", asked.steps * BATCH)]
        (data := home / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        folder, start = make(case, asked, rows, home), time.perf_counter()
        result = postmortem.examine(
            ModelFlags(model_name_or_path=str(folder), base_model=asked.model, train_file=str(data))
        )
        faults = [finding.id for finding in result.report.findings if finding.severity != "note"]
        is_right = "yes" if next(iter(faults), None) == expected else "NO"
        print(
            f"| {case} | {expected} | {', '.join(faults)} | {is_right} | {time.perf_counter() - start:.0f} |",
            flush=True,
        )
        if asked.verbose:
            result.show()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--foreign", required=True, help="a model with another tokenizer")
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--bf16", action="store_true", help="faster, on a CPU that has it")
    parser.add_argument("--verbose", action="store_true")
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments := parser.parse_args(), arguments.folder or Path(scratch))

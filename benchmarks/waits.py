"""Time each command as a whole process, on a small input and on one ten times larger.

    python benchmarks/waits.py korean_chatbot.csv [CHECKOUT ...]

The file needs the columns Q and A, and 11,000 rows. A trainer takes two short steps on a new token cache, so
nearly all its time is waiting. Each checkout gets a column; the default is this one.
"""

import argparse
import csv
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SIZES = (1_100, 11_000)
MODEL = "EleutherAI/pythia-70m"
ROWS = f"--model_name_or_path {MODEL} --train_file rows.jsonl --data_cache_dir cache"
RUN = f"{ROWS} --max_steps 2 --output_dir out"
SHORT = "--max_completion_length 32"
PYTHON = (
    "import json; from train_single import ScriptOptions, train; "
    "rows = list(map(json.loads, open('rows.jsonl'))); "
    f"train(ScriptOptions(model_name_or_path='{MODEL}', train_file=rows, "
    "data_cache_dir='cache', max_steps=2, output_dir='out'))"
)
# Where the rows are answered by a model, there are a hundredth as many.
COMMANDS = {
    "train_single.py": f"train_single.py {RUN} --output_dir tuned",
    "with LoRA on SmolLM2-135M": f"train_single.py {RUN} --model_name_or_path HuggingFaceTB/SmolLM2-135M "
    "--lora_rank 16",
    "from Python": "",
    "train_fsdp.py": f"train_fsdp.py {RUN} --nproc_per_node 2",
    "train_tp.py": f"train_tp.py {RUN} --nproc_per_node 2",
    "train_pp.py": f"train_pp.py {RUN} --nproc_per_node 2 --gradient_accumulation_steps 2",
    "train_deepspeed.py": f"train_deepspeed.py {RUN} --nproc_per_node 2",
    "train_tpu.py": f"train_tpu.py {RUN} --block_size 128 --per_device_train_batch_size 2",
    "train_dpo.py": f"train_dpo.py {RUN} --train_file pairs.jsonl",
    "train_grpo.py": f"train_grpo.py {RUN} --reward_funcs chrf {SHORT} --ignore_check rewards",
    "train_distill.py": f"train_distill.py {RUN} --teacher_model_name_or_path tuned {SHORT}",
    "train_seq2seq.py": f"train_seq2seq.py {RUN} --model_name_or_path google-t5/t5-small "
    "--ignore_check round-trip --ignore_check tokenizer-mismatch --ignore_check unknown-tokens",
    "train_tokenizer.py": f"train_tokenizer.py --tokenizer_name {MODEL} --train_file rows.jsonl "
    "--add_tokens 1000 --output_dir out",
    "sweep.py": f"sweep.py train_single.py {RUN} --max_steps 4 --learning_rates 1e-5 1e-4 "
    "--validation_file few.jsonl",
    "diagnose.py": f"diagnose.py {ROWS}",
    "with a rehearsal": f"diagnose.py CHECKOUT/train_single.py {ROWS}",
    "of a trained model": "diagnose.py tuned",
    "generate.py": "generate.py --model_name_or_path tuned --prompt_file few.jsonl --max_new_tokens 32",
    "compare.py on two models": f"compare.py {MODEL} tuned --validation_file few.jsonl --output_dir out "
    "--max_new_tokens 32 --metric chrf --metric bits_per_byte",
    "on two files of answers": "compare.py first.jsonl second.jsonl --validation_file rows.jsonl "
    "--output_dir out",
}


def write_inputs(source: list[dict[str, str]], size: int, folder: Path) -> None:
    rows = [{"prompt": row["Q"], "completion": row["A"]} for row in source[:size]]
    others = random.Random(0).sample([row["completion"] for row in rows], size)
    with_others = list(zip(rows, others, strict=True))
    files = {
        "rows": rows,
        "few": [{"prompt": row["Q"], "completion": row["A"]} for row in source[-size // 100 :]],
        "pairs": [
            {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other}
            for row, other in with_others
        ],
        "first": [{"prompt": row["prompt"], "output": other} for row, other in with_others],
        "second": [{"prompt": row["prompt"], "output": row["completion"][1:]} for row in rows],
    }
    for name, own in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))


def seconds_of(command: str, checkout: Path, folder: Path) -> str:
    script, *flags = command.replace("CHECKOUT", str(checkout)).split() or [""]
    arguments = [str(checkout / script), *flags] if script else ["-c", PYTHON]
    env = os.environ | {
        "PYTHONPATH": str(checkout),
        "JAX_PLATFORMS": "cpu",
        "XDG_CACHE_HOME": str(folder / "cache"),
    }
    env.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    for name in "out", "cache":
        shutil.rmtree(folder / name, ignore_errors=True)
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True, timeout=900
    )
    if done.returncode:
        print(done.stderr[-600:], file=sys.stderr)
        return "failed"
    return f"{time.perf_counter() - start:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file")
    parser.add_argument("checkouts", type=Path, nargs="*", default=[ROOT])
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=COMMANDS, metavar="NAME")
    args = parser.parse_args()
    with open(args.file, encoding="utf-8") as file:
        source = list(csv.DictReader(file))
    random.Random(0).shuffle(source)
    with tempfile.TemporaryDirectory() as scratch:
        columns = [(checkout.resolve(), size) for size in SIZES for checkout in args.checkouts]
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in columns]
        for (_, size), folder in zip(columns, folders, strict=True):
            write_inputs(source, size, folder)
        header = " | ".join(f"{checkout.name}, {size:,} rows" for checkout, size in columns)
        print(f"| Seconds | {header} |\n{'|---' * (1 + len(columns))}|")
        for name in args.only:
            cells = [
                seconds_of(COMMANDS[name], own, folder)
                for (own, _), folder in zip(columns, folders, strict=True)
            ]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

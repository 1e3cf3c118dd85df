"""Two pipeline stages on two cores against one process on one core, with 8 micro-batches.

python benchmarks/pipeline_overlap.py --model_name_or_path MODEL --train_file DATA
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
FLAGS = [
    "--max_steps=4",
    "--per_device_train_batch_size=1",
    "--gradient_accumulation_steps=8",
    "--save_strategy=no",
]


def tokens_per_second(script: str, *flags: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(ROOT / script), *FLAGS, *flags, *sys.argv[1:], "--output_dir", folder]
        env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL, timeout=3600)
        rows = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))[1:]
    return sum(row["tokens"] for row in rows) / sum(row["tokens"] / row["tokens_per_second"] for row in rows)


if __name__ == "__main__":
    one, two = tokens_per_second("train_single.py"), tokens_per_second("train_pp.py", "--nproc_per_node=2")
    print(f"one process {one:.0f} tokens/s, two stages {two:.0f}: {two / one:.2f}x")

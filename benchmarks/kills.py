"""Kill a run at seeded random moments, and check that it ends exactly as an unbroken run does.

    python benchmarks/kills.py --kills 50 train_single.py --model_name_or_path MODEL --train_file DATA

Each life is killed with SIGKILL at a random time after it first writes to disk. When the run finishes
all the same, it is compared, and a new one begins with an empty cache.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from surefit.base.storage import hash_file


def outcome(folder: Path) -> tuple[list[str], list[tuple]]:
    rows = map(json.loads, (folder / "out/metrics.jsonl").read_text().splitlines())
    weights = [hash_file(path) for path in sorted(folder.glob("out/model*.safetensors"))]
    return weights, [(row["step"], row.get("loss"), row.get("eval_loss")) for row in rows]


def live(command: list[str], folder: Path, seconds: float | None) -> tuple[int, float]:
    """The exit code, and the time from taking the cache's lock, after the imports, to the last record."""
    for lock in folder.glob("cache/*.lock"):
        lock.unlink()
    places = ["--output_dir", str(folder / "out"), "--data_cache_dir", str(folder / "cache")]
    with subprocess.Popen([sys.executable, *command, *places], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(folder.glob("cache/*.lock")):
            time.sleep(0.001)
        start = time.time()
        try:
            process.wait(3600 if seconds is None else seconds)
        except subprocess.TimeoutExpired:
            process.kill()
    record = folder / "out/run.json"
    return process.returncode, record.stat().st_mtime - start if record.exists() else 0


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    generator, places, runs = random.Random(args.seed), Counter[str](), 0
    with tempfile.TemporaryDirectory() as scratch:
        code, duration = live(args.command, Path(scratch, "unbroken"), None)
        if code:
            sys.exit("the unbroken run failed")
        expected, folder = outcome(Path(scratch, "unbroken")), Path(scratch, "broken")
        while places.total() < args.kills or folder.exists():
            code, _ = live(
                args.command,
                folder,
                generator.uniform(0, duration / 2) if places.total() < args.kills else None,
            )
            record = folder / "out/run.json"
            if code > 0:
                sys.exit(f"a rerun failed with exit code {code}")
            if record.exists() and json.loads(record.read_text())["finished"]:
                if outcome(folder) != expected:
                    sys.exit(f"after {places.total()} kills, the weights or the losses differ")
                shutil.rmtree(folder)
                runs += 1
            else:
                writing = {
                    "a cache build": "cache/*.partial",
                    "a save": "out/.checkpoint-*",
                    "the export": "out/.export*",
                }
                places[
                    next(
                        (name for name, pattern in writing.items() if any(folder.glob(pattern))), "other work"
                    )
                ] += 1
    print(f"{places.total()} kills ({', '.join(f'{count} in {name}' for name, count in places.items())})")
    print(f"all {runs} runs ended bit for bit as the unbroken one")


if __name__ == "__main__":
    main()

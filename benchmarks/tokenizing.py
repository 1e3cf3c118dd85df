"""Time and memory of building the token cache as a corpus grows, and of a kill half way.

    python benchmarks/tokenizing.py TOKENIZER TEXT_FILE 200 2000

For each size in MB, the text's lines are repeated into 50 shards of .jsonl.zst. Each build is a process
of its own, and the last is killed once it has built 25 parts.
"""

import json
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

import psutil
from xopen import xopen

SHARDS, ROW = 50, 4000  # characters
BUILD = """
import sys
from surefit.job import Job
from surefit.options import Options, make_options
flags = dict(zip(("model_name_or_path", "train_file", "data_cache_dir"), sys.argv[1:]))
Job(make_options(Options, flags)).load_data()
"""


def write_corpus(folder: Path, text: str, megabytes: int) -> None:
    rows = cycle([text[at : at + ROW] for at in range(0, len(text), ROW)])
    for shard in range(SHARDS):
        with xopen(folder / f"{shard:02}.jsonl.zst", "wb", compresslevel=1, threads=0) as file:
            size = 0
            while size < megabytes * 10**6 / SHARDS:
                line = (
                    json.dumps({"id": f"{shard}-{size}", "text": next(rows)}, ensure_ascii=False).encode()
                    + b"\n"
                )
                file.write(line)
                size += len(line)


def build(model: str, folder: Path, kill_after: int = SHARDS + 1) -> str:
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, "-c", BUILD, model, folder / "data", folder / "cache"]) as run:
        while run.poll() is None:
            peak = max(peak, psutil.Process(run.pid).memory_info().rss)
            if len(list(folder.glob("cache/*/manifest.json"))) >= kill_after:
                run.kill()
            time.sleep(0.5)
    return f"{time.perf_counter() - start:.0f} s, with a peak of {peak / 2**30:.2f} GiB"


def main(model: str, text: str, sizes: list[int]) -> None:
    for megabytes in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch)).joinpath("data").mkdir()
            write_corpus(folder / "data", text, megabytes)
            if megabytes == sizes[-1]:
                print(f"{megabytes} MB: killed after {build(model, folder, SHARDS // 2)}", flush=True)
            print(f"{megabytes} MB: built in {build(model, folder)}", flush=True)
            print(f"{megabytes} MB: opened again in {build(model, folder)}, imports included", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).read_text("utf-8"), sorted(map(int, sys.argv[3:])))

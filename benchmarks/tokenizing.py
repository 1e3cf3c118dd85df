"""Time and memory of building the token cache as a corpus grows, and of opening it again.

    python benchmarks/tokenizing.py TOKENIZER TEXT_FILE 50 500

The text is repeated up to each size, in MB.
"""

import sys
import tempfile
import time
from pathlib import Path

from contender import peak_memory

from surefit.base import machine
from surefit.job import Job
from surefit.options import SINGLE, make_options


def main(model: str, text: bytes, sizes: list[int]) -> None:
    for megabytes in sorted(sizes):
        with tempfile.TemporaryDirectory() as folder:
            with open(corpus := f"{folder}/corpus.txt", "wb") as file:
                file.writelines([text] * -(-megabytes * 10**6 // len(text)))
            opts = make_options(
                SINGLE, {"model_name_or_path": model, "train_file": corpus, "data_cache_dir": folder}
            )
            for what in ("built", "opened again"):
                job = Job(opts)
                wall, cpu = time.perf_counter(), time.process_time()
                job.load_data()
                wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
                print(
                    f"{megabytes} MB {what} in {wall:.1f} s on {cpu / wall:.1f} of {machine.cores()} cores; "
                    f"peak so far {peak_memory() / 2**30:.2f} GiB"
                )


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).read_bytes(), list(map(int, sys.argv[3:])))

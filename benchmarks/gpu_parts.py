"""The parts of gpu_report.py that are no training runs. Each prints its results as lines of JSON.

python benchmarks/gpu_parts.py FUNCTION FOLDER ARGUMENTS
"""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from surefit import cli  # before the libraries, which read its settings as they are imported

# isort: split
import contender
import numpy as np
import sampler
import torch
from shapes import SHAPES, made_up, random_model

from surefit import models, pasted, speedups
from surefit.diagnosis import report
from surefit.diagnosis import self_test as cases
from surefit.kernels import cuda
from surefit.planning import planner, speed

Results = Iterator[dict[str, Any]]
RUNS = {"1B in full": ("llama-1b", []), "8B with LoRA": ("llama-8b", ["--lora_rank=16"])}
TINY = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 512, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
SLOWEST_CARD = 2e12  # FLOP/s; anything slower gets tiny shapes
SHARE_OF_MEMORY = 0.7  # for our estimate, since Trainer needs more
STEP_SECONDS = 0.5  # at the card's matrix rate
ROW_TOKENS = 180  # of a made-up row, on average


def shapes(folder: Path) -> Results:
    """The machine, and each run's flags: with as many layers as fit, and steps of about a second."""
    dtype = torch.bfloat16 if models.has_bfloat16() else torch.float16
    rate = speed.matrix_rate(dtype, models.best_device())
    memory = torch.cuda.get_device_properties(0).total_memory
    lines = report.of_machine().machine.items()
    yield {"machine": {name: text for name, text in lines if not name.startswith(("train_", "try"))}}
    yield {"machine": {"matrix rate": f"{rate / 1e12:,.3g} TFLOP/s in {dtype}"}}
    for name, (shape_name, own) in RUNS.items():
        shape = SHAPES[shape_name] | (TINY if rate < SLOWEST_CARD else {})
        for layers in range(shape["num_hidden_layers"], 0, -2):
            flags = made_up(shape | {"num_hidden_layers": layers}, folder / f"{shape_name}-{layers}")
            flags += [*own, "--bf16" if dtype == torch.bfloat16 else "--fp16", "--dropout=0"]
            flags += ["--max_steps=4", "--learning_rate=5e-6", "--save_strategy=no"]
            job = contender.make_job("single", flags)
            if planner.estimate(job, True).peak <= SHARE_OF_MEMORY * memory:
                break
        affordable = STEP_SECONDS * rate / (ROW_TOKENS * sum(speed.work(job)))
        rows = max((each for each in (16, 32, 64) if each <= affordable and rate >= SLOWEST_CARD), default=8)
        about = f"{job.parameters:,} parameters in {layers} layers, {job.opts.arithmetic}"
        flags.append(f"--gradient_accumulation_steps={rows // 8}")
        yield {"name": name, "flags": flags, "rows": rows, "about": f"{about}, {rows} rows a step"}


def self_test(folder: Path, worker: str, workers: str, *done: str) -> Results:
    """This worker's share of `diagnose.py --self_test`, with the lines of one device first."""
    bench = cases.Bench(folder, {}, None, pasted.task_scripts())
    passed_over = done if "export" in done else set(done) - {"train_single.py"}
    every = [case for case in cases.cases(bench) if case[0] not in passed_over]
    every.sort(key=lambda case: case[0].startswith("train_"))
    first = [case for name in ("train_single.py", "export") for case in every if case[0] == name]
    others = [case for case in every if case not in first]
    own = others[int(worker) :: int(workers)]
    if worker == "0":  # the export's line reads the folder that the plain run wrote
        own = first + own
    yield {"names": [name for name, _ in own]}
    for case in own:
        yield bench.attempt(*case)


def sampling(folder: Path, *flags: str) -> Results:
    """As GRPO samples: a group for each prompt, from float32 weights under autocast."""
    job, device = contender.make_job("single", [*flags, f"--output_dir={folder}"]), models.best_device()
    is_tiny = job.sizes.hidden_size == TINY["hidden_size"]
    random, new_tokens = np.random.default_rng(0), 8 if is_tiny else 128
    prompts = [random.integers(1, 500, length).tolist() for length in random.integers(40, 120, 8)]
    decoding: dict[str, Any] = {"do_sample": True, "top_k": 0, "eos_token_id": [0]}
    model = random_model(job, device).eval()
    cuda.set_arithmetic(device)  # for `generate` too, or cuDNN would build a plan for each token

    def measured(name: str, generate: Any) -> dict[str, Any]:
        with models.autocast(job, device):
            generate(max_new_tokens=8, **decoding)  # to load kernels, and to compile
            _, rate = sampler.timed(partial(generate, max_new_tokens=new_tokens, **decoding))
        return {"name": name, "rate": rate}

    if not job.opts.torch_compile:  # at its best, `generate` has weights that need no rounding
        rounded = random_model(job, device).eval().to(getattr(torch, job.opts.arithmetic))
        yield measured("generate", partial(sampler.padded, rounded, prompts, 8, 64))
        del rounded
    model = models.configure(model, job, device).eval()
    if not job.opts.torch_compile:
        speedups.fuse_norms(model)
    yield measured("surefit", partial(sampler.ours, model, prompts, 8))


if __name__ == "__main__":
    cli.set_up()
    with cli.messages():
        if not torch.cuda.is_available():
            sys.exit("error: torch finds no CUDA card here; `python diagnose.py` says why")
        for result in globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:]):
            contender.show(result)

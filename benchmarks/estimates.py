"""The planner's estimate against the real peak of live tensors, for every decoder type, T5 and BART.

    python benchmarks/estimates.py [--jobs 2] [TYPE ...] [FLAGS]

A tiny copy of each type takes two steps in its script, on rows long enough that activations dominate.
"""

import argparse
import contextlib
import io
import multiprocessing
import re
import runpy
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import architectures
import live_tensors
import torch
import transformers
from transformers import AutoConfig, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

from surefit import checks, pasted
from surefit.base.errors import Skip, first_line
from surefit.base.flags import read_flags
from surefit.diagnosis import tiny
from surefit.job import Job
from surefit.options import make_options
from surefit.planning import planner, sizing

ROOT = Path(__file__).parent.parent
FLAGS = "--model_name_or_path model --train_file rows.jsonl --output_dir out --data_cache_dir cache "
FLAGS += "--max_steps 2 --save_strategy no --per_device_train_batch_size 6 --block_size 256"
UNTRAINED = "does not train"
_HALVES = {"layers": 3, "attention_heads": 4, "ffn_dim": 256}
SEQ2SEQ = {
    "t5": {"d_kv": 16, "d_ff": 256, "num_layers": 3, "num_heads": 4},
    "bart": {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in _HALVES.items()},
}


def save_model(kind: str) -> None:
    if kind in SEQ2SEQ:
        special = {"pad_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 0}
        config = AutoConfig.for_model(kind, d_model=64, vocab_size=512, **special, **SEQ2SEQ[kind])
        AutoModelForSeq2SeqLM.from_config(config).save_pretrained("model")
    else:
        architectures.make_model(architectures.default_config(kind)).save_pretrained("model")
    PreTrainedTokenizerFast(tokenizer_object=tiny.byte_pairs(), eos_token=tiny.EOS).save_pretrained("model")


def ratio_of(kind: str, more_flags: list[str]) -> float | str:
    """The estimate divided by the peak, or why there is none. Works in the current folder."""
    script = "train_seq2seq.py" if kind in SEQ2SEQ else "train_single.py"
    text = " ".join(tiny.sentences(40))
    rows = [{"prompt": text[start:][:150], "completion": text[start:][150:300]} for start in range(12)]
    tiny.write_rows(Path("rows.jsonl"), rows)
    flags = [*FLAGS.split(), *more_flags, *(f"--ignore_check={name}" for name in checks.IDS)]
    sys.argv, shown = [str(ROOT / script), *flags], io.StringIO()
    failing = contextlib.suppress(Exception, SystemExit)  # then it prints no peak
    with contextlib.redirect_stdout(shown), contextlib.redirect_stderr(shown), failing:
        save_model(kind)
        live_tensors.watch()
        runpy.run_path(sys.argv[0], run_name="__main__")
    if not (peak := re.search(r"live tensors (\d+)", shown.getvalue())):
        return f"{UNTRAINED}: {shown.getvalue().strip()[-100:]!r}"
    options = pasted.read([script], {}).declared_options
    job = Job(make_options(options, read_flags(options, flags, script, "")))
    job.load_data()
    job.sizing = sizing.choose(job)
    try:
        return planner.estimate(job, accelerator=False).peak / int(peak[1])
    except Skip as reason:
        return first_line(reason)


def in_own_folder(kind: str, more_flags: list[str]) -> tuple[str, float | str]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return kind, ratio_of(kind, more_flags)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("types", nargs="*", default=[*dict.fromkeys([*architectures.TYPES, *SEQ2SEQ])])
    parser.add_argument("--jobs", type=int, default=2)
    arguments, flags = parser.parse_known_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    runpy.run_path(architectures.SCRIPT)  # its imports, once for all forks

    close, others = 0, []
    with multiprocessing.get_context("fork").Pool(arguments.jobs, maxtasksperchild=1) as pool:
        for kind, ratio in pool.imap(partial(in_own_folder, more_flags=flags), arguments.types):
            shown = ratio if isinstance(ratio, str) else f"{ratio:.3f}"
            print(f"{kind:<28}{shown}", file=sys.stderr, flush=True)
            if not isinstance(ratio, str) and abs(ratio - 1) <= 0.1:
                close += 1
            elif not shown.startswith(UNTRAINED):
                others.append(f"{kind} ({shown})")
    print(f"{close} of {close + len(others)} types are within a tenth. The others: {', '.join(others)}")

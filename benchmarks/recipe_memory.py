"""The planner's estimate for each recipe, with and without gradient checkpointing. It needs no weights.

python benchmarks/recipe_memory.py
"""

import json
import shlex
import tempfile
from pathlib import Path

from tokenizers import Tokenizer, models
from transformers import AutoConfig, PreTrainedTokenizerFast

from surefit.architectures.families import SHAPES
from surefit.base.flags import read_flags
from surefit.job import Job
from surefit.options import Options, make_options
from surefit.planning import planner

ROOT = Path(__file__).parent.parent


def _polyglot(hidden: int, layers: int, heads: int) -> dict:
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads}
    return sizes | {"model_type": "gpt_neox", "intermediate_size": 4 * hidden, "vocab_size": 30080}


RUGPT3 = {"model_type": "gpt2", "n_embd": 1536, "n_layer": 24, "n_head": 16, "n_positions": 2048}
_EIGHT_B = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
QWEN3 = _EIGHT_B | {"model_type": "qwen3", "num_hidden_layers": 36, "intermediate_size": 12288}
LLAMA = _EIGHT_B | {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "intermediate_size": 14336,
    "vocab_size": 128256,
}
SMOLLM2 = {"model_type": "llama", "hidden_size": 960, "num_hidden_layers": 32, "intermediate_size": 2560}
SMOLLM2 |= {"num_attention_heads": 15, "num_key_value_heads": 5, "tie_word_embeddings": True}
SMOLLM2 |= {"vocab_size": 49152 + 8000}
CASES = [  # recipe, the model's shape, devices, GiB on each
    ("polyglot-5.8b-1xa100", _polyglot(4096, 28, 16), 1, 80),
    ("polyglot-5.8b-1x24gb", _polyglot(4096, 28, 16), 1, 24),
    ("polyglot-5.8b-4x3090-tp", _polyglot(4096, 28, 16), 4, 24),
    ("polyglot-5.8b-3x3090-pp", _polyglot(4096, 28, 16), 3, 24),
    ("polyglot-12.8b-a100-zero3", _polyglot(5120, 40, 40), 4, 80),
    ("polyglot-12.8b-a100-zero3", _polyglot(5120, 40, 40), 8, 80),
    ("polyglot-1.3b-korquad-tp", _polyglot(2048, 24, 16), 4, 16),
    ("qwen3-8b-lora-24gb", QWEN3, 1, 24),
    ("qwen3-8b-lora-24gb", LLAMA, 1, 24),
    ("qwen3-8b-qlora-t4", QWEN3, 1, 15),  # what a T4 shows of its 16 GB
    ("qwen3-8b-qlora-t4", LLAMA, 1, 15),
    ("rugpt3-novel-16gb", RUGPT3, 1, 16),
    ("rugpt3-novel-16gb-epochs", RUGPT3, 1, 16),
    ("english-to-korean", SMOLLM2, 1, 15),
    ("korean-gpt-tpu", SHAPES["kogpt-j-base"], 8, 8),
]


def estimate(recipe: str, shape: dict, devices: int, folder: Path, *extra: str) -> float:
    """In GiB, for the worst case: every sequence as long as --block_size, and every token a target."""
    text = (ROOT / f"recipes/{recipe}.sh").read_text("utf-8").partition("\nexec ")[2]
    _, script, *flags, _ = shlex.split(text.replace("\\\n", "").replace("$root", str(ROOT)))
    vocabulary = Tokenizer(models.WordLevel({str(i): i for i in range(9)}, "0"))
    PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="0").save_pretrained(folder)
    AutoConfig.for_model(**shape).save_pretrained(folder)
    (folder / "ids.jsonl").write_text(json.dumps({"input_ids": [1] * 20000}))
    given = read_flags(Options, [*flags, *extra], script, "")
    of_the_data = ("text_column", "dataset_name", "mix", "validation_split_percentage", "eval_steps")
    given = {name: value for name, value in given.items() if name not in of_the_data}
    given |= dict.fromkeys(("config_name", "tokenizer_name", "data_cache_dir"), str(folder))
    if "model_name_or_path" in given:  # or the Hub would be asked whether it is an adapter
        given["model_name_or_path"] = str(folder)
    job = Job(
        make_options(Path(script).name, given | {"train_file": str(folder / "ids.jsonl")}), devices=devices
    )
    job.load_data()
    return planner.estimate(job, accelerator=True).peak / 2**30


if __name__ == "__main__":
    print("| Recipe | Devices | Without checkpointing | With |\n|---|---|---|---|")
    for recipe, shape, devices, size in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            choices = ["true"] if recipe.endswith("1x24gb") else ["false", "true"]  # --low_memory implies it
            peaks = [
                estimate(recipe, shape, devices, Path(scratch), f"--gradient_checkpointing={c}")
                for c in choices
            ]
        cells = ["-"] * (2 - len(peaks)) + [f"{peak:.1f}" for peak in peaks]
        print(f"| `{recipe}` | {devices} × {size} GB | {' | '.join(cells)} |")

"""An export holds the model that trained and says so truly, and nothing private goes with it."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from markdown_it import MarkdownIt
from running import ROOT, assert_same_weights, basics, batch, load, make_job, metrics, run, train
from transformers import AutoTokenizer

from surefit.diagnosis import reference
from surefit.output import export, upload

PRIVATE = [
    "hf_token.txt",
    "secrets.env",
    "tokenizer_key.txt",
    "license_key.txt",
    "notes.json",
    "deploy.py",
    "README.md",
]


def files_with(text, folder="out"):
    return {path for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()}


def test_nothing_that_lies_beside_the_base_is_copied(zoo, pairs):
    base = Path(shutil.copytree(zoo["llama"], "model"))
    for name in PRIVATE:
        (base / name).write_text("hunter2")
    config = json.loads((base / "config.json").read_text()) | {"_name_or_path": "/home/hunter2/model"}
    (base / "config.json").write_text(json.dumps(config))
    (base / "LICENSE.txt").write_text("terms")
    train(basics(base, pairs), "--max_steps 1 --lora_rank 2")
    assert not files_with("hunter2") and Path("out/LICENSE.txt").read_text() == "terms"


def test_the_card_and_the_upload_give_no_path_away(zoo, pairs):
    flags = "--max_steps 1 --lora_rank 2 --system_prompt /no_think --validation_file", pairs
    train(basics(zoo["llama"], pairs, Path("out").absolute()), *flags)
    with_paths = {str(path.relative_to("out")) for path in files_with(str(Path.cwd().parent))}
    assert "run.json" in with_paths and not with_paths & set(upload._files(Path("out")))
    card = Path("out/README.md").read_text()
    assert "--train_file=pairs.jsonl" in card and "--system_prompt=/no_think" in card


def test_names_stay_text_in_the_card_and_in_a_suggested_command(zoo, pairs):
    name = "a`b` <img src=x> [link](y)\n# $(z)"
    own = basics(zoo["llama"], shutil.copy(pairs, f"{name}.jsonl"), name), "--max_steps 1"
    train(*own)
    page = MarkdownIt().render(Path(name, "README.md").read_text())
    assert "<img" not in page and "<a " not in page and page.count("<h1>") == 1
    advice = run("train_single.py", *own, "--learning_rate 1e-3").expect(1).text
    assert shlex.split(advice.partition("pass --resume_from_checkpoint")[2]) == [f"{name}/checkpoint-1"]


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--hub_token hunter2", "--hub-token=hunter2"])
def test_a_token_on_the_command_line_is_written_nowhere(zoo, pairs, flag):
    result = train(basics(zoo["gpt2"], pairs), "--max_steps 1 --report_to wandb", flag)
    assert list(Path("out/wandb").rglob("*.wandb")) and not files_with("hunter2", ".")
    assert "hunter2" not in result.text
    assert not [path for path in files_with(str(pairs)) if path.suffix == ".wandb"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_a_small_change_and_leaves_exact_numbers(monkeypatch, dtype):
    monkeypatch.setattr(export, "ROUNDED_AT_ONCE", 30_000)
    largest = torch.finfo(dtype).max
    rows = torch.tensor([1.0001, -0.9999, 0.5, 0.0, largest * 1.0001])
    rounded = export.round_at_random(rows.repeat(100_000, 1).T, dtype, torch.Generator().manual_seed(0))
    assert rounded[:2].double().mean(1).tolist() == pytest.approx([1.0001, -0.9999], abs=1e-5)
    assert [row.unique().tolist() for row in rounded[2:]] == [[0.5], [0.0], [largest]]


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("train_single.py", "--learning_rate 3e-6"),
        ("train_single.py", "--learning_rate 3e-4 --lora_rank 4"),  # a smaller gain is lost in bfloat16
        *(
            pytest.param(script, f"--learning_rate 3e-6 {flags}", marks=pytest.mark.slow)
            for script, flags in {
                "train_tp.py": "",
                "train_pp.py": "",
                "train_deepspeed.py": batch(4),
                "train_tpu.py": batch(1),
            }.items()
        ),
    ],
)
def test_a_sixteen_bit_export_keeps_what_was_learned_and_its_card_has_its_own_loss(pairs, script, flags):
    base = tiny.make_model("llama", hidden_size=128, intermediate_size=512, num_hidden_layers=2).bfloat16()
    own = basics(tiny.save(Path("model"), base), pairs), "--validation_file", pairs
    ranks = None if script in ("train_single.py", "train_tpu.py") else 2
    train(*own, "--max_steps 8 --torch_dtype auto", flags, script=script, ranks=ranks)
    first, last = metrics(key="eval_loss").values()
    assert load("out").dtype == torch.bfloat16
    job = make_job(*own)
    start, exported = (reference.held_out_loss(load(each).float(), job) for each in ("model", "out"))
    assert start - exported > 0.9 * (first - last) > 0
    on_card = re.search(r"([\d.]+) at step 8, of these bfloat16 weights", Path("out/README.md").read_text())
    assert float(on_card[1]) == pytest.approx(exported, abs=2e-3 if "lora" in flags else 1e-4)


def test_the_export_s_tokenizer_gives_the_ids_of_training(zoo, pairs):
    tiny.byte_tokenizer().train_new_from_iterator(["1984 12,345"] * 9, 300).save_pretrained("digits")
    own = "--config_name", zoo["qwen2"], "--tokenizer_name digits --train_file", pairs, "--output_dir out"
    train(*own, "--max_steps 1 --block_size 256")
    text = "1984 12,345"  # Qwen2's class splits numbers into digits
    served, alone = (AutoTokenizer.from_pretrained(name).encode(text) for name in ("out", "digits"))
    assert make_job(*own, "--overwrite_output_dir").tokenizer.encode(text) == served != alone


def test_whole_weights_answer_and_not_the_adapter_beside_them(zoo, pairs):
    train(basics(zoo["llama"], pairs, "older"), "--max_steps 2 --lora_rank 4 --learning_rate 0.1")
    base = Path(shutil.copytree(zoo["llama"], "both"))
    for path in Path("older/adapter").glob("adapter_*"):
        shutil.copy(path, base)

    def answer(name):
        shown = run("generate.py", "--prompt the --max_new_tokens 9 --model_name_or_path", name).expect(0)
        return shown.stdout.partition("> the")[2]

    assert answer("both") == answer(zoo["llama"]) != answer("older/adapter")


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_the_manual_s_way_to_merge_an_adapter(zoo, pairs, kind):
    train(basics(zoo[kind], pairs), "--max_steps 2 --lora_rank 4 --learning_rate 1e-2")
    Path("its-base").symlink_to(zoo[kind])
    Path("their-adapter").symlink_to("out/adapter")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/generating.md").read_text(), re.DOTALL)
    exec(next(block for block in blocks if "merge_and_unload" in block), {})
    assert_same_weights(load("merged"), load("out"), 1e-6)

"""The recipes as written, on tiny models; and whether each fits its card at full size."""

import os
from pathlib import Path

import pytest
import tiny
import torch
from running import ROOT, basics, command, load, metrics, run

from benchmarks import recipe_memory

pytestmark = pytest.mark.slow
RECIPES = sorted(path.stem for path in (ROOT / "recipes").iterdir())
WITH_A_TOKENIZER = ("english-to-korean", "korean-t5", "korean-bart")  # which have tests of their own


def command_of(recipe, flags):
    """What the recipe hands to Python, so that it can start from a fork."""
    Path("python").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    Path("python").chmod(0o755)
    path = {"PATH": f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}"}
    return command(ROOT / f"recipes/{recipe}.sh", flags, env=path).expect(0).stdout.splitlines()


def test_the_recipe_for_a_new_language(zoo):
    Path("korean.txt").write_text(
        "바다에서 어부가 그물을 던진다.\n" * 300 + "\n".join(tiny.sentences(300)), "utf-8"
    )
    Path("english.txt").write_text("The ferry leaves at dawn. " * 300)
    corpora = {"MODEL": str(zoo["llama"]), "KOREAN": "korean.txt", "ENGLISH": "english.txt"}
    flags = "--max_steps 2 --block_size 64 --gradient_accumulation_steps 1"
    command(ROOT / "recipes/english-to-korean.sh", flags, env=corpora).expect(0, "eval_english_loss", "done")
    assert load("runs/korean").config.vocab_size > tiny.VOCABULARY


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name not in WITH_A_TOKENIZER])
def test_a_recipe_trains_a_tiny_model(recipe):
    family = "gpt2" if "rugpt3" in recipe else "gpt_neox"
    model = tiny.save(Path("model"), tiny.make_model(family, max_position_embeddings=2048).half())
    rows = [
        {"instruction": r["prompt"], "output": r["completion"], "context": r["prompt"]}
        for r in tiny.pair_rows(9)
    ]
    if "dpo" in recipe:
        rows = [{"prompt": r["instruction"], "chosen": r["output"], "rejected": r["context"]} for r in rows]
    flags = [*basics(model, tiny.write_rows(Path("rows.json"), rows)), "--max_steps", "2"]
    if "grpo" in recipe:  # random weights find no number, and never stop
        flags += ["--max_completion_length=4", "--ignore_check=rewards"]
    if "distill" in recipe:
        flags += ["--max_completion_length=4", "--teacher_model_name_or_path", model]
    if "tpu" in recipe:
        flags = [
            "--config_name",
            model,
            "--tokenizer_name",
            model,
            *flags[2:],
            "--gradient_accumulation_steps",
            "1",
        ]
    if "zero3" in recipe or "rugpt3" in recipe:  # DeepSpeed has no fp16 on most CPUs
        flags += ["--fp16", "false", "--bf16"]
    if "zero3" in recipe or "fsdp" in recipe:
        flags += ["--nproc_per_node=2"]
    script, *arguments = command_of(recipe, flags)
    ranks = [int(word.partition("=")[2]) for word in arguments if word.startswith("--nproc_per_node")]
    result = run(script, arguments, ranks=ranks[-1] if ranks else None).expect(0, "done")
    assert 2 in metrics()
    if "zero3" in recipe:
        assert "steps of 128 sequences" in result.stdout
    if "a100" in recipe:
        assert load("out").dtype == torch.float16


@pytest.mark.parametrize(
    ("recipe", "shape", "devices", "gib"), recipe_memory.CASES, ids=[c[0] for c in recipe_memory.CASES]
)
def test_a_recipe_fits_its_card_with_room_to_spare(recipe, shape, devices, gib, tmp_path):
    assert recipe_memory.estimate(recipe, shape, devices, tmp_path) <= gib - 1.5


def test_every_recipe_has_an_estimate():
    assert sorted({case[0] for case in recipe_memory.CASES}) == RECIPES

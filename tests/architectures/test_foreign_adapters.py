"""Adapters and merged models as other tools leave them."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import tiny
import torch
from running import basics, load, metrics, run, train

from surefit import models

IDS = torch.arange(390, 403)[None]
ADDED = ["<|call|>", "<|done|>"]


def adapter_of(base, saves_tables, **settings):
    """With two added tokens, which its template uses."""
    tokenizer = tiny.byte_tokenizer(chat_template=tiny.CHATML.replace("<|im_end|>", ADDED[1]))
    tokenizer.add_tokens(ADDED, special_tokens=True)
    model = load(base)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **settings))
    with torch.no_grad():
        for parameter in (each for each in adapted.parameters() if each.requires_grad):
            parameter.normal_(0, 0.1)
    adapted.save_pretrained("adapter", save_embedding_layers=saves_tables)
    tokenizer.save_pretrained("adapter")
    return adapted.eval()


@pytest.mark.parametrize(
    ("kind", "saves_tables", "indices"),
    [
        ("llama", True, [402, 401]),
        ("llama", False, [395, 401, 402]),
        ("gpt_neox", False, {"embed_in": [401, 402], "lm_head": [401, 402]}),
        ("gpt_neox", True, [401, 402]),
    ],
)
def test_trainable_tokens_answer_and_train_further(zoo, pairs, kind, saves_tables, indices):
    expected = adapter_of(zoo[kind], saves_tables, trainable_token_indices=indices)(IDS).logits
    torch.testing.assert_close(models.load_for_generation("adapter", None, False)(IDS).logits, expected)

    train(basics("adapter", pairs, "still"), "--max_steps 1 --learning_rate 1e-12")
    torch.testing.assert_close(load("still")(IDS).logits, expected, atol=1e-5, rtol=0)
    train(basics("adapter", pairs), "--max_steps 2 --learning_rate 1e-2")
    assert metrics()[1] == metrics("still")[1]
    merged = load("out")
    assert not torch.allclose(*(each.get_input_embeddings().weight[402] for each in (merged, load("still"))))
    by_peft = peft.AutoPeftModelForCausalLM.from_pretrained("out/adapter")
    torch.testing.assert_close(by_peft(IDS).logits, merged(IDS).logits, atol=1e-5, rtol=0)


def test_added_tokens_without_rows_are_named(zoo):
    adapter_of(zoo["llama"], False)
    run("generate.py", "--model_name_or_path adapter --prompt a").expect(1, *ADDED, "saved no rows")
    (finding,) = json.loads(run("diagnose.py", "adapter --json").expect(1).stdout)["findings"]
    assert finding["id"] == "vocab-mismatch" and all(token in finding["message"] for token in ADDED)


@pytest.mark.parametrize("base", ["gone/base", None])
def test_a_merged_model_with_a_stray_adapter_config_is_that_model(zoo, pairs, base):
    shutil.copytree(zoo["trained"], "merged")
    peft.LoraConfig(base_model_name_or_path=base).save_pretrained("merged")
    answers = (
        run("generate.py", "--prompt the --max_new_tokens 8 --model_name_or_path", Path(name))
        .expect(0)
        .stdout
        for name in ("merged", zoo["trained"])
    )
    assert len({text.partition("> the")[2] for text in answers}) == 1
    train(basics("merged", pairs), "--max_steps 1")
    train(basics(zoo["trained"], pairs, "plain"), "--max_steps 1")
    assert metrics() == metrics("plain") and not Path("out/adapter_config.json").exists()
    assert "adapter" not in run("diagnose.py", "merged --json").stdout

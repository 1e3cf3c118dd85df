"""train_tokenizer.py, and a model that takes its new tokens."""

import json
import random
import re
from pathlib import Path

import peft
import pytest
import tiny
import torch
from editing import RANKS
from running import assert_same_weights, basics, batch, load, make_job, metrics, run, train
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import train_tokenizer
from surefit import checks, forward
from surefit import models as our_models
from surefit.architectures import lora
from surefit.base.errors import UserError

WORDS = ["바다", "항구에서", "어부가", "그물을", "던진다", "파도가", "높다", "갈매기는", "날아간다"]
WORDS += ["туман", "плывёт", "над", "водой", "(2024년)", "the"]
ENGLISH = ["the “old” pilot — the ferry,  twice\n\n\tthe end (2024)", "a sailor paints the lamp."]
UNSEEN = "뷁 바다가  😀 ёж\n항구에서<|endoftext|>"


def korean(count, seed=0):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=9)) + "." for _ in range(count)]


@pytest.fixture
def corpus():
    return tiny.write_rows(Path("korean.jsonl"), [{"text": text} for text in korean(200)])


def trained(base, flags, output="tokenizer"):
    given = f"--tokenizer_name {base} --output_dir {output} --train_file korean.jsonl {flags}"
    train_tokenizer.main(train_tokenizer.read_options(given.split(), ""))
    return AutoTokenizer.from_pretrained(output)


def with_byte_fallback():
    core = Tokenizer(models.BPE(byte_fallback=True))
    core.train_from_iterator(
        ["▁the▁old▁pilot"] * 2,
        trainers.BpeTrainer(special_tokens=train_tokenizer.BYTE_TOKENS, show_progress=False),
    )
    described = json.loads(core.to_str())
    core = Tokenizer.from_str(json.dumps(described | {"added_tokens": []}))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=tiny.EOS)


def with_late_markers():
    """As Llama 3 and Qwen have them: after the vocabulary, and not within it."""
    tokenizer = tiny.byte_tokenizer(chat_template=tiny.CHATML)
    tokenizer.add_tokens(["<|call|>", "<|result|>"], special_tokens=True)
    return tokenizer


@pytest.mark.parametrize("make", [with_late_markers, with_byte_fallback])
def test_an_extension_keeps_old_ids_and_english_and_loses_nothing(corpus, capsys, make):
    (old := make()).save_pretrained("old")
    new = trained("old", "--add_tokens 40")
    assert len(new) == len(old) + 40 and old.get_vocab().items() <= new.get_vocab().items()
    assert new.chat_template == old.chat_template and new.eos_token_id == old.eos_token_id
    assert all(new.encode(text) == old.encode(text) for text in ENGLISH)
    texts = [UNSEEN, *korean(20, 1)]
    assert [new.decode(new.encode(text)) for text in texts] == texts
    assert len(new.encode(" ".join(texts[1:]))) < 0.6 * len(old.encode(" ".join(texts[1:])))
    assert "words that it did not train on" in (shown := capsys.readouterr().out) and "warning" not in shown


@pytest.mark.parametrize("make", [with_late_markers, with_byte_fallback])
def test_a_new_tokenizer_has_the_old_one_s_style(corpus, make):
    (old := make()).save_pretrained("old")
    new = trained("old", "--vocab_size 330")
    assert len(new) == 330 and new.eos_token == old.eos_token and new.decode(new.encode(UNSEEN)) == UNSEEN
    assert len(new.encode(korean(1, 1)[0])) < 0.6 * len(old.encode(korean(1, 1)[0]))


def test_the_script_s_refusals(zoo, corpus):
    start = "train_tokenizer.py", f"--tokenizer_name {zoo['llama']} --output_dir new"
    run(*start, "--train_file korean.jsonl").expect(2, "one of --add_tokens and --vocab_size")
    Path("english.txt").write_text("the ferry leaves at dawn\n" * 50)
    run(*start, "--mix korean.jsonl=3 --mix english.txt=1 --add_tokens 5000").expect(
        0, "fewer than was asked"
    )
    run(*start, "--train_file korean.jsonl --add_tokens 5").expect(1, "not an empty folder")


def expected_rows(table, old, new, pieces=None):
    """From the tokens' texts, so only for those that are whole letters."""
    texts = {i: new.decode([i]) for i in range(len(old), len(new))}
    return {i: table[old.encode(text)[:pieces]].mean(0) for i, text in texts.items() if "\ufffd" not in text}


RESIZED = "--tokenizer_name tokenizer --resize_embeddings --block_size 32 --max_steps 2 --learning_rate 1e-3"


@pytest.mark.parametrize(("kind", "rows"), [("gptj", 401), ("llama", 410), ("qwen3", 500), ("gemma3", 401)])
def test_a_new_token_starts_as_the_mean_of_its_pieces_and_in_an_own_head_as_the_first(corpus, kind, rows):
    tiny.save(Path("model"), before := tiny.make_model(kind, vocab_size=rows))
    old, new = AutoTokenizer.from_pretrained("model"), trained("model", "--add_tokens 40")
    after = our_models.load_whole(make_job(basics("model", corpus), RESIZED), torch.device("cpu"))
    for end in ("get_input_embeddings", "get_output_embeddings"):
        is_own_head = "output" in end and not before.config.tie_word_embeddings
        for then, now in zip(*(getattr(model, end)().parameters() for model in (before, after)), strict=True):
            expected = expected_rows(then, old, new, 1 if is_own_head else None)
            assert len(now) == max(rows, len(new)) and torch.equal(now[: len(old)], then[: len(old)])
            torch.testing.assert_close(now[list(expected)], torch.stack(list(expected.values())))


def test_the_checks_know_an_extension_from_a_foreign_tokenizer(zoo, corpus):
    model = basics(zoo["trained"], corpus)
    (fit,) = checks.before_loading(make_job(model), ["tokenizer-fit"]).findings
    assert fit.severity == "note" and "tokens per word" in fit.message and "train_tokenizer.py" in fit.fix
    trained(zoo["trained"], "--add_tokens 60")
    run("diagnose.py", model, "--tokenizer_name tokenizer").expect(1, "vocab-mismatch", "--resize_embeddings")
    assert "tokenizer-fit" not in run("diagnose.py", model, RESIZED).expect(0, "0 errors").text
    foreign = "--tokenizer_name", zoo["other_tokenizer"]
    run("diagnose.py", model, RESIZED, *foreign).expect(1, "ids mean another token")


def test_a_run_that_is_too_short_for_its_new_tokens_is_told_how_many_to_add(zoo):
    generator, syllables = random.Random(0), [chr(0xAC00 + 7 * i) for i in range(900)]
    weights = [1 / (rank + 1) for rank in range(900)]
    texts = (" ".join(generator.choices(syllables, weights, k=50)) for _ in range(400))
    corpus = tiny.write_rows(Path("korean.jsonl"), [{"text": text} for text in texts])
    trained(zoo["llama"], "--add_tokens 600")

    def found(flags):
        return checks.before_loading(
            make_job(basics(zoo["llama"], corpus), RESIZED, flags), ["new-tokens"]
        ).findings

    (short,) = found("--max_steps 1200")
    count, factor = re.search(r"--add_tokens (\d+), or train ([\d.]+) times", short.fix).groups()
    assert short.severity == "warning" and not found(f"--max_steps {int(1200 * (float(factor) + 0.1))}")
    trained(zoo["llama"], f"--add_tokens {count}", "fewer")
    assert not found("--max_steps 1200 --tokenizer_name fewer")
    assert "keep the model's own tokenizer" in found("")[0].fix


@pytest.mark.parametrize(
    ("kind", "flags"), [("llama", "--load_in_4bit"), ("gpt_neox", "--bf16"), ("gemma2", "")]
)
def test_under_lora_only_the_new_rows_train(corpus, kind, flags):
    tiny.save(Path("model"), tiny.make_model(kind, hidden_size=64))
    tokenizer = trained("model", "--add_tokens 40")
    start = our_models.load_whole(make_job(basics("model", corpus), RESIZED), torch.device("cpu"))
    train(basics("model", corpus), RESIZED, "--lora_rank 2 --weight_decay 0.1", flags).expect(
        0, "40 tokens' rows"
    )
    assert max(map(len, load_file("out/adapter/adapter_model.safetensors").values())) < 401
    ids, merged = torch.tensor([tokenizer.encode(korean(1)[0])]), load("out")
    for end in ("get_input_embeddings", "get_output_embeddings"):
        is_changed = (getattr(merged, end)().weight != getattr(start, end)().weight).any(1)
        assert is_changed[401:].any() and not is_changed[:401].any()
    for adapted in (
        peft.AutoPeftModelForCausalLM.from_pretrained(
            "out/adapter", attn_implementation="eager"
        ),  # for the cap
        our_models.load_for_generation("out/adapter", None, False),
    ):
        torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-5, rtol=0)
    with pytest.raises(UserError, match="cannot change the adapter"):
        make_job(basics("out/adapter", corpus, "more"), RESIZED)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "own"), [("train_fsdp.py", ""), ("train_deepspeed.py", "--deepspeed ds_configs/zero2.json")]
)
def test_the_new_rows_train_alike_on_two_ranks_and_in_peft(zoo, corpus, script, own):
    trained(zoo["llama"], "--add_tokens 40")
    flags = RESIZED, "--lora_rank 2 --lr_scheduler_type constant --adam_epsilon 1e-6 --max_grad_norm 0"
    train(basics(zoo["llama"], corpus), *flags, batch(2), own, script=script, ranks=2)
    job = make_job(basics(zoo["llama"], corpus, "plain"), *flags, batch(4))
    model = our_models.load_whole(job, torch.device("cpu"))
    new = list(range(401, 441))
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", trainable_token_indices=new)
    adapted = peft.get_peft_model(model, config)
    lora.set_initial_values(model, job.opts.seed)
    optimizer = torch.optim.AdamW(adapted.parameters(), 1e-3, eps=1e-6, weight_decay=0)
    for step in (1, 2):
        moved = forward.to_device(job.train.batch(job.sequences(step)), torch.device("cpu"))
        (forward.summed_loss(adapted, moved) / moved.step_targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    ids = torch.arange(380, 441)[None]
    torch.testing.assert_close(load("out")(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "split"),
    [
        ("train_tp.py", batch(4)),
        ("train_pp.py", batch(1, 4)),
        ("train_deepspeed.py", batch(2)),
        ("train_tpu.py", batch(2)),
    ],
)
def test_every_script_resizes_alike(zoo, corpus, script, split):
    new = trained(zoo["llama"], "--add_tokens 40")
    train(basics(zoo["llama"], corpus, "one"), RESIZED, batch(4))
    settings = {"script": script, "ranks": RANKS[script], "env": {"JAX_NUM_CPU_DEVICES": "2"}}
    train(basics(zoo["llama"], corpus), RESIZED, split, **settings)
    assert metrics() == pytest.approx(metrics("one"), abs=1e-4 if "tpu" in script else 1e-5)
    assert_same_weights(load("out"), load("one"))
    assert AutoTokenizer.from_pretrained("out").get_vocab() == new.get_vocab()

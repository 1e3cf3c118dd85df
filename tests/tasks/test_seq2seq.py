"""train_seq2seq.py against plain transformers, its noise, its checks, and generating with its models."""

import json
import re
import shutil
import signal
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from interrupting import signal_in_step
from running import ROOT, assert_same_weights, basics, batch, command, metrics, run, task_job, train
from tiny_seq2seq import BART, edit_config
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import train_seq2seq
from surefit import checks, forward
from surefit.base.errors import UserError

tune = partial(train, script="train_seq2seq.py")
load = partial(AutoModelForSeq2SeqLM.from_pretrained, attn_implementation="eager")
STEPS = "--max_steps 3 --learning_rate 1e-3 --adam_epsilon 1e-6"
LANGUAGES = "--source_lang en_XX --target_lang ko_KR"
for half in ("encoder", "decoder"):
    BART |= {f"{half}_layers": 2, f"{half}_attention_heads": 4, f"{half}_ffn_dim": 64}


def plain(folder, rows, prefix="", lengths=(None, None), **languages):
    """Three steps on all the rows, with nothing of surefit."""
    model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder, **languages)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("Marian" not in type(model).__name__ or "embed_positions" not in name)
    settings = {"padding": True, "return_tensors": "pt", "truncation": bool(lengths[0])}
    sources = tokenizer([prefix + row["prompt"] for row in rows], max_length=lengths[0], **settings)
    targets = tokenizer(text_target=[row["completion"] for row in rows], max_length=lengths[1], **settings)
    labels = targets.input_ids.masked_fill(targets.attention_mask == 0, -100)
    optimizer, losses = torch.optim.AdamW(model.parameters(), eps=1e-6, weight_decay=0), {}
    for step in (1, 2, 3):
        loss = model(sources.input_ids, sources.attention_mask, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"], losses[step] = 1e-3 * (4 - step) / 3, loss.item()
        optimizer.step()
        optimizer.zero_grad()
    return losses, model


@pytest.mark.parametrize(
    ("kind", "extra", "settings", "ranks"),
    [
        pytest.param("t5", "--source_prefix say:", {"prefix": "say:"}, None, marks=pytest.mark.smoke),
        ("t5", "--max_source_length 9 --max_target_length 7", {"lengths": (9, 7)}, 2),
        ("bart", "--gradient_checkpointing", {}, None),
        ("bart", "", {}, 2),
        ("flan-t5", "--micro_batch_tokens 100", {}, None),
        ("flan-t5", "", {}, 2),
        ("mt5", "", {}, None),
        ("marian", "", {}, None),
        ("umt5", "", {}, None),  # not through the chunked loss
        ("mbart", LANGUAGES, {"src_lang": "en_XX", "tgt_lang": "ko_KR"}, None),
        ("mbart50", LANGUAGES, {"src_lang": "en_XX", "tgt_lang": "ko_KR"}, None),
    ],
)
def test_it_trains_and_answers_as_plain_transformers_does(seq2seq_zoo, kind, extra, settings, ranks):
    rows = tiny.pair_rows(9)  # of 12 in a step, so that a rank is left without rows
    data = tiny.write_rows(Path("rows.jsonl"), rows)
    tune(basics(seq2seq_zoo(kind), data), STEPS, extra, batch(2, 3 if ranks else 6), ranks=ranks)
    losses, expected = plain(seq2seq_zoo(kind), rows, **settings)
    assert metrics() == pytest.approx(losses, abs=1e-5)
    assert_same_weights(model := load("out"), expected, 1e-4)
    if ranks:
        return

    beams = 2 if kind == "flan-t5" else 1
    flags = f"--prompt_file rows.jsonl --output_file answers.jsonl --max_new_tokens 6 --num_beams {beams}"
    run("generate.py", "--model_name_or_path out", flags).expect(0)
    tokenizer, forced = AutoTokenizer.from_pretrained("out"), kind in ("bart", "mbart50")
    for row, line in zip(rows, Path("answers.jsonl").read_text("utf-8").splitlines(), strict=True):
        source = tokenizer(settings.get("prefix", "") + row["prompt"], return_tensors="pt").input_ids
        new = model.generate(source, max_new_tokens=6 + forced, num_beams=beams)[0, 1 + forced :].tolist()
        new = new[: -1 if new[-1] == tokenizer.eos_token_id else None]
        assert json.loads(line)["output"] == tokenizer.decode(new, clean_up_tokenization_spaces=False).strip()


@pytest.fixture
def book():
    Path("book.txt").write_text(" ".join(tiny.sentences(300)), "utf-8")
    return Path("book.txt")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_pretraining_resumes_bit_for_bit_and_two_ranks_agree(seq2seq_zoo, book, kind):
    flags = "--config_name", seq2seq_zoo(kind), "--train_file", book, STEPS, "--block_size 40 --save_steps 1"
    flags += ("--validation_split_percentage 10",)
    tune(*flags, "--output_dir whole --dropout 0.1")
    killing = partial(signal_in_step, 3, signal.SIGKILL)
    run("train_seq2seq.py", *flags, "--output_dir out --dropout 0.1", prelude=killing)
    tune(*flags, "--output_dir out --dropout 0.1").expect(0, "after step 2")
    assert_same_weights(load("out"), load("whole"), 0)
    before, after = metrics(key="eval_loss").values()
    assert after < before

    tune(*flags, "--output_dir one")
    tune(*flags, "--output_dir two", batch(2, 2), ranks=2)
    for key in ("loss", "eval_loss"):
        assert metrics("two", key) == pytest.approx(metrics("one", key), abs=1e-5)


MARKS = SimpleNamespace(sentinels=list(range(-1, -101, -1)), tokenizer=SimpleNamespace(mask_token_id=-1))


def noised(objective, length, seed):
    ids = np.arange(length)
    return ids, *train_seq2seq.OBJECTIVES[objective](ids, MARKS, np.random.default_rng(seed))


@pytest.mark.parametrize("length", [1, 2, 3, 7, 50, 512])
def test_the_text_can_be_rebuilt_from_a_source_and_its_target(length):
    for seed in range(200):
        ids, source, target = noised("span_corruption", length, seed)
        spans = {part[0]: part[1:] for part in np.split(target, np.flatnonzero(target < 0))[1:]}
        assert np.array_equal(np.concatenate([spans.get(i, [i]) for i in source]), ids)
        assert np.array_equal(np.concatenate(noised("prefix_lm", length, seed)[1:]), ids)
        ids, source, target = noised("infilling", length, seed)
        assert np.array_equal(target, ids)
        kept = np.flatnonzero(source >= 0)
        assert set(np.diff(source[kept])[np.diff(kept) == 1]) <= {1}  # without a mask, nothing is missing


def test_the_noise_has_the_papers_rates_and_lengths():
    _, source, target = noised("span_corruption", 500, 0)
    assert ((source >= 0).sum(), (target >= 0).sum(), (target < 0).sum()) == (425, 75, 25)
    lengths = []
    for seed in range(200):
        source = noised("infilling", 1000, seed)[1]
        assert (source >= 0).sum() == 700
        framed = np.array([-1, *source, 1000])
        masks = np.flatnonzero(source < 0) + 1
        lengths += list(framed[masks + 1] - framed[masks - 1] - 1)
    assert np.mean(lengths) == pytest.approx(3, abs=0.05) and np.var(lengths) == pytest.approx(3, abs=0.1)
    assert np.mean(np.array(lengths) == 0) == pytest.approx(np.exp(-3), abs=0.005)


def test_the_noise_follows_the_seed_and_the_step(seq2seq_zoo, book):
    def ids(step, seed=0):
        job = task_job(train_seq2seq, basics(seq2seq_zoo("t5"), book), f"--seed {seed} --block_size 100")
        return job.train.batch(np.arange(2), step=step).input_ids.tolist()

    assert ids(1) == ids(1) != ids(2) and ids(1) != ids(1, seed=1)


def test_lora_scores_samples_and_a_comparison(seq2seq_zoo, pairs):
    flags = (
        "--lora_rank 4 --validation_split_percentage 30 --metric chrf --sample_prompt a --source_prefix say:"
    )
    tune(basics(seq2seq_zoo("flan-t5"), pairs), STEPS, flags, "--learning_rate 1e-2").expect(0, "eval_chrf")
    flags = "--validation_file", pairs, "--metric bits_per_byte --metric chrf --max_new_tokens 4 --json"
    compared = json.loads(
        run("compare.py", seq2seq_zoo("flan-t5"), "out out/adapter", *flags).expect(0).stdout
    )
    base, merged, adapter = (model["scores"]["bits_per_byte"]["value"] for model in compared["models"])
    assert merged == pytest.approx(adapter, abs=1e-4) and merged < base
    run("generate.py", "--model_name_or_path out --prompt a --labels lamp boat").expect(0, "%)")


def findings(*arguments):
    report = checks.before_loading(task_job(train_seq2seq, *arguments))
    return {(each.id, each.severity): each.message for each in report.findings}


def test_this_family_s_faults_are_named(seq2seq_zoo, pairs, book):
    assert "65,504" in findings(basics(seq2seq_zoo("t5"), pairs), "--fp16")["fp16-overflow", "error"]
    found = findings(
        basics(seq2seq_zoo("bart"), pairs), "--fp16 --max_source_length 8 --max_target_length 999"
    )
    assert "have a source of more than 8 tokens" in found["truncation", "warning"]
    assert ("context-length", "error") in found and ("fp16-overflow", "error") not in found
    assert "--packing" in findings(basics(seq2seq_zoo("t5"), pairs), "--packing")["flags", "error"]
    assert (
        "holds pairs" in findings(basics(seq2seq_zoo("t5"), pairs), "--objective prefix_lm")["flags", "error"]
    )

    startless = tiny.save(
        Path("startless"), load(seq2seq_zoo("t5")), AutoTokenizer.from_pretrained(seq2seq_zoo("t5"))
    )
    edit_config(startless, decoder_start_token_id=None)
    assert "decoder_start_token_id" in findings(basics(startless, pairs))["special-tokens", "error"]
    for kind, data, flags, told in (
        ("mbart", pairs, "", "needs the language of each side"),
        ("mbart50", pairs, "--source_lang en_XX --target_lang korean", "no language 'korean'"),
        ("t5", pairs, LANGUAGES, "marks no languages"),
        ("bart", book, "--objective span_corruption", "sentinel tokens, and the tokenizer has 0"),
        ("t5", book, "--objective infilling", "no mask token"),
    ):
        with pytest.raises(UserError, match=told):
            findings(basics(seq2seq_zoo(kind), data), flags)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["flan-t5", "bart"])
def test_the_diagnosis_shows_both_sides_and_rehearses(seq2seq_zoo, pairs, kind):
    told = ("source ⟦target⟧", ">⟦", "estimated peak", "exported a tiny twin", "0 errors")
    run("diagnose.py", "train_seq2seq.py", basics(seq2seq_zoo(kind), pairs)).expect(0, *told)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_the_recipes_train_a_tokenizer_and_a_model(seq2seq_zoo, kind):
    flags = "--max_steps 2 --block_size 64 --gradient_accumulation_steps 1"
    Path("korean.txt").write_text("\n".join(tiny.sentences(300)), "utf-8")
    corpus = {"MODEL": str(seq2seq_zoo(kind)), "KOREAN": "korean.txt"}
    command(ROOT / f"recipes/korean-{kind}.sh", flags, env=corpus).expect(0, "noised anew", "done")
    tokenizer = AutoTokenizer.from_pretrained(f"runs/korean-{kind}")
    config = load(f"runs/korean-{kind}").config
    assert (config.vocab_size, config.pad_token_id) == (len(tokenizer), tokenizer.pad_token_id)


def test_translations_in_the_hub_s_form_and_a_marian_of_several_languages(seq2seq_zoo):
    rows = [{"translation": {"en": row["prompt"], "ko": row["completion"]}} for row in tiny.pair_rows(9)]
    model = shutil.copytree(seq2seq_zoo("marian"), "several")
    vocabulary = json.loads(Path(model, "vocab.json").read_text())
    vocabulary[">>kor<<"] = vocabulary.pop(list(vocabulary)[5])
    Path(model, "vocab.json").write_text(json.dumps(vocabulary))
    flags = basics(model, tiny.write_rows(Path("rows.jsonl"), rows))
    flags += ["--prompt_column=translation.en", "--response_column=translation.ko"]
    assert "does not say into which" in findings(flags)["special-tokens", "error"]
    assert ("special-tokens", "error") not in findings(flags, ["--source_prefix=>>kor<< "])


def test_each_kind_of_model_is_sent_to_its_script(seq2seq_zoo, zoo, pairs):
    run("train_single.py", basics(seq2seq_zoo("bart"), pairs)).expect(1, "use train_seq2seq.py")
    run("train_seq2seq.py", basics(zoo["llama"], pairs)).expect(1, "use train_single.py")
    run("generate.py", "--prompt a --source_prefix b --model_name_or_path", zoo["llama"]).expect(2, "is none")


@pytest.mark.parametrize("kind", ["mbart", "mbart50"])
def test_the_card_s_code_starts_an_adapter_s_answer_with_its_language(seq2seq_zoo, pairs, kind):
    tune(basics(seq2seq_zoo(kind), pairs), STEPS, LANGUAGES, "--lora_rank 2 --merge_adapter false")
    card, names = Path("out/README.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names)
    assert "ko_KR" in names["tokenizer"].convert_ids_to_tokens(names["output"][0, :2])
    assert "from `en_XX` to `ko_KR`" in card


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_each_target_s_loss_adds_up_to_the_summed_loss(seq2seq_zoo, pairs, kind):
    job = task_job(train_seq2seq, basics(seq2seq_zoo(kind), pairs))
    model, micro = load(seq2seq_zoo(kind)), job.train.batch(np.arange(3))
    batch = forward.to_device(micro, torch.device("cpu"))
    alone = [forward.to_device(job.train.batch(np.array([at])), torch.device("cpu")) for at in range(3)]
    expected = torch.stack([forward.summed_loss(model, each) for each in alone])
    assert forward.token_losses(model, batch).shape == batch.targets.shape
    torch.testing.assert_close(-forward.document_logps(model, batch), expected)


@pytest.mark.parametrize(("flags", "warnings"), [("", 0), ("--learning_rate 3e-3", 1)])
def test_the_default_rate_of_t5_is_not_called_too_high(seq2seq_zoo, flags, warnings):
    data = tiny.write_rows(Path("rows.jsonl"), tiny.pair_rows(9))
    job = task_job(train_seq2seq, basics(seq2seq_zoo("t5"), data), flags)
    job.parameters = 60_000_000  # as t5-small has: the check leaves smaller models alone
    assert job.default_rate == 1e-3
    assert len(checks.before_loading(job, ["schedule"]).findings) == warnings


@pytest.mark.parametrize(("long", "severity"), [(20, "error"), (1, "note")])
def test_a_target_beyond_the_positions_is_cut_only_on_request(seq2seq_zoo, long, severity):
    rows = tiny.pair_rows(20)
    for row in rows[:long]:
        row["completion"] = " ".join(tiny.sentences(40))
    own = basics(seq2seq_zoo("bart"), tiny.write_rows(Path("rows.jsonl"), rows))
    job = task_job(train_seq2seq, own)
    (finding,) = checks.before_loading(job, ["truncation"]).findings
    assert finding.severity == severity and len(job.train) == 20 - long
    job = task_job(train_seq2seq, own, re.search(r"--max_target_length \d+", finding.fix)[0])
    (finding,) = checks.before_loading(job, ["truncation"]).findings
    assert finding.severity == "warning" and len(job.train) == 20


def test_transformers_answers_with_an_export_as_generate_does(seq2seq_zoo):
    base = shutil.copytree(seq2seq_zoo("bart"), Path("base"))
    settings = json.loads((base / "generation_config.json").read_text())
    settings |= {"no_repeat_ngram_size": 2, "min_length": 30, "max_length": 31, "num_beams": 3}
    (base / "generation_config.json").write_text(json.dumps(settings))
    answers = {"one": "lamp lamp lamp", "two": " ".join(tiny.sentences(4))}
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in answers.items()]
    tune(basics(base, tiny.write_rows(Path("rows.jsonl"), rows)), "--max_steps 250 --learning_rate 5e-3")
    tokenizer = AutoTokenizer.from_pretrained("out")
    for prompt, answer in answers.items():
        (ids,) = load("out").generate(**tokenizer(prompt, return_tensors="pt"))
        assert tokenizer.decode(ids, skip_special_tokens=True) == answer

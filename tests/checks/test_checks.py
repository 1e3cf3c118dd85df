"""Each check: a planted fault gives its finding, and a healthy twin stays quiet."""

import json
import re
import shutil
import subprocess
import sys
import unicodedata
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from running import ROOT, basics, batch, load, options, run, train, words
from safetensors.torch import load_file, save_file
from tokenizers import normalizers

import diagnose
from surefit import checks, pasted
from surefit.base import machine
from surefit.checks import hardware
from surefit.checks.findings import checks_in


def examine(model, data, *flags, script="train_single.py", gpu_memory=None):
    return diagnose.diagnose(options(basics(model, data), *flags, script=script), gpu_memory).report


def found(check, *arguments, **settings):
    """The worst finding of a check as "severity: message; fix", or nothing if it ran and found none."""
    report = examine(*arguments, **settings)
    findings = [f for f in report.findings if f.id == check]
    skips = [skip["reason"] for skip in report.skipped if skip["id"] == check]
    assert findings or not skips, f"{check} did not run: {skips}"
    return f"{findings[0].severity}: {findings[0].message}; {findings[0].fix}" if findings else ""


def texts(*values, name="d.jsonl"):
    return tiny.write_rows(Path(name), [{"text": value} for value in values])


def variant(source, **config):
    folder = Path(shutil.copytree(source, f"model-{len(list(Path().glob('model-*')))}"))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file({name: tensor.clone() for name, tensor in weights.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    return folder


def test_every_id_has_a_check_and_a_row_in_the_manual():
    modules = (import_module(command.declared_options().task.module) for command in pasted.task_scripts())
    of_tasks = {check.id for check in checks_in(*modules)}
    assert set(checks.IDS) == {check.id for check in checks.GENERAL} | of_tasks | {
        "rehearsal",
        "deepspeed-config",
    }
    manual = (ROOT / "docs/checks.md").read_text("utf-8")
    assert all(f"\n| `{name}` |" in manual for name in checks.IDS)
    assert "Attempting to unscale FP16 gradients" in manual


def test_healthy_oddities_raise_nothing(zoo):
    """Pad and start equal to end-of-text, spare rows, unused tokens, split letters, an extra column."""
    tokenizer = tiny.byte_tokenizer(pad_token=tiny.EOS, bos_token=tiny.EOS, unk_token=tiny.EOS)
    roomy = tiny.save(Path("roomy"), tiny.make_model("gpt2", vocab_size=448), tokenizer)
    rows = [row | {"url": "x"} for row in tiny.pair_rows(9)] + [{"prompt": "뷁 Щ", "completion": "ёж 똠"}]
    for model in (roomy, zoo["trained"]):
        report = examine(model, tiny.write_rows(Path(f"{model.name}.jsonl"), rows))
        assert [(each.id, each.severity) for each in report.findings] == [("unread-fields", "note")]
    assert report.skipped == [], "on a trained model, every check has run"


def test_vocab_mismatch(zoo, pairs):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained("padded")
    assert found("vocab-mismatch", zoo["gpt2"], pairs, "--tokenizer_name padded").startswith(
        "error: the model has 401"
    )
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    tokenizer.save_pretrained("seeing")
    assert not found("vocab-mismatch", zoo["gpt2"], pairs, "--tokenizer_name seeing"), "nothing uses it"
    pictures = tiny.write_rows(Path("pictures.jsonl"), [{"text": "a <image>"}])
    assert "'<image>' (id 401)" in found("vocab-mismatch", zoo["gpt2"], pictures, "--tokenizer_name seeing")
    beyond = tiny.write_rows(Path("beyond.jsonl"), [{"input_ids": [1, 2]}, {"input_ids": [1, 401]}])
    assert found("vocab-mismatch", zoo["gpt2"], beyond).startswith(
        "error: beyond.jsonl, line 2 holds the id 401"
    )
    assert not found(
        "vocab-mismatch", zoo["gpt2"], tiny.write_rows(Path("in.jsonl"), [{"input_ids": [1, 400]}])
    )


def test_tokenizer_mismatch_at_the_same_vocabulary_size(zoo, pairs):
    assert found(
        "tokenizer-mismatch", zoo["trained"], pairs, "--tokenizer_name", zoo["other_tokenizer"]
    ).startswith("error")
    swapped = variant(zoo["trained"])
    shutil.copytree(zoo["other_tokenizer"], swapped, dirs_exist_ok=True)
    assert "error: the model's loss" in found("tokenizer-mismatch", swapped, pairs)
    assert not found("tokenizer-mismatch", zoo["trained"], pairs, "--tokenizer_name", zoo["gpt2"])


@pytest.mark.parametrize("form", ["jsonl", "parquet", "datasets"])
def test_tokenizer_mismatch_in_ids_from_elsewhere(zoo, form):
    import datasets

    for tokenizer, verdict in (("other_tokenizer", "error"), ("trained", "")):
        rows = [{"input_ids": ids} for ids in zoo.tokenizer(tokenizer)(tiny.sentences(50))["input_ids"]]
        dataset, path = datasets.Dataset.from_list(rows), Path(f"{tokenizer}.{form}")
        {"jsonl": dataset.to_json, "parquet": dataset.to_parquet, "datasets": dataset.save_to_disk}[form](
            path
        )
        assert found("tokenizer-mismatch", zoo["trained"], path)[:5] == verdict


def test_tokenizer_mismatch_is_skipped_for_random_weights(zoo, pairs):
    report = examine(zoo["gpt2"], pairs, "--tokenizer_name", zoo["other_tokenizer"])
    assert not report.findings
    assert any(
        skip["id"] == "tokenizer-mismatch" and "no sign of training" in skip["reason"]
        for skip in report.skipped
    )


def test_a_model_too_large_to_run_is_judged_by_its_vocabulary(zoo, pairs, monkeypatch):
    monkeypatch.setattr(machine, "host_memory", lambda: 1000)
    report = examine(zoo["trained"], pairs, "--tokenizer_name", zoo["other_tokenizer"], gpu_memory=24)
    assert [f.id for f in report.findings] == ["tokenizer-mismatch"]
    assert "too large" in report.skipped[-1]["reason"]


def test_stale_cache(zoo):
    assert not found("stale-cache", zoo["gpt2"], texts("the lamp"))
    assert found("stale-cache", zoo["gpt2"], texts("the boat")).startswith("note: the data changed")
    assert not found("stale-cache", zoo["gpt2"], "d.jsonl")
    Path("gpt2_cached_lm_1024_d.jsonl").write_bytes(b"never unpickled")
    assert "warning: gpt2_cached_lm_1024_d.jsonl" in found("stale-cache", zoo["gpt2"], "d.jsonl")


def test_round_trip(zoo):
    sentences = tiny.sentences(20)
    tiny.piece_tokenizer(sentences, spaces=False).save_pretrained("spaceless")
    assert found("round-trip", zoo["gpt2"], texts(*sentences), "--tokenizer_name spaceless").startswith(
        "error"
    )
    assert found(
        "round-trip", zoo["gpt2"], texts("lamp", "boat", "the lamp"), "--tokenizer_name spaceless"
    ).startswith("warning")
    tiny.piece_tokenizer(sentences, normalizer=normalizers.Lowercase()).save_pretrained("lower")
    assert not found("round-trip", zoo["gpt2"], texts("The Lamp"), "--tokenizer_name lower")


def test_unknown_tokens(zoo):
    tiny.piece_tokenizer(["the keeper lights the lamp"]).save_pretrained("english")
    flags, english = "--tokenizer_name english", ["the keeper lights the lamp"] * 20
    verdict = found("unknown-tokens", zoo["gpt2"], texts("등대 маяк"), flags)
    assert verdict.startswith("error") and "등" in verdict and "я" in verdict
    assert found("unknown-tokens", zoo["gpt2"], texts(*english, "я"), flags).startswith("warning")
    assert not found("unknown-tokens", zoo["gpt2"], texts(*english), flags)


def test_special_tokens(zoo, pairs):
    tiny.byte_tokenizer(eos_token=None).save_pretrained("endless")
    assert found("special-tokens", zoo["gpt2"], pairs, "--tokenizer_name endless").startswith("error")
    assert found("special-tokens", variant(zoo["gpt2"], eos_token_id=7), pairs).startswith(
        "warning: config.json"
    )
    assert "warning: 1 rows end in '</s>'" in found("special-tokens", zoo["gpt2"], texts("the lamp</s>"))
    assert not found("special-tokens", zoo["gpt2"], texts("the lamp" + tiny.EOS))


def test_untrained_tokens(zoo, pairs):
    healthy = variant(zoo["trained"])
    tiny.byte_tokenizer(chat_template=tiny.CHATML).save_pretrained(healthy)
    blank = edit_weights(variant(healthy), lambda weights: weights["gpt_neox.embed_in.weight"][2:4].zero_())
    assert "warning: the data uses <|im_start|>, <|im_end|>" in found("untrained-tokens", blank, pairs)
    assert found("untrained-tokens", blank, pairs, "--lora_rank 2").startswith("error")
    refused = run("train_single.py", basics(blank, pairs), "--lora_rank 2").expect(1).text
    fix = re.search(r"fix: add (--lora_modules_to_save \w+ \w+),", refused)[1]
    train(basics(blank, pairs), "--lora_rank 2 --max_steps 1", fix)
    assert load("out").get_input_embeddings().weight[2:4].any(dim=1).all()
    assert not found("untrained-tokens", blank, pairs, "--template alpaca")
    assert not found("untrained-tokens", healthy, pairs)


@pytest.mark.parametrize("kind", ["gpt_neox", "gemma2"])
def test_missing_weights(zoo, pairs, kind):
    def wrap(weights):
        for name in [name for name in weights if "layers.1." in name]:
            weights[f"_orig_mod.wrapped.{name.replace('layers', 'blocks')}"] = weights.pop(name)

    verdict = found("missing-weights", edit_weights(variant(zoo[kind]), wrap), pairs)
    assert verdict.startswith("error") and "layers.1." in verdict
    assert found("missing-weights", variant(zoo[kind], intermediate_size=16), pairs).startswith("error")
    assert not found("missing-weights", zoo[kind], pairs)


def test_fp16_grad_scaler(zoo, pairs, monkeypatch):
    assert "note: --fp16 on 16-bit" in found(
        "fp16-grad-scaler", zoo["gpt2"], pairs, "--fp16 --torch_dtype float16"
    )
    assert not found("fp16-grad-scaler", zoo["gpt2"], pairs, "--fp16")
    original = torch.amp.GradScaler._unscale_grads_
    monkeypatch.setattr(
        torch.amp.GradScaler, "_unscale_grads_", lambda *arguments: original(*arguments[:-1], True)
    )
    assert "warning: this torch was edited" in found("fp16-grad-scaler", zoo["gpt2"], pairs, "--fp16")


def test_fp16_overflow(zoo, pairs):
    name = "gpt_neox.layers.1.mlp.dense_h_to_4h"
    loud = edit_weights(variant(zoo["gpt_neox"]), lambda weights: weights[f"{name}.weight"].mul_(1e5))
    verdict = found("fp16-overflow", loud, pairs, "--fp16")
    assert verdict.startswith("error") and name in verdict and "--bf16" in verdict
    assert not found("fp16-overflow", loud, pairs, "--bf16")
    assert not found("fp16-overflow", zoo["gpt_neox"], pairs, "--fp16")


def test_precision_unsupported(zoo, pairs, card):
    card(capability=(7, 5))
    assert found("precision-unsupported", zoo["gpt2"], pairs, "--bf16").startswith("error")
    assert not found("precision-unsupported", zoo["gpt2"], pairs, "--fp16")
    card(capability=(8, 0))
    assert not found("precision-unsupported", zoo["gpt2"], pairs, "--bf16")


@pytest.mark.parametrize("supported", [False, True])
def test_deepspeed_fp16_follows_the_device(zoo, pairs, monkeypatch, supported):
    from deepspeed.accelerator import get_accelerator

    monkeypatch.setattr(get_accelerator(), "is_fp16_supported", lambda: supported)
    assert (
        bool(found("precision-unsupported", zoo["gpt2"], pairs, "--fp16", script="train_deepspeed.py"))
        != supported
    )


def test_bad_data(zoo):
    rows = [{"prompt": "a", "completion": "b"}, {"prompt": "a", "completion": None}]
    report = examine(zoo["gpt2"], tiny.write_rows(Path("d.jsonl"), rows))
    assert (report.findings[0].id, report.findings[0].message) == (
        "bad-data",
        "d.jsonl, line 2: 'completion' is missing or null, not text",
    )
    assert "truncation" in [skip["id"] for skip in report.skipped]
    rows[1]["completion"] = ""
    assert "note: 1 of 2 rows have an empty answer and are left out" in found(
        "bad-data", zoo["gpt2"], tiny.write_rows(Path("d.jsonl"), rows)
    )
    assert "note: 1 empty rows" in found("bad-data", zoo["gpt2"], texts("a", ""))
    assert not found("bad-data", zoo["gpt2"], texts("a"))


@pytest.mark.parametrize(
    ("text", "what"),
    [
        ("G&#234;nes", "HTML entities"),
        ("ma\ufffdk", "U+FFFD"),
        (unicodedata.normalize("NFD", "등대"), "decomposed"),
        ("маяк".encode().decode("latin-1"), "double-encoded"),
        ("маяк".encode().decode("cp1251"), "double-encoded"),
        ("등대".encode().decode("latin-1"), "double-encoded"),
    ],
    ids=range(6),
)
def test_encoding(zoo, text, what):
    healthy = "Gênes, R&D; «РСФСР» — 등대 ㅋㅋ, São Paulo"
    verdict = found("encoding", zoo["gpt2"], texts(healthy, text))
    assert verdict.startswith("warning") and what in verdict and "line 2" in verdict
    assert not found("encoding", zoo["gpt2"], texts(healthy))


def test_truncation(zoo, pairs):
    verdict = found("truncation", zoo["gpt2"], pairs, "--block_size 64")
    assert verdict.startswith("warning") and "of 19 training rows" in verdict
    assert not found(
        "truncation", zoo["gpt2"], pairs, verdict.split("; ")[-1].removesuffix(" fits every row")
    )
    assert found("truncation", zoo["gpt2"], pairs, "--block_size 8").startswith("error")


def test_context_length(zoo, pairs):
    for family, severity in (("gpt2", "error"), ("gptj", "error"), ("llama", "warning")):
        assert found("context-length", zoo[family], pairs, "--block_size 257").startswith(severity)
    assert not found("context-length", zoo["gpt2"], pairs, "--block_size 256")


def test_duplicates_and_eval_leakage(zoo):
    assert "warning: 2 of 4 documents (50.0%)" in found("duplicates", zoo["gpt2"], texts("a", "b", "a", "a"))
    train = texts("a", "b")
    assert not found("duplicates", zoo["gpt2"], train)
    assert "warning: 2 of 2" in found("eval-leakage", zoo["gpt2"], train, "--validation_file", train)
    assert not found("eval-leakage", zoo["gpt2"], train, "--validation_file", texts("c", name="v.jsonl"))
    Path("book.txt").write_text("the lamp " * 99)
    assert not found("eval-leakage", zoo["gpt2"], "book.txt", "--validation_split_percentage 10")


def test_a_folder_s_test_split_and_unread_files_are_reported(zoo):
    Path("repo").mkdir()
    texts("a", name="repo/train.jsonl")
    assert not examine(zoo["gpt2"], "repo").findings
    texts("b", name="repo/test.jsonl")
    assert "are not used: test" in found("bad-data", zoo["gpt2"], "repo")
    Path("repo/more.jsonl.zst").touch()
    assert "warning: repo/test.jsonl" in found("eval-leakage", zoo["gpt2"], "repo/*.jsonl")
    assert "more.jsonl.zst" in found("bad-data", zoo["gpt2"], "repo")


def test_schedule(zoo, pairs):
    verdict = found("schedule", zoo["gpt2"], pairs, "--learning_rate 2e5")
    assert verdict.startswith("error") and "2e-5" in verdict
    assert found("schedule", zoo["gpt2"], pairs, "--warmup_steps 100").startswith("warning")
    assert found("schedule", zoo["gpt2"], pairs, "--warmup_steps 2 --lr_scheduler_type constant").startswith(
        "error"
    )
    assert not found("schedule", zoo["gpt2"], pairs, "--warmup_steps 2 --learning_rate 2e-5")


def test_parallel_layout(zoo, pairs, card):
    def layout(model, script, flags):
        return found("parallel-layout", zoo[model], pairs, flags, batch(1, 8), script=script)

    verdict = layout("llama", "train_tp.py", "--nproc_per_node 8")
    assert verdict.startswith("error") and "4 key/value heads" in verdict and "can be 1, 2, 4" in verdict
    assert "3 devices" in layout("gpt2", "train_tp.py", "--nproc_per_node 3 --tensor_parallel_size 2")
    assert "can be 1, 2, 3, 4" in layout("gpt2", "train_pp.py", "--nproc_per_node 5")
    assert "cannot split this bloom" in layout("bloom", "train_pp.py", "--nproc_per_node 2")
    assert not layout("llama", "train_tp.py", "--nproc_per_node 4") + layout(
        "gpt2", "train_pp.py", "--nproc_per_node 3"
    )
    card(count=2)
    assert "4 ranks need 4 GPUs" in layout("llama", "train_tp.py", "--nproc_per_node 4")


def test_memory_prints_a_command_that_fits(zoo, pairs):
    assert not found("memory", zoo["gpt2"], pairs, gpu_memory=1)
    verdict = found("memory", zoo["gpt2"], pairs, gpu_memory=0.004)
    assert verdict.startswith("error") and "full tuning, which gives up nothing" in verdict
    suggested = options(words(verdict.split("python train_single.py")[1]))
    assert suggested.per_device_train_batch_size * suggested.gradient_accumulation_steps == 8
    assert not diagnose.diagnose(suggested, 0.004).report.findings


def test_host_memory_heeds_the_container_s_limit(zoo, pairs, tmp_path, monkeypatch):
    offload = ("--deepspeed", ROOT / "ds_configs/zero3_offload.json")
    assert not found("host-memory", zoo["gpt2"], pairs, *offload, script="train_deepspeed.py")
    (tmp_path / "memory.max").write_text("500000\n")
    monkeypatch.setattr(machine.host_memory, "__defaults__", (tmp_path,))
    assert found("host-memory", zoo["gpt2"], pairs, *offload, script="train_deepspeed.py").startswith("error")


def test_disk_space(zoo, pairs, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3 << 20))
    assert found("disk-space", zoo["gpt2"], pairs, "--save_steps 1").startswith("error: 9 checkpoints")
    assert not found("disk-space", zoo["gpt2"], pairs, "--save_steps 1 --save_total_limit 1")
    assert "warning: a checkpoint of" in found("disk-space", zoo["gpt2"], pairs, "--save_minutes 30")
    assert not found("disk-space", zoo["gpt2"], pairs, "--save_minutes 30 --save_total_limit 1")


def test_output_dir(zoo, pairs):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    assert not found("output-dir", zoo["gpt2"], pairs)
    assert "not a writable folder" in found(
        "output-dir", zoo["gpt2"], pairs, "--output_dir out/notes.txt/run"
    )
    assert "would overwrite it" in found(
        "output-dir", zoo["gpt2"], pairs, "--overwrite_output_dir --output_dir", zoo["gpt2"]
    )
    Path("out/model.safetensors").write_text("someone's")
    assert found("output-dir", zoo["gpt2"], pairs, "--ignore_check output-dir").startswith("error")


def test_device(zoo, pairs, card, usable, monkeypatch, capsys):
    assert not found("device", zoo["gpt2"], pairs)
    card()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert found("device", zoo["gpt2"], pairs).startswith("error: this machine has a Test Card")
    usable()
    assert not list(hardware.gpu_findings(machine.gpus()))
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as holder:
        card(holders={holder.pid: 20 << 30})
        assert diagnose.main(diagnose.Request()) == 0
        assert holder.poll() is None
        holder.communicate(b"\n")
    shown = capsys.readouterr().out
    assert "61 °C, bf16" in shown and f"warning [device]: process {holder.pid}" in shown


def test_device_for_tpus(zoo, pairs, tmp_path, monkeypatch):
    assert not found("device", zoo["gpt2"], pairs, script="train_tpu.py")
    monkeypatch.delenv("JAX_PLATFORMS")
    assert "error: JAX found no TPU" in found("device", zoo["gpt2"], pairs, script="train_tpu.py")
    monkeypatch.setattr(machine.tpu_holders, "__defaults__", ((str(tmp_path / "accel"),),))
    with open("accel0", "w") as chip:
        holder = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, stdout=chip)
    verdict = found("device", zoo["gpt2"], pairs, script="train_tpu.py")
    holder.communicate(b"\n")
    assert verdict.startswith(f"error: process {holder.pid}") and "accel0" in verdict


@pytest.mark.parametrize("script", ["train_single.py", "diagnose.py"])
def test_an_unknown_id_is_refused_before_the_data_is_read(zoo, pairs, script):
    run(script, basics(zoo["gpt2"], pairs), "--ignore_check tokeniser").expect(
        2, "no such check", "round-trip"
    )
    assert not list(Path("cache").rglob("*.bin"))

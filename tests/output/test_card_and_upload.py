"""The card, the descent, the saved script, and the upload to a mock Hub on loopback."""

import json
import re
import shlex
import shutil
from pathlib import Path

import mock_hub
import pytest
import tiny
from running import ROOT, assert_same_weights, basics, command, load, run, train
from transformers import pipeline

from surefit.diagnosis import causes, measuring, subject
from surefit.diagnosis.options import ModelFlags

ONE_STEP = "--max_steps 1"


@pytest.mark.parametrize("flags", ["", "--lora_rank 2 --merge_adapter false"])
def test_the_card_has_scores_and_code_that_answers_as_generate_does(zoo, pairs, capsys, flags):
    train(basics(zoo["trained"], pairs), ONE_STEP, flags, "--validation_split_percentage 20 --metric chrf")
    card = Path("out/README.md").read_text()
    assert re.search(r"Held-out `chrf`:\*\* \d", card)
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {})
    printed = capsys.readouterr().out.strip()
    run(
        "generate.py",
        "--model_name_or_path out --max_new_tokens 100 --output_file a.jsonl",
        ["--prompt=YOUR PROMPT"],
    )
    assert printed == json.loads(Path("a.jsonl").read_text())["output"] != ""


def test_an_export_is_greedy_whatever_its_base_says(zoo, pairs):
    train(basics(zoo["llama"], pairs), ONE_STEP)
    answer = pipeline("text-generation", "out")
    assert len({answer("the lamp", max_new_tokens=12)[0]["generated_text"] for _ in range(3)}) == 1
    shutil.copytree(zoo["llama"], "sampling")
    Path("sampling/generation_config.json").write_text('{"do_sample": true, "temperature": 0.6}')
    train(basics("sampling", pairs, "second"), ONE_STEP)
    settings = json.loads(Path("second/generation_config.json").read_text())
    assert settings["do_sample"] is False and "temperature" not in settings


def test_an_edited_script_is_saved_as_it_was_at_the_start(zoo, pairs):
    last = "        return run.finish()"
    text = (
        (ROOT / "train_single.py")
        .read_text()
        .replace(last, f"        open(__file__, 'a').write('#')\n{last}")
    )
    Path("mine.py").write_text(text)
    train(basics(zoo["llama"], pairs), ONE_STEP, script=Path("mine.py").absolute())
    assert Path("out/training_script.py").read_text() == text != Path("mine.py").read_text()


def test_the_whole_descent_is_told_and_forgetting_counts_from_the_first_base(zoo, pairs, monkeypatch):
    monkeypatch.setattr(
        measuring, "TEXTS", {"English": tiny.sentences(6, 3)}
    )  # all that the tiny model knows
    first = tiny.write_rows(Path("first.jsonl"), [{"text": f"zq{n} xj " * 20} for n in range(16)])
    train(
        basics(zoo["trained"], first, "one"),
        "--max_steps 30 --learning_rate 9e-3 --ignore_check tokenizer-mismatch",
    )
    train(basics("one", pairs, "two"), ONE_STEP, "--ignore_check tokenizer-mismatch")
    record = json.loads(Path("two/run.json").read_text())
    del record["descent"]  # as an earlier release wrote it
    Path("two/run.json").write_text(json.dumps(record))
    train(basics("two", pairs, "three"), ONE_STEP, "--ignore_check tokenizer-mismatch")
    shutil.copytree("three", "downloaded", ignore=shutil.ignore_patterns("run.json", "checkpoint-*"))
    train(basics("downloaded", pairs), ONE_STEP, "--ignore_check tokenizer-mismatch")
    card = Path("out/README.md").read_text()
    stages = re.findall(r"(?m)^1. `(\w+)`, trained by `train_single.py` on `(\S+)`", card)
    assert stages == [(zoo["trained"].name, "first.jsonl"), ("one", "pairs.jsonl"), ("two", "pairs.jsonl")]
    assert str(Path.cwd().parent) not in card + Path("out/descent.json").read_text()

    found = measuring.examine(subject.find(ModelFlags(model_name_or_path="three")))
    (forgotten,) = causes.forgetting(found)
    assert f"its first base, {zoo['trained']}" in forgotten.message
    found.origin = None
    assert not list(causes.forgetting(found))


@pytest.fixture
def hub():
    yield (server := mock_hub.Hub())
    server.close()


def as_user(hub, role="write"):
    return {"prelude": mock_hub.connect, "env": hub.env | {"HF_TOKEN": role}}


def test_only_the_export_goes_up_in_private_and_replaces_an_earlier_one(zoo, pairs, hub):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("private")
    flags = basics(zoo["llama"], pairs), ONE_STEP, "--lora_rank 2 --push_to_hub"
    run("diagnose.py", "train_single.py", *flags, **as_user(hub)).expect(0, "will go to me/out, in private")
    assert not hub.repositories
    train(*flags, **as_user(hub)).expect(0, "me/out, which is private")
    uploaded = hub.repositories["me/out"]
    of_both = {"README.md", "descent.json", "generation_config.json", "chat_template.jinja"}
    of_both |= {"tokenizer.json", "tokenizer_config.json"}
    assert uploaded["private"] and set(uploaded["files"]) == of_both | {"config.json", "model.safetensors"}
    Path("back").mkdir()
    for name, content in uploaded["files"].items():
        Path("back", name).write_bytes(content)
    assert_same_weights(load("back"), load("out"), 0)

    uploaded["files"] |= dict.fromkeys(
        ("special_tokens_map.json", "vocab.json", "LICENSE", "notes.md"), b"old"
    )
    of_both.add("notes.md")
    train(*flags, "--merge_adapter false", **as_user(hub))
    assert set(uploaded["files"]) == of_both | {"adapter_config.json", "adapter_model.safetensors"}
    assert not any(str(zoo["llama"].parent).encode() in content for content in uploaded["files"].values())


def test_the_right_to_write_is_checked_before_the_first_step(zoo, pairs, hub):
    hub.repositories["me/open"] = {"private": False, "files": {}}
    for role, name, told in (
        ("read", "new", "may not create me/new"),
        ("write", "others/new", "may not create others/new"),
        ("write", "open", "everyone can read it"),
        ("read", "open --hub_private_repo false", "error 403"),
    ):
        flags = basics(zoo["llama"], pairs), f"--push_to_hub --hub_model_id {name}"
        assert "step 1/" not in run("train_single.py", *flags, **as_user(hub, role)).expect(1, told).text
    assert list(hub.repositories) == ["me/open"] and not Path("out").exists()


@pytest.mark.slow
def test_a_failed_upload_loses_nothing_and_its_command_repeats_it(zoo, pairs, hub):
    hub.faults["commit"] = (400, "", "Storage limit reached")
    flags = basics(zoo["llama"], pairs), ONE_STEP, "--push_to_hub --hub_private_repo false"
    failed = run("train_fsdp.py", *flags, ranks=2, **as_user(hub)).expect(1, "the model is safe in out")
    assert "error 400: Storage limit reached" in failed.text
    assert load("out") and hub.repositories == {"me/out": {"private": False, "files": {}}}
    hub.faults.clear()
    again = shlex.split(re.search(r"repeat the upload: (.*)", failed.text)[1])
    command(again, env=as_user(hub)["env"] | {"HF_HUB_OFFLINE": "0"}).expect(0, "uploaded")
    assert "model.safetensors" in hub.repositories["me/out"]["files"]

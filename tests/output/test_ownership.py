"""A run replaces and deletes only what it wrote, and keeps its model when its folder goes away."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
from interrupting import after_step_1, before, fail_in_the_first_step
from running import assert_same_weights, basics, load, metrics, run, train

from surefit.output import ownership
from surefit.run import Run

FLAGS = "--max_steps 3 --save_steps 1"


def contents(folder="out"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def own(zoo, pairs):
    return [*basics(zoo["gpt2"], pairs), *FLAGS.split()]


@pytest.mark.parametrize("flag", ["", "--overwrite_output_dir"])
def test_another_trainer_s_model_in_the_folder_of_a_run_that_died(zoo, own, flag):
    run("train_single.py", own, prelude=fail_in_the_first_step).expect(1)
    shutil.copytree(zoo["llama"], "out", dirs_exist_ok=True)
    theirs = contents()
    run("train_single.py", own, flag).expect(1, "no surefit run wrote", "config.json")
    assert contents() == theirs


@pytest.mark.parametrize(
    "name", ["checkpoint-7/trainer_state.json", "vocab.txt", "generation_config.json", "model.safetensors"]
)
def test_overwriting_refuses_a_file_that_was_added_or_edited(own, name):
    train(own)
    Path("out", name).parent.mkdir(exist_ok=True)
    Path("out", name).write_text("{}")
    theirs = contents()
    run("train_single.py", own, "--overwrite_output_dir").expect(1, name.split("/")[0], "move them away")
    assert contents() == theirs
    train(own).expect(0, "this run is finished")


def test_an_edited_card_and_a_file_in_a_checkpoint_survive_every_flag_that_deletes(own):
    train(own)
    for name in ("README.md", "checkpoint-1/mine.gguf"):
        Path("out", name).write_text("mine")
    train(own, "--max_steps 4 --save_total_limit 1")
    assert sorted(path.name for path in Path("out").glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-4"]
    train(own, "--overwrite_output_dir")
    assert (
        Path("out/README.md").read_text()
        == Path("out/superseded-checkpoint-1/mine.gguf").read_text()
        == "mine"
    )


def add_a_tokenizer():
    Path("out/tokenizer.json").write_text("mine")


def test_a_file_that_appears_during_the_run_is_set_aside(own):
    train(own, prelude=partial(after_step_1, add_a_tokenizer)).expect(0, "superseded-tokenizer.json")
    assert Path("out/superseded-tokenizer.json").read_text() == "mine"
    assert json.loads(Path("out/tokenizer.json").read_text())["model"]


def test_a_record_without_hashes_goes_by_the_time_of_writing(own):
    train(own)
    record = json.loads(Path("out/run.json").read_text())
    del record["written"]
    Path("out/run.json").write_text(json.dumps(record))
    assert ownership.is_unchanged(Path("out/config.json"), Path("out/run.json"))
    os.utime("out/config.json", (0, Path("out/run.json").stat().st_mtime + 60))
    assert not ownership.is_unchanged(Path("out/config.json"), Path("out/run.json"))


def test_a_large_file_is_known_by_samples():
    Path("large").write_bytes(bytes(40 << 20))
    first = ownership.fingerprint(Path("large"))
    Path("large").write_bytes(bytes(30 << 20) + b"\1" * (1 << 16) + bytes((10 << 20) - (1 << 16)))
    assert ownership.fingerprint(Path("large")) != first


def move():
    if os.environ.get("RANK", "0") == "0":
        os.rename("out", "moved")


def move_and_reuse():
    if os.environ.get("RANK", "0") == "0":
        move()
        Path("out").mkdir()
        Path("out/metrics.jsonl").write_text("another run's")


def before_the_export(change):
    before(Run, "finish", change)


@pytest.mark.parametrize(
    ("when", "change", "script"),
    [
        (after_step_1, move, "train_single.py"),
        (before_the_export, move, "train_single.py"),
        pytest.param(after_step_1, move_and_reuse, "train_tp.py", marks=pytest.mark.slow),
    ],
)
def test_the_model_is_saved_though_its_folder_goes_away(own, when, change, script):
    settings = {"script": script, "ranks": 2 if script == "train_tp.py" else None}
    train(own, "--output_dir expected", **settings)
    train(own, prelude=partial(when, change), **settings).expect(0, "went away during the run")
    (folder,) = Path().glob("out" if change is move else "out-recovered-*")
    assert_same_weights(load(folder), load("expected"), 0)
    assert metrics(folder) == metrics("expected")
    assert change is move or contents() == {Path("out/metrics.jsonl"): b"another run's"}


def test_pruning_keeps_a_checkpoint_with_a_hidden_file_of_the_user_s(zoo, pairs):
    own = basics(zoo["gpt2"], pairs), "--save_steps 1 --lr_scheduler_type constant"
    train(*own, "--max_steps 2")
    Path("out/checkpoint-1/.notes").write_text("the best one")
    Path("out/checkpoint-2/.DS_Store").touch()
    train(*own, "--max_steps 3 --save_total_limit 1")
    assert Path("out/checkpoint-1/.notes").exists() and not Path("out/checkpoint-2").exists()

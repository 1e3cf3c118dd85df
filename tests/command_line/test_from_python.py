"""`train(ScriptOptions(...))` in a program means what the flags mean in a shell."""

import gc
import os
import re
import shlex
import signal
from dataclasses import replace
from pathlib import Path

import datasets
import pandas
import pytest
import tiny
from running import ROOT, assert_same_weights, basics, load, metrics, run
from running import train as train_in_a_shell
from transformers import PreTrainedModel

from surefit.base.errors import Stopped, UsageError, UserError
from surefit.run import Run
from train_single import ScriptOptions, train

ROWS = tiny.pair_rows(12)


def options(zoo, **others):
    usual = {"model_name_or_path": zoo["llama"], "train_file": ROWS, "output_dir": "out", "max_steps": 2}
    return ScriptOptions(**usual | others)


def test_options_mean_what_flags_mean_and_the_card_repeats_the_run(zoo, capsys):
    Path("model").symlink_to(zoo["llama"])
    tiny.write_rows(Path("rows.jsonl"), ROWS)
    own = {"model_name_or_path": "model", "train_file": Path("rows.jsonl"), "validation_split_percentage": 20}
    own |= {"use_peft": True, "lora_target_modules": ["q_proj", "up_proj"], "eval_steps": 1}
    result = train(options(zoo, sample_prompt="who is it?", **own))
    assert result.folder == Path("out") and Path("out/adapter").is_dir()
    assert [row["step"] for row in result.metrics if "eval_loss" in row] == [0, 1, 2]
    assert set(re.findall("sample: (.*) →", capsys.readouterr().out)) == {"who is it?"}

    _, script, *flags = shlex.split(re.search("```sh\n(.*)", Path("out/README.md").read_text())[1])
    train_in_a_shell(flags, "--output_dir again", script=script)
    assert metrics("again") == metrics()
    assert_same_weights(load("again"), load("out"), 0)


def test_rows_in_any_container_train_alike_and_no_model_stays_in_memory(zoo):
    def models_held():
        gc.collect()
        found = [each for each in gc.get_objects() if issubclass(type(each), PreTrainedModel)]
        return sum(not next(model.parameters()).is_meta for model in found)

    base, rows = zoo["llama"], [ROWS[0] | {"system": "Be brief."}, *ROWS[1:]]
    train_in_a_shell(basics(base, tiny.write_rows(Path("rows.jsonl"), rows), "file"), "--max_steps 2")
    containers = {"list": rows, "frame": pandas.DataFrame(rows), "set": datasets.Dataset.from_list(rows)}
    before = models_held()
    for name, container in containers.items():
        train(options(zoo, train_file=container, output_dir=name))
        assert metrics(name) == metrics("file")
    assert models_held() <= before
    assert not any(path.stat().st_mode & 0o077 for path in Path("cache/surefit").glob("rows-*"))


def test_a_stop_raises_and_the_same_call_resumes_and_then_returns_the_finished_run(zoo, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        log = Run.log
        patch.setattr(Run, "log", lambda *given: (os.kill(os.getpid(), signal.SIGTERM), log(*given)))
        train(options(zoo))
    result = train(options(zoo))
    assert "after step 1" in capsys.readouterr().out and [row["step"] for row in result.metrics] == [1, 2]
    assert train(options(zoo)) == result and "this run is finished" in capsys.readouterr().out
    train(replace(options(zoo), lora_rank=2, output_dir="adapted"))
    assert Path("adapted/adapter").is_dir()


@pytest.mark.parametrize(
    ("wrong", "told"),
    [
        ({"learning_rate": -1}, "must be 0 or more"),
        ({"optim": "sgd"}, "invalid choice"),
        ({"low_memory": True, "max_grad_norm": 1.0}, "drop --max_grad_norm"),
        ({"train_file": datasets.DatasetDict()}, "one split"),
        ({"train_file": ["text"]}, "row 1 of train_file is a str"),
        ({"train_file": [{"prompt": "a", "completion": b"bytes"}]}, "not text"),
        ({"train_file": []}, "is empty"),
    ],
)
def test_mistakes_are_exceptions(zoo, wrong, told):
    with pytest.raises((UsageError, UserError), match=told):
        train(options(zoo, **wrong))


@pytest.mark.slow
def test_ranks_can_train_twice_in_one_program(zoo, pairs):
    calls = f"""from train_tp import ScriptOptions, train
for name in "ab":
    own = dict(model_name_or_path="{zoo["llama"]}", train_file="{pairs}", max_steps=2)
    train(ScriptOptions(output_dir=name, **own))
"""
    Path("program.py").write_text(f"import sys\nsys.path.append('{ROOT}')\n{calls}")
    run(Path("program.py").absolute(), ranks=2).expect(0)
    assert metrics("a") == metrics("b") != {}

"""The default learning rate and warm-up, and the warning for a run that has learned too little."""

import json
import shlex
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tiny
from interrupting import signal_in_step
from running import assert_same_run, basics, make_job, metrics, options, run, task_job, train

import train_dpo
from surefit import schedule
from surefit.output import outcome
from surefit.output.history import History
from surefit.record import Record


@pytest.mark.parametrize(
    ("flags", "hidden_size", "rate"),
    [
        ("", 512, 5e-5),
        ("", 4096, 2e-5),
        ("--lora_rank 16", 512, 1e-3),
        ("--use_peft", 2048, 5e-4),
        ("--lora_rank 16", 8192, 3e-4),
        ("--lora_rank 64", 512, 5e-4),
        ("--lora_rank 64 --lora_alpha 32", 512, 1e-3),
        ("--lora_rank 16 --use_rslora", 512, 5e-4),
    ],
)
def test_the_rate_follows_the_method_and_the_width(flags, hidden_size, rate):
    opts = options("--model_name_or_path m --train_file f", flags)
    assert schedule.default_rate(opts, "supervised", hidden_size) == rate


def test_the_rate_follows_the_task_and_a_typed_one_wins(zoo, pairs):
    rows = [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    dpo = partial(task_job, train_dpo, basics(zoo["llama"], tiny.write_rows(Path("dpo.jsonl"), rows)))
    assert dpo().opts.learning_rate == schedule.RATES["dpo"]["full"][0]
    assert dpo("--lora_rank 4").opts.learning_rate == schedule.RATES["dpo"]["lora"][0]
    assert dpo("--lora_rank 4 --learning_rate 7e-7").opts.learning_rate == 7e-7
    assert (
        schedule.default_rate(options("--model_name_or_path m --train_file f"), "supervised", 512, "t5")
        == 1e-3
    )
    fresh = make_job("--config_name", zoo["llama"], "--tokenizer_name", zoo["llama"], "--train_file", pairs)
    assert fresh.opts.learning_rate == schedule.RATES["supervised"]["scratch"][0]


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("--max_steps 19", 0),
        ("--max_steps 50", 5),
        ("--max_steps 5000", 100),
        ("--max_steps 50 --warmup_steps 0", 0),
        ("--max_steps 50 --warmup_ratio 0", 0),
        ("--max_steps 50 --warmup_steps 0.5", 25),
        ("--max_steps 50 --lr_scheduler_type constant", 0),
        ("--max_steps 50 --lr_scheduler_type constant_with_warmup", 5),
    ],
)
def test_the_warm_up(zoo, pairs, flags, steps):
    job = make_job(basics(zoo["llama"], pairs), flags)
    rates = [job.learning_rate(step) for step in range(1, job.steps + 1)]
    assert rates.index(job.opts.learning_rate) == steps


def test_a_run_that_began_with_the_earlier_defaults_keeps_them(zoo, pairs):
    flags = basics(zoo["llama"], pairs), "--lora_rank 2 --max_steps 20"
    earlier = "--learning_rate 5e-5 --warmup_steps 0"
    train(*flags, earlier, "--output_dir whole")
    run("train_single.py", *flags, earlier, prelude=partial(signal_in_step, 3, signal.SIGTERM)).expect(143)
    record = json.loads(Path("out/run.json").read_text())
    del record["identity"]["defaults"], record["command"], record["passes"]
    Path("out/run.json").write_text(json.dumps(record))
    train(*flags).expect(0, "resuming from", "learning rate 5e-05; linear schedule")
    assert_same_run("out", "whole", loss=0)
    train(*flags).expect(0, "this run is finished")
    train(*flags, "--overwrite_output_dir").expect(
        0, "learning rate 0.001 (the default", "a warm-up of 2 steps"
    )
    assert metrics("out", "learning_rate")[3] == 1e-3


def judged(levels, held_out=None, passes=3, noise=0.02, score=None):
    """A run of 72 steps, whose loss goes through these levels."""
    curve = np.interp(np.linspace(0, 1, 72), np.linspace(0, 1, len(levels)), levels)
    curve *= 1 + noise * np.random.default_rng(0).standard_normal(72)
    history = History()
    if held_out:
        history.note_evaluation(72, held_out, {"eval_json": score})
    record = Record({}, options={"metric": ["json"] if score else []})
    found = outcome.undertraining(dict(enumerate(curve, 1)), history, passes, record, Path("out"))
    return "".join(finding.message for finding in found)


def test_which_curves_are_undertrained():
    slow, by_heart = [3.3, 1.8, 0.8, 0.33, 0.2, 0.17, 0.16], [2.6, 1.9, 1.85, 1.3, 1.2, 0.8, 0.8]
    assert "still improving fast" in judged(slow, held_out=0.19)
    assert "still improving fast" in judged(slow)
    assert not judged(slow, held_out=0.19, score=99)
    assert not judged([3.3, 0.3, 0.1, 0.05, 0.02, 0.01, 0.005], held_out=0.006), "nothing is left to learn"
    assert not judged(by_heart, held_out=2.0) and not judged(by_heart)
    assert not judged([3.3, 0.5, 0.45, 0.45, 0.45], held_out=0.44, passes=1, noise=0.4), "labels are noisy"
    assert "has not learned its own training rows" in judged([3.3, 3.2, 3.15])
    assert not judged([3.3, 3.2, 3.15], passes=1), "each row was new"


def test_an_undertrained_run_is_given_a_command_that_mends_it(zoo):
    rows = tiny.write_rows(Path("rows.jsonl"), tiny.pair_rows(24))
    flags = "--per_device_train_batch_size 3 --validation_split_percentage 10"
    ending = train(basics(zoo["llama"], rows), flags, "--learning_rate 1e-5").stdout
    commands = []
    for text in (ending, run("diagnose.py", "out").stdout):
        assert "warning [undertrained]: the model has not learned its own training rows" in text
        commands.append(text.partition("fix: find a better rate: python ")[2].splitlines()[0])
    assert commands[0] == commands[1] and "--learning_rate" not in commands[0]
    script, *arguments = shlex.split(commands[0])
    run(script, arguments).expect(0, "its model is in out-swept")
    assert metrics("out-swept", "eval_loss")[24] < metrics("out", "eval_loss")[24] - 0.1

"""The best model, early stopping, and what is logged."""

import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import tiny
from editing import RANKS, SPLIT
from running import assert_same_weights, basics, batch, load, make_job, metrics, options, run, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from surefit.base.errors import UsageError
from surefit.diagnosis import reference
from surefit.output.history import History
from surefit.record import checkpoints
from surefit.run import Run

BEST = "--load_best_model_at_end"


@pytest.fixture
def overfitting(zoo):
    """Four short rows, learned by heart. Held-out loss is lowest within a few steps."""
    rows = tiny.write_rows(Path("four.jsonl"), [{"prompt": x, "completion": "the lamp."} for x in "abcd"])
    held_out = tiny.write_rows(Path("others.jsonl"), tiny.pair_rows(6, 1))
    flags = "--max_steps 16 --learning_rate 1e-2 --lr_scheduler_type constant --eval_steps 2 --dropout 0"
    return basics(zoo["gpt_neox"], rows), flags, "--validation_file", held_out


def lowest(output="out"):
    losses = metrics(output, "eval_loss")
    return min(losses, key=losses.get)


def assert_best_is_exported(arguments, output="out", best=None):
    losses = metrics(output, "eval_loss")
    step, loss = best or (lowest(output), min(losses.values()))
    assert 0 < step < max(losses)
    assert reference.held_out_loss(load(output), make_job(*arguments)) == pytest.approx(loss, abs=1e-4)


@pytest.mark.parametrize(
    "script", [pytest.param(name, marks=[pytest.mark.slow] * (name != "train_single.py")) for name in RANKS]
)
def test_a_run_stops_early_and_exports_its_best_step(overfitting, script):
    own = SPLIT.get(script, batch(4)), BEST, "--early_stopping_patience 3 --save_steps 5 --save_total_limit 1"
    settings = {"script": script, "ranks": RANKS[script], "env": {"JAX_NUM_CPU_DEVICES": "2"}}
    shown = train(*overfitting, *own, **settings).stdout
    best, last = lowest(), max(metrics())
    assert last == best + 6 < 16 and f"stopping early after step {last}" in shown
    assert f"exporting step {best}, the best" in shown and "warning: held-out" not in shown
    assert list(checkpoints(Path("out"))) == [best, last]
    assert_best_is_exported(overfitting)


def signal_after(step):
    log = Run.log

    def logged(run, at, numbers):
        if at == step:
            os.kill(os.getpid(), signal.SIGTERM)
        log(run, at, numbers)

    Run.log = logged


def test_the_best_step_the_patience_and_the_mean_loss_outlast_a_stop(overfitting):
    own = *overfitting, BEST, "--early_stopping_patience 3 --save_strategy no --logging_steps 3"
    train(*own, "--output_dir whole")
    best = lowest("whole")
    assert list(checkpoints(Path("whole"))) == [best], "earlier bests are gone"
    for step in (best, best + 3):  # before the best step's evaluation, and half way through the patience
        run("train_single.py", *own, prelude=partial(signal_after, step)).expect(143)
    shutil.copytree("out", "first")
    train(*own)
    assert (metrics(), metrics(key="eval_loss")) == (metrics("whole"), metrics("whole", "eval_loss"))
    assert_same_weights(load("out"), load("whole"), 0)
    train(*own).expect(0, "this run is finished")

    train(*own, f"--output_dir elsewhere --resume_from_checkpoint first/checkpoint-{best + 3}")
    assert max(metrics("elsewhere", "eval_loss")) == best + 6
    assert_same_weights(load("elsewhere"), load("whole"), 0)


def test_an_overfitted_run_names_its_best_step_and_can_export_it_afterwards(overfitting):
    last_lines = train(*overfitting, "--save_steps 2").stdout.splitlines()[-2:]
    assert f"at step {lowest()}," in last_lines[0] and f"exports checkpoint-{lowest()}" in last_lines[0]
    assert "tokens/s" not in train(*overfitting, BEST).stdout
    assert_best_is_exported(overfitting)

    train(*overfitting)
    Path(f"out/checkpoint-{lowest()}/model.safetensors").write_bytes(b"")
    train(*overfitting, BEST).expect(0, "cannot be used", "the best that has a checkpoint")


def test_a_finished_run_without_checkpoints_is_not_trained_again_for_its_best(overfitting):
    train(*overfitting, "--save_strategy no").expect(0, "that step has no checkpoint")
    run("train_single.py", *overfitting, BEST).expect(1, "kept no checkpoint")


def test_a_loss_that_is_not_finite_is_never_the_best():
    history = History({"held_out": [[0, 1.0], [1, None], [2, 3.0], [3, 3.0]]})
    history.note_evaluation(4, float("nan"))
    assert (history.best, history.evaluations_since_best, history.far_better_than(2)) == (2, 2, 0)


def test_the_best_needs_evaluations():
    with pytest.raises(UsageError, match="--eval_steps"):
        options("--model_name_or_path m --train_file f", BEST)


def test_a_logged_loss_is_a_mean_and_reaches_tensorboard_once(zoo, pairs):
    own = basics(zoo["gpt2"], pairs), "--max_steps 6 --learning_rate 1e-2 --validation_file", pairs
    train(*own, "--output_dir each")
    own += ("--logging_steps 3 --save_steps 2 --report_to tensorboard",)
    train(*own)
    for name in ("checkpoint-4", "checkpoint-6"):
        shutil.rmtree(f"out/{name}")
    Path("out/config.json").unlink()
    train(*own).expect(0, "after step 2")
    each = list(metrics("each").values())
    assert metrics() == pytest.approx({3: sum(each[:3]) / 3, 6: sum(each[3:]) / 3}, abs=1e-12)
    events = EventAccumulator("out/tensorboard").Reload()
    for tag, key in (("train/loss", "loss"), ("eval/loss", "eval_loss")):
        assert [event.step for event in events.Scalars(tag)] == list(metrics(key=key))
        assert [event.value for event in events.Scalars(tag)] == pytest.approx([*metrics(key=key).values()])


def test_a_branch_never_exports_its_parent_s_later_steps(overfitting):
    train(*overfitting, "--save_steps 2")
    branch = (
        "--output_dir branch --resume_from_checkpoint out/checkpoint-2 --learning_rate 9e-3 --save_steps 16"
    )
    train(*overfitting, branch)
    shown = train(*overfitting, branch, BEST).stdout
    assert 2 < lowest("branch") < 16 and "the best that has a checkpoint" in shown


def test_losses_on_other_validation_data_do_not_compete(overfitting):
    own = *overfitting, BEST, "--early_stopping_patience 3"
    train(*own, "--max_steps 4")
    harder = tiny.write_rows(Path("harder.jsonl"), [{"prompt": "a", "completion": "ЖЩЮ 뷁똠"}])
    shown = train(*own, "--validation_file", harder).expect(0, "validation data has changed").stdout
    exported = reference.held_out_loss(load("out"), make_job(*own, "--validation_file", harder))
    assert f"with a held-out loss of {exported:.3f}"[:-1] in shown


def test_a_metric_that_fails_during_the_run_loses_no_step(zoo, pairs):
    Path("score.py").write_text(
        "import os\n"
        "def fragile(completions, **_):\n"
        "    if os.path.exists('out/metrics.jsonl') and 'grad_norm' in open('out/metrics.jsonl').read():\n"
        "        raise SystemExit\n"
        "    return [1.0] * len(completions)\n"
    )
    own = (
        basics(zoo["gpt2"], pairs),
        "--max_steps 3 --metric score.py:fragile --validation_split_percentage 20",
    )
    run("train_single.py", *own).expect(1, "raised SystemExit() in line 4", "saved out/checkpoint-3")
    Path("score.py").write_text("def fragile(completions, **_): return [1.0] * len(completions)")
    train(*own).expect(0, "after step 3")
    assert metrics(key="eval_fragile") == {0: 1, 3: 1}

"""sweep.py, with real runs of tiny models."""

import json
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import tiny
from running import ROOT, Started, assert_same_weights, basics, load, metrics, run, train, wait_until

from surefit.base.errors import UsageError
from surefit.output import outcome
from surefit.record import Record
from sweep import read_request

pytestmark = pytest.mark.slow
STEPS = "--max_steps 12 --per_device_train_batch_size 4"


@pytest.fixture
def flags(zoo):
    train_file = tiny.write_rows(Path("train.jsonl"), tiny.pair_rows(40))
    held_out = tiny.write_rows(Path("test.jsonl"), tiny.pair_rows(24, seed=5))
    return [*basics(zoo["llama"], train_file), "--validation_file", str(held_out), *STEPS.split()]


def swept(*arguments, script="train_single.py"):
    result = run("sweep.py", script, *arguments, "--json").expect(0)
    summary = json.loads(result.stdout)
    return summary, {trial["learning_rate"]: trial for trial in summary["trials"]}, result.stderr


def weights_under(folder):
    return [
        path for path in Path(folder).rglob("*") if path.suffix == ".safetensors" or "checkpoint" in path.name
    ]


@pytest.mark.smoke
def test_the_winner_is_the_ordinary_run_of_its_rate(flags):
    summary, trials, log = swept(flags, "--learning_rates 1e-6 1e-4 3e-3")
    assert {rate: trial["outcome"] for rate, trial in trials.items()} == {
        1e-6: "dropped", 1e-4: "worse", 3e-3: "winner",
    }  # fmt: skip
    assert "optimistic" in log and "at an end of the ladder" in log
    advice = outcome._next_step(Record.read(Path("out/run.json")), Path("out"))
    assert advice.startswith("train twice as long"), "and not the same sweep again"
    train(flags, "--learning_rate 3e-3 --output_dir alone")
    assert_same_weights(load("out"), load("alone"), 0)
    assert metrics("out") == metrics("alone")
    assert trials[3e-3]["final"]["score"] == metrics("alone", "eval_loss")[12]
    assert summary["start"] == metrics("alone", "eval_loss")[0]
    assert {path.name for path in Path("out").iterdir()} == {
        "sweep",
        *(p.name for p in Path("alone").iterdir()),
    }
    train(flags, "--learning_rate 3e-3").expect(0, "this run is finished")

    assert not weights_under("out/sweep") and Path("out/sweep/rates.png").read_bytes().startswith(b"\x89PNG")
    assert [list(metrics(f"out/sweep/{rate}"))[-1] for rate in (1e-6, 1e-4)] == [3, 12]
    assert log.count("  loss ") == 3 + 12 + 12, "no step is trained twice"
    again, _, log = swept(flags, "--learning_rates 1e-6 1e-4 3e-3")
    assert again == summary and "  loss " not in log
    run("sweep.py", flags, "--learning_rates 1e-6 1e-3").expect(1, "the sweep of another command")


def test_the_ladder_grows_from_either_side(flags, zoo):
    flags += ["--model_name_or_path", str(zoo["gpt2"])]
    _, from_low, _ = swept(flags, "--learning_rate 1e-4")
    _, from_high, _ = swept(flags, "--learning_rate 0.2 --overwrite_output_dir")
    winners = []
    for trials in (from_low, from_high):
        winners += [rate for rate, trial in trials.items() if trial["outcome"] == "winner"]
        assert min(trials) < winners[-1] < max(trials) and len(trials) > 3
    assert max(winners) / min(winners) < 4
    assert not Path(f"out/sweep/{min(from_low)}").exists()


def test_a_copied_script_that_diverges_and_a_metric_that_is_scored_once_at_the_start(flags):
    source = (ROOT / "train_single.py").read_text()
    diverging = 'return {"loss": loss * (torch.nan if opts.learning_rate > 0.05 else 1)}'
    Path("mine.py").write_text(source.replace('return {"loss": loss}', diverging))
    Path("score.py").write_text(
        "def constant(completions, **_):\n"
        "    print('scored', file=open('calls', 'a'))\n"
        "    return [1] * len(completions)\n"
    )
    own = "--metric score.py:constant --save_strategy no"
    summary, trials, _ = swept(flags, own, "--learning_rates 1e-3,3e-3,0.09", script="mine.py")
    assert [trial["outcome"] for trial in trials.values()] == ["too close to call", "winner", "diverged"]
    assert (summary["metric"], summary["too_close_to_call"]) == ("constant", [1e-3])
    assert weights_under("out") == [Path("out/model.safetensors")]
    assert Path("out/training_script.py").read_text() == Path("mine.py").read_text()
    assert metrics("out", "eval_constant") == {0: 1, 3: 1, 12: 1}

    every = "--learning_rates 0.08 0.09 --output_dir none"
    run("sweep.py", "mine.py", flags, every).expect(1, "every rate diverged")


def test_the_starting_model_is_evaluated_once(flags):
    source = (ROOT / "train_single.py").read_text()
    counting = "if run.should_evaluate:\n            print('evaluating', run.step)\n"
    Path("mine.py").write_text(source.replace("if run.should_evaluate:\n", counting))
    log = swept(flags, "--learning_rates 1e-4 1e-3 3e-3 --overwrite_cache", script="mine.py")[2]
    assert [log.count(f"evaluating {step}\n") for step in (0, 3, 12)] == [1, 3, 2]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_sweep_resumes(flags, number):
    flags += ["--learning_rates", "1e-4", "1e-3", "3e-3", "--max_steps", "80"]
    started = Started("sweep.py", "train_single.py", flags)
    wait_until(lambda: "step 23/80" in started.output())
    children = started.children()
    started.signal(number)
    assert started.wait().code == (128 + number if number == signal.SIGTERM else -number)
    wait_until(
        lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in children)
    )

    shutil.copy("train.jsonl", "kept")
    tiny.write_rows(Path("train.jsonl"), tiny.pair_rows(41))
    run("sweep.py", "train_single.py", flags).expect(1, "the data changed")
    shutil.copy("kept", "train.jsonl")
    summary, _, log = swept(flags)
    assert "step 20/80" not in log
    train(
        flags[: flags.index("--learning_rates")],
        f"--max_steps 80 --learning_rate {summary['learning_rate']} --output_dir alone",
    )
    assert_same_weights(load("out"), load("alone"), 0)


PAIRS = [row | {"chosen": row["completion"], "rejected": "no"} for row in tiny.pair_rows(40)]


@pytest.mark.parametrize(
    ("script", "own"),
    [
        ("train_fsdp.py", "--nproc_per_node 2 --lora_rank 2 --eval_steps 2 --early_stopping_patience 1"),
        ("train_tp.py", "--nproc_per_node 2"),
        ("train_pp.py", "--nproc_per_node 2 --gradient_accumulation_steps 2"),
        ("train_deepspeed.py", "--nproc_per_node 1"),
        ("train_tpu.py", "--per_device_train_batch_size 1"),
        ("train_dpo.py", "--eval_steps 2 --metric_for_best_model rewards/accuracies"),
        (
            "train_grpo.py",
            "--reward_funcs chrf --num_generations 2 --max_completion_length 6 --ignore_check rewards",
        ),
    ],
)
def test_other_trainers_with_no_rows_held_out(zoo, script, own):
    rows = [
        {name: row[name] for name in row if script == "train_dpo.py" or name in ("prompt", "completion")}
        for row in PAIRS
    ]
    data = tiny.write_rows(Path("rows.jsonl"), rows)
    steps = "--max_steps 4 --per_device_train_batch_size 2 --learning_rates 1e-4 1e-3"
    summary, trials, log = swept(basics(zoo["trained"], data), steps, own, script=script)
    assert "--validation_split_percentage=10" in log
    record = json.loads(Path("out/run.json").read_text())
    assert (record["finished"], record["options"]["learning_rate"]) == (4, summary["learning_rate"])
    final = trials[summary["learning_rate"]]["final"]
    assert metrics("out", "eval_loss")[final["step"]] == final["loss"]
    assert not weights_under("out/sweep")


def test_a_sweep_touches_only_its_own_files(flags):
    own = ["checkpoint-best/weights", "checkpoint-notes.txt", "samples.jsonl", "tensorboard/events.mine"]
    for path in (Path("out", name) for name in own):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
        os.utime(path, (0, 0))
    rates = "--learning_rates 1e-4 3e-3 --save_strategy no --report_to tensorboard"
    summary, _, _ = swept(flags, rates)
    assert [Path("out", name).read_text() for name in own] == ["mine"] * 4
    assert len(list(Path("out/sweep/0.0001/tensorboard").iterdir())) == 2

    run("sweep.py", flags, rates, "--overwrite_output_dir --prompt_column a --response_column b").expect(1)
    assert swept(flags, rates)[0] == summary, "a command that is refused deletes nothing"
    train(flags, "--overwrite_output_dir --seed 7")
    run("sweep.py", flags, rates).expect(1, "out holds a run that is of no sweep")


def test_a_sweep_within_the_data_s_folder_is_no_data(flags):
    Path("data").mkdir()
    shutil.move("train.jsonl", "data")
    log = swept(flags, "--learning_rates 1e-4 3e-3 --train_file data --output_dir data/out")[2]
    assert log.count("40 documents") == 5 and "bad-data" not in log


def test_a_run_that_seldom_evaluates_still_drops_rates_early(flags):
    _, trials, _ = swept(flags, "--learning_rates 1e-6 1e-4 3e-3 --eval_steps 12 --load_best_model_at_end")
    assert [trial["early"]["step"] for trial in trials.values()] == [3, 3, 3]


def test_a_folder_that_holds_something_else_is_refused_before_any_step(flags):
    train(flags)
    run("sweep.py", flags).expect(1, "out holds a run that is of no sweep")
    Path("other").mkdir()
    Path("other/model.safetensors").write_text("mine")
    assert (
        "step 1/" not in run("sweep.py", flags, "--output_dir other").expect(1, "no surefit run wrote").text
    )


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("train_single.py --learning_rates 1e-4", "two rates or more"),
        ("train_single.py --learning_rate 1e-4 3e-4", "sweep.py SCRIPT FLAGS --learning_rates 1e-4 3e-4"),
        ("train_single.py --learning_rate 0.001,1.5e-4", "--learning_rates 0.001 1.5e-4"),
        ("train_single.py --resume_from_checkpoint c", "cannot take --resume_from_checkpoint"),
        ("torchrun --nnodes 2 train_fsdp.py", "on one machine"),
    ],
)
def test_commands_that_are_refused(command, words):
    with pytest.raises(UsageError) as refusal:
        read_request(f"{command} --model_name_or_path m --train_file f".split())
    assert words in str(refusal.value)


def test_a_launcher_s_ranks_are_kept():
    command = (
        "torchrun --nproc_per_node 2 train_fsdp.py --model_name_or_path m --train_file f --validation_file v"
    )
    assert read_request(command.split()).opts.typed()["nproc_per_node"] == 2

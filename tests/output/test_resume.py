"""A stopped run loses nothing."""

import json
import os
import random
import resource
import shutil
import signal
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch.distributed as dist
from interrupting import signal_in_step
from running import ROOT, Started, assert_same_weights, basics, batch, load, metrics, run, train, wait_until

from surefit.base import storage
from surefit.kernels.adafactor import Adafactor
from surefit.kernels.shards import shard_of
from surefit.output import export
from surefit.run import Run

# Into the second epoch, with dropout on.
LONG = (
    "--max_steps 8 --learning_rate 1e-3 --dropout 0.1 --weight_decay 0.1 --save_steps 2 --save_total_limit 2"
)
LAYOUTS = {
    "train_single.py": (None, batch(2, 2)),
    "train_tp.py": (2, batch(2, 2)),
    "train_pp.py": (2, batch(2, 2)),
    "train_deepspeed.py": (2, batch(1, 2)),
    "train_tpu.py": (None, batch(1) + " --tensor_parallel_size 2"),
}


def assert_identical(actual, expected):
    assert_same_weights(load(actual), load(expected), tolerance=0)
    assert metrics(actual) == metrics(expected) and metrics(actual, "eval_loss") == metrics(
        expected, "eval_loss"
    )
    assert len(Path(actual, "metrics.jsonl").read_text().splitlines()) == len(metrics(expected)) + len(
        metrics(expected, "eval_loss")
    )
    assert not list(Path(actual).glob(".*.*"))


def case(script, flags="", number=signal.SIGTERM, fast=False):
    return pytest.param(
        script, flags, number, marks=() if fast else pytest.mark.slow, id=f"{script}{str(flags)[-14:]}"
    )


@pytest.mark.parametrize(
    ("script", "flags", "number"),
    [
        case("train_single.py", number=signal.SIGINT, fast=True),
        case("train_single.py", "--fp16 --optim adafactor", signal.SIGHUP),
        case("train_single.py", "--lora_rank 4", signal.SIGUSR1),
        case("train_single.py", "--low_memory --gradient_accumulation_steps 1"),
        case("train_tp.py", "--optim adafactor"),
        case("train_pp.py", "--fp16"),
        case("train_deepspeed.py", ["--deepspeed", ROOT / "ds_configs/zero2_offload.json"]),
        case("train_deepspeed.py", ["--bf16", "--deepspeed", ROOT / "ds_configs/zero0.json"]),
        case("train_deepspeed.py", "--bf16 --lora_rank 4"),
        case("train_tpu.py"),
    ],
)
def test_a_signal_saves_and_the_same_command_ends_bit_for_bit_the_same(zoo, pairs, script, flags, number):
    ranks, layout = LAYOUTS[script]
    flags = (LONG, layout, flags, "--eval_steps 7 --validation_file", pairs)
    train(basics(zoo["gpt2"], pairs, "unbroken"), *flags, script=script, ranks=ranks)
    stopped = run(
        script, basics(zoo["gpt2"], pairs), *flags, ranks=ranks, prelude=partial(signal_in_step, 7, number)
    )
    stopped.expect(128 + number, "stopped after step 7")
    train(basics(zoo["gpt2"], pairs), *flags, script=script, ranks=ranks).expect(
        0, "checkpoint-7, after step 7"
    )
    assert_identical("out", "unbroken")


def take_minutes_in_steps(*slow):
    """Only rank 0's clock jumps: the others must follow it."""
    original, clock, skipped = Run.log, time.monotonic, []

    def log(self, step, *arguments):
        skipped.extend([600] * (step in slow and self.ranks.first))
        original(self, step, *arguments)

    Run.log, time.monotonic = log, lambda: clock() + sum(skipped)


@pytest.mark.parametrize("script", ["train_single.py", pytest.param("train_tp.py", marks=pytest.mark.slow)])
def test_save_minutes_counts_from_the_last_checkpoint_of_either_kind(zoo, pairs, script):
    flags, slow = (
        "--max_steps 9 --save_steps 5 --save_minutes 15",
        partial(take_minutes_in_steps, 1, 3, 4, 6, 8),
    )
    train(basics(zoo["gpt2"], pairs), flags, script=script, ranks=LAYOUTS[script][0], prelude=slow)
    assert sorted(path.name[-1] for path in Path("out").glob("checkpoint-*")) == list("3589")


def die_at_disk_operation(count):
    """kill -9 just before a rename or a flush, the moments at which the disk changes state."""
    calls = iter(range(count, -1, -1))

    def guarded(original):
        return lambda *arguments: (
            original(*arguments) if next(calls) else os.kill(os.getpid(), signal.SIGKILL)
        )

    os.rename, os.replace, os.fsync = map(guarded, (os.rename, os.replace, os.fsync))


@pytest.mark.slow
def test_kills_in_a_cache_build_a_save_and_the_export(zoo, pairs):
    train(basics(zoo["gpt2"], pairs, "unbroken"), LONG, batch(4), "--data_cache_dir other")
    generator, places = random.Random(0), set()
    # Each life gets a little further than the last, until one finishes.
    for count in range(3, 200, 2):
        result = run(
            "train_single.py",
            basics(zoo["gpt2"], pairs),
            LONG,
            batch(4),
            prelude=partial(die_at_disk_operation, count + generator.randrange(2)),
        )
        if result.code == 0:
            break
        assert result.code == -signal.SIGKILL, result.text
        places |= {
            path.name.strip(".")[:6] if path.parent.name == "out" else "cache"
            for path in Path().rglob("*.partial")
        }
    assert places >= {"cache", "checkp", "export"}
    assert_identical("out", "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("script", ["train_pp.py", "train_deepspeed.py"])  # all ranks write, or the first
def test_kills_at_seeded_moments(zoo, pairs, script):
    ranks, layout = LAYOUTS[script]
    flags, generator = (LONG, layout, "--save_steps 1"), random.Random(1)
    train(basics(zoo["llama"], pairs, "unbroken"), *flags, script=script, ranks=ranks)
    for step in (2, 5) if script == "train_pp.py" else (3,):
        # It waits in the step after next, so that a late kill cannot find it finished.
        waiting = partial(signal_in_step, step + 2, signal.SIGSTOP)
        started = Started(script, basics(zoo["llama"], pairs), *flags, ranks=ranks, prelude=waiting)
        wait_until(lambda: f"step {step}/8" in started.output())  # noqa: B023
        time.sleep(generator.uniform(0, 0.05))
        started.signal(signal.SIGKILL)
        assert started.wait().code == -signal.SIGKILL and not Path("out/config.json").exists()
    train(basics(zoo["llama"], pairs), *flags, script=script, ranks=ranks).expect(0, "resuming from")
    assert_identical("out", "unbroken")


def give_key_biases_their_exact_gradient(hidden_size):
    """It is zero. Adafactor would scale its rounding noise up to full steps, and so clip GPT-2's query and
    value biases, which share its tensor, by an amount that depends on the processor."""
    update = Adafactor._update

    def exact_update(self, parameter, group):
        if parameter.shape == (3 * hidden_size,):
            _, key, _ = shard_of(parameter.grad).local.chunk(3)
            assert key.abs().max() < 1e-7, "only noise may be removed"
            key.zero_()
        update(self, parameter, group)

    Adafactor._update = exact_update


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "optim"),
    [("gpt2", "adamw_torch"), ("llama", "adamw_torch"), ("gpt2", "adafactor")],
)
def test_a_run_moves_through_every_layout(zoo, pairs, family, optim):
    flags = (
        "--learning_rate 1e-3 --weight_decay 0.1 --dropout 0 --lr_scheduler_type constant --optim",
        optim,
    )
    zero2 = [*batch(2).split(), "--deepspeed", ROOT / "ds_configs/zero2.json"]
    legs = [
        ("train_single.py", None, batch(4)),
        ("train_tp.py", 2, batch(4)),
        ("train_pp.py", 2, batch(1, 4)),
    ]
    legs += [("train_deepspeed.py", 2, batch(2)), ("train_deepspeed.py", 2, zero2)] * (optim == "adamw_torch")
    legs += [("train_single.py", None, batch(2, 2))]
    prelude = partial(give_key_biases_their_exact_gradient, load(zoo[family]).config.hidden_size)
    losses, resume = {}, ""
    for leg, (script, ranks, layout) in enumerate(legs, 1):
        train(
            basics(zoo[family], pairs, f"leg{leg}"),
            *flags,
            layout,
            f"--max_steps {2 * leg}",
            resume,
            script=script,
            ranks=ranks,
            prelude=prelude,
        )
        assert list(metrics(f"leg{leg}")) == [2 * leg - 1, 2 * leg]
        losses |= metrics(f"leg{leg}")
        resume = f"--resume_from_checkpoint leg{leg}/checkpoint-{2 * leg}"
    train(basics(zoo[family], pairs), *flags, batch(4), f"--max_steps {2 * len(legs)}", prelude=prelude)
    assert losses == pytest.approx(metrics(), abs=1e-5, rel=0)
    assert_same_weights(load(f"leg{len(legs)}"), load("out"))


@pytest.fixture(scope="module")
def finished_once(zoo, pairs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(basics(zoo["gpt2"], pairs, folder / "out"), LONG, "--data_cache_dir", folder)
    return folder / "out"


@pytest.fixture
def finished(zoo, pairs, finished_once):
    """A finished run in `out`, and its command."""
    shutil.copytree(finished_once, "out")
    return [*basics(zoo["gpt2"], pairs), *LONG.split()]


def snapshot():
    return {path: storage.hash_file(path) for path in Path("out").rglob("*") if path.is_file()}


def test_a_finished_run_says_so_and_more_steps_extend_it(finished):
    before = snapshot()
    train(finished).expect(0, "finished")
    assert snapshot() == before
    train(finished, "--max_steps 9").expect(0, "after step 8")
    assert list(metrics()) == list(range(1, 10))


def test_another_run_is_refused_by_name(zoo, finished):
    before = snapshot()
    other = tiny.write_rows(Path("other.jsonl"), tiny.pair_rows(5))
    changes = ("--seed 1", batch(3), "--train_file", other, "--tokenizer_name", zoo["other_tokenizer"])
    named = ("--seed was 42 and is now 1", "global batch was 8", "the data changed", "the tokenizer changed")
    run("train_single.py", finished, *changes).expect(1, *named)
    run(
        "train_single.py", finished, *changes, "--output_dir new --resume_from_checkpoint out/checkpoint-6"
    ).expect(1, *named)
    run("train_single.py", finished, "--learning_rate 1e-4").expect(1, "--learning_rate was 0.001")
    assert snapshot() == before and not Path("new").exists()


def test_overwriting_deletes_only_what_a_run_wrote(finished):
    for name in ("out/notes.txt", "out/checkpoint-best"):
        Path(name).write_text("mine")
    train(finished, "--overwrite_output_dir --max_steps 1 --seed 1")
    assert sorted(path.name for path in Path("out").glob("checkpoint-*")) == [
        "checkpoint-1",
        "checkpoint-best",
    ]
    assert Path("out/notes.txt").read_text() == "mine" and list(metrics()) == [1]


@pytest.mark.parametrize("name", ["optimizer.safetensors", "state.json"])
def test_a_damaged_newest_checkpoint_costs_only_itself(finished, finished_once, name):
    Path("out/model.safetensors").unlink()
    content = bytearray(Path("out/checkpoint-8", name).read_bytes())
    content[-9] ^= 1
    Path("out/checkpoint-8", name).write_bytes(content)
    train(finished).expect(0, "checkpoint-8 cannot be used", "checkpoint-6, after step 6")
    assert_identical("out", finished_once)


def test_going_back_to_an_earlier_checkpoint_keeps_the_later_one(finished, finished_once):
    train(finished, "--resume_from_checkpoint out/checkpoint-6").expect(0, "renamed superseded-checkpoint-8")
    assert_identical("out", finished_once)
    train(finished, "--resume_from_checkpoint out/checkpoint-6").expect(0, "finished")


def test_retrying_a_checkpoint_with_other_settings_trains_again_and_keeps_every_attempt(finished):
    weights = set()
    for rate in ("1e-2", "1e-4"):
        result = train(
            finished, "--resume_from_checkpoint out/checkpoint-6 --save_total_limit 9 --learning_rate", rate
        )
        result.expect(0, "after step 6", "changed since that checkpoint: --learning_rate")
        weights.add(storage.hash_file(Path("out/model.safetensors")))
    assert len(weights) == 2 and len(list(Path("out").glob("*checkpoint-8"))) == 3


def test_a_command_that_names_a_checkpoint_can_be_rerun_after_that_one_is_pruned(finished):
    arguments = (finished, "--resume_from_checkpoint out/checkpoint-8 --max_steps 14")
    run("train_single.py", *arguments, prelude=partial(signal_in_step, 12, signal.SIGTERM)).expect(143)
    assert not Path("out/checkpoint-8").exists()
    train(*arguments).expect(0, "after step 12")


def test_a_base_model_may_move_but_not_change(zoo, finished):
    shutil.copytree(zoo["gpt2"], "base")
    train(finished, "--model_name_or_path base").expect(0, "finished")
    shutil.copy("out/model.safetensors", "base")
    run("train_single.py", finished, "--model_name_or_path base").expect(1, "the model changed")


def stop_with_the_reader_of_the_output_gone():
    original = Run.log

    def log(self, step, *arguments):
        if step == 3:
            reader, writer = os.pipe()
            os.close(reader)
            os.dup2(writer, 1)
            os.kill(os.getpid(), signal.SIGINT)
        original(self, step, *arguments)

    Run.log = log


def test_ctrl_c_saves_though_it_ends_tee_too(zoo, pairs):
    run(
        "train_single.py", basics(zoo["gpt2"], pairs), prelude=stop_with_the_reader_of_the_output_gone
    ).expect(130)
    storage.verify(Path("out/checkpoint-3"), "state.json")


def test_a_newer_format_is_refused(finished):
    manifest = Path("out/checkpoint-8/state.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    run("train_single.py", finished, "--output_dir new --resume_from_checkpoint out/checkpoint-8").expect(
        1, "upgrade surefit"
    )


def no_room_for_optimizer_state():
    """Real failing writes: weights fit under this limit, and Adam's moments do not."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))


def test_a_full_disk_costs_only_that_checkpoint(finished):
    result = train(finished, "--max_steps 12 --save_total_limit 1", prelude=no_room_for_optimizer_state)
    result.expect(0, "checkpoint-10 could not be written", "step 12/12", "done")
    storage.verify(Path("out/checkpoint-8"), "state.json")
    assert not list(Path("out").glob("*checkpoint-1*"))


def small_shards():
    export.SHARD_BYTES = 50_000


def test_checkpoints_and_exports_in_several_shards(zoo, pairs, finished_once):
    arguments = (basics(zoo["gpt2"], pairs), LONG)
    run("train_single.py", *arguments, prelude=partial(signal_in_step, 3, signal.SIGTERM)).expect(143)
    train(*arguments, prelude=small_shards)
    Path("out/config.json").unlink()
    train(*arguments, prelude=small_shards).expect(0, "after step 8")
    assert len(list(Path("out").glob("model-*.safetensors"))) > 2
    assert_same_weights(load("out"), load(finished_once), tolerance=0)


def slow_disk_and_impatient_collectives():
    """gloo's time limit stands in for NCCL's watchdog."""
    small_shards()
    save_file, save, delays = export.save_file, Run.save, [4]

    def slowly(*arguments):
        time.sleep(delays.pop() if delays else 0)
        save_file(*arguments)

    def impatiently(run):
        for group in {dist.group.WORLD, *(shard_of(p).group for p in run.state.model.parameters())} - {None}:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3), group)
        save(run)

    export.save_file, Run.save = slowly, impatiently


@pytest.mark.slow
@pytest.mark.parametrize("script", ["train_tp.py", "train_deepspeed.py"])
def test_no_collective_waits_for_a_slow_disk(zoo, pairs, script):
    prelude = slow_disk_and_impatient_collectives
    train(basics(zoo["gpt2"], pairs), "--max_steps 1", script=script, ranks=2, prelude=prelude)
    assert len(storage.verify(Path("out/checkpoint-1"), "state.json")["files"]) > 10


def refuse_to_read_tensors_back():
    small_shards()
    original = storage.hash_file
    storage.hash_file = lambda path: 1 / 0 if path.match("*.partial/*.safetensors") else original(path)


@pytest.mark.parametrize("flags", ["", "--low_memory"])
def test_a_checkpoint_is_hashed_as_it_is_written(zoo, pairs, flags):
    train(basics(zoo["gpt2"], pairs), "--max_steps 1", flags, prelude=refuse_to_read_tensors_back)
    hashed = storage.verify(Path("out/checkpoint-1"), "state.json")["files"]
    assert set(hashed) == {path.name for path in Path("out/checkpoint-1").iterdir()} - {"state.json"}


def test_two_runs_cannot_share_a_folder(zoo, pairs):
    arguments = (basics(zoo["gpt2"], pairs), "--max_steps 100000")
    first = Started("train_single.py", *arguments)
    try:
        wait_until(lambda: "step 1/" in first.output())
        run("train_single.py", *arguments, "--overwrite_output_dir").expect(1, "another run is using")
    finally:
        first.signal(signal.SIGTERM)
    first.wait().expect(143)

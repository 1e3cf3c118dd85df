"""train_fsdp.py against plain transformers and against one device, with real ranks."""

import json
import signal
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
from interrupting import signal_in_step
from running import (
    FIVE_STEPS,
    assert_close_in_sixteen_bits,
    assert_same_run,
    assert_same_training,
    assert_same_weights,
    basics,
    batch,
    load,
    make_job,
    metrics,
    outcome_of,
    run,
    train,
)

from surefit import fsdp
from surefit.base.errors import UsageError
from surefit.diagnosis import reference
from surefit.output import export

pytestmark = pytest.mark.slow
sharded = partial(train, script="train_fsdp.py")


def samples(result):
    return [line for line in result.stdout.splitlines() if "sample:" in line]


@pytest.mark.parametrize(
    ("kind", "ranks", "flags"),
    [
        pytest.param("llama", 2, "", marks=pytest.mark.smoke),  # tied, with an odd vocabulary
        ("gpt2", 2, "--fsdp no_shard"),
        ("gemma2", 2, ["--fsdp", "full_shard offload auto_wrap"]),
        ("mixtral", 3, "--optim adafactor"),
        ("lfm2", 3, "--gradient_checkpointing"),
    ],
    ids=str,
)
def test_the_losses_of_plain_transformers_when_a_rank_has_no_rows(zoo, kind, ranks, flags):
    rows = tiny.write_rows(Path("rows.jsonl"), tiny.pair_rows(2 * ranks + 1))  # every second step has one
    held_out = tiny.write_rows(Path("held_out.jsonl"), tiny.pair_rows(3, seed=7))
    shared = basics(zoo[kind], rows), FIVE_STEPS, "--validation_file", held_out
    shared += ("--optim adafactor" if "adafactor" in flags else "--adam_epsilon 1e-6",)
    sharded(*shared, batch(1, 2), "--per_device_eval_batch_size 2", flags, ranks=ranks)
    assert_same_training(outcome_of("out"), reference.train(make_job(*shared, batch(2 * ranks))))


@pytest.mark.parametrize(
    ("kind", "ranks", "own", "layout"),
    [
        ("llama", 2, "--sample_prompt the --metric chrf --lora_modules_to_save embed_tokens", ""),
        ("llama", 2, "--load_in_4bit", ""),
    ],
)
def test_lora_gives_the_run_of_one_device(zoo, pairs, kind, ranks, own, layout):
    held_out = tiny.write_rows(Path("held_out.jsonl"), tiny.pair_rows(3, seed=7))
    flags = FIVE_STEPS, "--lora_rank 4 --validation_file", held_out, own
    single = train(basics(zoo[kind], pairs, "single"), *flags, batch(2 * ranks))
    other = sharded(basics(zoo[kind], pairs), *flags, batch(2), layout, ranks=ranks)
    assert_same_run("out", "single")
    assert samples(other) == samples(single)
    assert metrics("out", "eval_chrf") == metrics("single", "eval_chrf")
    assert ("2 replicas of the whole model" in other.stdout) == ("4bit" in own)


def test_a_stored_adapter_goes_on_as_on_one_device(zoo, pairs):
    own = "--lora_rank 4 --lora_modules_to_save lm_head --merge_adapter false"
    train(basics(zoo["gpt_neox"], pairs, "first"), FIVE_STEPS, own)
    train(basics("first", pairs, "single"), FIVE_STEPS, batch(4))
    sharded(basics("first", pairs), FIVE_STEPS, batch(2), ranks=2)
    assert_same_run("out", "single")


def test_sixteen_bit_frozen_weights_stay_close(zoo, pairs):
    flags = "--bf16 --lora_rank 4 --torch_dtype bfloat16"
    train(basics(zoo["llama"], pairs, "single"), FIVE_STEPS, batch(4), "--lora_rank 4")
    sharded(basics(zoo["llama"], pairs), FIVE_STEPS, batch(1, 2), flags, ranks=2)
    assert_close_in_sixteen_bits("out", "single")


def test_compiled_blocks(zoo, pairs):
    train(basics(zoo["gpt2"], pairs, "single"), FIVE_STEPS, batch(4))
    sharded(basics(zoo["gpt2"], pairs), FIVE_STEPS, batch(2), "--torch_compile", ranks=2)
    assert_same_run("out", "single")


@pytest.mark.parametrize("flags", ["", "--fsdp offload"])
def test_one_device_needs_no_launcher(zoo, pairs, flags):
    train(basics(zoo["llama"], pairs, "single"), FIVE_STEPS)
    assert ("FSDP2" in sharded(basics(zoo["llama"], pairs), FIVE_STEPS, flags).stdout) == bool(flags)
    assert_same_run("out", "single")


def test_a_killed_run_resumes_bit_for_bit(zoo, pairs):
    flags = FIVE_STEPS, batch(2), "--dropout 0.1 --save_steps 2"
    sharded(basics(zoo["gpt2"], pairs, "whole"), *flags, ranks=2)
    kill = partial(signal_in_step, 4, signal.SIGKILL)
    assert (
        "done" not in run("train_fsdp.py", basics(zoo["gpt2"], pairs), *flags, ranks=2, prelude=kill).stdout
    )
    sharded(basics(zoo["gpt2"], pairs), *flags, ranks=2).expect(0, "after step 2")
    assert metrics() == metrics("whole")
    assert_same_weights(load("out"), load("whole"), 0)


def test_a_run_moves_to_one_device_and_to_zero3_and_back(zoo, pairs):
    train(basics(zoo["llama"], pairs, "single"), FIVE_STEPS, batch(6))
    legs = [("train_fsdp.py", 2), ("train_single.py", None), ("train_fsdp.py", 3), ("train_deepspeed.py", 2)]
    for step, (script, ranks) in enumerate(legs, 1):
        stop = partial(signal_in_step, step, signal.SIGTERM)
        flags = basics(zoo["llama"], pairs), FIVE_STEPS, batch(6 // (ranks or 1))
        run(script, *flags, ranks=ranks, prelude=stop).expect(143, f"stopped after step {step}")
    sharded(basics(zoo["llama"], pairs), FIVE_STEPS, batch(3), ranks=2).expect(0, "after step 4")
    assert_same_run("out", "single")


def watch_the_load_and_the_export():
    from benchmarks.live_tensors import LiveTensors

    def watched(name, original, *arguments):
        with LiveTensors() as tracker:
            original(*arguments)
        print(json.dumps({name: tracker.peak}))

    export.SHARD_BYTES, write = 1 << 16, fsdp.ShardedState.export
    fsdp.fill = partial(watched, "fill", fsdp.fill)
    fsdp.ShardedState.export = lambda *arguments: watched("export", write, *arguments)


def test_no_rank_holds_the_whole_model(pairs):
    model = tiny.make_model("llama", num_hidden_layers=12)
    flags = basics(tiny.save(Path("model"), model), pairs), "--max_steps 1 --save_strategy no"
    shown = sharded(*flags, ranks=2, prelude=watch_the_load_and_the_export).stdout
    peaks = [json.loads(line).popitem() for line in shown.splitlines() if line.startswith("{")]
    whole = 4 * model.num_parameters()
    assert len(peaks) == 4 and max(size for _, size in peaks) < 0.7 * whole, "its half, and a tensor or two"
    assert all(torch.isfinite(weight).all() for weight in load("out").parameters())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dp_shard_size 3", "it can be 1, 2, 4"),
        ("--fsdp full_shard shard_grad_op", "exclude each other"),
        ("--fsdp full_shard --lora_rank 4 --load_in_4bit", "use --fsdp no_shard"),
        ("--fsdp offload --optim adafactor", "Adafactor cannot"),
        ("--fsdp_config fsdp.json", "--fsdp and --dp_shard_size"),
        ("--fsdp everything", "one of full_shard"),
    ],
)
def test_flags_that_cannot_be_honoured(zoo, pairs, flags, message):
    with pytest.raises(UsageError, match=message):
        make_job(basics(zoo["llama"], pairs), flags, script="train_fsdp.py", devices=4)


def test_other_scripts_name_this_one(zoo, pairs):
    run("train_single.py", basics(zoo["llama"], pairs), "--fsdp full_shard").expect(2, "use train_fsdp.py")
    assert not make_job(basics(zoo["llama"], pairs), "--fsdp false").opts.fsdp

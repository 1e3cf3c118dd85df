"""train_single.py as a user meets it: flags, outputs, and the mistakes that cannot be made."""

import dataclasses
import json
import math
import os
import pty
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from interrupting import fail_in_the_first_step
from running import (
    FIVE_STEPS,
    ROOT,
    SCRIPTS,
    assert_close_in_sixteen_bits,
    basics,
    batch,
    command,
    load,
    make_job,
    metrics,
    options,
    run,
    train,
    words,
)
from safetensors.torch import load_file

import diagnose
from generate import GenerateOptions
from surefit import forward, models, schedule
from surefit.base.errors import UsageError
from surefit.base.flags import flags_of, read_flags
from surefit.options import Options
from surefit.output.monitor import Monitor


def test_flag_spellings():
    opts = options(
        "--model-name-or-path=m --train_file a-b --fp16 --packing false --seed 1 --seed=2",
        ["--sample_prompt", "a b"],
        "--sample_prompt c",
    )
    assert (opts.model_name_or_path, opts.train_file, opts.fp16, opts.packing) == ("m", "a-b", True, False)
    assert (opts.seed, opts.sample_prompt) == (2, ("a b", "c"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--learning_rat 1", "did you mean --learning_rate"),
        ("--fp16 --bf16", "exclude each other"),
        ("--block_size 0", "must be 2 or more"),
        ("--output_dir s3://bucket/run", "is a URL.*\n.*mounted path"),
        ("--data_cache_dir gs://bucket", "is a URL"),
        ("--resume_from_checkpoint=https://example.com/checkpoint-5", "is a URL"),
        ("--learning_rate nan", "must be 0 or more"),
        ("--deepspeed x.json", "cannot honour --deepspeed"),
        ("--prompt_column Q", "needs --response_column"),
        ("--low_memory --max_grad_norm 1", "before the global norm"),
        ("--low_memory --gradient_accumulation_steps 2", "nothing for --gradient_accumulation_steps"),
    ],
)
def test_flags_that_cannot_be_honoured(flags, message):
    with pytest.raises(UsageError, match=message):
        options("--model_name_or_path m --train_file f", flags)


def number_flags(kind):
    hints = typing.get_type_hints(kind)
    is_number = lambda hint: bool({int, float} & {hint, *typing.get_args(hint)})  # noqa: E731
    return [
        field
        for field in dataclasses.fields(kind)
        if field.name in flags_of(kind) and is_number(hints[field.name])
    ]


@pytest.mark.parametrize("kind", [diagnose.Flags, GenerateOptions])
def test_every_number_has_an_upper_limit(kind):
    assert len(number_flags(kind)) > 10
    for field in number_flags(kind):
        with pytest.raises(UsageError, match=f"--{field.name}.*must be at most"):
            read_flags(kind, [f"--{field.name}", "9" * 21], "", "")


REFUSED_AT_ITS_LIMIT = {
    "block_size": "context-length",
    "num_train_epochs": "disk-space",  # for its checkpoints
    "max_steps": "disk-space",
    "learning_rate": "schedule",
    "nproc_per_node": "parallel-layout",
    "tensor_parallel_size": "parallel-layout",
    "dp_shard_size": "setup",  # a usage error, as it does not divide the devices
}


@pytest.mark.parametrize("field", number_flags(Options), ids=lambda field: field.name)
def test_a_number_at_its_limit_runs_or_is_refused_by_the_right_check(zoo, pairs, field):
    script = "train_tp.py" if field.metadata["flag"].group == "Layout" else "train_single.py"
    script = "train_fsdp.py" if field.name == "dp_shard_size" else script
    flags = (
        basics(zoo["gpt2"], pairs),
        "--validation_file",
        pairs,
        f"--eval_steps 9 --{field.name} {field.metadata['flag'].high}",
    )
    documents = 19
    if field.name == "validation_split_percentage":
        flags, documents = (flags[0], flags[-1]), 1
    flags += ("--use_peft",) * (field.metadata["flag"].group == "LoRA")
    result = diagnose.diagnose(options(*flags, script=script), None).as_json()
    errors = [finding for finding in result["findings"] if finding["severity"] == "error"]
    assert {error["id"] for error in errors} == set(REFUSED_AT_ITS_LIMIT.get(field.name, "").split())
    assert all(error["fix"] for error in errors)
    if not errors:
        assert result["data"]["documents"] == documents and math.isfinite(result["first_loss"])


@pytest.mark.parametrize("script", [*SCRIPTS, "generate.py", "diagnose.py"])
def test_help_and_usage_errors_come_before_the_slow_imports(script):
    for flag, code in (("--help", 0), ("--seed=1", 2)):
        result = command("python -X importtime", ROOT / script, flag).expect(code, "--model_name_or_path")
        assert not {"torch", "transformers", "jax"} & {
            line.split("|")[-1].strip() for line in result.stderr.splitlines()
        }


def forbid_loading():
    models.load_model = None


@pytest.mark.parametrize(
    ("flags", "code", "named"),
    [
        ("--train_file absent.jsonl", 1, "absent.jsonl"),
        ("--text_column body", 1, "no column 'body'"),
        ("--train_file broken.jsonl", 1, "broken.jsonl, line 2"),
        ("--bogus", 2, "--bogus"),
        ("--do_eval", 2, "--validation_file"),
    ],
)
def test_mistakes_are_named_before_the_model_loads(zoo, pairs, flags, code, named):
    Path("broken.jsonl").write_text('{"text": "a"}\n{"text": a}\n')
    result = run("train_single.py", basics(zoo["gpt2"], pairs), flags, prelude=forbid_loading).expect(
        code, named
    )
    assert len(result.text.splitlines()) <= 3 and not Path("out").exists()


@pytest.mark.parametrize("kind", ["linear", "cosine", "constant", "constant_with_warmup"])
def test_schedules_equal_transformers(kind):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    expected = transformers.get_scheduler(kind, optimizer, 3, 11)
    opts = options(
        "--model_name_or_path m --train_file f --learning_rate 0.1 --warmup_ratio 0.2 --lr_scheduler_type",
        kind,
    )
    for step in range(1, 12):
        assert schedule.learning_rate(opts, step, 11) == pytest.approx(expected.get_last_lr()[0])
        optimizer.step()
        expected.step()


def test_what_a_run_leaves_behind(zoo, pairs):
    flags = (
        "--num_train_epochs 2 --logging_steps 4 --logging_first_step "
        "--eval_strategy epoch --save_strategy epoch"
    )
    arguments = (
        basics(zoo["gpt_neox"], pairs),
        batch(2, 2),
        flags,
        "--validation_file",
        pairs,
        "--sample_prompt lamp",
    )
    shown = train(*arguments, "--gradient_checkpointing --learning_rate 1e-3", plots=True).stdout
    assert (
        shown.index("first batch") < shown.index("step 1/10")
        and " left\n" in shown
        and "step 5  sample: lamp" in shown
    )
    assert list(metrics()) == [1, 4, 8, 10] and list(metrics(key="eval_loss")) == [0, 5, 10]
    assert metrics(key="learning_rate")[4] == pytest.approx(7e-4), "one schedule step per optimizer step"
    assert metrics(key="perplexity")[10] == pytest.approx(math.exp(metrics(key="eval_loss")[10]))
    assert metrics(key="eval_loss")[10] < metrics(key="eval_loss")[0]
    assert sorted(path.name for path in Path("out").glob("checkpoint-*")) == ["checkpoint-10", "checkpoint-5"]
    assert Path("out/loss.png").read_bytes().startswith(b"\x89PNG")
    record = json.loads(Path("out/run.json").read_text())
    assert record["versions"]["torch"] == torch.__version__ and record["identity"]["fixed"]["tokenizer"]
    kinds = {path.suffix for path in Path("out").rglob("*.*")}
    assert kinds <= {".json", ".jsonl", ".safetensors", ".png", ".jinja", ".md", ".py", ".npz", ""}

    assert "embed_out.weight" in load_file("out/model.safetensors")
    assert load("out").config.use_cache and load("out/checkpoint-10").config.use_cache
    served = transformers.AutoTokenizer.from_pretrained("out").apply_chat_template(
        [{"role": "user", "content": tiny.pair_rows(1)[0]["prompt"]}], add_generation_prompt=True
    )["input_ids"]
    first = make_job(*arguments).train.batch([0])
    assert first.input_ids[first.labels == -100].tolist() == served


def test_an_inconsistent_generation_config_does_not_crash_the_save_and_gains_the_stop_token(pairs):
    folder = tiny.save(
        Path("model"), tiny.make_model("llama"), tiny.byte_tokenizer(chat_template=tiny.CHATML)
    )
    (folder / "generation_config.json").write_text(
        '{"do_sample": false, "temperature": 0.6, "use_cache": false}'
    )
    train(basics(folder, pairs), "--max_steps 1")
    trained = load("out")
    assert trained.generation_config.eos_token_id == [0, 3] and trained.generation_config.use_cache
    assert trained.lm_head.weight is trained.model.embed_tokens.weight


def test_old_weight_files_load(zoo, pairs):
    """A .bin whose names lack the base model's prefix, as ruGPT-3's and GPT-2's do."""
    model, folder = load(zoo["gpt2"]), Path("old")
    tiny.save(folder, model)
    (folder / "model.safetensors").unlink()
    torch.save(model.transformer.state_dict(), folder / "pytorch_model.bin")
    loaded = models.load_model(make_job(basics(folder, pairs)), torch.device("cpu"))
    assert all(torch.equal(tensor, model.state_dict()[name]) for name, tensor in loaded.state_dict().items())


@pytest.mark.parametrize("precision", ["--bf16", "--fp16"])
def test_sixteen_bit_arithmetic_on_float32_weights(zoo, pairs, precision):
    train(basics(zoo["gptj"], pairs, "exact"), FIVE_STEPS)
    train(basics(zoo["gptj"], pairs), FIVE_STEPS, precision, "--torch_dtype float16")
    assert_close_in_sixteen_bits("out", "exact")
    assert {tensor.dtype for tensor in load_file("out/checkpoint-5/model.safetensors").values()} == {
        torch.float32
    }
    assert {tensor.dtype for tensor in load_file("out/model.safetensors").values()} == {torch.float16}


def after_two_steps(spoil):
    original, calls = forward.summed_loss, []

    def spoiled(model, batch):
        calls.extend([1] * model.training)
        return spoil(original(model, batch)) if len(calls) > 2 else original(model, batch)

    forward.summed_loss = spoiled


def nan_loss():
    after_two_steps(lambda loss: loss * math.nan)


def endless_overflow():
    after_two_steps(lambda loss: (loss.register_hook(lambda grad: grad * math.inf), loss)[1])


@pytest.mark.parametrize(
    ("fault", "flags", "message"),
    [
        (nan_loss, "--save_steps 1", "step 3 diverged"),
        (endless_overflow, "--save_steps 2 --fp16", "loss scale collapsed"),
    ],
)
def test_a_diverged_run_stops_and_keeps_good_weights(zoo, pairs, fault, flags, message):
    run(
        "train_single.py",
        basics(zoo["gpt2"], pairs),
        "--max_steps 40 --save_total_limit 1",
        flags,
        prelude=fault,
    ).expect(1, message)
    (kept,) = Path("out").glob("checkpoint-*")
    assert all(parameter.isfinite().all() for parameter in load(kept).parameters())
    assert not Path("out/model.safetensors").exists()


def exhaust_memory():
    after_two_steps(lambda loss: torch.empty(1 << 60, dtype=torch.uint8))


def test_out_of_memory_ends_with_flags_that_help(zoo, pairs):
    result = run("train_single.py", basics(zoo["gpt2"], pairs), prelude=exhaust_memory)
    result.expect(
        1,
        "out of memory",
        "--gradient_checkpointing",
        "--per_device_train_batch_size 1 --gradient_accumulation_steps 8",
    )


def test_a_run_that_never_finished_a_step_does_not_block_its_folder(zoo, pairs):
    run("train_single.py", basics(zoo["gpt2"], pairs), prelude=fail_in_the_first_step).expect(1)
    train(basics(zoo["gpt2"], pairs), batch(2), "--max_steps 1")


def wandb_history(file):
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = file.read_bytes(), 7, b""
    while at + 7 <= len(data):  # LevelDB's log format: a header, then checksum, length, kind and content
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        whole += data[at + 7 : at + 7 + size]
        at += 7 + size
        at += (-at % 32768) * (-at % 32768 < 7)
        if kind in (1, 4):
            record, whole = Record.FromString(whole), b""
            yield {
                item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item
            }


@pytest.mark.slow
def test_wandb_gets_the_metrics_and_a_resumed_run_keeps_its_id(zoo, pairs):
    for steps in (2, 4):
        train(basics(zoo["gpt2"], pairs), f"--max_steps {steps} --report_to wandb --run_name trial")
    files = list(Path("out/wandb").glob("offline-run-*/*.wandb"))
    assert {file.name for file in files} == {
        f"run-{json.loads(Path('out/run.json').read_text())['wandb_id']}.wandb"
    }
    assert {
        row["step"]: row["loss"] for file in files for row in wandb_history(file) if "loss" in row
    } == metrics()


@pytest.mark.slow
def test_a_wandb_failure_does_not_stop_training(zoo, pairs):
    train(
        basics(zoo["gpt2"], pairs), "--max_steps 2 --report_to wandb", env={"WANDB_PROJECT": "no/such:name"}
    ).expect(0, "wandb failed")
    assert len(metrics()) == 2


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(zoo, pairs):
    ours, theirs = pty.openpty()
    arguments = words(Path(sys.executable), ROOT / "train_single.py", basics(zoo["gpt2"], pairs))
    with subprocess.Popen(arguments, stdout=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises((OSError, EOFError)):  # how a terminal reports that the program has left
            while chunk := os.read(ours, 4096):
                shown += chunk
            raise EOFError
    assert process.returncode == 0 and "━" in shown.decode() and b" left" in shown


@pytest.mark.slow
def test_a_copied_script_runs_on_hangul_under_a_locale_that_has_none(zoo):
    Path("my copy.py").write_bytes((ROOT / "train_single.py").read_bytes())
    Path("학습 자료.CSV").write_text("질문,답변\n등대,маяк\n", "utf-8")
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    flags = (
        "--prompt_column 질문 --response_column 답변 --max_steps 1 --template koalpaca --sample_prompt 등대"
    )
    command(
        "python", Path("my copy.py"), basics(zoo["gpt2"], "학습 자료.CSV", "결과"), flags, env=env
    ).expect(0, "маяк")
    assert "질문" in transformers.AutoTokenizer.from_pretrained("결과").chat_template


def test_each_logged_number_is_a_mean_over_its_interval(zoo, pairs):
    train(basics(zoo["gpt2"], pairs, "each"), "--max_steps 3")
    train(basics(zoo["gpt2"], pairs), "--max_steps 3 --logging_steps 3")
    for name, rounding in ("loss", 1e-6), ("grad_norm", 1e-6), ("tokens", 0.5):
        assert metrics(key=name) == {3: pytest.approx(sum(metrics("each", name).values()) / 3, abs=rounding)}


def with_a_first_step_of_an_hour():
    advance = Monitor.advance
    Monitor.advance = lambda monitor, step, _: advance(monitor, step, 3600 if step == 1 else 2)


def test_the_time_left_forgets_a_slow_first_step(zoo, pairs):
    shown = train(basics(zoo["llama"], pairs), "--max_steps 3", prelude=with_a_first_step_of_an_hour).stdout
    assert re.findall(r"(\S+) left", shown) == ["2:00:00", "0:00:02", "0:00:00"]

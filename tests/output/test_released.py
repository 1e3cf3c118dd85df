"""What users hold. tests/released has the ten trainers of 092bd0b, and what earlier releases stored.

`stored` was written by release 0.1 with the flags of `STORED`, and `092bd0b` by that release. Each run went
to step 4, and keeps its metrics and its checkpoint of step 2. test_earlier_rows.py resumes 161665d's.
"""

import re
import shutil
from pathlib import Path

import pytest
import tiny
from editing import RANKS, RELEASED, documented, edited, without_sharing
from running import ROOT, assert_same_weights, basics, batch, load, metrics, run, train

STORED = (
    "--model_name_or_path model --train_file pairs.jsonl --data_cache_dir cache --learning_rate 1e-2 "
    "--lr_scheduler_type constant --weight_decay 0.1 --per_device_train_batch_size 4 "
    "--save_steps 2 --max_steps 4"
)


@pytest.fixture
def stored():
    shutil.copytree(RELEASED.parent / "stored", ".", dirs_exist_ok=True)


SPLIT = {"train_pp.py": batch(1, 4), "train_deepspeed.py": batch(2), "train_fsdp.py": batch(2)}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "script", "flags"),
    [
        ("adamw", "train_single.py", ""),
        ("adafactor", "train_single.py", "--optim adafactor"),
        ("lora", "train_single.py", "--lora_rank 2"),
        pytest.param("adamw", "train_fsdp.py", "", marks=slow),
        pytest.param("adafactor", "train_tp.py", "--optim adafactor", marks=slow),
        pytest.param("adamw", "train_pp.py", "", marks=slow),
        pytest.param("lora", "train_deepspeed.py", "--lora_rank 2", marks=slow),
        pytest.param("jax", "train_tpu.py", "", marks=[slow, pytest.mark.smoke]),
    ],
)
def test_released_trainers_train_and_old_checkpoints_resume_with_the_same_losses(stored, name, script, flags):
    expected = metrics(name)
    own = STORED, flags, SPLIT.get(script, "")
    settings = {"ranks": RANKS.get(script, 2), "env": {"JAX_NUM_CPU_DEVICES": "1"}}
    train(*own, "--output_dir anew", script=RELEASED / script, **settings)
    assert metrics("anew") == pytest.approx(expected, abs=1e-5)
    Path(name, "config.json").unlink(missing_ok=True)  # so that the export is not whole, and the run goes on
    assert (
        f"resuming from {name}/checkpoint-2"
        in train(*own, "--output_dir", name, script=script, **settings).text
    )
    assert metrics(name) == pytest.approx(expected, abs=1e-5)
    assert_same_weights(load(name), load("anew"))


def test_a_checkpoint_of_a_multimodal_model_s_language_part_resumes_into_the_whole_model(stored):
    expected = metrics("qwen3_5")
    result = train(
        STORED,
        "--model_name_or_path multimodal --tokenizer_name model --optim adafactor --output_dir qwen3_5",
    )
    assert "resuming from qwen3_5/checkpoint-2" in result.text
    assert metrics("qwen3_5") == pytest.approx(expected, abs=1e-5)
    assert type(load("qwen3_5")) is type(load("multimodal"))


@pytest.mark.smoke
def test_its_finished_run_opens(stored):
    own = STORED, "--output_dir adamw"
    train(*own).expect(0, "this run is finished")
    run("diagnose.py", *own).expect(0, "ready to train")
    assert run("generate.py", "--model_name_or_path adamw --prompt the --max_new_tokens 8").expect(0).stdout


@slow
@pytest.mark.parametrize("task", ["dpo", "grpo", "distill", "seq2seq"])
def test_a_copy_of_a_released_task_script_trains_as_today_s_does(zoo, seq2seq_zoo, task):
    rows = [row | {"chosen": row["completion"], "rejected": row["prompt"]} for row in tiny.pair_rows(8)]
    model = seq2seq_zoo("t5") if task == "seq2seq" else zoo["trained"]
    own = {
        "grpo": "--reward_funcs chrf --num_generations 4 --max_completion_length 24",
        "distill": f"--teacher_model_name_or_path {zoo['llama']} --max_completion_length 8",
    }
    flags = own.get(task, ""), "--max_steps 2 --learning_rate 1e-3"
    name, data = f"train_{task}.py", tiny.write_rows(Path("rows.jsonl"), rows)
    today = without_sharing(ROOT / name) if task == "distill" else ROOT / name  # the others shared before
    for output, script in ("copy", RELEASED / name), ("out", today):
        train(basics(model, data, output), *flags, script=script)
    assert metrics("copy", "grad_norm") == metrics("out", "grad_norm")
    assert_same_weights(load("copy"), load("out"), 0)
    train(basics(model, data, "copy"), *flags, script=f"train_{task}.py").expect(0, "this run is finished")


@pytest.mark.parametrize(
    ("name", "script", "flags"),
    [
        ("tuned", "train_single.py", "--train_file set"),
        ("preferred", "train_dpo.py", "--train_file pairs.jsonl --learning_rate 1e-2"),
    ],
)
def test_a_run_of_092bd0b_resumes_with_its_rate_its_rows_and_its_reading(stored, name, script, flags):
    """It trained on a folder's test file, took Japanese for Korean, and learned the history of a pair."""
    shutil.copytree(RELEASED.parent / "092bd0b", ".", dirs_exist_ok=True)
    expected = {key: metrics(name, key) for key in ("loss", "tokens", "learning_rate")}
    flags += " --model_name_or_path model --lora_rank 1 --merge_adapter false --save_steps 2"
    flags += f" --per_device_train_batch_size 3 --num_train_epochs 2 --output_dir {name}"
    for _ in ("from its own record", "from the record that this release has written"):
        result = train(flags, script=script).expect(0, f"resuming from {name}/checkpoint-2")
        assert "other tokens" not in result.text
        for key, values in expected.items():
            assert metrics(name, key) == pytest.approx(values, abs=1e-5)
        shutil.rmtree(f"{name}/checkpoint-4")
        Path(name, "adapter_config.json").unlink()


@slow
@pytest.mark.parametrize("title", re.findall("(?m)^### (.*)", (ROOT / "docs/editing.md").read_text()))
def test_a_documented_edit_trains_a_released_copy_as_it_does_today_s_script(zoo, title):
    rows = [row | {"chosen": row["completion"], "rejected": "no", "weight": 2} for row in tiny.pair_rows(8)]
    data = tiny.write_rows(Path("rows.jsonl"), rows)
    name = "train_single.py"
    for output, source in ("copy", RELEASED / name), ("out", without_sharing(ROOT / name)):
        script = edited(source, documented(title))
        flags = "--max_steps 2 --learning_rate 1e-3 --warmup_steps 0 --keep_column weight"
        train(basics(zoo["gpt_neox"], data, output), flags, script=script)
    assert metrics("copy") == metrics("out") != {}

"""Users' DeepSpeed configs against the command line."""

import json
import math
from pathlib import Path

import pytest
import tiny
from running import FIVE_STEPS, ROOT, basics, batch, make_job, metrics, run, train
from safetensors.torch import load_file

from surefit.base.errors import UserError
from surefit.checks import hardware
from surefit.planning import planner
from surefit.zero import config as zero_config

HUGGING_FACE = """{
  "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16, "min_loss_scale": 1},
  "bf16": {"enabled": "auto"},
  "optimizer": {"type": "AdamW",
                "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"}},
  "scheduler": {"type": "WarmupLR",
                "params": {"warmup_min_lr": "auto", "warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
  "zero_optimization": {
    "stage": 3, "offload_optimizer": {"device": "cpu", "pin_memory": true}, "overlap_comm": true,
    "sub_group_size": 1e9, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto",
    "stage3_param_persistence_threshold": "auto", "stage3_max_live_parameters": 1e9,
    "stage3_gather_16bit_weights_on_model_save": true},
  "gradient_accumulation_steps": "auto", "gradient_clipping": "auto", "steps_per_print": 2000,
  "train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto", "wall_clock_breakdown": false
}"""
MEGATRON = {
    "train_batch_size": 8,
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 0.5,
    "optimizer": {"type": "Adam", "params": {"lr": 0.00015, "betas": [0.9, 0.95], "weight_decay": 0.01}},
    "zero_optimization": {"stage": 2, "cpu_offload": True, "reduce_bucket_size": 5e5},
}


@pytest.fixture
def arguments(zoo, pairs):
    def write(config, *flags):
        Path("ds.json").write_text(config if isinstance(config, str) else json.dumps(config))
        return [*basics(zoo["gpt2"], pairs), "--deepspeed", "ds.json"], *flags

    return write


def job_of(arguments):
    return make_job(*arguments, script="train_deepspeed.py", devices=2)


def test_the_default_is_the_shipped_zero3_and_shipped_configs_leave_the_rest_to_flags():
    assert json.loads((ROOT / "ds_configs/zero3.json").read_text()) == zero_config.DEFAULT
    assert all(
        list(json.loads(path.read_text())) == ["zero_optimization"]
        for path in (ROOT / "ds_configs").iterdir()
    )


def test_fixed_values_that_no_flag_contradicts_are_honoured_and_shown(arguments):
    job = job_of(arguments(MEGATRON, "--weight_decay 0.01"))
    assert not list(hardware.layout(job)) and job.rules.config.offloads("optimizer")
    assert (job.global_batch, job.opts.gradient_accumulation_steps, job.opts.adam_beta2) == (8, 2, 0.95)
    assert job.learning_rate(1) == 0.00015 and "--max_grad_norm 0.5" in job.rules.config.describe()


def test_every_conflict_is_listed_before_the_model_loads(arguments):
    result = run("train_deepspeed.py", *arguments(MEGATRON, batch(1, 3), "--learning_rate 1e-3"))
    result.expect(
        1,
        "error [deepspeed-config]",
        "train_micro_batch_size_per_gpu is 2 but --per_device_train_batch_size is 1",
    )
    assert (
        "train_batch_size is 8" in result.text
        and "lr is 0.00015" in result.text
        and "fast path" not in result.text
    )


@pytest.mark.parametrize(
    ("config", "flags", "severity", "message"),
    [
        ({"zero_optimization": {"stage": 2, "reduce_bucket_size": "5e8"}}, "", "error", 'is the text "5e8"'),
        ({"zero_optimisation": {"stage": 2}}, "", "error", "did you mean zero_optimization"),
        ({"zero_optimization": {"stage": 2, "overlap_com": True}}, "", "error", "overlap_com"),
        ({"fp16": {"enabled": True}}, "--bf16", "error", "fp16 and bf16 are both on"),
        ({"fp16": {"min_loss_scale": 0}}, "--fp16", "error", "min_loss_scale"),
        ({"optimizer": {"type": "Lamb"}}, "", "error", "not AdamW"),
        ({"scheduler": {"type": "WarmupLR"}}, "--lr_scheduler_type cosine", "error", "WarmupLR"),
        ({"gradient_accumulation_steps": 0}, "", "error", "cannot be 0"),
        ({"gradient_accumulation_steps": 10**21}, "", "error", "cannot be 1000"),
        ({"zero_optimization": {"stage": 1}}, "--bf16 " + batch(1, 64), "warning", "each sum is rounded"),
        ({"data_types": {"grad_accum_dtype": "fp32"}}, "--bf16", "error", "use stage 2 or 3"),
        ({}, "--optim adafactor", "error", "flattens"),
        ({"zero_force_ds_cpu_optimizer": True}, "", "warning", "needs no compiler"),
    ],
    ids=range(13),
)
def test_faults(arguments, config, flags, severity, message):
    findings = hardware.layout(job_of(arguments(config, flags)))
    assert any(f.severity == severity and message in f.message + f.fix for f in findings)


def test_an_unreadable_config(arguments):
    with pytest.raises(UserError, match="cannot read ds.json"):
        job_of(arguments('{"zero_optimization": {'))


def test_schedulers_follow_deepspeed_s_formulas(arguments):
    assert job_of(arguments(HUGGING_FACE)).learning_rate(1) == 5e-5, "no warm-up was asked for"
    linear = {
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 2, "warmup_type": "linear"}}
    }
    job = job_of(arguments(linear, "--max_steps 6 --learning_rate 0.008"))
    assert [job.learning_rate(step) for step in range(1, 7)] == pytest.approx(
        [0, 0.004, 0.008, 0.006, 0.004, 0.002]
    )


@pytest.mark.slow
def test_a_hugging_face_config_trains_and_compiles_nothing(arguments, tmp_path):
    env = {"TORCH_EXTENSIONS_DIR": str(tmp_path / "built"), "CXX": "/nonexistent"}
    result = train(
        *arguments(HUGGING_FACE, FIVE_STEPS, "--warmup_steps 3"),
        script="train_deepspeed.py",
        ranks=2,
        env=env,
    )
    assert list(metrics(key="learning_rate").values()) == pytest.approx(
        [0, 1e-3 * math.log(2, 3), 1e-3, 1e-3, 1e-3]
    )
    assert (
        metrics()[5] < metrics()[1]
        and "[deepspeed-config]" not in result.text
        and not (tmp_path / "built").exists()
    )


@pytest.mark.slow
def test_a_megatron_config_trains(arguments):
    train(*arguments(MEGATRON, "--max_steps 2"), script="train_deepspeed.py", ranks=2).expect(
        0, "steps of 8 sequences"
    )
    assert metrics(key="learning_rate")[1] == 0.00015


@pytest.mark.slow
@pytest.mark.parametrize("name", ["zero2", "zero2_offload", "zero3", "zero3_offload"])
def test_the_gradients_of_many_micro_batches_add_up_in_float32(zoo, name):
    """Equal rows have equal gradients. Their float32 sum is exact, and a bfloat16 one is off by percents."""
    data = tiny.write_rows(Path("same.jsonl"), tiny.pair_rows(1) * 64)
    flags = ("--bf16 --max_steps 1 --max_grad_norm 0 --deepspeed", ROOT / f"ds_configs/{name}.json")
    for count in (1, 64):
        train(basics(zoo["gpt2"], data, str(count)), *flags, batch(1, count), script="train_deepspeed.py")
    one, many = (load_file(f"{count}/checkpoint-1/optimizer.safetensors") for count in (1, 64))
    key = "transformer.h.0.mlp.c_fc.weight/exp_avg"  # after one step, a tenth of the gradient
    assert (many[key] - one[key]).norm() < 1e-5 * one[key].norm()


def test_pinned_memory_counts_in_powers_of_two(arguments, monkeypatch):
    just_over = 2 * (2**20 + 1)  # a power of two, for each rank
    monkeypatch.setattr(planner, "trainable_parameters", lambda job: just_over)

    def on_host(pin, accelerator):
        offload = {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": pin}}
        job = job_of(arguments({"zero_optimization": offload}, "--bf16"))
        return job.rules.host_bytes(job, accelerator) / 2**20

    assert [on_host(True, False), on_host(False, True)] == pytest.approx([20, 20], abs=1e-3)
    assert on_host(True, True) == pytest.approx(8 + 2 * 12, abs=1e-3), "all but Adam's moments is pinned"


def pretend_fp16_hardware():
    """torch computes float16 on any CPU, slowly. Only DeepSpeed's question about the hardware is faked."""
    from deepspeed.accelerator import get_accelerator

    get_accelerator().is_fp16_supported = lambda: True


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_fp16_skips_overflows_resumes_its_scale_and_matches_float32(zoo, pairs, arguments, stage):
    config = {
        "zero_optimization": {"stage": stage, "overlap_comm": True},
        "fp16": {"initial_scale_power": 24, "hysteresis": 1},
    }
    # Every step sees the same rows, so a skipped step only delays the run.
    whole = "--learning_rate 1e-3 --lr_scheduler_type constant --max_train_samples 4"
    train(basics(zoo["gpt2"], pairs, "single"), whole, "--max_steps 12")
    for steps in (2, 12):
        flags = arguments(config, whole, batch(2), f"--fp16 --max_steps {steps}")
        train(*flags, script="train_deepspeed.py", ranks=2, prelude=pretend_fp16_hardware)
    scales, norms = metrics(key="loss_scale"), metrics(key="grad_norm")
    assert [scales[step] for step in (1, 2, 3)] == [2**23, 2**22, 2**21]
    applied = [step for step in norms if norms[step] is not None]
    assert len(applied) >= 3
    assert [metrics()[step] for step in applied] == pytest.approx(
        list(metrics("single").values())[: len(applied)], abs=2e-3
    )
    assert norms[applied[0]] == pytest.approx(metrics("single", "grad_norm")[1], rel=0.01)

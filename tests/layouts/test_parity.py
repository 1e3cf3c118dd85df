"""Each layout against a live train_single.py run, in what test_crossings.py has no axis for."""

from functools import partial

import pytest
from running import (
    FIVE_STEPS,
    ROOT,
    assert_same_run,
    basics,
    batch,
    metrics,
    train,
    words,
)

pytestmark = pytest.mark.slow


def samples(result):
    return [line for line in result.stdout.splitlines() if "sample:" in line]


@pytest.fixture(scope="module")
def on_one_device(tmp_path_factory):
    """The run that a layout is held to, as its folder and its output. Each is trained once."""
    runs = {}

    def trained(model, data, *flags):
        if (key := tuple(words(model, data, *flags))) not in runs:
            folder = tmp_path_factory.mktemp("single")
            runs[key] = folder, train(basics(model, data, folder), *flags)
        return runs[key]

    return trained


@pytest.fixture
def compare(on_one_device):
    return partial(_compare, on_one_device)


def _compare(on_one_device, model, data, script, ranks, layout, *shared, adafactor=False):
    flags = FIVE_STEPS, "--validation_file", data, "--per_device_eval_batch_size 3", *shared
    flags += ("--optim adafactor" * adafactor,)
    folder, single = on_one_device(model, data, batch(4), *flags)
    other = train(basics(model, data), *flags, layout, script=script, ranks=ranks)
    assert_same_run("out", folder, adafactor=adafactor)
    assert metrics("out", "router_loss") == pytest.approx(metrics(folder, "router_loss"), abs=1e-7)
    assert samples(other) == samples(single)
    assert other.stdout.count("step 5/5") == 1, "one rank logs"


@pytest.mark.parametrize(
    ("family", "ranks", "layout", "adafactor"),
    [
        pytest.param("gpt_neox", 2, batch(2, 2), False, marks=pytest.mark.smoke),
        ("gptj", 2, batch(4) + " --gradient_checkpointing", True),
        ("llama", 4, batch(4), True),
    ],
)
def test_tensor_parallel(compare, zoo, pairs, family, ranks, layout, adafactor):
    compare(
        zoo[family],
        pairs,
        "train_tp.py",
        ranks,
        layout,
        "--sample_prompt the" * (ranks == 2),
        adafactor=adafactor,
    )


@pytest.mark.parametrize(
    ("family", "ranks", "layout", "adafactor"),
    [
        ("gpt_neox", 2, batch(1, 4), True),
        ("gptj", 3, batch(1, 4), False),
        ("llama", 3, batch(2, 2), True),  # fewer micro-batches than stages
        pytest.param("llama", 2, batch(4), False, marks=pytest.mark.smoke),
        ("gpt_neox", 1, batch(2, 2), False),
    ],
)
def test_pipeline_parallel(compare, zoo, pairs, family, ranks, layout, adafactor):
    compare(zoo[family], pairs, "train_pp.py", ranks, layout, "--sample_prompt the", adafactor=adafactor)


LAYOUTS = {
    "tp": ("train_tp.py", 2, batch(2, 2)),
    "tp × dp": ("train_tp.py", 4, batch(2) + " --tensor_parallel_size 2"),
    "pp": ("train_pp.py", 2, batch(1, 4)),
    "zero": ("train_deepspeed.py", 2, batch(2)),
    "jax": ("train_tpu.py", None, batch(4) + " --tensor_parallel_size 2"),
}


@pytest.mark.parametrize(
    ("kind", "layouts", "flags"),
    [
        ("qwen2", "tp, jax", ""),
        ("qwen3", "tp × dp, pp, jax", ""),
        ("mistral", "pp, jax", ""),
        ("gemma3_text", "tp, pp", "--optim adafactor --sample_prompt the"),
        ("gemma3", "tp, pp, jax, zero", ""),
        ("exaone4", "tp, pp", "--gradient_checkpointing"),
        ("smollm3", "pp", ""),
        ("granite", "tp", ""),
        ("granitemoehybrid", "tp, pp", "--optim adafactor"),
        ("phi3", "tp", ""),
    ],
)
def test_newer_families_with_rows_longer_than_their_windows(zoo, pairs, kind, layouts, flags):
    single = train(basics(zoo[kind], pairs, "single"), FIVE_STEPS, batch(4), flags)
    for name in layouts.split(", "):
        script, ranks, layout = LAYOUTS[name]
        settings = {"script": script, "ranks": ranks, "env": {"JAX_NUM_CPU_DEVICES": "2"}}
        other = train(basics(zoo[kind], pairs, name), FIVE_STEPS, layout, flags, **settings)
        assert_same_run(name, "single", 1e-4 if name == "jax" else 1e-5, "adafactor" in flags)
        assert samples(other) == samples(single) and (name == "jax" or "fast path" in other.stdout)


@pytest.mark.parametrize("config", sorted(path.name for path in (ROOT / "ds_configs").iterdir()))
def test_every_shipped_zero_config(compare, zoo, pairs, config):
    layout = [*batch(1, 2).split(), "--deepspeed", ROOT / "ds_configs" / config]
    compare(zoo["llama"], pairs, "train_deepspeed.py", 2, layout)


def test_zero3_samples_and_has_a_rank_without_data_in_the_last_step(compare, zoo, pairs):
    compare(
        zoo["gptj"], pairs, "train_deepspeed.py", 2, batch(2), "--max_train_samples 17 --sample_prompt the"
    )


@pytest.mark.smoke
def test_lora_under_zero3(compare, zoo, pairs):
    compare(zoo["llama"], pairs, "train_deepspeed.py", 2, batch(2), "--lora_rank 4")


@pytest.mark.parametrize("script", ["train_tp.py", "train_pp.py", "train_deepspeed.py"])
def test_random_weights_are_the_same_in_every_layout(zoo, pairs, script):
    """test_tpu.py has the same for JAX."""
    flags = ("--config_name", zoo["gpt2"], "--train_file", pairs, FIVE_STEPS)
    train(*flags, "--output_dir single", batch(8))
    size = 4 if script == "train_deepspeed.py" else 8
    train(*flags, "--output_dir out", batch(size), script=script, ranks=2)
    assert_same_run("out", "single")


@pytest.mark.parametrize(
    ("family", "devices", "layout", "adafactor"),
    [
        ("gpt_neox", 1, batch(4, 2), False),
        ("gptj", 2, batch(4), True),
        ("llama", 8, batch(2, 2) + " --tensor_parallel_size 4 --gradient_checkpointing", False),
    ],
)
def test_jax_meshes(zoo, pairs, family, devices, layout, adafactor):
    flags = (FIVE_STEPS, "--sample_prompt the --validation_file", pairs, "--optim adafactor" * adafactor)
    single = train(basics(zoo[family], pairs, "single"), *flags, batch(8))
    env = {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_LOG_COMPILES": "1"}
    jax = train(basics(zoo[family], pairs), *flags, layout, script="train_tpu.py", env=env)
    assert_same_run("out", "single", 1e-4, adafactor)
    assert samples(jax) == samples(single)
    assert jax.stderr.count("Compiling jit(update)") == 1

"""A base model that is deleted, replaced or given a new commit while a run is using it."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import mock_hub
import pytest
import tiny
import torch
from interrupting import after_step_1, before
from running import FIVE_STEPS, Started, assert_same_weights, basics, load, make_job, run, train, wait_until
from safetensors.torch import load_file

from surefit import models
from surefit.architectures import merging
from surefit.output.identity import identity

METHODS = {
    "full": "",
    "LoRA": "--lora_rank 2 --torch_dtype bfloat16",
    "QLoRA": "--lora_rank 2 --load_in_4bit",
}
FLAGS = f"{FIVE_STEPS} --save_strategy no"


def delete():
    shutil.rmtree("base")


def replace():
    delete()
    shutil.copytree("newer", "base")


def overwrite():
    shutil.copytree("newer", "base", dirs_exist_ok=True)


@pytest.fixture(scope="module")
def undisturbed(zoo, pairs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    for method, flags in METHODS.items():
        train(
            basics(zoo["qwen3"], pairs, folder / method), FLAGS, flags, "--data_cache_dir", folder / "cache"
        )
    return folder


@pytest.fixture(autouse=True)
def bases(zoo):
    shutil.copytree(zoo["qwen3"], "base")
    tiny.save(Path("newer"), tiny.roughened(tiny.make_model("qwen3")))


def same_adapter(actual, expected):
    actual, expected = (load_file(Path(each, "adapter_model.safetensors")) for each in (actual, expected))
    return actual.keys() == expected.keys() and all(torch.equal(actual[key], expected[key]) for key in actual)


@pytest.mark.parametrize("change", [delete, replace, overwrite])
@pytest.mark.parametrize("method", METHODS)
def test_a_local_base(pairs, undisturbed, method, change):
    result = train(basics("base", pairs), FLAGS, METHODS[method], prelude=partial(after_step_1, change))
    adapter = Path("out/adapter")
    if (method, change) == ("QLoRA", overwrite):
        assert "the adapter is written alone" in result.text and not Path("out/config.json").exists()
        adapter = Path("out")
    else:
        # Without the float32 base, the adapter is merged into the bfloat16 one that it was trained on.
        rounding = 2**-7 if (method, change) == ("LoRA", overwrite) else 0
        assert_same_weights(load("out"), load(undisturbed / method), rounding)
    if method != "full":
        assert same_adapter(adapter, undisturbed / method / "adapter")
        run("generate.py", "--prompt the --model_name_or_path", adapter).expect(1, "--base_model")


def wait_for_a_commit():
    Path("step 1 is done").touch()
    wait_until(Path("committed").exists)


def online_until_a_commit():
    mock_hub.connect()
    after_step_1(wait_for_a_commit)


@pytest.mark.parametrize("method", METHODS)
def test_a_new_commit(pairs, undisturbed, method):
    hub = mock_hub.Hub()
    first = hub.publish("base")
    flags = basics(mock_hub.NAME, pairs), FLAGS, METHODS[method]
    started = Started("train_single.py", *flags, prelude=online_until_a_commit, env=hub.env)
    wait_until(Path("step 1 is done").exists)
    hub.publish("newer")
    # Another process downloads the new commit, which moves the cache's main too.
    other = "--prompt the --max_new_tokens 1 --model_name_or_path", mock_hub.NAME
    run("generate.py", *other, prelude=mock_hub.connect, env=hub.env).expect(0)
    Path("committed").touch()
    started.wait().expect(0)
    hub.close()
    assert_same_weights(load("out"), load(undisturbed / method), 0)
    if method != "full":
        assert json.loads(Path("out/adapter/adapter_config.json").read_text())["revision"] == first


def while_loading():
    before(models, "load_model", replace)


def test_a_base_that_changes_before_step_1_is_refused(pairs):
    run("train_single.py", basics("base", pairs), prelude=while_loading).expect(1, "have changed since")


def while_merging():
    before(merging, "_with_adapter", overwrite)


def test_an_export_that_fails_leaves_a_checkpoint(pairs, undisturbed):
    result = run("train_single.py", basics("base", pairs), FLAGS, METHODS["QLoRA"], prelude=while_merging)
    result.expect(1, "was overwritten during the run", "saved out/checkpoint-5")
    assert same_adapter("out/checkpoint-5", undisturbed / "QLoRA/adapter")
    assert not [name for name in os.listdir("out") if name.endswith(".safetensors")]


def test_a_base_with_one_other_weight_is_another_base(pairs):
    model = tiny.make_model("llama")
    own = basics(tiny.save(Path("base"), model), pairs), "--lora_rank 2"
    train(*own, "--max_steps 1")
    sampled = identity(make_job(*own))["fixed"]["frozen model"]
    model.model.embed_tokens.weight.data[7, 3] += 1
    tiny.save(Path("base"), model)
    assert identity(make_job(*own))["fixed"]["frozen model"] == sampled, "no sample sees it"
    run("train_single.py", *own, "--max_steps 2").expect(1, "the frozen model changed; the model changed\n")

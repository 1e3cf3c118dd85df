"""Models by Hub name, from a mock Hub on loopback."""

import json
import shutil
from functools import partial
from pathlib import Path

import mock_hub
import pytest
import tiny
from mock_hub import NAME
from running import FIVE_STEPS, assert_same_run, basics, run, train

from surefit.checks import model as model_checks


@pytest.fixture
def hub():
    yield (server := mock_hub.Hub())
    server.close()


@pytest.fixture
def online(hub):
    return {"prelude": mock_hub.connect, "env": hub.env}


def generated(name, *flags, **settings):
    return run(
        "generate.py", "--prompt the --max_new_tokens 9 --model_name_or_path", name, *flags, **settings
    )


def test_a_revision_chooses_weights_config_and_tokenizer_and_its_commit_is_recorded(zoo, pairs, hub, online):
    hub.publish(zoo["gptj"])
    other = tiny.save(Path("other"), tiny.make_model("gemma2"), tiny.byte_tokenizer(shuffle=1))
    commit, flags = hub.publish(other, "v2"), (FIVE_STEPS, "--lora_rank 2")
    train(basics(other, pairs, "local"), *flags)
    train(basics(NAME, pairs), *flags, "--model_revision v2", **online)
    assert_same_run("out", "local", loss=0)
    assert [path for path in hub.requests if commit not in path] == [f"/api/models/{NAME}/revision/v2"]
    assert json.loads(Path("out/adapter/adapter_config.json").read_text())["revision"] == commit
    assert json.loads(Path("out/run.json").read_text())["commits"] == {f"{NAME}@v2": commit}
    assert f"at commit `{commit}`" in Path("out/README.md").read_text()

    hub.publish(other, "v3")
    run("train_single.py", basics(NAME, pairs), *flags, "--model_revision v3", **online).expect(
        1, "model changed"
    )
    assert (
        generated(NAME, "--model_revision v2", **online).expect(0).stdout
        == generated(other).stdout
        != generated(NAME, **online).expect(0).stdout
    )


def test_a_resumed_run_and_its_adapter_keep_their_commit(zoo, pairs, hub, online):
    hub.publish(zoo["llama"])
    flags = FIVE_STEPS, "--lora_rank 2 --lr_scheduler_type constant"
    train(basics(zoo["llama"], pairs, "local"), *flags)
    train(basics(NAME, pairs), *flags, "--max_steps 2", **online)
    hub.publish(tiny.save(Path("newer"), tiny.roughened(tiny.make_model("llama"))))
    train(basics(NAME, pairs), *flags, **online)
    assert_same_run("out", "local", loss=0)
    assert generated("out/adapter", **online).expect(0).stdout == generated("local").stdout


def test_a_revision_that_does_not_exist(zoo, pairs, hub, online):
    hub.publish(zoo["gpt2"])
    run("train_single.py", basics(NAME, pairs), "--model_revision v9", **online).expect(
        1, "revision v9", "no such revision"
    )
    run("train_single.py", basics(zoo["gpt2"], pairs), "--model_revision v9").expect(2, "is a folder")


@pytest.mark.parametrize("outage", ["no network", 503])
def test_a_cached_model_loads_after_one_failed_request(pairs, hub, online, outage):
    tiny.make_model("qwen3").save_pretrained("sharded", max_shard_size="30KB")
    tiny.byte_tokenizer().save_pretrained("sharded")
    hub.publish("sharded")
    train(basics(NAME, pairs, "first"), FIVE_STEPS, **online)
    hub.requests.clear()
    if outage == 503:
        hub.faults["."] = (503, "")
    else:
        hub.close()
    assert "warning" not in train(basics(NAME, pairs), FIVE_STEPS, **online).text
    assert_same_run("out", "first", loss=0)
    assert generated(NAME, **online).expect(0).stdout == generated("sharded").stdout
    assert len(hub.requests) == 2 * (outage == 503)


@pytest.mark.parametrize(
    ("path", "fault", "parts"),
    [
        (".", (503, ""), ["neither a folder nor downloaded", "error 503", "again later"]),
        ("tokenizer_config", (503, ""), ["cannot download tokenizer_config.json", "error 503"]),
        ("safetensors", (503, ""), ["[missing-weights]: cannot download model.safetensors", "error 503"]),
        ("safetensors", "cut", ["cannot download model.safetensors", "the transfer from the Hub failed"]),
        ("resolve", (403, ""), ["refuses access (403)", "give your token the right to read"]),
        ("resolve", (403, "GatedRepo"), ["it is gated", "accept its terms at", "hf auth login"]),
        (".", (401, "RepoNotFound"), ["if the model is private", "hf auth login"]),
    ],
)
def test_a_failure_names_its_cause_and_the_same_command_works_afterwards(
    zoo, pairs, hub, online, path, fault, parts
):
    hub.publish(zoo["gpt2"])
    hub.faults[path] = fault
    run("train_single.py", basics(NAME, pairs), **online).expect(1, *parts)
    hub.faults.clear()
    train(basics(NAME, pairs), "--max_steps 1", **online)


def test_weights_that_an_outage_keeps_away_are_not_called_absent(zoo, hub, online):
    hub.publish(zoo["gpt2"])
    hub.faults["safetensors"] = (503, "")
    generated(NAME, **online).expect(1, "error 503")
    hub.faults["."] = (503, "")
    generated(NAME, **online).expect(1, f"the weights of {NAME} are not downloaded", "error 503")


OWN_CODE = {
    "configuration_own.py": "from transformers import LlamaConfig\n"
    "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n",
    "modeling_own.py": "from transformers import LlamaForCausalLM\nfrom .configuration_own import OwnConfig\n"
    "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n",
}


def with_private_modules():
    import transformers.dynamic_module_utils as modules

    mock_hub.connect()
    modules.HF_MODULES_CACHE = str(Path("modules").absolute())


def test_a_model_s_own_code_comes_from_the_same_commit(zoo, pairs, hub):
    folder = shutil.copytree(zoo["llama"], Path("own"))
    for name, code in OWN_CODE.items():
        (folder / name).write_text(code)
    classes = {"AutoConfig": "configuration_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    commit, settings = hub.publish(folder), {"prelude": with_private_modules, "env": hub.env}
    train(basics(NAME, pairs), "--max_steps 1 --trust_remote_code", **settings)
    assert len([path for path in hub.requests if commit not in path]) == 1
    generated("out", "--trust_remote_code", **settings).expect(0)


@pytest.mark.slow
def test_each_machine_needs_the_same_commit_and_its_weights(zoo, pairs, hub):
    hub.publish(zoo["gpt2"])
    for cache in ("hub0", "hub1"):
        generated(NAME, prelude=partial(mock_hub.connect, cache), env=hub.env).expect(0)
    next(Path("hub1").rglob("model.safetensors")).unlink()
    hub.faults["."] = (503, "")
    settings = {"ranks": 2, "prelude": partial(mock_hub.connect, "hub{RANK}"), "env": hub.env}
    result = run("train_tp.py", basics(NAME, pairs), **settings)
    assert "fast path" not in result.expect(1, "error [missing-weights]: on ").stdout

    hub.faults.clear()
    hub.publish(zoo["gpt2"])
    generated(NAME, prelude=partial(mock_hub.connect, "hub0"), env=hub.env).expect(0)
    hub.faults["."] = (503, "")
    run("train_tp.py", basics(NAME, pairs), **settings).expect(1, "different commits")


def too_large_to_probe():
    mock_hub.connect()
    model_checks.can_probe = lambda job: False


def test_a_large_model_s_files_are_checked_once_they_are_downloaded(zoo, pairs, hub):
    hub.publish(tiny.save(Path("remote"), tiny.make_model("gpt2", num_hidden_layers=1)))
    flags = basics(NAME, pairs), "--config_name", zoo["gpt2"]
    result = run("train_single.py", *flags, prelude=too_large_to_probe, env=hub.env)
    result.expect(1, "skipped [missing-weights", "error [missing-weights]: 36 weights")

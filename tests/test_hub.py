"""Models by Hub name, from a download cache that the tests fill."""

import json
import os
import shutil
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import huggingface_hub
import pytest
import tiny
from running import FIVE_STEPS, ROOT, assert_same_run, basics, command, run, train

NAME = "someone/model"


def publish(cache, revision, folder):
    repository, commit = Path(cache, "models--someone--model"), revision.encode().hex().ljust(40, "0")
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs" / revision).write_text(commit)
    return shutil.copytree(folder, repository / "snapshots" / commit)


def use_cache(name="hub"):
    huggingface_hub.constants.HF_HUB_CACHE = os.path.abspath(name.format(**os.environ))


@pytest.mark.parametrize(("kind", "flags"), [("gpt2", ""), ("gemma2", "--lora_rank 2")])
def test_a_revision_chooses_weights_config_and_tokenizer(zoo, pairs, kind, flags):
    publish("hub", "main", zoo["gptj"])
    other = tiny.save(Path("other"), tiny.make_model(kind), tiny.byte_tokenizer(shuffle=1))
    publish("hub", "v2", other)
    train(basics(other, pairs, "local"), FIVE_STEPS, flags)
    train(basics(NAME, pairs), FIVE_STEPS, flags, "--model_revision v2", prelude=use_cache)
    assert_same_run("out", "local", loss=0)
    if flags:
        assert json.loads(Path("out/adapter/adapter_config.json").read_text())["revision"] == "v2"

    publish("hub", "v3", other)
    refused = run(
        "train_single.py", basics(NAME, pairs), FIVE_STEPS, flags, "--model_revision v3", prelude=use_cache
    )
    refused.expect(1, "model changed")
    generate = partial(
        run, "generate.py", "--prompt the --max_new_tokens 9 --model_name_or_path", prelude=use_cache
    )
    assert (
        generate(NAME, "--model_revision v2").expect(0).stdout
        == generate(other).stdout
        != generate(NAME).stdout
    )


def test_a_revision_that_does_not_exist(zoo, pairs):
    publish("hub", "main", zoo["gpt2"])
    run("train_single.py", basics(NAME, pairs), "--model_revision v9", prelude=use_cache).expect(
        1, "revision v9"
    )
    run("train_single.py", basics(zoo["gpt2"], pairs), "--model_revision v9").expect(2, "is a folder")


def a_cache_for_each_machine():
    use_cache("hub{RANK}")


@pytest.mark.slow
def test_every_machine_fetches_the_weights_before_any_loads_them(zoo, pairs):
    publish("hub0", "main", zoo["gpt2"])
    (publish("hub1", "main", zoo["gpt2"]) / "model.safetensors").unlink()
    result = run("train_tp.py", basics(NAME, pairs), ranks=2, prelude=a_cache_for_each_machine)
    assert "fast path" not in result.expect(1, "error [missing-weights]: on ").stdout


class Gate(BaseHTTPRequestHandler):
    """A Hub on which "gated" is, and everything else is private."""

    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "advice"), [("gated", "accept its terms at"), ("secret", "if the model is private")]
)
def test_a_gated_or_private_model(pairs, name, advice):
    with ThreadingHTTPServer(("127.0.0.1", 0), Gate) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "HF_HUB_OFFLINE": "0",
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": "hf",
        }
        result = command("python", ROOT / "train_single.py", basics(f"someone/{name}", pairs), env=env)
        server.shutdown()
    result.expect(1, advice, "hf auth login")

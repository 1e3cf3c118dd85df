"""The JAX decoder against transformers, and train_tpu.py beyond what the parity tests cover."""

import json
import signal
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
import tiny
import torch
from interrupting import signal_in_step
from jax.sharding import Mesh
from running import FIVE_STEPS, basics, batch, make_job, metrics, run, train

from surefit.architectures import pretrained, weights
from surefit.output.outcome import InitialLoss
from surefit.tpu import attention, sharding
from surefit.tpu.decoder import Decoder

pytestmark = pytest.mark.slow


def arrays(model):
    return {name: parameter.detach().numpy() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in tiny.FAMILIES),
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "hidden_act": "relu"}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
        (
            "qwen2",
            {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
        ),
        ("gemma3_text", {"final_logit_softcapping": 0.5}),
    ],
)
def test_logits_equal_transformers_for_each_document_of_a_row(family, changes):
    model = tiny.make_model(family, **changes).eval()
    documents = torch.randint(1, tiny.VOCABULARY, (50,)).split([30, 20])
    expected = torch.cat([model(ids[None]).logits for ids in documents], 1).detach().numpy()
    decoder = Decoder(model.config, jax.device_put(arrays(model)))
    ids, positions = torch.cat(documents)[None].numpy(), np.r_[0:30, 0:20][None]
    logits = jax.jit(lambda: decoder.logits(decoder(ids, positions)))()
    np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("kogpt-j-base", 163.7),
        ("kogpt-j-base-24L", 248.7),
        ("kogpt-j-350m", 356.7),
        ("ajoublue-gpt2-base", 125.2),
        ("ajoublue-gpt2-base-24L", 210.2),
        ("ajoublue-gpt2-medium", 355.8),
    ],
)
def test_named_shapes(name, millions):
    assert (
        round(weights.empty_model(pretrained.load_config(name, False)).num_parameters() / 1e6, 1) == millions
    )


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "rope_type dynamic",
        ),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gptj", {"activation_function": "mish"}, "mish"),
        ("mixtral", {}, "mixtral"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(pairs, family, changes, named):
    job = make_job(
        basics(tiny.save(Path("model"), tiny.make_model(family, **changes)), pairs), script="train_tpu.py"
    )
    assert any(finding.severity == "error" and named in finding.message for finding in job.rules.check(job))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_every_matrix_and_its_moments_are_split_eight_ways(zoo, pairs, family):
    job = make_job(basics(zoo[family], pairs), "--tensor_parallel_size 4", script="train_tpu.py", devices=8)
    mesh = sharding.make_mesh(job)
    placed = sharding.load_weights(job, mesh)
    layout = sharding.like_weights({"mu": placed}, placed, mesh)["mu"]
    for name, weight in placed.items():
        assert np.prod(layout[name].shard_shape(weight.shape)) == weight.size / (
            8 if weight.ndim > 1 else 1
        ), name


def test_a_device_works_on_its_own_rows_only(zoo, pairs):
    def scratch_bytes(devices):
        job = make_job(basics(zoo["gptj"], pairs), script="train_tpu.py", devices=devices)
        mesh = Mesh(np.array(jax.devices()[:devices]).reshape(-1, 1), ("data", "model"))
        rows, _ = sharding.feed_with_columns(mesh, (1, 4, 128), partial(job.micro_batches, 1), ())

        def loss(weights, rows):
            return Decoder(job.config, weights, mesh=mesh).summed_loss(*(array[0] for array in rows))

        lowered = jax.jit(jax.grad(loss)).lower(sharding.load_weights(job, mesh), rows)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(8) < 1.2 * scratch_bytes(1)


@pytest.mark.parametrize("window", [None, 7])
def test_splash_attention_equals_xla_attention_with_its_gradients(window):
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "model"))
    q, k, v = (
        np.random.RandomState(i).randn(2, heads, 128, 64).astype("f") / 3 for i, heads in enumerate((4, 2, 2))
    )
    documents = np.stack([np.arange(128) // 50, np.arange(128) // 99]).astype("i")

    def results(kernel):
        return jax.jit(
            jax.value_and_grad(lambda *x: (kernel(*x, documents, lambda y: y, window) ** 2).sum(), (0, 1, 2))
        )(q, k, v)

    splash, xla = map(results, (attention.splash_attention(mesh, interpret=True), attention.xla_attention))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5), splash, xla)


def test_when_splash_is_chosen():
    assert not any(attention.why_not_splash(kind, 1024, 64, 0) for kind in ("TPU v4", "TPU v5 lite", "TPU7x"))
    refused = [
        ("TPU v3", 1024, 64, 0),
        ("cpu", 1024, 64, 0),
        ("TPU v4", 1000, 64, 0),
        ("TPU v4", 1024, 64, 0.1),
    ]
    assert all(attention.why_not_splash(*case) for case in refused)


def lower_for_tpu(splash):
    """Export the script's own step for the TPU platform, in place of running it."""
    jit = jax.jit
    if splash:
        attention.why_not_splash = lambda *_: None
        InitialLoss.take = lambda *_: None  # it would run that kernel, which only a TPU can

    def exporting(function, **settings):
        def step(*arguments):
            Path("step.mlir").write_text(
                jax.export.export(jit(function, **settings), platforms=["tpu"])(*arguments).mlir_module()
            )
            raise SystemExit(0)

        return step if getattr(function, "__name__", "") == "update" else jit(function, **settings)

    jax.jit = lambda function=None, **settings: (
        exporting(function, **settings) if function else partial(exporting, **settings)
    )


@pytest.mark.parametrize("splash", [False, True])
def test_the_step_lowers_for_the_tpu_platform(zoo, splash):
    tiny.make_model("llama", head_dim=64, num_hidden_layers=1).config.save_pretrained("config")
    Path("book.txt").write_text(" ".join(tiny.sentences(200)), "utf-8")
    flags = (
        "--config_name config --train_file book.txt --bf16 --gradient_checkpointing --tensor_parallel_size 2"
    )
    train(
        flags, "--tokenizer_name", zoo["llama"], script="train_tpu.py", prelude=partial(lower_for_tpu, splash)
    )
    module = Path("step.mlir").read_text()
    assert "bf16" in module and ("tpu_custom_call" in module) == splash


def test_bfloat16_and_dropout(zoo, pairs):
    train(basics(zoo["gpt2"], pairs, "single"), FIVE_STEPS)
    for output, flag in (("low", "--bf16"), ("dropped", "--dropout 0.5 --max_steps 1")):
        train(
            basics(zoo["gpt2"], pairs, output),
            FIVE_STEPS,
            flag,
            script="train_tpu.py",
            env={"JAX_NUM_CPU_DEVICES": "1"},
        )
    assert 1e-6 < max(abs(metrics("low")[step] - loss) for step, loss in metrics("single").items()) < 5e-3
    assert abs(metrics("dropped")[1] - metrics("single")[1]) > 1e-4


def test_from_scratch_stopped_resumed_on_another_mesh_and_served(zoo):
    data = tiny.write_rows(Path("text.jsonl"), [{"text": text} for text in tiny.sentences(400)])
    tiny.make_model("gptj", num_hidden_layers=1).config.save_pretrained("config")
    flags = ("--config_name config --tokenizer_name", zoo["gptj"], "--train_file", data)
    flags += ("--block_size 32 --max_steps 60 --learning_rate 1e-2",)
    train(*flags, "--output_dir single", batch(8))
    flags += ("--output_dir out",)
    run("train_tpu.py", *flags, batch(1), prelude=partial(signal_in_step, 3, signal.SIGTERM)).expect(143)
    train(
        *flags, batch(8), "--tensor_parallel_size 2", script="train_tpu.py", env={"JAX_NUM_CPU_DEVICES": "2"}
    )
    assert [metrics()[step] for step in range(1, 7)] == pytest.approx(
        [metrics("single")[step] for step in range(1, 7)], abs=1e-4
    )
    assert metrics()[60] < metrics()[1] / 2
    run(
        "generate.py", "--model_name_or_path out --prompt the --output_file o.jsonl --max_new_tokens 30"
    ).expect(0)
    assert json.loads(Path("o.jsonl").read_text("utf-8"))["output"].split()[0] in " ".join(tiny.sentences(50))

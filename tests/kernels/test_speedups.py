"""What the fast path does more cheaply than a model's own modules, and what it then keeps or sends."""

import re
from collections import Counter
from pathlib import Path

import editing
import pytest
import tiny
import torch
from running import (
    FIVE_STEPS,
    FLOAT32,
    ROOT,
    assert_same_outcome,
    assert_same_run,
    basics,
    batch,
    make_job,
    metrics,
    outcome_of,
    run,
    train,
)
from shapes import SHAPES, job_of
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama import modeling_llama

from surefit import fast_path, forward, models, speedups, tensor_parallel
from surefit.kernels import matmul, recomputing
from surefit.planning import cards, planner, speed

CPU = torch.device("cpu")


def test_a_wrong_copy_to_the_host_falls_back(monkeypatch, capsys):
    monkeypatch.setattr(recomputing, "to_host", torch.zeros_like)
    recomputing.offload_inputs(model := tiny.make_model("llama"), CPU)
    assert "keeping them on the device" in " ".join(capsys.readouterr().out.split())
    assert "forward" not in vars(model)


def multiplications(zoo, pairs, flags):
    job = make_job(basics(zoo["llama"], pairs), "--lora_rank 1", flags)
    model = models.load_model(job, CPU)
    speedups.recompute_gates(model)
    speedups.reorder_adapters(model)
    with FlopCounterMode(display=False) as counter:
        forward.summed_loss(model, first := forward.to_device(next(job.micro_batches(1)), CPU)).backward()
    return counter.get_flop_counts()["Global"][torch.ops.aten.mm] / 2, model.model.layers, first


def test_an_adapter_multiplies_nothing_that_no_gradient_needs(zoo, pairs):
    plain, layers, first = multiplications(zoo, pairs, "")
    tokens = first.input_ids.numel()
    weights = Counter({name: p.numel() for name, p in layers.named_parameters() if p.ndim == 2})
    needed = sum(size for name, size in weights.items() if "down_proj.base_layer" not in name)
    again = multiplications(zoo, pairs, "--gradient_checkpointing")[0] - plain
    assert again == pytest.approx(tokens * needed, rel=0.02)


@pytest.mark.parametrize(("kind", "is_fused"), [("qwen3", True), ("gemma3_text", False), ("olmo2", False)])
@pytest.mark.parametrize("types", ["float32 float32", "bfloat16 float32", "bfloat16 bfloat16"])
def test_a_fused_norm_gives_the_numbers_and_the_type_of_its_own_forward(kind, is_fused, types):
    of_input, of_weight = (getattr(torch, name) for name in types.split())
    norm = fast_path.prepared(tiny.make_model(kind)).to(of_weight).model.norm
    torch.nn.init.normal_(norm.weight)
    x = (1e-3 * torch.randn(3, len(norm.weight))).to(of_input)  # so small that the epsilon counts
    with torch.autocast("cpu"):
        actual, expected = norm(x), type(norm).forward(norm, x)
    assert ("forward" in vars(norm)) == is_fused and actual.dtype == expected.dtype
    assert torch.allclose(actual, expected, rtol=2 * torch.finfo(of_input).eps, atol=0)


def small_chunks():
    recomputing.MLP_CHUNK = 50


@pytest.mark.parametrize("flags", ["", "--lora_rank 4"])
def test_long_rows_train_the_same_in_chunks(zoo, pairs, flags):
    train(basics(zoo["llama"], pairs, "plain"), FIVE_STEPS, flags)
    train(basics(zoo["llama"], pairs), FIVE_STEPS, flags, "--activation_offloading", prelude=small_chunks)
    assert_same_run("out", "plain")


def test_qlora_of_8b_takes_a_row_of_64k_tokens_on_24_gb(tmp_path):
    flags = "--lora_rank=16 --load_in_4bit --bf16 --torch_dtype=bfloat16 --activation_offloading"
    flags += f" --model_name_or_path=. --block_size={2**16} --per_device_train_batch_size=1"
    job = job_of(["train_single.py", *flags.split()], SHAPES["llama-8b"], tmp_path, 1, whole_blocks=True)
    assert planner.estimate(job, True).peak < 22 * 2**30
    assert job.rules.host_bytes(job, True) == 33 * 2**16 * 4096 * 2


def test_a_compiled_adapter_keeps_the_input_of_its_down_projection(tmp_path):
    flags = [
        "--model_name_or_path=.",
        "--lora_rank=16",
        "--bf16",
        "--torch_dtype=bfloat16",
        "--block_size=512",
    ]
    plain, compiled = (
        planner.estimate(
            job_of(["train_single.py", *flags, *own], SHAPES["llama-8b"], tmp_path, 1, True), True
        )
        for own in ([], ["--torch_compile"])
    )
    assert compiled.peak - plain.peak == pytest.approx(8 * 512 * 32 * 14336 * 2, rel=0.05)


@pytest.mark.parametrize("flags", ["", "--lora_rank 1"])
def test_the_hours_rest_on_the_products_that_torch_counts(monkeypatch, pairs, flags):
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: False)
    wide = tiny.make_model("llama", hidden_size=256, head_dim=32, intermediate_size=1024, num_hidden_layers=8)
    job = make_job(basics(tiny.save(Path("model"), wide), pairs), batch(19), "--num_train_epochs 1", flags)
    model = models.load_model(job, CPU)
    with FlopCounterMode(display=False) as counter:
        forward.summed_loss(model, forward.to_device(next(job.micro_batches(1)), CPU)).backward()
    products = sum(counter.get_flop_counts()["Global"].values())
    # A card that does 1 GFLOP/s, and moves bytes in no time.
    card = cards.named("h100")._replace(float32_teraflops=1e-3, bandwidth=1e12)
    assert speed.hours(job, card) * 3600 == pytest.approx(products / 1e9 / cards.MATMUL_SHARE, rel=0.15)


def count_all_reduces():
    summed = tensor_parallel._summed

    def counting(tensor, group):
        if group.rank() == 0:
            print(f"sent {tensor.shape[-1] * tensor.element_size()} bytes a token", flush=True)
        return summed(tensor, group)

    tensor_parallel._summed = counting


@pytest.mark.slow
def test_a_tensor_parallel_layer_sends_eight_bytes_per_token_and_unit(zoo, pairs):
    def sent(steps):
        flags = basics(zoo["llama"], pairs, f"out{steps}"), f"--bf16 --max_steps {steps}", batch(4)
        shown = train(*flags, script="train_tp.py", ranks=2, prelude=count_all_reduces).stdout
        return sum(map(int, re.findall(r"sent (\d+) bytes", shown)))

    config = make_job(basics(zoo["llama"], pairs)).config
    assert sent(2) - sent(1) == 8 * config.hidden_size * config.num_hidden_layers


PATCHES = """from transformers.models.llama import modeling_llama as llama
attend, normalize = llama.LlamaAttention.forward, llama.LlamaRMSNorm.forward
llama.LlamaMLP.forward = lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x)) + self.up_proj(x))
llama.LlamaRMSNorm.forward = lambda self, x: 0.9 * normalize(self, x)
llama.LlamaAttention.forward = lambda self, **inputs: (2 * attend(self, **inputs)[0], None)
first = model.model.layers[0].mlp
first.forward = lambda x: first.down_proj(first.up_proj(x))"""


@pytest.mark.parametrize("before", ["    # Loading has changed", "    # Optimizer"])
def test_a_patch_of_attention_an_mlp_or_a_norm_runs(monkeypatch, zoo, pairs, before):
    script = editing.edited(ROOT / "train_single.py", {before: editing.indented(PATCHES) + before})
    train(editing.flags("train_single.py", zoo["llama"], pairs), script=script)
    unpatched, _ = editing.plain(zoo["llama"], pairs)
    for kind in (modeling_llama.LlamaMLP, modeling_llama.LlamaRMSNorm, modeling_llama.LlamaAttention):
        monkeypatch.setattr(kind, "forward", kind.forward)  # so that it is put back
    expected, _ = editing.plain(zoo["llama"], pairs, model=PATCHES)
    assert_same_outcome(outcome_of("out"), expected, FLOAT32)
    assert metrics() != pytest.approx(unpatched.losses, abs=1e-3)


def test_loading_alone_replaces_no_layer_s_forward(zoo, pairs):
    model = models.load_model(make_job(basics(zoo["llama"], pairs), "--bf16"), CPU)
    assert not [layer for layer in model.modules() if "forward" in vars(layer) or layer._forward_pre_hooks]


def test_a_patch_that_lets_documents_see_each_other_is_refused(zoo, pairs):
    patch = """attend = type(model.model.layers[0].self_attn).forward
type(model.model.layers[0].self_attn).forward = lambda self, hidden_states, position_embeddings, **_: attend(
    self, hidden_states, position_embeddings, None
)"""
    result = run(editing.edited(ROOT / "train_single.py", model=patch), basics(zoo["llama"], pairs))
    result.expect(1, "[architecture]", "depends on the document before it")

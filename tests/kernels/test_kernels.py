"""The fast path's parts against their plain forms."""

import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from running import (
    FIVE_STEPS,
    assert_close_in_sixteen_bits,
    assert_same_run,
    basics,
    make_job,
    metrics,
    train,
)
from simulated_cuda.operators import flash_mask
from torch._subclasses import FakeTensorMode

import train_single
from surefit import fast_path, forward, models
from surefit.architectures import compat
from surefit.data.batches import MicroBatch
from surefit.kernels import attention, loss, matmul
from surefit.options import Options
from surefit.run import Run

CPU = torch.device("cpu")


@pytest.mark.parametrize("finish", [loss.BARE, loss.LogitTransform(0.25, 0.5)])
@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("tokens", [0, 1, 23])
def test_the_chunked_loss_and_its_gradients(monkeypatch, tokens, onednn, finish):
    monkeypatch.setattr(loss, "CHUNK", 8)
    monkeypatch.setattr(loss, "TILE", 16)
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: onednn and torch.backends.mkldnn.is_available())
    head, hidden, targets = (
        torch.nn.Linear(12, 51),
        torch.randn(tokens, 12, requires_grad=True),
        torch.randint(51, (tokens,)),
    )
    expected, summed, by_token = (
        (each, torch.autograd.grad(0.3 * each, [hidden, *head.parameters()]))
        for each in (
            F.cross_entropy(finish(head(hidden)), targets, reduction="sum"),
            loss.head_loss(hidden, head, targets, finish),
            loss.head_losses([hidden], [head], targets, loss.cross_entropy, [finish]).sum(),
        )
    )
    torch.testing.assert_close([summed, by_token], [expected, expected])


def test_the_loss_in_bfloat16_keeps_the_gradient_of_a_token_that_is_nearly_certain():
    torch.manual_seed(0)
    head, targets = torch.nn.Linear(64, 4000, bias=False), torch.arange(200)
    hidden = (45 * head.weight[targets]).detach().requires_grad_()
    exact = F.cross_entropy(head(hidden), targets, reduction="sum")
    with torch.autocast("cpu"):
        rounded = loss.head_loss(hidden, head, targets)
    assert exact / 200 < 0.05 and rounded.item() == pytest.approx(exact.item(), rel=0.02)
    (ours,), (right,) = (torch.autograd.grad(each, hidden) for each in (rounded, exact))
    assert (ours - right).norm() < 0.05 * right.norm()


def test_token_losses_keep_no_logits(monkeypatch):
    monkeypatch.setattr(loss, "CHUNK", 8)
    head, hidden, made = torch.nn.Linear(4, 999), torch.randn(40, 4, requires_grad=True), []

    def formula(logits, targets):
        assert not any(reference() is not None for reference in made)
        made.append(weakref.ref(logits.untyped_storage()))
        return logits.logsumexp(-1)

    loss.head_losses([hidden], [head], torch.zeros(40), formula).sum().backward()
    assert len(made) == 10, "five chunks, and each again for its gradient"


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_a_large_offset_that_logits_share_survives_bfloat16(zoo, pairs, weights):
    job = make_job(basics(zoo["gpt_neox"], pairs), "--bf16")
    model = models.load_model(job, CPU).eval().requires_grad_(False)
    norm = model.base_model.final_layer_norm
    norm.weight[0], norm.bias[0], model.lm_head.weight[:, 0] = 0, 32, 32  # adds 1,024, as in pythia-70m
    model.lm_head.weight[7, 1], norm.bias[1] = 0.25, 8  # and makes one token the likeliest
    batch = forward.to_device(next(job.micro_batches(1)), CPU)
    exact = forward.summed_loss(model, batch).item()
    with models.autocast(job, CPU):
        assert forward.summed_loss(model.to(weights), batch).item() == pytest.approx(exact, rel=2e-3)
        assert forward.token_losses(model, batch).sum().item() == pytest.approx(exact, rel=2e-3)
        assert forward.token_losses(model, batch, lambda logits, _: logits.mean(-1)).min() > 1000
        assert forward.next_logits(model, forward.to_device(MicroBatch.of_prompt([3, 4]), CPU)).argmax() == 7


def test_a_large_offset_that_keys_share_costs_no_digits():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 40, 16)
    q[..., 0], k[..., 0] = 1000, 600  # as in pythia-70m's last layers
    documents = attention.Documents([40], attention.offsets_of([40]))
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    ours = attention.per_document(None, q, k, v, None, documents=documents)[0].transpose(1, 2)
    stock = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert (ours - exact).abs().max() < 1e-5 < 1e-3 < (stock - exact).abs().max()


def stand_in_kernel(q, k, v, offsets, key_offsets, longest, longest_keys, *, scale, window_size, enable_gqa):
    """varlen_attn has no CPU kernel. This one keeps its signature and its [tokens, heads, size] layout."""
    assert window_size[1] == 0 and offsets.dtype == key_offsets.dtype == torch.int32
    assert (longest, longest_keys) == (offsets.diff().max(), key_offsets.diff().max())
    mask = flash_mask(offsets, key_offsets, window_size[0])
    heads = (x.transpose(0, 1) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=enable_gqa).transpose(0, 1)


def kernel_without_grouped_heads(q, k, v, *offsets, scale, window_size):
    return stand_in_kernel(q, k, v, *offsets, scale=scale, window_size=window_size, enable_gqa=False)


def leaking_kernel(q, k, v, offsets, key_offsets, *_, **settings):
    ends = offsets[[0, -1]], key_offsets[[0, -1]]
    return kernel_without_grouped_heads(q, k, v, *ends, len(q), len(k), **settings)


def kernel_that_aligns_queries_at_the_start(q, k, v, offsets, key_offsets, longest, _, **settings):
    firsts = torch.cat(
        [start + torch.arange(n) for start, n in zip(key_offsets, offsets.diff(), strict=False)]
    )
    return kernel_without_grouped_heads(
        q, k[firsts], v[firsts], offsets, offsets, longest, longest, **settings
    )


def kernel_with_a_wider_window(*arguments, scale, window_size):
    wider = (window_size[0] + (window_size[0] >= 0), 0)
    return kernel_without_grouped_heads(*arguments, scale=scale, window_size=wider)


@pytest.mark.parametrize(
    ("kernel", "chosen", "message"),
    [
        (stand_in_kernel, attention.VARLEN, ""),
        (kernel_without_grouped_heads, attention.VARLEN, ""),
        (lambda q, k, v: q, attention.LOOP, "does not run here"),
        (leaking_kernel, attention.LOOP, "differs"),
        (kernel_that_aligns_queries_at_the_start, attention.LOOP, "differs"),
        (kernel_with_a_wider_window, attention.LOOP, "differs"),
        (attention.varlen_attn, attention.LOOP, "does not run here"),
    ],
)
def test_the_gpu_kernel_is_checked_and_falls_back(monkeypatch, capsys, kernel, chosen, message):
    monkeypatch.setattr(attention, "varlen_attn", kernel)
    assert (
        attention.checked_kernel(tiny.make_model("mistral").config, CPU, torch.bfloat16, [9, 1, 30]) == chosen
    )
    shown = capsys.readouterr().out
    assert message in shown and bool(shown) == bool(message)


def test_the_gpu_kernel_accepts_our_arguments_in_this_torch():
    with FakeTensorMode():
        q, k, v = (torch.empty(1, heads, 9, 8, dtype=torch.bfloat16) for heads in (4, 2, 2))
        documents = attention.Documents([4, 5], attention.offsets_of([4, 5]))
        output, _ = attention.variable_length(None, q, k, v, None, documents=documents, sliding_window=3)
        assert output.shape == (1, 9, 4, 8)


@pytest.mark.parametrize("obeys", [True, False])
def test_fused_adamw_is_used_in_fp16_only_if_it_skips_an_overflowed_step(monkeypatch, obeys):
    fused = torch._fused_adamw_
    if not obeys:  # as on MPS before torch 2.13
        monkeypatch.setattr(torch, "_fused_adamw_", lambda *x, found_inf, **rest: fused(*x, **rest))
    monkeypatch.setattr(compat, "fused_adamw_skips_overflows", compat.fused_adamw_skips_overflows.__wrapped__)
    model, scaler = torch.nn.Linear(2, 2), torch.amp.GradScaler("cpu")
    optimizer = train_single.make_optimizer(
        model, Options(fp16=True, learning_rate=1e-3), next(model.parameters()).device
    )
    scaler.scale(model.weight.sum() * torch.inf).backward()
    scaler.step(optimizer)
    assert optimizer.defaults["fused"] == obeys and model.weight.isfinite().all()


def count_graphs():
    original = Run.log

    def log(*arguments, **named):
        with open("graphs", "a") as file:
            print(torch._dynamo.utils.counters["stats"]["unique_graphs"], file=file)
        original(*arguments, **named)

    Run.log = log


@pytest.mark.slow
def test_compiled_blocks_train_the_same_and_do_not_recompile_for_new_lengths(zoo, pairs):
    flags = ("--config_name", zoo["gpt_neox"], "--train_file", pairs, FIVE_STEPS)
    train(*flags, "--output_dir plain")
    train(
        *flags,
        "--output_dir out --torch_compile",
        prelude=count_graphs,
        env={"TORCHINDUCTOR_COMPILE_THREADS": "1"},
    )
    assert_same_run("out", "plain")
    graphs = Path("graphs").read_text().split()
    assert len(set(metrics(key="tokens").values())) > 3 and len(set(graphs)) == 1
    assert graphs[0] == "3", "the blocks' for the checks before training, the blocks' in training, the loss's"


@pytest.mark.slow
def test_a_compiled_sampler_gives_the_same_tokens_and_never_recompiles(zoo):
    rows = tiny.write_rows(Path("rows.jsonl"), tiny.pair_rows(40))
    flags = "--reward_funcs chrf --max_steps 10 --max_completion_length 24 --num_generations 4 --lora_rank 4"
    flags = flags, "--validation_split_percentage 15 --eval_steps 5 --learning_rate 1e-4"
    train(basics(zoo["trained"], rows, "plain"), *flags, script="train_grpo.py")
    settings = {"prelude": count_graphs, "env": {"TORCHINDUCTOR_COMPILE_THREADS": "1"}}
    train(basics(zoo["trained"], rows), *flags, "--torch_compile", script="train_grpo.py", **settings)
    for key in "eval_reward", "reward", "tokens":  # of greedy answers, and of samples
        assert metrics(key=key) == metrics("plain", key) != {}
    graphs = Path("graphs").read_text().split()
    assert len(graphs) == 10 and len(set(graphs)) == 1


def trace_only():
    """The test above covers the code that is generated. Here, DTensors must get through the tracing."""
    torch.compile = partial(torch.compile, backend="aot_eager")


@pytest.mark.slow
def test_tensor_parallel_blocks_compile(zoo, pairs):
    flags = (FIVE_STEPS, "--per_device_train_batch_size 1 --gradient_accumulation_steps 4", "--bf16")
    train(basics(zoo["llama"], pairs, "plain"), *flags)
    train(
        basics(zoo["llama"], pairs),
        *flags,
        "--torch_compile",
        script="train_tp.py",
        ranks=2,
        prelude=trace_only,
    )
    assert_close_in_sixteen_bits("out", "plain")


@pytest.mark.parametrize("kernel", [attention.LOOP, attention.VARLEN])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_block_is_one_graph_for_any_documents(monkeypatch, zoo, pairs, family, kernel):
    """The graph is traced and not run, since the GPU's kernel cannot run here."""
    monkeypatch.setattr(attention, "choose_kernel", lambda *_: kernel)
    job, graphs = make_job(basics(zoo[family], pairs), "--bf16 --torch_compile"), []
    model = models.load_model(job, CPU)

    def backend(graph, _):
        graphs.append(graph.code)
        return lambda *inputs: [next(x for x in inputs if torch.is_tensor(x) and x.ndim == 3)]

    torch.compiler.reset()
    for block in model.model.layers:
        block.compile(dynamic=True, fullgraph=True, backend=backend)
    for lengths in ([model.config.hidden_size], [5, 9, 3], [40, 2], [7]):
        micro = MicroBatch.of([(np.ones(n, int), np.ones(n, int)) for n in lengths])
        with models.autocast(job, CPU):
            forward.hidden_states(model, forward.to_device(micro, CPU))
    torch.compiler.reset()
    assert len(graphs) == 1 and ("varlen" in graphs[0]) == (kernel == attention.VARLEN)


@pytest.mark.gpu
@pytest.mark.parametrize("family", [*tiny.FAMILIES, "gemma3", "qwen3_5", "mixtral"])
@pytest.mark.parametrize("flags", ["--fp16", "--bf16 --torch_compile", "--low_memory --max_grad_norm 0"])
def test_on_a_gpu_the_fast_path_follows_the_cpu(zoo, pairs, family, flags):
    train(
        basics(zoo[family], pairs, "cpu"),
        FIVE_STEPS,
        flags.replace("--torch_compile", ""),
        env={"CUDA_VISIBLE_DEVICES": ""},
    )
    result = train(basics(zoo[family], pairs), FIVE_STEPS, flags).expect(0, "on cuda")
    assert ("variable-length attention," in result.stdout) == (torch.cuda.get_device_capability() >= (8, 0))
    assert metrics() == pytest.approx(metrics("cpu"), abs=2e-2)


@pytest.mark.gpu
def test_on_a_gpu_a_micro_batch_never_waits_for_the_device(zoo, pairs):
    job, device = make_job(basics(zoo["llama"], pairs), "--bf16"), models.best_device()
    model = models.load_model(job, device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in forward.prefetch(job.micro_batches(1), device):
            with models.autocast(job, device):
                summed = forward.summed_loss(model, batch)
            summed.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert summed.isfinite()


def test_a_checkpointed_recurrent_block_remembers_its_own_documents():
    """As in a pipeline, a second batch of as many tokens runs before the first one's backward pass."""
    ids, gradients = np.arange(5, 17), []
    batches = [MicroBatch.of([(ids[:cut], ids[:cut]), (ids[cut:], ids[cut:])]) for cut in (4, 7)]
    for is_checkpointed in (False, True):
        model = fast_path.prepared(tiny.make_model("lfm2")).train()
        if is_checkpointed:
            compat.enable_checkpointing(model)
        sum(forward.summed_loss(model, forward.to_device(micro, CPU)) for micro in batches).backward()
        gradients.append(model.get_input_embeddings().weight.grad)
    assert torch.allclose(*gradients, atol=1e-5)

"""What only a real card can show: its kernels and its graphs."""

import peft
import pytest
import torch
from generation.test_sampling import PROMPTS, STOPS, ids_of, unprepared
from running import basics, task_job
from torch.nn.attention import SDPBackend, sdpa_kernel

import train_seq2seq
from surefit import decoding, forward, models, sampling
from surefit.kernels import cuda

pytestmark = pytest.mark.gpu
SAMPLING = {"stops": STOPS[:3], "max_new_tokens": 30, "do_sample": True}


@pytest.fixture
def graphs(monkeypatch):
    """Whether each attempt to record one worked. The cache grows and drops rows often."""
    worked, as_graph = [], cuda.as_graph

    def noting(step):
        replay = as_graph(step)
        worked.append(replay is not None)
        return replay

    monkeypatch.setattr(cuda, "as_graph", noting)
    monkeypatch.setattr(decoding, "SPARE_SLOTS", 9)
    monkeypatch.setattr(decoding, "ROWS_WORTH_A_GRAPH", 1)
    return worked


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text", "mixtral"])
def test_a_replayed_graph_samples_what_the_cpu_does(kind, compiles, graphs):
    expected = ids_of(sampling.generate(unprepared(kind), PROMPTS, 2, **SAMPLING))
    model = models.prepare_for_sampling(unprepared(kind).to(models.best_device()))
    if compiles:
        models.compile_blocks(model)
    for _ in range(2):
        assert ids_of(sampling.generate(model, PROMPTS, 2, **SAMPLING)) == expected
    assert len(graphs) >= 2 and (all(graphs) or kind == "mixtral"), "its experts may wait for the device"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_graph_replays_an_adapter_on_four_bits(zoo, graphs, monkeypatch, dtype):
    base = models.load_for_generation(str(zoo["llama"]), dtype, False, load_in_4bit=True)
    adapter = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")
    model = models.prepare_for_sampling(peft.get_peft_model(base, adapter).eval())
    forced = [list(range(7, 27))]
    replayed = [own.logp for (own,) in sampling.generate(model, PROMPTS, forced=forced)]
    assert len(graphs) > 1 and all(graphs)
    monkeypatch.setattr(decoding, "STEPS_BEFORE_A_GRAPH", 100)
    assert replayed == [own.logp for (own,) in sampling.generate(model, PROMPTS, forced=forced)]


def test_a_step_that_waits_is_not_recorded():
    x = torch.ones(2, device=models.best_device())
    assert cuda.as_graph(lambda: x * x.sum().item()) is None
    assert torch.rand_like(x).isfinite().all() and torch.cuda.get_sync_debug_mode() == 0


def test_t5_attends_with_a_fused_kernel(seq2seq_zoo, pairs):
    job = task_job(train_seq2seq, basics(seq2seq_zoo("t5"), pairs))
    device = models.best_device()
    model = models.load_model(job, device)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        loss = forward.summed_loss(model, forward.to_device(next(job.micro_batches(1)), device))
    assert loss.isfinite()

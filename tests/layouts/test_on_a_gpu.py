"""What only a real card can show: its kernels, its graphs, and when the host waits for it."""

import pytest
from generation.test_sampling import PROMPTS, STOPS, ids_of, unprepared

from surefit import models, sampling
from surefit.kernels import cuda

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text", "mixtral"])
def test_a_replayed_graph_samples_what_the_cpu_does(kind, monkeypatch):
    settings = {"stops": STOPS[:3], "max_new_tokens": 12, "do_sample": True}
    expected = ids_of(sampling.generate(unprepared(kind), PROMPTS, 2, **settings))
    model = models.prepare_for_sampling(unprepared(kind).to(models.best_device()))
    assert ids_of(sampling.generate(model, PROMPTS, 2, **settings)) == expected

    steps, as_graph = [], cuda.as_graph
    monkeypatch.setattr(cuda, "as_graph", lambda step: steps.append(as_graph(step)) or steps[-1])
    models.compile_blocks(model)
    for _ in range(2):
        assert ids_of(sampling.generate(model, PROMPTS, 2, **settings)) == expected
    assert kind == "mixtral" or [step.__name__ for step in steps] == ["replay"] * 2

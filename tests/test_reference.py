"""train_single.py against the plainest training there is."""

import pytest
import tiny
import torch
import transformers
from running import FIVE_STEPS, assert_same_weights, basics, batch, load, make_job, metrics, train


def reference(folder, job, adafactor=False):
    """One document at a time through the model's own forward and loss, with a stock optimizer."""
    model = load(folder).train()
    matrices, vectors = ([p for p in model.parameters() if (p.ndim > 1) == kind] for kind in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    if adafactor:
        optimizer = transformers.Adafactor(groups, lr=1e-3, scale_parameter=False, relative_step=False)
    else:
        optimizer = torch.optim.AdamW(groups, lr=1e-3)
    schedule = transformers.get_scheduler("linear", optimizer, 0, 5)
    losses, norms = {}, {}
    for step in range(1, 6):
        documents = [
            [torch.tensor(x)[None] for x in pair] for pair in job.train.batch(job.sequences(step)).documents()
        ]
        counts = [int((labels[0, 1:] != -100).sum()) for _, labels in documents]
        parts = [
            model(ids, labels=labels).loss * n
            for (ids, labels), n in zip(documents, counts, strict=True)
            if n
        ]
        loss = sum(parts) / sum(counts)
        loss.backward()
        losses[step], norms[step] = (
            loss.item(),
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item(),
        )
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model, losses, norms


def check(folder, data, *flags, adafactor=False):
    arguments = (basics(folder, data), FIVE_STEPS, *flags, "--optim adafactor" * adafactor)
    result = train(*arguments)
    model, losses, norms = reference(folder, make_job(*arguments), adafactor)
    assert max(norms.values()) > 0.5, "the clipping must bite"
    assert metrics() == pytest.approx(losses, abs=1e-5, rel=0)
    assert metrics(key="grad_norm") == pytest.approx(norms, rel=1e-4)
    assert_same_weights(load("out"), model, adafactor=adafactor)
    return result


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("split", [(4, 1), pytest.param((2, 2), marks=pytest.mark.slow), (1, 4)], ids=str)
def test_any_split_of_the_batch_equals_the_reference(zoo, pairs, family, split):
    assert "fast path" in check(zoo[family], pairs, batch(*split)).stdout


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_adafactor_equals_transformers(zoo, pairs, family):
    check(zoo[family], pairs, batch(2, 2), adafactor=True)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_packed_documents_do_not_see_each_other_in_training_or_evaluation(zoo, pairs, family):
    flags = (batch(2), "--packing --block_size 200 --gradient_checkpointing --validation_file", pairs)
    check(zoo[family], pairs, *flags)
    model, held = load("out"), make_job(basics(zoo[family], pairs), *flags).validation
    assert len(held) < 19
    total = 0
    for ids, labels in held.batch(range(len(held))).documents():
        total += (
            model(torch.tensor(ids)[None], labels=torch.tensor(labels)[None]).loss.item()
            * (labels != -100).sum()
        )
    assert metrics(key="eval_loss")[5] == pytest.approx(total / held.targets.sum(), abs=1e-5)


def test_running_text_equals_the_reference(zoo, tmp_path):
    rows = tiny.write_rows(tmp_path / "text.jsonl", [{"text": text} for text in tiny.sentences(40)])
    check(zoo["gptj"], rows, batch(2, 2), "--block_size 24")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mistral", "gemma2", "mixtral", "mamba"])
def test_other_architectures_take_the_plain_path(zoo, pairs, kind):
    assert "plain path" in check(zoo[kind], pairs, batch(2, 2)).stdout


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "mistral"])
def test_relatives_of_llama_take_the_fast_path(pairs, tmp_path, kind):
    folder = tiny.save(tmp_path / "model", tiny.make_model(kind, sliding_window=None))
    assert "fast path" in check(folder, pairs, batch(2, 2)).stdout

"""A prefix that documents share is computed once, and no result changes."""

from pathlib import Path

import editing
import numpy as np
import pytest
import tiny
import torch
from running import FIVE_STEPS, ROOT, assert_same_run, basics, batch, make_job, train

from surefit import fast_path, forward, models, sampling, speedups
from surefit.data import prefixes
from surefit.data.batches import MicroBatch
from surefit.generation.speaker import document_losses, summed_loss
from surefit.planning import sizing

CPU = torch.device("cpu")
SYSTEM, PASSAGE = list(range(10, 30)), list(range(40, 52))
# Rows that share are no neighbours. One repeats another, one is the start of another, and one shares nothing.
ROWS = [
    [*SYSTEM, *PASSAGE, 3, 4, 5],
    [*SYSTEM, *range(60, 90)],
    [7, 8, 9],
    [*SYSTEM, *PASSAGE, 6, 7],
    [*SYSTEM, *PASSAGE, 3, 4, 5],
    SYSTEM[:6],
]
DISTINCT = len({tuple(row[:end]) for row in ROWS for end in range(1, len(row) + 1)})
DOCUMENTS = [(np.array(row), np.array(row)) for row in ROWS]


def rows_read_by(model):
    shapes = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape))
    return shapes


def test_each_distinct_start_stands_once():
    row, given = prefixes.shared_row([ids for ids, _ in DOCUMENTS]), np.concatenate(ROWS)
    assert DISTINCT <= len(row.kept) <= DISTINCT + 2, "a document keeps its last token to itself"
    assert given[row.kept][row.places].tolist() == given.tolist()
    whole = np.split(given[row.kept][row.whole_places], np.cumsum(row.whole_lengths)[:-1])
    assert sorted(each.tolist() for each in whole) == sorted(ROWS) and min(row.own_lengths) > 0


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gptj", "gpt_neox", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("loss", [forward.summed_loss, forward.token_losses])
def test_the_losses_and_gradients_are_those_of_separate_documents(kind, loss):
    model = models.prepare_for_sampling(tiny.make_model(kind).eval())
    shapes, results = rows_read_by(model), []
    for _ in "apart", "shared":
        losses = loss(model, forward.to_device(MicroBatch.of(DOCUMENTS), CPU))
        results.append((losses, torch.autograd.grad(losses.sum() / 100, list(model.parameters()))))
        speedups.share_prefixes(model)
    torch.testing.assert_close(*results)
    assert shapes[0] == (1, sum(map(len, ROWS))) and shapes[1][1] <= DISTINCT + 2


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2", "bloom"])
def test_a_model_whose_tokens_meet_outside_our_attention_shares_nothing(kind):
    assert not fast_path.judge(tiny.make_model(kind)).can_share


def test_under_dropout_the_rows_share_their_prefix_s_masks():
    model = models.prepare_for_sampling(tiny.make_model("gpt2", resid_pdrop=0.5)).train()
    speedups.share_prefixes(model)
    twice = MicroBatch.of([(ids := np.array([*SYSTEM, end, 5, 6]), ids) for end in (3, 3)])
    first, second = forward.token_losses(model, forward.to_device(twice, CPU)).view(2, -1)
    assert torch.equal(first, second)
    again = forward.token_losses(model, forward.to_device(twice, CPU)).view(2, -1)[0]
    assert not torch.equal(first, again)


def test_the_sampler_and_the_scores_of_references_share_too():
    model = models.prepare_for_sampling(tiny.make_model("llama").eval())
    alone, shapes = [summed_loss(model, document) for document in DOCUMENTS], rows_read_by(model)
    assert list(document_losses(model, DOCUMENTS)) == pytest.approx(alone, abs=1e-4)
    sampling.generate(model, ROWS, 4, max_new_tokens=2)
    sampling.generate(model, ROWS, forced=[[3], [4]])
    tokens = [count for _, count in shapes]
    assert tokens == [tokens[0], tokens[0], 4 * len(ROWS), tokens[0]] and tokens[0] <= DISTINCT + 2
    assert not [layer for layer in model.modules() if hasattr(layer, "cached_keys")]


LONG_PROMPT = ["--system_prompt", " ".join(tiny.sentences(4))]


@pytest.mark.parametrize("flags", ["", "--lora_rank 4 --gradient_checkpointing"])
def test_a_run_with_a_system_prompt_trains_as_one_without_the_line(zoo, pairs, flags):
    flags = FIVE_STEPS, LONG_PROMPT, flags, "--validation_split_percentage 20"
    train(
        basics(zoo["llama"], pairs, "apart"), *flags, script=editing.without_sharing(ROOT / "train_single.py")
    )
    train(basics(zoo["llama"], pairs), *flags)
    assert_same_run("out", "apart")


def test_an_adapter_on_a_cpu_gets_micro_batches_with_room_to_share(zoo):
    rows = tiny.write_rows(Path("rows.jsonl"), tiny.pair_rows(64))
    job = make_job(basics(zoo["llama"], rows), LONG_PROMPT, "--lora_rank 4", batch(32))
    assert sizing.choose(job).tokens > 2 * sizing.CPU_TOKENS
    job.shares_prefixes = False
    assert sizing.choose(job).tokens == sizing.CPU_TOKENS

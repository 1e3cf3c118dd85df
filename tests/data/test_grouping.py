"""Micro-batches by tokens, and their size from free memory."""

from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from running import FIVE_STEPS, ROOT, assert_same_run, basics, batch, make_job, metrics, options, train
from shapes import SHAPES, command_of, job_of

from surefit import fast_path, forward, models, speedups
from surefit.base.errors import UsageError
from surefit.data import batches
from surefit.job import Sizing
from surefit.kernels import attention
from surefit.planning import planner, sizing
from surefit.planning.devices import Capacity

CPU = torch.device("cpu")


def test_groups_hold_each_sequence_once_and_never_outgrow_the_literal_split():
    random = np.random.RandomState(0)
    for count, size, ranks, longest in random.randint([1, 1, 1, 2], [60, 7, 5, 500], (500, 4)):
        lengths = random.randint(1, longest, count)
        limit, literal = np.sort(lengths)[-size:].sum(), ranks * -(-count // (size * ranks))
        fewest = batches.fewest_groups(lengths, limit, ranks)
        assert len(fewest) % ranks == 0 and len(fewest) <= literal
        for groups in (fewest, batches.balanced_groups(lengths, literal)):
            assert sorted(np.concatenate(groups)) == list(range(count))
            assert max(lengths[group].sum() for group in groups) <= limit


def test_ranks_get_equal_work_and_the_flag_keeps_the_literal_split(zoo):
    data = tiny.write_rows(Path("rows.jsonl"), tiny.pair_rows(64))

    def tokens(flags):
        job = make_job(basics(zoo["llama"], data), batch(4, 4), flags, script="train_deepspeed.py", devices=2)
        return np.array([[len(micro.input_ids) for micro in job.grouped_batches(1, rank)] for rank in (0, 1)])

    grouped, literal = tokens("--micro_batch_tokens 100000"), tokens("--group_by_tokens false")
    assert grouped.shape == (2, 1) and literal.shape == (2, 4) and grouped.sum() == literal.sum()
    assert np.ptp(grouped) < 0.03 * grouped.max()
    assert tokens("--micro_batch_tokens 1").shape[1] > 8, "no sequence is cut"
    assert tokens("").shape == (2, 4) and np.ptp(tokens("")) < np.ptp(literal) / 2


def test_a_copy_with_a_comment_is_the_original(zoo, pairs):
    flags = (FIVE_STEPS, batch(16), "--lora_rank 2 --lora_dropout 0.3")
    Path("mine.py").write_text((ROOT / "train_single.py").read_text() + "# mine\n")
    for script in (ROOT / "train_single.py", Path("mine.py").resolve()):
        result = train(basics(zoo["llama"], pairs, script.stem), *flags, script=script)
        result.expect(0, "micro-batches of up to 512 tokens")
    assert metrics("mine") == metrics("train_single")


def test_sizing_counts_a_second_model_and_a_deleted_speed_up(tmp_path, monkeypatch, usable):
    flags = ["train_single.py", "--bf16", *batch(8, 8).split(), "--block_size=2048"]
    job = job_of(flags, SHAPES["llama-1b"], tmp_path, 1, whole_blocks=False)
    model = job.empty_model()
    fast_path.prepare(model, job.verdict, attention.LOOP)
    usable(gib=40)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)

    def tokens(models_held):
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: models_held * 4 * job.parameters)
        return sizing.from_free_memory(job, model).tokens

    without_speed_ups = tokens(1)
    speedups.recompute_gates(model)
    speedups.share_inputs(model)
    speedups.fuse_norms(model)
    assert 0 < without_speed_ups < tokens(1) and 0 < tokens(2) < 0.8 * tokens(1)
    job.sizing = Sizing(150)
    assert tokens(1) == 150, "a script's own choice stands"


def test_a_script_may_size_its_own_step_but_a_pipeline_keeps_its_micro_batches(zoo, pairs):
    for script, counts in (("train_single.py", range(3, 9)), ("train_pp.py", [2])):
        job = make_job(basics(zoo["llama"], pairs), batch(4, 2), script=script)
        job.sizing = Sizing(150, 2048, keeps_rounded=True)
        assert len(list(job.grouped_batches(1))) in counts


def test_any_grouping_trains_the_same_model(zoo, pairs):
    train(basics(zoo["llama"], pairs, "literal"), FIVE_STEPS, batch(1, 4), "--group_by_tokens false")
    train(basics(zoo["llama"], pairs), FIVE_STEPS, batch(4), "--micro_batch_tokens 150")
    assert_same_run("out", "literal")


@pytest.mark.parametrize(
    ("script", "flags"),
    [("train_pp.py", ""), ("train_single.py", "--low_memory"), ("train_tp.py", "--group_by_tokens false")],
)
def test_a_limit_that_cannot_be_honoured_is_refused(script, flags):
    with pytest.raises(UsageError, match="--micro_batch_tokens"):
        options(basics("model", "data"), flags, "--micro_batch_tokens 99", script=script)


def test_micro_batches_grow_within_the_flags_and_the_card(tmp_path):
    job = job_of(command_of("polyglot-5.8b-1xa100"), SHAPES["polyglot-5.8b"], tmp_path, 1, whole_blocks=False)
    literal, sizes = job.micro_batch_tokens, {}
    for gib in (50, 70, 140):
        job.sizing = sizes[gib] = sizing.choose(job, Capacity(gib * 2**30, "", True))
        assert gib == 50 or planner.estimate(job, True).peak <= 0.9 * gib * 2**30
    assert not sizes[50].tokens and literal < sizes[70].tokens < sizes[140].tokens == 2 * 2048
    assert len(list(job.grouped_batches(1))) == 6 and len(list(job.micro_batches(1))) == 64


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("flags", ["--bf16", "--fp16 --gradient_checkpointing"])
def test_weights_that_are_rounded_once_get_the_same_gradients(zoo, pairs, family, flags):
    job, gradients = make_job(basics(zoo[family], pairs), batch(1, 3), flags, "--dropout 0"), []
    for keeps_rounded in (False, True):
        job.sizing, model = Sizing(keeps_rounded=keeps_rounded), models.load_model(job, CPU)
        masked = next(p for name, p in model.named_parameters() if name.endswith("proj.weight"))
        masked.register_hook(torch.zeros_like)
        with models.rounded_weights(model, job):
            dtypes = {layer.weight.dtype for layer in model.modules() if hasattr(layer, "weight")}
            assert len(dtypes) == 1 + keeps_rounded
            for micro in job.micro_batches(1):
                with models.autocast(job, CPU):
                    loss = forward.summed_loss(model, forward.to_device(micro, CPU))
                loss.backward()
        assert not masked.grad.any() and not any("weight" in vars(layer) for layer in model.modules())
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients, atol=0, rtol=0)

"""LoRA and --low_memory."""

from pathlib import Path

import pytest
import tiny
import torch
from running import basics, load, metrics, train

from surefit import optim
from surefit.architectures import compat
from surefit.kernels.adafactor import round_stochastically


def test_lora_on_float16_weights_gets_loss_scaling(zoo, pairs):
    train(basics(zoo["llama"], pairs), "--max_steps 1 --lora_rank 4 --torch_dtype float16").expect(
        0, "in float16"
    )
    assert metrics(key="loss_scale")[1] > 1


def test_stochastic_rounding_keeps_updates_that_rounding_to_nearest_loses():
    torch.manual_seed(0)
    for start in (1.0, -1.0):
        kept = lost = torch.full((100_000,), start, dtype=torch.bfloat16)
        for _ in range(100):
            kept, lost = (
                round_stochastically(kept.float() + 1e-4).bfloat16(),
                (lost.float() + 1e-4).bfloat16(),
            )
        assert kept.float().mean() == pytest.approx(start + 0.01, abs=2e-4) and (lost == start).all()


@pytest.mark.parametrize("family", ["gpt_neox", "llama"])
def test_updating_in_the_backward_pass_equals_updating_after_it(family):
    ids, results = torch.arange(1, 30)[None], []
    for in_backward in (True, False):
        model = tiny.make_model(family)
        compat.enable_checkpointing(model)
        optimizer = optim.Adafactor([{"params": model.parameters(), "weight_decay": 0.1}], 1e-3, in_backward)
        for _ in range(3):
            model(ids, labels=ids).loss.backward()
            assert all((parameter.grad is None) == in_backward for parameter in model.parameters())
            optimizer.step()
            optimizer.zero_grad()
        results.append(model.state_dict())
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_low_memory_follows_the_float32_run(zoo, pairs):
    flags = (
        "--max_steps 30 --learning_rate 3e-4 --validation_file",
        tiny.write_rows(Path("v.jsonl"), tiny.pair_rows(9, 1)),
    )
    train(basics(zoo["trained"], pairs, "exact"), *flags, "--optim adafactor --max_grad_norm 0")
    train(basics(zoo["trained"], pairs), *flags, "--low_memory")
    exact, low = metrics("exact", "eval_loss"), metrics(key="eval_loss")
    assert low[30] == pytest.approx(exact[30], rel=0.02) and exact[30] < 0.9 * exact[0]
    assert metrics(key="grad_norm")[1] == pytest.approx(metrics("exact", "grad_norm")[1], rel=0.05)
    assert load("out").dtype == torch.bfloat16

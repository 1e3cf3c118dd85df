"""Comparing an adapter's run with peft's."""

from pathlib import Path

import peft
import pytest
import torch
from running import load, make_job, metrics

from surefit.diagnosis import reference

IDS = torch.arange(2, 40)[None]


ZERO = {"script": "train_deepspeed.py", "ranks": 2}


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def assert_all_agree(base, output="out"):
    """The merged export, the adapter and the last checkpoint, the last two through peft alone."""
    merged = logits(load(output))
    for folder in ("adapter", "checkpoint-5"):
        adapted = peft.PeftModel.from_pretrained(load(base), Path(output, folder))
        torch.testing.assert_close(logits(adapted), merged, atol=1e-5, rtol=0)
    assert (merged - logits(load(base))).abs().max() > 1e-3


def assert_equals_peft(arguments, adapter_config=None):
    expected = reference.train(make_job(*arguments), adapter_config)
    assert metrics() == pytest.approx(expected.losses, abs=1e-5)
    assert metrics(key="grad_norm") == pytest.approx(expected.grad_norms, rel=1e-4)
    return expected

"""The self-test's measurements on a device. Each runs in its own process, and prints its result as JSON."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import LlamaConfig

from surefit import cli, distributed, models
from surefit.base import launch
from surefit.kernels import attention
from surefit.kernels.attention import TRIAL_LENGTHS

HEADS = LlamaConfig(hidden_size=256, num_attention_heads=4, num_key_value_heads=2)


def loop_error() -> float:
    """The relative error of attention per document, against one masked attention in float64 on the CPU."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, heads, sum(TRIAL_LENGTHS), 64) for heads in (4, 2, 2))
    document = torch.arange(len(TRIAL_LENGTHS)).repeat_interleave(torch.tensor(TRIAL_LENGTHS))
    mask = (document[:, None] == document).tril()
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask, enable_gqa=True)
    device = models.best_device()
    documents = attention.Documents(TRIAL_LENGTHS, attention.offsets_of(TRIAL_LENGTHS).to(device))
    actual, _ = attention.per_document(
        None, q.to(device), k.to(device), v.to(device), None, documents=documents
    )
    return float((actual.cpu().transpose(1, 2) - expected).norm() / expected.norm())


def varlen_error() -> float:
    device = models.best_device()
    return max(
        attention.varlen_error(HEADS, device, dtype, TRIAL_LENGTHS)
        for dtype in (torch.bfloat16, torch.float16)
    )


def bandwidth(ranks: str, megabytes: str) -> float:
    """Bytes per second over each link in an all-reduce, as NCCL's own tests count them."""
    launch.ensure_ranks(int(ranks))
    joined, device = distributed.join()
    buffer = torch.zeros(int(megabytes) * 2**20 // 4, device=device)
    times = []
    for _ in range(6):  # the first round also connects the ranks, and its time is not used
        buffer.fill_(1)[0].item()  # item() waits for the device
        joined.wait()
        started = time.perf_counter()
        dist.all_reduce(buffer)
        buffer[0].item()
        times.append(time.perf_counter() - started)
        if not (buffer == joined.size).all():
            raise RuntimeError("an all-reduce gave wrong sums; try NCCL_P2P_DISABLE=1")
    return buffer.nbytes * 2 * (joined.size - 1) / joined.size / min(times[1:])


if __name__ == "__main__":
    cli.set_up()
    measure: Callable[..., Any] = globals()[sys.argv[1]]
    with cli.messages():
        sys.stdout.write(f"\nresult: {json.dumps(measure(*sys.argv[2:]))}\n")

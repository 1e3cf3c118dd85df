"""Devices that are not here. Only what torch, NVML and JAX say of the hardware is faked."""

import os
from types import SimpleNamespace

import jax
import psutil
import pynvml
import pytest
import torch
from running import basics, make_job, options, train

from surefit import forward, models
from surefit.base import cluster, machine
from surefit.base.errors import UserError
from surefit.checks import hardware
from surefit.data.batches import MicroBatch
from surefit.planning.devices import capacity
from surefit.run import Run
from surefit.tpu import devices


def test_cards_are_numbered_as_cuda_numbers_them(card, usable, monkeypatch):
    card(count=3)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTemperature", lambda handle, _: 60 + handle)
    usable("2", "0")
    assert [(gpu.index, gpu.temperature) for gpu in machine.gpus()] == [(0, 62), (1, 60)]


def test_a_mig_slice_has_its_own_memory_and_not_its_card_s_holders(zoo, pairs, card, usable, monkeypatch):
    card(holders={1: 20 << 30})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-abc")
    usable(name="A100 MIG 1g.10gb", gib=10)
    job = make_job(basics(zoo["gpt2"], pairs), "--bf16")
    assert capacity(job).size == 10 << 30 and not list(hardware.device(job))


def test_amd_cards_are_found_without_nvml(usable):
    usable("0", "1", capability=(9, 0), amd="gfx90a:sramecc+:xnack-", built="gfx90a gfx942")
    assert cluster.count_ranks(None, None) == 2 and not list(hardware.gpu_findings(machine.gpus()))
    assert machine.gpus()[0].bf16 and not machine.gpus()[0].tf32
    usable(amd="gfx803", built="gfx90a gfx942")
    assert "no kernels" in next(hardware.gpu_findings(machine.gpus())).message


@pytest.mark.parametrize(
    ("capability", "built", "advised"),
    [
        ((7, 0), "sm_75 sm_80 sm_120 compute_120", "cu126"),
        ((12, 0), "sm_70 sm_90", "cu130"),
        ((12, 0), "sm_90a compute_90a", "cu130"),
        ((8, 0), "sm_86", "cu126"),
        ((8, 9), "sm_75 sm_86", None),
        ((9, 0), "sm_90a", None),
        ((10, 3), "sm_100f", None),
        ((12, 0), "sm_90 compute_90", None),
    ],
)
def test_a_card_that_torch_has_no_kernels_for(usable, capability, built, advised):
    usable(capability=capability, built=built)
    found = [(each.severity, each.fix.rpartition("/")[2]) for each in hardware.gpu_findings(machine.gpus())]
    assert found == ([("error", advised)] if advised else [])


def test_float32_on_a_card_that_has_bfloat16(zoo, pairs, usable):
    jobs = [make_job(basics(zoo["gpt2"], pairs), flags) for flags in ("", "--bf16", "--tf32", "--bf16 false")]
    usable()
    assert [[each.severity for each in hardware.device(job)] for job in jobs] == [["warning"], [], [], []]
    usable(capability=(7, 5))
    assert not list(hardware.device(jobs[0]))


def test_tf32_is_refused_where_it_does_not_exist(zoo, pairs, usable):
    job = make_job(basics(zoo["gpt2"], pairs), "--tf32")
    assert "this machine has no TF32" in next(hardware.precision_unsupported(job)).message
    usable(capability=(7, 5))
    assert "(Test Card) has no TF32" in next(hardware.precision_unsupported(job)).message
    usable()
    assert not list(hardware.precision_unsupported(job))


@pytest.mark.parametrize("flag", ["--tf32", ""])
def test_tf32_reaches_cuda_s_products(zoo, pairs, flag):
    job = make_job(basics(zoo["gpt2"], pairs), flag)
    try:
        models.configure(job.empty_model(), job, torch.device("cuda"))
        assert torch.backends.cuda.matmul.allow_tf32 == bool(flag)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_mps_cache_is_emptied_when_it_has_grown(monkeypatch):
    held, emptied = iter([10, 90]), []
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: next(held))
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 100)
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: emptied.append(True))
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: tensor)
    batches = forward.prefetch([MicroBatch.of_prompt([1, 2])] * 2, SimpleNamespace(type="mps"))
    assert [len(emptied) for _ in batches] == [0, 1]


def test_a_notebook_s_tpu_needs_no_peers_and_a_pod_does(monkeypatch):
    def initialize():
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(devices, "has_tpu", lambda: True)
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    opts = options(basics("model", "data"), script="train_tpu.py")
    assert devices.join(opts).size == 1
    monkeypatch.setattr(jax, "local_device_count", lambda: 4)
    with pytest.raises(UserError, match="several hosts"):
        devices.join(opts)


def report_wandb_s_limits():
    def finish(run):
        import wandb

        print("the login waits", wandb.setup().settings.login_timeout)  # where its prompt reads the limit
        print("the end waits", run.monitor.wandb.settings.finish_timeout)

    Run.finish = finish


@pytest.mark.slow
def test_wandb_s_login_and_last_upload_have_time_limits(zoo, pairs):
    result = train(
        basics(zoo["gpt2"], pairs), "--max_steps 1 --report_to wandb", prelude=report_wandb_s_limits
    )
    assert "the login waits 30" in result.stdout and "the end waits 120" in result.stdout


def test_the_first_process_of_a_container_has_no_parent(monkeypatch):
    monkeypatch.setattr(os, "getppid", lambda: 0)
    monkeypatch.setattr(psutil.Process, "ppid", lambda self: 0)
    monkeypatch.setenv("RANK", "0")
    assert list(hardware.gpu_findings([])) == []

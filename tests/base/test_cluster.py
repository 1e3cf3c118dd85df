"""Launches by schedulers, with real processes. Machines are processes here, told apart by their variables."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from running import FIVE_STEPS, assert_same_run, basics, batch, free_port, options, run, train

import diagnose
from surefit.base import cluster, launch
from surefit.base.errors import UserError


def srun_variables(task, tasks_per_node, nodes):
    return {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "0",
        "SLURM_JOB_NUM_NODES": str(nodes),
        "SLURM_STEP_NODELIST": f"127.0.0.[1-{nodes}]",
        "SLURM_STEP_NUM_TASKS": str(tasks_per_node * nodes),
        "SLURM_STEP_TASKS_PER_NODE": f"{tasks_per_node}(x{nodes})",
        "SLURM_PROCID": str(task),
        "SLURM_NODEID": str(task // tasks_per_node),
        "SLURM_LOCALID": str(task % tasks_per_node),
    }


def per_machine_variables(number):
    return {"RANK": str(number), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return os.environ


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "variables", "flags"),
    [
        ("train_deepspeed.py", lambda task: srun_variables(task, 2, 1), batch(2)),
        ("train_pp.py", lambda task: srun_variables(task, 1, 2), f"{batch(1, 4)} --nproc_per_node 2"),
        ("train_deepspeed.py", per_machine_variables, batch(2)),
        ("train_fsdp.py", lambda task: srun_variables(task, 2, 1), batch(2) + " --fsdp hybrid_shard"),
        ("train_tp.py", per_machine_variables, f"{batch(2)} --nproc_per_node 2 --tensor_parallel_size 2"),
    ],
    ids=["srun-ranks", "srun-machines", "one-rank-each", "hybrid-shard", "two-ranks-each"],
)
def test_the_ranks_that_a_scheduler_leads_to_train_one_model(zoo, pairs, script, variables, flags):
    train(basics(zoo["llama"], pairs, "single"), FIVE_STEPS, batch(4))
    arguments = (script, basics(zoo["llama"], pairs), FIVE_STEPS, flags)
    port = {"MASTER_PORT": str(free_port())}
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda task: run(*arguments, ranks=0, env=variables(task) | port), (0, 1))
    assert "step 5/5" in first.expect(0).stdout and "step 5/5" not in second.expect(0).stdout
    assert_same_run("out", "single")


def test_srun_s_variables(environment):
    environment |= srun_variables(9, 4, 3) | {"RANK": "0"}  # as exported once, by the batch script
    environment |= {"SLURM_STEP_NODELIST": "r[2-3]-gpu[07,09],x", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}
    cluster.adopt_srun()
    names = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
    assert [environment[name] for name in names] == ["9", "1", "3", "r2-gpu07"]
    assert 1024 < int(environment["MASTER_PORT"]) < 32768


def test_an_interactive_shell_waits_for_no_other_task(environment):
    environment |= srun_variables(0, 4, 1) | {"SLURM_PTY_PORT": "1"}
    cluster.adopt_srun()
    assert "RANK" not in environment


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        ({}, "--nproc_per_node 1000", "1,000 ranks are too many"),
        ({"RANK": "1", "WORLD_SIZE": "2"}, "", "set MASTER_ADDR"),
        ({"RANK": "1"}, "", "WORLD_SIZE is not set"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "", "count RANK from 0"),
        (srun_variables(0, 2, 1), "--nproc_per_node 4", "srun --ntasks-per-node 4"),
    ],
    ids=range(5),
)
def test_a_launch_that_cannot_work_starts_nothing(variables, flags, message):
    result = run("train_tp.py", basics("model", "data"), flags, ranks=0, env=variables)
    result.expect(1, "error [parallel-layout]", message)


@pytest.mark.parametrize(
    ("flags", "variables", "ranks", "place"),
    [
        ("", {}, 1, (0, 1)),
        ("--tensor_parallel_size 2", {}, 2, (0, 1)),
        ("--nproc_per_node 3", srun_variables(0, 1, 1) | {"SLURM_JOB_NUM_NODES": "2"}, 3, (0, 1)),
        (
            "--nproc_per_node 2",
            {"RANK": "1", "WORLD_SIZE": "6", "PET_NODE_RANK": "1", "PET_NNODES": "3"},
            2,
            (1, 3),
        ),
    ],
    ids=range(4),
)
def test_diagnose_counts_the_ranks_that_are_started(
    monkeypatch, environment, capsys, flags, variables, ranks, place
):
    environment |= variables | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    monkeypatch.setattr(launch, "_run_ranks", lambda *started: started)
    opts = options(basics("model", "data"), flags, script="train_tp.py")
    with pytest.raises(SystemExit) as started:
        launch.ensure_ranks(opts.nproc_per_node, opts.tensor_parallel_size)
    assert started.value.code == (ranks, place) and diagnose.count_devices(opts, False) == ranks
    assert ("1 of the job's 2 machines" in capsys.readouterr().out) == ("SLURM_JOB_ID" in variables)


def test_ranks_on_the_cpu_are_limited_by_memory_too(monkeypatch):
    monkeypatch.setattr(cluster.machine, "host_memory", lambda: 2 << 30)
    cluster.check_ranks(4)
    with pytest.raises(UserError, match="can be up to 4"):
        cluster.check_ranks(5)


def be_a_machine_whose_name_is_loopback():
    del os.environ["GLOO_SOCKET_IFNAME"]
    socket.gethostname = lambda: f"127.0.1.{int(os.environ['RANK']) + 1}"


@pytest.mark.slow
def test_machines_that_gloo_cannot_connect_are_told_its_variable(zoo, pairs):
    env = {"LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    arguments = ("train_pp.py", basics(zoo["gpt2"], pairs))
    result = run(*arguments, ranks=2, env=env, prelude=be_a_machine_whose_name_is_loopback)
    result.expect(1, "on 127.0.1.1, gloo would listen on loopback", "set GLOO_SOCKET_IFNAME")
    result = run(
        *arguments, ranks=2, env=env | {"GLOO_SOCKET_IFNAME": "absent0", "MASTER_PORT": str(free_port())}
    )
    result.expect(1, "absent0", "set GLOO_SOCKET_IFNAME")
    assert not Path("out").exists()


@pytest.mark.slow
def test_a_port_that_is_taken_is_a_message(zoo, pairs):
    with socket.create_server(("127.0.0.1", 0)) as server:
        env = per_machine_variables(0) | {"MASTER_PORT": str(server.getsockname()[1])}
        result = run("train_pp.py", basics(zoo["gpt2"], pairs), ranks=0, env=env)
    result.expect(1, "rank 0 of 2 did not meet the others", "MASTER_PORT")

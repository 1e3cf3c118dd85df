"""Starting ranks as users do, and what each rank holds."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import forks
import psutil
import pytest
import tiny
import torch
import torch.distributed as dist
from running import (
    FIVE_STEPS,
    ROOT,
    Started,
    assert_same_run,
    basics,
    batch,
    command,
    free_port,
    load,
    make_job,
    metrics,
    run,
    train,
    wait_until,
)

from surefit import models
from surefit.kernels.shards import shard_of
from surefit.planning.stages import stage_layers
from surefit.run import Run

pytestmark = pytest.mark.slow


def test_two_self_started_runs_at_once_on_loopback_and_how_they_end(zoo, pairs):
    flags = "--nproc_per_node 2 --max_steps 100000 --save_total_limit 1"
    tp, pp = (Started(f"train_{n}.py", basics(zoo["gpt2"], pairs, n), flags, ranks=0) for n in ("tp", "pp"))
    try:
        wait_until(lambda: all("step 2/" in each.output() for each in (tp, pp)))
        ranks = [*tp.children(), *pp.children()]
        assert len(ranks) == 4
        addresses = {c.laddr.ip for c in psutil.net_connections() if c.pid in [rank.pid for rank in ranks]}
        assert addresses and addresses <= {"127.0.0.1", "::1"}
        tp.signal(signal.SIGINT)
        ranks[3].kill()
        tp.wait().expect(130)
        assert pp.wait().expect(1).text.count("was ended by SIGKILL") == 1
    finally:
        tp.signal(signal.SIGKILL)
        pp.signal(signal.SIGKILL)
    assert not any(rank.is_running() for rank in ranks) and len(list(Path("tp").glob("checkpoint-*"))) == 1


def test_ranks_do_not_outlive_a_killed_launcher(zoo, pairs):
    launcher = Started(
        "train_pp.py", basics(zoo["gpt2"], pairs), "--nproc_per_node 2 --max_steps 100000", ranks=0
    )
    wait_until(lambda: len(launcher.children()) == 2)
    ranks = launcher.children()
    launcher.signal(signal.SIGKILL)
    assert launcher.wait().code == -signal.SIGKILL
    wait_until(lambda: not any(rank.is_running() and rank.status() != "zombie" for rank in ranks))


def test_an_error_is_shown_once(zoo):
    result = run("train_tp.py", "--nproc_per_node 2", basics(zoo["gpt2"], "absent.jsonl"), ranks=0)
    assert result.expect(1).text.count("no such file") == 1


def test_torchrun_across_two_nodes(zoo, pairs):
    train(basics(zoo["llama"], pairs, "single"), FIVE_STEPS, batch(4))
    port = free_port()

    def node(number):
        launcher = f"torchrun --nnodes 2 --node_rank {number} --master_addr 127.0.0.1 --master_port {port}"
        return command(launcher, ROOT / "train_tp.py", basics(zoo["llama"], pairs), FIVE_STEPS, batch(4))

    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(node, (0, 1)):
            # At its very end, torchrun may print a traceback if the other node has closed their store.
            assert result.code == 0, result.text
    assert_same_run("out", "single")


def use_another_copy_on_rank_1():
    run_script, other = forks.run_script, ["--train_file", "stale.jsonl"] * int(os.environ["RANK"])
    forks.run_script = lambda argv: run_script([*argv, *other])


def test_machines_with_different_data_are_refused(zoo, pairs):
    tiny.write_rows(Path("stale.jsonl"), tiny.pair_rows(18))
    result = run("train_pp.py", basics(zoo["gpt2"], pairs), ranks=2, prelude=use_another_copy_on_rank_1)
    result.expect(1, "hold different data")


def test_a_launcher_that_started_another_number_of_ranks_is_refused(zoo, pairs):
    env = {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_SIZE": "2"}
    result = command(
        "python", ROOT / "train_deepspeed.py", basics(zoo["gpt2"], pairs), "--nproc_per_node=8", env=env
    )
    result.expect(1, "--nproc_per_node is 8, but the launcher started 2")


def test_jax_on_two_processes(zoo, pairs):
    train(basics(zoo["gptj"], pairs, "single"), FIVE_STEPS, batch(4), "--validation_file", pairs)
    address = f"127.0.0.1:{free_port()}"
    env = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    env |= {"JAX_NUM_PROCESSES": "2", "JAX_NUM_CPU_DEVICES": "2"}

    def host(number):
        flags = (
            basics(zoo["gptj"], pairs),
            FIVE_STEPS,
            batch(2),
            "--tensor_parallel_size 2 --validation_file",
            pairs,
        )
        return run("train_tpu.py", *flags, env=env | {"JAX_PROCESS_ID": str(number)})

    with ThreadPoolExecutor(2) as pool:
        first, second = (result.expect(0) for result in pool.map(host, (0, 1)))
    assert "step 5/5" in first.stdout and "step 5/5" not in second.stdout
    assert_same_run("out", "single", 1e-4)


def report_parameters():
    original = models.configure

    def reporting(model, *arguments):
        held = sum(shard_of(getattr(p, "ds_tensor", p)).local.numel() for p in model.parameters())
        Path(f"held-{os.environ['RANK']}").write_text(str(held))
        return original(model, *arguments)

    models.configure = reporting


@pytest.mark.parametrize(
    ("script", "ranks"), [("train_tp.py", 4), ("train_pp.py", 2), ("train_deepspeed.py", 2)]
)
def test_each_rank_loads_about_its_share(zoo, pairs, script, ranks):
    train(
        basics(zoo["gpt_neox"], pairs), "--max_steps 1", script=script, ranks=ranks, prelude=report_parameters
    )
    shares = [int(path.read_text()) / load("out").num_parameters() for path in Path().glob("held-*")]
    assert shares == pytest.approx([1 / ranks] * ranks, abs=0.015)


def test_stages_count_the_embedding_and_the_head(pairs):
    tiny.save(Path("model"), tiny.make_model("gpt_neox", num_hidden_layers=6, vocab_size=801))
    job = make_job(basics("model", pairs))
    assert stage_layers(job, 3) == [range(2), range(2, 5), range(5, 6)]
    assert stage_layers(job, 6) == [range(i, i + 1) for i in range(6)]


def overflow_once_on(rank):
    original, calls = models.configure, []

    def spoiled(model, *arguments):
        parameter = next(p for p in model.parameters() if p.ndim > 1)
        if dist.get_rank() == rank:
            parameter.register_post_accumulate_grad_hook(
                lambda p: calls.append(calls or shard_of(p.grad).local.fill_(torch.inf))
            )
        return original(model, *arguments)

    models.configure = spoiled


@pytest.mark.parametrize("script", ["train_tp.py", "train_pp.py"])
def test_all_ranks_skip_a_step_that_overflows_on_one(zoo, pairs, script):
    flags = "--fp16 --max_steps 2 --save_steps 1 --learning_rate 1e-3"
    result = train(
        basics(zoo["gptj"], pairs), flags, script=script, ranks=2, prelude=partial(overflow_once_on, 1)
    )
    assert result.stdout.count("overflow, step skipped") == 1 and metrics(key="loss_scale") == {
        1: 32768,
        2: 32768,
    }
    before, skipped, after = (
        load(folder).state_dict() for folder in (zoo["gptj"], "out/checkpoint-1", "out")
    )
    assert all(
        torch.equal(skipped[name], before[name]) and not torch.equal(after[name], before[name])
        for name in before
    )


def compare_replicas_at_the_end():
    original = Run.finish

    def finish(run):
        whole = [shard_of(p).local.tolist() for p in run.state.model.parameters() if shard_of(p).dim is None]
        first, second = run.ranks.gather(whole)
        assert whole and first == second
        original(run)

    Run.finish = finish


def test_dropout_does_not_make_tensor_parallel_replicas_drift(zoo, pairs):
    train(
        basics(zoo["gpt2"], pairs),
        FIVE_STEPS,
        "--dropout 0.3",
        script="train_tp.py",
        ranks=2,
        prelude=compare_replicas_at_the_end,
    )

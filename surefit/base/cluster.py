"""Read the number of ranks, and this process's place among them, from launchers and schedulers."""

import os
import re
from typing import NamedTuple

from surefit.base import machine
from surefit.base.console import counted, gib, say
from surefit.base.errors import UserError

RANK_BYTES = 1 << 29  # about what a process holds once it has imported torch and transformers
RANKS_PER_CORE = 8


class Place(NamedTuple):
    """One machine among those of a run."""

    number: int = 0
    machines: int = 1

    def variables(self, local_rank: int, count: int) -> dict[str, str]:
        """The environment of one of this machine's `count` ranks, as torchrun and deepspeed set it."""
        whole = {"RANK": self.number * count + local_rank, "WORLD_SIZE": self.machines * count}
        local = {"LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": count, "LOCAL_SIZE": count}
        return {name: str(value) for name, value in (whole | local).items()}


def _refusal(message: str, fix: str) -> UserError:
    return UserError(message, fix, "parallel-layout")


def count_ranks(nproc_per_node: int | None, tensor_parallel_size: int | None, machines: int = 1) -> int:
    """The ranks on each machine. The launcher starts this many, and diagnose.py plans for as many."""
    on_cpu = tensor_parallel_size if machines == 1 else None
    return nproc_per_node or len(machine.gpus()) or on_cpu or 1


def check_ranks(count: int) -> None:
    """Refuse more ranks than this machine can hold."""
    gpus = len(machine.gpus())
    if gpus:
        if count > gpus:
            raise too_many_ranks(count, gpus)
        return
    cores, memory = machine.cores(), machine.host_memory()
    most = max(1, min(RANKS_PER_CORE * cores, memory // RANK_BYTES))
    if count > most:
        raise _refusal(
            f"{count:,} ranks are too many for {counted(cores, 'core')}, {gib(memory)} of memory and no GPU",
            f"--nproc_per_node can be up to {most}; to plan for GPUs, give diagnose.py --gpu_memory",
        )


def too_many_ranks(ranks: int, gpus: int) -> UserError:
    fix = f"--nproc_per_node can be {', '.join(map(str, range(1, gpus + 1)))}"
    if "SLURM_JOB_ID" in os.environ:
        fix += (
            "; under Slurm, use --ntasks-per-node=1 and --gpus-per-node, so that each task sees all its GPUs"
        )
    return _refusal(f"{ranks} ranks need {ranks} GPUs, and this machine offers {gpus}", fix)


def disagreement(asked: int, started: int) -> UserError:
    return _refusal(
        f"--nproc_per_node is {asked}, but the launcher started {started} ranks here",
        f"drop the flag, or give the launcher the same number (deepspeed --num_gpus {asked}, "
        f"torchrun --nproc_per_node {asked}, srun --ntasks-per-node {asked})",
    )


def local_size() -> int | None:
    """The number of ranks on this machine, or None if no launcher has set it."""
    size = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE")
    return int(size) if size else None


def is_rank() -> bool:
    return "RANK" in os.environ and ("LOCAL_RANK" in os.environ or local_size() is not None)


def is_one_of_several() -> bool:
    return any(os.environ.get(name, "1") != "1" for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))


def place() -> Place:
    """Which machine this is, for a process that is not yet a rank.

    A scheduler that starts one process per machine counts machines, not ranks, in RANK and WORLD_SIZE.
    """
    if "PET_NODE_RANK" in os.environ:  # Kubeflow, whose WORLD_SIZE may count machines or ranks
        here = Place(_number("PET_NODE_RANK"), _number("PET_NNODES"))
    elif "RANK" in os.environ:
        here = Place(_number("RANK"), _number("WORLD_SIZE"))
    else:
        return Place()
    if here.number >= here.machines:
        raise _refusal(f"this is machine {here.number} of {here.machines}", "count RANK from 0")
    if here.machines > 1 and not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
        raise _refusal(
            f"this is machine {here.number} of {here.machines}, but nothing says where they meet",
            "on every machine, set MASTER_ADDR to machine 0's address, and MASTER_PORT to a free port there",
        )
    return here


def _number(name: str) -> int:
    value = os.environ.get(name, "")
    if not value.isdecimal():
        raise _refusal(
            f"{name} is {repr(value) if value else 'not set'}, and should be a whole number",
            "set RANK and WORLD_SIZE to this machine's number and the number of machines, or unset both",
        )
    return int(value)


def adopt_srun() -> None:
    """Translate srun's environment variables into torch's. A single task needs none of them."""
    env = os.environ
    # In the shell of `srun --pty bash`, the other tasks do not run this script.
    is_in_a_shell = "SLURM_PTY_PORT" in env
    if is_rank() or is_in_a_shell or env.get("SLURM_STEP_NUM_TASKS", "1") == "1":
        return
    env.update(RANK=env["SLURM_PROCID"], WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"])
    env.setdefault("MASTER_ADDR", _first_host(env["SLURM_STEP_NODELIST"]))
    # Jobs and their steps may share a machine, so each gets its own port.
    # The port stays below 32768, where those that the system assigns begin.
    port = 20000 + (100 * int(env["SLURM_JOB_ID"]) + int(env["SLURM_STEP_ID"])) % 12007
    env.setdefault("MASTER_PORT", str(port))
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])  # such as 4(x2),3
    tasks: list[str] = []  # how many each machine runs
    for count, repeats in groups:
        tasks += [count] * int(repeats or 1)
    # With one task per machine, each task starts its own ranks. Otherwise the tasks are the ranks.
    if set(tasks) != {"1"}:
        env.update(LOCAL_RANK=env["SLURM_LOCALID"], LOCAL_WORLD_SIZE=tasks[int(env["SLURM_NODEID"])])
        if env["RANK"] == "0":
            say(f"srun's {env['WORLD_SIZE']} tasks are the ranks, and meet at {env['MASTER_ADDR']}")


def _first_host(hosts: str) -> str:
    """The first host in a Slurm node list: gpu-[07-09,12],login gives gpu-07."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", hosts).partition(",")[0]

"""Read a training command as people paste it: variables, wrappers, a launcher, the script and its flags."""

import argparse
import os
import re
import runpy
import shlex
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from surefit import cli, layouts
from surefit.base import cluster, commands
from surefit.base.errors import UsageError, UserError, cause_of_exit
from surefit.base.flags import flags_of
from surefit.base.source import Source
from surefit.layouts import Layout
from surefit.options import Options, make_options

_REDIRECTION = r"\d?>.*|&>.*|[&|]|\|&"


@dataclass
class Command:
    flags: list[str]
    source: Source | None = None  # of the script, if the command names one
    layout: Layout = layouts.ONE_DEVICE
    declared_options: type[Options] = Options
    machines: int = 1
    ranks: int | None = None  # on each machine, if the launcher's flags give a number
    gpus: int | None = None  # on each machine, if a scheduler is asked for some

    def options(self, given: dict[str, Any], notes: list[str]) -> Options:
        """The options for the script's flags, with the number of ranks that its launcher would start."""
        if self.ranks and (self.ranks > 1 or self.layout.starts_ranks):
            given = {"nproc_per_node": self.ranks} | given
            is_alone = self.ranks * self.machines == 1  # a lone rank starts the rest
            if given["nproc_per_node"] != self.ranks and not is_alone:
                raise cluster.disagreement(given["nproc_per_node"], self.ranks)
        if self.gpus and self.layout.starts_ranks:
            given = {"nproc_per_node": self.gpus} | given
        context = {"layout": self.layout, "source": self.source, "machines": self.machines}
        return make_options(self.declared_options, given, notes, **context)


def _trainer_file(word: str) -> Path | None:
    """The trainer that a word names, if any: a user's copy, or ours by its file name or installed command."""
    path = Path(word)
    ours = re.fullmatch(r"(train_\w+)\.py|(?:.*/)?surefit-(train-[\w-]+)", word)
    if ours and not (path.suffix and os.path.isfile(path)):
        path = commands.shipped_script(f"{ours[1] or ours[2]}.py".replace("-", "_"))
    is_trainer = path.suffix == ".py" and os.path.isfile(path) and b"cli.start(" in path.read_bytes()
    return path if is_trainer else None


def _declaration(path: Path) -> cli.Declaration:
    """Run the script as far as its call of `cli.start`, which comes before its slow imports."""
    sys.path.append(str(path.absolute().parent))  # for modules beside it
    try:
        with redirect_stdout(sys.stderr):
            runpy.run_path(str(path), {cli.ASKING: True}, "__main__")
    except cli.Declaration as declaration:
        return declaration
    except Exception as error:
        cause = cause_of_exit(traceback.format_exc(), 1, str(path))
        raise UserError(f"{path} fails as it starts: {cause}", "mend that line", "rehearsal") from error
    finally:
        sys.path.pop()
    raise UserError(f"{path} never calls cli.start", "keep the start of the script that it was copied from")


def task_scripts() -> list[Command]:
    """Those of our trainers that have a task of their own."""
    paths = sorted(commands.shipped_script("train_single.py").parent.glob("train_*.py"))
    trainers = [_with_script(path, [], [], {}) for path in paths if _trainer_file(str(path))]
    return [command for command in trainers if command.declared_options().task]


def read(argv: list[str], own: dict[str, int]) -> Command:
    """Parse a pasted command. The environment variables that it sets take effect in this process.

    `own` maps the calling tool's flags, which may stand anywhere in the command, to their number of values.
    """
    words = _unquoted(argv)
    for at, word in enumerate(words):
        if path := _trainer_file(word):
            return _with_script(path, words[:at], words[at + 1 :], own)
    for word in takewhile(lambda word: not word.startswith("--"), words):
        if word.endswith(".py"):
            raise UsageError(f"{word} does not exist, or is no copy of a trainer", "check its path")
    return Command(argv)


def _with_script(path: Path, before: list[str], after: list[str], own: dict[str, int]) -> Command:
    command = Command([], Source.of(path))
    launchers: dict[Callable[[Command, list[str]], None], list[str]] = {}
    # The arguments of the latest launcher. What stands before the first launcher, such as nohup, is dropped.
    arguments: list[str] = []
    words = iter(before)
    for word in words:
        name = Path(word).name
        # A Slurm job or partition may have a launcher's name, as in `srun -J deepspeed`.
        is_value = bool(arguments) and re.fullmatch(r"-[JpAqC]|--(job.name|partition|account)", arguments[-1])
        flag = word.partition("=")[0].replace("-", "_")[2:]
        if flag in own and word.startswith("--"):
            command.flags.append(word)
            if "=" not in word:
                command.flags += [next(words, "") for _ in range(own[flag])]
        elif assignment := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", word):
            os.environ[assignment[1]] = assignment[2]  # before the script can import torch
        elif name in _LAUNCHERS and not is_value:
            arguments = launchers.setdefault(_LAUNCHERS[name], [])
        elif name == "accelerate" and not is_value:
            raise UsageError(
                "the scripts start their own ranks", "use python and --nproc_per_node, not accelerate launch"
            )
        elif flag in flags_of(Options) and word.startswith("--") and not launchers:
            raise UsageError(f"{word} stands before the script", f"move it behind {path.name}")
        else:
            arguments.append(word)
    for read_launcher, arguments in launchers.items():
        read_launcher(command, arguments)
    command.flags += after
    declared = _declaration(path)
    command.layout = declared.layout
    command.declared_options = declared.options
    return command


def _unquoted(argv: list[str]) -> list[str]:
    """Split up a whole command that was passed in quotes, as one argument."""
    for index, word in enumerate(argv):
        is_a_prompt = index > 0 and argv[index - 1].endswith("prompt")
        if " --" in word and not is_a_prompt:
            try:
                inner = shlex.split(word.replace("\\\n", " "))
            except ValueError:
                continue
            if any(map(_trainer_file, inner)):
                inner = list(takewhile(lambda part: not re.fullmatch(_REDIRECTION, part), inner))
                return [*argv[:index], *inner, *argv[index + 1 :]]
        if _trainer_file(word):
            break
    return argv


def _known(arguments: list[str], *flags: str) -> argparse.Namespace:
    """Parse only these flags of a launcher. The others set its rendezvous and logs, which no check needs."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for names in flags:
        parser.add_argument(*names.split())
    try:
        return parser.parse_known_args(arguments)[0]
    except argparse.ArgumentError as error:
        raise UsageError(str(error), "give the launcher's flag its value") from None


def _count(flag: str, text: str | None) -> int | None:
    if text is not None and not re.fullmatch(r"[1-9]\d{0,5}", text):
        raise UsageError(f"{flag} {text} is not a count from 1 to 999,999", "give the number itself")
    return int(text) if text else None


def _torchrun(command: Command, arguments: list[str]) -> None:
    given = _known(arguments, "--nnodes", "--nproc_per_node --nproc-per-node --nproc")
    command.machines = _count("--nnodes", (given.nnodes or "1").rpartition(":")[2]) or 1  # MIN:MAX
    is_per_gpu = given.nproc_per_node in ("gpu", "auto")
    command.ranks = None if is_per_gpu else _count("--nproc_per_node", given.nproc_per_node or "1")


def _srun(command: Command, arguments: list[str]) -> None:
    given = _known(arguments, "--nodes -N", "--ntasks -n", "--ntasks-per-node", "--gpus-per-node", "--gres")
    command.machines = _count("--nodes", (given.nodes or "1").rpartition("-")[2]) or 1  # MIN-MAX
    tasks = (
        _count("--ntasks-per-node", given.ntasks_per_node)
        or (_count("--ntasks", given.ntasks) or 1) // command.machines
    )
    resources = given.gres.split(",") if given.gres else []
    cards = given.gpus_per_node or next((entry for entry in resources if entry.startswith("gpu")), "")
    gpus = re.search(r"(?:^|:)(\d+)$", cards)  # 4, a100:4 or gpu:a100:4
    command.ranks = tasks if tasks > 1 else None
    command.gpus = _count("--gpus-per-node", gpus[1]) if gpus else None


def _deepspeed(command: Command, arguments: list[str]) -> None:
    gpus = "--num_gpus --num_accelerators --nproc_per_node"
    given = _known(arguments, "--hostfile -H", "--include -i", "--exclude -e", "--num_nodes", gpus)
    hosts = _hostfile(given.hostfile) if given.hostfile else {}
    if given.include:
        hosts = {host: slots or hosts.get(host, []) for host, slots in _slots(given.include).items()}
    for host, slots in _slots(given.exclude or "").items():
        if not hosts.get(host):
            raise UsageError(f"--exclude names {host}, whose GPUs are not known here", "use --include")
        hosts[host] = [slot for slot in hosts[host] if slots and slot not in slots]
        hosts = {name: left for name, left in hosts.items() if left}
    command.machines = _count("--num_nodes", given.num_nodes) or len(hosts) or 1
    sizes = {len(slots) for slots in list(hosts.values())[: command.machines]}
    if len(sizes) > 1 and not given.num_gpus:
        raise UsageError("diagnose.py plans for machines with equally many GPUs", "give deepspeed --num_gpus")
    command.ranks = _count("--num_gpus", given.num_gpus) or max(sizes, default=0) or None
    if list(hosts) == ["localhost"] and hosts["localhost"]:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(hosts["localhost"])


def _slots(text: str) -> dict[str, list[str]]:
    """Parse deepspeed's HOST:0,1@OTHER. A bare host name means all its GPUs, and gets an empty list."""
    parts = (part.partition(":") for part in text.split("@") if part)
    return {host: slots.split(",") if slots else [] for host, _, slots in parts}


def _hostfile(name: str) -> dict[str, list[str]]:
    try:
        text = Path(name).read_text("utf-8-sig", "replace")
    except OSError as error:
        raise UsageError(f"cannot read the hostfile {name}: {error.strerror}", "check its path") from None
    lines = re.findall(r"^\s*([^#\s]+)\s+slots=(\d{1,4})", text, re.MULTILINE)
    return {host: [str(slot) for slot in range(int(count))] for host, count in lines}


_LAUNCHERS = dict.fromkeys(("torchrun", "torch.distributed.run", "torch.distributed.launch"), _torchrun)
_LAUNCHERS |= {"deepspeed": _deepspeed, "srun": _srun}

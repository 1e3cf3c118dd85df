"""Read a training command as people paste it: variables, wrappers, a launcher, the script and its flags."""

import argparse
import os
import re
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from surefit.base import cluster
from surefit.base.commands import installed_name
from surefit.base.errors import UsageError
from surefit.base.flags import Parser
from surefit.options import SCRIPTS, SINGLE, TPU, Options, make_options

_LAUNCHERS = {
    "torchrun": "torchrun",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
}
_LAUNCHERS |= {"deepspeed": "deepspeed", "srun": "srun"}
_WRAPPERS = r"python[\d.]*|nohup|env|time|exec|-[uBOm]"


@dataclass
class Command:
    flags: list[str]
    script: str | None = None  # which of ours it is, or is a copy of
    path: str | None = None  # as it was named
    variables: dict[str, str] = field(default_factory=dict)
    machines: int = 1
    ranks: int | None = None  # on each machine, if the launcher is told

    def options(self, given: dict[str, Any]) -> Options:
        """From the script's flags, and the ranks that its launcher would start."""
        script = self.script or SINGLE
        if self.ranks and (self.ranks > 1 or script not in (SINGLE, TPU)):
            given = {"nproc_per_node": self.ranks} | given
            is_alone = self.ranks * self.machines == 1  # a lone rank starts the rest
            if given["nproc_per_node"] != self.ranks and not is_alone:
                raise cluster.disagreement(given["nproc_per_node"], self.ranks)
        return replace(make_options(script, given), machines=self.machines)


def script_of(word: str) -> str | None:
    """Which trainer this is: by its name, as an installed command, or as a user's copy of it."""
    path = Path(word)
    for script in SCRIPTS:
        if path.name in (script, installed_name(script)):
            return script
    source = path.read_bytes() if path.suffix == ".py" and os.path.isfile(path) else b""
    return next((script for script in SCRIPTS if f'cli.start("{script}"'.encode() in source), None)


def read(argv: list[str], own: dict[str, int]) -> Command:
    """`own` are the flags that may stand anywhere, each with the number of its values."""
    words = _unquoted(argv)
    at = next((index for index, word in enumerate(words) if script_of(word)), None)
    if at is None:
        return Command(argv)
    command = Command([], script_of(words[at]), words[at])
    launchers: dict[str, list[str]] = {}
    arguments = command.flags  # of the latest launcher, once there is one
    before = iter(words[:at])
    for word in before:
        name = Path(word).name
        if (flag := word.partition("=")[0].replace("-", "_")[2:]) in own and word.startswith("--"):
            command.flags += [word, *(next(before, "") for _ in range(own[flag] * ("=" not in word)))]
        elif assignment := re.fullmatch(r"([A-Z_][A-Z_\d]*)=(.*)", word):
            command.variables[assignment[1]] = assignment[2]
        elif name in _LAUNCHERS:
            arguments = launchers.setdefault(_LAUNCHERS[name], [])
        elif name == "accelerate":
            raise UsageError(
                "the scripts start their own ranks", "use python and --nproc_per_node, not accelerate launch"
            )
        elif not re.fullmatch(_WRAPPERS, name):
            arguments.append(word)
    for launcher, arguments in launchers.items():
        {"torchrun": _torchrun, "deepspeed": _deepspeed, "srun": _srun}[launcher](command, arguments)
    command.flags += words[at + 1 :]
    return command


def _unquoted(argv: list[str]) -> list[str]:
    """A whole command may come as one argument."""
    for index, word in enumerate(argv):
        if " --" in word and not (index and argv[index - 1].endswith("prompt")):
            try:
                inner = shlex.split(word.replace("\\\n", " "))
            except ValueError:
                continue
            if any(map(script_of, inner)):
                return [*argv[:index], *inner, *argv[index + 1 :]]
        if script_of(word):
            break
    return argv


def _known(arguments: list[str], *flags: str) -> argparse.Namespace:
    """The launcher's other flags say where its ranks meet and log, which changes nothing that is checked."""
    parser = Parser(add_help=False, allow_abbrev=False)
    for names in flags:
        parser.add_argument(*names.split())
    return parser.parse_known_args(arguments)[0]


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
    gpus = re.search(r"(?:^|:)(\d+)$", given.gpus_per_node or given.gres or "")  # 4, a100:4 or gpu:a100:4
    command.ranks = tasks if tasks > 1 else _count("--gpus-per-node", gpus[1]) if gpus else None


def _deepspeed(command: Command, arguments: list[str]) -> None:
    flags = (
        "--hostfile -H",
        "--include -i",
        "--exclude -e",
        "--num_nodes",
        "--num_gpus --num_accelerators --nproc_per_node",
    )
    given = _known(arguments, *flags)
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
        command.variables["CUDA_VISIBLE_DEVICES"] = ",".join(hosts["localhost"])


def _slots(text: str) -> dict[str, list[str]]:
    """HOST:0,1@OTHER, where a bare name means all its GPUs."""
    parts = (part.partition(":") for part in text.split("@") if part)
    return {host: slots.split(",") if slots else [] for host, _, slots in parts}


def _hostfile(name: str) -> dict[str, list[str]]:
    try:
        text = Path(name).read_text("utf-8-sig", "replace")
    except OSError as error:
        raise UsageError(f"cannot read the hostfile {name}: {error.strerror}", "check its path") from None
    lines = re.findall(r"^\s*([^#\s]+)\s+slots=(\d{1,4})", text, re.MULTILINE)
    return {host: [str(slot) for slot in range(int(count))] for host, count in lines}

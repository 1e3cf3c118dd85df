"""Released module paths that have moved. Importing one gives the very module that took its place."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MODULES = {
    "activations": "planning.activations",
    "attention": "kernels.attention",
    "commands": "base.commands",
    "console": "base.console",
    "diagnosis": "checks.diagnosis",
    "display": "checks.display",
    "errors": "base.errors",
    "export": "output.export",
    "families": "architectures.families",
    "flags": "base.flags",
    "folder": "output.folder",
    "generate_options": "generation.options",
    "identity": "output.identity",
    "launch": "base.launch",
    "lora": "architectures.lora",
    "loss": "kernels.loss",
    "machine": "base.machine",
    "matmul": "kernels.matmul",
    "monitor": "output.monitor",
    "planner": "planning.planner",
    "pretrained": "architectures.pretrained",
    "prompts": "generation.prompts",
    "ranks": "base.ranks",
    "remedies": "planning.remedies",
    "scoring": "generation.scoring",
    "shards": "kernels.shards",
    "stages": "planning.stages",
    "storage": "base.storage",
    "weights": "architectures.weights",
}


def module(old: str) -> ModuleType:
    return import_module(f"surefit.{MODULES[old]}")


class Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        package, _dot, old = name.partition(".")
        return ModuleSpec(name, self) if package == "surefit" and old in MODULES else None

    def exec_module(self, placeholder: ModuleType) -> None:
        sys.modules[placeholder.__name__] = module(placeholder.__name__.removeprefix("surefit."))

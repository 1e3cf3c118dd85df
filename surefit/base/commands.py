"""Find the scripts and files that ship with surefit, and run the scripts as installed commands."""

import os
import runpy
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

FOLDERS = ("ds_configs", "examples")
_PACKAGE = Path(__file__).parent.parent


# Shipped files are found by name, so that the paths in surefit's messages work from any folder.


def shipped_path(name: str) -> Path:
    """The user's own file if there is one, or else the shipped file of that name."""
    path = Path(name).expanduser()
    if os.path.lexists(path) or str(path.parent) not in FOLDERS:
        return path
    places = (_PACKAGE / path, _PACKAGE.parent / path)  # installed, and in a clone
    return next(filter(os.path.isfile, places), path)


def shipped_script(name: str) -> Path:
    """The path of one of our scripts: beside the running script, or else beside the package."""
    found = find_spec(Path(name).stem)
    return Path(found.origin) if found and found.origin else _PACKAGE.parent / name


# The installed commands. Each runs its script exactly as `python SCRIPT` would.


def how_to_run(script: str) -> str:
    """The command to show in advice. A user of the installed commands may have no script file to run."""
    is_installed = any(Path(word).name.startswith("surefit-") for word in sys.orig_argv[1:2])
    if is_installed:
        return "surefit-" + Path(script).stem.replace("_", "-")
    return f"python {script}"


def __getattr__(script: str) -> Callable[[], None]:
    """pyproject.toml names each command's script as an attribute of this module."""
    if script.startswith("_"):
        raise AttributeError(script)
    return partial(_run, script)


def _run(script: str) -> None:
    runpy.run_module(script, run_name="__main__", alter_sys=True)

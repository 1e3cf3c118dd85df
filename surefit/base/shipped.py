"""The files that come with surefit, so that the names in its messages work from any folder."""

import os
from importlib.util import find_spec
from pathlib import Path

FOLDERS = ("ds_configs", "examples")
_PACKAGE = Path(__file__).parent.parent


def resolve(name: str) -> Path:
    """The user's own file if there is one, or else the shipped file of that name."""
    path = Path(name).expanduser()
    if os.path.lexists(path) or str(path.parent) not in FOLDERS:
        return path
    places = (_PACKAGE / path, _PACKAGE.parent / path)  # installed, and in a clone
    return next(filter(os.path.isfile, places), path)


def script(name: str) -> Path:
    """One of our scripts: the one beside the running script, or else the one beside the package."""
    found = find_spec(Path(name).stem)
    return Path(found.origin) if found and found.origin else _PACKAGE.parent / name

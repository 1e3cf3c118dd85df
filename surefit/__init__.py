"""What must be identical in every surefit script. The modules at this level are what scripts call."""

import sys
from types import ModuleType

from surefit import old_names

__version__ = "0.2.0.dev0"

sys.meta_path.insert(0, old_names.Finder())


def __getattr__(name: str) -> ModuleType:
    if name not in old_names.MODULES:
        raise AttributeError(f"module 'surefit' has no attribute {name!r}")
    return old_names.module(name)

"""The libraries that surefit needs, and what to tell a user who lacks one. None is imported here."""

import shlex
import sys
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec

from surefit import __version__
from surefit.base.errors import UserError

# What pip must be asked for, by the name that is imported. Any other library goes by its own name.
REQUIREMENTS = {
    "torch": "torch>=2.11",
    "transformers": "transformers>=5.17",
    "deepspeed": "deepspeed==0.20.3",
    "bitsandbytes": "bitsandbytes>=0.50",
    "jax": "jax>=0.10,<0.12",
    "chardet": "chardet>=7.8",
    "orbax": "orbax-checkpoint",
    "yaml": "pyyaml",
    "math_verify": "math-verify",
    "lm_eval": "lm-eval>=0.4.13",
}
ESSENTIAL = ("torch", "transformers", "psutil", "rich", "xopen", "xxhash")  # pip installs the rest with these
INSTALL_TPU_DRIVER = 'pip install "jax[tpu]>=0.10,<0.12"'
# The versions of these are checked, since an unsupported release fails late, or silently.
_CHECKED = ("torch", "transformers", "deepspeed", "bitsandbytes", "chardet")


def install_command(*modules: str) -> str:
    return shlex.join(["pip", "install", *(REQUIREMENTS.get(module, module) for module in modules)])


def lacking(*modules: str) -> list[str]:
    """The modules that are not installed, or whose release is known not to work."""
    return [module for module in modules if not find_spec(module) or _wrong_version(module)]


def require(feature: str, *modules: str) -> None:
    if missing := lacking(*modules):
        described = [
            f"{REQUIREMENTS[module]} (this is {_wrong_version(module)})" if find_spec(module) else module
            for module in missing
        ]
        raise UserError(f"{feature} needs {', '.join(described)}", install_command(*missing))


def _wrong_version(module: str) -> str | None:
    """The installed version, if it does not meet the requirement."""
    if module not in _CHECKED:
        return None
    with suppress(ImportError):  # the version is not recorded, or `packaging` is not installed
        from packaging.requirements import Requirement
        from packaging.version import Version

        installed = metadata.version(module)
        release = Version(installed).base_version  # vendors' images carry builds such as 2.11.0a0+git
        return None if release in Requirement(REQUIREMENTS[module]).specifier else installed
    return None


def versions() -> dict[str, str]:
    found = {"python": sys.version.split()[0], "surefit": __version__}
    for name in (
        "torch",
        "transformers",
        "tokenizers",
        "datasets",
        "peft",
        "bitsandbytes",
        "deepspeed",
        "jax",
    ):
        with suppress(metadata.PackageNotFoundError):
            # An imported torch also tells which CUDA it was built for.
            found[name] = str(getattr(sys.modules.get(name), "__version__", None) or metadata.version(name))
    return found


def describe_versions() -> str:
    return ", ".join(f"{name} {version}" for name, version in versions().items())

"""Turn a model's name into a local folder. For a Hub model, that folder holds exactly one commit.

The Hub is asked once for each name. Everything else reads the folder, so a commit that lands later
cannot be mixed in, and an outage cannot be mistaken for a file that the model lacks.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants, hf_hub_download, model_info
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from surefit.base import console, storage
from surefit.base.errors import UserError, first_line

TEMPLATES = "additional_chat_templates"
TERMS = ("readme.md", "*licen[cs]e*", "notice*", "copying*", "use_policy*")  # no loader reads these
_DESCRIPTION = (
    "*.json", "*.txt", "*.py", "*.jinja", "*.model", "*.tiktoken", "*.spm", "*.codes", "*token*", "*vocab*",
    *TERMS,
)  # fmt: skip
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_LOGIN = "log in with `hf auth login`, or set HF_TOKEN"


class Snapshot(NamedTuple):
    folder: Path  # in the Hub's cache, named after the commit
    files: Collection[str]  # every file of the commit, downloaded or not
    failure: Exception | None = None  # why the Hub gave no list of files, if only the cache is used


_commits: dict[str, str] = {}  # by NAME@REVISION
_snapshots: dict[tuple[str, str], Snapshot] = {}  # by name and commit


def commits() -> dict[str, str]:
    """The commit that each NAME@REVISION stands for in this process."""
    return dict(_commits)


def pin(recorded: dict[str, str]) -> None:
    """Use the commits of an earlier run, whatever has landed on the Hub since, and forget others."""
    _commits.clear()
    _commits.update(recorded)


def matches(file: str, patterns: Collection[str]) -> bool:
    return any(fnmatch(file.lower(), pattern) for pattern in patterns)


def folder(name: str, revision: str | None = None) -> Path:
    """The local folder with the config, the tokenizer and other small files.

    `weight_files` adds the weights.
    """
    return Path(name) if os.path.exists(name) else _snapshot(name, revision).folder


def commit_of(name: str | None, revision: str | None = None) -> str | None:
    """The commit that a name stands for. None unless the name has been found on the Hub, or in its cache."""
    return _commits.get(f"{name}@{revision or 'main'}")


def has_whole_model(name: str, revision: str | None = None) -> bool:
    """Whether the folder or Hub repository has a config and weights, downloaded or not."""
    files = {path.name for path in folder(name, revision).glob("*")}
    if not os.path.exists(name):
        files.update(_snapshot(name, revision).files)
    return "config.json" in files and any({whole, f"{whole}.index.json"} & files for whole in _WEIGHTS)


def weight_files(
    name: str, revision: str | None = None, download: bool = True, adapter: bool = False
) -> list[Path] | None:
    """All the shards of a model or an adapter, or None if it has no weights or lacks a shard."""
    home = folder(name, revision)
    snapshot = _snapshot(name, revision) if download and not os.path.exists(name) else None
    listed = snapshot.files if snapshot else ()
    for whole in _ADAPTER_WEIGHTS if adapter else _WEIGHTS:
        index = storage.read_json(home / f"{whole}.index.json").get("weight_map", {})
        is_one_file = whole in listed or (home / whole).is_file()
        files = [whole] if is_one_file else sorted(set(index.values()))
        if files:
            break
    for file in files:
        if file in listed:
            _download(name, home.name, file)
    if files and all((home / file).is_file() for file in files):
        return [home / file for file in files]
    if snapshot and snapshot.failure:
        raise _refusal(f"the weights of {name} are not downloaded", name, snapshot.failure, "missing-weights")
    return None


def _snapshot(name: str, revision: str | None) -> Snapshot:
    wanted = commit_of(name, revision) or revision or "main"
    snapshot = _snapshots.get((name, wanted)) or _resolve(name, wanted)
    _commits[f"{name}@{revision or 'main'}"] = snapshot.folder.name
    _snapshots[name, snapshot.folder.name] = snapshot
    return snapshot


def _resolve(name: str, revision: str) -> Snapshot:
    cache = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    reference = cache / "refs" / revision
    try:
        # Unlike a download, this call does not retry, so a machine with no network gets to its cache at once.
        info = model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except HFValidationError:
        message = f"{name} does not exist, and is not a Hub name"
        raise UserError(message, "check the path, or give a name such as EleutherAI/pythia-70m") from None
    except Exception as error:  # the Hub and its HTTP client each raise their own kinds
        commit = reference.read_text().strip() if reference.is_file() else revision
        if (cache / "snapshots" / commit).is_dir():
            return Snapshot(cache / "snapshots" / commit, (), error)
        wanted = name if revision == "main" else f"revision {revision} of {name}"
        raise _refusal(f"{wanted} is neither a folder nor downloaded", name, error) from None

    commit = str(info.sha)
    files = {file.rfilename for file in info.siblings or ()}
    for file in sorted(files):
        if os.path.dirname(file) in ("", TEMPLATES) and matches(file, _DESCRIPTION):
            try:
                _download(name, commit, file)
            except UserError as error:
                if not matches(file, TERMS):
                    raise
                console.warn(f"{error.message}; an export will lack that file")
    if revision != commit:
        with suppress(OSError):  # a shared cache may be read-only
            reference.parent.mkdir(parents=True, exist_ok=True)
            # The reference is written last, so that an offline run never finds a half-downloaded commit.
            reference.write_text(commit)
    return Snapshot(cache / "snapshots" / commit, files)


def _download(name: str, commit: str, file: str) -> None:
    try:
        hf_hub_download(name, file, revision=commit)
    except Exception as error:  # a broken download raises the HTTP client's own kind
        check = "missing-weights" if file.endswith((".safetensors", ".bin")) else ""
        raise _refusal(f"cannot download {file} of {name}", name, error, check) from None


def _refusal(problem: str, name: str, error: BaseException, check: str = "") -> UserError:
    # A failed download reports a file that is missing from the cache. The reason is the error behind it.
    while error.__cause__ and not hasattr(error, "response"):
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, GatedRepoError):
        cause = "it is gated"
        fix = f"accept its terms at https://huggingface.co/{name}, then {_LOGIN}"
    elif isinstance(error, RevisionNotFoundError):
        cause = "the Hub has no such revision"
        fix = "check --model_revision"
    elif isinstance(error, RepositoryNotFoundError):
        cause = "the Hub shows no such model"
        fix = f"check the name; if the model is private, get access to it, then {_LOGIN}"
    elif status in (401, 403):
        cause = f"the Hub refuses access ({status})"
        fix = "give your token the right to read this repository, at https://huggingface.co/settings/tokens"
    elif isinstance(error, OfflineModeIsEnabled):
        cause = "HF_HUB_OFFLINE is set"
        fix = "check the name, or unset that variable"
    elif status:
        cause = f"the Hub answers with error {status}"
        fix = "run the same command again later"
    else:
        cause = f"the transfer from the Hub failed ({first_line(error)})"
        fix = "check the network and the free disk space, then run the same command again"
    return UserError(f"{problem}: {cause}", fix, check)

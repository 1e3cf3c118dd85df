"""Put a finished run's export on the Hub: python -m surefit.output.upload OUTPUT_DIR NAME [--public]"""

import argparse
import json
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import LocalTokenNotFoundError, RepositoryNotFoundError

from surefit import cli
from surefit.architectures import adapters
from surefit.base import console, storage
from surefit.base.errors import UserError, first_line
from surefit.options import Options
from surefit.output import description, folder
from surefit.output.card import shortened
from surefit.record import RUN, Record

_LOGIN = "log in with `hf auth login`, or set HF_TOKEN, with a token that may write there"
_WEIGHTS = re.compile(
    r"(adapter_|pytorch_)?model[^/]*\.(safetensors|bin)(\.index\.json)?|adapter_config\.json"
)


@contextmanager
def _as_user_error(problem: str, fix: str = "") -> Iterator[None]:
    """Turn any failure of a request to the Hub into a `UserError`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the Hub and its HTTP client each raise their own kinds
        status = getattr(getattr(error, "response", None), "status_code", None)
        is_denied = status in (401, 403) or isinstance(error, LocalTokenNotFoundError)
        cause = f"the Hub answers with error {status}" if status else first_line(error)
        if reason := getattr(error, "server_message", None):  # such as a full quota
            cause += f": {reason}"
        usual = _LOGIN if is_denied else "check the name and the network"
        raise UserError(f"{problem}: {cause}", fix or usual, "hub") from None


def wanted(opts: Options) -> tuple[str, bool]:
    """The repository's name, and whether it is to be private."""
    name = opts.hub_model_id or Path(opts.output_dir).expanduser().resolve().name
    return name, opts.hub_private_repo is not False


def repository(name: str, private: bool, creates: bool = False) -> str:
    """The repository's full name, if the user may write to it. For a new one, only creating it is proof."""
    api = HfApi()
    with _as_user_error(f"cannot write to {name} on the Hub"):
        user = api.whoami()
        name = name if "/" in name else f"{user['name']}/{name}"
        owners = {each["name"].lower() for each in (user, *user.get("orgs", ()))}
        if creates:
            api.create_repo(name, private=private, exist_ok=True)
        try:
            if private and not api.model_info(name).private:
                fix = "choose another --hub_model_id, or pass --hub_private_repo false"
                raise UserError(f"{name} exists, and everyone can read it", fix, "hub")
            api.auth_check(name, write=True)
            return name
        except RepositoryNotFoundError:
            if creates:
                raise
    is_reading = user.get("auth", {}).get("accessToken", {}).get("role") == "read"
    if is_reading or name.partition("/")[0].lower() not in owners:
        raise UserError(f"the token of {user['name']} may not create {name}", _LOGIN, "hub")
    return name


def _files(home: Path) -> dict[str, Path | bytes]:
    """The files to upload: the export, without the script and without the adapter beside a merged model."""
    record = Record.read(home / RUN)
    if not (record and record.finished):
        raise UserError(f"{home} holds no finished run", "let the run end, or name its --output_dir", "hub")
    names = [name for name in record.exported if name not in ("adapter", folder.SCRIPT)]
    names += [name for name in record.written or () if name.partition("/")[0] in names]
    files: dict[str, Path | bytes] = {name: home / name for name in names if not (home / name).is_dir()}
    if adapters.CONFIG in files:  # a local base's path may name the user
        settings = storage.read_json(home / adapters.CONFIG)
        settings["base_model_name_or_path"] = shortened(settings["base_model_name_or_path"] or "")
        files[adapters.CONFIG] = json.dumps(settings, indent=2).encode()
    return files


def _is_outdated(name: str, home: Path) -> bool:
    """Whether an earlier upload's file must go: it would load with the new model, or give it other terms."""
    if description.is_for_readers(name):
        return not (home / name).exists()  # the user's own README or licence stays
    return bool(_WEIGHTS.fullmatch(name)) or description.is_known(name)


def upload(home: Path, name: str, private: bool) -> None:
    """Upload in one commit, so that the repository never holds half of a model."""
    files = _files(home)
    api = HfApi()
    command = ["python", "-m", "surefit.output.upload", str(home), name]
    if not private:
        command.append("--public")
    fix = f"the model is safe in {home}; to repeat the upload: {shlex.join(command)}"
    try:
        name = repository(name, private, creates=True)
    except UserError as error:
        raise UserError(error.message, f"{error.fix}; {fix}", "hub") from None
    with _as_user_error(f"the upload to {name} failed", fix):
        there = {file.rfilename for file in api.model_info(name).siblings or ()}
        outdated = sorted(name for name in there - set(files) if _is_outdated(name, home))
        changes: list = [
            *map(CommitOperationDelete, outdated),
            *(CommitOperationAdd(*each) for each in files.items()),
        ]
        api.create_commit(name, changes, commit_message="Upload a model trained with surefit")
    message = f"uploaded to {api.endpoint}/{name}"
    if private:
        message += ", which is private"
    console.say(message)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("name")
    parser.add_argument("--public", action="store_true")
    asked = parser.parse_args()
    with cli.messages():
        upload(asked.output_dir, asked.name, not asked.public)

"""The runs that led to a model, oldest first.

run.json holds them with their paths. The export holds them without, so that they travel with the model.
"""

from pathlib import Path
from typing import Any

from surefit.architectures import pretrained
from surefit.base import storage
from surefit.output.folder import record_of

FILE = "descent.json"
Stage = dict[str, Any]


def stage_of(record: dict[str, Any]) -> Stage:
    """From a run.json of any release."""
    options = record["options"]

    def found(name: str | None) -> str | None:
        path = Path(record.get("directory", "."), name or "")
        return str(path.resolve()) if name and path.exists() else name

    base, revision = options.get("model_name_or_path"), options.get("model_revision") or "main"
    return {
        "base": found(base),
        "commit": record.get("commits", {}).get(f"{base}@{revision}"),
        "adapter": found(options.get("adapter")),
        "script": (record.get("source") or {}).get("name") or options.get("script"),
        "data": options.get("mix") or [options.get("train_file") or options.get("dataset_name")],
        "data_hash": record["identity"]["fixed"]["data"],
    }


def of(record: dict[str, Any], seen: frozenset[str] = frozenset()) -> list[Stage]:
    """The runs before this one. An earlier release did not record them, so they are looked up."""
    return record.get("descent") or before(stage_of(record), seen)


def before(stage: Stage, seen: frozenset[str] = frozenset()) -> list[Stage]:
    """The runs that made the model which this one started from."""
    name = stage["adapter"] or stage["base"]
    if not name or name in seen:
        return []
    if record := record_of(name):
        return [*of(record, seen | {name}), stage_of(record)]
    path = pretrained.local_file(name, FILE, None if stage["adapter"] else stage["commit"])
    return storage.read_json(path).get("runs", []) if path else []

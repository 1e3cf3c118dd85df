"""The runs that led to a model, oldest first.

run.json holds them with their paths. The export holds them without, so that they travel with the model.
"""

from pathlib import Path
from typing import Any

from surefit.architectures import pretrained
from surefit.base import storage
from surefit.record import Record, record_of

FILE = "descent.json"
Stage = dict[str, Any]


def stage_of(record: Record) -> Stage:
    options = record.options

    def found(name: str | None) -> str | None:
        path = Path(record.directory, name or "")
        return str(path.resolve()) if name and path.exists() else name

    base, revision = options.get("model_name_or_path"), options.get("model_revision") or "main"
    return {
        "base": found(base),
        "commit": record.commits.get(f"{base}@{revision}"),
        "adapter": found(options.get("adapter")),
        "script": (record.source or {}).get("name") or options.get("script"),
        "data": options.get("mix") or [options.get("train_file") or options.get("dataset_name")],
        "data_hash": record.data_hash,
    }


def of(record: Record, seen: frozenset[str] = frozenset()) -> list[Stage]:
    """The runs before this one. If it has not recorded them, they are looked up."""
    return before(stage_of(record), seen) if record.descent is None else record.descent


def before(stage: Stage, seen: frozenset[str] = frozenset()) -> list[Stage]:
    """The runs that made the model which this one started from."""
    name = stage["adapter"] or stage["base"]
    if not name or name in seen:
        return []
    if record := record_of(name):
        return [*of(record, seen | {name}), stage_of(record)]
    path = pretrained.local_file(name, FILE, None if stage["adapter"] else stage["commit"])
    return storage.read_json(path).get("runs", []) if path else []

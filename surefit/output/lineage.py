"""A model's lineage: the runs that led to it, oldest first. Each run is summed up as a `Stage`.

run.json holds the stages with their full paths. The export holds a copy without private paths, so that the
lineage travels with the model.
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

    def resolved(name: str | None) -> str | None:
        path = Path(record.directory, name or "")
        return str(path.resolve()) if name and path.exists() else name

    base = options.get("model_name_or_path")
    revision = options.get("model_revision") or "main"
    return {
        "base": resolved(base),
        "commit": record.commits.get(f"{base}@{revision}"),
        "adapter": resolved(options.get("adapter")),
        "script": (record.source or {}).get("name") or options.get("script"),
        "data": options.get("mix") or [options.get("train_file") or options.get("dataset_name")],
        "data_hash": record.data_hash,
    }


def of(record: Record, seen: frozenset[str] = frozenset()) -> list[Stage]:
    """The runs that came before the run of `record`. If the record lacks them, they are looked up."""
    return before(stage_of(record), seen) if record.descent is None else record.descent


def before(stage: Stage, seen: frozenset[str] = frozenset()) -> list[Stage]:
    """The runs that made the model which `stage` started from. `seen` guards against a cycle."""
    name = stage["adapter"] or stage["base"]
    if not name or name in seen:
        return []
    if record := record_of(name):
        return [*of(record, seen | {name}), stage_of(record)]
    path = pretrained.local_file(name, FILE, None if stage["adapter"] else stage["commit"])
    return storage.read_json(path).get("runs", []) if path else []

"""The file that a run was started from, and whether it is still as we wrote it."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

# The trainers of every release, and of this one. A test gives the new hash when one of them changes.
UNEDITED = {
    "0.1": "f66687995f63 38daf3f49c0a 238ba6b02a63 42bb2cfc5466 37e75299d58d",
    "now": "4003a5e7d9f1 21f481ec739d 619742081823 c8f6f9d153e2 f5179faded32",
}


class Source(NamedTuple):
    path: str
    hash: str

    @staticmethod
    def of(path: str | Path) -> "Source":
        lines = Path(path).read_bytes().splitlines()  # an editor may change line ends, and nothing else
        return Source(str(path), hashlib.sha256(b"\n".join(lines)).hexdigest()[:12])

    @property
    def is_edited(self) -> bool:
        return not any(self.hash in hashes.split() for hashes in UNEDITED.values())

    @property
    def is_current(self) -> bool:
        return self.hash in UNEDITED["now"].split()

    def as_record(self) -> dict[str, Any]:
        return {"name": Path(self.path).name, "hash": self.hash, "edited": self.is_edited}


def differs(then: dict[str, Any] | None, now: Source | None) -> bool:
    """Whether another script wrote this record. Unedited ones all train the same model, and count as one."""
    if not (then and now) or then["hash"] == now.hash:
        return False
    return then["edited"] or now.is_edited

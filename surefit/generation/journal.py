"""Store answers as they come, so that a stopped job resumes and a new metric needs no new answers."""

import json
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from surefit.base import storage
from surefit.base.errors import UserError
from surefit.data.requests import Answer, Request
from surefit.generation.speaker import Speaker


class Journal:
    """An SQLite file that stores each answer under a hash of everything that decides that answer.

    With no path, the file is temporary.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        with self._writing():
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(path or "", isolation_level=None)
            self._db.execute("PRAGMA synchronous = OFF")  # a killed process still leaves whole entries
            self._db.execute("CREATE TABLE IF NOT EXISTS kept (key TEXT PRIMARY KEY, value TEXT)")

    @contextmanager
    def _writing(self, path: Path | None = None) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            # Exactly this class means a corrupt file. Its subclasses are about the disk and about locks.
            if type(error) is sqlite3.DatabaseError:
                raise self._damaged() from None
            message = f"cannot write {path or self.path}: {getattr(error, 'strerror', None) or error}"
            raise UserError(
                message, "free some space or choose another place; the same command goes on"
            ) from None

    def _damaged(self) -> UserError:
        fix = "delete it and the files that were written with it, or choose another place for them"
        return UserError(f"{self.path}, which keeps the answers so far, is damaged", fix)

    def get(self, *key: Any) -> Any:
        try:
            query = self._db.execute("SELECT value FROM kept WHERE key = ?", [storage.hash_value(key)])
            found = query.fetchone()
            return found and json.loads(found[0])
        except (sqlite3.Error, ValueError, TypeError):
            raise self._damaged() from None

    def put(self, value: Any, *key: Any) -> None:
        with self._writing():
            self._db.execute("REPLACE INTO kept VALUES (?, ?)", [storage.hash_value(key), json.dumps(value)])

    def answer(self, speaker: Speaker, row: Request) -> Answer | None:
        kept = self.get(*_key(speaker, row))
        return kept and Answer(**kept)

    def fill(self, speaker: Speaker, rows: Sequence[Request]) -> Iterator[Request]:
        """Generate an answer for each row that has none yet, and yield the row once its answer is stored."""
        if new := [row for row in rows if not self.answer(speaker, row)]:
            for row, answer in speaker.answer(new):
                self.put(asdict(answer), *_key(speaker, row))
                yield row

    def fill_bits(self, speaker: Speaker, rows: Sequence[Request]) -> Iterator[Request]:
        """Score each reference that has no score yet, and yield the row once its score is stored."""
        for row, bits in speaker.bits(row for row in rows if self.get(*_bits_key(speaker, row)) is None):
            self.put(bits, *_bits_key(speaker, row))
            yield row

    def with_bits(self, speaker: Speaker, row: Request) -> Answer:
        """The row's answer, if it has one, with the bits of its reference."""
        list(self.fill_bits(speaker, [row]))
        return replace(self.answer(speaker, row) or Answer(), bits=self.get(*_bits_key(speaker, row)))

    def has_written(self, path: Path) -> bool:
        return path.is_file() and bool(self.get("file", storage.hash_file(path)))

    def require_ours(self, path: Path, flag: str) -> None:
        """Refuse to overwrite a file that this journal did not write, or that was changed since.

        Such a file may hold hours of work, or be the input.
        """
        if path.exists() and not self.has_written(path):
            raise UserError(f"cannot create {path}: it exists", f"move it away, or choose another {flag}")
        with self._writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)

    def write(self, path: Path, writer: Callable[[Path], object], flag: str) -> None:
        """Replace the file atomically, and record its hash so that a rerun may replace it again."""
        with self._writing(path), storage.replacing(path) as partial:
            writer(partial)
            self.put(True, "file", storage.hash_file(partial))
            self.require_ours(path, flag)


def _bits_key(speaker: Speaker, row: Request) -> list[Any]:
    return ["bits", speaker.identity, row.prompt, row.settings, row.reference]


def _key(speaker: Speaker, row: Request) -> list[Any]:
    opts = speaker.opts
    drawn = [opts.seed, row.number] if opts.do_sample else None
    if drawn and row.sample:  # sample 0 has no number, so it is the answer that a job with one sample gets
        drawn.append(row.sample)
    return [speaker.identity, opts.decoding(), opts.labels, drawn, row.prompt, row.settings]

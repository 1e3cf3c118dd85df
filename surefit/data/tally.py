"""Count the problems met while rows are read and tokenized, and remember where each kind first occurred."""

from collections.abc import Iterator
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any, NamedTuple

from surefit.base.console import counted
from surefit.base.errors import Finding, Reject, UserError

# Kinds of entries. Some are named as KIND:SUBJECT, such as "unread:url" or "left-out:have an empty answer".
READ, TOKENIZED, BROKEN, LEFT_OUT, NO_DATA = "read", "tokenized", "broken", "left-out", "no-data"
HIDDEN, BLANK = "are hidden in the workbook", "have an empty answer"
NEARLY_ALL, FEWEST_ROWS = 0.95, 5  # in fewer rows than this, all may be alike by chance
CHECK_THE_ANSWERS = "check --response_column, and how the file was made"
SHOWN = 5  # the most findings of one kind that are kept to be shown


class NoData(UserError):
    """A file is empty, or is one JSON object of metadata. That is an error only if no other file has rows."""


def place(path: Path | str, line: int) -> str:
    """A file and line as messages name them. Line 0 stands for the whole file."""
    return f"{path}, line {line}" if line else str(path)


class Flaw(NamedTuple):
    name: str  # the SUBJECT of a kind that is named KIND:SUBJECT
    count: int  # type: ignore[assignment]
    rows: int  # the number of rows in all, with or without this flaw
    where: str  # the place of the first occurrence
    seen: str  # the text that showed the flaw there

    def told(self, what: str) -> str:
        return f"{self.count:,} of {self.rows:,} rows {what} (first: {self.where})"


class Tally:
    """Counts of rows and of problems, by kind. `entries` can be saved as JSON.

    `reject` is also called with the error of each broken row, and may raise that error.
    """

    def __init__(self, reject: Reject | None = None) -> None:
        self.entries: dict[str, dict[str, Any]] = {}
        self._reject = reject

    def add(self, kind: str, path: Path | str = "", line: int = 0, seen: str = "", count: int = 1) -> None:
        if kind not in self.entries:
            self.entries[kind] = {"count": 0, "path": str(path), "line": line, "seen": seen, "findings": []}
        self.entries[kind]["count"] += count

    def tell(self, kind: str, finding: Finding) -> None:
        """Count a problem that has a message of its own, and keep the first few messages."""
        self.add(kind)
        if self.count(kind) <= SHOWN:
            self.entries[kind]["findings"].append(astuple(finding))

    def reject(self, error: UserError) -> None:
        self.tell(BROKEN, error.finding())
        if self._reject:
            self._reject(error)

    def join(self, entries: dict[str, dict[str, Any]], paths: dict[str, str]) -> None:
        """Add the saved tally of later files. `paths` maps each file's saved path to its present one."""
        for kind, entry in entries.items():
            self.add(kind, paths.get(entry["path"], ""), entry["line"], entry["seen"], entry["count"])
            findings = self.entries[kind]["findings"]
            findings += entry["findings"][: SHOWN - len(findings)]

    def count(self, kind: str) -> int:
        return self.entries[kind]["count"] if kind in self.entries else 0

    def flaws(self, kind: str) -> Iterator[Flaw]:
        for key, entry in self.entries.items():
            own_kind, _, name = key.partition(":")
            if own_kind == kind:
                where = place(entry["path"], entry["line"])
                yield Flaw(name, entry["count"], self.count(TOKENIZED), where, entry["seen"])

    def left_out(self) -> list[Flaw]:
        """Each reason for which rows were left out, counted against all rows, including the broken ones."""
        return [flaw._replace(rows=self.count(READ) + self.count(BROKEN)) for flaw in self.flaws(LEFT_OUT)]

    def _findings(self, kind: str) -> list[Finding]:
        return [Finding(*saved) for saved in self.entries[kind]["findings"]]

    def report(self, skips_broken: bool, has_rows: bool) -> list[Finding]:
        """What the user should know. Raises if no row was read, or if broken rows may not be skipped."""
        count = self.count(BROKEN)
        if not count:
            return self.notes()
        first = self._findings(BROKEN)
        if skips_broken and has_rows:
            message = f"{count:,} broken rows are left out (first: {first[0].message})"
            fix = "a new run without --skip_bad_rows lists more of them"
            return [Finding("bad-data", "warning", message, fix), *self.notes()]
        lines = [each.message for each in first]
        fixes = [each.fix for each in first]
        if count > SHOWN:
            lines.append("and so on")
        if count > 1:
            lines.insert(0, f"{count:,} rows are broken:")
        if has_rows:
            fixes.append("--skip_bad_rows goes on without them")
        raise UserError("\n  ".join(lines), "; ".join(dict.fromkeys(fixes)), first[0].id)

    def notes(self) -> list[Finding]:
        """The findings about everything but broken rows. Raises if there was nothing to read."""
        left_out = list(map(_of_left_out, self.left_out()))
        if self.count(READ) + self.count(BROKEN) == sum(flaw.count for flaw in self.left_out()):
            causes = left_out or self._findings(NO_DATA)[:1]
            fix = causes[0].fix or "give rows that can be learned"
            raise NoData("; ".join(each.message for each in causes), fix, causes[0].id)
        return self.remarks() + left_out

    def remarks(self) -> list[Finding]:
        """The findings about whole files, such as their encodings."""
        notes = []
        for kind, entry in self.entries.items():
            if kind != BROKEN and entry["findings"]:
                first = self._findings(kind)[0]
                count = entry["count"]
                if kind == NO_DATA:
                    message = f"{counted(count, 'file')} with no data to read left out; {first.message}"
                    first = Finding("bad-data", "note", message)
                elif count > 1:
                    first = replace(first, message=f"{first.message}; and {count - 1:,} more like it")
                notes.append(first)
        return notes


def _of_left_out(flaw: Flaw) -> Finding:
    message = flaw.told(f"{flaw.name} and are left out")
    if flaw.name == BLANK and flaw.count == flaw.rows:
        return Finding("answers", "error", message, CHECK_THE_ANSWERS)
    fix = f"to learn them as they are, add --ignore_field {flaw.seen}" if flaw.seen else ""
    return Finding("bad-data", "note", message, fix)

"""Every problem that is met while rows are read and tokenized: its kind, its count and its first place."""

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
SHOWN = 5  # findings of one kind


class NoData(UserError):
    """A file is empty, or is one JSON object that describes others. Beside other files, that is no fault."""


def place(path: Path | str, line: int) -> str:
    """The line is 0 for a whole file."""
    return f"{path}, line {line}" if line else str(path)


class Flaw(NamedTuple):
    name: str  # its subject, if its kind has several
    count: int  # type: ignore[assignment]
    rows: int  # in all
    where: str  # it was first met
    seen: str

    def told(self, what: str) -> str:
        return f"{self.count:,} of {self.rows:,} rows {what} (first: {self.where})"


class Tally:
    """`reject` is told of each broken row too, and may raise it. `entries` can be saved as JSON."""

    def __init__(self, reject: Reject | None = None) -> None:
        self.entries: dict[str, dict[str, Any]] = {}
        self._reject = reject

    def add(self, kind: str, path: Path | str = "", line: int = 0, seen: str = "", count: int = 1) -> None:
        if kind not in self.entries:
            self.entries[kind] = {"count": 0, "path": str(path), "line": line, "seen": seen, "findings": []}
        self.entries[kind]["count"] += count

    def tell(self, kind: str, finding: Finding) -> None:
        """For a problem that has a message of its own."""
        self.add(kind)
        if self.count(kind) <= SHOWN:
            self.entries[kind]["findings"].append(astuple(finding))

    def reject(self, error: UserError) -> None:
        self.tell(BROKEN, error.finding())
        if self._reject:
            self._reject(error)

    def join(self, entries: dict[str, dict[str, Any]], paths: dict[str, str]) -> None:
        """Add a saved tally of later files. `paths` gives the present path of each."""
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
        """These are counted among all the rows that were met."""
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
        lines, fixes = [each.message for each in first], [each.fix for each in first]
        if count > SHOWN:
            lines.append("and so on")
        if count > 1:
            lines.insert(0, f"{count:,} rows are broken:")
        if has_rows:
            fixes.append("--skip_bad_rows goes on without them")
        raise UserError("\n  ".join(lines), "; ".join(dict.fromkeys(fixes)), first[0].id)

    def notes(self) -> list[Finding]:
        """Of all but the broken rows. Raises if there was nothing to read."""
        left_out = list(map(_of_left_out, self.left_out()))
        if self.count(READ) + self.count(BROKEN) == sum(flaw.count for flaw in self.left_out()):
            causes = left_out or self._findings(NO_DATA)[:1]
            fix = causes[0].fix or "give rows that can be learned"
            raise NoData("; ".join(each.message for each in causes), fix, causes[0].id)
        return self.remarks() + left_out

    def remarks(self) -> list[Finding]:
        """On whole files, such as their encodings."""
        notes = []
        for kind, entry in self.entries.items():
            if kind != BROKEN and entry["findings"]:
                first, count = self._findings(kind)[0], entry["count"]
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

"""The size limits of every reader. Each is checked before the work whose time or memory it bounds."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from surefit.base.errors import bad_data
from surefit.data.tally import place


class Limit(NamedTuple):
    most: int
    message: str
    fix: str

    def check(self, size: int, where: Path | str, line: int = 0) -> None:
        if size > self.most:
            message = self.message.format(f"the limit of {self.most:,}")
            raise bad_data(f"{place(where, line)}: {message}", self.fix)


# A whole dataset, such as SQuAD, may be one JSON object, so a stored row may be far larger than an example.
ROW = Limit(64 << 20, "a row is longer than {} characters", "split it, or close its quotes")
VALUES = Limit(2 << 20, "a row has more than {} values or lines", "split it into rows, or close its quotes")
COLUMNS = Limit(16_384, "a row has more than {} columns", "keep only the columns that are needed")
TURNS = Limit(20_000, "a conversation has more than {} turns", "split it")
# The tokenizer takes an example at once, and needs over 100 bytes for each of its characters.
EXAMPLE = Limit(1 << 20, "a prompt and its answers are longer than {} characters", "shorten or remove them")
DOCUMENTS = Limit(
    4 << 20,
    "the template repeats this conversation for each answer, to more than {} characters",
    "split the conversation, or pass a smaller --block_size",
)


def lines(path: Path, file: IO[str]) -> Iterator[str]:
    """The file's lines. One that is too long is refused before the rest of it is read."""
    for number, line in enumerate(iter(lambda: file.readline(ROW.most + 2), ""), 1):
        ROW.check(len(line) - 1 if line.endswith("\n") else len(line), path, number)
        yield line

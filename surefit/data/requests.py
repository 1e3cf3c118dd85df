"""Rows for a model to answer, read as training reads them, and the answers that the model gives."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from surefit.base.errors import Finding, bad_data, refuse
from surefit.data import reading
from surefit.data.dialect import without_reasoning
from surefit.data.fields import is_blank, with_numbers
from surefit.data.files import data_files, passed_over
from surefit.data.schema import Columns, Example
from surefit.data.tally import Tally
from surefit.data.templates import Conversation, Messages, settings_of
from surefit.data.tokenizing import loose_hashes
from surefit.data.turns import is_turns, text_with_calls

PASSAGE = 1000  # bytes of running text that are scored at once; no tokenizer makes more tokens than bytes


@dataclass(frozen=True)
class Request:
    """One row for a model to answer, or whose reference it is to score."""

    prompt: str | Messages
    reference: str = ""  # the expected answer, without its reasoning
    number: int = 0  # the row's position in its data, which seeds its samples
    where: str = "--prompt"
    columns: dict[str, Any] = field(default_factory=dict)  # the row, as its file has it
    read_from: tuple[str, ...] = ()  # the columns from which the prompt and the reference were made
    hash: int = 0  # the hash by which the token cache knows the row
    prompt_hash: int = 0
    is_text: bool = False  # whether the row is running text, all of which is in `reference`
    has_turns: bool = False  # whether the file gives the prompt as a list of turns
    sample: int = 0  # which of the prompt's samples is asked for
    alternatives: tuple["Request", ...] = ()  # the same row with each of its other accepted answers
    reference_column: str = ""
    path: Path = Path()  # the row's file

    @property
    def references(self) -> list[str]:
        return [self.reference, *(each.reference for each in self.alternatives)]

    @property
    def turns(self) -> Messages:
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt

    @property
    def settings(self) -> dict[str, Any]:
        """The row's own variables for the chat template, such as `tools`."""
        return getattr(self.prompt, "settings", {})

    @property
    def question(self) -> str:
        """The text of the prompt's last turn, for display."""
        return self.turns[-1]["content"]


@dataclass(frozen=True)
class Answer:
    text: str = ""
    final: str = ""  # the text without its reasoning
    stopped: bool = True  # whether the model stopped by itself, and not at the length limit
    ids: list[int] | None = None
    probabilities: dict[str, float] = field(default_factory=dict)  # of each label, with --labels
    bits: float = 0.0  # the model's loss on the reference, in bits, if that was asked for
    verbatim: str = ""  # the text with any space around it, which a reward function may judge


def request_of(example: Example) -> Request:
    """Make a request of an example. The last answer of a conversation is its reference."""
    if example.ids is not None:
        raise bad_data(f"{example.where} holds token ids, and no text to answer or score", "give the text")
    columns = with_numbers(example.row)
    read_from = tuple(name for name in columns if name not in example.unread and not is_blank(columns[name]))
    hashes = loose_hashes(replace(example, others=[]), 0)  # a pair is known by its chosen side
    row = Request("", "", 0, example.where, columns, read_from, *hashes, path=example.path)
    if example.text is not None:
        return replace(row, reference=example.text, read_from=example.schema, is_text=True)
    turns = example.messages
    last = example.last_answer
    settings = settings_of(example)
    is_one_question = last == 1 and turns[0].keys() == {"role", "content"} and not settings
    prompt = turns[0]["content"] if is_one_question else Conversation(turns[:last], settings)
    sources = columns if example.others else example.schema  # a task renames the columns that it reads
    has_turns = len(example.schema) == 1 or any(is_turns(columns.get(name) or None) for name in sources)
    reference = "" if example.is_unanswered else without_reasoning(text_with_calls(turns[last]))
    column = ""
    if len(example.schema) > 1:
        column = example.schema[1] or ""
    return replace(row, prompt=prompt, reference=reference, has_turns=has_turns, reference_column=column)


def requests_of(examples: Iterable[Example]) -> Iterator[Request]:
    """Yield a request for each row. A row with several accepted answers comes as one example for each."""
    group: list[Request] = []
    number = 0
    for example in examples:
        row = request_of(example)
        if group and not (example.is_further and row.prompt == group[0].prompt and not row.is_text):
            yield _joined(group, number)
            group = []
            number += 1
        group.append(row)
    if group:
        yield _joined(group, number)


def _joined(group: list[Request], number: int) -> Request:
    """One request for all the accepted answers of a row. A column that differs among them becomes a list."""
    first, *others = group
    columns = dict(first.columns)
    for name, value in first.columns.items():
        values = [each.columns.get(name) for each in others]
        if any(each != value for each in values):
            columns[name] = [value, *values]
    return replace(first, number=number, columns=columns, alternatives=tuple(others))


def read_references(
    name: str,
    columns: Columns,
    encoding: str | None,
    notes: list[Finding],
    skips_bad_rows: bool = False,
    output_dir: str | None = None,
) -> list[Request]:
    """Read rows with their references. A text file gives a row for each passage."""
    tally = Tally()
    files = data_files(name, [output_dir])
    examples = reading.examples(files, replace(columns, are_scored=True), encoding, tally)
    rows = list(requests_of(passage for example in examples for passage in in_passages(example)))
    notes += passed_over(name) + tally.report(skips_bad_rows, bool(rows))
    first_of_kind = {row.is_text: row.where for row in reversed(rows)}
    if len(first_of_kind) > 1:
        text, prompt = first_of_kind[True], first_of_kind[False]
        message = f"{text} is running text, and {prompt} is a prompt with its answer"
        raise bad_data(message, "name files of one kind")
    return rows


def read_prompts(
    name: str, columns: Columns, encoding: str | None, notes: list[Finding], keeps_references: bool = False
) -> Iterator[Request]:
    """A text file has one prompt per line. In any other file, a row needs no answer."""
    tally = Tally(refuse)
    columns = replace(columns, are_prompts=True, are_scored=True)
    for row in requests_of(reading.examples(data_files(name), columns, encoding, tally)):
        yield row if keeps_references else replace(row, reference="", alternatives=())
    notes += passed_over(name) + tally.notes()


def in_passages(example: Example) -> list[Example]:
    if not example.whole_file:
        return [example]
    # Each passage becomes a row of its own, so that it is hashed by its text.
    row = replace(example, whole_file=False, context="", last=True)
    return [replace(row, text=text) for text in passages(example.text or "")]


def passages(text: str) -> Iterator[str]:
    """Cut text into passages, before a space where possible. The cuts do not depend on the tokenizer."""
    start = 0
    while start < len(text):
        passage = text[start : start + PASSAGE].encode()[:PASSAGE].decode(errors="ignore")
        if start + len(passage) < len(text) and passage.rfind(" ") > len(passage) // 2:
            passage = passage.rpartition(" ")[0]
        yield passage
        start += len(passage)

"""Tokenize files, and write the arrays of one part of the token cache."""

import json
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from surefit.base import machine
from surefit.base.errors import UserError, bad_data
from surefit.data import reading
from surefit.data.fields import with_numbers
from surefit.data.sampling import Choice, columns_of
from surefit.data.schema import IGNORED, Example
from surefit.data.spans import Layout
from surefit.data.survey import Survey
from surefit.data.tally import Tally
from surefit.data.templates import Conversation, Template, Tokenized, settings_of
from surefit.options import Options, Task

# `line` is 0 for a document that is a whole file.
DOCUMENT = np.dtype([("end", "<i8"), ("hash", "<u8"), ("file", "<i4"), ("line", "<i4")])
# Each document also has a ROW: its row's number, and hashes of that row (`alike`) and of its prompt that
# ignore case and white space. `unreached` counts the row's answers that no sequence could hold.
ROW = np.dtype([("number", "<i8"), ("alike", "<u8"), ("prompt", "<u8"), ("unreached", "<i4")])
ARRAYS = ("ids", "labels", "documents", "rows", "columns", "fields")  # the last has a task's rows as JSON
STAYS_WHOLE, CUT_SHORT = "stays-whole", "cut-short"  # entries of the tally
Result = tuple[Example, Tokenized | UserError]


class Tokenizing:
    """Writes the parts of one corpus.

    With `limit`, only that many rows are drawn. `reach` is the most tokens that a sequence can have.
    """

    def __init__(self, template: Template, opts: Options, limit: int | None, reach: float) -> None:
        self.template, self.opts, self.limit, self.reach = template, opts, limit, reach
        self.task = opts.task or Task()
        self.written: Counter[str] = Counter()  # the bytes of each array, in all parts so far

    def write(self, files: list[Path], folder: Path) -> dict[str, Any]:
        """Fill the folder with one part, and return what belongs in its manifest."""
        opts = self.opts
        tally = Tally()
        survey = Survey(self.template, tally)
        counts = np.zeros(len(self.template.tokenizer), np.int64)  # how often each token occurs
        examples = reading.examples(files, columns_of(opts), opts.encoding, tally)
        examples = Choice(files, opts, self.limit).among(examples)
        pieces = (piece for example in examples for piece in reading.in_pieces(example))
        if self.task.samples:
            pieces = (_as_prompt(example) for example in pieces)
        with ExitStack() as stack:
            out = {name: stack.enter_context(open(folder / f"{name}.bin", "wb")) for name in ARRAYS}
            usable = self._usable(self._results(pieces), survey)
            for name, values in self._arrays(usable, files):
                self.written[name] += out[name].write(values)
        with open(folder / "ids.bin", "rb") as file:
            while (ids := np.fromfile(file, "<i4", 1 << 20)).size:
                counts += np.bincount(ids[ids < len(counts)], minlength=len(counts))
        counts.tofile(folder / "counts.bin")
        return {"paths": list(map(str, files)), "tally": tally.entries, "survey": survey.summary()}

    def _results(self, examples: Iterable[Example]) -> Iterator[Result]:
        """Yield each example with its tokens. Threads tokenize earlier groups while the next is read."""
        waiting: deque[Future[list[Result]]] = deque()
        with ThreadPoolExecutor(2) as pool:
            for group in _groups(examples):
                waiting.append(pool.submit(self._tokenize, group))
                if len(waiting) > 2:
                    yield from waiting.popleft().result()
            while waiting:
                yield from waiting.popleft().result()

    def _tokenize(self, group: list[Example]) -> list[Result]:
        if self.task.samples:
            return [(each, _with_room(each, self.template, self.task.sample_tokens)) for each in group]
        examples = [each for example in group for each in (example, *example.others)]
        results = iter(self.template.tokenize_rows(examples, self.opts.train_on_prompt, self.reach))
        if self.task.documents:
            return [(each, _of_row(each, results)) for each in group]
        return [(each, next(results)) for each in group]

    def _usable(self, results: Iterator[Result], survey: Survey) -> Iterator[tuple[Example, Tokenized]]:
        """Yield the examples that gave tokens, and count all of them in the tally."""
        tally = survey.tally
        for example, result in results:
            if isinstance(result, UserError):
                tally.reject(result)
                continue
            has_text = example.is_piece or (example.text or "").strip()
            is_empty = not (has_text or example.ids or example.messages)
            if is_empty or not result.documents:
                tally.add("empty-row" if is_empty else "unweighted", example.path, example.line)
                continue
            if example.whole_file and self.opts.keep_column:
                message = f"{example.path} is running text, and has no column {self.opts.keep_column[0]!r}"
                raise bad_data(message, "drop --keep_column, or give rows with a text and that column")
            tally.add(f"kind:{example.kind}", example.path)
            for name in example.schema:
                tally.add(f"column:{name}")
            if example.kind == "examples" or example.is_labelled or self.opts.reads_rows:
                tally.add(STAYS_WHOLE)
            if result.layout.unreached:
                tally.add(CUT_SHORT)
            survey.read(example, result)
            yield example, result

    def _arrays(
        self, usable: Iterator[tuple[Example, Tokenized]], files: list[Path]
    ) -> Iterator[tuple[str, Any]]:
        """What each example adds to the arrays. Tokens, rows and files count from the start of the part."""
        file_numbers = {path: number for number, path in enumerate(files)}
        content = xxhash.xxh3_64()  # hashes the current row, which may come in several pieces
        tokens = rows = 0
        for example, result in usable:
            content.update(result.documents[-1][0].tobytes())  # a row's documents share the last one's hash
            exact = content.intdigest()
            loose = loose_hashes(example, exact)
            for ids, labels in result.documents:
                tokens += len(ids)
                yield "ids", ids
                if example.kind != "text":
                    yield "labels", labels
                if example.last:
                    line = 0 if example.whole_file else example.line
                    yield "documents", np.array([(tokens, exact, file_numbers[example.path], line)], DOCUMENT)
                    yield "rows", np.array([(rows, *loose, result.layout.unreached)], ROW)
                    yield "columns", np.array(example.numbers, "<f4")
            if self.opts.reads_rows:
                yield "fields", json.dumps(with_numbers(example.row), default=str).encode() + b"\n"
            if example.last:
                rows += 1
                content.reset()


def loose_hashes(example: Example, exact: int) -> tuple[int, int]:
    """Hashes of the row and of its prompt, which ignore case and white space.

    The prompt is everything before the last answer; without one, its hash is 0. A piece of a file or a row of
    ids has no whole text to hash, and gets the `exact` hash of its tokens.
    """
    if example.is_piece or example.ids is not None:
        return exact, 0
    texts = [" ".join(text.casefold().split()) for text in example.texts]
    for index, turn in enumerate(example.messages):
        texts[index] += str(turn.get("tool_calls", "")) + turn.get("reasoning", "")
    others = [str(loose_hashes(other, exact)[0]) for other in example.others]
    row = xxhash.xxh3_64_intdigest("\0".join([*texts, str(example.tools), *others]).encode())
    prompt = texts[: example.last_answer]
    return row, xxhash.xxh3_64_intdigest("\0".join(prompt).encode()) if prompt else 0


def _groups(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """Collect the examples into groups with enough characters to keep all cores busy."""
    full = machine.cores() << 17
    group: list[Example] = []
    size = 0
    for example in examples:
        group.append(example)
        size += 64 + sum(map(len, example.texts)) + len(example.ids or ())
        if size >= full:
            yield group
            group = []
            size = 0
    yield group


def _of_row(first: Example, results: Iterator[Tokenized | UserError]) -> Tokenized | UserError:
    """Take one row's results. The documents that a task made of the row become one result."""
    own: list[Tokenized] = []
    for result in list(islice(results, 1 + len(first.others))):
        if isinstance(result, UserError):
            return result
        count = len(result.documents)
        if count != 1:  # the script could not tell which documents belong to which conversation
            message = f"{first.where}: the template makes {count} documents of one conversation"
            return bad_data(message, "learn only its last answer")
        own.append(result)
    return Tokenized([each.documents[0] for each in own], own[-1].layout)


def _as_prompt(example: Example) -> Example:
    """For a task that samples, such as GRPO: put all that reward functions need into the stored row."""
    if example.ids is not None:
        raise bad_data(f"{example.where} holds token ids, and no prompt to answer", "give the text")
    row: dict[str, Any] = {"row": example.row, "messages": example.messages, "schema": example.schema}
    row |= {"template_kwargs": settings_of(example), "is_unanswered": example.is_unanswered}
    return replace(example, row=row, unread={})  # a reward function may read any column


def _with_room(example: Example, template: Template, room: int) -> Tokenized | UserError:
    """The prompt and then `room` EOS tokens, so that memory and time estimates count the longest sample."""
    if example.messages[example.last_answer - 1]["role"] == "assistant":
        message = f"{example.where}: the prompt ends in an assistant turn, which a sample cannot continue"
        return bad_data(message, "remove that turn, and ask for its words in the system or user turn")
    try:
        ids = template.prompt_ids(Conversation(example.messages[: example.last_answer], settings_of(example)))
    except UserError as error:
        return bad_data(f"{example.where}: {error.message}", error.fix)
    filler = [template.eos_id] * room
    document = np.array(ids + filler, np.int32), np.array([IGNORED] * len(ids) + filler, np.int32)
    return Tokenized([document], Layout([]))

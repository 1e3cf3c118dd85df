"""Turn rows into examples: choose the columns to read, and check what they hold."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from surefit.base.errors import UserError, bad_data
from surefit.data import choices, limits, turns
from surefit.data.fields import Fields, as_data, characters_in, is_blank, listed, plain
from surefit.data.turns import Turn
from surefit.options import TODAY, DataRules, Task

IGNORED = -100  # the label of a token that is not learned
MASKS = ("assistant_masks", "completion_mask")
SCHEMAS = (
    ("input_ids",), ("messages",), ("conversations",), ("instruction", "output"), ("prompt", "completion"),
    ("question", "answer"), ("text",), ("instruction", "response"), ("prompt", "response"),
    ("question", "response"), ("query", "response"), ("context", "response"), ("input", "output"),
)  # fmt: skip
# The columns that a row is read from. Of a prompt and a response, the second is None if the flags name none.
Schema = tuple[Any, ...]
_LARGEST_FLOAT32 = 3.4e38
# A list of turns in Python's quotes, as pandas saves one in a CSV file.
_PYTHON_TURNS = re.compile(r"(?s)\s*\[\{(?=.*'(role|from)': ')'(role|content|from)': ")


@dataclass
class Example:
    """One row, or one piece of a text file. It holds text, messages or ids."""

    path: Path
    line: int
    text: str | None = None
    messages: list[Turn] = field(default_factory=list)
    ids: list[int] | None = None
    labels: list[int] | None = None
    whole_file: bool = False
    context: str = ""  # the end of the piece before this one
    last: bool = True  # whether the document ends here
    numbers: tuple[float, ...] = ()  # the values of the --keep_column columns
    tools: list[dict[str, Any]] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    is_labelled: bool = False  # whether ids come with labels or a mask, and so are not running text
    unread: dict[str, Any] = field(default_factory=dict)  # the row's fields that were not used
    schema: Schema = ()
    row: dict[str, Any] = field(default_factory=dict)  # as the file has it
    is_unanswered: bool = False  # whether the messages are only a prompt
    others: list["Example"] = field(default_factory=list)  # further examples that a task made of this row
    is_further: bool = False  # whether it is a second or later example of the same row

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    @property
    def is_piece(self) -> bool:
        """Whether this is a piece of a text file or of a very long row."""
        return self.whole_file or bool(self.context) or not self.last

    @property
    def kind(self) -> str:
        if self.text is not None:
            return "text"
        if self.ids is not None:
            return "ids"
        return "examples"

    @property
    def last_answer(self) -> int:
        """The last assistant turn's index, or 0 if there is none. For a prompt alone, the number of turns."""
        if self.is_unanswered:
            return len(self.messages)
        return max((at for at, turn in enumerate(self.messages) if turn["role"] == "assistant"), default=0)

    @property
    def texts(self) -> list[str]:
        return [self.text] if self.text is not None else [message["content"] for message in self.messages]

    def as_question(self) -> "Example":
        """This example's text as a user turn without an answer, for when rows are prompts."""
        asked = [{"role": "user", "content": self.text}]
        return replace(self, text=None, messages=asked, schema=(), is_unanswered=True)


@dataclass(frozen=True)
class Columns:
    """Which columns to read, as the flags name them, and how to interpret the rows."""

    text: str | None = None
    prompt: str | None = None
    response: str | None = None
    kept: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    are_optional: bool = False  # whether a file may lack the named columns, as a source of a mix may
    first_option: int | None = None  # 0 or 1, if answers number the options
    rules: DataRules = TODAY
    task: Task | None = None
    are_prompts: bool = False  # whether rows are to be answered, and so may lack their answers
    needs_answers: bool = False  # whether prompts without one are left out
    learns_history: bool = True  # whether the answers of a `history` column are learned too
    are_scored: bool = False  # whether answers are references, of which a row may list several

    @property
    def names(self) -> list[str]:
        if self.task and not self.are_optional:
            return list(self.task.columns)
        return [name for name in (self.text, self.prompt, self.response) if name]

    def match(self, names: Iterable[str]) -> Schema | None:
        """The columns that will be read, or None. Columns are chosen by name, never by position."""
        named: list[Schema] = []
        if self.prompt:
            named.append((self.prompt, self.response) if self.response else (self.prompt,))
        if self.text:
            named.append((self.text,))
        if self.task:  # if the task's columns are optional, a file of supervised rows is read as such
            named = [self.task.columns, *named] if self.are_optional else [self.task.columns]
        present = set(map(plain, names)) - set(map(plain, self.ignored))
        known = named if named and not self.are_optional else [*named, *SCHEMAS]
        whole = [schema for schema in known if present.issuperset(map(plain, schema))]
        if self.are_prompts:  # a prompt needs no answer, so a schema's first column is enough
            asking = [schema for schema in known if plain(schema[0]) in present]
            if self.prompt and asking[:1] == named[:1]:
                return self.prompt, self.response
            preferred = (self.text, "messages", "conversations", "prompt")
            whole = sorted(whole + asking, key=lambda schema: schema[0] not in preferred)
        return next(iter(whole), None)

    def unknown(self, path: Path, names: Collection[str]) -> UserError:
        """The error for a file in whose column `names` no schema was found."""
        present = set(map(plain, names))
        asked = [name for name in self.names if plain(name) not in present]
        if {"chosen", "rejected"} <= present and not asked:
            prompt = next((schema[0] for schema in SCHEMAS if schema[0] in present), "chosen")
            fix = f"for the chosen answers alone, add --prompt_column {prompt} --response_column chosen"
            if prompt == "chosen" and isinstance(names, dict) and not turns.is_turns(names.get("chosen")):
                fix = "for the chosen dialogues as running text, add --text_column chosen"
            message = f"{path} is preference data, with a chosen and a rejected answer"
            return bad_data(message, f"use train_dpo.py; or {fix}")
        problem = f"no column {asked[0]!r}" if asked else "no known set of columns"
        fix = "name them with --text_column, or with --prompt_column and --response_column; a.b is b within a"
        if self.task and not self.are_optional:
            fix = f"this script needs {listed(self.names)}"
        return bad_data(f"{path} has {problem}; its columns are {listed(names)}", fix)


def to_example(path: Path, line: int, row: dict[str, Any], schema: Schema, columns: Columns) -> Example:
    if columns.task and schema == columns.task.columns:
        return _for_a_task(path, line, row, columns.task, columns)
    example = Example(path, line, schema=schema, row=row)
    given = Fields(row, example.where, set(map(plain, columns.ignored)))
    if absent := [name for name in columns.kept if name not in given]:
        message = f"{example.where} has no column {absent[0]!r}, only {listed(row)}"
        raise bad_data(message, "give every training row that column, or correct --keep_column")
    example.numbers = tuple(_number(given.take(name), example.where, name) for name in columns.kept)
    first = schema[0]
    if schema in ((columns.text,), ("text",)):
        is_null = first in given and given.peek(first) is None
        example.text = "" if is_null and (columns.are_prompts or columns.are_scored) else given.text(first)
    elif schema == ("input_ids",):
        _read_ids(example, given)
    else:
        _read_conversation(example, given, schema, columns)
    example.unread = given.unread()
    return example.as_question() if columns.are_prompts and example.text is not None else example


def _for_a_task(path: Path, line: int, row: dict[str, Any], task: Task, columns: Columns) -> Example:
    """Let the task make its documents of the row. Returns the first as an example, the rest in `others`."""
    given = Fields(row, f"{path}, line {line}")
    supervised = Columns(kept=columns.kept, ignored=columns.ignored, learns_history=columns.learns_history)
    row = row | {name: given.peek(name) for name in task.columns}  # under the task's spelling too
    examples = []
    try:
        documents = task.documents(row) if task.documents else []
    except UserError as error:
        raise bad_data(f"{given.where}: {error.message.lstrip(': ')}", error.fix) from None
    for document in documents:
        schema = supervised.match(document)
        if schema is None or schema == ("text",):
            message = f"{given.where}: the script's task made a document with the fields {listed(document)}"
            raise bad_data(message, "give each a prompt and a completion, or messages, or input_ids")
        kept = {name: given.peek(name) for name in columns.kept}
        try:
            examples.append(to_example(path, line, kept | document, schema, supervised))
        except UserError as error:
            raise bad_data(_with_column_names(error.message, document, row), error.fix) from None
    if not examples:
        raise bad_data(f"{given.where}: the script's task made no document of it", "mend or remove the row")
    return replace(examples[0], row=row, others=examples[1:])


def _with_column_names(message: str, document: dict[str, Any], row: dict[str, Any]) -> str:
    """Name the row's columns in an error, in place of the task's fields, which the user has never seen."""
    for name, value in document.items():
        if column := next((column for column in row if row[column] is value), None):
            message = message.replace(repr(name), repr(column))
    return message


def _read_conversation(example: Example, given: Fields, schema: Schema, columns: Columns) -> None:
    """Fill in the example's messages, tools and template variables from the row."""
    if columns.rules.keeps_tokens:
        for name in schema:
            value = given.peek(name)
            if isinstance(value, str) and _PYTHON_TURNS.match(value):
                given.structure(name)  # raises the error that explains pandas' quotes
    prompt, response = schema[0], schema[-1]
    if columns.are_prompts and is_blank(given.peek(response)):
        response = None
    if len(schema) == 1:
        messages = turns.read_turns(given, prompt)
    elif _holds_turns(given, prompt, response):
        messages = _from_lists(given, prompt, response)
    else:
        messages = _from_texts(given, prompt, response, columns)
    history = turns.read_history(given) if len(schema) > 1 else []
    if not columns.learns_history:
        for turn in history:
            if turn["role"] == "assistant":
                turn.update(weight=0, in_prompt=True)

    # The system turn comes before the history, and may be in the messages or in a column of its own.
    system_turns = []
    if messages and messages[0]["role"] == "system":
        system_turns.append(messages.pop(0))
        if given.peek("system") == system_turns[0]["content"]:
            given.take("system")  # a mere copy is not worth reporting as unread
    elif system := turns.read_system(given):
        system_turns.append({"role": "system", "content": system})
    messages = [*system_turns, *history, *messages]
    example.messages = messages

    roles = [message["role"] for message in messages]
    if columns.are_prompts and roles and (not response or roles[-1] != "assistant"):
        example.is_unanswered = True
    elif "assistant" not in roles[1:]:
        message = f"{example.where}: {schema[-1]!r} has no assistant turn to learn, only {roles[:8]}"
        raise bad_data(message, "add one, or remove the row")
    turns.pair_results(messages)
    offered = (given.structure(name) for name in ("tools", "functions") if turns.holds(given, name))
    example.tools = turns.read_tools(next(filter(None, offered), None), example.where)
    turns.drop_padding(messages, example.tools)
    settings = as_data(given.structure("chat_template_kwargs") or {}, example.where, "chat_template_kwargs")
    if not isinstance(settings, dict):
        raise bad_data(f"{example.where}: 'chat_template_kwargs' is not an object", "mend or remove the row")
    example.template_kwargs = settings
    limits.TURNS.check(len(messages), example.where)
    limits.EXAMPLE.check(characters_in([messages, example.tools, settings]), example.where)


def _holds_turns(given: Fields, prompt: str, response: str | None) -> bool:
    """Whether the prompt or the response is a list of turns.

    A table holds such lists as JSON strings. Those count only if both columns have one, since a single JSON
    string may be the text that the model is to write.
    """
    values = [given.peek(prompt), given.peek(response)]
    if all(isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"', value) for value in values):
        with suppress(ValueError, RecursionError):
            return all(turns.is_turns(json.loads(value)) for value in values)
    return any(value and turns.is_turns(value) for value in values)


def _from_lists(given: Fields, prompt: str, response: str | None) -> list[Turn]:
    """The messages of a row whose prompt or response is a list of turns."""
    values = {name: given.peek(name) for name in (prompt, response)}

    def is_list(name: str) -> bool:
        return isinstance(values[name], list) or all(isinstance(value, str) for value in values.values())

    def read(name: str, role: str) -> list[Turn]:
        if is_list(name):
            return turns.read_turns(given, name)
        return [{"role": role, "content": given.text(name)}]

    answer = read(response, "assistant") if response else []
    if prompt == response:
        return answer
    asked = read(prompt, "user")
    # Preference data often repeats the prompt in each answer, with or without the system turn.
    asked_without_system = [turn for turn in asked if turn["role"] != "system"]
    answer_without_system = [turn for turn in answer if turn["role"] != "system"]
    if asked and answer[: len(asked)] == asked:
        answer = answer[len(asked) :]
    elif asked_without_system and answer[: len(asked_without_system)] == asked_without_system:
        answer = answer[len(asked_without_system) :]
    elif answer_without_system[: len(asked)] == asked:  # only the answer's copy has the system turn
        border = len(asked) + 1
        asked, answer = answer[:border], answer[border:]
    elif not is_list(prompt) and asked[0] in answer[:-1] and answer[0]["role"] != "assistant":
        return answer  # a whole conversation, of which the prompt column only quotes one turn
    # As in TRL, only the completion is learned.
    for turn in asked:
        if turn["role"] == "assistant" and "weight" not in turn:
            turn.update(weight=0, in_prompt=True)
    return asked + answer


def _from_texts(given: Fields, prompt: str, response: str | None, columns: Columns) -> list[Turn]:
    """The messages of a row whose prompt and response are plain texts."""
    asked = given.text(prompt)
    answer = given.text(response) if response else ""
    if more := given.optional_text("input"):
        asked += f"\n\n{more}"
    if context := given.optional_text("context"):  # an instruction comes first, and a question last
        asked = f"{asked}\n\n{context}" if plain(prompt) == "instruction" else f"{context}\n\n{asked}"
    if columns.rules.reads_choices:
        asked = choices.with_options(given, asked, answer, columns.first_option)
    question = {"role": "user", "content": asked}
    return [question, {"role": "assistant", "content": answer}] if response else [question]


def _number(value: Any, where: str, name: str) -> float:
    """Read a --keep_column value, which a spreadsheet may have written with any country's separators."""
    text = unicodedata.normalize("NFKC", str(getattr(value, "number", value))).strip().lower()
    text = {"true": "1", "false": "0"}.get(text, text)
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
        message = f"{where}: in {name!r}, the comma of {text} may mark thousands or decimals"
        raise bad_data(message, f"write {text.replace(',', '')} or {text.replace(',', '.')}")
    # Digits in groups of three, such as 1 234 567,8. The first separator may still be a decimal mark.
    if grouped := re.fullmatch(r"[+-]?\d{1,3}([ ,.])\d{3}(\1\d{3})*(?!\1)([,.]\d+)?", text):
        is_decimal_point = grouped[1] == "." and not (grouped[2] or grouped[3])
        is_decimal_comma = grouped[1] == "," and text.lstrip("+-").startswith("0")
        if not (is_decimal_point or is_decimal_comma):
            text = text.replace(grouped[1], "")
    with suppress(ValueError):
        number = float(text.replace(",", "."))  # Russian spreadsheets write 0,5
        if abs(number) <= _LARGEST_FLOAT32:
            return number
    shown = "empty" if value is None or not text else repr(value)[:40]
    raise bad_data(f"{where}: {name!r} is {shown}, not a finite number", "give it one, or remove the row")


def _read_ids(example: Example, given: Fields) -> None:
    """Fill in the example's ids and labels from a row that is already tokenized."""
    where = example.where
    ids = given.take("input_ids")
    lists = {"input_ids": ids}
    for name in ("labels", "attention_mask", *MASKS):
        values = given.take(name)
        if values is not None:
            lists[name] = values
    if isinstance(ids, list):
        limits.VALUES.check(len(ids), where)
    for name, values in lists.items():
        kinds = {int, bool} if "mask" in name else {int}
        if not isinstance(values, list) or not set(map(type, values)) <= kinds:
            raise bad_data(f"{where}: {name!r} is not a list of integers", "mend or remove the row")
        if len(values) != len(ids):
            raise bad_data(
                f"{where}: {len(values)} {name} for {len(ids)} input_ids", "make them equally long"
            )
        wrong = [value for value in values if not 0 <= value < 2**31 and (name, value) != ("labels", IGNORED)]
        if wrong:
            message = f"{where}: {name!r} holds {wrong[0]}, which is no token id"
            raise UserError(message, "tokenize the data again", "vocab-mismatch")
    labels = lists.get("labels", ids)
    for mask in (lists[name] for name in MASKS if name in lists):
        labels = [label if is_learned else IGNORED for label, is_learned in zip(labels, mask, strict=True)]
    if mask := lists.get("attention_mask"):  # another tool's padding is no part of the document
        ids = [token for token, is_real in zip(ids, mask, strict=True) if is_real]
        labels = [label for label, is_real in zip(labels, mask, strict=True) if is_real]
    example.ids, example.labels = ids, labels
    example.is_labelled = any(name in lists for name in ("labels", *MASKS))

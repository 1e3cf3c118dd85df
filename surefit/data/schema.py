"""From rows to examples: which columns count, and what they must hold."""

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
    numbers: tuple[float, ...] = ()  # of the kept columns
    tools: list[dict[str, Any]] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    is_labelled: bool = False  # ids that say which of them to learn are an example, and not running text
    unread: dict[str, Any] = field(default_factory=dict)
    schema: Schema = ()
    row: dict[str, Any] = field(default_factory=dict)  # as the file has it
    is_unanswered: bool = False  # whether its messages are only a prompt
    others: list["Example"] = field(default_factory=list)  # that the task made of the same row
    is_further: bool = False  # whether it is a second or later example of the same row

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    @property
    def is_piece(self) -> bool:
        """Of a text file, or of a very long row."""
        return self.whole_file or bool(self.context) or not self.last

    @property
    def kind(self) -> str:
        return "text" if self.text is not None else "ids" if self.ids is not None else "examples"

    @property
    def last_answer(self) -> int:
        """The last assistant turn's index, or 0 if there is none. A prompt's is beyond its end."""
        if self.is_unanswered:
            return len(self.messages)
        return max((at for at, turn in enumerate(self.messages) if turn["role"] == "assistant"), default=0)

    @property
    def texts(self) -> list[str]:
        return [self.text] if self.text is not None else [message["content"] for message in self.messages]

    def as_question(self) -> "Example":
        """Where rows are prompts, a text is a user's turn that has no answer."""
        asked = [{"role": "user", "content": self.text}]
        return replace(self, text=None, messages=asked, schema=(), is_unanswered=True)


@dataclass(frozen=True)
class Columns:
    """The column flags."""

    text: str | None = None
    prompt: str | None = None
    response: str | None = None
    kept: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    are_optional: bool = False  # in a mix, each is for the sources that have it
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
        named = [tuple(filter(None, (self.prompt, self.response)))] if self.prompt else []
        named += [(self.text,)] if self.text else []
        if self.task:  # where it is optional, a file of supervised rows is read as such
            named = [self.task.columns, *named] if self.are_optional else [self.task.columns]
        present = set(map(plain, names)) - set(map(plain, self.ignored))
        known = [*named, *(SCHEMAS if self.are_optional or not named else ())]
        whole = [schema for schema in known if present.issuperset(map(plain, schema))]
        if self.are_prompts:
            asking = [schema for schema in known if plain(schema[0]) in present]
            if self.prompt and asking[:1] == named[:1]:
                return self.prompt, self.response
            first = (self.text, "messages", "conversations", "prompt")
            whole = sorted(whole + asking, key=lambda schema: schema[0] not in first)
        return next(iter(whole), None)

    def unknown(self, path: Path, names: Collection[str]) -> UserError:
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
        fix = f"this script needs {listed(self.names)}" if self.task and not self.are_optional else fix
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
    given = Fields(row, f"{path}, line {line}")
    supervised = Columns(kept=columns.kept, ignored=columns.ignored, learns_history=columns.learns_history)
    row = row | {name: given.peek(name) for name in task.columns}  # under the task's spelling too
    examples = []
    try:
        documents = task.documents(row) if task.documents else []
    except UserError as error:
        raise bad_data(f"{given.where}: {error.message.lstrip(': ')}", error.fix) from None
    for document in documents:
        if (schema := supervised.match(document)) in (None, ("text",)):
            message = f"{given.where}: the script's task made a document with the fields {listed(document)}"
            raise bad_data(message, "give each a prompt and a completion, or messages, or input_ids")
        kept = {name: given.peek(name) for name in columns.kept}
        try:
            examples.append(to_example(path, line, kept | document, schema or (), supervised))
        except UserError as error:
            raise bad_data(_in_the_row_s_names(error.message, document, row), error.fix) from None
    if not examples:
        raise bad_data(f"{given.where}: the script's task made no document of it", "mend or remove the row")
    return replace(examples[0], row=row, others=examples[1:])


def _in_the_row_s_names(message: str, document: dict[str, Any], row: dict[str, Any]) -> str:
    """A task moves a row's values to fields of its own, whose names the user has never seen."""
    for name, value in document.items():
        if column := next((column for column in row if row[column] is value), None):
            message = message.replace(repr(name), repr(column))
    return message


def _read_conversation(example: Example, given: Fields, schema: Schema, columns: Columns) -> None:
    for name in schema if columns.rules.keeps_tokens else ():
        if isinstance(value := given.peek(name), str) and _PYTHON_TURNS.match(value):
            given.structure(name)  # this raises the error that names pandas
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
    for turn in () if columns.learns_history else history:
        if turn["role"] == "assistant":
            turn.update(weight=0, in_prompt=True)
    first = [messages.pop(0)] if messages and messages[0]["role"] == "system" else []
    if first and given.peek("system") == first[0]["content"]:
        given.take("system")
    elif not first and (system := turns.read_system(given)):
        first = [{"role": "system", "content": system}]
    example.messages = messages = [*first, *history, *messages]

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
    """In a table they are JSON strings. One such string alone may be a text that the model is to write."""
    values = [given.peek(prompt), given.peek(response)]
    if all(isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"', value) for value in values):
        with suppress(ValueError, RecursionError):
            return all(turns.is_turns(json.loads(value)) for value in values)
    return any(value and turns.is_turns(value) for value in values)


def _from_lists(given: Fields, prompt: str, response: str | None) -> list[Turn]:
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
    for repeated in (asked, [turn for turn in asked if turn["role"] != "system"]):
        if repeated and answer[: len(repeated)] == repeated:  # preference data often has it in each answer
            answer = answer[len(repeated) :]
            break
    else:
        if asked == [turn for turn in answer if turn["role"] != "system"][: len(asked)]:
            asked, answer = answer[: len(asked) + 1], answer[len(asked) + 1 :]
        elif (
            not is_list(prompt)
            and len(answer) > 1
            and asked[0] in answer[:-1]
            and answer[0]["role"] != "assistant"
        ):
            return answer  # the prompt column only quotes one of its turns
    # As in TRL, only the completion is learned.
    for turn in asked:
        if turn["role"] == "assistant" and "weight" not in turn:
            turn.update(weight=0, in_prompt=True)
    return asked + answer


def _from_texts(given: Fields, prompt: str, response: str | None, columns: Columns) -> list[Turn]:
    asked, answer = given.text(prompt), given.text(response) if response else ""
    if more := given.optional_text("input"):
        asked += f"\n\n{more}"
    if context := given.optional_text("context"):  # an instruction comes first, and a question last
        asked = f"{asked}\n\n{context}" if plain(prompt) == "instruction" else f"{context}\n\n{asked}"
    if columns.rules.reads_choices:
        asked = choices.with_options(given, asked, answer, columns.first_option)
    question = {"role": "user", "content": asked}
    return [question, {"role": "assistant", "content": answer}] if response else [question]


def _number(value: Any, where: str, name: str) -> float:
    text = unicodedata.normalize("NFKC", str(getattr(value, "number", value))).strip().lower()
    text = {"true": "1", "false": "0"}.get(text, text)
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
        message = f"{where}: in {name!r}, the comma of {text} may mark thousands or decimals"
        raise bad_data(message, f"write {text.replace(',', '')} or {text.replace(',', '.')}")
    if grouped := re.fullmatch(r"[+-]?\d{1,3}([ ,.])\d{3}(\1\d{3})*(?!\1)([,.]\d+)?", text):
        is_decimal_point = grouped[1] == "." and not (grouped[2] or grouped[3])
        is_decimal_comma = grouped[1] == "," and text.lstrip("+-").startswith("0")
        text = text if is_decimal_point or is_decimal_comma else text.replace(grouped[1], "")
    with suppress(ValueError):
        number = float(text.replace(",", "."))  # Russian spreadsheets write 0,5
        if abs(number) <= _LARGEST_FLOAT32:
            return number
    shown = "empty" if value is None or not text else repr(value)[:40]
    raise bad_data(f"{where}: {name!r} is {shown}, not a finite number", "give it one, or remove the row")


def _read_ids(example: Example, given: Fields) -> None:
    where, names = example.where, ("labels", "attention_mask", *MASKS)
    lists = {"input_ids": given.take("input_ids")}
    lists |= {name: values for name in names if (values := given.take(name)) is not None}
    ids = lists["input_ids"]
    limits.VALUES.check(len(ids) if isinstance(ids, list) else 0, where)
    for name, values in lists.items():
        kinds = {int, bool} if "mask" in name else {int}
        if not isinstance(values, list) or not set(map(type, values)) <= kinds:
            raise bad_data(f"{where}: {name!r} is not a list of integers", "mend or remove the row")
        if len(values) != len(ids):
            raise bad_data(
                f"{where}: {len(values)} {name} for {len(ids)} input_ids", "make them equally long"
            )
        if wrong := [v for v in values if not 0 <= v < 2**31 and (name, v) != ("labels", IGNORED)]:
            message = f"{where}: {name!r} holds {wrong[0]}, which is no token id"
            raise UserError(message, "tokenize the data again", "vocab-mismatch")
    labels = lists.get("labels", ids)
    for mask in (lists[name] for name in MASKS if name in lists):
        labels = [label if is_learned else IGNORED for label, is_learned in zip(labels, mask, strict=True)]
    if mask := lists.get("attention_mask"):  # another tool's padding is no part of the document
        ids, labels = ([v for v, real in zip(values, mask, strict=True) if real] for values in (ids, labels))
    example.ids, example.labels = ids, labels
    example.is_labelled = any(name in lists for name in ("labels", *MASKS))

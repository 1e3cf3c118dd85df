"""Signs, in one row, that the data is not what its author meant. The checks judge how many rows have them."""

import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from surefit.data.fields import plain
from surefit.data.schema import IGNORED, Columns, Example

Symptom = tuple[str, str]  # its name, and what was seen
_MARKER = (
    r"### (Instruction|Response|질문|답변):|\[/?INST\]"
    r"|<\|(im_start|start_header_id|user|assistant)\|>|<start_of_turn>"
)
# A wrapped prompt starts with a turn or ends with the cue for an answer. Other markers are only talked about.
_WRAPPED_START = re.compile(rf"\s*(?:<s>|<bos>|<\|begin_of_text\|>)?\s*(?P<marker>{_MARKER})")
_WRAPPED_END = re.compile(rf"(?P<marker>{_MARKER})(assistant|model)?(<\|end_header_id\|>)?\s*$")
_OPENED_THINKING = re.compile(r"(?:Assistant:.*|\n|>)\s*(?P<marker><think>)\s*$")
_QUOTED = re.compile(r"\"[^\"]*\"|`[^`]*`|(?<!\w)'[^']*'")
_ESCAPE = re.compile(r"\\n(?![a-z])|(?<=[.!?:,])\\n|(\\u[0-9a-fA-F]{4}){2}")  # not LaTeX's \neq, nor C:\new
ROLES = {"system", "developer", "user", "assistant", "tool", "ipython"}
_NULLS = ("nan", "none", "null", "<na>")
# What to do about a field that would change a row's meaning, by its plain name.
MEANINGFUL = {
    name: advice
    for names, advice in {
        "chosen": "this is preference data: use train_dpo.py, or --prompt_column and --response_column",
        "response": "these rows have prompts and answers, and are read as running text: drop --text_column, "
        "or give each row both",
        "label": "if 0 marks a bad answer and is no class, write false, which leaves the row out",
        "options choices": "give the options as a list of texts, beside a prompt and its answer",
        "system system_prompt history context input tools functions": "it is read only beside prompts and "
        "answers, "
        "in the form that docs/data.md shows",
        "reasoning reasoning_content thinking": "put it in the assistant's turn, as reasoning_content",
        "weight train training loss loss_mask mask": "give a turn the weight 0 to leave it unlearned, or see "
        "--keep_column",
        "labels assistant_masks completion_mask tool_calls function_call": "it is read beside input_ids, "
        "or in an assistant's turn",
    }.items()
    for name in names.split()
}


def meaning_of(name: str, value: Any, example: Example) -> str | None:
    """The key of MEANINGFUL for an unread field, if it has one."""
    last = plain(name.rpartition(".")[2])
    if last == "label":  # 0 may mark a bad answer, as in KTO's data, or be the first class
        return last if value == 0 and example.messages else None
    if re.search(r"tool_calls\[\]|function_call", name) and last != "index":
        return "tool_calls"
    if example.text is not None and len(pair := Columns().match(example.unread) or ()) == 2:
        return "response" if plain(name) == pair[1] else None
    of_examples = ("context", "input", "weight", "labels", "mask", "options", "choices")
    is_plain_text = example.text is not None and last in of_examples
    return last if last in MEANINGFUL.keys() - {"response"} and not is_plain_text else None


def of_texts(example: Example, is_wrapped: bool) -> Iterator[Symptom]:
    """`is_wrapped` says that a template will go around the prompts."""
    turns = [turn for turn in example.messages if turn["role"] in ("user", "assistant")]
    prompts = (turn["content"] for turn in turns if turn["role"] == "user" and is_wrapped)
    markers = map(_marker_in, prompts)
    if marker := next(filter(None, markers), None):
        yield "wrapped", marker["marker"]
    # Source code has such escapes within quotes, and real line breaks beside them.
    texts = [example.text] if example.text is not None else [turn["content"] for turn in turns]
    lines = (text for text in texts if "\\" in text and (example.whole_file or "\n" not in text.strip()))
    for text in lines:
        if len(found := list(_ESCAPE.finditer(_QUOTED.sub("", text)))) > text.count("\n") // 2:
            yield "escapes", found[0][0]
            break
    if example.whole_file and not example.context and (kind := _kind_of_file(example.text or "")):
        yield "not-text", kind


def _marker_in(prompt: str) -> re.Match | None:
    end = prompt[-100:]
    return _WRAPPED_START.match(prompt) or _WRAPPED_END.search(end) or _OPENED_THINKING.search(end)


def _kind_of_file(text: str) -> str | None:
    if text.lstrip().startswith(("{\\rtf", "%PDF-")):
        return "RTF" if "rtf" in text[:16] else "PDF"
    if re.match(r"(?s)\s*<.{0,999}xmlns:\w+=.{0,40}(office|wordprocessingml)", text):
        return "a word processor's markup"
    lines = [re.sub('"[^"]*"', "", line) for line in text.splitlines()[:20] if line.strip()]
    for separator in ",;\t|":
        header = text.lstrip().partition("\n")[0].replace('"', "").split(separator)
        is_even = len(lines) > 4 and len({line.count(separator) for line in lines[:-1]}) == 1
        are_names = all(re.fullmatch(r"\w+([ -]\w+)?", name.strip()) for name in header)
        if len(header) > 1 and len(lines) > 1 and are_names and (is_even or Columns().match(header)):
            return "a table"
    return None


def of_answer(prompt: str, answer: str) -> Iterator[Symptom]:
    if not prompt:
        yield "empty-prompt", ""
    if answer.lower() in _NULLS:
        yield "null-answer", answer
    elif answer and answer == prompt:
        yield "answer-is-prompt", answer[:40]
    elif len(answer) >= 12 and prompt.removesuffix("</s>").rstrip().endswith(answer):
        yield "answer-in-prompt", answer[:40]


def of_ids(
    ids: np.ndarray, labels: np.ndarray, padding: Collection[int], stops: Collection[int]
) -> Iterator[Symptom]:
    learned = labels != IGNORED
    if (differing := np.flatnonzero(learned & (labels != ids))).size:
        is_shifted = len(ids) > 1 and (labels[:-1] == ids[1:])[learned[:-1]].all()
        at = differing[0]
        yield (
            "shifted" if is_shifted else "other-labels",
            f"position {at} has the id {ids[at]} and the label {labels[at]}",
        )
    for edge in (slice(3), slice(-3, None)):
        if len(ids) > 3 and len(set(ids[edge])) == 1 and ids[edge][0] in padding and learned[edge].all():
            yield "padded", str(ids[edge][0])
            break
    if np.isin(labels[1:], list(stops)).any():
        yield "learned-stop", ""

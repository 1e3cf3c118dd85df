"""Rows that their author did not mean to be learned."""

from typing import Any

from surefit.data.fields import ErrorValue, plain, truth_of
from surefit.data.schema import Example
from surefit.data.tally import BLANK

Reason = tuple[str, str]  # what completes the sentence "These rows ...", and any field that says so
_MEDIA = {f"{kind}{ending}" for kind in ("image", "audio", "video") for ending in ("", "s", "_url", "_path")}


def reason_to_leave_out(example: Example, row: dict[str, Any], ignored: tuple[str, ...]) -> Reason | None:
    for name, value in row.items():
        is_error = isinstance(value, ErrorValue) and name not in example.unread
        if is_error and plain(name) not in map(plain, ignored):
            return "have a spreadsheet error such as #DIV/0!", ""
    if not example.messages:
        return None
    for name, value in example.unread.items():
        field = plain(name.rpartition("].")[2])
        if field in _MEDIA and truth_of(value) is not False:
            return f"need their {field!r}, which is not text,", field
        # A label of 0 is usually a class, so only the word "false" marks a bad answer.
        is_bad = field == "label" and truth_of(value) is False and str(value)[0] != "0"
        is_bad |= field == "train" and truth_of(value) is False
        if is_bad or (field == "rejected" and str(value).lower() == "true"):
            return f"are marked as not to be learned, by their {field!r},", field
    answers = (turn for turn in example.messages[1:] if turn["role"] == "assistant" and turn.get("weight", 1))
    is_blank = any(not (turn["content"].strip() or "tool_calls" in turn) for turn in answers)
    return (BLANK, "") if is_blank else None

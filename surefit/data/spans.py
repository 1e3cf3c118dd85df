"""Which parts of a conversation are learned: what the model must write after each prompt that it is served.

A span is the difference between two renderings, and is never searched for. Answers share a document as
long as each prompt goes on from the answer before it. Where earlier turns are rewritten, another starts.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from surefit.data import limits
from surefit.data.dialect import SAID, Dialect, after_think_markup, reasoning_in
from surefit.data.turns import Turn

Parts = list[tuple[str, bool]]  # texts, and whether each is learned
FEW = 8  # answers; up to here, rendering all that stands before each of them costs little


class Answer(NamedTuple):
    prompt: str
    text: str  # with its stop token, if the template writes one
    after: str
    is_open: bool  # if it does not
    mismatch: tuple[str, str] | None  # how the serving prompt ends, and this one, if they differ


class Layout(NamedTuple):
    documents: list[Parts]
    unshown: frozenset[str] = frozenset()
    mismatch: tuple[str, str] | None = None
    unreached: int = 0  # answers that were not laid out, because their prompts fill a whole sequence
    cut: tuple[str, ...] = ()  # an encoder-decoder's sides that lost their ends


def lay_out(
    dialect: Dialect, turns: list[Turn], settings: dict[str, Any], fits: Callable[[str], bool], where: str
) -> Layout:
    """`settings` are the template's variables, such as `tools`. `fits` says if a prompt leaves any room."""
    messages, render = dialect.adapt(turns), partial(dialect.render, **settings)
    spoken = [index for index, turn in enumerate(turns) if turn["role"] == "assistant" and index]
    learned = [index for index in spoken if turns[index].get("weight", 1)]
    unshown, mismatches = set(dialect.unshown(turns, bool(settings.get("tools")))), []
    if not learned:
        return Layout([])

    def answer(index: int, start: int = 0) -> Answer:
        """With `start`, the turns between the first prompt and that one are left out."""
        before = messages[: spoken[0]] + messages[start:index] if start else messages[:index]
        reasoning = reasoning_in(turns[index])
        found = _answer(dialect, render, before, messages[index], bool(reasoning))
        if reasoning and not _shows(found.text, reasoning, turns[index]):
            unshown.add("reasoning")
        if turns[index - 1]["role"] != "assistant":  # no server asks for an answer right after another
            mismatches.append(found.mismatch)
        return found

    laid_out = _in_windows(dialect, answer, learned) or _one_by_one(dialect, answer, learned, fits, where)
    documents, last, unreached = laid_out
    said, has_more = last.prompt + last.text, learned[-1] < len(messages) - 1 and not unreached
    if has_more and not last.is_open and (whole := render(messages)).startswith(said):
        last = last._replace(after=whole[len(said) :])
    _close(dialect, documents[-1], last)
    return Layout(documents, frozenset(unshown), next(filter(None, mismatches), None), unreached)


def _shows(text: str, reasoning: str, turn: Turn) -> bool:
    """The answer itself may repeat the reasoning's last line."""
    last = reasoning.splitlines()[-1].strip()
    return text.count(last) > (turn["content"].strip().count(last) if "reasoning" in turn else 0)


def _answer(
    dialect: Dialect, render: Callable[..., str], before: list[Turn], turn: Turn, has_reasoning: bool
) -> Answer:
    cue, whole = render(before, True), render([*before, turn])
    start, mismatch = len(cue), None
    if dialect.keeps_cue and not has_reasoning and not whole.startswith(cue):
        whole = after_think_markup(cue, whole)
    if not whole.startswith(cue):
        # The generation prompt has text that the finished turn lacks. Find where two answers start to differ.
        other = render([*before, *dialect.adapt([{"role": "assistant", "content": "\ue000" + SAID}])])
        start = _shared(dialect, whole, other)
        parting = max(0, min(start, _shared(dialect, whole, cue)) - 24)
        mismatch = cue[parting:][-80:], whole[parting:start][-80:]
    stop, after = dialect.call_ending if "tool_calls" in turn else dialect.answer_ending
    text = whole[start:]
    if not (stop and text.endswith(stop + after)):  # it may end otherwise after a tool's result
        stop = next((each for each in dialect.stops if text.rstrip().endswith(each)), "")
        after = text[len(text.rstrip()) :] if stop else ""
    return Answer(whole[:start], text.removesuffix(after), after, not stop, mismatch)


def _shared(dialect: Dialect, text: str, other: str) -> int:
    """The length of what both start with, which never ends within a marker."""
    length = len(os.path.commonprefix([text, other]))
    markers = dialect.added.finditer(text, max(0, length - 64), length + 64)
    return next((marker.start() for marker in markers if marker.start() < length < marker.end()), length)


def _go_on(dialect: Dialect, parts: Parts, earlier: Answer, later: Answer) -> bool:
    """Add the later answer to the document, if its prompt continues the earlier one."""
    said = earlier.prompt + earlier.text
    if not later.prompt.startswith(said):
        return False
    between = later.prompt[len(said) :]
    if earlier.is_open:
        role = next((each for each in dialect.next_roles if between.lstrip().startswith(each)), None)
        if not role:
            return False
        space, _, between = between.partition(role)
        parts[-1] = (parts[-1][0] + space + role, True)
    parts += [(between, False), (later.text, True)]
    return True


def _close(dialect: Dialect, parts: Parts, answer: Answer) -> None:
    if answer.is_open:  # the model needs a stop token, though the template has none
        parts[-1] = (parts[-1][0] + dialect.eos, True)
    elif answer.after:
        parts.append((answer.after, False))


def _one_by_one(
    dialect: Dialect,
    answer: Callable[..., Answer],
    learned: list[int],
    fits: Callable[[str], bool],
    where: str,
) -> tuple[list[Parts], Answer, int]:
    """The documents, the last answer in them, and the number of answers after it."""
    earlier = answer(learned[0])
    documents, size = [[(earlier.prompt, False), (earlier.text, True)]], 0
    for done, later in enumerate(map(answer, learned[1:]), 1):
        if done % 64 == 0 and not fits(later.prompt):  # within one long document
            return documents, earlier, len(learned) - done
        if not _go_on(dialect, documents[-1], earlier, later):
            if not fits(later.prompt):  # and each document after it has a longer prompt
                return documents, earlier, len(learned) - done
            size += len(later.prompt)
            limits.DOCUMENTS.check(size, where)
            _close(dialect, documents[-1], earlier)
            documents.append([(later.prompt, False), (later.text, True)])
        earlier = later
    return documents, earlier, 0


def _in_windows(
    dialect: Dialect, answer: Callable[..., Answer], learned: list[int]
) -> tuple[list[Parts], Answer, int] | None:
    """In linear time: each answer is rendered after the last one alone, and the whole is checked once."""
    if len(learned) <= FEW:
        return None
    first = answer(learned[0])
    parts = [(first.prompt, False), (first.text, True)]
    try:
        for earlier, later in zip(learned, learned[1:], strict=False):
            if not _go_on(dialect, parts, answer(earlier, earlier), answer(later, earlier)):
                return None
    except Exception:  # the template may refuse a window of a conversation that it takes whole
        return None
    last = answer(learned[-1])
    return ([parts], last, 0) if "".join(text for text, _ in parts) == last.prompt + last.text else None

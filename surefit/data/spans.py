"""Decide which parts of a conversation are learned: what the model must write after each prompt.

An answer's text is the difference between the conversation rendered with and without that answer; it is never
searched for. Answers share one document as long as each prompt continues the answer before it. Where the
template rewrites earlier turns, for example to drop their reasoning, a new document starts.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from surefit.data import limits
from surefit.data.dialect import SAID, Dialect, after_think_markup, reasoning_in
from surefit.data.turns import Turn

Parts = list[tuple[str, bool]]  # texts, and whether each is learned
FEW = 8  # up to this many answers, it is cheap to render the whole conversation again for each one


class Answer(NamedTuple):
    prompt: str
    text: str  # with its stop token, if the template writes one
    after: str  # what follows the stop token when this turn is the last
    is_open: bool  # whether the template writes no stop token
    mismatch: tuple[str, str] | None  # the ends of the generation prompt and of `prompt`, if they differ


class Layout(NamedTuple):
    documents: list[Parts]
    unshown: frozenset[str] = frozenset()  # what the template leaves out, such as "reasoning"
    mismatch: tuple[str, str] | None = None
    unreached: int = 0  # answers that were not laid out, because their prompts fill a whole sequence
    cut: tuple[str, ...] = ()  # an encoder-decoder's sides that lost their ends


def lay_out(
    dialect: Dialect, turns: list[Turn], settings: dict[str, Any], fits: Callable[[str], bool], where: str
) -> Layout:
    """Render a conversation as documents, each a list of learned and unlearned parts.

    `settings` are the template's variables, such as `tools`. `fits` says whether a prompt leaves room for an
    answer.
    """
    messages = dialect.adapt(turns)
    render = partial(dialect.render, **settings)
    spoken = [index for index, turn in enumerate(turns) if turn["role"] == "assistant" and index > 0]
    learned = [index for index in spoken if turns[index].get("weight", 1)]
    unshown = set(dialect.unshown(turns, bool(settings.get("tools"))))
    mismatches: list[tuple[str, str] | None] = []
    if not learned:
        return Layout([])

    def answer(index: int, start: int = 0) -> Answer:
        """The answer in turn `index`. With `start`, skip the turns from the first answer up to `start`."""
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
    has_later_turns = learned[-1] < len(messages) - 1 and not unreached
    if has_later_turns and not last.is_open:  # they stay in the document, unlearned
        said = last.prompt + last.text
        whole = render(messages)
        if whole.startswith(said):
            last = last._replace(after=whole[len(said) :])
    _close(dialect, documents[-1], last)
    return Layout(documents, frozenset(unshown), next(filter(None, mismatches), None), unreached)


def _shows(text: str, reasoning: str, turn: Turn) -> bool:
    """Whether the rendered answer `text` includes the reasoning, judged by the reasoning's last line."""
    last = reasoning.splitlines()[-1].strip()
    # The answer itself may repeat that line.
    repeats = turn["content"].strip().count(last) if "reasoning" in turn else 0
    return text.count(last) > repeats


def _answer(
    dialect: Dialect, render: Callable[..., str], before: list[Turn], turn: Turn, has_reasoning: bool
) -> Answer:
    """Render `turn` after the turns `before` it, and split the result into the prompt and the answer."""
    cue = render(before, True)
    whole = render([*before, turn])
    start = len(cue)
    mismatch = None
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
    if not (stop and text.endswith(stop + after)):  # a turn may end differently after a tool's result
        stop = next((each for each in dialect.stops if text.rstrip().endswith(each)), "")
        after = text[len(text.rstrip()) :] if stop else ""
    return Answer(whole[:start], text.removesuffix(after), after, not stop, mismatch)


def _shared(dialect: Dialect, text: str, other: str) -> int:
    """The length of the common prefix of both texts, shortened so as not to end inside an added token."""
    length = len(os.path.commonprefix([text, other]))
    for marker in dialect.added.finditer(text, max(0, length - 64), length + 64):
        if marker.start() < length < marker.end():
            return marker.start()
    return length


def _extend(dialect: Dialect, parts: Parts, earlier: Answer, later: Answer) -> bool:
    """Add the later answer to the document if its prompt continues the earlier one, and say if it did."""
    said = earlier.prompt + earlier.text
    if not later.prompt.startswith(said):
        return False
    between = later.prompt[len(said) :]
    if earlier.is_open:  # the model ends such a turn by opening the next, so that token is learned too
        role = next((each for each in dialect.next_roles if between.lstrip().startswith(each)), None)
        if not role:
            return False
        space, _, between = between.partition(role)
        parts[-1] = (parts[-1][0] + space + role, True)
    parts += [(between, False), (later.text, True)]
    return True


def _close(dialect: Dialect, parts: Parts, answer: Answer) -> None:
    """End the document after its last answer."""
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
    """Lay out each answer after its whole prompt, which takes quadratic time.

    Returns the documents, the last answer in them, and the number of later answers whose prompts do not fit.
    """
    earlier = answer(learned[0])
    documents = [[(earlier.prompt, False), (earlier.text, True)]]
    size = 0
    for done, later in enumerate(map(answer, learned[1:]), 1):
        if done % 64 == 0 and not fits(later.prompt):  # a single long document is checked now and then
            return documents, earlier, len(learned) - done
        if not _extend(dialect, documents[-1], earlier, later):
            if not fits(later.prompt):  # and every later document would have a longer prompt still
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
    """Lay out a long conversation as one document in linear time, or return None if that fails.

    Each answer is rendered after only the first prompt and the previous answer. The result is then checked
    against one rendering of the whole conversation.
    """
    if len(learned) <= FEW:
        return None
    first = answer(learned[0])
    parts = [(first.prompt, False), (first.text, True)]
    try:
        for earlier, later in zip(learned, learned[1:], strict=False):
            if not _extend(dialect, parts, answer(earlier, earlier), answer(later, earlier)):
                return None
    except Exception:  # a template may refuse an excerpt of a conversation that it accepts whole
        return None
    last = answer(learned[-1])
    if "".join(text for text, _ in parts) != last.prompt + last.text:
        return None
    return [parts], last, 0

"""Find out what form of messages a chat template takes, how its turns end, and what it leaves out.

A template is arbitrary Jinja code, so it is probed: small conversations are rendered with marker words, and
the result is searched for those words. Here, "cue" means the generation prompt.
"""

import re
from collections.abc import Callable, Collection
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from surefit.data.turns import REASONING, Turn, as_json, text_with_calls

Render = Callable[..., str]  # takes messages, whether to add the generation prompt, and template variables
# The marker words are plain letters, so that no escaping changes them, and occur in no template.
ASKED, SAID, THOUGHT, LAST_ARGUMENT = "Zqask", "Zqsaid", "Zqthought", "Zqlast"
_PARAMETERS = {
    "type": "object",
    "properties": {"p": {"type": "string", "description": "p"}},
    "required": ["p"],
}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "Zqtool", "parameters": _PARAMETERS}}]
# Splits a text into reasoning and answer. Some files leave <think> to the prompt, so a lone </think> counts
# too, unless it stands between words, where the text only mentions the tag.
_TAGGED = re.compile(
    r"\s*(?:<think>|(?=.*?(?:\n</think>|</think>\S|</think>\n)))(.*?)</think>\s*(.*)", re.DOTALL
)
# How a generation prompt may end: in an open think block, or in an empty one. The last form is Gemma 4's.
_THINK_MARKUP = re.compile(r"(<think>\s*(</think>\s*)?|<\|channel>thought\s*<channel\|>)\Z")
_EMPTY_THINKING = re.compile(r"(<think>\s*)?</think>")


class Ending(NamedTuple):
    stop: str  # the token that ends a turn; empty if the template writes none
    after: str  # the text that follows the stop token in the last turn


def reasoning_in(turn: Turn) -> str:
    """The turn's reasoning, whether it has a field of its own or stands between think tags."""
    if turn.get("reasoning"):
        return turn["reasoning"].strip()
    tagged = "</think>" in turn["content"] and _TAGGED.match(turn["content"])
    return tagged[1].strip() if tagged else ""


def without_reasoning(text: str) -> str:
    """The answer that follows the think tags. If the text was cut off during its reasoning, that is empty."""
    tagged = "</think>" in text and _TAGGED.match(text)
    if tagged:
        return tagged[2].strip()
    if text.lstrip().startswith("<think>"):
        return ""
    return text.strip()


def after_think_markup(cue: str, whole: str) -> str:
    """Move the last answer of `whole`, which has no reasoning, behind the think markup that ends `cue`."""
    markup = _THINK_MARKUP.search(cue, max(0, len(cue) - 64))
    if not (markup and whole.startswith(cue[: markup.start()])):
        return whole
    answer = whole[markup.start() :]
    if empty := _EMPTY_THINKING.match(answer):
        answer = answer[empty.end() :]
    is_open = markup[0].strip() == "<think>"
    return f"{cue}</think>{answer}" if is_open else cue + answer


def _calling(*arguments: str, content: str = "") -> Turn:
    """An assistant turn for a probe, with one tool call for each of `arguments`."""
    turn: Turn = {"role": "assistant", "content": content}
    for number, argument in enumerate(arguments):
        function = {"name": "f", "arguments": {"p": argument}}
        call = {"id": f"call{number:05}", "type": "function", "function": function}
        turn.setdefault("tool_calls", []).append(call)
    return turn


def _alternatives(tokens: Collection[str]) -> re.Pattern:
    """A pattern that matches any of the tokens, the longest first. With no tokens, it never matches."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class Dialect:
    """The habits of one chat template. `special` and `added` are the tokenizer's tokens of those kinds."""

    def __init__(self, render: Render, eos: str, special: Collection[str], added: Collection[str]) -> None:
        # Whether an answer without reasoning is trained after the generation prompt's think markup.
        self.keeps_cue = False
        self.render = render
        self.eos = eos
        self.special = _alternatives([token for token in {*special, eos} if token.strip()])
        self.added = _alternatives([token for token in added if token.strip()])
        self.lost = lru_cache(maxsize=256)(self._lost)
        # The probes below go through `_in_form`, which reads these three, so they start as the usual form.
        self.wants_parts = False  # whether content must be a list of typed parts
        self.arguments_as_text = False  # whether a tool call's arguments must be a JSON string
        self.shows_calls = True  # whether the template renders tool calls at all

        as_text = {"role": "user", "content": ASKED}
        as_parts = {"role": "user", "content": _as_parts(ASKED)}
        self.wants_parts = ASKED not in self._try([as_text]) and ASKED in self._try([as_parts])
        as_object = self._after_question(_calling(LAST_ARGUMENT))
        if LAST_ARGUMENT not in as_object or "{'p'" in as_object:  # lost, or printed as a Python dict
            self.arguments_as_text = True
            self.shows_calls = LAST_ARGUMENT in self._after_question(_calling(LAST_ARGUMENT))

    def _try(self, messages: list[Turn], cue: bool = False, **settings: Any) -> str:
        try:
            return self.render(messages, cue, **settings)
        except Exception:  # a template may raise anything; a real row that it refuses reports the reason
            return ""

    def _after_question(self, *turns: Turn, cue: bool = False) -> str:
        """Render a question and then these turns, and return the text that follows the question."""
        messages = [self._in_form(turn) for turn in ({"role": "user", "content": ASKED}, *turns)]
        settings = {"tools": _TOOLS} if any("tool_calls" in turn for turn in turns) else {}
        return self._try(messages, cue, **settings).partition(ASKED)[2]

    # The form of messages that the template takes

    def adapt(self, messages: list[Turn]) -> list[Turn]:
        """Convert turns from the form of turns.py to the form that this template takes."""
        return [self._in_form(self._with_reasoning(turn)) for turn in messages]

    def _in_form(self, turn: Turn) -> Turn:
        turn = {key: value for key, value in turn.items() if key not in ("weight", "in_prompt")}
        if "reasoning" in turn:
            turn |= dict.fromkeys(REASONING, turn["reasoning"])
        if "tool_calls" in turn and not self.shows_calls:
            # Write the calls as text, or the turn would teach the model to say nothing.
            turn["content"] = text_with_calls(turn)
            del turn["tool_calls"]
        if "tool_calls" in turn and self.arguments_as_text:
            turn["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}
                for call in turn["tool_calls"]
            ]
        if self.wants_parts:
            turn["content"] = _as_parts(turn["content"])
        return turn

    def _with_reasoning(self, turn: Turn) -> Turn:
        """Move the turn's reasoning between its field and think tags, if the template needs that."""
        if turn["role"] != "assistant":
            return turn
        reasoning = reasoning_in(turn)
        if not reasoning:
            return turn
        if "reasoning" not in turn and self._reasoning_form == "field":
            return turn | {"reasoning": reasoning, "content": _TAGGED.sub(r"\2", turn["content"], 1)}
        if "reasoning" in turn and self._reasoning_form == "tags":
            others = {key: value for key, value in turn.items() if key != "reasoning"}
            return others | {"content": f"{self._opening}{reasoning}</think>{turn['content']}"}
        return turn

    @cached_property
    def _opening(self) -> str:
        """The open think tag that ends the generation prompt, or "" if there is none."""
        found = re.search(r"<think>\s*$", self._after_question(cue=True))
        return found[0] if found else ""

    @cached_property
    def _reasoning_form(self) -> str:
        """Where the template needs reasoning: "field" or "tags"; "either" if it takes both or neither."""
        in_field = self._after_question(_calling(content=SAID) | {"reasoning": THOUGHT})
        in_tags = self._after_question(_calling(content=f"<think>{THOUGHT}</think>{SAID}"))
        if THOUGHT in in_field:
            return "either" if in_field == in_tags else "field"
        return "tags" if self._opening and THOUGHT in in_tags else "either"

    @cached_property
    def _reasoning_markup(self) -> tuple[str, str]:
        """What a model writes before its reasoning, and between that and its answer."""
        shown = self._after_question(_calling(content=SAID) | {"reasoning": THOUGHT})
        found = re.match(f"(?s)(.*){THOUGHT}(.*){SAID}", shown.removeprefix(self._after_question(cue=True)))
        return (found[1].strip(), found[2].strip()) if found else ("", "")

    def lacks_its_cue(self, **settings: Any) -> bool:
        """Whether an answer without reasoning is rendered after other text than the generation prompt."""
        question, answer = self.adapt([{"role": "user", "content": ASKED}, _calling(content=SAID)])
        cue = self._try([question], True, **settings)
        return not self._try([question, answer], **settings).startswith(cue)

    def final_answer(self, text: str, is_cut: bool) -> str:
        """A generated text without its reasoning, which may be in this template's markup or in think tags.

        `is_cut` says that generation stopped at the length limit, perhaps in the middle of the reasoning.
        """
        opening, border = self._reasoning_markup
        if border and border in text:
            return text.partition(border)[2].strip()
        began_to_reason = self._opening or (opening and text.startswith(opening))
        if is_cut and began_to_reason and "</think>" not in text:
            return ""
        return without_reasoning(text)

    # How the template's turns end

    @cached_property
    def answer_ending(self) -> Ending:
        shown = self._after_question(_calling(content=SAID) | {"reasoning": THOUGHT})
        if SAID not in shown:
            shown = self._after_question(_calling(content=SAID))
        followed = self._after_question(_calling(content=SAID), {"role": "user", "content": "Q"})
        return self._ending(shown, SAID, THOUGHT, followed.partition(SAID)[2])

    @cached_property
    def call_ending(self) -> Ending:
        shown = self._after_question(_calling("Zqfirst", LAST_ARGUMENT))
        if LAST_ARGUMENT not in shown:
            shown = self._after_question(_calling(LAST_ARGUMENT))
        if self.answer_ending.stop and shown.endswith("".join(self.answer_ending)):
            return self.answer_ending
        return self._ending(shown, LAST_ARGUMENT, "Zqfirst", "")

    def _ending(self, shown: str, last: str, earlier: str, followed: str) -> Ending:
        """Find the first special token after the turn's last text that does not also occur within the turn.

        `shown` is the rendered turn, in which `earlier` and `last` are marker words. `followed` is the text
        after `last` when another turn follows. The EOS token is preferred if it ends the turn there too.
        """
        before, _, rest = shown.rpartition(last)
        if not before:
            return Ending("", "")
        within = before.partition(earlier)[2]
        found = [token for token in self.special.finditer(rest) if token[0] not in within]
        if last == LAST_ARGUMENT:
            # A call's own markup may have special tokens, so only the very last one can end the turn.
            found = [token for token in found if not rest[token.end() :].strip()]
        if not found:
            return Ending("", "")
        for token in found:
            if token[0] == self.eos and followed.startswith(rest[: token.end()]):
                return Ending(token[0], rest[token.end() :])
        return Ending(found[0][0], rest[found[0].end() :])

    @cached_property
    def next_roles(self) -> list[str]:
        """The tokens that open the next turn, which serve as stop tokens where a turn has no end token."""
        result = {"role": "tool", "content": "R", "name": "f", "tool_call_id": "call00000"}
        exchanges = [
            (self.answer_ending, _calling(content=SAID), {"role": "user", "content": "Q"}),
            (self.call_ending, _calling(LAST_ARGUMENT), result),
        ]
        roles = []
        for ending, turn, reply in exchanges:
            alone = self._after_question(turn)
            followed = self._after_question(turn, reply)
            if alone and not ending.stop and followed.startswith(alone):
                role = self.special.match(followed[len(alone) :].lstrip())
                if role:
                    roles.append(role[0])
        return roles

    @property
    def stops(self) -> list[str]:
        ends = [self.eos, self.answer_ending.stop, self.call_ending.stop, *self.next_roles]
        return list(dict.fromkeys(stop for stop in ends if stop.strip()))

    @property
    def foreign_ending(self) -> str | None:
        """What looks like the template's stop token, but is plain text to this tokenizer."""
        rest = self._after_question(_calling(content=SAID)).partition(SAID)[2]
        found = re.match(r"\s*(<\|\w+\|>|<end_of_turn>|</s>)", rest)
        return found[1] if found and not self.added.fullmatch(found[1]) and found[1] != self.eos else None

    @cached_property
    def turn_markers(self) -> re.Pattern:
        """The tokens that open and close turns. Think tags and tool tags are part of what a turn says."""
        exchange = [self._in_form({"role": role, "content": "Q"}) for role in ("user", "assistant", "user")]
        system = self._in_form({"role": "system", "content": "Q"})
        shown = self._try(exchange[:2]) + self._try(exchange, True) + self._try([system, *exchange], True)
        tokens = {*self.added.findall(shown), *self.stops}
        markers = []
        for token in tokens:
            is_markup = self.special.fullmatch(token) or token[0] in "<["
            if is_markup and len(token) > 1 and not re.search("(?i)think|thought|tool", token):
                markers.append(token)
        return _alternatives(markers)

    # What the template leaves out

    def unshown(self, messages: list[Turn], has_tools: bool) -> frozenset[str]:
        """Descriptions of the parts of this conversation that the template drops, such as "tools".

        Conversations of one shape lose the same parts, so each shape is rendered only once.
        """
        shape = tuple(
            (turn["role"], bool(turn["content"].strip()), len(turn.get("tool_calls", ())), "name" in turn)
            for turn in messages
        )
        return self.lost(shape, has_tools)

    def _lost(self, shape: tuple[tuple[str, bool, int, bool], ...], has_tools: bool) -> frozenset[str]:
        """Render a conversation of this shape with a marker word in each text, and see which are missing."""
        marked = []
        lost: set[str] = set()
        expected: dict[str, str] = {}  # for each marker word, what has been lost if the word is missing
        if has_tools:
            expected["Zqtool"] = "tools"
        for index, (role, has_content, calls, has_name) in enumerate(shape):
            text = f"Zq{index}q" if has_content else ""
            arguments = ["v"] * calls
            turn = _calling(*arguments, content=text) | {"role": role}
            if role == "tool":
                turn |= {"name": "f", "tool_call_id": "call00000"}
            elif has_name:
                name = f"Zq{index}n"
                turn["name"] = name
                expected[name] = "the names of speakers"
            # Answers are probed one at a time below, unless one opens the conversation.
            if has_content and (role != "assistant" or index == 0):
                expected[text] = f"turns of the role {role}"
            marked.append(self._in_form(turn))
        if shown := self._try(marked, tools=_TOOLS if has_tools else None):
            found = set(re.findall(r"Zq(?:\d+[qn]|tool)", shown))
            lost |= {what for text, what in expected.items() if text not in found}
        answer_shapes = {(has_content, calls) for role, has_content, calls, _ in shape if role == "assistant"}
        for has_content, calls in answer_shapes:
            lost |= self._lost_of_answer(has_content, calls)
        return frozenset(lost)

    def _lost_of_answer(self, has_content: bool, calls: int) -> set[str]:
        arguments = [f"Zq{number}q" for number in range(calls)]
        shown = self._after_question(_calling(*arguments, content=SAID if has_content else ""))
        lost: set[str] = set()
        if not shown:
            return lost
        if calls and not self.shows_calls:
            lost.add("tool calls")
        if not all(argument in shown for argument in arguments):
            lost.add("more than one tool call in a turn")
        if has_content and SAID not in shown:
            lost.add("text beside a tool call" if calls else "turns of the role assistant")
        return lost


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]

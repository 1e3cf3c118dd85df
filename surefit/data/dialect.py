"""What a chat template wants and what it shows, found by rendering small conversations with marked texts."""

import re
from collections.abc import Callable, Collection
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from surefit.data.turns import REASONING, Turn, as_json, text_with_calls

Render = Callable[..., str]  # of messages, whether to cue an answer, and the template's own variables
# Plain letters, which no escaping changes and no template has.
ASKED, SAID, THOUGHT, LAST_ARGUMENT = "Zqask", "Zqsaid", "Zqthought", "Zqlast"
_PARAMETERS = {
    "type": "object",
    "properties": {"p": {"type": "string", "description": "p"}},
    "required": ["p"],
}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "Zqtool", "parameters": _PARAMETERS}}]
# Some files leave the opening tag to the prompt. One that stands between words is only talked about.
_TAGGED = re.compile(
    r"\s*(?:<think>|(?=.*?(?:\n</think>|</think>\S|</think>\n)))(.*?)</think>\s*(.*)", re.DOTALL
)
# How a generation prompt may end: in an open think block, or in an empty one. The last form is Gemma 4's.
_THINK_MARKUP = re.compile(r"(<think>\s*(</think>\s*)?|<\|channel>thought\s*<channel\|>)\Z")
_EMPTY_THINKING = re.compile(r"(<think>\s*)?</think>")


class Ending(NamedTuple):
    stop: str  # empty if the template writes none
    after: str  # what follows it when the turn is the last


def reasoning_in(turn: Turn) -> str:
    tagged = "</think>" in turn["content"] and _TAGGED.match(turn["content"])
    return (turn.get("reasoning") or (tagged[1] if tagged else "")).strip()


def without_reasoning(text: str) -> str:
    """An answer that was cut off while it reasoned has nothing left."""
    tagged = "</think>" in text and _TAGGED.match(text)
    return tagged[2].strip() if tagged else "" if text.lstrip().startswith("<think>") else text.strip()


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
    functions = ({"name": "f", "arguments": {"p": argument}} for argument in arguments)
    calls = [{"id": f"call{i:05}", "type": "function", "function": f} for i, f in enumerate(functions)]
    return {"role": "assistant", "content": content} | ({"tool_calls": calls} if calls else {})


def _alternatives(tokens: Collection[str]) -> re.Pattern:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class Dialect:
    def __init__(self, render: Render, eos: str, special: Collection[str], added: Collection[str]) -> None:
        self.keeps_cue = (
            False  # whether an answer without reasoning gets the generation prompt's think markup
        )
        self.render, self.eos = render, eos
        self.special = _alternatives([token for token in {*special, eos} if token.strip()])
        self.added = _alternatives([token for token in added if token.strip()])
        self.lost = lru_cache(maxsize=256)(self._lost)
        self.wants_parts = self.arguments_as_text = False
        self.shows_calls = True

        user, parts = {"role": "user", "content": ASKED}, {"role": "user", "content": _as_parts(ASKED)}
        self.wants_parts = ASKED not in self._try([user]) and ASKED in self._try([parts])
        as_object = self._after_question(_calling(LAST_ARGUMENT))
        if LAST_ARGUMENT not in as_object or "{'p'" in as_object:  # the second is Python's spelling
            self.arguments_as_text = True
            self.shows_calls = LAST_ARGUMENT in self._after_question(_calling(LAST_ARGUMENT))

    def _try(self, messages: list[Turn], cue: bool = False, **settings: Any) -> str:
        try:
            return self.render(messages, cue, **settings)
        except Exception:  # a template raises what it likes; a row that it refuses will say why
            return ""

    def _after_question(self, *turns: Turn, cue: bool = False) -> str:
        """From the question on."""
        messages = [self._in_form(turn) for turn in ({"role": "user", "content": ASKED}, *turns)]
        settings = {"tools": _TOOLS} if any("tool_calls" in turn for turn in turns) else {}
        return self._try(messages, cue, **settings).partition(ASKED)[2]

    # What it wants

    def adapt(self, messages: list[Turn]) -> list[Turn]:
        """Our turns, as this template takes them."""
        return [self._in_form(self._with_reasoning(turn)) for turn in messages]

    def _in_form(self, turn: Turn) -> Turn:
        turn = {key: value for key, value in turn.items() if key not in ("weight", "in_prompt")}
        if "reasoning" in turn:
            turn |= dict.fromkeys(REASONING, turn["reasoning"])
        if "tool_calls" in turn and not self.shows_calls:  # or the turn would teach it to say nothing
            turn["content"] = text_with_calls(turn)
            del turn["tool_calls"]
        if "tool_calls" in turn and self.arguments_as_text:
            turn["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}
                for call in turn["tool_calls"]
            ]
        return turn | {"content": _as_parts(turn["content"])} if self.wants_parts else turn

    def _with_reasoning(self, turn: Turn) -> Turn:
        if turn["role"] != "assistant" or not (reasoning := reasoning_in(turn)):
            return turn
        if "reasoning" not in turn and self._reasoning_form == "field":
            return turn | {"reasoning": reasoning, "content": _TAGGED.sub(r"\2", turn["content"], 1)}
        if "reasoning" in turn and self._reasoning_form == "tags":
            others = {key: value for key, value in turn.items() if key != "reasoning"}
            return others | {"content": f"{self._opening}{reasoning}</think>{turn['content']}"}
        return turn

    @cached_property
    def _opening(self) -> str:
        """The think tag with which the template cues an answer, if it does."""
        found = re.search(r"<think>\s*$", self._after_question(cue=True))
        return found[0] if found else ""

    @cached_property
    def _reasoning_form(self) -> str:
        """Which one it needs, "field" or "tags"; or "either", if it takes both alike or knows neither."""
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
        """Whether an answer without reasoning is rendered otherwise than after the generation prompt."""
        question, answer = self.adapt([{"role": "user", "content": ASKED}, _calling(content=SAID)])
        cue = self._try([question], True, **settings)
        return not self._try([question, answer], **settings).startswith(cue)

    def final_answer(self, text: str, is_cut: bool) -> str:
        """What a model wrote, without its reasoning, in this template's markup or in think tags."""
        opening, border = self._reasoning_markup
        if border and border in text:
            return text.partition(border)[2].strip()
        began_to_reason = self._opening or (opening and text.startswith(opening))
        return "" if is_cut and began_to_reason and "</think>" not in text else without_reasoning(text)

    # How its turns end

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
        """The first special token after the turn's last text that does not also stand within the turn."""
        before, _, rest = shown.rpartition(last)
        within = before.partition(earlier)[2]
        found = [token for token in self.special.finditer(rest if before else "") if token[0] not in within]
        if last == LAST_ARGUMENT:
            # A call's own markup may have special tokens, so only the very last one can end the turn.
            found = [token for token in found if not rest[token.end() :].strip()]
        is_eos = (
            token for token in found if token[0] == self.eos and followed.startswith(rest[: token.end()])
        )
        ends = [*is_eos, *found]
        return Ending(ends[0][0], rest[ends[0].end() :]) if ends else Ending("", "")

    @cached_property
    def next_roles(self) -> list[str]:
        """Where a turn has no end of its own, the model stops by opening the next one."""
        result = {"role": "tool", "content": "R", "name": "f", "tool_call_id": "call00000"}
        exchanges = [
            (self.answer_ending, _calling(content=SAID), {"role": "user", "content": "Q"}),
            (self.call_ending, _calling(LAST_ARGUMENT), result),
        ]
        roles: list[re.Match] = []
        for ending, turn, reply in exchanges:
            alone, followed = self._after_question(turn), self._after_question(turn, reply)
            if alone and not ending.stop and followed.startswith(alone):
                roles += filter(None, [self.special.match(followed[len(alone) :].lstrip())])
        return [role[0] for role in roles]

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
        markers = (token for token in tokens if self.special.fullmatch(token) or token[0] in "<[")
        return _alternatives([m for m in markers if m[1:] and not re.search("(?i)think|thought|tool", m)])

    # What it leaves out

    def unshown(self, messages: list[Turn], has_tools: bool) -> frozenset[str]:
        """Rows of one shape lose the same things, so each shape is rendered once."""
        shape = tuple(
            (turn["role"], bool(turn["content"].strip()), len(turn.get("tool_calls", ())), "name" in turn)
            for turn in messages
        )
        return self.lost(shape, has_tools)

    def _lost(self, shape: tuple[tuple[str, bool, int, bool], ...], has_tools: bool) -> frozenset[str]:
        marked, expected, lost = [], {"Zqtool": "tools"} if has_tools else {}, set()
        for index, (role, has_content, calls, has_name) in enumerate(shape):
            text, name = f"Zq{index}q" * has_content, f"Zq{index}n"
            turn = _calling(*["v"] * calls, content=text) | {"role": role}
            if role == "tool":
                turn |= {"name": "f", "tool_call_id": "call00000"}
            elif has_name:
                turn["name"], expected[name] = name, "the names of speakers"
            if has_content and (role != "assistant" or not index):
                expected[text] = f"turns of the role {role}"
            marked.append(self._in_form(turn))
        if shown := self._try(marked, tools=_TOOLS if has_tools else None):
            found = set(re.findall(r"Zq(?:\d+[qn]|tool)", shown))
            lost |= {what for text, what in expected.items() if text not in found}
        for has_content, calls in {turn[1:3] for turn in shape if turn[0] == "assistant"}:
            lost |= self._lost_of_answer(has_content, calls)
        return frozenset(lost)

    def _lost_of_answer(self, has_content: bool, calls: int) -> set[str]:
        arguments = [f"Zq{number}q" for number in range(calls)]
        shown = self._after_question(_calling(*arguments, content=SAID * has_content))
        text = "text beside a tool call" if calls else "turns of the role assistant"
        lost = {
            "tool calls": calls and not self.shows_calls,
            "more than one tool call in a turn": not all(argument in shown for argument in arguments),
            text: has_content and SAID not in shown,
        }
        return {what for what, is_lost in lost.items() if shown and is_lost}


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]

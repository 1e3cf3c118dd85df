"""From examples to token ids. Training and generation both come through here, so they cannot differ."""

import copy
import json
import math
import re
from collections.abc import Iterator, Sequence
from datetime import date
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
import numpy as np

from surefit.base import machine
from surefit.base.errors import UserError, bad_data, first_line
from surefit.base.storage import hash_value
from surefit.data import limits, spans
from surefit.data.dialect import Dialect
from surefit.data.fields import characters_in
from surefit.data.schema import IGNORED, Example
from surefit.data.spans import Layout, Parts
from surefit.options import TODAY, DataRules

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Before a user's turn, after it, the cue for the answer, before the answer, between turns.
# A space belongs to the word after it, so koalpaca's cue stops at the colon.
LAYOUTS = {
    "alpaca": ("### Instruction:\n", "\n\n", "### Response:\n", "", "\n\n"),
    "koalpaca": ("### 질문: ", "\n\n", "### 답변:", " ", "\n\n"),
    "raw": ("", "", "", "", ""),
}
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
Messages = list[dict[str, Any]]
Tokens = tuple[np.ndarray, np.ndarray]  # ids, and the labels aligned with them
MOST_SPLITS = 8  # of a conversation, for one token's sake each; more would make its cost quadratic
CONTEXT = 1024  # characters before a part that are tokenized with it; no token reaches back further
# Stands inside a turn marker that is only text, and no token may span it. No valid text holds a surrogate.
_BREAK = "\udfff"
_REFUSALS = (jinja2.TemplateError, ValueError, TypeError, AttributeError, LookupError)  # of a template's code


# The Jinja text of a chat template: ours, and the defaults that are written into one.


def built_in(name: str, starts: bool) -> str:
    """One of our templates as a chat template, so that it is saved with the tokenizer."""
    ask, asked, cue, lead, gap = (json.dumps(part, ensure_ascii=False) for part in LAYOUTS[name])
    start = (
        "{% if not messages[0].content.startswith(bos_token) %}{{ bos_token }}{% endif %}" if starts else ""
    )
    return (
        start + "{% for m in messages %}"
        f"{{% if m.role == 'system' %}}{{{{ m.content + {gap} }}}}"
        f"{{% elif m.role == 'user' %}}{{{{ {ask} + m.content + {asked} }}}}"
        f"{{% elif m.role == 'assistant' %}}{{{{ {cue} + {lead} + m.content + eos_token }}}}"
        f"{{% if not loop.last %}}{{{{ {gap} }}}}{{% endif %}}"
        "{% else %}{{ raise_exception('the role ' + m.role + ' is unknown to it') }}{% endif %}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{{{{ {cue} }}}}{{% endif %}}"
    )


# A system prompt becomes part of the template, so that whatever serves the model gives it the same one.
_BEFORE_SYSTEM = "{% if messages[0]['role'] != 'system' %}{% set messages = [{'role': 'system', 'content': "
_AFTER_SYSTEM = "}] + messages %}{% endif %}{{ '' }}"


def with_system(source: str, prompt: str) -> str:
    return (
        _BEFORE_SYSTEM + json.dumps(prompt, ensure_ascii=False) + _AFTER_SYSTEM + source if prompt else source
    )


def split_system(source: str) -> tuple[str, str]:
    """A saved template without its system prompt, and that prompt."""
    pattern = rf'{re.escape(_BEFORE_SYSTEM)}("(?:[^"\\]|\\.)*"){re.escape(_AFTER_SYSTEM)}'
    found = re.match(pattern, source)
    return (source[found.end() :], json.loads(found[1], strict=False)) if found else (source, "")


def with_defaults(source: str, defaults: dict[str, Any]) -> str:
    """Likewise its own variables. Whoever renders it can still give others."""
    settings = (
        f"{{% if {name} is not defined or {name} is none %}}"
        f"{{% set {name} = {_literal(value)} %}}{{% endif %}}"
        for name, value in defaults.items()
    )
    return "".join(settings) + "{{ '' }}" * bool(defaults) + source


def saved_thinking(source: str) -> dict[str, bool]:
    """The default that `with_defaults` has given to enable_thinking, if any. The first one holds."""
    found = re.search(r"enable_thinking is none %\}\{% set enable_thinking = (true|false) %\}", source)
    return {"enable_thinking": found[1] == "true"} if found else {}


def on_day(source: str, day: date) -> str:
    """With a clock that stands still. transformers lets no function into a template, so this is a macro."""
    if "strftime_now" not in source:
        return source
    codes = sorted(set(re.findall(r"%-?[a-zA-Z]", source)))
    filters = "".join(f" | replace({_literal(code)}, {_literal(day.strftime(code))})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}{{ '' }}" + source


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


# Render and tokenize a conversation with such a template.


class Conversation(list):
    """Messages, with the template's own variables for them, such as `tools`."""

    def __init__(self, messages: Messages, settings: dict[str, Any]) -> None:
        super().__init__(messages)
        self.settings = settings


class Tokenized(NamedTuple):
    documents: list[Tokens]  # several, where the template rewrites earlier turns
    layout: Layout


def settings_of(example: Example) -> dict[str, Any]:
    return example.template_kwargs | ({"tools": example.tools} if example.tools else {})


class Template:
    """A tokenizer and a way to lay out turns.

    `source` is a chat template in place of the tokenizer's, and `defaults` are for its own variables.
    Without `system_prompt`, a saved one holds. `day` is for a template that reads the clock.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        name: str | None,
        system_prompt: str | None = None,
        source: str | None = None,
        defaults: dict[str, Any] | None = None,
        day: date | None = None,
        rules: DataRules = TODAY,
    ) -> None:
        self.tokenizer, self.defaults = tokenizer, defaults or {}
        self.name = name or ("chat" if source or tokenizer.chat_template else "alpaca")
        self.eos, self.eos_id = tokenizer.eos_token or "", tokenizer.eos_token_id
        self.backend = getattr(tokenizer, "backend_tokenizer", None)
        if self.backend:  # a tokenizer.json may carry settings that would cut documents short
            self.backend.no_truncation()
            self.backend.no_padding()
        bos = tokenizer.bos_token_id
        starts = bos is not None and tokenizer.encode("a")[:1] == [bos] != self.encode(["a"])[0][:1]
        self.start = [bos] if starts else []
        self.answer_start: list[int] = []  # the tokens that every answer starts with, which are no text
        if self.name == "chat" and not (source or tokenizer.chat_template):
            raise UserError(
                "--template chat: this tokenizer has no chat template",
                "use --chat_template_path, or --template alpaca, koalpaca or raw",
                "special-tokens",
            )
        has_own = tokenizer.chat_template and (
            self.name == "chat" or isinstance(tokenizer.chat_template, str)
        )
        saved = source or (tokenizer.get_chat_template() if has_own else "")
        own, saved_prompt = split_system(saved)
        own = own if self.name == "chat" else built_in(self.name, starts)
        self.system_prompt = saved_prompt if system_prompt is None else system_prompt
        if unused := [name for name in self.defaults if name not in own]:
            flag = "--tools" if unused[0] == "tools" else "--chat_template_kwargs"
            raise UserError(
                f"{flag}: the {self.name} template has no {unused[0]!r}",
                "drop it, or use --chat_template_path",
            )
        # The raw layout has no turns: its prompts and answers are rendered already.
        self.has_turns = own != built_in("raw", starts)
        own = with_defaults(own, self.defaults)
        self.source = with_system(own, self.system_prompt)
        self.dated_source = on_day(self.source, day or date.today())

        added = tokenizer.added_tokens_decoder.values()
        special = [token.content for token in added if token.special]
        self.dialect = Dialect(self.render, self.eos, special, [token.content for token in added])
        self.dialect.keeps_cue = rules.keeps_cue and self.dialect.lacks_its_cue()
        # What decides a row's tokens beside the source and the tokenizer. It is part of a cache's name.
        self.traits = ["keeps the cue"] if self.dialect.keeps_cue else []
        self._stops = self.dialect.stops if self.eos.strip() else []
        self.stop_ids: list[int] = list(dict.fromkeys(tokenizer.convert_tokens_to_ids(self._stops)))
        if self.system_prompt:
            self._require_system_turn()

    @property
    def thinks_unless_told(self) -> bool:
        """Whether answers without reasoning belong to a mode of the template that is not its default."""
        is_chosen = "enable_thinking" in self.defaults
        return self.dialect.keeps_cue and not (is_chosen or self.dialect.lacks_its_cue(enable_thinking=False))

    def _require_system_turn(self) -> None:
        try:
            shown = self.render(self.dialect.adapt([{"role": "user", "content": "Q"}]), cue=True)
            problem = None if self.system_prompt.strip() in shown else "it leaves the turn out"
        except _REFUSALS as error:
            problem = first_line(error)
        if problem:
            fix = "put that text at the start of each prompt, or use --template alpaca"
            raise UserError(f"--system_prompt: the {self.name} template has no system turn: {problem}", fix)

    def tokenizer_hash(self) -> str:
        """Of all that decides a token: vocabulary, merges, normaliser, splitting rules and special tokens."""
        tokenizer = self.tokenizer
        rules = self.backend.to_str() if self.backend else [type(tokenizer).__name__, tokenizer.get_vocab()]
        return hash_value([rules, self.eos, self.start, tokenizer.split_special_tokens])

    def saved_tokenizer(self) -> "PreTrainedTokenizerBase":
        tokenizer = copy.copy(self.tokenizer)
        named = tokenizer.chat_template if self.name == "chat" else None  # some have another one for tools
        tokenizer.chat_template = named | {"default": self.source} if isinstance(named, dict) else self.source
        return tokenizer

    def encode(self, texts: list[str]) -> list[list[int]]:
        pieces = [text.split(_BREAK) for text in texts]
        # In batches, since the tokenizer's own results are far larger than their ids.
        size = max(1, len(texts) * (machine.cores() << 19) // max(1, sum(map(len, texts))))
        batches = ([first for first, *_ in pieces[at : at + size]] for at in range(0, len(texts), size))
        encoded = [ids for batch in batches for ids in self._encode(batch)]
        for ids, (_, *others) in zip(encoded, pieces, strict=True):
            ids += chain.from_iterable(map(self._unmerged, others))
        return encoded

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if self.backend:  # on all cores, and without the offsets that we do not need
            return [text.ids for text in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        return [self.tokenizer.encode(text, add_special_tokens=False) for text in texts]

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        return self.tokenizer.decode([int(i) for i in ids], clean_up_tokenization_spaces=False)

    def render(self, messages: Messages, cue: bool = False, **settings: Any) -> str:
        return self.tokenizer.apply_chat_template(
            messages, chat_template=self.dated_source, add_generation_prompt=cue, tokenize=False, **settings
        )

    def prompt_ids(self, prompt: str | Messages) -> list[int]:
        """The ids that stood before an answer in training."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        limits.EXAMPLE.check(characters_in(list(messages)), "the prompt")
        messages, settings = self._as_text([self._without_stops(messages), getattr(prompt, "settings", {})])
        try:
            text = self.render(self.dialect.adapt(messages), cue=True, **settings)
        except _REFUSALS as error:
            raise UserError(f"the template refuses the prompt: {error}", "try another --template") from None
        return self.encode([text])[0] or [self.eos_id]

    def positions_of(self, document: Tokens) -> int:
        return len(document[0])

    def _as_text(self, value: Any) -> Any:
        """Break each turn marker within these turns, so that it cannot forge a turn or teach a stop."""
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._as_text(inner) for inner in value]
        if isinstance(value, str) and self.has_turns:
            return self.dialect.turn_markers.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
        return value

    def tokenize_rows(
        self, examples: list[Example], train_on_prompt: bool, reach: float = math.inf
    ) -> list[Tokenized | UserError]:
        """Each example is cut into parts, learned or not, whose borders stay borders between tokens.

        A conversation of several documents ends where a prompt has `reach` tokens.
        """
        layouts = [self._lay_out(example, reach) for example in examples]
        documents = (parts for layout in layouts if isinstance(layout, Layout) for parts in layout.documents)
        texts = list(
            dict.fromkeys(text for parts in documents for pair in _in_context(parts) for text in pair)
        )
        encoded = dict(zip(texts, self.encode(texts), strict=True))
        return [
            layout
            if isinstance(layout, UserError)
            else Tokenized(self._tokens(example, layout, encoded, train_on_prompt), layout)
            for example, layout in zip(examples, layouts, strict=True)
        ]

    def _tokens(
        self, example: Example, layout: Layout, encoded: dict[str, list[int]], train_on_prompt: bool
    ) -> list[Tokens]:
        if example.ids is not None:
            return [(np.array(example.ids, np.int32), np.array(example.labels or example.ids, np.int32))]
        if example.text is not None:  # a piece's context is not part of it
            _, (own, _) = self._own_ids(layout.documents[0], encoded)
            tokens = np.array(self._as_document(own, example), np.int32)
            return [(tokens, tokens)]
        results, waiting = list[Tokens](), layout.documents[::-1]
        while waiting:
            parts = waiting.pop()
            learns_all = train_on_prompt and not waiting  # the last document holds every prompt
            last_answer = max(index for index, (_, is_learned) in enumerate(parts) if is_learned)
            ids: list[int] = []
            labels: list[int] = []
            for index, (own, would_merge) in enumerate(self._own_ids(parts, encoded)):
                ids += own
                labels += own if parts[index][1] or learns_all else [IGNORED] * len(own)
                can_split = index < last_answer and not train_on_prompt and len(results) < MOST_SPLITS
                if would_merge and parts[index][1] and can_split:
                    # The next prompt is served with those tokens merged, and so starts a document of its own.
                    prompt = "".join(text for text, _ in parts[: index + 2])
                    waiting.append([(prompt, False), *parts[index + 2 :]])
                    break
            results.append((np.array(ids, np.int32), np.array(labels, np.int32)))
        return results

    def _own_ids(self, parts: Parts, encoded: dict[str, list[int]]) -> Iterator[tuple[list[int], bool]]:
        """Each part's ids, and whether its start would have merged with the text before it."""
        for (part, _), pair in zip(parts, _in_context(parts), strict=True):
            before, through = (encoded[text] if text in encoded else self.encode([text])[0] for text in pair)
            would_merge = through[: len(before)] != before
            yield self._unmerged(part) if would_merge else through[len(before) :], would_merge

    def _unmerged(self, part: str) -> list[int]:
        """Tokenize a part whose start would merge with the text before it."""
        # After an anchor, SentencePiece does not add the space that it puts at the start of a text.
        for anchor in ("\n", "0"):
            alone, joined = self.encode([anchor, anchor + part])
            if joined[: len(alone)] == alone:
                return joined[len(alone) :]
        return self.encode([part])[0]

    def _as_document(self, ids: list[int], example: Example) -> list[int]:
        if not example.context and ids[:1] != self.start:
            ids = self.start + ids
        return [*ids, self.eos_id] if example.last else ids

    def _without_stop(self, text: str) -> str:
        """Text that already ends in a stop token must not get a second one."""
        while stop := next((s for s in self._stops if text.rstrip().endswith(s)), None):
            text = text.rstrip().removesuffix(stop)
        return text

    def _without_stops(self, messages: Messages) -> Messages:
        return [
            turn | {"content": self._without_stop(turn["content"])} if turn["role"] == "assistant" else turn
            for turn in messages
        ]

    def _lay_out(self, example: Example, reach: float) -> Layout | UserError:
        if example.text is not None:
            text = self._without_stop(example.text) if example.last else example.text
            return Layout([[(example.context, False), (text, True)]])
        if example.ids is not None:
            return Layout([])

        def fits(prompt: str) -> bool:  # no tokenizer takes over four tokens for a character
            return 4 * len(prompt) < reach or len(self.encode([prompt])[0]) < reach

        messages, settings = self._as_text([self._without_stops(example.messages), settings_of(example)])
        try:
            layout = spans.lay_out(self.dialect, messages, settings, fits, example.where)
            essential = sorted(layout.unshown & {"turns of the role user", "turns of the role assistant"})
            cause = f"it leaves out {essential[0]}" if essential else None
        except UserError as error:
            return error
        except _REFUSALS as error:
            cause = first_line(error)
        if cause:
            message = f"{example.where}: the {self.name} template refuses these turns: {cause}"
            return bad_data(
                message, "mend the row, or name a template that takes it with --chat_template_path"
            )
        return layout


def _in_context(parts: Parts) -> Iterator[tuple[str, str]]:
    """The text just before each part, alone and with the part."""
    for index, (part, _) in enumerate(parts):
        before = "".join(text for text, _ in parts[max(0, index - 2) : index])[-CONTEXT:]
        yield before, before + part

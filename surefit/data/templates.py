"""Render examples with a chat template and tokenize them.

Training and generation both use this code, so a model is prompted exactly as it was trained.
"""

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

# Each layout has five texts: before a user's turn, after that turn, the generation prompt, before the answer,
# and between turns. A space belongs to the word after it, so koalpaca's generation prompt ends at the colon.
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
# The most times that a conversation is split to avoid a merged token. More would make its cost quadratic.
MOST_SPLITS = 8
CONTEXT = 1024  # characters before a part that are tokenized with it; no token reaches back further
# Inserted into a turn marker that occurs in the user's text, where it must not become a special token. The
# text is tokenized separately on both sides of this character, a surrogate, which no valid text holds.
_BREAK = "\udfff"
# What a template's code may raise when it refuses a conversation.
_REFUSALS = (jinja2.TemplateError, ValueError, TypeError, AttributeError, LookupError)


# The Jinja source of chat templates: the built-in ones, and the defaults that are written into any template.


def built_in(name: str, starts: bool) -> str:
    """One of LAYOUTS as a chat template, which is saved with the tokenizer. `starts` adds a BOS token."""
    ask, asked, cue, lead, gap = (json.dumps(part, ensure_ascii=False) for part in LAYOUTS[name])
    start = ""
    if starts:
        start = "{% if not messages[0].content.startswith(bos_token) %}{{ bos_token }}{% endif %}"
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
    if not prompt:
        return source
    return _BEFORE_SYSTEM + json.dumps(prompt, ensure_ascii=False) + _AFTER_SYSTEM + source


def split_system(source: str) -> tuple[str, str]:
    """A saved template without its system prompt, and that prompt."""
    pattern = rf'{re.escape(_BEFORE_SYSTEM)}("(?:[^"\\]|\\.)*"){re.escape(_AFTER_SYSTEM)}'
    found = re.match(pattern, source)
    if not found:
        return source, ""
    return source[found.end() :], json.loads(found[1], strict=False)


def with_defaults(source: str, defaults: dict[str, Any]) -> str:
    """Write default values for the template's variables into its source. A caller can still pass others."""
    if not defaults:
        return source
    settings = (
        f"{{% if {name} is not defined or {name} is none %}}"
        f"{{% set {name} = {_literal(value)} %}}{{% endif %}}"
        for name, value in defaults.items()
    )
    return "".join(settings) + "{{ '' }}" + source


def saved_thinking(source: str) -> dict[str, bool]:
    """The default that `with_defaults` has given to enable_thinking, if any. The first one holds."""
    found = re.search(r"enable_thinking is none %\}\{% set enable_thinking = (true|false) %\}", source)
    return {"enable_thinking": found[1] == "true"} if found else {}


def on_day(source: str, day: date) -> str:
    """Fix the date that the template's `strftime_now` gives.

    transformers lets no function be passed into a template, so a macro of that name is put in front.
    """
    if "strftime_now" not in source:
        return source
    codes = sorted(set(re.findall(r"%-?[a-zA-Z]", source)))
    filters = "".join(f" | replace({_literal(code)}, {_literal(day.strftime(code))})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}{{ '' }}" + source


def _literal(value: Any) -> str:
    """A JSON value as a Jinja literal."""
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
    """A tokenizer together with the chat template that lays out its turns.

    `source` is a chat template to use in place of the tokenizer's, and `defaults` are values for the
    template's variables. If `system_prompt` is None, the one saved in the template is used. `day` is the date
    for a template that reads the clock.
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
        self.tokenizer = tokenizer
        self.defaults = defaults or {}
        self.name = name or ("chat" if source or tokenizer.chat_template else "alpaca")
        self.eos, self.eos_id = tokenizer.eos_token or "", tokenizer.eos_token_id
        self.backend = getattr(tokenizer, "backend_tokenizer", None)
        if self.backend:  # a tokenizer.json may carry settings that would cut documents short
            self.backend.no_truncation()
            self.backend.no_padding()
        bos = tokenizer.bos_token_id
        # Whether the tokenizer puts a BOS token before a text, as one of the special tokens that it adds.
        starts = bos is not None and tokenizer.encode("a")[:1] == [bos] and self.encode(["a"])[0][:1] != [bos]
        self.start = [bos] if starts else []
        self.answer_start: list[int] = []  # special tokens that start every answer, such as a language code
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
        if self.name != "chat":
            own = built_in(self.name, starts)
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
        # What else decides a row's tokens, beside the source and the tokenizer. A cache's name includes this.
        self.traits = ["keeps the cue"] if self.dialect.keeps_cue else []
        self._stops = self.dialect.stops if self.eos.strip() else []
        self.stop_ids: list[int] = list(dict.fromkeys(tokenizer.convert_tokens_to_ids(self._stops)))
        if self.system_prompt:
            self._require_system_turn()

    @property
    def thinks_unless_told(self) -> bool:
        """Whether the template thinks by default, and needs enable_thinking=False to answer directly."""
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
        """A hash of all that decides a token: vocabulary, merges, normaliser, splitting, special tokens."""
        tokenizer = self.tokenizer
        rules = self.backend.to_str() if self.backend else [type(tokenizer).__name__, tokenizer.get_vocab()]
        return hash_value([rules, self.eos, self.start, tokenizer.split_special_tokens])

    def saved_tokenizer(self) -> "PreTrainedTokenizerBase":
        """A copy of the tokenizer that carries this template, to be saved with the model."""
        tokenizer = copy.copy(self.tokenizer)
        if self.name == "chat" and isinstance(tokenizer.chat_template, dict):
            # Keep the tokenizer's other named templates, such as one for tools.
            tokenizer.chat_template = tokenizer.chat_template | {"default": self.source}
        else:
            tokenizer.chat_template = self.source
        return tokenizer

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Tokenize texts without adding special tokens. No token spans a _BREAK."""
        pieces = [text.split(_BREAK) for text in texts]
        # Encode in batches, since the tokenizer's Encoding objects are far larger than their ids.
        characters_per_batch = machine.cores() << 19
        batch_size = max(1, len(texts) * characters_per_batch // max(1, sum(map(len, texts))))
        encoded: list[list[int]] = []
        for at in range(0, len(texts), batch_size):
            encoded += self._encode([first for first, *_ in pieces[at : at + batch_size]])
        for ids, (_, *others) in zip(encoded, pieces, strict=True):
            ids += chain.from_iterable(map(self._unmerged, others))
        return encoded

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if self.backend:  # this runs on all cores, and skips the offsets, which are not needed
            return [text.ids for text in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        return [self.tokenizer.encode(text, add_special_tokens=False) for text in texts]

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        return self.tokenizer.decode([int(i) for i in ids], clean_up_tokenization_spaces=False)

    def render(self, messages: Messages, cue: bool = False, **settings: Any) -> str:
        return self.tokenizer.apply_chat_template(
            messages, chat_template=self.dated_source, add_generation_prompt=cue, tokenize=False, **settings
        )

    def prompt_ids(self, prompt: str | Messages) -> list[int]:
        """The ids of a prompt, exactly as they would stand before its answer in training."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        limits.EXAMPLE.check(characters_in(list(messages)), "the prompt")
        messages, settings = self._as_text([self._without_stops(messages), getattr(prompt, "settings", {})])
        try:
            text = self.render(self.dialect.adapt(messages), cue=True, **settings)
        except _REFUSALS as error:
            raise UserError(f"the template refuses the prompt: {error}", "try another --template") from None
        return self.encode([text])[0] or [self.eos_id]

    def positions_of(self, document: Tokens) -> int:
        """How many of the model's positions this document needs."""
        return len(document[0])

    def _as_text(self, value: Any) -> Any:
        """Break up each turn marker in these texts, so that data cannot forge a turn or teach a stop."""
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
        """Tokenize each example, or give the error that says why it cannot be.

        An example is cut into learned and unlearned parts, and no token spans the border between two parts. A
        conversation of several documents ends where a prompt has `reach` tokens.
        """
        layouts = [self._lay_out(example, reach) for example in examples]
        # Encode the distinct texts of all the examples together, which uses all cores.
        texts: dict[str, None] = {}
        for layout in layouts:
            if isinstance(layout, Layout):
                for parts in layout.documents:
                    texts |= dict.fromkeys(chain.from_iterable(_in_context(parts)))
        encoded = dict(zip(texts, self.encode(list(texts)), strict=True))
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
        if example.text is not None:  # the first part is the piece's context, whose ids are dropped
            _, (own, _) = self._own_ids(layout.documents[0], encoded)
            tokens = np.array(self._as_document(own, example), np.int32)
            return [(tokens, tokens)]
        results: list[Tokens] = []
        waiting = layout.documents[::-1]  # a stack, with the next document at its end
        while waiting:
            parts = waiting.pop()
            learns_all = train_on_prompt and not waiting  # the last document holds every prompt
            last_answer = max(index for index, (_, is_learned) in enumerate(parts) if is_learned)
            ids: list[int] = []
            labels: list[int] = []
            for index, (own, would_merge) in enumerate(self._own_ids(parts, encoded)):
                _, is_learned = parts[index]
                ids += own
                labels += own if is_learned or learns_all else [IGNORED] * len(own)
                can_split = index < last_answer and not train_on_prompt and len(results) < MOST_SPLITS
                if would_merge and is_learned and can_split:
                    # At inference, the next prompt is tokenized as one text, in which this answer's start
                    # does merge. To be trained on the same tokens, that prompt starts a new document.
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
        """Put the BOS token before a document's first piece, and the EOS token after its last."""
        if not example.context and ids[:1] != self.start:
            ids = self.start + ids
        return [*ids, self.eos_id] if example.last else ids

    def _without_stop(self, text: str) -> str:
        """Strip stop tokens from the end of a text, which would otherwise get a second one."""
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

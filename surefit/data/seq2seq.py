"""Tokenize rows for an encoder-decoder. A document is the unlearned source, followed by the target."""

import json
import math
from functools import cache, cached_property
from threading import Lock
from typing import TYPE_CHECKING, Any

import numpy as np

from surefit.base import console
from surefit.base.errors import UserError
from surefit.data.schema import IGNORED, Example
from surefit.data.spans import Layout
from surefit.data.templates import Messages, Template, Tokenized, Tokens
from surefit.data.turns import text_with_calls
from surefit.options import TODAY, DataRules

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The settings stand at the start of the chat template, so that they are saved with the tokenizer.
_BEFORE, _AFTER = "{% set seq2seq = ", " %}{{ seq2seq.source_prefix }}"
_TURNS = "{{ messages | map(attribute='content') | join('\\n') }}"
_ONE_AT_A_TIME = Lock()  # a tokenizer changes its own state to encode a target, so threads must take turns


def has_settings(tokenizer: "PreTrainedTokenizerBase") -> bool:
    return str(tokenizer.chat_template).startswith(_BEFORE)


def sides(ids: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A document's source, its target, and the target's labels. Without labels, it is all source."""
    border = int(np.argmax(labels != IGNORED)) or len(ids)
    return ids[:border], ids[border:], labels[border:]


class Seq2SeqTemplate(Template):
    """Makes a source and a target of each row.

    `given` are the flags, which override the settings saved with the tokenizer. `positions` is the default
    limit on the length of each side.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        given: dict[str, Any],
        positions: int | None = None,
        rules: DataRules = TODAY,
    ) -> None:
        saved: dict[str, Any] = {}
        turns = tokenizer.get_chat_template() if tokenizer.chat_template else _TURNS
        if has_settings(tokenizer):
            saved, end = json.JSONDecoder().raw_decode(turns, len(_BEFORE))
            turns = turns[end + len(_AFTER) :]
        limits = dict.fromkeys(("max_source_length", "max_target_length"), positions) if positions else {}
        flags = {name: value for name, value in given.items() if value is not None}
        self.settings: dict[str, Any] = limits | saved | flags
        self.tokenizer = tokenizer
        self.around = {side: self._special_tokens(side) for side in ("source", "target")}
        source = _BEFORE + json.dumps(self.settings, ensure_ascii=False, sort_keys=True) + _AFTER + turns
        super().__init__(tokenizer, "chat", "", source)
        self.name = "source and target"
        self.start = []
        if self.eos_id not in self.around["target"][1]:  # KoBART's tokenizer adds none
            self.around["target"][1].append(self.eos_id)
        self.answer_start = self.around["target"][0]
        # A side is cut only if a flag sets its length. Otherwise a row that does not fit the model's
        # positions is left out.
        self.whole_sides: list[str] = []
        if rules.keeps_sides_whole and positions:
            for side in self.around:
                flag = f"max_{side}_length"
                if not given.get(flag) and self.settings[flag] == positions:
                    self.whole_sides.append(side)
        self.traits = [f"whole {side}" for side in self.whole_sides]

    def _special_tokens(self, side: str) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after a text of this side, such as a language code."""
        tokenizer = self.tokenizer
        language = self.settings.get(f"{side}_lang")
        if language and not hasattr(tokenizer, "src_lang"):
            fix = "drop it; to choose the sides of a row, use names such as --prompt_column translation.en"
            raise UserError(f"--{side}_lang: this tokenizer marks no languages", fix, "special-tokens")
        if hasattr(tokenizer, "src_lang"):
            known = [token for token in tokenizer.all_special_tokens if token[0] != "<"]
            known = list(getattr(tokenizer, "lang_code_to_id", None) or known)
            if language not in known:
                lack = f"has no language {language!r}" if language else "needs the language of each side"
                fix = f"add --source_lang and --target_lang, with codes such as {', '.join(known[:3])}"
                raise UserError(f"{type(tokenizer).__name__} {lack}", fix, "special-tokens")
            tokenizer.src_lang = self.settings.get("source_lang")
            tokenizer.tgt_lang = self.settings.get("target_lang")
        text = {"text_target" if side == "target" else "text": "a"}
        whole = tokenizer(**text, add_special_tokens=True)["input_ids"]
        bare = tokenizer(**text, add_special_tokens=False)["input_ids"]
        at = next(at for at in range(len(whole)) if whole[at : at + len(bare)] == bare)
        return whole[:at], whole[at + len(bare) :]

    def _room(self, side: str) -> int | None:
        """How many tokens of text fit in this side, beside its special tokens."""
        limit = self.settings.get(f"max_{side}_length")
        return max(1, limit - sum(map(len, self.around[side]))) if limit else None

    def _whole(self, side: str, ids: Any) -> list[int]:
        """The ids with this side's special tokens around them, and never empty."""
        before, after = self.around[side]
        if side == "source" and list(ids[: len(before)]) == before:
            before = []  # the chat template has already written these
        return [*before, *ids, *after] or [self.eos_id]

    def document(self, source: Any, target: Any) -> Tokens:
        """Make a document of the ids of both sides, which are given without their special tokens."""
        source, target = self._whole("source", source), self._whole("target", target)
        return np.array(source + target, np.int32), np.array([IGNORED] * len(source) + target, np.int32)

    def positions_of(self, document: Tokens) -> int:
        return max(map(len, sides(*document)))

    @property
    def text_block(self) -> int:
        """How many tokens of running text go into one block, to which the noise is then applied."""
        return min(self._room("source") or 512, self._room("target") or 512, 512)

    @cached_property
    def sentinels(self) -> list[int]:
        """The ids of T5's sentinel tokens, which stand for masked spans."""
        added = self.tokenizer.added_tokens_encoder
        names = (f"<extra_id_{number}>" for number in range(len(added)))
        return [added[name] for name in names if name in added]

    def prompt_ids(self, prompt: str | Messages) -> list[int]:
        ids = super().prompt_ids(prompt)
        room = self._room("source")
        if room and len(ids) > room:
            _warn_of_cutting(self.settings["max_source_length"])
        return self._whole("source", ids[:room])

    def tokenize_rows(
        self, examples: list[Example], train_on_prompt: bool, reach: float = math.inf
    ) -> list[Tokenized | UserError]:
        texts = iter(super().tokenize_rows([each for each in examples if not each.messages], False))
        return [self._pair(each) if each.messages else next(texts) for each in examples]

    def _pair(self, example: Example) -> Tokenized | UserError:
        """The last answer is the target, and all turns before it are the source."""
        *prompt, answer = self._without_stops(example.messages[: example.last_answer + 1])
        try:
            ids = {"source": super().prompt_ids(prompt), "target": self._target_ids(text_with_calls(answer))}
        except UserError as error:
            return UserError(f"{example.where}: {error.message}", error.fix, "bad-data")
        kept = {side: own[: self._room(side)] for side, own in ids.items()}
        cut = tuple(side for side in ids if len(kept[side]) < len(ids[side]))
        unshown = frozenset(["tools"] if example.tools else [])
        tokens, labels = self.document(kept["source"], kept["target"])
        if set(cut) & set(self.whole_sides):
            labels[:] = IGNORED  # a document without targets is left out
        return Tokenized([(tokens, labels)], Layout([], unshown, cut=cut))

    def _target_ids(self, text: str) -> list[int]:
        if self.backend:
            return self.encode([self._as_text(text)])[0]
        with _ONE_AT_A_TIME:  # Marian tokenizes the target language with a model of its own
            return self.tokenizer(text_target=text, add_special_tokens=False)["input_ids"]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if self.backend:
            return super()._encode(texts)
        with _ONE_AT_A_TIME:
            return super()._encode(texts)


@cache
def _warn_of_cutting(limit: int) -> None:
    console.warn(f"sources of more than {limit:,} tokens are cut, as they were in training")

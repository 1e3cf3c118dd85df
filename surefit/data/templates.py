"""From examples to token ids. Training and generation both come through here, so they cannot differ."""

import copy
import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jinja2
import numpy as np

from surefit.base.errors import UserError, bad_data, first_line
from surefit.base.storage import hash_value
from surefit.data.schema import IGNORED, Example

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Messages = list[dict[str, str]]
Tokens = tuple[np.ndarray, np.ndarray]  # ids, and the labels aligned with them

# Before a user's turn, after it, the cue for the answer, before the answer, between turns.
# A space belongs to the word after it, so koalpaca's cue stops at the colon.
_LAYOUTS = {
    "alpaca": ("### Instruction:\n", "\n\n", "### Response:\n", "", "\n\n"),
    "koalpaca": ("### 질문: ", "\n\n", "### 답변:", " ", "\n\n"),
    "raw": ("", "", "", "", ""),
}


def _jinja(name: str, starts: bool) -> str:
    """One of our templates as a chat template, so that it is saved with the tokenizer."""
    ask, asked, cue, lead, gap = (json.dumps(part, ensure_ascii=False) for part in _LAYOUTS[name])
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


def _with_system(source: str, prompt: str) -> str:
    return (
        _BEFORE_SYSTEM + json.dumps(prompt, ensure_ascii=False) + _AFTER_SYSTEM + source if prompt else source
    )


def _split_system(source: str) -> tuple[str, str]:
    """A saved template without its system prompt, and that prompt."""
    pattern = rf'{re.escape(_BEFORE_SYSTEM)}("(?:[^"\\]|\\.)*"){re.escape(_AFTER_SYSTEM)}'
    found = re.match(pattern, source)
    return (source[found.end() :], json.loads(found[1], strict=False)) if found else (source, "")


class Template:
    """A tokenizer and a way to lay out turns. Without `system_prompt`, a saved one holds."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", name: str | None, system_prompt: str | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.name = name or ("chat" if tokenizer.chat_template else "alpaca")
        self.eos, self.eos_id = tokenizer.eos_token or "", tokenizer.eos_token_id
        self.backend = getattr(tokenizer, "backend_tokenizer", None)
        if self.backend:  # a tokenizer.json may carry settings that would cut documents short
            self.backend.no_truncation()
            self.backend.no_padding()
        bos = tokenizer.bos_token_id
        starts = bos is not None and tokenizer.encode("a")[:1] == [bos] != self.encode(["a"])[0][:1]
        self.start = [bos] if starts else []
        if self.name == "chat" and not tokenizer.chat_template:
            raise UserError(
                "--template chat: this tokenizer has no chat template",
                "use --template alpaca, koalpaca or raw",
                "special-tokens",
            )
        has_own = self.name == "chat" or isinstance(tokenizer.chat_template, str)
        own, saved_prompt = _split_system(tokenizer.get_chat_template() if has_own else "")
        self.system_prompt = saved_prompt if system_prompt is None else system_prompt
        self.source = _with_system(
            own if self.name == "chat" else _jinja(self.name, starts), self.system_prompt
        )
        if self.system_prompt:
            self._require_system_turn()
        added = tokenizer.added_tokens_decoder.values()
        markers = {token.content for token in added if token.special} | {self.eos}
        self._marker = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))))
        self.stop_ids = self._stop_ids()

    def _require_system_turn(self) -> None:
        try:
            shown = self.render([{"role": "user", "content": "Q"}], cue=True)
            problem = None if self.system_prompt.strip() in shown else "it leaves the turn out"
        except jinja2.TemplateError as error:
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
        if self.backend:  # on all cores, and without the offsets that we do not need
            return [text.ids for text in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        return [self.tokenizer.encode(text, add_special_tokens=False) for text in texts]

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        return self.tokenizer.decode([int(i) for i in ids], clean_up_tokenization_spaces=False)

    def render(self, messages: Messages, cue: bool = False) -> str:
        return self.tokenizer.apply_chat_template(
            messages, chat_template=self.source, add_generation_prompt=cue, tokenize=False
        )

    def prompt_ids(self, prompt: str | Messages) -> list[int]:
        """The ids that stood before an answer in training."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        try:
            text = self.render(messages, cue=True)
        except jinja2.TemplateError as error:
            raise UserError(f"the template refuses the prompt: {error}", "try another --template") from None
        return self.encode([text])[0] or [self.eos_id]

    def tokenize(self, examples: list[Example], train_on_prompt: bool) -> list[Tokens]:
        """Each example is cut into parts, learned or not, whose borders stay borders between tokens."""
        plans = [self._parts(example) for example in examples]
        # Every part is tokenized together with the text before it, as it will be when served.
        texts = ["".join(part for part, _ in plan[: end + 1]) for plan in plans for end in range(len(plan))]
        encoded = iter(self.encode(texts))
        results = []
        for example, plan in zip(examples, plans, strict=True):
            ids: list[int] = []
            labels: list[int] = []
            before: list[int] = []
            for part, learned in plan:
                through = next(encoded)
                own = through[len(before) :] if through[: len(before)] == before else self._unmerged(part)
                before = through
                if learned or example.text is None:  # a piece's context is not part of it
                    ids += own
                    labels += own if learned or train_on_prompt else [IGNORED] * len(own)
            if example.ids is not None:
                ids, labels = example.ids, example.labels or example.ids
            elif example.text is not None:
                ids = self._as_document(ids, example)
            tokens = np.array(ids, np.int32)
            results.append((tokens, tokens if example.text is not None else np.array(labels, np.int32)))
        return results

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

    def _parts(self, example: Example) -> list[tuple[str, bool]]:
        if example.text is not None:
            text = self._without_stop(example.text) if example.last else example.text
            return [(example.context, False), (text, True)]
        if example.ids is not None:
            return []
        messages = [
            {**turn, "content": self._without_stop(turn["content"])} if turn["role"] == "assistant" else turn
            for turn in example.messages
        ]
        try:
            return self._turns(messages)
        except (jinja2.TemplateError, ValueError) as error:
            raise bad_data(
                f"{example.where}: the {self.name} template refuses these turns: {first_line(error)}",
                "mend the roles, or choose another --template",
            ) from None

    def _turns(self, messages: Messages) -> list[tuple[str, bool]]:
        text, at = self.render(messages), 0
        parts = []
        for index, turn in enumerate(messages):
            said = turn["content"].strip()
            if turn["role"] != "assistant" or index == 0:
                if said not in text:
                    raise ValueError(f"it leaves out the turn of the role {turn['role']!r}")
                continue
            prompt = self.render(messages[:index], cue=True)
            # Some templates rewrite earlier turns, or cue with more than they keep. Then the answer is
            # sought.
            start = len(prompt) if text.startswith(prompt) else self._answer_start(messages, index)
            found = text.find(said, start)
            if found < 0 or start < at:
                raise ValueError(f"it rewrites the answer in turn {index + 1}")
            end = found + len(said)
            stop = self._marker.search(text, end)
            if stop and not text[end : stop.start()].strip():
                end = stop.end()
            elif index == len(messages) - 1:  # the template has no stop token, and the model needs one
                text = text if text.endswith(self.eos) else text + self.eos
                end = len(text)
            parts += [(text[at:start], False), (text[start:end], True)]
            at = end
        return [*parts, (text[at:], False)] if text[at:] else parts

    def _answer_start(self, messages: Messages, index: int) -> int:
        marked = [*messages[:index], {"role": "assistant", "content": "\ue000"}, *messages[index + 1 :]]
        return self.render(marked).find("\ue000")

    def _stop_ids(self) -> list[int]:
        """The end-of-text token, and the template's own end of a turn."""
        self._stops = [self.eos] if self.eos.strip() else []
        try:
            turns = self._turns([{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}])
            self._stops += self._marker.findall(turns[1][0])[-1:] if self._stops else []
        except (jinja2.TemplateError, ValueError, TypeError):
            pass  # a template that refuses a plain exchange says why when it meets the data
        return list(dict.fromkeys(self.tokenizer.convert_tokens_to_ids(self._stops)))

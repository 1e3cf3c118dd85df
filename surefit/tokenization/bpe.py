"""Look into a BPE tokenizer, and give it more tokens."""

import copy
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerBase

from surefit.base.errors import UserError
from surefit.tokenization.options import TokenizerOptions


def require_trainable(tokenizer: PreTrainedTokenizerBase, opts: TokenizerOptions) -> None:
    if not (backend := getattr(tokenizer, "backend_tokenizer", None)):
        raise UserError(f"{opts.tokenizer_name} has no tokenizer.json", "start from a tokenizer that has one")
    backend.no_truncation()
    backend.no_padding()
    model = backend.model
    is_plain = isinstance(model, models.BPE) and not (
        model.continuing_subword_prefix or model.end_of_word_suffix
    )
    if opts.add_tokens and not is_plain:
        message = f"{opts.tokenizer_name} is no plain BPE, and has no merges to go on from"
        raise UserError(message, "train a new one with --vocab_size")


def is_byte_level(tokenizer: Tokenizer) -> bool:
    return "ByteLevel" in str(tokenizer.pre_tokenizer)


def falls_back_to_bytes(tokenizer: Tokenizer) -> bool:
    return isinstance(tokenizer.model, models.BPE) and tokenizer.model.byte_fallback


def _text(tokenizer: Tokenizer, token: str) -> str:
    return tokenizer.decoder.decode([token]) if is_byte_level(tokenizer) else token.replace("▁", " ")


def _is_foreign(text: str) -> bool:
    """U+FFFD is part of a letter here."""
    return any(not c.isascii() and (c == "\ufffd" or unicodedata.category(c)[0] in "LM") for c in text)


def is_foreign(tokenizer: Tokenizer, token: str) -> bool:
    """Whether it holds a letter that English lacks, or part of one."""
    return _is_foreign(_text(tokenizer, token))


def foreign_words(tokenizer: Tokenizer, batches: Iterable[list[str]]) -> Iterator[list[list[int]]]:
    """For each text, the ids of each word that has such a letter."""
    texts = {i: _text(tokenizer, token) for token, i in tokenizer.get_vocab().items()}
    foreign = {i for i, text in texts.items() if _is_foreign(text)}
    # Not every tokenizer splits at spaces by itself. Markers and spelled-out bytes merge with nothing.
    opening = {i for i, text in texts.items() if text[:1].isspace()}
    lone = {i for i, text in texts.items() if re.fullmatch(r"<0x..>|\s*\n\s*", text)}
    lone |= tokenizer.get_added_tokens_decoder().keys()
    for batch in batches:
        for encoding in tokenizer.encode_batch(batch, add_special_tokens=False):
            words: list[list[int]] = []
            last = None
            for token, word in zip(encoding.ids, encoding.word_ids, strict=True):
                if word != last or token in opening:
                    words.append([])
                last = None if token in lone else word
                if token not in lone:
                    words[-1].append(token)
            yield [word for word in words if not foreign.isdisjoint(word)]


def with_tokens(
    tokenizer: PreTrainedTokenizerBase, tokens: list[str], merges: list[tuple[str, str]]
) -> PreTrainedTokenizerBase:
    """A copy. The new tokens get the ids after the last, and the new merges apply after all others."""
    described = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    # Added tokens join the vocabulary, or they would be numbered anew behind the new ones.
    vocabulary = described["vocab"] | tokenizer.get_added_vocab()
    first = max(vocabulary.values()) + 1
    vocabulary |= {
        token: first + i for i, token in enumerate(each for each in tokens if each not in vocabulary)
    }
    settings = {
        name: value for name, value in described.items() if value and name not in ("type", "vocab", "merges")
    }
    result = copy.deepcopy(tokenizer)
    result.backend_tokenizer.model = models.BPE(
        vocabulary, [*map(tuple, described["merges"]), *merges], **settings
    )
    return result

"""Extend a model's tokenizer for another language, or train a new one in its style.

    python train_tokenizer.py --tokenizer_name EleutherAI/pythia-70m --train_file korean.txt \\
        --add_tokens 4000 --output_dir runs/tokenizer

Then train with --tokenizer_name runs/tokenizer --resize_embeddings. With --vocab_size in place of
--add_tokens, it trains a new tokenizer, which is for a model that starts from random weights.
"""

import sys
from dataclasses import dataclass, replace

from surefit import cli
from surefit.base import console
from surefit.base.commands import how_to_run
from surefit.base.errors import Finding, UsageError, UserError, bad_data
from surefit.base.flags import flag, read_flags
from surefit.options import DataFlags, Options


@dataclass(frozen=True)
class TokenizerOptions(DataFlags):
    tokenizer_name: str = flag(None, "Tokenizer", "the one to start from", alias="model_name_or_path")
    add_tokens: int | None = flag(None, "Tokenizer", "extend it by this many tokens", low=1, high=10**6)
    vocab_size: int | None = flag(None, "Tokenizer", "or train a new one of this size", low=300, high=10**6)
    output_dir: str = flag(None, "Tokenizer", "a new folder for it", is_path=True)
    trust_remote_code: bool = flag(False, "Tokenizer", "run Python code that comes with it")


def read_options(argv: list[str], about: str | None) -> TokenizerOptions:
    notes: list[str] = []
    opts = TokenizerOptions(**read_flags(TokenizerOptions, argv, "train_tokenizer.py", about or "", notes))
    console.show_findings(Finding("flags", "note", note) for note in notes)
    has_one_size = bool(opts.add_tokens) != bool(opts.vocab_size)
    if not (opts.tokenizer_name and opts.names_data and opts.output_dir and has_one_size):
        raise UsageError(
            "a tokenizer, data, an output folder, and one of --add_tokens and --vocab_size are needed",
            f"{how_to_run('train_tokenizer.py')} --tokenizer_name EleutherAI/pythia-70m "
            "--train_file korean.txt --add_tokens 4000 --output_dir runs/tokenizer",
        )
    opts.data()  # refuses data flags that contradict each other
    return opts


if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    cli.set_up()
    with cli.messages():
        command_line = read_options(sys.argv[1:], __doc__)
        cli.require_libraries("train_tokenizer.py")

import copy
import json
import os
import re
import shlex
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerBase

from surefit.architectures import pretrained, vocabulary
from surefit.base import machine, storage
from surefit.data.files import find_data
from surefit.data.reading import NoData, in_pieces, read_examples, show_notes
from surefit.data.sampling import Choice, columns_of

HELD_OUT = 0.05  # of the texts, unless there is validation data
MOST_HELD_OUT, BATCH = 1 << 20, 1 << 18  # both are counted in characters
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]  # SentencePiece's spelling of an unknown letter
FIRST_SYMBOL = 0x10000  # in `further_merges`, the characters from here on stand for the old tokens


# The texts


class Corpus:
    """The texts to train on, as a stream, and the held-out texts on which the result is measured.

    The data is read once at the start, so that a broken row is found before the slow training.
    """

    def __init__(self, opts: Options) -> None:
        self.opts = opts
        self._notes: list[Finding] = []
        self._bad_rows = 0
        found = [find_data(replace(opts, train_file=path)) for path in opts.weights] or [find_data(opts)]
        self._sources = [train for train, _ in found]
        validation = list(dict.fromkeys(path for _, files in found for path in files))
        self._held_share = 0 if validation else HELD_OUT
        self.held_out: list[str] = []
        self._room = MOST_HELD_OUT
        for text in self._texts(validation, None):
            self._hold(text)

        sizes = [self._measure(files) for files in self._sources]
        if not all(sizes):
            raise bad_data(
                f"{self._sources[sizes.index(0)][0]} holds no text", "give text, and not token ids"
            )
        # A mix uses all of its scarcest source, and as much of each other source as its weight asks for.
        wanted = [weight / size for weight, size in zip(opts.weights.values() or [1], sizes, strict=True)]
        self._shares = [each / max(wanted) for each in wanted]
        if self._bad_rows:
            self._notes.append(Finding("bad-data", "warning", f"{self._bad_rows:,} broken rows are left out"))
        show_notes(self._notes)
        used = sum(share * size for share, size in zip(self._shares, sizes, strict=True))
        console.say(f"training on {used:,.0f} characters")

    def _hold(self, text: str) -> None:
        if self._room > 0:
            self.held_out.append(text)
            self._room -= len(text)

    def _measure(self, files: list[Path]) -> int:
        """Hold out a share of these files' texts, and return the number of characters in the rest."""
        size = 0
        for text in self._texts(files, self.opts.max_train_samples):
            if _lot(text, 0) < self._held_share:
                self._hold(text)
            else:
                size += len(text)
        return size

    def batches(self) -> Iterator[list[str]]:
        batch, size = [], 0
        for files, share in zip(self._sources, self._shares, strict=True):
            for text in self._texts(files, self.opts.max_train_samples):
                if _lot(text, 0) >= self._held_share and _lot(text, 1) < share:
                    batch.append(text)
                    size += len(text)
                if size >= BATCH:
                    yield batch
                    batch, size = [], 0
        yield batch

    def _reject(self, error: UserError) -> None:
        if not self.opts.skip_bad_rows:
            raise UserError(error.message, f"{error.fix}; --skip_bad_rows goes on without it", error.check)
        self._bad_rows += 1

    def _texts(self, files: list[Path], limit: int | None) -> Iterator[str]:
        """The text of each row or turn, and each paragraph of running text."""
        choice, columns = Choice(files, self.opts, limit), columns_of(self.opts)
        for path in files:
            try:
                examples = read_examples(path, columns, self.opts.encoding, self._notes, self._reject)
                for example in choice.among(examples):
                    for piece in in_pieces(example):
                        if piece.is_piece:
                            yield from re.split(r"(?<=\n)(?=\S)", piece.texts[0])
                        else:
                            yield from piece.texts
            except NoData as error:
                if len(files) == 1:
                    raise
                self._notes.append(Finding("bad-data", "note", f"left out: {error.message}"))


def _lot(text: str, seed: int) -> float:
    """A number from 0 to 1, by hash, so that equal texts are all held out or all trained on."""
    return xxhash.xxh3_64_intdigest(text.encode(), seed) / 2**64


# Training


def train_new(base: PreTrainedTokenizerBase, corpus: Corpus, size: int) -> PreTrainedTokenizerBase:
    """The same normalisation, splitting and special tokens, with a vocabulary of this corpus."""
    spare = BYTE_TOKENS if falls_back_to_bytes(base.backend_tokenizer) else []
    trained = base.train_new_from_iterator(corpus.batches(), size - len(spare), show_progress=False)
    return with_tokens(trained, spare, []) if spare else trained


def extend(base: PreTrainedTokenizerBase, corpus: Corpus, count: int) -> PreTrainedTokenizerBase:
    """Continue merging where the old tokenizer stopped. Old merges come first, so old ids keep their text."""
    letters = missing_letters(base.backend_tokenizer, corpus, count // 2)
    base = with_tokens(base, letters, [])
    old = base.backend_tokenizer
    known = base.get_vocab()
    tokens: list[str] = []
    merges: list[tuple[str, str]] = []
    for left, right in further_merges(old, corpus, 2 * count):
        # A token with no letter beyond ASCII could change how English is tokenized.
        if left in known and right in known and is_foreign(old, left + right):
            if left + right not in known:
                known[left + right] = -1
                tokens.append(left + right)
                merges.append((left, right))
            if len(letters) + len(tokens) == count:
                break
    return with_tokens(base, tokens, merges)


def missing_letters(old: Tokenizer, corpus: Corpus, most: int) -> list[str]:
    """The commonest letters that are not yet tokens, and so cannot merge. A byte-level BPE lacks none."""
    if is_byte_level(old):
        return []
    counts = Counter(letter for texts in corpus.batches() for text in texts for letter in text)
    frequent = (letter for letter, count in counts.most_common() if count > 1 and is_foreign(old, letter))
    return [letter for letter in frequent if old.token_to_id(letter) is None][:most]


def further_merges(old: Tokenizer, corpus: Corpus, count: int) -> Iterator[tuple[str, str]]:
    """Plain BPE training, on words that are written with one symbol for each of their old tokens."""

    def as_symbols(word: list[int]) -> str:
        return "".join(chr(FIRST_SYMBOL + token) for token in word)

    def as_token(symbols: str) -> str:
        return "".join(old.id_to_token(ord(symbol) - FIRST_SYMBOL) or "" for symbol in symbols)

    lines = (" ".join(map(as_symbols, words)) for words in foreign_words(old, corpus.batches()))
    helper = Tokenizer(models.BPE())
    helper.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    size = old.get_vocab_size() + count  # the symbols count too
    helper.train_from_iterator(
        lines, trainers.BpeTrainer(vocab_size=size, min_frequency=2, show_progress=False)
    )
    for left, right in json.loads(helper.to_str())["model"]["merges"]:
        yield as_token(left), as_token(right)


# Inside a BPE tokenizer


def require_trainable(tokenizer: PreTrainedTokenizerBase, opts: TokenizerOptions) -> None:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if not backend:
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
    """A token that holds only some of a letter's bytes decodes to U+FFFD, which therefore counts."""
    return any(not c.isascii() and (c == "\ufffd" or unicodedata.category(c)[0] in "LM") for c in text)


def is_foreign(tokenizer: Tokenizer, token: str) -> bool:
    """Whether the token holds a letter that English lacks, or part of one."""
    return _is_foreign(_text(tokenizer, token))


def foreign_words(tokenizer: Tokenizer, batches: Iterable[list[str]]) -> Iterator[list[list[int]]]:
    """For each text, the token ids of each word that has a letter which English lacks."""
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
    """A copy with more tokens. They get the ids after the last, and the new merges apply after all others."""
    described = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    # Added tokens join the vocabulary, because they would otherwise be renumbered after the new tokens.
    ids = described["vocab"] | tokenizer.get_added_vocab()
    first = max(ids.values()) + 1
    new_tokens = [token for token in tokens if token not in ids]
    ids |= {token: number for number, token in enumerate(new_tokens, start=first)}
    settings = {
        name: value for name, value in described.items() if value and name not in ("type", "vocab", "merges")
    }
    result = copy.deepcopy(tokenizer)
    result.backend_tokenizer.model = models.BPE(ids, [*map(tuple, described["merges"]), *merges], **settings)
    return result


# The result


def require_new_folder(name: str) -> None:
    """Refuse a folder that is not empty, since a model may depend on a tokenizer that is there."""
    folder = Path(name).expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{name} is not an empty folder", "choose another --output_dir", "output-dir")
    parent = machine.existing_parent(folder.parent)
    if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
        raise UserError(f"cannot write in {parent}", "choose another --output_dir", "output-dir")


def save(tokenizer: PreTrainedTokenizerBase, opts: TokenizerOptions) -> PreTrainedTokenizerBase:
    """Return the tokenizer loaded from the saved files, as a trainer will get it."""
    folder = Path(opts.output_dir).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as partial:
        tokenizer.save_pretrained(partial)
        for path in Path(partial).iterdir():
            if path.suffix != ".model":  # SentencePiece's file would still hold the old vocabulary
                storage.commit(path, folder / path.name)
    return pretrained.load_tokenizer(str(folder), opts.trust_remote_code)


def report(
    base: PreTrainedTokenizerBase, trained: PreTrainedTokenizerBase, corpus: Corpus, opts: TokenizerOptions
) -> None:
    if opts.add_tokens and vocabulary.moved_ids(base, trained):
        raise UserError(f"{type(base).__name__} numbers its tokens anew as it loads", "use --vocab_size")
    console.say(f"{len(base):,} tokens before, {len(trained):,} after")
    if len(trained) < (opts.vocab_size or len(base) + (opts.add_tokens or 0)):
        lack = "few repeated words with letters beyond ASCII" if opts.add_tokens else "little text"
        console.warn(f"that is fewer than was asked for: the data has too {lack}")
    if words := sum(len(text.split()) for text in corpus.held_out):
        before = base(corpus.held_out, add_special_tokens=False)["input_ids"]
        after = trained(corpus.held_out, add_special_tokens=False)["input_ids"]
        old, new = sum(map(len, before)), sum(map(len, after))
        console.say(
            f"tokens per word, on {words:,} words that it did not train on: "
            f"{old / words:.2f} before, {new / words:.2f} after ({new / old:.2f} of the tokens)"
        )
        pairs = zip(corpus.held_out, base.decode(before), trained.decode(after), strict=True)
        if lost := [text for text, then, now in pairs if now not in (text, then)]:
            console.warn(
                f"{len(lost):,} of those texts no longer decode as they were, such as {lost[0][:60]!r}"
            )
    else:
        console.warn("there is too little text to hold any out, and so no tokens per word")
    flags = "--resize_embeddings" if opts.add_tokens else "--resize_embeddings and --config_name"
    console.say(f"done: train with --tokenizer_name {shlex.quote(opts.output_dir)} {flags}")


def main(opts: TokenizerOptions) -> None:
    base = pretrained.load_tokenizer(opts.tokenizer_name, opts.trust_remote_code)
    require_trainable(base, opts)
    require_new_folder(opts.output_dir)
    corpus = Corpus(opts.data(output_dir=opts.output_dir))

    if opts.add_tokens:
        trained = extend(base, corpus, opts.add_tokens)
    else:
        trained = train_new(base, corpus, opts.vocab_size or 0)

    saved = save(trained, opts)
    report(base, saved, corpus, opts)


if __name__ == "__main__":
    with cli.messages("use fewer rows, with --max_train_samples"):
        main(command_line)

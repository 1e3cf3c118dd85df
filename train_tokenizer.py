"""Extend a model's tokenizer for another language, or train a new one in its style.

    python train_tokenizer.py --tokenizer_name EleutherAI/pythia-70m --train_file korean.txt \\
        --add_tokens 4000 --output_dir runs/tokenizer

Then train with --tokenizer_name runs/tokenizer --resize_embeddings. A new one, by --vocab_size, is for a
model that starts from random weights.
"""

import sys

from surefit import cli
from surefit.tokenization.options import TokenizerOptions, read_options

if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    cli.set_up()
    with cli.messages():
        command_line = read_options(sys.argv[1:], __doc__)
        cli.require_libraries("train_tokenizer.py")

import json
from collections import Counter
from collections.abc import Iterator

from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerBase

from surefit.architectures import pretrained
from surefit.tokenization import bpe, results
from surefit.tokenization.corpus import Corpus

BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]  # SentencePiece's spelling of an unknown letter
FIRST_SYMBOL = 0x10000  # the characters from here on stand for old tokens


def train_new(base: PreTrainedTokenizerBase, corpus: Corpus, size: int) -> PreTrainedTokenizerBase:
    """The same normalisation, splitting and special tokens, with a vocabulary of this corpus."""
    spare = BYTE_TOKENS if bpe.falls_back_to_bytes(base.backend_tokenizer) else []
    trained = base.train_new_from_iterator(corpus.batches(), size - len(spare), show_progress=False)
    return bpe.with_tokens(trained, spare, []) if spare else trained


def extend(base: PreTrainedTokenizerBase, corpus: Corpus, count: int) -> PreTrainedTokenizerBase:
    """Go on merging where the old tokenizer stopped. Old merges come first, so old ids keep their meaning."""
    letters = missing_letters(base.backend_tokenizer, corpus, count // 2)
    base = bpe.with_tokens(base, letters, [])
    old, vocabulary = base.backend_tokenizer, base.get_vocab()
    tokens, merges = list[str](), list[tuple[str, str]]()
    for left, right in further_merges(old, corpus, 2 * count):
        # A token with no letter beyond ASCII could change how English is cut.
        if left in vocabulary and right in vocabulary and bpe.is_foreign(old, left + right):
            if left + right not in vocabulary:
                vocabulary[left + right] = -1
                tokens.append(left + right)
                merges.append((left, right))
            if len(letters) + len(tokens) == count:
                break
    return bpe.with_tokens(base, tokens, merges)


def missing_letters(old: Tokenizer, corpus: Corpus, most: int) -> list[str]:
    """Byte-level tokenizers lack none. In others, a letter must be a token before it can merge."""
    if bpe.is_byte_level(old):
        return []
    counts = Counter(letter for texts in corpus.batches() for text in texts for letter in text)
    frequent = (letter for letter, count in counts.most_common() if count > 1 and bpe.is_foreign(old, letter))
    return [letter for letter in frequent if old.token_to_id(letter) is None][:most]


def further_merges(old: Tokenizer, corpus: Corpus, count: int) -> Iterator[tuple[str, str]]:
    """Plain BPE training, on words that are written with one symbol for each of their old tokens."""

    def as_symbols(word: list[int]) -> str:
        return "".join(chr(FIRST_SYMBOL + token) for token in word)

    def as_token(symbols: str) -> str:
        return "".join(old.id_to_token(ord(symbol) - FIRST_SYMBOL) or "" for symbol in symbols)

    lines = (" ".join(map(as_symbols, words)) for words in bpe.foreign_words(old, corpus.batches()))
    helper = Tokenizer(models.BPE())
    helper.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    size = old.get_vocab_size() + count  # the symbols count too
    helper.train_from_iterator(
        lines, trainers.BpeTrainer(vocab_size=size, min_frequency=2, show_progress=False)
    )
    for left, right in json.loads(helper.to_str())["model"]["merges"]:
        yield as_token(left), as_token(right)


def main(opts: TokenizerOptions) -> None:
    base = pretrained.load_tokenizer(opts.tokenizer_name, opts.trust_remote_code)
    bpe.require_trainable(base, opts)
    results.claim(opts.output_dir)
    corpus = Corpus(opts.data(output_dir=opts.output_dir))

    if opts.add_tokens:
        trained = extend(base, corpus, opts.add_tokens)
    else:
        trained = train_new(base, corpus, opts.vocab_size or 0)

    saved = results.save(trained, opts)
    results.report(base, saved, corpus, opts)


if __name__ == "__main__":
    with cli.messages("use fewer rows, with --max_train_samples"):
        main(command_line)

"""The flags of train_tokenizer.py."""

from dataclasses import dataclass

from surefit.base import console
from surefit.base.commands import how_to_run
from surefit.base.errors import Finding, UsageError
from surefit.base.flags import flag, read_flags
from surefit.options import DataFlags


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
    opts.data()
    return opts

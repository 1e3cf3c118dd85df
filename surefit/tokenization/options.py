"""The flags of train_tokenizer.py."""

import copy
from dataclasses import dataclass, fields
from typing import Any

from surefit.base import console
from surefit.base.commands import how_to_run
from surefit.base.errors import Finding, UsageError
from surefit.base.flags import flag, flags_of, read_flags
from surefit.options import SINGLE, Options, make_options


def _as_in_training(name: str) -> Any:
    return copy.copy(next(field for field in fields(Options) if field.name == name))


@dataclass(frozen=True)
class TokenizerOptions:
    tokenizer_name: str = flag(None, "Tokenizer", "the one to start from", alias="model_name_or_path")
    add_tokens: int | None = flag(None, "Tokenizer", "extend it by this many tokens", low=1, high=10**6)
    vocab_size: int | None = flag(None, "Tokenizer", "or train a new one of this size", low=300, high=10**6)
    output_dir: str = flag(None, "Tokenizer", "a new folder for it", is_path=True)
    trust_remote_code: bool = flag(False, "Tokenizer", "run Python code that comes with it")

    train_file: str | None = _as_in_training("train_file")
    mix: tuple[str, ...] = _as_in_training("mix")
    validation_file: str | None = _as_in_training("validation_file")
    dataset_name: str | None = _as_in_training("dataset_name")
    dataset_config_name: str | None = _as_in_training("dataset_config_name")
    dataset_train_split: str | None = _as_in_training("dataset_train_split")
    dataset_test_split: str | None = _as_in_training("dataset_test_split")
    text_column: str | None = _as_in_training("text_column")
    prompt_column: str | None = _as_in_training("prompt_column")
    response_column: str | None = _as_in_training("response_column")
    max_train_samples: int | None = _as_in_training("max_train_samples")
    encoding: str | None = _as_in_training("encoding")
    skip_bad_rows: bool = _as_in_training("skip_bad_rows")
    ignore_field: tuple[str, ...] = _as_in_training("ignore_field")

    def data(self) -> Options:
        """The data flags, as a trainer would have them."""
        names = (name for name, about in flags_of(type(self)).items() if about["group"] == "Data")
        given = {name: value for name in names if (value := getattr(self, name))}
        return make_options(
            SINGLE, given | {"config_name": self.tokenizer_name, "output_dir": self.output_dir}
        )


def read_options(argv: list[str], about: str | None) -> TokenizerOptions:
    notes: list[str] = []
    opts = TokenizerOptions(**read_flags(TokenizerOptions, argv, "train_tokenizer.py", about or "", notes))
    console.show_findings(Finding("flags", "note", note) for note in notes)
    has_data = opts.train_file or opts.dataset_name or opts.mix
    if not (opts.tokenizer_name and has_data and opts.output_dir) or bool(opts.add_tokens) == bool(
        opts.vocab_size
    ):
        raise UsageError(
            "a tokenizer, data, an output folder, and one of --add_tokens and --vocab_size are needed",
            f"{how_to_run('train_tokenizer.py')} --tokenizer_name EleutherAI/pythia-70m "
            "--train_file korean.txt --add_tokens 4000 --output_dir runs/tokenizer",
        )
    opts.data()
    return opts

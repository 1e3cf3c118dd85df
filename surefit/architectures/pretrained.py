"""Configs and tokenizers by name, with errors that a user can act on."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from surefit.architectures.families import SHAPES
from surefit.base.errors import UserError, first_line


@contextmanager
def loading(what: str, name: str, fix: str) -> Iterator[None]:
    if name.startswith(("/", ".")) and not os.path.exists(name):
        raise UserError(f"cannot load the {what}: {name} does not exist", fix)
    try:
        yield
    except Exception as error:  # the Hub, JSON, tokenizers and the config classes each raise their own kinds
        if "trust_remote_code" in str(error):
            fix = "read the model's code, and pass --trust_remote_code if you trust it"
        raise UserError(f"cannot load the {what} of {name}: {first_line(error)}", fix) from error


def load_config(name: str, trust_remote_code: bool, revision: str | None = None) -> PreTrainedConfig:
    if name in SHAPES and not os.path.exists(name):
        return AutoConfig.for_model(**SHAPES[name])
    fix = "give a Hub name, or a folder that holds a config.json"
    with loading("config", name, f"check that it has the revision {revision}" if revision else fix):
        return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, revision=revision)


def load_tokenizer(
    name: str, trust_remote_code: bool, revision: str | None = None
) -> PreTrainedTokenizerBase:
    fix = "pass --tokenizer_name with a Hub name, or a folder that holds the tokenizer's files"
    if name in SHAPES and not os.path.exists(name):
        raise UserError(f"{name} is a shape, and has no tokenizer", fix)
    with loading("tokenizer", name, fix):
        tokenizer = AutoTokenizer.from_pretrained(
            name, trust_remote_code=trust_remote_code, revision=revision
        )
    # Given a config and no vocabulary, transformers builds an empty tokenizer and says nothing.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 2:
        raise UserError(f"{Path(name)} holds no tokenizer files", fix)
    return tokenizer


def require_end_token(tokenizer: PreTrainedTokenizerBase) -> None:
    if not (tokenizer.eos_token or "").strip():
        raise UserError(
            f"the tokenizer's end-of-text token is {tokenizer.eos_token!r}, so the model could never stop",
            "set eos_token in its tokenizer_config.json, or pass another --tokenizer_name",
            "special-tokens",
        )


def for_training(config: PreTrainedConfig, dropout: float | None) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    text_config = config.get_text_config()
    text_config.use_cache = False
    for name, value in text_config.to_dict().items():
        is_dropout = name.endswith(("dropout", "pdrop", "dropout_prob", "dropout_rate"))
        if dropout is not None and is_dropout and type(value) in (int, float):
            setattr(text_config, name, dropout)
    return config


def load_generation_config(name: str | None, revision: str | None = None) -> GenerationConfig:
    try:
        return (
            GenerationConfig.from_pretrained(name, revision=revision or "main")
            if name
            else GenerationConfig()
        )
    except (OSError, ValueError):  # most older models have none
        return GenerationConfig()


def position_limit(config: PreTrainedConfig) -> int | None:
    """For positions that are rows of a table, as GPT-2's and GPT-J's are. Computed ones go on for ever."""
    sizes = config.get_text_config()
    is_computed = getattr(sizes, "rope_parameters", None) or getattr(sizes, "alibi", False)
    return None if is_computed else trained_positions(config)


def trained_positions(config: PreTrainedConfig) -> int | None:
    sizes = config.get_text_config()
    return getattr(sizes, "max_position_embeddings", None) or getattr(sizes, "max_seq_len", None)


def as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)

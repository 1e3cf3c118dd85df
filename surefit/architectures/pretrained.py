"""Load configs and tokenizers by name, with errors that a user can act on."""

import copy
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.tokenization_auto import MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS

from surefit.architectures import hub
from surefit.architectures.families import SHAPES
from surefit.base.errors import UserError, first_line


@contextmanager
def loading(what: str, name: str, fix: str) -> Iterator[None]:
    """Turn any failure to load into a UserError."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # JSON, tokenizers and the config classes each raise their own kinds
        if "trust_remote_code" in str(error):
            fix = "read the model's code, and pass --trust_remote_code if you trust it"
        raise UserError(f"cannot load the {what} of {name}: {first_line(error)}", fix) from error


def is_shape(name: str) -> bool:
    return name in SHAPES and not os.path.exists(name)


def local_file(name: str, file: str, revision: str | None = None) -> Path | None:
    """The path of one of a model's small files, or None if the model lacks that file."""
    if is_shape(name):
        return None
    path = hub.folder(name, revision) / file
    return path if path.is_file() else None


def load_config(name: str, trust_remote_code: bool, revision: str | None = None) -> PreTrainedConfig:
    if is_shape(name):
        return AutoConfig.for_model(**SHAPES[name])
    with loading("config", name, "give a Hub name, or a folder that holds a config.json"):
        config = AutoConfig.from_pretrained(hub.folder(name, revision), trust_remote_code=trust_remote_code)
        config.get_text_config()  # some configs cannot name their text config, and must fail here
    if not hasattr(config, "auto_map"):  # a model's own code is looked for in the folder
        config.name_or_path = name  # transformers chooses the tokenizer class of a few models by Hub name
    return config


def stored_dtype(config: PreTrainedConfig) -> str:
    own = config.dtype or config.get_text_config().dtype or "float32"
    return str(own).removeprefix("torch.")


def load_tokenizer(
    name: str, trust_remote_code: bool, revision: str | None = None, config: PreTrainedConfig | None = None
) -> PreTrainedTokenizerBase:
    """Load a tokenizer.

    The model's config may decide its class, so pass `config` for a folder that has none, such as an
    adapter's.
    """
    fix = "pass --tokenizer_name with a Hub name, or a folder that holds the tokenizer's files"
    if is_shape(name):
        raise UserError(f"{name} is a shape, and has no tokenizer", fix)
    folder = hub.folder(name, revision)
    with suppress(UserError):  # a tokenizer may come without a config
        config = config or load_config(name, trust_remote_code, revision)
    with loading("tokenizer", name, fix):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, config=config)
    # Given a config and no vocabulary, transformers builds an empty tokenizer and says nothing.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 2:
        raise UserError(f"{Path(name)} holds no tokenizer files", fix)
    return tokenizer


def decides_tokenizer_class(config: PreTrainedConfig) -> bool:
    """Whether transformers gives any tokenizer beside this config the model's class, as it does for Qwen2."""
    # This list is private to transformers. Training needs it to use the class that the export will get.
    return config.model_type in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS


def load_chat_template(name: str | None, trust_remote_code: bool) -> str | None:
    """Read --chat_template_path, which is a Jinja file, or a tokenizer's folder or Hub name."""
    if not name:
        return None
    with loading("chat template", name, "give a Jinja file in UTF-8, or a tokenizer that has a template"):
        if not (os.path.isfile(name) or name.endswith((".jinja", ".j2"))):
            return load_tokenizer(name, trust_remote_code).get_chat_template()
        source = Path(name).expanduser().read_text("utf-8-sig")
        if name.endswith(".json"):
            source = json.loads(source)["chat_template"]
        if "messages" not in source:
            raise ValueError("it never uses `messages`")
        return source


def state_of(tokenizer: PreTrainedTokenizerBase) -> list[Any]:
    """A snapshot of the tokenizer's settings that a script may change."""
    settings = (tokenizer.special_tokens_map, tokenizer.chat_template, tokenizer.model_max_length)
    return [len(tokenizer), tokenizer.padding_side, *copy.deepcopy(settings)]


def set_end_token(tokenizer: PreTrainedTokenizerBase, token: str) -> None:
    if token not in tokenizer.get_vocab():
        fix = f"drop it, or name one of its tokens, such as {tokenizer.eos_token}"
        raise UserError(f"--eos_token {token} is no token of this tokenizer", fix, "special-tokens")
    tokenizer.eos_token = token


def require_end_token(tokenizer: PreTrainedTokenizerBase) -> None:
    if not (tokenizer.eos_token or "").strip():
        raise UserError(
            f"the tokenizer's end-of-text token is {tokenizer.eos_token!r}, so the model could never stop",
            "set eos_token in its tokenizer_config.json, or pass another --tokenizer_name",
            "special-tokens",
        )


def follow_tokenizer(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """Give the config the tokenizer's special ids and size.

    This is for an encoder-decoder with random weights, whose config may have been written for other ids.
    """
    start = getattr(config, "decoder_start_token_id", None)
    pad = tokenizer.pad_token_id
    starts_with_end = pad is None or start == config.eos_token_id  # as BART does; T5 starts with padding
    config.decoder_start_token_id = tokenizer.eos_token_id if starts_with_end else pad
    config.pad_token_id = pad
    config.eos_token_id = tokenizer.eos_token_id
    config.vocab_size = len(tokenizer)


def for_training(config: PreTrainedConfig, dropout: float | None) -> PreTrainedConfig:
    """A copy of the config with no key/value cache and, if `dropout` is given, with that rate everywhere."""
    config = copy.deepcopy(config)
    text_config = config.get_text_config()
    text_config.use_cache = False
    for name, value in text_config.to_dict().items():
        is_dropout = name.endswith(("dropout", "pdrop", "dropout_prob", "dropout_rate"))
        if dropout is not None and is_dropout and type(value) in (int, float):
            setattr(text_config, name, dropout)
    return config


def load_generation_config(name: str | None, revision: str | None = None) -> GenerationConfig:
    path = local_file(name, "generation_config.json", revision) if name else None
    if path:
        with suppress(OSError, ValueError):  # transformers also ignores a file that it cannot read
            return GenerationConfig.from_pretrained(path.parent)
    return GenerationConfig()


def position_limit(config: PreTrainedConfig) -> int | None:
    """The most positions, if they are rows of a table, as in GPT-2 and GPT-J. Computed ones have no limit."""
    sizes = config.get_text_config()
    is_computed = getattr(sizes, "rope_parameters", None) or getattr(sizes, "alibi", False)
    return None if is_computed else trained_positions(config)


def trained_positions(config: PreTrainedConfig) -> int | None:
    sizes = config.get_text_config()
    return getattr(sizes, "max_position_embeddings", None) or getattr(sizes, "max_seq_len", None)


def as_list(ids: int | list[int] | None) -> list[int]:
    if ids is None:
        return []
    return [ids] if isinstance(ids, int) else list(ids)

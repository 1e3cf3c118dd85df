"""Adapter folders in peft's layout, ours or anyone's: finding their base, reading them and writing them."""

import copy
import os
import re
import warnings
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from surefit.architectures import hub, pretrained, token_rows
from surefit.architectures.parts import path_of
from surefit.base import libraries, storage
from surefit.base.errors import UsageError, UserError
from surefit.options import LORA_FLAGS, Options, OptionsT

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."  # peft puts this before the name of each tensor that it saves


def settings_of(name: str, revision: str | None = None) -> dict[str, Any] | None:
    """The contents of adapter_config.json, if this folder or Hub name is an adapter and not a whole model."""
    path = pretrained.local_file(name, CONFIG, revision)
    if not path or hub.has_whole_model(name, revision):
        return None
    libraries.require(f"the adapter {name}", "peft")
    settings = storage.read_json(path)
    if "peft_type" not in settings:
        raise UserError(f"{path} is not the config of a peft adapter", "save or download the adapter again")
    return settings


def base_of(name: str, settings: dict[str, Any], base_model: str | None) -> tuple[str, str | None]:
    """The model that an adapter was trained on, and its revision."""
    base = base_model or settings.get("base_model_name_or_path")
    fix = "name its base with --base_model"
    if not base or os.path.realpath(base) == os.path.realpath(name):
        raise UserError(f"{name} is an adapter, and does not say of which model", fix)
    revision = None if base_model or os.path.isdir(base) else settings.get("revision")
    try:
        hub.folder(base, revision)
    except UserError as error:
        message = f"{name} is an adapter of {base}, which cannot be found from here: {error.message}"
        raise UserError(message, f"{error.fix}; or {fix}") from None
    if settings_of(base, revision):
        raise UserError(f"{base} is an adapter too", fix)
    return base, revision


def tokenizer_of(name: str, revision: str | None = None) -> str | None:
    """Where an adapter's own tokenizer is, if it has one. Release 0.1 left it in the run's folder."""
    if pretrained.local_file(name, "tokenizer_config.json", revision):
        return name
    folder = Path(name).resolve()
    if os.path.isdir(name) and folder.name == "adapter" and (folder.parent / "run.json").exists():
        return str(folder.parent)
    return None


def load_tokenizer(
    name: str, trust_remote_code: bool, revision: str | None = None, base_model: str | None = None
) -> PreTrainedTokenizerBase:
    """Load the tokenizer of a model or an adapter. Many adapters have none, and get their base's."""
    settings = settings_of(name, revision)
    if not settings:
        return pretrained.load_tokenizer(name, trust_remote_code, revision)
    base, base_revision = base_of(name, settings, base_model)
    config = pretrained.load_config(base, trust_remote_code, base_revision)
    if own_tokenizer := tokenizer_of(name, revision):
        return pretrained.load_tokenizer(own_tokenizer, trust_remote_code, revision, config)
    return pretrained.load_tokenizer(base, trust_remote_code, base_revision, config)


def no_adapter(name: str | None) -> UsageError:
    return UsageError(f"--base_model is the base of an adapter, and {name} is none", "drop it")


def with_its_base(opts: OptionsT) -> OptionsT:
    """If the model is an adapter, return options that name its base and have the adapter's LoRA settings."""
    name, revision = opts.model_name_or_path, opts.model_revision
    settings = settings_of(name, revision) if name else None
    if not name or not settings:
        if opts.base_model:
            raise no_adapter(name)
        changed = [flag for flag in LORA_FLAGS if getattr(opts, flag) != getattr(Options, flag)]
        if changed and not opts.lora_rank:
            raise UsageError(f"--{changed[0]} needs an adapter", "add --lora_rank 16, or --use_peft")
        return opts

    merge = "merge it into its base first, as docs/generating.md shows"
    if "lora_rank" not in opts.layout.supported_flags or opts.low_memory:
        who = "--low_memory" if opts.low_memory else opts.script
        fix = f"use train_single.py or train_fsdp.py with no --low_memory, or {merge}"
        raise UserError(f"{name} is an adapter, which {who} cannot train", fix)
    if settings["peft_type"] != "LORA":
        raise UserError(f"{name} is a {settings['peft_type']} adapter, and only LoRA trains here", merge)
    own = {
        "lora_rank": settings.get("r", 8),
        "lora_alpha": settings.get("lora_alpha", 8),
        "use_rslora": bool(settings.get("use_rslora")),
    }
    _refuse_other_settings(name, settings, own, opts.typed())
    base, base_revision = base_of(name, settings, opts.base_model)
    return replace(
        opts,
        **own,
        lora_dropout=opts.typed().get("lora_dropout", settings.get("lora_dropout")),
        adapter=name,
        adapter_revision=revision,
        model_name_or_path=base,
        model_revision=base_revision,
        tokenizer_name=opts.tokenizer_name or tokenizer_of(name, revision),
    )


def _refuse_other_settings(name: str, settings: dict, own: dict[str, Any], typed: dict[str, Any]) -> None:
    """Refuse LoRA flags that contradict the adapter's own settings.

    Flags that agree are allowed, so that the command that made an adapter can also train it further.
    """
    own = own | {"lora_r": own["lora_rank"]}
    differing = [flag for flag, value in own.items() if typed.get(flag, value) != value]
    for flag, key in (("lora_target_modules", "target_modules"), ("lora_modules_to_save", "modules_to_save")):
        listed = settings.get(key)
        if isinstance(listed, str):
            listed = [listed]
        modules = [*(listed or ()), *(settings.get("target_parameters") or ()), "all-linear"]
        for wanted in typed.get(flag, ()):
            if not any(module.endswith(wanted) for module in modules):
                differing.append(flag)
    if differing:
        message = f"{name} is an adapter with settings of its own, and --{differing[0]} differs from them"
        raise UsageError(message, "drop the flag, or start a new adapter from a merged model")


def refuse_variants(opts: Options, is_partitioned: bool) -> None:
    """Refuse the variants of LoRA that this run cannot train.

    Some of them compute with the base's weights, or change them, as peft adds the adapter.
    """
    if not opts.adapter:
        return
    settings = settings_of(opts.adapter, opts.adapter_revision) or {}
    initialization = str(settings.get("init_lora_weights", True)).lower()
    changes_base = initialization not in ("true", "false", "gaussian", "eva", "orthogonal")
    if settings.get("layer_replication"):
        raise UserError(f"{opts.adapter} repeats its base's layers", "it can generate here, but not train")
    if changes_base and opts.load_in_4bit:
        message = (
            f"{opts.adapter} ({initialization}) changes its base's weights, which cannot be done in 4 bits"
        )
        raise UserError(message, "drop --load_in_4bit")
    needs_whole_weights = changes_base or settings.get("use_dora") or settings.get("trainable_token_indices")
    if is_partitioned and needs_whole_weights:
        message = f"{opts.adapter} needs its base's whole weights, which this run shards"
        flag = (
            "--fsdp no_shard"
            if "fsdp" in opts.layout.supported_flags
            else "--deepspeed ds_configs/zero2.json"
        )
        raise UserError(message, f"add {flag}")


def read_config(name: str, revision: str | None) -> Any:
    from peft import PeftConfig

    with pretrained.loading("adapter", name, "a newer peft may know it"):
        return PeftConfig.from_pretrained(str(hub.folder(name, revision)))


def read_tensors(name: str, revision: str | None) -> dict[str, torch.Tensor]:
    from peft import load_peft_weights

    fix = f"it needs an {WEIGHTS} that is whole"
    if not hub.weight_files(name, revision, adapter=True):
        raise UserError(f"{name} has no weights", fix, "missing-weights")
    with pretrained.loading("weights", name, fix):
        return load_peft_weights(str(hub.folder(name, revision)), "cpu")


def _vocabulary_size(model: PreTrainedModel, config: Any, tensors: dict[str, torch.Tensor]) -> int:
    """The number of embedding rows that the adapter needs.

    An adapter that was trained with added tokens brings its own embedding, or the rows of those tokens.
    """
    path = PREFIX + path_of(model, model.get_input_embeddings())
    for name in ("weight", "base_layer.weight", token_rows.PEFT_NAMES["weight"]):
        if f"{path}.{name}" in tensors:
            return len(tensors[f"{path}.{name}"])
    indices = getattr(config, "trainable_token_indices", None) or []
    ids = chain(*indices.values()) if isinstance(indices, dict) else indices
    return max([model.config.get_text_config().vocab_size, *(i + 1 for i in ids)])


def fit_vocabulary(model: PreTrainedModel, config: Any, tensors: dict[str, torch.Tensor]) -> None:
    size = _vocabulary_size(model, config, tensors)
    if size != model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(size, mean_resizing=False)


def require_rows(name: str, revision: str | None, base: PreTrainedModel, tokenizer: Any) -> None:
    """Refuse an adapter whose added tokens lost their rows. `base` needs no weights."""
    rows = base.config.get_text_config().vocab_size
    # No text is tokenized to padding or to Gemma 3's image token, so those two need no rows.
    unused = {tokenizer.pad_token_id, getattr(tokenizer, "image_token_id", None)} - {tokenizer.eos_token_id}
    added = {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if i not in unused}
    if max(added, default=0) >= rows:
        rows = _vocabulary_size(base, read_config(name, revision), read_tensors(name, revision))
    if lost := [token for i, token in added.items() if i >= rows]:
        message = (
            f"the tokenizer of {name} adds {', '.join(lost[:10])}, and the adapter saved no rows for them"
        )
        fix = "name the resized base with --base_model, or train again with trainable_token_indices for them"
        raise UserError(message, fix, "vocab-mismatch")


def _as_saved(name: str, adapter: str = "default") -> str:
    """The name under which peft saves a tensor, which leaves out the name of the adapter."""
    return re.sub(rf"(?<=magnitude_vector)\.{adapter}\.weight|\.{adapter}(?=\.|$)", "", name)


def _load(adapted: Any, tensors: dict[str, torch.Tensor]) -> tuple[list[str], list[str]]:
    """Load the tensors through peft.

    Return the adapter's weights that got no tensor, and the tensors that peft found no place for.
    """
    from peft import set_peft_model_state_dict

    with warnings.catch_warnings(action="ignore"):
        missing, unexpected = set_peft_model_state_dict(adapted, tensors)
    missing = [key for key in missing if ".lora_" in key and ".default" in key]
    # With a resized embedding, peft also saves what it holds around a fully trained module.
    # It also saves a tied head's copy of the trained rows.
    copies = r"\.(original_module|modules_to_save)\.|\.trainable_tokens_delta$"
    return missing, [key for key in unexpected if not re.search(copies, key)]


def lost_by_peft(adapted: Any) -> list[str]:
    """The adapter's weights that peft would fail to load from its own file.

    peft renames an adapter's tensors as if they were an old model's, and garbles a few of the names.
    """
    from peft import get_peft_model_state_dict

    return _load(adapted, get_peft_model_state_dict(adapted, save_embedding_layers=False))[0]


def fill(adapted: Any, tensors: dict[str, torch.Tensor], name: str) -> None:
    """Load the tensors into the adapter, and raise an error if they do not fit.

    peft would only warn, and leave the model as it was.
    """
    try:
        missing, unexpected = _load(adapted, tensors)
        # Load directly the tensors whose names peft has garbled: see `lost_by_peft`.
        garbled = {key: tensors[_as_saved(key)] for key in missing if _as_saved(key) in tensors}
        adapted.load_state_dict(garbled, strict=False)
        gaps = [f"it lacks {key}" for key in missing if key not in garbled]
        gaps += [f"the model has no {key}" for key in unexpected[len(garbled) :]]
    except (RuntimeError, KeyError) as error:
        gaps = [" ".join(str(error).split("\n\t")[:2])]
    if gaps:
        fix = "name the model that it was trained on with --base_model"
        raise UserError(f"the adapter {name} does not fit its base: {gaps[0]}", fix, "missing-weights")


def attach(model: PreTrainedModel, name: str, revision: str | None) -> Any:
    """Wrap a model in an unmerged adapter of any kind that peft knows, for generation."""
    from peft import get_peft_model

    config, tensors = read_config(name, revision), read_tensors(name, revision)
    config.inference_mode = True
    fit_vocabulary(model, config, tensors)
    fix = "name the model that it was trained on with --base_model"
    with pretrained.loading("adapter", name, fix), warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(model, config)
    fill(adapted, tensors, name)
    return adapted.eval()


def save_adapter(
    folder: Path,
    model: PreTrainedModel,
    tensors: dict[str, torch.Tensor],
    base: str | None,
    revision: str | None = None,
) -> None:
    """Write an adapter folder in peft's layout. peft's own writer cannot gather ZeRO-3's shards."""
    ((adapter, config),) = model.peft_config.items()
    config = copy.copy(config)
    config.base_model_name_or_path = os.path.abspath(base) if base and os.path.isdir(base) else base
    config.revision = revision
    config.inference_mode = True
    config.save_pretrained(folder)
    named = {
        PREFIX + _as_saved(token_rows.name_in_peft(model, name), adapter): tensor
        for name, tensor in tensors.items()
    }
    save_file(named, folder / WEIGHTS, {"format": "pt"})
    with suppress(OSError):  # safetensors makes files that only their owner can read
        (folder / WEIGHTS).chmod(folder.stat().st_mode & 0o666)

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

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."


def settings_of(name: str, revision: str | None = None) -> dict[str, Any] | None:
    """Its adapter_config.json, if this folder or Hub name is an adapter and no whole model."""
    if not (path := pretrained.local_file(name, CONFIG, revision)) or hub.has_whole_model(name, revision):
        return None
    libraries.require(f"the adapter {name}", "peft")
    if "peft_type" not in (settings := storage.read_json(path)):
        raise UserError(f"{path} is not the config of a peft adapter", "save or download the adapter again")
    return settings


def base_of(name: str, settings: dict[str, Any], base_model: str | None) -> tuple[str, str | None]:
    """The model that an adapter was trained on, and its revision."""
    base, fix = base_model or settings.get("base_model_name_or_path"), "name its base with --base_model"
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
    parent = Path(name).resolve().parent
    is_of_a_run = (
        os.path.isdir(name) and Path(name).resolve().name == "adapter" and (parent / "run.json").exists()
    )
    return str(parent) if is_of_a_run else None


def load_tokenizer(
    name: str, trust_remote_code: bool, revision: str | None = None, base_model: str | None = None
) -> PreTrainedTokenizerBase:
    """Of a model or an adapter. Many adapters come without one."""
    if not (settings := settings_of(name, revision)):
        return pretrained.load_tokenizer(name, trust_remote_code, revision)
    base, base_revision = base_of(name, settings, base_model)
    config = pretrained.load_config(base, trust_remote_code, base_revision)
    home, revision = (own, revision) if (own := tokenizer_of(name, revision)) else (base, base_revision)
    return pretrained.load_tokenizer(home, trust_remote_code, revision, config)


def no_adapter(name: str | None) -> UsageError:
    return UsageError(f"--base_model is the base of an adapter, and {name} is none", "drop it")


def with_its_base(opts: OptionsT) -> OptionsT:
    """If the model is an adapter, options whose model is its base, and whose LoRA settings are its own."""
    name, revision = opts.model_name_or_path, opts.model_revision
    if not name or not (settings := settings_of(name, revision)):
        if opts.base_model:
            raise no_adapter(name)
        idle = [flag for flag in LORA_FLAGS if getattr(opts, flag) != getattr(Options, flag)]
        if idle and not opts.lora_rank:
            raise UsageError(f"--{idle[0]} needs an adapter", "add --lora_rank 16, or --use_peft")
        return opts

    merge = "merge it into its base first, as docs/serving.md shows"
    if "lora_rank" not in opts.layout.honours or opts.low_memory:
        who = "--low_memory" if opts.low_memory else opts.script
        fix = f"use train_single.py or train_fsdp.py with no --low_memory, or {merge}"
        raise UserError(f"{name} is an adapter, which {who} cannot train", fix)
    if settings["peft_type"] != "LORA":
        raise UserError(f"{name} is a {settings['peft_type']} adapter, and only LoRA trains here", merge)
    own = {"lora_rank": settings.get("r", 8), "lora_alpha": settings.get("lora_alpha", 8)}
    own["use_rslora"] = bool(settings.get("use_rslora"))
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
    """The command that made an adapter may be used again to go on with it."""
    own = own | {"lora_r": own["lora_rank"]}
    others = [flag for flag, value in own.items() if typed.get(flag, value) != value]
    for flag, key in (("lora_target_modules", "target_modules"), ("lora_modules_to_save", "modules_to_save")):
        listed = [settings[key]] if isinstance(settings.get(key), str) else settings.get(key) or []
        listed = [*listed, *(settings.get("target_parameters") or ()), "all-linear"]
        others += [flag for each in typed.get(flag, ()) if not any(x.endswith(each) for x in listed)]
    if others:
        message = f"{name} is an adapter with settings of its own, and --{others[0]} differs from them"
        raise UsageError(message, "drop the flag, or start a new adapter from a merged model")


def refuse_variants(opts: Options, is_partitioned: bool) -> None:
    """Some of peft's variants compute with the base's weights, or change them, as the adapter is added."""
    settings = settings_of(opts.adapter, opts.adapter_revision) or {} if opts.adapter else {}
    start = str(settings.get("init_lora_weights", True)).lower()
    changes_base = start not in ("true", "false", "gaussian", "eva", "orthogonal")
    if settings.get("layer_replication"):
        raise UserError(f"{opts.adapter} repeats its base's layers", "it can generate here, but not train")
    if changes_base and opts.load_in_4bit:
        message = f"{opts.adapter} ({start}) changes its base's weights, which cannot be done in 4 bits"
        raise UserError(message, "drop --load_in_4bit")
    if is_partitioned and (
        changes_base or settings.get("use_dora") or settings.get("trainable_token_indices")
    ):
        message = f"{opts.adapter} needs its base's whole weights, which this run shards"
        flag = "--fsdp no_shard" if "fsdp" in opts.layout.honours else "--deepspeed ds_configs/zero2.json"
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
    """An adapter that was trained with added tokens brings its own embedding, or their rows."""
    path = PREFIX + path_of(model, model.get_input_embeddings())
    for name in ("weight", "base_layer.weight", token_rows.PEFT_NAMES["weight"]):
        if f"{path}.{name}" in tensors:
            return len(tensors[f"{path}.{name}"])
    indices = getattr(config, "trainable_token_indices", None) or []
    ids = chain(*indices.values()) if isinstance(indices, dict) else indices
    return max([model.config.get_text_config().vocab_size, *(i + 1 for i in ids)])


def fit_vocabulary(model: PreTrainedModel, config: Any, tensors: dict[str, torch.Tensor]) -> None:
    if (size := _vocabulary_size(model, config, tensors)) != model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(size, mean_resizing=False)


def require_rows(name: str, revision: str | None, base: PreTrainedModel, tokenizer: Any) -> None:
    """Refuse an adapter whose added tokens lost their rows. `base` needs no weights."""
    rows = base.config.get_text_config().vocab_size
    # No text is tokenized to padding or to Gemma 3's image token, so those two need no rows.
    idle = {tokenizer.pad_token_id, getattr(tokenizer, "image_token_id", None)} - {tokenizer.eos_token_id}
    added = {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if i not in idle}
    if max(added, default=0) >= rows:
        rows = _vocabulary_size(base, read_config(name, revision), read_tensors(name, revision))
    if lost := [token for i, token in added.items() if i >= rows]:
        message = (
            f"the tokenizer of {name} adds {', '.join(lost[:10])}, and the adapter saved no rows for them"
        )
        fix = "name the resized base with --base_model, or train again with trainable_token_indices for them"
        raise UserError(message, fix, "vocab-mismatch")


def _as_saved(name: str, adapter: str = "default") -> str:
    return re.sub(rf"(?<=magnitude_vector)\.{adapter}\.weight|\.{adapter}(?=\.|$)", "", name)


def _load(adapted: Any, tensors: dict[str, torch.Tensor]) -> tuple[list[str], list[str]]:
    """The adapter's weights that peft finds no tensor for, and the tensors that it finds no place for."""
    from peft import set_peft_model_state_dict

    with warnings.catch_warnings(action="ignore"):
        missing, unexpected = set_peft_model_state_dict(adapted, tensors)
    missing = [key for key in missing if ".lora_" in key and ".default" in key]
    # With a resized embedding, peft also saves what it holds around a fully trained module.
    # It also saves a tied head's copy of the trained rows.
    copies = r"\.(original_module|modules_to_save)\.|\.trainable_tokens_delta$"
    return missing, [key for key in unexpected if not re.search(copies, key)]


def lost_by_peft(adapted: Any) -> list[str]:
    """peft renames an adapter's tensors as if they were an old model's, and garbles a few."""
    from peft import get_peft_model_state_dict

    return _load(adapted, get_peft_model_state_dict(adapted, save_embedding_layers=False))[0]


def fill(adapted: Any, tensors: dict[str, torch.Tensor], name: str) -> None:
    """peft would only warn of an adapter that does not fit, and leave the model as it was."""
    try:
        missing, unexpected = _load(adapted, tensors)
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
    """For generating: any kind of adapter that peft knows, unmerged."""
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
    """peft's own writer cannot gather ZeRO-3's shards."""
    ((adapter, config),) = model.peft_config.items()
    config = copy.copy(config)
    config.base_model_name_or_path = os.path.abspath(base) if base and os.path.isdir(base) else base
    config.revision, config.inference_mode = revision, True
    config.save_pretrained(folder)
    named = {
        PREFIX + _as_saved(token_rows.name_in_peft(model, name), adapter): tensor
        for name, tensor in tensors.items()
    }
    save_file(named, folder / WEIGHTS, {"format": "pt"})
    with suppress(OSError):  # safetensors makes files that only their owner can read
        (folder / WEIGHTS).chmod(folder.stat().st_mode & 0o666)

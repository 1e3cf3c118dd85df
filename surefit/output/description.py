"""Write all of a model's folder but the weights: its configs, tokenizer, own code and licence.

These are the base model's own files, edited only where training changed something.
"""

import copy
import json
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_relative_imports

from surefit.architectures import hub, pretrained
from surefit.architectures.hub import TEMPLATES
from surefit.architectures.parts import decoder_start
from surefit.data.seq2seq import Seq2SeqTemplate
from surefit.job import Job

Files = dict[str, bytes]  # each file's contents, by its name
Settings = dict[str, Any]
CARD, BASE_CARD = "README.md", "README.base.md"
# An export takes these files and the model's own code, and nothing else that lay in the base's folder.
_OF_THE_MODEL = (
    "config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json",
    "video_preprocessor_config.json", "audio_tokenizer_config.json",
)  # fmt: skip
_OF_THE_TOKENIZER = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "vocab.txt", "merges.txt", "tokenizer.model", "tokenizer.model.v[0-9]", "spiece.model", "tekken.json",
    "chat_template.jinja", "chat_template.json", f"{TEMPLATES}/*.jinja",
)  # fmt: skip
# Keys that are dropped: the base's paths, which older transformers saved, and a note that surefit adds.
_SAVED_PATHS = ("_name_or_path", "name_or_path", "tokenizer_file", "special_tokens_map_file", "_has_own_head")
# What is kept of the base's generation config, beside its token ids. Its other settings would change or
# forbid the answers that were trained and evaluated.
_KEPT_SETTINGS = ("max_length", "max_new_tokens", "use_cache", "cache_implementation", "transformers_version")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
_FOR_READERS = re.compile(
    r"readme(\.base)?\.md|((model_)?licen[cs]e([-_](model|code|weights|apache|mit))?|notice|copying|use_policy)"
    r"(\.(md|txt|pdf))?",
    re.IGNORECASE,
)


def is_for_readers(name: str) -> bool:
    """Whether the file is a model card or a licence, which people read and loaders do not."""
    return bool(_FOR_READERS.fullmatch(name))


def is_known(name: str) -> bool:
    return hub.matches(name, (*_OF_THE_MODEL, *_OF_THE_TOKENIZER)) or is_for_readers(name)


def _is_of_the_tokenizer(name: str, job: Job) -> bool:
    return hub.matches(name, _OF_THE_TOKENIZER) or name in job.tokenizer.vocab_files_names.values()


def _read(name: str, job: Job) -> Files:
    """The files of this model or tokenizer that an export may take."""
    if pretrained.is_shape(name):
        return {}
    folder = hub.folder(name, job.opts.revision_of(name))
    if not folder.is_dir():
        return {}
    files = {}
    for path in sorted([*folder.iterdir(), *folder.glob(f"{TEMPLATES}/*")]):
        file = path.relative_to(folder).as_posix()
        if path.is_file() and (is_known(file) or _is_of_the_tokenizer(file, job)):
            with suppress(PermissionError):
                files[file] = path.read_bytes()
    return files | {path.name: path.read_bytes() for path in _own_code(folder, files)}


def _own_code(folder: Path, files: Files) -> set[Path]:
    """The modules that the configs name in `auto_map`, and those that they import."""
    classes = json.dumps(
        [_settings(files, name).get("auto_map") for name in files if name.endswith("config.json")]
    )
    waiting = re.findall(r'"(\w+)\.\w+"', classes)
    found: set[Path] = set()
    while waiting:
        path = folder / f"{waiting.pop()}.py"
        if path.is_file() and path not in found:
            found.add(path)
            waiting += get_relative_imports(path)
    return found


@cache
def starting_files(job: Job) -> Files:
    """The files that the run starts from. They are read before step 1, since their folder may go away."""
    opts = job.opts
    model = opts.model_name_or_path or opts.config_name or ""
    config = opts.config_name or model
    tokenizer = opts.tokenizer_name or model
    files_of = {name: _read(name, job) for name in {model, config, tokenizer}}
    files = {name: text for name, text in files_of[model].items() if not _is_of_the_tokenizer(name, job)}
    if not opts.model_name_or_path:
        # Random weights owe nothing to the model whose config they borrow, but they need its code.
        files = {name: text for name, text in files.items() if name.endswith(".py")}
    # The base's card may hold terms that still apply. Two kinds of README have no terms and may be private,
    # so they are left out: a local one without a card's header, and a card that surefit wrote.
    card = files.pop(CARD, b"")
    is_card = re.match(rb"\W*?---\r?\n", card) or (card and hub.commit_of(model, opts.revision_of(model)))
    if is_card and b"Trained with surefit" not in card:
        files.setdefault(BASE_CARD, card)
    for name, text in files_of[tokenizer].items():
        if _is_of_the_tokenizer(name, job) or name.endswith(".py"):
            files[name] = text
    if "config.json" in files_of[config]:
        files["config.json"] = files_of[config]["config.json"]
    return files


def files_for(job: Job, dtype: str, config: PreTrainedConfig) -> Files:
    files = dict(starting_files(job))
    files["config.json"] = _edited(files, "config.json", _config(job, files, dtype, config))
    files["generation_config.json"] = _edited(files, "generation_config.json", _generation_config(job, files))
    _set_up_tokenizer(files, job, _served_tokenizer(job).chat_template)
    return files


def _served_tokenizer(job: Job) -> PreTrainedTokenizerBase:
    return job.serving.saved_tokenizer() if job.serving is job.template else job.tokenizer


def write(folder: Path, job: Job, dtype: str, config: PreTrainedConfig | None = None) -> None:
    """Write all files but the weights, with settings for serving rather than for training."""
    files = files_for(job, dtype, config or job.config)
    if pretrained.state_of(job.tokenizer) != job.tokenizer_as_loaded:  # the script has edited the tokenizer
        files = {name: text for name, text in files.items() if not _is_of_the_tokenizer(name, job)}
        _served_tokenizer(job).save_pretrained(folder)
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text)


def _settings(files: Files, name: str) -> Settings:
    with suppress(ValueError):  # transformers also ignores a generation config that it cannot parse
        return json.loads(files.get(name, b"{}"))
    return {}


def _edited(files: Files, name: str, settings: Settings) -> bytes:
    """The JSON file with these settings. If they have not changed, the file keeps its exact bytes."""
    settings = {key: value for key, value in settings.items() if key not in _SAVED_PATHS}
    if name in files and settings == _settings(files, name):
        return files[name]
    return json.dumps(settings, indent=2, ensure_ascii=False).encode() + b"\n"


def _set_up_tokenizer(files: Files, job: Job, template: Any) -> None:
    settings = _settings(files, "tokenizer_config.json")
    if job.opts.tokenizer_name or not job.opts.model_name_or_path:  # the config would name another class
        settings.setdefault("tokenizer_class", type(job.tokenizer).__name__)
    if hasattr(job.tokenizer, "src_lang"):
        settings |= {"src_lang": job.tokenizer.src_lang, "tgt_lang": job.tokenizer.tgt_lang}
    if template != job.tokenizer.chat_template:
        for name in [name for name in files if name.startswith(("chat_template", TEMPLATES))]:
            del files[name]
        named = template if isinstance(template, dict) else {"default": template}
        for name, source in named.items():
            file = "chat_template.jinja" if name == "default" else f"{TEMPLATES}/{name}.jinja"
            files[file] = source.encode()
        if "chat_template" in settings:
            listed = [{"name": name, "template": source} for name, source in named.items()]
            settings["chat_template"] = listed if isinstance(template, dict) else template
    if settings:
        files["tokenizer_config.json"] = _edited(files, "tokenizer_config.json", settings)


def _config(job: Job, files: Files, dtype: str, config: PreTrainedConfig) -> Settings:
    """The base's config.json with the run's changes. Its keys keep the spelling that serving tools know."""
    config = copy.deepcopy(config)
    tokenizer = job.tokenizer
    if type(job.skeleton).__name__ not in (config.architectures or ()):
        config.architectures = [type(job.skeleton).__name__]
    # transformers' `pipeline` would decode by these settings instead of the generation config.
    for task in (getattr(config, "task_specific_params", None) or {}).values():
        for name in set(task) - {"prefix"}:
            del task[name]
    text_config = config.get_text_config()
    config.dtype = dtype
    for name in config.sub_configs:
        part = getattr(config, name, None)
        if getattr(part, "dtype", None):
            part.dtype = dtype  # type: ignore[union-attr]
    if getattr(text_config, "use_cache", None) is False:
        text_config.use_cache = True
    stops = pretrained.as_list(getattr(text_config, "eos_token_id", None))
    if tokenizer.eos_token_id not in stops:
        others = _special(tokenizer, stops) if len(stops) > 1 else []  # not every config takes a list
        text_config.eos_token_id = _one_or_more([tokenizer.eos_token_id, *others])
    if not job.opts.model_name_or_path:
        text_config.bos_token_id = tokenizer.bos_token_id
    if "config.json" not in files:
        return json.loads(config.to_json_string())
    before = json.loads(job.declared_config.to_json_string(use_diff=False))
    after = json.loads(config.to_json_string(use_diff=False))
    return _with_changes(_settings(files, "config.json"), before, after)


def _with_changes(written: Settings, before: Settings, after: Settings) -> Settings:
    """Apply the changes from `before` to `after` to the settings that were `written` in the base's file."""
    settings = {name: value for name, value in written.items() if name in after or name not in before}
    for name, value in after.items():
        if value == before.get(name):
            continue
        is_part = name.endswith("_config") and isinstance(value, dict) and isinstance(before.get(name), dict)
        if is_part and isinstance(written.get(name), dict):
            settings[name] = _with_changes(written[name], before[name], value)
        elif is_part and name == "text_config":  # older multimodal files have its fields at the top
            settings = _with_changes(settings, before[name], value)
        elif is_part and value | {"dtype": None} == before[name] | {"dtype": None}:
            continue
        # The next two branches keep the spellings of transformers 4.
        elif name == "dtype" and "torch_dtype" in written:
            settings |= {each: value for each in ("dtype", "torch_dtype") if each in written}
        elif name == "rope_parameters" and name not in written and "rope_theta" in (value or ()):
            scaling = None if value.get("rope_type", "default") == "default" else value
            settings |= {name: value, "rope_theta": value["rope_theta"], "rope_scaling": scaling}
        else:
            settings[name] = value
    return settings


def _special(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> list[int]:
    """The special tokens among these stop ids. An ordinary token's id was meant for another tokenizer."""
    return [i for i in ids if i in tokenizer.added_tokens_decoder]


def _one_or_more(ids: list[int]) -> int | list[int]:
    return ids if len(ids) > 1 else ids[0]


def _generation_config(job: Job, files: Files) -> Settings:
    tokenizer = job.tokenizer
    of_base = _settings(files, "generation_config.json")
    settings = {name: value for name, value in of_base.items() if name in _KEPT_SETTINGS + _TOKEN_IDS}
    settings["do_sample"] = False  # otherwise transformers' `pipeline` would sample
    of_config = getattr(job.config, "eos_token_id", None) or getattr(job.sizes, "eos_token_id", None)
    inherited = pretrained.as_list(
        settings.get("eos_token_id", of_config if job.opts.model_name_or_path else None)
    )
    stops = list(dict.fromkeys(job.template.stop_ids + _special(tokenizer, inherited)))
    if set(stops) != set(pretrained.as_list(settings.get("eos_token_id"))):
        settings["eos_token_id"] = _one_or_more(stops)
    pad = stops[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    for name, value in (("bos_token_id", tokenizer.bos_token_id), ("pad_token_id", pad)):
        if value is not None and (settings.get(name) is None or job.opts.tokenizer_name):
            settings[name] = value
    template = job.template
    if isinstance(template, Seq2SeqTemplate):
        settings["decoder_start_token_id"] = decoder_start(job.config, template.around["target"][1])
        settings["forced_bos_token_id"] = next(iter(template.answer_start), None)
        # transformers would stop after 20 tokens, or after as many as the base's task needed.
        max_new_tokens = settings.pop("max_new_tokens", None) or 0
        longest = 1 + int(job.train.targets.max(initial=0))  # with the decoder's start token
        settings["max_length"] = max(max_new_tokens, settings.get("max_length") or 20, longest)
    if settings.get("use_cache") is False or "generation_config.json" not in files:
        settings["use_cache"] = True
    return settings

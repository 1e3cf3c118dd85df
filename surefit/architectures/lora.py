"""Add a LoRA adapter to a model, through peft: a new one, or the one that a run starts from."""

import copy
import re
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from surefit.architectures import adapters, merging, token_rows
from surefit.architectures.parts import fused_experts, gathered, is_seq2seq, path_of, tower_weights
from surefit.architectures.weights import generator_for, give_storage
from surefit.base.errors import UserError, first_line
from surefit.options import Options

SCALING = 2  # lora_alpha / rank, unless --lora_alpha is given
ALL_LINEAR = "all-linear"


def initial_value(name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    """peft's initialisation, seeded by the weight's name, so that every layout starts alike."""
    generator = generator_for(name, seed)
    empty = torch.empty(shape, dtype=torch.float32)
    if ".lora_embedding_B." in name:  # an embedding's A starts at zero, where a linear layer's B does
        return empty.normal_(generator=generator)
    bound = shape[1] ** -0.5 if ".lora_A." in name else 0
    return empty.uniform_(-bound, bound, generator=generator)


@torch.no_grad()
def set_initial_values(model: torch.nn.Module, seed: int) -> None:
    for name, parameter in model.named_parameters():
        if re.search(r"\.lora_(A|B|embedding_B)\.", name):
            parameter.copy_(initial_value(name, parameter.shape, seed))


def add_adapter(model: PreTrainedModel, opts: Options, to_be_filled: bool = False) -> None:
    """Freeze the model, and add an adapter to it in place.

    A model that is `to_be_filled` has no storage yet, and gets only the tensors of a stored adapter.
    """
    from peft import get_peft_model

    embedding = next(model.get_input_embeddings().parameters())
    frozen_dtype = embedding.dtype
    is_empty = embedding.is_meta
    towers = [model.get_submodule(name) for name in _towers(model)]
    if opts.adapter:
        config = adapters.read_config(opts.adapter, opts.adapter_revision)
        config.inference_mode = False
        tensors = adapters.read_tensors(opts.adapter, opts.adapter_revision)
        adapters.fit_vocabulary(model, config, tensors)
    else:
        config = _new_config(model, opts)
        tensors = {}
    # `token_rows` trains single tokens' rows more cheaply than peft, so peft is not told of them.
    token_indices = config.trainable_token_indices
    config.trainable_token_indices = None
    tensors = {token_rows.name_from_peft(name): tensor for name, tensor in tensors.items()}
    rows = {}
    for name in list(tensors):
        if token_rows.ROWS in name:
            rows[name.removeprefix(adapters.PREFIX)] = tensors.pop(name)
    config.lora_dropout = 0.0  # peft refuses dropout if experts are adapted, so `_set_dropout` adds it later
    try:
        with warnings.catch_warnings(action="ignore"):
            adapted = get_peft_model(model, config)
    except (ValueError, TypeError, RuntimeError) as error:
        message = f"peft cannot add this adapter to the {model.config.model_type}: {first_line(error)}"
        fix = "name its base with --base_model" if opts.adapter else "name other --lora_target_modules"
        raise UserError(message, fix) from None

    is_stored = bool(to_be_filled and opts.adapter)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
        if is_stored and (parameter.requires_grad or adapters.PREFIX + name in tensors):
            give_storage(parameter, torch.device("cpu"))
    if is_empty and not to_be_filled:
        model.lost_by_peft = _kinds(name.split(".lora_")[0] for name in adapters.lost_by_peft(adapted))
    elif is_stored or not is_empty:
        _give_values(adapted, tensors, opts)
    _unwrap_copies(model, frozen_dtype)
    _untie(model)
    if token_indices:
        config.trainable_token_indices = token_rows.add(model, token_indices, rows)
    _set_dropout(model, config, opts.lora_dropout or 0.0)
    # An adapter may bring frozen tensors that it cannot do without, such as a resized embedding.
    model.stored_with_adapter = {name.removeprefix(adapters.PREFIX) for name in tensors}
    for _, layer in merging.adapted_layers(model).values():
        if layer.get_base_layer() in towers:  # text never reaches this layer, so it would get no gradient
            layer.requires_grad_(False)


def planned(skeleton: PreTrainedModel, opts: Options) -> PreTrainedModel:
    """A copy of the skeleton with its adapter, on the meta device.

    An adapter that could not be merged at the end of the run is refused now.
    """
    model = copy.deepcopy(skeleton)
    with torch.device("meta"):
        add_adapter(model, opts)
    if reason := merging.why_unmergeable(model, model.all_tied_weights_keys):
        fix = (
            "merge it with peft, as docs/generating.md shows" if opts.adapter else "name other target modules"
        )
        raise UserError(f"this adapter cannot be trained here: {reason}", fix)
    return model


def has_adapter(model: torch.nn.Module) -> bool:
    return any(hasattr(module, "base_layer") for module in model.modules())


def describe(model: PreTrainedModel, parameters: int) -> str:
    """One line about the adapter. `parameters` counts those of the model without the adapter."""
    (config,) = model.peft_config.values()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    count = sum(getattr(p, "ds_numel", p.numel()) for p in trained.values())
    line = (
        f"LoRA of rank {config.r} and alpha {config.lora_alpha:g} on {_kinds(merging.adapted_layers(model))}"
    )
    if fully_trained := _kinds(name for name in trained if not merging.is_of_adapter(name)):
        line += f", and all of {fully_trained}"
    if tables := list(token_rows.by_table(model).values()):
        _, token_ids = tables[0]
        line += f", and {len(token_ids):,} tokens' rows"
    return f"{line}: {count:,} trainable parameters, {count / parameters:.2%} of the model's {parameters:,}"


def _kinds(names: Iterable[str]) -> str:
    """List the kinds of these modules or weights by the last word of each name, as in "q_proj, v_proj"."""
    kinds = []
    for name in names:
        module = re.sub(r"\.(weight|bias)$", "", name)
        last_word = re.search(r"(experts\.)?\w+$", module)
        if last_word and not last_word[0].isdigit():
            kinds.append(last_word[0])
    return ", ".join(dict.fromkeys(kinds))


def _towers(model: PreTrainedModel) -> list[str]:
    """The names of the modules that text never reaches, such as those of a vision tower."""
    return sorted({name.rpartition(".")[0] for name in tower_weights(model)})


def _new_config(model: PreTrainedModel, opts: Options) -> Any:
    from peft import LoraConfig

    targets = list(opts.lora_target_modules) or _default_targets(model, opts)
    modules, parameters, left_out = _find_targets(model, targets)
    named = [name for name, _ in model.named_modules()]
    for wanted in opts.lora_modules_to_save:
        if _is_pattern(wanted) or not _matching(wanted, named):  # here, peft takes only names
            raise _no_match(model, "--lora_modules_to_save", wanted)
    alpha = opts.lora_alpha or SCALING * opts.lora_rank
    tables = (
        path_of(model, layer) for layer in (model.get_input_embeddings(), model.get_output_embeddings())
    )
    return LoraConfig(
        task_type="SEQ_2_SEQ_LM" if is_seq2seq(model.config) else "CAUSAL_LM",
        r=opts.lora_rank,
        lora_alpha=alpha if alpha % 1 else int(alpha),
        use_rslora=opts.use_rslora,
        target_modules=modules,
        target_parameters=parameters or None,
        modules_to_save=list(opts.lora_modules_to_save) or None,
        trainable_token_indices=dict.fromkeys(tables, opts.trained_tokens) if opts.trained_tokens else None,
        exclude_modules=[*_towers(model), *left_out] or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )


def _default_targets(model: PreTrainedModel, opts: Options) -> list[str]:
    """All linear layers.

    With --use_peft, peft chooses, as in TRL: it knows the usual two or three layers of many architectures.
    """
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as usual

    named = [name for name, _ in model.named_modules()]
    known = usual.get(model.config.model_type, ()) if opts.use_peft else ()
    listed = [known] if isinstance(known, str) else known
    return [target for target in listed if _matching(target, named)] or [ALL_LINEAR]


def _is_pattern(target: str) -> bool:
    return not re.fullmatch(r"[\w.-]+", target)


def _matching(target: str, names: Iterable[str]) -> list[str]:
    """The names that match by peft's rule: a target is the end of a name, or a regex for the whole name."""
    try:
        pattern = re.compile(target if _is_pattern(target) else rf"(.*\.)?{re.escape(target)}")
    except re.error as error:
        raise UserError(f"{target} is neither a name nor a regular expression: {error}", "mend it") from None
    return [name for name in names if pattern.fullmatch(name)]


def _find_targets(model: PreTrainedModel, targets: list[str]) -> tuple[str | list[str], list[str], list[str]]:
    """The modules to adapt, the experts' weights to adapt, and the modules to leave out."""
    named = dict(model.named_modules())
    experts = [
        f"{path_of(model, module)}.{name}"
        for module in fused_experts(model)
        for name, weight in module.named_parameters(recurse=False)
        if len(getattr(weight, "ds_shape", weight.shape)) == 3
    ]
    linear = [name for name, module in named.items() if isinstance(module, torch.nn.Linear | Conv1D)]
    modules: list[str] = []
    parameters: list[str] = []
    left_out: list[str] = []
    for target in targets:
        if target == ALL_LINEAR:
            left_out = [name for name in linear if not _takes_adapter(model, name)]
            parameters += {".".join(name.split(".")[-2:]) for name in experts}
            head = path_of(model, model.get_output_embeddings())
            if len(targets) == 1:
                modules.append(target)
            else:  # peft understands "all-linear" only when it stands alone
                modules += [name for name in linear if name != head]
        elif found := _matching(target, named):
            modules += found if _is_pattern(target) and len(targets) > 1 else [target]
        elif found := _matching(target, experts):
            parameters += found if _is_pattern(target) else [target]
        elif experts and target in ("gate_proj", "up_proj", "w1", "w2", "w3"):
            # Checkpoints store the experts under these names, and transformers fuses them as it loads.
            fused = "down_proj" if target == "w2" else "gate_up_proj"
            parameters.append(f"experts.{fused}")
        else:
            raise _no_match(model, "--lora_target_modules", target)
    # peft takes "all-linear" or a regular expression as one string, and names as a list.
    is_one_string = len(modules) == 1 and (modules == [ALL_LINEAR] or _is_pattern(modules[0]))
    target_modules: str | list[str] = modules[0] if is_one_string else modules
    return target_modules, sorted(set(parameters)), left_out


def _takes_adapter(model: PreTrainedModel, name: str) -> bool:
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    # Mamba's fused kernels read some weights and never call their layers. peft refuses those layers, and
    # only this private function of peft tells which they are.
    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, name.rpartition(".")[2])
    except ValueError:
        return False
    return _is_plain_linear(model.get_submodule(name))


def _is_plain_linear(layer: Any) -> bool:
    """Whether the layer only multiplies by its weight.

    Some subclasses of Linear do more: a router also returns its choices, and others work in groups.
    """
    if type(layer).__module__.startswith(("torch.", "bitsandbytes.")) or isinstance(layer, Conv1D):
        return True
    empty = copy.copy(layer)
    with torch.device("meta"):
        empty._parameters = torch.nn.Linear(layer.in_features, layer.out_features)._parameters
        try:
            return empty.forward(torch.empty(1, 3, layer.in_features)).shape == (1, 3, layer.out_features)
        except Exception:  # each such subclass fails in its own way
            return False


def _no_match(model: PreTrainedModel, flag: str, target: str) -> UserError:
    is_target = flag == "--lora_target_modules"
    kinds = (torch.nn.Linear, Conv1D, torch.nn.Embedding) if is_target else (torch.nn.Module,)
    towers = _towers(model)
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, kinds) and hasattr(module, "weight") and name not in towers
    ]
    fix = "name some of those"
    if is_target:
        for module in fused_experts(model):
            names += [f"experts.{name}" for name, _ in module.named_parameters() if "bias" not in name]
        fix += f", or {ALL_LINEAR}"
    message = f"{flag} {target} matches nothing in this {model.config.model_type}, which has {_kinds(names)}"
    return UserError(message, fix)


@torch.no_grad()
def _give_values(adapted: Any, tensors: dict[str, torch.Tensor], opts: Options) -> None:
    if opts.adapter:
        with gathered(p for name, p in adapted.named_parameters() if name in tensors):
            adapters.fill(adapted, tensors, opts.adapter)
    else:
        set_initial_values(adapted.get_base_model(), opts.seed)


def _unwrap_copies(model: PreTrainedModel, frozen_dtype: torch.dtype) -> None:
    """Replace each of peft's private wrappers for `modules_to_save` with the trained copy inside it.

    In the original module's place, the copy needs no special care from the rest of the package.
    """
    for name, wrapper in list(model.named_modules()):
        if hasattr(wrapper, "modules_to_save"):
            (trained,) = wrapper.modules_to_save.values()
            model.set_submodule(name, trained)
            # The copy is float32. An embedding's output is cast back, or the residual stream would be too.
            if isinstance(trained, torch.nn.Embedding):
                trained.register_forward_hook(lambda _, __, output: output.to(frozen_dtype))


def _untie(model: PreTrainedModel) -> None:
    """Untie the embedding and the head if either is adapted, since they can then no longer be one weight."""
    outer_embedding, outer_head = model.get_input_embeddings(), model.get_output_embeddings()
    embedding = getattr(outer_embedding, "base_layer", outer_embedding)
    head = getattr(outer_head, "base_layer", outer_head)
    if head.weight is embedding.weight:
        if embedding is outer_embedding and head is outer_head:  # neither is adapted
            return
        with gathered([head.weight]):
            own = head.weight.detach().clone()
        head.weight = torch.nn.Parameter(own, requires_grad=False)
    if model.all_tied_weights_keys.pop(f"{path_of(model, outer_head)}.weight", None):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _set_dropout(model: PreTrainedModel, config: Any, rate: float) -> None:
    """Put dropout into peft's layers directly, since peft's config refuses it if experts are adapted."""
    layers = [layer for _, layer in merging.adapted_layers(model).values()]
    linear = [layer for layer in layers if not hasattr(layer, "parameter_name")]
    if rate:
        for layer in linear:
            layer.lora_dropout["default"] = torch.nn.Dropout(rate)
    config.lora_dropout = rate if len(linear) == len(layers) else 0.0

"""Read weights from disk one tensor at a time, so that no process needs room for a whole model."""

import copy
import math
import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from safetensors import safe_open
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from surefit.architectures.parts import build
from surefit.base import libraries, storage
from surefit.base.errors import UserError, first_line

Tensors = Iterable[tuple[str, torch.Tensor]]
Shapes = Mapping[str, Sequence[int]]
Source = Callable[[str], torch.Tensor]  # from a parameter's name to its whole value, in Hugging Face's layout
_DTYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


# Convert between a model's tensors and those in its files, a few at a time, by transformers' own rules.
# Those rules are private to transformers (`core_model_loading`), whose public loader reads a whole model.
# Files may use other names, hold each expert apart, or fuse what the model keeps apart.


class Conversion:
    """How the tensors with these names and shapes fill a model."""

    def __init__(self, model: PreTrainedModel, stored: Shapes) -> None:
        self._model = model
        self._stored = stored
        expected = model.state_dict()
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        # The stored tensors that are converted together, each with the pattern that it matched.
        self._groups: dict[str, list[tuple[str, str | None]]] = {}
        self.unused: list[str] = []
        for key in sorted(stored, key=dot_natural_key):
            name, pattern = rename_source_key(
                key, renamings, self._converters, model.base_model_prefix, expected
            )
            if name not in expected and key in expected:
                name, pattern = key, None
            if name in expected:
                self._groups.setdefault(name, []).append((key, pattern))
            else:
                self.unused.append(key)
        self.rules = [rule for rule in rules if rule.was_used()]

        # A conversion of meta tensors shows which of the model's weights the files give, and in what shapes.
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._group_of: dict[str, str] = {}
        for first in self._groups:
            try:
                made = self._convert(first, lambda key: torch.empty(stored[key], device="meta"))
            except (RuntimeError, ValueError):  # such as experts of unequal shapes; they count as missing
                continue
            self.shapes |= {name: tuple(tensor.shape) for name, tensor in made.items()}
            self._group_of |= dict.fromkeys(made, first)

    def read(self, name: str, fetch: Callable[[str], torch.Tensor]) -> torch.Tensor:
        return self._convert(self._group_of[name], fetch)[name]

    def _convert(self, first: str, fetch: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        key, pattern = self._groups[first][0]
        if pattern is None:
            return {first: fetch(key)}
        converter = copy.deepcopy(next(each for each in self._converters if pattern in each.source_patterns))
        for key, pattern in self._groups[first]:
            converter.add_tensor(first, key, pattern, fetch(key))
        made = converter.convert(first, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def key_of(self, name: str | None) -> str | None:
        """The name of the stored tensor that becomes this weight with no conversion, if there is one."""
        key, pattern = self._groups.get(name or "", [(None, None)])[0]
        return None if pattern else key

    def holder(self, name: str) -> str | None:
        """The name under which the files give this weight: a tied one may stand under any of its names."""
        ties = self._model.all_tied_weights_keys
        first = ties.get(name, name)
        names = [name, first, *(other for other, original in ties.items() if original == first)]
        return next((each for each in names if each in self.shapes), None)

    def missing(self) -> list[str]:
        """The weights that the files lack, or hold in another shape."""
        optional = self._model._keys_to_ignore_on_load_missing or ()
        return [
            name
            for name, tensor in self._model.state_dict().items()
            if name not in self._model.all_tied_weights_keys
            and self.shapes.get(self.holder(name) or "") != tensor.shape
            and not any(re.search(pattern, name) for pattern in optional)
        ]


def as_stored(model: PreTrainedModel, tensors: Tensors, rules: list[Any] | None = None) -> Tensors:
    """Give tensors the names and layout that files have, by undoing a Conversion's `rules` or the usual ones.

    The tensors of each block must be next to each other, since they are converted together.
    """
    writer = copy.copy(model)
    writer._weight_conversions = rules  # `revert_weight_conversion` reads only this private attribute
    for _, together in groupby(tensors, lambda pair: _block(pair[0])):
        yield from _reverted(writer, together)


def _reverted(writer: PreTrainedModel, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    on_host = {name: tensor if tensor.is_meta else tensor.cpu() for name, tensor in tensors}
    yield from revert_weight_conversion(writer, on_host).items()


def _block(name: str) -> str:
    """The prefix that the names of one block's tensors share. Outside the blocks, the whole name."""
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else name


# Build a model with no weights, and read its weights from files.


def empty_model(config: PreTrainedConfig, trust_remote_code: bool = False) -> PreTrainedModel:
    try:
        with torch.device("meta"):
            return build(copy.deepcopy(config), dtype=torch.float32, trust_remote_code=trust_remote_code)
    except Exception as error:  # each architecture objects in its own way
        raise UserError(
            "no causal language model can be built from this "
            f"{config.model_type} config: {first_line(error)}",
            "use a decoder such as Llama, Qwen or Gemma; a new one may need a newer transformers",
        ) from None


def give_storage(parameter: torch.nn.Parameter, device: torch.device) -> None:
    """Allocate memory for a meta parameter in place, so that every reference to the parameter stays valid."""
    real = torch.nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
    vars(real).update(vars(parameter))
    torch.utils.swap_tensors(parameter, real)


def refuse_resizing(*_: object, **__: object) -> NoReturn:
    raise UserError(
        "resize_token_embeddings needs the whole embedding and head, and this script splits the model",
        "resize it once with transformers, save_pretrained it, and pass that folder as --model_name_or_path",
    )


class _HeldFile:
    """A file that is kept open, so that it stays readable after it is deleted or another takes its name."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = _stamp(self._descriptor)

    @property
    def is_in_place(self) -> bool:
        return _stamp(self.path) == self._stamp

    @property
    def is_intact(self) -> bool:
        """False if the file was overwritten, or deleted by another machine that shares a network disk."""
        return _stamp(self._descriptor) == self._stamp

    def readable_path(self) -> Path:
        if not self.is_intact:
            raise UserError(f"{self.path} was overwritten during the run", "restore it", "missing-weights")
        return self.path if self.is_in_place else Path(f"/dev/fd/{self._descriptor}")


def _stamp(file: Path | int) -> tuple[int, int, int] | None:
    with suppress(OSError):
        status = os.stat(file)
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


class TensorFiles:
    """The tensors in some files, by name. A safetensors file is mapped only while a tensor is in use."""

    def __init__(self, paths: list[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}  # as safetensors names them
        self._files: dict[str, _HeldFile] = {}
        for path in paths:
            try:
                held = _HeldFile(path)
                if path.suffix == ".bin":
                    tensors = _legacy(path).items()
                    shapes = {name: tuple(tensor.shape) for name, tensor in tensors}
                    self.dtypes |= {name: _DTYPES.get(t.dtype, str(t.dtype)) for name, t in tensors}
                else:
                    with safe_open(path, "pt") as file:
                        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
                        self.dtypes |= {name: file.get_slice(name).get_dtype() for name in shapes}
            except Exception as error:  # safetensors, zip and unpickling errors share no base
                fix = "download it again; in a Git clone, run `git lfs pull`"
                raise UserError(
                    f"{path} cannot be read: {first_line(error)}", fix, "missing-weights"
                ) from None
            self.shapes |= shapes
            self._files |= dict.fromkeys(shapes, held)

    @property
    def are_in_place(self) -> bool:
        """Whether their paths still lead to the files that were opened."""
        return all(file.is_in_place for file in set(self._files.values()))

    @property
    def are_intact(self) -> bool:
        """Whether the files that were opened can still be read, in place or not."""
        return all(file.is_intact for file in set(self._files.values()))

    def require_intact(self) -> None:
        for file in set(self._files.values()):
            file.readable_path()

    def reader(self) -> Source:
        """A function that reads a tensor by its name.

        The oldest kind of .bin file can only be read whole, so the function caches the last one that it read.
        """
        legacy = lru_cache(maxsize=1)(_legacy)

        def read(name: str) -> torch.Tensor:
            held = self._files[name]
            if held.path.suffix == ".bin":
                return legacy(held.readable_path())[name]
            with safe_open(held.readable_path(), "pt") as file:
                return file.get_tensor(name)

        return read

    def key_for(self, model: PreTrainedModel, name: str) -> str | None:
        """The name of a weight in the files, if the weight is stored as one tensor."""
        conversion = Conversion(model, self.shapes)
        return conversion.key_of(conversion.holder(name))


def _legacy(path: Path) -> dict[str, torch.Tensor]:
    """Read a .bin file, since some published models, ruGPT-3 among them, exist only in that format.

    With `weights_only`, no code in the file is run.
    """
    with open(path, "rb") as file:
        mappable = file.read(2) == b"PK"
    return torch.load(path, "cpu", weights_only=True, mmap=mappable)


def orbax_weights(folder: Path) -> dict[str, torch.Tensor]:
    """Read the weights in a checkpoint of train_tpu.py."""
    libraries.require(f"the JAX checkpoint {folder.parent}", "jax", "orbax")
    os.environ["JAX_PLATFORMS"] = "cpu"  # the run that wrote the checkpoint may still hold the TPU
    import orbax.checkpoint as ocp

    with ocp.PyTreeCheckpointer() as checkpointer:
        names = checkpointer.metadata(folder.absolute()).item_metadata.tree["weights"]
        wanted = {"weights": dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))}
        arguments = ocp.args.PyTreeRestore(wanted, restore_args=wanted, partial_restore=True)
        arrays = checkpointer.restore(folder.absolute(), args=arguments)["weights"]
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def starting_weights(model: PreTrainedModel, files: TensorFiles, seed: int) -> Source:
    """The weights that a run starts from. Those that the files lack are random, and alike in every layout."""
    read = files.reader()
    conversion = Conversion(model, files.shapes)
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}

    def source(key: str) -> torch.Tensor:
        key = model.all_tied_weights_keys.get(key, key)
        holder = conversion.holder(key)
        if holder and conversion.shapes[holder] == shapes[key]:
            return conversion.read(holder, read)
        return _random(model.config.get_text_config(), key, shapes[key], seed)

    return source


def has_own_head(model: PreTrainedModel, files: TensorFiles) -> bool:
    """Whether the files hold different values for two weights that the config ties."""
    conversion = Conversion(model, files.shapes)
    pairs = [pair for pair in model.all_tied_weights_keys.items() if set(pair) <= conversion.shapes.keys()]
    read = files.reader()
    for first, second in pairs:
        if not torch.equal(conversion.read(first, read), conversion.read(second, read)):
            return True
    return False


def generator_for(name: str, seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(int(storage.hash_value([seed, name])[:8], 16))


def _random(config: PreTrainedConfig, name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    """transformers' initialisation, seeded by name, so that each tensor can be made alone."""
    if len(shape) <= 1:
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
    std = getattr(config, "initializer_range", None) or 0.02
    if name.endswith("c_proj.weight"):  # GPT-2 scales down what it adds to the residual stream
        std /= math.sqrt(2 * config.num_hidden_layers)
    return torch.empty(shape, dtype=torch.float32).normal_(0, std, generator=generator_for(name, seed))

"""Write tensors as safetensors shards, and a model as a folder that transformers loads."""

import copy
import json
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import PreTrainedConfig, PreTrainedModel

from surefit.architectures import adapters, hub, merging
from surefit.architectures.weights import (
    Conversion,
    Shapes,
    Source,
    TensorFiles,
    Tensors,
    as_stored,
    empty_model,
    generator_for,
    starting_weights,
)
from surefit.base import console, storage
from surefit.base.errors import UserError, first_line
from surefit.base.ranks import Ranks
from surefit.job import Job
from surefit.output import description
from surefit.record import MANIFEST

_SET_BY_LOADING = ("dtype", "architectures", "transformers_version", "quantization_config")
ROUNDED_AT_ONCE = 1 << 22
SHARD_BYTES = 1 << 29  # what a writer holds in host memory, beyond one tensor
Shard = tuple[str, list[str], str]  # the name that its rank gave the file, its tensors' names, and its hash


class WriteFailed(UserError):
    def __init__(self, reason: str, fix: str = "free some disk space and run the same command again") -> None:
        super().__init__(reason, fix, "disk-space")


def not_finite(name: str, dtype: object) -> UserError:
    fix = "lower --learning_rate; if only float16 overflows, use --torch_dtype bfloat16"
    return UserError(
        f"{name} is not finite as {dtype}, so nothing was saved; earlier checkpoints are kept", fix
    )


def write_shards(folder: Path, stem: str, tensors: Tensors, ranks: Ranks, writes: bool) -> dict[str, str]:
    """Write the tensors, and return each file's hash by its name.

    Every rank calls this and walks its `tensors` to the end, since making one may be a collective.
    """
    files: list[Shard] = []
    held: dict[str, torch.Tensor] = {}
    size = 0
    failure = ""
    diverged: list[str] | None = None  # the name and dtype of the first tensor that is not finite
    some_only_gather = not all(ranks.gather(writes))

    def flush() -> None:
        nonlocal failure
        path = folder / f"{stem}-{ranks.rank}-{len(files)}.safetensors"
        try:
            files.append((path.name, list(held), _save_and_hash(held, path)))
        except (OSError, SafetensorError) as error:
            failure = first_line(error)
        held.clear()

    for name, tensor in tensors:
        if writes and not failure:
            if _has_diverged(tensor.detach()):
                diverged = diverged or [name, str(tensor.dtype)]
            tensor = tensor.detach().to("cpu").contiguous()
            is_shared = any(tensor.data_ptr() == other.data_ptr() for other in held.values())
            held[name] = tensor.clone() if is_shared else tensor  # safetensors refuses shared memory
        size += tensor.nbytes
        if size >= SHARD_BYTES:
            size = 0
            if held:
                flush()
            # Ranks that do not write would otherwise queue all their collectives, and NCCL would time out.
            if some_only_gather:
                ranks.wait()
    if held:
        flush()
    reports = ranks.gather([files, failure, diverged])
    shards: list[Shard] = []
    for rank_files, rank_failure, rank_diverged in reports:
        if rank_diverged:
            raise not_finite(*rank_diverged)
        if rank_failure:
            raise WriteFailed(rank_failure)
        shards += rank_files
    by_name: dict[str, Shard] = {}
    for number, shard in enumerate(shards, start=1):
        suffix = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        by_name[f"{stem}{suffix}.safetensors"] = shard
    on_disk(ranks, lambda: _name_shards(folder, stem, by_name))
    return {name: digest for name, (_, _, digest) in by_name.items()}


def _has_diverged(tensor: torch.Tensor) -> bool:
    if not tensor.ndim:  # an infinite scalar is a bound that is not set, as in Gemma 4's towers
        return math.isnan(tensor)
    return bool(tensor.numel()) and not all(map(math.isfinite, torch.aminmax(tensor)))


def _save_and_hash(tensors: dict[str, torch.Tensor], path: Path) -> str:
    """A safetensors file is a header and then the tensors' bytes, so only the header is read back to hash."""
    save_file(tensors, path, {"format": "pt"})
    with open(path, "rb", buffering=0) as file:
        length = file.read(8)
        header = file.read(int.from_bytes(length, "little"))
    entries = json.loads(header)
    in_order = sorted(tensors, key=lambda name: entries[name]["data_offsets"])
    contents = (tensors[name].reshape(-1).view(torch.uint8).numpy() for name in in_order)
    return storage.hash_parts([length, header, *contents])


def on_disk(ranks: Ranks, write: Callable[[], object]) -> None:
    """Call `write` on rank 0. If it fails, every rank raises the error."""

    def attempt() -> str | None:
        try:
            write()
        except UserError:
            raise
        except Exception as error:  # tokenizers reports a full disk as a bare Exception
            if not isinstance(error, OSError | SafetensorError) and "os error" not in str(error):
                raise
            return first_line(error)
        return None

    if failure := ranks.on_first(attempt):
        raise WriteFailed(failure)


def _name_shards(folder: Path, stem: str, files: dict[str, Shard]) -> None:
    """Give the shards their final names, and write an index if there are several."""
    places: dict[str, str] = {}
    for final, (file, names, _) in files.items():
        if not (folder / file).exists():
            raise UserError(
                f"rank 0 cannot see {folder / file}", "put --output_dir on a disk that all machines share"
            )
        (folder / file).rename(folder / final)
        with suppress(OSError):  # safetensors makes files that only their owner can read
            (folder / final).chmod(folder.stat().st_mode & 0o666)
        places |= dict.fromkeys(names, final)
    if len(files) > 1:
        size = sum((folder / file).stat().st_size for file in files)
        index = {"metadata": {"total_size": size}, "weight_map": places}
        storage.write_json(folder / f"{stem}.safetensors.index.json", index)


def config_of(job: Job, model: PreTrainedModel) -> PreTrainedConfig:
    """The starting config, with what the script has changed in the model's, such as its vocabulary size."""
    before = vars(job.skeleton.config.get_text_config())
    after = vars(model.config.get_text_config())
    changes = {
        name: value
        for name, value in after.items()
        if value != before.get(name) and not name.startswith("_") and name not in _SET_BY_LOADING
    }
    if not changes:
        return job.config
    config = copy.deepcopy(job.config)
    vars(config.get_text_config()).update(changes)
    if "tie_word_embeddings" in changes:  # a multimodal config has this setting at its top level too
        config.tie_word_embeddings = changes["tie_word_embeddings"]
    return config


def skeleton_of(job: Job, config: PreTrainedConfig) -> PreTrainedModel:
    return job.skeleton if config is job.config else empty_model(config, job.opts.trust_remote_code)


def write_model(
    folder: Path, job: Job, weights: Tensors, writes: bool, config: PreTrainedConfig | None = None
) -> None:
    """Write the base's folder with these weights in `--torch_dtype`, and check that no weight is missing."""
    config = config or job.config
    skeleton = skeleton_of(job, config)
    source = TensorFiles([]) if job.quantization else job.require_weight_files()
    stored = Conversion(skeleton, source.shapes)
    is_mixed = not {"BF16", "F16"}.isdisjoint(source.dtypes.values())

    def rounded(name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Round to the export's dtype. What the architecture or the base keeps in float32 stays float32."""
        if not tensor.is_floating_point():
            return tensor
        is_exact = any(re.search(pattern, name) for pattern in skeleton._keep_in_fp32_modules_strict or ())
        is_exact |= is_mixed and source.dtypes.get(stored.key_of(name) or "") == "F32"
        dtype = torch.float32 if is_exact else getattr(torch, job.export_dtype)
        # With a 16-bit base, rounding to the nearest number would undo every small update.
        if job.stored_dtype != "float32" and tensor.dtype == torch.float32 and dtype != torch.float32:
            return round_at_random(tensor, dtype, generator_for(name, job.opts.seed))
        return tensor.to(dtype)

    def verify() -> None:
        if gap := first_gap(skeleton, Conversion(skeleton, _model_files(folder).shapes).shapes):
            fix = "the checkpoints are intact; check any edit to how the model is wrapped"
            raise UserError(f"the export is not whole: {gap}", fix)

    # Tensors that transformers does not load, such as layers that draft tokens, are kept for servers that do.
    unused = [
        key for key in stored.unused if config is job.config and not _is_computed(key, source.shapes[key])
    ]
    if unused and not all(job.ranks.gather(source.are_intact)):
        if job.ranks.first:
            console.warn(
                f"the base was overwritten, so the export lacks its {unused[0]}, which did not train"
            )
        unused = []
    read = source.reader()
    carried = ((key, read(key)) for key in unused if job.ranks.first or not job.rules.splits_layers)
    # surefit's own checkpoints use the tensor names of transformers 5, which no other tool knows.
    is_published = bool(source.shapes) and not Path(job.opts.model_name_or_path or "", MANIFEST).exists()
    trained = ((name, rounded(name, tensor)) for name, tensor in weights)
    tensors = chain(as_stored(skeleton, trained, stored.rules if is_published else None), carried)
    write_shards(folder, "model", tensors, job.ranks, writes)
    on_disk(job.ranks, verify)
    on_disk(job.ranks, lambda: description.write(folder, job, job.export_dtype, config))


def round_at_random(tensor: torch.Tensor, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """Stochastic rounding: up or down, to the nearer value more often, so that the mean is kept."""
    result = tensor.to(dtype, memory_format=torch.contiguous_format)
    chances = torch.rand(min(tensor.numel(), ROUNDED_AT_ONCE), generator=generator).to(tensor.device)
    exact_parts = tensor.reshape(-1).split(ROUNDED_AT_ONCE)
    nearest_parts = result.reshape(-1).split(ROUNDED_AT_ONCE)
    for exact, nearest in zip(exact_parts, nearest_parts, strict=True):
        error = exact - nearest
        other = torch.nextafter(nearest, (error.sign() * torch.inf).to(dtype))
        goes_further = chances[: len(exact)] < error / (other.float() - nearest)
        nearest.copy_(torch.where(goes_further & other.isfinite(), other, nearest))
    return result


def read_model(folder: Path, skeleton: PreTrainedModel) -> Source:
    return starting_weights(skeleton, _model_files(folder), seed=0)


def _model_files(folder: Path) -> TensorFiles:
    return TensorFiles(sorted(folder.glob("model*.safetensors")))


def _is_computed(key: str, shape: Sequence[int]) -> bool:
    """Whether this is a causal mask or a rotary table, which older releases of transformers stored."""
    return key.endswith(("inv_freq", "masked_bias", "position_ids")) or (len(shape) == 4 and shape[0] == 1)


def first_gap(skeleton: PreTrainedModel, shapes: Shapes) -> str | None:
    """Why transformers could not fill this model from tensors of these names and shapes."""
    for name, parameter in skeleton.named_parameters():
        found = shapes.get(skeleton.all_tied_weights_keys.get(name, name))
        if found is None:
            return f"the config asks for {name}, which the model lacks"
        if tuple(found) != parameter.shape:
            return f"{name} has the shape {tuple(found)}, and the config asks for {tuple(parameter.shape)}"
    return None


def write_adapter(
    folder: Path, job: Job, model: PreTrainedModel, whole: Source, config: PreTrainedConfig
) -> None:
    """Write the run's adapter, tokenizer and chat template as a folder that peft and generate.py open.

    Every rank calls this, since `whole` may be a collective.
    """
    if job.rules.splits_model:  # no rank holds the whole adapter
        return
    (settings,) = model.peft_config.values()
    in_full = tuple(f".{name}." for name in settings.modules_to_save or ())
    stored = getattr(model, "stored_with_adapter", ())
    tensors = {
        name: whole(name).to("cpu", copy=True).contiguous()
        for name, tensor in model.state_dict(keep_vars=True).items()
        if merging.is_of_adapter(name)
        or tensor.requires_grad
        or name in stored
        or any(part in f".{name}" for part in in_full)  # the buffers of the modules that train in full
    }

    def save() -> None:
        base = job.opts.model_name_or_path
        commit = hub.commit_of(base, job.opts.model_revision)
        if not (commit or job.require_weight_files().are_in_place):
            base = None  # that path may now hold another model, which the adapter must not be put on
        adapters.save_adapter(folder, model, tensors, base, commit)
        description.write(folder, job, job.export_dtype, config)
        (folder / "config.json").unlink()  # with this file, the folder would pass for a whole model

    on_disk(job.ranks, save)

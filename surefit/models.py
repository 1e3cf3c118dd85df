"""Build the torch model for a job, whole or a part at a time."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.utils import enable_progress_bars
from safetensors import SafetensorError
from torch.distributed.tensor import DTensor
from torch.fx.experimental import _config as shape_config
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import guard_torch_init_functions
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils.logging import disable_progress_bar

from surefit import fast_path, speedups
from surefit.architectures import adapters, compat, hub, lora, pretrained, quantized, routers, vocabulary
from surefit.architectures.families import family_of
from surefit.architectures.parts import (
    auto_class,
    build,
    decoder_of,
    has_own_code,
    is_seq2seq,
    tower_weights,
    unwrapped,
)
from surefit.architectures.weights import Source, empty_model, give_storage, orbax_weights, starting_weights
from surefit.base import console, libraries
from surefit.base.errors import UserError, first_line
from surefit.job import Job
from surefit.kernels import attention, cuda, padded, recomputing, rounding, shards

# The most compiled graphs of one block. Training, evaluation and sampling each need their own, for each
# kind of layer.
MOST_GRAPHS = 32

if console.IN_NOTEBOOK:  # a saved notebook would keep each redrawing of the bar for loading weights
    disable_progress_bar()
    enable_progress_bars()  # keep the bars of downloads, which may take minutes


def best_device() -> torch.device:
    if torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
        cuda.expand_segments(device)
        return device
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def autocast(job: Job, device: torch.device) -> AbstractContextManager:
    dtype = torch.float16 if job.opts.fp16 else torch.bfloat16
    enabled = job.opts.fp16 or job.opts.bf16
    # Cached 16-bit weights would outlive a checkpointed block. Only the plain path uses a weight twice.
    is_on_plain_path = bool(job.verdict.reason)
    return torch.autocast(device.type, dtype, enabled, is_on_plain_path)


def rounded_weights(model: PreTrainedModel, job: Job) -> AbstractContextManager:
    """Wrap a step's micro-batches in this, to share one 16-bit copy of each matrix if memory allows."""
    if not job.sizing.keeps_rounded:
        return nullcontext()
    return rounding.rounded_weights(model, getattr(torch, job.opts.arithmetic))


def weight_dtype(job: Job) -> torch.dtype:
    opts = job.opts
    if opts.low_memory:
        return torch.bfloat16
    return getattr(torch, job.frozen_dtype) if opts.lora_rank else torch.float32


def is_read_by_tensor(job: Job) -> bool:
    """Whether the starting weights can be read one at a time. If not, transformers builds the model."""
    if not job.opts.model_name_or_path:
        return family_of(job.config) is not None
    return not (has_own_code(job.skeleton) or job.quantization or is_seq2seq(job.config))


def initial_weights(job: Job) -> Source:
    opts = job.opts
    if quantized.bits_of(job.quantization):
        return quantized.dequantized(_load_quantized(job, torch.float32, torch.device("cpu")))
    if not is_read_by_tensor(job):
        return load_with_transformers(job, torch.float32).state_dict().__getitem__
    if not (job.new_tokens and opts.model_name_or_path):
        return starting_weights(job.skeleton, job.require_weight_files(), opts.seed)
    stored = starting_weights(job.stored_skeleton, job.require_weight_files(), opts.seed)
    return vocabulary.resized(stored, job.skeleton, job.new_tokens)


def load_whole(job: Job, device: torch.device) -> PreTrainedModel:
    if job.opts.load_in_4bit:
        return load_in_four_bits(job, weight_dtype(job), device)
    can_be_filled = (family_of(job.config) and is_read_by_tensor(job)) or quantized.bits_of(job.quantization)
    if not can_be_filled:
        return _unmapped(load_with_transformers(job, weight_dtype(job), device_map={"": device}).to(device))
    model = job.empty_model().to(weight_dtype(job))
    materialize(model, device, initial_weights(job))
    torch.manual_seed(job.opts.seed)  # for weights that the script adds
    return model


def load_in_four_bits(job: Job, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    """transformers reads and quantizes a matrix at a time. `dtype` is that of all other weights."""
    compute_dtype = getattr(torch, job.opts.arithmetic)
    settings = None
    if not job.quantization:
        skipped = quantized.other_layers(job.skeleton, quantized.four_bit_layers(job.adapted))
        settings = quantized.nf4(compute_dtype, job.opts.use_bnb_nested_quant, skipped)
    model = _load_quantized(job, dtype, device, settings)
    quantized.prepare_for_training(model, compute_dtype)
    return _unmapped(model)


def _unmapped(model: PreTrainedModel) -> PreTrainedModel:
    """Copy the CPU weights, which transformers memory-maps: overwriting their file would change them."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_cpu:
            tensor.data = tensor.data.clone()
    return model


def _load_quantized(
    job: Job, dtype: torch.dtype, device: torch.device, settings: Any = None
) -> PreTrainedModel:
    """Load through bitsandbytes, quantizing with `settings` or keeping the checkpoint's quantization."""
    config = job.training_config()
    if job.quantization:
        config.quantization_config = job.quantization
    return _load_pretrained(job, config, dtype, quantization_config=settings, device_map={"": device})


def load_model(job: Job, device: torch.device) -> PreTrainedModel:
    """The whole model on one device, ready to train."""
    model = load_whole(job, device)
    if job.opts.lora_rank:
        lora.add_adapter(model, job.opts)
    return configure(model, job, device)


def build_settings(
    config: PreTrainedConfig, dtype: torch.dtype | str, trust_remote_code: bool
) -> dict[str, Any]:
    """The arguments that transformers gets for any model, to train or to generate."""
    settings = {"dtype": dtype, "trust_remote_code": trust_remote_code}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        return settings | {"attn_implementation": "eager"}  # the fused kernels leave the cap out
    if config.model_type == "umt5":  # with the fused kernel, transformers 5.17 lets its decoder see ahead
        return settings | {"attn_implementation": "eager"}
    return settings


def load_with_transformers(job: Job, dtype: torch.dtype, **placement: Any) -> PreTrainedModel:
    """Load the whole model through transformers, which works for any architecture."""
    name = job.opts.model_name_or_path
    config = job.training_config()
    if not name:
        torch.manual_seed(job.opts.seed)
        settings = build_settings(config, dtype, job.opts.trust_remote_code)
        return build(config, **settings)
    if job.quantization:
        config.quantization_config = quantized.dequantizing(name, job.quantization)
    model = _load_pretrained(job, config, dtype, **placement)
    return model.to(dtype) if job.quantization else model


def _load_pretrained(
    job: Job, config: PreTrainedConfig, dtype: torch.dtype, **settings: Any
) -> PreTrainedModel:
    opts = job.opts
    job.require_weight_files()
    torch.manual_seed(opts.seed)
    settings |= build_settings(config, dtype, opts.trust_remote_code) | {"config": config}
    strict = "missing-weights" not in opts.ignore_check
    if job.new_tokens:
        config.get_text_config().vocab_size = job.stored_rows
    model = _from_pretrained(opts.model_name_or_path or "", opts.model_revision, strict, **settings)
    require_unchanged_base(job)  # transformers has read the files by their paths
    if job.new_tokens:
        vocabulary.resize(model, job.new_tokens, job.sizes.vocab_size)
    # Loading makes fixed tables trainable, such as Marian's sinusoidal position embeddings.
    fixed = {name for name, parameter in job.skeleton.named_parameters() if not parameter.requires_grad}
    for name, parameter in model.named_parameters():
        if name in fixed:
            parameter.requires_grad_(False)
    return model


def require_unchanged_base(job: Job) -> None:
    if not job.require_weight_files().are_in_place:
        message = f"the weights of {job.opts.model_name_or_path} have changed since this run started"
        raise UserError(message, "run the command again, and leave that folder as it is", "missing-weights")


def dtype_for_generation(config: PreTrainedConfig, flag: str | None) -> str:
    """Without --torch_dtype, a GPU runs a model in the type that it is stored in, and a CPU in float32."""
    if flag and flag != "auto":
        return flag
    if not flag and not (torch.cuda.is_available() or torch.backends.mps.is_available()):
        return "float32"
    return pretrained.stored_dtype(config)


def has_bfloat16() -> bool:
    """Whether bfloat16 is native. A card before Ampere, such as a T4, only emulates it.

    float16 is no substitute there, since some models that are stored in bfloat16 overflow in it.
    """
    return not torch.cuda.is_available() or torch.cuda.get_device_capability() >= (8, 0)


def load_for_generation(
    name: str,
    dtype: str | None,
    trust_remote_code: bool,
    revision: str | None = None,
    base_model: str | None = None,
    load_in_4bit: bool = False,
    device: torch.device | None = None,
) -> PreTrainedModel:
    """A model, or an adapter on its base."""
    adapter = adapters.settings_of(name, revision)
    if base_model and not adapter:
        raise adapters.no_adapter(name)
    base, base_revision = adapters.base_of(name, adapter, base_model) if adapter else (name, revision)
    device = device or best_device()
    config = pretrained.load_config(base, trust_remote_code, base_revision)
    dtype = dtype or ("float32" if device.type == "cpu" else "auto")
    cuda.set_arithmetic(device)
    settings = build_settings(config, dtype, trust_remote_code)
    settings |= {"device_map": {"": device}, "config": config}
    if load_in_4bit and not getattr(config, "quantization_config", None):
        libraries.require("--load_in_4bit", "bitsandbytes")
        compute_dtype = (config.dtype or torch.float32) if dtype == "auto" else getattr(torch, dtype)
        skeleton = empty_model(config, trust_remote_code)
        skipped = quantized.other_layers(skeleton, quantized.four_bit_layers(skeleton))
        settings["quantization_config"] = quantized.nf4(compute_dtype, skipped=skipped)
    model = _from_pretrained(base, base_revision, True, **settings).eval()
    return adapters.attach(model, name, revision) if adapter else model


def prepare_for_sampling(model: PreTrainedModel) -> PreTrainedModel:
    """Put a model from `load_for_generation` on the fast path, where the sampler gains from that."""
    core = unwrapped(model)
    adapter = getattr(model, "active_peft_config", None)
    # Other adapters need peft's own `forward`, which the fast path does not call.
    if adapter and (adapter.peft_type != "LORA" or getattr(adapter, "alora_invocation_tokens", None)):
        return model
    config = copy.deepcopy(core.config)
    quantized.take_settings(config)
    verdict = fast_path.judge(empty_model(config, has_own_code(core)))
    if verdict.can_share:
        kernel = attention.choose_kernel(core, core.device, core.dtype, attention.TRIAL_LENGTHS)
        fast_path.prepare(core, verdict, kernel)
        speedups.fuse_norms(core)
        speedups.use_onednn(core)
    return model


def _from_pretrained(name: str, revision: str | None, strict: bool, **settings: Any) -> PreTrainedModel:
    libraries.require(f"loading {name} straight onto its device", "accelerate")
    settings |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    # Kernels from the Hub would be swapped in at every train() and eval(), after all checks have run.
    settings["use_kernels"] = False
    folder = hub.folder(name, revision)
    if (folder / "arrays").is_dir():  # a checkpoint of train_tpu.py, which lacks a multimodal model's towers
        kind = type(empty_model(settings["config"]))
        return kind.from_pretrained(None, state_dict=orbax_weights(folder / "arrays"), **settings)[0]
    hub.weight_files(name, revision)
    try:
        with _without_adapter(name, folder) as whole_model:
            model, report = auto_class(settings["config"]).from_pretrained(whole_model, **settings)
    except ImportError as error:
        if not getattr(settings["config"], "quantization_config", None):
            raise UserError(f"{name} needs another library: {first_line(error)}", "install it") from None
        raise quantized.refusal(name, f"reading it needs another library: {first_line(error)}") from None
    except (OSError, ValueError, SafetensorError):
        fix = "name a finished output folder, or download the model again"
        with pretrained.loading("weights", name, fix):  # which turns the error into a message
            raise
    missing = sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])])
    if missing and strict:
        raise missing_weights(name, missing)
    return model


@contextmanager
def _without_adapter(name: str, folder: Path) -> Iterator[Path]:
    """A view of the folder that hides any adapter beside the whole weights.

    transformers would apply that adapter, although it may be merged into the weights already.
    """
    if not (folder / adapters.CONFIG).exists():
        yield folder
        return
    console.say(f"{name} holds a whole model and an adapter: using the model, and not the adapter")
    with tempfile.TemporaryDirectory() as links:
        for path in folder.absolute().iterdir():
            if path.name != adapters.CONFIG:
                Path(links, path.name).symlink_to(path)
        yield Path(links)


def missing_weights(name: str, missing: list[str]) -> UserError:
    return UserError(
        f"{len(missing)} weights are absent from {name} or have another shape there, and would start random: "
        + ", ".join(missing[:3]),
        "use the config that came with the weights, or export them again with save_pretrained",
        "missing-weights",
    )


@torch.no_grad()
def materialize(
    model: PreTrainedModel,
    device: torch.device,
    source: Source,
    fill: Callable = shards.fill,
    offloads: bool = False,
) -> None:
    """Give storage and values to the parameters that an empty model still has, whole or sharded.

    Tied parameters stay tied. With `offloads`, the shards stay on the host.
    """
    for name, parameter in list(model.named_parameters()):
        is_sharded = isinstance(parameter, DTensor)
        if parameter.is_meta:
            give_storage(parameter, torch.device("cpu") if is_sharded and offloads else device)
            fill(parameter, source(name))
        elif not is_sharded:  # it came with the adapter that the run starts from
            parameter.data = parameter.data.to(device)
    fill_buffers(model, device, source, only_empty=True)  # the script may have added its own


def fill_buffers(
    model: PreTrainedModel, device: torch.device, source: Source, only_empty: bool = False
) -> None:
    """Read the buffers that are stored with the weights, such as a router's bias. Compute the others."""
    stored = model.state_dict().keys()
    for name, buffer in list(model.named_buffers()):
        if name in stored and (buffer.is_meta or not only_empty):
            owner, _, attribute = name.rpartition(".")
            dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
            setattr(model.get_submodule(owner), attribute, source(name).to(device, dtype, copy=True))
    rebuild_rotary(model, device)


@torch.no_grad()
def rebuild_rotary(model: PreTrainedModel, device: torch.device) -> None:
    """Compute the rotary tables, and any other buffer that is not stored, as from_pretrained does.

    Floating-point buffers are computed in float32.
    """
    stored = model.state_dict(keep_vars=True).values()

    def visit(module: torch.nn.Module, owner: PreTrainedModel) -> None:
        owner = module if isinstance(module, PreTrainedModel) else owner
        own = dict(module.named_buffers(recurse=False))
        computed = own.keys() & module._non_persistent_buffers_set
        for name in computed:
            buffer = torch.zeros_like(own[name], device=device) if own[name].is_meta else own[name].to(device)
            setattr(module, name, buffer.float() if buffer.is_floating_point() else buffer)
        if computed:  # from_pretrained calls the same private method, and there is no public one
            owner._init_weights(module)
        for child in module.children():
            visit(child, owner)

    for tensor in stored:
        tensor._is_hf_initialized = True  # so that transformers does not initialise the stored tensors
    with guard_torch_init_functions():
        visit(model, model)
    for tensor in stored:
        tensor._is_hf_initialized = False  # a script may want to initialise a layer anew
    compat.rebuild_position_tables(model, device)


def choose_path(model: PreTrainedModel, job: Job, device: torch.device) -> str:
    """Set the model up for the fast path where that is right for it, and say which path it takes."""
    opts = job.opts
    if fast_path.architecture_key(model.config) == fast_path.architecture_key(job.skeleton.config):
        verdict = job.verdict
    else:  # the script has changed the model's config
        verdict = fast_path.judge(empty_model(model.config, opts.trust_remote_code))
    if is_seq2seq(model.config):
        padded.lay_out_position_bias(model)
        return "padded rows of like length, with logits for the targets alone"
    if verdict.reason:
        return f"plain path, one document at a time through the model's own loss, because {verdict.reason}"
    first_batch = job.train.batch(job.sequences(1)[: opts.per_device_train_batch_size])
    dtype = getattr(torch, opts.arithmetic)
    kernel = attention.choose_kernel(model, device, dtype, first_batch.lengths, opts.torch_compile)
    fast_path.prepare(model, verdict, kernel)
    if opts.activation_offloading and not opts.torch_compile:
        speedups.recompute_gates(model)  # first, since `chunk_mlps` wraps the forward that this sets
        recomputing.chunk_mlps(decoder_of(model))
    return f"fast path: no padding, {attention.DESCRIPTIONS[kernel]}, chunked loss on the targets"


def configure(model: PreTrainedModel, job: Job, device: torch.device) -> PreTrainedModel:
    """Apply the memory and speed flags to a model that has its weights."""
    opts = job.opts
    given = model  # perhaps inside peft's wrapper
    model = unwrapped(model)
    cuda.set_arithmetic(device, opts.tf32)
    path = choose_path(model, job, device)
    if job.ranks.first:
        precision = f"{opts.arithmetic} with TF32" if opts.tf32 else opts.arithmetic
        console.say(f"{job.config.model_type} on {device.type} in {precision}, {path}")
        if opts.lora_rank and lora.has_adapter(model):
            console.say(lora.describe(model, job.parameters))
        if opts.load_in_4bit:
            layers = quantized.four_bit_layers(job.adapted, job.quantization).values()
            share = sum(layer.weight.numel() for layer in set(layers)) / job.parameters
            console.say(f"{share:.0%} of the model's weights are held in 4 bits")
        if job.task_rules.learns_by_cross_entropy and (router_loss := routers.describe(model)):
            console.say(router_loss)
        frozen = sum(job.skeleton.get_parameter(name).numel() for name in tower_weights(job.skeleton))
        if frozen:
            trained = job.parameters - frozen
            console.say(f"the language model has {trained:,} parameters; the other {frozen:,} stay frozen")
    if opts.gradient_checkpointing:
        compat.enable_checkpointing(model)
    if opts.activation_offloading:
        recomputing.offload_inputs(decoder_of(model), device)
    if opts.torch_compile:
        compile_blocks(model)
    torch.manual_seed(opts.seed)  # so that weights which the script adds are the same on every rank and rerun
    return given.train()


def compile_blocks(model: PreTrainedModel) -> None:
    """Block by block, since the blocks share one graph; with dynamic shapes, since lengths vary."""
    # With duck shapes, a sequence length that happens to equal a layer's width would be tied to it.
    shape_config.use_duck_shape = False
    torch._dynamo.config.recompile_limit = MOST_GRAPHS
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    for block in blocks or [model]:
        block.compile(dynamic=True)


def turn_dropout_off(model: PreTrainedModel) -> None:
    """Zero every Dropout module, an adapter's too. Rates kept as plain numbers follow --dropout."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0

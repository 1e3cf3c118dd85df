"""The checks and estimates of the JAX decoder. A feature of a config that it lacks is refused by name."""

from collections.abc import Iterator
from pathlib import Path

from transformers import PreTrainedConfig

from surefit.architectures.families import attention_dropout, is_native
from surefit.base import machine
from surefit.base.errors import Finding
from surefit.job import Job
from surefit.options import Options
from surefit.planning import activations, planner, rules
from surefit.planning.activations import Activations
from surefit.planning.planner import Estimate, Share
from surefit.remedies import Flags
from surefit.tensor_parallel.rules import check_size

ACTIVATIONS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "swish")
LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text")
DECODERS = ("gpt2", "gptj", "gpt_neox", *LIKE_LLAMA)
ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # those that do not depend on a document's length


def activation_of(config: PreTrainedConfig) -> str:
    if config.model_type == "gemma3_text" and getattr(config, "hidden_activation", None):
        return config.hidden_activation
    return getattr(config, "hidden_act", None) or config.activation_function


def family_name(config: PreTrainedConfig) -> str:
    """The entry of FAMILIES that names the parts of this model."""
    return "llama" if config.model_type in LIKE_LLAMA else config.model_type


def unsupported(config: PreTrainedConfig) -> Iterator[str]:
    if activation_of(config) not in ACTIVATIONS:
        yield f"the activation {activation_of(config)}"
    rope = getattr(config, "rope_parameters", None) or {}
    for own in rope.values() if config.model_type == "gemma3_text" else [rope]:
        kind = own.get("rope_type", "default")
        if kind not in ROPE_TYPES:
            yield f"rope_type {kind} (rope_scaling)"
    for name, usual in (("scale_attn_weights", True), ("scale_attn_by_inverse_layer_idx", False)):
        if getattr(config, name, usual) != usual:
            yield f"{name}={not usual}"
    for name in ("attn_logit_softcapping", "use_bidirectional_attention", "add_cross_attention"):
        if getattr(config, name, None):
            yield name


class Rules(rules.Rules):
    splits_model = reserves_gradients = pads_rows = True

    def __init__(self, opts: Options, devices: int) -> None:
        self.opts = opts
        self.model_parallel = opts.tensor_parallel_size or 1

    def check(self, job: Job) -> Iterator[Finding]:
        if job.sizes.model_type not in DECODERS or not is_native(job.config):
            yield rules.refusal(job, f"the JAX decoder implements {', '.join(DECODERS)}")
            return
        yield from check_size(job)
        for feature in unsupported(job.sizes):
            message = f"the JAX decoder does not implement {feature}"
            yield Finding("parallel-layout", "error", message, "use one of the torch scripts")

    def check_machine(self, job: Job) -> Iterator[Finding]:
        from surefit.tpu.devices import fell_back_to_cpu

        for held in machine.tpu_holders():
            yield Finding("device", "warning", held, machine.ONE_PROCESS_PER_TPU)
        if not job.gpu_memory and fell_back_to_cpu():
            yield Finding("device", "error", "JAX found no TPU and fell back to the CPU", machine.NO_TPU)

    def rehearsal(self, job: Job, ranks: int, scratch: Path) -> tuple[Flags, dict[str, str]]:
        size = 2 if self.model_parallel % 2 == 0 else 1
        return {"tensor_parallel_size": size}, {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(size)}

    def device_memory(self) -> int | None:
        from surefit.tpu.devices import device_memory

        return device_memory()

    def state(self, job: Job, share: Share, accelerator: bool) -> tuple[Estimate, float]:
        """Everything is sharded along the data axis too. Gradients exist twice: new, and as a running sum."""
        own = share.trained / job.data_parallel
        gathered = activations.sizes_of(job).arithmetic * share.largest
        return Estimate(4 * own + gathered, 8 * own, planner.moment_bytes(job) * own), 0

    def activations(self, job: Job, share: Share, tokens: int, accelerator: bool) -> Activations:
        """The activations of the same model in torch, with JAX's attention and loss."""
        traced = super().activations(job, share, tokens, accelerator=True)
        # XLA attention, the costlier kernel, keeps its float32 scores and its attention weights.
        scores = tokens * job.block_size * job.sizes.num_attention_heads / share.split
        weight_bytes = activations.sizes_of(job).arithmetic
        bytes_per_score = 4 + weight_bytes
        if attention_dropout(job.training_config()):
            bytes_per_score += 1 + weight_bytes  # the mask, and the weights after dropout
        kept = scores * bytes_per_score
        # The loss holds a chunk of each row: its logits, its probabilities and their gradient.
        chunk = job.opts.per_device_train_batch_size * min(128, job.block_size)
        return traced._replace(
            kept=traced.kept + kept,
            peak=traced.peak + kept + 2 * 4 * scores,
            peak_outside=traced.kept_outside + 3 * 4 * chunk * job.sizes.vocab_size / share.split,
        )

    @staticmethod
    def spreads(job: Job, gpus: int, method: Flags, offloads: bool) -> Iterator[tuple[int, int, Flags]]:
        yield from ()  # plans are for GPUs

"""How a script spreads its work over devices. A script declares its layout, whatever the file's name.

This module does not import torch, so that --help answers at once. A layout's other code is in its `module`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    script: str  # our script for this layout, which advice can name
    module: str  # the module whose `Rules` has the layout's checks and its estimates of memory and time
    supported_flags: tuple[str, ...]  # the flags that it supports, among those that not every layout does
    libraries: tuple[str, ...] = ()  # the libraries that it needs, besides torch and transformers
    runs_alone: bool = False  # whether one device needs no launcher

    @property
    def starts_ranks(self) -> bool:
        return "nproc_per_node" in self.supported_flags

    @property
    def on_jax(self) -> bool:
        return "jax" in self.libraries


_TORCH = ("fp16", "tf32", "torch_compile")
_LORA = ("lora_rank", "use_peft", "load_in_4bit")
ONE_DEVICE = Layout(
    "train_single.py",
    "surefit.planning.rules",
    (*_TORCH, *_LORA, "micro_batch_tokens", "adamw_8bit", "low_memory", "activation_offloading", "metric"),
)
FSDP = Layout(
    "train_fsdp.py",
    "surefit.fsdp.rules",
    (
        *_TORCH,
        *_LORA,
        "micro_batch_tokens",
        "adamw_8bit",
        "metric",
        "nproc_per_node",
        "fsdp",
        "dp_shard_size",
    ),
    runs_alone=True,
)
TENSOR_PARALLEL = Layout(
    "train_tp.py",
    "surefit.tensor_parallel.rules",
    (*_TORCH, "micro_batch_tokens", "nproc_per_node", "tensor_parallel_size"),
)
# A pipeline's schedule is built for one number of micro-batches, so it takes no --micro_batch_tokens.
PIPELINE_PARALLEL = Layout("train_pp.py", "surefit.pipeline.rules", (*_TORCH, "adamw_8bit", "nproc_per_node"))
ZERO = Layout(
    "train_deepspeed.py",
    "surefit.zero.rules",
    (*_TORCH, *_LORA, "micro_batch_tokens", "adamw_8bit", "nproc_per_node", "deepspeed"),
    ("deepspeed",),
)
JAX_MESH = Layout(
    "train_tpu.py", "surefit.tpu.rules", ("tensor_parallel_size",), ("jax", "flax", "optax", "orbax")
)
ALL = (ONE_DEVICE, FSDP, TENSOR_PARALLEL, PIPELINE_PARALLEL, ZERO, JAX_MESH)  # for plans and the self-test

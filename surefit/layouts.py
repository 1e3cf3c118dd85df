"""What a script declares itself to be. The package goes by this, and never by a file's name."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Layout:
    script: str  # ours of this layout, for messages
    framework: Literal["torch", "deepspeed", "jax"]
    splits: Literal["nothing", "tensors", "layers", "batch"]
    honours: tuple[str, ...]  # of the flags that not every script takes

    @property
    def starts_ranks(self) -> bool:
        return "nproc_per_node" in self.honours

    @property
    def on_jax(self) -> bool:
        return self.framework == "jax"

    @property
    def on_deepspeed(self) -> bool:
        return self.framework == "deepspeed"

    @property
    def splits_model(self) -> bool:
        return self.splits in ("tensors", "layers")


_TORCH = ("fp16", "tf32", "torch_compile")
_LORA = ("lora_rank", "use_peft", "load_in_4bit")
_ANY_SPLIT = (*_TORCH, "micro_batch_tokens")  # a pipeline's schedule is built for one number of micro-batches
ONE_DEVICE = Layout(
    "train_single.py", "torch", "nothing", (*_ANY_SPLIT, *_LORA, "low_memory", "activation_offloading")
)
TENSOR_PARALLEL = Layout(
    "train_tp.py", "torch", "tensors", (*_ANY_SPLIT, "nproc_per_node", "tensor_parallel_size")
)
PIPELINE_PARALLEL = Layout("train_pp.py", "torch", "layers", (*_TORCH, "nproc_per_node"))
ZERO = Layout(
    "train_deepspeed.py", "deepspeed", "batch", (*_ANY_SPLIT, "nproc_per_node", "deepspeed", *_LORA)
)
JAX_MESH = Layout("train_tpu.py", "jax", "tensors", ("tensor_parallel_size",))
ALL = (ONE_DEVICE, TENSOR_PARALLEL, PIPELINE_PARALLEL, ZERO, JAX_MESH)


def of(script: str | Layout) -> Layout:
    """Scripts of release 0.1 declare themselves by name."""
    if isinstance(script, Layout):
        return script
    return next((layout for layout in ALL if layout.script == script), Layout(script, "torch", "nothing", ()))

"""What torch.cuda, torch.distributed and DeepSpeed say of the simulated cards."""

import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Idle:
    """A stream or an event. All work is done at once, so every query finds it finished."""

    def __init__(self, *_, **__):
        pass

    def record_event(self, *_):
        return Idle()

    def __getattr__(self, name):
        return lambda *_, **__: True


class Graph(TorchDispatchMode):
    """As a CUDA graph does, it replays the recorded operations on the same memory, and runs no Python."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), settings=None):
        result = operator(*arguments, **(settings or {}))
        if is_a_wait(operator, arguments, settings or {}, result):
            raise RuntimeError("operation not permitted when stream is capturing")
        if not operator.is_view:
            self.calls.append((operator, arguments, settings or {}, result))
        return result

    def replay(self):
        Graph.replays += 1
        with torch.autocast("cuda", enabled=False):  # its casts are among the calls
            for operator, arguments, settings, result in self.calls:
                pairs = zip(tree_leaves(result), tree_leaves(operator(*arguments, **settings)), strict=True)
                for recorded, new in pairs:
                    if torch.is_tensor(new) and new is not recorded:
                        recorded.copy_(new)


def is_a_wait(operator, arguments, settings, result):
    """Whether the host would wait for a real card: for a value, a shape, or a blocking copy either way."""
    name, tensors = (
        operator.__name__.partition(".")[0],
        filter(torch.is_tensor, tree_leaves((arguments, result))),
    )
    devices = {tensor.device.type for tensor in tensors}
    if name in ("_to_copy", "copy_"):
        return len(devices) > 1 and not (settings.get("non_blocking") or arguments[2:] == (True,))
    if name == "index":
        return any(each is not None and each.is_cuda and each.dtype == torch.bool for each in arguments[1])
    return "cuda" in devices and name in ("_local_scalar_dense", "nonzero", "masked_select", "equal")


def constant(value=None):
    return lambda *_, **__: value


def install(library, card, count):
    _describe(card, count)
    _switch_cards(library)
    _run_at_once()
    _resize_storage()
    _use_gloo()
    _compile_without_triton()
    os.environ["DS_ACCELERATOR"] = "cuda"
    if "deepspeed" in sys.modules:  # in a fork, it has already chosen the CPU
        from deepspeed.accelerator import cuda_accelerator, set_accelerator

        set_accelerator(cuda_accelerator.CUDA_Accelerator())


def _describe(card, count):
    size, (major, minor) = int(card.gib * 2**30), card.capability
    properties = SimpleNamespace(name=card.name, major=major, minor=minor, total_memory=size, uuid="0")
    properties.is_integrated, properties.multi_processor_count = False, 108
    properties.memory_clock_rate, properties.memory_bus_width = 1_500_000, 5120  # kHz and bits
    answers = {
        "is_available": True,
        "is_initialized": True,
        "device_count": count,
        "get_device_properties": properties,
        "get_device_capability": card.capability,
        "get_device_name": card.name,
        "get_arch_list": ["sm_75", "sm_80"],
        "is_bf16_supported": True,  # torch counts emulation, so a T4 says so too
        "is_current_stream_capturing": False,
        "mem_get_info": (size, size),
        "memory_stats": {},
    }
    answers |= {f"{peak}memory_{kind}": 0 for peak in ("", "max_") for kind in ("allocated", "reserved")}
    answers |= dict.fromkeys(["_lazy_init", "empty_cache", "reset_peak_memory_stats"])
    answers |= dict.fromkeys(["manual_seed", "manual_seed_all"])  # the cards share the CPU's generator
    for name, answer in answers.items():
        setattr(torch.cuda, name, constant(answer))
    torch.cuda._initialized = True
    torch.cuda.get_rng_state = lambda *_, **__: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, *_, **__: torch.set_rng_state(state)


def _switch_cards(library):
    def exchange(index):
        previous = library.get_card()
        if index >= 0:
            library.set_card(index)
        return previous

    def typed(dtype):
        def make(values):
            build = torch.tensor if isinstance(values, list) else torch.empty
            return build(values, dtype=dtype, device="cuda")

        return make

    torch.cuda.current_device = lambda: library.get_card()
    torch.cuda.set_device = lambda device: exchange(torch.cuda._get_device_index(device))
    torch.cuda._exchange_device = exchange
    torch.cuda._maybe_exchange_device = lambda index: exchange(index)  # the compiler tells them apart
    for name, dtype in {"Float": torch.float32, "Byte": torch.uint8, "Long": torch.int64}.items():
        setattr(torch.cuda, f"{name}Tensor", typed(dtype))


def _run_at_once():
    for name in ("Stream", "Event", "current_stream", "default_stream"):
        setattr(torch.cuda, name, Idle)
    torch.cuda.stream = lambda _: nullcontext()
    torch.cuda.synchronize, torch.Tensor.record_stream = constant(), constant()
    torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop = constant(), constant()
    torch.autograd.set_multithreading_enabled(False)
    torch.cuda.get_sync_debug_mode, torch.cuda.set_sync_debug_mode = constant(0), constant()
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, lambda graph, **_: graph


def _resize_storage():
    """FSDP empties a storage and fills it again. The CPU build has no code for that on a card."""
    original = torch.UntypedStorage.resize_

    def resize(storage, size):
        if storage.device.type != "cuda":
            return original(storage, size)
        storage._swap_data_ptr_(torch.empty(size, dtype=torch.uint8, device=storage.device).untyped_storage())
        return storage

    torch.UntypedStorage.resize_ = resize


def _use_gloo():
    start = dist.init_process_group
    dist.init_process_group = lambda backend=None, **settings: start("gloo", **settings)
    dist.get_backend = constant("nccl")  # for gloo, DeepSpeed would copy through the host, and wrongly so


def _compile_without_triton():
    """The graphs are traced, forward and backward, and then run as they are."""
    original = torch.compile
    torch.compile = lambda model=None, **settings: original(model, **settings | {"backend": "aot_eager"})

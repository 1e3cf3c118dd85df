"""Start JAX, on one host or several, and ask which devices it runs on."""

import json
import os
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from surefit.base import machine
from surefit.base.errors import UserError, first_line
from surefit.base.machine import has_tpu, wants_tpu
from surefit.base.ranks import Ranks
from surefit.data.cache import cache_root
from surefit.options import Options


def fell_back_to_cpu() -> bool:
    return wants_tpu() and jax.default_backend() == "cpu"


def _refuse_held_tpu() -> None:
    """JAX would hang or abort on a TPU that another process holds."""
    if not wants_tpu():
        return
    if holders := machine.tpu_holders():
        raise UserError(holders[0], machine.ONE_PROCESS_PER_TPU, "device")


def device_count() -> int:
    _refuse_held_tpu()
    try:
        return jax.device_count()
    except RuntimeError as error:
        raise UserError(f"JAX cannot start: {first_line(error)}", machine.NO_TPU, "device") from None


def device_memory() -> int | None:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def join(opts: Options) -> Ranks:
    if not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        jax.config.update("jax_compilation_cache_dir", str(cache_root(opts) / "jax"))
    if not opts.bf16:  # by default, a TPU multiplies float32 in bfloat16
        jax.config.update("jax_default_matmul_precision", "highest")
    jax.config.update("jax_enable_preemption_service", False)  # that service would take SIGTERM from us
    _refuse_held_tpu()
    if "JAX_NUM_PROCESSES" in os.environ:  # JAX itself reads JAX_COORDINATOR_ADDRESS, which must be set too
        count = int(os.environ["JAX_NUM_PROCESSES"])
        index = int(os.environ["JAX_PROCESS_ID"])
        jax.distributed.initialize(num_processes=count, process_id=index)
    elif has_tpu():
        _find_peers()
    device_count()  # this starts JAX, and turns a failure into a UserError
    if jax.process_count() == 1:
        return Ranks()
    return Ranks(jax.process_index(), jax.process_count(), _gather)


def _find_peers() -> None:
    """A TPU VM knows its peers. A notebook's TPU has none, and lacks the settings that would say so."""
    try:
        jax.distributed.initialize()
    except (ValueError, RuntimeError, OSError) as error:
        if device_count() > jax.local_device_count():
            raise UserError(
                f"this TPU has several hosts, which did not find each other: {first_line(error)}",
                "run it on all; or set JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID",
                "device",
            ) from None


def _gather(value: Any) -> list[Any]:
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    padded = text.ljust(1 << longest.bit_length())  # few distinct lengths, so few compilations
    return [
        json.loads(row.tobytes())
        for row in multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    ]

"""Starting a run on its device, and joining the processes that a launcher started, through Accelerate."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache

import torch
from accelerate import Accelerator, InitProcessGroupKwargs

from dpclip.utils.errors import UserError, first_line
from dpclip.utils.processes import World

_LONGEST_WAIT = timedelta(hours=2)  # for a process that is alive but busy, as with a download; a death shows sooner


def start_accelerator() -> Accelerator:
    """Choose the device and join the other processes, or refuse a launch that would break the guarantee."""
    if os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower() not in ("no", "bf16"):
        raise UserError(
            "fp16 and fp8 need a loss scaler, whose skipped steps would depend on the private data. "
            "Launch with `accelerate launch --mixed_precision bf16`, or `no`."
        )
    # Only CUDA counts: Apple's GPUs lack float64.
    cpu = not torch.cuda.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
    launched = int(os.environ.get("WORLD_SIZE") or 1)
    if launched <= 1:
        return Accelerator(cpu=cpu)
    if "RANK" in os.environ:
        group = InitProcessGroupKwargs(backend="gloo" if cpu else "nccl", timeout=_LONGEST_WAIT)
        with _joining():
            accelerator = Accelerator(cpu=cpu, kwargs_handlers=[group])
        if accelerator.num_processes >= launched:
            return accelerator
    raise UserError(
        f"WORLD_SIZE is {launched}, but the processes have not joined up, and each would spend the budget. "
        "Start them with `accelerate launch` or torchrun, or unset WORLD_SIZE."
    )


@contextmanager
def _joining() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        chosen = os.environ.get("GLOO_SOCKET_IFNAME")
        interfaces = [name for _, name in socket.if_nameindex()]
        if chosen and not set(chosen.split(",")) <= set(interfaces):
            cause = f"GLOO_SOCKET_IFNAME is {chosen!r}, and this machine has no such network interface."
        else:
            cause = f"{first_line(error)}. See the other processes' logs, and check MASTER_ADDR and MASTER_PORT."
        raise UserError(
            f"The processes cannot join up: {cause} Set GLOO_SOCKET_IFNAME to the interface that reaches the other "
            f"nodes, or to the loopback if there are none. This machine has: {', '.join(interfaces)}."
        ) from error


def world_of(accelerator: Accelerator) -> World:
    """Return this process's place among those of `accelerator`."""
    size = accelerator.num_processes
    return World(accelerator.device, accelerator.process_index, size, _host_group() if size > 1 else None)


@cache
def _host_group() -> object:
    with _joining():
        return torch.distributed.new_group(backend="gloo", timeout=_LONGEST_WAIT)

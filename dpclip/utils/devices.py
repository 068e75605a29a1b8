"""How a device computes: its precision, the size of a pass, and its memory."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate import Accelerator


def uses_bf16(accelerator: Accelerator, precision: str) -> bool:
    """Tell whether --precision means bf16 here. "auto" does on a GPU that has it, or if the launcher asks."""
    if precision != "auto":
        return precision == "bf16"
    native = accelerator.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return native or accelerator.mixed_precision == "bf16"


@contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """Compute float32 in full and repeatably, whatever the caller has set: no TF32, and no autocast but dpclip's own.

    The backward pass of fused attention otherwise adds up in any order, and bf16 would fail the check of rounding.
    """
    cuda, cudnn, onednn = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
    kernels: list[Any] = [cuda.matmul, cudnn.conv, onednn.matmul, onednn.conv]  # type: ignore[attr-defined]
    settings: list[tuple[Any, str, object]] = [(kernel, "fp32_precision", "ieee") for kernel in kernels]
    settings.append((torch.utils.deterministic, "fill_uninitialized_memory", False))  # it only costs time
    with ExitStack() as undo:
        for owner, name, value in settings:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        torch.set_deterministic_debug_mode("error")
        with torch.autocast(device.type, enabled=False):
            yield


def default_micro_batch(device: torch.device) -> int:
    """Return the images in one forward pass, unless --micro-batch-size is given."""
    return 32 if device.type == "cpu" else 128


def default_workers(device: torch.device) -> int:
    """Return how many processes decode images: the spare cores, and none where the model runs on the CPU."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    spare_cores = cores // int(os.environ.get("LOCAL_WORLD_SIZE") or 1) - 1
    return 0 if device.type == "cpu" else max(0, min(32, spare_cores))


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_USUAL_MMAP_MAX = 65_536
_USUAL_MMAP_THRESHOLD = 32 << 20  # where glibc's own tuning ends up, with a trim threshold of twice that


@contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """Keep freed memory while training on the CPU, as PyTorch does on a GPU.

    glibc hands a pass's activations back to the system, and the next pass pays a page fault for every 4 kB. The price
    is a heap with holes in it. Whoever prefers memory to speed sets MALLOC_MMAP_THRESHOLD_. The heap also grows
    with the passes, which GLIBC_TUNABLES=glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0 probably prevents.
    """
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc" or "MALLOC_MMAP_THRESHOLD_" in os.environ:
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, _USUAL_MMAP_THRESHOLD)
    mallopt(_M_TRIM_THRESHOLD, -1)
    mallopt(_M_MMAP_MAX, 0)  # the threshold can go no higher, and activations are often larger
    try:
        yield
    finally:
        mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
        mallopt(_M_TRIM_THRESHOLD, 2 * _USUAL_MMAP_THRESHOLD)

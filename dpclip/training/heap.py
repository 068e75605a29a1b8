"""Keeping freed memory through training on the CPU, as PyTorch does on a GPU.

glibc hands a pass's activations back to the system, and the next pass pays a page fault for every 4 kB. The
price is a heap with holes in it. Whoever prefers memory to speed sets glibc's MALLOC_MMAP_THRESHOLD_.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_USUAL_MMAP_THRESHOLD = 32 << 20  # where glibc's own tuning ends up, with a trim threshold of twice that


@contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc" or "MALLOC_MMAP_THRESHOLD_" in os.environ:
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, _USUAL_MMAP_THRESHOLD)
    mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        mallopt(_M_TRIM_THRESHOLD, 2 * _USUAL_MMAP_THRESHOLD)

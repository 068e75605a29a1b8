"""The allocator's settings last for a step, and yield to the user's own."""

from types import SimpleNamespace

import pytest
import torch

from dpclip.training import heap


@pytest.mark.parametrize("own_threshold", [False, True])
def test_trimming_is_off_for_a_step_only_even_if_it_fails(monkeypatch, own_threshold):
    settings = {}
    monkeypatch.setattr(heap.platform, "libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr(heap.ctypes, "CDLL", lambda _: SimpleNamespace(mallopt=settings.__setitem__))
    monkeypatch.setattr(heap.os, "environ", {"MALLOC_MMAP_THRESHOLD_": "131072"} if own_threshold else {})
    with pytest.raises(MemoryError), heap.keeping_freed_memory(torch.device("cpu")):
        assert settings.get(heap._M_TRIM_THRESHOLD) == (None if own_threshold else -1)
        raise MemoryError
    assert settings == {} if own_threshold else settings[heap._M_TRIM_THRESHOLD] > 0

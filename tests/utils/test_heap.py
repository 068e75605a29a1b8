"""The real allocator keeps freed memory for training only, and yields to the user's own setting."""

import os
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import contextlib, ctypes, types
from dpclip.utils.devices import keeping_freed_memory

libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p

def keeps():
    start = libc.sbrk(0)
    blocks = [libc.malloc(size << 20) for size in [8] * 10 + [100]]
    for block in blocks:
        libc.free(ctypes.c_void_p(block))
    return libc.sbrk(0) - start > 128 << 20

start = libc.sbrk(0)
with contextlib.suppress(MemoryError), keeping_freed_memory(types.SimpleNamespace(type="cpu")):
    print(keeps())
    raise MemoryError
keeps()
print(libc.sbrk(0) - start > 128 << 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
@pytest.mark.parametrize(("setting", "during"), [({}, "True"), ({"MALLOC_MMAP_THRESHOLD_": "131072"}, "False")])
def test_freed_memory_is_kept_for_training_only_even_if_it_fails(setting, during):
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | setting, capture_output=True, text=True)
    assert done.stdout.split() == [during, "False"], done.stderr

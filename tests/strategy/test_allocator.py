"""keep_freed_memory, by glibc's own account of its heap."""

import ctypes
import os

import pytest
from harness import ranks
from harness.fitting import Regression, loader, make_trainer, ring

MIB = 2**20


class Account(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ["heap", *"abcdefghi"]]


def heap_after_freeing(rank, keep, environment):
    os.environ.update(environment)
    make_trainer(1, ring(keep_freed_memory=keep)).fit(Regression(), loader(4, 2))
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.mallinfo2.restype = ctypes.c_void_p, Account
    before = libc.mallinfo2().heap
    for block in [libc.malloc(30 * MIB) for _ in range(20)]:
        libc.free(ctypes.c_void_p(block))
    return libc.mallinfo2().heap - before


@pytest.mark.parametrize(
    ("keep", "environment", "kept"),
    [
        (True, {}, True),
        (False, {}, False),
        (True, {"MALLOC_MMAP_THRESHOLD_": "131072"}, False),
        (True, {"MALLOC_TRIM_THRESHOLD_": "131072"}, False),
    ],
)
def test_the_heap_keeps_what_was_freed_unless_the_user_says_otherwise(keep, environment, kept):
    [growth] = ranks.run(heap_after_freeing, 1, keep, environment)
    assert (growth > 400 * MIB) == kept

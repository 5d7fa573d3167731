"""Stops glibc from handing each step's memory back to the kernel, only to fault it in again."""

import ctypes
import os
import platform

# mallopt's parameter, the user's two ways to set it, and our value. Setting either parameter stops
# glibc from adapting the other, so they go together.
_SETTINGS = (
    (-1, "MALLOC_TRIM_THRESHOLD_", "glibc.malloc.trim_threshold", 2**30),
    (-3, "MALLOC_MMAP_THRESHOLD_", "glibc.malloc.mmap_threshold", 2**25),  # glibc's highest
)


def keep_freed_memory() -> None:
    """For the rest of the process: glibc cannot be told to adapt again."""
    if platform.libc_ver()[0] != "glibc":
        return
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    # Either of ours would undo the effect of the user's choice of the other.
    if not any(name in os.environ or tunable in tunables for _, name, tunable, _ in _SETTINGS):
        for parameter, *_, value in _SETTINGS:
            ctypes.CDLL(None).mallopt(parameter, value)

"""What a rank does in its turn. Every arm runs this same code, so it imports no torch or MPI."""

import mmap
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.connection import Client, Connection

import numpy as np

Call = Callable[[], object]


@dataclass(frozen=True, kw_only=True)
class Arm:
    """`bind(array)` returns a call that sums the array over the ranks, in place."""

    bind: Callable[[np.ndarray], Call]
    barrier: Call
    reduces: bool = True
    lossy: bool = False  # it gives the mean instead, roughly, with little bias


@cache
def buffer(size: int, purpose: str = "data") -> np.ndarray:
    """Plain anonymous memory: numpy's own asks for huge pages, and torch's does not."""
    array = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=np.float32)
    array.fill(1)  # untouched pages would all be the kernel's one page of zeros
    return array


@cache
def pattern(size: int) -> np.ndarray:
    """Small integers, whose sums are exact. A prime period lines up with no block or piece."""
    return np.resize(np.arange(251, dtype=np.float32), size // 4)


def copy_arm(barrier: Call) -> Arm:
    """The machine's limit: every rank copies the message once, all at the same time."""

    def bind(array: np.ndarray) -> Call:
        return partial(np.copyto, buffer(array.nbytes, "copy"), array)

    return Arm(bind=bind, barrier=barrier, reduces=False)


@dataclass(frozen=True, kw_only=True)
class Rank:
    rank: int
    ranks: int
    arms: dict[str, Arm]
    version: str

    def serve(self, address: str) -> None:
        """Between turns a rank sleeps on its socket, outside any library that would spin."""
        with Client(address) as driver:
            self.answer(driver)

    def answer(self, driver: Connection) -> None:
        driver.send(self.version)
        for method, *args in iter(driver.recv, None):
            driver.send(getattr(self, method)(*args))

    def time_calls(self, name: str, size: int, calls: int) -> float:
        """Seconds a call, over a loop of back-to-back calls."""
        arm = self.arms[name]
        call = arm.bind(buffer(size))
        # Repeated sums reach infinity, which vector units add at full speed.
        for _ in range(1 + calls // 4):
            call()
        arm.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        seconds = (time.perf_counter() - start) / calls
        if arm.reduces:
            self._check(name, size, call)
        return seconds

    def wait_for_late_peer(self, name: str, size: int, delay: float) -> float:
        """The share of a core that all of rank 0's threads use while the others are late."""
        arm = self.arms[name]
        call = arm.bind(buffer(size))
        self._check(name, size, call)
        arm.barrier()
        if self.rank != 0:
            time.sleep(delay)
        cpu, start = time.process_time(), time.perf_counter()
        call()
        share = (time.process_time() - cpu) / (time.perf_counter() - start)
        return share if self.rank == 0 else 0.0

    def _check(self, name: str, size: int, call: Call) -> None:
        array = buffer(size)
        np.add(pattern(size), 32 * self.rank, out=array)  # apart by more than a lossy arm's error
        call()
        expected = self.ranks * pattern(size) + 32 * sum(range(self.ranks))
        if self.arms[name].lossy:
            error = (self.ranks * array - expected) / expected.max()
            right = abs(error.mean()) <= 0.02 and np.abs(error).max() <= 0.3  # int4's rounding
        else:
            right = np.array_equal(array, expected)
        if not right:
            sys.exit(f"{name} gave rank {self.rank} a wrong sum of {size} bytes")


def pin(rank: int) -> None:
    """Threads that start later inherit the core."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})

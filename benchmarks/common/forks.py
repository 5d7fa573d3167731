"""Ranks that fork from the driver, because importing torch and Lightning takes seconds."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection

import torch

from benchmarks.common.team import PATIENCE


@contextmanager
def forked(ranks: int, work: Callable[[int, Connection], None]) -> Iterator[list[Connection]]:
    """Calls `work(rank, driver)` on each rank, with one thread. Yields the driver's ends."""
    context = multiprocessing.get_context("fork")
    connections: list[Connection] = []

    def main(rank: int, driver: Connection) -> None:
        for connection in connections:
            connection.close()  # or the ranks would outlive a driver that is killed
        os.environ["OMP_NUM_THREADS"] = "1"  # or Lightning would share out the machine's cores
        torch.set_num_threads(1)
        work(rank, driver)

    with ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            ours, theirs = context.Pipe()
            connections.append(stack.enter_context(ours))
            with theirs:
                processes.append(context.Process(target=main, args=(rank, theirs)))
                processes[-1].start()
            stack.callback(processes[-1].kill)
        yield connections
        for rank, process in enumerate(processes):
            process.join(PATIENCE)
            if process.exitcode != 0:
                raise RuntimeError(f"rank {rank} failed or hung; see above")

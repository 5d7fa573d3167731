"""What it costs to import the package, and to set ranks up."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection

import lightning
import torch
import torch.distributed as dist

from benchmarks.common.team import ROOT
from benchmarks.train.arms import ARMS
from benchmarks.train.models import small_tensors
from benchmarks.train.ranks import prepare, sleep_until, team

_IMPORT = """
import time, lightning
start = time.perf_counter()
import lightning_ringstrategy
print(time.perf_counter() - start)
"""


def import_seconds() -> float:
    """In a new interpreter that has imported Lightning."""
    return float(subprocess.check_output([sys.executable, "-c", _IMPORT], cwd=ROOT))


def group_seconds(backend: str, ranks: int) -> float:
    """`init_process_group` and a first all-reduce, which pays for any link that opens late."""

    def work(rank: int, driver: Connection) -> None:
        # Not timed: on either backend, torch's client sleeps 0.6 s if it comes before the server.
        store, *_ = next(dist.rendezvous("env://"))
        done = _start_together(driver)
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
        dist.all_reduce(torch.ones(2**16))
        done()
        dist.destroy_process_group()

    return _slowest(ranks, work)


def trainer_seconds(arm: str, ranks: int) -> float:
    """From `fit` to the end of a tiny model's first step."""

    def work(rank: int, driver: Connection) -> None:
        callback = lightning.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda *_: done())
        fit = prepare(small_tensors(2), ARMS[arm], rank, ranks, 1, callback)
        done = _start_together(driver)
        fit()

    return _slowest(ranks, work)


def _start_together(driver: Connection) -> Callable[[], None]:
    driver.send("ready")
    _, start = driver.recv()
    sleep_until(start)
    return partial(_finish, driver, start)


def _finish(driver: Connection, start: float) -> None:
    driver.send(time.monotonic() - start)
    driver.recv()  # a rank that left now would take a core from those still at work


def _slowest(ranks: int, work: Callable[[int, Connection], None]) -> float:
    with team(ranks, work) as members:
        seconds = members.slowest("start", time.monotonic() + 0.02)
        for connection in members.connections:
            connection.send(None)
    return seconds

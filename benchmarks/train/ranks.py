"""Ranks that run a Trainer, and take one step each time that the driver says so."""

import logging
import os
import re
import resource
import socket
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import lightning
import torch
import torch._dynamo  # or each rank would import it, for its first optimizer
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from benchmarks.common.forks import forked
from benchmarks.common.rank import pin
from benchmarks.common.team import ENVIRONMENT, Team
from benchmarks.train.arms import Arm
from benchmarks.train.models import Model
from lightning_ringstrategy.strategy.allocator import keep_freed_memory

NOTICE = 0.003  # seconds for every rank to hear when the next step starts


@dataclass(frozen=True, kw_only=True)
class Step:
    seconds: float
    faults: int
    resident: int  # bytes, with every shared page that the rank has touched
    peak: int  # the most that was ever resident
    inherited: int  # resident at the fork
    idle_cpu: float  # seconds that all threads used in the wait before the step
    idle_seconds: float
    loss: float
    parameters: int
    tensors: int


class Turnstile(lightning.Callback):
    """Sleeps at each batch's start. A step lasts until the next, so nothing is left out."""

    def __init__(self, driver: Connection) -> None:
        self.driver = driver
        self.inherited = _memory("VmRSS")
        self.report: Callable[..., Step] | None = None

    def on_train_batch_end(self, _: object, __: object, outputs: Any, *___: object) -> None:
        self.loss = outputs["loss"]

    def on_train_batch_start(self, _: object, module: Any, *__: object) -> None:
        if module.device.type != "cpu":
            torch.get_device_module(module.device).synchronize()
        end, cpu = time.monotonic(), time.process_time()
        if self.report is None:
            sizes = [parameter.numel() for parameter in module.parameters()]
            self.report = partial(
                Step, inherited=self.inherited, parameters=sum(sizes), tensors=len(sizes)
            )
            self.driver.send("ready")
        else:
            self.driver.send(
                self.report(
                    seconds=end - self.start,
                    faults=_faults() - self.faults,
                    resident=_memory("VmRSS"),
                    peak=_memory("VmHWM"),
                    loss=float(self.loss),
                    **self.idle,
                )
            )
        if message := self.driver.recv():
            sleep_until(message[1])
        self.idle = {"idle_cpu": time.process_time() - cpu, "idle_seconds": time.monotonic() - end}
        self.faults = _faults()
        self.start = time.monotonic()


@contextmanager
def training(
    model: Model, arm: Arm, *, ranks: int, steps: int, bind: bool
) -> Iterator[Callable[[], Step]]:
    """Yields the call that runs one step. It must be made `steps` times."""

    def work(rank: int, driver: Connection) -> None:
        if bind:
            pin(rank)
        # The start of one more step ends the last.
        fit = prepare(model, arm, rank, ranks, steps + 1, Turnstile(driver))
        fit()

    with team(ranks, work) as members:
        yield partial(_step, members)
        for connection in members.connections:
            connection.send(None)


@contextmanager
def team(ranks: int, work: Callable[[int, Connection], None]) -> Iterator[Team]:
    """Ranks as a launcher starts them, in a folder of their own. Each first says it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def launched(rank: int, driver: Connection) -> None:
        os.chdir(folder)
        place = {"MASTER_PORT": port, "WORLD_SIZE": ranks, "RANK": rank, "LOCAL_RANK": rank}
        os.environ.update(ENVIRONMENT, **{name: str(value) for name, value in place.items()})
        warnings.simplefilter("ignore")
        logging.disable(logging.INFO)
        work(rank, driver)

    with tempfile.TemporaryDirectory() as folder, forked(ranks, launched) as connections:
        try:
            for connection in connections:
                connection.recv()
        except EOFError:
            raise RuntimeError("a rank ended as it started; see above") from None
        yield Team(connections, f"torch {torch.__version__}")


def prepare(
    model: Model, arm: Arm, rank: int, ranks: int, steps: int, callback: lightning.Callback
) -> Callable[[], None]:
    """The call that trains. A rank has the same weights, batches and dropout in every arm."""
    torch.manual_seed(0)
    module = model.module()
    torch.manual_seed(1 + rank)
    batches = DataLoader([model.batch() for _ in range(steps)], batch_size=None)
    if arm.splits_data:
        torch.manual_seed(1)
        rows = torch.cat([model.batch() for _ in range(steps * ranks)])
        batches = DataLoader(rows, len(rows) // (steps * ranks))
    if arm.lent_allocator:
        keep_freed_memory()
    devices, nodes = ranks if arm.kind else 1, 1
    if model.shared_device:  # Lightning gives the ranks of one node a device each
        os.environ.update(NODE_RANK=str(rank), LOCAL_RANK="0")
        devices, nodes = 1, devices
    trainer = lightning.Trainer(
        strategy=arm.strategy(),
        accelerator=model.shared_device or "cpu",
        devices=devices,
        num_nodes=nodes,
        max_steps=steps,
        gradient_clip_val=model.clip,
        use_distributed_sampler=arm.splits_data,
        callbacks=[callback],
        logger=CSVLogger(".", version=rank),
        log_every_n_steps=1,  # or the median step would not show what logging costs
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    return partial(trainer.fit, module, batches)


def sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))


def _step(members: Team) -> Step:
    """The slowest rank's step, with the largest rank's memory and rank 0's loss."""
    # At a set time: a rank that heard late would hold up the others, except in the arm alone.
    steps = members.answers("step", time.monotonic() + NOTICE)
    names = ("seconds", "faults", "resident", "peak", "idle_cpu")
    return replace(steps[0], **{name: max(getattr(s, name) for s in steps) for name in names})


def _memory(name: str) -> int:
    return 1024 * int(re.search(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def _faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

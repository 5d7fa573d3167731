"""One start of a job, by fresh processes on their hosts."""

import gc
import logging
import os
import time
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

import lightning
import torch
import torch._dynamo  # or each rank's first optimizer would import it, on the clock
import torch.distributed as dist
from torch.utils.data import DataLoader

import lightning_ringstrategy  # noqa: F401
from benchmarks.common.cluster import Host
from benchmarks.common.forks import forked
from benchmarks.common.team import Team
from benchmarks.network import small_model

# Takes the arm, the rank, the number of hosts, and a wait for the start. Returns when it was done.
Work = Callable[[str, int, int, Callable[[], None]], float]


def seconds(work: Work, arm: str, placement: Sequence[Host], port: int) -> float:
    """From a start that all ranks make at once, until the last is done."""

    def on_host(rank: int, driver: Connection) -> None:
        def wait_for_start() -> None:
            driver.send(None)
            driver.recv()

        placement[rank].enter()
        os.environ.update(
            MASTER_ADDR=placement[0].address,
            MASTER_PORT=str(port),
            GLOO_SOCKET_IFNAME=",".join(placement[rank].addresses),
        )
        warnings.simplefilter("ignore")
        logging.disable(logging.INFO)
        driver.send(work(arm, rank, len(placement), wait_for_start))
        driver.recv()  # rank 0 keeps its store until all are done

    gc.collect()  # or a full collection, which the imports have made due, falls on either arm
    with forked(len(placement), on_host) as connections:
        for connection in connections:
            connection.recv()
        start = time.monotonic()
        end = Team(connections, version="").slowest("start")
        for connection in connections:
            connection.send(None)
    return end - start


def first_step(arm: str, rank: int, hosts: int, wait_for_start: Callable[[], None]) -> float:
    os.environ.update(NODE_RANK=str(rank), LOCAL_RANK="0")
    lightning.seed_everything(0)
    module, batches = small_model.job(4 * hosts)
    trainer = lightning.Trainer(
        strategy=arm,
        accelerator="cpu",
        devices=1,
        num_nodes=hosts,
        max_steps=1,
        callbacks=[clock := _StepEnd()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    wait_for_start()
    trainer.fit(module, DataLoader(batches, batch_size=None))
    return clock.time


def first_sum(arm: str, rank: int, hosts: int, wait_for_start: Callable[[], None]) -> float:
    """With a call, as a backend may connect only when it is first used."""
    wait_for_start()
    dist.init_process_group("gloo" if arm == "ddp" else arm, rank=rank, world_size=hosts)
    dist.all_reduce(total := torch.tensor([rank + 1.0]))
    end = time.monotonic()
    if total.item() != hosts * (hosts + 1) / 2:
        raise RuntimeError(f"{arm} gave rank {rank} a wrong sum")
    dist.barrier()
    return end


class _StepEnd(lightning.Callback):
    def on_train_batch_end(self, *_: object) -> None:
        self.time = time.monotonic()

"""Ranks on their hosts."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import lightning
import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from benchmarks.common import torch_rank
from benchmarks.common.cluster import Host
from benchmarks.common.forks import forked
from benchmarks.common.rank import Arm, Call, Rank
from benchmarks.common.team import Team
from benchmarks.network.step_clock import StepClock
from examples.gpt.train import GPT
from lightning_ringstrategy import RingOptions, RingStrategy
from lightning_ringstrategy.parallel.compression import WITH_RESIDUAL

VOCABULARY, TOKENS, LAYERS, WIDTH, HEADS = 8192, 128, 6, 512, 8

# Makes a model, and that many batches for it.
Job = Callable[[int], tuple[lightning.LightningModule, torch.Tensor]]


@contextmanager
def team(placement: Sequence[Host], arms: Sequence[str]) -> Iterator[Team]:
    """Rank i is on `placement[i]`, and holds each arm as a group of its own."""
    with _forked(placement, partial(_serve, placement, arms)) as connections:
        versions = [connection.recv() for connection in connections]
        yield Team(connections, versions[0])
        for connection in connections:
            connection.send(None)


def train(placement: Sequence[Host], arm: str, job: Job, *, steps: int, times: Path) -> None:
    """Runs the job under the Trainer. Rank 0 writes the steps' times."""
    with _forked(placement, partial(_fit, len(placement), arm, job, steps, times)):
        pass


def model(width: int) -> GPT:
    alphabet = "".join(map(chr, range(VOCABULARY)))
    return GPT(alphabet, TOKENS, width, HEADS, LAYERS, learning_rate=1e-4)


def transformer_job(width: int, batches: int) -> tuple[GPT, torch.Tensor]:
    return model(width), torch.randint(VOCABULARY, (batches, 1, TOKENS + 1))


def _forked(
    placement: Sequence[Host], work: Callable[[int, Connection], None]
) -> AbstractContextManager[list[Connection]]:
    def on_host(rank: int, driver: Connection) -> None:
        placement[rank].enter()
        os.environ.update(
            MASTER_ADDR=placement[0].address,
            MASTER_PORT="29500",
            GLOO_SOCKET_IFNAME=",".join(placement[rank].addresses),
        )
        work(rank, driver)

    return forked(len(placement), on_host)


def _serve(placement: Sequence[Host], names: Sequence[str], rank: int, driver: Connection) -> None:
    cables = list(placement[rank].addresses)
    options = RingOptions(interfaces=cables if len(cables) > 1 else None)
    dist.init_process_group("ring", rank=rank, world_size=len(placement), pg_options=options)
    makers = {
        "ring": partial(torch_rank.arm, "ring"),
        "flat ring": partial(torch_rank.arm, "ring", RingOptions(topology="ring")),
        "first cable": partial(torch_rank.arm, "ring", RingOptions(interfaces=cables[:1])),
        "bf16": partial(_compressed, "bf16"),
        "int8": partial(_compressed, "int8"),
        "int4": partial(_compressed, "int4"),
        "alone": _alone,
        "Gloo": partial(torch_rank.arm, "gloo"),
    }
    arms = {name: makers[name]() for name in names}
    version = f"torch {torch.__version__}"
    Rank(rank=rank, ranks=len(placement), arms=arms, version=version).answer(driver)
    dist.destroy_process_group()


def _compressed(codec: str) -> Arm:
    """As the reducer sends a bucket."""
    group = dist.new_group()

    def bind(array: np.ndarray) -> Call:
        gradient = torch.from_numpy(array)
        residual = torch.zeros_like(gradient) if codec in WITH_RESIDUAL else None
        return lambda: group.start_average([gradient], codec, residual)()

    return Arm(bind=bind, barrier=partial(dist.barrier, group=group), lossy=True)


def _alone() -> Arm:
    """What a call costs before it reaches any link."""
    group, _ = dist.new_subgroups(1)
    return Arm(
        bind=lambda array: partial(dist.all_reduce, torch.from_numpy(array), group=group),
        barrier=dist.barrier,
        reduces=False,
    )


def _fit(hosts: int, arm: str, job: Job, steps: int, times: Path, rank: int, _: Connection) -> None:
    os.environ.update(NODE_RANK=str(rank), LOCAL_RANK="0")
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    lightning.seed_everything(0)
    module, batches = job(hosts * steps)
    trainer = lightning.Trainer(
        strategy=RingStrategy(compression=arm) if arm in WITH_RESIDUAL else arm,
        accelerator="cpu",
        devices=1,
        num_nodes=hosts,
        max_steps=steps,
        callbacks=[StepClock(str(times))],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, DataLoader(batches, batch_size=None))

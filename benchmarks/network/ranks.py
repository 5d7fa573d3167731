"""Ranks on their hosts."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from multiprocessing.connection import Connection

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.common import torch_rank
from benchmarks.common.cluster import Host
from benchmarks.common.forks import forked
from benchmarks.common.rank import Arm, Call, Rank
from benchmarks.common.team import Team
from lightning_ringstrategy import RingOptions
from lightning_ringstrategy.parallel.compression import WITH_RESIDUAL


@contextmanager
def team(placement: Sequence[Host], arms: Sequence[str]) -> Iterator[Team]:
    """Rank i is on `placement[i]`, and holds each arm as a group of its own."""
    with on_hosts(placement, partial(_serve, placement, arms)) as connections:
        versions = [connection.recv() for connection in connections]
        yield Team(connections, versions[0])
        for connection in connections:
            connection.send(None)


def on_hosts(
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

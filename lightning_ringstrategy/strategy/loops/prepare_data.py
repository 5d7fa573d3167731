"""Keeps Lightning from opening a Gloo group around `prepare_data`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import torch.distributed as dist

from lightning_ringstrategy.backend.group import RingGroup
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals


def keep_gloo_out(patches: Patches, world: dist.ProcessGroup) -> None:
    if isinstance(world, RingGroup):
        patches.set(internals.data_connector, "_InfiniteBarrier", partial(_patient_barrier, world))


@contextmanager
def _patient_barrier(world: dist.ProcessGroup) -> Iterator[Callable[[], object]]:
    """`prepare_data` may rightly take days."""
    barrier = partial(dist.barrier, world, timeout=timedelta(days=10_000))
    yield barrier
    barrier()

"""Opens a run's process groups, and keeps Lightning from communicating behind their back."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from lightning.fabric.plugins import ClusterEnvironment
from lightning.pytorch.utilities import rank_zero_info

from lightning_ringstrategy.backend.bootstrap.interfaces import LOOPBACK
from lightning_ringstrategy.backend.bootstrap.launch_info import machine
from lightning_ringstrategy.backend.bootstrap.rendezvous import meet
from lightning_ringstrategy.backend.bootstrap.secret import find_secret
from lightning_ringstrategy.backend.bootstrap.store import open_store
from lightning_ringstrategy.backend.group import NAME, RingGroup
from lightning_ringstrategy.options import RingOptions, Settings, given, resolve
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals

# Lightning leaves the default group open for the next run, and so this stays open beside it.
_gradient_groups: WeakKeyDictionary[dist.ProcessGroup, dict[RingOptions, dist.ProcessGroup]]
_gradient_groups = WeakKeyDictionary()


def open_default_group(
    environment: ClusterEnvironment, backend: str, options: RingOptions, device: torch.device
) -> None:
    if dist.is_initialized() and dist.get_backend() != backend:
        raise ValueError(
            f"torch.distributed is already running on {dist.get_backend()!r}, but this strategy "
            f"needs {backend!r}. Call torch.distributed.destroy_process_group() first."
        )
    if dist.is_initialized():
        return
    settings = resolve(options)
    address, port = environment.main_address, environment.main_port
    rank, size = environment.global_rank(), environment.world_size()
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
    # torch's own store would wait for every rank, and could not say which is missing.
    store, timeout = open_store(address, port, rank, size, settings), settings.timeout
    if backend == NAME:
        dist.init_process_group(
            NAME, store=store, rank=rank, world_size=size, timeout=timeout, pg_options=options
        )
        rank_zero_info(f"distributed_backend={NAME}")
    else:
        internals.init_dist_connection(
            environment,
            backend,
            store=_meet_for_other_backend(store, rank, size, settings),
            timeout=timeout,
            device_id=device if device.type == "cuda" else None,
        )


def _meet_for_other_backend(
    store: dist.Store, rank: int, size: int, settings: Settings
) -> dist.Store:
    """Keeps two jobs apart, and a job on one machine to loopback. Returns the backend's store."""
    if size == 1:
        return store
    _, cards = meet(
        dist.PrefixStore("ring meeting", store),
        {"machine": machine()},
        secret=find_secret(trust_network=settings.trust_network),
        rank=rank,
        members=range(size),
        timeout=settings.timeout,
        check=lambda cards: None,
        watch=lambda: None,
    )
    if len({card["machine"] for card in cards}) == 1:
        for variable in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
            os.environ.setdefault(variable, LOOPBACK)
    return dist.PrefixStore(cards[0]["mark"], store)


def gradient_group(options: RingOptions) -> dist.ProcessGroup:
    """Buckets need a group of their own: a collective inside backward may come between any two."""
    world = dist.group.WORLD
    assert world is not None
    groups = _gradient_groups.setdefault(world, {})
    if options not in groups:
        if isinstance(world, RingGroup):
            groups[options] = dist.new_group(pg_options=options)
        else:
            groups[options] = dist.new_group(timeout=given(options).get("timeout"))
    return groups[options]


def keep_gloo_out(patches: Patches) -> None:
    if isinstance(dist.group.WORLD, RingGroup):
        patches.set(internals.data_connector, "_InfiniteBarrier", _patient_barrier)


@contextmanager
def _patient_barrier() -> Iterator[Callable[[], object]]:
    """Stands in for a Gloo group around `prepare_data`, which may rightly take days."""

    def barrier() -> None:
        dist.barrier(timeout=timedelta(days=10_000))

    yield barrier
    barrier()

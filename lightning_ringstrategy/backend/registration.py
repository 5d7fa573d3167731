"""Makes groups for `init_process_group("ring")` and `new_group`."""

import atexit
import os
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch.distributed as dist

from lightning_ringstrategy import _core
from lightning_ringstrategy.backend.group import NAME, RingGroup
from lightning_ringstrategy.backend.topology import connect, innermost
from lightning_ringstrategy.options import RingOptions, resolve

_groups: WeakSet[RingGroup] = WeakSet()

# Rank 0's store stays up until its next init. Otherwise a rank that is quicker to init again
# would join the old store just before it closes, and the new one would wait for it in vain.
# By process id, because a forked child would hang destroying the server of its parent.
_last_store: dict[int, dist.Store | None] = {}


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda", "mps"])
    atexit.register(_abort_all)


def _create(request: Any, options: object) -> RingGroup:
    if dist.is_initialized():
        return _make_group(request, options, f"group {request.group_id}")
    store = innermost(request.store)
    serves = request.group_rank == 0 and request.group_size > 1 and isinstance(store, dist.TCPStore)
    _last_store[os.getpid()] = store if serves else None
    try:
        return _make_group(request, options, "the default group")
    except BaseException:
        # torch names groups, and their keys, by a count that only a destroy resets. This rank's
        # next init would never meet a rank that had not failed with it.
        dist.distributed_c10d._world.group_count = 0
        raise


def _make_group(request: Any, options: object, name: str) -> RingGroup:
    if options is None:
        options = RingOptions()
    if not isinstance(options, RingOptions):
        raise TypeError(f"pg_options must be a RingOptions; got {type(options).__name__}")
    # torch does not say whether its `timeout` argument was given, only what it is.
    if options.timeout is None and request.timeout != dist.default_pg_timeout:
        options = replace(options, timeout=request.timeout)

    parent = dist.group.WORLD if isinstance(dist.group.WORLD, RingGroup) else None
    settings = resolve(options, parent.settings if parent else None)
    world = parent.world if parent else _core.World()
    world.check()
    rank, size = request.group_rank, request.group_size
    members = request.global_ranks_in_group or list(range(size))
    communicator = connect(
        request.store,
        settings,
        world=world,
        name=name,
        rank=rank,
        members=members,
        watch=lambda: parent.communicator.expect_alive(members) if parent else None,
    )
    group = RingGroup(communicator, rank=rank, size=size, world=world, settings=settings)
    _groups.add(group)
    ready = dist.BarrierOptions()
    ready.asyncOp = False
    group.barrier(ready)  # proves the ring's links
    return group


def _abort_all() -> None:
    """Stops the threads while the tensors that they write to still exist."""
    groups = list(_groups)
    for group in groups:
        group.disconnect()  # all of them first: one's callback may be waiting on another
    for group in groups:
        group.abort()

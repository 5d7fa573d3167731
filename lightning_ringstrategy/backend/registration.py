"""Makes groups for `init_process_group("ring")` and `new_group`."""

import atexit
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
_last_store: list[dist.Store] = []


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
    atexit.register(_abort_all)


def _create(request: Any, options: object) -> RingGroup:
    if options is None:
        options = RingOptions()
    if not isinstance(options, RingOptions):
        raise TypeError(f"pg_options must be a RingOptions; got {type(options).__name__}")
    # torch does not say whether its `timeout` argument was given, only what it is.
    if options.timeout is None and request.timeout != dist.default_pg_timeout:
        options = replace(options, timeout=request.timeout)

    is_default = not dist.is_initialized()
    parent = dist.group.WORLD if isinstance(dist.group.WORLD, RingGroup) else None
    settings = resolve(options, parent.settings if parent else None)
    world = parent.world if parent else _core.World()
    world.check()
    rank, size = request.group_rank, request.group_size
    communicator = connect(
        request.store,
        settings,
        world=world,
        name="the default group" if is_default else f"group {request.group_id}",
        rank=rank,
        members=request.global_ranks_in_group or range(size),
    )
    group = RingGroup(communicator, rank=rank, size=size, world=world, settings=settings)
    _groups.add(group)
    ready = dist.BarrierOptions()
    ready.asyncOp = False
    group.barrier(ready)  # proves the ring's links
    if is_default:
        _last_store[:] = [innermost(request.store)] if rank == 0 and size > 1 else []
    return group


def _abort_all() -> None:
    """Stops the threads while the tensors that they write to still exist."""
    for group in list(_groups):
        group.abort()

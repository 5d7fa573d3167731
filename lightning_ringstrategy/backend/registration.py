"""Makes groups for `init_process_group("ring")` and `new_group`."""

import atexit
import contextlib
import logging
import os
import sys
import threading
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from typing import Any
from weakref import WeakSet

import torch.distributed as dist

from lightning_ringstrategy import _core, packages
from lightning_ringstrategy.backend.bootstrap.connection import connect, verdict_first
from lightning_ringstrategy.backend.bootstrap.descriptors import enough_descriptors
from lightning_ringstrategy.backend.bootstrap.store import served_by_rank_0
from lightning_ringstrategy.backend.group import DEVICES, NAME, RingGroup
from lightning_ringstrategy.backend.other_threads import is_alone
from lightning_ringstrategy.errors import summary
from lightning_ringstrategy.options import RingOptions, resolve

_LIBRARIES = (
    "torch",
    *packages.NAMES,
    "lightning_utilities",
    "torchmetrics",
    "lightning_ringstrategy",
)

_log = logging.getLogger("lightning_ringstrategy")
_log.setLevel(_log.level or logging.INFO)

_groups: WeakSet[RingGroup] = WeakSet()

# Rank 0's store stays up until its next init. Otherwise a rank that is quicker to init again
# would join the old store just before it closes, and the new one would wait for it in vain.
# By process id, because a forked child would hang destroying the server of its parent.
_last_store: dict[int, dist.Store | None] = {}


@cache
def register() -> None:
    """Also the entry point in `torch.distributed.backends`, which torch reads from 2.14."""
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=list(DEVICES))
    _core.look_past(_libraries())
    _core.ask_if_alone(is_alone)
    atexit.register(_abort_all)


def release_store() -> None:
    """Gives up the store's port, for a caller who knows that no rank will init again."""
    _last_store.pop(os.getpid(), None)


def _create(request: Any, options: object) -> RingGroup:
    if dist.is_initialized():
        return _make_group(request, options, f"group {request.group_id}")
    serves = request.group_rank == 0 and request.group_size > 1 and served_by_rank_0(request.store)
    _last_store[os.getpid()] = request.store if serves else None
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

    parent = dist.group.WORLD.connection if isinstance(dist.group.WORLD, RingGroup) else None
    settings = resolve(options, parent.settings if parent else None)
    rank, size = request.group_rank, request.group_size
    members = request.global_ranks_in_group or list(range(size))
    with verdict_first(parent, members), enough_descriptors(members[rank], size):
        connection = connect(
            request.store, settings, parent=parent, name=name, rank=rank, members=members
        )
    if not parent and rank == 0 and size > 1:
        _say(connection.description)
    group = RingGroup(connection, rank=rank, size=size)
    _groups.add(group)
    return group


def _say(line: str) -> None:
    """Through the program's own logging, if it has set any up."""
    if _log.hasHandlers():
        _log.info(line)
    elif _log.isEnabledFor(logging.INFO):
        print(line, file=sys.stderr)


def _libraries() -> list[str]:
    """Where the code lies that makes calls on the user's behalf."""
    specs = (find_spec(name) for name in _LIBRARIES)
    folders = [os.path.dirname(spec.origin) + os.sep for spec in specs if spec and spec.origin]
    return [*folders, contextlib.__file__, threading.__file__]


def _abort_all() -> None:
    """Stops the threads while the tensors that they write to still exist."""
    groups = list(_groups)
    if uncaught := getattr(sys, "last_value", None):
        for world in {group.world for group in groups}:
            world.announce_failure(summary(uncaught))
    for group in groups:
        group.disconnect()  # all of them first: one's callback may be waiting on another
    for group in groups:
        group.abort()

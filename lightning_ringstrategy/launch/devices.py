"""Shares a host's GPUs out among ranks whose launcher has given them no LOCAL_RANK."""

import errno
import os
import socket
from functools import cache

import torch
from lightning.fabric.plugins import ClusterEnvironment

from lightning_ringstrategy.launch import renumbering
from lightning_ringstrategy.launch.environment import Launched, SingleRank

_claims: list[socket.socket] = []  # they end with the process


def own_first(devices: list[torch.device], environment: ClusterEnvironment) -> list[torch.device]:
    """Such a rank counts as local rank 0, so it takes the first of the result."""
    if (
        len(set(devices)) < 2
        or os.environ.get("LOCAL_RANK")
        or not isinstance(environment, Launched)
        or isinstance(environment, SingleRank)
        or environment.launch.launcher != "hand"
    ):
        return devices
    if renumbering.current:  # the first run has put its device first
        return devices
    own = _claim(environment.main_port, environment.global_rank(), len(devices))
    return devices[own:] + devices[:own]


@cache
def _claim(job: int, rank: int, count: int) -> int:
    """It needs no peer, as NCCL and CUDA must know the device before the ranks meet.

    A name in Linux's abstract namespace has one holder on a host, and leaves no file behind.
    """
    claim = socket.socket(socket.AF_UNIX)
    _claims.append(claim)
    for slot in ((rank + offset) % count for offset in range(count)):
        try:
            claim.bind(f"\0lightning-ring device {job} {slot}")
            return slot
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    return rank % count  # there are more ranks than devices

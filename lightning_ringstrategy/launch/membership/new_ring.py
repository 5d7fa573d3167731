"""Opens the default group of a view, and gives this process its new rank."""

import os
import sys
from dataclasses import replace

import torch
import torch.distributed as dist

from lightning_ringstrategy.backend.bootstrap import handover
from lightning_ringstrategy.backend.bootstrap.handover import Handover
from lightning_ringstrategy.backend.bootstrap.launch_info import LaunchInfo, launched
from lightning_ringstrategy.backend.group import NAME
from lightning_ringstrategy.launch import renumbering
from lightning_ringstrategy.launch.environment import Launched
from lightning_ringstrategy.launch.groups import Groups
from lightning_ringstrategy.launch.membership.views import Member, View
from lightning_ringstrategy.options import RingOptions, resolve


def form_ring(
    view: View, own: Member, secret: str, first_size: int, local_rank: int, options: RingOptions
) -> dist.ProcessGroup:
    """A secret of its own keeps out the ranks of any other view."""
    first, size = launched(), len(view.members)
    launch = LaunchInfo(
        rank=view.members.index(own),
        world_size=size,
        local_rank=local_rank,
        launcher=first.launcher if first else "hand",
    )
    # Rank 0 may be behind NAT, where it cannot dial its outer address.
    is_outer = launch.rank == 0 and resolve(options).advertise is not None
    address = "127.0.0.1" if is_outer else view.members[0].address
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(view.store_port))
    told = handover.current or Handover(secret=None, command=list(sys.argv), ranks=[])
    handover.current = replace(told, secret=secret, ranks=[])
    renumbering.current = renumbering.Renumbering(
        launch=launch,
        first_ranks=tuple(member.first_rank for member in view.members),
        first_size=first_size,
    )
    return Groups(Launched(launch), NAME, options, torch.device("cpu")).world

"""Runs ranks on separate hosts, which are network namespaces. benchmarks.common.cluster makes them.

with hosts.cluster() as cluster:
    a, b = cluster.hosts(2)
    cluster.switch([a, b], mbit=1000)             # eth0: 10.0.0.1 and 10.0.0.2
    cluster.cable(a, b, mbit=100)                 # eth1: 10.0.1.1 and 10.0.1.2
    hosts.run(function, [a, a, b], argument)      # forked, as by ranks.run
    programs.succeed(*b.command("hostname"), cwd=folder)
"""

import os
import shutil
from contextlib import contextmanager

import pytest

from benchmarks.common.cluster import Cluster
from harness import ranks

TOOLS = ["ip", "tc", "nft", "nsenter", "unshare"]


def require():
    """Skips the test where hosts cannot be made. With RING_REQUIRE_HOSTS=1 it fails instead."""
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        reason = f"test hosts need {', '.join(missing)} (iproute2, nftables and util-linux)"
    else:
        try:
            with Cluster() as trial:
                trial.host()
            return
        except PermissionError as error:
            reason = f"test hosts need the right to make network namespaces, as root has: {error}"
    (pytest.fail if os.environ.get("RING_REQUIRE_HOSTS") == "1" else pytest.skip)(reason)


@contextmanager
def cluster():
    require()
    with Cluster() as made:
        yield made


def environment(placement, rank, master=None):
    """What torchrun would tell the rank, less the port. `placement` has each rank's host.

    `master` is the store's address, or one for each rank. By default it is the first of rank 0's.
    """
    host = placement[rank]
    master = master or placement[0].address
    return {
        "MASTER_ADDR": master if isinstance(master, str) else master[rank],
        "RANK": str(rank),
        "WORLD_SIZE": str(len(placement)),
        "LOCAL_RANK": str(placement[:rank].count(host)),
        "LOCAL_WORLD_SIZE": str(placement.count(host)),
        "GROUP_RANK": str(list(dict.fromkeys(placement)).index(host)),
    }


def outcomes(function, placement, *args, master=None, **options):
    """As `ranks.outcomes`, with rank i on the host `placement[i]`."""
    return ranks.outcomes(_placed, len(placement), function, placement, master, args, **options)


def run(function, placement, *args, master=None, **options):
    """As `ranks.run`, with rank i on the host `placement[i]`."""
    return ranks.run(_placed, len(placement), function, placement, master, args, **options)


def _placed(rank, function, placement, master, args):
    placement[rank].enter()
    os.environ.update(environment(placement, rank, master))
    return function(rank, *args)

"""Runs the table of checks. One set of processes serves each configuration."""

from functools import cache
from itertools import product

import pytest
import torch.distributed as dist
from harness import (
    hosts,
    tensor_checks,  # noqa: F401  (adds to the table)
)
from harness.collective_checks import CHECKS, run_table
from harness.ranks import join_ring, run, shrink_pieces

CONFIGURATIONS = [
    *product(("shm", "tcp"), ("ring", "bidirectional"), (1, 2, 3)),
    ("shm", "bidirectional", 5),
    *(
        pytest.param(*shape, 5, marks=pytest.mark.long)
        for shape in [("shm", "ring"), ("tcp", "ring"), ("tcp", "bidirectional")]
    ),
    ("auto", "auto", 3),
    ("hosts", "hierarchical", 5),
    ("two cables", "auto", 3),
]
# Each rank's host. Neither a host's ranks nor the leaders are in a row.
PLACES = {"hosts": (0, 1, 0, 2, 1), "two cables": (0, 1, 0)}


def run_checks(rank, size, options):
    if options != {"transport": "auto", "topology": "auto"}:
        shrink_pieces()
    join_ring(**options)
    assert ("eth0+eth1" in dist.group.WORLD.description) == ("interfaces" in options)
    return run_table(rank, size, lambda: join_ring(**options))


def run_on_hosts(places, options):
    with hosts.cluster() as cluster:
        machines = cluster.hosts(max(places) + 1)
        for _ in range(2):
            cluster.switch(machines)
        return hosts.run(run_checks, [machines[place] for place in places], len(places), options)


@cache
def failures_by_rank(transport, topology, size):
    try:
        if transport not in PLACES:
            return run(run_checks, size, size, {"transport": transport, "topology": topology})
        cables = {"interfaces": ["eth0", "eth1"]} if transport == "two cables" else {}
        return run_on_hosts(PLACES[transport], {"topology": topology, **cables})
    except AssertionError as crash:
        return [dict.fromkeys(CHECKS, str(crash))]


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize(("transport", "topology", "size"), CONFIGURATIONS)
def test_collective(transport, topology, size, name):
    by_rank = failures_by_rank(transport, topology, size)
    reports = [failures[name] for failures in by_rank if name in failures]
    if reports:
        pytest.fail("\n".join(reports), pytrace=False)

"""Runs the table of checks. One set of processes serves each configuration."""

import traceback
from functools import cache
from itertools import product

import pytest
import tensor_checks  # noqa: F401  (adds to the table)
import torch.distributed as dist
from collective_checks import CHECKS
from ranks import join_ring, run, shrink_pieces

CONFIGURATIONS = [
    *product(("shm", "tcp"), ("ring", "bidirectional"), (1, 2, 3, 5)),
    ("auto", "auto", 3),
]


def run_checks(rank, transport, topology, size):
    if transport != "auto":
        shrink_pieces()
    join_ring(transport=transport, topology=topology)
    failures = {}
    for name, check in CHECKS.items():
        try:
            check(rank, size)
            dist.barrier()
        except Exception:
            failures[name] = f"rank {rank}: {traceback.format_exc()}"
            # The peers fail in this check too, at its barrier if not before, and all start afresh.
            dist.group.WORLD.abort()
            dist.destroy_process_group()
            join_ring(transport=transport, topology=topology)
    dist.destroy_process_group()
    return failures


@cache
def failures_by_rank(transport, topology, size):
    try:
        return run(run_checks, size, transport, topology, size)
    except AssertionError as crash:
        return [dict.fromkeys(CHECKS, str(crash))]


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize(("transport", "topology", "size"), CONFIGURATIONS)
def test_collective(transport, topology, size, name):
    by_rank = failures_by_rank(transport, topology, size)
    reports = [failures[name] for failures in by_rank if name in failures]
    if reports:
        pytest.fail("\n".join(reports), pytrace=False)

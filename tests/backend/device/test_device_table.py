"""Runs the table of checks on a stand-in device, with buffers so small that most calls are cut."""

from functools import cache

import pytest
from harness import tensor_checks  # noqa: F401  (adds to the table)
from harness.collective_checks import CHECKS, run_table
from harness.late_device import HostMps, Late, install
from harness.ranks import join_ring, run, shrink_pieces

STAND_INS = {"late": Late, "mps": HostMps}

# The stand-in, the transport, the ranks, and the size of a buffer.
CONFIGURATIONS = [
    ("late", "shm", 3, 1024),
    ("mps", "tcp", 2, 1024),
    *(
        pytest.param(name, transport, size, buffer_bytes, marks=pytest.mark.long)
        for name in STAND_INS
        for transport, size, buffer_bytes in [("shm", 1, 64), ("tcp", 5, 200), ("shm", 2, 1 << 22)]
    ),
]


def run_checks(rank, name, transport, size, buffer_bytes):
    shrink_pieces()
    install(STAND_INS[name](), buffer_bytes)
    join_ring(transport=transport)
    return run_table(rank, size, lambda: join_ring(transport=transport))


@cache
def failures_by_rank(name, transport, size, buffer_bytes):
    try:
        return run(run_checks, size, name, transport, size, buffer_bytes, deadline=600)
    except AssertionError as crash:
        return [dict.fromkeys(CHECKS, str(crash))]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(("name", "transport", "size", "buffer_bytes"), CONFIGURATIONS)
def test_collective(name, transport, size, buffer_bytes, check):
    by_rank = failures_by_rank(name, transport, size, buffer_bytes)
    reports = [failures[check] for failures in by_rank if check in failures]
    if reports:
        pytest.fail("\n".join(reports), pytrace=False)

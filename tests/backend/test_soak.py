"""Random calls on three hosts with two cables each, amid random delays, resets, cuts and damage.

The seed fixes the calls, and which fault begins at which call. SOAK_SEED chooses another.
"""

import ctypes
import os
import random
import time
import warnings
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch.distributed as dist
from harness import hosts
from harness.ranks import join_ring, shrink_pieces
from mixed_calls import MixedCalls

from benchmarks.faults.network import alter_bytes, mend, reset_connections
from lightning_ringstrategy import RingOptions
from lightning_ringstrategy.backend.bootstrap import connection

SEED = int(os.environ.get("SOAK_SEED", "0"))
CABLES = ["eth0", "eth1"]
WARM_UP = 300  # calls
MOST_IN_FLIGHT = 3


def reset(host, cable, seconds):
    reset_connections(host)


def alter(host, cable, seconds):
    alter_bytes(host, offset=round(seconds * 100), one_in=5, packets=3)


def cut_one_cable(host, cable, seconds):
    host.down(cable)
    time.sleep(seconds)
    host.up(cable)


def cut_both_cables(host, cable, seconds):
    host.drop()
    time.sleep(seconds)
    mend(host)


def plan_faults(machines, calls, count, longest):
    """By call. Every kind has its turn."""
    draw, kinds = random.Random(SEED), [reset, alter, cut_one_cable, cut_both_cables]
    return {
        call: (
            kinds[index % len(kinds)],
            draw.choice(machines),
            draw.choice(CABLES),
            longest * draw.random() ** 2,
        )
        for index, call in enumerate(draw.sample(range(WARM_UP, calls * 19 // 20), count))
    }


def resident_bytes():
    ctypes.CDLL(None).malloc_trim(0)  # glibc keeps a varying share of what tensors have freed
    return psutil.Process().memory_info().rss


def soak(rank, calls, faults):
    """Returns how many links were resumed, and how many bytes the last four fifths have added."""
    # A link's buffers take memory only as they are first used. Large ones would pass for a leak.
    shrink_pieces(piece_bytes=32 * 1024, slots=4, small_bytes=32 * 1024)
    connection.delays.window_bytes = lambda *_: 0  # a busy machine passes for a far link
    join_ring(interfaces=CABLES)
    groups = {
        (0, 1, 2, 3): dist.group.WORLD,
        (0, 2, 3): dist.new_group([0, 2, 3], pg_options=RingOptions(topology="bidirectional")),
        (1, 2): dist.new_group([1, 2]),
    }
    mixed, delays, process = MixedCalls(SEED, groups), random.Random(SEED + rank), psutil.Process()
    in_flight, begun = deque(), []
    with ThreadPoolExecutor(2) as saboteurs, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for call in range(calls):
            if call == WARM_UP - 1:
                descriptors = process.num_fds()
            if call == calls // 5:
                memory = resident_bytes()
            if call % 10_000 == 0:
                usage = f"{resident_bytes() >> 10} KiB, {process.num_fds()} descriptors"
                print(f"{time.strftime('%X')} rank {rank}, call {call}: {usage}", flush=True)
            if rank == 0 and call in faults:
                begun.append(saboteurs.submit(*faults[call]))
            if delays.random() < 0.002:
                time.sleep(0.5 * delays.random() ** 8)
            if started := mixed.start():
                in_flight.append(started)
            while len(in_flight) > delays.randint(0, MOST_IN_FLIGHT):
                in_flight.popleft().finish()
        for started in in_flight:
            started.finish()
    for fault in begun:
        fault.result()
    dist.barrier()

    deadline = time.monotonic() + 30  # connections that were given up take a while to close
    while process.num_fds() > descriptors:
        assert time.monotonic() < deadline, f"{descriptors} descriptors became {process.num_fds()}"
        time.sleep(0.1)
    growth = resident_bytes() - memory
    dist.barrier()
    dist.destroy_process_group()
    assert all("was interrupted" in str(warning.message) for warning in caught), caught
    return len(caught), growth


def run_soak(calls, *, faults, longest_cut, deadline):
    """The bytes by which each rank has grown."""
    with hosts.cluster() as cluster:
        a, b, c = machines = cluster.hosts(3)
        for _ in CABLES:
            cluster.switch(machines)
        plan = plan_faults(machines, calls, faults, longest_cut)
        results = hosts.run(soak, [a, a, b, c], calls, plan, deadline=deadline)
    warned, growths = zip(*results, strict=True)
    print(f"warnings by rank: {warned}; growth in KiB: {[size // 1024 for size in growths]}")
    assert any(warned), "no fault met a call"
    return growths


def test_a_short_soak():
    run_soak(1200, faults=6, longest_cut=0.3, deadline=120)


@pytest.mark.long
def test_100_000_calls_leave_memory_as_it_was():
    assert max(run_soak(100_000, faults=120, longest_cut=5, deadline=1800)) < 8 * 2**20

"""Healthy programs that look, for a while, like faulty ones."""

import os
import resource
import threading
import time
from contextlib import ExitStack, suppress

import pytest
import torch.distributed as dist
from harness import hosts
from harness.collective_checks import blank, data, same, total
from harness.ranks import join_ring, run

# Longer than the ranks take to call a wait a deadlock.
PAUSE = 1.5


def listen_in_a_thread(rank, daemon):
    join_ring()
    listener = threading.Thread(target=dist.recv, args=(found := blank(9), 1 - rank), daemon=daemon)
    listener.start()
    time.sleep(PAUSE)
    dist.send(data(rank, 9), 1 - rank)
    listener.join()
    same(found, data(1 - rank, 9))


def make_a_first_call_in_a_thread(rank, daemon):
    def reduce_late():
        time.sleep(PAUSE * rank)
        dist.all_reduce(tensor, group=group)

    join_ring()
    group, tensor = dist.new_group(), data(rank, 9)
    if rank == 0:
        reduce_late()
        dist.barrier()
    else:
        (thread := threading.Thread(target=reduce_late, daemon=daemon)).start()
        dist.barrier()
        thread.join()
    same(tensor, total(2, 9))


@pytest.mark.parametrize("daemon", [False, True])
@pytest.mark.parametrize("program", [listen_in_a_thread, make_a_first_call_in_a_thread])
def test_another_thread_may_yet_make_the_call(program, daemon):
    assert run(program, 2, daemon) == [None, None]


def run_out_of_descriptors(rank):
    join_ring(transport="tcp")
    if rank == 0:
        time.sleep(0.3)
        return dist.send(data(0, 9), 1)  # which dials a new link
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with ExitStack() as files:
        with suppress(OSError):
            while True:
                files.callback(os.close, os.dup(1))
        time.sleep(1)
    dist.recv(found := blank(9), 0)
    same(found, data(0, 9))


def test_a_rank_may_run_out_of_descriptors_for_a_moment():
    assert run(run_out_of_descriptors, 2) == [None, None]


def outlast_a_rank_that_leaves(rank):
    join_ring(port_range="29600-29610")
    pair = dist.new_group([2, 3])
    dist.barrier()
    if rank == 1:
        return dist.destroy_process_group()
    time.sleep(2.5 * (rank != 3))
    if rank > 1:
        dist.all_reduce(tensor := data(rank - 2, 9), group=pair)
        same(tensor, total(2, 9))


def test_a_firewall_between_ranks_that_were_no_neighbours_is_no_death():
    with hosts.cluster() as cluster:
        machines = cluster.hosts(4)
        cluster.switch(machines)
        for near, far in (0, 2), (2, 0):
            rule = f"ip saddr {machines[far].address} tcp dport 29600-29610 reject with tcp reset"
            chain = f"chain input {{ type filter hook input priority 0; {rule}; }}"
            machines[near].nft(f"table inet wall {{ {chain}; }}")
        assert hosts.run(outlast_a_rank_that_leaves, machines) == [None] * 4


def end_right_after_a_broadcast(rank):
    """The runner's ranks end by os._exit."""
    join_ring()
    dist.broadcast(tensor := data(rank, 15_000), 0)
    same(tensor, data(0, 15_000))


def test_a_rank_may_end_while_its_last_bytes_are_on_a_slow_link():
    with hosts.cluster() as cluster:
        a, b = cluster.hosts(2)
        cluster.switch([a, b], mbit=100)
        a.shape("eth0", 1)
        assert hosts.run(end_right_after_a_broadcast, [a, a, b, b]) == [None] * 4


def trickle(rank):
    join_ring(transport="tcp", peer_timeout=1)
    for _ in range(300):  # for longer than that, and in too few bytes to ask for an answer
        time.sleep(0.01)
        dist.all_reduce(tensor := data(rank, 9))
    same(tensor, total(2, 9))


def test_a_steady_trickle_of_small_calls_is_no_dead_link():
    assert run(trickle, 2) == [None, None]

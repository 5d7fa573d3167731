"""Links that are slow, far or briefly refused, and no fault."""

import os
import signal
import socket
import time
import warnings
from functools import partial

import pytest
import torch.distributed as dist
from harness import hosts
from harness.collective_checks import blank, data, same, total
from harness.ranks import fix_streams, join_ring

from benchmarks.faults.network import mend
from lightning_ringstrategy import PeerLostError

long = partial(pytest.param, marks=pytest.mark.long)
SO_SNDBUFFORCE = 32  # Python does not name it


@pytest.fixture
def cluster():
    with hosts.cluster() as made:
        yield made


def join_and_then(rank, change, **options):
    """Rank 0 changes the network. Any warning from then on fails the rank, through its result."""
    join_ring(**{"timeout": 3600, **options})
    dist.barrier()
    caught = []
    warnings.showwarning = lambda message, *_: caught.append(str(message))
    if rank == 0:
        change()
    return caught


def reduce_and_check(rank, count):
    dist.all_reduce(tensor := data(rank, count))
    same(tensor, total(dist.get_world_size(), count))


def reduce_and_send(rank, change):
    caught = join_and_then(rank, change, peer_timeout=10)
    reduce_and_check(rank, 9)
    if rank == 0:
        dist.send(data(0, 9), 1)  # which dials a new link
    else:
        dist.recv(found := blank(9), 0)
        same(found, data(0, 9))
    dist.destroy_process_group()
    return caught


@pytest.mark.parametrize("round_trip", [1.6, long(3), long(6)])
def test_a_round_trip_may_grow_to_seconds(cluster, round_trip):
    a, b = cluster.hosts(2)
    change = partial(cluster.long_switch([a, b]).set, round_trip)
    assert hosts.run(reduce_and_send, [a, b], change) == [[], []]


def reduce_and_leave(rank, change, count, options):
    caught = join_and_then(rank, change, **options)
    reduce_and_check(rank, count)
    dist.destroy_process_group()
    return caught


def flood(host, target, mbit, seconds):
    """Fills a queue of that many seconds at once, as another program's upload would."""
    host.shape("eth0", mbit, queue_seconds=seconds + 2)
    with socket.socket(type=socket.SOCK_DGRAM) as other:
        other.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, 2**24)
        for _ in range(round((72 * 1024 + mbit * 125_000 * seconds) / 1400)):
            other.sendto(bytes(1400), (target.address, 9))


def reduce_over_streams(rank, streams, change, count, options):
    fix_streams(streams)
    return reduce_and_leave(rank, change, count, options)


@pytest.mark.parametrize(("seconds", "streams"), [(4, 1), (4, 4), long(15, 1), long(15, 4)])
def test_a_queue_may_fill_at_once(cluster, seconds, streams):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    change = partial(flood, a, b, 1, seconds)
    assert hosts.run(reduce_over_streams, [a, b], streams, change, 20_000, {}) == [[], []]


@pytest.mark.parametrize(
    ("queue_seconds", "streams"), [(0.05, 4), (5, 1), long(0.05, 1), long(5, 4)]
)
def test_one_piece_may_take_longer_than_peer_timeout(cluster, queue_seconds, streams):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    change = partial(a.shape, "eth0", 0.5, queue_seconds)
    options = {"peer_timeout": 2}
    assert hosts.run(reduce_over_streams, [a, b], streams, change, 130_000, options) == [[], []]


def send_and_end(rank, change, destroy):
    """The runner's ranks end by os._exit."""
    join_and_then(rank, change)
    dist.broadcast(tensor := data(rank, 25_000), 0)
    same(tensor, data(0, 25_000))
    if destroy:
        dist.destroy_process_group()


def throttle(host):
    host.shape("eth0", 0.14)
    with socket.socket(type=socket.SOCK_DGRAM) as other:  # uses up the free burst
        for _ in range(52):
            other.sendto(bytes(1400), ("10.0.0.2", 9))


@pytest.mark.parametrize("destroy", [False, long(True)])
def test_a_rank_may_end_seconds_before_its_last_bytes_arrive(cluster, destroy):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    assert hosts.run(send_and_end, [a, b], partial(throttle, a), destroy) == [None, None]


def refuse(host, seconds):
    rule = 'iifname != "lo" meta l4proto tcp tcp flags & rst == 0 reject with tcp reset'
    host.nft(f"table inet wall {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}")
    time.sleep(seconds)
    mend(host)


def test_a_firewall_that_refuses_for_a_while_is_no_death(cluster):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    told = hosts.run(reduce_and_leave, [a, b], partial(refuse, b, 3), 9, {})
    assert all("nothing was lost" in text for texts in told for text in texts)


def be_killed_far_away(rank, change):
    join_and_then(rank, change, peer_timeout=3600)
    for _ in range(3):
        reduce_and_check(rank, 9)
    if rank == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


@pytest.mark.long
def test_all_name_a_rank_that_is_killed_far_away(cluster):
    a, b = cluster.hosts(2)
    change = partial(cluster.long_switch([a, b]).set, 2)
    results = hosts.outcomes(be_killed_far_away, [a, a, a, b], change, deadline=90)[:3]
    assert {(type(result.error), result.error.ranks) for result in results} == {
        (PeerLostError, (3,))
    }

"""Small calls across hosts go straight to every rank, judged by who gets bytes from whom."""

import json

import pytest
import torch
import torch.distributed as dist
from harness import hosts
from harness.ranks import join_ring

from lightning_ringstrategy import _core
from lightning_ringstrategy.backend.bootstrap import delays
from lightning_ringstrategy.backend.group import Purpose

KIB = 1024
SMALL, MEDIUM = 8 * KIB, 100 * KIB
FAR = 0.04


def count_arrivals(host, peers):
    """Heartbeats and acknowledgements are shorter than the packets that count."""
    rules = "".join(f"ip saddr {peer.address} meta length > 600 counter; " for peer in peers)
    chain = f"chain input {{ type filter hook input priority 1; {rules}}}"
    host.nft(f"table inet tally {{ {chain}; }}")


def arrivals(host):
    listed = json.loads(host.run("nft", "--json", "list", "table", "inet", "tally"))["nftables"]
    return [entry["rule"]["expr"][-1]["counter"]["bytes"] for entry in listed if "rule" in entry]


def noise(rank, size):
    return torch.randn(size // 4, generator=torch.Generator().manual_seed(rank))


def make_calls(rank, placement):
    """For each call, its result, and how many copies of the message each rank sent to this one."""
    join_ring()
    world, size = dist.group.WORLD, len(placement)
    subgroup = dist.new_group()
    count_arrivals(placement[rank], placement)

    def gather(data):
        joined = world.gather_bytes(data.numpy().tobytes(), Purpose.MESSAGE)
        assert joined == b"".join(noise(other, SMALL).numpy().tobytes() for other in range(size))

    calls = {
        "gather": (SMALL, gather),
        "broadcast": (SMALL, lambda data: dist.broadcast(data, 1)),
        "sum": (SMALL, lambda data: dist.all_reduce(data, group=subgroup)),
        "average": (MEDIUM, lambda data: world.start_average([data])()),
    }
    seen = {}
    for name, (length, call) in calls.items():
        before = arrivals(placement[rank])
        dist.barrier()
        call(data := noise(rank, length))
        dist.barrier()
        pairs = zip(before, arrivals(placement[rank]), strict=True)
        seen[name] = data, [round((now - then) / length * 2) / 2 for then, now in pairs]
    dist.destroy_process_group()
    return seen


@pytest.fixture(scope="module")
def runs():
    with hosts.cluster() as cluster:
        placement = cluster.hosts(4)
        delay = cluster.long_switch(placement, round_trip=FAR)
        far = hosts.run(make_calls, placement, placement)
        delay.set(0)
        for host in placement:
            host.nft("flush ruleset")
        placement[3].drop(f"ip saddr {placement[1].address}")
        return {"far": far, "walled": hosts.run(make_calls, placement, placement)}


def test_each_rank_hears_from_every_other_in_one_hop(runs):
    for rank, seen in enumerate(runs["far"]):
        for name in "gather", "sum", "average":
            assert seen[name][1] == [source != rank for source in range(4)], name
        assert seen["broadcast"][1] == [source == 1 != rank for source in range(4)]


def test_hosts_that_cannot_all_reach_each_other_keep_to_the_ring(runs):
    for rank, seen in enumerate(runs["walled"]):
        for name, copies in ("gather", 3), ("sum", 3), ("average", 1.5):
            assert seen[name][1] == [copies * ((source + 1) % 4 == rank) for source in range(4)]


def test_the_bits_do_not_depend_on_the_way(runs):
    expected = {
        "broadcast": noise(1, SMALL),
        "sum": sum(noise(rank, SMALL) for rank in range(4)),
        "average": sum(noise(rank, MEDIUM) for rank in range(4)) / 4,
    }
    for name, answer in expected.items():
        first, *others = (seen[name][0] for run in runs.values() for seen in run)
        torch.testing.assert_close(first, answer)
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(("ranks", "hops"), [(2, 1), (8, 1), (9, 2), (64, 2), (65, 3), (300, 3)])
def test_news_from_all_ranks_takes_a_logarithmic_number_of_hops(ranks, hops):
    rounds = _core.shortcut_rounds(ranks)
    heard = {0}
    for distances in rounds:
        heard |= {(rank + distance) % ranks for rank in heard for distance in distances}
    assert (len(heard), len(rounds)) == (ranks, hops)


def everywhere(seconds):
    return {
        (near, far): delays.Hop(seconds, 1e8) for near in "abcd" for far in "abcd" if near != far
    }


def test_a_longer_delay_makes_more_calls_small():
    near, far, farther = (delays.shortcut_bytes("abcd", everywhere(s)) for s in (1e-4, 0.02, 1))
    assert SMALL < near < 16 * KIB < 256 * KIB < far < farther == 512 * KIB
    assert delays.shortcut_bytes("aabb", everywhere(0.02)) < MEDIUM
    assert delays.shortcut_bytes("aaaa", everywhere(0.02)) == 0

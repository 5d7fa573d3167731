"""Several cables and the hierarchy, judged by the kernel's counts of bytes."""

import pytest
import torch
import torch.distributed as dist
from harness import hosts
from harness.ranks import join_ring

BYTES = 8 * 2**20
CABLES = ["eth0", "eth1"]


@pytest.fixture
def cluster():
    with hosts.cluster() as made:
        yield made


def count_bytes(rank, placement, compression, options):
    """What each of its host's interfaces sends during one call, in units of the message."""
    join_ring(**options)
    host, pattern = placement[rank], torch.arange(BYTES / 4) % 251
    data = pattern + 32 * rank
    before = {name: host.sent(name) for name in host.addresses}
    dist.barrier()
    total = len(placement) * pattern + 32 * sum(range(len(placement)))
    if compression:
        dist.group.WORLD.start_average([data], compression)()
        assert (len(placement) * data - total).abs().max() < (
            0.15 if compression == "int4" else 0.02
        ) * total.max()
    else:
        dist.all_reduce(data)
        assert torch.equal(data, total)
    dist.barrier()
    sent = [(host.sent(name) - start) / BYTES for name, start in before.items()]
    dist.destroy_process_group()
    return sent


def traffic(placement, compression=None, **options):
    return hosts.run(count_bytes, placement, placement, compression, options)


@pytest.mark.parametrize(("mbits", "low", "high"), [((200, 200), 0.25, 0.75), ((200, 20), 0, 0.25)])
def test_listed_cables_share_one_call_by_what_they_can_take(cluster, mbits, low, high):
    a, b = cluster.hosts(2)
    for mbit in mbits:
        cluster.cable(a, b, mbit=mbit)
    for first, second in traffic([a, b], interfaces=CABLES):
        assert 1 < first + second < 1.2
        assert low < second < high


def test_listed_cables_on_one_subnet_share_one_call(cluster):
    a, b = cluster.hosts(2)
    for index, name in enumerate(CABLES):
        cluster.cable(a, b, mbit=200, subnet="")
        for number, host in enumerate([a, b], 1):
            host.addresses[name] = f"10.0.0.{10 * index + number}"
            host.ip(f"address add {host.addresses[name]}/24 dev {name}")
    for sent in traffic([a, b], interfaces=["10.0.0.0/24"]):
        assert min(sent) > 0.25


def test_unlisted_cables_are_not_shared(cluster):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    cluster.cable(a, b)
    for sent in traffic([a, b]):
        assert min(sent) < 0.1 < 1 < max(sent)


@pytest.mark.parametrize(
    ("seats", "topology", "share"),
    [
        ((0, 0, 1), "auto", 1),
        ((0, 1, 0), "hierarchical", 1),
        ((0, 1, 0), "ring", 4 / 3),
        ((0, 1, 0, 1), "auto", 1),
    ],
)
def test_the_hierarchy_crosses_the_network_once(cluster, seats, topology, share):
    both = cluster.hosts(2)
    cluster.cable(*both)
    for (sent,) in traffic([both[seat] for seat in seats], topology=topology):
        assert share < sent < 1.15 * share


@pytest.mark.parametrize(
    ("compression", "share"), [("bf16", 1 / 2), ("int8", 1 / 4), ("int4", 17 / 128)]
)
def test_compression_shrinks_what_the_hierarchy_sends(cluster, compression, share):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    for (sent,) in traffic([a, a, b], compression):
        assert share < sent < 1.2 * share

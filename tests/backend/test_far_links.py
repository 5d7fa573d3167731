"""A far link gets a wider window and more connections, and the same bits."""

import re

import torch
import torch.distributed as dist
from harness import hosts
from harness.ranks import join_ring

from lightning_ringstrategy.backend.bootstrap import delays

MIB = 2**20


def noise(rank):
    return torch.randn(2 * MIB, generator=torch.Generator().manual_seed(rank))


def reduce_and_look(rank, placement):
    """The sum, and how many of its host's connections have carried a share of it."""
    join_ring()
    dist.all_reduce(data := noise(rank))
    sent = re.findall(r"bytes_acked:(\d+)", placement[rank].run("ss", "--tcp", "--info"))
    dist.barrier()
    dist.destroy_process_group()
    return data.numpy().tobytes(), sum(int(count) > MIB / 4 for count in sent)


def test_a_far_link_takes_several_connections_and_gives_the_same_bits():
    with hosts.cluster() as cluster:
        a, b = cluster.hosts(2)
        delay = cluster.long_switch([a, b])
        near = hosts.run(reduce_and_look, [a, a, b], [a, a, b])
        delay.set(0.06)
        far = hosts.run(reduce_and_look, [a, a, b], [a, a, b])
    (result,) = {result for result, _ in near + far}
    found = torch.frombuffer(bytearray(result), dtype=torch.float32)
    torch.testing.assert_close(found, sum(map(noise, range(3))))
    assert all(connections >= 3 for _, connections in far)


def sized(seconds, gbit):
    hop = delays.Hop(seconds, gbit * 1e9 / 8)
    window = delays.window_bytes("ab", {("a", "b"): hop, ("b", "a"): hop})
    return window, delays.streams(window)


def test_the_window_follows_the_bytes_in_flight():
    assert sized(0.0005, 100) == (0, 1)
    assert sized(0.02, 0.1) == (500_000, 1)
    assert sized(0.06, 1) == (15_000_000, 4)
    assert sized(1, 10) == (32 * MIB, 8)
    assert delays.window_bytes("ab", {}) == 0

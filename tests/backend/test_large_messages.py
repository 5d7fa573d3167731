"""Messages at their real sizes, repeatable bits, and long runs of mixed calls."""

import random
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import releases
from harness.collective_checks import blank, data, same, total
from harness.ranks import join_ring, run, shrink_pieces

TRANSPORTS = ("shm", "tcp")
PERIOD = 1_000_003  # a prime, so that no misplaced piece or block lands on its own values


def tiles(tensor):
    return enumerate(tensor.split(PERIOD))


def fill(tensor, rank):
    pattern = data(rank, PERIOD)
    for index, tile in tiles(tensor):
        torch.add(pattern[: len(tile)], index, out=tile)
    return tensor


def reduce_large(rank, transport, size, count):
    """Returns the tiles that are wrong after an all-reduce, and after a broadcast."""
    join_ring(transport=transport)
    tensor = fill(torch.empty(count), rank)

    def wrong(pattern, step):
        return [n for n, tile in tiles(tensor) if not tile.equal(pattern[: len(tile)] + n * step)]

    dist.all_reduce(tensor)
    reduced = wrong(total(size, PERIOD), size)
    dist.broadcast(fill(tensor, rank), 1)
    return reduced, wrong(data(1, PERIOD), 1)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_97_569_536_bytes_that_hung_a_transformer(transport):
    assert run(reduce_large, 2, transport, 2, 97_569_536 // 4) == [([], [])] * 2


@pytest.mark.long
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_message_over_2_gib(transport):
    assert run(reduce_large, 2, transport, 2, 2**29 + 12_345, deadline=600) == [([], [])] * 2


def shared_bytes():
    lines = Path("/proc/self/maps").read_text().splitlines()
    ranges = [line.split()[0].split("-") for line in lines if "memfd:lightning-ring" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in ranges)


def peak_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def memory_after_each_size(rank, transport):
    join_ring(transport=transport)
    whole, half = torch.ones(2**25), torch.ones(2**24)
    figures = []
    for count in (2**20, 2**24):
        dist.all_reduce(whole[: 2 * count])
        releases.reduce_scatter_single(half[:count], whole[: 2 * count])
        releases.all_gather_single(whole[: 2 * count], half[:count])
        figures.append((shared_bytes(), peak_bytes()))
    return figures


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_staging_does_not_grow_with_the_message(transport):
    for (shared, peak), (shared_later, peak_later) in run(memory_after_each_size, 2, transport):
        assert shared_later == shared < 2**24
        assert (shared > 0) == (transport == "shm")
        assert peak_later - peak < 2**24  # the message grew by 120 MiB


def noise(rank, count, dtype):
    return torch.randn(count, generator=torch.Generator().manual_seed(rank)).to(dtype)


def rounded_sums(rank):
    shrink_pieces()
    sums = {}
    for transport in TRANSPORTS:
        for topology in ("ring", "bidirectional"):
            join_ring(transport=transport, topology=topology)
            for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
                for count in (4, 3001):
                    tensor = noise(rank, count, dtype)
                    dist.all_reduce(tensor, async_op=True).wait()
                    sums[transport, topology, dtype, count] = tensor
            dist.destroy_process_group()
    return sums


def test_every_rank_and_a_rerun_have_the_same_bits():
    """On three ranks: the sum of two does not depend on their order."""
    first, *others = run(rounded_sums, 3) + run(rounded_sums, 3)
    for key, tensor in first.items():
        *_, dtype, count = key
        exact = sum(noise(rank, count, dtype).double() for rank in range(3))
        assert (tensor - exact).abs().max() < 16 * torch.finfo(dtype).eps, key
        for other in others:
            assert other[key].view(torch.uint8).equal(tensor.view(torch.uint8)), key


def start_call(choose, group, salt):
    """Starts a random call. Returns its Work, if any, its output and what that should become."""
    rank, size = group.rank(), group.size()
    kind = choose.randrange(6)
    count, root = int(2 ** choose.uniform(0, 11)) - 1, choose.randrange(size)
    options = {"group": group, "async_op": choose.random() < 0.6}
    step = 1 + (choose.randrange(3) == rank)
    own = blank(step * count)[::step].copy_(data(rank, count, salt))
    if kind == 0:
        return dist.all_reduce(own, **options), own, total(size, count, salt)
    if kind == 1:
        return dist.broadcast(own, group_src=root, **options), own, data(root, count, salt)
    if kind == 2:
        whole = blank(size * count)
        expected = torch.cat([data(other, count, salt) for other in range(size)])
        return releases.all_gather_single(whole, own, **options), whole, expected
    rows = torch.stack([data(n, size * count, salt).view(size, count) for n in range(size)])
    if kind == 3:
        work = releases.reduce_scatter_single(own, rows[rank].flatten(), **options)
        return work, own, rows[:, rank].sum(0)
    if kind == 4:
        whole = blank(size, count)
        return dist.all_to_all_single(whole, rows[rank], **options), whole, rows[:, rank]
    work = dist.irecv(own, group=group, group_src=(rank - 1) % size, tag=salt)
    dist.send(rows[rank, 0], group=group, group_dst=(rank + 1) % size, tag=salt)
    return work, own, rows[rank - 1, 0]


def soak(rank, transport, seed, calls):
    choose = random.Random(seed)
    shrink_pieces(piece_bytes=choose.choice((64, 256, 1000)), slots=choose.choice((2, 3, 4)))
    join_ring(transport=transport, topology=choose.choice(("ring", "bidirectional")))
    groups = dist.group.WORLD, dist.new_group()
    pending, checked = [], 0
    for call in range(calls):
        pending.append((*start_call(choose, choose.choice(groups), call), call))
        if choose.random() < 0.2 or call == calls - 1:
            for work, found, expected, note in reversed(pending):
                assert work is None or work.wait()
                same(found, expected, f"call {note}")
            checked += len(pending)
            pending.clear()
    dist.destroy_process_group()
    return checked


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("size", "calls"),
    [(3, 200), *(pytest.param(size, 2000, marks=pytest.mark.long) for size in (2, 3, 4, 5))],
)
def test_a_soak_of_mixed_calls(transport, size, calls):
    assert run(soak, size, transport, size + calls, calls, deadline=900) == [calls] * size

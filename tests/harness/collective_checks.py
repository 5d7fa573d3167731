"""The table of checks that every transport, topology and number of ranks must pass.

Each check runs on every rank. Any rank can work out any other's data, and so the answer.
"""

import time
import traceback

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _coalescing_manager
from torch.multiprocessing.reductions import StorageWeakRef

from harness import releases

CHECKS = {}

# Nothing, fewer than the ranks, one small hop, and enough to wrap the shrunk slots many times.
COUNTS = (0, 1, 2, 7, 64, 1021)


def check(function):
    CHECKS[function.__name__] = function
    return function


def run_table(rank, size, rejoin):
    """Runs every check in the default group, and destroys it. Returns the failures by name."""
    failures = {}
    for name, function in CHECKS.items():
        try:
            function(rank, size)
            dist.barrier()
        except Exception:
            failures[name] = f"rank {rank}: {traceback.format_exc()}"
            # The peers fail in this check too, at its barrier if not before, and all start afresh.
            dist.group.WORLD.abort()
            dist.destroy_process_group()
            rejoin()
    dist.destroy_process_group()
    return failures


def data(rank, count, salt=0):
    """Whole numbers, so that sums are exact in any order."""
    generator = torch.Generator().manual_seed(rank * 100_003 + salt)
    return torch.randint(-50_000, 50_000, (count,), generator=generator).float()


def total(size, count, salt=0):
    return sum(data(rank, count, salt) for rank in range(size))


def blank(*shape):
    return torch.full(shape, torch.nan)


def same(found, expected, note=""):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=lambda text: f"{note} {text}")


@check
def all_reduce(rank, size):
    for count in (*COUNTS, *range(3, 70, 3)):
        tensor = data(rank, count)
        dist.all_reduce(tensor)
        same(tensor, total(size, count), count)
    scalar = torch.tensor(rank + 1)
    dist.all_reduce(scalar)
    assert scalar == size * (size + 1) // 2


@check
def all_reduce_coalesced(rank, size):
    for counts in (COUNTS, (1, 0, 2), (0,)):
        tensors = [data(rank, count, count) for count in counts]
        with _coalescing_manager():
            for tensor in tensors:
                dist.all_reduce(tensor)
        same(tensors, [total(size, count, count) for count in counts])


@check
def reduce_to_each_root(rank, size):
    for root in range(size):
        for count in COUNTS:
            tensor = data(rank, count)
            dist.reduce(tensor, root)
            same(tensor, total(size, count) if rank == root else data(rank, count), (root, count))


@check
def broadcast(rank, size):
    for root in range(size):
        for count in COUNTS:
            tensor = data(rank, count)
            dist.broadcast(tensor, root)
            same(tensor, data(root, count), (root, count))


@check
def broadcast_of_several_dtypes(rank, size):
    def mixed(rank):
        return [data(rank, 3) > 0, data(rank, 99).double(), data(rank, 0), data(rank, 10)[::2]]

    tensors, options = mixed(rank), dist.BroadcastOptions()
    options.rootRank = size - 1
    dist.group.WORLD.broadcast(tensors, options).wait()
    same(tensors, mixed(size - 1))


@check
def all_gather(rank, size):
    uneven = [(other * 101) % 202 + other // 2 for other in range(size)]
    for counts in (*([count] * size for count in COUNTS), uneven):
        parts = [blank(count) for count in counts]
        dist.all_gather(parts, data(rank, counts[rank]))
        same(parts, [data(other, count) for other, count in enumerate(counts)], counts)


@check
def all_gather_single(rank, size):
    for count in COUNTS:
        whole = blank(size, count)
        releases.all_gather_single(whole, data(rank, count))
        same(whole, torch.stack([data(other, count) for other in range(size)]), count)


@check
def all_gather_sends_both_halves_of_each_block(rank, size):
    """A two-way all-gather once left the second lane's half of every block unsent."""
    for count in (2, 3, 256, 257):
        whole = blank(size, count)
        releases.all_gather_single(whole, data(rank, count))
        for other, block in enumerate(whole):
            same(block.chunk(2), data(other, count).chunk(2), (other, count))


@check
def all_gather_coalesced(rank, size):
    def mixed(rank):
        return [data(rank, 7), data(rank, 0), data(rank, 131, 1).long(), data(rank, 3) > 0]

    wholes = [part.new_zeros(size * len(part)) for part in mixed(rank)]
    with _coalescing_manager():
        for whole, part in zip(wholes, mixed(rank), strict=True):
            releases.all_gather_single(whole, part)
    same(wholes, [torch.cat(parts) for parts in zip(*map(mixed, range(size)), strict=True)])

    lists = [[torch.zeros_like(part) for part in mixed(rank)] for _ in range(size)]
    dist.group.WORLD.allgather_coalesced(lists, mixed(rank)).wait()
    same(lists, [mixed(other) for other in range(size)])


@check
def reduce_scatter(rank, size):
    uneven = [(other * 101) % 202 + other // 2 for other in range(size)]
    for counts in (*([count] * size for count in COUNTS), uneven):
        parts = [data(rank, count, owner) for owner, count in enumerate(counts)]
        own = blank(counts[rank])
        dist.reduce_scatter(own, parts)
        same(own, total(size, counts[rank], rank), counts)
        same(parts, [data(rank, count, owner) for owner, count in enumerate(counts)], "inputs")


@check
def reduce_scatter_single(rank, size):
    for count in COUNTS:
        own = blank(count)
        releases.reduce_scatter_single(own, data(rank, size * count))
        same(own, total(size, size * count).view(size, count)[rank], count)


@check
def reduce_scatter_coalesced(rank, size):
    owns = [blank(count) for count in COUNTS]
    with _coalescing_manager(async_ops=True) as manager:
        for own in owns:
            releases.reduce_scatter_single(own, data(rank, size * len(own), len(own)))
    manager.wait()
    same(owns, [total(size, size * n, n).view(size, n)[rank] for n in COUNTS])


@check
def gather(rank, size):
    for root in range(size):
        for count in COUNTS:
            parts = [blank(count) for _ in range(size)] if rank == root else None
            dist.gather(data(rank, count), parts, root)
            if rank == root:
                same(parts, [data(other, count) for other in range(size)], count)


@check
def scatter(rank, size):
    for root in range(size):
        for count in COUNTS:
            own = blank(count)
            parts = [data(root, count, owner) for owner in range(size)] if rank == root else None
            dist.scatter(own, parts, root)
            same(own, data(root, count, rank), (root, count))


@check
def all_to_all(rank, size):
    def message(sender, receiver):
        return data(sender, COUNTS[(sender + 2 * receiver + 5) % len(COUNTS)], receiver)

    expected = [message(other, rank) for other in range(size)]
    parts = [blank(len(part)) for part in expected]
    dist.all_to_all(parts, [message(rank, other) for other in range(size)])
    same(parts, expected)


@check
def all_to_all_single(rank, size):
    for count in COUNTS:
        whole = blank(size * count)
        dist.all_to_all_single(whole, torch.cat([data(rank, count, to) for to in range(size)]))
        same(whole, torch.cat([data(other, count, rank) for other in range(size)]), count)


@check
def all_to_all_uneven_splits(rank, size):
    def rows(sender, receiver):
        return data(sender, 3 * 17 * ((sender + 2 * receiver + 1) % 4), receiver).view(-1, 3)

    sent = [rows(rank, other) for other in range(size)]
    expected = [rows(other, rank) for other in range(size)]
    whole = blank(sum(map(len, expected)), 3)
    dist.all_to_all_single(whole, torch.cat(sent), list(map(len, expected)), list(map(len, sent)))
    same(whole, torch.cat(expected))


@check
def barrier(rank, size):
    store = dist.distributed_c10d._get_default_store()
    for turn in range(5):
        store.add(f"arrived/{turn}", 1)
        dist.barrier()
        assert store.add(f"arrived/{turn}", 0) == size


@check
def send_and_recv(rank, size):
    for count in COUNTS:
        for sender, receiver in ((0, size - 1), (size - 1, size // 2 - 1)) if size > 1 else ():
            if rank == sender:
                dist.send(data(rank, count), receiver)
            elif rank == receiver:
                tensor = blank(count)
                assert dist.recv(tensor, sender) == sender
                same(tensor, data(sender, count), count)


@check
def tags_out_of_order(rank, size):
    if size > 1:
        before, after = (rank - 1) % size, (rank + 1) % size
        tags = (5, 6, 5, 7)
        sends = [dist.isend(data(rank, 300, n), after, tag=tag) for n, tag in enumerate(tags)]
        for n in (3, 0, 1, 2):  # those of one tag keep their order
            tensor = blank(300)
            dist.recv(tensor, before, tag=tags[n])
            same(tensor, data(before, 300, n))
        assert all(work.wait() for work in sends)


@check
def recv_from_any_source(rank, size):
    if rank:
        dist.send(data(rank, 200), 0, tag=9)
        return
    tensors = [blank(200) for _ in range(1, size)]
    found = {dist.recv(tensor, tag=9): tensor for tensor in tensors}
    same(found, {other: data(other, 200) for other in range(1, size)})


@check
def batch_isend_irecv(rank, size):
    found = {other: blank(500) for other in range(size) if other != rank}
    calls = [dist.P2POp(dist.isend, data(rank, 500, other), other) for other in found]
    calls += [dist.P2POp(dist.irecv, tensor, other) for other, tensor in found.items()]
    for work in dist.batch_isend_irecv(calls) if calls else ():
        work.wait()
    same(found, {other: data(other, 500, rank) for other in found})


@check
def objects(rank, size):
    things = [{"rank": other, "text": "x" * 97 * other} for other in range(size)]
    root = size - 1
    found = [None] * size
    dist.all_gather_object(found, things[rank])
    assert found == things

    found = [None] * size if rank == root else None
    dist.gather_object(things[rank], found, root)
    assert found == (things if rank == root else None)

    found = [things[rank], rank]
    dist.broadcast_object_list(found, root)
    assert found == [things[root], root]

    found = [None]
    dist.scatter_object_list(found, things if rank == root else None, root)
    assert found == [things[rank]]

    if rank == root != 0:
        dist.send_object_list([things[root]], 0)
    elif rank == 0 != root:
        dist.recv_object_list(found, root)
        assert found == [things[root]]


@check
def async_calls_waited_in_reverse(rank, size):
    tensors = [data(rank, count, count) for count in COUNTS]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    for work, tensor, count in reversed(list(zip(works, tensors, COUNTS, strict=True))):
        assert work.wait()
        assert work.is_completed()
        assert work.is_success()
        same(tensor, total(size, count, count))


@check
def is_completed_delivers_without_a_wait(rank, size):
    tensor = data(rank, 600)
    work = dist.all_reduce(tensor[::2], async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    same(tensor[::2], total(size, 600)[::2])


@check
def futures(rank, size):
    def reduce_again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    future = dist.all_reduce(data(rank, 600)[::2], async_op=True).get_future()
    same(future.then(reduce_again).wait(), total(size, 600)[::2] * size)
    if size > 1:
        future = dist.irecv(blank(100), (rank - 1) % size).get_future()
        dist.send(data(rank, 100), (rank + 1) % size)
        same(future.wait(), [data((rank - 1) % size, 100)])


@check
def a_dropped_work(rank, size):
    kept = data(rank, 600)
    dist.all_reduce(kept[::2], async_op=True)
    dist.all_reduce(data(rank, 5000), async_op=True)
    bystanders = [blank(5000) for _ in range(4)]  # would take over memory that was freed
    dist.all_reduce(torch.zeros(1))
    same(kept[::2], total(size, 600)[::2])
    assert all(tensor.isnan().all() for tensor in bystanders)


@check
def a_finished_call_lets_go_of_its_tensors(rank, size):
    tensor = data(rank, 600)
    memory = StorageWeakRef(tensor.untyped_storage())
    dist.all_reduce(tensor, async_op=True).wait()
    del tensor
    assert memory.expired()

"""Making and destroying groups, and what they leave behind."""

import ctypes
import gc
import os
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import releases
from harness.collective_checks import blank, data, same, total
from harness.ranks import join_ring, run

from lightning_ringstrategy import RingOptions
from lightning_ringstrategy.backend.group import current_fault
from lightning_ringstrategy.backend.other_threads import is_alone
from lightning_ringstrategy.errors import PeerLostError, RingError


def check_sum(rank, size, salt=0):
    tensor = data(rank, 300, salt)
    dist.all_reduce(tensor)
    same(tensor, total(size, 300, salt))


def resources():
    with open("/proc/self/maps") as maps:
        mappings = maps.read().count("lightning-ring")
    counts = {kind: len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")}
    return {**counts, "mappings": mappings}


def settled(expected):
    """The kernel lists a thread for a moment after it has been joined."""
    deadline = time.monotonic() + 10
    while not expected.items() <= (found := resources()).items() and time.monotonic() < deadline:
        time.sleep(0.01)
    return found


def use_subsets(rank):
    join_ring()
    for members in ([0, 2], [3, 1, 2], [1], [0, 1, 2, 3]):
        group = dist.new_group(members, sort_ranks=False)
        if rank not in members:
            assert group == dist.GroupMember.NON_GROUP_MEMBER
            continue
        assert (dist.get_backend(group), group.rank()) == ("ring", members.index(rank))
        whole, tensor = blank(len(members), 99), data(rank, 99)
        releases.all_gather_single(whole, tensor, group)
        same(whole, torch.stack([data(member, 99) for member in members]))
        dist.broadcast(tensor, members[-1], group)
        same(tensor, data(members[-1], 99))
        if rank == members[0] != members[-1]:
            assert dist.recv(tensor, group=group) == members[-1]
        elif rank == members[-1] != members[0]:
            dist.send(tensor, members[0], group)
        dist.destroy_process_group(group)
    check_sum(rank, 4)
    return True


def test_subsets_of_the_ranks():
    assert all(run(use_subsets, 4))


def use_subsets_under_gloo(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    blamed = []
    for members, transport in ([1, 2], "shm"), ([3, 0, 2], "tcp"):
        options = RingOptions(transport=transport, timeout=60)
        group = dist.new_group(members, backend="ring", pg_options=options, sort_ranks=False)
        if rank in members:
            dist.all_reduce(tensor := data(rank, 99), group=group)
            same(tensor, sum(data(member, 99) for member in members))
            with pytest.raises(RingError) as caught:
                dist.all_reduce(torch.ones(1 + (rank == 2)), group=group)
            blamed.append(caught.value.ranks)
    dist.barrier()
    return blamed


def test_ring_subgroups_of_a_gloo_world_name_its_ranks():
    assert run(use_subsets_under_gloo, 4) == [[(2,)], [(1, 2)], [(1, 2), (2,)], [(2,)]]


def cross_two_groups(rank):
    join_ring()
    groups, tensors = [dist.new_group(), dist.new_group()], [data(rank, 50, n) for n in (0, 1)]
    order = (rank, 1 - rank)
    for work in [dist.all_reduce(tensors[n], group=groups[n], async_op=True) for n in order]:
        work.wait()
    return tensors


def test_groups_progress_independently():
    same(run(cross_two_groups, 2), [[total(2, 50, n) for n in (0, 1)]] * 2)


def settings_of_subgroups(rank):
    os.environ["LIGHTNING_RING_TOPOLOGY"] = "bidirectional"
    dist.init_process_group(
        "ring", timeout=timedelta(seconds=77), pg_options=RingOptions(transport="TCP")
    )
    os.environ["LIGHTNING_RING_TOPOLOGY"] = "ring"
    inherited = dist.new_group()
    assert resources()["mappings"] == 0
    own = dist.new_group(timeout=timedelta(seconds=88), pg_options=RingOptions(transport="shm"))
    assert resources()["mappings"] > 0
    settings = [group.settings for group in (dist.group.WORLD, inherited, own)]
    return [(each.transport, each.topology, each.timeout.seconds) for each in settings]


def test_subgroups_inherit_the_options_they_do_not_set():
    expected = [("tcp", "bidirectional", 77)] * 2 + [("shm", "bidirectional", 88)]
    assert run(settings_of_subgroups, 2) == [expected] * 2


def init_again(rank, path):
    store = {"store": dist.FileStore(path, 3), "rank": rank, "world_size": 3} if path else {}
    for turn in range(6):
        time.sleep(0.05 * (turn % 3 == rank))  # each rank in turn leaves the others the old keys
        options = RingOptions(transport=("shm", "tcp")[turn % 2], timeout=60)
        dist.init_process_group("ring", pg_options=options, **store)
        dist.barrier(dist.new_group())
        check_sum(rank, 3, turn)
        dist.destroy_process_group()
    return True


def test_init_after_destroy_on_one_port():
    assert all(run(init_again, 3, None))


def test_init_after_destroy_among_stale_keys(tmp_path):
    assert all(run(init_again, 3, str(tmp_path / "store")))


def alone(rank):
    before = resources()
    dist.init_process_group("ring", store=dist.HashStore(), rank=0, world_size=1)
    check_sum(0, 1)
    future = dist.all_reduce(data(0, 9), group=dist.new_group(), async_op=True).get_future()
    same(future.wait(), [data(0, 9)])
    return before, resources()


def test_one_rank_opens_nothing():
    [(before, after)] = run(alone, 1)
    assert after == before


def use_everything_then_destroy(rank, transport, path):
    gc.disable()  # destroy must not leave the job to the collector
    store, options = dist.FileStore(path, 2), RingOptions(transport=transport, timeout=60)
    before = resources()
    dist.init_process_group("ring", store=store, rank=rank, world_size=2, pg_options=options)
    group = dist.new_group()
    dist.all_reduce(data(rank, 9), group=group, async_op=True).get_future().wait()
    dist.all_to_all_single(blank(2), data(rank, 2))
    dist.irecv(blank(1), 1 - rank).get_future()  # never matched
    busy = resources()
    store.set(f"counted/{rank}", "")
    store.wait([f"counted/{1 - rank}"])
    dist.destroy_process_group()
    return before, busy, settled(before)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_destroy_leaves_no_descriptor_thread_or_mapping(transport, tmp_path):
    for before, busy, after in run(use_everything_then_destroy, 2, transport, str(tmp_path / "s")):
        assert busy["fd"] > before["fd"]
        assert busy["task"] > before["task"]
        assert after == before


def heap_bytes():
    class Mallinfo(ctypes.Structure):
        _fields_ = [("fields", ctypes.c_size_t * 10)]

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    gc.collect()
    fields = mallinfo().fields
    return fields[4] + fields[7]  # mapped, and in use


def make_many_subgroups(rank, transport):
    def cycle(times):
        for turn in range(times):
            group = dist.new_group()
            group.start_average([torch.ones(100_000)])()
            dist.all_reduce(data(rank, 9), group=group, async_op=True).get_future().wait()
            if turn % 2:
                group.abort()
            dist.destroy_process_group(group)
        dist.barrier()
        return weakref.ref(group.communicator)

    join_ring(transport=transport)
    cycle(40)  # a rank remembers its last 32 groups
    before, heap = resources(), heap_bytes()
    last = cycle(100)
    growth = (heap_bytes() - heap) / 100
    time.sleep(0.2)  # the kernel lists a thread for a moment after it has been joined
    after = resources()
    dist.barrier()
    return before, after, growth, last() is None


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_subgroups_leave_nothing_behind(transport):
    for before, after, growth, freed in run(make_many_subgroups, 2, transport):
        assert all(after[kind] <= before[kind] for kind in before), (before, after)
        assert freed
        assert growth < 500


def abort_with_calls_pending(rank, size, transport):
    join_ring(transport=transport, peer_timeout=1)
    for late, seconds in (None, 0), (0, 1.5), (1, 1.5):
        group = dist.new_group()
        dist.all_reduce(data(rank, 9), group=group)
        if rank == 1:
            dist.all_reduce(torch.ones(3_000_000), group=group, async_op=True)
            group.start_average([torch.ones(9)])
        time.sleep(seconds * (rank == late))
        group.abort()
        dist.destroy_process_group(group)
        check_sum(rank, size)
    return current_fault()


@pytest.mark.parametrize(("size", "transport"), [(2, "shm"), (3, "tcp")])
def test_aborting_a_subgroup_with_calls_pending_leaves_the_default_group_whole(size, transport):
    assert run(abort_with_calls_pending, size, size, transport) == [None] * size


def wait_in_an_aborted_subgroup(rank):
    join_ring(timeout=600)
    group = dist.new_group()
    if rank == 0:
        group.abort()
    else:
        with pytest.raises(PeerLostError, match="has destroyed group") as caught:
            dist.all_reduce(data(rank, 9), group=group)
        assert 0 in caught.value.ranks
    dist.destroy_process_group(group)
    check_sum(rank, 3)
    return current_fault()


def test_a_call_that_waits_for_a_rank_that_has_aborted_the_subgroup_fails():
    assert run(wait_in_an_aborted_subgroup, 3) == [None] * 3


def init_many_times(rank):
    before = resources()
    for _ in range(4):
        join_ring()
        dist.destroy_process_group()
    expected = before if rank else {"task": before["task"] + 1, "mappings": 0}
    return expected, settled(expected)


def test_only_rank_0_keeps_a_store_and_only_one():
    for expected, found in run(init_many_times, 2):
        assert {kind: found[kind] for kind in expected} == expected


def test_a_look_at_the_other_threads_keeps_nothing_of_its_callers():
    def look(tensor):
        is_alone()
        return weakref.ref(tensor)

    gc.disable()
    try:
        held = look(torch.ones(1))
        assert held() is None
    finally:
        gc.enable()


def destroy_with_calls_queued(rank):
    join_ring()
    tensor = data(rank, 600)
    work = dist.all_reduce(tensor[::2], async_op=True)
    work.get_future()
    later = dist.barrier(async_op=True)
    dist.destroy_process_group()
    same(tensor[::2], total(2, 600)[::2])
    return later.get_future().done()


def test_destroy_finishes_queued_calls_and_their_futures():
    assert all(run(destroy_with_calls_queued, 2))


def fork_a_child(rank):
    join_ring()
    dist.all_reduce(torch.ones(3), async_op=True).get_future().wait()  # starts both threads
    if (child := os.fork()) == 0:
        status = 1
        try:
            with pytest.raises(RingError, match="forked"):
                dist.all_reduce(torch.ones(3))
            dist.destroy_process_group()
            gc.collect()
            dist.init_process_group("ring", store=dist.HashStore(), rank=0, world_size=1)
            check_sum(0, 1)
            status = 0
        finally:
            os._exit(status)
    for _ in range(3000):
        if (ended := os.waitpid(child, os.WNOHANG))[0]:
            check_sum(rank, 2)
            return ended[1]
        time.sleep(0.01)
    os.kill(child, 9)
    return "the child hung"


def test_a_forked_child_is_refused_and_harms_nothing():
    assert run(fork_a_child, 2) == [0, 0]

"""A rank that runs out of file descriptors says how many it needs, and blames no other."""

import os
import re
import resource
import time
from contextlib import suppress

import pytest
import torch.distributed as dist
from harness.collective_checks import blank, data, same
from harness.ranks import join_ring, outcomes, run

from lightning_ringstrategy import PeerLostError, RingError, _core
from lightning_ringstrategy.backend.bootstrap.descriptors import enough_descriptors
from lightning_ringstrategy.backend.bootstrap.store import open_store
from lightning_ringstrategy.options import RingOptions, resolve

LIMIT = 200


def set_limit(count):
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (count, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )


def use_up(*, but=0):
    set_limit(LIMIT)
    taken = []
    with suppress(OSError):
        while True:
            taken.append(os.dup(1))
    for descriptor in taken[:but]:
        os.close(descriptor)


def advised(error):
    assert f"`ulimit -n` allows this process {LIMIT} open files" in str(error), error
    return int(re.search(r"Run `ulimit -n (\d+)`", str(error))[1])


def open_a_link(rank, transport, free, options):
    join_ring(transport=transport, **options)
    dist.barrier()
    if rank == 1:
        time.sleep(0.3)  # for the connections of the heartbeats
        use_up(but=free)
    dist.barrier()
    time.sleep(0.3 * rank)  # or the fault could reach rank 0 in the barrier
    began, busy = time.monotonic(), time.process_time()
    with pytest.raises(RingError) as caught:
        dist.recv(blank(9), 0) if rank else dist.send(data(0, 9), 1)
    return caught.value, (time.process_time() - busy) / max(1, time.monotonic() - began)


@pytest.mark.parametrize(
    ("transport", "free", "options"),
    [
        ("tcp", 0, {"peer_timeout": 1}),
        ("shm", 0, {}),
        pytest.param("tcp", 0, {}, marks=pytest.mark.long),
        *(pytest.param("shm", free, {}, marks=pytest.mark.long) for free in (1, 2)),
    ],
)
def test_a_shortage_in_a_call(transport, free, options):
    (theirs, _), (own, share_of_a_core) = run(open_a_link, 2, transport, free, options)
    assert (type(own), own.ranks) == (RingError, (1,))
    assert advised(own) > LIMIT
    assert (type(theirs), theirs.ranks, str(theirs)) == (PeerLostError, (1,), str(own))
    assert share_of_a_core < 0.5


def fail_at_set_up(rank):
    attempts = {
        "python": lambda: os.pipe(),
        "core": lambda: _core.Listener.local("never-made"),
        "store": lambda: dist.FileStore("/dev/null").set("key", "value"),
    }
    use_up(but=1)
    with pytest.raises(RingError) as early, enough_descriptors(3, 8, at_least=2):
        pytest.fail("it went ahead")
    os.dup(1)
    errors = [early.value]
    for attempt in attempts.values():
        with pytest.raises(RingError) as caught, enough_descriptors(3, 8):
            attempt()
        errors.append(caught.value)
    with pytest.raises(FileNotFoundError), enough_descriptors(3, 8):
        os.stat("no such file")
    set_limit(2 * LIMIT)
    return errors


def test_a_shortage_at_set_up():
    for error in run(fail_at_set_up, 1)[0]:
        assert error.ranks == (3,)
        assert advised(error) > LIMIT


def follow_the_advice(rank, transport, size):
    use_up()
    with pytest.raises(RingError) as caught, enough_descriptors(rank, size):
        os.pipe()
    set_limit(advised(caught.value))
    join_ring(transport=transport, topology="bidirectional")
    for group in dist.group.WORLD, dist.new_group():
        dist.all_to_all_single(found := blank(size), data(0, size), group=group)
        same(found, data(0, size)[rank].expand(size))
    dist.destroy_process_group()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("size", [3, pytest.param(16, marks=pytest.mark.long)])
def test_the_number_that_is_named_is_enough(transport, size):
    assert all(result.returned for result in outcomes(follow_the_advice, size, transport, size))


def join_with_few(rank, start, spare):
    use_up(but=spare)
    with pytest.raises(RingError) as caught:
        start()
    set_limit(2 * LIMIT)
    return caught.value


def serve_a_store():
    open_store("127.0.0.1", int(os.environ["MASTER_PORT"]), 0, 2, resolve(RingOptions()))


def make_a_group():
    dist.init_process_group("ring", store=dist.HashStore(), rank=0, world_size=2)


@pytest.mark.parametrize(("start", "spare"), [(serve_a_store, 5), (make_a_group, 0)])
def test_the_store_and_a_groups_set_up_both_say_so(start, spare):
    assert advised(run(join_with_few, 1, start, spare)[0]) > LIMIT


def open_with_too_few_for_rank_0(rank):
    port, settings = int(os.environ["MASTER_PORT"]), resolve(RingOptions(timeout=20))
    return join_with_few(rank, lambda: open_store("127.0.0.1", port, rank, 3, settings), 17)


def test_ranks_that_share_rank_0s_limit_do_not_wait_for_its_store():
    assert all(advised(error) > LIMIT for error in run(open_with_too_few_for_rank_0, 3))

"""Calls that overlap in time."""

import os
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import ranks, releases

from lightning_ringstrategy import MismatchError, PeerLostError, RingTimeoutError
from lightning_ringstrategy.backend.bootstrap import connection
from lightning_ringstrategy.backend.group import Purpose


def chain(rank):
    ranks.join_ring()
    results = []
    for first, second in (0, 0), (0, 1), (1, 0), (1, 1):
        x = torch.arange(6.0).view(2, 3) + rank
        views = x, x.t()
        if rank:
            time.sleep(0.05)  # rank 0's first call is still in flight at its second
        work = dist.all_reduce(views[first], async_op=True)
        dist.all_reduce(views[second])
        work.wait()
        results.append(x)
    return results


def test_calls_on_one_tensor_happen_in_order_whatever_its_layout():
    for results in ranks.run(chain, 2):
        for x in results:
            assert x.equal(4 * torch.arange(6.0).view(2, 3) + 2)


def gather_bytes(rank, transport):
    ranks.join_ring(transport=transport)
    group, x = dist.group.WORLD, torch.ones(2, 3)
    dist.all_reduce(x.t(), async_op=True)
    for length in 0, 1, 509, 3 << 20:
        expected = b"".join(bytes([each]) * length for each in range(group.size()))
        assert group.gather_bytes(bytes([rank]) * length, Purpose.MESSAGE) == expected
    return x.eq(group.size()).all()


@pytest.mark.parametrize(("size", "transport"), [(1, "shm"), (3, "shm"), (2, "tcp")])
def test_bytes_are_gathered_in_rank_order_behind_earlier_calls(size, transport):
    assert all(ranks.run(gather_bytes, size, transport))


def gather_for_other_purposes(rank):
    ranks.join_ring()
    if rank == 2:  # has no dtype in the core, so only the purpose tells this call apart
        rows = torch.zeros(4, 77, dtype=torch.float8_e5m2)
        releases.all_gather_single(rows, rows[0].clone())
    else:
        purpose = Purpose.ROLL_CALL if rank == 1 else Purpose.MESSAGE
        dist.group.WORLD.gather_bytes(bytes(78 if rank == 3 else 77), purpose)


def test_calls_of_different_purposes_never_match():
    for outcome in ranks.outcomes(gather_for_other_purposes, 4):
        assert isinstance(outcome.error, MismatchError)
        rows = [row.split("  ") for row in str(outcome.error).splitlines()[1:5]]
        assert [row[2] for row in rows] == [
            "the strategy's own message to the other ranks",
            "the strategy's roll call after an exception",
            "all_gather(bytes x 308)",
            "the strategy's own message to the other ranks, of another length",
        ]
        assert "test_ordering.py:" in rows[0][-1]


def standing_receive(rank):
    ranks.join_ring()
    group = dist.new_group(pg_options=ranks.RingOptions(timeout=2))
    if rank:
        with pytest.raises(RingTimeoutError, match="for rank 1"):
            dist.irecv(torch.zeros(1), 0).wait(timedelta(hours=1))  # with no limit, a deadlock
        return
    work = dist.irecv(torch.zeros(1), 1, group)
    time.sleep(2.5)
    assert not work.is_completed()
    with pytest.raises(RingTimeoutError):
        work.wait()


def test_a_posted_receive_has_a_deadline_only_once_it_is_awaited():
    assert ranks.run(standing_receive, 2) == [None, None]


def die_before_new_group(rank, transport):
    ranks.join_ring(transport=transport, timeout=600)
    if rank == 2:
        os._exit(1)
    dist.new_group()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_death_is_noticed_while_a_group_is_being_made(transport):
    first, second, _ = ranks.outcomes(die_before_new_group, 3, transport)
    assert isinstance(first.error, PeerLostError)
    assert second.error.ranks == (2,)


def lose_the_store_before_the_verdict(rank):
    ranks.join_ring(timeout=600)
    if rank == 2:
        os._exit(1)
    with mock.patch.object(connection, "meet", side_effect=PeerLostError("lost the store", [0])):
        dist.new_group()


def test_a_store_that_goes_with_rank_0_does_not_hide_the_first_death():
    first, second, _ = ranks.outcomes(lose_the_store_before_the_verdict, 3)
    assert first.error.ranks == second.error.ranks == (2,)

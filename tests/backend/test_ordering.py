"""Calls that overlap in time."""

import os
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import ranks

from lightning_ringstrategy import PeerLostError, RingTimeoutError
from lightning_ringstrategy.backend.bootstrap import wiring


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
    with mock.patch.object(wiring, "meet", side_effect=PeerLostError("lost the store", [0])):
        dist.new_group()


def test_a_store_that_goes_with_rank_0_does_not_hide_the_first_death():
    first, second, _ = ranks.outcomes(lose_the_store_before_the_verdict, 3)
    assert first.error.ranks == second.error.ranks == (2,)

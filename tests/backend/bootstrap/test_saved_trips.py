"""Where set-up leaves out round trips, it still connects and still names what differs."""

import time

import pytest
import torch.distributed as dist
from harness import hosts
from harness.collective_checks import data, same, total
from harness.fitting import Regression, assert_same, flat, loader, make_trainer, one_process, ring
from harness.ranks import join_ring, run
from set_up import failure, one_error

from lightning_ringstrategy import MismatchError
from lightning_ringstrategy.backend.bootstrap import connection
from lightning_ringstrategy.backend.bootstrap.survey.probes import Prober
from lightning_ringstrategy.backend.bootstrap.survey.store_rounds import StoreRounds


def count_calls(owner, name):
    calls, real = [], getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: calls.append(name) or real(*args, **kwargs))
    return calls


def stop_probing_late(rank):
    rounds, stop = count_calls(StoreRounds, "share"), Prober.__exit__
    if rank == 1:  # whose prober then takes the others' first connections
        Prober.__exit__ = lambda *args: time.sleep(0.3) or stop(*args)
    join_ring()
    dist.all_reduce(tensor := data(rank, 300))
    same(tensor, total(dist.get_world_size(), 300))
    found = dist.group.WORLD.connection.hops
    dist.destroy_process_group()
    return len(rounds), found


@pytest.mark.parametrize(("count", "rounds"), [(2, 2), (4, 3)])
def test_far_hosts_connect_without_waiting_for_every_prober_to_stop(count, rounds):
    with hosts.cluster() as cluster:
        placement = cluster.hosts(count)
        cluster.long_switch(placement, round_trip=0.02)
        results = hosts.run(stop_probing_late, placement)
    assert results == [(rounds, hops := results[0][1])] * count
    assert len(hops) == count * (count - 1)
    assert all(hop.round_trip >= 0.02 and hop.rate > 0 for hop in hops.values())


def fit_and_count_meetings(rank):
    meetings, proofs = count_calls(connection, "meet"), count_calls(connection, "_prove_links")
    make_trainer(2, ring(transport="tcp")).fit(module := Regression(), loader(12, 6))
    assert_same(flat(module), one_process(12, 12))
    return len(meetings), len(proofs)


def test_the_group_for_gradients_needs_neither_the_store_nor_a_call_of_its_own():
    assert run(fit_and_count_meetings, 2) == [(1, 1)] * 2


def fit_with_other_options(rank):
    join_ring()
    strategy = ring(topology="bidirectional" if rank == 2 else "ring")
    return failure(make_trainer(3, strategy).fit, Regression(), loader(12, 4))[0]


def test_strategies_that_differ_are_named_on_the_users_own_default_group():
    text = one_error(run(fit_with_other_options, 3), MismatchError, (2,))
    assert "ranks disagree on topology" in text

"""The search for a ring, against brute force and at sizes that no test can cable."""

import itertools
import random

import pytest

from lightning_ringstrategy.backend.bootstrap.interfaces import Address
from lightning_ringstrategy.backend.bootstrap.survey import order
from lightning_ringstrategy.backend.bootstrap.survey.attempts import SurveyedHost
from lightning_ringstrategy.backend.bootstrap.survey.search import FIRST_WAIT, _waits


def make_hosts(count, cabling=()):
    """All are on one switch and have Docker's bridge. `cabling` is a ring of further cables."""
    addresses = [
        [
            Address("eth0", f"10.0.{index // 200}.{index % 200 + 1}", "10.0.0.0/16", True),
            Address("docker0", "172.17.0.1", "172.17.0.0/16", True),
        ]
        for index in range(count)
    ]
    for cable, ends in enumerate(order.hops(cabling)):
        for end, host in enumerate(ends, 1):
            addresses[host].append(
                Address(f"c{cable}", f"10.1.{cable}.{end}", f"10.1.{cable}.0/30", True)
            )
    return [
        SurveyedHost(
            members=[i], ports={i: 1}, name="", addresses=found, advertise=None, listed=False
        )
        for i, found in enumerate(addresses)
    ]


def test_a_ring_is_found_exactly_when_one_exists():
    chance = random.Random(0)
    for _ in range(300):
        count = chance.randint(2, 7)
        pairs = itertools.combinations(range(count), 2)
        links = {pair for pair in pairs if chance.random() < 0.6}
        rings = [
            [0, *rest]
            for rest in itertools.permutations(range(1, count))
            if all((min(a, b), max(a, b)) in links for a, b in itertools.pairwise([0, *rest, 0]))
        ]
        found = order.find_ring(count, links)
        assert found in rings if rings else found is None
        if list(range(count)) in rings:
            assert found == list(range(count))


def test_256_hosts_on_a_switch_keep_their_order_and_a_search_stays_linear():
    hosts = make_hosts(256)
    assert order.first_guess(hosts) == list(range(256))
    pairs = order.worth_trying(hosts)
    assert len(pairs) == 8 * 256
    links = pairs - {(100, 101), (0, 255), (7, 8)}
    ring = order.find_ring(256, links)
    assert sorted(ring) == list(range(256))
    assert order.hops(ring) <= links


@pytest.mark.parametrize("count", [4, 5, 256])
def test_cables_decide_the_first_guess(count):
    cabling = random.Random(count).sample(range(count), count)
    assert order.hops(order.first_guess(make_hosts(count, cabling))) == order.hops(cabling)


def test_the_search_ends_on_a_dense_graph_with_no_ring():
    assert order.find_ring(41, {(a, b) for a in range(20) for b in range(20, 41)}) is None


def test_the_gap_is_where_a_cable_is_missing_and_not_where_ranks_happen_to_be_adjacent():
    everything = set(itertools.combinations(range(5), 2))
    assert order.gaps(range(5), everything, order.hops([0, 2, 4, 1, 3]) - {(1, 4)}) == [(1, 4)]


@pytest.mark.parametrize("patience", [0.1, 3, 4, 30, 1800])
def test_the_waits_add_up_to_the_peer_timeout(patience):
    assert sum(_waits(FIRST_WAIT, patience)) == pytest.approx(max(patience, 2 * FIRST_WAIT))

"""Which paths the survey finds, and what it says when there are none."""

import os
import pickle
import socket
import subprocess
import time
from contextlib import suppress

import pytest
import surveying
from harness import hosts

from lightning_ringstrategy import PeerLostError, RingError
from lightning_ringstrategy.backend.bootstrap.survey import (
    Attempt,
    NoRingError,
    Outcome,
    store_rounds,
)
from lightning_ringstrategy.backend.bootstrap.survey.attempts import cables, choose
from lightning_ringstrategy.backend.bootstrap.survey.probes import Prober

MBIT = 125_000


@pytest.fixture
def cluster():
    with hosts.cluster() as made:
        yield made


def one_error(errors, kind):
    assert all(isinstance(error, kind) for error in errors), errors
    assert len({(str(error), error.ranks) for error in errors}) == 1
    return errors[0]


def test_one_machine_listens_on_loopback_only():
    for found in surveying.run(3):
        assert found.order == [0, 1, 2]
        assert [address for address, _ in found.bound] == ["127.0.0.1"]
        assert [found.addresses(peer) for peer in range(3)] == [["127.0.0.1"]] * 3


def test_loopback_subnets_stand_for_cables_and_stay_closed_to_other_hosts(cluster):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    for found in surveying.run([a, a], interfaces=["127.0.0.1/32", "127.0.5.0/24", "127.0.0.2"]):
        assert found.addresses(0) == ["127.0.0.1", "127.0.5.1", "127.0.0.2"]
        assert [address for address, _ in found.bound] == found.addresses(0)


def test_hosts_are_kept_together_and_far_hosts_get_a_path_without_a_probe(cluster):
    a, b, c, d = cluster.hosts(4)
    cluster.switch([a, b, c, d])
    placement = [a, b, a, c, d, b]
    results = surveying.run(placement)
    for host, found in zip(placement, results, strict=True):
        assert found.order == [0, 2, 1, 5, 3, 4]
        for peer, other in enumerate(placement):
            assert found.addresses(peer) == ["127.0.0.1" if other is host else other.address]
    assert {attempt.target for attempt in results[0].attempts} == {1, 4}


def test_the_fastest_cable_wins_despite_a_shapers_burst(cluster):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    cluster.cable(a, b, mbit=400)
    shaper = "tc qdisc add dev eth0 root tbf rate 20mbit burst 4mb latency 50ms"
    for host in (a, b):
        host.run(*shaper.split())
    first, second = surveying.run([a, b])
    assert first.interfaces(1) == second.interfaces(0) == ["eth1"]
    assert all(attempt.speed > 0 for attempt in first.attempts)


def test_listed_cables_that_work_are_all_given_and_no_others(cluster):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    cluster.cable(a, b, mbit=200, name=["en1", "enp1"])
    slow = cluster.cable(a, b, mbit=20, name="slow")
    cluster.cable(a, b, name="cut")
    b.down("cut")
    first, second = surveying.run([a, b], interfaces=["en1", "enp1", slow, "cut"])
    assert (first.interfaces(1), second.interfaces(0)) == (["en1", "slow"], ["enp1", "slow"])
    fast, slow = (path.speed for path in first.paths[1])
    assert 0 < slow < 40 * MBIT < fast < 400 * MBIT
    assert first.warnings == [
        "rank 0 (node0) does not use cut of `interfaces`: no peer answers there."
    ]


def test_an_address_that_answers_on_another_cable_displaces_neither():
    def way(near, far, address, speed):
        ends = {"interface": near, "far_interface": far}
        return Attempt(source=0, target=1, address=address, port=1, speed=speed, **ends)

    real = [way("eth0", "eth0", "fe80::1%eth0", 1), way("eth1", "eth1", "fe80::2%eth1", 1)]
    assert choose([*real, way("eth0", "eth1", "10.0.0.12", 5)], listed=True) == real


def test_listed_cables_on_one_subnet_are_pinned(cluster):
    a, b = cluster.hosts(2)
    for index in range(2):
        cluster.cable(a, b, subnet="")
        for number, host in enumerate([a, b], 1):
            host.ip(f"address add 10.0.0.{10 * index + number}/24 dev eth{index}")
    first, second = surveying.run([a, b], interfaces=["10.0.0.0/24"])
    for paths in (first.paths[1], second.paths[0]):
        assert sorted((p.interface, p.pinned) for p in paths) == [("eth0", True), ("eth1", True)]


def fast_and_slow_on_one_switch(cluster, count):
    """Every host's route takes its slow interface. The names sort differently on every other."""
    placement = cluster.hosts(count)
    names = [("eth0", "eth1") if index % 2 else ("eth1", "eth0") for index in range(count)]
    ends = [(host, name) for host, pair in zip(placement, names, strict=True) for name in pair]
    switch = cluster.switch([host for host, _ in ends], name=[name for _, name in ends])
    for port, (host, name) in enumerate(ends):
        mbit = 200 if port % 2 else 10
        host.shape(name, mbit)
        switch.shape(f"port{port}", mbit)
    return placement, [fast for _, fast in names]


@pytest.mark.parametrize(
    ("count", "ipv6", "interfaces"),
    [
        (2, False, None),
        pytest.param(2, True, ["eth0", "eth1"], marks=pytest.mark.long),
        pytest.param(2, False, ["eth0", "eth1"], marks=pytest.mark.long),
        (4, True, None),
    ],
)
def test_fast_interfaces_are_paired_on_a_shared_subnet(cluster, count, ipv6, interfaces):
    placement, fast = fast_and_slow_on_one_switch(cluster, count)
    for host in placement:
        host.sysctl("ipv4/conf/all/rp_filter", 2)
        if not ipv6:
            host.sysctl("ipv6/conf/all/disable_ipv6", 1)
            host.sysctl("ipv4/conf/all/arp_ignore", 1)
            host.sysctl("ipv4/conf/all/arp_announce", 2)
    for rank, found in enumerate(surveying.run(placement, interfaces=interfaces)):
        for peer in set(range(count)) - {rank}:
            assert len(found.paths[peer]) == (2 if interfaces else 1)
            path = max(found.paths[peer], key=lambda path: path.speed)
            assert path.interface == fast[rank]
            far = placement[peer].run("ip", "address", "show", fast[peer])
            assert f" {path.address.partition('%')[0]}/" in far


def test_listed_interfaces_are_paired_by_speed_and_not_by_name():
    speeds = {("a0", "b0"): 20, ("a1", "b0"): 19, ("a0", "b1"): 200, ("a1", "b1"): 21}
    attempts = [
        Attempt(source=0, target=1, address=b, port=1, interface=a, far_interface=b, speed=speed)
        for (a, b), speed in speeds.items()
    ]
    assert cables(attempts) == attempts
    assert [cable.speed for cable in choose(attempts, listed=True)] == [19, 200]


def test_a_ring_with_only_link_local_addresses_is_found_by_search(cluster):
    ring = cluster.hosts(4)
    for index, host in enumerate(ring):
        cluster.cable(host, ring[(index + 1) % 4], subnet="", name=["next", "previous"])
    results = surveying.run([ring[0], ring[2], ring[1], ring[3]])
    assert all(found.order == [0, 2, 1, 3] for found in results)
    assert [results[0].interfaces(peer) for peer in (1, 2, 3)] == [[], ["next"], ["previous"]]


def mount_sysfs(rank):
    """A rank's mounts are its own, and /sys still shows the machine's interfaces."""
    subprocess.run(["mount", "-n", "-t", "sysfs", "sysfs", "/sys"], check=True)


def test_containers_do_not_crowd_out_a_routed_address(cluster):
    a, b, router = cluster.hosts(3)
    router.sysctl("ipv4/ip_forward", 1)
    for index, host in enumerate([a, b]):
        cluster.cable(host, router)
        lines = [f"route add default via 10.0.{index}.2", "link add docker0 up type bridge"]
        lines += [f"address add 172.17.{number}.1/24 dev docker0" for number in range(40)]
        for number in range(3):
            lines += [
                f"link add cali{number} up type veth peer pod{number}",
                f"link add port{number} up master docker0 type veth peer box{number}",
                f"link set pod{number} up",
                f"link set box{number} up",
            ]
        host.ip(*lines)
    first, second = surveying.run([a, b], before=mount_sysfs, peer_timeout=5)
    assert (first.addresses(1), second.addresses(0)) == ([b.address], [a.address])
    guesses = [attempt for attempt in first.attempts if "%" in attempt.address]
    assert len(guesses) == 32
    assert not any("port" in guess.interface + guess.far_interface for guess in guesses)


def test_a_black_hole_loses_to_a_slow_path_and_is_named_when_alone(cluster):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    cluster.cable(a, b, mbit=10)
    b.drop('iifname "eth0" meta length > 1400')
    first, second = surveying.run([a, b])
    assert first.interfaces(1) == second.interfaces(0) == ["eth1"]
    error = one_error(surveying.errors([a, b], interfaces=["eth0"], peer_timeout=1), NoRingError)
    assert "from eth0: small packets pass and large ones vanish" in str(error)
    assert {attempt.outcome for attempt in error.attempts} == {Outcome.BLACK_HOLE}


def test_a_blocked_port_of_a_hosts_second_rank_is_named(cluster):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    chain = "type filter hook input priority 0; tcp dport 7002 reject with tcp reset;"
    b.nft(f"table inet firewall {{ chain input {{ {chain} }}; }}")
    ports = {0: "7000", 1: "7001", 2: "7002"}
    error = one_error(surveying.errors([a, b, b], port_range=ports), NoRingError)
    assert "10.0.0.2:7002 from eth0: connection refused" in str(error)
    copy = pickle.loads(pickle.dumps(error))
    assert [(attempt.target, attempt.outcome) for attempt in copy.attempts] == [(2, "refused")]


def test_a_silent_port_among_a_hosts_ranks_is_named(cluster):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    b.drop("tcp dport 7002")
    ports = {rank: str(7000 + rank) for rank in range(4)}
    errors = surveying.errors([a, b, b, b], port_range=ports, peer_timeout=1)
    attempts = one_error(errors, NoRingError).attempts
    assert {(each.target, each.port, each.outcome) for each in attempts} == {(2, 7002, "silent")}


def test_the_wrong_peer_is_not_taken_for_the_right_one(cluster):
    a, b, c = cluster.hosts(3)
    cluster.switch([a, b, c])
    errors = surveying.errors([a, b, c], port_range="7000", advertise={2: b.address})
    error = one_error(errors, NoRingError)
    assert "10.0.0.2:7000 from eth0: something other than rank 2 answers" in str(error)
    assert error.ranks == (2,)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"interfaces": {1: ["eth7"]}}, ["rank 1 (node1) has no address", "eth0 (10.0.0.2)"]),
        ({"port_range": "7000"}, ["rank 1 (node1) cannot listen on port_range='7000-7000'"]),
        ({"advertise": {1: "nowhere"}}, ["nowhere:", "the name does not resolve"]),
    ],
)
def test_one_ranks_bad_setting_fails_every_rank(cluster, options, words):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    with b.call(socket.create_server, ("", 7000)):
        error = one_error(surveying.errors([a, b], **options), RingError)
    assert all(word in str(error) for word in words), error


def pester(rank):
    """Rank 1 starts only after rank 0's listener has had garbage and silent connections."""
    if rank == 0:
        return
    held = []
    while len(held) < 200:
        with suppress(ConnectionRefusedError):
            held.append(socket.create_connection(("10.0.0.1", 7000)))
            if len(held) % 2:
                held[-1].sendall(os.urandom(len(held)))
        time.sleep(0.001)
    pester.held = held


def test_strangers_do_not_disturb_it(cluster):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    _, second = surveying.run([a, b], before=pester, port_range="7000")
    assert second.addresses(0) == [a.address]


def die_while_probing(rank):
    store_rounds._MOST_GRACE = 1.0
    if rank == 2:
        Prober.reach = lambda *_: os._exit(1)


def test_a_rank_that_dies_meanwhile_is_named(cluster):
    placement = cluster.hosts(3)
    cluster.switch(placement)
    errors = surveying.errors(placement, before=die_while_probing, peer_timeout=1)
    assert one_error(errors[:2], PeerLostError).ranks == (2,)

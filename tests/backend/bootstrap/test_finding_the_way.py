"""Awkward networks, through torch.distributed, with no setting that a user would not need."""

import re

import pytest
import torch
import torch.distributed as dist
from harness import hosts
from harness.programs import ROOT
from harness.ranks import join_ring

from lightning_ringstrategy import PeerLostError, RingError, RingOptions
from lightning_ringstrategy.backend.bootstrap.survey.search import Search


@pytest.fixture
def cluster():
    with hosts.cluster() as made:
        yield made


def values(rank):
    return torch.arange(100_003.0) % 251 + 1000 * rank


def exercise(rank, options=None):
    """Reduces on the default group and on another. Returns each link's interfaces."""
    join_ring(**(options or {}).get(rank, {}))
    size = dist.get_world_size()
    for group in (dist.group.WORLD, dist.new_group()):
        data = values(rank)
        dist.all_reduce(data, group=group)
        assert torch.equal(data, sum(map(values, range(size))))
    links = {(link.source, link.target): list(link.interfaces) for link in dist.group.WORLD.links}
    dist.destroy_process_group()
    return links


def links_of(placement, options=None, **arguments):
    first, *others = hosts.run(exercise, placement, options, **arguments)
    assert all(other == first for other in others)
    return first


def add_docker(cluster, host):
    container = cluster.host(f"in-{host.name}")
    cluster.cable(host, container, subnet="172.17.0.0/16", name=["docker0", "eth0"])
    return container


def test_ordinary_hosts_with_every_usual_trap_at_once(cluster):
    """Their names resolve to 127.0.1.1, and the store is on the slow network."""
    placement = cluster.hosts(3)
    cluster.switch(placement, mbit=20, name="wlan0")
    dead = cluster.switch(placement, name="eno1")
    dead.down("fabric")
    cluster.switch(placement, name=["enp3s0", "eth0", "bond0"])
    for host in placement:
        add_docker(cluster, host)
        host.know("node0", placement[0].address)
    links = links_of(placement, master="node0")
    assert links == {(0, 1): ["enp3s0"], (1, 2): ["eth0"], (2, 0): ["bond0"]}


def test_ipv6_only(cluster):
    a, b = cluster.hosts(2)
    cluster.cable(a, b, subnet="fd00:1::/64")
    assert links_of([a, b]) == {(0, 1): ["eth0"], (1, 0): ["eth0"]}


def test_a_black_hole_is_avoided(cluster):
    a, b = cluster.hosts(2)
    cluster.cable(a, b, mbit=100)
    cluster.cable(a, b)
    b.drop('iifname "eth1" meta length > 1400')
    assert links_of([a, b]) == {(0, 1): ["eth0"], (1, 0): ["eth0"]}


def lose_the_store(rank, host):
    """After the first round of probes, `host` drops large packets."""
    share = Search._share

    def late(search, hops, work_seconds):
        if rank == 1:
            host.drop("meta length > 1400")
        search._rounds.share(None, 60)  # a barrier, so that both start their clocks together
        share(search, hops, 0)

    Search._share = late
    join_ring(timeout=8, peer_timeout=0.5)


def test_a_store_that_stops_answering_during_the_survey_ends_set_up(cluster):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    a.ip(*(f"address add 10.0.0.{number}/24 dev eth0" for number in range(10, 22)))  # a long post
    errors = [outcome.error for outcome in hosts.outcomes(lose_the_store, [a, b], a)]
    assert all(isinstance(error, PeerLostError) and "MTU" in str(error) for error in errors), errors
    assert str(errors[0]).startswith("rank 1 (node1) went silent during set-up")
    assert str(errors[1]).startswith("rank 1 gets no answer from the store")


def cabled_ring(cluster, count, subnet=None):
    """Each cable is a subnet of its own. The shared network lets only the store's port through."""
    ring = cluster.hosts(count)
    cluster.switch(ring, name="wlan0")
    for index, host in enumerate(ring):
        cluster.cable(host, ring[(index + 1) % count], subnet=subnet, name=["next", "previous"])
        host.drop('iifname "wlan0" tcp dport != 15000-32000 tcp flags & (syn | ack) == syn')
    return ring


@pytest.mark.parametrize("seats", [(0, 2, 4, 1, 3), (1, 3, 0, 2, 3)])
def test_the_ring_follows_the_cables(cluster, seats):
    count = max(seats) + 1
    ring = cabled_ring(cluster, count)
    links = links_of([ring[seat] for seat in seats])
    names = {1: ["next"], count - 1: ["previous"]}
    crossing = {hop: used for hop, used in links.items() if seats[hop[0]] != seats[hop[1]]}
    assert len(crossing) == count
    for (source, target), used in crossing.items():
        assert used == names[(seats[target] - seats[source]) % count]


def call_across(rank, how):
    join_ring(peer_timeout=5)
    data = torch.full((4,), float(rank))
    neighbours = dist.new_group([2, 3])
    if rank >= 2:
        dist.all_reduce(data, group=neighbours)
        assert data.tolist() == [5] * 4
    if rank == 0:
        dist.send(data, 1)
    elif rank == 1:
        dist.recv(data, 0)
        assert data.tolist() == [0] * 4
    dist.barrier()
    if how == "subgroup":
        dist.new_group([0, 2])
    elif how == "all_to_all":
        dist.all_to_all_single(torch.empty(4), data)
    elif rank == 0:
        dist.send(data, 2)
    elif rank == 2:
        dist.recv(data, 0)
    dist.barrier()


@pytest.mark.parametrize("how", ["send", "all_to_all", "subgroup"])
def test_a_direct_call_with_no_route_names_the_pair(cluster, how):
    pairs = [(0, 2), (1, 3)] if how == "all_to_all" else [(0, 2)]
    for outcome in hosts.outcomes(call_across, cabled_ring(cluster, 4), how):
        assert isinstance(outcome.error, RingError), outcome.trace
        text = str(outcome.error)
        assert "no route" in text
        assert any(all(f"rank {rank}" in text for rank in pair) for pair in pairs), text


def send_across(rank):
    join_ring()
    data = values(rank)
    if rank < 2:
        (dist.recv if rank else dist.send)(data, 1 - rank)
        assert torch.equal(data, values(0))
    used = {name for link in dist.group.WORLD.links for name in link.interfaces}
    dist.barrier()
    dist.destroy_process_group()
    return used


def test_a_slow_shared_network_carries_only_what_the_cables_cannot(cluster):
    ring = cabled_ring(cluster, 4)
    for host in ring:
        host.nft("flush ruleset")
        host.shape("wlan0", 50)
    for used in hosts.run(send_across, [ring[seat] for seat in (0, 2, 1, 3)]):
        assert used in ({"next"}, {"previous"})


def call_strangers(rank):
    join_ring()
    if rank == 0:
        assert dist.group.WORLD.description == (
            "ring: 5 ranks on 4 hosts, topology hierarchical, links 0>4 shm, 4>1>2>3>0 tcp (eth0)"
        )
    for members, options in [([0, 2], None), ([0, 4], None), ([1, 3, 4], {"interfaces": ["eth1"]})]:
        group = dist.new_group(members, pg_options=options and RingOptions(**options))
        if rank in members:
            data = values(rank)
            dist.all_reduce(data, group=group)
            assert torch.equal(data, sum(map(values, members)))
            used = {name for link in group.links for name in link.interfaces}
            assert used == {(0, 2): {"eth0"}, (0, 4): set(), (1, 3, 4): {"eth1"}}[tuple(members)]
    received = torch.empty(5)
    dist.all_to_all_single(received, torch.arange(5.0) + 10 * rank)
    assert received.tolist() == [rank + 10 * source for source in range(5)]
    dist.destroy_process_group()


def test_subgroups_and_direct_calls_reach_hosts_that_are_not_neighbours(cluster):
    switched = cluster.hosts(4)
    cluster.switch(switched)
    cluster.switch(switched, mbit=20)
    for host in switched:
        add_docker(cluster, host)
    hosts.run(call_strangers, [*switched, switched[0]])


def test_cables_with_only_link_local_addresses(cluster):
    ring = cabled_ring(cluster, 3, subnet="")
    assert links_of(ring) == {(0, 1): ["next"], (1, 2): ["next"], (2, 0): ["next"]}


def test_a_firewall_needs_port_range_and_says_so(cluster):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    cluster.cable(a, b, subnet="fd00:1::/64")
    b.drop("tcp dport != 9600 tcp flags & (syn | ack) == syn")
    impatient = dict.fromkeys(range(2), {"peer_timeout": 2})  # noqa: RUF024
    errors = [outcome.error for outcome in hosts.outcomes(exercise, [a, b], impatient)]
    assert all(isinstance(error, PeerLostError) for error in errors), errors
    assert str(errors[0]) == str(errors[1])
    manual = (ROOT / "docs/clusters.md").read_text()
    assert re.sub(r":\d+ from", ":41877 from", str(errors[0])) in manual
    assert len(links_of([a, b], {1: {"port_range": "9600-9600"}})) == 2


def test_containers_behind_nat_with_the_same_address(cluster):
    machines = cluster.hosts(2)
    cluster.cable(*machines)
    containers = [add_docker(cluster, machine) for machine in machines]
    for machine, container in zip(machines, containers, strict=True):
        container.ip("route add default via 172.17.0.1")
        machine.sysctl("ipv4/ip_forward", 1)
        forward = (
            f'iifname "eth0" tcp dport {{ 9600-9609, 15000-32000 }} dnat to {container.address}'
        )
        machine.nft(
            "table ip nat {\n"
            f"chain inward {{ type nat hook prerouting priority -100; {forward}; }}\n"
            'chain outward { type nat hook postrouting priority 100; oifname "eth0" masquerade; }\n'
            "}"
        )
    containers[0].know("far-machine", machines[1].address)
    options = {
        0: {"port_range": "9600-9609", "advertise": machines[0].address},
        1: {"port_range": "9600-9609", "advertise": "far-machine"},
    }
    placement = [*containers, containers[1]]
    links = links_of(placement, options | {2: options[1]}, master=["127.0.0.1", *["10.0.0.1"] * 2])
    assert links[0, 1] == links[2, 0] == ["eth0"]

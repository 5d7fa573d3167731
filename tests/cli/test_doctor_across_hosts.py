"""The doctor on networks with one thing wrong."""

import os
import signal

import pytest
from commands import command, together, unlaunched
from harness import hosts

from lightning_ringstrategy.cli import collectives

IMPATIENT = "doctor --json --timeout 3"


@pytest.fixture
def cluster():
    with hosts.cluster() as made:
        yield made


@pytest.fixture
def three(cluster):
    cluster.switch(nodes := cluster.hosts(3))
    return nodes


def test_a_missing_rank_is_named_while_it_waits_and_in_the_verdict(three, tmp_path):
    variables = {0: {"WORLD_SIZE": "3"}, 1: {"WORLD_SIZE": "3", "RANK": "2"}}
    for end in hosts.run(together, three[::2], tmp_path, 2, "doctor --timeout 2", variables):
        assert end.status == 1
        assert "is waiting at set-up for rank 1," in end.err
        assert "\nRingTimeoutError: waited 2 s at set-up for rank 1.\nCheck that" in end.out
        assert end.out.endswith("\nVerdict: failed at the store step.\n")


def test_a_wrong_address_is_named_where_it_is_set(cluster, tmp_path):
    cluster.switch(nodes := cluster.hosts(4))
    master = [nodes[0].address, nodes[2].address, "10.0.0.99", "nodeO"]
    first, *others = hosts.run(together, nodes, tmp_path, 4, IMPATIENT, master=master)
    assert first.failure()[:3] == ("store", "RingTimeoutError", [1, 2, 3])
    causes = ["connection refused", "that this host can reach", "the name does not resolve"]
    for end, address, cause in zip(others, master[1:], causes, strict=True):
        step, _, _, message = end.failure()
        assert step == "store"
        assert all(words in message for words in (f"at {address}:", cause, "MASTER_ADDR")), message


def behind_a_firewall(rank, placement, folder, open_ports, line):
    if rank == 0:
        ports = open_ports.replace("store", os.environ["MASTER_PORT"])
        for host in placement:
            host.drop(f"tcp flags == syn tcp dport != {{ {ports} }}")
    return together(rank, folder, len(placement), line)


def test_a_blocked_store_port_is_named(three, tmp_path):
    first, second = hosts.run(behind_a_firewall, three[:2], three[:2], tmp_path, "22", IMPATIENT)
    assert first.failure()[:3] == ("store", "RingTimeoutError", [1])
    assert "no firewall blocks port" in second.failure()[3]


def test_blocked_ring_ports_are_named_with_each_address_tried(three, tmp_path):
    line, nodes = "doctor --json --peer-timeout 2", three[:2]
    for end in hosts.run(behind_a_firewall, nodes, nodes, tmp_path, "store", line):
        step, error, ranks, message = end.failure()
        assert (step, error, ranks) == ("ring", "NoRingError", [0, 1])
        assert "set `port_range` and open those ports" in message
        tried = {(attempt["address"], attempt["outcome"]) for attempt in end.report["attempts"]}
        assert tried == {(host.address, "silent") for host in nodes}


def test_the_cure_for_a_firewall_works(three, tmp_path):
    line, ports = "doctor --json --port-range 9600", "store, 9600"
    for end in hosts.run(behind_a_firewall, three, three, tmp_path, ports, line):
        assert (end.status, end.report["ok"]) == (0, True), end


def test_an_mtu_black_hole_on_the_way_to_the_store_is_named_on_every_host(three):
    three[2].drop("meta length > 1400")
    ends = hosts.run(command, three, "doctor --json --peer-timeout 1.5")
    [(*cause, message)] = {
        (*end.failure()[:2], *end.failure()[2], end.failure()[3]) for end in ends
    }
    assert cause == ["store", "PeerLostError", 2]
    assert "rank 2 (node2) and rank 0's store, messages of 1024 bytes pass" in message
    assert "MTU" in message


def test_an_mtu_black_hole_between_two_other_hosts_is_named(three):
    three[2].drop(f"ip saddr {three[1].address} meta length > 1400")
    for end in hosts.run(command, three, "doctor --json --peer-timeout 2"):
        step, error, ranks, message = end.failure()
        assert (step, error, ranks) == ("ring", "NoRingError", [1, 2])
        assert "MTU black hole" in message


def test_a_slow_link_is_pointed_out_with_its_speed(three):
    three[1].shape("eth0", 20)
    end = hosts.run(command, three, "doctor --json")[0]
    assert (end.status, end.statuses["links"]) == (0, "warning")
    [link] = [link for link in end.report["links"] if link["bandwidth"] * 8 < 25e6]
    assert (link["source"], link["target"], link["interfaces"]) == (1, 2, ["eth0"])
    assert link["slow"]
    [warning] = end.report["problems"]
    assert "rank 1 (node1) to rank 2 (node2) carries" in warning["message"]


def test_each_host_starts_its_own_ranks_as_under_lightnings_launcher(three):
    variables = {host: unlaunched(NODE_RANK=str(host)) for host in range(2)}
    for end in hosts.run(command, three[:2], "doctor --json --ranks 2 --hosts 2", variables):
        assert end.status == 0, end
        assert [card["host"] for card in end.report["ranks"]] == ["node0"] * 2 + ["node1"] * 2
        kinds = [(link["transport"], link["between_hosts"]) for link in end.report["links"]]
        assert kinds == [("shm", False), ("tcp", True)] * 2


def test_hosts_cabled_in_a_ring_pass_with_a_warning_about_all_to_all(cluster):
    nodes = cluster.hosts(4)
    for index in range(4):
        cluster.cable(nodes[index], nodes[(index + 1) % 4])
    # Only the store can be reached from across the ring.
    nodes[1].sysctl("ipv4/ip_forward", 1)
    nodes[0].ip("route add 10.0.1.0/24 via 10.0.0.2")
    nodes[2].ip("route add 10.0.0.0/24 via 10.0.1.1")
    master = [nodes[0].address] * 3 + [nodes[0].addresses["eth1"]]
    for end in hosts.run(command, nodes, "doctor --json --peer-timeout 3", master=master):
        assert end.status == 0, end
        assert (end.statuses["collectives"], end.statuses["all-to-all"]) == ("ok", "warning")
        assert "Training needs only the ring" in end.report["problems"][-1]["message"]


def die_in_all_to_all(rank):
    if rank == 2:
        collectives.all_to_all = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    return command(rank, "doctor --json")


def test_a_rank_that_dies_in_the_last_step_is_not_taken_for_a_missing_route(cluster):
    cluster.switch(nodes := cluster.hosts(4))
    results = hosts.outcomes(die_in_all_to_all, nodes)
    for result in results[:2] + results[3:]:
        assert result.returned, result.trace
        assert result.value.failure()[:3] == ("all-to-all", "PeerLostError", [2])


def test_it_says_how_to_leave_a_tunnel_for_an_open_link(cluster):
    a, b = cluster.hosts(2)
    subnet = cluster.cable(a, b)
    cluster.cable(a, b, name="tailscale0")
    for end in hosts.run(command, [a, b], "doctor", master=a.addresses["tailscale0"]):
        assert end.status == 0
        assert "0>1>0 tcp (tailscale0)" in end.out
        assert "the gradients stay in the tunnel tailscale0" in end.out
        assert f" LIGHTNING_RING_INTERFACES={subnet}\n" in end.out

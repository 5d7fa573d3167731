"""The test hosts are as separate as the other tests take them to be."""

import socket
from pathlib import Path

import pytest

from harness import hosts, programs


def identity(rank=None):
    name = socket.gethostname()
    return name, socket.gethostbyname(name), sorted(name for _, name in socket.if_nameindex())


def test_ranks_and_commands_run_on_their_host_and_leave_the_machine_alone(tmp_path):
    before = socket.gethostname(), socket.if_nameindex(), Path("/etc/hosts").read_text()
    with hosts.cluster() as cluster:
        a, b = cluster.hosts(2)
        cluster.switch([a, b], mbit=1000)
        cluster.cable(a, b, name=["left", "right"])
        assert hosts.run(identity, [a, b]) == [
            ("node0", "127.0.1.1", ["eth0", "left", "lo"]),
            ("node1", "127.0.1.1", ["eth0", "lo", "right"]),
        ]
        script = "getent hosts $(hostname); pwd"
        printed = programs.succeed(*b.command("sh", "-c", script), cwd=tmp_path)
        assert printed.split() == ["127.0.1.1", "node1", str(tmp_path)]
    assert (socket.gethostname(), socket.if_nameindex(), Path("/etc/hosts").read_text()) == before


def test_a_firewall_drops_and_counters_count():
    with hosts.cluster() as cluster:
        a, b = cluster.hosts(2)
        cluster.switch([a, b], mbit=100)
        with b.call(socket.create_server, ("", 80)):
            before = a.sent("eth0")
            with a.call(socket.create_connection, (b.address, 80), 30):
                assert a.sent("eth0") > before
            b.drop("tcp dport 80")
            with pytest.raises(TimeoutError):
                a.call(socket.create_connection, (b.address, 80), 0.1)


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip), ("1", pytest.fail)])
def test_without_hosts_tests_skip_unless_they_are_required(monkeypatch, required, outcome):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("RING_REQUIRE_HOSTS", required)
    with pytest.raises(outcome.Exception, match="iproute2"):
        hosts.require()

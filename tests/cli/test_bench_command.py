"""`lightning-ring bench`."""

import os
from statistics import median

import pytest
from commands import command
from harness import hosts
from harness.ranks import run

from lightning_ringstrategy.cli import bench


def timed_in_turns(rank, line):
    """Also returns the backend of each turn."""
    real, turns = bench._turn, []
    bench._TURN_SECONDS = 0.01
    bench._turn = lambda group, *rest: (turns.append(group.name()), real(group, *rest))[1]
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    return command(rank, line), turns


def test_it_alternates_with_gloo_and_prints_a_row_for_each_size():
    end, turns = run(timed_in_turns, 2, "bench --sizes 64K,4 --rounds 3 --compare Gloo")[0]
    assert end.status == 0, end
    assert turns[-6:] == ["ring", "gloo", "gloo", "ring", "ring", "gloo"]
    heading, *rows = end.out.split("\n\n")[1].splitlines()
    assert " ".join(heading.split()).endswith("gloo latency spread bus bandwidth gloo / ring")
    assert [row.split()[:2] for row in rows] == [["4", "B"], ["64", "KiB"]]


def test_across_hosts_neither_backend_beats_the_cable():
    with hosts.cluster() as cluster:
        cluster.switch(nodes := cluster.hosts(3), mbit=100)
        line = "bench --json --sizes 1M --rounds 2 --compare gloo"
        end, _ = hosts.run(timed_in_turns, nodes, line)[0]
    assert end.status == 0, end
    assert [figure["backend"] for figure in end.report["all_reduce"]] == ["ring", "gloo"]
    for figure in end.report["all_reduce"]:
        assert (len(figure["rounds"]), figure["latency"]) == (2, median(figure["rounds"]))
        # Each of three ranks sends two thirds of the message, twice.
        assert figure["bus_bandwidth"] * figure["latency"] == pytest.approx(2**20 * 4 / 3)
        assert 0 < figure["bus_bandwidth"] * 8 < 125e6  # the shaper lets a first burst through


def test_gloo_failing_is_told_from_the_ring_failing():
    variables = {rank: {"GLOO_SOCKET_IFNAME": "none0"} for rank in range(2)}
    step, _, _, message = run(command, 2, "bench --json --compare gloo", variables)[0].failure()
    assert step == "gloo"
    assert "Gloo cannot connect over none0" in message

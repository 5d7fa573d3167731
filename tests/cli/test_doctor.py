"""The doctor on one host."""

import os
import signal
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from commands import command, together, unlaunched
from harness.ranks import free_port, join_ring, outcomes, run

from lightning_ringstrategy.backend.bootstrap import rank_info
from lightning_ringstrategy.cli import collectives, doctor, joining
from lightning_ringstrategy.errors import CorruptionError

STEPS = [
    "environment",
    "store",
    "versions",
    "ring",
    "links",
    "transfer",
    "collectives",
    "all-to-all",
]


def each_speaking(ranks, **variables):
    """As if each had a terminal of its own."""
    return {rank: {"LOCAL_RANK": None} | variables for rank in range(ranks)}


def test_it_times_both_lanes_with_options_from_the_environment_and_keeps_the_secret():
    variables = {"LIGHTNING_RING_TRANSPORT": "tcp", "LIGHTNING_RING_SECRET": "open sesame"}
    line = "doctor --json --topology bidirectional"
    first, *others = run(command, 3, line, dict.fromkeys(range(3), variables))
    assert [(end.status, end.out, end.err) for end in others] == [(0, "", "")] * 2
    assert (first.status, first.statuses) == (0, dict.fromkeys(STEPS, "ok")), first
    links = first.report["links"]
    assert sorted((link["source"], link["target"], link["transport"]) for link in links) == [
        (source, target, "tcp") for source in range(3) for target in range(3) if source != target
    ]
    assert all(link["latency"] > 0 and link["bandwidth"] > 0 for link in links)
    assert "LIGHTNING_RING_SECRET is set" in first.out
    assert "sesame" not in first.out + first.err


def test_one_rank_is_a_ring():
    [end] = run(command, 1, "doctor --json --ranks 1", {0: unlaunched()})
    assert (end.status, end.report["links"], end.report["problems"]) == (0, [], [])


def with_versions(rank, versions, variables):
    real = joining.version
    joining.version = lambda name: (versions if rank == 2 else {}).get(name) or real(name)
    rank_info.RELEASE = joining.version(rank_info.PACKAGE)
    return command(rank, "doctor --json", variables)


def test_another_ranks_warnings_reach_the_report_and_are_no_failure():
    typo = {1: {"LIGHTNING_RING_INTERFACE": "eth0"}}
    end = run(with_versions, 3, {"lightning": "2.6.0"}, typo)[0]
    assert (end.status, end.report["verdict"]) == (0, "the ring works, with 2 warnings")
    versions, variable = end.report["problems"]
    assert (versions["step"], versions["ranks"]) == ("versions", [2])
    assert "2.6.0" in versions["message"]
    assert "Did you mean LIGHTNING_RING_INTERFACES?" in variable["message"]
    assert end.statuses["environment"] == end.statuses["versions"] == "warning"


def test_another_release_fails_the_versions_step():
    for end in run(with_versions, 3, {"lightning-ringstrategy": "9.9"}, each_speaking(3)):
        *cause, message = end.failure()
        assert cause == ["versions", "MismatchError", [2]]
        assert "9.9" in message


def test_an_option_that_differs_fails_the_ring_step():
    variables = each_speaking(3)
    variables[1] |= {"LIGHTNING_RING_TOPOLOGY": "ring"}
    for end in run(command, 3, "doctor --json", variables):
        assert end.failure()[:3] == ("ring", "MismatchError", [1])


def test_a_port_range_must_hold_every_rank_of_the_host():
    line = f"doctor --json --transport tcp --port-range {free_port()}"
    for end in run(command, 2, line, each_speaking(2)):
        step, _, ranks, message = end.failure()
        assert (step, len(ranks)) == ("ring", 1)
        assert "cannot listen on port_range" in message


def test_another_secret_fails_the_store_step(tmp_path):
    variables = each_speaking(3, LIGHTNING_RING_SECRET="open sesame")
    variables[1] |= {"LIGHTNING_RING_SECRET": "open barley"}
    ends = run(together, 3, tmp_path, 3, "doctor --json --timeout 6", variables)
    for end, error in zip(
        ends, ["RingTimeoutError", "MismatchError", "RingTimeoutError"], strict=True
    ):
        assert end.failure()[:3] == ("store", error, [1])
        assert "another secret" in end.failure()[3]
        assert "open " not in end.out + end.err


def struck(rank, how):
    def strike(*_):
        if how == "raises":
            raise MemoryError("no room")
        if how == "freezes":
            (pid := os.fork()) or thaw(os.getppid())
            os.kill(os.getpid(), signal.SIGSTOP)
            os.waitpid(pid, 0)
        os.kill(os.getpid(), signal.SIGKILL)

    if rank == 1:
        doctor._transfer = strike
    return command(rank, "doctor --json --peer-timeout 2", each_speaking(3))


def thaw(process):
    signal.sigtimedwait([], 4)
    os.kill(process, signal.SIGCONT)
    os._exit(0)


@pytest.mark.parametrize("how", ["dies", "raises", pytest.param("freezes", marks=pytest.mark.long)])
def test_a_rank_that_is_lost_on_the_way_is_named(how):
    for result in outcomes(struck, 3, how)[::2]:
        assert result.returned, result.trace
        _, error, ranks, message = result.value.failure()
        assert (error, ranks) == ("PeerLostError", [1])
        assert how != "raises" or "MemoryError: no room" in message


def spoil(name, index):
    """Makes one element of what the call delivers wrong, on this rank."""
    real = getattr(dist, name)

    def spoiled(*arguments, **options):
        real(*arguments, **options)
        output = arguments[index]
        tensor = output[-1] if isinstance(output, list) else output
        if tensor.dtype == torch.float32:
            tensor[-1] += 1

    return mock.patch.object(dist, name, spoiled)


def spoil_each_collective(rank):
    join_ring()
    calls = {call.__name__: call for call in collectives.ON_THE_RING}
    calls["all_to_all_single"] = collectives.all_to_all
    calls["recv"] = lambda rank, size, count: collectives.send_and_recv(1 - rank, 1 - rank, count)
    blamed = {}
    for name, call in calls.items():
        victim = 0 if name == "gather" else 1
        with spoil(name, name == "gather") if rank == victim else nullcontext():
            result = call(rank, 2, 7)
        with pytest.raises(CorruptionError) as caught:
            collectives.verify(name, result)
        blamed[name] = caught.value.ranks == (victim,)
    return blamed


def test_one_wrong_element_is_found_in_every_collective():
    for blamed in run(spoil_each_collective, 2):
        assert list(blamed.values()) == [True] * 9, blamed


def spoil_the_transfer(rank):
    with spoil("all_reduce", 0) if rank == 1 else nullcontext():
        return command(rank, "doctor --json", each_speaking(3))


def test_wrong_data_fails_every_rank_alike():
    [failure] = {str(end.failure()) for end in run(spoil_the_transfer, 3)}
    assert failure.startswith("('transfer', 'CorruptionError', [1], ")
    # Element 1048575 is 35 in the pattern, so ranks 0 to 2 give 35 x (1 + 2 + 3) + 0 + 1 + 2.
    assert "rank 1 has 214 at element 1048575, not 213" in failure


def freeze_the_store(rank, folder):
    """Rank 0 stops just after the store has opened."""
    real = joining.open_store

    def opening(*arguments):
        store = real(*arguments)
        if rank == 0:
            store.set("process", str(os.getpid()))
        else:
            frozen.append(int(store.get("process")))
            os.kill(frozen[0], signal.SIGSTOP)
        return store

    joining.open_store, frozen = opening, []
    try:
        return together(rank, folder, 2, "doctor --json --timeout 2", each_speaking(2))
    finally:
        for process in frozen:
            os.kill(process, signal.SIGKILL)


def test_a_frozen_store_does_not_hang_it(tmp_path):
    result = outcomes(freeze_the_store, 2, tmp_path)[1]
    assert result.returned, result.trace
    assert result.value.failure()[:3] == ("store", "PeerLostError", [0])

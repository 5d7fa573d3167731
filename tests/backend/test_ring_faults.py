"""Lost peers, late peers, mismatches and Ctrl-C."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import releases
from harness.collective_checks import blank, data, same, total
from harness.late_device import Late, install
from harness.ranks import join_ring, outcomes, run

from lightning_ringstrategy import RingOptions
from lightning_ringstrategy.backend.work import WorkTracker
from lightning_ringstrategy.errors import (
    MismatchError,
    PeerLostError,
    RingError,
    RingTimeoutError,
)

TRANSPORTS = ("shm", "tcp")

# Beyond the runner's deadline: a test that ends only by this timeout fails as a hang.
PATIENT = 3600


def start_afresh(rank, size=2):
    dist.destroy_process_group()
    join_ring()
    tensor = data(rank, 300)
    dist.all_reduce(tensor)
    same(tensor, total(size, 300))
    dist.destroy_process_group()


def wait_for(path):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def lose_rank_1(rank, transport, how):
    join_ring(transport=transport, timeout=PATIENT)
    if rank == 1:
        time.sleep(0.2)
        return os.kill(os.getpid(), signal.SIGKILL) if how == "killed" else None
    if how == "exited before a send":
        dist.recv(blank(1), 1)
    dist.all_reduce(torch.ones(2**20))


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(("how", "size"), [("killed", 3), ("exited before a send", 2)])
def test_a_lost_peer_raises_on_every_other_rank(transport, how, size):
    results = outcomes(lose_rank_1, size, transport, how)
    del results[1]
    assert all(isinstance(result.error, PeerLostError) for result in results), results
    assert {result.error.ranks for result in results} == {(1,)}


def fault_in_a_subgroup(rank, transport):
    join_ring(transport=transport, timeout=PATIENT)
    failing, other = dist.new_group(), dist.new_group()
    dist.barrier()
    if rank == 1:
        dist.destroy_process_group(failing)
        with pytest.raises(PeerLostError):
            dist.recv(blank(1), 0)
    else:
        bystander = dist.barrier(other, async_op=True)
        with pytest.raises(PeerLostError, match="lost rank 1") as first:
            dist.all_reduce(torch.ones(9), group=failing)
        later_calls = (
            bystander.wait,
            lambda: dist.all_reduce(torch.ones(9)),
            lambda: dist.barrier(other),
            lambda: dist.isend(torch.ones(9), 1),
            lambda: dist.new_group([0]),
            dist.group.WORLD.world.check,
        )
        for call in later_calls:
            with pytest.raises(PeerLostError) as later:
                call()
            assert (str(later.value), later.value.ranks) == (str(first.value), (1,))
    start_afresh(rank)
    return True


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_fault_sticks_to_the_whole_world_until_the_next_init(transport):
    assert all(run(fault_in_a_subgroup, 2, transport))


def wait_for_a_late_peer(rank, transport, folder):
    join_ring(transport=transport, timeout=PATIENT)
    if rank == 0:
        work = dist.all_reduce(tensor := data(rank, 9), async_op=True)
        with pytest.raises(RingTimeoutError, match="still running"):
            work.wait(timedelta(seconds=0.1))
        assert not work.is_completed()
        (folder / "waited").touch()
        work.wait()  # giving up a wait is no fault
        same(tensor, total(2, 9))
        with pytest.raises(RingTimeoutError, match=r"0\.3 s for rank 1 .* in barrier") as caught:
            releases.barrier(timeout=timedelta(seconds=0.3))
        assert caught.value.ranks == (1,)
        (folder / "timed out").touch()
    else:
        wait_for(folder / "waited")
        dist.all_reduce(data(rank, 9))
        wait_for(folder / "timed out")
    start_afresh(rank)
    return True


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_timeouts_of_a_wait_and_of_a_barrier(transport, tmp_path):
    assert all(run(wait_for_a_late_peer, 2, transport, tmp_path))


def outlast_the_groups_timeout(rank, folder):
    join_ring()
    # Only rank 0 is impatient, and it comes to the set-up last.
    if rank == 1:
        (folder / "ready").touch()
        dist.new_group()
        return wait_for(folder / "timed out")
    wait_for(folder / "ready")
    group = dist.new_group(pg_options=RingOptions(timeout=3))
    with pytest.raises(RingTimeoutError, match=r"3 s for rank 1 .* in all_reduce") as caught:
        dist.all_reduce(torch.ones(3), group=group)
    (folder / "timed out").touch()
    return caught.value.ranks


def test_a_call_times_out_by_its_groups_option(tmp_path):
    assert run(outlast_the_groups_timeout, 2, tmp_path)[0] == (1,)


def join_through(folder, rank, size, timeout):
    store = dist.FileStore(str(folder / "store"))
    options = RingOptions(timeout=timeout)
    dist.init_process_group("ring", store=store, rank=rank, world_size=size, pg_options=options)


def mismatch(rank, transport):
    ones, op = torch.ones(500), (dist.ReduceOp.SUM, dist.ReduceOp.MAX)[rank]
    cases = {
        "broadcast(root 0": lambda: dist.broadcast(ones, 0) if rank else dist.all_reduce(ones),
        "float32 x 499": lambda: dist.all_reduce(ones[rank:]),
        "float32 x 0": lambda: dist.all_reduce(ones[: 500 * rank]),
        "int32 x 500": lambda: dist.all_reduce(ones.int() if rank else ones),
        "max": lambda: dist.all_reduce(ones, op),
        "root 1": lambda: dist.broadcast(ones, rank),
        "reduce(root 0": lambda: dist.reduce(ones, 1 - rank),
        "all_to_all": lambda: dist.all_to_all_single(ones, ones) if rank else dist.barrier(),
        "other sizes": lambda: dist.group.WORLD.allreduce_coalesced(
            [ones[: 7 + rank], ones[7 + rank :]]
        ).wait(),
        "recv(": lambda: dist.recv(ones[1:], 0) if rank else dist.send(ones, 1),
    }
    errors = {}
    for words, call in cases.items():
        join_ring(transport=transport, timeout=PATIENT)
        with pytest.raises(RingError) as caught:
            call()
        errors[words] = caught.value
        dist.destroy_process_group()
    return errors


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_mismatched_calls(transport):
    by_rank = run(mismatch, 2, transport)
    for words in by_rank[0]:
        errors = [found[words] for found in by_rank]
        assert str(errors[0]) == str(errors[1])
        for error in errors:
            assert isinstance(error, MismatchError), error
            assert words in str(error)
            assert error.ranks == (0, 1)


@contextmanager
def interrupted_in(*functions):
    """Sends Ctrl-C once this thread has stayed a while in one of the functions."""

    def press():
        sightings = 0
        while sightings < 3 and not over.wait(0.05):
            sightings += sys._current_frames()[victim].f_code.co_name in functions
        if not over.is_set():
            os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    victim, over = threading.get_ident(), threading.Event()
    threading.Thread(target=press, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        over.set()


def press_ctrl_c(rank, transport):
    calls = [
        ("allreduce", lambda: dist.all_reduce(torch.ones(3))),
        ("_submit", dist.barrier),
        ("wait", lambda: dist.barrier(async_op=True).wait()),
        ("wait", lambda: dist.recv(blank(1), 1)),
    ]
    for function, call in calls:
        join_ring(transport=transport, timeout=PATIENT)
        if rank == 0:
            with interrupted_in(function):
                call()
            with pytest.raises(RingError, match="KeyboardInterrupt"):
                dist.barrier()
        else:
            with pytest.raises(PeerLostError):
                dist.recv(blank(1), 0)
        dist.destroy_process_group()
    return True


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_ctrl_c_interrupts_a_call_or_a_wait(transport):
    assert all(run(press_ctrl_c, 2, transport))


def press_ctrl_c_as_a_call_is_queued(rank):
    join_ring(timeout=PATIENT)
    if rank == 0:
        with (
            mock.patch.object(WorkTracker, "add", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            dist.irecv(blank(2**20), 1)
    with pytest.raises(RingError):
        dist.barrier()
    # A signal that is pending is handled in the first Python code to run: the fault's constructor.
    with (
        mock.patch.object(RingError, "__init__", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        dist.barrier()
    return True


def test_ctrl_c_cannot_leave_a_call_running_on_freed_memory():
    assert all(run(press_ctrl_c_as_a_call_is_queued, 2))


def fail_a_future_and_ddp(rank):
    join_ring(timeout=PATIENT)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    loss = model(torch.ones(4)).sum()
    if rank == 1:
        # Leaves once rank 0 has a call in flight in each group. With no limit, this wait and
        # rank 0's would look like a deadlock.
        return dist.irecv(blank(1), 0, dist.new_group()).wait(timedelta(seconds=PATIENT))
    work = dist.barrier(group := dist.new_group(), async_op=True)
    future = work.get_future()
    threading.Timer(0.3, dist.send, (blank(1), 1, group)).start()
    with pytest.raises(RuntimeError, match="lost rank 1"):
        loss.backward()
    with pytest.raises(RuntimeError, match=r"PeerLostError.*lost rank 1"):
        future.wait()
    assert work.is_completed()
    assert not work.is_success()
    return isinstance(work.exception(), PeerLostError)


def test_a_fault_reaches_a_future_and_stock_ddp():
    assert all(run(fail_a_future_and_ddp, 2))


EXITS_MID_CALL = """
import sys, threading, torch, torch.distributed as dist, lightning_ringstrategy

dist.init_process_group("ring", store=dist.FileStore(sys.argv[1]), rank=1, world_size=2)
groups, waiting = [dist.new_group() for _ in range(3)], threading.Event()

def wait_on_another_group(_):
    waiting.set()
    dist.barrier(groups[1])

dist.barrier(groups[0], async_op=True).get_future().then(wait_on_another_group)
dist.send(torch.ones(1), 0)
waiting.wait()
dist.all_reduce(torch.ones(2**20)[::2], group=groups[2], async_op=True).get_future()
dist.irecv(torch.ones(3), 0).get_future()
"""


def watch_a_peer_exit(rank, folder):
    os.environ["LIGHTNING_RING_JOB"] = "one job"  # though its ranks have different commands
    command = [sys.executable, "-c", EXITS_MID_CALL, str(folder / "store")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as peer:
        try:
            join_through(folder, 0, 2, timeout=120)
            groups = [dist.new_group() for _ in range(3)]
            dist.recv(blank(1), 1)
            dist.barrier(groups[0])
            _, errors = peer.communicate(timeout=60)
        finally:
            peer.kill()
    with pytest.raises(PeerLostError):
        dist.barrier()
    return peer.returncode, errors


def test_a_process_exits_cleanly_with_calls_in_flight(tmp_path):
    """In a fresh interpreter, as the runner's ranks skip Python's shutdown."""
    [(status, errors)] = run(watch_a_peer_exit, 1, tmp_path)
    assert status == 0, errors
    assert "Traceback" not in errors


def call_with_a_timeout(rank, folder):
    def options(kind=dist.AllreduceOptions):
        made = kind()
        made.timeout, made.asyncOp = timedelta(seconds=0.2), False
        return made

    def behind(earlier, tensor):
        dist.all_reduce(earlier, async_op=True)
        dist.group.WORLD.allreduce([tensor], options())

    def behind_a_device():
        install(Late())
        dist.all_reduce(ones, async_op=True)
        time.sleep(0.2)
        releases.barrier(timeout=timedelta(seconds=0.2))

    ones = torch.ones(6)
    calls = {
        "small": lambda: dist.group.WORLD.allreduce([ones], options()),
        "strided": lambda: dist.group.WORLD.allreduce([ones[::2]], options()),
        "broadcast": lambda: dist.group.WORLD.broadcast([ones], options(dist.BroadcastOptions)),
        "queued": lambda: behind(torch.ones(6), ones),
        "in the memory of an earlier one": lambda: behind(ones[::2], ones),
        "behind a device": behind_a_device,
    }
    for name, call in calls.items():
        join_ring(timeout=PATIENT)
        if rank == 0:
            with pytest.raises(RingTimeoutError, match=r"0\.2 s for rank 1"):
                call()
            (folder / name).touch()
        wait_for(folder / name)
        dist.destroy_process_group()
    return True


def test_a_calls_own_timeout_holds_on_every_path(tmp_path):
    assert all(run(call_with_a_timeout, 2, tmp_path, deadline=60))

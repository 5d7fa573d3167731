"""Each fault on four ranks of one host: all survivors raise one error, which names the culprit."""

import ctypes
import inspect
import io
import os
import signal
import subprocess
import sys
import time
import warnings
from contextlib import redirect_stderr, suppress
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from harness import releases
from harness.collective_checks import blank, data, same, total
from harness.ranks import join_ring, outcomes, run
from torch.utils.data import DataLoader

from lightning_ringstrategy import (
    MismatchError,
    PeerLostError,
    RingError,
    RingOptions,
    RingTimeoutError,
)
from lightning_ringstrategy.backend.bootstrap import connection

RANKS = 4
# Beyond the runner's deadline: a test that ends only by this timeout fails as a hang.
PATIENT = {"timeout": 3600, "peer_timeout": 3600}


@pytest.fixture(params=["shm", "tcp"])
def transport(request):
    return request.param


def the_one(errors, kind, ranks):
    """The text of the error that all of them are."""
    assert all(type(error) is kind for error in errors), errors
    assert {(str(error), error.ranks) for error in errors} == {(str(errors[0]), ranks)}
    return str(errors[0])


def errors_of(results, *, without=None):
    return [result.error or result for rank, result in enumerate(results) if rank != without]


def next_line():
    return f"test_fault_table.py:{inspect.currentframe().f_back.f_lineno + 1}"


def reduce_and_check(rank, count=100_000):
    tensor = data(rank, count)
    dist.all_reduce(tensor)
    same(tensor, total(RANKS, count))


def reduce_for_ever(rank):
    while True:
        reduce_and_check(rank)


def wait_for(*paths):
    deadline = time.monotonic() + 150
    while not all(path.exists() for path in paths) and time.monotonic() < deadline:
        time.sleep(0.02)


class Outlasting:
    """A dataset whose worker stays until the survivors have their error."""

    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return 2

    def __getitem__(self, index):
        if index == 1:
            wait_for(*self.paths)
            os._exit(0)
        return index


def be_killed(rank, transport, victim, folder):
    join_ring(transport=transport, **PATIENT)
    if rank == victim:
        dataset = Outlasting([folder / str(other) for other in range(RANKS) if other != victim])
        batches = iter(DataLoader(dataset, num_workers=1, multiprocessing_context="fork"))
        next(batches)
        signal.setitimer(signal.ITIMER_REAL, 0.1)  # kills it in the middle of some call
    try:
        reduce_for_ever(rank)
    finally:
        (folder / str(rank)).touch()


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_is_killed_and_its_loader_s_worker_lives_on(transport, victim, tmp_path):
    results = outcomes(be_killed, RANKS, transport, victim, tmp_path, deadline=120)
    text = the_one(errors_of(results, without=victim), PeerLostError, (victim,))
    assert f"lost rank {victim}" in text
    assert "killed" in text


def be_frozen(rank, transport):
    join_ring(transport=transport, timeout=3600, peer_timeout=2)
    pids = [None] * RANKS
    dist.all_gather_object(pids, os.getpid())
    if rank == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
    try:
        reduce_for_ever(rank)
    finally:
        if rank == 0:
            os.kill(pids[2], signal.SIGCONT)


def test_a_rank_is_frozen_and_learns_of_it_when_it_thaws(transport):
    text = the_one(errors_of(outcomes(be_frozen, RANKS, transport)), PeerLostError, (2,))
    assert "frozen" in text


def be_slow(rank, transport):
    connection.WARN_AFTER_SECONDS = 1.5
    warnings.simplefilter("ignore")
    join_ring(transport=transport, timeout=3600, peer_timeout=2)
    line = next_line()
    dist.barrier()
    with redirect_stderr(io.StringIO()) as said:
        if rank == 2:
            ctypes.PyDLL(None).sleep(4)  # holds the GIL
        reduce_and_check(rank)
    return said.getvalue(), line


def test_each_rank_that_waits_for_a_slow_one_says_so_once(transport):
    texts, lines = zip(*run(be_slow, RANKS, transport), strict=True)
    assert [text.count("has waited 1.5 s for rank 2") for text in texts] == [1, 1, 0, 1]
    assert "".join(texts).count(f"last collective was barrier() at {lines[2]}") == 1


def never_come(rank, transport, folder):
    join_ring(transport=transport, **PATIENT)
    if rank == 2:
        wait_for(folder / "timed out")
    try:
        releases.barrier(timeout=timedelta(seconds=1.5 if rank == 0 else 3600))
        dist.barrier()  # the others' pieces are waiting, so rank 2 may pass before it hears
    finally:
        (folder / "timed out").touch()


def test_a_timeout_names_the_late_rank_and_not_the_one_in_between(transport, tmp_path):
    results = outcomes(never_come, RANKS, transport, tmp_path)
    assert "for rank 2" in the_one(errors_of(results), RingTimeoutError, (2,))


def drop_out(rank, transport):
    errors = []
    for error in (ValueError("no such shard: é\n2"), None):
        join_ring(transport=transport, **PATIENT)
        with suppress(ValueError):
            try:
                reduce_and_check(rank)
                if rank != 2:
                    reduce_and_check(rank)
                elif error:
                    raise error
            except RingError as lost:
                errors.append(lost)
            finally:
                dist.destroy_process_group()
    return errors


def test_a_rank_raises_or_leaves(transport):
    results = run(drop_out, RANKS, transport)
    raised, left = zip(*results[:2], results[3], strict=True)
    assert "raised ValueError: no such shard: é" in the_one(raised, PeerLostError, (2,))
    assert "left the job" in the_one(left, PeerLostError, (2,))


UNCAUGHT = """
import torch.distributed as dist, lightning_ringstrategy
dist.init_process_group("ring")
raise OSError("the disk is full")
"""


def raise_with_no_clean_up(rank):
    if rank == 2:
        # In a fresh interpreter, as the runner's ranks skip Python's shutdown.
        return subprocess.run([sys.executable, "-c", UNCAUGHT], capture_output=True, timeout=150)
    join_ring(**PATIENT)
    reduce_for_ever(rank)


def test_an_uncaught_exception_reaches_the_others():
    results = outcomes(raise_with_no_clean_up, RANKS)
    text = the_one(errors_of(results, without=2), PeerLostError, (2,))
    assert "raised OSError: the disk is full" in text


def in_order(*calls):
    for work in [call() for call in calls]:
        work.wait()


def mismatches(tensor):
    """By some words of the error: what most ranks call, and what the odd ones do."""

    def total():
        return dist.all_reduce(tensor, async_op=True)

    def share():
        return dist.broadcast(blank(3), 0, async_op=True)

    return {
        "broadcast(root 0": (lambda: dist.all_reduce(tensor), lambda: dist.broadcast(tensor, 0)),
        "x 99999": (lambda: dist.all_reduce(tensor), lambda: dist.all_reduce(tensor[1:])),
        "x 1)": (lambda: dist.all_reduce(tensor), lambda: dist.all_reduce(tensor[:1])),
        "int32": (lambda: dist.all_reduce(tensor), lambda: dist.all_reduce(tensor.int())),
        "max": (
            lambda: dist.all_reduce(tensor),
            lambda: dist.all_reduce(tensor, dist.ReduceOp.MAX),
        ),
        "root 3": (lambda: dist.broadcast(tensor, 0), lambda: dist.broadcast(tensor, 3)),
        "x 3)": (lambda: in_order(total, share), lambda: in_order(share, total)),
    }


def mismatch(rank, transport, odd):
    errors = {}
    for words, calls in mismatches(torch.ones(100_000)).items():
        join_ring(transport=transport, **PATIENT)
        with pytest.raises(RingError) as caught:
            calls[rank in odd]()
        errors[words] = caught.value
        dist.destroy_process_group()
    return errors


@pytest.mark.parametrize(("odd", "blamed"), [((2,), (2,)), ((0, 3), (0, 1, 2, 3))])
def test_ranks_differ_in_a_call(transport, odd, blamed):
    by_rank = run(mismatch, RANKS, transport, odd)
    for words in by_rank[0]:
        text = the_one([errors[words] for errors in by_rank], MismatchError, blamed)
        assert words in text
        assert text.count("test_fault_table.py:") == 2
        assert ("ranks 0, 1, 3" if len(odd) == 1 else "ranks 1, 2") in text


def wait_in_different_groups(rank, transport):
    join_ring(transport=transport, **PATIENT)
    other = dist.new_group()
    try:
        if rank == 2:
            line = next_line()
            dist.all_reduce(torch.ones(5), group=other)
        else:
            line = next_line()
            dist.all_reduce(torch.ones(5))
    except RingError as error:
        return error, line


def test_ranks_wait_for_each_other_in_different_groups(transport):
    errors, lines = zip(*run(wait_in_different_groups, RANKS, transport), strict=True)
    text = the_one(errors, MismatchError, (2,))
    assert all(line in text for line in lines)


def wait_through_futures(rank):
    join_ring(**PATIENT)
    groups = [dist.new_group(pg_options=RingOptions(timeout=4)) for _ in range(2)]
    work = dist.all_reduce(torch.ones(5), group=groups[rank == 2], async_op=True)
    with suppress(RuntimeError):
        work.get_future().wait()
    work.wait()


def test_a_deadlock_through_futures_is_named_at_the_timeout():
    the_one(errors_of(outcomes(wait_through_futures, RANKS)), MismatchError, (2,))


def cross_tags(rank, transport):
    join_ring(transport=transport, **PATIENT)
    for tag in (1, 2) if rank else (2, 1):
        (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank, tag=tag)


def test_messages_wait_for_each_other_under_other_tags(transport):
    text = the_one(errors_of(outcomes(cross_tags, 2, transport)), MismatchError, (0, 1))
    assert "send(tag 1" in text
    assert "recv(tag 2" in text


def recover_and_then_leave(rank):
    join_ring(**PATIENT)
    group = dist.new_group()
    try:
        raise KeyError("handled long ago")
    except KeyError:
        dist.destroy_process_group(group)
    dist.barrier()
    if rank == 2:
        return dist.destroy_process_group()
    dist.barrier()


def test_an_exception_from_which_a_rank_recovered_is_not_given_as_the_cause():
    results = outcomes(recover_and_then_leave, RANKS)
    assert "left the job" in the_one(errors_of(results, without=2), PeerLostError, (2,))


def holdings():
    process = psutil.Process()
    shared = [area.path for area in process.memory_maps() if "memfd" in area.path]
    return process.num_fds(), process.num_threads(), shared


def be_signalled(rank, transport, number, folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    before = holdings()
    store = dist.FileStore(str(folder / "store"))
    os.environ["LIGHTNING_RING_TRANSPORT"] = transport
    dist.init_process_group("ring", store=store, rank=rank, world_size=RANKS)
    reduce_and_check(rank)
    try:
        if rank == 2:
            signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), number))
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        reduce_for_ever(rank)
    finally:
        dist.destroy_process_group()
        assert holdings() == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_one_rank_ends_all_and_leaves_nothing(transport, number, tmp_path):
    results = outcomes(be_signalled, RANKS, transport, number, tmp_path)
    text = the_one(errors_of(results, without=2), PeerLostError, (2,))
    if number == signal.SIGINT:
        assert isinstance(results[2].error, KeyboardInterrupt), results[2].trace
        assert "KeyboardInterrupt" in text

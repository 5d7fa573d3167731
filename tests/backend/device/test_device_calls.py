"""What is particular to device tensors: order, the pool's bound, and faults."""

import random
import signal
import threading
import time
import traceback
import warnings
from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import releases
from harness.collective_checks import blank, data, same, total
from harness.late_device import BUFFER_BYTES, Late, install, leave, on_cpu
from harness.ranks import join_ring, run
from test_refused_arguments import REFUSALS

from lightning_ringstrategy import MismatchError, RingError, RingTimeoutError
from lightning_ringstrategy._core import Operation
from lightning_ringstrategy.backend.device import staging_thread
from lightning_ringstrategy.backend.device.staged_call import _ENVELOPE, BUFFERS
from lightning_ringstrategy.backend.group import Purpose
from lightning_ringstrategy.backend.staging import Staging
from lightning_ringstrategy.backend.work import WorkTracker

SIZE = 3
CHUNK = BUFFER_BYTES // 4  # elements
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def async_sum(tensor):
    return dist.all_reduce(tensor, async_op=True)


def meet(name, store=None):
    """A barrier that does not use the ring."""
    store = store or dist.distributed_c10d._get_default_store()
    if store.add(name, 1) == SIZE:
        store.set(f"{name}, all", "")
    store.wait([f"{name}, all"])


def eventually(condition):
    end = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.005)


@case
def copies_follow_the_callers_stream_and_the_caller_goes_on(rank, gpu):
    def produced(count, salt=0):
        tensor = blank(count)
        gpu.callers.later(lambda: tensor.copy_(data(rank, count, salt)))
        return tensor

    def in_use(count):
        tensor = blank(count)
        gpu.callers.later(lambda: tensor.zero_())
        return tensor

    with gpu.callers.held():
        small, large, strided = produced(5), produced(700), produced(600)
        whole, received = in_use(SIZE * 300), in_use(400)
        works = [async_sum(small), async_sum(large), async_sum(strided[::2]), async_sum(strided)]
        works.append(releases.all_gather_single(whole, produced(300, 1), async_op=True))
        works.append(dist.isend(produced(400, 2), (rank + 1) % SIZE))
        works.append(dist.irecv(received, (rank - 1) % SIZE))
        with pytest.raises(RingTimeoutError):
            works[0].wait(timedelta(milliseconds=50))
        assert not any(work.is_completed() for work in works)
    for work in works:
        work.wait()
    twice = total(SIZE, 600)
    twice[::2] *= SIZE
    same([small, large, strided], [total(SIZE, 5), total(SIZE, 700), twice])
    same(whole, torch.cat([data(other, 300, 1) for other in range(SIZE)]))
    same(received, data((rank - 1) % SIZE, 400, 2))


@case
def cpu_and_device_calls_keep_their_order(rank, gpu):
    """Calls of one size, so that one which overtook another would give a wrong sum."""
    plan, own = random.Random(1), random.Random(rank)
    tensors, works = [], []
    for salt in range(60):
        # Ranks may differ in device where a call fits one buffer.
        count = plan.choice((CHUNK, CHUNK, 3 * CHUNK))
        with on_cpu() if (own if count == CHUNK else plan).random() < 0.5 else nullcontext():
            tensors.append(data(rank, 2 * count, salt)[:: own.choice((1, 2))][:count])
            tensors[-1].copy_(data(rank, count, salt))
            works.append(dist.all_reduce(tensors[-1], async_op=own.random() < 0.8))
    dist.barrier()
    assert all(work.is_completed() for work in works if work)
    same(tensors, [total(SIZE, len(tensor), salt) for salt, tensor in enumerate(tensors)])


@case
def a_small_call_matches_a_cpu_ranks(rank, gpu):
    tensors = [data(rank, count, count) for count in (3, 0, 9)]
    whole, own = blank(SIZE, 7), blank(7)
    with on_cpu() if rank == 1 else nullcontext():
        dist.group.WORLD.allreduce_coalesced(tensors).wait()
        releases.all_gather_single(whole, data(rank, 7))
        releases.reduce_scatter_single(own, data(rank, SIZE * 7))
    same(tensors, [total(SIZE, count, count) for count in (3, 0, 9)])
    same(whole, torch.stack([data(other, 7) for other in range(SIZE)]))
    same(own, total(SIZE, SIZE * 7).view(SIZE, 7)[rank])


@case
def the_pool_is_bounded_and_standing_receives_take_none_of_it(rank, gpu):
    peers, tags = [other for other in range(SIZE) if other != rank], range(2 * BUFFERS)
    found = {(peer, tag): blank(5 * CHUNK) for peer in peers for tag in tags}
    works = [dist.irecv(tensor, peer, tag=tag) for (peer, tag), tensor in found.items()]
    sums = [data(rank, 9 * CHUNK, salt) for salt in tags]
    for work in [async_sum(tensor) for tensor in sums]:
        work.wait()
    for peer, tag in random.Random(rank).sample(list(found), len(found)):
        works.append(dist.isend(data(rank, 5 * CHUNK, 10 * tag + peer), peer, tag=tag))
    for work in works:
        work.wait()
    same(sums, [total(SIZE, 9 * CHUNK, salt) for salt in tags])
    same(found, {(peer, tag): data(peer, 5 * CHUNK, 10 * tag + rank) for peer, tag in found})
    assert len(gpu.buffers) == 3 * BUFFERS


@case
def copies_overlap_with_the_ring(rank, gpu):
    """Rank 0's first chunk cannot end before the others call, yet it loads those that follow."""
    tensor = data(rank, 9 * CHUNK)
    with gpu.callers.held() if rank else nullcontext():
        work = async_sum(tensor)
        if rank == 0:
            eventually(lambda: len(gpu.buffers) == BUFFERS)
        meet("loaded")
    work.wait()
    same(tensor, total(SIZE, 9 * CHUNK))


@case
def a_pause_that_is_over_before_it_begins(rank, gpu):
    """As when the staging thread loses its core at that moment."""
    with mock.patch.object(staging_thread, "_LONGEST_PAUSE", 1e-8):
        dist.all_reduce(tensor := data(rank, 3))
    same(tensor, total(SIZE, 3))


@case
def groups_do_not_wait_for_each_other(rank, gpu):
    groups = [dist.new_group(), dist.new_group()]
    tensors = [data(rank, 9 * CHUNK, salt) for salt in range(2)]
    order = (0, 1) if rank else (1, 0)
    for work in [dist.all_reduce(tensors[n], group=groups[n], async_op=True) for n in order]:
        work.wait()
    same(tensors, [total(SIZE, 9 * CHUNK, salt) for salt in range(2)])


@case
def compressed_gradients_keep_their_residual_and_findings_across_chunks(rank, gpu):
    count, sizes, steps = 9 * CHUNK, [5, 6 * CHUNK, 3 * CHUNK - 5], 8
    mean, residual, drift = total(SIZE, count).double() / SIZE, torch.zeros(count), 0
    for _ in range(steps):
        tensor = data(rank, count)
        assert dist.group.WORLD.start_average(list(tensor.split(sizes)), "int8", residual)() == []
        drift += tensor - mean
    # What has not arrived is in the residuals, element by element.
    dist.all_reduce(residual)
    assert drift.abs().max() > 50
    torch.testing.assert_close(-drift, residual.double() / SIZE, rtol=0, atol=0.1)

    tensor = data(rank, count)
    tensor[7 * CHUNK] = torch.inf if rank == 1 else 0
    found = [None] * SIZE
    dist.all_gather_object(found, dist.group.WORLD.start_average(list(tensor.split(sizes)))())
    assert tensor.isinf().nonzero().tolist() == [[7 * CHUNK]]
    assert {finding for own in found for finding in own} - {(-1, 2)} == {(1, 2)}


@case
def bad_arguments_are_refused_at_the_call(rank, gpu):
    warnings.simplefilter("ignore")
    pair = dist.new_group([0, 1])
    refusals = {
        "one input and one output": lambda: dist.all_to_all([blank(2)], [blank(2)]),
        "as much as it sends": lambda: dist.all_to_all_single(blank(3), blank(6)),
        "rank 2 is not in": lambda: dist.broadcast(blank(900), group=pair, group_src=2),
        "share memory": lambda: dist.all_gather([blank(900)] * SIZE, blank(900)),
        "residual": lambda: dist.group.WORLD.start_average([blank(900)], "int8", blank(899)),
        "floating-point": lambda: dist.group.WORLD.start_average([torch.arange(900)]),
    }
    for words in "band of float32", "avg of bool", "avg of uint64", "expanded", "itself", "tag":
        refusals[words] = REFUSALS[words]
    for words, call in refusals.items() if rank == 0 else ():
        with pytest.raises(ValueError, match=words):
            call()
    dist.all_reduce(tensor := data(rank, 900))
    same(tensor, total(SIZE, 900))


def expect_mismatch(call, *words):
    """At least one rank gets the mismatch itself, and every rank an error that sticks."""
    with pytest.raises(RingError) as caught:
        call(), dist.barrier()
    with pytest.raises(type(caught.value)):
        dist.all_reduce(blank(1))
    text = "".join(traceback.format_exception_only(caught.value))
    store = dist.distributed_c10d._get_default_store()
    if isinstance(caught.value, MismatchError) and all(word in text for word in words):
        store.set(str(words), "")
    store.wait([str(words)], timedelta(seconds=30))


@case
def sizes_that_differ_by_whole_chunks(rank, gpu):
    tensor = data(rank, (3 if rank == 1 else 2) * CHUNK)
    expect_mismatch(lambda: dist.all_reduce(tensor), f"x {2 * CHUNK})", f"x {3 * CHUNK})")
    same(tensor, data(rank, len(tensor)))


@case
def two_small_calls_against_one_large(rank, gpu):
    tensor = data(rank, 2 * CHUNK)
    parts = tensor.chunk(2 if rank == 1 else 1)
    expect_mismatch(lambda: [dist.all_reduce(part) for part in parts], f"x {CHUNK})")
    same(tensor, data(rank, len(tensor)))


@case
def tensors_that_differ_only_in_a_late_chunk(rank, gpu):
    tensor = data(rank, 3 * CHUNK)
    parts = list(tensor.split(3 * CHUNK - 1 - rank % 2))
    expect_mismatch(lambda: dist.group.WORLD.allreduce_coalesced(parts).wait(), "other sizes")
    same(tensor, data(rank, len(tensor)))


@case
def large_calls_on_a_device_and_a_cpu(rank, gpu):
    pair = dist.new_group([0, 1])
    with on_cpu() if rank else nullcontext():
        expect_mismatch(
            lambda: rank < 2 and dist.all_reduce(blank(2 * CHUNK), group=pair), f"x {2 * CHUNK})"
        )


def exchange(rank, sent, received):
    if rank == 0:
        dist.send(sent, 1)
    elif rank == 1:
        dist.recv(received, 0)


@case
def messages_of_different_sizes(rank, gpu):
    received = torch.zeros(2 * CHUNK)
    expect_mismatch(
        lambda: exchange(rank, blank(3 * CHUNK), received), "send(", "recv(", f"x {3 * CHUNK})"
    )
    assert not received.any()


@case
def gathered_bytes_keep_their_place_behind_device_calls(rank, gpu):
    tensor = data(rank, 9 * CHUNK)
    if rank == 0:
        gpu.callers.later(lambda: time.sleep(0.1))
    work = async_sum(tensor)
    assert dist.group.WORLD.gather_bytes(bytes([rank]), Purpose.MESSAGE) == bytes(range(SIZE))
    assert work.is_completed()
    same(tensor, total(SIZE, 9 * CHUNK))


@case
def an_envelope_does_not_pass_for_a_cpu_message(rank, gpu):
    tensor = torch.zeros(_ENVELOPE.size, dtype=torch.uint8)
    opaque = tensor.view(torch.float8_e5m2)
    with on_cpu() if rank else nullcontext():
        expect_mismatch(lambda: exchange(rank, opaque, opaque), ", a device tensor)")
    assert not tensor.any()


def expect_a_clean_end(gpu, works):
    for work in works:
        with pytest.raises(RingError):
            work.wait()
    with pytest.raises(RingError):
        async_sum(blank(1))
    eventually(lambda: all(buffer() is None for buffer in gpu.buffers))


def calls_in_flight(rank):
    works = [async_sum(blank(9 * CHUNK)), dist.irecv(blank(900), (rank + 1) % SIZE)]
    with on_cpu():
        return [*works, async_sum(blank(9))]


@case
def a_copy_that_fails(rank, gpu):
    def copy(copies):
        if len(gpu.buffers) == BUFFERS:
            raise RuntimeError("an illegal memory access")
        return Late.copy(gpu, copies)

    if rank == 1:
        gpu.copy = copy
    with gpu.callers.held():
        works = calls_in_flight(rank)
        meet("posted to fail")
    if rank == 1:
        with pytest.raises(
            RingError, match=r"test_device_calls.py:\d+: an illegal memory access"
        ) as caught:
            works[0].wait()
        assert caught.value.ranks == (1,)
    expect_a_clean_end(gpu, works)


@case
def an_interrupt(rank, gpu):
    with gpu.callers.held() if rank == 2 else nullcontext():
        works = calls_in_flight(rank)
        meet("posted")
        if rank == 1:
            eventually(lambda: gpu.buffers)
            main = threading.main_thread().ident

            def interrupt():
                eventually(lambda: works[0].native.awaited)
                signal.pthread_kill(main, signal.SIGINT)

            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Thread(target=interrupt).start()
            with pytest.raises(KeyboardInterrupt):
                works[0].wait()
        expect_a_clean_end(gpu, works)


def interrupt_an_average(rank, name):
    """The core may hold the call's addresses when Ctrl-C comes, but nothing holds its memory."""
    tensor = data(rank, 9 * CHUNK)
    if rank == 0:
        with (
            mock.patch.object(WorkTracker, "add", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            dist.group.WORLD.start_average([tensor])
    meet(f"interrupted on {name}")
    # What rank 0 sent before it stopped may be all that a peer needs of the first call.
    with pytest.raises(RingError):
        dist.group.WORLD.start_average([data(rank, 9 * CHUNK)])(), dist.barrier()
    same(tensor, data(rank, 9 * CHUNK))


@case
def an_interrupt_as_an_average_is_queued(rank, gpu):
    interrupt_an_average(rank, "a device")


@case
def an_interrupt_as_an_average_is_queued_on_the_cpu(rank, gpu):
    with on_cpu():
        interrupt_an_average(rank, "the CPU")


@case
def a_device_that_never_finishes(rank, gpu):
    alone, _ = dist.new_subgroups(1, timeout=timedelta(seconds=0.2))
    with gpu.callers.held(), pytest.raises(RingTimeoutError, match="its own device") as caught:
        dist.all_reduce(blank(3), group=alone)
    assert caught.value.ranks == (rank,)


@case
def a_receive_has_a_deadline_only_once_it_is_awaited(rank, gpu):
    if rank == 0:
        group = dist.group.WORLD
        job = group._run_staged(Staging(Operation.RECEIVE, outputs=[blank(3)]), root=1, timeout=0.2)
        time.sleep(0.5)
        assert not job.is_completed()
        with pytest.raises(RingTimeoutError):
            job.wait()
    meet("timed out")


@case
def destroying_a_group_finishes_its_collectives_and_ends_its_thread(rank, gpu):
    tensor = data(rank, 9 * CHUNK)
    async_sum(tensor)
    dist.destroy_process_group()
    same(tensor, total(SIZE, 9 * CHUNK))
    assert "ring-staging" not in [thread.name for thread in threading.enumerate()]
    eventually(lambda: all(buffer() is None for buffer in gpu.buffers))


def run_cases(rank):
    failures = {}
    for name, function in CASES.items():
        gpu = install(Late())
        join_ring(transport="tcp" if "compressed" in name else "shm")
        store = dist.distributed_c10d._get_default_store()
        try:
            function(rank, gpu)
        except (Exception, pytest.fail.Exception):
            failures[name] = f"rank {rank}: {traceback.format_exc()}"
        meet(name, store)
        if dist.is_initialized():
            leave()
    # The store ends with rank 0, and the others may still be in `meet`.
    store.add("left", 1)
    eventually(lambda: rank != 0 or store.add("left", 0) == SIZE)
    return failures


@pytest.fixture(scope="module")
def failures_by_rank():
    return run(run_cases, SIZE, deadline=600)


@pytest.mark.parametrize("name", CASES)
def test_case(failures_by_rank, name):
    if reports := [failures[name] for failures in failures_by_rank if name in failures]:
        pytest.fail("\n".join(reports), pytrace=False)

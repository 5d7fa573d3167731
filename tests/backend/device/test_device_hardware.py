"""Calls between two ranks that share one GPU. CI runs the same programs on the stand-in."""

import sys

import pytest
import torch
import torch.distributed as dist
from harness.collective_checks import blank, data, same, total
from harness.devices import CUDA, MPS, SIZE, STAND_IN, keep_busy, run_on
from harness.ranks import join_ring

from lightning_ringstrategy import MismatchError, all_sum
from lightning_ringstrategy.backend.device import staged_call


def late(values, device):
    """On a GPU, the values reach the tensor only after kernels that are still running."""
    source, tensor = values.to(device), blank(*values.shape).to(device)
    keep_busy(device)
    return tensor.copy_(source)


def communicate(rank, device):
    if device == STAND_IN:
        staged_call.BUFFER_BYTES = 1024
    join_ring()
    peer = 1 - rank
    # The second count uses every buffer more than once.
    for count in 6, (2 * staged_call.BUFFERS + 1) * staged_call.BUFFER_BYTES // 4 + 2:
        own, everyones = data(rank, count), total(SIZE, count)
        dist.all_reduce(tensor := late(own, device))
        same((tensor + 1).cpu(), everyones + 1)

        tensor = late(own, device)
        future = dist.all_reduce(tensor[1::2], async_op=True).get_future()
        same(future.then(lambda done: done.value()[0]).wait().cpu(), everyones[1::2])
        same(tensor[::2].cpu(), own[::2])

        dist.all_gather(list(whole := late(blank(SIZE, count), device)), late(own, device))
        same(whole.cpu(), torch.stack([data(other, count) for other in range(SIZE)]))

        half = late(blank(count // 2), device)
        dist.reduce_scatter(half, list(late(own, device).chunk(SIZE)))
        same(half.cpu(), everyones.chunk(SIZE)[rank])

        dist.broadcast(tensor := late(own, device).bfloat16(), 1)
        same(tensor.cpu(), data(1, count).bfloat16())

        tensor = late(blank(count), device)
        for work in [dist.isend(late(own, device), peer), dist.irecv(tensor, peer)]:
            work.wait()
        same(tensor.cpu(), data(peer, count))
    dist.destroy_process_group()


@pytest.mark.parametrize("device", [STAND_IN, CUDA, MPS])
def test_calls_follow_the_kernels_before_them(device):
    run_on(device, communicate)


def use_another_stream(rank, device):
    join_ring()
    with torch.Stream(device):
        work = dist.all_reduce(tensor := late(data(rank, 2**22), device), async_op=True)
    work.wait()
    same(tensor.cpu(), total(SIZE, 2**22))
    pool = dist.group.WORLD._staging_thread.context.collectives.buffers
    assert [buffer.is_pinned() for buffer in pool.values()] == [True] * staged_call.BUFFERS


@pytest.mark.parametrize("device", [STAND_IN, CUDA])
def test_another_stream_is_followed_through_pinned_buffers(device):
    run_on(device, use_another_stream)


def capture(rank, device):
    join_ring()
    tensor = torch.ones(4, device=device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        tensor.add_(1)
        with pytest.raises(ValueError, match="CUDA graph"):
            dist.all_reduce(tensor)


@pytest.mark.parametrize("device", [CUDA])
def test_a_capture_is_refused(device):
    run_on(device, capture)


def disagree(rank, device, in_backward):
    join_ring()
    tensor = torch.ones(4, device=device, requires_grad=True)
    loss = all_sum(tensor).sum()
    try:
        if in_backward and rank == 0:  # on autograd's thread, which has no line of the user's
            loss.backward()
        else:
            dist.all_reduce(torch.ones(5 + rank, device=device))
    except MismatchError as error:
        return str(error), sys.exc_info()[2].tb_lineno


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("device", [STAND_IN, CUDA, MPS])
def test_an_error_has_the_users_lines(device, in_backward):
    texts, lines = zip(*run_on(device, disagree, in_backward), strict=True)
    for text in texts:
        assert all(f"test_device_hardware.py:{line}" in text for line in lines), text

"""Two ranks that share one real GPU. CI runs the same programs on the stand-in."""

import multiprocessing
import os
import warnings

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from harness import ranks
from harness.collective_checks import blank, data, same, total
from harness.late_device import Late, install
from harness.ranks import join_ring, run
from torch.utils.data import DataLoader

from lightning_ringstrategy.backend.device import staged_call

SIZE = 2

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")
DEVICES = [
    pytest.param("cpu", id="stand-in"),
    pytest.param("cuda", marks=needs_cuda),
    pytest.param("mps", marks=needs_mps),
]


@pytest.fixture(autouse=True)
def fresh_interpreters(monkeypatch):
    """Metal does not work in a forked process."""
    if torch.backends.mps.is_available():
        monkeypatch.setattr(ranks, "_context", multiprocessing.get_context("spawn"))


def late(values, device):
    """On a GPU, the values reach the tensor only after kernels that are still running."""
    source, tensor = values.to(device), blank(*values.shape).to(device)
    if device != "cpu":
        square = torch.eye(2048, device=device)
        for _ in range(20):
            square = square @ square
    return tensor.copy_(source)


def communicate(rank, device):
    if device == "cpu":
        install(Late())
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

        dist.all_gather_single(whole := late(blank(SIZE, count), device), late(own, device))
        same(whole.cpu(), torch.stack([data(other, count) for other in range(SIZE)]))

        dist.reduce_scatter_single(half := late(blank(count // 2), device), late(own, device))
        same(half.cpu(), everyones.chunk(SIZE)[rank])

        dist.broadcast(tensor := late(own, device).bfloat16(), 1)
        same(tensor.cpu(), data(1, count).bfloat16())

        tensor = late(blank(count), device)
        for work in [dist.isend(late(own, device), peer), dist.irecv(tensor, peer)]:
            work.wait()
        same(tensor.cpu(), data(peer, count))
    dist.destroy_process_group()


@pytest.mark.parametrize("device", DEVICES)
def test_calls_follow_the_kernels_before_them(device):
    run(communicate, SIZE, device)


def use_streams_and_graphs(rank):
    join_ring()
    with torch.cuda.stream(torch.cuda.Stream()):
        work = dist.all_reduce(tensor := late(data(rank, 2**22), "cuda"), async_op=True)
    work.wait()
    same(tensor.cpu(), total(SIZE, 2**22))
    pool = dist.group.WORLD._staging_thread.context.collectives.buffers
    assert [buffer.is_pinned() for buffer in pool.values()] == [True] * staged_call.BUFFERS
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        tensor.add_(1)
        with pytest.raises(ValueError, match="CUDA graph"):
            dist.all_reduce(tensor)


@needs_cuda
def test_another_stream_is_followed_and_a_capture_is_refused():
    run(use_streams_and_graphs, SIZE)


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = torch.nn.Linear(8, 40), torch.nn.Tanh(), torch.nn.Linear(40, 1)
        self.net = torch.nn.Sequential(*layers)

    def training_step(self, batch, index):
        return (self.net(batch) - batch[:, :1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def rows():
    return data(0, 24 * 8).view(24, 8) / 50_000


def train(rank, device):
    warnings.simplefilter("ignore")
    if device == "cpu":
        install(Late())
    os.environ.update(NODE_RANK=str(rank), LOCAL_RANK="0")  # so that both take the first GPU
    trainer = pl.Trainer(
        strategy="ring",
        accelerator=device,
        devices=1,
        num_nodes=SIZE,
        max_epochs=1,
        barebones=True,
        use_distributed_sampler=False,
    )
    trainer.fit(module := Regression(), DataLoader(rows()[rank::SIZE], batch_size=4))
    return module.cpu().state_dict()


@pytest.mark.parametrize("device", DEVICES)
def test_training_matches_one_process(device):
    module = Regression()
    optimizer = module.configure_optimizers()
    for batch in rows().split(4 * SIZE):
        optimizer.zero_grad()
        module.training_step(batch, 0).backward()
        optimizer.step()
    first, second = run(train, SIZE, device)
    same(first, second)
    torch.testing.assert_close(first, module.state_dict(), rtol=1e-4, atol=1e-5)

"""FSDP2 and Accelerate on the ring backend, against one process."""

import pytest
import torch
import torch.distributed as dist
from harness.ranks import join_ring, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.utils.data import DataLoader

ROWS = torch.randn(48, 8, generator=torch.Generator().manual_seed(7))
MOST_NORM = 0.3


def network(seed=0):
    """No layer's rows divide evenly among the ranks. In float32, FSDP asks the backend for avg."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 33), nn.Tanh(), nn.Linear(33, 3))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def loss(model, rows):
    return (model(rows[:, :5]) - rows[:, 5:]).square().mean()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train(model, rank=0, size=1):
    optimizer, norms = sgd(model), []
    for batch in ROWS.split(12):
        optimizer.zero_grad()
        loss(model, batch[rank::size]).backward()
        norms.append(whole(get_total_norm([parameter.grad for parameter in model.parameters()])))
        clip_grads_with_norm_(model.parameters(), MOST_NORM, norms[-1])
        optimizer.step()
    return [*(whole(parameter.detach()) for parameter in model.parameters()), *norms]


def assert_trained_as_one_process(by_rank):
    expected = train(network())
    assert expected[-1] > MOST_NORM
    torch.testing.assert_close(by_rank, [expected] * len(by_rank), rtol=0, atol=1e-6)


def train_fully_sharded(rank, shape):
    join_ring()
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    model = network()
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh)
    assert model[0].weight.to_local().shape == (17 - rank % 2, 5)
    return train(model, rank, dist.get_world_size())


@pytest.mark.parametrize(("size", "shape"), [(2, (2,)), (4, (2, 2))], ids=["sharded", "hybrid"])
def test_fully_shard(size, shape):
    assert_trained_as_one_process(run(train_fully_sharded, size, shape))


def train_with_accelerate(rank):
    from accelerate import Accelerator  # here, so that only these ranks spend the time

    join_ring()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    assert (dist.get_backend(), accelerator.num_processes) == ("ring", 2)
    model, norms = network(seed=rank), []
    model, optimizer, batches = accelerator.prepare(model, sgd(model), DataLoader(ROWS, 3))
    assert isinstance(model, DistributedDataParallel)
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(loss(model, batch))
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), MOST_NORM))
            optimizer.step()
            optimizer.zero_grad()

    uneven = accelerator.prepare(DataLoader(ROWS[:7], 3))
    assert torch.cat([accelerator.gather_for_metrics(rows) for rows in uneven]).equal(ROWS[:7])
    return [*(parameter.detach() for parameter in model.parameters()), *norms]


def test_accelerate():
    assert_trained_as_one_process(run(train_with_accelerate, 2))

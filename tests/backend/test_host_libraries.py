"""Libraries built on torch.distributed, each on two ranks against one process."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from harness import releases
from harness.collective_checks import data, same, total
from harness.ranks import join_ring, run
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import CatMetric, MeanSquaredError, PearsonCorrCoef

from lightning_ringstrategy.backend.registration import register


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 2)).double()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(model, optimizer, rank=0, size=1, backward=torch.Tensor.backward):
    batches = torch.randn(4, 8, 8, generator=torch.Generator().manual_seed(7)).double()
    for batch in batches[:, rank::size]:
        optimizer.zero_grad()
        backward((model(batch[:, :6]) - batch[:, 6:]).square().mean())
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


def assert_trained_as_one_process(by_rank):
    expected = train(model := network(), sgd(model))
    same(by_rank[0], by_rank[1])
    torch.testing.assert_close(by_rank[0], expected, rtol=0, atol=1e-12)


def hook_with_two_calls(_, bucket):
    """A callback that starts a call and waits for it, as PowerSGD's does."""

    def average(future):
        call = dist.all_reduce(future.value()[0] / 2, ReduceOp.AVG, async_op=True)
        return call.get_future().wait()[0]

    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(average)


SMALL = {"bucket_cap_mb": 0.0005}
DDP_VARIANTS = {
    "plain": ({}, None, None),
    "small buckets": (SMALL | {"gradient_as_bucket_view": True}, None, None),
    "unused parameters": ({"find_unused_parameters": True}, None, None),
    "static graph": ({"static_graph": True}, None, None),
    "stock hook": (SMALL, allreduce_hook, None),
    "hook with two calls": ({}, hook_with_two_calls, None),
    "compiled": ({}, None, "aot_eager"),
}


def train_each_variant(rank):
    join_ring()
    results = {}
    for name, (options, hook, compiler) in DDP_VARIANTS.items():
        model = DistributedDataParallel(network(seed=rank), **options)
        if hook:
            model.register_comm_hook(None, hook)
        if compiler:
            model = torch.compile(model, backend=compiler)
        results[name] = train(model, sgd(model), rank, 2)
    return results


@pytest.fixture(scope="module")
def ddp_results():
    return run(train_each_variant, 2)


@pytest.mark.parametrize("variant", DDP_VARIANTS)
def test_stock_ddp(ddp_results, variant):
    assert_trained_as_one_process([results[variant] for results in ddp_results])


def train_with_fabric(rank):
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0", LOCAL_WORLD_SIZE="2")
    strategy = DDPStrategy(process_group_backend="ring")
    fabric = Fabric(accelerator="cpu", strategy=strategy, devices=2)
    fabric.launch()
    assert dist.get_backend() == "ring"
    assert fabric.broadcast({"from": rank}, src=1) == {"from": 1}
    same(fabric.all_gather(data(rank, 5)), torch.stack([data(0, 5), data(1, 5)]))
    same(fabric.all_reduce(data(rank, 5)), total(2, 5) / 2)
    fabric.barrier()
    model = network(seed=rank)
    return train(*fabric.setup(model, sgd(model)), rank, 2, fabric.backward)


def test_fabric():
    assert_trained_as_one_process(run(train_with_fabric, 2))


def measure(rows):
    guesses, targets = data(0, 20)[rows] / 1e4, data(1, 20)[rows] / 1e4
    error, correlation, joined = MeanSquaredError(), PearsonCorrCoef(), CatMetric()
    error.update(guesses, targets)
    correlation.update(guesses, targets)
    joined.update(guesses)
    return [metric.compute() for metric in (error, correlation, joined)]


def measure_uneven_shares(rank):
    join_ring()
    return measure(slice(7, None) if rank else slice(7))


def test_torchmetrics():
    torch.testing.assert_close(run(measure_uneven_shares, 2), [measure(slice(None))] * 2)


def use_functional_collectives(rank):
    join_ring()
    group, tensor = dist.group.WORLD, data(rank, 8)

    def eager_call(tensor):
        dist.all_reduce(doubled := tensor * 2)
        return doubled + 1

    results = [
        functional.all_reduce(tensor, "avg", group),
        functional.broadcast(tensor, 1, group),
        releases.functional_all_gather(tensor, 0, group),
        releases.functional_reduce_scatter(tensor, "sum", 0, group),
        functional.all_to_all_single(tensor, None, None, group),
        *functional.all_reduce_coalesced([tensor, tensor[:3]], "max", group),
        torch.compile(eager_call, backend="aot_eager")(tensor),
        distribute_tensor(tensor, init_device_mesh("cpu", (2,)), [Shard(0)]).full_tensor(),
    ]
    return [result.tolist() for result in results]


def test_functional_collectives_and_dtensor():
    rows = torch.stack([data(0, 8), data(1, 8)])
    for rank, results in enumerate(run(use_functional_collectives, 2)):
        share = rows[:, 4 * rank : 4 * rank + 4]
        expected = [rows.mean(0), rows[1], rows.flatten(), share.sum(0), share.flatten()]
        expected += [rows.amax(0), rows.amax(0)[:3], 2 * rows.sum(0) + 1, rows[0]]
        assert results == [tensor.tolist() for tensor in expected]


# What the backend takes for granted about torch.


def test_a_reduce_op_hashes_to_its_kind():
    options = dist.AllreduceOptions()
    for kind in ReduceOp.RedOpType.__members__.values():
        if kind != ReduceOp.PREMUL_SUM:
            options.reduceOp = kind
            assert hash(options.reduceOp) == hash(ReduceOp(kind)) == kind.value
    assert hash(dist._make_nccl_premul_sum(2.0)) == ReduceOp.PREMUL_SUM.value


def test_options_start_asynchronous_with_a_negative_timeout():
    for options in (dist.AllreduceOptions(), dist.BarrierOptions(), dist.BroadcastOptions()):
        assert options.asyncOp
        assert options.timeout.total_seconds() < 0


def test_a_view_of_freed_memory_has_its_offset_for_an_address():
    view = torch.ones(8)[3:]
    view.untyped_storage().resize_(0)
    assert view.data_ptr() == 3 * view.itemsize


def test_registering_leaves_the_default_backend_alone():
    register()
    assert dist.Backend.default_device_backend_map["cpu"] == "gloo"
    assert dist.is_backend_available("ring")

"""A bad argument is refused by name, before anything is sent, and the group carries on."""

import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import releases
from harness.collective_checks import data, total
from harness.ranks import join_ring, run
from torch import ones
from torch.distributed import ReduceOp


def world():
    return dist.group.WORLD


def view_of_freed_memory():
    view = ones(8)[4:]
    view.untyped_storage().resize_(0)
    return view


def wrapper():
    return torch.distributed._functional_collectives.AsyncCollectiveTensor(ones(8)[4:])


# The words that the error must hold, and the call.
REFUSALS = {
    "on meta": lambda: dist.all_reduce(ones(2, device="meta")),
    "sparse_coo": lambda: dist.broadcast(ones(2).to_sparse(), 0),
    "MAX on a sparse": lambda: dist.all_reduce(ones(2).to_sparse(), ReduceOp.MAX),
    "AVG on a sparse torch.int32": lambda: dist.all_reduce(ones(2).int().to_sparse(), ReduceOp.AVG),
    "sparse_csr": lambda: dist.all_reduce(ones(2, 2).to_sparse_csr()),
    "nested": lambda: dist.all_reduce(torch.nested.nested_tensor([ones(1), ones(2)])),
    "quantized": lambda: dist.broadcast(torch.quantize_per_tensor(ones(2), 1, 0, torch.qint8), 0),
    "Tensor has no memory": lambda: dist.all_reduce(view_of_freed_memory()),
    "AsyncCollectiveTensor has no memory": lambda: dist.all_reduce(wrapper()),
    "expanded": lambda: dist.all_reduce(ones(1).expand(3)),
    "PREMUL_SUM on torch.int32": lambda: dist.all_reduce(
        ones(2).int(), dist._make_nccl_premul_sum(2.0)
    ),
    "band of float32": lambda: dist.all_reduce(ones(2), ReduceOp.BAND),
    "avg of bool": lambda: dist.all_reduce(ones(2).bool(), ReduceOp.AVG),
    "avg of uint64": lambda: dist.all_reduce(ones(2).to(torch.uint64), ReduceOp.AVG),
    "SUM on torch.float8_e5m2": lambda: dist.all_reduce(ones(2).to(torch.float8_e5m2)),
    "MAX on torch.complex64": lambda: dist.reduce(ones(2).cfloat(), 0, ReduceOp.MAX),
    "share a dtype": lambda: world().allreduce_coalesced([ones(2), ones(2).double()]),
    "share memory": lambda: dist.all_gather([ones(2)] * 2, ones(2)),
    "one tensor a rank": lambda: world().allreduce([ones(2), ones(2)]),
    "list of lists": lambda: world().allgather([ones(2), ones(2)], ones(2)),
    "all_gather needs a list of 2": lambda: dist.all_gather([ones(2)], ones(2)),
    "scatter needs a list of 2": lambda: dist.scatter(ones(0), [ones(0)], 0),
    "all_gather needs tensors": lambda: releases.all_gather_single(ones(3), ones(2)),
    "gather needs tensors": lambda: dist.gather(ones(2), [ones(1), ones(3)], 0),
    "reduce_scatter needs tensors": lambda: releases.reduce_scatter_single(ones(2), ones(5)),
    "input_split_sizes": lambda: dist.all_to_all_single(ones(4), ones(3)),
    "output_split_sizes": lambda: dist.all_to_all_single(ones(4), ones(4), [5, -1], [2, 2]),
    "rank 2 is not in this group": lambda: dist.broadcast(ones(2), group_src=2),
    "itself": lambda: dist.isend(ones(2), 0),
    "tag": lambda: dist.isend(ones(2), 1, tag=2**31),
    "1 ms or more": lambda: world().set_timeout(timedelta(0)),
    "must be a timedelta": lambda: world().monitored_barrier(5),
    "RingOptions": lambda: dist.new_group(pg_options={"transport": "tcp"}),
}


def try_each(rank):
    warnings.simplefilter("ignore")
    join_ring()
    results = {}
    for words, call in REFUSALS.items():
        refusal = None
        try:
            if rank == 0:  # alone, so that anything it did send would upset the sum below
                call()
        except (ValueError, TypeError, NotImplementedError) as error:
            refusal = str(error)
        dist.all_reduce(tensor := data(rank, 9))
        results[words] = refusal, tensor
    return results


@pytest.fixture(scope="module")
def results():
    return run(try_each, 2)[0]


@pytest.mark.parametrize("words", REFUSALS)
def test_refusal(results, words):
    refusal, next_sum = results[words]
    assert words in refusal
    assert next_sum.equal(total(2, 9))

import random
from functools import partial

import pytest
import torch
from harness import ranks
from harness.fitting import Regression, loader, make_trainer, ring
from torch import nn
from torch.autograd.graph import get_gradient_edge

from lightning_ringstrategy.backend.group import RingGroup
from lightning_ringstrategy.parallel.plan import plan_buckets
from lightning_ringstrategy.parallel.reducer import exclusive


def plan(sizes, cap):
    tensors = [torch.empty(size, dtype=torch.uint8) for size in sizes]
    return plan_buckets(tensors, range(len(sizes)), cap)


def test_a_bucket_closes_before_the_tensor_that_would_take_it_over_the_cap():
    assert plan([4, 6, 1, 9, 1], cap=10) == [[0, 1], [2, 3], [4]]


def test_a_tensor_over_the_cap_goes_alone():
    assert plan([1, 50, 0, 1], cap=10) == [[0], [1], [2, 3]]


def test_only_the_first_bucket_leaves_early():
    tensors = [torch.empty(size, dtype=torch.uint8) for size in (1, 4, 4, 4, 4)]
    assert plan_buckets(tensors, range(5), 12, head_start=2) == [[0, 1], [2, 3, 4]]


def test_a_cap_of_zero_is_one_tensor_a_bucket():
    assert plan([0, 0, 3], cap=0) == [[0], [1], [2]]


@pytest.mark.parametrize("seed", range(20))
def test_any_plan_covers_each_tensor_once_by_dtype_within_the_cap(seed):
    draw = random.Random(seed)
    dtypes = torch.float32, torch.float64, torch.bfloat16
    tensors = [torch.empty(draw.randrange(40), dtype=draw.choice(dtypes)) for _ in range(50)]
    order, cap = draw.sample(range(50), 50), draw.randrange(1, 400)
    buckets = plan_buckets(tensors, order, cap)
    assert sorted(index for bucket in buckets for index in bucket) == list(range(50))
    for bucket in buckets:
        assert len({tensors[index].dtype for index in bucket}) == 1
        assert len(bucket) == 1 or sum(tensors[index].nbytes for index in bucket) <= cap
    completions = [max(map(order.index, bucket)) for bucket in buckets]
    assert completions == sorted(completions)


def test_only_a_gradient_that_shares_its_memory_is_copied():
    alone = torch.ones(4)
    assert exclusive(alone) is alone
    alias = alone.detach()
    assert exclusive(alone).data_ptr() != alias.data_ptr()


class Watched(Regression):
    """Its layers are registered in the reverse of the order in which they run."""

    def __init__(self, events):
        super().__init__()
        self.events = events
        self.layers = nn.ModuleList(reversed(self.net))
        self.chain = [self.net]
        del self.net
        self.addresses = {}
        # A hook on a parameter would be held back until its gradient is reduced.
        self.nodes = [get_gradient_edge(parameter).node for parameter in self.parameters()]
        for node, (name, parameter) in zip(self.nodes, self.named_parameters(), strict=True):
            node.register_hook(partial(self.saw, name, parameter))

    def saw(self, name, parameter, *_):
        self.events.append(name)
        self.addresses[name] = parameter.grad.data_ptr()

    def loss(self, batch):
        self.events.append("forward")
        return nn.functional.mse_loss(self.chain[0](batch[0]), batch[1])

    def on_after_backward(self):
        assert self.addresses == {name: p.grad.data_ptr() for name, p in self.named_parameters()}


def watch(rank, cap_bytes, accumulate):
    events = []
    start = RingGroup.start_average

    def spy(group, tensors, *rest):
        events.append(sum(tensor.nbytes for tensor in tensors))
        return start(group, tensors, *rest)

    RingGroup.start_average = spy
    strategy = ring(bucket_cap_mb=cap_bytes / 2**20)
    trainer = make_trainer(2, strategy, accumulate_grad_batches=accumulate)
    trainer.fit(Watched(events), loader(16, 2))
    return events[events.index("forward") :]


def test_the_first_bucket_leaves_before_backward_ends_and_gradients_stay_in_place():
    for events in ranks.run(watch, 2, 600, 1):
        last_step = events[len(events) - events[::-1].index("forward") :]
        # The layers have 18, 72 and 40 parameters of 8 bytes.
        assert [event for event in last_step if isinstance(event, int)] == [208, 576, 256]
        assert last_step.index(208) < last_step.index("layers.4.weight")


def test_an_accumulation_window_sends_its_gradients_once():
    for events in ranks.run(watch, 2, 2**20, 2):
        assert [e for e in events if e == "forward" or isinstance(e, int)] == [
            *("forward", "forward", 1040)
        ] * 2

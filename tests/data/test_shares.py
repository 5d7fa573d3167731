"""A share against torch's own DistributedSampler."""

import random

import pytest
from torch.utils.data import DistributedSampler, SubsetRandomSampler

from lightning_ringstrategy.data.samplers import Remainder, UnpaddedSampler
from lightning_ringstrategy.data.shares import share


@pytest.mark.parametrize("seed", range(40))
def test_the_ranks_see_the_rest_of_an_epoch_once_and_in_turn(seed):
    draw = random.Random(seed)
    size, ranks = draw.randint(0, 30), draw.randint(1, 6)
    order, position = draw.sample(range(100), size), draw.randint(0, size + 2)
    shares = [share(order, position, rank, ranks, "uneven") for rank in range(ranks)]
    in_turn = [own[turn] for turn in range(size) for own in shares if turn < len(own)]
    assert in_turn == order[position:]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("size", "ranks"), [(1, 4), (7, 3), (12, 4), (23, 5)])
def test_from_any_turn_it_goes_on_as_a_distributed_sampler_would(size, ranks, drop_last):
    for rank in range(ranks):
        sampler = DistributedSampler(range(size), ranks, rank, seed=3, drop_last=drop_last)
        for turn in range(len(sampler)):
            assert list(Remainder(sampler, turn * ranks)) == list(sampler)[turn:]


def test_ranks_split_one_draw_of_a_random_sampler():
    indices = list(range(10, 21))
    samplers = [
        UnpaddedSampler(range(30), SubsetRandomSampler(indices), num_replicas=3, rank=rank)
        for rank in range(3)
    ]
    assert [len(sampler) for sampler in samplers] == [4, 4, 3]
    assert sorted(index for sampler in samplers for index in sampler) == indices

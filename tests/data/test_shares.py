"""A share against torch's own DistributedSampler."""

import random

import pytest
from torch.utils.data import DistributedSampler

from lightning_ringstrategy.data.samplers import Remainder
from lightning_ringstrategy.data.shares import share


@pytest.mark.parametrize("seed", range(40))
def test_batches_of_equal_units_are_split_once_and_in_the_same_proportions(seed):
    draw = random.Random(seed)
    ranks, units, factor = draw.randint(1, 6), draw.randint(1, 12), draw.randint(1, 4)
    shares = [share(units * factor, rank, ranks, units) for rank in range(ranks)]
    assert sorted(place for own in shares for place in own) == list(range(units * factor))
    assert [len(own) for own in shares] == [
        factor * len(range(units)[r::ranks]) for r in range(ranks)
    ]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("size", "ranks"), [(1, 4), (7, 3), (12, 4), (23, 5)])
def test_from_any_turn_it_goes_on_as_a_distributed_sampler_would(size, ranks, drop_last):
    for rank in range(ranks):
        sampler = DistributedSampler(range(size), ranks, rank, seed=3, drop_last=drop_last)
        for turn in range(len(sampler)):
            assert list(Remainder(sampler, turn * ranks)) == list(sampler)[turn:]

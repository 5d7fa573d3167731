"""A share against torch's own DistributedSampler, and against a search of all splits."""

import random
from itertools import product
from operator import truediv

import pytest
from torch.utils.data import DistributedSampler

from lightning_ringstrategy.data.samplers import Remainder
from lightning_ringstrategy.data.shares import counts, equal, share


@pytest.mark.parametrize("seed", range(40))
def test_batches_of_equal_units_are_split_once_and_in_the_same_proportions(seed):
    draw = random.Random(seed)
    ranks, units, factor = draw.randint(1, 6), draw.randint(1, 12), draw.randint(1, 4)
    shares = [share(units * factor, rank, equal(ranks), units) for rank in range(ranks)]
    assert sorted(place for own in shares for place in own) == list(range(units * factor))
    assert [len(own) for own in shares] == [
        factor * len(range(units)[r::ranks]) for r in range(ranks)
    ]


def test_unequal_shares_give_each_place_once_and_the_soonest_end():
    draw = random.Random(0)
    for _ in range(200):
        shares = tuple(draw.choice([1.0, 2.0, draw.uniform(0.01, 9)]) for _ in range(3))
        units, least, in_blocks = draw.randint(1, 12), draw.randint(1, 2), draw.random() < 0.5
        options = {"least": least, "in_blocks": in_blocks}
        places = [share(2 * units, rank, shares, units, **options) for rank in range(3)]
        taken = counts(units, shares, least)
        assert sorted(place for own in places for place in own) == list(range(2 * units))
        assert [len(own) for own in places] == [2 * count for count in taken]
        assert [count > 0 for count in taken] == [rank < units for rank in range(3)]
        if units >= 3 * least:
            every = (x for x in product(range(least, units), repeat=3) if sum(x) == units)
            assert min(taken) >= least
            assert max(map(truediv, taken, shares)) == min(
                max(map(truediv, split, shares)) for split in every
            )


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("size", "ranks"), [(1, 4), (7, 3), (12, 4), (23, 5)])
def test_from_any_turn_it_goes_on_as_a_distributed_sampler_would(size, ranks, drop_last):
    for rank in range(ranks):
        sampler = DistributedSampler(range(size), ranks, rank, seed=3, drop_last=drop_last)
        for turn in range(len(sampler)):
            assert list(Remainder(sampler, turn * ranks)) == list(sampler)[turn:]

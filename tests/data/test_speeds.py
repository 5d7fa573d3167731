"""The rule by which "auto" changes its shares, on made-up times."""

import random
from functools import partial

import pytest
from harness.unequal import splits

from lightning_ringstrategy.data.shares import counts
from lightning_ringstrategy.data.speeds import Speeds
from lightning_ringstrategy.parallel.record import Pace

BATCH = 96


def follow(seconds, steps):
    """`seconds(step, rank, rows)` is a rank's time for a batch."""
    speeds, split, history = Speeds(3), partial(counts, BATCH), []
    for step in range(steps):
        history.append(taken := split(speeds.shares))
        speeds.add([Pace(n, seconds(step, rank, n)) for rank, n in enumerate(taken)], split)
    return splits(zip(*history, strict=True))


def test_it_follows_a_host_that_slows_down_and_recovers():
    def seconds(step, rank, rows):
        return rows * (0.01 if rank < 2 or not 50 <= step < 100 else 0.03)

    assert follow(seconds, 150) == [((32, 32, 32), 56), ((41, 41, 14), 51), ((32, 32, 32), 43)]


@pytest.mark.parametrize("noise", [0.02, 0.1, 0.3])
@pytest.mark.parametrize("costs", [(1, 1, 1), (1, 1, 3)])
def test_noise_and_hiccups_hardly_move_it(costs, noise):
    draw = random.Random(0)

    def seconds(step, rank, rows):
        hiccup = 10 if draw.random() < 0.02 else 1
        return 0.01 * rows * costs[rank] * draw.lognormvariate(0, noise) * hiccup

    found = follow(seconds, 2000)
    assert len(found) <= len(set(costs)) + (noise > 0.1) * 3
    best = BATCH / sum(1 / cost for cost in costs)
    assert (
        max(n * cost for n, cost in zip(found[-1][0], costs, strict=True)) < (1.04 + noise) * best
    )


def test_a_short_spell_of_quick_steps_is_no_reason():
    found = follow(lambda step, rank, rows: rows * (9e-5 if rank and step < 60 else 3e-5), 1000)
    assert found == [((32, 32, 32), 1000)]


def test_a_load_that_comes_and_goes_is_seldom_chased():
    found = follow(lambda step, rank, rows: rows * (0.03 if rank == step // 12 % 2 else 0.01), 2400)
    assert len(found) < 200 / 8


def test_it_settles_where_a_step_has_a_fixed_cost():
    def seconds(step, rank, rows):
        return (0.1 + 0.01 * rows) * (1, 1, 3)[rank]

    split, steps = follow(seconds, 200)[-1]
    assert steps > 150
    assert max(map(partial(seconds, 0), range(3), split)) < 1.1 * 0.54  # with 44, 44 and 8

"""With shard_optimizer, ranks compute the bits that they compute without it."""

import os
import random
import traceback
from functools import cache

import pytest
import torch
from harness import hosts, ranks
from harness.exact_cases import CASES as EXACT_CASES
from harness.exact_runner import RANKS, on_ranks
from harness.profiled import listening
from harness.sharded import CASES, Model, assert_identical, outcome, train
from torch import nn

from lightning_ringstrategy import MismatchError
from lightning_ringstrategy.parallel import state_split


def compare(rank, size, names, options):
    """For each case: what went wrong, and the elements of state here with sharding and without."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    results = {}
    for name in names:
        sharded, whole = (
            train(CASES[name](), rank, size, {**options, "shard_optimizer": on})
            for on in (True, False)
        )
        try:
            assert_identical(outcome(sharded), outcome(whole))
            problem = None
        except AssertionError:
            problem = traceback.format_exc()
        results[name] = problem, sharded.lightning_module.held, whole.lightning_module.held
    return results


def compare_in(rank, folder, size, names):
    os.chdir(folder)
    return compare(rank, size, names, {})


def check(results, name):
    problems, held, whole = zip(*(own[name] for own in results), strict=True)
    assert not any(problems), next(filter(None, problems))
    return held, whole[0]


SLOW = {"CompiledStep", "RateFound", "Averaged", "Pruned"}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @cache  # pytest interleaves the sizes, and would rebuild a parametrised fixture at each turn
    def on(size):
        names = [name for name in CASES if size > 2 or name not in SLOW]
        folder = tmp_path_factory.mktemp("run")
        return ranks.run(compare_in, size, folder, size, names, deadline=600)

    return on


# Every rank steps a parameter that cannot be split.
PARTLY_SPLIT = {"LayoutsThatDiffer", "SharedMemory", "OwnOnEachRank", "Sparse", "WithSparseAdam"}
WHOLE_TENSORS = {"Muon", "Adafactor"}


@pytest.mark.parametrize(
    ("size", "name"),
    [
        pytest.param(size, name, marks=[pytest.mark.long] * (size > 2))
        for size in (2, 3, 4)
        for name in CASES
        if size > 2 or name not in SLOW
    ],
)
def test_gives_the_unsharded_result_with_a_part_of_the_state(results, size, name):
    held, whole = check(results(size), name)
    if name in PARTLY_SPLIT:
        assert max(held) < whole < sum(held)
    else:
        assert sum(held) == whole
        assert name in WHOLE_TENSORS or max(held) <= 1.15 * whole / len(held)


@pytest.mark.parametrize(
    "options", [{"transport": "tcp"}, {"process_group_backend": "gloo"}], ids=["tcp", "gloo"]
)
def test_other_ways_to_carry_gradients(options):
    held, whole = check(ranks.run(compare, 2, 2, ["ChannelsLast"], options), "ChannelsLast")
    assert sum(held) == whole > max(held)


def on_both(rank, case):
    state_split._GRAIN = state_split._SMALLEST_CUT = 2  # these models are tiny
    return [on_ranks(rank, case(), options={"shard_optimizer": on})[0] for on in (True, False)]


@pytest.mark.long
@pytest.mark.parametrize(
    "case",
    [case for case in EXACT_CASES if not case.__name__.startswith(("Lbfgs", "LossOnly"))],
    ids=lambda case: case.__name__,
)
def test_the_exactness_table(case):
    for sharded, whole in ranks.run(on_both, RANKS, case):
        torch.testing.assert_close(sharded, whole)


class Wide(Model):
    def setup(self, stage):
        self.sometimes = nn.Linear(23, 20_000)


class Differing(Model):
    def __init__(self, amount):
        super().__init__()
        self.amount = amount

    def on_train_epoch_end(self):
        self.hidden.bias.data += self.amount * self.trainer.node_rank


def count_bytes(rank, size):
    def sent():
        with open("/proc/thread-self/net/dev") as table:
            return int(next(line for line in table if "eth0" in line).split()[9])

    results, counts = compare(rank, size, ["Scheduled"], {}), []
    for on in True, False:
        before = sent()
        train(Wide(), rank, size, {"shard_optimizer": on})
        counts.append(sent() - before)
    # Hosts with different numbers of ranks may round differently.
    slight = Differing(1e-7 if size == 3 else 0)
    rounded = train(slight, rank, size, {"shard_optimizer": True}).lightning_module
    with pytest.raises(MismatchError, match=r"drifted apart .* parameter hidden\.bias"):
        train(Differing(0.1), rank, size, {"shard_optimizer": True})
    results["rounded"] = rounded.hidden.bias.data
    return results, counts


@pytest.mark.parametrize("places", ["aba", pytest.param("aabb", marks=pytest.mark.long)])
def test_each_host_splits_the_state_and_sends_no_more(places):
    with hosts.cluster() as cluster:
        named = dict(zip("ab", cluster.hosts(2), strict=True))
        cluster.cable(*named.values())
        found = hosts.run(count_bytes, [named[place] for place in places], len(places))
    results, counts = zip(*found, strict=True)
    held, whole = check(results, "Scheduled")
    for host in "ab":
        here = [count for count, place in zip(held, places, strict=True) if place == host]
        assert sum(here) == whole
        assert max(here) <= 1.15 * whole / len(here)
    assert all(own["rounded"].equal(results[0]["rounded"]) for own in results)
    for sharded, unsharded in counts:
        assert 5e6 < sharded < 1.02 * unsharded


def alone(rank):
    with listening() as said:
        results = compare(rank, 1, ["AdamW"], {})
    assert any("shard_optimizer has no effect" in text for text in said)
    return results


def test_a_rank_on_its_own_says_that_nothing_is_split():
    held, whole = check(ranks.run(alone, 1), "AdamW")
    assert held == (whole,)


@pytest.mark.long
def test_one_rank_on_each_host():
    with hosts.cluster() as cluster:
        pair = cluster.hosts(2)
        cluster.cable(*pair)
        held, whole = check(hosts.run(compare, pair, 2, ["AdamW"], {}), "AdamW")
    assert held == (whole, whole)


BLOCK = [768 * 2304, 2304, 768 * 768, 768, 768 * 3072, 3072, 768 * 3072, 768, *[768] * 4]
SIZES = {
    "distilgpt2": [50257 * 768, 1024 * 768, *BLOCK * 6, 768, 768],
    "one tensor": [10**8 + 1],
    "a few alike": [10**6] * 13,
    "many small": [64] * 10_000,
    "large and small": [10**6, *[100] * 10_000],
    "any": [int(2 ** random.Random(seed).uniform(0, 20)) for seed in range(200)],
}


@pytest.mark.parametrize("count", [2, 3, 4, 8])
@pytest.mark.parametrize("model", SIZES)
def test_shares_are_even(model, count):
    bounds = torch.tensor(state_split.divide(SIZES[model], [0] * count, cut=True))
    pieces = bounds.diff()
    assert pieces.min() >= 0
    assert not bounds[:, 0].any()
    assert bounds[:, -1].tolist() == SIZES[model]
    assert pieces.sum(0).max() < 1.01 * sum(SIZES[model]) / count
    tensors = pieces.count_nonzero(0)
    assert tensors.max() < 1.2 * tensors.float().mean() + 8

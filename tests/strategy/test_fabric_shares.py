"""`batch_shares` under Fabric, on 3 ranks, against plain torch."""

import time
import warnings
from itertools import islice

import pytest
import torch
from harness import ranks
from harness.fitting import assert_same, flat, loader, mlp, one_process, rows
from harness.unequal import Clock, splits
from lightning.fabric import Fabric
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, DistributedSampler

from lightning_ringstrategy import FabricRingStrategy, LossOnly

RANKS, SHARES, STEPS = 3, [1, 3, 2], 60


class Loop:
    def __init__(self, shares, **options):
        strategy = FabricRingStrategy(timeout=60, batch_shares=shares, **options)
        self.fabric = Fabric(accelerator="cpu", strategy=strategy)
        self.fabric.launch()
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        self.model, self.optimizer = self.fabric.setup(model, optimizer)
        self.rows = []

    def data(self, count, batch_size, **arguments):
        return self.fabric.setup_dataloaders(loader(count, batch_size, **arguments))

    def train(self, batches, work=lambda rows: None):
        for x, y in batches:
            work(len(x))
            self.rows.append(len(x))
            self.optimizer.zero_grad()
            self.fabric.backward(mse_loss(self.model(x), y))
            self.optimizer.step()
        return self.rows, flat(self.model)


def fixed(**options):
    loop = Loop(SHARES, **options)
    data = loop.data(20, 2)
    loop.train(data)
    return loop.train(data)


def beside_other_loaders():
    loop = Loop(SHARES)
    held_out = iter(loop.data(400, 5))
    pairs = zip(loop.data(18, 2), loop.data(18, 2), strict=True)
    return loop.train((first for first, _ in pairs), torch.no_grad()(lambda _: next(held_out)))


def resumed(path):
    for shares in SHARES, [4, 1, 1]:
        loop = Loop(shares)
        state = {"model": loop.model, "optimizer": loop.optimizer, "data": loop.data(20, 2)}
        if shares != SHARES:
            loop.fabric.load(path, state)
            return loop.train(state["data"])
        loop.train(islice(batches := iter(state["data"]), 2))
        loop.fabric.save(path, state)
        batches.close()


def by_the_real_clock(rank):
    loop = Loop("auto")
    for batch in loop.data(2400, 4):
        loop.train([batch], lambda rows: time.sleep(0.015 * rows * (rank == 1)))
        if loop.fabric.all_reduce(torch.tensor(float(len(batch[0]) != 4))):
            break
    return loop.rows[-1]


def by_speed(rank, clock, ahead=0, **options):
    def work(rows):
        clock.work(rows, 0.3 if rank == (2 if len(loop.rows) < 25 else 0) else 0.1)

    loop = Loop("auto", **options)
    workers = {"num_workers": 1, "prefetch_factor": 4, "multiprocessing_context": "fork"}
    batches = iter(loop.data(21 * STEPS, 7, **(workers if rank == 1 else {})))
    list(islice(batches, ahead))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return *loop.train(batches, work), [str(each.message) for each in caught]


def mistake(shares, batches):
    loop = Loop(shares)
    with pytest.raises(ValueError, match="batch_shares") as caught:
        loop.train(batches(loop))
    return str(caught.value)


def zipped(other_size):
    return lambda loop: (
        x for x, _ in zip(loop.data(60, 2), loop.data(60, other_size), strict=False)
    )


def own_sampler(loop):
    data = DataLoader(rows(12), 2, sampler=DistributedSampler(range(12)))
    return loop.fabric.setup_dataloaders(data)


def everything(rank, folder):
    warnings.filterwarnings("ignore", "This is not synchronous")
    found = {
        "mean": fixed(),
        "samples": fixed(loss_aggregation="samples"),
        "beside others": beside_other_loaders(),
        "resumed": resumed(folder / "saved.ckpt"),
        "real": by_the_real_clock(rank),
        "own sampler": mistake(SHARES, own_sampler),
        "cached": mistake(SHARES, lambda loop: list(loop.data(12, 2))),
        "unlike loaders": mistake(SHARES, zipped(3)),
        "several by speed": mistake("auto", zipped(2)),
    }
    clock = Clock()
    return found | {
        "auto": by_speed(rank, clock),
        "local": by_speed(rank, clock, loss_aggregation=LossOnly(4)),
        "ahead": by_speed(rank, clock, ahead=STEPS - 20),
    }


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    results = ranks.run(everything, RANKS, tmp_path_factory.mktemp("shares"))
    return {name: [each[name] for each in results] for name in results[0]}


@pytest.mark.parametrize(
    ("name", "count", "epochs", "split"),
    [
        ("mean", 20, 2, SHARES),
        ("samples", 20, 2, SHARES),
        ("beside others", 18, 1, SHARES),
        ("resumed", 20, 1, [4, 1, 1]),
    ],
)
def test_the_weights_are_those_of_one_process(found, name, count, epochs, split):
    assert [taken[0] for taken, _ in found[name]] == split
    for _, weights in found[name]:
        assert_same(weights, one_process(count, 6, epochs))


@pytest.mark.parametrize("name", ["auto", "local"])
def test_auto_follows_the_slow_host_on_all_ranks_at_once(found, name):
    taken, weights, _ = zip(*found[name], strict=True)
    assert [split for split, _ in splits(taken)] == [(7, 7, 7), (9, 9, 3), (3, 9, 9)]
    for own in weights:
        assert_same(own, one_process(21 * STEPS, 21) if name == "auto" else weights[0])


def test_auto_does_not_count_waiting_as_work(found):
    assert found["real"][1] < 4 < max(found["real"])


def test_auto_keeps_its_split_in_a_loop_that_may_fetch_ahead(found):
    taken, _, warned = zip(*found["ahead"], strict=True)
    assert splits(taken) == [((7, 7, 7), 20)]
    assert sum("keeps its present split" in text for text in warned[0]) == 1


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("own sampler", "belongs to none"),
        ("cached", "belongs to none"),
        ("unlike loaders", "the same batch_size"),
        ("several by speed", "not 'auto'"),
    ],
)
def test_a_batch_whose_weight_is_unknown_is_refused(found, name, words):
    assert all(words in text for text in found[name])

"""Loaders as people write them, on three ranks, against Lightning in one process."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
from harness import ranks
from harness.fitting import assert_same, make_trainer
from harness.orders import Drawing, Noting, global_batches, numbered, ordered, seeded
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
    default_collate,
    random_split,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_ringstrategy import RingError

SIZE = 3


def combined(mode, *counts):
    def make(factor):
        sizes = zip("abc", counts, (2, 1, 2), strict=False)
        return CombinedLoader({x: ordered("weighted", n, factor * b) for x, n, b in sizes}, mode)

    return make


class Endless:
    def __iter__(self):
        return (7 * number % 20 for number in itertools.count())


class Lying(Drawing):
    def __len__(self):
        return 14


class ByName(Dataset):
    def __getitem__(self, key):
        return numbered(20)[int(key[0])]


class Wrapping(DataLoader):
    def __init__(self, count, size):
        super().__init__(numbered(count), size)

    def __iter__(self):
        yield from super().__iter__()


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def own_part(factor, count):
    """All of them in one process, and every third on a rank."""
    return list(numbered(count))[dist.get_rank() :: SIZE] if factor == 1 else list(numbered(count))


def in_batches(factor):
    batches = BatchSampler(SequentialSampler(range(15)), 2 * factor, False)
    return DataLoader(numbered(15), None, sampler=batches)


# From a factor on the batch size, to a loader.
LOADERS = {
    **{
        f"{mode} of {counts}": combined(mode, *counts)
        for mode in ("min_size", "max_size", "max_size_cycle")
        for counts in [(19, 2), (8, 11, 15)]
    },
    "endless": lambda k: DataLoader(numbered(20), 2 * k, sampler=Endless()),
    "longer than it says": lambda k: DataLoader(numbered(40), 2 * k, sampler=Lying(40, range)),
    "keys": lambda k: DataLoader(ByName(), 2 * k, sampler=[(str(i), None) for i in range(13)]),
    "subclass": lambda k: Wrapping(13, 2 * k),
    "stateful": lambda k: StatefulDataLoader(numbered(13), 2 * k),
    "workers": lambda k: ordered(
        "generator", 13, 2 * k, num_workers=1, multiprocessing_context="fork"
    ),
    "no batch size": in_batches,
    "sharded stream": lambda k: DataLoader(Stream(own_part(k, 16)), 2 * k),
    "sharded by hand": lambda k: DataLoader(
        own_part(k, 16), 2 * k, collate_fn=partial(default_collate)
    ),
}
OPTIONS = {
    "endless": {"limit_train_batches": 4, "limit_val_batches": 2},
    "sharded by hand": {"use_distributed_sampler": False},
}


def fit(name, size, **arguments):
    module, make = Noting(), partial(LOADERS[name], SIZE // size)
    module.train_dataloader = module.val_dataloader = make
    make_trainer(size, max_epochs=2, **OPTIONS.get(name, {}), **arguments).fit(module)
    return module.seen, module.weight.detach()


class Transformed(Dataset):
    def __init__(self, subset):
        self.subset = subset

    def __len__(self):
        return len(self.subset)

    def __getitem__(self, index):
        return self.subset[index]


class Gathers(Noting):
    def training_step(self, batch, number):
        dist.all_gather([torch.empty_like(batch[2]) for _ in range(SIZE)], batch[2])
        return super().training_step(batch, number)


class Ignoring(DataLoader):
    def __iter__(self):
        return iter(DataLoader(self.dataset, 2))


def held_out(generator=torch.default_generator):
    return random_split(numbered(30), [20, 10], generator)[1]


def train(data, module=Noting, **arguments):
    loader = data if isinstance(data, DataLoader) else DataLoader(data, 2)
    make_trainer(SIZE, **arguments).fit(module(), loader)


def validate(*datasets):
    class Several(Noting):
        def validation_step(self, batch, number, dataloader_idx=0):
            pass

    make_trainer(SIZE).validate(Several(), [DataLoader(x, 2) for x in datasets], verbose=False)


def same_start(rank):
    return Stream([*numbered(4), *numbered(5, 10 * rank)])


# From the rank, to the words of its error.
FAULTS = {
    "split": (lambda _: train(held_out()), ["seed", "split"]),
    "nested": (lambda _: validate(ConcatDataset([Transformed(held_out())])), ["seed", "split"]),
    "seeded split": (lambda _: train(held_out(seeded())), None),
    "lengths": (lambda rank: train(numbered(6 + rank)), ["use_distributed_sampler=False"]),
    "stream": (lambda _: train(Stream(numbered(30))), ["IterableDataset", "shard"]),
    "short stream": (lambda _: validate(numbered(4), Stream(numbered(2))), ["shard"]),
    "wanted": (lambda _: train(Stream(numbered(4)), use_distributed_sampler=False), None),
    "constant": (lambda _: train(Stream([numbered(1)[0]] * 5)), None),
    "same start": (lambda rank: train(same_start(rank)), None),
    "endless": (lambda _: train(DataLoader(numbered(20), sampler=Endless())), ["max_steps"]),
    "ignored sampler": (lambda _: train(Ignoring(numbered(8))), ["Ignoring", "Shard it"]),
    "raw gather": (lambda _: train(numbered(10), Gathers), ["drop_last=True", "not padded"]),
}


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.indices = batch_indices[0]


class Peeks(Noting):
    def on_train_start(self):
        if self.global_rank == 0:
            next(iter(self.trainer.train_dataloader))
        self.length = len(self.trainer.train_dataloader)

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.sampler.count = 7 - self.current_epoch

    def predict_step(self, batch, number):
        return batch[2]


class Fetches(Noting):
    def training_step(self, dataloader_iter):
        return super().training_step(*next(dataloader_iter)[:2])


def others(rank):
    module, writer = Peeks(), Writer("epoch")
    trainer = make_trainer(SIZE, max_epochs=2, callbacks=[writer])
    trainer.fit(module, DataLoader(numbered(13), 1, sampler=Drawing(13, range)))
    trainer.predict(module, DataLoader(numbered(7), 2, drop_last=True))
    fetches, mixed, stream = Fetches(), Noting(), Noting()
    make_trainer(SIZE).fit(fetches, DataLoader(numbered(7), 2))
    own = DistributedSampler(range(12), SIZE, rank, shuffle=False)
    loaders = {"a": DataLoader(numbered(12), 1, sampler=own), "b": DataLoader(numbered(5), 1)}
    make_trainer(SIZE).fit(mixed, loaders)
    make_trainer(SIZE).fit(stream, DataLoader(same_start(rank), 2))
    weights = [each.weight.detach() for each in (fetches, mixed)]
    return module.length, module.seen, writer.indices, weights, stream.seen


def everything(rank):
    torch.manual_seed(rank)
    results = {name: fit(name, SIZE) for name in LOADERS} | {"others": others(rank)}
    for name, (run, _) in FAULTS.items():
        try:
            results["fault", name] = run(rank)
        except RingError as error:
            results["fault", name] = str(error)
    return results


@pytest.fixture(scope="module")
def results():
    return ranks.run(everything, SIZE)


@pytest.mark.parametrize("name", LOADERS)
def test_batches_and_weights_are_those_of_one_process(results, name):
    seen, weight = fit(name, 1, strategy="auto")
    assert global_batches(own[name][0] for own in results) == global_batches([seen])
    for own in results:
        assert_same(own[name][1], weight)


@pytest.mark.parametrize("name", FAULTS)
def test_what_cannot_be_right_names_its_cause(results, name):
    for error in (own["fault", name] for own in results):
        words = FAULTS[name][1]
        assert error is None if words is None else all(word in error for word in words), error


def test_hooks_may_read_the_loader_and_change_its_sampler(results):
    lengths, seen, *_ = zip(*(own["others"] for own in results), strict=True)
    assert lengths == (5, 5, 5)
    assert list(global_batches(seen).values()) == [[0, 1, 2], [3, 4, 5], [6], [0, 1, 2], [3, 4, 5]]


def test_a_prediction_writer_gets_its_ranks_indices(results):
    assert [own["others"][2] for own in results] == [[[0, 3], [6]], [[1, 4]], [[2, 5]]]


def test_where_no_rank_can_sit_out_a_short_batch_goes_to_all(results):
    fetches, mixed = Fetches(), Noting()
    make_trainer(1, "auto").fit(fetches, DataLoader(numbered(7), 6))
    loaders = {"a": DataLoader(numbered(12), 3), "b": DataLoader(numbered(5), 3)}
    make_trainer(1, "auto").fit(mixed, loaders)
    for own in results:
        assert_same(own["others"][3], [fetches.weight.detach(), mixed.weight.detach()])


def test_a_stream_loses_nothing_by_being_read_ahead(results):
    for rank, own in enumerate(results):
        seen = [index for *_, indices in own["others"][4] for index in indices[""]]
        assert seen == [int(sample[2]) for sample in same_start(rank)]

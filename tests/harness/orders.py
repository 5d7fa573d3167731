"""Rows that know their index, samplers of many kinds, and a module that notes what it sees."""

import random

import lightning.pytorch as pl
import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)


def numbered(count, first=0):
    index = torch.arange(first, first + count)
    inputs = torch.stack([index.double().sin(), (3.0 * index.double()).cos()], 1)
    return TensorDataset(inputs, (index % 5).double(), index)


def parts(batch):
    """Each loader's, if they are combined in a dict."""
    named = batch if isinstance(batch, dict) else {"": batch}
    return {name: part for name, part in named.items() if part is not None}


class Noting(pl.LightningModule):
    """Its loss suits `mode`. `seen` has each batch's stage, epoch, number and indices by loader."""

    def __init__(self, mode="mean"):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([0.5, -1.0], dtype=torch.float64))
        self.mode, self.seen = mode, []

    def errors(self, part):
        return ((part[0] @ self.weight).tanh() - part[1]).square()

    def note(self, batch, number):
        indices = {name: part[2].tolist() for name, part in parts(batch).items()}
        self.seen.append((self.training, self.current_epoch, number, indices))

    def training_step(self, batch, number):
        self.note(batch, number)
        if self.mode == "weighted":
            tokens = batch[2] % 3 + 1
            loss = (self.errors(batch) * tokens).sum() / tokens.sum()
            return {"loss": loss, "weight": tokens.sum()}
        reduce = torch.sum if self.mode == "sum" else torch.mean
        return sum(reduce(self.errors(part)) for part in parts(batch).values())

    def validation_step(self, batch, number):
        self.note(batch, number)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5)


def global_batches(everyones):
    """Joins the ranks' `seen`."""
    joined = {}
    for seen in everyones:
        for *place, indices in seen:
            for name, own in indices.items():
                joined.setdefault((*place, name), []).extend(own)
    return {place: sorted(indices) for place, indices in sorted(joined.items())}


class Drawing(Sampler):
    def __init__(self, count, draw):
        self.count, self.draw = count, draw

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(self.draw(self.count))


class Private(Sampler):
    """All that it has is its own: a generator, a list that it shuffles, and a count."""

    def __init__(self, count, seed=None):
        self.indices, self.rng, self.epochs = list(range(count)), np.random.default_rng(seed), 0

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        self.rng.shuffle(self.indices)
        yield from self.indices[:: -1 if self.epochs % 2 else 1]
        self.epochs += 1


class ByEpoch:
    """It has no length."""

    def __init__(self, count):
        self.count, self.epoch = count, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(self.count), self.count))


class Ragged:
    """Batches of one to three samples, in one list that it fills again."""

    def __init__(self, count):
        self.sampler = SubsetRandomSampler(range(count))

    def __len__(self):
        return sum(1 for _ in self.cut(range(len(self.sampler))))

    def __iter__(self):
        return self.cut(list(self.sampler))

    def cut(self, order):
        batch, size = [], 1
        while order:
            batch[:], order, size = order[:size], order[size:], size % 3 + 1
            yield batch


def seeded():
    return torch.Generator().manual_seed(7)


# From the number of samples, to a DataLoader's arguments.
SEEDED = {
    "in order": lambda n: {},
    "generator": lambda n: {"shuffle": True, "generator": seeded()},
    "weighted": lambda n: {"sampler": WeightedRandomSampler(range(1, n + 1), n, True, seeded())},
    "part": lambda n: {"sampler": RandomSampler(range(n // 2 + 1), generator=seeded())},
    "private": lambda n: {"sampler": Private(n, seed=3)},
    "no length": lambda n: {"sampler": ByEpoch(n)},
}
UNSEEDED = {
    "shuffled": lambda n: {"shuffle": True},
    "torch": lambda n: {"sampler": SubsetRandomSampler(torch.arange(n))},
    "numpy": lambda n: {"sampler": Drawing(n, np.random.permutation)},
    "random": lambda n: {"sampler": Drawing(n, lambda n: random.sample(range(n), n))},
    "entropy": lambda n: {"sampler": Drawing(n, lambda n: np.random.default_rng().permutation(n))},
    "private entropy": lambda n: {"sampler": Private(n)},
    "ragged": lambda n: {"batch_sampler": Ragged(n)},
    "stock batches": lambda n: {"batch_sampler": BatchSampler(RandomSampler(range(n)), 2, False)},
}


def ordered(kind, count, batch_size, **arguments):
    arguments |= (SEEDED | UNSEEDED)[kind](count)
    if "batch_sampler" in arguments:
        arguments.pop("drop_last", None)
        return DataLoader(numbered(count), **arguments)
    return DataLoader(numbered(count), batch_size, **arguments)

"""Samplers that give a rank its share."""

import random
from collections.abc import Iterator
from copy import copy
from typing import Any

import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from lightning_ringstrategy.data.randomness import Generators
from lightning_ringstrategy.data.shares import share


class UnpaddedSampler(DistributedSampler[Any]):
    """Stands in for a loader's `sampler`, so that the ranks together see each sample once."""

    def __init__(self, dataset: Any, sampler: Any, **arguments: Any) -> None:
        self._sampler = None if isinstance(sampler, RandomSampler | SequentialSampler) else sampler
        super().__init__(dataset if self._sampler is None else sampler, **arguments)
        self.total_size = len(self.dataset)  # type: ignore[arg-type]
        self.num_samples = len(self._own(range(self.total_size)))

    def __iter__(self) -> Iterator[Any]:
        order = list(DistributedSampler.__iter__(_alone(self)))
        if self._sampler is not None:
            order = list(map(self._draw().__getitem__, order))
        return iter(self._own(order))

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)  # type: ignore[union-attr]

    def _own(self, order: Any) -> list[Any]:
        return share(order, 0, self.rank, self.num_replicas, "uneven")

    def _draw(self) -> list[Any]:
        """The same on every rank, or their shares would overlap."""
        generators = Generators(torch.device("cpu"))
        with generators.at(generators.capture()):
            torch.default_generator.manual_seed(self.epoch)
            random.seed(self.epoch)
            return list(self._sampler or ())


class Remainder:
    """One rank's share of an epoch from `position` on, and after that the sampler's own epochs."""

    def __init__(self, sampler: DistributedSampler[Any], position: int) -> None:
        order, ranks = list(_alone(sampler)), sampler.num_replicas
        ending: Any = "drop" if sampler.drop_last else "pad"
        self._own = share(order, position, sampler.rank, ranks, ending)
        self._sampler = sampler
        self._spent = False

    def __iter__(self) -> Iterator[Any]:
        if self._spent:  # a CombinedLoader cycles its shorter loaders
            yield from self._sampler
        else:
            yield from self._own
            self._spent = True

    def __len__(self) -> int:
        return len(self._own)


def _alone(sampler: DistributedSampler[Any]) -> DistributedSampler[Any]:
    """A copy that gives this epoch's samples of all ranks, without padding."""
    alone = copy(sampler)
    alone.num_replicas, alone.rank = 1, 0
    alone.num_samples = alone.total_size = len(sampler.dataset)  # type: ignore[arg-type]
    return alone

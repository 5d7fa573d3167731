"""Samplers that give a rank its share. They never communicate, so any code may iterate them."""

from collections.abc import Iterator
from copy import copy
from itertools import chain
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from lightning_ringstrategy.data.drawing import Limits, make_plan
from lightning_ringstrategy.data.plan import Rules
from lightning_ringstrategy.data.shares import equal, share
from lightning_ringstrategy.data.sources import Source


def stand_in(source: Source, rank: int) -> DataLoader[Any]:
    """A copy of the user's loader that reads this rank's share. No `__init__` runs again."""
    theirs = source.loader
    sampler = ShareSampler(source, rank)
    batches = None if theirs.batch_sampler is None else ShareBatches(sampler)
    loader: DataLoader[Any] = object.__new__(type(theirs))
    # Past `__setattr__`, by which a DataLoader refuses a new sampler.
    vars(loader).update(vars(theirs), sampler=sampler, batch_sampler=batches)
    vars(loader).update(generator=source.generator, _iterator=None)
    return loader


def source_of(loader: object) -> Source | None:
    """None unless it is a stand-in."""
    sampler = getattr(loader, "sampler", None)
    return sampler.source if isinstance(sampler, ShareSampler) else None


class _StandIn:
    """Hooks that read or set an attribute of the user's own sampler still reach it."""

    def __getattr__(self, name: str) -> Any:
        # A stateful loader counts our batches itself.
        if name.startswith("__") or name.endswith("state_dict") or "theirs" not in vars(self):
            raise AttributeError(name)
        return getattr(self.theirs, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.theirs, name, value)


class ShareSampler(_StandIn, DistributedSampler[Any]):
    source: Source

    def __init__(self, source: Source, rank: int) -> None:
        loader = source.loader
        vars(self).update(
            theirs=getattr(loader.batch_sampler, "sampler", loader.sampler),
            source=source,
            dataset=loader.dataset,
            rank=rank,
            num_replicas=source.ranks,
            shuffle=source.kind == "shuffled",
        )

    def __getattr__(self, name: str) -> Any:
        if name in ("seed", "epoch") and not hasattr(self.theirs, name):
            return getattr(self.source, name)
        return super().__getattr__(name)

    def __iter__(self) -> Iterator[Any]:
        batches = self.batches()
        return batches if self.source.loader.batch_sampler is None else chain.from_iterable(batches)

    def __len__(self) -> int:
        if self.source.loader.batch_sampler is None:
            return self.steps()
        return len(share(len(self.theirs), self.rank, equal(self.num_replicas)))

    def set_epoch(self, epoch: int) -> None:
        self.source.epoch = epoch
        if callable(set_epoch := getattr(self.theirs, "set_epoch", None)):
            set_epoch(epoch)

    def steps(self) -> int:
        """The same on every rank, as schedules are made from it. A rank may get fewer batches."""
        if self.source.stated is None:
            raise TypeError(f"{type(self.source.sampler).__name__} has no len()")
        return int(self.source.steps)

    def batches(self) -> Iterator[Any]:
        source = self.source
        source.was_read = True
        if source.plan is not None:
            yield from source.plan.batches(source.number)
        else:  # a hook looks at the data before the ranks have drawn
            rules = Rules(rank=self.rank, ranks=self.num_replicas)
            yield from make_plan([source], rules, Limits(enough=1)).batches(0)


class ShareBatches(_StandIn):
    sampler: ShareSampler

    def __init__(self, sampler: ShareSampler) -> None:
        vars(self).update(theirs=sampler.source.loader.batch_sampler, sampler=sampler)

    def __iter__(self) -> Iterator[Any]:
        return self.sampler.batches()

    def __len__(self) -> int:
        return self.sampler.steps()


class Remainder:
    """What a user's DistributedSampler has left from `position` on, and then its own epochs."""

    def __init__(self, sampler: DistributedSampler[Any], position: int) -> None:
        order, ranks = list(_alone(sampler)), sampler.num_replicas
        left = max(0, len(order) - position)
        taken = left - left % ranks if sampler.drop_last else left + -left % ranks
        places = share(taken, sampler.rank, equal(ranks))
        self._own = [order[(position + place) % len(order)] for place in places]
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

"""What a training loader is made of, and how the rest of an epoch is dealt to other ranks."""

import math
import zlib
from collections.abc import Iterator
from copy import copy
from itertools import cycle, islice
from numbers import Integral
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lightning_ringstrategy.strategy.loops import internals

Shape = dict[str, Any]


def is_stateful(loader: object) -> bool:
    return isinstance(loader, internals.Stateful)


def is_indexed(loader: object) -> bool:
    """Whether it can be moved on by drawing indices."""
    return (
        isinstance(loader, DataLoader)
        and not isinstance(loader.dataset, IterableDataset)
        and not is_stateful(loader)
    )


def sampler_of(loader: object) -> Any:
    holder = getattr(loader, "batch_sampler", None)
    return getattr(loader if holder is None else holder, "sampler", None)


def wrapped_by(loader: object) -> Any:
    """Where Lightning's wrapper keeps the list that it draws from the user's own sampler."""
    sampler = sampler_of(loader)
    return sampler.dataset if isinstance(sampler, internals.SamplerWrapper) else None


def generators_of(loader: object) -> dict[str, torch.Generator]:
    owners = {
        "loader": loader,
        "batch sampler": getattr(loader, "batch_sampler", None),
        "sampler": getattr(wrapped_by(loader), "_sampler", sampler_of(loader)),
    }
    found = {name: getattr(owner, "generator", None) for name, owner in owners.items()}
    return {name: value for name, value in found.items() if isinstance(value, torch.Generator)}


def seed_of(loader: object) -> int | None:
    sampler = sampler_of(loader)
    return int(sampler.seed) if isinstance(sampler, DistributedSampler) else None


def digest(indices: object) -> int:
    """Of a batch's whole numbers. Other keys may print differently in each process."""
    keys = indices if isinstance(indices, list | tuple) else [indices]
    return zlib.crc32(repr([int(key) for key in keys if isinstance(key, Integral)]).encode())


def shape_of(loader: Any) -> Shape:
    """What decides which sample is where in an epoch."""
    sampler, batches = sampler_of(loader), getattr(loader, "batch_sampler", None)
    distributed = isinstance(sampler, DistributedSampler)
    plain = (DistributedSampler.__iter__, internals.SamplerWrapper.__iter__)
    batch_size = getattr(batches, "batch_size", 1)
    return {
        "size": internals.sized_len(sampler.dataset if distributed else sampler),
        "batch_size": int(batch_size) if isinstance(batch_size, Integral) else None,
        "ranks": int(sampler.num_replicas) if distributed else None,
        # The ranks take turns through one order, so that a count says which samples are done.
        "in_turn": is_indexed(loader)
        and getattr(type(sampler), "__iter__", None) in plain
        and (batches is None or type(batches).__iter__ is BatchSampler.__iter__),
    }


def whole_order(sampler: DistributedSampler[Any]) -> list[Any]:
    """This epoch's samples of all ranks, without padding."""
    alone = copy(sampler)
    alone.num_replicas, alone.rank = 1, 0
    alone.num_samples = alone.total_size = len(sampler.dataset)  # type: ignore[arg-type]
    return list(alone)


class Remainder:
    """One rank's share of `order[seen:]`, and after that the sampler that it stands in for."""

    def __init__(self, sampler: DistributedSampler[Any], order: list[Any], seen: int) -> None:
        left, ranks = max(0, len(order) - seen), sampler.num_replicas
        total = ranks * (left // ranks if sampler.drop_last else math.ceil(left / ranks))
        # Padding comes from the epoch's start, as DistributedSampler's does.
        self._own = list(islice(cycle(order), seen + sampler.rank, seen + total, ranks))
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

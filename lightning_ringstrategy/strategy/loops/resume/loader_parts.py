"""What a training loader is made of."""

import zlib
from numbers import Integral
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lightning_ringstrategy import packages
from lightning_ringstrategy.checkpoint.format import LoaderShape
from lightning_ringstrategy.data.samplers import source_of
from lightning_ringstrategy.strategy.loops import internals

_TRUSTED = {"torch", "torchdata", *packages.NAMES, "lightning_ringstrategy"}


class _ShapeWithShares(LoaderShape):
    shares: str  # the option's value. With another, a rank has other samples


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


def generators_of(loader: object) -> dict[str, torch.Generator]:
    source = source_of(loader)
    theirs = source.loader if source else loader
    sampler = sampler_of(theirs)
    owners = {
        "loader": theirs,
        "batch sampler": getattr(theirs, "batch_sampler", None),
        "sampler": getattr(getattr(sampler, "dataset", None), "_sampler", sampler),
        "workers": source if source and source.is_drawn else None,
    }
    found = {name: getattr(owner, "generator", None) for name, owner in owners.items()}
    return {name: value for name, value in found.items() if isinstance(value, torch.Generator)}


def seed_of(loader: object) -> int | None:
    if source := source_of(loader):
        return source.seed
    sampler = sampler_of(loader)
    return int(sampler.seed) if isinstance(sampler, DistributedSampler) else None


def digest(indices: object) -> int:
    """Of a batch's whole numbers. Other keys may print differently in each process."""
    keys = indices if isinstance(indices, list | tuple) else [indices]
    return zlib.crc32(repr([int(key) for key in keys if isinstance(key, Integral)]).encode())


def shape_of(loader: Any, *, with_shares: bool = True) -> LoaderShape:
    if source := source_of(loader):
        shape: LoaderShape = {
            "size": sized_len(loader.dataset if source.is_drawn else source.sampler),
            "batch_size": source.batching.batch_size or 1,
            "ranks": source.batching.ranks,
            "in_turn": True,
            "order": source.kind,
        }
        if with_shares and source.batch_shares:
            return _ShapeWithShares(**shape, shares=str(source.batch_shares))
        return shape
    sampler, batches = sampler_of(loader), getattr(loader, "batch_sampler", None)
    distributed = isinstance(sampler, DistributedSampler)
    plain = (DistributedSampler.__iter__, DistributedSamplerWrapper.__iter__)
    batch_size = getattr(batches, "batch_size", 1)
    return {
        "size": sized_len(sampler.dataset if distributed else sampler),
        "batch_size": int(batch_size) if isinstance(batch_size, Integral) else None,
        "ranks": int(sampler.num_replicas) if distributed else None,
        "in_turn": is_indexed(loader)
        and getattr(type(sampler), "__iter__", None) in plain
        and (batches is None or type(batches).__iter__ is BatchSampler.__iter__),
    }


def has_true_length(loader: Any, *, planned: bool) -> bool:
    """Whether it gives as many batches as it, or the plan, says. Others may only guess."""
    if not isinstance(loader, DataLoader):
        return type(loader) is list
    if source_of(loader) and not planned:
        return False
    parts = loader, loader._index_sampler, sampler_of(loader)
    # A sampler may be a list or a range, whose `__iter__` names no module.
    methods = (getattr(type(part), "__iter__", None) for part in parts if part is not None)
    makers = {getattr(method, "__module__", "").partition(".")[0] for method in methods}
    return makers <= _TRUSTED and not isinstance(loader.dataset, IterableDataset)

"""Where a DataLoader's order comes from, and whether it is ours to split."""

import math
import zlib
from collections.abc import Iterator, Sized
from copy import copy
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
)

from lightning_ringstrategy.data.plan import Batching, Order, Plan
from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.parallel.settings import TrainingSettings

_ENDLESS = (
    "the sampler {} has no length and has not ended after {} items. The ranks split one order that "
    "is drawn ahead, so it needs an end. Give it a __len__, or set max_steps or limit_*_batches to "
    "a whole number."
)


class Source:
    """A user's map-style loader, and this rank's plan for it."""

    def __init__(
        self,
        loader: DataLoader[Any],
        ranks: int,
        seed: int,
        settings: TrainingSettings,
        *,
        keep_all: bool,
    ) -> None:
        self.loader, self.ranks, self.seed, self.epoch = loader, ranks, seed, 0
        self.batch_shares, self._batch_ranks = settings.batch_shares, settings.batch_ranks
        self._keep_all = keep_all
        batches: Any = loader.batch_sampler
        self._plain = makes_plain_batches(loader)
        self.sampler: Any = loader.sampler if batches is None else batches
        if self._plain:
            self.sampler = batches.sampler
        elif keep_all and getattr(batches, "drop_last", False):
            self.sampler = copy(batches)
            self.sampler.drop_last = False
        self.kind = _kind(self.sampler)
        self.stated = length(self.sampler)  # rank 0's, once the ranks have met
        # The stand-in loader seeds its workers from this one. See `seed_workers`.
        self.generator = torch.Generator() if self.is_drawn else loader.generator
        self.plan: Plan | None = None
        self.number = 0  # of its track in the plan
        self.was_read = False
        self.has_workers = False  # on any rank, once they have met

    @property
    def is_drawn(self) -> bool:
        """By the user's own object, and not from a seed that every rank knows."""
        return self.kind == "drawn"

    @property
    def batching(self) -> Batching:
        batches: Any = self.loader.batch_sampler
        drop_last = bool(getattr(batches, "drop_last", False)) and not self._keep_all
        ranks = self._batch_ranks or self.ranks
        if self._plain:
            return Batching(ranks, batches.batch_size, drop_last)
        # Predictions come back as the batch sampler's own batches.
        if (batches is not None or isinstance(self.sampler, BatchSampler)) and not self._keep_all:
            return Batching(ranks, None, drop_last, can_join=True)
        return Batching(self.ranks, None, drop_last)

    @property
    def steps(self) -> float:
        """As many as one process would expect."""
        return math.inf if self.stated is None else self.batching.steps(self.stated)

    def seed_workers(self) -> None:
        """A DataLoader takes that seed before its sampler draws, often from the same generator."""
        if self.is_drawn and self.generator is not None:
            self.generator.set_state((self.loader.generator or torch.default_generator).get_state())
            self._take_seed()

    def draw(self, cycle: int, need: float, enough: float = math.inf) -> Order:
        """A pass of at most `need` items. If it seems endless, it may stop after `enough`."""
        if self.kind == "in order":
            return range(len(self.sampler))
        if self.kind == "shuffled":
            return permutation(len(self.sampler), self.seed + self.epoch + cycle * 1_000_003)
        if cycle:
            self._take_seed()
        stated, usual = length(self.sampler), max(1000, 2 * (length(self.loader.dataset) or 10**6))
        endless, batching = 100 * usual, self.batching
        if stated is None or stated > endless:
            need = min(need, max(enough, usual))
        if stated is not None:  # Lightning stops there, whatever else the sampler has
            need = min(need, -(-stated // batching.size) * batching.size)
        count = endless if need == math.inf else int(need)
        items = map(self._kept, self.sampler)
        order = list(islice(items, count))
        if stated is not None and stated <= count:
            next(items, None)  # lets it finish, as some count their epochs at the end
        if need == math.inf and len(order) == endless:
            raise RingError(_ENDLESS.format(type(self.sampler).__name__, endless))
        return order

    def split_digest(self) -> int:
        return zlib.crc32(repr(list(_subsets(self.loader.dataset))).encode())

    def _take_seed(self) -> None:
        torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator)

    def _kept(self, item: Any) -> Any:
        if type(item) is int:
            return item
        if self.loader.batch_sampler is not None and not self._plain:
            return list(map(_key, item))  # a copy, as some batch samplers fill one list again
        return list(map(_key, item)) if type(item) is list else _key(item)


def is_ours_to_split(loader: object) -> bool:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    return not (_splits_itself(loader.sampler) or _splits_itself(loader.batch_sampler))


def makes_plain_batches(loader: object) -> bool:
    """Whether it puts `batch_size` consecutive samples into each."""
    maker = getattr(type(getattr(loader, "batch_sampler", None)), "__iter__", None)
    return maker is BatchSampler.__iter__ or getattr(maker, "__module__", "").startswith(
        "torchdata"
    )


def permutation(size: int, seed: int) -> Tensor:
    """The one that a DistributedSampler draws."""
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed), device="cpu")


def length(value: Any) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except (TypeError, NotImplementedError):
        return None


def _splits_itself(sampler: object, depth: int = 0) -> bool:
    if isinstance(sampler, DistributedSampler):
        return True
    own = getattr(sampler, "__dict__", {})
    names = {name.lstrip("_") for name, value in own.items() if value is not None}
    if names & {"rank", "global_rank"} and names & {"num_replicas", "world_size"}:
        return True
    inner = (value for name, value in own.items() if "sampler" in name)
    return depth < 4 and any(_splits_itself(value, depth + 1) for value in inner)


def _kind(sampler: Any) -> str:
    method = getattr(type(sampler), "__iter__", None)
    if method is SequentialSampler.__iter__:
        return "in order"
    is_plain = method is RandomSampler.__iter__ and not (sampler.generator or sampler.replacement)
    return "shuffled" if is_plain and len(sampler) == len(sampler.data_source) else "drawn"


def _key(key: Any) -> Any:
    is_number = isinstance(key, np.generic) or (isinstance(key, Tensor) and not key.ndim)
    return key.item() if is_number else key


def _subsets(dataset: object, depth: int = 0) -> Iterator[object]:
    """What tells each Subset in it from another, also behind a wrapper that transforms it."""
    if isinstance(dataset, Subset):
        indices = dataset.indices
        array = None if isinstance(indices, range) else np.asarray(indices)
        if array is None:
            yield indices
        elif array.dtype != object:
            yield zlib.crc32(array.tobytes())
    parts = getattr(dataset, "__dict__", {}).values()
    for part in dataset.datasets if isinstance(dataset, ConcatDataset) else parts:
        if isinstance(part, Dataset) and depth < 8:
            yield from _subsets(part, depth + 1)

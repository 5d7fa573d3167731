"""The weight of a batch from a DataLoader that the user has sharded."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, default_collate

from lightning_ringstrategy.data.sources import length, makes_plain_batches


def batch_size_of(loader: Any) -> int | None:
    is_plain = isinstance(loader, DataLoader) and makes_plain_batches(loader)
    return int(loader.batch_sampler.batch_size) if is_plain else None


class RowCounter:
    """For a loader whose `batch_size` all ranks have. `counted` says that its length is true."""

    def __init__(self, loader: Any, *, counted: bool) -> None:
        self._size: int = loader.batch_sampler.batch_size
        self._samples = length(loader.batch_sampler.sampler) if counted else None
        self._stacks = loader.collate_fn is default_collate
        self._earlier: set[int] = set()  # first dimensions

    def fraction(self, batch: Any, number: int) -> float:
        """1 unless the batch is short for certain. `number` counts from the sampler's start."""
        if self._samples is not None:
            rows = self._samples - number * self._size
        else:
            found = set(_first_dimensions(batch))
            # A collate_fn may put anything first, unless all earlier batches had their rows there.
            is_safe = self._stacks or self._earlier == {self._size}
            if len(self._earlier) < 2:
                self._earlier |= found
            rows = found.pop() if is_safe and len(found) == 1 else self._size
        return rows / self._size if 0 < rows < self._size else 1.0


def _first_dimensions(batch: Any) -> Iterator[int]:
    if hasattr(batch, "shape"):
        yield from batch.shape[:1]
    elif isinstance(batch, list | tuple) and batch and isinstance(batch[0], str):
        yield len(batch)
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _first_dimensions(part)

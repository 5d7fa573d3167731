"""Tells which batch a backward pass belongs to, from the order in which a loop fetches them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import SyncBatchNorm, _BatchNorm

from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.mismatch import expect_same

_SAME_EPOCH = (
    "Each pass over a loader starts its next epoch, with another order. To look at the data on one "
    "rank alone, read the DataLoader that you gave to setup_dataloaders."
)
_FETCHED_AHEAD = (
    "The loop has fetched more batches than it has called fabric.backward for. The weights of an "
    "epoch's short last batch go to the first call after it is fetched. If the loop fetches "
    "ahead, that is the wrong one: pass drop_last=True."
)
_UNEQUAL = (
    "This step reads several loaders whose batches are not equally short, so no weight is exact "
    "for all of them. Every rank counts alike. Pass drop_last=True to avoid that."
)


@dataclass(frozen=True, kw_only=True)
class Share:
    """This rank's part of a global batch."""

    rows: Any = None
    weights: tuple[float, ...] = ()  # every rank's, unless all have their full share
    weight: float = 1.0

    @property
    def is_regular(self) -> bool:
        return not self.weights

    @property
    def is_repeat(self) -> bool:
        return not self.weight


@dataclass(eq=False)
class Reading:
    """One pass over a loader."""

    epoch: int | None  # None if the order does not depend on it
    share: Share = field(default_factory=Share)
    unused: int = 0  # batches since its last backward pass
    trains: bool = False
    has_skipped: bool = False


class Feed:
    """`align` is called when a pass that has trained comes to its end."""

    def __init__(self, exchange: Exchange, models: nn.Module, align: Callable[[], None]) -> None:
        self.exchange, self._models, self._align = exchange, models, align
        self._open: list[Reading] = []  # in the order of their latest batches
        self._taken: list[Reading] = []  # by the latest backward pass

    @property
    def is_repeat(self) -> bool:
        return bool(self._open) and self._open[-1].share.is_repeat

    @property
    def needs_pairs(self) -> bool:
        """Batch norm cannot train on one row."""
        layers = self._models.modules()
        return any(isinstance(x, _BatchNorm) and not isinstance(x, SyncBatchNorm) for x in layers)

    @contextmanager
    def reading(self, epoch: int | None) -> Iterator[Callable[[Share], None]]:
        """Gives the function that notes each batch."""

        def note(share: Share) -> None:
            reading.share, reading.unused = share, reading.unused + 1
            self._open.remove(reading)
            self._open.append(reading)

        self._open.append(reading := Reading(epoch))
        try:
            yield note
        finally:
            self._open.remove(reading)
            reading.share = Share()  # which frees its rows
        if reading.trains:
            self._align()

    def take(self) -> Share:
        """For a backward pass. With no new batch, it belongs to the same ones as the last."""
        self._taken = [x for x in self._open if x.unused] or [
            x for x in self._taken if x in self._open
        ]
        for reading in self._taken:
            if not reading.trains and reading.epoch is not None:
                epochs = self.exchange.gather(f"epoch {reading.epoch}", "starts an epoch")
                expect_same(epochs, "the order of a shuffled loader", _SAME_EPOCH)
            reading.has_skipped |= reading.unused > 1
            reading.unused, reading.trains = 0, True
        if not self._taken:
            return Share()
        latest = self._taken[-1]
        if len({reading.share.weights for reading in self._taken}) > 1:
            self._warn(_UNEQUAL)
            return Share(rows=latest.share.rows)
        if latest.has_skipped and not latest.share.is_regular:
            self._warn(_FETCHED_AHEAD)
        return latest.share

    def _warn(self, text: str) -> None:
        if self.exchange.rank == 0:
            warnings.warn(text, stacklevel=1)

"""Tells which batch a backward pass belongs to, from the order in which a loop fetches them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import SyncBatchNorm, _BatchNorm

from lightning_ringstrategy.data.balancer import Balancer
from lightning_ringstrategy.data.plan import Plan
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
_NOT_SPLIT = (
    "batch_shares splits and weighs the batches of a loader from fabric.setup_dataloaders, but "
    "this backward pass belongs to none. Call it while the loop iterates over such a loader, with "
    "a batch_size and a map-style data set, and with no batch sampler or sharding of your own. Or "
    "drop batch_shares."
)
_SEVERAL = (
    "This step reads several loaders, and a rank has one weight for all of them. With "
    "batch_shares, that needs fixed numbers and not 'auto', and loaders with the same batch_size "
    "and drop_last=True."
)
_STAYS = (
    "The loop has fetched more batches than it has called fabric.backward for, so the ranks cannot "
    "tell which one a change of shares would reach. batch_shares='auto' keeps its present split."
)


@dataclass(frozen=True, kw_only=True)
class Share:
    """This rank's part of a global batch."""

    rows: Any = None
    weights: tuple[float, ...] = ()  # every rank's, unless all have their batch_size
    weight: float = 1.0
    is_regular: bool = True  # the global batch is full
    plan: Plan | None = None  # that has made the weights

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
    with_grad: bool = True  # as its latest batch was fetched


class Feed:
    """`align` is called when a pass that has trained comes to its end."""

    def __init__(
        self, exchange: Exchange, balancer: Balancer, models: nn.Module, align: Callable[[], None]
    ) -> None:
        self.exchange, self.balancer, self._models, self._align = exchange, balancer, models, align
        self._is_timed = True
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
            reading.with_grad = torch.is_grad_enabled()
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
        if self.balancer.shares:
            latest = self._with_shares()
        elif len({reading.share.weights for reading in self._taken}) > 1:
            self._warn(_UNEQUAL)
            return Share(rows=latest.share.rows)
        if latest.has_skipped and not latest.share.is_regular:
            self._warn(_FETCHED_AHEAD)
        return latest.share

    @contextmanager
    def backward(self) -> Iterator[Share]:
        """Around a backward pass. Gives the share that it belongs to."""
        share = self.take()
        if self.balancer.shares and not (share.plan and share.plan.takes_shares):
            raise ValueError(_NOT_SPLIT)
        self.balancer.follow(share.plan)
        yield share
        if self._is_timed:
            self.balancer.stop(share.weight)

    def _with_shares(self) -> Reading:
        """The one whose weights count. A pass that evaluates may have stayed open."""
        taken, is_auto = (
            [x for x in self._taken if x.with_grad] or self._taken,
            self.balancer.is_auto,
        )
        if len(taken) > 1 and (is_auto or len({x.share.weights for x in taken}) > 1):
            raise ValueError(_SEVERAL)
        if is_auto and self._is_timed and taken[-1].has_skipped:
            self._is_timed = False
            self._warn(_STAYS)
        return taken[-1]

    def _warn(self, text: str) -> None:
        if self.exchange.rank == 0:
            warnings.warn(text, stacklevel=1)

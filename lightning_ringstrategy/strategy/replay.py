"""Training on ranks that have different numbers of batches.

A rank that has run out replays its last batch with weight 0 until all have, so that collectives
inside the step still line up. Nothing of a replay is kept.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import lightning.pytorch as pl
from torch import nn
from torchmetrics import Metric

from lightning_ringstrategy.gradients.exchange import Exchange
from lightning_ringstrategy.gradients.functional import step_state
from lightning_ringstrategy.strategy import internals
from lightning_ringstrategy.strategy.lengths import allow_empty_ranks


class _Supply(NamedTuple):
    fetched: bool  # the loader gave something, if only None
    has_batch: bool
    has_spare: bool
    done: bool


class ReplayedTraining:
    """Stands in for the epoch loop's fetcher while the loop advances."""

    def __init__(self, patches: internals.Patches, trainer: pl.Trainer, exchange: Exchange) -> None:
        self._trainer = trainer
        self._exchange = exchange
        self._fetcher: Any = None
        self._spare: Any = None
        self._undo: Callable[[], None] = lambda: None
        self.done = False
        allow_empty_ranks(patches, internals.fit_loop)
        patches.wrap(internals.fit_loop, "sized_len", self._longest)
        epoch_loop = trainer.fit_loop.epoch_loop
        patches.wrap(epoch_loop, "advance", self._advance)
        for optimization in epoch_loop.automatic_optimization, epoch_loop.manual_optimization:
            patches.wrap(optimization, "run", self._optimize)

    def __next__(self) -> tuple[Any, int, int]:
        item = None if self._fetcher.done else next(self._fetcher, None)
        batch = None if item is None else item[0]
        own = item is not None, batch is not None, self._spare is not None, self._fetcher.done
        supplies = [_Supply(*supply) for supply in self._exchange.gather(own)]
        self.done = all(supply.done for supply in supplies)
        if not any(supply.fetched for supply in supplies):
            raise StopIteration
        working = [rank for rank, supply in enumerate(supplies) if supply.has_batch]
        if working and not all(supply.has_batch or supply.has_spare for supply in supplies):
            self._spare = self._exchange.broadcast(batch, working[0])

        if batch is not None:
            # The step may change its batch in place.
            self._spare = deepcopy(batch) if self._fetcher.done and not self.done else batch
        elif working:
            step_state.replaying = True
            self._undo = _snapshot(self._trainer.lightning_module)
            batch = deepcopy(self._spare)
        return batch, 0, 0  # the loop counts batches itself

    def _longest(self, sized_len: Callable[[Any], int | None], loader: Any) -> int | None:
        lengths = self._exchange.gather(sized_len(loader))
        return None if None in lengths else max(length or 0 for length in lengths)

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        if isinstance(fetcher, internals.IterFetcher):
            return advance(fetcher)  # the step fetches for itself
        self._fetcher = fetcher
        try:
            advance(self)
        finally:
            self._undo()
            self._undo = lambda: None
            step_state.replaying = False

    def _optimize(self, run: Callable[..., Any], *args: Any) -> Any:
        outputs = run(*args)
        self._undo()  # already, as `on_train_batch_end` may save a checkpoint
        return outputs


def _snapshot(module: nn.Module) -> Callable[[], None]:
    """Returns a function that puts buffers and torchmetrics back as they are now."""
    layers = list(module.modules())
    # Synchronised statistics come from the ranks that do have data.
    buffers = [
        (layer, name, buffer.clone())
        for layer in layers
        if not isinstance(layer, nn.SyncBatchNorm)
        for name, buffer in layer.named_buffers(recurse=False)
    ]
    metrics = [
        (layer, {"_update_count": layer.update_count, **layer._copy_state_dict()})
        for layer in layers
        if isinstance(layer, Metric)
    ]

    def restore() -> None:
        for layer, name, value in buffers:
            getattr(layer, name).data = value.clone()
        for metric, state in metrics:
            for name, part in deepcopy(state).items():
                setattr(metric, name, part)

    return restore

"""Training on ranks that have different numbers of batches.

A rank that has run out replays its last batch with weight 0 until all have, so that collectives
inside the step still line up. Nothing of a replay is kept.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import lightning.pytorch as pl
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torchmetrics import Metric

from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.launch.stop_request import StoppedInFetch, try_fetch
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.functional import step_state
from lightning_ringstrategy.parallel.messages import user_object
from lightning_ringstrategy.parallel.replicas import Replicas
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals
from lightning_ringstrategy.strategy.loops.lengths import count_by_longest

_REPLAY_NOTE = (
    "This rank had run out of data, and was replaying its last batch with weight 0. In a replay it "
    "adds no rows to all_gather, and on_train_batch_end gets empty outputs."
)


class _Supply(NamedTuple):
    fetched: bool  # the loader gave something, if only None
    has_batch: bool
    has_spare: bool
    done: bool
    broken: bool  # by a signal


class ReplayedTraining:
    """Stands in for the epoch loop's fetcher while the loop advances."""

    def __init__(
        self,
        patches: Patches,
        trainer: pl.Trainer,
        exchange: Exchange,
        *,
        broadcast_buffers: bool,
    ) -> None:
        self._trainer = trainer
        self._broadcast_buffers = broadcast_buffers
        self._buffer_source: int | None = None  # a rank with data, while any replays
        self._exchange = exchange
        self._fetcher: Any = None
        self.spare: Any = None  # the batch to replay
        self._undo: Callable[[], None] = lambda: None
        self.done = False
        count_by_longest(patches, internals.fit_loop, exchange)
        patches.wrap(internals.fit_loop, "sized_len", self._longest)
        epoch_loop = trainer.fit_loop.epoch_loop
        patches.wrap(epoch_loop, "advance", self._advance)
        for optimization in epoch_loop.automatic_optimization, epoch_loop.manual_optimization:
            patches.wrap(optimization, "run", self._optimize)

    @property
    def under_way(self) -> bool:
        """Whether any rank replays in this batch."""
        return self._buffer_source is not None

    def __next__(self) -> tuple[Any, int, int]:
        item, broken = (None, False) if self._fetcher.done else try_fetch(self._fetcher)
        batch = None if item is None else item[0]
        own = (
            item is not None,
            batch is not None,
            self.spare is not None,
            self._fetcher.done,
            broken,
        )
        supplies = list(map(_Supply._make, self._exchange.gather(own, "fetches a training batch")))
        if any(supply.broken for supply in supplies):
            raise StoppedInFetch
        self.done = all(supply.done for supply in supplies)
        if not any(supply.fetched for supply in supplies):
            raise StopIteration
        working = [rank for rank, supply in enumerate(supplies) if supply.has_batch]
        if working and not all(supply.has_batch or supply.has_spare for supply in supplies):
            lent = user_object(batch) if self._exchange.rank == working[0] else None
            self.spare = self._exchange.broadcast(lent, working[0], unpickle=True)
        self._buffer_source = working[0] if 0 < len(working) < len(supplies) else None

        if batch is not None:
            # The step may change its batch in place.
            self.spare = deepcopy(batch) if self._fetcher.done and not self.done else batch
        elif working:
            step_state.replaying = True
            self._undo = _snapshot(self._trainer.lightning_module)
            batch = deepcopy(self.spare)
        return batch, 0, 0  # the loop counts batches itself

    def _longest(self, sized_len: Callable[[Any], int | None], loader: Any) -> int | None:
        lengths = self._exchange.gather(sized_len(loader), "measures its loader")
        return None if None in lengths else max(length or 0 for length in lengths)

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        self._fetcher = fetcher
        fetches_itself = isinstance(fetcher, internals.IterFetcher)
        try:
            advance(fetcher if fetches_itself else self)
        except Exception as error:
            if fetches_itself and isinstance(error, RingError):
                error.add_note("With `dataloader_iter`, every rank needs as many batches.")
            if step_state.replaying:
                error.add_note(_REPLAY_NOTE)
            raise
        finally:
            self._undo()
            self._undo = lambda: None
            step_state.replaying = False

    def _optimize(self, run: Callable[..., Any], *args: Any) -> Any:
        outputs = run(*args)
        self._undo()  # already, as `on_train_batch_end` may save a checkpoint
        self.share_buffers()
        return {} if step_state.replaying else outputs

    def share_buffers(self) -> None:
        if self._buffer_source is not None and self._broadcast_buffers:
            # A buffer may hold the replay or something global; either way that rank's is right.
            module = self._trainer.lightning_module
            restored = set(map(id, _batch_norm_statistics(module)))
            buffers = Replicas(module, self._exchange).buffers().values()
            self._exchange.copy_from(
                self._buffer_source, [b for b in buffers if id(b) not in restored]
            )


def _batch_norm_statistics(module: nn.Module) -> list[Tensor]:
    """Not the synchronised ones, which come from the ranks that do have data."""
    return [
        buffer
        for layer in module.modules()
        if isinstance(layer, _NormBase) and not isinstance(layer, nn.SyncBatchNorm)
        for buffer in layer.buffers()
    ]


def _snapshot(module: nn.Module) -> Callable[[], None]:
    """Returns a function that puts batch-norm statistics and torchmetrics back as they are now."""
    buffers = [(buffer, buffer.clone()) for buffer in _batch_norm_statistics(module)]
    metrics = [
        (layer, {"_update_count": layer.update_count, **layer._copy_state_dict()})
        for layer in module.modules()
        if isinstance(layer, Metric)
    ]

    def restore() -> None:
        for buffer, value in buffers:
            buffer.data.copy_(value)
        for metric, state in metrics:
            for name, part in deepcopy(state).items():
                setattr(metric, name, part)

    return restore

"""Training on ranks that have different numbers of batches.

A rank that has run out replays its last batch with weight 0 until all have, so that collectives
inside the step still line up. Nothing of a replay is kept. Each step's record says how many batches
are certain to follow, and the ranks meet over a fetch only where one of them has none.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import lightning.pytorch as pl
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torchmetrics import Metric

from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.launch.stop_request import StoppedInFetch, try_fetch
from lightning_ringstrategy.parallel.functional import step_state
from lightning_ringstrategy.parallel.messages import user_object
from lightning_ringstrategy.parallel.record import Agreement, Occasion, Record, Supply
from lightning_ringstrategy.parallel.replicas import Replicas
from lightning_ringstrategy.strategy.loops import internals
from lightning_ringstrategy.strategy.loops.resume.loader_parts import has_true_length

_REPLAY_NOTE = (
    "This rank had run out of data, and was replaying its last batch with weight 0. In a replay it "
    "adds no rows to all_gather, and on_train_batch_end gets empty outputs."
)


class TrainingBatches:
    """Stands in for the epoch loop's fetcher. It calls `after_meeting` when a fetch has waited."""

    def __init__(
        self, trainer: pl.Trainer, agreement: Agreement, after_meeting: Callable[[], None]
    ) -> None:
        self._trainer = trainer
        self._agreement = agreement
        self._exchange = agreement.exchange
        self._after_meeting = after_meeting
        self._fetcher: Any = None
        self._true_length = False
        self._untold: Supply | None = None
        self._supplies: list[Supply] = []  # every rank's for the latest batch, once they are known
        self._undo: Callable[[], None] = lambda: None
        self.spare: Any = None  # the batch to replay
        self.done = False
        agreement.parties.append(self)

    @property
    def has_any(self) -> bool:
        """False if it has turned out, in the step, that every rank's loader gave None."""
        return not self._supplies or bool(self._working)

    def start_epoch(self, fetcher: Any) -> None:
        self._fetcher, self._supplies, self._untold = fetcher, [], None
        self._true_length = all(map(has_true_length, fetcher.combined_loader.flattened))

    @contextmanager
    def serving(self) -> Iterator[Any]:
        """Around one batch. Gives what the loop is to fetch from."""
        fetches_itself = isinstance(self._fetcher, internals.IterFetcher)
        try:
            yield self._fetcher if fetches_itself else self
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

    def __next__(self) -> tuple[Any, int, int]:
        fetcher, before = self._fetcher, self._supplies
        item, broken = (None, False) if fetcher.done else try_fetch(fetcher)
        batch = None if item is None else item[0]
        self._supplies, self._untold = (
            [],
            Supply(
                fetched=item is not None,
                has_batch=batch is not None,
                has_spare=self.spare is not None,
                done=fetcher.done,
                certain=self._count_certain(),
                broken=broken,
            ),
        )
        if len(before) > 1 and all(supply.certain and supply.has_batch for supply in before):
            self.done = fetcher.done and all(supply.certain == 1 for supply in before)
        else:
            self._meet(batch)

        if batch is not None:
            # The step may change its batch in place.
            is_needed = fetcher.done and not (self.done and fetcher.length is not None)
            self.spare = deepcopy(batch) if is_needed else batch
        elif self.has_any:
            step_state.replaying = True
            self._undo = _snapshot(self._trainer.lightning_module)
            batch = deepcopy(self.spare)
        return batch, 0, 0  # the loop counts batches itself

    def raise_if_broken(self) -> None:
        if any(supply.broken for supply in self._supplies):
            raise StoppedInFetch

    def end_replay(self, *, share_buffers: bool) -> None:
        """After the optimizer's step, as `on_train_batch_end` may save a checkpoint."""
        self._undo()
        if share_buffers and 0 < len(working := self._working) < len(self._supplies):
            # A buffer may hold the replay or something global; either way that rank's is right.
            module = self._trainer.lightning_module
            restored = set(map(id, _batch_norm_statistics(module)))
            buffers = Replicas(module, self._exchange).buffers().values()
            self._exchange.copy_from(working[0], [b for b in buffers if id(b) not in restored])

    def tell(self, record: Record, occasion: Occasion) -> None:
        record.supply, self._untold = self._untold, None

    def hear(self, records: list[Record], occasion: Occasion) -> None:
        if supplies := [record.supply for record in records if record.supply]:
            self._supplies, self.done = supplies, all(supply.done for supply in supplies)
            if occasion is Occasion.BACKWARD:  # a stream knows only of its own end
                self._trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = self.done

    @property
    def _working(self) -> list[int]:
        return [rank for rank, supply in enumerate(self._supplies) if supply.has_batch]

    def _meet(self, batch: Any) -> None:
        self._agreement.agree(Occasion.BATCH)
        self.raise_if_broken()
        if not any(supply.fetched for supply in self._supplies):
            raise StopIteration
        self._after_meeting()
        working = self._working
        if working and not all(each.has_batch or each.has_spare for each in self._supplies):
            lent = user_object(batch) if self._exchange.rank == working[0] else None
            self.spare = self._exchange.broadcast(lent, working[0], unpickle=True)

    def _count_certain(self) -> int:
        fetcher, trainer = self._fetcher, self._trainer
        # A manual step could be applied before the ranks hear that a loader has broken.
        if fetcher.done or not trainer.lightning_module.automatic_optimization:
            return 0
        if fetcher.length is not None:
            return int(fetcher.length - fetcher.fetched) if self._true_length else 0
        # A stream has read one batch ahead, too few to tell where accumulation has to end.
        is_ready = bool(fetcher.batches) and fetcher.batches[0][0] is not None
        return int(is_ready and trainer.accumulate_grad_batches == 1)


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

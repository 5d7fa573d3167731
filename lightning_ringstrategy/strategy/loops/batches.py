"""Fetches the training batches of ranks whose shares may differ in length.

An epoch lasts until every rank is through. Each step's record says how many batches are certain to
follow, and the ranks meet over a fetch only where one of them may have none.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import move_data_to_device

from lightning_ringstrategy.data.plan import Plan
from lightning_ringstrategy.data.rows import RowCounter, batch_size_of
from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.launch.stop_request import StoppedInFetch, try_fetch
from lightning_ringstrategy.parallel.functional import step_state
from lightning_ringstrategy.parallel.idle import IdleRanks
from lightning_ringstrategy.parallel.record import Agreement, Occasion, Record, Supply
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals
from lightning_ringstrategy.strategy.loops.dealer import Dealer, plan_of
from lightning_ringstrategy.strategy.loops.lending import sendable, without_rows
from lightning_ringstrategy.strategy.loops.resume.loader_parts import has_true_length
from lightning_ringstrategy.versions import add_note

_IDLE_NOTE = (
    "This rank had no rows of this batch. It left out training_step, and its hooks got a batch and "
    "outputs whose tensors have no rows. With drop_last=True, every rank has rows of every batch."
)


class TrainingBatches:
    """Stands in for the epoch loop's fetcher.

    It calls `after_meeting` when a fetch has waited, and `sit_out` if this rank has no rows.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        agreement: Agreement,
        idle: IdleRanks,
        dealer: Dealer,
        after_meeting: Callable[[], None],
        sit_out: Callable[[Patches], None],
    ) -> None:
        self._trainer = trainer
        self._agreement = agreement
        self._exchange = agreement.exchange
        self._idle = idle
        self._dealer = dealer
        self._after_meeting = after_meeting
        self._sit_out = sit_out
        self._fetcher: Any = None
        self._true_length = self._has_workers = False
        self._plan: Plan | None = None  # if it says when this rank has rows
        self._start = 0  # the number of the batch that is its first step
        self._step = 0
        self._counter: RowCounter | None = None  # otherwise
        self._untold: Supply | None = None
        self._supplies: list[Supply] = []  # every rank's for the latest batch, once they are known
        self._collectives = 0  # the user's, by the last fetch
        self._latest: Any = None  # batch
        self._for_batch = Patches()
        self.awaits_transfer = False  # the batch has yet to be moved to its device
        self.fraction = 1.0  # this rank's rows, over an equal share of a full batch
        self._regular_below = 0  # the batches of lower numbers are full on every rank
        self.done = False
        agreement.parties.append(self)

    @property
    def active(self) -> list[int]:
        """The ranks that have rows of this batch, as far as that is known."""
        supplies = enumerate(self._supplies)
        known = [rank for rank, supply in supplies if supply.has_batch]
        return known if self._supplies else list(range(self._exchange.size))

    @property
    def is_regular(self) -> bool:
        return self._start + self._step < self._regular_below

    def start_epoch(self, fetcher: Any) -> None:
        self._fetcher, self._supplies, self._untold = fetcher, [], None
        self._plan = self._counter = None
        self._regular_below = 0

    def follow(self, start: int) -> None:
        """Once the epoch's loaders are open. They begin with batch number `start`."""
        combined = self._fetcher.combined_loader
        loaders, self._plan, self._start = combined.flattened, plan_of(combined), start
        self._true_length = all(has_true_length(x, planned=bool(self._plan)) for x in loaders)
        self._has_workers = any(getattr(loader, "num_workers", 0) for loader in loaders)
        if self._plan and not self._true_length:  # a loader's own thread may read it at any time
            self._plan.unread = self._plan.steps
        self._dealer.balancer.follow(self._plan)
        if self._plan is None and self._exchange.size > 1:
            own = batch_size_of(loaders[0]) if len(loaders) == 1 else None
            if set(self._exchange.gather(own, "starts an epoch")) == {own} and own:
                self._counter = RowCounter(loaders[0], counted=self._true_length)

    @property
    def is_split_anew(self) -> bool:
        """By shares, or among another number of ranks than the global batch is for."""
        return self._plan is not None and not self._plan.is_usual

    def is_uneven(self) -> bool:
        """Whether the plan gives the ranks different numbers of rows of the latest batch."""
        return self._plan is not None and not self._plan.is_even(self._step)

    @contextmanager
    def serving(self) -> Iterator[Any]:
        """Around one batch. Gives what the loop is to fetch from."""
        fetches_itself = isinstance(self._fetcher, internals.IterFetcher)
        try:
            with self._for_batch:
                yield self._fetcher if fetches_itself else self
        except Exception as error:
            if fetches_itself and isinstance(error, RingError):
                add_note(error, "With `dataloader_iter`, every rank needs as many batches.")
            if step_state.idle and not isinstance(error, RingError):
                add_note(error, _IDLE_NOTE)
            raise
        finally:
            self._idle.begin([])
            step_state.idle = self.awaits_transfer = False

    def __next__(self) -> tuple[Any, int, int]:
        fetcher, before = self._fetcher, self._supplies
        number = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        self._step = number - self._start
        self._dealer.balancer.start()
        item, own = self._fetch()
        if self._has_workers:  # a wait for them is no work of this rank's
            self._dealer.balancer.start()
        batch = None if item is None else item[0]
        self._supplies, self._untold = [], own
        # A step with collectives needs to know beforehand if a rank has no rows.
        collectives, self._collectives = self._collectives, self._count_collectives()
        is_quiet = collectives == self._collectives and self._exchange.size > 1
        if is_quiet and not before and self.is_regular:  # the last step has not waited
            self.done = False
        elif is_quiet and before and all(supply.certain and supply.has_batch for supply in before):
            self.done = own.done and all(supply.certain == 1 for supply in before)
        else:
            self._meet()
        if not before:
            self._dealer.check_first(fetcher, item)

        self.fraction = self._plan.weight(self._step, self._exchange.rank) if self._plan else 1.0
        if self._counter and batch is not None:
            self.fraction = self._counter.fraction(batch, self._step)
        self.awaits_transfer = True
        if batch is not None:
            self._latest = batch
        elif self.active:
            step_state.idle = True
            self._sit_out(self._for_batch)
            for result in self._trainer.fit_loop.epoch_loop._results.values():
                result._forward_cache = None  # or the loggers would get the last batch's again
            batch = () if self._latest is None else without_rows(self._latest)
        return batch, 0, 0  # the loop counts batches itself

    def transfer(self, batch: Any, to_device: Callable[[Any], Any]) -> Any:
        """An idle rank's batch goes past the module's hooks for this."""
        self.awaits_transfer = False
        return self.lend(batch if step_state.idle else to_device(batch))

    def lend(self, value: Any) -> Any:
        """An idle rank's hooks get the lead's batch or outputs, without their rows."""
        if self._idle.any:
            is_lead = self._exchange.rank == self._idle.lead
            lent = sendable(without_rows(value)) if is_lead else None
            lent = self._exchange.broadcast(lent, self._idle.lead, unpickle=True)
            value = lent if self._idle.here and lent is not None else value
        device = self._trainer.strategy.root_device
        return move_data_to_device(value, device) if step_state.idle else value

    def raise_if_broken(self) -> None:
        if any(supply.broken for supply in self._supplies):
            raise StoppedInFetch

    def tell(self, record: Record, occasion: Occasion) -> None:
        own, self._untold = self._untold, None
        if occasion is not Occasion.BATCH_END:  # which is heard too late
            record.supply = own

    def hear(self, records: list[Record], occasion: Occasion) -> None:
        if supplies := [record.supply for record in records if record.supply]:
            self._supplies, self.done = supplies, all(supply.done for supply in supplies)
            self._regular_below = self._start + self._step + min(x.regular for x in supplies)
            if occasion is Occasion.BACKWARD:  # a stream knows only of its own end
                self._trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = self.done

    def _fetch(self) -> tuple[Any, Supply]:
        fetcher, plan, step = self._fetcher, self._plan, self._step
        has_rows = not fetcher.done and (plan is None or plan.has_rows(step))
        item, broken = try_fetch(fetcher) if has_rows else (None, False)
        done = fetcher.done
        regular = certain = self._certain()
        if plan:
            left = min(plan.steps, self._trainer.num_training_batches - self._start) - step - 1
            done |= left <= 0
            regular = int(min(regular, left, plan.full_steps - step))
            certain = int(min(certain, left)) if not done and plan.has_rows(step + 1) else 0
        has_batch = item is not None and item[0] is not None
        return item, Supply(item is not None, has_batch, done, certain, broken, regular)

    def _meet(self) -> None:
        self._agreement.agree(Occasion.BATCH)
        self.raise_if_broken()
        if not any(supply.fetched for supply in self._supplies):
            raise StopIteration
        self._after_meeting()
        self._idle.begin(self.active)

    def _count_collectives(self) -> int:
        return step_state.collectives + getattr(self._exchange.group, "collectives", 0)

    def _certain(self) -> int:
        fetcher, trainer = self._fetcher, self._trainer
        # A manual step could be applied before the ranks hear that a loader has broken.
        if fetcher.done or not trainer.lightning_module.automatic_optimization:
            return 0
        if self._plan:
            return self._plan.steps if self._true_length else 0
        if fetcher.length is not None:
            return int(fetcher.length - fetcher.fetched) if self._true_length else 0
        # A stream has read one batch ahead, too few to tell where accumulation has to end.
        is_ready = bool(fetcher.batches) and fetcher.batches[0][0] is not None
        return int(is_ready and trainer.accumulate_grad_batches == 1)

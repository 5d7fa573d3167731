"""What one rank decides for all: to stop, and to validate by the clock."""

import time
from typing import Any

from lightning_ringstrategy.errors import MismatchError
from lightning_ringstrategy.parallel.exchange import ASKS_TO_STOP
from lightning_ringstrategy.parallel.record import Agreement, Occasion, Record
from lightning_ringstrategy.strategy.loops import internals
from lightning_ringstrategy.versions import add_note

_CURE = (
    "This rank has set trainer.should_stop, and met a call of the others that it could not "
    "foresee. Set it on every rank, with trainer.strategy.reduce_boolean_decision."
)


class Decisions:
    """Any rank's `trainer.should_stop` counts, and rank 0's clock.

    A wish to stop that comes up after the step's exchange takes its rank to a vote. If all ranks
    come, they stop at once. If the others have gone on, the wish waits for the next record.
    """

    def __init__(self, trainer: Any, agreement: Agreement) -> None:
        self._trainer = trainer
        self._agreement = agreement
        self._exchange = agreement.exchange
        self._heard = False  # all ranks know that one wants to stop
        self._put_off = False
        self.validation_is_due = False
        agreement.parties.append(self)

    def tell(self, record: Record, occasion: Occasion) -> None:
        trainer = self._trainer
        record.should_stop = self.wish()
        interval = internals.seconds_between_validations(trainer)
        if self._exchange.rank == 0 and interval is not None:
            now = time.monotonic()
            record.validation_is_due = now - getattr(trainer, "_last_val_time", now) >= interval

    def hear(self, records: list[Record], occasion: Occasion) -> None:
        self.validation_is_due = records[0].validation_is_due
        self._take(any(record.should_stop for record in records))

    def vote(self) -> None:
        """Every rank calls it, or else the others' next blocking call must be a `gather`."""
        if self._exchange.size == 1:
            return
        self._agreement.catch_up()
        if wishes := self._exchange.gather(self.wish(), ASKS_TO_STOP):
            self._put_off = False
            self._take(any(wishes))
        else:
            self.put_off()

    def vote_if_wished(self, *, has_posted: bool) -> None:
        if not ((self._heard or self.wish()) and self._trainer.fit_loop._can_stop_early):
            return
        if has_posted and not (self._heard or self._agreement.all_want_to_stop()):
            return self.put_off()  # the others will hear the post
        try:
            self.vote()
        except MismatchError as error:
            add_note(error, _CURE)
            raise

    def put_off(self) -> None:
        """Hides from Lightning's loop a wish that the other ranks have not heard."""
        if self._trainer.should_stop and not self._heard and self._exchange.size > 1:
            self._put_off, self._trainer.should_stop = True, False

    def wish(self) -> bool:
        return bool(self._trainer.should_stop) or self._put_off

    def _take(self, stop: bool) -> None:
        self._heard = stop
        if stop:
            self._trainer.should_stop = True

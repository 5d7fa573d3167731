"""The shares of a run. Under "auto" it times the batches, and moves all ranks to new shares.

A loader reads ahead, each rank's by another number of batches. So once the shares have changed, the
next record says how far, and the plan takes them from the first step that no rank has read.
"""

import time
from collections.abc import Callable

from lightning_ringstrategy.data.plan import Plan
from lightning_ringstrategy.data.shares import Shares
from lightning_ringstrategy.data.speeds import Speeds
from lightning_ringstrategy.parallel.record import Agreement, Occasion, Pace, Record
from lightning_ringstrategy.parallel.settings import TrainingSettings


class Balancer:
    """`say` gets a line for the user at each change."""

    def __init__(
        self, agreement: Agreement, settings: TrainingSettings, say: Callable[[str], None]
    ) -> None:
        given, ranks = settings.batch_shares, agreement.exchange.size
        if isinstance(given, tuple) and len(given) != ranks:
            raise ValueError(
                f"batch_shares needs a number for each rank: it has {len(given)}, and the job's "
                f"world size is {ranks}."
            )
        self._agreement, self._say = agreement, say
        self._speeds = Speeds(ranks)
        self._fixed = given if isinstance(given, tuple) and ranks > 1 else None
        self.is_auto = given == "auto" and ranks > 1
        self.clock: Callable[[], float] = time.monotonic  # to be one that stands still in waits
        self._began = 0.0
        self._untold = Pace(0.0, 0.0)
        self._plan: Plan | None = None
        if self.is_auto:
            agreement.parties.append(self)

    @property
    def shares(self) -> Shares | None:
        """For a new plan."""
        return self._speeds.shares if self.is_auto else self._fixed

    def follow(self, plan: Plan | None) -> None:
        """The one that is trained on. Every rank calls it at the same point."""
        if self.is_auto:
            self._plan = plan
            self._agreement.must_wait = bool(plan and plan.shares(plan.steps) != self.shares)

    def start(self) -> None:
        if self.is_auto:
            self._began = self.clock()

    def stop(self, rows: float) -> None:
        """This rank has computed since the last `start` or `stop`, on that share of a batch."""
        if self.is_auto and rows:
            now, own = self.clock(), self._untold
            self._untold, self._began = Pace(own.rows + rows, own.seconds + now - self._began), now

    def tell(self, record: Record, occasion: Occasion) -> None:
        if self._untold.rows:
            record.pace, self._untold = self._untold, Pace(0.0, 0.0)
        if self._plan and self._agreement.must_wait:  # so no loader reads on before it is heard
            record.unread = self._plan.unread

    def hear(self, records: list[Record], occasion: Occasion) -> None:
        if (plan := self._plan) is None:
            return
        speeds, before = self._speeds, self._speeds.shares
        if unread := [record.unread for record in records if record.unread is not None]:
            plan.switch(max(unread), speeds.shares)
        elif len(paces := [record.pace for record in records if record.pace]) == len(records):
            speeds.add(paces, plan.counts)
        if speeds.shares != before:
            split = ":".join(map(str, plan.counts(speeds.shares)))
            self._say(f"batch_shares='auto' now splits each batch {split} among the ranks.")
        self.follow(plan)

"""Keeps processes that each run the whole sweep, as under torchrun, in the same job.

One that fails before its Trainer starts goes on to the next job at once. It must not then train
with those that are still in this one.
"""

import threading
import time
from contextlib import suppress
from functools import partial

from lightning.fabric.plugins import ClusterEnvironment
from torch.distributed import DistError, PrefixStore, Store, is_initialized

from lightning_ringstrategy.backend.bootstrap.agreement import labels
from lightning_ringstrategy.backend.bootstrap.background_call import BackgroundCall
from lightning_ringstrategy.backend.bootstrap.rank_info import RankInfo
from lightning_ringstrategy.backend.bootstrap.rendezvous import meet
from lightning_ringstrategy.backend.bootstrap.secret import find_secret
from lightning_ringstrategy.backend.bootstrap.signed_store import SignedStore
from lightning_ringstrategy.backend.bootstrap.store import open_store
from lightning_ringstrategy.errors import PeerLostError, RingError, RingTimeoutError, summary
from lightning_ringstrategy.options import Settings

_GRACE_SECONDS = 5
_TICK_SECONDS = 0.05

_stores: dict[tuple[str, int], Store] = {}  # they last for the whole sweep


class Lockstep:
    """Waits until all are in the same job. Raises if any has left this one."""

    def __init__(
        self, environment: ClusterEnvironment, rank: int, size: int, settings: Settings, job: int
    ) -> None:
        address, port, timeout = environment.main_address, environment.main_port, settings.timeout
        secret = find_secret(trust_network=settings.trust_network)
        if (address, port) not in _stores:
            _stores[address, port] = open_store(address, port, rank, size, settings)
        store = PrefixStore("ring sweep", _stores[address, port])
        self._rank, self._size, self._seconds = rank, size, timeout.total_seconds()
        while True:
            own = RankInfo.here(rank, range(size), extra={"job": job})
            token, infos = meet(store, own, secret=secret, timeout=timeout)
            if ahead := [info for info in infos if info.extra["job"] > job]:
                raise PeerLostError(
                    f"{labels(ahead)} left job {job} of the sweep before its Trainer started.\n"
                    "Look at the output there.",
                    [info.rank for info in ahead],
                )
            if all(info.extra["job"] == job for info in infos):
                break
        self._store = SignedStore.of_meeting(store, token)
        self._infos = infos

    def expect_no_failure(self) -> None:
        """Until the ranks have met, nothing else would notice that one will never come."""
        with suppress(DistError):  # set-up has its own words for a lost store
            if not is_initialized() and (failure := self._failure()):
                raise failure

    def end(self, error: BaseException | None) -> BaseException | None:
        """Waits for the others to end the job. Returns `error`, or else one for any of theirs."""
        # The store's calls ignore Ctrl-C, and never return if its host freezes or drops off.
        with BackgroundCall(partial(self._end, error)) as ending:
            if ending.ends_by(2 * _GRACE_SECONDS if error else self._seconds):
                theirs = ending.result()
                return error or theirs
        return error or RingTimeoutError(
            f"waited {self._seconds:g} s for the other ranks to end this job of the sweep.\n"
            "If they have work left, raise `timeout`."
        )

    def _end(self, error: BaseException | None, abandoned: threading.Event) -> RingError | None:
        store = self._store
        try:
            if error:
                store.append("failures", [self._rank, summary(error)])
            store.append("ended", self._rank)
            # After a failure, one of them may be gone for good.
            while not self._have_all("ended") and not self._failure():
                if abandoned.wait(_TICK_SECONDS):
                    return None
            failure = self._failure()
        except DistError as lost:
            return PeerLostError(f"lost the store at the job's end: {summary(lost)}", [0])
        # The store may end with rank 0, which therefore stays until the others have read it.
        with suppress(DistError):
            store.append("left", self._rank)
            end = time.monotonic() + _GRACE_SECONDS
            while self._rank == 0 and not self._have_all("left") and time.monotonic() < end:
                time.sleep(_TICK_SECONDS)
        return failure

    def _have_all(self, name: str) -> bool:
        return len(self._store.entries(name)) == self._size

    def _failure(self) -> RingError | None:
        if not (failures := self._store.entries("failures")):
            return None
        rank, text = failures[0]
        return PeerLostError(f"{labels([self._infos[rank]])} failed: {text}", [rank])

"""An all-gather through the c10d store, for use before the ring is connected."""

import json
import math
import time
import zlib
from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from threading import Event
from typing import Any

from torch.distributed import DistError, Store

from lightning_ringstrategy.backend.bootstrap.background_call import BackgroundCall
from lightning_ringstrategy.backend.bootstrap.rank_info import RankInfo
from lightning_ringstrategy.backend.bootstrap.rendezvous import head_start, silent_store
from lightning_ringstrategy.backend.bootstrap.signed_store import SignedStore
from lightning_ringstrategy.errors import PeerLostError

_LEAST_GRACE, _MOST_GRACE = 2.0, 10.0  # seconds
_REPOST_SECONDS = 1.0


class StoreRounds:
    """The group's first rank collects each round, so the others poll and read one key.

    The store's calls never return if its host freezes or drops off, so they run in the background.
    """

    def __init__(
        self,
        store: Store,
        infos: Sequence[RankInfo],
        rank: int,
        token: bytes,
        watch: Callable[[], None],
        timeout: float,
    ) -> None:
        self._store = SignedStore.of_meeting(store, token)
        self._infos, self._rank, self._watch = infos, rank, watch
        self._posted: deque[tuple[str, Any]] = deque(maxlen=2)  # all that others may still need
        self._who = f"rank {infos[rank].rank}"
        self._round = 0
        self._answered = 0.0  # when the store last did
        # The seconds by which a busy rank may be late.
        self.grace = min(max(timeout / 4, _LEAST_GRACE), _MOST_GRACE)

    def share(self, value: Any, wait: float) -> list[Any]:
        """The values by rank. Raises on every rank if one has not posted after `wait` seconds."""
        self._round += 1
        self._answered = time.monotonic()
        try:
            with BackgroundCall(partial(self._exchange, value, wait)) as call:
                # A rank that is cut off from the store says so before the first gives up on it.
                call.ends_by(math.inf, partial(self._expect_answers, wait + self.grace / 2))
                result = call.result()
        except DistError as error:
            raise PeerLostError(
                f"{self._who} lost the store during set-up: {error}\n"
                "Rank 0 usually hosts it; look at that rank's output.",
                [0],
            ) from error
        if "missing" in result:
            self.leave(without=result["missing"])
            lost = [self._infos[index] for index in result["missing"]]
            names = ", ".join(f"rank {info.rank} ({info.host})" for info in lost)
            raise PeerLostError(
                f"{names} went silent during set-up, while the ranks were finding the network.\n"
                "Look at the output there. If it gets no answer from the store, check the MTU.",
                [info.rank for info in lost],
            )
        return list(result["values"])

    def leave(self, without: Sequence[int] = ()) -> None:
        """Before a failure: the store may die with rank 0, which stays until all know the cause."""
        keys = self._keys("left")
        awaited = [key for index, key in enumerate(keys) if index not in without]

        def linger(abandoned: Event) -> None:
            with suppress(DistError):
                self._store.put(keys[self._rank], True)
                for _ in _polls(self.grace, abandoned):
                    if self._rank != 0 or all(map(self._store.get, awaited)):
                        return

        with BackgroundCall(linger) as call:
            call.ends_by(self.grace)

    def _expect_answers(self, seconds: float) -> None:
        silence = time.monotonic() - self._answered
        if silence > 1:  # the call is stuck, and no longer keeps watch itself
            self._watch()
        if silence > seconds:
            raise silent_store(self._who)

    def _exchange(self, value: Any, wait: float, abandoned: Event) -> dict[str, Any]:
        name = str(self._round)
        self._post(f"{name}/{self._rank}", [value])
        if self._rank == 0:
            return self._collect(name, wait + self.grace, abandoned)
        abandoned.wait(head_start(self._infos[self._rank].round_trip))
        if found := self._gather([name], wait + 2 * self.grace, abandoned):
            return dict(json.loads(zlib.decompress(b64decode(found[name]))))
        return {"missing": [0]}

    def _collect(self, name: str, wait: float, abandoned: Event) -> dict[str, Any]:
        keys = self._keys(name)
        found = self._gather(keys, wait, abandoned)
        if missing := [index for index, key in enumerate(keys) if key not in found]:
            result = {"missing": missing}
        else:
            result = {"values": [found[key][0] for key in keys]}
        self._post(name, b64encode(zlib.compress(json.dumps(result).encode())).decode())
        return result

    def _keys(self, name: str) -> list[str]:
        return [f"{name}/{index}" for index in range(len(self._infos))]

    def _post(self, key: str, value: Any) -> None:
        self._store.put(key, value)
        self._posted.append((key, value))

    def _gather(self, keys: list[str], wait: float, abandoned: Event) -> dict[str, Any]:
        found: dict[str, Any] = {}
        posted = time.monotonic()
        for _ in _polls(wait, abandoned):
            for key in keys:
                if key not in found and (value := self._store.get(key)) is not None:
                    found[key] = value
                self._answered = time.monotonic()
            if len(found) == len(keys):
                break
            self._watch()
            if time.monotonic() - posted > _REPOST_SECONDS:  # a stranger may have overwritten them
                for key, value in self._posted:
                    self._store.put(key, value)
                posted = time.monotonic()
        return found


def _polls(seconds: float, abandoned: Event) -> Iterator[None]:
    start = time.monotonic()
    while (waited := time.monotonic() - start) < seconds:
        yield
        if abandoned.wait(min(0.05, 0.0005 + waited / 10)):
            raise InterruptedError

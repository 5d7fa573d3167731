"""Rounds in which every rank posts a value in the store and reads everyone's."""

import hashlib
import json
import math
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from threading import Event
from typing import Any

from torch.distributed import DistError, Store

from lightning_ringstrategy.backend.errand import Errand
from lightning_ringstrategy.backend.rendezvous import Card, silent_store
from lightning_ringstrategy.errors import PeerLostError

_LEAST_GRACE, _MOST_GRACE = 2.0, 10.0  # seconds


class Board:
    """The group's first rank collects each round, so the others poll and read one key.

    The store's calls never return if its host freezes or drops off, so each is part of an errand.
    """

    def __init__(
        self,
        store: Store,
        cards: Sequence[Card],
        rank: int,
        token: bytes,
        watch: Callable[[], None],
        timeout: float,
    ) -> None:
        self._store, self._cards, self._rank, self._watch = store, cards, rank, watch
        self._name = f"survey/{hashlib.sha256(token).hexdigest()[:16]}"
        self._who = f"rank {cards[rank]['rank']}"
        self._round = 0
        self._answered = 0.0  # when the store last did
        # The seconds by which a busy rank may be late.
        self.grace = min(max(timeout / 4, _LEAST_GRACE), _MOST_GRACE)

    def share(self, value: Any, wait: float) -> list[Any]:
        """The values by rank. Raises on every rank if one has not posted after `wait` seconds."""
        self._round += 1
        self._answered = time.monotonic()
        try:
            with Errand(partial(self._exchange, value, wait)) as errand:
                # A rank that is cut off from the store says so before the first gives up on it.
                errand.ends_by(math.inf, partial(self._expect_answers, wait + self.grace / 2))
                result = errand.result()
        except DistError as error:
            raise PeerLostError(
                f"{self._who} lost the store during set-up: {error}\n"
                "Rank 0 usually hosts it; look at that rank's output.",
                [0],
            ) from error
        if "missing" in result:
            self.leave(without=result["missing"])
            lost = [self._cards[index] for index in result["missing"]]
            names = ", ".join(f"rank {card['rank']} ({card['host']})" for card in lost)
            raise PeerLostError(
                f"{names} went silent during set-up, while the ranks were finding the network.\n"
                "Look at the output there. If it gets no answer from the store, check the MTU.",
                [card["rank"] for card in lost],
            )
        return list(result["values"])

    def leave(self, without: Sequence[int] = ()) -> None:
        """Before a failure: the store may die with rank 0, which stays until all know the cause."""
        keys = self._keys(f"{self._name}/left")
        awaited = [key for index, key in enumerate(keys) if index not in without]

        def linger(abandoned: Event) -> None:
            with suppress(DistError):
                self._store.set(keys[self._rank], "")
                for _ in _polls(self.grace, abandoned):
                    if self._rank != 0 or self._store.check(awaited):
                        return

        with Errand(linger) as errand:
            errand.ends_by(self.grace)

    def _expect_answers(self, seconds: float) -> None:
        silence = time.monotonic() - self._answered
        if silence > 1:  # the errand is stuck, and no longer keeps watch itself
            self._watch()
        if silence > seconds:
            raise silent_store(self._who)

    def _exchange(self, value: Any, wait: float, abandoned: Event) -> dict[str, Any]:
        name = f"{self._name}/{self._round}"
        self._store.set(f"{name}/{self._rank}", json.dumps(value))
        if self._rank == 0:
            return self._collect(name, wait + self.grace, abandoned)
        if self._appear([name], wait + 2 * self.grace, abandoned):
            return dict(json.loads(zlib.decompress(self._store.get(name))))
        return {"missing": [0]}

    def _collect(self, name: str, wait: float, abandoned: Event) -> dict[str, Any]:
        keys, missing = self._keys(name), []
        if not self._appear(keys, wait, abandoned):
            missing = [index for index, key in enumerate(keys) if not self._store.check([key])]
        if missing:
            result = {"missing": missing}
        else:
            result = {"values": [json.loads(text) for text in self._store.multi_get(keys)]}
        self._store.set(name, zlib.compress(json.dumps(result).encode()))  # type: ignore[arg-type]
        return result

    def _keys(self, name: str) -> list[str]:
        return [f"{name}/{index}" for index in range(len(self._cards))]

    def _appear(self, keys: list[str], wait: float, abandoned: Event) -> bool:
        for _ in _polls(wait, abandoned):
            there = self._store.check(keys)
            self._answered = time.monotonic()
            if there:
                return True
            self._watch()
        return False


def _polls(seconds: float, abandoned: Event) -> Iterator[None]:
    start = time.monotonic()
    while (waited := time.monotonic() - start) < seconds:
        yield
        if abandoned.wait(min(0.05, 0.0005 + waited / 10)):
            raise InterruptedError

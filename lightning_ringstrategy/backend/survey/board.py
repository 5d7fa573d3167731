"""Rounds in which every rank posts a value in the store and reads everyone's."""

import hashlib
import json
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from torch.distributed import DistError, Store

from lightning_ringstrategy.backend.rendezvous import Card
from lightning_ringstrategy.errors import PeerLostError

_GRACE = 10.0  # seconds


class Board:
    """The group's first rank collects each round, so the others poll and read one key."""

    def __init__(
        self,
        store: Store,
        cards: Sequence[Card],
        rank: int,
        token: bytes,
        watch: Callable[[], None],
    ) -> None:
        self._store, self._cards, self._rank, self._watch = store, cards, rank, watch
        self._name = f"survey/{hashlib.sha256(token).hexdigest()[:16]}"
        self._round = 0

    def share(self, value: Any, wait: float) -> list[Any]:
        """The values by rank. Raises on every rank if one has not posted after `wait` seconds."""
        self._round += 1
        name = f"{self._name}/{self._round}"
        try:
            self._store.set(f"{name}/{self._rank}", json.dumps(value))
            if self._rank == 0:
                result = self._collect(name, wait + _GRACE)
            elif self._appear([name], wait + 2 * _GRACE):
                result = json.loads(zlib.decompress(self._store.get(name)))
            else:
                result = {"missing": [0]}
        except DistError as error:
            raise PeerLostError(
                f"rank {self._cards[self._rank]['rank']} lost the store during set-up: {error}\n"
                "Rank 0 usually hosts it; look at that rank's output.",
                [0],
            ) from error
        if "missing" in result:
            self.leave(without=result["missing"])
            lost = [self._cards[index] for index in result["missing"]]
            names = ", ".join(f"rank {card['rank']} ({card['host']})" for card in lost)
            raise PeerLostError(
                f"{names} went silent during set-up, while the ranks were finding the network.\n"
                "Look at the output there.",
                [card["rank"] for card in lost],
            )
        return list(result["values"])

    def leave(self, without: Sequence[int] = ()) -> None:
        """Before a failure: the store may die with rank 0, which stays until all know the cause."""
        keys = self._keys(f"{self._name}/left")
        with suppress(DistError):
            self._store.set(keys[self._rank], "")
            awaited = [key for index, key in enumerate(keys) if index not in without]
            for _ in _polls(_GRACE):
                if self._rank != 0 or self._store.check(awaited):
                    return

    def _collect(self, name: str, wait: float) -> dict[str, Any]:
        keys, missing = self._keys(name), []
        if not self._appear(keys, wait):
            missing = [index for index, key in enumerate(keys) if not self._store.check([key])]
        if missing:
            result = {"missing": missing}
        else:
            result = {"values": [json.loads(text) for text in self._store.multi_get(keys)]}
        self._store.set(name, zlib.compress(json.dumps(result).encode()))  # type: ignore[arg-type]
        return result

    def _keys(self, name: str) -> list[str]:
        return [f"{name}/{index}" for index in range(len(self._cards))]

    def _appear(self, keys: list[str], wait: float) -> bool:
        for _ in _polls(wait):
            if self._store.check(keys):
                return True
            self._watch()
        return False


def _polls(seconds: float) -> Iterator[None]:
    start = time.monotonic()
    while (waited := time.monotonic() - start) < seconds:
        yield
        time.sleep(min(0.05, 0.0005 + waited / 10))

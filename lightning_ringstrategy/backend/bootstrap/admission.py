"""Rank 0 takes the claims to a meeting's seats, and decides when it has them all."""

import time

from lightning_ringstrategy.backend.bootstrap import roster
from lightning_ringstrategy.backend.bootstrap.agreement import Card
from lightning_ringstrategy.backend.bootstrap.signed_store import SignedStore

# How long it waits for more claims, or for signs of life, once claims conflict.
_GRACE_SECONDS = 5.0
# How long it waits for a process that has reached the store, and may be one too many.
_STRAGGLER_SECONDS = 0.5


class Admission:
    """A claim lies under `prefix` and its mark, with a heartbeat that counts up."""

    def __init__(self, store: SignedStore, prefix: str, card: Card) -> None:
        self._store, self._prefix, self._own = store, prefix, card
        self._claims = {card["mark"]: card}
        self._latest = time.monotonic()
        self._heartbeats: dict[str, int | None] | None = (
            None  # at the latest claim, if they conflict
        )

    def admit(self) -> list[Card] | None:
        """The roster, once there is nobody left to wait for."""
        has_stragglers = self._read_claims()
        claims, full = list(self._claims.values()), not self.empty_seats()
        quiet = time.monotonic() - self._latest
        if has_stragglers and quiet < _STRAGGLER_SECONDS:
            return None
        if self._heartbeats is None:
            return self.close() if full else None
        if quiet > _GRACE_SECONDS:
            cards = self.close()
            return cards if full or roster.conflict(cards) else None
        enough = len(claims) >= max(card["seat"]["size"] for card in claims)
        if enough and (full or quiet > _GRACE_SECONDS / 5):
            return cards if len(cards := self.close()) == len(claims) else None
        return None

    def close(self, **verdict: object) -> list[Card]:
        """The claims by seat, less any that a rank left behind before it was started again."""
        cards = []
        for side in roster.by_seat(self._claims.values()).values():
            alive = [card for card in side if len(side) == 1 or self._is_alive(card)] or side[-1:]
            cards += sorted(alive, key=lambda card: card["mark"])  # as a rival rank 0 lists them
        return [cards[0] | verdict, *cards[1:]]

    def empty_seats(self) -> list[int]:
        taken = roster.by_seat(self._claims.values())
        return [index for index in range(self._own["seat"]["size"]) if index not in taken]

    def _read_claims(self) -> bool:
        """Returns whether any that has arrived has yet to make one."""
        known = len(self._claims)
        arrivals = [mark for mark in self._store.entries("arrivals") if mark not in self._claims]
        for mark in arrivals:
            if claim := self._store.get(f"{self._prefix}/{mark}"):
                self._claims[mark] = claim[0]
        if len(self._claims) > known:
            self._latest = time.monotonic()
            if roster.conflict(list(self._claims.values())):
                self._heartbeats = {mark: self._heartbeat(mark) for mark in self._claims}
        return len(arrivals) > len(self._claims) - known

    def _is_alive(self, card: Card) -> bool:
        before = (self._heartbeats or {}).get(card["mark"])
        return card is self._own or self._heartbeat(card["mark"]) not in (before, None)

    def _heartbeat(self, mark: str) -> int | None:
        claim = self._store.get(f"{self._prefix}/{mark}")
        return claim[1] if claim else None

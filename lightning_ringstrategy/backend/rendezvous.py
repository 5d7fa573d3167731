"""Ranks meet through the c10d store, and each leaves with every rank's card.

Keys outlive a process group, so any of them may be left from an earlier one. Rank 0 therefore names
each meeting afresh, and a rank believes only a roster that holds the random mark on its own card.
For the same reason a process counts as present only while it is seen to advance a counter.

Every release keeps the keys "meeting", "card", "roster" and "left", so that two different releases
get far enough to say that they differ.
"""

import json
import secrets
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta

from torch.distributed import DistError, Store, is_initialized

from lightning_ringstrategy.backend import roster
from lightning_ringstrategy.backend.agreement import Card as Card
from lightning_ringstrategy.backend.agreement import labels, numbered
from lightning_ringstrategy.backend.errand import Errand, WaitingWarning, warning_delay
from lightning_ringstrategy.backend.store import served_by_rank_0
from lightning_ringstrategy.errors import PeerLostError, RingError

# How long rank 0 waits for others who are to hear of a fault, or to show that they are alive.
_GRACE_SECONDS = 5.0
# How long it waits for a process that has reached the store, and may be one too many.
_STRAGGLER_SECONDS = 0.5
# How long past `timeout` a store may take to answer.
_STORE_SECONDS = 2.0


def meet(
    store: Store,
    card: Card,
    *,
    rank: int,
    members: Sequence[int],
    timeout: timedelta,
    check: Callable[[list[Card]], None],
    watch: Callable[[], None],
) -> tuple[bytes, list[Card]]:
    """Returns the group's secret token and the cards by rank. `members` are the global ranks.

    `check` raises if the cards do not make a group, and `watch` if there is no point in waiting.
    """
    seconds = timeout.total_seconds()
    card = {**card, "mark": secrets.token_hex(16), "seat": roster.seat(rank, members)}
    visit = _Visit(store, card, members, seconds)
    # The store's calls ignore Ctrl-C, and never return if its host freezes or drops off.
    with Errand(visit.run) as errand:
        if not errand.ends_by(warning_delay(seconds), watch):
            visit.warn()
        if not errand.ends_by(seconds + _STORE_SECONDS, watch):
            raise silent_store(labels([card["seat"]]))
        cards = errand.result()
    try:
        roster.check_roster(cards)
        check(cards)
    except Exception:
        with Errand(lambda abandoned: visit.leave(cards, abandoned)) as errand:
            errand.ends_by(_GRACE_SECONDS)
        raise
    return bytes.fromhex(cards[0]["mark"]), cards


def silent_store(who: str) -> PeerLostError:
    return PeerLostError(
        f"{who} gets no answer from the store during set-up.\n"
        "Rank 0 usually hosts it. Either its host is frozen or cut off, or the path "
        "drops large packets: check the MTU.",
        [0],
    )


class _Visit:
    """One process's part in a meeting."""

    def __init__(self, store: Store, card: Card, members: Sequence[int], seconds: float) -> None:
        self._store, self._card, self._members, self._seconds = store, card, members, seconds
        self._index: int = card["seat"]["index"]
        self._start = time.monotonic()
        # The seats that have shown no sign of life, with their counters when first read.
        self._silent: dict[int, int] | None = None
        self._next_roll_call = self._roll_call_seconds = min(0.5, seconds / 8)
        self._meeting_seen = False
        self._advice = ""

    def run(self, abandoned: threading.Event) -> list[Card]:
        try:
            cards = self._host(abandoned) if self._index == 0 else None
            return cards or self._attend(abandoned)
        except DistError as error:
            raise self._store_lost(error) from error

    def warn(self) -> None:
        # Before the first roll call is answered, it is the store's host that is awaited.
        if absent := [0] if self._silent is None else self._absent():
            message = (
                f"{labels([self._card['seat']])} is waiting at set-up for {numbered(absent)}, "
                f"for up to {self._seconds:g} s. {self._advice}"
            )
            warnings.warn(message.rstrip(), WaitingWarning, stacklevel=3)

    def leave(self, cards: list[Card], abandoned: threading.Event) -> None:
        """The store may die with rank 0, which therefore stays until the others know why."""
        keys = [f"{card['mark']}/left" for card in cards]
        with suppress(DistError):
            self._store.add(f"{self._card['mark']}/left", 1)
            while self._index == 0 and not self._store.check(keys) and not abandoned.wait(0.01):
                pass

    def _host(self, abandoned: threading.Event) -> list[Card] | None:
        """None if another process opens a meeting too: this one then claims rank 0 there."""
        meeting = secrets.token_hex(8)
        door = _Door(self._store, meeting, self._card)
        self._store.set("meeting", meeting)
        self._meeting_seen = True
        for _ in self._polls(abandoned):
            cards = door.admit()
            if self._store.get("meeting").decode() != meeting:
                return None
            if cards:
                break
        else:
            cards = door.close()
            if absent := [self._members[index] for index in door.empty_seats()]:
                cards[0] = {**cards[0], "absent": {"ranks": absent, "seconds": self._seconds}}
        door.publish(cards)
        return cards

    def _attend(self, abandoned: threading.Event) -> list[Card]:
        store, mark = self._store, self._card["mark"]
        store.add("arrivals", 1)
        meeting = closed = None
        for _ in self._polls(abandoned):
            if meeting != closed and store.check([f"{meeting}/roster"]):
                cards: list[Card] = json.loads(store.get(f"{meeting}/roster"))
                if any(other["mark"] == mark for other in cards):
                    return cards
                closed, self._advice = meeting, roster.left_out(self._card["seat"], cards)
            if store.check(["meeting"]) and (latest := store.get("meeting").decode()) != meeting:
                meeting, self._meeting_seen, self._advice = latest, True, ""
                text = json.dumps(self._card)
                store.set(f"{meeting}/claim/{store.add(f'{meeting}/claims', 1)}", text)
                store.set(f"{meeting}/card/{self._index}", text)
        store.add(f"{mark}/left", 1)
        raise roster.lateness(self._seconds, self._absent() or self._members[:1], self._advice)

    def _polls(self, abandoned: threading.Event) -> Iterator[None]:
        while True:
            self._store.add(f"{self._card['mark']}/alive", 1)
            self._store.add(f"alive/{self._index}", 1)
            yield
            waited = time.monotonic() - self._start
            if waited >= min(self._next_roll_call, self._seconds):
                self._call_the_roll()
                self._next_roll_call = waited + self._roll_call_seconds
            if waited >= self._seconds:
                return
            if abandoned.wait(min(0.1, 0.0005 + waited / 10)):
                raise InterruptedError

    def _call_the_roll(self) -> None:
        """Needs no rank 0, which under a plain `init_process_group` is held up inside torch."""
        seats = set(range(len(self._members))) - {self._index}
        before = self._silent
        now = {i: self._store.add(f"alive/{i}", 0) for i in (seats if before is None else before)}
        self._silent = {i: count for i, count in now.items() if (before or now)[i] == count}

    def _held_in_torch(self) -> bool:
        """torch's own store keeps rank 0 from the first meeting until all the others connect."""
        return not (self._meeting_seen or is_initialized()) and served_by_rank_0(self._store)

    def _absent(self) -> list[int]:
        silent = sorted(self._silent or ())
        if len(silent) > 1 and self._held_in_torch():
            silent = [index for index in silent if index != 0]
        return [self._members[index] for index in silent]

    def _store_lost(self, error: DistError) -> RingError:
        waited, absent = time.monotonic() - self._start, self._absent()
        if self._held_in_torch() and waited > 3 * self._roll_call_seconds and any(absent):
            return roster.lateness(round(waited, 1), absent, "Then rank 0 closed its store.")
        return PeerLostError(
            f"{labels([self._card['seat']])} lost the store during set-up: "
            f"{str(error).splitlines()[0]}\n"
            f"{self._advice or 'Rank 0 usually hosts it; look at the output of that rank.'}",
            [0],
        )


class _Door:
    """Rank 0 takes the claims to a meeting's seats, and decides when it has them all."""

    def __init__(self, store: Store, meeting: str, card: Card) -> None:
        self._store, self._meeting = store, meeting
        self._seats = [f"{meeting}/card/{index}" for index in range(card["seat"]["size"])]
        self._claims = [card]
        self._latest = time.monotonic()
        self._pulses: dict[str, int] | None = None  # at the latest claim, if claims conflict
        self._earlier_arrivals = int(store.get("admitted")) if store.check(["admitted"]) else 0
        store.set(self._seats[0], json.dumps(card))

    def admit(self) -> list[Card] | None:
        """The roster, once there is nobody left to wait for."""
        full = self._store.check(self._seats)  # first, as a claim is written before its seat
        self._read_claims()
        quiet = time.monotonic() - self._latest
        arrivals = self._store.add("arrivals", 0) - self._earlier_arrivals
        if arrivals >= len(self._claims) and quiet < _STRAGGLER_SECONDS:
            return None
        if self._pulses is None:
            return self._roster(self._claims) if full else None
        if quiet > _GRACE_SECONDS:
            alive = self._alive()
            return self._roster(alive) if full or roster.conflict(alive) else None
        enough = len(self._claims) >= max(card["seat"]["size"] for card in self._claims)
        settled = enough and (full or quiet > _GRACE_SECONDS / 5)
        return self.close() if settled and len(self._alive()) == len(self._claims) else None

    def close(self) -> list[Card]:
        return self._roster(self._alive())

    def empty_seats(self) -> list[int]:
        return [index for index, key in enumerate(self._seats) if not self._store.check([key])]

    def publish(self, cards: list[Card]) -> None:
        self._store.set("admitted", str(self._store.add("arrivals", 0)))
        self._store.set(f"{self._meeting}/roster", json.dumps(cards))

    def _read_claims(self) -> None:
        known = len(self._claims)
        count = self._store.add(f"{self._meeting}/claims", 0)
        for number in range(known, count + 1):
            # One that is not written yet may never be, if its process was killed.
            key = f"{self._meeting}/claim/{number}"
            if not self._store.check([key]):
                break
            self._claims.append(json.loads(self._store.get(key)))
        if len(self._claims) > known:
            self._latest = time.monotonic()
            if roster.conflict(self._claims):
                self._pulses = {card["mark"]: self._pulse(card) for card in self._claims[1:]}

    def _alive(self) -> list[Card]:
        """The claims, less any that a rank left behind before it was started again."""
        pulses = self._pulses or {}
        return [
            card
            for side in roster.by_seat(self._claims).values()
            for card in [c for c in side if pulses.get(c["mark"]) != self._pulse(c)] or side[-1:]
        ]

    def _pulse(self, card: Card) -> int:
        return self._store.add(f"{card['mark']}/alive", 0)

    def _roster(self, claims: list[Card]) -> list[Card]:
        seats = roster.by_seat(claims)
        for index, key in enumerate(self._seats):
            if index not in seats and self._store.check([key]):  # a rank of an older release
                seats[index] = [json.loads(self._store.get(key))]
        return [card for index in sorted(seats) for card in seats[index]]

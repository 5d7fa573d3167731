"""Ranks meet through the c10d store, and each leaves with every rank's card.

Keys outlive a process group, so any of them may be left from an earlier one. Rank 0 therefore names
each meeting afresh, and a rank believes only a roster that holds the random mark on its own card.
"""

import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch.distributed import DistError, Store

from lightning_ringstrategy.errors import PeerLostError, RingTimeoutError

Card = dict[str, Any]

_GRACE = timedelta(seconds=10)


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
    card = {**card, "mark": secrets.token_hex(16)}
    try:
        cards = (_attend if rank else _host)(store, card, rank, members, timeout, watch)
    except DistError as error:
        raise PeerLostError(
            f"rank {members[rank]} lost the store during set-up: {error}\n"
            "Rank 0 usually hosts it; look at that rank's output.",
            [0],
        ) from error
    try:
        check(cards)
    except Exception:
        _leave_together(store, cards, rank)
        raise
    return bytes.fromhex(cards[0]["mark"]), cards


def _leave_together(store: Store, cards: list[Card], rank: int) -> None:
    """The store may die with rank 0, which therefore stays until the others know why it fails."""
    keys = [f"{card['mark']}/left" for card in cards]
    with suppress(DistError):
        store.set(keys[rank], "")
        for _ in _attempts(_GRACE):
            if rank != 0 or store.check(keys):
                return


def _host(
    store: Store,
    card: Card,
    rank: int,
    members: Sequence[int],
    timeout: timedelta,
    watch: Callable[[], None],
) -> list[Card]:
    meeting = secrets.token_hex(8)
    keys = [f"{meeting}/card/{index}" for index in range(len(members))]
    store.set(keys[rank], json.dumps(card))
    store.set("meeting", meeting)
    for _ in _attempts(timeout):
        if store.check(keys):
            cards = [json.loads(text) for text in store.multi_get(keys)]
            store.set(f"{meeting}/roster", json.dumps(cards))
            return cards
        watch()
    raise _absent(store, meeting, rank, members, timeout)


def _attend(
    store: Store,
    card: Card,
    rank: int,
    members: Sequence[int],
    timeout: timedelta,
    watch: Callable[[], None],
) -> list[Card]:
    meeting = stale = None
    for _ in _attempts(timeout):
        if meeting != stale and store.check([f"{meeting}/roster"]):
            cards: list[Card] = json.loads(store.get(f"{meeting}/roster"))
            if any(other["mark"] == card["mark"] for other in cards):
                return cards
            stale = meeting
        if store.check(["meeting"]) and (latest := store.get("meeting").decode()) != meeting:
            meeting = latest
            store.set(f"{meeting}/card/{rank}", json.dumps(card))
        watch()
    raise _absent(store, None if meeting == stale else meeting, rank, members, timeout)


def _attempts(timeout: timedelta) -> Iterator[None]:
    """Polls, where the store's own wait would hold up Ctrl-C."""
    start = time.monotonic()
    while (waited := time.monotonic() - start) < timeout.total_seconds():
        yield
        time.sleep(min(0.1, 0.0005 + waited / 10))


def _absent(
    store: Store, meeting: str | None, rank: int, members: Sequence[int], timeout: timedelta
) -> RingTimeoutError:
    missing = [
        member
        for index, member in enumerate(members)
        if meeting is not None and not store.check([f"{meeting}/card/{index}"])
    ] or [members[0]]
    return RingTimeoutError(
        f"rank {members[rank]} waited {timeout.total_seconds():g} s at set-up for "
        f"{', '.join(f'rank {member}' for member in missing)}.\n"
        "Check that every rank has started and makes the same groups, or raise `timeout`.",
        missing,
    )

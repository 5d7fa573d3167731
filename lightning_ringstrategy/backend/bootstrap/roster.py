"""Whether the processes that came to a meeting make a group: one for each seat, and no more."""

import os
import socket
from collections.abc import Iterable, Sequence

from lightning_ringstrategy.backend.bootstrap.agreement import Card, expect_same, numbered
from lightning_ringstrategy.errors import MismatchError, RingTimeoutError

_FIND_THE_ABSENT = (
    "Check that every rank has started, can reach MASTER_ADDR, has the same world size and makes "
    "the same groups, or raise `timeout`."
)


def seat(rank: int, members: Sequence[int]) -> Card:
    """What a process claims. `rank` is its index in `members`."""
    whole = list(members) == list(range(len(members)))
    return {
        "index": rank,
        "size": len(members),
        "members": None if whole else list(members),
        "rank": members[rank],
        "host": socket.gethostname(),
        "process": os.getpid(),
    }


def by_seat(cards: Iterable[Card]) -> dict[int, list[Card]]:
    claimants: dict[int, list[Card]] = {}
    for card in cards:
        claimants.setdefault(card["seat"]["index"], []).append(card)
    return dict(sorted(claimants.items()))


def conflict(cards: Sequence[Card]) -> MismatchError | None:
    seats = [card["seat"] for card in cards]
    try:
        if any(each["members"] for each in seats):
            members = [str(each["members"] or list(range(each["size"]))) for each in seats]
            cure = "Every rank must call new_group alike, also for groups that it is not in."
            expect_same("the group's members", seats, members, cure)
        cure = "Give every rank the same WORLD_SIZE, or the same `devices` and `num_nodes`."
        expect_same("world size", seats, [str(each["size"]) for each in seats], cure)
    except MismatchError as error:
        return error
    contested = [[c["seat"] for c in side] for side in by_seat(cards).values() if len(side) > 1]
    if not contested:
        return None
    lines = [
        f"{len(side)} processes claim rank {side[0]['rank']}: {', '.join(map(_process, side))}"
        for side in contested
    ]
    lines.append(
        "Give each process its own RANK, or each host its own NODE_RANK, and each job its own "
        "MASTER_PORT."
    )
    return MismatchError("\n".join(lines), [side[0]["rank"] for side in contested])


def check_roster(cards: Sequence[Card]) -> None:
    """It reads only the roster, so every rank raises the same."""
    if error := conflict(cards):
        raise error
    if absent := cards[0].get("absent"):
        raise lateness(absent["seconds"], absent["ranks"], absent["advice"])
    if unshared := cards[0].get("no_secret"):
        ranks, text = unshared
        raise MismatchError(text, ranks)


def lateness(seconds: float, ranks: Sequence[int], advice: str = "") -> RingTimeoutError:
    lines = [f"waited {seconds:g} s at set-up for {numbered(ranks)}.", advice, _FIND_THE_ABSENT]
    return RingTimeoutError("\n".join(filter(None, lines)), ranks)


def left_out(own: Card, cards: Sequence[Card]) -> str:
    """What a roster without this process may mean. Only the user knows if its job still runs."""
    seats = [card["seat"] for card in cards]
    failed = cards[0].get("absent") or cards[0].get("no_secret") or conflict(cards)
    if failed or _process(own) in map(_process, seats):
        return ""
    holders = [_process(each) for each in seats if each["index"] == own["index"]]
    holder = f"{holders[0]} as rank {own['rank']}" if holders else f"no rank {own['rank']}"
    return (
        f"A job of {len(cards)} ranks has already met at this store, with {holder}. If it is still "
        "running, this process is one too many, or of another job that needs its own MASTER_PORT."
    )


def _process(claim: Card) -> str:
    return f"process {claim['process']} on {claim['host']}"

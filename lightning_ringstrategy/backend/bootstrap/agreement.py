"""What the ranks' cards must agree on, and who is at fault when they do not."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from lightning_ringstrategy.errors import MismatchError

Card = dict[str, Any]

_SAME_OPTION = "Give every rank the same `{0}`, and check LIGHTNING_RING_{1} on each host."
_SAME_RELEASE = "Install the same version of lightning-ringstrategy on every host."

# In the order of the check: a key, what users call it, and the cure.
_MUST_AGREE = (
    ("protocol", "protocol version", _SAME_RELEASE),
    ("size", "world size", "Give every rank the same WORLD_SIZE, or `devices` and `num_nodes`."),
    ("transport", "transport", _SAME_OPTION.format("transport", "TRANSPORT")),
    ("topology", "topology", _SAME_OPTION.format("topology", "TOPOLOGY")),
)

_ABSENT = "nothing (another release)"


def check_cards(cards: Sequence[Card]) -> None:
    """Raises the first difference. It reads only the cards, so every rank raises the same."""
    for key, subject, cure in _MUST_AGREE:
        values = [_shown(key, card) for card in cards]
        expect_same(subject, cards, values, _SAME_RELEASE if _ABSENT in values else cure)
    first = cards[0]
    for card in cards:
        if card["transport"] == "shm" and card["machine"] != first["machine"]:
            raise ValueError(
                f"transport='shm' needs all ranks on one host, but {labels([first])} and "
                f"{labels([card])} are not. Use transport='auto'."
            )


def expect_same(subject: str, cards: Sequence[Card], values: Sequence[str], cure: str) -> None:
    """The ranks at fault are those outside the majority, or all of them if there is none."""
    sides = sorted(_grouped(zip(values, cards, strict=True)).items(), key=lambda s: -len(s[1]))
    if len(sides) < 2:
        return
    at_fault = sides[1:] if 2 * len(sides[0][1]) > len(cards) else sides
    rows = [(labels(side), value) for value, side in sides]
    width = max(len(who) for who, _ in rows)
    table = "".join(f"  {who:{width}}  {value}\n" for who, value in rows)
    raise MismatchError(
        f"ranks disagree on {subject}\n{table}{cure}",
        {card["rank"] for _, side in at_fault for card in side},
    )


def labels(cards: Sequence[Card]) -> str:
    """As in "ranks 0, 1 (node-a), rank 2 (node-b)"."""
    hosts = _grouped((card.get("host", "unknown host"), card) for card in cards)
    return ", ".join(
        f"{numbered(card['rank'] for card in side)} ({host})" for host, side in hosts.items()
    )


def numbered(ranks: Iterable[int]) -> str:
    """As in "rank 2" and "ranks 0, 1, 4-9"."""
    ordered = sorted(ranks)
    stretches = groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in stretch] for _, stretch in stretches]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 3 else ", ".join(map(str, run)) for run in runs]
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(parts)}"


def _shown(key: str, card: Card) -> str:
    return repr(card[key]) if key in card else _ABSENT


def _grouped(pairs: Iterable[tuple[str, Card]]) -> dict[str, list[Card]]:
    groups: dict[str, list[Card]] = {}
    for key, card in pairs:
        groups.setdefault(key, []).append(card)
    return groups

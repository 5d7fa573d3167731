"""What a group makes of the round trips that set-up measured. Pure, and the same on every rank.

None of it changes any arithmetic. `machines` has each rank's machine, in the ring's order.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lightning_ringstrategy import _core


class Hop(NamedTuple):
    round_trip: float  # seconds
    rate: float  # bytes a second, as the sender's interfaces state it


# From one machine to another, for the pairs between which a probe got through.
Hops = Mapping[tuple[str, str], Hop]

MOST_SHORTCUT_BYTES = 512 * 1024
_MOST_GATHERED = 8 * 2**20  # every rank holds all ranks' data
_ALWAYS_GATHERED = 32 * 1024  # by a rank, from the others: the ring would send as much
# Bytes a second. Timing a far link would take seconds, so the shortcuts must pay on a slow one.
_SLOW_LINK = 100e6 / 8

_NEAR = 0.002  # seconds of round trip. Below it, the measurement is mostly of a busy host
_MOST_WINDOW = 32 * 2**20
_STREAM_WINDOW = 4 * 2**20  # Linux's default limit on a connection's send buffer


def shortcut_pairs(machines: Sequence[str]) -> set[tuple[str, str]]:
    """Who sends to whom in a small call."""
    distances = [each for step in _core.shortcut_rounds(len(machines)) for each in step]
    return {pair for distance in distances for pair in _crossings(machines, distance)}


def shortcut_bytes(machines: Sequence[str], known: Hops) -> int:
    """The most that a rank may bring to a call that takes the shortcuts; 0 if there are none.

    That is where their extra bytes take as long as the hops that they save an all-reduce.
    """
    pairs = shortcut_pairs(machines)
    if not pairs or not pairs <= known.keys():
        return 0
    ranks, hops = len(machines), [known[pair].round_trip / 2 for pair in _crossings(machines, 1)]
    hosts, mates = len(hops), max(Counter(machines).values())
    on_ring = 2 * (hosts - 1) / hosts  # laps, and so also copies of the message that a host sends
    direct = len(_core.shortcut_rounds(ranks)) * max(known[pair].round_trip for pair in pairs) / 2
    saved = on_ring * sum(hops) - direct
    extra = max(mates * (ranks - mates) - on_ring, 0.25)  # two ranks only copy and add more
    worthwhile = max(int(saved * _SLOW_LINK / extra), _ALWAYS_GATHERED // (ranks - 1))
    return min(worthwhile, MOST_SHORTCUT_BYTES, _MOST_GATHERED // ranks)


def window_bytes(machines: Sequence[str], known: Hops) -> int:
    """What a ring's link should hold: twice the bytes in flight. With 0 it keeps its usual size."""
    hops = [known[pair] for pair in _crossings(machines, 1) if pair in known]
    if not hops or (round_trip := max(hop.round_trip for hop in hops)) < _NEAR:
        return 0
    return min(int(2 * round_trip * min(hop.rate for hop in hops)), _MOST_WINDOW)


def streams(window: int) -> int:
    """The connections that it takes to hold a window."""
    return max(1, math.ceil(window / _STREAM_WINDOW))


def _crossings(machines: Sequence[str], distance: int) -> list[tuple[str, str]]:
    pairs = ((machines[place - distance], far) for place, far in enumerate(machines))
    return [(near, far) for near, far in pairs if near != far]

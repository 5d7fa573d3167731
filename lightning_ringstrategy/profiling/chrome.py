"""Events as Chrome's trace JSON, which Perfetto opens. A rank is a process there."""

import json
from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Sequence

from lightning_ringstrategy._core import Operation
from lightning_ringstrategy.profiling.clocks import Clock
from lightning_ringstrategy.profiling.recording import (
    BUCKET,
    BUCKET_WAIT,
    CALL,
    EVENT,
    PHASE,
    Phase,
)

_OPERATIONS = {int(op): name.lower() for name, op in Operation.__members__.items()}
_DEFAULT_GROUP = 1
_TRAINING, _BUCKETS = "training", "buckets"
_TRACKS_A_RANK = 1000


def lines(events: Sequence[bytes], clocks: Sequence[Clock], hosts: Sequence[str]) -> Iterator[str]:
    """Each argument is by rank. Time counts from the earliest event."""
    firsts = (min((event[4] for event in EVENT.iter_unpack(own)), default=None) for own in events)
    origin = min((c.on_rank_0(t) for c, t in zip(clocks, firsts, strict=True) if t), default=0)
    about = {"clock_error_us": [clock.error / 1e3 for clock in clocks]}
    yield f'{{"displayTimeUnit":"ms","otherData":{json.dumps(about)},"traceEvents":[\n'
    labels = []
    for rank, (own, clock, host) in enumerate(zip(events, clocks, hosts, strict=True)):
        # Perfetto takes process 0 for the kernel's idle task, and a thread's id as global.
        process = rank + 1
        tracks = {_TRAINING: process * _TRACKS_A_RANK, _BUCKETS: process * _TRACKS_A_RANK + 1}
        for track, name, category, begin, end, details in _slices(own):
            thread = tracks.setdefault(track, process * _TRACKS_A_RANK + len(tracks))
            begin, end = clock.on_rank_0(begin), clock.on_rank_0(end)
            yield (
                f'{{"ph":"X","pid":{process},"tid":{thread},"name":"{name}","cat":"{category}",'
                f'"ts":{(begin - origin) / 1e3:.3f},"dur":{(end - begin) / 1e3:.3f},'
                f'"args":{{{details}}}}},\n'
            )
        labels.append(_label("process_name", process, 0, name=f"rank {rank} ({host})"))
        labels.append(_label("process_sort_index", process, 0, sort_index=rank))
        labels += [_label("thread_name", process, id, name=track) for track, id in tracks.items()]
    yield ",\n".join(labels) + "\n]}\n"


def _label(kind: str, process: int, thread: int, **value: object) -> str:
    return json.dumps({"ph": "M", "name": kind, "pid": process, "tid": thread, "args": value})


def _number_buckets(events: bytes) -> dict[tuple[int, int], int]:
    """By group and call. The count starts again after each backward pass and each batch."""
    ends, buckets = [], []
    for kind, what, group, number, begin, end, *_ in EVENT.iter_unpack(events):
        if kind == PHASE and what in (Phase.BACKWARD, Phase.BATCH):
            ends.append(end)
        elif kind == BUCKET:
            buckets.append((group, number, begin))
    ends.sort()
    places, counts = {}, Counter[tuple[int, int]]()
    for group, number, begin in sorted(buckets):
        turn = group, bisect(ends, begin)
        places[group, number] = counts[turn]
        counts[turn] += 1
    return places


def _slices(events: bytes) -> Iterator[tuple[str, str, str, int, int, str]]:
    """(track, name, category, begin, end, details). Slices on one track nest or follow on."""
    places = _number_buckets(events)
    groups = {_DEFAULT_GROUP: "default group"}
    for kind, what, group, number, begin, end, size, sent in EVENT.iter_unpack(events):
        operation = _OPERATIONS.get(what, "call")
        sizes = f'"payload_bytes":{size},"wire_bytes":{sent}' if sent else f'"payload_bytes":{size}'
        if kind == PHASE:
            details = f'"step":{number}' if what == Phase.BATCH else ""
            yield _TRAINING, Phase(what).name.lower(), "phase", begin, end, details
        elif kind == BUCKET:
            yield _BUCKETS, f"bucket {places[group, number]}", "bucket", begin, end, sizes
        elif kind == BUCKET_WAIT:
            name = f"wait for bucket {places.get((group, number), '')}".rstrip()
            yield _TRAINING, name, "wait", begin, end, ""
        elif kind != CALL:
            yield _TRAINING, f"wait for {operation}", "wait", begin, end, sizes if size else ""
        elif operation not in ("send", "receive"):  # these overlap at will; their waits show
            track = groups.setdefault(group, f"subgroup {len(groups)}")
            yield track, operation, "call", begin, end, sizes

"""Draws one order for an epoch on all ranks, and makes a plan of it."""

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

from lightning_ringstrategy.data import sampler_state
from lightning_ringstrategy.data.plan import Order, Plan, Rules, Track
from lightning_ringstrategy.data.sampler_state import SamplerState
from lightning_ringstrategy.data.sources import Source, length
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.messages import pack, unpack, user_object
from lightning_ringstrategy.parallel.mismatch import expect_same

_OWN_DATA = "If each rank has data of its own, pass use_distributed_sampler=False."
_SAME_LENGTH = f"The ranks split one data set, so each needs the whole of it. {_OWN_DATA}"
_SAME_BATCH = (
    "The ranks split one global batch of batch_size times their number. To give a faster rank "
    f"more of it, use the strategy's batch_shares. {_OWN_DATA}"
)
_SAME_SPLIT = (
    "A random split without a seed differs by rank, so one rank would train on what another holds "
    "out. Seed the split: random_split(..., generator=torch.Generator().manual_seed(0)), or call "
    f"seed_everything with the same seed on every rank before it. {_OWN_DATA}"
)


class Limits(NamedTuple):
    """In steps."""

    most: float = math.inf  # the epoch has no more
    enough: float = math.inf  # the run ends by then
    least: int = 0  # other loaders go on for so long


class SavedOrder(TypedDict):
    """An order that no seed gives again. It goes into checkpoints."""

    passes: bytes | None  # None if its keys are objects of the user's
    cut: bool  # the sampler may have more
    before: SamplerState  # the sampler's, around the draw
    after: SamplerState


def make_plan(
    sources: Sequence[Source],
    rules: Rules,
    limits: Limits,
    given: Sequence[Sequence[Order]] = (),
    starts: Sequence[int] = (),
) -> Plan:
    """On this rank alone. It draws the passes that are not `given`."""

    def add(source: Source, track: Track) -> None:
        most = limits.most if limits.most < source.steps else math.inf
        need, enough = (track.start + track.batching.size * x for x in (most, limits.enough))
        track.add(source.draw(len(track.passes), need, enough))

    tracks = []
    for number, source in enumerate(sources):
        tracks.append(track := Track(source.batching, starts[number] if starts else 0))
        for order in given[number] if given else ():
            track.add(order)
        if not track.passes:
            add(source, track)
    combine = min if rules.mode == "min_size" else max
    steps = int(min(limits.most, max(limits.least, combine(x.first_steps for x in tracks))))
    if rules.mode == "max_size_cycle":
        for source, track in zip(sources, tracks, strict=True):
            while track.steps < steps:
                add(source, track)
                if not track.batching.steps(len(track.passes[-1])):
                    steps = track.steps  # a loader with no batch ends the epoch
    return Plan(tracks, steps, rules)


def draw(
    sources: Sequence[Source],
    rules: Rules,
    limits: Limits,
    exchange: Exchange,
    given: Sequence[Sequence[Order]] = (),
    starts: Sequence[int] = (),
) -> list[SavedOrder | None]:
    """Gives the sources their plan. Rank 0's order counts.

    Every rank draws, so that generators that were alike stay alike, and then nothing need be sent.
    """
    states = [sampler_state.capture(x.sampler) if x.is_drawn else {} for x in sources]
    plan = make_plan(sources, rules, limits, given, starts)
    saved: list[SavedOrder | None] = []
    messages = []
    for number, (source, track) in enumerate(zip(sources, plan.tracks, strict=True)):
        kept: Any = track.passes if source.is_drawn else given[number] if given else []
        messages.append(pack(sendable := user_object(kept)))
        after = sampler_state.carried(source.sampler, states[number]) if source.is_drawn else {}
        order: SavedOrder = {
            "passes": messages[-1] if sendable is kept else None,
            "cut": _is_cut(source, track, limits),
            "before": {name: value for name, value in states[number].items() if name in after},
            "after": after,
        }
        saved.append(order if kept else None)
    if not compare(sources, exchange, list(map(zlib.crc32, messages))):
        messages, saved = exchange.broadcast((messages, saved))
        passes = [unpack(message, unpickle=True) for message in messages]
        plan = make_plan(sources, rules, limits, passes, starts)
    for number, source in enumerate(sources):
        source.plan, source.number = plan, number
    return saved


def compare(sources: Sequence[Source], exchange: Exchange, digest: object = None) -> bool:
    """Raises unless all ranks have the same data sets. Returns whether they have one `digest`."""
    everyones = exchange.gather((list(map(_note, sources)), digest), "draws the order of its data")
    for number, source in enumerate(sources):
        notes = (theirs[number] for theirs, _ in everyones)
        sizes, splits, stated, seeds, batch_sizes, shares, workers = zip(*notes, strict=True)
        expect_same(batch_sizes, "a loader's batch_size", _SAME_BATCH)
        expect_same(shares, "batch_shares", "Every rank needs the same value.")
        expect_same(list(map(str, sizes)), "the length of a data set", _SAME_LENGTH)
        splits_in_words = [f"checksum {split:08x}" for split in splits]
        expect_same(splits_in_words, "the indices of a Subset", _SAME_SPLIT)
        if not source.is_drawn:
            expect_same(list(map(str, stated)), "the length of a sampler", _SAME_LENGTH)
        source.stated, source.seed, source.has_workers = stated[0], seeds[0], any(workers)
    return all(theirs == digest for _, theirs in everyones)


def _note(source: Source) -> tuple[Any, ...]:
    data = length(source.loader.dataset), source.split_digest(), length(source.sampler), source.seed
    return (
        *data,
        str(source.batching.batch_size),
        str(source.batch_shares),
        source.loader.num_workers,
    )


def _is_cut(source: Source, track: Track, limits: Limits) -> bool:
    reached = track.first_steps >= min(limits.most, limits.enough)
    return source.is_drawn and reached and len(track.passes[0]) < (source.stated or math.inf)

"""Reads the place in an epoch from a checkpoint of a release that used Lightning's sampler.

That one padded, shuffled whatever the loader said, and was put into a user's batch sampler.
"""

from collections import Counter
from collections.abc import Iterator
from copy import copy
from itertools import chain, islice
from typing import Any

from lightning_ringstrategy.checkpoint.format import (
    Entry,
    EpochOpening,
    LoaderShape,
    LoopPosition,
    RankState,
    drawn_from,
)
from lightning_ringstrategy.data.plan import Order
from lightning_ringstrategy.data.randomness import Generators
from lightning_ringstrategy.data.samplers import source_of
from lightning_ringstrategy.data.sources import Source, length, permutation
from lightning_ringstrategy.strategy.loops.resume.loader_parts import shape_of
from lightning_ringstrategy.strategy.loops.resume.loaders import Loaders


def upgrade(part: RankState, loaders: list[Any]) -> RankState:
    """With its loaders' shapes in today's terms."""
    shapes = list(part["opening"]["shapes"])
    for index, (shape, loader) in enumerate(zip(shapes, loaders, strict=False)):
        if _was_padded(shape, source_of(loader)):
            size = shape["batch_size"] if shape["in_turn"] else None
            now = shape_of(loader, with_shares=False)
            shapes[index] = now | {"ranks": shape["ranks"], "batch_size": size or now["batch_size"]}
    return part | {"opening": part["opening"] | {"shapes": shapes}}


def rests_of_epoch(loaders: Loaders, position: LoopPosition, entry: Entry) -> dict[int, Order]:
    """What no rank has seen yet, of each loader whose order was not today's."""
    known = [each["opening"] if each else None for each in entry["ranks"]]
    first = next(each for each in known if each)
    openings = [each or first for each in known]
    is_midway = position.batch and not (position.last or position.epoch_ended)
    if not is_midway or len(first["shapes"]) != len(loaders.all):
        return {}
    rests: dict[int, Order] = {}
    for index, loader in enumerate(loaders.all):
        source = source_of(loader)
        if source is None or not _was_padded(first["shapes"][index], source):
            continue
        has_one_seed = len({opening["seeds"][index] for opening in openings}) == 1
        if source.kind == "shuffled" and has_one_seed and len(loaders.all) == 1:
            continue
        old = _OldLoader(source, index, loaders.generators, position)
        seen = chain.from_iterable(old.seen(each, rank) for rank, each in enumerate(openings))
        rests[index] = list(_without(old.order(first), Counter(map(_name, seen)), source))
    return rests


class _OldLoader:
    def __init__(
        self, source: Source, index: int, generators: Generators, position: LoopPosition
    ) -> None:
        self._source, self._index, self._generators = source, index, generators
        self._position = position

    def order(self, opening: EpochOpening) -> Order:
        """All that the epoch was meant to have."""
        source = self._source
        if not source.is_drawn and source.stated == opening["shapes"][self._index]["size"]:
            return self._shuffled(opening)
        with self._generators.at(drawn_from(opening, self._index) or opening["read"]):
            order = source.draw(0, float("inf"))
        return order if isinstance(order, list | range) else order.tolist()  # type: ignore[union-attr]

    def seen(self, opening: EpochOpening, rank: int) -> Iterator[Any]:
        shape, order = opening["shapes"][self._index], self._shuffled(opening)
        ranks, steps = shape["ranks"] or 1, self._position.batch - opening["start"]
        start = opening["seen"][self._index] if opening["seen"] else 0
        yield from order[rank:start:ranks]
        own = (order + order[: -(len(order) - start) % ranks])[start + rank :: ranks]
        batches: Any = self._source.loader.batch_sampler
        if batches is None or self._source.batching.batch_size:
            yield from own[: steps * (shape["batch_size"] or 1)]
            return
        batches = copy(batches)
        batches.sampler = own
        with self._generators.at(opening["read"]):
            taken = [list(batch) for batch in islice(batches, steps)]
        yield from chain.from_iterable(taken)

    def _shuffled(self, opening: EpochOpening) -> list[Any]:
        size, seed = opening["shapes"][self._index]["size"], opening["seeds"][self._index]
        places: list[int] = permutation(size or 0, (seed or 0) + self._position.epoch).tolist()
        if (state := drawn_from(opening, self._index)) is None:
            return places
        with self._generators.at(state):
            drawn = list(self._source.loader.sampler)
        return [drawn[place] for place in places if place < len(drawn)]


def _was_padded(shape: LoaderShape, source: Source | None) -> bool:
    if source is None or "order" in shape or shape["ranks"] is None:
        return False
    return shape["size"] in (length(source.loader.dataset), length(source.loader.sampler))


def _without(order: Order, seen: Counter[object], source: Source) -> Iterator[Any]:
    def is_left(key: Any) -> bool:
        seen[name := _name(key)] -= 1
        return seen[name] < 0

    if source.batching.batch_size or source.loader.batch_sampler is None:
        return filter(is_left, order)
    return filter(None, (list(filter(is_left, batch)) for batch in order))


def _name(key: Any) -> object:
    """Equal for equal keys, and hashable."""
    key = key.tolist() if hasattr(key, "tolist") else key
    return tuple(map(_name, key)) if isinstance(key, list | tuple) else key

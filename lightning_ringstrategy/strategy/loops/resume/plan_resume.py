"""Makes a checkpoint's plan again, for the loaders that the ring splits."""

import math
from contextlib import nullcontext
from dataclasses import replace

from lightning_ringstrategy.checkpoint.format import EpochOpening, LoaderShape, LoopPosition, Orders
from lightning_ringstrategy.data import sampler_state
from lightning_ringstrategy.data.drawing import SavedOrder
from lightning_ringstrategy.data.plan import Order, Track
from lightning_ringstrategy.data.samplers import source_of
from lightning_ringstrategy.data.sources import Source
from lightning_ringstrategy.parallel.messages import unpack
from lightning_ringstrategy.strategy.loops.dealer import sources_of
from lightning_ringstrategy.strategy.loops.resume.loaders import Loaders


class PlanResume:
    """`rests` stand in for the orders of a release that padded, by their loaders' numbers."""

    def __init__(self, loaders: Loaders, orders: Orders | None, rests: dict[int, Order]) -> None:
        self._loaders, self._rests = loaders, rests
        self._sources = sources_of(loaders.all)
        fits = orders is not None and len(orders["loaders"]) == len(self._sources)
        self._orders = orders if fits else None

    def forget(self) -> None:
        """The loaders are not those of the checkpoint."""
        self._orders, self._rests = None, {}

    def position(self, index: int, shape: LoaderShape, start: int, steps: int) -> int:
        """How far loader `index` had got in its order, `steps` after `start`."""
        if index in self._rests:
            return 0
        source = source_of(self._loaders.all[index])
        assert source is not None
        size = shape["batch_size"] if source.batching.batch_size else None
        track = Track(replace(source.batching, ranks=shape["ranks"] or 1, batch_size=size), start)
        passes = _passes(self._saved(source))
        if not passes and source.stated is None:
            return start + steps * track.batching.size
        whole = range(source.stated or 0)
        for order in passes or [whole]:
            track.add(order)
        cycles = self._loaders.combined._mode == "max_size_cycle" and len(self._loaders.all) > 1
        while cycles and track.steps < steps and track.batching.steps(len(whole)):
            track.add(whole)
        return track.position(steps)

    def stand_between_epochs(self) -> None:
        self._restore("after", self._sources)
        self._loaders.orders, self._loaders.drawn_for = self._orders, None

    def enter(self, opening: EpochOpening, position: LoopPosition) -> None:
        loaders = self._loaders
        limits = loaders.dealer.training_limits(
            self._loaders.combined, position.batch - opening["start"]
        )
        seen = opening["seen"] or [0] * len(loaders.all)
        given: list[list[Order]] = []
        starts = []
        for index, loader in enumerate(loaders.all):
            if source := source_of(loader):
                saved = self._saved(source)
                passes = [self._rests[index]] if index in self._rests else _passes(saved)
                steps = min(limits.most - opening["start"], limits.enough)
                need = min(seen[index] + steps * source.batching.size, source.stated or math.inf)
                is_short = saved and saved["cut"] and passes and len(passes[0]) < need
                given.append([] if is_short else passes)
                starts.append(seen[index])
        kept = [source for source, passes in zip(self._sources, given, strict=True) if passes]
        self._restore("before", self._sources)
        self._restore("after", kept)
        orders = self._orders
        with loaders.generators.at(orders["random"]) if orders else nullcontext():
            loaders.draw(limits=limits, given=given, starts=starts)
        loaders.drawn_for = None
        for source in kept:  # the next checkpoint needs what the first draw has changed
            if loaders.orders and (saved := self._saved(source)):
                now = loaders.orders["loaders"]
                new = now[source.number] or saved
                now[source.number] = saved | {"passes": new["passes"]}

    def _saved(self, source: Source) -> SavedOrder | None:
        return self._orders["loaders"][self._sources.index(source)] if self._orders else None

    def _restore(self, when: str, sources: list[Source]) -> None:
        for source in sources:
            if saved := self._saved(source):
                state = saved["before"] if when == "before" else saved["after"]
                sampler_state.restore(source.sampler, state)


def _passes(saved: SavedOrder | None) -> list[Order]:
    return unpack(saved["passes"]) if saved and saved["passes"] else []

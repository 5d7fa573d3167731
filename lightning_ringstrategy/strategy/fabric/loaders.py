"""Loaders that give each rank its share of every batch, as the Trainer's do.

The user's loop must run on every rank. So one that has no rows of the last batch gets rank 0's
again, with weight 0.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, TypedDict

import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)
from typing_extensions import NotRequired

from lightning_ringstrategy.data import sampler_state
from lightning_ringstrategy.data.drawing import Limits, SavedOrder, compare, draw, make_plan
from lightning_ringstrategy.data.plan import Plan, Rules, Track
from lightning_ringstrategy.data.samplers import stand_in
from lightning_ringstrategy.data.sources import Source
from lightning_ringstrategy.parallel.messages import unpack
from lightning_ringstrategy.parallel.settings import TrainingSettings
from lightning_ringstrategy.strategy.fabric.feed import Feed, Share


class Replicated(int):
    """A world size. It tells a sampler that Fabric has put in from one of the user's own."""


class LoaderState(TypedDict):
    epoch: int
    position: int  # in samples of all ranks
    order: SavedOrder | None
    seed: NotRequired[int]  # of a shuffled order; the resumed run may have another


def share_out(loader: DataLoader[Any], feed: Feed, settings: TrainingSettings) -> object:
    """Takes Fabric's padding sampler out again. Any other loader is left as it is."""
    padding: Any = loader.sampler
    kind, batches = type(loader), loader.batch_sampler
    if not (
        type(padding) in (DistributedSampler, DistributedSamplerWrapper)
        and isinstance(padding.num_replicas, Replicated)
        and not padding.drop_last
        and (batches is None or type(batches) is BatchSampler)
        and (kind.__iter__, kind.__len__) == (DataLoader.__iter__, DataLoader.__len__)
        and getattr(loader, "in_order", True)
    ):
        return loader
    if isinstance(padding, DistributedSamplerWrapper):
        sampler = padding.dataset._sampler  # type: ignore[attr-defined]
    else:
        sampler = (RandomSampler if padding.shuffle else SequentialSampler)(padding.dataset)
    if batches is not None:
        batches = BatchSampler(sampler, batches.batch_size, batches.drop_last)
    whole = object.__new__(kind)
    vars(whole).update(vars(loader), sampler=sampler, batch_sampler=batches)
    source = Source(whole, feed.exchange.size, padding.seed, settings, keep_all=False)
    compare([source], feed.exchange)
    return SharedLoader(source, feed)


class SharedLoader:
    """It has the attributes of a DataLoader, and a place that `fabric.save` can keep."""

    def __init__(self, source: Source, feed: Feed) -> None:
        self._source, self._feed = source, feed
        self._loader = stand_in(source, feed.exchange.rank)
        vars(self).update((k, v) for k, v in vars(self._loader).items() if not k.startswith("_"))
        self._next = LoaderState(epoch=0, position=0, order=None)  # where the next pass starts
        self._current: LoaderState | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        start = self._next
        # The pass that is resumed has drawn its seeds already.
        with torch.random.fork_rng(devices=[]) if start["position"] else nullcontext():
            plan, order = self._plan(start)
            # Persistent workers draw a seed in their first pass only, which a resume moves.
            with torch.random.fork_rng(devices=[], enabled=self._loader.persistent_workers):
                batches = iter(self._loader)
        self._next = LoaderState(epoch=start["epoch"] + 1, position=0, order=order)
        try:
            with self._feed.reading(
                start["epoch"] if self._source.kind == "shuffled" else None
            ) as note:
                for step, rows in enumerate(self._timed(batches)):
                    note(plan.share(step, rows))
                    position = plan.tracks[0].position(step + 1)
                    self._current = LoaderState(
                        epoch=start["epoch"], position=position, order=order
                    )
                    yield rows
        finally:
            self._current = None

    def state_dict(self) -> LoaderState:
        return {**(self._current or self._next), "seed": self._source.seed}

    def load_state_dict(self, state: LoaderState) -> None:
        self._next, self._current = state, None
        self._source.seed = state.get("seed", self._source.seed)
        if state["order"]:
            sampler_state.restore(self._source.sampler, state["order"]["after"])

    def _timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Loading counts as this rank's work, unless workers do it."""
        balancer = self._feed.balancer
        balancer.start()
        for rows in batches:
            if self._loader.num_workers:
                balancer.start()
            yield rows
            balancer.start()

    def _plan(self, start: LoaderState) -> tuple["_PlanWithRepeats", SavedOrder | None]:
        """Only a sampler of the user's takes an exchange, as rank 0's draw counts."""
        source, exchange, starts = self._source, self._feed.exchange, [start["position"]]
        shares, pairs = self._feed.balancer.shares, self._feed.needs_pairs
        rules = Rules(rank=exchange.rank, ranks=exchange.size, shares=shares, needs_pairs=pairs)
        self._loader.sampler.set_epoch(start["epoch"])  # type: ignore[attr-defined]
        source.seed_workers()
        order = start["order"] if start["position"] else None
        if source.is_drawn and not (order and order["passes"]):
            (order,) = draw([source], rules, Limits(), exchange, starts=starts)
        else:
            given = [unpack(order["passes"])] if order and order["passes"] else []
            source.plan = make_plan([source], rules, Limits(), given, starts)
        assert source.plan is not None
        source.plan = plan = _PlanWithRepeats(source.plan.tracks, source.plan.steps, rules)
        return plan, order


class _PlanWithRepeats(Plan):
    def batches(self, loader: int) -> Iterator[Any]:
        yield from super().batches(loader)
        if self.steps and not self.has_rows(self.steps - 1):
            track = self.tracks[loader]
            last = Track(track.batching, track.position(self.steps - 1))
            last.add(track.passes[0])
            yield from Plan([last], 1, replace(self.rules, rank=0)).batches(0)

    def share(self, step: int, rows: Any) -> Share:
        if (is_full := step < self.full_steps) and self.is_usual:
            return Share(rows=rows)
        weights = tuple(self.weight(step, rank) for rank in range(self.rules.ranks))
        own = weights[self.rules.rank]
        return Share(rows=rows, weights=weights, weight=own, is_regular=is_full, plan=self)

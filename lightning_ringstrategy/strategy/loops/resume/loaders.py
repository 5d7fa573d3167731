"""Notes the position in the training data, and goes back to it.

An epoch's *opening* is the random states from which the loaders were made, opened and first read.
The same states give workers the same seeds, and the same order to a loader that the user shards.
"""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from itertools import chain
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import DataLoader

from lightning_ringstrategy.checkpoint.format import EpochOpening, LoopPosition, Orders, RankState
from lightning_ringstrategy.data.randomness import Generators, RandomState
from lightning_ringstrategy.data.worker_seeds import Seeding
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals
from lightning_ringstrategy.strategy.loops.dealer import Dealer, seed_workers, sources_of
from lightning_ringstrategy.strategy.loops.resume import loader_parts


class Loaders:
    def __init__(self, patches: Patches, trainer: pl.Trainer, dealer: Dealer) -> None:
        self.dealer = dealer
        self._loop = trainer.fit_loop
        self.generators = Generators(trainer.strategy.root_device)
        self.reads_first_batch = True  # of a stream, as soon as its loader is made
        self._made: RandomState = {}
        self._ahead: RankState | None = None  # from before the batch that the fetcher holds ready
        self.orders: Orders | None = None
        self.drawn_for: list[int] | None = None  # the samplers' epochs, until that plan is used
        self.worker_seeds: dict[str, tuple[int, int]] = {}
        self._samplers: dict[int, int] = {}  # from their ids to their loaders' numbers
        self._firsts: dict[int, int] = {}
        self.opening: EpochOpening = {}  # replaced and never changed, as resume points hold it
        next_index = internals.LoaderIterator._next_index
        patches.set(
            internals.LoaderIterator, "_next_index", lambda own: self._next_index(next_index, own)
        )

    @property
    def combined(self) -> Any:
        return self._loop._combined_loader

    @property
    def all(self) -> list[Any]:
        return list(self.combined.flattened)

    def before_fetch(self) -> None:
        fetcher: Any = self._loop._data_fetcher
        if self._reads_ahead() and not fetcher.done:
            self._ahead = {"loaders": self._states(), "ahead": self.generators.capture()}

    def state_dict(self) -> RankState | None:
        """None while a stateful loader is a batch ahead, and its state before that is unknown."""
        fetcher: Any = self._loop._data_fetcher
        states = self._ahead if self._reads_ahead() else RankState(loaders=self._states())
        if states is None:
            return None
        state: RankState = states | {
            "opening": self.opening,
            "taken": fetcher.fetched - len(getattr(fetcher, "batches", ())),
            "firsts": self._firsts,
            "workers": self.worker_seeds,
            "started": [getattr(x, "_iterator", None) is not None for x in self._validation()],
            "random": self.generators.capture(),
        }
        return state

    def saved_orders(self, position: LoopPosition) -> Orders | None:
        """Between epochs, only the samplers' states are of use."""
        if self.orders is None or not position.epoch_ended:
            return self.orders
        return self.orders | {
            "loaders": [each and each | {"passes": None} for each in self.orders["loaders"]]
        }

    def draw(self, **arguments: Any) -> None:
        """The order for an epoch, on all ranks. The arguments are the dealer's."""
        before = self.generators.capture()
        saved = self.dealer.draw_to_train(self.combined, **arguments)
        self.orders = {"random": before, "loaders": saved} if any(saved) else None

    def reopen(self, part: RankState, *, skip: bool) -> bool:
        """Opens the loaders as `part` has them. It leaves the random generators anywhere.

        Returns False if a sampler has given another order than before, and so was not moved on.
        """
        combined: Any = self._loop._combined_loader
        fetcher: Any = self._loop._data_fetcher
        self.opening = opening = part["opening"]
        if opening["first"]:
            combined.reset()  # persistent workers take their seeds only as they start
        for loader, state in zip(self.all, part["loaders"], strict=True):
            if state is not None and loader_parts.is_stateful(loader):
                loader.load_state_dict(deepcopy(state))
        with Patches() as patches:
            patches.set(fetcher, "prefetch_batches", 0)
            self.generators.restore(opening["opened"])
            self._expect_firsts()
            iter(fetcher)
            self.generators.restore(opening["read"])
            count = part["taken"] - opening["start"] if skip else 0
            in_order = self._skip(combined, count, part.get("firsts", {}))
        fetcher.fetched = part["taken"]
        if fetcher.length is not None:
            fetcher.done = fetcher.fetched >= fetcher.length
        elif getattr(fetcher, "prefetch_batches", 0):
            self.generators.restore(part.get("ahead") or part["random"])
            self._ahead = {"loaders": part["loaders"], "ahead": self.generators.capture()}
            _read_ahead(fetcher)
        return in_order

    def start_workers(self, part: RankState) -> None:
        """A validation loader with persistent workers draws a seed only as they start."""
        for loader, started in zip(self._validation(), part.get("started", ()), strict=False):
            if started and getattr(loader, "persistent_workers", False):
                iter(loader)

    def _skip(self, combined: Any, count: int, firsts: dict[int, int]) -> bool:
        iterators, loaders = combined._iterator.iterators, self.all
        indexed = [index for index, loader in enumerate(loaders) if loader_parts.is_indexed(loader)]
        if count > 0 and any(loaders[index].num_workers for index in indexed):
            rank_zero_info(f"Reading {count} batches again, so that the workers' draws continue.")

        def skip_first(index: int) -> bool:
            iterator = iterators[index]
            skipped = _skip_one(iterator)
            if index not in firsts or firsts[index] == self._firsts.get(index):
                return True
            # The sampler may have moved on by itself.
            if _draws_here(iterator):
                iterator._sampler_iter = chain(skipped, iterator._sampler_iter)
            else:
                iterators[index] = chain(skipped, iterator)
            return False

        moving = [index for index in indexed if count <= 0 or skip_first(index)]
        cycles = combined._mode == "max_size_cycle" and len(loaders) > 1
        for _ in range(count - 1):
            for index in moving:
                if not _skip_one(iterators[index]) and cycles:
                    combined._iterator._consumed[index] = True
                    iterators[index] = iter(loaders[index])
                    _skip_one(iterators[index])
        return moving == indexed

    def _next_index(self, next_index: Callable[[Any], Any], iterator: Any) -> Any:
        indices = next_index(iterator)
        index = self._samplers.get(id(iterator._index_sampler))
        if index is not None and index not in self._firsts:
            self._firsts = self._firsts | {index: loader_parts.digest(indices)}
        if iterator._persistent_workers and iterator._send_idx < iterator._num_workers:
            return self._seeding(iterator, indices)
        return indices

    def _seeding(self, iterator: Any, indices: Any) -> Any:
        """A persistent worker's draws would depend on all of its earlier epochs."""
        loop = self._loop
        kinds = (
            ("training", [] if self.combined is None else self.all, loop.trainer.current_epoch),
            ("validation", self._validation(), loop.total_batch_idx + 1),
        )
        for kind, loaders, now in kinds:
            for index, loader in enumerate(loaders):
                if getattr(loader, "_index_sampler", None) is iterator._index_sampler:
                    name = f"{kind} {index}"
                    self.worker_seeds = {name: (iterator._base_seed, now)} | self.worker_seeds
                    seed, first = self.worker_seeds[name]
                    if now != first:
                        rank = loop.trainer.global_rank
                        return Seeding(indices, seed, now, rank, iterator._send_idx)
        return indices

    def _expect_firsts(self) -> None:
        indexed = (
            (i, loader) for i, loader in enumerate(self.all) if loader_parts.is_indexed(loader)
        )
        self._firsts, self._samplers = {}, {id(x._index_sampler): i for i, x in indexed}

    def _validation(self) -> list[Any]:
        combined = self._loop.epoch_loop.val_loop._combined_loader
        return [] if combined is None else combined.flattened

    def _reads_ahead(self) -> bool:
        fetcher: Any = self._loop._data_fetcher
        prefetches = fetcher.length is None and bool(getattr(fetcher, "prefetch_batches", 0))
        return prefetches and any(map(loader_parts.is_stateful, self.all))

    def _states(self) -> list[Any]:
        return [deepcopy(x.state_dict()) if loader_parts.is_stateful(x) else None for x in self.all]

    def before_making(self) -> None:
        self._made = self.generators.capture()

    def after_making(self) -> None:
        """Reads a stream's first batch ahead, as Lightning does when it opens the loaders."""
        fetcher = self._loop._data_fetcher
        if isinstance(fetcher, internals.PrefetchFetcher) and not self._knows_end():
            fetcher.prefetch_batches = 1
            if self.reads_first_batch and fetcher.length is None:
                with suppress(Exception):  # a generator may have no state until it is first read
                    self.before_fetch()
                _read_ahead(fetcher)

    def before_first_opening(self) -> None:
        self.dealer.check_splittable(self.all)
        self._expect_firsts()
        self.generators.named = {}
        for index, loader in enumerate(self.all):
            for name, generator in loader_parts.generators_of(loader).items():
                self.generators.named[f"{name} {index}"] = generator
        seed_workers(self.all)
        self.drawn_for = None
        if self._reads_at_once():  # otherwise the epoch's hooks come first, as in one process
            self.draw()
            self.drawn_for = self._epochs()
        self.opening = {
            "made": self._made,
            "made_in": self._loop.trainer.current_epoch,
            "opened": self.generators.capture(),
            "first": True,
        }

    def open(self, fetcher: Any, on_run_start: Callable[[Any], None]) -> None:
        """For an epoch. `on_run_start` is Lightning's, which opens them unless they are new."""
        combined = fetcher.combined_loader
        is_new = not any(source.plan for source in sources_of(self.all))
        is_stale = not is_new and self.drawn_for != self._epochs()
        if is_stale or (is_new and self._loop.trainer.current_epoch):
            seed_workers(self.all)
        if is_stale or is_new:
            self.draw()
        before, iterator = self.generators.capture(), combined._iterator
        firsts, self.drawn_for = self._firsts, None
        self._expect_firsts()
        on_run_start(fetcher)
        if is_stale and combined._iterator is iterator:
            iter(fetcher)
            fetcher.fetched += self._loop.epoch_loop.batch_progress.current.ready
        if combined._iterator is iterator:
            self._firsts = firsts
        else:
            self._ahead = None
            self.opening = self.opening | {"opened": before, "first": False}
        self.opening = self.opening | {
            "read": self.generators.capture(),
            "start": self._loop.epoch_loop.batch_progress.current.ready,
            "seen": None,
            "shapes": [loader_parts.shape_of(loader) for loader in self.all],
            "seeds": [loader_parts.seed_of(loader) for loader in self.all],
        }

    def _knows_end(self) -> bool:
        return self.dealer.plans_all(self.all)

    def _reads_at_once(self) -> bool:
        """Whether opening the loaders may ask their samplers, on any rank."""
        return not self._knows_end() or any(
            x.has_workers or type(x.loader).__iter__ is not DataLoader.__iter__
            for x in sources_of(self.all)
        )

    def _epochs(self) -> list[int]:
        return [source.epoch for source in sources_of(self.all)]


def _read_ahead(fetcher: Any) -> None:
    with suppress(StopIteration):
        fetcher.batches.append(internals.Fetcher.__next__(fetcher))


def _draws_here(iterator: object) -> bool:
    return isinstance(iterator, internals.LoaderIterator) and not iterator._num_workers


def _skip_one(iterator: Any) -> list[Any]:
    """Without workers, indices are enough: the rank's own random state is restored."""
    try:
        return [iterator._next_index() if _draws_here(iterator) else next(iterator)]
    except StopIteration:
        return []

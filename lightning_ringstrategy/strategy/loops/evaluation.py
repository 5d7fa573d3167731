"""Validation, test and prediction that see each sample once.

The samplers do not pad. The ranks walk through their loaders in step, and one that has no batch
sits the step out, so that hooks and logging between steps still line up.
"""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.launch.stop_request import StoppedInFetch, try_fetch
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals
from lightning_ringstrategy.strategy.loops.lengths import count_by_longest
from lightning_ringstrategy.strategy.loops.logging import NamedLogging

_NO_BATCH = object()

_ADVICE = (
    "\nEvaluation is not padded, and here the ranks have different numbers of samples, so their "
    "collectives may not line up. To get padding back, give the DataLoader a DistributedSampler of "
    "your own. Or gather at the end of the epoch with lightning_ringstrategy.all_gather, which "
    "takes different lengths."
)


class UnpaddedEvaluation:
    def __init__(
        self,
        patches: Patches,
        trainer: pl.Trainer,
        exchange: Exchange,
        logging: NamedLogging,
    ) -> None:
        self._trainer = trainer
        self._exchange = exchange
        self._logging = logging
        self._fetcher: _InStep | None = None
        self._indivisible = False
        self._borrowed: set[str] = set()
        patches.wrap(trainer._data_connector, "_resolve_sampler", self._resolve_sampler)
        for module in internals.evaluation_loop, internals.prediction_loop:
            count_by_longest(patches, module, exchange)
        for loop in trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop:
            patches.wrap(loop, "on_run_start", partial(self._walk_in_step, loop))
            patches.wrap(loop, "_evaluation_step", partial(self._evaluation_step, loop))
            patches.wrap(loop, "_on_evaluation_end", self._lend_metrics)
        loop = trainer.predict_loop  # type: ignore[assignment]
        patches.wrap(loop, "on_run_start", partial(self._walk_in_step, loop))
        patches.wrap(loop, "_predict_step", _predict_step)

    def explain(self, error: BaseException) -> None:
        uneven = self._indivisible or (self._fetcher is not None and self._fetcher.uneven)
        if isinstance(error, RingError) and uneven and not self._trainer.training:
            error.args = (error.args[0] + _ADVICE,)

    def _resolve_sampler(
        self, resolve: Callable[..., Any], loader: Any, shuffle: bool, mode: RunningStage
    ) -> Any:
        trainer = self._trainer
        injects = trainer._data_connector._requires_distributed_sampler(loader)
        if mode == RunningStage.TRAINING or not injects:
            return resolve(loader, shuffle=shuffle, mode=mode)
        arguments = {**(trainer.distributed_sampler_kwargs or {}), "shuffle": shuffle}
        sampler: DistributedSampler[Any]
        if isinstance(loader.sampler, RandomSampler | SequentialSampler):
            sampler = DistributedSampler(loader.dataset, **arguments)
        else:
            sampler = DistributedSamplerWrapper(_SameDraws(loader.sampler), **arguments)
        sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]
        sampler.num_samples = len(range(sampler.rank, sampler.total_size, sampler.num_replicas))
        self._indivisible |= sampler.total_size % sampler.num_replicas != 0
        return sampler

    def _lend_metrics(self, end: Callable[[], None]) -> None:
        """A rank with no batch has logged nothing, but its callbacks must decide alike."""
        if self._fetcher is not None and self._fetcher.uneven:
            own = self._trainer.callback_metrics
            for name in self._borrowed:
                own.pop(name, None)
            everyone = self._exchange.gather({name: value.tolist() for name, value in own.items()})
            lent = {
                k: v for metrics in reversed(everyone) for k, v in metrics.items() if k not in own
            }
            own.update((name, torch.tensor(value)) for name, value in lent.items())
            self._borrowed = set(lent)
        end()

    def _walk_in_step(self, loop: Any, on_run_start: Callable[[], None]) -> None:
        on_run_start()
        if not isinstance(loop._data_fetcher, internals.IterFetcher):
            loop._data_fetcher = self._fetcher = _InStep(loop._data_fetcher, self._exchange)

    def _evaluation_step(
        self, loop: Any, step: Callable[..., None], batch: Any, index: int, loader: int, *rest: Any
    ) -> None:
        if batch is not _NO_BATCH:
            return step(batch, index, loader, *rest)
        # What others log in this step reaches this rank too.
        connector = self._trainer._logger_connector
        several = loop._is_sequential and loop.num_dataloaders > 1
        connector.on_batch_start(None, loader if several else None)
        self._logging.share()  # where the others call `on_*_batch_end`
        connector.on_batch_end()
        if not self._trainer.sanity_checking:
            connector.update_eval_step_metrics(loop._seen_batches_per_dataloader[loader])
            loop._seen_batches_per_dataloader[loader] += 1


def _predict_step(step: Callable[..., None], batch: Any, *rest: Any) -> None:
    if batch is not _NO_BATCH:
        step(batch, *rest)


class _SameDraws:
    """A sampler that draws the same on every rank, or their shares would overlap."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._epoch = 0

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        with isolate_rng(include_cuda=False):
            torch.default_generator.manual_seed(self._epoch)
            random.seed(self._epoch)
            return iter(list(self._sampler))

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)


class _InStep:
    """A fetcher that stays on a loader until every rank is through it."""

    def __init__(self, fetcher: Any, exchange: Exchange) -> None:
        self._fetcher = fetcher
        self._exchange = exchange
        self._ahead: tuple[Any, int, int] | None = None
        self._exhausted = False
        self.done = False
        self.uneven = False  # some rank has sat out a step

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_fetcher"), name)

    def __next__(self) -> tuple[Any, int, int]:
        broken = False
        if self._ahead is None and not self._exhausted:
            self._ahead, broken = try_fetch(self._fetcher)
            self._exhausted = self._ahead is None
        own = None if self._ahead is None else (self._ahead[2], self._ahead[1], self._fetcher.done)
        notes = self._exchange.gather([own, broken], "fetches a batch to evaluate")
        places, are_broken = zip(*notes, strict=True)
        if any(are_broken):
            raise StoppedInFetch
        if not any(places):
            raise StopIteration
        loader, index, _ = min(place for place in places if place)
        self.uneven |= not all(place and place[0] == loader for place in places)
        self.done = all(not place or (place[0] == loader and place[2]) for place in places)
        if self._ahead is None or self._ahead[2] != loader:
            return _NO_BATCH, index, loader
        item, self._ahead = self._ahead, None
        return item

"""Deals the loaders of a CombinedLoader out to the ranks, at points that all of them pass."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.nn.modules.batchnorm import SyncBatchNorm, _BatchNorm
from torch.utils.data import DataLoader

from lightning_ringstrategy.data.balancer import Balancer
from lightning_ringstrategy.data.drawing import Limits, SavedOrder, draw
from lightning_ringstrategy.data.plan import Order, Plan, Rules
from lightning_ringstrategy.data.samplers import source_of
from lightning_ringstrategy.data.sources import Source
from lightning_ringstrategy.data.streams import LOOK_AHEAD, check_sharded, stream_of
from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.parallel.aggregation import Mean
from lightning_ringstrategy.parallel.record import Agreement
from lightning_ringstrategy.parallel.settings import TrainingSettings
from lightning_ringstrategy.strategy.loops import internals

_OWN_WAY = (
    "{} gives batches without asking its sampler, so every rank would get all of them. Shard it "
    "yourself, and pass Trainer(use_distributed_sampler=False)."
)
_CANNOT_SPLIT = (
    "{purpose}, but {reason}. Train on a DataLoader over a map-style data set, with a batch_size "
    "and no sharding of its own, or drop {option}."
)
_PURPOSES = {
    "min_ranks": "min_ranks has the remaining ranks split the same global batches",
    "batch_shares": "batch_shares splits each global batch by rows",
}


class Dealer:
    def __init__(
        self, trainer: pl.Trainer, agreement: Agreement, settings: TrainingSettings
    ) -> None:
        self._trainer, self._exchange, self._settings = trainer, agreement.exchange, settings
        self._is_mean = isinstance(settings.aggregation, Mean)
        self.balancer = Balancer(agreement, settings, rank_zero_info)
        self._checked: set[tuple[object, int]] = set()
        self.is_on = trainer._accelerator_connector.use_distributed_sampler

    def plans_all(self, loaders: Sequence[Any]) -> bool:
        """Whether a plan tells every training batch, so that a rank can sit a step out."""
        return not self._fetches_itself() and _all_follow_plan(loaders)

    def check_splittable(self, loaders: Sequence[Any]) -> None:
        """Raises if an option needs the rows of these training loaders, and cannot have them."""
        option = self._settings.splitting_option
        if option is None or not (self._settings.batch_ranks or self.balancer.shares):
            return
        reasons = [_why_unsplittable(loader, alone=len(loaders) == 1) for loader in loaders]
        if not self.is_on:
            reasons = ["use_distributed_sampler=False leaves the loaders alone"]
        elif self._fetches_itself():
            reasons = ["training_step fetches its own batches from dataloader_iter"]
        for reason in filter(None, reasons):
            purpose = _PURPOSES[option]
            raise ValueError(_CANNOT_SPLIT.format(purpose=purpose, reason=reason, option=option))

    def training_limits(self, combined: Any, done: int = 0) -> Limits:
        """`done` steps of the plan have been taken already."""
        trainer, limits = self._trainer, _limits(combined, combined.limits)
        if trainer.max_steps < 0:
            return limits
        steps = max(0, trainer.max_steps - trainer.global_step)
        return limits._replace(enough=done + steps * trainer.accumulate_grad_batches + 1)

    def draw_to_train(
        self,
        combined: Any,
        limits: Limits | None = None,
        given: Sequence[Sequence[Order]] = (),
        starts: Sequence[int] = (),
    ) -> list[SavedOrder | None]:
        if not (sources := sources_of(combined.flattened)):
            return []
        rules = self._rules(combined._mode, self.plans_all(combined.flattened), self._is_mean)
        rules = replace(rules, needs_pairs=self._has_own_batch_norm())
        limits = limits or self.training_limits(combined)
        return draw(sources, rules, limits, self._exchange, given, starts)

    def draw_to_evaluate(
        self,
        combined: Any,
        limits: Sequence[float],
        *,
        in_blocks: bool = False,
        equally: bool = False,
    ) -> None:
        loaders, trainer = combined.flattened, self._trainer
        if trainer.state.fn == "fit":
            for loader in filter(source_of, loaders):
                internals.set_sampler_epoch(loader, trainer.current_epoch)
        if combined._mode == "sequential":
            rules = replace(self._rules("max_size", True), in_blocks=in_blocks)
            groups = [([x], Limits(most)) for x, most in zip(loaders, limits, strict=True)]
        else:
            rules = self._rules(combined._mode, _all_follow_plan(loaders))
            groups = [(loaders, _limits(combined, limits))]
        rules = replace(rules, shares=None) if equally else rules
        for group, own in groups:
            if sources := sources_of(group):
                seed_workers(group)
                draw(sources, rules, own, self._exchange)

    def check_first(self, fetcher: Any, item: Any, number: int = 0) -> None:
        """Raises if every rank reads all of a loader. `item` is the first that this one fetched."""
        combined, stage = fetcher.combined_loader, self._trainer.state.stage
        if not self.is_on or self._exchange.size == 1 or (stage, number) in self._checked:
            return
        self._checked.add((stage, number))
        is_zipped = combined._mode != "sequential"

        def part(item: Any, index: int) -> Any:
            if item is None or item[2] != number:
                return None
            return combined._spec.flatten_up_to(item[0])[index] if is_zipped else item[0]

        def following(index: int) -> list[Any]:
            parts = (part(item, index) for item in _peek(fetcher, LOOK_AHEAD))
            return [batch for batch in parts if batch is not None]

        for index, loader in enumerate(combined.flattened):
            if not is_zipped and index != number:
                continue
            if (stream := stream_of(loader)) is not None:
                first = part(item, index)
                check_sharded(stream, first, partial(following, index), self._exchange)
            elif (source := source_of(loader)) and item is not None and not source.was_read:
                raise RingError(_OWN_WAY.format(type(loader).__name__))

    def _fetches_itself(self) -> bool:
        step = self._trainer.lightning_module.training_step
        return is_param_in_hook_signature(step, "dataloader_iter", explicit=True)

    def _has_own_batch_norm(self) -> bool:
        layers = self._trainer.lightning_module.modules()
        is_local = (isinstance(x, _BatchNorm) and not isinstance(x, SyncBatchNorm) for x in layers)
        return self._trainer.strategy._layer_sync is None and any(is_local)  # type: ignore[attr-defined]

    def _rules(self, mode: str, may_idle: bool, equal_parts: bool = False) -> Rules:
        return Rules(
            rank=self._exchange.rank,
            ranks=self._exchange.size,
            shares=self.balancer.shares,
            mode=mode,
            may_idle=may_idle,
            equal_parts=equal_parts,
        )


def sources_of(loaders: Sequence[Any]) -> list[Source]:
    return [source for source in map(source_of, loaders) if source]


def plan_of(combined: Any) -> Plan | None:
    """The one that tells at which steps this rank has rows, if there is one."""
    sources = [] if combined._mode == "sequential" else sources_of(combined.flattened)
    plan = sources[0].plan if sources else None
    return plan if plan and plan.rules.may_idle else None


def is_indivisible(combined: Any) -> bool:
    plans = [source.plan for source in sources_of(combined.flattened) if source.plan]
    return not all(plan.is_even(max(0, plan.steps - 1)) for plan in plans)


def seed_workers(loaders: Sequence[Any]) -> None:
    """Before the loaders are opened. Persistent workers take a seed only as they start."""
    for loader in loaders:
        if (source := source_of(loader)) and not (loader.persistent_workers and loader._iterator):
            source.seed_workers()


def _all_follow_plan(loaders: Sequence[Any]) -> bool:
    return all(source_of(x) and type(x).__len__ is DataLoader.__len__ for x in loaders)


def _why_unsplittable(loader: Any, *, alone: bool) -> str | None:
    name = type(loader).__name__
    if (stream := stream_of(loader)) is not None:
        return f"{type(stream).__name__} is an IterableDataset, which each rank reads by itself"
    if not isinstance(loader, DataLoader):
        return f"the training data is a {name}, which each rank reads by itself"
    if (source := source_of(loader)) is None:
        return "the loader's own sampler shards the data, as a DistributedSampler does"
    if not _all_follow_plan([loader]):
        return f"{name} has a __len__ of its own, so its sampler does not tell its batches"
    if loader.num_workers and not getattr(loader, "in_order", True):
        return "with in_order=False, the loader's batches come in any order"
    if source.batching.batch_size or (source.batching.can_join and alone):
        return None
    if source.batching.can_join:
        return "a custom batch sampler's batches do not split in proportion to other loaders'"
    return "with batch_size=None, the data set makes each batch whole"


def _limits(combined: Any, limits: Sequence[float]) -> Limits:
    most = (min if combined._mode == "min_size" else max)(limits)
    cycles = combined._mode == "max_size_cycle" and most < math.inf
    is_mixed = not all(map(source_of, combined.flattened))
    return Limits(most, least=int(most) if cycles and is_mixed else 0)


def _peek(fetcher: Any, count: int) -> list[Any]:
    """The items that the fetcher gives next. It still gives them."""
    rest = iter(partial(next, fetcher.iterator, None), None)  # `iter` would start it again
    items = list(islice(rest, count))
    fetcher.iterator = chain(items, rest)
    return [*getattr(fetcher, "batches", ()), *items]

"""What a run has logged, which schedulers and early stopping will ask for after a resume."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor

from lightning_ringstrategy.checkpoint.format import (
    LoggedState,
    LoopPosition,
    RankState,
    RunningSum,
    parts_of,
)
from lightning_ringstrategy.parallel.device_numbers import moved
from lightning_ringstrategy.parallel.record import Agreement, Occasion, Record
from lightning_ringstrategy.strategy.loops import internals
from lightning_ringstrategy.strategy.loops.resume.metric_states import MetricStates

_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "metric_attribute")
# What other hooks log with `sync_dist` reaches the sums only with the next batch's exchange.
_BEFORE_EXCHANGE = {
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
    *("on_train_batch_start", "training_step", "on_before_zero_grad", "on_before_backward"),
    "backward",
}
_ONCE_AN_EPOCH = {"on_train_start", "on_train_epoch_start", "on_train_epoch_end"}


class RunningSums:
    """The latest logged values, and the sums of the training epoch. It never communicates."""

    def __init__(self, trainer: pl.Trainer, agreement: Agreement) -> None:
        self._trainer = trainer
        self._results = trainer.fit_loop.epoch_loop._results
        self.metrics = MetricStates(trainer)
        # Until each name is logged again: Lightning refuses a name whose options have changed.
        self._waiting: dict[str, RunningSum] = {}
        self._stand_ins: list[str] = []
        self._options: dict[str, tuple[object, dict[str, Any]]] = {}  # with the `meta` they are of
        self._awaiting: dict[str, RunningSum] | None = None  # the next exchange
        self._told: deque[dict[str, RunningSum] | None] = deque()  # awaiting those under way
        self._noted_in = 0  # the batch of `_awaiting`
        self.come_late = False  # a batch's hook has logged for the epoch after its exchange
        agreement.parties.append(self)

    def note(self, *, for_point: bool) -> dict[str, RunningSum]:
        """It copies no tensor, as Lightning replaces a sum and does not add to it in place."""
        running = dict(self._waiting)
        for key, result in self._results.items():
            if _has_sum(result):
                running[key] = self._sum(key, result)
        if for_point:
            self._awaiting, self._noted_in = running, self._trainer.fit_loop.total_batch_idx
        return running

    def tell(self, record: Record, occasion: Occasion) -> None:
        is_later = self._noted_in != self._trainer.fit_loop.total_batch_idx
        self._told.append(None if is_later and occasion is Occasion.BATCH_END else self._awaiting)
        self._awaiting = None

    def hear(self, records: list[Record], occasion: Occasion) -> None:
        """Gives the last resume point the values that were logged before it, but still held."""
        running = self._told.popleft()
        if occasion is Occasion.BATCH_END:  # nothing of a later batch is among them
            for key, result in self._results.items():
                if result.meta.sync.should and _has_sum(result) and running is not None:
                    running[key] = self._sum(key, result)
            return
        for entry in (entry for record in records for entry in record.logged):
            counts = entry.options["on_epoch"] or entry.value is None
            if not (entry.training and counts) or entry.hook in _BEFORE_EXCHANGE:
                continue
            result = self._results.get(key := f"{entry.hook}.{entry.name}")
            if result is not None and result.meta.sync.should:
                self.come_late |= entry.hook not in _ONCE_AN_EPOCH
                if running is not None:
                    running[key] = self._sum(key, result)

    def state_dict(self, running: dict[str, RunningSum]) -> LoggedState:
        copies = {key: each | {"sums": _copies(each["sums"])} for key, each in running.items()}
        latest = _copies(self._trainer._logger_connector._callback_metrics)
        return {"latest": latest, "running": copies}

    def load(self, ranks: Sequence[RankState | None], position: LoopPosition) -> None:
        trainer = self._trainer
        rank, size, device = trainer.global_rank, trainer.world_size, trainer.strategy.root_device
        self.metrics.load(ranks, rank, size)
        states = [each.get("logged") if each else None for each in ranks]
        for state in filter(None, [*reversed(states), *parts_of(states, rank, size)[:1]]):
            latest = {name: moved(value, device) for name, value in state["latest"].items()}
            trainer._logger_connector._callback_metrics.update(latest)
        self._waiting = {}
        if not position.epoch_ended:
            self._results.clear()  # of what hooks have logged for a second time
            everyones = [state["running"] if state else {} for state in states]
            for key in dict.fromkeys(key for running in everyones for key in running):
                self._waiting[key] = _share([each.get(key) for each in everyones], rank, size)
        if position.last:
            self.log_the_rest()

    def carry_on(self, key: str) -> None:
        """As a value is about to be added under that key."""
        if (waiting := self._waiting.pop(key, None)) is not None:
            for name, value in waiting["sums"].items():
                setattr(self._results[key], name, value.to(self._results[key].value.device))

    def log_the_rest(self) -> None:
        """For names that the rest of the epoch has not logged."""
        for key in list(self._waiting):
            each = self._waiting.pop(key)
            value: Any = self.metrics.named.get(each.get("metric", ""))
            if each["sums"]:
                value = moved(each["sums"]["value"], self._trainer.strategy.root_device)
            if value is not None and key not in self._results:
                internals.ResultCollection.log(
                    self._results, value=value, batch_size=1, **each["options"]
                )
                self._waiting[key] = each
                self.carry_on(key)
                self._stand_ins.append(key)

    def end_epoch(self) -> None:
        while self._stand_ins:
            self._results.pop(self._stand_ins.pop())

    def _sum(self, key: str, result: Any) -> RunningSum:
        meta = result.meta
        if key not in self._options or self._options[key][0] is not meta:
            options = {name: getattr(meta, name) for name in _OPTIONS} | {
                "reduce_fx": meta.reduce_fx.__name__,
                # With a function, Lightning itself reduces the ranks' own sums at the end.
                "sync_dist": meta.sync.should and meta.sync.fn is meta.sync.no_op,
                "rank_zero_only": meta.sync.rank_zero_only,
            }
            self._options[key] = meta, options
        sums = {name: getattr(result, name) for name in result._defaults}
        each = RunningSum(options=self._options[key][1], sums=sums)
        if not result.is_tensor:
            each["metric"] = self.metrics.name_of(result.value) or ""
        return each


def _has_sum(result: Any) -> bool:
    counts = result.meta.on_epoch or not result.is_tensor
    return bool(counts and result.update_called and not result.has_reset)


def _share(parts: list[RunningSum | None], rank: int, size: int) -> RunningSum:
    """A global sum goes to every rank, and each former rank's own to just one."""
    first, *others = filter(None, parts)
    options = first["options"]
    if "sync_dist" not in options:  # an earlier release did not note it
        alike = [each["sums"]["value"].equal(first["sums"]["value"]) for each in others]
        options = options | {"sync_dist": bool(alike) and all(alike)}
    if options["sync_dist"]:
        return {**first, "options": options}
    own, sums = list(filter(None, parts_of(parts, rank, size))), {}
    neutral, join = {"max": (-torch.inf, torch.amax), "min": (torch.inf, torch.amin)}.get(
        options["reduce_fx"], (0, torch.sum)
    )
    for name, value in first["sums"].items():
        values = [torch.full_like(value, neutral), *(each["sums"][name] for each in own)]
        sums[name] = join(torch.stack(values), 0)
    return {**first, "options": options, "sums": sums}


def _copies(values: dict[str, Any]) -> dict[str, Tensor]:
    return {name: x.detach().cpu().clone() for name, x in values.items() if isinstance(x, Tensor)}

"""`self.log(sync_dist=True)`, reduced by name.

Lightning reduces each value as it is logged, so ranks must log the same keys in the same order.
Here a rank holds such values back until a point that every rank passes. There the ranks swap them,
and each logs the combined values as if they were its own.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor
from torchmetrics import Metric

from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.functional import step_state
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals

_BATCH_ENDS = ("on_train_batch_end", "on_validation_batch_end", "on_test_batch_end")
_KEPT = ("prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute")


class _Entry(NamedTuple):
    hook: str
    name: str
    loader: int | None
    options: dict[str, Any]
    reduction: str
    value: float | None  # None for a torchmetrics Metric, which reduces itself
    double: bool
    batch_size: int


class NamedLogging:
    def __init__(self, patches: Patches, trainer: pl.Trainer, exchange: Exchange) -> None:
        self._trainer = trainer
        self._exchange = exchange
        # By collection: validation inside a training epoch has its own.
        self._held: defaultdict[int, list[_Entry]] = defaultdict(list)
        self._metrics: dict[tuple[object, ...], Metric] = {}
        epoch_loop = trainer.fit_loop.epoch_loop
        for loop in epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop:
            patches.wrap(loop._results, "log", partial(self._log, loop._results))
        connector = trainer._logger_connector
        patches.wrap(connector, "on_batch_end", self._share_before)
        patches.wrap(connector, "on_epoch_end", self._share_before)
        patches.wrap(connector, "epoch_end_reached", self._share_after)
        patches.wrap(internals.call, "_call_callback_hooks", self._call_callbacks)
        patches.wrap(epoch_loop, "_get_monitor_value", self._monitor_value)
        patches.set(
            type(connector), "callback_metrics", self._fresh(type(connector).callback_metrics)
        )

    def share(self) -> None:
        """Every rank calls this at the same points. Some may come by way of `_fresh` reads."""
        while self._trainer._results is not None and not self._swap(arrived=True):
            pass

    def _fresh(self, read: Any) -> property:
        """Between epochs, a read delivers what this rank has just logged, as it does under DDP."""

        def get(connector: Any) -> Any:
            ours = connector.trainer is self._trainer and connector._first_loop_iter is None
            if ours and self._held.get(id(self._trainer._results)):
                self._swap(arrived=False)
            return read.fget(connector)

        return property(get)

    def _swap(self, *, arrived: bool) -> bool:
        """True if every rank has arrived at a point that all pass."""
        results = self._trainer._results
        assert results is not None
        held = [tuple(entry) for entry in self._held.pop(id(results), [])]
        notes = self._exchange.gather((arrived, held), "shares what it has logged")
        arrivals, everyones = zip(*notes, strict=True)
        # A key logged twice in a step stays two values.
        merged: defaultdict[tuple[object, ...], list[_Entry]] = defaultdict(list)
        for entries in everyones:
            seen: Counter[object] = Counter()
            for entry in map(_Entry._make, entries):
                seen[entry[:3]] += 1
                merged[entry[:3], seen[entry[:3]]].append(entry)
        current_loader = results.dataloader_idx
        for parts in merged.values():
            results.dataloader_idx = parts[0].loader
            self._log_combined(results, parts)
        results.dataloader_idx = current_loader
        if self._trainer._logger_connector._first_loop_iter is None:
            # Metrics communicate when first read, and a progress bar reads them on rank 0 alone.
            results.metrics(on_step=False)
        return all(arrivals)

    @torch.compiler.disable
    def _log(
        self,
        results: Any,
        log: Callable[..., None],
        hook: str,
        name: str,
        value: Any,
        **options: Any,
    ) -> None:
        is_metric = isinstance(value, Metric)
        if step_state.replaying and not is_metric:
            if (earlier := results.get(f"{hook}.{name}")) is not None:
                earlier._forward_cache = None  # or the logger would get it again
            return
        special = options["rank_zero_only"] or options["sync_dist_group"] or options["enable_graph"]
        if special or not (is_metric or options["sync_dist"]):
            return log(hook, name, value, **options)

        reduction = options["reduce_fx"]
        reduction = getattr(reduction, "__name__", str(reduction)).lower().replace("avg", "mean")
        size = options["batch_size"]
        if is_metric:
            self._metrics[hook, name, results.dataloader_idx] = value
        elif (
            size is None
            and results.batch is not None
            and options["on_epoch"]
            and reduction == "mean"
        ):
            size = extract_batch_size(results.batch)
        entry = _Entry(
            hook=hook,
            name=name,
            loader=results.dataloader_idx,
            options={key: options[key] for key in _KEPT},
            reduction=reduction,
            value=None if is_metric else float(value.detach()),
            double=not is_metric and value.dtype == torch.float64,
            batch_size=1 if size is None else int(size),
        )
        self._held[id(results)].append(entry)

    def _log_combined(self, results: Any, parts: list[_Entry]) -> None:
        first, size = parts[0], sum(part.batch_size for part in parts)
        value: Tensor | Any
        if first.value is None:
            value = self._metrics.get(first[:3])
            if value is None:
                module = self._trainer.lightning_module
                value = module.get_submodule(first.options["metric_attribute"])
        else:
            values = torch.tensor([part.value for part in parts], dtype=torch.float64)
            if first.reduction == "mean":
                if size == 0:
                    return
                sizes = torch.tensor([part.batch_size for part in parts])
                value = (values * sizes)[sizes > 0].sum() / size
            else:
                # Lightning refuses any other reduction, just below.
                value = {"min": values.min, "max": values.max}.get(first.reduction, values.sum)()
            value = (value if first.double else value.float()).to(
                self._trainer.strategy.root_device
            )
        internals.ResultCollection.log(
            results,
            first.hook,
            first.name,
            value,
            reduce_fx=first.reduction,
            sync_dist=True,  # with its default function, which does nothing
            batch_size=size,
            **first.options,
        )

    def _share_before(self, call: Callable[[], None]) -> None:
        self.share()
        call()

    def _share_after(self, call: Callable[[], None]) -> None:
        call()
        self.share()

    def _call_callbacks(
        self, call: Callable[..., None], trainer: pl.Trainer, hook: str, *args: Any, **kwargs: Any
    ) -> None:
        """Checkpointing and early stopping read the metrics in these hooks."""
        if trainer is self._trainer and (hook in _BATCH_ENDS or kwargs.get("monitoring_callbacks")):
            self.share()
        call(trainer, hook, *args, **kwargs)

    def _monitor_value(self, get: Callable[[str], Any], key: str) -> float | None:
        """The ranks' mean, or a value without sync_dist would split their ReduceLROnPlateau."""
        own = get(key)
        values = self._exchange.gather(None if own is None else float(own), "steps a scheduler")
        found = [value for value in values if value is not None]
        if not found:
            return None
        return found[0] if len(set(found)) == 1 else sum(found) / len(found)

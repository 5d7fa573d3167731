"""`self.log`, reduced by name.

Lightning reduces a value with `sync_dist` as it is logged, so ranks must log the same keys in the
same order. Here a rank holds such values back for its next record, and each then logs the combined
values as if they were its own. A batch's row for the loggers waits for those that come after its
exchange. Other values are summed by each rank, and combined at the epoch's end: see epoch_sums.py.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor
from torchmetrics import Metric

from lightning_ringstrategy.parallel.aggregation import first_dimensions
from lightning_ringstrategy.parallel.device_numbers import read_later, scalar
from lightning_ringstrategy.parallel.functional import step_state
from lightning_ringstrategy.parallel.logged import combine
from lightning_ringstrategy.parallel.preceding import preceded_by
from lightning_ringstrategy.parallel.record import Agreement, Logged, Occasion, Record
from lightning_ringstrategy.parallel.settings import TrainingSettings
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals
from lightning_ringstrategy.strategy.loops.epoch_sums import OPTIONS, EpochSums, key_of
from lightning_ringstrategy.strategy.loops.gathering import naming_no_batch
from lightning_ringstrategy.strategy.loops.metrics import SharedMetrics


class Results(internals.Extension, internals.ResultCollection):
    @torch.compiler.disable
    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:
        is_metric, reduction = isinstance(value, Metric), options["reduce_fx"]
        reduction = getattr(reduction, "__name__", str(reduction)).lower().replace("avg", "mean")
        options["reduce_fx"] = reduction
        if options["enable_graph"] and not (options["on_step"] or options["sync_dist_group"]):
            options["sync_dist"] = False  # the epoch's value is combined all the same
        special = options["rank_zero_only"] or options["sync_dist_group"] or options["enable_graph"]
        if step_state.idle and not is_metric:
            pass  # a hook has made it from no rows
        elif not (is_metric or options["sync_dist"]):
            # Without these, it equals the entry that a rank makes on hearing of the name.
            del options["sync_dist_fn"], options["sync_dist_group"]
            super().log(fx, name, value, **options)
            self._ring.logs.note_value(name)
        elif special:
            super().log(fx, name, value, **options)
        else:
            self._ring.logs.hold(self, fx, name, value, options)

    @staticmethod
    def _get_cache(result_metric: Any, on_step: bool) -> Tensor | None:
        """Lightning would advise `sync_dist=True` as it computes a value."""
        if not on_step and result_metric.meta.on_epoch and result_metric._computed is None:
            result_metric.compute()
        return internals.ResultCollection._get_cache(result_metric, on_step)

    @torch.compiler.disable
    def update_metrics(self, key: str, value: Any, batch_size: int) -> None:
        if self.training:
            self._ring.sums.carry_on(key)
        super().update_metrics(key, value, batch_size)


class LoggerConnector(internals.Extension, internals.LoggerConnector):
    def on_batch_start(self, batch: Any, dataloader_idx: int | None = None) -> None:
        if self._first_loop_iter is None:
            self._ring.metrics.look()
        self._ring.logs.start_batch(batch)
        super().on_batch_start(batch, dataloader_idx)

    def on_batch_end(self) -> None:
        self._ring.hooks.catch_up()
        self._ring.logs.end_batch()
        super().on_batch_end()

    def log_metrics(self, metrics: dict[str, Tensor], step: int | None = None) -> None:
        if self._first_loop_iter is None or not self._ring.logs.put_off_row(metrics, step):
            super().log_metrics(metrics, step)

    def epoch_end_reached(self) -> None:
        super().epoch_end_reached()
        self._ring.metrics.end_epoch()
        self._ring.logs.share()

    def on_epoch_end(self) -> None:
        self._ring.logs.share()
        super().on_epoch_end()

    def reset_results(self) -> None:
        self._ring.logs.reset()
        super().reset_results()

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        """Between epochs, a read delivers what this rank has just logged, as it does under DDP."""
        if self._first_loop_iter is None:
            self._ring.logs.share_for_reading()
        return super().callback_metrics


class _Row(NamedTuple):
    """What a batch gives the loggers."""

    metrics: dict[str, Tensor]  # not yet written
    step: int | None
    batches_that_stepped: int
    source: tuple[bool, int | None]  # whether it is of training, and its loader
    waits: bool


# A logged Metric's value for one batch, by that batch and the Metric's id.
_StepValues = dict[tuple[int, int], Any]
_Key = tuple[bool, int | None, str]  # a row's source, and a key among its results


class _Told(NamedTuple):
    rows: list[_Row | None]
    held: list[Logged]
    step_values: _StepValues


class SharedLogs:
    def __init__(
        self,
        trainer: pl.Trainer,
        agreement: Agreement,
        metrics: SharedMetrics,
        settings: TrainingSettings,
    ) -> None:
        self._trainer = trainer
        self._agreement = agreement
        self._held: list[Logged] = []
        self._rows: list[_Row | None] = []  # for each batch that has ended since the last exchange
        self._step_values: _StepValues = {}
        self._latest: dict[_Key, dict[str, Tensor]] = {}  # for loggers, of values that came late
        self._told: deque[_Told] = deque()  # and yet to be heard
        self._shared_metrics = metrics
        self._metrics: dict[tuple[object, ...], tuple[Metric, str | None]] = {}  # with their paths
        self.sums = EpochSums(trainer)
        self._is_ending = False  # the epoch
        self._communicated = False  # its last hooks have
        self._has_news = False  # they have logged what a read has to combine or compute
        self._is_first_batch = True
        self._weighs_steps = settings.splitting_option is not None
        self._step_weights = {True: 1, False: 1}  # the latest batch's rows, in training or not
        agreement.parties.append(self)

    def start_batch(self, batch: Any) -> None:
        self.sums.count(batch)
        if self._weighs_steps:
            self._step_weights[self._trainer.training] = next(first_dimensions(batch), 1)

    def hold(self, results: Any, hook: str, name: str, value: Any, options: dict[str, Any]) -> None:
        reduction, size = options["reduce_fx"], options["batch_size"]
        self.note_value(name)
        if is_metric := isinstance(value, Metric):
            key = hook, name, results.dataloader_idx
            if key not in self._metrics or self._metrics[key][0] is not value:
                self._metrics[key] = value, self._shared_metrics.path_of(value)
            options["metric_attribute"] = self._metrics[key][1] or options["metric_attribute"]
            self._step_values[len(self._rows), id(value)] = value._forward_cache
        elif size is None and options["on_epoch"] and reduction == "mean":
            size = None if results.batch is None else extract_batch_size(results.batch)
        elif size is None and results.batch is not None:
            size = self._step_weights[results.training]
        entry = Logged(
            batch=len(self._rows),
            training=results.training,
            hook=hook,
            name=name,
            loader=results.dataloader_idx,
            options={key: options[key] for key in OPTIONS},
            reduction=reduction,
            value=None if is_metric else read_later(value),
            double=not is_metric and value.dtype == torch.float64,
            batch_size=1 if size is None else int(size),
            sync_dist=True,
            samples=self.sums.samples_behind(hook),
            after_collective=self._communicated,
        )
        self._held.append(entry)

    def note_value(self, name: str) -> None:
        self._has_news |= self._is_ending
        if self._communicated:
            self.sums.after_collective.add(name)

    @contextmanager
    def ending_epoch(self) -> Iterator[None]:
        """Around its last hooks. One rank may wait in a read there while others go on."""
        has_company = self._agreement.exchange.size > 1
        self._is_ending = True
        try:
            with (
                preceded_by(self._meet_readers) if has_company else nullcontext(),
                naming_no_batch(self._trainer, had_none=has_company and self.sums.had_no_batch()),
            ):
                yield
        finally:
            self._is_ending = self._communicated = self._has_news = False
            self.sums.after_collective.clear()

    def share(self) -> None:
        """Every rank calls this at the same points. Some may come by way of their own reads."""
        while self._trainer._results is not None and not self._exchange(only_reading=False):
            pass

    def share_for_reading(self) -> None:
        results = self._trainer._results
        if results is None:
            return
        if self._has_news or any(each.training == results.training for each in self._held):
            self._exchange(only_reading=True)

    def share_if_awaited(self) -> None:
        """Within a batch. A callback may expect a key from the first, or save by its value."""
        trainer = self._trainer
        awaited = self._is_first_batch or any(map(self._decides, trainer.checkpoint_callbacks))
        if self._agreement.exchange.size == 1 or (trainer.training and awaited):
            self.share()

    def end_batch(self) -> None:
        if self._is_first_batch or self._agreement.exchange.size == 1:
            self.share_if_awaited()
        self._is_first_batch &= not self._trainer.training
        self._rows.append(None)

    def put_off_row(self, metrics: dict[str, Tensor], step: int | None) -> bool:
        """Says whether it has taken over the row of the batch that has just ended."""
        if not self._rows or self._agreement.exchange.size == 1:
            return False
        waits = bool(self._held or self._told) or not self._trainer.training
        stepped = self._trainer.fit_loop.epoch_loop._batches_that_stepped
        results: Any = self._trainer._results
        source = results.training, results.dataloader_idx
        self._rows[-1] = _Row(metrics if waits else {}, step, stepped, source, waits)
        return waits

    def monitor_value(self, read: Callable[[], Any]) -> float | None:
        """The ranks' mean, or a value without sync_dist would split their ReduceLROnPlateau."""
        self.share()
        own = Record(monitor=None if (value := read()) is None else float(value))
        own.weight = self._step_weights[True]
        records = self._agreement.agree(Occasion.SCHEDULER, own)
        found = [(x.monitor, float(x.weight)) for x in records if x.monitor is not None]
        if len({value for value, _ in found}) < 2:
            return found[0][0] if found else None
        return sum(value * rows for value, rows in found) / (sum(rows for _, rows in found) or 1)

    def tell(self, record: Record, occasion: Occasion) -> None:
        self._told.append(_Told(self._rows, self._held, self._step_values))
        self._rows, self._step_values = [], {}
        record.logged, self._held = self._held or (), []
        if occasion is Occasion.LOGS and self._trainer._logger_connector._first_loop_iter is None:
            record.logged = [*record.logged, *self.sums.entries()]

    def hear(self, records: list[Record], occasion: Occasion) -> None:
        rows, _, step_values = self._told.popleft()
        late: defaultdict[int, list[tuple[_Key, dict[str, Tensor]]]] = defaultdict(list)
        for parts in _by_name(records):
            if not parts[0].sync_dist:
                self.sums.set_result(parts[0], combine(parts))
                continue
            key = self._log_combined(parts, step_values)
            if key and (first := parts[0]).options["on_step"]:
                value = self._publish(first, key) if first.batch < len(rows) else {}
                late[first.batch].append(((first.training, first.loader, key), value))
        for batch, row in enumerate([*rows, None]):
            self._latest.update(late[batch])
            if row:
                # Lightning repeats a name's last value, which the row may have been too early for.
                latest = (x for key, x in self._latest.items() if key[:2] == row.source)
                values = latest if row.waits else (value for _, value in late[batch])
                self._write(row, {name: x for each in values for name, x in each.items()})

    def reset(self) -> None:
        """With the results of the loop that is running."""
        self.sums.reset()
        training = self._trainer.training
        self._latest = {key: x for key, x in self._latest.items() if key[0] != training}

    def write_own_rows(self) -> None:
        """The run has failed, so values that are still held will never be combined."""
        for rows, entries, _ in *self._told, (self._rows, self._held, None):
            held = {each.name + end for each in entries for end in ("", "_step")}
            for row in filter(None, rows):
                own = {name: value for name, value in row.metrics.items() if name not in held}
                with suppress(Exception):  # nothing may hide the failure
                    self._write(row._replace(metrics=own), {})
            rows.clear()

    def _write(self, row: _Row | None, late: dict[str, Tensor]) -> None:
        if row and (metrics := row.metrics | late):
            with Patches() as patches:
                patches.set(self, "_rows", [])  # so that it is not put off again
                loop = self._trainer.fit_loop.epoch_loop
                patches.set(loop, "_batches_that_stepped", row.batches_that_stepped)
                self._trainer._logger_connector.log_metrics(metrics, row.step)

    def _meet_readers(self) -> None:
        while not self._exchange(only_reading=False, lazy=True):
            pass
        self._communicated = True

    def _exchange(self, *, only_reading: bool, lazy: bool = False) -> bool:
        """True if all have arrived at a point that all pass. `lazy` computes only for a reader."""
        records = self._agreement.agree(Occasion.LOGS, Record(only_reading=only_reading))
        results, is_read = self._trainer._results, any(record.only_reading for record in records)
        is_between = self._trainer._logger_connector._first_loop_iter is None
        if results is not None and is_between and (is_read or not lazy):
            self._has_news = False
            # Metrics communicate when first read, and a progress bar reads them on rank 0 alone.
            with preceded_by(None):
                results.metrics(on_step=False)
        return not is_read

    def _decides(self, callback: object) -> bool:
        if not isinstance(callback, ModelCheckpoint):
            return False
        every = callback._every_n_train_steps
        due = every > 0 and self._trainer.global_step % every == 0
        return due or (callback._train_time_interval is not None and callback.monitor is not None)

    def _results_of(self, entry: Logged) -> Any:
        trainer = self._trainer
        return (
            trainer.fit_loop.epoch_loop if entry.training else trainer._evaluation_loop
        )._results

    def _log_combined(self, parts: list[Logged], step_values: _StepValues) -> str | None:
        """Returns its key among the results, unless there was nothing to log."""
        first, size = parts[0], sum(part.batch_size for part in parts)
        value: Tensor | Any
        if first.value is None:
            value, _ = self._metrics.get((first.hook, first.name, first.loader), (None, None))
            if value is None:
                value = self._shared_metrics.by_path()[first.options["metric_attribute"]]
        elif (number := combine(parts)) is None:
            return None
        else:
            value = scalar(number, self._trainer.strategy.root_device, double=first.double)
        results = self._results_of(first)
        current, results.dataloader_idx = results.dataloader_idx, first.loader
        # `sync_dist` has its default function, which does nothing.
        options = first.options | {"reduce_fx": first.reduction, "sync_dist": True}
        with Patches() as patches:
            if (first.batch, id(value)) in step_values:
                patches.set(value, "_forward_cache", step_values[first.batch, id(value)])
            internals.ResultCollection.log(
                results, first.hook, first.name, value, batch_size=size, **options
            )
        results.dataloader_idx = current
        return key_of(first)

    def _publish(self, entry: Logged, key: str) -> dict[str, Tensor]:
        """Does for one value what the end of its batch did for the rest. Returns it for loggers."""
        alone, connector = (
            internals.ResultCollection(entry.training),
            self._trainer._logger_connector,
        )
        alone[key], alone.dataloader_idx = self._results_of(entry)[key], entry.loader
        metrics = alone.metrics(on_step=True)
        connector._progress_bar_metrics.update(metrics["pbar"])
        connector._callback_metrics.update(metrics["callback"])
        connector._logged_metrics.update(metrics["log"])
        return metrics["log"]


def _by_name(records: list[Record]) -> list[list[Logged]]:
    """The ranks' values under each name. A key logged twice in a batch stays two values."""
    merged: defaultdict[tuple[object, ...], list[Logged]] = defaultdict(list)
    for record in filter(lambda record: record.logged, records):
        seen: Counter[object] = Counter()
        for entry in record.logged:
            seen[entry[:5]] += 1
            merged[entry[:5], seen[entry[:5]]].append(entry)
    return sorted(merged.values(), key=lambda parts: parts[0].batch)

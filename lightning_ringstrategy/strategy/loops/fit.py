"""Lightning's fit loop and epoch loop, with the ring's step, resume points and profile in them."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch.loops import fit_loop

from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals
from lightning_ringstrategy.strategy.loops.lengths import counting_by_longest


class FitLoop(internals.Extension, internals.FitLoop):
    _setting_up = False

    def run(self) -> None:
        fit = self._ring.fit
        with fit.resume.running(), fit.sharding.splitting():
            super().run()

    def setup_data(self) -> None:
        run, before = self._ring, self._data_fetcher
        run.loaders.before_making()
        with counting_by_longest(fit_loop, self.trainer, run.exchange), Patches() as patches:
            patches.set(self, "_setting_up", True)
            super().setup_data()
        if self._data_fetcher is not before:
            run.loaders.after_making()

    def _load_combined_loader_states(self) -> None:
        """Lightning calls this between making the loaders and opening them."""
        super()._load_combined_loader_states()
        self._ring.loaders.before_first_opening()

    def __setattr__(self, name: str, value: Any) -> None:
        """`setup_data` uses these two values as soon as it has set them."""
        if self._setting_up and name == "max_batches":
            value = max(self._ring.exchange.gather(value, "measures its loader"))
        elif self._setting_up and isinstance(value, internals.PrefetchFetcher):
            value.prefetch_batches = 0  # until `after_making` has noted where the loaders start
        super().__setattr__(name, value)

    def on_advance_start(self) -> None:
        if self._ring.fit.resume.start_epoch():
            super().on_advance_start()

    def on_advance_end(self) -> None:
        fit = self._ring.fit
        self._ring.sums.log_the_rest()
        with fit.points.ending_epoch(), self._ring.logs.ending_epoch():
            super().on_advance_end()

    def on_run_end(self) -> None:
        self._ring.fit.step.policy.finish()
        super().on_run_end()


class EpochLoop(internals.Extension, internals.EpochLoop):
    def reset(self) -> None:
        if not self._ring.fit.resume.enters_epoch_midway:
            super().reset()

    def on_run_start(self, data_fetcher: Any) -> None:
        run = self._ring
        run.batches.start_epoch(data_fetcher)
        start: Callable[[Any], None] = super().on_run_start
        run.fit.resume.open_epoch(data_fetcher, lambda: run.loaders.open(data_fetcher, start))

    def advance(self, data_fetcher: Any) -> None:
        run, fit = self._ring, self._ring.fit
        completed, step = self.batch_progress.total.completed, self._batches_that_stepped
        with run.profile.batch(step), fit.points.training_batch():
            run.signals.stop_if_agreed()
            with run.batches.serving() as source:
                super().advance(source)
        if self.batch_progress.total.completed > completed:  # not if a resumed run only validates
            run.profile.end_batch(step, stepped=not self._should_accumulate())

    def on_advance_end(self, data_fetcher: Any) -> None:
        with self._ring.fit.points.ending_batch(data_fetcher):
            super().on_advance_end(data_fetcher)

    def _broadcast_sigterm_tensor(self) -> None:
        """Signals ride with the step's record. Lightning's call hears only rank 0's."""

    def _get_monitor_value(self, key: str) -> float | None:
        return self._ring.logs.monitor_value(lambda: self.trainer.callback_metrics.get(key))

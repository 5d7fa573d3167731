"""Lightning's fit loop and epoch loop, with the ring's step, resume points and profile in them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from lightning.pytorch.loops import fit_loop

from lightning_ringstrategy.checkpoint.format import Stage
from lightning_ringstrategy.parallel.record import Occasion
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals
from lightning_ringstrategy.strategy.loops.hooks import has_hooks_between_epochs
from lightning_ringstrategy.strategy.loops.lengths import counting_by_longest
from lightning_ringstrategy.strategy.loops.lr_finder import undoing_trial
from lightning_ringstrategy.strategy.loops.resume.interrupted_saves import LOSSES
from lightning_ringstrategy.strategy.loops.resume.points import ResumePoint


class FitLoop(internals.Extension, internals.FitLoop):
    _setting_up = _has_epoch_hooks = False

    @property
    def skip(self) -> bool:
        """A fit that goes on after its last step has its last hooks to run."""
        return not self._ring.fit.resume.goes_on and super().skip

    @property
    def done(self) -> bool:
        run = self._ring
        return not (run.is_training and run.fit.resume.owes_end_of_epoch) and super().done

    def run(self) -> None:
        fit = self._ring.fit
        fit.step.policy.after_hooks()
        fit.decisions.vote()
        hooked = self._ring.exchange.gather(has_hooks_between_epochs(self.trainer), "starts a fit")
        with Patches() as patches, undoing_trial(self._ring):
            patches.set(self, "_has_epoch_hooks", any(hooked))
            with fit.resume.running(), fit.sharding.splitting():
                super().run()
            fit.step.policy.after_last_hooks()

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

    def on_run_start(self) -> None:
        with self._agreeing(on_model=True):
            super().on_run_start()
        if self._ring.recovery and self._ring.fit.resume.goes_on:
            self._ring.recovery.carry_on(self._ring)

    def on_advance_start(self) -> None:
        if self._ring.fit.resume.start_epoch():
            agreeing = self._agreeing(on_model=self._has_epoch_hooks)
            with agreeing, self._ring.fit.epoch_hooks.starting():
                super().on_advance_start()

    def on_advance_end(self) -> None:
        fit = self._ring.fit
        self._ring.sums.log_the_rest()
        agreeing = self._agreeing(on_model=self._has_epoch_hooks)
        with fit.points.ending_epoch(), agreeing, self._ring.logs.ending_epoch():
            try:
                super().on_advance_end()
            except LOSSES:
                if self._ring.recovery:
                    _log_epoch_if_it_stands(self.trainer, fit.points.latest)
                raise

    def on_run_end(self) -> None:
        self._ring.fit.step.policy.finish()
        super().on_run_end()

    @contextmanager
    def _agreeing(self, *, on_model: bool) -> Iterator[None]:
        """Around hooks that may stop the fit, or change the model at random."""
        fit = self._ring.fit
        if on_model:
            fit.step.policy.before_hooks()
        yield
        fit.step.policy.after_hooks()
        fit.decisions.vote()


class EpochLoop(internals.Extension, internals.EpochLoop):
    def reset(self) -> None:
        if not self._ring.fit.resume.enters_epoch_midway:
            super().reset()

    def on_run_start(self, data_fetcher: Any) -> None:
        run = self._ring
        run.batches.start_epoch(data_fetcher)
        start: Callable[[Any], None] = super().on_run_start
        run.fit.resume.open_epoch(data_fetcher, lambda: run.loaders.open(data_fetcher, start))
        run.batches.follow(run.loaders.opening["start"])

    def advance(self, data_fetcher: Any) -> None:
        run, fit = self._ring, self._ring.fit
        completed, step = self.batch_progress.total.completed, self._batches_that_stepped
        in_window = self.batch_progress.current.ready % self.trainer.accumulate_grad_batches
        if run.recovery and not in_window:
            run.recovery.admit_if_agreed(run)
        with run.profile.batch(step), fit.points.training_batch():
            run.signals.stop_if_agreed()
            with run.batches.serving() as source, self._ending_epoch_together():
                try:
                    super().advance(source)
                except LOSSES:
                    if run.recovery:
                        _end_batch_if_it_stands(self.trainer)
                    raise
        if self.batch_progress.total.completed > completed:  # not if a resumed run only validates
            run.profile.end_batch(step, stepped=not self._should_accumulate())

    def on_advance_end(self, data_fetcher: Any) -> None:
        fit, trainer = self._ring.fit, self.trainer
        fit.step.end_batch()
        wish, trainer.should_stop = trainer.should_stop, False
        validates, trainer.should_stop = self._should_check_val_fx(data_fetcher), wish
        # A rank may go to the vote alone only if the others' next blocking call is an exchange.
        fetches_itself = isinstance(data_fetcher, internals.IterFetcher)
        buffers, synchronous = fit.step.buffers, fit.step.policy.reduces_gradients
        may_block = buffers.has_hooks and (fetches_itself or (synchronous and buffers.may_block))
        may_block |= fit.step.warm_up_has_ended
        if validates or may_block or self._is_training_done:
            fit.decisions.vote()
        else:
            fit.decisions.vote_if_wished(has_posted=fit.step.posts)
        validates |= trainer.should_stop and self._should_check_val_fx(data_fetcher)
        with fit.points.ending_batch(data_fetcher):
            super().on_advance_end(data_fetcher)
            if validates:
                fit.step.policy.after_hooks()
                fit.decisions.vote()
        fit.decisions.validation_is_due = False
        fit.decisions.put_off()

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        trainer: Any = self.trainer
        if internals.seconds_between_validations(trainer) is None or self._ring.exchange.size == 1:
            return super()._should_check_val_fx(data_fetcher)
        with Patches() as patches:
            interval = 0 if self._ring.fit.decisions.validation_is_due else math.inf
            patches.set(trainer, "_val_check_time_interval", interval)
            return super()._should_check_val_fx(data_fetcher)

    @contextmanager
    def _ending_epoch_together(self) -> Iterator[None]:
        total: Any = self.batch_progress.total
        unstarted = total.ready - total.started
        try:
            yield
        except StopIteration:
            if total.ready - total.started > unstarted:
                self._ring.agreement.agree(Occasion.EPOCH_CUT)
            raise

    def _broadcast_sigterm_tensor(self) -> None:
        """Signals ride with the step's record. Lightning's call hears only rank 0's."""

    def _get_monitor_value(self, key: str) -> float | None:
        return self._ring.logs.monitor_value(lambda: self.trainer.callback_metrics.get(key))


def _end_batch_if_it_stands(trainer: Any) -> None:
    """The module's last hook has met the fault. The saves and the loggers' row come after it."""
    batches = trainer.fit_loop.epoch_loop.batch_progress.current
    if batches.ready == batches.processed > batches.completed:
        with suppress(*LOSSES):
            trainer._logger_connector.on_batch_end()
            trainer._logger_connector.update_train_step_metrics()


def _log_epoch_if_it_stands(trainer: Any, point: ResumePoint | None) -> None:
    """Its hooks have run, so the next run does not come back for its row."""
    if point and point.position.stage == Stage.EPOCH_HOOKS_RUN:
        loop, connector = trainer.fit_loop.epoch_loop, trainer._logger_connector
        with suppress(*LOSSES), Patches() as patches:
            patches.set(loop, "_batches_that_stepped", loop._batches_that_stepped - 1)
            connector.log_metrics(connector.metrics["log"])

"""What a run does between callbacks' hooks, where Lightning has no method to override."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import (
    Checkpoint,
    LearningRateFinder,
    ModelSummary,
    StochasticWeightAveraging,
)
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_ringstrategy.backend.group import current_fault
from lightning_ringstrategy.errors import RingError, summary
from lightning_ringstrategy.packages import is_lightnings
from lightning_ringstrategy.parallel.functional import step_state
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals, lr_finder
from lightning_ringstrategy.strategy.loops.resume.interrupted_saves import LOSSES
from lightning_ringstrategy.strategy.sharding import unless_state_is_lost

if TYPE_CHECKING:
    from lightning_ringstrategy.strategy.run import Run

_BETWEEN_STEPS = (
    *("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping"),
    *("optimizer_step", "on_loss_aggregated", "lr_scheduler_step", "on_train_batch_end"),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
    "on_train_batch_start",
)
_BETWEEN_EPOCHS = ("on_train_epoch_end", "on_train_epoch_start")
_SEE_ROWS = ("on_train_batch_start", "on_train_batch_end")
_MAY_SAVE = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")
_SEE_PREDICTIONS = (
    *("on_predict_batch_end", "on_predict_epoch_end", "on_predict_end"),
    *("write_on_batch_end", "write_on_epoch_end"),
)
_OF_NO_ROWS = ArithmeticError, LookupError, RuntimeError, ValueError, AttributeError

Guard = Callable[[object], AbstractContextManager[object]]


class CallbackHooks:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self._trainer: Any = run.trainer
        self._waiting: Callable[[], None] | None = None
        self._excusing = False
        run.patches.wrap(internals.call, "_call_callback_hooks", self._call)
        module, hooks = run.trainer.lightning_module, ("on_train_batch_end", "on_validation_end")
        # Otherwise what the module does in its own hook, such as an average of the weights, is
        # missing from the checkpoint and never made up for. Lightning does so at an epoch's end.
        self._saves_late = [hook for hook in hooks if run.is_fit and is_overridden(hook, module)]

    def catch_up(self) -> None:
        """Runs the checkpoint callbacks that have waited for the module's hook."""
        waiting, self._waiting = self._waiting, None
        if waiting:
            waiting()

    def excuse_empty_epoch(self, patches: Patches) -> None:
        """For an epoch that was resumed after its last batch, whose end Lightning would leave out.

        A hook that sums up a list of the epoch's outputs finds it empty, and would fail every
        restart.
        """
        patches.set(self, "_excusing", True)
        patches.wrap(self._trainer.lightning_module, "on_train_epoch_end", self._excused)

    def sit_out(self, patches: Patches) -> None:
        """For a batch of which this rank has no rows. Hooks that look at them may fail."""
        module = self._trainer.lightning_module
        patches.set(module, "_on_before_batch_transfer", lambda batch, **_: batch)
        for hook in _SEE_ROWS:
            patches.wrap(module, hook, self._excused)
        self._run.metrics.sit_out(patches)

    def _excused(self, hook: Callable[..., Any], *args: Any) -> Any:
        with _Excuse(self._trainer, hook):
            return hook(*args)
        return None

    def _call(
        self, call: Callable[..., None], trainer: pl.Trainer, hook: str, *args: Any, **kwargs: Any
    ) -> None:
        run = self._run
        if trainer is not self._trainer:
            return call(trainer, hook, *args, **kwargs)
        if monitoring := kwargs.get("monitoring_callbacks"):  # checkpointing and early stopping
            run.logs.share()
        elif hook in ("on_validation_batch_end", "on_test_batch_end"):
            # As in training, a hook may expect a key from the first batch on.
            in_step = not isinstance(trainer._evaluation_loop._data_fetcher, internals.IterFetcher)
            if trainer._logger_connector._first_loop_iter and in_step and not run.idle.any:
                run.logs.share()
        elif hook == "on_train_batch_end":
            with run.fit.step.late_calls():
                run.logs.share_if_awaited()
            if lr_finder.is_trial(trainer):
                args = lr_finder.with_global_loss(run, args[0]), *args[1:]

        is_idle = step_state.idle and hook in _SEE_ROWS
        excuse: Guard = partial(_Excuse, trainer) if is_idle else nullcontext
        if hook == "on_exception":
            run.signals.take_ctrl_c()  # which Lightning has just set to be ignored
            self._call_each(_any, hook, *args, guard=lambda _: unless_state_is_lost())
        elif hook in self._saves_late and trainer.checkpoint_callbacks:
            self._call_each(lambda callback: not _saves(callback), hook, *args, guard=excuse)
            self._waiting = partial(self._call_each, _saves, hook, *args)
        elif hook == "on_train_epoch_start":
            run.fit.epoch_hooks.start(partial(self._call_each, hook=hook))
        elif hook == "on_train_epoch_end" and not monitoring:
            excuse = partial(_Excuse, trainer) if self._excusing else nullcontext
            run.fit.epoch_hooks.end(
                lambda due: self._call_each(
                    lambda x: not _monitors(x) and due(x), hook, guard=excuse
                )
            )
        elif hook == "on_train_epoch_end" and (self._excusing or run.recovery):
            excuse = partial(_Excuse, trainer) if self._excusing else nullcontext
            self._call_each(_monitors, hook, guard=excuse)
            if run.recovery:
                run.fit.points.now()  # so that a loss from here on does not repeat the hooks
        elif hook == "on_fit_start" and run.recovery and run.recovery.has_checkpoint:
            self._call_each(lambda x: not isinstance(x, LearningRateFinder | ModelSummary), hook)
        elif is_idle or (run.recovery and hook in _MAY_SAVE):
            self._call_each(_any, hook, *args, guard=excuse)
        else:
            call(trainer, hook, *args, **kwargs)

        if run.is_fit and hook in ("on_validation_epoch_start", "on_train_end"):
            averages = internals.WeightAveraging | StochasticWeightAveraging
            callbacks = trainer.callbacks
            run.fit.step.policy.realign(swapped=any(isinstance(x, averages) for x in callbacks))

    def _call_each(
        self, chosen: Callable[[object], bool], hook: str, *args: Any, guard: Guard = nullcontext
    ) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        before, module._current_fx_name = module._current_fx_name, hook
        for callback in (each for each in trainer.callbacks if chosen(each)):
            method, label = getattr(callback, hook), f"[Callback]{callback.state_key}.{hook}"
            if callable(method):
                with trainer.profiler.profile(label), guard(method):
                    if self._run.recovery and hook in _MAY_SAVE:
                        self._call_despite_loss(callback, hook, trainer, module, *args)
                    else:
                        method(trainer, module, *args)
        module._current_fx_name = before

    def _call_despite_loss(self, callback: object, hook: str, *args: Any) -> None:
        """A batch whose step was made is not repeated, so the other hooks must still see it."""
        try:
            if _monitors(callback):
                self._run.interrupted_saves.run_hook(getattr(callback, hook), *args)
            else:
                getattr(callback, hook)(*args)
        except LOSSES:
            if hook != "on_train_batch_end" or current_fault() is None:
                raise


def has_hooks_between_steps(trainer: Any) -> bool:
    """Whether any code of the user's runs between a backward pass and the next forward pass."""
    return _has_hooks(trainer, _BETWEEN_STEPS)


def has_hooks_between_epochs(trainer: Any) -> bool:
    is_swa = (isinstance(each, StochasticWeightAveraging) for each in trainer.callbacks)
    return any(is_swa) or _has_hooks(trainer, _BETWEEN_EPOCHS)


def has_loss_hook(trainer: Any) -> bool:
    return _has_hooks(trainer, ("on_loss_aggregated",))


def has_hooks_on_predictions(trainer: Any) -> bool:
    return _has_hooks(trainer, _SEE_PREDICTIONS)


def _has_hooks(trainer: Any, names: tuple[str, ...]) -> bool:
    owners = trainer.lightning_module, trainer.datamodule, *trainer.callbacks
    hooks = (getattr(owner, name, None) for owner in owners for name in names)
    homes = (getattr(hook, "__module__", None) for hook in hooks if hook is not None)
    return not all(map(is_lightnings, homes))


class _Excuse:
    def __init__(self, trainer: pl.Trainer, hook: object) -> None:
        self._trainer, self._hook = trainer, hook

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        saves = _saves(getattr(self._hook, "__self__", None))
        if saves or not isinstance(error, Exception) or isinstance(error, RingError):
            return False
        name, trainer = getattr(self._hook, "__qualname__", "a hook"), self._trainer
        if not step_state.idle:
            rank_zero_warn(
                f"The rest of {name} is left out for epoch {trainer.current_epoch}, which was "
                f"resumed after its last batch: {summary(error)}. Keep what the hook needs in "
                "on_save_checkpoint."
            )
        elif isinstance(error, _OF_NO_ROWS):
            warnings.warn(
                f"The rest of {name} is left out on rank {trainer.global_rank}, which has no rows "
                f"of this batch: {summary(error)}. With drop_last=True, every rank has rows.",
                stacklevel=1,
            )
        else:
            return False
        return True


def _any(callback: object) -> bool:
    return True


def _saves(callback: object) -> bool:
    return isinstance(callback, Checkpoint)


def _monitors(callback: object) -> bool:
    return isinstance(callback, Checkpoint | pl.callbacks.EarlyStopping)

"""Lightning's connectors for checkpoints and signals, and its `save_checkpoint`."""

import signal
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.plugins.environments import SLURMEnvironment

from lightning_ringstrategy.backend.group import current_fault
from lightning_ringstrategy.checkpoint.locations import can_search
from lightning_ringstrategy.errors import MismatchError, RingError
from lightning_ringstrategy.launch.rank_states import this_rank
from lightning_ringstrategy.launch.stop_request import not_ended_by_sigterm
from lightning_ringstrategy.parallel.record import ALL_SAVE
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals
from lightning_ringstrategy.strategy.loops.lr_finder import readable_here
from lightning_ringstrategy.versions import add_note


class CheckpointConnector(internals.Extension, internals.CheckpointConnector):
    def _parse_ckpt_path(
        self, state_fn: Any, ckpt_path: Any, model_provided: bool, model_connected: bool
    ) -> Any:
        """The ranks settle what "last" is once they have met, unless they cannot read the files."""
        if can_search(self.trainer):
            if ckpt_path == "last":
                return ckpt_path
            # Lightning would resume unasked from any requeued job's file.
            unasked = ckpt_path is None and state_fn == "fit" and SLURMEnvironment.detect()
            if unasked and self._hpc_resume_path:
                return "hpc"
        return super()._parse_ckpt_path(state_fn, ckpt_path, model_provided, model_connected)

    def resume_start(self, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        resume, recovery = super().resume_start, self._ring.recovery
        if recovery and not self._ring.is_training and recovery.has_checkpoint:
            self._ckpt_path, self._loaded_checkpoint = None, recovery.load_checkpoint()
            return self._ring.ownership.go_on(self._loaded_checkpoint)
        weights_only = next(iter((*args, *kwargs.values())), internals.DEFAULT_WEIGHTS_ONLY)
        with readable_here(self._ring, checkpoint_path) as path:
            self._ring.ownership.load(path, weights_only, lambda x: resume(x, *args, **kwargs))

    def restore_training_state(self) -> None:
        super().restore_training_state()
        if self._ring.is_fit:
            self._ring.fit.resume.load(self._loaded_checkpoint, self._ckpt_path)


class SignalConnector(internals.Extension, internals.SignalConnector):
    """Lightning's handlers communicate, which would land between any two of this rank's calls."""

    def register_signal_handlers(self) -> None:
        if self._ring.recovery:
            self._ring.recovery.hand_over_signals()
        super().register_signal_handlers()

    @property
    def _sigterm_notifier_fn(self) -> Callable[..., None]:
        return self._ring.signals.on_signal

    @property
    def _slurm_sigusr_handler_fn(self) -> Callable[..., None]:
        return self._ring.signals.on_requeue

    def act(self, stop_signal: int, requeue_signal: int) -> None:
        """On every rank, once they have agreed on a signal."""
        self._ring.logs.share()
        if requeue_signal:
            super()._slurm_sigusr_handler_fn(requeue_signal, None)  # type: ignore[arg-type]
        self.received_sigterm = stop_signal == signal.SIGTERM


def guard_saves(trainer: pl.Trainer) -> None:
    """For good, as a script goes on to save after its run. The Trainer can still be pickled."""
    users = vars(trainer).get("save_checkpoint")
    if getattr(users, "func", None) is not _save_checkpoint:
        Patches().set(trainer, "save_checkpoint", partial(_save_checkpoint, trainer, users))


def _save_checkpoint(trainer: Any, users: Any, /, *args: Any, **kwargs: Any) -> None:
    """A launcher waits for it. A hook in the parent must not overwrite what its ranks saved."""
    if trainer.strategy._is_untrained_copy:
        return
    run = trainer.strategy.run
    weights_only = args[1] if len(args) > 1 else kwargs.get("weights_only")
    swaps = run.fit.swaps.undone() if run and run.is_training and not weights_only else None
    path = args[0] if args else kwargs.get("filepath")
    noted = run and run.interrupted_saves.saving(path, weights_only=bool(weights_only))
    with this_rank.saving(), not_ended_by_sigterm(), swaps or nullcontext(), noted or nullcontext():
        if run and run.is_training and run.surely_in_step():
            _compare_replicas(run)
        (users or partial(type(trainer).save_checkpoint, trainer))(*args, **kwargs)


def _compare_replicas(run: Any) -> None:
    try:
        run.fit.step.policy.before_save()
    except RingError as error:
        if current_fault() is None:
            raise
        if isinstance(error, MismatchError):
            add_note(error, ALL_SAVE)
            raise
        # A rank is lost. The save's barrier raises that, once the file is written.

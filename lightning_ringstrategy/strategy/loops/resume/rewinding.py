"""Readies a Trainer whose fit has been cut short to start it again in the same process."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.trainer.states import RunningStage

from lightning_ringstrategy.strategy.loops.resume.owners import hook_owners


class GrowingLists:
    """Lists of the module and the callbacks, such as outputs for the epoch's end.

    What a batch or a validation has added is taken out again, if that is to be repeated.
    """

    def __init__(self, trainer: Any, *, watch: bool) -> None:
        self._owners = list(map(vars, hook_owners(trainer).values())) if watch else []
        self._lengths: list[tuple[list[Any], int]] = []

    def note(self) -> None:
        lists = (x for owner in self._owners for x in owner.values() if type(x) is list)
        self._lengths = [(each, len(each)) for each in lists]

    def take_back(self) -> None:
        for each, length in self._lengths:
            del each[length:]


def rewind(trainer: Any) -> None:
    """Ends the run, and undoes what no checkpoint would overwrite."""
    module, epoch_loop = trainer.lightning_module, trainer.fit_loop.epoch_loop
    if trainer.validating or trainer.sanity_checking:
        epoch_loop.val_loop._module_mode.restore(module)
    for parameter, flag in module._param_requires_grad_state.items():
        parameter.requires_grad_(flag)
    module._param_requires_grad_state, module._current_fx_name = {}, None
    trainer.training = True
    trainer._teardown()
    for loop in epoch_loop, epoch_loop.val_loop:
        loop._results.clear()
    if bar := trainer.progress_bar_callback:
        bar.teardown(trainer, module, "fit")
        for each in vars(bar).values():
            if isinstance(each, Tqdm):
                each.close()
    for callback in trainer.callbacks:
        if isinstance(callback, Timer):  # its saved state has the time so far
            callback._start_time[RunningStage.TRAINING] = None
        if isinstance(callback, ModelCheckpoint):  # they decide on collectives, and may differ
            callback._last_global_step_saved, callback._last_checkpoint_saved = 0, ""
            callback._defer_save_until_validation = False


def take_over_logs(trainer: Any, step: int) -> None:
    """On a new rank 0, whose CSVLogger would delete the old one's file from a shared folder."""
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger) and logger._experiment is None:
            file = Path(logger.log_dir, "metrics.csv")
            with suppress(FileNotFoundError):
                file.rename(file.with_name(f"metrics-until-step={step}.csv"))

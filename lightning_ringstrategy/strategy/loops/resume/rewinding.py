"""Readies a Trainer whose fit has been cut short to start it again in the same process."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, StochasticWeightAveraging, Timer
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.trainer.states import RunningStage
from torch import Tensor

from lightning_ringstrategy.data.randomness import Generators
from lightning_ringstrategy.strategy.loops.internals import WeightAveraging
from lightning_ringstrategy.strategy.loops.resume.interrupted_saves import model_checkpoints
from lightning_ringstrategy.strategy.loops.resume.owners import hook_owners

_NUMBERS = int, float, Tensor
# Their numbers tell of files, clocks and averages, which are not taken back.
_STANDING = Checkpoint | ProgressBar | Timer | StochasticWeightAveraging | WeightAveraging
_OF_SAVES = "_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation"


class Tallies:
    """Lists and numbers of the module and the callbacks, such as outputs for the epoch's end.

    What a batch or a validation has added is taken out again, if that is to be repeated.
    """

    def __init__(self, trainer: Any, *, watch: bool) -> None:
        owners = hook_owners(trainer).values() if watch else ()
        self._owners = [vars(each) for each in owners if not isinstance(each, _STANDING)]
        self._copies: list[dict[str, Any]] = []
        self._lengths: list[tuple[list[Any], int]] = []

    def note(self) -> None:
        self._copies = list(map(dict.copy, self._owners))
        lists = (x for owner in self._owners for x in owner.values() if type(x) is list)
        self._lengths = [(each, len(each)) for each in lists]

    def take_back(self) -> None:
        for each, length in self._lengths:
            del each[length:]
        for owner, copy in zip(self._owners, self._copies, strict=False):
            for name, value in copy.items():
                if type(value) in _NUMBERS and type(owner.get(name)) in _NUMBERS:
                    owner[name] = value


@dataclass(frozen=True, kw_only=True)
class Unsaved:
    """What a fit has set that no checkpoint holds, and that all ranks must have alike."""

    window: int  # of accumulation
    ckpt_path: Any  # which a ModelCheckpoint never removes
    saves: dict[str, dict[str, Any]]  # by each one's `state_key`

    @classmethod
    def of(cls, trainer: Any) -> "Unsaved":
        saves = {
            each.state_key: {name: x for name, x in vars(each).items() if name in _OF_SAVES}
            for each in model_checkpoints(trainer)
        }
        return cls(window=trainer.accumulate_grad_batches, ckpt_path=trainer.ckpt_path, saves=saves)

    def restore(self, trainer: Any) -> None:
        trainer.accumulate_grad_batches = self.window
        trainer._checkpoint_connector._ckpt_path = self.ckpt_path
        for each in model_checkpoints(trainer):
            vars(each).update(self.saves.get(each.state_key, {}))


class Rewinder:
    """It is made as the fit starts, and every later run then starts as the first did."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._generators = trainer, Generators(torch.device("cpu"))
        self._random = self._generators.capture()  # `setup` may split the data by it
        self._window = trainer.accumulate_grad_batches
        self._folders = [(each, each.dirpath) for each in model_checkpoints(trainer)]

    def rewind(self) -> None:
        """Ends the run, and undoes what no checkpoint would overwrite."""
        trainer = self._trainer
        module, epoch_loop = trainer.lightning_module, trainer.fit_loop.epoch_loop
        if trainer.validating or trainer.sanity_checking:
            epoch_loop.val_loop._module_mode.restore(module)
        for parameter, flag in module._param_requires_grad_state.items():
            parameter.requires_grad_(flag)
        module._param_requires_grad_state, module._current_fx_name = {}, None
        trainer.training = True
        trainer._teardown()
        trainer.accumulate_grad_batches = self._window
        for loop in epoch_loop, epoch_loop.val_loop:
            loop._results.clear()
        if scaler := getattr(trainer.precision_plugin, "scaler", None):
            vars(scaler).get("_per_optimizer_states", {}).clear()  # it may have unscaled
        if bar := trainer.progress_bar_callback:
            bar.teardown(trainer, module, "fit")
            for each in vars(bar).values():
                if isinstance(each, Tqdm):
                    each.close()
        for callback in trainer.callbacks:
            if isinstance(callback, Timer):  # its saved state has the time so far
                callback._start_time[RunningStage.TRAINING] = None
            if isinstance(callback, StochasticWeightAveraging):
                _rewind_swa(callback, trainer.fit_loop)
        for callback, own in self._folders:  # `setup` has given all rank 0's
            callback.dirpath = own

    def restore_generators(self) -> None:
        self._generators.restore(self._random)


def _rewind_swa(swa: StochasticWeightAveraging, loop: Any) -> None:
    """It adds an epoch for batch norm as a fit starts, and makes its scheduler only once."""
    loop.max_epochs, loop._skip_backward = vars(swa).get("_max_epochs", loop.max_epochs), False
    swa.reset_momenta()
    swa._initialized, swa._swa_scheduler, swa.n_averaged, swa.momenta = False, None, None, {}


def take_over_logs(trainer: Any, step: int) -> None:
    """On a new rank 0, whose CSVLogger would delete the old one's file from a shared folder."""
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger) and logger._experiment is None:
            file = Path(logger.log_dir, "metrics.csv")
            with suppress(FileNotFoundError):
                file.rename(file.with_name(f"metrics-until-step={step}.csv"))

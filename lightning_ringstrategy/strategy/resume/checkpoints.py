"""What the strategy does about checkpoints, during runs and between them."""

import socket
import sys
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_ringstrategy.backend.group import current_fault
from lightning_ringstrategy.checkpoint.command import Command
from lightning_ringstrategy.checkpoint.emergency import emergency_of
from lightning_ringstrategy.checkpoint.folder import Folder
from lightning_ringstrategy.checkpoint.format import KEY, Entry, name_job
from lightning_ringstrategy.checkpoint.job import Job
from lightning_ringstrategy.checkpoint.saving import Standing, together
from lightning_ringstrategy.errors import MismatchError, RingError, summary
from lightning_ringstrategy.launch.signals import stopped_together
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.replicas import Replicas
from lightning_ringstrategy.parallel.settings import TrainingSettings
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops.logging import NamedLogging
from lightning_ringstrategy.strategy.loops.replay import ReplayedTraining
from lightning_ringstrategy.strategy.resume.averaging import Swaps
from lightning_ringstrategy.strategy.resume.exact import ExactResume
from lightning_ringstrategy.strategy.resume.loaders import Loaders
from lightning_ringstrategy.strategy.resume.ownership import Ownership
from lightning_ringstrategy.strategy.resume.rescue import Rescue
from lightning_ringstrategy.strategy.training import Training

_SHARDED = (
    "with shard_optimizer a lost rank takes its part of the optimizer's state along, so recovery "
    "uses the last periodic checkpoint"
)


@dataclass(kw_only=True)
class _Fit:
    resume: ExactResume
    swaps: Swaps
    rescue: Rescue | None  # with an EmergencyCheckpoint, and an optimizer that is not sharded
    folder: Folder | None = None  # with an EmergencyCheckpoint, once the job is known


class Checkpoints:
    """Between runs it can be pickled."""

    def __init__(self) -> None:
        self._ownership = Ownership(Command.current())
        self._loaders: Loaders | None = None
        self._fit: _Fit | None = None
        self._final: Standing | None = None  # of the last fit, for a checkpoint made after it
        self._inherited: Entry | None = None  # the same, if that fit has trained nothing

    def start_run(
        self,
        patches: Patches,
        trainer: pl.Trainer,
        exchange: Exchange,
        replay: ReplayedTraining,
    ) -> None:
        self._ownership.start_run(patches, trainer, exchange)
        if trainer.state.fn == "fit":  # already, as a `setup` hook may have the loaders made
            patches.set(self, "_loaders", Loaders(patches, trainer, replay))

    def start_fit(
        self,
        patches: Patches,
        trainer: pl.Trainer,
        replicas: Replicas,
        settings: TrainingSettings,
        training: Training,
        logging: NamedLogging,
        replay: ReplayedTraining,
    ) -> None:
        assert self._loaders is not None
        resume = ExactResume(
            patches, trainer, replicas, training.synchronizer, settings, self._loaders
        )
        swaps = Swaps(patches, trainer)
        rescue = None
        callback = None if trainer.fast_dev_run else emergency_of(trainer)  # type: ignore[attr-defined]
        if callback:
            if settings.shard_optimizer:
                rank_zero_info(f"EmergencyCheckpoint saves only on SIGTERM and Ctrl-C: {_SHARDED}.")
            else:
                late_calls = [(training.alignment, "after_step"), (logging, "share")]
                rescue = Rescue(patches, trainer, resume, replicas, settings, replay, late_calls)
        self._fit = fit = _Fit(resume=resume, swaps=swaps, rescue=rescue)

        def open_folder(job: Job) -> None:
            fit.folder = Folder(callback.dirpath, job) if callback else None

        self._ownership.start_fit(patches, trainer, replicas.exchange, open_folder)
        self._final = self._inherited = None
        patches.callback(self._end_fit)

    def start_training(self, trainer: pl.Trainer) -> None:
        folder = self._fit and self._fit.folder
        if folder and (step := max(folder.by_step(), default=0)) > trainer.global_step:
            rank_zero_warn(
                f"This run starts at step {trainer.global_step}, but {folder.path} has this job's "
                f"checkpoint of step {step}, which ckpt_path='last' prefers if it is whole. To "
                "start a new job, give it a name in LIGHTNING_RING_JOB."
            )

    def complete(self, checkpoint: dict[str, Any], trainer: pl.Trainer, *, in_step: bool) -> None:
        """Adds our entry. Every rank calls it, unless they are not `in_step`."""
        if "optimizer_states" in checkpoint and "loops" in checkpoint:
            fit = self._fit
            # Rank 0's host may be the one that is lost, and no rank could then save alone.
            copied = fit and fit.rescue is None and in_step and fit.folder
            self._add_entry(checkpoint, trainer, in_step=in_step, keep=bool(copied))
            if copied and KEY in checkpoint:
                _keep(copied, checkpoint)
        if job := self._ownership.job:
            name_job(checkpoint, job.record())

    def can_go_back(self) -> bool:
        """Whether this rank could give up its step now, and save the last one exactly."""
        rescue = self._fit.rescue if self._fit else None
        return rescue is not None and rescue.can_go_back_exactly()

    def rescue(self, error: BaseException, trainer: pl.Trainer) -> None:
        """As a run ends in `error`, which nothing here may hide."""
        fit = self._fit
        # After ranks have disagreed, the weights may be what is wrong.
        if fit is None or fit.folder is None or isinstance(error, MismatchError):
            return
        try:
            checkpoint = self._last_step(fit, error, trainer)
            if isinstance(checkpoint, str):
                outcome = f"saves no emergency checkpoint: {checkpoint}"
            else:
                outcome = f"has saved step {trainer.global_step} in {_keep(fit.folder, checkpoint)}"
        except Exception as failure:
            outcome = f"could not save an emergency checkpoint: {summary(failure)}"
        print(f"Rank {trainer.global_rank} ({socket.gethostname()}) {outcome}.", file=sys.stderr)

    def _last_step(
        self, fit: _Fit, error: BaseException, trainer: pl.Trainer
    ) -> dict[str, Any] | str:
        fit.swaps.undo()
        dump = trainer._checkpoint_connector.dump_checkpoint
        if stopped_together(error, trainer):
            try:
                checkpoint = dump(weights_only=False)
                self._add_entry(checkpoint, trainer, in_step=True, keep=True)
                if current_fault() is None:
                    return checkpoint
            except RingError:
                pass
        if fit.rescue is None:
            return _SHARDED
        entry = fit.rescue.go_back()
        if isinstance(entry, str):
            return entry
        with Patches() as patches:
            # The strategy's own would first ask the other ranks.
            module = trainer.lightning_module
            patches.set(trainer.strategy, "lightning_module_state_dict", module.state_dict)
            return dump(weights_only=False) | {KEY: entry}

    def _add_entry(
        self, checkpoint: dict[str, Any], trainer: pl.Trainer, *, in_step: bool, keep: bool
    ) -> None:
        standing = self._fit.resume.standing() if self._fit else self._final
        if standing and standing.place.step != checkpoint["global_step"]:
            standing = None
        standing = standing and standing.with_optimizers(checkpoint["optimizer_states"])
        entry = standing and standing.alone(trainer.global_rank, trainer.world_size)
        if in_step and (self._fit or standing) and (group := dist.group.WORLD):
            try:
                exchange = Exchange(group, trainer.strategy.root_device)
                entry = together(standing, exchange, keep=keep or trainer.is_global_zero)
            except RingError:
                if current_fault() is None:  # else the barrier raises it, once the file is written
                    raise
        inherited = self._fit.resume.inherited if self._fit else self._inherited
        if not entry and inherited and inherited["place"]["step"] == checkpoint["global_step"]:
            entry = inherited
        if entry:
            checkpoint[KEY] = entry

    def _end_fit(self) -> None:
        fit, self._fit = self._fit, None
        self._final = fit.resume.standing(fit.resume.marks.latest) if fit else None
        self._inherited = fit.resume.inherited if fit and not self._final else None


def _keep(folder: Folder, checkpoint: dict[str, Any]) -> object:
    name_job(checkpoint, folder.job.record())
    return folder.keep(checkpoint["global_step"], lambda file: torch.save(checkpoint, file))

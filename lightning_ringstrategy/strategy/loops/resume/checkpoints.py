"""Adds our entry to checkpoints, during runs and between them, and saves when a run fails."""

import socket
import sys
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist

from lightning_ringstrategy.backend.group import current_fault
from lightning_ringstrategy.checkpoint.command import Command
from lightning_ringstrategy.checkpoint.folder import Folder
from lightning_ringstrategy.checkpoint.format import KEY, Entry, name_job
from lightning_ringstrategy.checkpoint.history import FITS
from lightning_ringstrategy.checkpoint.job import Job
from lightning_ringstrategy.checkpoint.saving import FitState, together
from lightning_ringstrategy.errors import MismatchError, RingError, summary
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.record import Occasion

if TYPE_CHECKING:
    from lightning_ringstrategy.strategy.run import Run

SHARDED = (
    "with shard_optimizer a lost rank takes its part of the optimizer's state along, so recovery "
    "uses the last periodic checkpoint"
)


class Checkpoints:
    """It lasts as long as its strategy, and can be pickled."""

    def __init__(self) -> None:
        self.command = Command.current()
        self.fits = FITS.setdefault(self.command.output_dir, [])  # a spawned rank gets a copy
        self.job: Job | None = None  # of the latest fit
        self.final: FitState | None = None  # the same, for a checkpoint made after it
        self.inherited: Entry | None = None  # in its place, if that fit has trained nothing

    def complete(self, checkpoint: dict[str, Any], trainer: pl.Trainer, run: "Run | None") -> None:
        """Every rank calls it, unless the run has failed on some."""
        if "optimizer_states" in checkpoint and "loops" in checkpoint:
            in_step = run is None or run.surely_in_step()
            fit = run.fit if run and run.is_training else None
            # Rank 0's host may be the one that is lost, and no rank could then save alone.
            copied = fit and fit.emergency is None and in_step and fit.folder
            self._add_entry(checkpoint, trainer, run, in_step=in_step, keep=bool(copied))
            if copied and KEY in checkpoint:
                _keep(copied, checkpoint)
        if self.job:
            name_job(checkpoint, self.job.record())

    def save_on_failure(self, error: BaseException, run: "Run") -> None:
        """As a run ends in `error`, which nothing here may hide."""
        folder, trainer = run.fit.folder if run.is_training else None, run.trainer
        # After ranks have disagreed, the weights may be what is wrong.
        if folder is None or isinstance(error, MismatchError):
            return
        try:
            checkpoint = self.last_step(run)
            if isinstance(checkpoint, str):
                outcome = f"saves no emergency checkpoint: {checkpoint}"
            else:
                outcome = f"has saved step {trainer.global_step} in {_keep(folder, checkpoint)}"
        except Exception as failure:
            outcome = f"could not save an emergency checkpoint: {summary(failure)}"
        print(f"Rank {trainer.global_rank} ({socket.gethostname()}) {outcome}.", file=sys.stderr)

    def last_step(self, run: "Run") -> dict[str, Any] | str:
        """Takes the Trainer back to it. Returns its checkpoint, or why there is none."""
        run.fit.swaps.undo()
        dump = run.trainer._checkpoint_connector.dump_checkpoint
        if run.failure.agreed:
            try:
                checkpoint = dump(weights_only=False)
                self._add_entry(checkpoint, run.trainer, run, in_step=True, keep=True)
                if current_fault() is None:
                    return checkpoint
            except RingError:
                pass
        if run.fit.emergency is None:
            return SHARDED
        entry = run.fit.emergency.go_back()
        if isinstance(entry, str):
            return entry
        with run.failure.alone():
            return dump(weights_only=False) | {KEY: entry}

    def _add_entry(
        self,
        checkpoint: dict[str, Any],
        trainer: pl.Trainer,
        run: "Run | None",
        *,
        in_step: bool,
        keep: bool,
    ) -> None:
        fit, step = run.fit if run and run.is_training else None, checkpoint["global_step"]

        def own_state() -> FitState | None:
            state = fit.resume.state() if fit else self.final
            if state is None or state.position.step != step:
                return None
            return state.with_optimizers(checkpoint["optimizer_states"])

        def alone() -> Entry | None:
            state = own_state()
            return state.alone(trainer.global_rank, trainer.world_size) if state else None

        group = run.exchange.group if run else dist.group.WORLD
        if in_step and group and trainer.world_size > 1 and (fit or own_state()):
            try:
                if run and fit:
                    run.agreement.agree(Occasion.CHECKPOINT)  # for the logged values still held
                exchange = Exchange(group, trainer.strategy.root_device)
                entry = together(own_state(), exchange, keep=keep or trainer.is_global_zero)
            except RingError:
                if current_fault() is None:  # else the barrier raises it, once the file is written
                    raise
                entry = alone()
        else:
            entry = alone()
        inherited = fit.resume.inherited if fit else self.inherited
        if not entry and inherited and inherited["place"]["step"] == step:
            entry = inherited
        if entry:
            checkpoint[KEY] = entry


def _keep(folder: Folder, checkpoint: dict[str, Any]) -> object:
    name_job(checkpoint, folder.job.record())
    return folder.keep(checkpoint["global_step"], lambda file: torch.save(checkpoint, file))

"""Settles which job a run belongs to, and has it load and change only that job's checkpoints."""

import posixpath
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from fsspec.core import url_to_fs
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_ringstrategy.checkpoint import files, history, newest, optimizers, resemblance
from lightning_ringstrategy.checkpoint.checksums import load_whole
from lightning_ringstrategy.checkpoint.emergency import emergency_of
from lightning_ringstrategy.checkpoint.folder import Folder
from lightning_ringstrategy.checkpoint.format import job_record
from lightning_ringstrategy.checkpoint.header import Header, read_header
from lightning_ringstrategy.checkpoint.job import OPTIMIZER, OUTPUTS, TURN, VARIABLE, Job
from lightning_ringstrategy.checkpoint.locations import locations, requeued
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops.resume.checkpoints import Checkpoints

_SEARCHES = "last", "hpc"


class Ownership:
    def __init__(
        self, patches: Patches, trainer: pl.Trainer, exchange: Exchange, checkpoints: Checkpoints
    ) -> None:
        self._patches, self._trainer, self._exchange = patches, trainer, exchange
        self._checkpoints = checkpoints
        self._start: _Start | None = None
        self._going_on: Job | None = None

    def load(self, path: Any, weights_only: bool | None, load: Callable[[Any], None]) -> None:
        """Calls `load` with this rank's path to the checkpoint, if there is one."""
        trainer, exchange = self._trainer, self._exchange
        # A tuner loads again, within the run.
        if self._start is None and (trainer.state.fn == "fit" or path in _SEARCHES):
            self._start = _Start(trainer, path, exchange, self._checkpoints)
        if self._start and path in _SEARCHES:
            load(self._start.find_last(self._patches, trainer, exchange, weights_only))
        elif path:
            load_whole(path, lambda: load(path), exchange)
        else:
            load(path)

    def go_on(self, checkpoint: dict[str, Any]) -> None:
        """In place of `load`, for a fit whose ranks have changed. It stays the job that it was."""
        self._start = _Start(self._trainer, None, self._exchange, self._checkpoints)
        self._going_on = Job.stored(job_record(checkpoint))

    def settle(self) -> Job | None:
        """A fit's job is known once its optimizers are made."""
        if not (start := self._start):
            return None
        trainer = self._trainer
        job = _of_rank_0(self._going_on or start.settle(trainer), self._exchange)
        self._checkpoints.job = start.fit.job = job
        for location in start.locations:
            files.remove_abandoned(location.partial_files(job.tag))
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint) and trainer.is_global_zero:
                self._patches.wrap(callback, "_save_checkpoint", self._set_aside_and_save)
                self._patches.wrap(callback, "_remove_checkpoint", self._remove_if_own)
        return job

    def finish(self) -> None:
        """The run has come to its end."""
        if self._start and self._trainer.state.fn == "fit":
            self._start.fit.last_step = self._trainer.global_step

    def set_aside(self, path: str) -> None:
        """Another job's file of that name, if there is one."""
        if other := self.of_another_job(path):
            system, inner = url_to_fs(path)
            stem, suffix = posixpath.splitext(inner)
            aside = f"{stem}-{other.job.tag if other.job else f'{other.digest:08x}'}{suffix}"
            with suppress(FileNotFoundError):  # its job has just removed it
                system.mv(inner, aside)
                rank_zero_info(f"{path} is not this job's, and is kept as {aside}.")

    def _set_aside_and_save(self, save: Callable[..., None], trainer: Any, path: str) -> None:
        self.set_aside(path)
        save(trainer, path)

    def _remove_if_own(self, remove: Callable[..., None], trainer: Any, path: str) -> None:
        """A ModelCheckpoint takes over the list of files in the checkpoint that it resumes."""
        if not self.of_another_job(path):
            remove(trainer, path)

    def of_another_job(self, path: str) -> Header | None:
        job = self._checkpoints.job
        assert job is not None
        try:
            header = read_header(str(path))
        except Exception:  # a CheckpointIO's own format, or nothing to resume from
            return None
        other = header.job if header else None
        return None if other and other.seed == job.seed and not job.differences(other) else header


class _Start:
    """What a run knows of its job before its optimizers are made."""

    def __init__(
        self, trainer: pl.Trainer, path: object, exchange: Exchange, checkpoints: Checkpoints
    ) -> None:
        command, fits, latest = checkpoints.command, checkpoints.fits, checkpoints.job
        self._path, self._outputs = path, command.outputs.values()
        self.locations = locations(trainer, command)
        places = {posixpath.join(each.folder, each.pattern) for each in self.locations}
        self._ends = {(x.job.tag, x.last_step) for x in fits if x.job.traits[TURN] == ["0"]}
        job = _of_rank_0(Job.of(trainer, command), exchange)
        if trainer.state.fn == "fit":
            self.fit = history.begin(fits, job, trainer, places)
            job = self.fit.job
        elif latest and latest.traits["model"] == job.traits["model"]:
            job = latest
        else:
            job = history.in_latest_turn(fits, job, places)
        self.job = _of_rank_0(job, exchange)

    def find_last(
        self, patches: Patches, trainer: pl.Trainer, exchange: Exchange, weights_only: bool | None
    ) -> str | None:
        found = newest.scan([requeued(trainer)] if self._path == "hpc" else self.locations)
        fitting = trainer.state.fn == "fit"
        offers = newest.offer(found, trainer, self.job, self._excuses, weights_only)

        def store(best: newest.Offer, write: newest.Writer) -> Path:
            if fitting and best["own"] and (emergency := emergency_of(trainer)):
                folder = Folder(emergency.dirpath, replace(self.job, tag=best["tag"]))
                return folder.keep(best["progress"][0], write)
            path = Path(patches.enter_context(tempfile.TemporaryDirectory()), "last.ckpt")
            files.write_whole(path, write, "")
            return path

        path = newest.agree_on_last(offers, exchange, store, fitting=fitting)
        if path is None and not fitting:
            newest.expect_none_meant(found, exchange)
        return path

    def settle(self, trainer: pl.Trainer) -> Job:
        connector, module = trainer._checkpoint_connector, trainer.lightning_module
        job = self.job.with_optimizers(optimizers.of_trainer(trainer), trainer.world_size)
        loaded, searched = connector._loaded_checkpoint, self._path in _SEARCHES
        earlier = Job.stored(job_record(loaded))
        fits = partial(resemblance.fits_optimizers, loaded, trainer)
        differs = (
            OPTIMIZER in job.differences(earlier)
            if earlier
            else searched and not fits(exactly=False)
        )
        # A module may make its optimizers from what it has loaded, or its last fit has changed.
        restores = is_overridden("on_load_checkpoint", module)
        if (
            differs
            and earlier
            and (earlier.tag == self.fit.follows or (restores and fits(exactly=True)))
        ):
            job = job.with_traits({OPTIMIZER: earlier.traits[OPTIMIZER]})
        elif differs and searched:
            raise ValueError(
                f"ckpt_path='last' found {connector._ckpt_path}, which a job with other optimizer "
                "settings has saved. That shows only now that configure_optimizers has run. Pass "
                "that path to go on from it, or None to start afresh. To keep such jobs apart, "
                f"put the settings into save_hyperparameters, or name each job in {VARIABLE}."
            )
        return job.start(module, None if searched else self._path, earlier)

    def _excuses(self, header: Header) -> set[str]:
        """A moved folder still holds its run, and a finished fit may be asked for again."""
        moved = any(
            Path(header.path).resolve().is_relative_to(Path(x).resolve()) for x in self._outputs
        )
        again = header.job and (header.job.tag, header.progress[0]) in self._ends
        return {trait for trait, holds in ((OUTPUTS, moved), (TURN, again)) if holds}


def _of_rank_0(job: Job, exchange: Exchange) -> Job:
    """A launcher adds to the other ranks' commands, and hosts may differ in their paths."""
    return Job(**exchange.gather(job.record() if exchange.rank == 0 else {}, "names the job")[0])

"""Settles which job a run belongs to, and has it load and change only that job's checkpoints."""

import posixpath
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from fsspec.core import url_to_fs
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info

from lightning_ringstrategy.checkpoint import files, newest, optimizers
from lightning_ringstrategy.checkpoint.checksums import load_whole
from lightning_ringstrategy.checkpoint.emergency import emergency_of
from lightning_ringstrategy.checkpoint.folder import Folder
from lightning_ringstrategy.checkpoint.format import job_record
from lightning_ringstrategy.checkpoint.header import Header, read_header
from lightning_ringstrategy.checkpoint.job import OPTIMIZER, VARIABLE, Job
from lightning_ringstrategy.checkpoint.locations import Location, locations, requeued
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

    def load(self, path: Any, weights_only: bool | None, load: Callable[[Any], None]) -> None:
        """Calls `load` with this rank's path to the checkpoint, if there is one."""
        trainer, exchange, command = self._trainer, self._exchange, self._checkpoints.command
        fitting, latest = trainer.state.fn == "fit", self._checkpoints.job
        # A tuner loads again, within the run.
        if self._start is None and (fitting or path in _SEARCHES):
            job = _of_rank_0(Job.of(trainer, command), exchange)
            if not fitting and latest and latest.traits["model"] == job.traits["model"]:
                job = latest
            self._start = _Start(job, path, locations(trainer, command))
        if self._start and path in _SEARCHES:
            load(self._start.find_last(self._patches, trainer, exchange, weights_only))
        elif path:
            load_whole(path, lambda: load(path), exchange)
        else:
            load(path)

    def settle(self) -> Job | None:
        """A fit's job is known once its optimizers are made."""
        if not (start := self._start):
            return None
        trainer = self._trainer
        self._checkpoints.job = job = _of_rank_0(start.settle(trainer), self._exchange)
        for location in start.locations:
            files.remove_abandoned(location.partial_files(job.tag))
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint) and trainer.is_global_zero:
                self._patches.wrap(callback, "_save_checkpoint", self._set_aside_and_save)
                self._patches.wrap(callback, "_remove_checkpoint", self._remove_if_own)
        return job

    def _set_aside_and_save(self, save: Callable[..., None], trainer: Any, path: str) -> None:
        if other := self._of_another_job(path):
            system, inner = url_to_fs(path)
            stem, suffix = posixpath.splitext(inner)
            aside = f"{stem}-{other.job.tag if other.job else f'{other.digest:08x}'}{suffix}"
            with suppress(FileNotFoundError):  # its job has just removed it
                system.mv(inner, aside)
                rank_zero_info(f"{path} is not this job's, and is kept as {aside}.")
        save(trainer, path)

    def _remove_if_own(self, remove: Callable[..., None], trainer: Any, path: str) -> None:
        """A ModelCheckpoint takes over the list of files in the checkpoint that it resumes."""
        if not self._of_another_job(path):
            remove(trainer, path)

    def _of_another_job(self, path: str) -> Header | None:
        job = self._checkpoints.job
        assert job is not None
        try:
            header = read_header(str(path))
        except Exception:  # a CheckpointIO's own format, or nothing to resume from
            return None
        return header if header and (not header.job or job.differences(header.job)) else None


class _Start:
    """What a run knows of its job before its optimizers are made."""

    def __init__(self, job: Job, path: object, locations: list[Location]) -> None:
        self.job, self.locations = job, locations
        self._path = path

    def find_last(
        self, patches: Patches, trainer: pl.Trainer, exchange: Exchange, weights_only: bool | None
    ) -> str | None:
        found = newest.scan([requeued(trainer)] if self._path == "hpc" else self.locations)
        fitting, settings = trainer.state.fn == "fit", None
        if fitting and any(exchange.gather(bool(found), "looks for checkpoints")):
            settings = exchange.gather(optimizers.preview(trainer), "previews the optimizers")[0]
        if settings is not None:
            self.job = self.job.with_optimizers(settings, exchange.size)
        offers = newest.offer(found, trainer, self.job, settings, weights_only)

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
        job, connector = self.job, trainer._checkpoint_connector
        if OPTIMIZER not in job.traits:
            job = job.with_optimizers(optimizers.of_trainer(trainer), trainer.world_size)
        earlier = Job.stored(job_record(connector._loaded_checkpoint))
        searched = self._path in _SEARCHES
        if searched and earlier and OPTIMIZER in job.differences(earlier):
            raise ValueError(
                f"ckpt_path='last' found {connector._ckpt_path}, which a job with other optimizer "
                "settings has saved. That shows only now, as configure_optimizers depends on "
                f"the data. Pass a checkpoint's path, or name each job in {VARIABLE}."
            )
        return job.start(trainer.lightning_module, None if searched else self._path, earlier)


def _of_rank_0(job: Job, exchange: Exchange) -> Job:
    """A launcher adds to the other ranks' commands, and hosts may differ in their paths."""
    return Job(**exchange.gather(job.record() if exchange.rank == 0 else {}, "names the job")[0])

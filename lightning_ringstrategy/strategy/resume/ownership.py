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
from lightning_ringstrategy.checkpoint.command import Command
from lightning_ringstrategy.checkpoint.emergency import emergency_of
from lightning_ringstrategy.checkpoint.folder import Folder
from lightning_ringstrategy.checkpoint.format import job_record
from lightning_ringstrategy.checkpoint.header import Header, read_header
from lightning_ringstrategy.checkpoint.job import OPTIMIZER, VARIABLE, Job
from lightning_ringstrategy.checkpoint.locations import Location, locations, requeued
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.patches import Patches

_SEARCHES = "last", "hpc"


class Ownership:
    """Between runs it can be pickled."""

    def __init__(self, command: Command) -> None:
        self._command = command
        self.job: Job | None = None  # of the latest fit
        self._start: _Start | None = None

    def start_run(self, patches: Patches, trainer: pl.Trainer, exchange: Exchange) -> None:
        patches.set(self, "_start", None)

        def load(start: Callable[..., None], path: Any, weights_only: bool | None = None) -> None:
            fitting = trainer.state.fn == "fit"
            # A tuner loads again, within the run.
            if self._start is None and (fitting or path in _SEARCHES):
                job = _of_rank_0(Job.of(trainer, self._command), exchange)
                if not fitting and self.job and self.job.traits["model"] == job.traits["model"]:
                    job = self.job
                self._start = _Start(job, path, locations(trainer, self._command))
            if self._start and path in _SEARCHES:
                start(self._start.find_last(patches, trainer, exchange, weights_only), weights_only)
            elif path:
                load_whole(path, lambda: start(path, weights_only), exchange)
            else:
                start(path, weights_only)

        patches.wrap(trainer._checkpoint_connector, "resume_start", load)

    def start_fit(
        self,
        patches: Patches,
        trainer: pl.Trainer,
        exchange: Exchange,
        on_known: Callable[[Job], None],
    ) -> None:
        """The job is known once its optimizers are made."""

        def settle(setup_optimizers: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            setup_optimizers(*args, **kwargs)
            if self.job or not (start := self._start):
                return
            self.job = job = _of_rank_0(start.settle(trainer), exchange)
            for location in start.locations:
                files.remove_abandoned(location.partial_files(job.tag))
            for callback in trainer.checkpoint_callbacks:
                if isinstance(callback, ModelCheckpoint) and trainer.is_global_zero:
                    patches.wrap(callback, "_save_checkpoint", self._set_aside_and_save)
                    patches.wrap(callback, "_remove_checkpoint", self._remove_if_own)
            on_known(job)

        self.job = None
        patches.wrap(trainer.strategy, "setup_optimizers", settle)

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
        assert self.job is not None
        try:
            header = read_header(str(path))
        except Exception:  # a CheckpointIO's own format, or nothing to resume from
            return None
        return header if header and (not header.job or self.job.differences(header.job)) else None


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

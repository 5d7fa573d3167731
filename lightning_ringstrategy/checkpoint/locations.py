"""Where a job's checkpoints may lie."""

import glob
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import lightning.pytorch as pl
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_ringstrategy.checkpoint.command import Command
from lightning_ringstrategy.checkpoint.emergency import emergency_of
from lightning_ringstrategy.checkpoint.files import loads_with_torch, partial_pattern

_VERSIONED = re.compile(r"(.*)/version_\d+/checkpoints")
_STAMP = re.compile(r"\d{2,4}([-_.:]\d\d){2,}|\d{8}[-_]\d{6}")
# A version that the user chose sets a run apart. This attribute marks a logger that was given none.
NUMBERED_ITSELF = "_ring_numbered_itself"


class Location(NamedTuple):
    folder: str
    pattern: str
    given: bool  # to this Trainer; the others are shared with every run in the project
    named_only: bool = False  # a file that names no job is likely another's

    def files(self) -> list[str]:
        return _matching(self.folder, self.pattern)

    def partial_files(self, tag: str) -> list[str]:
        pattern = posixpath.join(posixpath.dirname(self.pattern), partial_pattern(tag))
        return [] if "://" in self.folder else _matching(self.folder, pattern)


def can_search(trainer: pl.Trainer) -> bool:
    """A CheckpointIO with a format of its own leaves "last" to Lightning."""
    return bool(emergency_of(trainer)) or loads_with_torch(trainer.strategy.checkpoint_io)


def locations(trainer: pl.Trainer, command: Command) -> list[Location]:
    """Every rank calls it, once the callbacks are set up. The nearest come last."""
    own = sorted(_of_trainer(trainer), key=lambda location: location.given)
    return [*filter(None, (_in_earlier_outputs(each, command) for each in own)), *own]


def _of_trainer(trainer: pl.Trainer) -> Iterator[Location]:
    # Only rank 0's logger decides where checkpoints go.
    renumbered = trainer.strategy.reduce_boolean_decision(_is_renumbered(trainer), all=False)
    if emergency := emergency_of(trainer):
        yield Location(emergency.dirpath, "*.ckpt", given=True)
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.dirpath:
            folder = str(callback.dirpath)
            for depth in {0, (callback.filename or "").count("/")}:
                pattern = "*/" * depth + "*" + callback.FILE_EXTENSION
                yield Location(folder, pattern, given=True)
                if renumbered and (match := _VERSIONED.fullmatch(folder)):
                    yield Location(match[1], f"version_*/checkpoints/{pattern}", given=False)
        # Its file may hold half a step, so an emergency checkpoint is better.
        elif isinstance(callback, OnExceptionCheckpoint) and not emergency:
            yield Location(*posixpath.split(callback.ckpt_path), given=True)
    if SLURMEnvironment.detect():
        yield requeued(trainer)


def requeued(trainer: pl.Trainer) -> Location:
    """What Lightning saves on SLURM's signal, and resumes from unasked."""
    return Location(trainer.default_root_dir, "hpc_ckpt_*.ckpt", given=True)


def _in_earlier_outputs(location: Location, command: Command) -> Location | None:
    """The same place in Hydra's output folders of other dates and times."""
    if not command.output_dir or "://" in location.folder:
        return None
    output = Path(command.output_dir).resolve()
    root = Path(os.path.commonpath([output, Path(command.launch_dir).resolve()]))
    names = [glob.escape(name) for name in output.relative_to(root).parts]
    undated = [_STAMP.sub("*", name) for name in names]
    folder = Path(location.folder).resolve()
    if undated == names or not folder.is_relative_to(root):
        return None
    parts = folder.relative_to(root).parts
    if not fnmatchcase("/".join(parts[: len(names)]), "/".join(undated)):
        return None
    pattern = "/".join([*undated, *map(glob.escape, parts[len(names) :]), location.pattern])
    return Location(str(root), pattern, given=False, named_only=True)


def _is_renumbered(trainer: pl.Trainer) -> bool:
    """Whether a restart gets another version folder."""
    if not trainer.is_global_zero or (logger := trainer.logger) is None:
        return False
    numbers = isinstance(logger, CSVLogger | TensorBoardLogger)
    return numbers and (
        hasattr(logger, NUMBERED_ITSELF) or logger.version == SLURMEnvironment.job_id()
    )


def _matching(folder: str, pattern: str) -> list[str]:
    """Not fsspec's glob, which would read brackets in the folder's name as a pattern."""
    system, inner = url_to_fs(folder)
    first, _, rest = pattern.partition("/")
    paths: list[str] = []
    if rest and not glob.has_magic(first):  # a folder on the way may forbid a listing
        return _matching(posixpath.join(folder, first), rest)
    if isinstance(system, LocalFileSystem):
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            paths = [posixpath.join(inner, name) for name in os.listdir(inner)]
    elif system.isdir(inner):
        paths = list(map(system.unstrip_protocol, system.ls(inner, detail=False)))
    paths = sorted(path for path in paths if fnmatchcase(posixpath.basename(path), first))
    return [found for path in paths for found in _matching(path, rest)] if rest else paths

"""Writes a checkpoint so that the file of that name is whole at every moment."""

import fcntl
import os
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from lightning.fabric.plugins import CheckpointIO, TorchCheckpointIO

from lightning_ringstrategy.checkpoint.format import job_record


class WholeFiles(TorchCheckpointIO):
    """Lightning's own writes to the temporary folder and then copies over the old checkpoint."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        system, local = url_to_fs(str(path))
        if storage_options is None and isinstance(system, LocalFileSystem):
            tag = (job_record(checkpoint) or {}).get("tag", "")
            write_whole(Path(local), lambda file: torch.save(checkpoint, file), tag)
        else:
            super().save_checkpoint(checkpoint, path, storage_options)


def default_io(given: Any) -> CheckpointIO:
    """Ours, wherever Lightning would take its own."""
    if _wraps_another(given):
        given.checkpoint_io = WholeFiles()  # which does nothing if it has one
    return given or WholeFiles()


def loads_with_torch(io: Any) -> bool:
    while _wraps_another(io):
        io = io.checkpoint_io
    return io is not None and type(io).load_checkpoint is TorchCheckpointIO.load_checkpoint


def _wraps_another(io: object) -> bool:
    """As AsyncCheckpointIO does."""
    return hasattr(type(io), "checkpoint_io")


def partial_pattern(tag: str) -> str:
    return f".{tag}-*.partial"


def remove_abandoned(partials: Iterable[str | Path]) -> None:
    """A writer holds a lock on its file, so a free one is what a killed process has left."""
    for partial in partials:
        with suppress(OSError), open(partial, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(partial)


def write_whole(path: Path, write: Callable[[IO[bytes]], object], tag: str) -> None:
    """`tag` is the job's."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(partial_pattern(tag).replace("*", secrets.token_hex(4)))
    try:
        with partial.open("xb") as file:
            with suppress(OSError):  # some file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            write(file)
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
        _sync(path.parent)
    except (OSError, RuntimeError) as error:
        # torch's writer hides a failed write behind an error of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise OSError(
            cause.errno, f"cannot save the checkpoint: {cause.strerror}", str(path)
        ) from None
    finally:
        partial.unlink(missing_ok=True)


def _sync(folder: Path) -> None:
    """Else a power cut may undo the rename, and keep the removal of the checkpoint before."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

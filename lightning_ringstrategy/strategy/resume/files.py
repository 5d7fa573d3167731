"""Writes a checkpoint so that the file of that name is whole at every moment."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from lightning.fabric.plugins import CheckpointIO, TorchCheckpointIO

from lightning_ringstrategy.strategy import internals


class WholeFiles(TorchCheckpointIO):
    """Lightning's own writes to the temporary folder and then copies over the old checkpoint."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        system, local = url_to_fs(str(path))
        if storage_options is None and isinstance(system, LocalFileSystem):
            write_whole(Path(local), lambda file: torch.save(checkpoint, file))
        else:
            super().save_checkpoint(checkpoint, path, storage_options)


def default_io(given: CheckpointIO | None) -> CheckpointIO:
    """Ours, wherever Lightning would take its own."""
    if isinstance(given, internals.WrappingCheckpointIO):
        given.checkpoint_io = WholeFiles()  # which does nothing if it has one
    return given or WholeFiles()


def write_whole(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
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

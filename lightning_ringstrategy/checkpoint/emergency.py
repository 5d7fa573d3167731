"""The callback by which a user asks for emergency checkpoints. The strategy does the work."""

import os
from pathlib import Path

import lightning.pytorch as pl
from lightning.pytorch.callbacks import Callback


class EmergencyCheckpoint(Callback):
    """Saves the last completed step on every host when a peer is lost, on SIGTERM and Ctrl-C.

    With it, `fit(ckpt_path="last")` resumes from the job's furthest whole checkpoint that any rank
    has, or starts afresh if none has one. Hosts need no common file system.

    Args:
        dirpath: A folder on each host. Jobs may share it.
    """

    def __init__(self, dirpath: str | os.PathLike[str]) -> None:
        if not isinstance(dirpath, str | os.PathLike) or not str(dirpath) or "://" in str(dirpath):
            raise ValueError(
                f"EmergencyCheckpoint needs a local folder as dirpath; got {dirpath!r}"
            )
        self.dirpath = str(Path(dirpath).expanduser().absolute())

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if not hasattr(trainer.strategy, "checkpoints"):
            raise ValueError(
                f"EmergencyCheckpoint needs strategy='ring'; got {type(trainer.strategy).__name__}."
            )


def emergency_of(trainer: pl.Trainer) -> EmergencyCheckpoint | None:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    found = [callback for callback in callbacks if isinstance(callback, EmergencyCheckpoint)]
    if len(found) > 1:
        raise ValueError(f"A Trainer takes one EmergencyCheckpoint; got {len(found)}.")
    return found[0] if found else None

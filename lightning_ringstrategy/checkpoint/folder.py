"""A job's emergency checkpoints on one host. Its ranks all try to write each; the first does."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO

from filelock import FileLock

from lightning_ringstrategy.checkpoint.files import write_whole
from lightning_ringstrategy.checkpoint.job import Job

_KEPT = 2
_LOCK_SECONDS = 600


class Folder:
    def __init__(self, path: str, job: Job) -> None:
        self.path, self.job = Path(path), job
        self._name = re.compile(rf"emergency-{job.tag}-step=(\d+)\.ckpt")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self.path / f".{job.tag}.lock", timeout=_LOCK_SECONDS)
            with self._lock:
                self._inherited = {file: _identity(file) for file in self.by_step().values()}
        except OSError as error:
            message = f"EmergencyCheckpoint cannot write to its folder: {error.strerror}"
            raise OSError(error.errno, message, path) from None

    def by_step(self) -> dict[int, Path]:
        matches = filter(None, map(self._name.fullmatch, os.listdir(self.path)))
        return dict(sorted((int(match[1]), self.path / match[0]) for match in matches))

    def keep(self, step: int, write: Callable[[IO[bytes]], object]) -> Path:
        """Writes that step's file, unless a rank has done so since this object was made."""
        file = self.path / f"emergency-{self.job.tag}-step={step}.ckpt"
        with self._lock:
            if not file.exists() or self._inherited.get(file) == _identity(file):
                write_whole(file, write, self.job.tag)
            # Later steps are an earlier run's, which the user may still want.
            older = [path for other, path in self.by_step().items() if other <= step]
            for path in older[:-_KEPT]:
                path.unlink(missing_ok=True)
        return file


def _identity(file: Path) -> tuple[int, int]:
    status = file.lstat()
    return status.st_ino, status.st_mtime_ns

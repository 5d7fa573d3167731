"""A host's emergency checkpoints. All its ranks try to write each, and the first one does."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO

from filelock import FileLock

from lightning_ringstrategy.strategy.resume.files import write_whole

_NAME = re.compile(r"emergency-step=(\d+)\.ckpt")
_KEPT = 2
_LOCK_SECONDS = 600


class Folder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self.path / ".emergency.lock", timeout=_LOCK_SECONDS)
            with self._lock:
                self._inherited = {file: _identity(file) for file in self.by_step().values()}
        except OSError as error:
            message = f"EmergencyCheckpoint cannot write to its folder: {error.strerror}"
            raise OSError(error.errno, message, path) from None

    def by_step(self) -> dict[int, Path]:
        matches = filter(None, map(_NAME.fullmatch, os.listdir(self.path)))
        return dict(sorted((int(match[1]), self.path / match[0]) for match in matches))

    def keep(self, step: int, write: Callable[[IO[bytes]], object]) -> Path:
        """Writes that step's file, unless a rank has done so since this object was made."""
        file = self.path / f"emergency-step={step}.ckpt"
        with self._lock:
            if not file.exists() or self._inherited.get(file) == _identity(file):
                write_whole(file, write)
            # Later steps are an earlier run's, which the user may still want.
            older = [path for other, path in self.by_step().items() if other <= step]
            for path in older[:-_KEPT]:
                path.unlink(missing_ok=True)
        return file


def _identity(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_ino, status.st_mtime_ns

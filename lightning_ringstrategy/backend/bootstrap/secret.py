"""Finds the job's secret, by which its ranks tell each other from strangers."""

import codecs
import hashlib
import hmac
import os
import secrets
import shlex
import stat
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from lightning_ringstrategy.backend.bootstrap import handover

VARIABLE = "LIGHTNING_RING_SECRET"
FILE_NAME = ".lightning-ring-secret"

_MOST_BYTES = 4096
_LONG_ENOUGH = 32  # characters
_WRITER_SECONDS = 3  # for another rank to fill the file that it has just made


class Source(Enum):
    LAUNCHER = auto()
    VARIABLE = auto()
    FILE = auto()
    NONE = auto()  # the network is trusted


@dataclass(frozen=True)
class Secret:
    key: bytes = field(repr=False)
    source: Source
    origin: str  # for the user, as in "this rank has ..."
    file: Path | None = None

    @property
    def may_be_unshared(self) -> bool:
        """Whether it is a file that no other host has yet been seen to have."""
        return self.file is not None and not _proof(self.file).exists()

    def note_shared(self) -> None:
        if self.file is not None:
            with suppress(OSError):
                _proof(self.file).touch(0o600)

    def derive(self, purpose: str) -> bytes:
        return hmac.digest(self.key, purpose.encode(), "sha256")


def find_secret(*, trust_network: bool) -> Secret:
    for told in handover.current, handover.from_run:
        if told and told.secret:
            return Secret(_key(told.secret.encode()), Source.LAUNCHER, "a fresh secret")
    if text := os.fsencode(os.environ.get(VARIABLE, "")).strip():
        return Secret(_key(text), Source.VARIABLE, f"the secret in {VARIABLE}")
    if trust_network:
        return Secret(bytes(32), Source.NONE, "no secret, as it trusts the network")
    path = _ensure_file()
    return Secret(_key(_read(path)), Source.FILE, f"the secret in {path}", path)


def _proof(file: Path) -> Path:
    return file.with_name(f"{file.name}.shared")


def _key(text: bytes) -> bytes:
    """Whoever reads the store can test guesses offline, so a short secret is made slow to test."""
    text = text.removeprefix(codecs.BOM_UTF8).strip()
    rounds = 1 if len(text) >= _LONG_ENOUGH else 200_000
    return hashlib.pbkdf2_hmac("sha256", text, b"lightning-ring", rounds)


def _ensure_file() -> Path:
    try:
        return _create(Path.home() / FILE_NAME)
    except (OSError, RuntimeError):  # a container's user often has no home
        return _create(Path(tempfile.gettempdir(), f"{FILE_NAME}-{os.getuid()}"))


def _create(path: Path) -> Path:
    with suppress(FileExistsError):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with open(descriptor, "w") as file:
                print(secrets.token_hex(32), file=file)
        except OSError:
            path.unlink()
            raise
    return path


def _read(path: Path) -> bytes:
    deadline = time.monotonic() + _WRITER_SECONDS
    while True:
        # Without O_NONBLOCK, a named pipe in its place would hold this for good.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            _expect_private(path, os.fstat(descriptor))
            text = os.read(descriptor, _MOST_BYTES + 1)
        finally:
            os.close(descriptor)
        if len(text) > _MOST_BYTES:
            raise ValueError(f"{path} is too long for a secret: the limit is {_MOST_BYTES} bytes.")
        if text.removeprefix(codecs.BOM_UTF8).strip():
            return text
        if time.monotonic() > deadline:
            raise ValueError(f"{path} holds no secret. Delete it, and a new one is made.")
        time.sleep(0.02)


def _expect_private(path: Path, status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode) or status.st_uid != os.getuid():
        raise PermissionError(
            f"{path} is not a file of this user's, so it cannot hold the ranks' secret.\n"
            f"Remove it, or set {VARIABLE}."
        )
    if status.st_mode & 0o077:
        raise PermissionError(
            f"other users can read or change the ranks' secret in {path}.\n"
            f"Run `chmod 600 {shlex.quote(str(path))}`, or set {VARIABLE}."
        )

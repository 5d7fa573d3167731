"""Compares each host with this machine, before any rank starts, and later with itself."""

import os
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from lightning_ringstrategy.cli.run.connection import Message
from lightning_ringstrategy.cli.run.fleet import CannotStart
from lightning_ringstrategy.cli.run.hosts import Host
from lightning_ringstrategy.cli.run.remote import checks
from lightning_ringstrategy.cli.run.request import Request

_SOURCES = ".py", ".yaml", ".yml"
_OUTPUTS = "outputs", "multirun", "lightning_logs", "logs", "wandb", "mlruns", "build"
_MOST_FILES, _MOST_FOLDERS = 1000, 200
_MOST_NAMED = 5


class Preflight:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._script = _script(request.arguments)
        self._beside = list(islice(_beside(self._script), _MOST_FILES)) if self._script else []
        self._digests = list(map(checks.digest, self._beside))
        self._at_start: dict[Host, Message] = {}
        self.question: Message = {
            "kind": "prepare",
            "home": os.path.expanduser("~"),
            "folder": os.getcwd(),
            "script": self._script,
            "files": self._beside,
            "variables": request.variables,
            "silence": request.silence,
        }

    def compare(self, facts: list[Message]) -> list[str]:
        """Returns warnings, and raises if the script or a version differs."""
        ours, faults, warnings = checks.versions(sys.path), [], []
        self._at_start = dict(zip(self._request.hosts, facts, strict=True))
        for host, theirs in self._at_start.items():
            who = host.destination
            for name, version in ours.items():
                if (other := theirs["versions"][name]) != version:
                    has = f"{name} {other}" if other else f"no {name}"
                    faults.append(f"{who} has {has}, and this machine has {version or 'none'}")
            if self._script and theirs["script"] != checks.digest(self._script):
                faults.append(f"{who} has another {self._script}")
            if files := self._other_files(self._digests, theirs["files"]):
                warnings.append(f"{who} differs from this machine in {_listed(files)}")
        if faults and not self._request.ignore_differences:
            cure = "Make them the same, or start anyway with --ignore-differences."
            lines = [f"  {line}" for line in faults + warnings]
            raise CannotStart("\n".join(["the hosts differ", *lines, cure]))
        return faults + warnings

    def changes(self, host: Host, now: Message) -> tuple[str, bool]:
        """What has changed on a host since the start, and whether a rank may still start there."""
        before = self._at_start[host]
        faults = [name for name, old in before["versions"].items() if now["versions"][name] != old]
        faults += [str(self._script)] * (now["script"] != before["script"])
        names = _listed(faults + self._other_files(before["files"], now["files"]))
        return names, not faults or self._request.ignore_differences

    def _other_files(self, ours: list[str | None], theirs: list[str | None]) -> list[str]:
        rows = zip(self._beside, ours, theirs, strict=True)
        return [os.path.relpath(path) for path, own, other in rows if own != other]


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return ", ".join(names[:_MOST_NAMED]) + more


def _script(arguments: list[str]) -> str | None:
    """None for a module that is installed."""
    if arguments[0] != "-m":
        return arguments[0]
    stem = arguments[1].replace(".", os.sep)
    return next(filter(os.path.isfile, [f"{stem}/__main__.py", f"{stem}.py"]), None)


def _beside(script: str) -> Iterator[str]:
    """The code and configs in the script's folder. It may well use only some of them."""
    top = os.path.dirname(script) or os.curdir
    for folder, folders, files in islice(os.walk(top), _MOST_FOLDERS):
        folders[:] = sorted(name for name in folders if _may_hold_sources(Path(folder, name)))
        for path in (os.path.join(folder, name) for name in sorted(files)):
            if path.endswith(_SOURCES) and os.path.normpath(path) != os.path.normpath(script):
                yield path


def _may_hold_sources(folder: Path) -> bool:
    is_made = any(os.path.exists(folder / name) for name in ("pyvenv.cfg", "conda-meta", ".hydra"))
    return not (is_made or folder.name.startswith((".", "__")) or folder.name in _OUTPUTS)
